//! A join that only tests existence, as an EXISTS, of which the planner makes a semi join.
//!
//! ```sql
//! SELECT DISTINCT p.title FROM papers p JOIN authors a ON a.paper = p.id WHERE a.org = 1
//! SELECT DISTINCT p.title FROM papers p WHERE EXISTS (SELECT FROM authors a WHERE a.paper = p.id AND a.org = 1)
//! ```
//!
//! Only conditions read `a`, so the two give the same rows of `p`, and differ in how often. That does not show where
//! [repeats](super::repeats) are ignored. Nor does it differ if `a` is a SELECT DISTINCT of the keys that it is joined by.

use std::mem::discriminant;

use pgrx::pg_sys::{self, Node, Query, Var};

use super::build::add_condition;
use super::readers::{Readers, has_keys, move_to_exists, remove_conditions, tables_in};
use super::repeats::Usage;
use crate::expr::equality::{Equality, KeyEncoding};
use crate::expr::spellings::Compared;
use crate::pg::conditions::all_of;
use crate::pg::{Pg, Slot, sys};

/// Tables that conditions join to each other, and that nothing else reads.
pub struct Tested<'a> {
    pub tables: Vec<i32>,
    /// All that read one of them.
    conditions: Vec<Pg<'a, Node>>,
    /// The WHERE and the ONs that those are in.
    filters: Vec<Slot<'a>>,
    drops_outputs: bool,
}

/// The first group of such tables. A condition that `is_correlated` stays where it is.
pub fn find<'a>(
    query: Pg<'a, Query>,
    usage: Usage,
    is_correlated: impl Fn(Pg<'a, Node>) -> bool,
) -> Option<Tested<'a>> {
    let readers = Readers::of(query, usage)?;
    let Readers { ignores_repeats, drops_outputs, ref filters, .. } = readers;
    let (correlated, movable): (Vec<_>, Vec<_>) =
        readers.conditions.iter().partition(|&&condition| is_correlated(condition));
    let movable = Vec::from_iter(movable.into_iter().map(|condition: Pg<'a, Node>| (condition, tables_in(condition))));
    let read = Vec::from_iter(readers.fixed.iter().chain(&correlated).flat_map(|&tree| tables_in(tree)));
    let free = Vec::from_iter(
        readers.tables.iter().copied().filter(|index| readers.is_movable(*index) && !read.contains(index)),
    );
    let conditions_on = |group: &[i32]| {
        Vec::from_iter(movable.iter().filter(|(_, tables)| tables.iter().any(|table| group.contains(table))))
    };
    let mut seen = Vec::new();
    free.iter().find_map(|&first| {
        let mut group = Some(vec![first]).filter(|_| !seen.contains(&first))?;
        let neighbours = |group: &[i32]| {
            let joined = conditions_on(group).into_iter().flat_map(|(_, tables)| tables.iter().copied());
            Vec::from_iter(joined.filter(|table| !group.contains(table)))
        };
        while let Some(table) = neighbours(&group).into_iter().find(|table| ignores_repeats && free.contains(table)) {
            group.push(table);
        }
        seen.extend(&group);
        let conditions = Vec::from_iter(conditions_on(&group).into_iter().map(|&(condition, _)| condition));
        let is_served = !neighbours(&group).is_empty()
            && (ignores_repeats
                || (has_keys(readers.entry(first))
                    && matches_once(first, readers.entry(first).subquery()?, &conditions)));
        is_served.then(|| Tested { tables: group, conditions, filters: filters.clone(), drops_outputs })
    })
}

/// For `f(these tables) = g(others)`: the equality, and the first of those sides.
fn key_of<'a>(condition: Pg<'a, Node>, tables: &[i32]) -> Option<(Equality, Pg<'a, Node>)> {
    let Compared { operation, sides, .. } = Compared::of(condition)?;
    let reads = |side: Pg<'a, Node>, is_own| tables_in(side).iter().all(|table| tables.contains(table) == is_own);
    let own = [0, 1].into_iter().find(|&own| reads(sides[own], true) && reads(sides[1 - own], false))?;
    Some((Equality::of(operation.opno(), sides.map(Pg::result_type), operation.inputcollid())?, sides[own]))
}

/// Whether the conditions fix each column by which the subquery with this index is distinct.
fn matches_once<'a>(index: i32, subquery: Pg<'a, Query>, conditions: &[Pg<'a, Node>]) -> bool {
    let keys = Vec::from_iter(conditions.iter().filter_map(|&condition| key_of(condition, &[index])));
    let clauses = if subquery.distinctClause().is_empty() { subquery.groupClause() } else { subquery.distinctClause() };
    let is_fixed = |clause: Pg<pg_sys::SortGroupClause>| {
        let output = subquery.targetList().iter().find(|entry| entry.ressortgroupref() == clause.tleSortGroupRef())?;
        let grouped = Equality::of(clause.eqop(), [output.expr().result_type(); 2], sys::exprCollation(output.expr()))?;
        keys.iter().find(|(tested, side)| {
            side.without_relabel().cast::<Var>().is_some_and(|var| var.varattno() == output.resno())
                && discriminant(&tested.encoding()) == discriminant(&grouped.encoding())
                && tested.encoding() != KeyEncoding::Hashed
        })
    };
    !clauses.is_empty()
        && !subquery.hasTargetSRFs()
        && subquery.groupingSets().is_empty()
        && clauses.iter().all(|clause| is_fixed(clause).is_some())
}

impl<'a> Tested<'a> {
    /// A join rechecks a concurrently updated row against each row that matched it, and a semi join against one.
    /// Those agree if all that matched have equal values in what is compared.
    pub fn keeps_rechecks(&self) -> bool {
        let is_local = |&condition: &Pg<'a, Node>| tables_in(condition).iter().all(|table| self.tables.contains(table));
        self.conditions.iter().all(|condition| is_local(condition) || key_of(*condition, &self.tables).is_some())
    }

    /// Returns the subquery.
    ///
    /// # Safety
    /// As for [`move_to_exists`], on the query that this was found in.
    pub unsafe fn into_exists(self, query: Pg<'a, Query>) -> Pg<'a, Query> {
        // SAFETY: the caller vouches for it, and the conditions mean the same in WHERE.
        unsafe {
            self.filters.iter().for_each(|&filter| remove_conditions(filter, &self.conditions));
            let link = move_to_exists(query, &self.tables, all_of(self.conditions), self.drops_outputs);
            add_condition(query, link.node());
            link.subquery()
        }
    }
}
