//! The reasons behind the planner's choices. They are kept only while `winnow.explain` plans its statement.

use std::ffi::{CStr, CString, c_char};

use pgrx::pg_sys::{
    OpExpr, Plan, PlannedStmt, PlannerInfo, Query, RangeTblEntry, RelOptInfo, SubLink, SubLinkType, SubPlan,
};

use super::names::names;
use super::plans::{comparisons, exprs_of, subplans_in};
use super::summary::{self, Part};
use super::{Reason, tree};
use crate::pg::walk::each_node;
use crate::pg::{Pg, Scoped, sys};

/// Names a subquery by its query id, which is otherwise unused there and survives the planner's copies, as its
/// address would not. Only `winnow.explain` assigns one. Zero names none.
#[derive(Clone, Copy, PartialEq)]
pub struct Subject(pub usize);

impl Subject {
    pub fn subquery(query: Pg<Query>) -> Self {
        // SAFETY: the query is well-formed. The field's type differs between versions.
        Self(unsafe { (*query.raw()).queryId } as usize)
    }

    pub fn assign_to(self, query: Pg<Query>) {
        // SAFETY: any id is harmless.
        unsafe { set!(query, queryId: self.0 as _) }
    }
}

/// What an operator made of a relation.
pub struct Offer {
    /// The address of the query level.
    pub level: usize,
    /// The range table indexes of the relation.
    pub members: Vec<i32>,
    pub work: Work,
    /// The least total cost of our serial and of our partial paths.
    pub costs: Result<[f64; 2], Reason>,
}

pub struct Work {
    /// As `winnow.explain` shows it.
    pub kind: String,
    /// For a join, the range table indexes of its inner side.
    pub inner: Option<Vec<i32>>,
    /// The subquery that it stands for.
    pub subquery: Option<Subject>,
}

/// What an operator made of a GROUP BY, a DISTINCT or a UNION.
pub struct Grouping {
    pub level: usize,
    /// The address of the relation.
    pub relation: usize,
    pub name: &'static CStr,
    /// As `winnow.explain` shows it.
    pub kind: String,
    /// Why stock's plan stays, if it does.
    pub reason: Reason,
}

/// A part of the finished plan that has become a join of ours.
#[derive(Clone, Copy, PartialEq)]
pub enum Joined {
    /// By its number.
    Subplan(i32),
    /// One of stock's joins, by the cost of its inner side and by its rows, which it shares with its path.
    Stock(f64, f64),
}

/// A rule for a semi join in disguise.
#[derive(Clone, Copy, PartialEq)]
pub enum Rule {
    Existence,
    Keyed,
    Either,
    KeyScan,
}

impl Rule {
    /// What it finds, and what it makes of that, as `winnow.explain` shows them.
    pub fn describe(self) -> (&'static str, &'static str) {
        match self {
            Rule::Existence => ("join for existence", "rewritten to EXISTS"),
            Rule::Keyed => ("DISTINCT by a key", "dropped"),
            Rule::Either => ("EXISTS with OR", "rewritten to one for each arm"),
            Rule::KeyScan => ("subquery under OR", "WinnowKeyScan"),
        }
    }
}

