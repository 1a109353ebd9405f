//! Replacing a subquery test by columns that mark joins compute.
//!
//! The rows are left-joined to `SELECT y, true FROM subquery OFFSET 0`. Our node
//! returns each of them once, so the second column says whether there was a match.
//! One join on `x = y` tells whether IN is true, and one on `(x = y) IS NOT FALSE`
//! whether it is false. Only where NULL matters are both needed.

use std::ptr::null_mut;

use pgrx::pg_sys::{self, CaseExpr, CaseWhen, CoalesceExpr, JoinExpr, List, Node, NodeTag, Query, RangeTblEntry, Var};

use super::marker::make_marker;
use super::position::{Matters, Slot};
use super::subquery::{Test, add_output, add_to_range_table, conjuncts, fence, refers_to_level, select_from};
use crate::pg::compat;
use crate::pg::node::{Pg, append, copy, items, list_of, make, pointers};
use crate::pg::sys;
use crate::pg::walk::{any_node, substitute};

/// The conditions that move from a correlated subquery to the join must be plain expressions.
pub fn is_possible(test: &Test) -> bool {
    let is_plain = |tree: *mut Node| {
        !any_node(tree, &mut |node| {
            matches!(node.tag(), NodeTag::T_SubLink | NodeTag::T_Aggref | NodeTag::T_GroupingFunc)
        })
    };
    let is_movable = |condition: Pg<Node>| is_plain(condition.raw()) || !refers_to_level(condition.raw(), 1);
    !test.is_correlated
        || ((test.equalities.is_empty() || is_plain(test.subquery.targetList.cast()))
            && conjuncts(Pg::of(test.subquery.jointree).quals).into_iter().all(is_movable))
}

/// The expression that stands for the sublink. `has_match` makes one for whether a row matches, or could if it is passed true.
pub fn replace(test: &Test, matters: Matters, mut has_match: impl FnMut(bool) -> *mut Node) -> *mut Node {
    // SAFETY: these only allocate.
    unsafe {
        let value = match if test.is_negated { matters.negated() } else { matters } {
            _ if test.equalities.is_empty() => has_match(false),
            Matters::Truth => has_match(false),
            Matters::Falsehood => has_match(true),
            Matters::Value => {
                let arms = [false, true].map(|is_unknown| {
                    let mut arm = make::<CaseWhen>();
                    (arm.expr, arm.result, arm.location) =
                        (has_match(is_unknown).cast(), sys::makeBoolConst(true, is_unknown).cast(), -1);
                    arm.raw()
                });
                let mut case = make::<CaseExpr>();
                (case.casetype, case.args, case.location) = (pg_sys::BOOLOID, list_of(arms), -1);
                case.defresult = sys::makeBoolConst(false, false).cast();
                case.node()
            }
        };
        if test.is_negated { sys::make_notclause(value.cast()).cast() } else { value }
    }
}

/// Joins `rows` to the subquery, and returns the mark.
pub fn join(mut query: Pg<Query>, mut rows: Slot, test: Test, unknown_matches: bool, marker: usize) -> *mut Node {
    let index = pointers::<Node>(query.rtable).len() as i32 + 1;
    super::needless::drop_all(test.subquery);
    // SAFETY: the trees are our own copies, and these calls only allocate.
    unsafe {
        let (inner, equalities, correlation) =
            if test.is_correlated { decorrelate(&test, index) } else { wrap(&test, index) };
        let mark = add_output(inner, index, sys::makeBoolConst(true, false));
        // The fence keeps the planner from moving the subquery's own joins above ours.
        fence(inner);

        let mut join = make::<JoinExpr>();
        (join.jointype, join.larg, join.rarg) =
            (pg_sys::JoinType::JOIN_LEFT, *rows, add_to_range_table(query, inner).node());
        join.quals = if unknown_matches {
            let marker = make_marker(marker, sys::make_ands_explicit(equalities), true);
            sys::make_ands_explicit(append(correlation, marker.raw())).cast()
        } else {
            make_marker(marker, sys::make_ands_explicit(sys::list_concat(equalities, correlation)), false).raw()
        };
        let mut entry = make::<RangeTblEntry>();
        (entry.rtekind, entry.jointype) = (pg_sys::RTEKind::RTE_JOIN, join.jointype);
        entry.eref = sys::makeAlias(c"unnamed_join".as_ptr(), null_mut());
        query.rtable = append(query.rtable, entry.raw());
        join.rtindex = index + 1;
        *rows = join.node();

        compat::nulling_rels(mark.view()).into_iter().for_each(|mut set| *set = sys::bms_make_singleton(join.rtindex));
        // The planner cannot see through this, and so cannot make an inner join of ours.
        let mut value = make::<CoalesceExpr>();
        (value.coalescetype, value.location) = (pg_sys::BOOLOID, -1);
        value.args = list_of([mark.node(), sys::makeBoolConst(false, false)]);
        value.node()
    }
}

/// These return the inner side of the join, which will have range table index `index`, and the conditions on it.
fn wrap(test: &Test, index: i32) -> (Pg<Query>, *mut List, *mut List) {
    // SAFETY: the subquery is our own copy, and moves one level down.
    unsafe { sys::IncrementVarSublevelsUp(test.subquery.node(), 1, 1) };
    let inner = select_from(test.subquery);
    // SAFETY: this only allocates.
    let equalities = test.condition(|param| {
        add_output(inner, index, unsafe { sys::makeVarFromTargetEntry(1, test.output(param).raw()) }.cast()).node()
    });
    (inner, equalities, null_mut())
}

fn decorrelate(test: &Test, index: i32) -> (Pg<Query>, *mut List, *mut List) {
    let (mut inner, mut from) = (test.subquery, Pg::of(test.subquery.jointree));
    let outputs: Vec<*mut Node> =
        items::<pg_sys::TargetEntry>(inner.targetList).map(|entry| entry.expr.cast()).collect();
    (inner.targetList, inner.distinctClause, inner.sortClause) = (null_mut(), null_mut(), null_mut());
    let lift = |expr: *mut Node| {
        substitute(expr, &mut |node| {
            let mut var = node.cast::<Var>()?.deep_copy();
            if var.varlevelsup == 0 {
                return Some(add_output(inner, index, var.node()).node());
            }
            var.varlevelsup -= 1;
            Some(var.node())
        })
    };
    let equalities = test.condition(|param| lift(copy(outputs[param.paramid as usize - 1])));
    let (correlated, local): (Vec<_>, Vec<_>) =
        conjuncts(from.quals).into_iter().partition(|condition| refers_to_level(condition.raw(), 1));
    // SAFETY: these are boolean expressions.
    from.quals = unsafe { sys::make_ands_explicit(list_of(local.into_iter().map(Pg::raw))) }.cast();
    (inner, equalities, list_of(correlated.into_iter().map(|condition| lift(condition.raw()))))
}
