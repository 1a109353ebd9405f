//! The planner hooks. Each calls the hook that was there before it, from a frame that an error may jump over.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_void};

use pgrx::pg_sys::{self, JoinPathExtraData, JoinType, ParamListInfo, PlannedStmt, PlannerInfo, Query, RelOptInfo};

use super::statement;
use crate::analysis::{journal, planning};
use crate::node::path::add_paths;
use crate::pg::error::{entry, guard};
use crate::pg::{JoinCall, PathSite, Pg, Scoped, unguarded};
use crate::rewrite;

#[derive(Clone, Copy)]
struct Hooks {
    planner: pg_sys::planner_hook_type,
    relation: pg_sys::set_rel_pathlist_hook_type,
    join: pg_sys::set_join_pathlist_hook_type,
    /// One for each of [`UPPER_HOOKS`].
    upper: [pg_sys::create_upper_paths_hook_type; UPPER_HOOKS.len()],
}

/// Each has its own place in the chain, and only the last to be installed offers paths.
const UPPER_HOOKS: [pg_sys::create_upper_paths_hook_type; 4] =
    [Some(plan_upper::<0>), Some(plan_upper::<1>), Some(plan_upper::<2>), Some(plan_upper::<3>)];

thread_local! {
    /// The hooks of libraries that were loaded before us.
    static EARLIER: Cell<Hooks> = const { Cell::new(Hooks { planner: None, relation: None, join: None, upper: [None; UPPER_HOOKS.len()] }) };
    /// How many of [`UPPER_HOOKS`] are installed, and the address of the last.
    static UPPER: Cell<(usize, Option<usize>)> = const { Cell::new((0, None)) };
}

/// The address of a text that a SQL function of ours plans on the client's behalf.
static STAND_IN: Scoped<usize> = Scoped::new();

/// While `work` runs, a statement with this very text counts as the client's own, and so as read to its end.
pub fn as_clients<T>(text: &CStr, work: impl FnOnce() -> T) -> T {
    STAND_IN.during(Some(text.as_ptr().addr()), work).0
}

/// Whether another library's hook plans the statements that we pass on.
pub fn has_other_planner() -> bool {
    EARLIER.get().planner.is_some()
}

pub fn install() {
    use std::ptr::replace;
    // SAFETY: backends have one thread.
    EARLIER.set(unsafe {
        Hooks {
            planner: replace(&raw mut pg_sys::planner_hook, Some(plan_statement)),
            relation: replace(&raw mut pg_sys::set_rel_pathlist_hook, Some(plan_relation)),
            join: replace(&raw mut pg_sys::set_join_pathlist_hook, Some(plan_join)),
            ..EARLIER.get()
        }
    });
}

/// Our groupings must meet every other path. TimescaleDB, which loads its hooks at a connection's first statement,
/// derives its skip scans and vectorised aggregates from paths of stock's that ours would have displaced.
fn offer_upper_paths_last() {
    let (address, (count, last)) =
        (|hook: pg_sys::create_upper_paths_hook_type| hook.map(|it| it as usize), UPPER.get());
    // SAFETY: backends have one thread, and the new hook calls the one that it replaces.
    unsafe {
        if let Some(&next) =
            UPPER_HOOKS.get(count).filter(|_| count == 0 || address(pg_sys::create_upper_paths_hook) != last)
        {
            let mut earlier = EARLIER.get();
            earlier.upper[count] = std::ptr::replace(&raw mut pg_sys::create_upper_paths_hook, next);
            EARLIER.set(earlier);
            UPPER.set((count + 1, address(next)));
        }
    }
}

