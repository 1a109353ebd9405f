//! Replacing a sublink by columns that mark joins compute.
//!
//! ```sql
//! SELECT * FROM t WHERE a = 1 OR x IN (SELECT y FROM s)
//! SELECT * FROM t LEFT JOIN (SELECT y, true AS mark FROM s OFFSET 0) s ON x = y WHERE a = 1 OR coalesce(mark, false)
//! ```
//!
//! These are equal only because our node returns each row of `t` once. One join on `x = y` tells whether IN is true,
//! and one on `(x = y) IS NOT FALSE` whether it is false. Only where NULL matters are both needed.

use std::ptr::null_mut;

use pgrx::pg_sys::{self, CaseExpr, CaseWhen, CoalesceExpr, Node, NodeTag, Query, Var};

use super::build::{add_output, fence, from_outer_join, left_join, select_from};
use super::marker::make_marker;
use super::position::Matters;
use super::redundant;
use super::sublink::{Sublink, refers_to_level};
use crate::expr::spellings::conjuncts;
use crate::pg::walk::{any_node, substitute};
use crate::pg::{List, Pg, Slot, Tree, make, sys};

/// The conditions that move from a correlated subquery to the join must be plain expressions.
pub fn is_possible(link: &Sublink) -> bool {
    let is_plain = |tree: Option<Pg<Node>>| {
        !any_node(tree, |node| matches!(node.tag(), NodeTag::T_SubLink | NodeTag::T_Aggref | NodeTag::T_GroupingFunc))
    };
    let is_movable = |condition: Pg<Node>| is_plain(Some(condition)) || !refers_to_level(condition, 1);
    !link.is_correlated
        || ((link.equalities.is_empty() || is_plain(link.subquery.targetList().tree()))
            && conjuncts(link.subquery.from().quals()).into_iter().all(is_movable))
}

/// The expression that stands for the sublink. `has_match` makes one for whether a row matches, or could if it is passed true.
pub fn replace<'a>(
    link: &Sublink<'a>,
    matters: Matters,
    mut has_match: impl FnMut(bool) -> Pg<'a, Node>,
) -> Pg<'a, Node> {
    let value = match if link.is_negated { matters.negated() } else { matters } {
        _ if link.equalities.is_empty() => has_match(false),
        Matters::Truth => has_match(false),
        Matters::Falsehood => has_match(true),
        // SAFETY: this is `CASE WHEN matches THEN true WHEN could_match THEN NULL ELSE false END`.
        Matters::Value => unsafe {
            let branches = [false, true].map(|is_unknown| {
                let when = make::<CaseWhen>();
                set!(when, expr: has_match(is_unknown).raw().cast(), result: sys::makeBoolConst(true, is_unknown).raw().cast(), location: -1);
                when
            });
            let (case, otherwise) = (make::<CaseExpr>(), sys::makeBoolConst(false, false));
            set!(case, casetype: pg_sys::BOOLOID, args: List::from_iter(branches).raw(), defresult: otherwise.raw().cast(), location: -1);
            case.node()
        },
    };
    if link.is_negated { sys::make_notclause(value) } else { value }
}

/// Joins `rows` to the subquery, and returns the mark.
///
/// # Safety
/// `rows` must be a part of the query's FROM, and nothing else use the sublink's trees.
pub unsafe fn join<'a>(
    query: Pg<'a, Query>,
    rows: Slot<'a>,
    link: Sublink<'a>,
    unknown_matches: bool,
    marker: usize,
) -> Pg<'a, Node> {
    let index = query.rtable().len() as i32 + 1;
    // SAFETY: the caller vouches for it. The subquery gets range table index `index`, and the join the next.
    unsafe {
        redundant::drop_all(link.subquery);
        let Inner { subquery, equalities, correlation } =
            if link.is_correlated { decorrelate(&link, index) } else { wrap(&link, index) };
        let mark = add_output(subquery, index, sys::makeBoolConst(true, false));
        // The fence keeps the planner from moving the subquery's own joins above ours.
        fence(subquery);

        let condition = if unknown_matches {
            let marker = make_marker(marker, sys::make_ands_explicit(equalities), true);
            sys::make_ands_explicit(correlation.append(marker))
        } else {
            make_marker(marker, sys::make_ands_explicit(equalities.iter().chain(correlation.iter()).collect()), false)
        };
        left_join(query, rows, subquery, condition);
        // COALESCE is not strict, so `reduce_outer_joins` cannot make an inner join of ours.
        let (value, arguments) = (
            make::<CoalesceExpr>(),
            List::from_iter([from_outer_join(mark, index + 1), sys::makeBoolConst(false, false)]),
        );
        set!(value, coalescetype: pg_sys::BOOLOID, args: arguments.raw(), location: -1);
        value.node()
    }
}

/// The inner side of a mark join, and the conditions on it.
struct Inner<'a> {
    subquery: Pg<'a, Query>,
    equalities: List<'a, Node>,
    correlation: List<'a, Node>,
}

/// # Safety
/// As for `join`. The result will have range table index `index`.
unsafe fn wrap<'a>(link: &Sublink<'a>, index: i32) -> Inner<'a> {
    // SAFETY: the subquery moves one level down.
    unsafe {
        sys::IncrementVarSublevelsUp(link.subquery.node(), 1, 1);
        let subquery = select_from(link.subquery);
        let pass_on = |output| add_output(subquery, index, sys::makeVarFromTargetEntry(1, output).node()).node();
        Inner { subquery, equalities: link.condition(link.subquery.targetList(), pass_on), correlation: List::NIL }
    }
}

/// # Safety
/// As for `wrap`.
unsafe fn decorrelate<'a>(link: &Sublink<'a>, index: i32) -> Inner<'a> {
    let (subquery, outputs) = (link.subquery, link.subquery.targetList());
    let (correlated, local): (Vec<_>, Vec<_>) =
        conjuncts(subquery.from().quals()).into_iter().partition(|&condition| refers_to_level(condition, 1));
    // SAFETY: an expression that moves up a level gets the subquery's own columns as new outputs.
    unsafe {
        set!(subquery, targetList: null_mut(), distinctClause: null_mut(), sortClause: null_mut(), limitCount: null_mut());
        set!(subquery.from(), quals: sys::make_ands_explicit(local.into_iter().collect()).raw());
        let lift = |expr: Pg<'a, Node>| {
            let lifted = substitute(expr, |node| {
                let var = node.cast::<Var>()?.deep_copy();
                if var.varlevelsup() == 0 {
                    return Some(add_output(subquery, index, var.node()).node());
                }
                set!(var, varlevelsup: var.varlevelsup() - 1);
                Some(var.node())
            });
            lifted.expect("an expression")
        };
        let equalities = link.condition(outputs, |output| lift(output.expr().deep_copy()));
        Inner { subquery, equalities, correlation: correlated.into_iter().map(lift).collect() }
    }
}
