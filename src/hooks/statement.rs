//! Planning a statement: as it stands, and once more if its plan calls for that.

use pgrx::pg_sys::{self, CmdType, PlannedStmt, Query, RTEKind, RangeTblEntry};

use super::planner::has_other_planner;
use super::{activation, chunks, foreign_write, observe};
use crate::analysis::planning::{self, Planning};
use crate::analysis::sites::{Caller, Sites};
use crate::analysis::summary::{self, Summary};
use crate::analysis::{Reason, journal, tree};
use crate::in_place::edit::Editor;
use crate::in_place::fetch::attach;
use crate::node::plan::{show_opaque_nodes, with_nodes};
use crate::node::registry;
use crate::node::statements::{self, Used};
use crate::ops::{fetch, join, key_scan, lookup};
use crate::pg::settings::{self, Mode};
use crate::pg::{Pg, compat, globals, plan_cache, sys};
use crate::rewrite::marker::{self, Marker};
use crate::rewrite::{self, Facts, Rewritten, fetched};

/// In multiples of `cpu_operator_cost`. A cheaper plan runs in about the time that planning again would take.
const WORTH_REPLANNING: f64 = 60_000.0;
/// The cost of index probes is mostly that of reads from disk, which fewer repeats do not save.
const ROWS_WORTH_REPLANNING: f64 = 20_000.0;

pub type Planner<'f, 'a> = &'f dyn Fn(Pg<'a, Query>) -> Pg<'a, PlannedStmt>;

pub fn plan<'a>(
    query: Pg<'a, Query>,
    (options, params): (u32, pg_sys::ParamListInfo),
    is_in_function: bool,
    planner: Planner<'_, 'a>,
) -> Pg<'a, PlannedStmt> {
    fetched::note(query);
    let (mode, id) = (settings::MODE.get(), query.id());
    if mode == Mode::Off || !activation::is_created() {
        return plan_as_stock(query, planner);
    }
    if settings::STOCK_QUERY_IDS.contains(id) {
        note_reason(id, Reason::Excluded);
        return plan_as_stock(query, planner);
    }
    // A cursor can go backward over a scan, and WHERE CURRENT OF can find its row. Neither works on a join.
    let is_plain_portal = options & (pg_sys::CURSOR_OPT_PARALLEL_OK | pg_sys::CURSOR_OPT_NO_SCROLL) != 0;
    let is_cursor =
        query.commandType() == CmdType::CMD_SELECT && (options & pg_sys::CURSOR_OPT_FAST_PLAN != 0 || !is_plain_portal);
    let caller = Caller {
        is_read_whole: !is_cursor && !is_in_function,
        is_cursor,
        is_ordered: may_ask_for_order(query),
        params,
        has_foreign_write: foreign_write::is_in,
    };
    if mode == Mode::Observe && !journal::is_kept() {
        return observe::plan(query, caller, planner);
    }
    let (statement, summary) = summary::during(|| {
        let plan = || choose(query, caller, planner);
        // Citus's plan lets a cursor go backward.
        let may_fetch = has_other_planner() && options & pg_sys::CURSOR_OPT_FAST_PLAN == 0;
        let (statement, watched) = if may_fetch { fetched::watch(query, plan) } else { (plan(), None) };
        watched.and_then(|watched| fetch_inputs(watched, statement, caller, planner)).unwrap_or_else(|| {
            edit(statement, caller);
            statement
        })
    });
    if !summary.changes.is_empty() {
        Editor::new(statement).add_note(summary.changes.note());
    } else if id != 0 && !is_cheap(statement) && Used::of(statement).is_empty() {
        note_main_reason(id, statement, &summary);
    }
    statement
}

