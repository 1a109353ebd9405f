//! Finding the subquery tests of a statement, and rewriting those that an operator wants.

use std::cell::OnceCell;

use pgrx::pg_sys::{self, CmdType, CommonTableExpr, FromExpr, JoinExpr, JoinType, Node, Query, RangeTblEntry, SubLink};

use super::failure::{can_fail, can_fail_before_output, can_fail_even_in_planning};
use super::hazards::{ctes_have_side_effects, may_vary, reading_has_side_effects, reads_cte};
use super::journal::{self, Subject};
use super::marker::{Marker, Origin};
use super::position::{self, Matters, Position, Slot};
use super::subquery::{Test, refers_to_level};
use super::{foreign_write, indexed, inline, mark, needless, regroup};
use crate::pg::node::{Pg, cast, is_subset, items, list_of, make};
use crate::pg::operator::{Reason, Rewrite, SubqueryTest, require};
use crate::pg::sys;
use crate::pg::walk::search;
use crate::pg::{compat, registry, settings};

#[derive(Clone, Copy, PartialEq, Default)]
pub enum Style {
    /// Change nothing, and only report.
    #[default]
    DryRun,
    Hashed,
    /// Like `Hashed`, but where a test could be answered from an index, use a form that lets the planner do so.
    Indexed,
}

#[derive(Default)]
pub struct Outcome {
    pub markers: Vec<Marker>,
    /// An operator wanted some test, or a WITH query can be inlined.
    pub has_work: bool,
    /// After a survey: the two styles differ.
    pub has_indexed_form: bool,
}

/// What the plan of the statement as it stands has shown.
#[derive(Clone, Copy, Default)]
pub struct PlainPlan {
    pub has_foreign_scan: bool,
    pub has_foreign_write: bool,
}

/// What a rewrite would do. This copies nothing of a statement that has no sublink.
pub fn survey(statement: Pg<Query>) -> Outcome {
    let mut rewriter = Rewriter { statement: Some(statement), ..Rewriter::default() };
    rewriter.visit_query(statement, true, false);
    rewriter.outcome
}

/// A copy of the statement, with all tests rewritten but those with the numbers in `declined`.
pub fn apply(statement: Pg<Query>, style: Style, declined: &[usize], plain: PlainPlan) -> (Pg<Query>, Outcome) {
    let mut rewriter = Rewriter { style, declined, plain, statement: Some(statement), ..Rewriter::default() };
    let query = statement.deep_copy();
    rewriter.visit_query(query, true, false);
    (query, rewriter.outcome)
}

#[derive(Default)]
struct Rewriter<'a> {
    style: Style,
    declined: &'a [usize],
    plain: PlainPlan,
    /// As the user wrote it.
    statement: Option<Pg<Query>>,
    is_fragile: OnceCell<bool>,
    only_reads: OnceCell<bool>,
    /// The subquery of each sublink. A test's number is its index here, which is the same for each copy of the statement.
    sublinks: Vec<*mut Node>,
    /// The WITH lists of the current level and those around it.
    ctes: Vec<*mut Node>,
    /// How many levels are around the current one, and the current one.
    depth: i32,
    outcome: Outcome,
}

/// The query level that is being rewritten.
#[derive(Clone, Copy)]
struct Level {
    query: Pg<Query>,
    /// Its rows may be rechecked after a concurrent update.
    is_rechecked: bool,
}

