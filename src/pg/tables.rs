//! The size of a table.

use pgrx::pg_sys::{self, RelationData};

use super::{Pg, sys};

/// For a table that has never been analysed.
const ROWS_ON_A_PAGE: f64 = 100.0;
/// With fewer on a page, rows are wide enough to hold a compressed value.
const NARROW_ROWS_ON_A_PAGE: f64 = 20.0;

#[derive(Clone, Copy)]
pub struct Size {
    pub pages: f64,
    pub rows: f64,
}

impl Size {
    /// Its pages as they are now, at the density that ANALYZE found.
    pub fn on_disk(table: Pg<RelationData>) -> Self {
        let pages = f64::from(sys::RelationGetNumberOfBlocksInFork(table, pg_sys::ForkNumber::MAIN_FORKNUM));
        let (known_pages, known_rows) = (table.rd_rel().relpages(), f64::from(table.rd_rel().reltuples()));
        let density =
            if known_pages > 0 && known_rows > 0.0 { known_rows / f64::from(known_pages) } else { ROWS_ON_A_PAGE };
        Self { pages, rows: (pages * density).round() }
    }
}

/// Whether its rows are wide, or any value has been moved out of its row.
pub fn may_have_large_values(table: Pg<RelationData>) -> bool {
    let (size, toast, lock) = (Size::on_disk(table), table.rd_rel().reltoastrelid(), pg_sys::AccessShareLock as i32);
    // SAFETY: the table is locked, and so keeps its TOAST table. That is locked no longer than to fetch a value.
    let has_moved = || unsafe {
        let toast = sys::relation_open(toast, lock);
        let pages = Size::on_disk(Pg::new(toast)).pages;
        sys::relation_close(toast, lock);
        pages > 0.0
    };
    size.rows < NARROW_ROWS_ON_A_PAGE * size.pages || (toast != pg_sys::InvalidOid && has_moved())
}