/// A plan for a statement whose set operations have inputs with these marks, of which another planner has made `whole`.
fn fetch_inputs<'a>(
    (query, marks): fetched::Watched<'a>,
    whole: Pg<'a, PlannedStmt>,
    caller: Caller,
    planner: Planner<'_, 'a>,
) -> Option<Pg<'a, PlannedStmt>> {
    let entries = (settings::ENABLE_SET_OPS.get() && is_opaque(whole)).then(|| fetched::find(query, &marks))??;
    let plan_input = |(number, entry): (usize, Pg<'a, RangeTblEntry>)| {
        let input = entry.subquery().expect("an input").deep_copy();
        // SAFETY: the input stands alone. These are the options of a portal that only goes forward, and has no workers.
        let plan = unsafe {
            Pg::new(sys::planner(input.raw(), std::ptr::null(), pg_sys::CURSOR_OPT_NO_SCROLL as i32, caller.params))
        };
        fetched::take(entry, number, plan.planTree().plan_rows());
        plan
    };
    let inputs = Vec::from_iter(entries.into_iter().enumerate().map(plan_input));
    // Citus cannot run in parallel mode.
    let statement = Some(choose(query, caller, planner)).filter(|statement| !statement.parallelModeNeeded())?;
    edit(statement, caller);
    attach(fetch::NAME, statement, &inputs, whole).map(|()| statement)
}

pub fn plan_as_stock<'a>(query: Pg<'a, Query>, planner: Planner<'_, 'a>) -> Pg<'a, PlannedStmt> {
    let statement = planning::CURRENT.during(None, || marker::during(None, || planner(query)).0).0;
    journal::note_plan(statement);
    statement
}

fn note_reason(id: i64, reason: Reason) {
    if !journal::is_kept() {
        statements::note_reason(id, reason);
    }
}

/// For a statement that we leave as it is. One that is cheap, or has nothing for us, gets no entry.
pub fn note_main_reason(id: i64, statement: Pg<PlannedStmt>, summary: &Summary) {
    summary.main_reason().filter(|_| !is_cheap(statement)).into_iter().for_each(|reason| note_reason(id, reason));
}

pub fn is_cheap(statement: Pg<PlannedStmt>) -> bool {
    cost(statement) < WORTH_REPLANNING * globals::cpu_operator_cost() && !settings::is_forced()
}

pub fn edit(statement: Pg<PlannedStmt>, caller: Caller) {
    let top = statement.planTree();
    // This spares the statements that only fetch a row by its key.
    let is_trivial = top.lefttree().is_none() && top.total_cost() < 4.0 * globals::random_page_cost();
    if !is_trivial || !statement.subplans().is_empty() || settings::is_forced() {
        journal::note_subplans(statement);
        let mut sites = Sites::of(statement, caller);
        if statement.parallelModeNeeded() {
            chunks::keep_rows(&sites);
        }
        registry::operators().iter().for_each(|operator| operator.edit_plan(&mut sites));
        show_opaque_nodes(&sites);
    }
}

pub fn choose<'a>(query: Pg<'a, Query>, caller: Caller, planner: Planner<'_, 'a>) -> Pg<'a, PlannedStmt> {
    let (may_rewrite, may_join_target) = (rewrite::may_apply(query), foreign_write::may_join_target(query));
    let plan_once = |query, has_foreign_write, markers| {
        plan_once(query, Planning::new(has_foreign_write, caller.is_read_whole), markers, planner)
    };
    // The planner changes its input.
    let original = (may_rewrite || may_join_target).then(|| query.deep_copy());
    let Planned { statement: plain, has_nodes, .. } = plan_once(query, false, None);
    let Some(original) = original else { return plain };
    let is_too_cheap = is_cheap(plain);
    let may_rewrite = may_rewrite && (!is_too_cheap || journal::is_kept());
    let must_replan = has_nodes || journal::is_kept();
    if may_join_target && (may_rewrite || must_replan) && foreign_write::is_in(plain) {
        journal::note_subqueries(original, Reason::ForeignWrite);
        return if must_replan { plan_once(original, true, None).statement } else { plain };
    }
    if !may_rewrite || (caller.is_cursor && !is_aggregated(plain)) || is_opaque(plain) {
        return plain;
    }
    let sites = Sites::of(plain, caller);
    if join::only_tests_few_rows(&sites) {
        return plain;
    }
    let Some(Rewritten { query, markers, changes, needs_fresh_snapshot }) =
        rewrite::apply(original, facts_of(&sites, caller))
    else {
        return plain;
    };
    let Planned { statement, markers, is_void, .. } = plan_once(query, false, Some(markers));
    if needs_fresh_snapshot {
        plan_cache::expire_with_transaction(statement);
    }
    // If one of the rewrites comes to nothing, none is used, and the sublinks are served in place.
    let unserved: Vec<_> = markers.iter().filter(|marker| !marker.is_served()).collect();
    unserved.iter().for_each(|marker| journal::note(marker.origin.subject, marker.failure()));
    // An inlined WITH query can vanish with the parts that read it, and the planner can drop a sublink but keep its join.
    if is_void
        || !unserved.is_empty()
        || is_opaque(statement)
        || compat::privilege_checks(statement) != compat::privilege_checks(plain)
    {
        journal::withdraw_rules(Reason::Complex);
        return plain;
    }
    let reason = match Reason::by_cost(cost(plain), cost(statement)) {
        Reason::WholePlan => Reason::Small,
        costs => costs,
    };
    markers.iter().for_each(|marker| journal::note(marker.origin.subject, reason));
    // Stock charges a hash join for storing each row, and a hashed subquery only for hashing it, though it stores it too.
    let storing = markers.iter().map(|marker| marker.inner_rows).sum::<f64>() * globals::cpu_tuple_cost();
    if settings::is_forced() || (!is_too_cheap && cost(statement) < cost(plain) + storing) {
        compat::drop_repeated_checks(statement, plain);
        summary::note_rewrites(changes);
        return statement;
    }
    journal::withdraw_rules(reason);
    plain
}

