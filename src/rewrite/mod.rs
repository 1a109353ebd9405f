//! Query to Query: rewriting sublinks into joins, which the planner then offers to our operators.
//!
//! [`rewriter`] walks a statement and picks the rules. The rules are [`sublink`] (NOT IN to an anti join), [`mark`],
//! [`indexed`], [`redundant`], [`regroup`] and [`inline`]. [`marker`] follows the new joins through the planner.

mod build;
mod indexed;
mod inline;
mod mark;
pub mod marker;
mod position;
pub mod protection;
mod redundant;
mod regroup;
mod rewriter;
mod sublink;

use pgrx::pg_sys::{PlannerInfo, RelOptInfo};

use crate::analysis::hazards;
use crate::pg::Pg;
pub use rewriter::{PlainPlan, Style, apply, survey};

/// Runs for each table of a rewritten statement, before its joins are planned.
pub fn prepare_table<'a>(root: Pg<'a, PlannerInfo>, relation: Pg<'a, RelOptInfo>) {
    hazards::note_table(root, relation);
    // The new joins could get a Gather where stock's SubPlan has none.
    if hazards::row_bound_may_change(root) {
        // SAFETY: a relation need not have partial paths.
        unsafe { set!(relation, consider_parallel: false, partial_pathlist: std::ptr::null_mut()) };
    }
    marker::prepare_joins(root, relation);
    indexed::rule_out_merging(relation);
}
