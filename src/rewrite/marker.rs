//! Markers: the join conditions that a rewrite adds, and what became of each.
//!
//! A marker is an ordinary `IS NOT FALSE` or `IS TRUE` test with an impossible
//! source location, so a plan depends on no object of ours. The planner copies
//! each condition several times, so a table of their addresses would lose them.

use pgrx::pg_sys::{self, BoolTestType, BooleanTest, Node, PlannerInfo, RelOptInfo, RestrictInfo, SpecialJoinInfo};

use crate::analysis::Reason;
use crate::analysis::failure::can_fail;
use crate::analysis::journal::Subject;
use crate::pg::conditions::boolean_test;
use crate::pg::{Pg, Scoped, compat, sys};

const FIRST_LOCATION: i32 = -1000;
/// Stock's guess for a sublink. Its guess for a marker would be that one row survives.
const ANTI_JOIN_SELECTIVITY: f64 = 0.5;

/// By number. It is set while a rewritten statement is planned.
static MARKERS: Scoped<Vec<Marker>> = Scoped::new();

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Rewrite {
    /// To an anti join on `(x = y) IS NOT FALSE`.
    AntiJoin,
    /// To a column that a mark join computes.
    MarkJoin,
    /// To the same IN without redundant clauses such as DISTINCT, so that the planner joins the subquery's own tables.
    Simpler,
}

/// What a rewrite knew of a sublink.
#[derive(Clone, Copy)]
pub struct Origin {
    pub subject: Subject,
    pub rewrite: Rewrite,
    /// Another join reads its subquery too.
    pub runs_twice: bool,
}

pub struct Marker {
    pub origin: Origin,
    /// The addresses of the query levels that have it as a join condition, and whether each has been dealt with.
    /// A common table expression can be planned more than once.
    levels: Vec<(usize, bool)>,
    is_refused: bool,
    /// Older servers skip the join hook at a condition with no columns.
    may_be_skipped: bool,
    /// The address of the condition as the planner last showed it.
    clause: Option<usize>,
    /// The estimated rows of its subquery.
    pub inner_rows: f64,
}

impl Marker {
    pub fn new(origin: Origin) -> Self {
        Self { origin, levels: Vec::new(), is_refused: false, may_be_skipped: false, clause: None, inner_rows: 0.0 }
    }

    /// Whether the plan is right, and free of the nested loop that stock would make of a marker.
    pub fn is_served(&self) -> bool {
        !self.is_refused && !self.levels.is_empty() && self.levels.iter().all(|&(_, is_served)| is_served)
    }

    /// Why it is not served, if the join hook gave no reason.
    pub fn failure(&self) -> Reason {
        if self.may_be_skipped { Reason::Gated } else { Reason::Complex }
    }

    fn level(&mut self, root: Pg<PlannerInfo>) -> &mut bool {
        let index = self.levels.iter().position(|&(known, _)| known == root.address()).unwrap_or_else(|| {
            self.levels.push((root.address(), false));
            self.levels.len() - 1
        });
        &mut self.levels[index].1
    }
}

/// Runs the planner, on a rewritten statement if there are markers, and hands those back.
pub fn during<T>(markers: Option<Vec<Marker>>, plan: impl FnOnce() -> T) -> (T, Vec<Marker>) {
    let (result, markers) = MARKERS.during(markers, plan);
    (result, markers.unwrap_or_default())
}

pub fn is_planning_rewrite() -> bool {
    MARKERS.is_set()
}

fn update(number: usize, change: impl FnOnce(&mut Marker)) {
    MARKERS.with(|markers| change(&mut markers[number]));
}

pub fn make_marker(number: usize, condition: Pg<Node>, unknown_matches: bool) -> Pg<Node> {
    let kind = if unknown_matches { BoolTestType::IS_NOT_FALSE } else { BoolTestType::IS_TRUE };
    boolean_test(condition, kind, FIRST_LOCATION - number as i32)
}

/// The marker's number and origin, if the condition is one.
pub fn marker_of(condition: Pg<RestrictInfo>) -> Option<(usize, Origin)> {
    identify(condition.clause())
}

