//! Building the parts of a query.
//!
//! # Safety
//! The unsafe functions here change their arguments in place. Those must be part of the rewriter's own copy of the
//! statement, and the caller keep the level of each Var right.

use std::ffi::CString;
use std::ptr::null_mut;

use pgrx::pg_sys::{self, FromExpr, JoinExpr, Node, Query, RangeTblEntry, RangeTblRef, Var};

use crate::pg::{List, Pg, Relids, Slot, compat, make, sys};

/// Adds OFFSET 0, so that the planner takes the subquery as it stands.
///
/// # Safety
/// See the module.
pub unsafe fn fence(query: Pg<Query>) {
    // SAFETY: the caller vouches for it.
    unsafe {
        let zero = sys::makeConst(pg_sys::INT8OID, -1, pg_sys::InvalidOid, 8, 0i64.into(), false, true).node();
        set!(query, limitOffset: zero.raw(), limitOption: pg_sys::LimitOption::LIMIT_OPTION_COUNT);
    }
}

/// Adds a subquery to a range table, and returns a reference to it.
///
/// # Safety
/// See the module.
pub unsafe fn add_to_range_table<'a>(query: Pg<'a, Query>, subquery: Pg<'a, Query>) -> Pg<'a, Node> {
    // SAFETY: the parse state is only a place for the new entry.
    unsafe {
        let (state, alias) = (sys::make_parsestate(null_mut()), sys::makeAlias(c"subquery".as_ptr(), null_mut()));
        let entry = Pg::new((*sys::addRangeTableEntryForSubquery(state, subquery.raw(), alias, false, false)).p_rte);
        set!(query, rtable: query.rtable().append(entry).raw());
        let reference = make::<RangeTblRef>();
        set!(reference, rtindex: query.rtable().len() as i32);
        reference.node()
    }
}

/// Makes a part of FROM `rows LEFT JOIN (subquery) ON condition`. The subquery and the join get the next two indexes.
///
/// # Safety
/// See the module.
pub unsafe fn left_join<'a>(query: Pg<'a, Query>, rows: Slot<'a>, subquery: Pg<'a, Query>, condition: Pg<'a, Node>) {
    // SAFETY: the caller vouches for it.
    unsafe {
        let (join, entry, kind) = (make::<JoinExpr>(), make::<RangeTblEntry>(), pg_sys::JoinType::JOIN_LEFT);
        let (outer, inner) = (rows.get().expect("a part of FROM"), add_to_range_table(query, subquery));
        set!(entry, rtekind: pg_sys::RTEKind::RTE_JOIN, jointype: kind, eref: sys::makeAlias(c"unnamed_join".as_ptr(), null_mut()));
        set!(query, rtable: query.rtable().append(entry).raw());
        set!(join, jointype: kind, larg: outer.raw(), rarg: inner.raw(), quals: condition.raw(), rtindex: query.rtable().len() as i32);
        rows.set(join);
    }
}

/// A column as it is seen above the outer join with this index, which can make it NULL.
///
/// # Safety
/// See the module.
pub unsafe fn from_outer_join(column: Pg<Var>, join: i32) -> Pg<Node> {
    // SAFETY: the caller vouches for it.
    compat::nulling_rels(column.node())
        .into_iter()
        .for_each(|set| unsafe { *set = sys::bms_add_member(Relids::EMPTY, join).raw() });
    column.node()
}

/// `SELECT FROM (subquery)`.
///
/// # Safety
/// See the module.
pub unsafe fn select_from(subquery: Pg<Query>) -> Pg<Query> {
    // SAFETY: the caller vouches for it.
    unsafe {
        let (query, from) = (make::<Query>(), make::<FromExpr>());
        set!(from, fromlist: List::from_iter([add_to_range_table(query, subquery)]).raw());
        set!(query, commandType: pg_sys::CmdType::CMD_SELECT, canSetTag: true, jointree: from.raw());
        query
    }
}

/// Adds a column to a subquery, and returns a reference to it for when the subquery has range table index `index`.
///
/// # Safety
/// See the module.
pub unsafe fn add_output<'a>(subquery: Pg<'a, Query>, index: i32, expr: Pg<'a, Node>) -> Pg<'a, Var> {
    let number = subquery.targetList().len() as i16 + 1;
    let name = CString::new(format!("column{number}")).expect("no NUL");
    // SAFETY: the caller vouches for it.
    unsafe {
        let entry = sys::makeTargetEntry(expr, number, sys::pstrdup(name.as_ptr()), false);
        set!(subquery, targetList: subquery.targetList().append(entry).raw());
        sys::makeVarFromTargetEntry(index, entry)
    }
}

/// Adds a condition to a query's WHERE.
///
/// # Safety
/// See the module.
pub unsafe fn add_condition<'a>(query: Pg<'a, Query>, condition: Pg<'a, Node>) {
    // SAFETY: the caller vouches for it.
    unsafe {
        set!(query.from(), quals: sys::make_and_qual(query.from().quals(), Some(condition)).map_or(null_mut(), Pg::raw))
    }
}

/// The range table indexes in a part of FROM.
pub fn members(part: Option<Pg<Node>>) -> Vec<i32> {
    let (mut found, mut pending) = (Vec::new(), Vec::from_iter(part));
    while let Some(node) = pending.pop() {
        if let Some(join) = node.cast::<JoinExpr>() {
            pending.extend([join.larg(), join.rarg()]);
            found.push(join.rtindex());
        } else if let Some(from) = node.cast::<FromExpr>() {
            pending.extend(from.fromlist().iter());
        } else {
            found.push(node.to::<pg_sys::RangeTblRef>().rtindex());
        }
    }
    found
}
