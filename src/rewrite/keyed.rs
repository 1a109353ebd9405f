//! Dropping a DISTINCT or a GROUP BY that primary keys make redundant.
//!
//! ```sql
//! SELECT DISTINCT p.id, p.title FROM papers p WHERE EXISTS (...)
//! SELECT p.id, p.title FROM papers p WHERE EXISTS (...)
//! ```
//!
//! Two rows of a join differ in the row of some table, and so in that table's key. If the clause has the key of each
//! table, it finds no two rows equal. That holds only for a snapshot of the statement's own: under REPEATABLE READ a
//! transaction can see a row that another has deleted, beside its own new one with that key.

use pgrx::pg_sys::{self, Query, RTEKind, RangeTblEntry, Var};

use super::build::members;
use crate::pg::indexes::primary_key;
use crate::pg::{Pg, Tree, compat, tables};

pub fn is_redundant(query: Pg<Query>) -> bool {
    let is_plain = !(query.hasAggs() || query.hasTargetSRFs() || query.hasDistinctOn())
        && query.groupingSets().is_empty()
        && query.havingQual().is_none()
        && query.setOperations().is_none();
    let clauses = match (query.distinctClause(), query.groupClause()) {
        (clauses, other) if is_plain && !clauses.is_empty() && other.is_empty() => clauses,
        (other, clauses) if is_plain && !clauses.is_empty() && other.is_empty() && !query.hasWindowFuncs() => clauses,
        _ => return false,
    };
    let outputs = query.targetList().iter();
    let keys = outputs.filter(|entry| clauses.iter().any(|clause| clause.tleSortGroupRef() == entry.ressortgroupref()));
    let columns = keys.filter_map(|entry| compat::ungrouped(query, entry).expr().cast::<Var>());
    let columns = Vec::from_iter(columns.filter(|var| var.varlevelsup() == 0).map(|var| (var.varno(), var.varattno())));
    // `ORDER BY x USING op` gives the clause that operator's equality.
    let is_default = |clause: Pg<pg_sys::SortGroupClause>| clause.eqop().to_u32() < pg_sys::FirstGenbkiObjectId;
    let has_key = |index: i32, table: Pg<RangeTblEntry>| {
        !tables::has_heirs(table)
            && primary_key(table).is_some_and(|key| key.iter().all(|&column| columns.contains(&(index, column))))
    };
    let entries =
        members(query.from().tree()).into_iter().filter_map(|index| Some((index, query.rtable().numbered(index)?)));
    let sources = Vec::from_iter(
        entries.filter(|(_, entry)| !matches!(entry.rtekind(), RTEKind::RTE_JOIN | RTEKind::RTE_RESULT)),
    );
    !sources.is_empty()
        && clauses.iter().all(is_default)
        && sources.iter().all(|&(index, entry)| entry.rtekind() == RTEKind::RTE_RELATION && has_key(index, entry))
}

/// # Safety
/// [`is_redundant`] must hold for the query, which is part of the rewriter's own copy of the statement.
pub unsafe fn drop_clause(query: Pg<Query>) {
    // SAFETY: the caller vouches for it.
    unsafe {
        set!(query, distinctClause: std::ptr::null_mut());
        compat::ungroup(query);
    }
}