fn identify(clause: Pg<Node>) -> Option<(usize, Origin)> {
    let number = usize::try_from(FIRST_LOCATION.checked_sub(clause.cast::<BooleanTest>()?.location())?).ok()?;
    MARKERS.with(|markers| Some((number, markers.get(number)?.origin)))?
}

/// Runs for each table before joins are estimated.
pub fn prepare_joins(root: Pg<PlannerInfo>, relation: Pg<RelOptInfo>) {
    let is_base = relation.reloptkind() == pg_sys::RelOptKind::RELOPT_BASEREL;
    for condition in relation.joininfo().iter() {
        let Some((number, Origin { rewrite, .. })) = marker_of(condition) else { continue };
        // A left join is never estimated at fewer rows than its outer side has, which is what a mark join gives.
        // SAFETY: any selectivity is harmless.
        unsafe { set!(condition, outer_selec: if rewrite == Rewrite::AntiJoin { ANTI_JOIN_SELECTIVITY } else { 0.0 }) };
        if rewrite == Rewrite::AntiJoin && is_base {
            keep_order(root, condition);
        }
        update(number, |marker| {
            marker.level(root);
            let may_be_skipped = !compat::GATES_CUSTOM_JOINS && root.hasPseudoConstantQuals();
            marker.may_be_skipped |= may_be_skipped;
            if is_base {
                // Inlining a WITH query twice puts two copies of a marker in one level. If the join hook can be
                // skipped, our node for one copy does not show that the other got a node too.
                let address = condition.clause().address();
                let is_copy = marker.clause.replace(address).is_some_and(|known| known != address);
                marker.is_refused |= may_be_skipped && is_copy && rewrite == Rewrite::MarkJoin;
            }
        });
    }
}

/// Notes that the join hook has made paths for a marker's join.
pub fn note_offered(root: Pg<PlannerInfo>, number: usize, join: Pg<SpecialJoinInfo>, inner_rows: f64) {
    // EvalPlanQual rechecks a changed row against the whole of a SubPlan. In a join it would refetch only the
    // inner row that it first met, unless the inner tables have no row marks.
    let marks: Vec<_> =
        root.rowMarks().iter().filter(|mark| join.syn_righthand().contains(mark.prti() as i32)).collect();
    for mark in marks {
        // SAFETY: no handle to the list is kept. It is changed in place, since the genetic optimizer is about to
        // free the current memory context.
        unsafe { set!(root, rowMarks: sys::list_delete_ptr(root.rowMarks().raw(), mark.raw().cast())) };
    }
    update(number, |marker| {
        marker.inner_rows = inner_rows;
        // Any plan for an anti join is right. A mark join is right only in our node.
        *marker.level(root) |= marker.origin.rewrite == Rewrite::AntiJoin;
    });
}

/// Notes that one of our nodes is in the final plan for a marker's join.
pub fn note_planned(root: Pg<PlannerInfo>, number: usize) {
    update(number, |marker| *marker.level(root) = true);
}

/// Notes that the join must not be used, so the sublink goes back to stock.
pub fn refuse(number: usize) {
    update(number, |marker| marker.is_refused = true);
}

/// If the condition of a NOT IN could fail, makes its join wait for the anti joins that come before it on the same tables.
/// In `t NOT IN (SELECT v FROM bad) AND t::int NOT IN (...)`, the first hides rows from the cast.
fn keep_order(root: Pg<PlannerInfo>, condition: Pg<RestrictInfo>) {
    let joins = root.join_info_list().iter().filter(|join| join.jointype() == pg_sys::JoinType::JOIN_ANTI);
    let is_own = |join: &Pg<SpecialJoinInfo>| {
        [join.syn_lefthand(), join.syn_righthand()].iter().all(|side| side.overlaps(condition.clause_relids()))
    };
    let Some(own) = joins.clone().find(is_own).filter(|_| can_fail(condition.clause())) else { return };
    for earlier in joins {
        if earlier.syn_righthand().is_subset(own.syn_lefthand()) && earlier.min_lefthand().overlaps(own.min_lefthand())
        {
            let below = sys::bms_union(earlier.min_lefthand(), earlier.min_righthand());
            // SAFETY: a join may always be made to wait for what is below it in FROM.
            unsafe { set!(own, min_lefthand: sys::bms_union(own.min_lefthand(), below).raw()) };
        }
    }
}
