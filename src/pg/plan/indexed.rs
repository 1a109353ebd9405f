//! Forms of a one-column IN or NOT IN that can use an index on the subquery's column.

use std::ptr::null_mut;

use pgrx::pg_sys::{
    self, BoolExpr, Expr, Node, NullTest, NullTestType, OpExpr, Query, RangeTblEntry, RelOptInfo, RestrictInfo,
    SetOperationStmt, SubLink, TargetEntry, Var,
};

use super::failure::can_fail;
use super::subquery::{Test, add_output, add_to_range_table, fence, is_plain_select};
use crate::pg::compat;
use crate::pg::node::{Pg, cast, copy, items, list_of, make, oids, operands, strip_relabel, with_relation};
use crate::pg::sys;

/// An impossible source location, which marks the equality that an index is to answer.
const LOOKUP_LOCATION: i32 = -999;
const FEW_ROWS: f64 = 100.0;

#[derive(Clone, Copy)]
pub struct Index {
    pub may_hold_null: bool,
}

/// Present if the subquery returns a table's column that leads a B-tree index.
pub fn index_on_output(test: &Test) -> Option<Index> {
    let subquery = test.subquery;
    // A built-in equality is NULL only for a NULL argument.
    let is_built_in = matches!(test.equalities[..], [only] if only.opno.to_u32() < pg_sys::FirstGenbkiObjectId);
    if !is_built_in || test.is_correlated || !is_plain_select(subquery) || can_fail(test.equalities[0].args.cast()) {
        return None;
    }
    let column =
        strip_relabel(output(subquery).view()).cast::<Var>().filter(|var| var.varlevelsup == 0 && var.varattno > 0)?;
    let table = items::<RangeTblEntry>(subquery.rtable).nth(column.varno as usize - 1)?;
    if table.rtekind != pg_sys::RTEKind::RTE_RELATION || !table.tablesample.is_null() {
        return None;
    }
    // The parser has locked the table, and the planner would take the same lock on its indexes.
    let leads = |index| {
        // SAFETY: the index is open.
        with_relation(index, table.rellockmode, |index| unsafe {
            (*index.rd_rel).relam == pg_sys::BTREE_AM_OID
                && *(*index.rd_index).indkey.values.as_ptr() == column.varattno
                && sys::RelationGetIndexPredicate(index.raw()).is_null()
        })
    };
    // SAFETY: the table is open.
    with_relation(table.relid, pg_sys::NoLock as i32, |relation| unsafe {
        let is_declared_not_null =
            compat::attributes(Pg::of(relation.rd_att)).nth(column.varattno as usize - 1)?.attnotnull;
        let is_indexed = oids(sys::RelationGetIndexList(relation.raw())).any(leads);
        // This only decides whether to look for a NULL first. No answer rests on the constraint.
        is_indexed.then_some(Index { may_hold_null: !is_declared_not_null })
    })
}

fn output(subquery: Pg<Query>) -> Pg<Expr> {
    Pg::of(items::<TargetEntry>(subquery.targetList).next().expect("one column").expr)
}

fn null_test(argument: *mut Expr, kind: NullTestType::Type) -> *mut Node {
    let mut test = make::<NullTest>();
    (test.arg, test.nulltesttype, test.location) = (argument, kind, -1);
    test.node()
}

/// `x NOT IN (S)` holds if S has no NULL, and no x, and is empty if x is NULL.
pub fn as_plain_conditions(test: Test) -> Vec<Pg<Node>> {
    with_null_rules(test.deep_copy(), has_no_match(test))
}

