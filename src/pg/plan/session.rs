//! What the hooks share during one run of the planner. Runs nest, as when a function is folded.

use std::cell::RefCell;

use pgrx::pg_sys::{CustomScan, PlannerInfo};

use super::hazards::Hazards;
use super::marker::Marker;
use crate::pg::Static;
use crate::pg::node::Pg;

#[derive(Default)]
pub struct Session {
    pub is_rewritten: bool,
    /// Joins that include the target of an UPDATE, DELETE or MERGE are left to stock. See `foreign_write`.
    pub has_foreign_write: bool,
    pub has_nodes: bool,
    /// By number.
    pub markers: Vec<Marker>,
    /// Our set operation nodes, each with the range table index of its leftmost input.
    pub set_operations: Vec<(Pg<CustomScan>, u32)>,
    /// In a rewritten statement, the query levels that have been seen to scan a foreign table.
    pub foreign_levels: Vec<Pg<PlannerInfo>>,
    pub hazards: Vec<(*mut PlannerInfo, Hazards)>,
}

static CURRENT: Static<RefCell<Option<Session>>> = Static(RefCell::new(None));

/// Runs the planner in a session. With none, the hooks do nothing.
pub fn run<T>(session: Option<Session>, plan: impl FnOnce() -> T) -> (T, Option<Session>) {
    let _restore = scopeguard::guard(CURRENT.0.replace(session), |outer| _ = CURRENT.0.replace(outer));
    (plan(), CURRENT.0.take())
}

pub fn is_active() -> bool {
    CURRENT.0.borrow().is_some()
}

pub fn is_rewritten() -> bool {
    CURRENT.0.borrow().as_ref().is_some_and(|session| session.is_rewritten)
}

/// `work` must not call PostgreSQL, which could start the planner again.
pub fn with<T>(work: impl FnOnce(&mut Session) -> T) -> T {
    work(CURRENT.0.borrow_mut().as_mut().expect("the hooks act only in a session"))
}