#[derive(Default)]
pub struct Journal {
    /// Each with the names of its tables.
    pub rules: Vec<(Rule, Vec<u8>, Result<(), Reason>)>,
    pub reasons: Vec<(Subject, Reason)>,
    /// The number, the kind and the operator of each subplan that was called before the plan was edited. A subquery of an
    /// inlined function has no [`Subject`], and is known only by this.
    pub unnamed: Vec<(i32, SubLinkType::Type, Option<CString>)>,
    pub offers: Vec<Offer>,
    pub groupings: Vec<Grouping>,
    /// The address of each plan that was made, with its topmost level.
    pub plans: Vec<(usize, *mut PlannerInfo)>,
    /// With the name of the node.
    pub joined: Vec<(Joined, &'static CStr)>,
    last_top_level: Option<*mut PlannerInfo>,
    is_open: bool,
    /// The address of the statement's text, by which the planner hook knows it.
    text: usize,
}

static JOURNAL: Scoped<Journal> = Scoped::new();

/// Keeps a journal of the statement with this text, which `work` plans.
pub fn keep<T>(text: *const c_char, work: impl FnOnce() -> T) -> (T, Journal) {
    let (result, journal) = JOURNAL.during(Some(Journal { text: text.addr(), ..Journal::default() }), work);
    (result, journal.expect("nested calls put the journal back"))
}

/// Runs the planner hook. Statements that are planned on the way, as when a function is folded, leave no notes.
pub fn during<T>(text: *const c_char, work: impl FnOnce() -> T) -> T {
    let was_open = JOURNAL.with(|journal| std::mem::replace(&mut journal.is_open, journal.text == text.addr()));
    let _restore = scopeguard::guard((), |()| _ = JOURNAL.with(|journal| journal.is_open = was_open == Some(true)));
    work()
}

/// `work` must not call the server.
fn write(work: impl FnOnce(&mut Journal)) {
    JOURNAL.with(|journal| journal.is_open.then(|| work(journal)));
}

pub fn is_kept() -> bool {
    JOURNAL.with(|journal| journal.is_open) == Some(true)
}

/// The first reason for a subquery stands.
pub fn note(subquery: Subject, reason: Reason) {
    summary::note_reason(Part::Subquery, reason);
    write(|journal| journal.reasons.push((subquery, reason)));
}

pub fn note_subqueries(query: Pg<Query>, reason: Reason) {
    summary::note_reason(Part::Subquery, reason);
    if is_kept() {
        each_node(query, |node| {
            node.cast::<SubLink>().into_iter().for_each(|link| note(Subject::subquery(link.subquery()), reason));
        });
    }
}

pub fn note_offer(
    root: Pg<PlannerInfo>,
    relation: Pg<RelOptInfo>,
    work: impl FnOnce() -> Work,
    costs: Result<[f64; 2], Reason>,
) {
    let stock = || relation.pathlist().first().map_or(0.0, |path| path.total_cost());
    summary::note_reason(
        Part::Relation,
        costs.map_or_else(|reason| reason, |[ours, _]| Reason::by_cost(stock(), ours)),
    );
    if is_kept() {
        let offer = Offer { level: root.address(), members: relation.relids().members(), work: work(), costs };
        write(|journal| journal.offers.push(offer));
    }
}

pub fn note_grouping(
    root: Pg<PlannerInfo>,
    relation: Pg<RelOptInfo>,
    (name, kind): (&'static CStr, &str),
    stock: f64,
    costs: Result<[f64; 2], Reason>,
) {
    let reason = costs.map_or_else(|reason| reason, |[serial, parallel]| Reason::by_cost(stock, serial.min(parallel)));
    summary::note_reason(Part::Grouping, reason);
    let (level, relation) = (root.address(), relation.address());
    write(|journal| journal.groupings.push(Grouping { level, relation, name, kind: kind.into(), reason }));
}

pub fn note_rule<'a>(rule: Rule, tables: impl Iterator<Item = Pg<'a, RangeTblEntry>>, outcome: Result<(), Reason>) {
    outcome.err().into_iter().for_each(|reason| summary::note_reason(Part::Rule, reason));
    if is_kept() {
        let tables = names(tables);
        write(|journal| journal.rules.push((rule, tables, outcome)));
    }
}

/// The rewritten statement is not the one that will run.
pub fn withdraw_rules(reason: Reason) {
    summary::note_reason(Part::Rule, reason);
    write(|journal| journal.rules.iter_mut().for_each(|(.., outcome)| *outcome = outcome.and(Err(reason))));
}

pub fn note_joined(what: Joined, name: &'static CStr) {
    write(|journal| journal.joined.push((what, name)));
}

pub fn note_subplans(statement: Pg<PlannedStmt>) {
    if is_kept() {
        let called = |plan: Pg<'_, Plan>| {
            let subplans = exprs_of(plan).0.into_iter().flat_map(subplans_in).chain(plan.initPlan().iter());
            let describe = |subplan: Pg<SubPlan>| {
                let first =
                    comparisons(subplan.testexpr(), subplan.subLinkType() == SubLinkType::ALL_SUBLINK).first().copied();
                let operator = first.and_then(Pg::cast::<OpExpr>).and_then(|test| sys::operator_name(test.opno()));
                (subplan.plan_id(), subplan.subLinkType(), operator)
            };
            Vec::from_iter(subplans.filter(|subplan| subplan.subLinkType() != SubLinkType::CTE_SUBLINK).map(describe))
        };
        let all = Vec::from_iter(tree::plans(statement).into_iter().flat_map(called));
        write(|journal| journal.unnamed = all);
    }
}

pub fn note_top_level(root: Pg<PlannerInfo>) {
    write(|journal| journal.last_top_level = Some(root.raw()));
}

pub fn note_plan(statement: Pg<PlannedStmt>) {
    write(|journal| journal.plans.extend(journal.last_top_level.take().map(|root| (statement.address(), root))));
}

impl Journal {
    pub fn name_of(&self, what: Joined) -> Option<&'static CStr> {
        self.joined.iter().find(|(known, _)| *known == what).map(|&(_, name)| name)
    }
}
