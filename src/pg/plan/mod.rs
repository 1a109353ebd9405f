//! The planner hooks.

mod aggregate;
mod arm;
mod cost;
mod estimate;
pub mod explain;
mod failure;
mod foreign_write;
mod guard;
mod hazards;
mod indexed;
mod inline;
mod join;
mod join_clauses;
mod journal;
mod mark;
mod marker;
mod needless;
mod path;
mod position;
mod regroup;
mod rewrite;
mod scan_tuple;
mod session;
mod set_operation;
mod statement;
mod subquery;
mod tree;

use std::cell::Cell;
use std::ffi::{c_char, c_int, c_void};

use pgrx::pg_sys::{self, JoinPathExtraData, JoinType, ParamListInfo, PlannedStmt, PlannerInfo, Query, RelOptInfo};

use super::error::entry;
use super::node::Pg;
use super::unguarded;
pub use failure::can_fail;

#[derive(Clone, Copy)]
struct Hooks {
    planner: pg_sys::planner_hook_type,
    relation: pg_sys::set_rel_pathlist_hook_type,
    join: pg_sys::set_join_pathlist_hook_type,
    upper: pg_sys::create_upper_paths_hook_type,
}

thread_local! {
    /// The hooks of libraries that were loaded before us.
    static EARLIER: Cell<Hooks> = const { Cell::new(Hooks { planner: None, relation: None, join: None, upper: None }) };
}

pub fn install_hooks() {
    use std::ptr::replace;
    // SAFETY: backends have one thread.
    EARLIER.set(unsafe {
        Hooks {
            planner: replace(&raw mut pg_sys::planner_hook, Some(plan_statement)),
            relation: replace(&raw mut pg_sys::set_rel_pathlist_hook, Some(plan_relation)),
            join: replace(&raw mut pg_sys::set_join_pathlist_hook, Some(plan_join)),
            upper: replace(&raw mut pg_sys::create_upper_paths_hook, Some(plan_upper)),
        }
    });
}

unsafe extern "C-unwind" fn plan_statement(
    query: *mut Query,
    text: *const c_char,
    options: c_int,
    params: ParamListInfo,
) -> *mut PlannedStmt {
    let planner = EARLIER.get().planner.unwrap_or(unguarded::standard_planner);
    // SAFETY: the planner gets the arguments that we got, or a copy of the query.
    let plan =
        |query: Pg<Query>| Pg::of(super::error::guard(|| unsafe { planner(query.raw(), text, options, params) }));
    entry(|| journal::during(text, || statement::plan(Pg::of(query), options as u32, &plan).raw()))
}

// The earlier hooks below are called outside `entry`, from frames that an error may jump over.

unsafe extern "C-unwind" fn plan_relation(
    root: *mut PlannerInfo,
    relation: *mut RelOptInfo,
    index: pg_sys::Index,
    entry_of_table: *mut pg_sys::RangeTblEntry,
) {
    if let Some(earlier) = EARLIER.get().relation {
        // SAFETY: it gets the arguments that we got.
        unsafe { earlier(root, relation, index, entry_of_table) };
    }
    if session::is_rewritten() {
        entry(|| {
            hazards::note_table(Pg::of(root), Pg::of(relation));
            hazards::keep_gather_from_changing_bound(Pg::of(root), Pg::of(relation));
            marker::prepare_joins(Pg::of(root), Pg::of(relation));
            indexed::rule_out_merging(Pg::of(relation));
        });
    }
}

unsafe extern "C-unwind" fn plan_join(
    root: *mut PlannerInfo,
    joined: *mut RelOptInfo,
    outer: *mut RelOptInfo,
    inner: *mut RelOptInfo,
    join_type: JoinType::Type,
    extra: *mut JoinPathExtraData,
) {
    if let Some(earlier) = EARLIER.get().join {
        // SAFETY: it gets the arguments that we got.
        unsafe { earlier(root, joined, outer, inner, join_type, extra) };
    }
    if session::is_active() {
        entry(|| join::add_paths(Pg::of(root), Pg::of(joined), [outer, inner].map(Pg::of), join_type, Pg::of(extra)));
    }
}

unsafe extern "C-unwind" fn plan_upper(
    root: *mut PlannerInfo,
    stage: pg_sys::UpperRelationKind::Type,
    input: *mut RelOptInfo,
    output: *mut RelOptInfo,
    extra: *mut c_void,
) {
    if let Some(earlier) = EARLIER.get().upper {
        // SAFETY: it gets the arguments that we got.
        unsafe { earlier(root, stage, input, output, extra) };
    }
    if stage == pg_sys::UpperRelationKind::UPPERREL_SETOP && session::is_active() {
        entry(|| set_operation::add_paths(Pg::of(root), Pg::of(output)));
    } else if stage == pg_sys::UpperRelationKind::UPPERREL_FINAL && Pg::of(root).parent_root.is_null() {
        journal::note_top_level(Pg::of(root));
    }
}
