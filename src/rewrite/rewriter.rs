//! Finding the sublinks of a statement, and rewriting those that an operator could serve.

use std::cell::OnceCell;

use pgrx::pg_sys::{self, CmdType, FromExpr, JoinExpr, JoinType, Node, Query, RangeTblEntry, SubLink};

use super::marker::{Marker, Origin, Rewrite};
use super::position::{self, Matters, Position};
use super::sublink::{Sublink, refers_to_level};
use super::{indexed, inline, mark, redundant, regroup};
use crate::analysis::effects::{
    changes_stored_rows, ctes_have_side_effects, has_rechecks, may_vary, reading_has_side_effects, reads_cte,
};
use crate::analysis::failure::{can_fail, can_fail_before_output, can_fail_even_in_planning};
use crate::analysis::journal::{self, Subject};
use crate::analysis::{Reason, require, require_on};
use crate::pg::settings::{ENABLE_NOT_IN, ENABLE_SEMI_JOIN, ENABLE_SET_OPS};
use crate::pg::walk::{any_node, search};
use crate::pg::{List, Pg, Slot, Tree, compat, make, sys};

/// A rewrite adds query levels, each of which takes stack. A statement with more than this is left as it is.
const MAX_LEVELS: i32 = 32;
/// So is one whose WITH list is too long for our nodes.
const CTES_PER_LEVEL: i32 = 3;

#[derive(Clone, Copy, PartialEq, Default)]
pub enum Style {
    /// Change nothing, and only report.
    #[default]
    DryRun,
    Hashed,
    /// Like `Hashed`, but where a sublink could be answered from an index, use a form that lets the planner do so.
    Indexed,
}

#[derive(Default)]
pub struct Outcome {
    pub markers: Vec<Marker>,
    /// Some sublink can be rewritten, or a WITH query can be inlined.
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
    if rewriter.is_too_deep {
        journal::note_subqueries(statement, Reason::TooDeep);
        return Outcome::default();
    }
    rewriter.outcome
}

/// A copy of the statement, with all sublinks rewritten but those with the numbers in `declined`.
pub fn apply<'a>(
    statement: Pg<'a, Query>,
    style: Style,
    declined: &[usize],
    plain: PlainPlan,
) -> (Pg<'a, Query>, Outcome) {
    let mut rewriter =
        Rewriter { style, declined: declined.to_vec(), plain, statement: Some(statement), ..Rewriter::default() };
    let query = statement.deep_copy();
    rewriter.visit_query(query, true, false);
    (query, rewriter.outcome)
}

/// Unless the style is a dry run, the trees that it visits are its own copy. All its unsafe blocks rest on that.
#[derive(Default)]
struct Rewriter<'a> {
    style: Style,
    declined: Vec<usize>,
    plain: PlainPlan,
    /// As the user wrote it.
    statement: Option<Pg<'a, Query>>,
    is_fragile: OnceCell<bool>,
    only_reads: OnceCell<bool>,
    /// The subquery of each sublink. A sublink's number is its index here, which is the same for each copy of the statement.
    sublinks: Vec<Pg<'a, Node>>,
    /// The WITH lists of the current level and those around it.
    ctes: Vec<Pg<'a, Node>>,
    /// How many levels are around the current one, and the current one.
    depth: i32,
    is_too_deep: bool,
    outcome: Outcome,
}

/// The query level that is being rewritten.
#[derive(Clone, Copy)]
struct Level<'a> {
    query: Pg<'a, Query>,
    /// EvalPlanQual may recheck its rows.
    is_rechecked: bool,
}

impl<'a> Rewriter<'a> {
    /// Inner levels go first, so nothing that a rewrite adds is visited.
    fn visit_query(&mut self, query: Pg<'a, Query>, is_top: bool, parent_is_rechecked: bool) {
        self.is_too_deep |= self.depth + query.cteList().len() as i32 / CTES_PER_LEVEL >= MAX_LEVELS;
        if self.is_too_deep {
            return;
        }
        if !query.cteList().is_empty() && ctes_have_side_effects(query) {
            return journal::note_subqueries(query, Reason::SideEffects);
        }
        self.inline_ctes(query);
        let outer_ctes = self.ctes.len();
        self.ctes.extend(query.cteList().tree());
        self.depth += 1;
        self.visit_parts(query, is_top, parent_is_rechecked);
        self.depth -= 1;
        self.ctes.truncate(outer_ctes);
    }

