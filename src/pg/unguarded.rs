//! PostgreSQL's functions as they are, for loops that run under one [`guard`](super::error::guard).
//! Everything else is called through [`sys`](super::sys).

use std::ffi::{c_char, c_int};

use pgrx::pg_sys::*;

use super::error::Guard;

macro_rules! unguarded {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) $(-> $result:ty)?;)*) => {$(
        /// # Safety
        /// As for the C function, and see [`Guard`].
        #[inline(always)]
        #[allow(non_snake_case, reason = "these are PostgreSQL's names")]
        pub unsafe fn $name(_: Guard, $($argument: $kind),*) $(-> $result)? {
            unsafe extern "C-unwind" {
                fn $name($($argument: $kind),*) $(-> $result)?;
            }
            // SAFETY: this is never called. It checks the signature against the bindings.
            let _check = || unsafe { let _result $(: $result)? = pgrx::pg_sys::$name($($argument),*); };
            // SAFETY: the caller vouches for it.
            unsafe { $name($($argument),*) }
        }
    )*};
}

#[allow(unused_imports, reason = "only some versions have a pager")]
pub(super) use unguarded;

unguarded! {
    fn BufTableHashCode(tag: *mut BufferTag) -> u32;
    fn BufTableLookup(tag: *mut BufferTag, hash: u32) -> c_int;
    fn ExecStoreBufferHeapTuple(tuple: HeapTuple, slot: *mut TupleTableSlot, buffer: Buffer) -> *mut TupleTableSlot;
    fn LWLockAcquire(lock: *mut LWLock, mode: LWLockMode::Type) -> bool;
    fn LWLockRelease(lock: *mut LWLock);
    fn MemoryContextReset(context: MemoryContext);
    fn pgstat_end_function_usage(usage: *mut PgStat_FunctionCallUsage, finalize: bool);
    fn pgstat_init_function_usage(call: FunctionCallInfo, usage: *mut PgStat_FunctionCallUsage);
    fn slot_getsomeattrs_int(slot: *mut TupleTableSlot, count: c_int);
    fn standard_planner(query: *mut Query, text: *const c_char, options: c_int, params: ParamListInfo) -> *mut PlannedStmt;
}
