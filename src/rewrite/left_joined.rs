//! A left join that only tests existence, as an ORM writes it for an OR across a relation.
//!
//! ```sql
//! SELECT DISTINCT p.* FROM p LEFT JOIN c ON c.p = p.id WHERE p.owner = 7 OR c.kind = 1
//! SELECT DISTINCT p.* FROM p WHERE p.owner = 7 OR EXISTS (SELECT FROM c WHERE c.p = p.id AND c.kind = 1)
//! ```
//!
//! The join keeps each row of `p`, so an arm that does not read `c` decides by itself. An arm that does must reject
//! the row of NULLs, and so holds only for a real match. Only [repeats](super::repeats) are lost.

use pgrx::pg_sys::{BoolExpr, BoolExprType, JoinExpr, Node, Query, RangeTblRef, SubLink, SubLinkType, Var};

use super::build::add_condition;
use super::readers::{Readers, move_to_exists, remove_conditions, tables_in};
use super::repeats::{self, Usage};
use crate::expr::spellings::{Compared, conjuncts};
use crate::pg::conditions::{all_of, any_of};
use crate::pg::{Pg, Tree, compat, sys};

pub struct LeftJoined<'a> {
    pub table: i32,
    join: Pg<'a, JoinExpr>,
    /// The parts of WHERE that read the table.
    conditions: Vec<Pg<'a, Node>>,
    /// What those ask of its row, and the arms that hold without it.
    wanted: Pg<'a, Node>,
    others: Vec<Pg<'a, Node>>,
    drops_outputs: bool,
}

/// Whether the condition cannot be true if all of the table's columns are NULL.
fn rejects_nulls(condition: Pg<Node>, table: i32) -> bool {
    // This is what the rule makes of the second of two such joins.
    let link = condition.cast::<SubLink>().filter(|link| link.subLinkType() == SubLinkType::EXISTS_SUBLINK);
    let inner = link.map(|link| link.subquery()).filter(|&query| repeats::outputs_are_ignored(query, Usage::Existence));
    let is_column = |side: Pg<Node>| {
        side.without_relabel()
            .cast::<Var>()
            .is_some_and(|var| (var.varno(), var.varlevelsup()) == (table, 1) && var.varattno() > 0)
    };
    let compares = |test: Compared| {
        !test.matches_null && sys::op_strict(test.operation.opno()) && test.sides.into_iter().any(is_column)
    };
    sys::find_nonnullable_rels(condition).contains(table)
        || inner.is_some_and(|query| conjuncts(query.from().quals()).into_iter().filter_map(Compared::of).any(compares))
}

/// The first such join. One that `is_correlated` stays.
pub fn find<'a>(
    query: Pg<'a, Query>,
    usage: Usage,
    is_correlated: impl Fn(Pg<'a, Node>) -> bool,
) -> Option<LeftJoined<'a>> {
    let readers =
        Readers::of(query, usage).filter(|readers| readers.ignores_repeats && !readers.left_joins.is_empty())?;
    let filter = conjuncts(query.from().quals());
    readers.left_joins.iter().find_map(|&join| {
        let (table, on) = (join.rarg().cast::<RangeTblRef>()?.rtindex(), slot!(join, quals).get()?);
        let reads = |tree: &Pg<'a, Node>| tables_in(*tree).contains(&table);
        let conditions = Vec::from_iter(filter.iter().copied().filter(reads));
        let elsewhere =
            readers.fixed.iter().chain(&readers.conditions).filter(|tree| **tree != on && !conditions.contains(tree));
        let is_free = readers.is_movable(table) && !elsewhere.clone().any(reads);
        (is_free && !conditions.iter().chain([&on]).any(|&tree| is_correlated(tree))).then_some(())?;
        let (wanted, others) = match conditions[..] {
            _ if conditions.iter().any(|&condition| rejects_nulls(condition, table)) => {
                (all_of(conditions.clone()), Vec::new())
            }
            [condition] => {
                let arms = condition.cast::<BoolExpr>().filter(|any| any.boolop() == BoolExprType::OR_EXPR)?.args();
                let (own, others): (Vec<_>, Vec<_>) = arms.iter().partition(reads);
                (own.iter().all(|&arm| rejects_nulls(arm, table)).then(|| any_of(own))?, others)
            }
            _ => return None,
        };
        Some(LeftJoined { table, join, conditions, wanted, others, drops_outputs: readers.drops_outputs })
    })
}

impl<'a> LeftJoined<'a> {
    /// The join is then one to a single row with no columns, which the planner removes.
    ///
    /// # Safety
    /// As for [`move_to_exists`], on the query that this was found in.
    pub unsafe fn into_exists(self, query: Pg<'a, Query>) {
        let (on, filter, wanted) = (slot!(self.join, quals), slot!(query.from(), quals), self.wanted.deep_copy());
        // SAFETY: the caller vouches for it. Within the EXISTS, no join makes the table's columns NULL.
        unsafe {
            let columns = sys::pull_vars_of_level(wanted.tree(), 0).iter();
            for column in columns.filter(|column| column.cast::<Var>().is_some_and(|var| var.varno() == self.table)) {
                compat::nulling_rels(column).into_iter().for_each(|set| *set = std::ptr::null_mut());
            }
            let condition = all_of(on.get().into_iter().chain([wanted]));
            on.set(None::<Pg<Node>>);
            remove_conditions(filter, &self.conditions);
            let link = move_to_exists(query, &[self.table], condition, self.drops_outputs);
            add_condition(query, any_of(self.others.into_iter().chain([link.node()])));
        }
    }
}
