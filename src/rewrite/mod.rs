//! Query to Query: rewriting sublinks into joins, which the planner then offers to our operators.
//!
//! A join changes which rows an expression sees, so a statement is rewritten only where no expression could newly
//! fail, and only if its plan reads large inputs to their end. Every other sublink is served in place, by a lookup.
//!
//! [`rewriter`] walks a statement and picks the rules. The rules are [`sublink`] (NOT IN to an anti join), [`mark`],
//! [`counted`], [`grouped`], [`redundant`] and [`inline`], and through [`disguises`], [`existence`], [`left_joined`], [`keyed`] and [`either`].
//! [`fetched`] is apart from those, for statements that Citus runs. [`marker`] follows the new joins through the planner,
//! and [`full_joins`] those that it would fail on.

mod build;
mod counted;
mod disguises;
mod either;
mod existence;
pub mod fetched;
pub mod full_joins;
mod grouped;
mod inline;
mod keyed;
mod left_joined;
mod mark;
pub mod marker;
mod position;
mod readers;
mod redundant;
mod repeats;
mod rewriter;
mod sublink;

use pgrx::pg_sys::{PlannerInfo, RelOptInfo};

use crate::analysis::hazards;
use crate::pg::Pg;
pub use rewriter::{Facts, Rewritten, apply, may_apply};
pub use sublink::equalities;

/// Runs for each table of a rewritten statement, before its joins are planned.
pub fn prepare_table<'a>(root: Pg<'a, PlannerInfo>, relation: Pg<'a, RelOptInfo>) {
    hazards::note_table(root, relation);
    marker::prepare_joins(root, relation);
}
