//! Carrying PostgreSQL's errors through Rust frames, whole.
//!
//! An error stays on PostgreSQL's own stack while Rust unwinds, and is then thrown on unchanged. Nothing is
//! copied on the way, so it keeps its context and its encoding, and it gets out when there is no memory left.
//! pgrx's bindings copy an error instead, so the server is called only through [`sys`], or with a [`Guard`].
//!
//! A `longjmp` thus goes only from the server to the nearest [`guard`], or from [`entry`] back into the server.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use pgrx::{PgSqlErrorCode, pg_sys};

use super::allocator::OutOfMemory;
use super::{Static, sys};

unsafe extern "C-unwind" {
    fn winnow_catch(call: unsafe extern "C-unwind" fn(*mut c_void), argument: *mut c_void) -> bool;
    fn pg_re_throw() -> !;
    fn errstart(level: c_int, domain: *const c_char) -> bool;
    fn errcode(code: c_int) -> c_int;
    fn errmsg_internal(format: *const c_char, ...) -> c_int;
    fn errdetail_internal(format: *const c_char, ...) -> c_int;
    fn errfinish(file: *const c_char, line: c_int, function: *const c_char);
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

/// The right to call the server directly. Only [`guard`] gives it.
///
/// An error in such a call jumps back to the guard, so no value with a destructor may be live in between.
#[derive(Clone, Copy)]
pub struct Guard<'g>(PhantomData<*mut &'g ()>);

/// Runs code that calls the server directly, and turns an error into an unwind.
#[inline]
pub fn guard<T, F: for<'g> FnOnce(Guard<'g>) -> T>(call: F) -> T {
    const { assert!(!std::mem::needs_drop::<F>(), "an error would jump over this closure's destructor") };

    struct Frame<T, F> {
        call: Option<F>,
        result: Option<T>,
    }

    /// # Safety
    /// The argument must be a `Frame<T, F>`.
    unsafe extern "C-unwind" fn trampoline<T, F: for<'g> FnOnce(Guard<'g>) -> T>(frame: *mut c_void) {
        // SAFETY: the caller vouches for it.
        let frame = unsafe { &mut *frame.cast::<Frame<T, F>>() };
        frame.result = frame.call.take().map(|call| call(Guard(PhantomData)));
    }

    let mut frame = Frame { call: Some(call), result: None };
    // SAFETY: the trampoline is given the type of frame that it expects.
    let succeeded = unsafe { winnow_catch(trampoline::<T, F>, (&raw mut frame).cast()) };
    frame.result.filter(|_| succeeded).unwrap_or_else(|| resume_unwind(Box::new(Pending)))
}

/// The body of every function that the server calls. It turns an unwind back into an error.
///
/// # Safety
/// That error jumps to the server's handler, so no Rust frame in between may hold a value with a destructor.
pub unsafe fn entry<T>(body: impl FnOnce() -> T) -> T {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(value) => value,
        // SAFETY: the caller vouches for it.
        Err(payload) => unsafe { throw(payload) },
    }
}

/// # Safety
/// As for [`entry`].
#[cold]
unsafe fn throw(payload: Box<dyn std::any::Any + Send>) -> ! {
    // SAFETY: the payload is dropped before the jump, and the caller vouches for the other frames.
    unsafe {
        if payload.is::<Pending>() {
            drop(payload);
            pg_re_throw()
        } else if payload.is::<OutOfMemory>() {
            drop(payload);
            start_report(PgSqlErrorCode::ERRCODE_OUT_OF_MEMORY, c"out of memory");
            errdetail_internal(c"Failed on request of size %zu.".as_ptr(), OutOfMemory::last_request());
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
    // SAFETY: the message is owned outside the guard.
    guard(|_| unsafe {
        start_report(code, &message);
        errdetail_internal(c"%s".as_ptr(), detail.as_ptr());
        finish_report()
    })
}

/// # Safety
/// `finish_report` must follow, and an error may jump out of either.
unsafe fn start_report(code: PgSqlErrorCode, message: &CStr) {
    // SAFETY: this is what `ereport` does. It uses the memory that the server keeps for errors.
    unsafe {
        errstart(pg_sys::PGERROR as i32, std::ptr::null());
        errcode(code as i32);
        errmsg_internal(c"%s".as_ptr(), message.as_ptr());
    }
}

/// # Safety
/// As for `start_report`.
unsafe fn finish_report() -> ! {
    // SAFETY: the strings are static.
    unsafe { errfinish(c"error.rs".as_ptr(), line!() as i32, c"pg_winnow".as_ptr()) };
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
