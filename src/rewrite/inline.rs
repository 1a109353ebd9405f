//! WITH queries that a set operation had better read from their tables.
//!
//! ```sql
//! WITH w AS (SELECT a, b FROM t) SELECT a FROM w EXCEPT SELECT b FROM w
//! WITH w AS NOT MATERIALIZED (SELECT a, b FROM t) SELECT a FROM w EXCEPT SELECT b FROM w
//! ```
//!
//! Stock stores a WITH query that is used twice. Its rows then come one by one, and in one process.
//! Inlining lets conditions meet rows that it filters out, so nothing below the statement's outputs may be able to fail.

use pgrx::pg_sys::{self, CmdType, CommonTableExpr, Node, Query, RTEKind, RangeTblEntry, SetOperationStmt, Var};

use crate::analysis::effects::{has_row_bound, has_side_effects};
use crate::pg::walk::any_node;
use crate::pg::{Pg, Tree};

/// Those of a level that would be stored, though they only scan a table for an INTERSECT or EXCEPT.
pub fn candidates(level: Pg<Query>) -> Vec<Pg<CommonTableExpr>> {
    let is_stored = |cte: &Pg<CommonTableExpr>| {
        cte.cterefcount() > 1
            && !cte.cterecursive()
            && cte.ctematerialized() == pg_sys::CTEMaterialize::CTEMaterializeDefault
    };
    let ctes = level.cteList().iter().filter(is_stored);
    ctes.filter(|&cte| cte.ctequery().cast().is_some_and(is_scan) && is_compared(level, cte)).collect()
}

fn is_scan(query: Pg<Query>) -> bool {
    let Some([table]) = query.rtable().exactly() else { return false };
    let kinds = [pg_sys::RELKIND_RELATION, pg_sys::RELKIND_PARTITIONED_TABLE, pg_sys::RELKIND_MATVIEW];
    let clauses = [
        query.groupClause().tree(),
        query.groupingSets().tree(),
        query.distinctClause().tree(),
        query.sortClause().tree(),
        query.havingQual(),
    ];
    query.commandType() == CmdType::CMD_SELECT
        && table.rtekind() == RTEKind::RTE_RELATION
        && kinds.contains(&(table.relkind() as u8))
        && table.tablesample().is_none()
        // The planner would fold a constant into the statement's outputs, which could then fail.
        && query.targetList().iter().all(|output| output.expr().is::<Var>())
        && !(query.hasAggs() || query.hasWindowFuncs() || query.hasTargetSRFs() || query.hasSubLinks())
        && clauses.iter().all(Option::is_none)
        && !has_row_bound(query)
}

fn is_compared(level: Pg<Query>, cte: Pg<CommonTableExpr>) -> bool {
    let names_it =
        |table: Pg<RangeTblEntry>| table.rtekind() == RTEKind::RTE_CTE && table.ctename() == Some(cte.ctename());
    let reads_it = |node: Pg<Node>| node.cast::<Query>().is_some_and(|query| query.rtable().iter().any(names_it));
    let compares = |node: Pg<Node>| {
        node.cast::<SetOperationStmt>().is_some_and(|operation| operation.op() != pg_sys::SetOperation::SETOP_UNION)
    };
    any_node(level, |node| {
        let query = node.cast::<Query>();
        query.is_some_and(|query| any_node(query.setOperations(), compares) && any_node(query, reads_it))
    })
}

pub fn only_reads(statement: Pg<Query>) -> bool {
    matches!(statement.commandType(), CmdType::CMD_SELECT | CmdType::CMD_INSERT) && !has_side_effects(statement)
}
