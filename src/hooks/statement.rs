//! Planning a statement: as it stands, and with its subqueries rewritten if it has any for us.

use pgrx::pg_sys::{self, CmdType, CustomScan, NodeTag, Plan, PlannedStmt, Query};

use super::{activation, foreign_write};
use crate::analysis::planning::{self, Planning};
use crate::analysis::{Reason, journal, tree};
use crate::node::plan::with_nodes;
use crate::node::registry;
use crate::pg::settings::{self, Mode};
use crate::pg::{Pg, compat, globals, sys};
use crate::rewrite::marker::{self, Marker};
use crate::rewrite::{self, Outcome, PlainPlan, Style};

/// In multiples of `cpu_operator_cost`. A cheaper plan runs in about the time that planning again would take.
const WORTH_REPLANNING: f64 = 60_000.0;
/// The indexed form of NOT IN can end up as a hash join too. Then the direct form is to be preferred.
const INDEXED_HANDICAP: f64 = 1.1;

type Planner<'f, 'a> = &'f dyn Fn(Pg<'a, Query>) -> Pg<'a, PlannedStmt>;

/// Who has asked for a plan.
#[derive(Clone, Copy)]
pub struct Caller {
    /// It may stop after one row, as PL/pgSQL's SELECT INTO does.
    pub is_function: bool,
    /// It has not given the values of any `$1`, so the plan may have such parameters.
    pub is_generic: bool,
}

pub fn plan<'a>(query: Pg<'a, Query>, options: u32, caller: Caller, planner: Planner<'_, 'a>) -> Pg<'a, PlannedStmt> {
    if settings::MODE.get() == Mode::Off || !activation::is_created() {
        let statement = planning::CURRENT.during(None, || marker::during(None, || planner(query)).0).0;
        journal::note_plan(statement);
        return statement;
    }
    let statement = choose(query, options, caller.is_function, planner);
    // A plan with neither subplans nor parameters repeats nothing.
    if (caller.is_generic || !statement.subplans().is_empty() || statement.has_exec_params()) && !is_opaque(statement) {
        registry::operators().iter().for_each(|operator| operator.edit_plan(statement));
    }
    statement
}

fn choose<'a>(
    query: Pg<'a, Query>,
    options: u32,
    is_in_function: bool,
    planner: Planner<'_, 'a>,
) -> Pg<'a, PlannedStmt> {
    let work = rewrite::survey(query, is_in_function);
    let may_join_target = foreign_write::may_join_target(query);
    if !work.has_work && !may_join_target {
        return plan_once(query, false, None, planner).statement;
    }
    // The planner changes its input.
    let original = query.deep_copy();
    let Planned { statement: mut plain, has_nodes, .. } = plan_once(query, false, None, planner);
    let has_foreign_write = may_join_target && (work.has_work || has_nodes) && foreign_write::is_in(plain);
    if has_foreign_write && has_nodes {
        plain = plan_once(original.deep_copy(), true, None, planner).statement;
    }
    if !work.has_work {
        return plain;
    }
    let plain_cost = cost(plain, options);
    let worth_replanning = WORTH_REPLANNING * globals::cpu_operator_cost();
    let is_too_cheap = plain_cost < worth_replanning && !settings::is_forced();
    if (is_too_cheap && !journal::is_kept()) || cursor_needs(plain, options) || is_opaque(plain) {
        return plain;
    }
    // An inlined WITH query can vanish with the parts that read it, and the planner can drop a sublink but keep its join.
    let checks = compat::privilege_checks(plain);
    let keeps_checks = |rewritten: &Rewritten| compat::privilege_checks(rewritten.statement) == checks;
    let has_foreign_scan = tree::plans(plain).into_iter().any(|plan| plan.tag() == NodeTag::T_ForeignScan);
    let facts = PlainPlan {
        has_foreign_scan,
        has_foreign_write,
        has_index_probes: !settings::is_forced() && has_index_probes(plain),
    };
    let plan_as = |style| {
        plan_rewritten(rewrite::apply(original, is_in_function, style, facts), has_foreign_write, options, planner)
            .filter(keeps_checks)
    };
    if settings::is_forced() {
        return plan_as(Style::Hashed).map_or(plain, |rewritten| rewritten.statement);
    }
    let indexed = (work.has_indexed_form && !has_foreign_scan).then(|| plan_as(Style::Indexed)).flatten();
    let indexed = indexed.map(|rewritten| Rewritten { cost: rewritten.cost * INDEXED_HANDICAP, ..rewritten });
    let indexed = indexed.filter(|indexed| !is_too_cheap && indexed.cost < plain_cost);
    let is_settled = indexed.as_ref().is_some_and(|indexed| indexed.cost < worth_replanning);
    let hashed = (!is_settled || journal::is_kept()).then(|| plan_as(Style::Hashed)).flatten();
    let best = [hashed.as_ref().filter(|_| !is_settled), indexed.as_ref()]
        .into_iter()
        .flatten()
        .min_by(|a, b| a.cost.total_cmp(&b.cost));
    let chosen = best.filter(|best| best.cost < plain_cost && !is_too_cheap);
    if let Some(hashed) = &hashed {
        let reason = Reason::Cost { stock: plain_cost, ours: cost(hashed.statement, options) };
        hashed.markers.iter().for_each(|marker| journal::note(marker.origin.subject, reason));
    }
    chosen.map_or(plain, |rewritten| rewritten.statement)
}