fn facts_of(sites: &Sites, caller: Caller) -> Facts {
    // The time to plan grows about with the square of the tables.
    let pairs = sites.nodes.iter().filter(|site| site.plan.as_scan().is_some_and(|scan| scan.scanrelid() > 0)).count()
        as f64
        / 2.0;
    let rows: f64 = sites.nodes.iter().map(|site| site.plan.plan_rows() * site.demand.scale).sum();
    let is_costly = cost(sites.statement) >= pairs * pairs * WORTH_REPLANNING * globals::cpu_operator_cost()
        && rows >= ROWS_WORTH_REPLANNING;
    Facts {
        is_read_whole: caller.is_read_whole,
        is_costly_to_run: is_costly || settings::is_forced(),
        wants_joins: if key_scan::is_promising(sites) {
            [Err(Reason::Indexed); 2]
        } else {
            lookup::leaves_to_joins(sites)
        },
    }
}

struct Planned<'a> {
    statement: Pg<'a, PlannedStmt>,
    has_nodes: bool,
    is_void: bool,
    markers: Vec<Marker>,
}

/// `markers` are present if the query has been rewritten.
fn plan_once<'a>(
    query: Pg<'a, Query>,
    planning: Planning,
    markers: Option<Vec<Marker>>,
    planner: Planner<'_, 'a>,
) -> Planned<'a> {
    let run = || marker::during(markers, || with_nodes(|| planner(query)));
    let (((statement, has_nodes), markers), planning) = planning::CURRENT.during(Some(planning), run);
    journal::note_plan(statement);
    Planned { statement, has_nodes, is_void: planning.is_some_and(|run| run.is_void), markers }
}

/// Whether another extension runs part of the statement in its own way. It may send the query's
/// text elsewhere, and a rewritten query is right only under our nodes.
pub fn is_opaque(statement: Pg<PlannedStmt>) -> bool {
    tree::plans(statement).into_iter().any(tree::is_opaque)
}

/// The ORDER BY of a subquery, a view or a function binds nobody, but stock keeps its order.
fn may_ask_for_order(query: Pg<Query>) -> bool {
    let is_plain = |table: Pg<RangeTblEntry>| matches!(table.rtekind(), RTEKind::RTE_RELATION | RTEKind::RTE_JOIN);
    !query.sortClause().is_empty() || !query.rtable().iter().all(is_plain)
}

fn cost(statement: Pg<PlannedStmt>) -> f64 {
    statement.planTree().total_cost()
}

/// A cursor over such a plan can neither go backward nor find a table's row.
fn is_aggregated(statement: Pg<PlannedStmt>) -> bool {
    statement.planTree().is::<pg_sys::Agg>() || tree::is_grouping(statement.planTree())
}
