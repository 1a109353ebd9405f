//! The subquery of an uncorrelated IN, ANY or ALL, which stock reads again for each row unless it hashes it.

use pgrx::pg_sys::{self, Node, NodeTag, OpExpr, Plan, PlannedStmt, SubLinkType, SubPlan};

use super::{NAME, indexes, is_tiny, read_ahead};
use crate::analysis::failure::can_fail_even_in_planning as can_fail;
use crate::analysis::plans::{
    Conduct, below_material, comparisons, conduct_of, conduct_of_expr, exec_param, has_rechecks, params_in,
};
use crate::analysis::sites::{Call, Sites};
use crate::analysis::tree;
use crate::expr::equality::Equality;
use crate::expr::ordering;
use crate::in_place::edit::{Comparison, Editor, pass_keys};
use crate::in_place::probe_plans::{Probe, TableScan};
use crate::in_place::{Key, Keys, PROBE_COST};
use crate::pg::walk::any_node;
use crate::pg::{Pg, compat, globals, settings, sys};

/// Index probes must be expected to cost this share of reading the subquery, to be preferred to hashing it at once.
const MAX_PROBED_SHARE: f64 = 0.5;
/// Against stock's hashed SubPlan, which takes less for each row than a lookup, the estimate may be a hundred times too low.
const MAX_HASHED_PROBED_SHARE: f64 = 0.01;

fn probe_for<'a>(
    statement: Pg<'a, PlannedStmt>,
    subplan: Pg<'a, SubPlan>,
    comparison: &Comparison<'a>,
) -> Option<Probe<'a>> {
    match (&comparison.keys, &comparison.exprs[..]) {
        (Keys::Equal(keys), &[[stored, _]])
            if comparison.keys_decide && exec_param(stored.without_relabel()).is_some() =>
        {
            indexes::find(statement, subplan, keys[0].equality)
        }
        _ => None,
    }
}

/// Whether an index answers the subquery, for rows that are expected to be few.
pub fn needs_few_probes<'a>(statement: Pg<'a, PlannedStmt>, top: Pg<'a, Plan>, calls: &[Call<'a>]) -> bool {
    let cost = calls.iter().map(|call| call.times).sum::<f64>() * PROBE_COST * globals::cpu_tuple_cost();
    let subplan = calls[0].subplan;
    let share = if subplan.useHashTable() { MAX_HASHED_PROBED_SHARE } else { MAX_PROBED_SHARE };
    cost < share * below_material(top).total_cost()
        && compare(statement, subplan).is_some_and(|comparison| probe_for(statement, subplan, &comparison).is_some())
}

pub fn serve<'a>(editor: &mut Editor<'a>, sites: &Sites<'a>, top: Pg<'a, Plan>, calls: &[Call<'a>]) -> Option<()> {
    let (statement, first) = (editor.statement, calls[0].subplan);
    let is_looped = calls.iter().any(|call| !call.subplan.useHashTable());
    // A key scan reads the subquery anyway, and EXPLAIN shows it there, where a probe's value has no name.
    let key_scans = sites.nodes.iter().filter(|site| tree::is_key_scan(site.plan));
    let may_probe = !key_scans.flat_map(|site| site.plan.initPlan().iter()).any(|it| it.plan_id() == first.plan_id());
    let is_wanted = !is_tiny(below_material(top))
        && (is_looped || settings::is_forced() || (may_probe && needs_few_probes(statement, top, calls)));
    // Such a hashed SubPlan drops the rows with a NULL, and evaluates its left side only if another is left.
    let hides_error = |call: &Call<'a>| {
        call.subplan.useHashTable() && call.subplan.unknownEqFalse() && can_fail(call.subplan.testexpr())
    };
    let comparison = (is_wanted && !calls.iter().any(hides_error)).then(|| compare(statement, first))??;
    let below = Some(conduct_of(statement, top)).filter(|&conduct| conduct < Conduct::Volatile)?;
    // Stock evaluates the left side only if the subquery has a row. So the lookup computes what could fail.
    let is_passed =
        |node: Pg<Node>| is_of_outer_row(node) || (stands_alone(node) && params_in(node).is_empty() && !can_fail(node));
    let is_all = first.subLinkType() == SubLinkType::ALL_SUBLINK;
    let nulls_matter = is_all || calls.iter().any(|call| !call.subplan.unknownEqFalse());
    let null_decides = calls.iter().all(|call| call.is_not_in());
    let operators = |keys: &Keys| match keys {
        Keys::Equal(keys) => keys.iter().map(|key| key.equality.operator()).collect(),
        _ => Vec::new(),
    };
    let probe = probe_for(statement, first, &comparison).filter(|_| may_probe && sites.is_stable(top));
    let reading = (read_ahead(below), probe.as_ref());
    let passing = editor.serve_sublink(NAME, first, &comparison, &is_passed, (nulls_matter, null_decides), reading);
    for subplan in calls.iter().map(|call| call.subplan) {
        let is_alike = |other: &Comparison<'a>| {
            operators(&other.keys) == operators(&comparison.keys)
                && other.exprs.iter().zip(&comparison.exprs).all(|(a, b)| sys::equal(a[0], b[0]))
        };
        if let Some(other) = compare(statement, subplan).filter(is_alike) {
            pass_keys(subplan, other.exprs.iter().map(|pair| pair[1]).collect(), &is_passed, passing);
        }
    }
    // No row passes a NOT IN whose subquery has a NULL.
    if let (Some(probe), [call]) = (&probe, calls)
        && let site = &sites.nodes[call.site]
        && null_decides
        && !site.is_fixed
        && probe.scan.quals.is_empty()
        && below == Conduct::Infallible
        && TableScan::of(statement, site.plan).is_some()
        && conduct_of(statement, site.plan) < Conduct::Volatile
        && site.loop_params.is_empty()
        && sites.is_in_main_plan(site)
        && !has_rechecks(statement)
    {
        editor.skip_if_null(site.place, probe);
    }
    Some(())
}

