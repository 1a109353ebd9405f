//! The counters behind `winnow.stats`.
//!
//! They need under a kilobyte. A library that is loaded late takes that from the server's
//! spare shared memory, and counts in private if there is none.

use std::cell::{Cell, OnceCell};
use std::ffi::CStr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicU64};

use pgrx::{PgSqlErrorCode, pg_sys};
use winnow_engine::{Counter, Stats};

use super::error::{entry, tolerate};
use super::registry;
use super::sys;

/// In the order of the view's columns.
const COUNTED: [Counter; 7] = [
    Counter::Runs,
    Counter::SharedRuns,
    Counter::OutputRows,
    Counter::SpilledRuns,
    Counter::BytesWritten,
    Counter::NullStops,
    Counter::FilterRejected,
];
const MOST_NODES: usize = 16;

/// All zeros is its start, which is how the server's shared memory comes.
#[derive(Default)]
#[repr(C)]
struct Totals {
    reset_at: AtomicI64,
    nodes: [[AtomicU64; COUNTED.len()]; MOST_NODES],
}

thread_local! {
    /// With whether they are shared.
    static TOTALS: Cell<Option<(&'static Totals, bool)>> = const { Cell::new(None) };
    static EARLIER_HOOKS: OnceCell<[pg_sys::shmem_startup_hook_type; 2]> = const { OnceCell::new() };
}

/// Under `shared_preload_libraries`, reserves the memory at each start of the server.
pub fn reserve() {
    fn call_earlier(index: usize) {
        if let Some(hook) = EARLIER_HOOKS.with(|hooks| hooks.get().and_then(|hooks| hooks[index])) {
            // SAFETY: it is called as the server would have called it.
            unsafe { hook() }
        }
    }
    unsafe extern "C-unwind" fn request() {
        call_earlier(0);
        // SAFETY: this is the hook in which requests are made.
        entry(|| unsafe { sys::RequestAddinShmemSpace(size_of::<Totals>()) });
    }
    unsafe extern "C-unwind" fn start() {
        call_earlier(1);
        entry(|| TOTALS.set(Some((attach(), true))));
    }
    // SAFETY: the postmaster has one thread.
    unsafe {
        if pg_sys::process_shared_preload_libraries_in_progress {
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

/// Adds what one participant did in the node with this number.
pub fn add(node: usize, stats: &Stats) {
    for (total, counter) in totals().0.nodes[node].iter().zip(COUNTED).filter(|&(_, counter)| stats[counter] > 0) {
        total.fetch_add(stats[counter], Relaxed);
    }
}

pub struct Snapshot {
    pub operators: Vec<(&'static CStr, [u64; COUNTED.len()])>,
    pub is_shared: bool,
    pub reset_at: Option<pg_sys::TimestampTz>,
}

pub fn read() -> Snapshot {
    let (totals, is_shared) = totals();
    let counts = totals.nodes.iter().map(|node| node.each_ref().map(|count| count.load(Relaxed)));
    let reset_at = Some(totals.reset_at.load(Relaxed)).filter(|&time| time != 0);
    Snapshot { operators: registry::node_names().zip(counts).collect(), is_shared, reset_at }
}

pub fn reset() {
    let (totals, _) = totals();
    totals.nodes.iter().flatten().for_each(|count| count.store(0, Relaxed));
    // SAFETY: this reads the clock.
    totals.reset_at.store(unsafe { sys::GetCurrentTimestamp() }, Relaxed);
}
