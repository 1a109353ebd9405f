//! Finding the sublinks of a statement, and rewriting those that an operator could serve.

use pgrx::pg_sys::{self, CmdType, FromExpr, JoinExpr, JoinType, Node, Query, SubLink, SubLinkType};

use super::build::members;
use super::grouped::Grouped;
use super::marker::{Marker, Origin, Rewrite};
use super::position::{self, Matters, Position};
use super::repeats::Usage;
use super::sublink::{Sublink, refers_to_level};
use super::{counted, disguises, inline, mark, redundant};
use crate::analysis::effects::{ctes_have_side_effects, has_rechecks, may_vary, reading_has_side_effects, reads_cte};
use crate::analysis::failure::{can_fail, can_fail_before_output, can_fail_even_in_planning, has_virtual_columns};
use crate::analysis::journal::{self, Subject};
use crate::analysis::summary::{Change, Changes};
use crate::analysis::{Reason, require, require_on, traps};
use crate::pg::settings::{ENABLE_AGGREGATE, ENABLE_NOT_IN, ENABLE_SEMI_JOIN, ENABLE_SET_OPS};
use crate::pg::walk::{any_node, search, substitute};
use crate::pg::{List, Pg, Slot, Tree, compat, make, sys};

/// A rewrite adds query levels, each of which takes stack. A statement with more than this is left as it is.
const MAX_LEVELS: i32 = 32;
/// So is one whose WITH list is too long for our nodes.
const CTES_PER_LEVEL: i32 = 3;
/// Each join multiplies the orders that the planner tries.
pub(super) const MAX_REWRITES: usize = 8;

/// What the caller and the plan of the statement as it stands have shown.
#[derive(Clone, Copy)]
pub struct Facts {
    pub is_read_whole: bool,
    /// Running the plan takes far longer than planning its joins again.
    pub is_costly_to_run: bool,
    /// Whether joins are called for: for sublinks that are not correlated, and for those that are.
    pub wants_joins: [Result<(), Reason>; 2],
}

/// A quick test, which is false for most statements that have nothing to rewrite.
pub fn may_apply(statement: Pg<Query>) -> bool {
    any_level(statement, |query| has_subqueries(query) || disguises::may_apply(query))
}

fn has_subqueries(query: Pg<Query>) -> bool {
    query.hasSubLinks() || !query.cteList().is_empty()
}

/// Of the statement, and the subqueries in FROM below it.
fn any_level(statement: Pg<Query>, test: impl Fn(Pg<Query>) -> bool) -> bool {
    let mut pending = vec![statement];
    while let Some(query) = pending.pop() {
        if test(query) {
            return true;
        }
        pending.extend(query.rtable().iter().filter_map(|table| table.subquery()));
    }
    false
}

pub struct Rewritten<'a> {
    pub query: Pg<'a, Query>,
    /// Those of its new joins.
    pub markers: Vec<Marker>,
    pub changes: Changes,
    /// It is right only under READ COMMITTED, so it must not outlast the transaction.
    pub needs_fresh_snapshot: bool,
}

/// `None` if there is nothing to rewrite.
pub fn apply(original: Pg<Query>, facts: Facts) -> Option<Rewritten> {
    (facts.is_costly_to_run || journal::is_kept() || any_level(original, has_subqueries)).then_some(())?;
    let is_fragile = can_fail_before_output(original, &[]);
    let mut rewriter = Rewriter {
        facts,
        is_fragile,
        is_fragile_beside_not_in: is_fragile
            && (!facts.is_read_whole || can_fail_before_output(original, &left_sides_of_not_in(original))),
        original,
        ctes: Vec::new(),
        depth: 0,
        limit: Ok(()),
        markers: Vec::new(),
        groupings: 0,
        plain_rewrites: 0,
        needs_fresh_snapshot: false,
        changes: Changes::default(),
    };
    let query = original.deep_copy();
    rewriter.visit_query(query, false, Usage::Rows);
    if let Err(reason) = rewriter.limit {
        journal::note_subqueries(original, reason);
        journal::withdraw_rules(reason);
        return None;
    }
    let Rewriter { changes, markers, needs_fresh_snapshot, .. } = rewriter;
    (!changes.is_empty() || !markers.is_empty()).then_some(Rewritten { query, markers, changes, needs_fresh_snapshot })
}

/// Of conditions `x NOT IN (uncorrelated subquery)` in the top WHERE.
fn left_sides_of_not_in(statement: Pg<Query>) -> Vec<Pg<Node>> {
    let positions = position::find(slot!(statement.from(), quals), Matters::Truth).into_iter();
    let left_sides = positions.filter_map(|position| {
        let (node, link) = recognise(position)?;
        let is_lone_not_in =
            position.required == Some(link.is_negated) && link.equalities.len() == 1 && !link.is_correlated;
        node.testexpr()?.cast::<pg_sys::OpExpr>().filter(|_| is_lone_not_in)?.args().first()
    });
    left_sides.collect()
}

