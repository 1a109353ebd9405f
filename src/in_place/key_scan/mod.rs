//! A key scan: the plans that it chooses between, and its run state.
//!
//! Its children are stock's plan, the plan on the bitmap scan, an index scan for each search that only counts, and perhaps a trial.

mod execution;
mod plans;

use pgrx::pg_sys::{Node, Oid, SubPlan};
use serde::{Deserialize, Serialize};

use super::probe_plans::Probe;
use crate::pg::Pg;
use crate::pg::indexes::SortKey;
pub use execution::KeyScan;

/// What a key takes of the budget. A row that is counted takes 1.
pub const KEY_COST: f64 = 8.0;
/// And a page that is visited for that.
const PAGE_COST: f64 = 4.0;

const STOCK: usize = 0;
const INDEXED: usize = 1;
const FIRST_COUNTER: usize = 2;

/// What an index is searched for.
#[derive(Clone, Copy)]
pub enum Wanted<'a> {
    Value(Pg<'a, Node>),
    /// The elements of an array.
    Any(Pg<'a, Node>),
    Null,
    /// The values in one of a subquery's columns, as this type.
    Keys {
        subplan: Pg<'a, SubPlan>,
        position: usize,
        element: Oid,
    },
}

/// The way to a scan's rows through indexes.
pub struct Route<'a> {
    /// Those for a subquery's keys come last.
    pub searches: Vec<(Probe<'a>, Wanted<'a>)>,
    /// Conditions that read no column. If one is true, the searches do not find every row.
    pub switches: Vec<Pg<'a, Node>>,
    /// That of the scan's rows, if it is not the table's own.
    pub order: Vec<SortKey>,
    /// If a subquery or a value could fail or is costly: the position of the qual that has them, and how many rows stock is sure to read.
    pub trial: Option<(usize, u64)>,
    pub budget: f64,
}

impl<'a> Route<'a> {
    pub fn subplans(&self) -> impl Iterator<Item = Pg<'a, SubPlan>> {
        self.searches.iter().filter_map(|&(_, wanted)| match wanted {
            Wanted::Keys { subplan, .. } => Some(subplan),
            _ => None,
        })
    }
}

/// A subquery's column that becomes an array in a parameter.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct KeyArray {
    plan_id: i32,
    position: usize,
    element: Oid,
    param: i32,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Spec {
    arrays: Vec<KeyArray>,
    searches: usize,
    /// The trial ends after this many rows have passed.
    trial_rows: Option<u64>,
    /// What the keys and the counts may take, in rows.
    pub budget: f64,
}
