//! The server's own settings and counters that we read.

use pgrx::pg_sys;

macro_rules! globals {
    ($($name:ident: $kind:ty,)*) => {$(
        pub fn $name() -> $kind {
            // SAFETY: a backend has one thread.
            unsafe { pg_sys::$name }
        }
    )*};
}

globals! {
    cpu_operator_cost: f64,
    cpu_tuple_cost: f64,
    enable_bitmapscan: bool,
    enable_indexonlyscan: bool,
    enable_indexscan: bool,
    enable_parallel_append: bool,
    enable_seqscan: bool,
    max_parallel_workers_per_gather: i32,
    parallel_leader_participation: bool,
    parallel_setup_cost: f64,
    pgstat_track_functions: i32,
    process_shared_preload_libraries_in_progress: bool,
    random_page_cost: f64,
    seq_page_cost: f64,
    track_io_timing: bool,
    work_mem: i32,
}

/// The pages that this process has found in its buffers, and those that it has read into them.
pub fn page_visits() -> [i64; 2] {
    // SAFETY: a backend has one thread.
    let usage = unsafe { pg_sys::pgBufferUsage };
    [usage.shared_blks_hit + usage.local_blks_hit, usage.shared_blks_read + usage.local_blks_read]
}

/// Whether the transaction's statements all have the snapshot of its first.
pub fn keeps_snapshot() -> bool {
    // SAFETY: a backend has one thread.
    unsafe { pg_sys::XactIsoLevel >= pg_sys::XACT_REPEATABLE_READ as i32 }
}

pub fn is_serializable() -> bool {
    // SAFETY: a backend has one thread.
    unsafe { pg_sys::XactIsoLevel == pg_sys::XACT_SERIALIZABLE as i32 }
}

pub fn database() -> pg_sys::Oid {
    // SAFETY: a backend has one thread.
    unsafe { pg_sys::MyDatabaseId }
}

pub fn is_parallel_worker() -> bool {
    // SAFETY: a backend has one thread.
    unsafe { pg_sys::ParallelWorkerNumber >= 0 }
}
