//! Forms of a one-column IN or NOT IN that can use an index on the subquery's column.
//!
//! ```sql
//! WHERE x NOT IN (SELECT y FROM s)
//! WHERE NOT EXISTS (SELECT FROM s WHERE y IS NULL) AND NOT EXISTS (SELECT FROM s WHERE x = y)
//!   AND (x IS NOT NULL OR NOT EXISTS (SELECT FROM s))
//! ```
//!
//! `x = y` is false for every row just if `s` has no NULL and no `x`, and is empty where `x` is NULL.

use pgrx::pg_sys::{
    self, BoolExpr, Node, NullTest, NullTestType, OpExpr, Query, RelOptInfo, SetOperationStmt, SubLink, TargetEntry,
    Var,
};

use super::build::{add_condition, add_output, add_to_range_table, fence, row_count};
use super::redundant;
use super::sublink::{Sublink, is_plain_select};
use crate::analysis::failure::can_fail;
use crate::pg::{Handle, List, Pg, compat, make, sys, with_relation};

/// An impossible source location, which marks the equality that an index is to answer.
const LOOKUP_LOCATION: i32 = -999;
const FEW_ROWS: f64 = 100.0;

#[derive(Clone, Copy)]
pub struct Index {
    pub may_hold_null: bool,
}

/// Present if the subquery returns a table's column that leads a B-tree index.
pub fn index_on_output(link: &Sublink) -> Option<Index> {
    let subquery = link.subquery;
    // A built-in equality is NULL only for a NULL argument.
    let is_built_in = matches!(link.equalities[..], [only] if only.opno().to_u32() < pg_sys::FirstGenbkiObjectId);
    if !is_built_in || link.is_correlated || !is_plain_select(subquery, false) || can_fail(link.equalities[0].args()) {
        return None;
    }
    let column = output(subquery)
        .expr()
        .without_relabel()
        .cast::<Var>()
        .filter(|var| var.varlevelsup() == 0 && var.varattno() > 0)?;
    let table = subquery.rtable().numbered(column.varno())?;
    if table.rtekind() != pg_sys::RTEKind::RTE_RELATION || table.tablesample().is_some() {
        return None;
    }
    // The parser has locked the table, and the planner would take the same lock on its indexes.
    let leads = |index| {
        // SAFETY: a B-tree has at least one key.
        with_relation(index, table.rellockmode(), |index| unsafe {
            index.rd_rel().relam() == pg_sys::BTREE_AM_OID
                && *(*(*index.raw()).rd_index).indkey.values.as_ptr() == column.varattno()
                && sys::RelationGetIndexPredicate(index.raw()).is_null()
        })
    };
    with_relation(table.relid(), pg_sys::NoLock as i32, |relation| {
        let is_declared_not_null =
            compat::attributes(relation.rd_att()).nth(column.varattno() as usize - 1)?.attnotnull();
        let is_indexed = sys::RelationGetIndexList(relation).into_iter().any(leads);
        // This only decides whether to look for a NULL first. No answer rests on the constraint.
        is_indexed.then_some(Index { may_hold_null: !is_declared_not_null })
    })
}

fn output(subquery: Pg<Query>) -> Pg<TargetEntry> {
    subquery.targetList().first().expect("one column")
}

fn null_test(argument: Pg<Node>, kind: NullTestType::Type) -> Pg<Node> {
    // SAFETY: any expression can be tested.
    unsafe {
        let test = make::<NullTest>();
        set!(test, arg: argument.raw().cast(), nulltesttype: kind, location: -1);
        test.node()
    }
}

