//! The reasons behind the planner's choices. They are kept only while `winnow.explain` plans its statement.

use std::cell::RefCell;
use std::ffi::c_char;

use pgrx::pg_sys::{self, PlannerInfo, Query, RelOptInfo, SubLink};

use crate::pg::Static;
use crate::pg::node::{Pg, members};
use crate::pg::operator::JoinType;
use crate::pg::reason::Reason;
use crate::pg::walk::each_node;

/// Names a subquery by its query id, which is otherwise unused there and survives copying. Zero names none.
#[derive(Clone, Copy, PartialEq)]
pub struct Subject(pub usize);

impl Subject {
    pub fn subquery(query: Pg<Query>) -> Self {
        Self(query.queryId as usize)
    }
}

/// What our hook made of a join or a set operation.
pub struct Offer {
    pub root: *mut PlannerInfo,
    /// The range table indexes of the relation.
    pub members: Vec<usize>,
    pub join: Option<OfferedJoin>,
    /// The least total cost of our serial and of our partial paths.
    pub costs: Result<[f64; 2], Reason>,
}

pub struct OfferedJoin {
    pub join_type: JoinType,
    pub inner: Vec<usize>,
    /// The subquery that it stands for.
    pub subquery: Option<Subject>,
}

#[derive(Default)]
pub struct Journal {
    pub reasons: Vec<(Subject, Reason)>,
    pub offers: Vec<Offer>,
    /// Each plan that was made, with its topmost level.
    pub plans: Vec<(*mut pg_sys::PlannedStmt, Pg<PlannerInfo>)>,
    last_top_level: Option<Pg<PlannerInfo>>,
    is_open: bool,
    /// The text by which the planner hook knows the statement.
    text: *const c_char,
}

static JOURNAL: Static<RefCell<Option<Journal>>> = Static(RefCell::new(None));

/// Keeps a journal of the statement with this text, which `work` plans.
pub fn keep<T>(text: *const c_char, work: impl FnOnce() -> T) -> (T, Journal) {
    let outer = JOURNAL.0.replace(Some(Journal { text, ..Journal::default() }));
    let _restore = scopeguard::guard(outer, |outer| _ = JOURNAL.0.replace(outer));
    (work(), JOURNAL.0.take().expect("nested calls put the journal back"))
}

/// Runs the planner hook. Statements that are planned on the way, as when a function is folded, leave no notes.
pub fn during<T>(text: *const c_char, work: impl FnOnce() -> T) -> T {
    let was_open =
        JOURNAL.0.borrow_mut().as_mut().map(|journal| std::mem::replace(&mut journal.is_open, journal.text == text));
    let _restore = scopeguard::guard(was_open, |was_open| {
        JOURNAL.0.borrow_mut().iter_mut().zip(was_open).for_each(|(journal, was)| journal.is_open = was);
    });
    work()
}

/// `work` must not call PostgreSQL.
fn write(work: impl FnOnce(&mut Journal)) {
    JOURNAL.0.borrow_mut().as_mut().filter(|journal| journal.is_open).map(work);
}

pub fn is_kept() -> bool {
    JOURNAL.0.borrow().as_ref().is_some_and(|journal| journal.is_open)
}

/// The first reason for a subquery stands.
pub fn note(subquery: Subject, reason: Reason) {
    write(|journal| journal.reasons.push((subquery, reason)));
}

pub fn note_subqueries(query: Pg<Query>, reason: Reason) {
    if is_kept() {
        each_node(query.raw(), |node| {
            node.cast::<SubLink>()
                .into_iter()
                .for_each(|link| note(Subject::subquery(Pg::of(link.subselect).view()), reason));
        });
    }
}

pub fn note_offer(
    root: Pg<PlannerInfo>,
    relation: Pg<RelOptInfo>,
    join: impl FnOnce() -> Option<OfferedJoin>,
    costs: Result<[f64; 2], Reason>,
) {
    if is_kept() {
        let offer = Offer { root: root.raw(), members: members(relation.relids), join: join(), costs };
        write(|journal| journal.offers.push(offer));
    }
}

pub fn note_top_level(root: Pg<PlannerInfo>) {
    write(|journal| journal.last_top_level = Some(root));
}

pub fn note_plan(statement: Pg<pg_sys::PlannedStmt>) {
    write(|journal| journal.plans.extend(journal.last_top_level.take().map(|root| (statement.raw(), root))));
}
