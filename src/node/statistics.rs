//! The counters behind `winnow.stats`.
//!
//! They need under a kilobyte. A library that is loaded late takes that from the server's
//! spare shared memory, and counts in private if there is none.

use std::cell::{Cell, OnceCell};
use std::ffi::CStr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicU64};

use pgrx::{PgSqlErrorCode, pg_sys};
use winnow_engine::runtime::{Counter, Stats};

use super::registry;
use crate::pg::error::{entry, tolerate};
use crate::pg::{Pg, globals, sys};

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
const MAX_NODES: usize = 16;

/// All zeros is its start, which is how the server's shared memory comes.
#[derive(Default)]
#[repr(C)]
struct Totals {
    reset_at: AtomicI64,
    nodes: [[AtomicU64; COLUMNS]; MAX_NODES],
}

thread_local! {
    /// With whether they are shared.
    static TOTALS: Cell<Option<(&'static Totals, bool)>> = const { Cell::new(None) };
    static EARLIER_HOOKS: OnceCell<[pg_sys::shmem_startup_hook_type; 2]> = const { OnceCell::new() };
}

/// Under `shared_preload_libraries`, reserves the memory at each start of the server.
pub fn reserve() {
    fn earlier(index: usize) -> pg_sys::shmem_startup_hook_type {
        EARLIER_HOOKS.with(|hooks| hooks.get()?[index])
    }
    /// # Safety
    /// Only the server may call it, as `shmem_request_hook`.
    unsafe extern "C-unwind" fn request() {
        // SAFETY: the earlier hook is called as the server would have, from a frame that an error may jump over.
        unsafe {
            earlier(0).into_iter().for_each(|hook| hook());
            entry(|| sys::RequestAddinShmemSpace(size_of::<Totals>()));
        }
    }
    /// # Safety
    /// Only the server may call it, as `shmem_startup_hook`.
    unsafe extern "C-unwind" fn start() {
        // SAFETY: as above.
        unsafe {
            earlier(1).into_iter().for_each(|hook| hook());
            entry(|| TOTALS.set(Some((attach(), true))));
        }
    }
    if globals::process_shared_preload_libraries_in_progress() {
        // SAFETY: the postmaster has one thread.
        unsafe {
            let earlier = [
                std::ptr::replace(&raw mut pg_sys::shmem_request_hook, Some(request)),
                std::ptr::replace(&raw mut pg_sys::shmem_startup_hook, Some(start)),
            ];
            EARLIER_HOOKS.with(|hooks| _ = hooks.set(earlier));
        }
    }
}

fn attach() -> &'static Totals {
    // SAFETY: the memory is atomics only, and lasts as long as this process.
    unsafe { &*sys::ShmemInitStruct(c"pg_winnow totals".as_ptr(), size_of::<Totals>(), &mut false).cast() }
}

fn totals() -> (&'static Totals, bool) {
    TOTALS.get().unwrap_or_else(|| {
        // SAFETY: the server undoes its entry before it reports the lack of memory, and we hold no lock.
        let shared = unsafe { tolerate(PgSqlErrorCode::ERRCODE_OUT_OF_MEMORY, attach) };
        let found = (shared.unwrap_or_else(|| Box::leak(Box::default())), shared.is_some());
        TOTALS.set(Some(found));
        found
    })
}

pub fn add(scan: Pg<pg_sys::CustomScan>, counts: Counts) {
    let number = registry::type_of(scan).expect("our node").number;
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