/// Only the SubPlan's own node can evaluate these.
fn is_of_outer_row(node: Pg<Node>) -> bool {
    use NodeTag::*;
    matches!(node.tag(), T_Var | T_Aggref | T_WindowFunc | T_GroupingFunc) || compat::reads_write_state(node)
}

/// Whether the node has a value apart from its parent, unlike a WHEN clause or the RETURNING of a JSON constructor.
fn stands_alone(node: Pg<Node>) -> bool {
    use NodeTag::*;
    matches!(node.tag(), T_FuncExpr | T_OpExpr | T_RelabelType | T_CoalesceExpr | T_FieldSelect | T_CaseExpr)
        && !any_node(node, |part| part.tag() == T_CaseTestExpr)
}

fn compare<'a>(statement: Pg<'a, PlannedStmt>, subplan: Pg<'a, SubPlan>) -> Option<Comparison<'a>> {
    let is_all = subplan.subLinkType() == SubLinkType::ALL_SUBLINK;
    let is_uncorrelated_test =
        (is_all || subplan.subLinkType() == SubLinkType::ANY_SUBLINK) && subplan.parParam().is_empty();
    let (test, columns) = (subplan.testexpr().filter(|_| is_uncorrelated_test)?, subplan.paramIds());
    let parts = comparisons(Some(test), is_all);
    let conduct = |expr: Pg<'a, Node>| conduct_of_expr(statement, expr, &columns);
    if conduct(test) > Conduct::Fallible || any_node(test, Pg::is::<SubPlan>) {
        return None;
    }
    let split = |part: Pg<'a, Node>| {
        let operation = part.cast::<OpExpr>().filter(|operation| sys::op_strict(operation.opno()))?;
        let [wanted, stored] = operation.args().exactly()?;
        let is_own = |param: &i32| columns.contains(param);
        let is_split = !params_in(wanted).iter().any(is_own)
            && params_in(stored).iter().all(is_own)
            && !any_node(stored, is_of_outer_row);
        is_split.then_some((operation, [stored, wanted]))
    };
    let (mut keys, mut exprs) = (Vec::new(), Vec::new());
    for (index, (operation, sides)) in parts.iter().enumerate().filter_map(|(index, &part)| Some((index, split(part)?)))
    {
        // `x <> ALL (S)` is decided by the rows on which `x = y` is not false.
        let operator = if is_all { sys::get_negator(operation.opno()) } else { operation.opno() };
        let types = [sides[1], sides[0]].map(Pg::result_type);
        let equality =
            (operator != pg_sys::InvalidOid).then(|| Equality::of(operator, types, operation.inputcollid())).flatten();
        // A later column is compared only where the earlier ones are not unequal.
        if let Some(equality) = equality.filter(|_| index == 0 || sides.map(conduct) == [Conduct::Infallible; 2]) {
            keys.push(Key { equality, stored_is_left: false, matches_null: false, arm: 0 });
            exprs.push(sides);
        }
    }
    if let Some(first) = exprs.first() {
        let keys_decide = keys.len() == parts.len() && parts.len() == columns.len();
        return Some(Comparison {
            key_can_fail: conduct(first[0]) != Conduct::Infallible,
            keys: Keys::Equal(keys),
            exprs,
            keys_decide,
        });
    }
    let (operation, [stored, _]) = split(test).filter(|_| columns.len() == 1)?;
    exec_param(stored.without_relabel())?;
    // `x > ALL (S)` fails first at the greatest value, and `x > ANY (S)` holds first at the least.
    let function = ordering::further_than(operation.opno(), (stored.result_type(), operation.inputcollid()), is_all)?;
    let keys = Keys::Extreme { function, kind: stored.result_type(), collation: operation.inputcollid() };
    Some(Comparison { keys, exprs: Vec::new(), keys_decide: true, key_can_fail: false })
}