    /// For an expression: whether it refers to a level above the current one. For a subquery: to the current one too.
    fn has_outer_references(&self, tree: impl Tree<'a>) -> bool {
        (1..=self.depth).any(|level| refers_to_level(tree, level))
    }

    /// EvalPlanQual sees a subquery's conditions on its parent's row only if the planner has pulled it up.
    /// It does not pull up one whose outer references are below a join that we added.
    fn visit_mergeable(&mut self, subquery: Pg<'a, Query>, level: Level<'a>) {
        if level.is_rechecked && self.has_outer_references(subquery) {
            journal::note_subqueries(subquery, Reason::Rechecked);
        } else {
            self.visit_query(subquery, false, level.is_rechecked);
        }
    }

    /// Whether the statement could fail if its conditions ran in another order.
    fn is_fragile(&self) -> bool {
        *self.is_fragile.get_or_init(|| self.statement.is_none_or(can_fail_before_output))
    }

    fn inline_ctes(&mut self, level: Pg<'a, Query>) {
        for cte in inline::candidates(level) {
            if ENABLE_SET_OPS.get()
                && *self.only_reads.get_or_init(|| self.statement.is_some_and(inline::only_reads))
                && !self.is_fragile()
            {
                self.outcome.has_work = true;
                if self.style != Style::DryRun {
                    // SAFETY: see the type.
                    unsafe { set!(cte, ctematerialized: pg_sys::CTEMaterialize::CTEMaterializeNever) };
                }
            }
        }
    }