/// The trees that it visits are its own copy. All its unsafe blocks rest on that.
pub(super) struct Rewriter<'a> {
    pub facts: Facts,
    pub original: Pg<'a, Query>,
    /// The statement could fail if its conditions ran in another order.
    pub is_fragile: bool,
    /// The same, but for the left sides of NOT IN. An anti join computes those for no more rows than stock does.
    is_fragile_beside_not_in: bool,
    /// The WITH lists of the current level and those around it.
    ctes: Vec<Pg<'a, Node>>,
    /// How many levels are around the current one, and the current one.
    pub depth: i32,
    /// The limit that the statement has passed, if any.
    limit: Result<(), Reason>,
    markers: Vec<Marker>,
    /// The correlated aggregates that have become joins.
    groupings: usize,
    /// The semi joins in disguise that have been rewritten.
    pub plain_rewrites: usize,
    pub needs_fresh_snapshot: bool,
    /// By the rules that need no marker.
    pub changes: Changes,
}

/// The query level that is being rewritten.
#[derive(Clone, Copy)]
pub(super) struct Level<'a> {
    pub query: Pg<'a, Query>,
    /// EvalPlanQual may recheck its rows.
    pub is_rechecked: bool,
}

impl<'a> Rewriter<'a> {
    /// Inner levels go first, so nothing that a rewrite adds is visited.
    fn visit_query(&mut self, query: Pg<'a, Query>, parent_is_rechecked: bool, usage: Usage) {
        self.limit = self
            .limit
            .and(require(self.depth + query.cteList().len() as i32 / CTES_PER_LEVEL < MAX_LEVELS, Reason::TooDeep));
        if self.limit.is_err() {
            return;
        }
        if !query.cteList().is_empty() && ctes_have_side_effects(query) {
            return journal::note_subqueries(query, Reason::SideEffects);
        }
        self.inline_ctes(query);
        let outer_ctes = self.ctes.len();
        self.ctes.extend(query.cteList().tree());
        self.depth += 1;
        self.visit_parts(query, parent_is_rechecked, usage);
        self.depth -= 1;
        self.ctes.truncate(outer_ctes);
    }

    /// For an expression: whether it refers to a level above the current one. For a subquery: to the current one too.
    pub fn has_outer_references(&self, tree: impl Tree<'a>) -> bool {
        (1..=self.depth).any(|level| refers_to_level(tree, level))
    }

    /// EvalPlanQual sees a subquery's conditions on its parent's row only if the planner has pulled it up.
    /// It does not pull up one whose outer references are below a join that we added.
    fn visit_mergeable(&mut self, subquery: Pg<'a, Query>, level: Level<'a>, usage: Usage) {
        if level.is_rechecked && self.has_outer_references(subquery) {
            journal::note_subqueries(subquery, Reason::Rechecked);
        } else {
            self.visit_query(subquery, level.is_rechecked, usage);
        }
    }

    fn inline_ctes(&mut self, level: Pg<'a, Query>) {
        for cte in inline::candidates(level) {
            if ENABLE_SET_OPS.get() && !self.is_fragile && inline::only_reads(self.original) {
                self.changes.add(Change::Inlined);
                // SAFETY: see the type.
                unsafe { set!(cte, ctematerialized: pg_sys::CTEMaterialize::CTEMaterializeNever) };
            }
        }
    }