impl Rewriter<'_> {
    /// Inner levels go first, so nothing that a rewrite adds is visited.
    fn visit_query(&mut self, query: Pg<Query>, is_top: bool, parent_is_rechecked: bool) {
        // SAFETY: this only compares addresses.
        unsafe { sys::check_stack_depth() };
        if !query.cteList.is_null() && ctes_have_side_effects(query) {
            return journal::note_subqueries(query, Reason::SideEffects);
        }
        self.inline_ctes(query);
        let outer_ctes = self.ctes.len();
        self.ctes.extend(Pg::maybe(query.cteList).map(Pg::node));
        self.depth += 1;
        self.visit_parts(query, is_top, parent_is_rechecked);
        self.depth -= 1;
        self.ctes.truncate(outer_ctes);
    }

    /// For an expression: whether it refers to a level above the current one. For a subquery: to the current one too.
    fn has_outer_references(&self, tree: *mut Node) -> bool {
        (1..=self.depth).any(|level| refers_to_level(tree, level))
    }

    /// A recheck sees a subquery's conditions on its parent's row only if the planner has merged it into the parent.
    /// It does not merge one whose outer references are below a join that we added.
    fn visit_mergeable(&mut self, subquery: Pg<Query>, level: Level) {
        if level.is_rechecked && self.has_outer_references(subquery.node()) {
            journal::note_subqueries(subquery, Reason::Rechecked);
        } else {
            self.visit_query(subquery, false, level.is_rechecked);
        }
    }

    /// Whether the statement could fail if its conditions ran in another order.
    fn is_fragile(&self) -> bool {
        *self.is_fragile.get_or_init(|| self.statement.is_none_or(can_fail_before_output))
    }

    fn inline_ctes(&mut self, level: Pg<Query>) {
        for mut cte in inline::candidates(level) {
            if settings::ENABLE_SET_OPS.get()
                && *self.only_reads.get_or_init(|| self.statement.is_some_and(inline::only_reads))
                && !self.is_fragile()
            {
                self.outcome.has_work = true;
                if self.style != Style::DryRun {
                    cte.ctematerialized = pg_sys::CTEMaterialize::CTEMaterializeNever;
                }
            }
        }
    }

    /// Whether the test holds for a tree, or for any WITH query if the tree may read one.
    fn holds_with_ctes(&self, tree: *mut Node, test: fn(*mut Node) -> bool) -> bool {
        test(tree) || (reads_cte(tree) && self.ctes.iter().copied().any(test))
    }

    fn visit_parts(&mut self, query: Pg<Query>, is_top: bool, parent_is_rechecked: bool) {
        let changes_rows = !matches!(query.commandType, CmdType::CMD_SELECT | CmdType::CMD_INSERT);
        let level = Level { query, is_rechecked: parent_is_rechecked || changes_rows || !query.rowMarks.is_null() };
        let ctes = items::<CommonTableExpr>(query.cteList).filter_map(|cte| cast(cte.ctequery));
        let subqueries = items::<RangeTblEntry>(query.rtable).filter_map(|table| Pg::maybe(table.subquery));
        ctes.for_each(|inner| self.visit_query(inner, false, level.is_rechecked));
        subqueries.for_each(|inner| self.visit_mergeable(inner, level));
        if !query.hasSubLinks {
            return;
        }
        // Policies and check options keep their subqueries as they are.
        for part in [query.targetList.cast(), query.jointree.cast(), query.havingQual] {
            self.visit_sublinks(part, level);
        }
        if query.jointree.is_null() || reading_has_side_effects(query) {
            return journal::note_subqueries(query, Reason::SideEffects);
        }
        if self.plain.has_foreign_write && foreign_write::scans_target(query) {
            return journal::note_subqueries(query, Reason::ForeignWrite);
        }
        let is_plain_table = |table: Pg<RangeTblEntry>| table.rtekind == pg_sys::RTEKind::RTE_RELATION;
        let mut reads_all_rows = is_top && items(query.rtable).next().is_some_and(is_plain_table);
        // The planner can make a join of a subquery that has been split. EvalPlanQual would then recheck
        // a changed row against the one group that it first matched, where stock runs the whole subquery.
        if !level.is_rechecked && regroup::is_possible(query) && self.wants_any_after_grouping(query) {
            self.outcome.has_work = true;
            if self.style != Style::DryRun {
                self.visit_level(Level { query: regroup::split(query), ..level }, false);
                reads_all_rows = is_top;
            }
        }
        self.visit_level(level, reads_all_rows);
    }

    fn visit_sublinks(&mut self, tree: *mut Node, level: Level) {
        search(tree, |node, walk| {
            match node.cast::<SubLink>() {
                None => walk.descend(node),
                Some(link) => {
                    self.sublinks.push(link.subselect);
                    walk.visit(link.testexpr);
                    match (Pg::of(link.subselect).view(), link.subLinkType) {
                        (subquery, pg_sys::SubLinkType::ANY_SUBLINK) => self.visit_mergeable(subquery, level),
                        (subquery, _) => self.visit_query(subquery, false, level.is_rechecked),
                    }
                }
            }
            false
        });
    }

    fn wants_any_after_grouping(&self, mut query: Pg<Query>) -> bool {
        let mut positions = position::find(Pg::of(&raw mut query.havingQual), Matters::Truth);
        positions.extend(position::find(Pg::of(&raw mut query.targetList).view(), Matters::Value));
        positions.iter().filter(|position| !position.is_in_aggregate).any(|position| {
            let Some(link) = cast(*position.slot) else { return false };
            let wanted = Test::recognise_after_grouping(link).and_then(|test| {
                let rewrites = [Rewrite::AntiJoin, Rewrite::MarkJoin].into_iter();
                Reason::first_offer(rewrites.map(|rewrite| self.wanted(&test, true, rewrite)))
            });
            noting(link, wanted).is_some()
        })
    }

    /// `is_simple` says that the level's outputs are all used, and that its first table hides no join.
    fn visit_level(&mut self, level: Level, is_simple: bool) {
        let mut query = level.query;
        let from = Pg::of(query.jointree);
        // Stock computes the select list for just the rows that we would, if nothing could come between.
        let is_one_table =
            items::<Node>(from.fromlist).map(|item| Some(item.cast::<pg_sys::RangeTblRef>()?.rtindex)).eq([Some(1)]);
        let is_certain =
            is_simple && is_one_table && query.limitCount.is_null() && !super::subquery::has_sublink(from.quals);
        self.visit_from(level, from.view());

        let is_grouped = query.hasAggs
            || !query.groupClause.is_null()
            || !query.groupingSets.is_null()
            || !query.havingQual.is_null();
        let mut positions = position::find(Pg::of(&raw mut query.targetList).view(), Matters::Value);
        positions.extend(position::find(Pg::of(&raw mut query.havingQual), Matters::Truth));
        for position in positions.into_iter().filter(|position| position.is_in_aggregate || !is_grouped) {
            let is_certain = is_certain && position.is_certain && query.havingQual.is_null();
            self.make_mark(level, Position { is_certain, ..position }, false, |_| Some(as_one_item(from)));
        }
    }

    fn visit_from(&mut self, level: Level, node: Pg<Node>) {
        if let Some(mut from) = node.cast::<FromExpr>() {
            items(from.fromlist).for_each(|item| self.visit_from(level, item));
            self.visit_filter(level, Pg::of(&raw mut from.quals), &|_| true, &|_| Some(as_one_item(from)));
        } else if let Some(mut join) = node.cast::<JoinExpr>() {
            let sides = [Pg::of(&raw mut join.larg), Pg::of(&raw mut join.rarg)];
            sides.iter().for_each(|side| self.visit_from(level, Pg::of(**side)));
            let is_within = |link: Pg<SubLink>, side: Slot| {
                // SAFETY: this only walks the tree, which has no placeholders before planning.
                is_subset(unsafe { sys::pull_varnos(std::ptr::null_mut(), link.node()) }, members(Pg::of(*side)))
            };
            // The planner can turn a condition into a join only where it just filters.
            let filters = |link| match join.jointype {
                JoinType::JOIN_INNER => true,
                JoinType::JOIN_LEFT => is_within(link, sides[1]),
                JoinType::JOIN_RIGHT => is_within(link, sides[0]),
                _ => false,
            };
            let side_of = |link| sides.into_iter().find(|&side| is_within(link, side));
            self.visit_filter(level, Pg::of(&raw mut Pg::of(join.raw()).quals), &filters, &side_of);
        }
    }

    /// A WHERE or an ON. `rows_for` gives the part of FROM that a test's mark join should go above.
    fn visit_filter(
        &mut self,
        level: Level,
        mut filter: Slot,
        filters: &dyn Fn(Pg<SubLink>) -> bool,
        rows_for: &dyn Fn(Pg<SubLink>) -> Option<Slot>,
    ) {
        // Those that could fail go last, where the others protect them.
        let mut added = [Vec::new(), Vec::new()];
        for mut position in position::find(filter, Matters::Truth) {
            let Some((link, test)) = recognise(position) else { continue };
            let required = position.required.filter(|_| filters(link));
            if required == Some(test.is_negated)
                && let Ok(number) = self.wanted(&test, true, Rewrite::AntiJoin)
            {
                let is_fragile = can_fail(link.testexpr);
                if let Some(conditions) = self.make_anti_join(level, test, number) {
                    // SAFETY: this only allocates. The filter is true only if the test has this value.
                    *position.slot = unsafe { sys::makeBoolConst(required == Some(true), false) };
                    added[usize::from(is_fragile)].extend(conditions);
                }
            } else if position.is_plain_conjunct && required.is_some_and(|value| stock_makes_join(&test, value)) {
                self.simplify_semi_join(level, &test);
            } else {
                // The other conditions may come first, and may apply to rows that a join then drops.
                self.make_mark(level, Position { is_certain: false, ..position }, true, rows_for);
            }
        }
        // SAFETY: these are boolean expressions.
        *filter = added
            .concat()
            .into_iter()
            .fold(*filter, |all, condition| unsafe { sys::make_and_qual(all, condition.raw()) });
    }

    /// The test's number, if an operator wants this rewrite of it.
    fn wanted(&self, test: &Test, only_false_matters: bool, rewrite: Rewrite) -> Result<usize, Reason> {
        let shape = SubqueryTest { is_not_in: !test.equalities.is_empty() && only_false_matters };
        Reason::first_offer(registry::operators().map(|operator| operator.rewrite(&shape, rewrite)))?;
        let number = self.sublinks.iter().position(|&known| known == test.subquery.node());
        number.filter(|number| !self.declined.contains(number)).ok_or(Reason::Position)
    }

    fn new_marker(&mut self, origin: Origin) -> usize {
        self.outcome.markers.push(Marker::new(origin));
        self.outcome.markers.len() - 1
    }

    /// Every use of an index runs the subquery more than once, and not for all its rows.
    fn usable_index(&self, test: &Test) -> Option<indexed::Index> {
        let differs = |hazard| self.holds_with_ctes(test.subquery.node(), hazard);
        indexed::index_on_output(test)
            .filter(|_| !self.plain.has_foreign_scan && !differs(can_fail) && !differs(may_vary))
    }

    /// Once the subquery's tables join the others, the planner may run their conditions in any order.
    fn simplify_semi_join(&mut self, level: Level, test: &Test) {
        if !test.is_correlated
            && needless::has_any(test.subquery)
            && (!level.is_rechecked
                || needless::keeps_rechecks(test.subquery) && !self.has_outer_references(test.subquery.node()))
            && self.wanted(test, false, Rewrite::Simpler).is_ok()
            && !self.is_fragile()
        {
            self.outcome.has_work = true;
            if self.style != Style::DryRun {
                needless::drop_all(test.subquery);
            }
        }
    }

    fn make_anti_join(&mut self, level: Level, mut test: Test, number: usize) -> Option<Vec<Pg<Node>>> {
        let subject = Subject::subquery(test.subquery);
        // Ordinary joins recheck a concurrently updated row differently from NOT IN.
        let index = self.usable_index(&test).filter(|_| !level.is_rechecked);
        let has_indexed_form = self.style != Style::Hashed && index.is_some() && !self.is_fragile();
        self.outcome.has_work = true;
        self.outcome.has_indexed_form |= has_indexed_form;
        match self.style {
            Style::DryRun => None,
            Style::Indexed if has_indexed_form => Some(indexed::as_plain_conditions(test)),
            _ => {
                if index.is_some_and(|index| index.may_hold_null) {
                    indexed::put_null_first(&mut test);
                }
                let origin = Origin {
                    test: number,
                    subject,
                    rewrite: Rewrite::AntiJoin,
                    is_conditional: false,
                    may_be_hashed_filter: test.may_be_hashed(),
                    runs_twice: false,
                    allows_head_start: false,
                };
                Some(vec![test.into_anti_join(self.new_marker(origin))])
            }
        }
    }

    fn make_mark(
        &mut self,
        level: Level,
        mut position: Position,
        is_in_filter: bool,
        rows_for: impl Fn(Pg<SubLink>) -> Option<Slot>,
    ) {
        let Some((link, test)) = recognise(position) else { return };
        // A join evaluates both sides of the test for rows that might never have come to it.
        let is_conditional = !position.is_certain || test.is_correlated;
        let Some(number) = noting(link, self.wanted_as_mark(level, position, &test, is_conditional)) else { return };
        self.outcome.has_work = true;
        // Stock may hash the test and run it first, where it hides rows from the other conditions.
        let may_be_hashed_filter = is_in_filter && test.may_be_hashed();
        let has_index = self.style != Style::Hashed
            && !level.is_rechecked
            && self.usable_index(&test).is_some()
            && !(may_be_hashed_filter && self.is_fragile());
        self.outcome.has_indexed_form |= has_index;
        if self.style == Style::Indexed && has_index {
            *position.slot =
                mark::replace(&test, position.matters, |unknown| indexed::has_match(test.deep_copy(), unknown));
        } else if self.style != Style::DryRun
            && let Some(rows) = noting(link, rows_for(link).ok_or(Reason::Position))
        {
            let origin = Origin {
                test: number,
                subject: Subject::subquery(test.subquery),
                rewrite: Rewrite::MarkJoin,
                is_conditional,
                may_be_hashed_filter,
                runs_twice: runs_twice(position, &test),
                allows_head_start: !level.query.limitCount.is_null()
                    && !only_false_matters(position, &test)
                    && !self.holds_with_ctes(test.subquery.node(), may_vary),
            };
            *position.slot = mark::replace(&test, position.matters, |unknown| {
                mark::join(level.query, rows, test.deep_copy(), unknown, self.new_marker(origin))
            });
        }
    }

    fn wanted_as_mark(
        &self,
        level: Level,
        position: Position,
        test: &Test,
        is_conditional: bool,
    ) -> Result<usize, Reason> {
        let number = self.wanted(test, only_false_matters(position, test), Rewrite::MarkJoin)?;
        require(level.query.commandType != CmdType::CMD_MERGE, Reason::Position)?;
        // The mark's join would keep an EXISTS around it from becoming a join, which is rechecked differently.
        require(!(level.is_rechecked && self.has_outer_references(*position.slot)), Reason::Rechecked)?;
        require(mark::is_possible(test), Reason::Complex)?;
        let fails = if position.may_be_dropped { can_fail_even_in_planning } else { can_fail };
        require(!(is_conditional && self.holds_with_ctes(*position.slot, fails)), Reason::CouldFail)?;
        require(
            !(runs_twice(position, test) && self.holds_with_ctes(test.subquery.node(), may_vary)),
            Reason::MayVary,
        )?;
        Ok(number)
    }
}

