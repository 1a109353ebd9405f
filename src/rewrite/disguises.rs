//! The part of the rewriter that picks the rules for semi joins in disguise: [`existence`], [`left_joined`], [`keyed`] and [`either`](super::either).
//!
//! What they make is ordinary SQL, so the statement need only be as safe as for any other order of its joins.

use pgrx::pg_sys::{self, CmdType, Node, Query, RangeTblEntry, Var};

use super::either::Either;
use super::repeats::{self, Usage};
use super::rewriter::{Level, MAX_REWRITES, Rewriter};
use super::{existence, keyed, left_joined, redundant};
use crate::analysis::effects::{has_side_effects, may_vary};
use crate::analysis::failure::{can_fail_even_in_planning, has_virtual_columns};
use crate::analysis::journal::{self, Rule};
use crate::analysis::summary::Change;
use crate::analysis::{Reason, require, require_on, traps};
use crate::pg::settings::{ENABLE_AGGREGATE, ENABLE_SEMI_JOIN, Switch};
use crate::pg::walk::{any_node, substitute};
use crate::pg::{Pg, Tree, compat, globals};

/// A quick test of a level that has no sublink.
pub fn may_apply(query: Pg<Query>) -> bool {
    !query.distinctClause().is_empty()
        || (!query.groupClause().is_empty() && !query.hasAggs())
        || (query.jointree().is_some() && query.rtable().len() > 1 && repeats::are_ignored(query, Usage::Rows))
}

/// A foreign table may give other rows when it is read again.
fn reads_foreign_table(tree: Option<Pg<Node>>) -> bool {
    let is_foreign = |entry: Pg<RangeTblEntry>| entry.relkind() as u8 == pg_sys::RELKIND_FOREIGN_TABLE;
    any_node(tree, |node| node.cast::<Query>().is_some_and(|query| query.rtable().iter().any(is_foreign)))
}

impl<'a> Rewriter<'a> {
    fn may_reorder(&self, switch: &Switch, query: Pg<'a, Query>) -> Result<(), Reason> {
        require_on(switch)?;
        require(self.facts.is_costly_to_run, Reason::Small)?;
        require(self.plain_rewrites < MAX_REWRITES, Reason::TooMany)?;
        require(!has_side_effects(query) && !has_side_effects(self.original), Reason::SideEffects)?;
        require(!traps::is_in(self.original) && !has_virtual_columns(self.original), Reason::CouldFail)
    }

    /// Notes what became of a rule, and returns whether it is to be applied.
    fn decide(
        &mut self,
        (rule, change): (Rule, Change),
        tables: impl Iterator<Item = Pg<'a, RangeTblEntry>>,
        outcome: Result<(), Reason>,
    ) -> bool {
        journal::note_rule(rule, tables, outcome);
        if outcome.is_ok() {
            self.plain_rewrites += 1;
            self.changes.add(change);
        }
        outcome.is_ok()
    }

    /// This comes before the level's sublinks are visited, since it copies them.
    pub(super) fn split_ors(&mut self, Level { query, is_rechecked }: Level<'a>) {
        let filter = slot!(query.from(), quals);
        if !any_node(filter.get(), |node| Either::recognise(node).is_some()) {
            return;
        }
        // The sublink under a NOT that stays must stay too.
        let mut last = None;
        let replace = |node| {
            let either = Either::recognise(node).filter(|either| last.replace(either.link) != Some(either.link))?;
            let (subquery, holds) = (either.link.subquery(), |test| self.holds_with_ctes(either.link.tree(), test));
            // EvalPlanQual rechecks a semi join against one row, and the sublinks under an OR against all.
            let outcome = (self.may_reorder(&ENABLE_SEMI_JOIN, query).and(self.facts.wants_joins[1]))
                .and(require(!is_rechecked || either.is_negated, Reason::Rechecked))
                .and_then(|()| require(!holds(can_fail_even_in_planning), Reason::CouldFail))
                .and_then(|()| {
                    let parts = [subquery.jointree().tree()].into_iter();
                    let mut parts = parts.chain(subquery.rtable().iter().map(|table| table.subquery().tree()));
                    let is_sampled = subquery.rtable().iter().any(|table| table.tablesample().is_some());
                    let varies = is_sampled || parts.any(|part| self.holds_with_ctes(part, may_vary));
                    require(!varies && !holds(reads_foreign_table), Reason::MayVary)
                });
            self.decide((Rule::Either, Change::Either), subquery.rtable().iter(), outcome).then(|| either.split())
        };
        // SAFETY: the trees are the rewriter's own. Both forms are boolean, and never NULL.
        unsafe { filter.set(substitute(filter.get(), replace)) };
    }

    pub(super) fn join_for_existence(&mut self, Level { query, is_rechecked }: Level<'a>, usage: Usage) {
        while query.rtable().len() > 1
            && let Some(joined) = left_joined::find(query, usage, |condition| self.has_outer_references(condition))
        {
            let outcome = self.may_reorder(&ENABLE_SEMI_JOIN, query).and(require(!is_rechecked, Reason::Rechecked));
            // The subquery's conditions may then be tested before the others.
            let outcome = outcome.and(require(!self.is_fragile, Reason::CouldFail));
            if !self.decide(
                (Rule::Existence, Change::Existence),
                query.rtable().numbered(joined.table).into_iter(),
                outcome,
            ) {
                break;
            }
            // SAFETY: the trees are the rewriter's own.
            unsafe { joined.into_exists(query) };
        }
        while query.rtable().len() > 1
            && let Some(tested) = existence::find(query, usage, |condition| self.has_outer_references(condition))
        {
            let is_write = query.commandType() != CmdType::CMD_SELECT;
            let outcome = (self.may_reorder(&ENABLE_SEMI_JOIN, query))
                .and_then(|()| require(!is_rechecked || (is_write && tested.keeps_rechecks()), Reason::Rechecked));
            let entries = tested.tables.iter().filter_map(|&index| query.rtable().numbered(index));
            if !self.decide((Rule::Existence, Change::Existence), entries, outcome) {
                return;
            }
            // SAFETY: the trees are the rewriter's own, and below an EXISTS only the set of a subquery's rows matters.
            unsafe {
                let entries = tested.into_exists(query).rtable().iter();
                let is_open =
                    |entry: &Pg<RangeTblEntry>| !entry.security_barrier() && !is_rechecked && !self.is_fragile;
                entries
                    .filter(is_open)
                    .filter_map(|entry| entry.subquery())
                    .for_each(|inner| redundant::drop_all(inner));
            }
        }
    }

    /// Without its DISTINCT a subquery can be pulled up. Its outputs and the conditions around it then meet other rows, and more often.
    pub(super) fn drop_distinct(&mut self, Level { query, is_rechecked }: Level<'a>) {
        if keyed::is_redundant(query) {
            let is_column = |output| compat::ungrouped(query, output).expr().without_relabel().is::<Var>();
            let may_pull_up = || !self.is_fragile && query.targetList().iter().all(is_column);
            let outcome = (self.may_reorder(&ENABLE_AGGREGATE, query).and(require(!is_rechecked, Reason::Rechecked)))
                .and_then(|()| require(self.depth == 1 || may_pull_up(), Reason::CouldFail))
                .and(require(!globals::keeps_snapshot(), Reason::OldSnapshot));
            if self.decide((Rule::Keyed, Change::Keyed), query.rtable().iter(), outcome) {
                self.needs_fresh_snapshot = true;
                // SAFETY: the trees are the rewriter's own.
                unsafe { keyed::drop_clause(query) };
            }
        }
    }
}
