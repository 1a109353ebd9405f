//! The size of a table, and what else its description tells.

use pgrx::pg_sys::{self, RangeTblEntry, RelationData};

use super::{Pg, sys, with_relation};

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
        // Citus has the planner scan a partitioned table as if it were a plain one, though it has no file.
        let pages = match table.rd_rel().relkind() as u8 {
            pg_sys::RELKIND_PARTITIONED_TABLE => 0.0,
            _ => f64::from(sys::RelationGetNumberOfBlocksInFork(table, pg_sys::ForkNumber::MAIN_FORKNUM)),
        };
        let (known_pages, known_rows) = (table.rd_rel().relpages(), f64::from(table.rd_rel().reltuples()));
        let density =
            if known_pages > 0 && known_rows > 0.0 { known_rows / f64::from(known_pages) } else { ROWS_ON_A_PAGE };
        Self { pages, rows: (pages * density).round() }
    }
}

/// Whether a scan of it also reads tables that inherit from it. Its keys do not hold across those, as they do for partitions.
pub fn has_heirs(table: Pg<RangeTblEntry>) -> bool {
    table.inh()
        && table.relkind() as u8 != pg_sys::RELKIND_PARTITIONED_TABLE
        && with_relation(table.relid(), pg_sys::NoLock as i32, |table| table.rd_rel().relhassubclass())
}

/// Whether it is one plain table, with no trigger that comes before the change of a row.
pub fn is_changed_directly(table: Pg<RangeTblEntry>) -> bool {
    // SAFETY: the description is well-formed.
    let has_trigger = |table: Pg<RelationData>| unsafe {
        (*table.raw()).trigdesc.as_ref().is_some_and(|all| all.trig_update_before_row || all.trig_delete_before_row)
    };
    table.relkind() as u8 == pg_sys::RELKIND_RELATION
        && !has_heirs(table)
        && !with_relation(table.relid(), pg_sys::NoLock as i32, has_trigger)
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
