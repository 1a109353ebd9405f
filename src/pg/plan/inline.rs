//! WITH queries that a set operation had better read from their tables.
//!
//! Stock stores a WITH query that is used twice. Its rows then come one by one, and in one process.
//! Inlining lets conditions meet rows that it filters out, so nothing below the statement's outputs may be able to fail.

use pgrx::pg_sys::{self, CmdType, CommonTableExpr, Node, Query, RTEKind, RangeTblEntry, SetOperationStmt};

use super::hazards::has_side_effects;
use crate::pg::node::{Pg, cast, items};
use crate::pg::walk::any_node;

/// Those of a level that would be stored, though they only scan a table for an INTERSECT or EXCEPT.
pub fn candidates(level: Pg<Query>) -> Vec<Pg<CommonTableExpr>> {
    let is_stored = |cte: &Pg<CommonTableExpr>| {
        cte.cterefcount > 1 && !cte.cterecursive && cte.ctematerialized == pg_sys::CTEMaterialize::CTEMaterializeDefault
    };
    let ctes = items::<CommonTableExpr>(level.cteList).filter(is_stored);
    ctes.filter(|&cte| cast(cte.ctequery).is_some_and(is_scan) && is_compared(level, cte)).collect()
}

fn is_scan(query: Pg<Query>) -> bool {
    let [table] = items::<RangeTblEntry>(query.rtable).collect::<Vec<_>>()[..] else { return false };
    let kinds = [pg_sys::RELKIND_RELATION, pg_sys::RELKIND_PARTITIONED_TABLE, pg_sys::RELKIND_MATVIEW];
    let clauses = [query.groupClause, query.groupingSets, query.distinctClause, query.sortClause];
    query.commandType == CmdType::CMD_SELECT
        && table.rtekind == RTEKind::RTE_RELATION
        && kinds.contains(&(table.relkind as u8))
        && table.tablesample.is_null()
        // The planner would fold a constant into the statement's outputs, which could then fail.
        && items::<pg_sys::TargetEntry>(query.targetList).all(|output| cast::<pg_sys::Var>(output.expr).is_some())
        && !(query.hasAggs || query.hasWindowFuncs || query.hasTargetSRFs || query.hasSubLinks)
        && clauses.iter().all(|clause| clause.is_null())
        && [query.limitCount, query.limitOffset, query.havingQual].iter().all(|part| part.is_null())
}

fn is_compared(level: Pg<Query>, cte: Pg<CommonTableExpr>) -> bool {
    let names_it = |table: Pg<RangeTblEntry>| {
        // SAFETY: both are names.
        table.rtekind == RTEKind::RTE_CTE && unsafe { libc::strcmp(table.ctename, cte.ctename) } == 0
    };
    let mut reads_it = |node: Pg<Node>| node.cast::<Query>().is_some_and(|query| items(query.rtable).any(names_it));
    let mut compares = |node: Pg<Node>| {
        node.cast::<SetOperationStmt>().is_some_and(|operation| operation.op != pg_sys::SetOperation::SETOP_UNION)
    };
    any_node(level.raw(), &mut |node| {
        let query = node.cast::<Query>();
        query.is_some_and(|query| any_node(query.setOperations, &mut compares) && any_node(query.raw(), &mut reads_it))
    })
}

pub fn only_reads(statement: Pg<Query>) -> bool {
    matches!(statement.commandType, CmdType::CMD_SELECT | CmdType::CMD_INSERT) && !has_side_effects(statement.node())
}
