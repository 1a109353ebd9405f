//! Splitting a grouped query in two, so that HAVING and the select list come after a FROM that can be joined.

use std::ptr::null_mut;

use pgrx::pg_sys::{self, CmdType, Node, NodeTag, Query, SortGroupClause, SubLink, TargetEntry, Var};

use super::hazards::has_side_effects;
use super::subquery::{add_output, refers_to_level, select_from};
use crate::pg::compat;
use crate::pg::node::{Pg, items, make};
use crate::pg::sys;
use crate::pg::walk::{any_node, substitute};

pub fn is_possible(query: Pg<Query>) -> bool {
    // EXPLAIN cannot print `json_arrayagg(x)` once its aggregate has moved to the subquery.
    let mut prevents_split = |node: Pg<Node>| {
        compat::wraps_aggregate(node) || node.cast::<SubLink>().is_some_and(|link| refers_to_level(link.subselect, 1))
    };
    query.commandType == CmdType::CMD_SELECT
        && (query.hasAggs || !query.groupClause.is_null())
        && query.groupingSets.is_null()
        && query.cteList.is_null()
        && ![query.targetList.cast(), query.havingQual].into_iter().any(|part| any_node(part, &mut prevents_split))
        // The split computes expressions that are spelled alike once, which is wrong for `sum(random()), sum(random())`.
        && !has_side_effects(query.node())
}

/// Turns the query into one that reads its groups from a subquery, and returns that subquery.
pub fn split(mut query: Pg<Query>) -> Pg<Query> {
    let mut groups = make::<Query>();
    *groups = Query {
        targetList: null_mut(),
        havingQual: null_mut(),
        windowClause: null_mut(),
        distinctClause: null_mut(),
        sortClause: null_mut(),
        limitOffset: null_mut(),
        limitCount: null_mut(),
        hasWindowFuncs: false,
        hasDistinctOn: false,
        ..*query
    };
    for clause in items::<SortGroupClause>(query.groupClause) {
        // SAFETY: a grouping clause refers to the target list.
        add_output(groups, 1, unsafe { sys::get_sortgroupclause_expr(clause.raw(), query.targetList) });
        items::<TargetEntry>(groups.targetList).next_back().expect("just added").ressortgroupref =
            clause.tleSortGroupRef;
    }
    let mut from_groups = |node: Pg<Node>| {
        // SAFETY: these only compare trees and allocate.
        unsafe {
            if let Some(known) =
                items::<TargetEntry>(groups.targetList).find(|entry| sys::equal(entry.expr.cast(), node.raw().cast()))
            {
                return Some(sys::makeVarFromTargetEntry(1, known.raw()).cast());
            }
        }
        let level = match node.tag() {
            NodeTag::T_Var => node.view::<Var>().varlevelsup,
            NodeTag::T_Aggref => node.view::<pg_sys::Aggref>().agglevelsup,
            NodeTag::T_GroupingFunc => node.view::<pg_sys::GroupingFunc>().agglevelsup,
            _ => return None,
        };
        Some(if level == 0 { add_output(groups, 1, node.raw()).node() } else { node.raw() })
    };
    let (outputs, condition) =
        (substitute(query.targetList, &mut from_groups), substitute(query.havingQual, &mut from_groups));
    // SAFETY: what the subquery has is its own, and has moved one level down.
    unsafe { sys::IncrementVarSublevelsUp(groups.node(), 1, 1) };

    let outer = select_from(groups);
    Pg::of(outer.jointree).quals = condition;
    *query = Query {
        targetList: outputs,
        windowClause: query.windowClause,
        distinctClause: query.distinctClause,
        sortClause: query.sortClause,
        limitOffset: query.limitOffset,
        limitCount: query.limitCount,
        limitOption: query.limitOption,
        hasWindowFuncs: query.hasWindowFuncs,
        hasTargetSRFs: query.hasTargetSRFs,
        hasDistinctOn: query.hasDistinctOn,
        hasSubLinks: true,
        hasRowSecurity: query.hasRowSecurity,
        canSetTag: query.canSetTag,
        querySource: query.querySource,
        queryId: query.queryId,
        stmt_location: query.stmt_location,
        stmt_len: query.stmt_len,
        ..*outer
    };
    groups
}
