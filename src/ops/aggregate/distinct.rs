//! DISTINCT, and DISTINCT ON, which keeps for each key the row that the rest of its ORDER BY puts first.

use pgrx::pg_sys::{self, SortGroupClause};

use super::DISTINCT;
use super::site::{Proposal, Site};
use crate::analysis::{Reason, require};
use crate::grouping::{Order, Spec};
use crate::node::path::Offers;
use crate::pg::{List, Pg, sys};

pub fn offer_paths<'a>(site: Site<'a>, offers: &mut Offers<'a>) {
    let kind = if site.root.parse().hasDistinctOn() { "DISTINCT ON" } else { "DISTINCT" };
    site.offer((DISTINCT, kind), || propose(site), offers);
}

fn propose<'a>(site: Site<'a>) -> Result<Proposal<'a>, Reason> {
    let query = site.root.parse();
    // EXPLAIN can name a window only at the node that computes it, and our scan tuple repeats the input's expressions.
    require(!query.hasWindowFuncs(), Reason::Windowed)?;
    // `SELECT DISTINCT ON (a) * FROM (... ORDER BY a, b) s` promises no row, but stock gives the first.
    let has_sorted_source = query.rtable().iter().any(|table| match table.subquery() {
        Some(subquery) => !subquery.sortClause().is_empty(),
        None => table.rtekind() == pg_sys::RTEKind::RTE_CTE && query.sortClause().len() <= query.distinctClause().len(),
    });
    let is_sorted = site.input.cheapest_total_path().is_some_and(|path| !path.pathkeys().is_empty());
    require(!(query.hasDistinctOn() && (is_sorted || has_sorted_source)), Reason::SortedInput)?;
    let is_key = |clause: &Pg<SortGroupClause>| {
        query.distinctClause().iter().any(|key| key.tleSortGroupRef() == clause.tleSortGroupRef())
    };
    let order = query.sortClause().iter().filter(|clause| !is_key(clause)).map(|clause| {
        let (column, expr) = site.column_of(clause)?;
        let collation = sys::exprCollation(expr);
        Ok((column, Order { operator: clause.sortop(), collation, nulls_first: clause.nulls_first() }))
    });
    let order: Vec<(usize, Order)> = order.collect::<Result<_, _>>()?;
    Ok(Proposal {
        is_parallel_safe: order.iter().all(|(_, order)| order.operator.to_u32() < pg_sys::FirstGenbkiObjectId),
        spec: Spec { keys: site.keys(query.distinctClause())?, order, ..Spec::default() },
        target: site.columns(),
        exprs: Vec::new(),
        filter: List::NIL,
    })
}