fn with_null_rules(test: Test, has_no_match: Pg<Node>) -> Vec<Pg<Node>> {
    let sides = |conditions| operands(items(conditions).next().expect("one column")).expect("an equality");
    let left = copy(operands(test.equalities[0]).expect("an equality")[0].raw());
    let has_no_null =
        test.deep_copy().not_exists(|conditions| null_test(sides(conditions)[1].raw().cast(), NullTestType::IS_NULL));
    let is_empty = test.not_exists(|_| null_mut());
    // SAFETY: this only allocates.
    let is_comparable =
        unsafe { sys::make_orclause(list_of([null_test(left.cast(), NullTestType::IS_NOT_NULL), is_empty.raw()])) };
    vec![has_no_null, has_no_match, Pg::of(is_comparable).view()]
}

fn has_no_match(mut test: Test) -> Pg<Node> {
    test.equalities[0].location = LOOKUP_LOCATION;
    test.not_exists(|conditions| items::<Node>(conditions).next().expect("one column").raw())
}

/// Runs for each table before joins are costed. To cost a merge join, the planner reads both ends
/// of the index, which takes longer than it would to look up a few rows there.
pub fn rule_out_merging(relation: Pg<RelOptInfo>) {
    for mut condition in items::<RestrictInfo>(relation.joininfo).filter(|_| relation.rows <= FEW_ROWS) {
        if cast::<OpExpr>(condition.clause).is_some_and(|equality| equality.location == LOOKUP_LOCATION) {
            condition.mergeopfamilies = null_mut();
        }
    }
}

/// Whether IN is true, or if `unknown_matches`, not false. It is evaluated in place, by subqueries that can use the index.
pub fn has_match(test: Test, unknown_matches: bool) -> *mut Node {
    let lookup = has_no_match(test.deep_copy());
    // The planner could otherwise hash the whole subquery, a choice in which it takes no account of LIMIT.
    let exists = items::<SubLink>(lookup.view::<BoolExpr>().args).next().expect("NOT has an argument");
    fence(Pg::of(exists.subselect).view());
    let conditions = if unknown_matches { with_null_rules(test, lookup) } else { vec![lookup] };
    // SAFETY: this only allocates.
    unsafe { sys::make_notclause(sys::make_ands_explicit(list_of(conditions.into_iter().map(Pg::raw)))) }.cast()
}

/// Makes the subquery `(SELECT y FROM S WHERE y IS NULL LIMIT 1) UNION ALL S`.
/// The test's result is the same, but if there is a NULL the join meets it at once.
pub fn put_null_first(test: &mut Test) {
    super::needless::drop_all(test.subquery);
    let (all, mut union) = (test.subquery, make::<Query>());
    // SAFETY: the trees are our own copies, and move one level down.
    unsafe {
        sys::IncrementVarSublevelsUp(all.node(), 1, 1);
        let mut first_null = all.deep_copy();
        let mut from = Pg::of(first_null.jointree);
        from.quals = sys::make_and_qual(from.quals, null_test(output(all).deep_copy().raw(), NullTestType::IS_NULL));
        first_null.limitCount =
            sys::makeConst(pg_sys::INT8OID, -1, pg_sys::InvalidOid, 8, 1.into(), false, true).cast();
        first_null.limitOption = pg_sys::LimitOption::LIMIT_OPTION_COUNT;

        let (mut operation, column) = (make::<SetOperationStmt>(), output(all).node());
        (operation.op, operation.all) = (pg_sys::SetOperation::SETOP_UNION, true);
        (operation.larg, operation.rarg) =
            (add_to_range_table(union, first_null).node(), add_to_range_table(union, all).node());
        operation.colTypes = sys::lappend_oid(null_mut(), sys::exprType(column));
        operation.colTypmods = sys::lappend_int(null_mut(), sys::exprTypmod(column));
        operation.colCollations = sys::lappend_oid(null_mut(), sys::exprCollation(column));
        (union.commandType, union.setOperations) = (pg_sys::CmdType::CMD_SELECT, operation.node());
        union.jointree = make::<pg_sys::FromExpr>().raw();
        add_output(
            union,
            0,
            sys::makeVarFromTargetEntry(1, items::<TargetEntry>(all.targetList).next().expect("one column").raw())
                .cast(),
        );
    }
    test.subquery = union;
}
