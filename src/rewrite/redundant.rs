//! Dropping ORDER BY, DISTINCT, GROUP BY and the de-duplication of UNION from a subquery whose rows count only as a set.
//!
//! ```sql
//! x IN (SELECT DISTINCT y FROM s ORDER BY y)
//! x IN (SELECT y FROM s)
//! ```

use std::ptr::null_mut;

use pgrx::pg_sys::{
    self, Node, Oid, Query, RangeTblEntry, RangeTblRef, SetOperationStmt, SortGroupClause, TargetEntry,
};

use crate::analysis::effects::has_row_bound;
use crate::expr::equality::Equality;
use crate::pg::{List, Pg, compat, sys};

/// On 15, the time to plan a UNION ALL is quadratic in its inputs.
const MAX_UNION_INPUTS: usize = 64;

enum Clause<'a> {
    /// With ORDER BY.
    Distinct(Pg<'a, Query>),
    GroupBy(Pg<'a, Query>),
    Union(Pg<'a, SetOperationStmt>),
}

pub fn has_any(subquery: Pg<Query>) -> bool {
    !find(subquery).is_empty()
}

/// # Safety
/// Only the set of the subquery's rows may matter.
pub unsafe fn drop_all(subquery: Pg<Query>) {
    for clause in find(subquery) {
        // SAFETY: `find` has checked that nothing else rests on the clause.
        unsafe {
            match clause {
                Clause::Distinct(query) => set!(query, distinctClause: null_mut(), sortClause: null_mut()),
                Clause::GroupBy(query) => compat::ungroup(query),
                Clause::Union(union) => set!(union, all: true, groupClauses: null_mut()),
            }
        }
    }
}

/// Whether a semi join would still recheck a concurrently updated row against just the row that matched it.
/// The server reads a UNION ALL in full then, and may make an array of VALUES.
pub fn keeps_rechecks(subquery: Pg<Query>) -> bool {
    use pg_sys::RTEKind::{RTE_CTE, RTE_FUNCTION, RTE_SUBQUERY, RTE_VALUES};
    !subquery.rtable().iter().any(|entry| matches!(entry.rtekind(), RTE_SUBQUERY | RTE_CTE | RTE_FUNCTION | RTE_VALUES))
}

fn find(query: Pg<Query>) -> Vec<Clause> {
    let picks_rows = has_row_bound(query) || query.hasDistinctOn();
    // Only the clauses make the server compute these, and so raise their errors.
    let mut hidden = query.targetList().iter().filter(|entry| entry.resjunk());
    if picks_rows || !are_exact(query, query.distinctClause()) || !hidden.all(|entry| is_stored(query, entry)) {
        return Vec::new();
    }
    let tree = query.setOperations().filter(|_| query.rtable().iter().len() <= MAX_UNION_INPUTS);
    let mut found = tree.map_or(Vec::new(), |tree| find_in_unions(query, tree));
    if !query.distinctClause().is_empty() || !query.sortClause().is_empty() {
        found.push(Clause::Distinct(query));
    }
    if only_groups(query) {
        found.push(Clause::GroupBy(query));
    }
    found
}

fn find_in_unions<'a>(query: Pg<'a, Query>, tree: Pg<'a, Node>) -> Vec<Clause<'a>> {
    sys::check_stack_depth();
    let Some(union) = tree.cast::<SetOperationStmt>() else {
        return source(query, tree.to::<RangeTblRef>().rtindex()).subquery().map_or(Vec::new(), find);
    };
    let mut columns = union.groupClauses().iter().zip(union.colTypes().into_iter().zip(union.colCollations()));
    if union.op() != pg_sys::SetOperation::SETOP_UNION
        || !columns.all(|(clause, (kind, collation))| is_exact(clause, kind, collation))
    {
        return Vec::new();
    }
    let mut found = find_in_unions(query, union.larg());
    found.extend(find_in_unions(query, union.rarg()));
    found.extend((!union.all()).then_some(Clause::Union(union)));
    found
}

fn source(query: Pg<Query>, index: i32) -> Pg<RangeTblEntry> {
    query.rtable().numbered(index).expect("an entry of the range table")
}

fn is_stored<'a>(query: Pg<'a, Query>, output: Pg<'a, TargetEntry>) -> bool {
    let column = compat::ungrouped(query, output).expr().cast::<pg_sys::Var>().filter(|var| var.varlevelsup() == 0);
    let table = column.map(|var| source(query, var.varno()));
    table.is_some_and(|table| {
        table.rtekind() == pg_sys::RTEKind::RTE_RELATION && !compat::has_virtual_columns(table.relid())
    })
}

/// Whether GROUP BY is another spelling of DISTINCT: nothing is computed for each group.
fn only_groups(query: Pg<Query>) -> bool {
    let is_key = |entry: Pg<TargetEntry>| {
        query.groupClause().iter().any(|clause| clause.tleSortGroupRef() == entry.ressortgroupref())
    };
    !(query.groupClause().is_empty() || query.hasAggs() || query.hasWindowFuncs() || query.hasTargetSRFs())
        && query.groupingSets().is_empty()
        && query.havingQual().is_none()
        && query.targetList().iter().all(is_key)
        && are_exact(query, query.groupClause())
}

fn are_exact<'a>(query: Pg<'a, Query>, clauses: List<'a, SortGroupClause>) -> bool {
    clauses.iter().all(|clause| {
        let value = sys::get_sortgroupclause_expr(clause, query.targetList());
        is_exact(clause, value.result_type(), sys::exprCollation(value))
    })
}

/// A clause keeps one of the values that it finds equal, such as 1.0 and 1.00, so nothing must be able to tell them apart.
fn is_exact(clause: Pg<SortGroupClause>, kind: Oid, collation: Oid) -> bool {
    Equality::of(clause.eqop(), [kind; 2], collation).is_some_and(|equality| equality.encoding().is_exact())
}
