//! A FULL JOIN that has a plan only thanks to a condition above it.
//!
//! ```sql
//! SELECT FROM a FULL JOIN b ON a.x < b.x WHERE a.k = outer.k
//! ```
//!
//! The planner raises an error for a FULL JOIN with no equality, unless a strict condition makes it a LEFT JOIN first.
//! A rule may have moved that condition. The join is then called empty, so that the planner ends, and its plan is not used.

use pgrx::pg_sys::{JoinType, PlannerInfo, RelOptInfo, RelOptKind};

use crate::analysis::planning;
use crate::pg::{Pg, compat, sys};

/// Runs once a join of a rewritten statement has all its paths.
///
/// # Safety
/// The caller must hold no path of the relation.
pub unsafe fn check_join(joined: Pg<RelOptInfo>, kind: JoinType::Type) {
    if kind == JoinType::JOIN_FULL && joined.pathlist().is_empty() {
        // SAFETY: the caller vouches for it.
        unsafe { give_up(joined) }
    }
}

/// Older servers may skip the join hook. A join of empty tables needs no path.
///
/// # Safety
/// As for [`check_join`].
pub unsafe fn check_table(root: Pg<PlannerInfo>, table: Pg<RelOptInfo>) {
    let is_unseen = !compat::GATES_CUSTOM_JOINS && root.hasPseudoConstantQuals();
    let has_full_join = || root.join_info_list().iter().any(|join| join.jointype() == JoinType::JOIN_FULL);
    if is_unseen && table.reloptkind() == RelOptKind::RELOPT_BASEREL && has_full_join() {
        // SAFETY: the caller vouches for it.
        unsafe { give_up(table) }
    }
}

/// # Safety
/// As for [`check_join`].
unsafe fn give_up(relation: Pg<RelOptInfo>) {
    planning::with(|run| run.is_void = true);
    // SAFETY: the caller vouches for it.
    unsafe { sys::mark_dummy_rel(relation) }
}
