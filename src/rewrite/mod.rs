//! Query to Query: rewriting sublinks into joins, which the planner then offers to our operators.
//!
//! A join changes which rows an expression sees, so a statement is rewritten only where no expression could newly
//! fail. Every other sublink is served in place, by a lookup.
//!
//! [`rewriter`] walks a statement and picks the rules. The rules are [`sublink`] (NOT IN to an anti join), [`mark`],
//! [`counted`], [`indexed`], [`redundant`] and [`inline`]. [`marker`] follows the new joins through the planner.

mod build;
mod counted;
mod indexed;
mod inline;
mod mark;
pub mod marker;
mod position;
mod redundant;
mod rewriter;
mod sublink;

use pgrx::pg_sys::{PlannerInfo, RelOptInfo};

use crate::analysis::hazards;
use crate::pg::Pg;
pub use rewriter::{Outcome, PlainPlan, Style, apply, survey};

/// Runs for each table of a rewritten statement, before its joins are planned.
pub fn prepare_table<'a>(root: Pg<'a, PlannerInfo>, relation: Pg<'a, RelOptInfo>) {
    hazards::note_table(root, relation);
    marker::prepare_joins(root, relation);
    indexed::rule_out_merging(relation);
}
