//! Dropping ORDER BY, DISTINCT, GROUP BY and the de-duplication of UNION from a subquery whose rows count only as a set.

use std::ptr::null_mut;

use pgrx::pg_sys::{
    self, List, Node, Oid, Query, RangeTblEntry, RangeTblRef, SetOperationStmt, SortGroupClause, TargetEntry,
};

use crate::pg::compat;
use crate::pg::equality::Equality;
use crate::pg::node::{Pg, cast, items, oids, type_of};
use crate::pg::sys;

/// On 15, the time to plan a UNION ALL is quadratic in its inputs.
const MOST_UNION_INPUTS: usize = 64;

enum Clause {
    /// With ORDER BY.
    Distinct(Pg<Query>),
    GroupBy(Pg<Query>),
    Union(Pg<SetOperationStmt>),
}

pub fn has_any(subquery: Pg<Query>) -> bool {
    !find(subquery).is_empty()
}

pub fn drop_all(subquery: Pg<Query>) {
    for clause in find(subquery) {
        match clause {
            Clause::Distinct(mut query) => (query.distinctClause, query.sortClause) = (null_mut(), null_mut()),
            Clause::GroupBy(query) => compat::ungroup(query),
            Clause::Union(mut union) => (union.all, union.groupClauses) = (true, null_mut()),
        }
    }
}

/// Whether a semi join would still recheck a concurrently updated row against just the row that matched it.
/// The server reads a UNION ALL in full then, and may make an array of VALUES.
pub fn keeps_rechecks(subquery: Pg<Query>) -> bool {
    use pg_sys::RTEKind::{RTE_CTE, RTE_FUNCTION, RTE_SUBQUERY, RTE_VALUES};
    !items::<RangeTblEntry>(subquery.rtable)
        .any(|entry| matches!(entry.rtekind, RTE_SUBQUERY | RTE_CTE | RTE_FUNCTION | RTE_VALUES))
}

fn find(query: Pg<Query>) -> Vec<Clause> {
    let picks_rows = !query.limitCount.is_null() || !query.limitOffset.is_null() || query.hasDistinctOn;
    // Only the clauses make the server compute these, and so raise their errors.
    let mut hidden = items::<TargetEntry>(query.targetList).filter(|entry| entry.resjunk);
    if picks_rows || !are_exact(query, query.distinctClause) || !hidden.all(|entry| is_stored(query, entry)) {
        return Vec::new();
    }
    let tree = Pg::maybe(query.setOperations).filter(|_| items::<Node>(query.rtable).len() <= MOST_UNION_INPUTS);
    let mut found = tree.map_or(Vec::new(), |tree| find_in_unions(query, tree));
    if !query.distinctClause.is_null() || !query.sortClause.is_null() {
        found.push(Clause::Distinct(query));
    }
    if only_groups(query) {
        found.push(Clause::GroupBy(query));
    }
    found
}

fn find_in_unions(query: Pg<Query>, tree: Pg<Node>) -> Vec<Clause> {
    // SAFETY: this only compares addresses.
    unsafe { sys::check_stack_depth() };
    let Some(union) = tree.cast::<SetOperationStmt>() else {
        return find(Pg::of(source(query, tree.view::<RangeTblRef>().rtindex).subquery));
    };
    let mut columns = items(union.groupClauses).zip(oids(union.colTypes).zip(oids(union.colCollations)));
    if union.op != pg_sys::SetOperation::SETOP_UNION
        || !columns.all(|(clause, (kind, collation))| is_exact(clause, kind, collation))
    {
        return Vec::new();
    }
    let mut found = find_in_unions(query, Pg::of(union.larg));
    found.extend(find_in_unions(query, Pg::of(union.rarg)));
    found.extend((!union.all).then_some(Clause::Union(union)));
    found
}

fn source(query: Pg<Query>, index: i32) -> Pg<RangeTblEntry> {
    items(query.rtable).nth(index as usize - 1).expect("an entry of the range table")
}

fn is_stored(query: Pg<Query>, output: Pg<TargetEntry>) -> bool {
    let column = cast::<pg_sys::Var>(compat::ungrouped(query, output.expr.cast())).filter(|var| var.varlevelsup == 0);
    let table = column.map(|var| source(query, var.varno));
    table.is_some_and(|table| {
        table.rtekind == pg_sys::RTEKind::RTE_RELATION && !compat::has_virtual_columns(table.relid)
    })
}

/// Whether GROUP BY is another spelling of DISTINCT: nothing is computed for each group.
fn only_groups(query: Pg<Query>) -> bool {
    let is_key = |entry: Pg<TargetEntry>| {
        items::<SortGroupClause>(query.groupClause).any(|clause| clause.tleSortGroupRef == entry.ressortgroupref)
    };
    !(query.groupClause.is_null() || query.hasAggs || query.hasWindowFuncs || query.hasTargetSRFs)
        && query.groupingSets.is_null()
        && query.havingQual.is_null()
        && items(query.targetList).all(is_key)
        && are_exact(query, query.groupClause)
}

fn are_exact(query: Pg<Query>, clauses: *mut List) -> bool {
    // SAFETY: these only read the target list.
    items::<SortGroupClause>(clauses).all(|clause| unsafe {
        let value = Pg::of(sys::get_sortgroupclause_expr(clause.raw(), query.targetList));
        is_exact(clause, type_of(value), sys::exprCollation(value.raw()))
    })
}

/// A clause keeps one of the values that it finds equal, so nothing must be able to tell them apart.
fn is_exact(clause: Pg<SortGroupClause>, kind: Oid, collation: Oid) -> bool {
    Equality::of(clause.eqop, [kind; 2], collation).is_some_and(|equality| equality.method.is_exact())
}
