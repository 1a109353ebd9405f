//! The size of a table.

use pgrx::pg_sys::{self, RelationData};

use super::{Pg, sys};

/// For a table that has never been analysed.
const ROWS_ON_A_PAGE: f64 = 100.0;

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
