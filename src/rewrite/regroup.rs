//! Splitting a grouped query in two, so that HAVING and the select list come after a FROM that can be joined.
//!
//! ```sql
//! SELECT k, count(*) FROM t GROUP BY k HAVING k NOT IN (SELECT y FROM s)
//! SELECT k, n FROM (SELECT k, count(*) AS n FROM t GROUP BY k) g WHERE k NOT IN (SELECT y FROM s)
//! ```

use std::ptr::null_mut;

use pgrx::pg_sys::{self, CmdType, Node, NodeTag, Query, SubLink, Var};

use super::build::{add_condition, add_output, select_from};
use super::sublink::refers_to_level;
use crate::analysis::effects::has_side_effects;
use crate::pg::walk::{any_node, substitute};
use crate::pg::{List, Pg, Tree, compat, make, sys};

pub fn is_possible(query: Pg<Query>) -> bool {
    // EXPLAIN cannot print `json_arrayagg(x)` once its aggregate has moved to the subquery.
    let prevents_split = |node: Pg<Node>| {
        compat::wraps_aggregate(node) || node.cast::<SubLink>().is_some_and(|link| refers_to_level(link.subselect(), 1))
    };
    query.commandType() == CmdType::CMD_SELECT
        && (query.hasAggs() || !query.groupClause().is_empty())
        && query.groupingSets().is_empty()
        && query.cteList().is_empty()
        && ![query.targetList().tree(), query.havingQual()].into_iter().any(|part| any_node(part, prevents_split))
        // The split computes expressions that are spelled alike once, which is wrong for `sum(random()), sum(random())`.
        && !has_side_effects(query)
}

/// Turns the query into one that reads its groups from a subquery, and returns that subquery.
///
/// # Safety
/// `is_possible` must hold, and the query be part of the rewriter's own copy.
pub unsafe fn split<'a>(query: Pg<'a, Query>) -> Pg<'a, Query> {
    // SAFETY: the subquery takes over what is computed before or by the grouping, and moves one level down.
    unsafe {
        let (groups, whole) = (make::<Query>(), *query.raw());
        *groups.raw() = Query {
            targetList: null_mut(),
            havingQual: null_mut(),
            windowClause: null_mut(),
            distinctClause: null_mut(),
            sortClause: null_mut(),
            limitOffset: null_mut(),
            limitCount: null_mut(),
            hasWindowFuncs: false,
            hasDistinctOn: false,
            ..whole
        };
        for clause in query.groupClause().iter() {
            let key = add_output(groups, 1, sys::get_sortgroupclause_expr(clause, query.targetList()));
            set!(groups.targetList().numbered(key.varattno()).expect("just added"), ressortgroupref: clause.tleSortGroupRef());
        }
        let from_groups = |node: Pg<'a, Node>| {
            if let Some(known) = groups.targetList().iter().find(|entry| sys::equal(entry.expr(), node)) {
                return Some(sys::makeVarFromTargetEntry(1, known).node());
            }
            let level = match node.tag() {
                NodeTag::T_Var => node.to::<Var>().varlevelsup(),
                NodeTag::T_Aggref => node.to::<pg_sys::Aggref>().agglevelsup(),
                NodeTag::T_GroupingFunc => node.to::<pg_sys::GroupingFunc>().agglevelsup(),
                _ => return None,
            };
            Some(if level == 0 { add_output(groups, 1, node).node() } else { node })
        };
        let outputs = List::of(substitute(query.targetList(), from_groups));
        let condition = substitute(query.havingQual(), from_groups);
        sys::IncrementVarSublevelsUp(groups.node(), 1, 1);

        let outer = select_from(groups);
        add_condition(outer, condition);
        *query.raw() = Query {
            targetList: outputs.raw(),
            windowClause: whole.windowClause,
            distinctClause: whole.distinctClause,
            sortClause: whole.sortClause,
            limitOffset: whole.limitOffset,
            limitCount: whole.limitCount,
            limitOption: whole.limitOption,
            hasWindowFuncs: whole.hasWindowFuncs,
            hasTargetSRFs: whole.hasTargetSRFs,
            hasDistinctOn: whole.hasDistinctOn,
            hasSubLinks: true,
            hasRowSecurity: whole.hasRowSecurity,
            canSetTag: whole.canSetTag,
            querySource: whole.querySource,
            queryId: whole.queryId,
            stmt_location: whole.stmt_location,
            stmt_len: whole.stmt_len,
            ..*outer.raw()
        };
        groups
    }
}
