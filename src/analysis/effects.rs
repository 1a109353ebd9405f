//! Whether evaluating a tree changes something, or can give another result the next time.

use pgrx::pg_sys::{self, Aggref, CmdType, Node, NodeTag, Oid, Query, RTEKind};

use crate::pg::walk::{any_node, calls, search};
use crate::pg::{Pg, Tree, compat, sys};

/// The parts of a query that are evaluated below its joins. A function in FROM is left out unless it is
/// LATERAL: it runs once, to its end.
pub fn row_sources(query: Pg<Query>) -> impl Iterator<Item = Pg<Node>> {
    let parts = query.rtable().iter().flat_map(|table| {
        let source = match table.rtekind() {
            RTEKind::RTE_SUBQUERY => table.subquery().tree(),
            RTEKind::RTE_VALUES => table.values_lists().tree(),
            RTEKind::RTE_FUNCTION if table.lateral() => table.functions().tree(),
            _ => None,
        };
        [source, table.securityQuals().tree()]
    });
    parts.chain([query.jointree().tree()]).flatten()
}

pub fn reading_has_side_effects(query: Pg<Query>) -> bool {
    row_sources(query).any(has_side_effects)
}

pub fn ctes_have_side_effects(query: Pg<Query>) -> bool {
    selecting_ctes(query).any(has_side_effects)
}

/// A WITH query that changes rows is no hazard: it runs to its end however much of it is read.
fn selecting_ctes(query: Pg<Query>) -> impl Iterator<Item = Pg<Node>> {
    let queries = query.cteList().iter().filter_map(|cte| cte.ctequery().cast::<Query>());
    queries.filter(|query| query.commandType() == CmdType::CMD_SELECT).map(Pg::node)
}

fn is_volatile(function: Oid) -> bool {
    sys::func_volatile(function) as u8 == pg_sys::PROVOLATILE_VOLATILE
}

/// Whether the function may write or change a setting. One that is safe in a parallel worker may not, even if it is
/// volatile, as Citus's `read_intermediate_result` is.
pub fn may_change_state(function: Oid) -> bool {
    is_volatile(function) && sys::func_parallel(function) as u8 != pg_sys::PROPARALLEL_SAFE
}

/// Volatile functions and row locks.
pub fn has_side_effects<'a>(tree: impl Tree<'a>) -> bool {
    search(tree, |node, walk| {
        let Some(query) = node.cast::<Query>() else {
            walk.descend(node);
            return node.tag() == NodeTag::T_NextValueExpr || calls(node, &is_volatile);
        };
        let own_parts = [
            query.targetList().tree(),
            compat::grouping_keys(query).tree(),
            query.havingQual(),
            query.limitCount(),
            query.limitOffset(),
        ];
        let parts = row_sources(query).chain(selecting_ctes(query)).chain(own_parts.into_iter().flatten());
        parts.for_each(|part| walk.visit(part));
        !query.rowMarks().is_empty()
    })
}

/// Whether two runs of a subquery under one snapshot could give different rows, as `SELECT x FROM t LIMIT 5` can.
pub fn may_vary<'a>(tree: impl Tree<'a>) -> bool {
    any_node(tree, |node| match node.tag() {
        NodeTag::T_TableSampleClause | NodeTag::T_WindowFunc => true,
        NodeTag::T_RangeTblFunction => has_side_effects(node),
        NodeTag::T_Aggref => !ignores_order(node.to()),
        _ => node.cast::<Query>().is_some_and(|query| query.hasDistinctOn() || has_row_bound(query)),
    })
}

fn ignores_order(call: Pg<Aggref>) -> bool {
    call.aggfnoid().to_u32() < pg_sys::FirstGenbkiObjectId
        && match &*sys::function_name(call.aggfnoid()) {
            "count" | "min" | "max" | "bool_and" | "bool_or" => true,
            "sum" => [pg_sys::INT8OID, pg_sys::NUMERICOID].contains(&call.aggtype()),
            _ => false,
        }
}

/// LIMIT or OFFSET.
pub fn has_row_bound(query: Pg<Query>) -> bool {
    query.limitCount().is_some() || query.limitOffset().is_some()
}

/// Whether the command scans a table in order to change its rows.
pub fn changes_stored_rows(command: CmdType::Type) -> bool {
    matches!(command, CmdType::CMD_UPDATE | CmdType::CMD_DELETE | CmdType::CMD_MERGE)
}

/// Whether EvalPlanQual rechecks the query's rows after a concurrent update: in UPDATE, DELETE, MERGE and FOR UPDATE.
pub fn has_rechecks(query: Pg<Query>) -> bool {
    !matches!(query.commandType(), CmdType::CMD_SELECT | CmdType::CMD_INSERT) || !query.rowMarks().is_empty()
}

pub fn reads_cte<'a>(tree: impl Tree<'a>) -> bool {
    let has_cte = |query: Pg<Query>| query.rtable().iter().any(|table| table.rtekind() == RTEKind::RTE_CTE);
    any_node(tree, |node| node.cast().is_some_and(has_cte))
}
