//! What was done to one statement, or why nothing was. Unlike the [journal](super::journal), it is always kept.

use pgrx::pg_sys::PlannedStmt;

use super::Reason;
use crate::pg::{Pg, Scoped};

/// How the name of the InitPlan begins that lists a plan's changes. It never runs.
const NOTE: &str = "pg_winnow: ";

/// A change of a plan that none of our nodes shows.
#[derive(Clone, Copy)]
pub enum Change {
    Existence,
    Keyed,
    Either,
    Counted,
    Grouped,
    Redundant,
    Inlined,
    HashedArray,
    NoCompiling,
    NoWorkers,
}

/// In the order of [`Change`].
const NAMES: [&str; 10] = [
    "join rewritten to EXISTS",
    "DISTINCT by a key dropped",
    "EXISTS split at OR",
    "count rewritten to EXISTS",
    "correlated aggregate grouped once",
    "subquery's order and repeats ignored",
    "WITH query inlined",
    "array hashed",
    "JIT skipped",
    "workers dropped",
];

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Changes(pub u16);

impl Changes {
    pub fn add(&mut self, change: Change) {
        self.0 |= 1 << change as u16;
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn names(self) -> Vec<&'static str> {
        (0..).zip(NAMES).filter(|(bit, _)| self.0 >> bit & 1 == 1).map(|(_, name)| name).collect()
    }

    /// The name of the InitPlan that shows them in EXPLAIN.
    pub fn note(self) -> String {
        NOTE.to_owned() + &self.names().join(", ")
    }

    /// Those that a plan's note lists.
    pub fn of(statement: Pg<PlannedStmt>) -> Self {
        let last = statement.planTree().initPlan().iter().next_back();
        let note = last.and_then(|plan| plan.plan_name()?.to_str().ok()?.strip_prefix(NOTE));
        let bits = note
            .into_iter()
            .flat_map(|note| note.split(", "))
            .filter_map(|name| NAMES.iter().position(|&it| it == name));
        Self(bits.map(|bit| 1 << bit).sum())
    }
}

/// From the most telling to the least. A subquery that stays a loop costs more than a join that stays stock's.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Part {
    Subquery,
    Rule,
    Grouping,
    Relation,
}

#[derive(Default)]
pub struct Summary {
    pub changes: Changes,
    reason: Option<(Part, Reason)>,
}

impl Summary {
    pub fn main_reason(&self) -> Option<Reason> {
        self.reason.map(|(_, reason)| reason)
    }
}

static CURRENT: Scoped<Summary> = Scoped::new();

pub fn during<T>(work: impl FnOnce() -> T) -> (T, Summary) {
    let (result, summary) = CURRENT.during(Some(Summary::default()), work);
    (result, summary.unwrap_or_default())
}

pub fn note_change(change: Change) {
    CURRENT.with(|summary| summary.changes.add(change));
}

pub fn note_rewrites(changes: Changes) {
    CURRENT.with(|summary| summary.changes.0 |= changes.0);
}

/// The first reason for the most telling part stands.
pub fn note_reason(part: Part, reason: Reason) {
    CURRENT.with(|summary| {
        if summary.reason.is_none_or(|(known, _)| part < known) {
            summary.reason = Some((part, reason));
        }
    });
}