    /// Whether the test holds for a tree, or for any WITH query if the tree may read one.
    fn holds_with_ctes(&self, tree: Option<Pg<'a, Node>>, test: fn(Option<Pg<'a, Node>>) -> bool) -> bool {
        test(tree) || (reads_cte(tree) && self.ctes.iter().any(|&ctes| test(Some(ctes))))
    }

    fn visit_parts(&mut self, query: Pg<'a, Query>, is_top: bool, parent_is_rechecked: bool) {
        let level = Level { query, is_rechecked: parent_is_rechecked || has_rechecks(query) };
        let ctes = query.cteList().iter().filter_map(|cte| cte.ctequery().cast());
        let subqueries = query.rtable().iter().filter_map(|table| table.subquery());
        ctes.for_each(|inner| self.visit_query(inner, false, level.is_rechecked));
        subqueries.for_each(|inner| self.visit_mergeable(inner, level));
        if !query.hasSubLinks() {
            return;
        }
        // Policies and check options keep their subqueries as they are.
        for part in [query.targetList().tree(), query.jointree().tree(), query.havingQual()] {
            self.visit_sublinks(part, level);
        }
        if query.jointree().is_none() || reading_has_side_effects(query) {
            return journal::note_subqueries(query, Reason::SideEffects);
        }
        if self.plain.has_foreign_write && changes_stored_rows(query.commandType()) {
            return journal::note_subqueries(query, Reason::ForeignWrite);
        }
        let is_plain_table = |table: Pg<RangeTblEntry>| table.rtekind() == pg_sys::RTEKind::RTE_RELATION;
        let mut reads_all_rows = is_top && query.rtable().iter().next().is_some_and(is_plain_table);
        // The planner can make a join of a subquery that has been split. EvalPlanQual would then recheck
        // a changed row against the one group that it first matched, where stock runs the whole subquery.
        if !level.is_rechecked && regroup::is_possible(query) && self.wants_any_after_grouping(query) {
            self.outcome.has_work = true;
            if self.style != Style::DryRun {
                // SAFETY: see the type.
                self.visit_level(Level { query: unsafe { regroup::split(query) }, ..level }, false);
                reads_all_rows = is_top;
            }
        }
        self.visit_level(level, reads_all_rows);
    }

    fn visit_sublinks(&mut self, tree: Option<Pg<'a, Node>>, level: Level<'a>) {
        search(tree, |node, walk| {
            match node.cast::<SubLink>() {
                None => walk.descend(node),
                Some(link) => {
                    self.sublinks.push(link.subselect());
                    walk.visit(link.testexpr());
                    match (link.subquery(), link.subLinkType()) {
                        (subquery, pg_sys::SubLinkType::ANY_SUBLINK) => self.visit_mergeable(subquery, level),
                        (subquery, _) => self.visit_query(subquery, false, level.is_rechecked),
                    }
                }
            }
            false
        });
    }

    fn wants_any_after_grouping(&self, query: Pg<'a, Query>) -> bool {
        let mut positions = position::find(slot!(query, havingQual), Matters::Truth);
        positions.extend(position::find(slot!(query, targetList), Matters::Value));
        positions.iter().filter(|position| !position.is_in_aggregate).any(|position| {
            let Some(node) = position.slot.get().and_then(Pg::cast) else { return false };
            let wanted = Sublink::recognise_after_grouping(node).and_then(|link| {
                let as_mark = || self.wanted(&link, true, Rewrite::MarkJoin);
                self.wanted(&link, true, Rewrite::AntiJoin).or_else(|_| as_mark())
            });
            noting(node, wanted).is_some()
        })
    }

    /// `is_simple` says that the level's outputs are all used, and that its first table hides no join.
    fn visit_level(&mut self, level: Level<'a>, is_simple: bool) {
        let (query, from) = (level.query, level.query.from());
        // Stock computes the select list for just the rows that we would, if nothing could come between.
        let is_one_table =
            from.fromlist().iter().map(|item| Some(item.cast::<pg_sys::RangeTblRef>()?.rtindex())).eq([Some(1)]);
        let is_certain =
            is_simple && is_one_table && query.limitCount().is_none() && !any_node(from.quals(), Pg::is::<SubLink>);
        self.visit_from(level, from.node());

        let is_grouped = query.hasAggs()
            || !query.groupClause().is_empty()
            || !query.groupingSets().is_empty()
            || query.havingQual().is_some();
        let mut positions = position::find(slot!(query, targetList), Matters::Value);
        positions.extend(position::find(slot!(query, havingQual), Matters::Truth));
        for position in positions.into_iter().filter(|position| position.is_in_aggregate || !is_grouped) {
            let is_certain = is_certain && position.is_certain && query.havingQual().is_none();
            self.make_mark(level, Position { is_certain, ..position }, false, |_| Some(as_one_item(from)));
        }
    }

    fn visit_from(&mut self, level: Level<'a>, node: Pg<'a, Node>) {
        if let Some(from) = node.cast::<FromExpr>() {
            from.fromlist().iter().for_each(|item| self.visit_from(level, item));
            self.visit_filter(level, slot!(from, quals), &|_| true, &|_| Some(as_one_item(from)));
        } else if let Some(join) = node.cast::<JoinExpr>() {
            let sides = [slot!(join, larg), slot!(join, rarg)];
            sides.iter().filter_map(|side| side.get()).for_each(|side| self.visit_from(level, side));
            let is_within = |link: Pg<'a, SubLink>, side: Slot<'a>| {
                let within = members(side.get());
                sys::pull_varnos(None, link.tree()).members().iter().all(|table| within.contains(table))
            };
            // The planner can turn a condition into a join only where it just filters.
            let filters = |link| match join.jointype() {
                JoinType::JOIN_INNER => true,
                JoinType::JOIN_LEFT => is_within(link, sides[1]),
                JoinType::JOIN_RIGHT => is_within(link, sides[0]),
                _ => false,
            };
            let side_of = |link| sides.into_iter().find(|&side| is_within(link, side));
            self.visit_filter(level, slot!(join, quals), &filters, &side_of);
        }
    }

    /// A WHERE or an ON. `rows_for` gives the part of FROM that a sublink's mark join should go above.
    fn visit_filter(
        &mut self,
        level: Level<'a>,
        filter: Slot<'a>,
        filters: &dyn Fn(Pg<'a, SubLink>) -> bool,
        rows_for: &dyn Fn(Pg<'a, SubLink>) -> Option<Slot<'a>>,
    ) {
        // Those that could fail go last, where the others protect them.
        let mut added = [Vec::new(), Vec::new()];
        for position in position::find(filter, Matters::Truth) {
            let Some((node, link)) = recognise(position) else { continue };
            let required = position.required.filter(|_| filters(node));
            if required == Some(link.is_negated)
                && let Ok(number) = self.wanted(&link, true, Rewrite::AntiJoin)
            {
                let is_fragile = can_fail(node.testexpr());
                if let Some(conditions) = self.make_anti_join(level, link, number) {
                    // SAFETY: see the type. The filter is true only if the sublink has this value.
                    unsafe { position.slot.set(sys::makeBoolConst(required == Some(true), false)) };
                    added[usize::from(is_fragile)].extend(conditions);
                }
            } else if position.is_plain_conjunct && required.is_some_and(|value| stock_makes_join(&link, value)) {
                self.simplify_semi_join(level, &link);
            } else {
                // The other conditions may come first, and may apply to rows that a join then drops.
                self.make_mark(level, Position { is_certain: false, ..position }, true, rows_for);
            }
        }
        for condition in added.concat() {
            // SAFETY: see the type.
            unsafe { filter.set(sys::make_and_qual(filter.get(), Some(condition))) };
        }
    }

    /// The sublink's number, if the settings allow this rewrite of it.
    fn wanted(&self, link: &Sublink<'a>, only_false_matters: bool, rewrite: Rewrite) -> Result<usize, Reason> {
        let is_not_in = !link.equalities.is_empty() && only_false_matters;
        match rewrite {
            Rewrite::AntiJoin if !is_not_in => return Err(Reason::NotServed),
            Rewrite::AntiJoin | Rewrite::MarkJoin if is_not_in => require_on(&ENABLE_NOT_IN)?,
            _ => require_on(&ENABLE_SEMI_JOIN)?,
        }
        let number = self.sublinks.iter().position(|&known| known == link.subquery.node());
        number.filter(|number| !self.declined.contains(number)).ok_or(Reason::Position)
    }

    fn new_marker(&mut self, origin: Origin) -> usize {
        self.outcome.markers.push(Marker::new(origin));
        self.outcome.markers.len() - 1
    }

    /// Every use of an index runs the subquery more than once, and not for all its rows.
    fn usable_index(&self, link: &Sublink<'a>) -> Option<indexed::Index> {
        let differs = |hazard| self.holds_with_ctes(link.subquery.tree(), hazard);
        indexed::index_on_output(link)
            .filter(|_| !self.plain.has_foreign_scan && !differs(can_fail) && !differs(may_vary))
    }

    /// Once the subquery's tables join the others, the planner may run their conditions in any order.
    fn simplify_semi_join(&mut self, level: Level<'a>, link: &Sublink<'a>) {
        if !link.is_correlated
            && redundant::has_any(link.subquery)
            && (!level.is_rechecked
                || redundant::keeps_rechecks(link.subquery) && !self.has_outer_references(link.subquery.tree()))
            && self.wanted(link, false, Rewrite::Simpler).is_ok()
            && !self.is_fragile()
        {
            self.outcome.has_work = true;
            if self.style != Style::DryRun {
                // SAFETY: see the type. This is the subquery of an IN.
                unsafe { redundant::drop_all(link.subquery) };
            }
        }
    }

    fn make_anti_join(&mut self, level: Level<'a>, mut link: Sublink<'a>, number: usize) -> Option<Vec<Pg<'a, Node>>> {
        let subject = Subject::subquery(link.subquery);
        // In an ordinary anti join, EvalPlanQual would not run the whole subquery again, as it does for NOT IN.
        let index = self.usable_index(&link).filter(|_| !level.is_rechecked);
        let has_indexed_form = self.style != Style::Hashed && index.is_some() && !self.is_fragile();
        self.outcome.has_work = true;
        self.outcome.has_indexed_form |= has_indexed_form;
        match self.style {
            Style::DryRun => None,
            Style::Indexed if has_indexed_form => Some(indexed::as_plain_conditions(&link)),
            _ => {
                if index.is_some_and(|index| index.may_hold_null) {
                    // SAFETY: see the type. The caller replaces the sublink.
                    unsafe { indexed::put_null_first(&mut link) };
                }
                let origin = Origin {
                    sublink: number,
                    subject,
                    rewrite: Rewrite::AntiJoin,
                    is_conditional: false,
                    may_be_hashed_filter: link.may_be_hashed(),
                    runs_twice: false,
                    allows_head_start: false,
                };
                // SAFETY: as above.
                Some(vec![unsafe { link.into_anti_join(self.new_marker(origin)) }])
            }
        }
    }

    fn make_mark(
        &mut self,
        level: Level<'a>,
        position: Position<'a>,
        is_in_filter: bool,
        rows_for: impl Fn(Pg<'a, SubLink>) -> Option<Slot<'a>>,
    ) {
        let Some((node, link)) = recognise(position) else { return };
        // A join evaluates both sides of the sublink for rows that might never have come to it.
        let is_conditional = !position.is_certain || link.is_correlated;
        let Some(number) = noting(node, self.wanted_as_mark(level, position, &link, is_conditional)) else { return };
        self.outcome.has_work = true;
        // Stock may hash the sublink and run it first, where it hides rows from the other conditions.
        let may_be_hashed_filter = is_in_filter && link.may_be_hashed();
        let has_index = self.style != Style::Hashed
            && !level.is_rechecked
            && self.usable_index(&link).is_some()
            && !(may_be_hashed_filter && self.is_fragile());
        self.outcome.has_indexed_form |= has_index;
        if self.style == Style::Indexed && has_index {
            // SAFETY: see the type.
            unsafe {
                position.slot.set(mark::replace(&link, position.matters, |unknown| indexed::has_match(&link, unknown)))
            };
        } else if self.style != Style::DryRun
            && let Some(rows) = noting(node, rows_for(node).ok_or(Reason::Position))
        {
            let origin = Origin {
                sublink: number,
                subject: Subject::subquery(link.subquery),
                rewrite: Rewrite::MarkJoin,
                is_conditional,
                may_be_hashed_filter,
                runs_twice: runs_twice(position, &link),
                allows_head_start: level.query.limitCount().is_some()
                    && !only_false_matters(position, &link)
                    && !self.holds_with_ctes(link.subquery.tree(), may_vary),
            };
            // SAFETY: see the type. Each join takes apart a copy of its own.
            unsafe {
                let join = |unknown| mark::join(level.query, rows, link.deep_copy(), unknown, self.new_marker(origin));
                position.slot.set(mark::replace(&link, position.matters, join));
            }
        }
    }

    fn wanted_as_mark(
        &self,
        level: Level<'a>,
        position: Position<'a>,
        link: &Sublink<'a>,
        is_conditional: bool,
    ) -> Result<usize, Reason> {
        let number = self.wanted(link, only_false_matters(position, link), Rewrite::MarkJoin)?;
        require(level.query.commandType() != CmdType::CMD_MERGE, Reason::Position)?;
        // The mark's join would keep an EXISTS around it from becoming a join, and EvalPlanQual rechecks
        // a join against one row, but a SubPlan against all.
        require(!(level.is_rechecked && self.has_outer_references(position.slot.get())), Reason::Rechecked)?;
        require(mark::is_possible(link), Reason::Complex)?;
        let fails: fn(_) -> _ = if position.may_be_dropped { can_fail_even_in_planning } else { can_fail };
        require(!(is_conditional && self.holds_with_ctes(position.slot.get(), fails)), Reason::CouldFail)?;
        require(
            !(runs_twice(position, link) && self.holds_with_ctes(link.subquery.tree(), may_vary)),
            Reason::MayVary,
        )?;
        Ok(number)
    }
}

fn only_false_matters(position: Position, link: &Sublink) -> bool {
    position.matters == if link.is_negated { Matters::Truth } else { Matters::Falsehood }
}

fn runs_twice(position: Position, link: &Sublink) -> bool {
    position.matters == Matters::Value && !link.equalities.is_empty()
}

fn recognise(position: Position) -> Option<(Pg<SubLink>, Sublink)> {
    let node = position.slot.get()?.cast()?;
    Some((node, noting(node, Sublink::recognise(node))?))
}

fn noting<T>(link: Pg<SubLink>, outcome: Result<T, Reason>) -> Option<T> {
    outcome.inspect_err(|&reason| journal::note(Subject::subquery(link.subquery()), reason)).ok()
}

/// Whether the planner itself makes a join of a sublink that stands, with this value, directly in the top AND.
fn stock_makes_join(link: &Sublink, value: bool) -> bool {
    link.equalities.is_empty() || (value && !link.is_negated && (!link.is_correlated || compat::PULLS_UP_CORRELATED_IN))
}

/// Makes the items of a FROM list into one, and returns its place. It is called only on the rewriter's own copy.
fn as_one_item(from: Pg<FromExpr>) -> Slot {
    if from.fromlist().len() != 1 {
        // SAFETY: a FROM list means the same inside another.
        unsafe {
            let inner = make::<FromExpr>();
            set!(inner, fromlist: from.fromlist().raw());
            set!(from, fromlist: List::from_iter([inner]).raw());
        }
    }
    from.fromlist().slots().next().expect("one item")
}

/// The range table indexes in a part of FROM.
fn members(part: Option<Pg<Node>>) -> Vec<i32> {
    let (mut found, mut pending) = (Vec::new(), Vec::from_iter(part));
    while let Some(node) = pending.pop() {
        if let Some(join) = node.cast::<JoinExpr>() {
            pending.extend([join.larg(), join.rarg()]);
            found.push(join.rtindex());
        } else if let Some(from) = node.cast::<FromExpr>() {
            pending.extend(from.fromlist().iter());
        } else {
            found.push(node.to::<pg_sys::RangeTblRef>().rtindex());
        }
    }
    found
}