struct Rewritten<'a> {
    statement: Pg<'a, PlannedStmt>,
    /// For comparison with the plain statement's.
    cost: f64,
    markers: Vec<Marker>,
}

/// If one of the rewrites comes to nothing, none is used, and the sublinks are served in place.
fn plan_rewritten<'a>(
    (query, outcome): (Pg<'a, Query>, Outcome),
    has_foreign_write: bool,
    options: u32,
    planner: Planner<'_, 'a>,
) -> Option<Rewritten<'a>> {
    let markers = outcome.has_work.then_some(outcome.markers)?;
    let Planned { statement, markers, .. } = plan_once(query, has_foreign_write, Some(markers), planner);
    markers
        .iter()
        .filter(|marker| !marker.is_served())
        .for_each(|marker| journal::note(marker.origin.subject, marker.failure()));
    let cost = cost(statement, options) - hashing_cost(&markers);
    (markers.iter().all(Marker::is_served) && !is_opaque(statement)).then_some(Rewritten { statement, cost, markers })
}

/// Whether some subplan looks up a value of its outer row in an index.
fn has_index_probes(statement: Pg<PlannedStmt>) -> bool {
    let correlated = statement.subplans().entries().flatten().filter(|plan| !plan.extParam().is_empty());
    tree::plans_under(correlated).into_iter().any(|plan| {
        matches!(plan.tag(), NodeTag::T_IndexScan | NodeTag::T_IndexOnlyScan | NodeTag::T_BitmapIndexScan)
            && !plan.extParam().is_empty()
    })
}

struct Planned<'a> {
    statement: Pg<'a, PlannedStmt>,
    has_nodes: bool,
    markers: Vec<Marker>,
}

/// `markers` are present if the query has been rewritten.
fn plan_once<'a>(
    query: Pg<'a, Query>,
    has_foreign_write: bool,
    markers: Option<Vec<Marker>>,
    planner: Planner<'_, 'a>,
) -> Planned<'a> {
    let run = || marker::during(markers, || with_nodes(|| planner(query)));
    let ((statement, has_nodes), markers) = planning::CURRENT.during(Some(Planning::new(has_foreign_write)), run).0;
    journal::note_plan(statement);
    Planned { statement, has_nodes, markers }
}

/// Whether another extension runs part of the statement in its own way. It may send the query's
/// text elsewhere, and a rewritten query is right only under our nodes.
pub fn is_opaque(statement: Pg<PlannedStmt>) -> bool {
    let mut scans = tree::plans(statement).into_iter().filter_map(Pg::cast::<CustomScan>);
    scans.any(|scan| scan.scanrelid() == 0 && scan.custom_plans().is_empty() && scan.lefttree().is_none())
}

fn cost(statement: Pg<PlannedStmt>, options: u32) -> f64 {
    let plan = statement.planTree();
    let fraction = if options & pg_sys::CURSOR_OPT_FAST_PLAN != 0 { globals::cursor_tuple_fraction() } else { 1.0 };
    plan.startup_cost() + fraction * (plan.total_cost() - plan.startup_cost())
}

/// Stock charges a hash join for storing each row, and a hashed subquery only for hashing it, though it stores it too.
fn hashing_cost(markers: &[Marker]) -> f64 {
    markers.iter().map(|marker| marker.inner_rows).sum::<f64>() * globals::cpu_tuple_cost()
}

/// Whether this could be a cursor that can do something with this plan that it could not with a join.
fn cursor_needs(statement: Pg<PlannedStmt>, options: u32) -> bool {
    let has = |option: u32| options & option != 0;
    let is_declared = has(pg_sys::CURSOR_OPT_FAST_PLAN);
    let may_be_cursor = is_declared || !has(pg_sys::CURSOR_OPT_PARALLEL_OK | pg_sys::CURSOR_OPT_NO_SCROLL);
    if statement.commandType() != CmdType::CMD_SELECT || !may_be_cursor {
        return false;
    }
    // With neither SCROLL nor NO SCROLL, a cursor goes backward if its plan can.
    let is_unspecified = !has(pg_sys::CURSOR_OPT_SCROLL | pg_sys::CURSOR_OPT_NO_SCROLL);
    let goes_backward = is_unspecified && sys::ExecSupportsBackwardScan(statement.planTree());
    goes_backward || (statement.rowMarks().is_empty() && has_current_row(statement.planTree()))
}

/// Whether WHERE CURRENT OF could find a table's row under this plan.
fn has_current_row(plan: Pg<Plan>) -> bool {
    use NodeTag::*;
    match plan.tag() {
        T_SeqScan | T_SampleScan | T_IndexScan | T_IndexOnlyScan | T_BitmapHeapScan | T_TidScan | T_TidRangeScan
        | T_ForeignScan => true,
        T_CustomScan => plan.to::<CustomScan>().scanrelid() != 0,
        T_Append => plan.to::<pg_sys::Append>().appendplans().iter().any(has_current_row),
        T_SubqueryScan => has_current_row(plan.to::<pg_sys::SubqueryScan>().subplan()),
        T_Result | T_Limit => plan.lefttree().is_some_and(has_current_row),
        _ => false,
    }
}
