//! Markers: the join conditions that a rewrite adds, and what became of each.
//!
//! A marker is an ordinary `IS NOT FALSE` or `IS TRUE` test with an impossible
//! source location, so a plan depends on no object of ours.

use pgrx::pg_sys::{self, BooleanTest, Node, PlanRowMark, PlannerInfo, RelOptInfo, RestrictInfo, SpecialJoinInfo};

use super::journal::Subject;
use super::session;
use crate::pg::compat;
use crate::pg::node::{Pg, cast, is_member, items, make};
use crate::pg::operator::{Reason, Rewrite};
use crate::pg::sys;

const FIRST_LOCATION: i32 = -1000;
/// Stock's guess for a subquery test. Its guess for a marker would be that one row survives.
const ANTI_JOIN_SELECTIVITY: f64 = 0.5;

/// What a rewrite knew of a test.
#[derive(Clone, Copy)]
pub struct Origin {
    /// Which of the statement's subquery tests it is.
    pub test: usize,
    pub subject: Subject,
    pub rewrite: Rewrite,
    /// Stock might not evaluate it for every row that the join will.
    pub is_conditional: bool,
    /// It is in a filter, and stock hashes its subquery if that is small enough.
    pub may_be_hashed_filter: bool,
    /// Another join reads its subquery too.
    pub runs_twice: bool,
    /// Its level has a LIMIT that rows with a match count towards, and its subquery may be read twice.
    pub allows_head_start: bool,
}

pub struct Marker {
    pub origin: Origin,
    /// The query levels that have it as a join condition, and whether each has been dealt with.
    /// A common table expression can be planned more than once.
    levels: Vec<(*mut PlannerInfo, bool)>,
    is_refused: bool,
    /// Older servers skip the join hook at a condition with no columns.
    may_be_skipped: bool,
    /// The condition as the planner first showed it.
    clause: *mut pg_sys::Expr,
    /// The estimated rows of its subquery.
    pub inner_rows: f64,
}

impl Marker {
    pub fn new(origin: Origin) -> Self {
        Self {
            origin,
            levels: Vec::new(),
            is_refused: false,
            may_be_skipped: false,
            clause: std::ptr::null_mut(),
            inner_rows: 0.0,
        }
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
        let index = self.levels.iter().position(|&(known, _)| known == root.raw()).unwrap_or_else(|| {
            self.levels.push((root.raw(), false));
            self.levels.len() - 1
        });
        &mut self.levels[index].1
    }
}

pub fn make_marker(number: usize, condition: *mut pg_sys::Expr, unknown_matches: bool) -> Pg<Node> {
    use pg_sys::BoolTestType::{IS_NOT_FALSE, IS_TRUE};
    let mut test = make::<BooleanTest>();
    (test.arg, test.booltesttype) = (condition, if unknown_matches { IS_NOT_FALSE } else { IS_TRUE });
    test.location = FIRST_LOCATION - number as i32;
    test.view()
}

/// The marker's number and origin, if the condition is one.
pub fn marker_of(condition: Pg<RestrictInfo>) -> Option<(usize, Origin)> {
    identify(condition.clause.cast())
}

fn identify(clause: *mut Node) -> Option<(usize, Origin)> {
    let number = usize::try_from(FIRST_LOCATION.checked_sub(cast::<BooleanTest>(clause)?.location)?).ok()?;
    session::with(|session| Some((number, session.markers.get(number)?.origin)))
}

pub fn is_not_in(clause: Pg<Node>) -> bool {
    identify(clause.raw()).is_some_and(|(_, origin)| origin.rewrite == Rewrite::AntiJoin)
}

/// Runs for each table before joins are estimated.
pub fn prepare_joins(root: Pg<PlannerInfo>, relation: Pg<RelOptInfo>) {
    for mut condition in items::<RestrictInfo>(relation.joininfo) {
        let Some((number, Origin { rewrite, .. })) = marker_of(condition) else { continue };
        // A left join is never estimated at fewer rows than its outer side has, which is what a mark join gives.
        condition.outer_selec = if rewrite == Rewrite::AntiJoin { ANTI_JOIN_SELECTIVITY } else { 0.0 };
        if rewrite == Rewrite::AntiJoin && relation.reloptkind == pg_sys::RelOptKind::RELOPT_BASEREL {
            super::guard::keep_order(root, condition);
        }
        session::with(|session| {
            let marker = &mut session.markers[number];
            marker.level(root);
            let may_be_skipped = !compat::GATES_CUSTOM_JOINS && root.hasPseudoConstantQuals;
            marker.may_be_skipped |= may_be_skipped;
            if relation.reloptkind == pg_sys::RelOptKind::RELOPT_BASEREL {
                // Then one copy of a marker cannot vouch for another.
                let known = std::mem::replace(&mut marker.clause, condition.clause);
                let is_copy = !known.is_null() && known != condition.clause;
                marker.is_refused |= may_be_skipped && is_copy && rewrite == Rewrite::MarkJoin;
            }
        });
    }
}

/// Notes that the join hook has made paths for a marker's join.
pub fn note_offered(mut root: Pg<PlannerInfo>, number: usize, join: Pg<SpecialJoinInfo>, inner_rows: f64) {
    // When a concurrent update makes stock recheck a row, it runs the whole subquery. A join
    // would refetch only the inner row that it first met, unless the inner tables have no row marks.
    let marks: Vec<_> =
        items::<PlanRowMark>(root.rowMarks).filter(|mark| is_member(mark.prti, join.syn_righthand)).collect();
    // SAFETY: the list is changed in place, since the genetic optimizer is about to free the current memory context.
    marks
        .into_iter()
        .for_each(|mark| root.rowMarks = unsafe { sys::list_delete_ptr(root.rowMarks, mark.raw().cast()) });
    session::with(|session| {
        let marker = &mut session.markers[number];
        marker.inner_rows = inner_rows;
        // Any plan for an anti join is right. A mark join is right only in our node.
        *marker.level(root) |= marker.origin.rewrite == Rewrite::AntiJoin;
    });
}

/// Notes that one of our nodes is in the final plan for a marker's join.
pub fn note_planned(root: Pg<PlannerInfo>, number: usize) {
    session::with(|session| *session.markers[number].level(root) = true);
}

/// Notes that the join must not be used, so the test goes back to stock.
pub fn refuse(number: usize) {
    session::with(|session| session.markers[number].is_refused = true);
}
