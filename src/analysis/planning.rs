//! What is known during one run of the planner.

use super::hazards::Hazards;
use crate::pg::Scoped;

#[derive(Default)]
pub struct Planning {
    /// Another extension takes part in the statement's UPDATE, DELETE, MERGE or FOR UPDATE, and may read its plan.
    pub has_foreign_write: bool,
    /// A rewritten statement has no plan, and the planner's result is wrong.
    pub is_void: bool,
    /// The statement is not that of a cursor or a function, which may stop after any row.
    pub(super) is_read_whole: bool,
    /// In a rewritten statement, the addresses of the query levels at or below which a foreign table is scanned.
    pub(super) foreign_levels: Vec<usize>,
    /// By the address of the query level.
    pub(super) hazards: Vec<(usize, Hazards)>,
}

impl Planning {
    pub fn new(has_foreign_write: bool, is_read_whole: bool) -> Self {
        Self { has_foreign_write, is_read_whole, ..Self::default() }
    }
}

/// While it is unset, the hooks do nothing.
pub static CURRENT: Scoped<Planning> = Scoped::new();

/// `work` must not call the server.
pub fn with<T>(work: impl FnOnce(&mut Planning) -> T) -> T {
    CURRENT.with(work).expect("the hooks act only while a statement is planned")
}