/// The three conditions at the top of this file.
pub fn as_plain_conditions<'a>(link: &Sublink<'a>) -> Vec<Pg<'a, Node>> {
    let operand = |equality: Pg<'a, OpExpr>, side: usize| equality.args().get(side).expect("an equality");
    let is_known = null_test(operand(link.equalities[0], 0).deep_copy(), NullTestType::IS_NOT_NULL);
    // SAFETY: each condition takes apart a copy of its own.
    unsafe {
        let has_no_null = link
            .deep_copy()
            .not_exists(|conditions| Some(null_test(operand(conditions.first()?.to(), 1), NullTestType::IS_NULL)));
        let is_empty = link.deep_copy().not_exists(|_| None);
        vec![has_no_null, has_no_match(link), sys::make_orclause(List::from_iter([is_known, is_empty]))]
    }
}

fn has_no_match<'a>(link: &Sublink<'a>) -> Pg<'a, Node> {
    let link = link.deep_copy();
    // SAFETY: the copy is ours.
    unsafe {
        set!(link.equalities[0], location: LOOKUP_LOCATION);
        link.not_exists(List::first)
    }
}

/// Runs for each table before joins are costed. To cost a merge join, the planner reads both ends
/// of the index, which takes longer than it would to look up a few rows there.
pub fn rule_out_merging(relation: Pg<RelOptInfo>) {
    for condition in relation.joininfo().iter().filter(|_| relation.rows() <= FEW_ROWS) {
        if condition.clause().cast::<OpExpr>().is_some_and(|equality| equality.location() == LOOKUP_LOCATION) {
            // SAFETY: this is what a condition has that cannot be merged.
            unsafe { set!(condition, mergeopfamilies: std::ptr::null_mut()) };
        }
    }
}

/// Whether IN is true, or if `unknown_matches`, not false. It is evaluated in place, by subqueries that can use the index.
pub fn has_match<'a>(link: &Sublink<'a>, unknown_matches: bool) -> Pg<'a, Node> {
    let conditions = if unknown_matches { as_plain_conditions(link) } else { vec![has_no_match(link)] };
    let lookup = conditions[usize::from(unknown_matches)].to::<BoolExpr>().args().first().expect("NOT has an argument");
    // SAFETY: the conditions are ours.
    unsafe {
        // The planner could otherwise hash the whole subquery, a choice in which it takes no account of LIMIT.
        fence(lookup.to::<SubLink>().subquery());
        sys::make_notclause(sys::make_ands_explicit(conditions.into_iter().collect()))
    }
}

/// Makes the subquery `(SELECT y FROM S WHERE y IS NULL LIMIT 1) UNION ALL S`.
/// The sublink's result is the same, but if there is a NULL the join meets it at once.
///
/// # Safety
/// Nothing else may use the sublink's trees.
pub unsafe fn put_null_first(link: &mut Sublink) {
    let all = link.subquery;
    // SAFETY: the caller vouches for it, and both parts move one level down.
    unsafe {
        redundant::drop_all(all);
        sys::IncrementVarSublevelsUp(all.node(), 1, 1);
        let (first_null, column) = (all.deep_copy(), output(all).expr());
        add_condition(first_null, Some(null_test(column.deep_copy(), NullTestType::IS_NULL)));
        set!(first_null, limitCount: row_count(1).raw(), limitOption: pg_sys::LimitOption::LIMIT_OPTION_COUNT);

        let (union, operation) = (make::<Query>(), make::<SetOperationStmt>());
        set!(operation,
            op: pg_sys::SetOperation::SETOP_UNION,
            all: true,
            larg: add_to_range_table(union, first_null).raw(),
            rarg: add_to_range_table(union, all).raw(),
            colTypes: vec![column.result_type()].raw(),
            colTypmods: vec![sys::exprTypmod(column)].raw(),
            colCollations: vec![sys::exprCollation(column)].raw(),
        );
        set!(union,
            commandType: pg_sys::CmdType::CMD_SELECT,
            setOperations: operation.node().raw(),
            jointree: make::<pg_sys::FromExpr>().raw(),
        );
        add_output(union, 0, sys::makeVarFromTargetEntry(1, output(all)).node());
        link.subquery = union;
    }
}
