//! The counters behind `winnow.stats`.
//!
//! They need under a kilobyte. A library that is loaded late takes that from the server's
//! spare shared memory, and counts in private if there is none.

use std::cell::Cell;
use std::ffi::CStr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicU64};

use pgrx::pg_sys;
use winnow_engine::runtime::{Counter, Stats};

use super::{registry, statements};
use crate::pg::{Pg, shared_memory, sys};

/// What one participant did, in the view's words.
#[derive(Default)]
pub struct Counts {
    pub executions: u64,
    pub parallel_executions: u64,
    pub rows: u64,
    pub spills: u64,
    pub bytes_spilled: u64,
    pub early_null_stops: u64,
    pub bloom_rejections: u64,
}

impl From<Stats> for Counts {
    fn from(stats: Stats) -> Self {
        Self {
            executions: stats[Counter::Runs],
            parallel_executions: stats[Counter::SharedRuns],
            rows: stats[Counter::OutputRows],
            spills: stats[Counter::SpilledRuns],
            bytes_spilled: stats[Counter::BytesWritten],
            early_null_stops: stats[Counter::NullStops],
            bloom_rejections: stats[Counter::FilterRejected],
        }
    }
}

impl Counts {
    /// In the order of the view's columns.
    fn columns(self) -> [u64; COLUMNS] {
        let Self { executions, parallel_executions, rows, spills, bytes_spilled, early_null_stops, bloom_rejections } =
            self;
        [executions, parallel_executions, rows, spills, bytes_spilled, early_null_stops, bloom_rejections]
    }
}

const COLUMNS: usize = 7;

/// All zeros is its start, which is how the server's shared memory comes.
#[derive(Default)]
#[repr(C)]
struct Totals {
    reset_at: AtomicI64,
    nodes: [[AtomicU64; COLUMNS]; registry::MAX_NODES],
}

thread_local! {
    /// With whether they are shared.
    static TOTALS: Cell<Option<(&'static Totals, bool)>> = const { Cell::new(None) };
}

pub const BYTES: usize = size_of::<Totals>();

fn totals() -> (&'static Totals, bool) {
    TOTALS.get().unwrap_or_else(|| {
        // SAFETY: the memory is atomics only.
        let shared = unsafe { shared_memory::find(c"pg_winnow totals", 1) }.and_then(<[Totals]>::first);
        let found = (shared.unwrap_or_else(|| Box::leak(Box::default())), shared.is_some());
        TOTALS.set(Some(found));
        found
    })
}

pub fn add(node: Pg<pg_sys::CustomScanState>, counts: Counts) {
    let number = registry::type_of(node.plan().to()).expect("our node").number;
    if counts.spills + counts.bytes_spilled > 0 {
        statements::update(node.state().es_plannedstmt().id(), |entry| {
            entry.spills += counts.spills;
            entry.bytes_spilled += counts.bytes_spilled;
        });
    }
    for (total, count) in totals().0.nodes[number].iter().zip(counts.columns()).filter(|&(_, count)| count > 0) {
        total.fetch_add(count, Relaxed);
    }
}

pub struct Snapshot {
    pub operators: Vec<(&'static CStr, [u64; COLUMNS])>,
    pub is_shared: bool,
    pub reset_at: Option<pg_sys::TimestampTz>,
}

pub fn read() -> Snapshot {
    let (totals, is_shared) = totals();
    let counts = totals.nodes.iter().map(|node| node.each_ref().map(|count| count.load(Relaxed)));
    let reset_at = Some(totals.reset_at.load(Relaxed)).filter(|&time| time != 0);
    Snapshot {
        operators: registry::node_types().iter().map(|kind| kind.name).zip(counts).collect(),
        is_shared,
        reset_at,
    }
}

pub fn reset() {
    let (totals, _) = totals();
    totals.nodes.iter().flatten().for_each(|count| count.store(0, Relaxed));
    totals.reset_at.store(sys::GetCurrentTimestamp(), Relaxed);
}