    /// Whether the test holds for a tree, or for any WITH query if the tree may read one.
    pub fn holds_with_ctes(&self, tree: Option<Pg<'a, Node>>, test: fn(Option<Pg<'a, Node>>) -> bool) -> bool {
        test(tree) || (!self.ctes.is_empty() && reads_cte(tree) && self.ctes.iter().any(|&ctes| test(Some(ctes))))
    }

    fn visit_parts(&mut self, query: Pg<'a, Query>, parent_is_rechecked: bool, usage: Usage) {
        let level = Level { query, is_rechecked: parent_is_rechecked || has_rechecks(query) };
        let ctes = query.cteList().iter().filter_map(|cte| cte.ctequery().cast());
        let subqueries = query.rtable().iter().filter_map(|table| table.subquery());
        ctes.for_each(|inner| self.visit_query(inner, level.is_rechecked, Usage::Rows));
        subqueries.for_each(|inner| self.visit_mergeable(inner, level, Usage::Rows));
        if query.jointree().is_none() {
            return;
        }
        if query.hasSubLinks() {
            self.split_ors(level);
            // Policies and check options keep their subqueries as they are.
            for part in [query.targetList().tree(), query.jointree().tree(), query.havingQual()] {
                self.visit_sublinks(part, level);
            }
        }
        self.join_for_existence(level, usage);
        self.drop_distinct(level);
        if !query.hasSubLinks() {
            return;
        }
        if reading_has_side_effects(query) {
            return journal::note_subqueries(query, Reason::SideEffects);
        }
        self.replace_counts(slot!(query.from(), quals), level);
        self.visit_level(level);
    }

    /// EvalPlanQual would recheck the join that an EXISTS becomes against one row, and the count against all.
    fn replace_counts(&mut self, filter: Slot<'a>, level: Level<'a>) {
        let has_count = || any_node(filter.get(), |node| counted::recognise(node).is_some());
        if !level.is_rechecked && ENABLE_SEMI_JOIN.get() && !self.is_fragile && has_count() {
            self.changes.add(Change::Counted);
            // SAFETY: see the type. Both forms are boolean, and never NULL.
            unsafe {
                let replace = |node| counted::recognise(node).map(|(link, holds)| counted::into_exists(link, holds));
                filter.set(substitute(filter.get(), replace));
            }
        }
    }

    fn visit_sublinks(&mut self, tree: Option<Pg<'a, Node>>, level: Level<'a>) {
        search(tree, |node, walk| {
            match node.cast::<SubLink>() {
                None => walk.descend(node),
                Some(link) => {
                    walk.visit(link.testexpr());
                    let (subquery, is_rechecked) = (link.subquery(), level.is_rechecked);
                    match link.subLinkType() {
                        SubLinkType::ANY_SUBLINK => self.visit_mergeable(subquery, level, Usage::Set),
                        SubLinkType::ALL_SUBLINK => self.visit_query(subquery, is_rechecked, Usage::Set),
                        SubLinkType::EXISTS_SUBLINK => self.visit_query(subquery, is_rechecked, Usage::Existence),
                        _ => self.visit_query(subquery, is_rechecked, Usage::Rows),
                    }
                }
            }
            false
        });
    }

    fn visit_level(&mut self, level: Level<'a>) {
        let (query, from) = (level.query, level.query.from());
        self.visit_from(level, from.node());

        let is_grouped = query.hasAggs()
            || !query.groupClause().is_empty()
            || !query.groupingSets().is_empty()
            || query.havingQual().is_some();
        let mut positions = position::find(slot!(query, targetList), Matters::Value);
        positions.extend(position::find(slot!(query, havingQual), Matters::Truth));
        for position in positions.into_iter().filter(|position| position.is_in_aggregate || !is_grouped) {
            self.group_once(level, position, &|_| Some(as_one_item(from)));
            self.make_mark(level, position, |_| Some(as_one_item(from)));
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
            self.group_once(level, position, rows_for);
            let Some((node, link)) = recognise(position) else { continue };
            let required = position.required.filter(|_| filters(node));
            if required == Some(link.is_negated) && !link.equalities.is_empty() {
                if noting(node, self.allows(&link, true, Rewrite::AntiJoin)).is_none() {
                    continue;
                }
                let is_fragile = can_fail(node.testexpr());
                let origin =
                    Origin { subject: Subject::subquery(link.subquery), rewrite: Rewrite::AntiJoin, runs_twice: false };
                // SAFETY: see the type. The filter is true only if the sublink has this value.
                unsafe {
                    added[usize::from(is_fragile)].push(link.into_anti_join(self.new_marker(origin)));
                    position.slot.set(sys::makeBoolConst(required == Some(true), false));
                }
            } else if position.is_plain_conjunct && required.is_some_and(|value| stock_makes_join(&link, value)) {
                self.simplify_semi_join(level, &link);
            } else {
                self.make_mark(level, position, rows_for);
            }
        }
        for condition in added.concat() {
            // SAFETY: see the type.
            unsafe { filter.set(sys::make_and_qual(filter.get(), Some(condition))) };
        }
    }

    /// Whether the settings allow this rewrite, and it could raise no error that stock would not.
    fn allows(&self, link: &Sublink<'a>, only_false_matters: bool, rewrite: Rewrite) -> Result<(), Reason> {
        require_on(if !link.equalities.is_empty() && only_false_matters { &ENABLE_NOT_IN } else { &ENABLE_SEMI_JOIN })?;
        self.limit?;
        if rewrite != Rewrite::Simpler {
            self.facts.wants_joins[usize::from(link.is_correlated)]?;
        }
        let is_fragile = if rewrite == Rewrite::AntiJoin { self.is_fragile_beside_not_in } else { self.is_fragile };
        // Stock may never run the subquery, and its planner may drop it unseen. So even constants in it count.
        let right_sides = link
            .equalities
            .iter()
            .flat_map(|equality| equality.args().iter().skip(usize::from(rewrite != Rewrite::MarkJoin)));
        let fails = rewrite != Rewrite::Simpler
            && right_sides
                .map(Some)
                .chain([link.subquery.tree()])
                .any(|tree| self.holds_with_ctes(tree, can_fail_even_in_planning));
        require(!is_fragile && !fails, Reason::CouldFail)
    }

    fn new_marker(&mut self, origin: Origin) -> usize {
        self.limit = self.limit.and(require(self.markers.len() < MAX_REWRITES, Reason::TooMany));
        self.markers.push(Marker::new(origin));
        self.markers.len() - 1
    }

    /// Once the subquery's tables join the others, the planner may run their conditions in any order.
    fn simplify_semi_join(&mut self, level: Level<'a>, link: &Sublink<'a>) {
        if !link.is_correlated
            && redundant::has_any(link.subquery)
            && (!level.is_rechecked
                || redundant::keeps_rechecks(link.subquery) && !self.has_outer_references(link.subquery.tree()))
            && self.allows(link, false, Rewrite::Simpler).is_ok()
        {
            self.changes.add(Change::Redundant);
            // SAFETY: see the type. This is the subquery of an IN.
            unsafe { redundant::drop_all(link.subquery) };
        }
    }

    /// The join is an ordinary one, so the statement need only be as safe as for any other order of its joins.
    fn group_once(
        &mut self,
        level: Level<'a>,
        position: Position<'a>,
        rows_for: &dyn Fn(Pg<'a, SubLink>) -> Option<Slot<'a>>,
    ) {
        let is_own = |link: &Pg<'a, SubLink>| !self.has_outer_references(*link);
        let Some(node) = position.slot.get().and_then(Pg::cast).filter(is_own) else { return };
        let Some(grouped) = Grouped::recognise(node) else { return };
        let fails = || {
            let test = |tree| can_fail_even_in_planning(tree) || has_virtual_columns(tree);
            traps::is_in(self.original) || self.holds_with_ctes(grouped.groups().tree(), test)
        };
        // The ORDER BY of a subquery binds nobody, but stock keeps it, and pages of rows are written that way.
        let is_sorted =
            |tree| any_node(tree, |node| node.cast::<Query>().is_some_and(|it| !it.sortClause().is_empty()));
        let mut sources = level.query.rtable().iter().map(|table| table.subquery().and_then(Tree::tree));
        let inherits_order = level.query.sortClause().is_empty()
            && (sources.any(is_sorted)
                || (reads_cte(level.query) && self.ctes.iter().any(|&ctes| is_sorted(Some(ctes)))));
        let rows = require_on(&ENABLE_AGGREGATE)
            .and(self.facts.wants_joins[1])
            .and(require(self.markers.len() + self.groupings < MAX_REWRITES, Reason::TooMany))
            .and(require(!level.is_rechecked, Reason::Rechecked))
            .and(require(!position.is_conditional && !inherits_order, Reason::Position))
            .and_then(|()| require(!self.has_outer_references(level.query), Reason::Correlated))
            .and_then(|()| require(!fails(), Reason::CouldFail))
            .and_then(|()| rows_for(node).ok_or(Reason::Position));
        if let Some(rows) = noting(node, rows) {
            self.changes.add(Change::Grouped);
            self.groupings += 1;
            // SAFETY: see the type.
            unsafe { position.slot.set(grouped.join(level.query, rows)) };
        }
    }

    fn make_mark(
        &mut self,
        level: Level<'a>,
        position: Position<'a>,
        rows_for: impl Fn(Pg<'a, SubLink>) -> Option<Slot<'a>>,
    ) {
        let Some((node, link)) = recognise(position) else { return };
        let rows = self.allows_mark(level, position, &link).and_then(|()| rows_for(node).ok_or(Reason::Position));
        let Some(rows) = noting(node, rows) else { return };
        let subject = Subject::subquery(link.subquery);
        let origin = Origin { subject, rewrite: Rewrite::MarkJoin, runs_twice: runs_twice(position, &link) };
        // SAFETY: see the type. Each join takes apart a copy of its own.
        unsafe {
            let join = |unknown| mark::join(level.query, rows, link.deep_copy(), unknown, self.new_marker(origin));
            position.slot.set(mark::replace(&link, position.matters, join));
        }
    }

    fn allows_mark(&self, level: Level<'a>, position: Position<'a>, link: &Sublink<'a>) -> Result<(), Reason> {
        self.allows(link, only_false_matters(position, link), Rewrite::MarkJoin)?;
        require(level.query.commandType() != CmdType::CMD_MERGE, Reason::Position)?;
        // The mark's join would keep an EXISTS around it from becoming a join, and EvalPlanQual rechecks
        // a join against one row, but a SubPlan against all.
        require(!(level.is_rechecked && self.has_outer_references(position.slot.get())), Reason::Rechecked)?;
        require(mark::is_possible(link), Reason::Complex)?;
        require(!(runs_twice(position, link) && self.holds_with_ctes(link.subquery.tree(), may_vary)), Reason::MayVary)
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