/// # Safety
/// Only the server or a later hook may call it, as `planner_hook`.
unsafe extern "C-unwind" fn plan_statement(
    query: *mut Query,
    text: *const c_char,
    options: c_int,
    params: ParamListInfo,
) -> *mut PlannedStmt {
    // SAFETY: the planner gets the arguments that we got, or a copy of the query.
    unsafe {
        offer_upper_paths_last();
        let earlier = EARLIER.get().planner;
        let plan = |query: *mut Query| {
            guard(|guard| match earlier {
                Some(earlier) => earlier(query, text, options, params),
                None => unguarded::standard_planner(guard, query, text, options, params),
            })
        };
        // A function that runs SQL reports its errors' context, and may stop after one row, as SELECT INTO does.
        // An EXPLAIN with parameters has such a context too, and a copy of the client's text.
        let [own, clients] = [text, pg_sys::debug_query_string];
        let is_clients = || {
            own == clients
                || STAND_IN.with(|address| *address) == Some(own.addr())
                || (!own.is_null() && !clients.is_null() && CStr::from_ptr(own) == CStr::from_ptr(clients))
        };
        let is_in_function = !pg_sys::ActivePortal.is_null() && !pg_sys::error_context_stack.is_null() && !is_clients();
        let work = || {
            statement::plan(Pg::new(query), (options as u32, params), is_in_function, &|query| {
                Pg::new(plan(query.raw()))
            })
            .raw()
        };
        entry(|| journal::during(text, work))
    }
}

/// # Safety
/// Only the server or a later hook may call it, as `set_rel_pathlist_hook`.
unsafe extern "C-unwind" fn plan_relation(
    root: *mut PlannerInfo,
    relation: *mut RelOptInfo,
    index: pg_sys::Index,
    entry_of_table: *mut pg_sys::RangeTblEntry,
) {
    // SAFETY: the earlier hook gets the arguments that we got, and we hold no path.
    unsafe {
        if let Some(earlier) = EARLIER.get().relation {
            earlier(root, relation, index, entry_of_table);
        }
        if rewrite::marker::is_planning_rewrite() {
            entry(|| {
                rewrite::prepare_table(Pg::new(root), Pg::new(relation));
                rewrite::full_joins::check_table(Pg::new(root), Pg::new(relation));
            });
        }
    }
}

/// # Safety
/// Only the server or a later hook may call it, as `set_join_pathlist_hook`.
unsafe extern "C-unwind" fn plan_join(
    root: *mut PlannerInfo,
    joined: *mut RelOptInfo,
    outer: *mut RelOptInfo,
    inner: *mut RelOptInfo,
    join_type: JoinType::Type,
    extra: *mut JoinPathExtraData,
) {
    // SAFETY: the earlier hook gets the arguments that we got, and we hold no path.
    unsafe {
        if let Some(earlier) = EARLIER.get().join {
            earlier(root, joined, outer, inner, join_type, extra);
        }
        if planning::CURRENT.is_set() {
            entry(|| {
                let (root, joined, extra) = (Pg::new(root), Pg::new(joined), Pg::new(extra));
                add_paths(PathSite::Join(JoinCall {
                    root,
                    joined,
                    sides: [Pg::new(outer), Pg::new(inner)],
                    join_type,
                    extra,
                }));
                if rewrite::marker::is_planning_rewrite() {
                    rewrite::full_joins::check_join(joined, join_type);
                }
            });
        }
    }
}

/// # Safety
/// Only the server or a later hook may call it, as `create_upper_paths_hook`.
unsafe extern "C-unwind" fn plan_upper<const PLACE: usize>(
    root: *mut PlannerInfo,
    stage: pg_sys::UpperRelationKind::Type,
    input: *mut RelOptInfo,
    output: *mut RelOptInfo,
    extra: *mut c_void,
) {
    // SAFETY: the earlier hook gets the arguments that we got, and we hold no path.
    unsafe {
        if let Some(earlier) = EARLIER.get().upper[PLACE] {
            earlier(root, stage, input, output, extra);
        }
        if PLACE + 1 != UPPER.get().0 {
            return;
        }
        entry(|| {
            let root = Pg::new(root);
            if planning::CURRENT.is_set() {
                add_paths(PathSite::Upper { root, stage, input: Pg::maybe(input), relation: Pg::new(output) });
            }
            if stage == pg_sys::UpperRelationKind::UPPERREL_FINAL && root.parent_root().is_none() {
                journal::note_top_level(root);
            }
        });
    }
}
