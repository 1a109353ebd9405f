//! The executor hooks, which time the statements of `winnow.statements`. One with no query id costs them a comparison.

use std::cell::Cell;
use std::ffi::c_int;

use pgrx::pg_sys::{self, QueryDesc};

use crate::node::statements::{self, Used};
use crate::pg::error::entry;
use crate::pg::executor::in_context;
use crate::pg::{Pg, globals, sys};

thread_local! {
    /// The hooks of libraries that were loaded before us.
    static EARLIER: Cell<(pg_sys::ExecutorStart_hook_type, pg_sys::ExecutorEnd_hook_type)> = const { Cell::new((None, None)) };
}

pub fn install() {
    use std::ptr::replace;
    // SAFETY: backends have one thread.
    EARLIER.set(unsafe {
        (
            replace(&raw mut pg_sys::ExecutorStart_hook, Some(start)),
            replace(&raw mut pg_sys::ExecutorEnd_hook, Some(end)),
        )
    });
}

unsafe extern "C-unwind" {
    fn standard_ExecutorStart(query: *mut QueryDesc, flags: c_int);
    fn standard_ExecutorEnd(query: *mut QueryDesc);
}

/// # Safety
/// Only the server or a later hook may call it, as `ExecutorStart_hook`.
unsafe extern "C-unwind" fn start(query: *mut QueryDesc, flags: c_int) {
    // SAFETY: the earlier hook gets the arguments that we got, from a frame that an error may jump over.
    unsafe {
        EARLIER.get().0.unwrap_or(standard_ExecutorStart)(query, flags);
        if Pg::new(query).plannedstmt().id() != 0 {
            entry(|| start_timing(Pg::new(query)));
        }
    }
}

/// # Safety
/// Only the server or a later hook may call it, as `ExecutorEnd_hook`.
unsafe extern "C-unwind" fn end(query: *mut QueryDesc) {
    // SAFETY: as above.
    unsafe {
        if Pg::new(query).plannedstmt().id() != 0 {
            entry(|| add_time(Pg::new(query)));
        }
        EARLIER.get().1.unwrap_or(standard_ExecutorEnd)(query);
    }
}

fn is_a_call(query: Pg<QueryDesc>) -> bool {
    query.estate().es_top_eflags() & pg_sys::EXEC_FLAG_EXPLAIN_ONLY as c_int == 0 && !globals::is_parallel_worker()
}

fn start_timing(query: Pg<QueryDesc>) {
    let statement = query.plannedstmt();
    if !is_a_call(query) {
        return;
    }
    let used = Used::of(statement);
    if !used.is_empty() {
        statements::upsert(statement.id(), |entry| entry.add(used));
    }
    if query.totaltime().is_none() && statements::has_entry(statement.id()) {
        // SAFETY: pg_stat_statements and auto_explain make the same timer, and use one that they find.
        unsafe {
            let timer = || sys::InstrAlloc(1, pg_sys::InstrumentOption::INSTRUMENT_ALL as c_int, false);
            set!(query, totaltime: in_context(query.estate().es_query_cxt(), timer).raw());
        }
    }
}

fn add_time(query: Pg<QueryDesc>) {
    let statement = query.plannedstmt();
    let Some(timer) = query.totaltime().filter(|_| is_a_call(query) && statements::has_entry(statement.id())) else {
        return;
    };
    // SAFETY: the executor has stopped the timer, and ending its loop twice is harmless.
    let seconds = unsafe {
        sys::InstrEndLoop(timer.raw());
        (*timer.raw()).total
    };
    let side = usize::from(!Used::of(statement).is_empty());
    statements::update(statement.id(), |entry| {
        entry.calls[side] += 1;
        entry.seconds[side] += seconds;
    });
}
