//! Carrying PostgreSQL's errors through Rust frames, whole.
//!
//! An error stays on PostgreSQL's own stack while Rust unwinds, and is then thrown on unchanged. Nothing is
//! copied on the way, so it keeps its context and its encoding, and it gets out when there is no memory left.
//! pgrx's bindings copy an error instead, so the server is called only through [`sys`](super::sys), or through
//! [`unguarded`] under a [`guard`].

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use pgrx::{PgSqlErrorCode, pg_sys};

use super::allocator::OutOfMemory;
use super::{Static, sys, unguarded};

unsafe extern "C-unwind" {
    fn winnow_catch(call: unsafe extern "C-unwind" fn(*mut c_void), argument: *mut c_void) -> bool;
}

/// The payload of an unwind while an error waits on PostgreSQL's stack. It has no size, so its box needs no memory.
struct Pending;

static LAST_PANIC: Static<RefCell<Option<CString>>> = Static(RefCell::new(None));

/// A panic is a bug of ours. This keeps its message and its place in the source for the error that reports it.
pub fn note_panics() {
    std::panic::set_hook(Box::new(|panic| {
        *LAST_PANIC.0.borrow_mut() = CString::new(format!("pg_winnow {panic}")).ok()
    }));
}

/// Runs code that calls PostgreSQL directly, and turns an error into an unwind.
///
/// An error jumps out of `call`, so values in it that have a destructor are leaked.
pub fn guard<T, F: FnOnce() -> T>(call: F) -> T {
    struct Frame<T, F> {
        call: Option<F>,
        result: Option<std::thread::Result<T>>,
    }

    unsafe extern "C-unwind" fn trampoline<T, F: FnOnce() -> T>(frame: *mut c_void) {
        // SAFETY: the argument is the frame below, which outlives the call.
        let frame = unsafe { &mut *frame.cast::<Frame<T, F>>() };
        // A panic must not cross the C frame, which has an exception handler to remove.
        frame.result = frame.call.take().map(|call| catch_unwind(AssertUnwindSafe(call)));
    }

    let mut frame = Frame { call: Some(call), result: None };
    // SAFETY: the trampoline is given the type of frame that it expects.
    let succeeded = unsafe { winnow_catch(trampoline::<T, F>, (&raw mut frame).cast()) };
    match frame.result {
        Some(Ok(value)) if succeeded => value,
        Some(Err(panic)) => resume_unwind(panic),
        _ => resume_unwind(Box::new(Pending)),
    }
}

/// The body of every function that PostgreSQL calls. It turns an unwind back into an error.
pub fn entry<T>(body: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|payload| throw(payload))
}

#[cold]
fn throw(payload: Box<dyn std::any::Any + Send>) -> ! {
    // SAFETY: the callers of `entry` hold nothing with a destructor, so an error may jump over them.
    unsafe {
        if payload.is::<Pending>() {
            drop(payload);
            unguarded::pg_re_throw()
        } else if payload.is::<OutOfMemory>() {
            drop(payload);
            start_report(PgSqlErrorCode::ERRCODE_OUT_OF_MEMORY, c"out of memory");
            unguarded::errdetail_internal(c"Failed on request of size %zu.".as_ptr(), OutOfMemory::last_request());
            finish_report()
        } else {
            drop(payload);
            let message = (*LAST_PANIC.0.as_ptr()).as_deref().unwrap_or(c"pg_winnow panicked");
            start_report(PgSqlErrorCode::ERRCODE_INTERNAL_ERROR, message);
            finish_report()
        }
    }
}

/// Runs `call`, and gives `None` if it raises an error with this code.
///
/// # Safety
/// No transaction is rolled back, so such an error must leave nothing half done. The lightweight locks that it
/// leaves held are released, so the caller may hold none.
pub unsafe fn tolerate<T>(code: PgSqlErrorCode, call: impl FnOnce() -> T) -> Option<T> {
    // SAFETY: the caller vouches for the rest. These are what an error changes on its way out.
    unsafe {
        let (context, owner) = (pg_sys::CurrentMemoryContext, pg_sys::CurrentResourceOwner);
        let holdoffs = (pg_sys::InterruptHoldoffCount, pg_sys::QueryCancelHoldoffCount);
        match catch_unwind(AssertUnwindSafe(call)) {
            Ok(value) => Some(value),
            Err(payload) if payload.is::<Pending>() && sys::geterrcode() == code as i32 => {
                (pg_sys::CurrentMemoryContext, pg_sys::CurrentResourceOwner) = (context, owner);
                sys::FlushErrorState();
                sys::LWLockReleaseAll();
                (pg_sys::InterruptHoldoffCount, pg_sys::QueryCancelHoldoffCount) = holdoffs;
                None
            }
            Err(payload) => resume_unwind(payload),
        }
    }
}

/// The message must be in the server's encoding.
pub fn raise(code: PgSqlErrorCode, message: impl Into<Vec<u8>>, detail: &CStr) -> ! {
    let message = CString::new(message).expect("a message has no NUL");
    // SAFETY: we are under a guard.
    guard(|| unsafe {
        start_report(code, &message);
        unguarded::errdetail_internal(c"%s".as_ptr(), detail.as_ptr());
        finish_report()
    })
}

/// # Safety
/// `finish_report` must follow, and an error may jump out of either.
unsafe fn start_report(code: PgSqlErrorCode, message: &CStr) {
    // SAFETY: this is what `ereport` does. It uses the memory that the server keeps for errors.
    unsafe {
        unguarded::errstart(pg_sys::PGERROR as i32, std::ptr::null());
        unguarded::errcode(code as i32);
        unguarded::errmsg_internal(c"%s".as_ptr(), message.as_ptr());
    }
}

/// # Safety
/// As for `start_report`.
unsafe fn finish_report() -> ! {
    // SAFETY: the strings are static.
    unsafe { unguarded::errfinish(c"error.rs".as_ptr(), line!() as i32, c"pg_winnow".as_ptr()) };
    unreachable!("an error does not return")
}

#[inline]
pub fn check_interrupts() {
    // SAFETY: the flag is written by signal handlers, hence the volatile read.
    unsafe {
        if (&raw const pg_sys::InterruptPending).read_volatile() != 0 {
            sys::ProcessInterrupts();
        }
    }
}
