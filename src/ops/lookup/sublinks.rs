//! The subquery of an uncorrelated IN, ANY or ALL, which stock reads again for each row unless it hashes it.

use pgrx::pg_sys::{self, BoolExpr, BoolExprType, Node, NodeTag, OpExpr, PlannedStmt, SubLinkType, SubPlan};

use super::{is_tiny, read_ahead};
use crate::analysis::failure::can_fail_even_in_planning as can_fail;
use crate::analysis::plans::{Conduct, conduct_of, conduct_of_expr, exec_param, params_in};
use crate::expr::equality::Equality;
use crate::expr::ordering;
use crate::in_place::edit::{Caution, Editor, pass_keys};
use crate::in_place::{Key, Keys};
use crate::pg::walk::any_node;
use crate::pg::{Pg, compat, settings, sys};

/// What a SubPlan's `testexpr` compares.
struct Comparison<'a> {
    keys: Keys,
    /// For each key, the subquery's side and the outer row's.
    exprs: Vec<[Pg<'a, Node>; 2]>,
    keys_decide: bool,
    key_can_fail: bool,
}

/// A partitioned table has a copy of the SubPlan in each partition's scan, and all have one plan.
pub fn serve<'a>(editor: &mut Editor<'a>, subplans: &[Pg<'a, SubPlan>]) {
    let is_looped = |subplan: &Pg<SubPlan>| {
        matches!(subplan.subLinkType(), SubLinkType::ANY_SUBLINK | SubLinkType::ALL_SUBLINK)
            && subplan.parParam().is_empty()
            && (!subplan.useHashTable() || settings::is_forced())
    };
    let mut looped: Vec<_> = subplans.iter().copied().filter(is_looped).collect();
    looped.sort_by_key(|subplan| subplan.plan_id());
    looped.chunk_by(|a, b| a.plan_id() == b.plan_id()).for_each(|copies| _ = serve_copies(editor, copies));
}

fn serve_copies<'a>(editor: &mut Editor<'a>, copies: &[Pg<'a, SubPlan>]) -> Option<()> {
    let statement = editor.statement;
    let top = statement.subplans().numbered(copies[0].plan_id())?;
    let child = top.lefttree().filter(|_| top.tag() == NodeTag::T_Material).unwrap_or(top);
    let comparison = compare(statement, copies[0]).filter(|_| !is_tiny(child))?;
    let below = Some(conduct_of(statement, top)).filter(|&conduct| conduct < Conduct::Volatile)?;
    // Stock evaluates the left side only if the subquery has a row. So the lookup computes what could fail.
    let is_passed =
        |node: Pg<Node>| is_of_outer_row(node) || (stands_alone(node) && params_in(node).is_empty() && !can_fail(node));
    let nulls_matter =
        copies.iter().any(|subplan| !subplan.unknownEqFalse() || subplan.subLinkType() == SubLinkType::ALL_SUBLINK);
    let Comparison { keys, exprs, keys_decide, key_can_fail } = comparison;
    let caution = Caution { read_ahead: read_ahead(below), key_can_fail };
    let operators = |keys: &Keys| match keys {
        Keys::Equal(keys) => keys.iter().map(|key| key.equality.operator()).collect(),
        Keys::Extreme { .. } => Vec::new(),
    };
    let (own_operators, own_exprs) = (operators(&keys), exprs.clone());
    let passing = editor.serve_sublink(copies[0], (keys, &exprs), &is_passed, (keys_decide, nulls_matter), caution);
    for &subplan in copies.iter().filter(|subplan| subplan.parParam().is_empty()) {
        let is_alike = |other: &Comparison<'a>| {
            operators(&other.keys) == own_operators
                && other.exprs.iter().zip(&own_exprs).all(|(a, b)| sys::equal(a[0], b[0]))
        };
        if let Some(other) = compare(statement, subplan).filter(is_alike) {
            pass_keys(subplan, other.exprs.iter().map(|pair| pair[1]).collect(), &is_passed, passing);
        }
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
    let (test, columns) = (subplan.testexpr()?, subplan.paramIds());
    let is_all = subplan.subLinkType() == SubLinkType::ALL_SUBLINK;
    let connective = if is_all { BoolExprType::OR_EXPR } else { BoolExprType::AND_EXPR };
    let parts: Vec<Pg<Node>> = match test.cast::<BoolExpr>() {
        Some(all) if all.boolop() == connective => all.args().iter().collect(),
        _ => vec![test],
    };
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
            keys.push(Key { equality, stored_is_left: false });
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
    let keys = Keys::Extreme { function, collation: operation.inputcollid() };
    Some(Comparison { keys, exprs: Vec::new(), keys_decide: true, key_can_fail: false })
}
