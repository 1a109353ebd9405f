//! Planning a statement: as it stands, and with its subqueries rewritten if it has any for us.

use pgrx::pg_sys::{self, CmdType, NodeTag, Plan, PlannedStmt, Query};

use super::marker::Marker;
use super::rewrite::{self, PlainPlan, Style};
use super::session::{self, Session};
use super::{aggregate, foreign_write, journal, set_operation, tree};
use crate::pg::node::{Pg, items};
use crate::pg::reason::Reason;
use crate::pg::settings::{self, Mode};
use crate::pg::sys;
use crate::pg::{activation, compat};

/// In multiples of `cpu_operator_cost`. A cheaper plan runs in about the time that planning again would take.
const WORTH_REPLANNING: f64 = 60_000.0;
/// The indexed form of NOT IN can end up as a hash join too. Then the direct form is to be preferred.
const INDEXED_HANDICAP: f64 = 1.1;

type Planner<'a> = &'a dyn Fn(Pg<Query>) -> Pg<PlannedStmt>;

pub fn plan(query: Pg<Query>, options: u32, planner: Planner) -> Pg<PlannedStmt> {
    if settings::MODE.get() == Mode::Off || !activation::is_created() {
        let statement = session::run(None, || planner(query)).0;
        journal::note_plan(statement);
        return statement;
    }
    let work = rewrite::survey(query);
    let may_join_target = foreign_write::may_join_target(query);
    if !work.has_work && !may_join_target {
        return plan_once(query, Session::default(), planner).0;
    }
    // The planner changes its input.
    let original = query.deep_copy();
    let (mut plain, session) = plan_once(query, Session::default(), planner);
    let has_foreign_write = may_join_target && (work.has_work || session.has_nodes) && foreign_write::is_in(plain);
    if has_foreign_write && session.has_nodes {
        plain = plan_once(original.deep_copy(), Session { has_foreign_write, ..Session::default() }, planner).0;
    }
    if !work.has_work {
        return plain;
    }
    let plain_cost = cost(plain, options);
    // SAFETY: backends have one thread.
    let worth_replanning = WORTH_REPLANNING * unsafe { pg_sys::cpu_operator_cost };
    let is_too_cheap = plain_cost < worth_replanning && !settings::is_forced();
    if (is_too_cheap && !journal::is_kept()) || cursor_needs(plain, options) || is_opaque(plain) {
        return plain;
    }
    // An inlined WITH query can vanish with the parts that read it, and the planner can drop a sublink but keep its join.
    let checks = compat::privilege_checks(plain);
    let keeps_checks = |rewritten: &Rewritten| compat::privilege_checks(rewritten.statement) == checks;
    let has_foreign_scan = tree::plans(plain).into_iter().any(|plan| plan.tag() == NodeTag::T_ForeignScan);
    let facts = PlainPlan { has_foreign_scan, has_foreign_write };
    let plan_as = |style| plan_rewritten(original, style, facts, options, planner).filter(keeps_checks);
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

struct Rewritten {
    statement: Pg<PlannedStmt>,
    /// For comparison with the plain statement's.
    cost: f64,
    markers: Vec<Marker>,
}

fn plan_rewritten(
    original: Pg<Query>,
    style: Style,
    plain: PlainPlan,
    options: u32,
    planner: Planner,
) -> Option<Rewritten> {
    // If some rewrites come to nothing, the others get one more try.
    let mut declined = Vec::new();
    for _ in 0..2 {
        let (query, outcome) = rewrite::apply(original, style, &declined, plain);
        if !outcome.has_work {
            break;
        }
        let (markers, has_foreign_write) = (outcome.markers, plain.has_foreign_write);
        let session = Session { is_rewritten: true, has_foreign_write, markers, ..Session::default() };
        let (statement, Session { markers, .. }) = plan_once(query, session, planner);
        if markers.iter().all(Marker::is_served) {
            let cost = cost(statement, options) - hashing_cost(&markers);
            return (!is_opaque(statement)).then_some(Rewritten { statement, cost, markers });
        }
        for marker in markers.iter().filter(|marker| !marker.is_served()) {
            declined.push(marker.origin.test);
            journal::note(marker.origin.subject, marker.failure());
        }
    }
    None
}

fn plan_once(query: Pg<Query>, session: Session, planner: Planner) -> (Pg<PlannedStmt>, Session) {
    let (statement, session) = session::run(Some(session), || planner(query));
    let session = session.expect("the session is handed back");
    session.set_operations.iter().for_each(|&(scan, leftmost)| set_operation::name_columns(scan, leftmost));
    if session.has_nodes {
        aggregate::push_down(statement);
    }
    journal::note_plan(statement);
    (statement, session)
}

/// Whether another extension runs part of the statement in its own way. It may send the query's
/// text elsewhere, and a rewritten query is right only under our nodes.
pub fn is_opaque(statement: Pg<PlannedStmt>) -> bool {
    let mut scans = tree::plans(statement).into_iter().filter_map(|plan| plan.cast::<pg_sys::CustomScan>());
    scans.any(|scan| scan.scan.scanrelid == 0 && scan.custom_plans.is_null() && scan.scan.plan.lefttree.is_null())
}

fn cost(statement: Pg<PlannedStmt>, options: u32) -> f64 {
    let plan = Pg::of(statement.planTree);
    // SAFETY: backends have one thread.
    let fraction =
        if options & pg_sys::CURSOR_OPT_FAST_PLAN != 0 { unsafe { pg_sys::cursor_tuple_fraction } } else { 1.0 };
    plan.startup_cost + fraction * (plan.total_cost - plan.startup_cost)
}

/// Stock charges a hash join for storing each row, and a hashed subquery only for hashing it, though it stores it too.
fn hashing_cost(markers: &[Marker]) -> f64 {
    // SAFETY: backends have one thread.
    markers.iter().map(|marker| marker.inner_rows).sum::<f64>() * unsafe { pg_sys::cpu_tuple_cost }
}

/// Whether this could be a cursor that can do something with this plan that it could not with a join.
fn cursor_needs(statement: Pg<PlannedStmt>, options: u32) -> bool {
    let has = |option: u32| options & option != 0;
    let is_declared = has(pg_sys::CURSOR_OPT_FAST_PLAN);
    let may_be_cursor = is_declared || !has(pg_sys::CURSOR_OPT_PARALLEL_OK | pg_sys::CURSOR_OPT_NO_SCROLL);
    if statement.commandType != CmdType::CMD_SELECT || !may_be_cursor {
        return false;
    }
    // With neither SCROLL nor NO SCROLL, a cursor goes backward if its plan can.
    let is_unspecified = !has(pg_sys::CURSOR_OPT_SCROLL | pg_sys::CURSOR_OPT_NO_SCROLL);
    // SAFETY: the plan is complete.
    let goes_backward = is_unspecified && unsafe { sys::ExecSupportsBackwardScan(statement.planTree) };
    goes_backward || (statement.rowMarks.is_null() && has_current_row(Pg::of(statement.planTree)))
}

/// Whether WHERE CURRENT OF could find a table's row under this plan.
fn has_current_row(plan: Pg<Plan>) -> bool {
    use NodeTag::*;
    match plan.tag() {
        T_SeqScan | T_SampleScan | T_IndexScan | T_IndexOnlyScan | T_BitmapHeapScan | T_TidScan | T_TidRangeScan
        | T_ForeignScan => true,
        T_CustomScan => plan.view::<pg_sys::Scan>().scanrelid != 0,
        T_Append => items(plan.view::<pg_sys::Append>().appendplans).any(has_current_row),
        T_SubqueryScan => has_current_row(Pg::of(plan.view::<pg_sys::SubqueryScan>().subplan)),
        T_Result | T_Limit => Pg::maybe(plan.lefttree).is_some_and(has_current_row),
        _ => false,
    }
}
