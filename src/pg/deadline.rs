//! Cancelling some work at a given time, apart from `statement_timeout`.

use std::cell::{Cell, OnceCell};
use std::ffi::c_int;

use pgrx::pg_sys::{self, TimestampTz};

use super::compat;
use super::error::{check_interrupts, guard};

unsafe extern "C-unwind" {
    fn RegisterTimeout(id: c_int, handler: extern "C" fn()) -> c_int;
    fn enable_timeout_at(id: c_int, time: TimestampTz);
    fn disable_timeout(id: c_int, keeps_indicator: bool);
}

thread_local! {
    static TIMER: OnceCell<c_int> = const { OnceCell::new() };
    /// The timer's, while it is set. Calls may nest.
    static DEADLINE: Cell<Option<TimestampTz>> = const { Cell::new(None) };
}

extern "C" fn cancel() {
    // SAFETY: this is what the server's handler of SIGINT does. The caller sets the latch.
    unsafe {
        (&raw mut pg_sys::QueryCancelPending).write_volatile(1);
        (&raw mut pg_sys::InterruptPending).write_volatile(1);
    }
}

/// Raises `query_canceled` if `work` is not done by that time.
pub fn until<T>(deadline: Option<TimestampTz>, work: impl FnOnce() -> T) -> T {
    let outer = DEADLINE.get();
    let Some(deadline) = deadline.filter(|&own| outer.is_none_or(|outer| own < outer)) else { return work() };
    // SAFETY: the timer is our own, and once it has been set, changing it cannot fail.
    let result = unsafe {
        let timer = TIMER.with(|timer| *timer.get_or_init(|| guard(|_| RegisterTimeout(compat::ANY_TIMEOUT, cancel))));
        guard(|_| enable_timeout_at(timer, deadline));
        DEADLINE.set(Some(deadline));
        let _restore = scopeguard::guard((), |()| {
            DEADLINE.set(outer);
            outer.map_or_else(|| disable_timeout(timer, false), |outer| enable_timeout_at(timer, outer));
        });
        work()
    };
    check_interrupts();
    result
}