fn only_false_matters(position: Position, test: &Test) -> bool {
    position.matters == if test.is_negated { Matters::Truth } else { Matters::Falsehood }
}

fn runs_twice(position: Position, test: &Test) -> bool {
    position.matters == Matters::Value && !test.equalities.is_empty()
}

fn recognise(position: Position) -> Option<(Pg<SubLink>, Test)> {
    let link = cast(*position.slot)?;
    Some((link, noting(link, Test::recognise(link))?))
}

fn noting<T>(link: Pg<SubLink>, outcome: Result<T, Reason>) -> Option<T> {
    outcome.inspect_err(|&reason| journal::note(Subject::subquery(Pg::of(link.subselect).view()), reason)).ok()
}

/// Whether the planner itself makes a join of a test that stands, with this value, directly in the top AND.
fn stock_makes_join(test: &Test, value: bool) -> bool {
    test.equalities.is_empty() || (value && !test.is_negated && (!test.is_correlated || compat::PULLS_UP_CORRELATED_IN))
}

/// Makes the items of a FROM list into one, and returns its place.
fn as_one_item(mut from: Pg<FromExpr>) -> Slot {
    if items::<Node>(from.fromlist).len() != 1 {
        let mut inner = make::<FromExpr>();
        inner.fromlist = from.fromlist;
        from.fromlist = list_of([inner.raw()]);
    }
    crate::pg::node::slots(from.fromlist).next().expect("one item")
}

/// The range table indexes in a part of FROM.
fn members(node: Pg<Node>) -> *mut pg_sys::Bitmapset {
    let mut set = std::ptr::null_mut();
    let mut pending = vec![node];
    while let Some(node) = pending.pop() {
        let index = if let Some(join) = node.cast::<JoinExpr>() {
            pending.extend([join.larg, join.rarg].map(Pg::of));
            join.rtindex
        } else if let Some(from) = node.cast::<FromExpr>() {
            pending.extend(items(from.fromlist));
            continue;
        } else {
            node.view::<pg_sys::RangeTblRef>().rtindex
        };
        // SAFETY: this only allocates.
        set = unsafe { sys::bms_add_member(set, index) };
    }
    set
}
