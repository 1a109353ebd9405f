//! Counters in the server's own shared memory, which start as zeros and last until it stops.

use std::cell::Cell;
use std::ffi::CStr;

use pgrx::{PgSqlErrorCode, pg_sys};

use super::error::{entry, tolerate};
use super::{globals, sys};

thread_local! {
    static RESERVED_BYTES: Cell<usize> = const { Cell::new(0) };
    static EARLIER_HOOK: Cell<pg_sys::shmem_request_hook_type> = const { Cell::new(None) };
}

/// Under `shared_preload_libraries`, has the server add this much to its spare memory. It may be called once.
pub fn reserve(bytes: usize) {
    /// # Safety
    /// Only the server may call it, as `shmem_request_hook`.
    unsafe extern "C-unwind" fn request() {
        // SAFETY: the earlier hook is called as the server would have, from a frame that an error may jump over.
        unsafe {
            EARLIER_HOOK.get().into_iter().for_each(|hook| hook());
            entry(|| sys::RequestAddinShmemSpace(RESERVED_BYTES.get()));
        }
    }
    if globals::process_shared_preload_libraries_in_progress() {
        RESERVED_BYTES.set(bytes);
        // SAFETY: the postmaster has one thread.
        EARLIER_HOOK.set(unsafe { std::ptr::replace(&raw mut pg_sys::shmem_request_hook, Some(request)) });
    }
}

pub fn is_reserved() -> bool {
    RESERVED_BYTES.get() > 0
}

/// The items under this name, which every process of the server shares. `None` if it has too little memory to spare.
///
/// # Safety
/// All zeros must be an item, and items must bear being used by several processes at once. The name must always go
/// with the same type and count. The caller must be a backend that holds no lightweight lock.
pub unsafe fn find<T>(name: &CStr, count: usize) -> Option<&'static [T]> {
    // SAFETY: the server undoes its entry before it reports the lack of memory, and the caller vouches for the rest.
    unsafe {
        let attach = || sys::ShmemInitStruct(name.as_ptr(), count * size_of::<T>(), &mut false);
        Some(std::slice::from_raw_parts(tolerate(PgSqlErrorCode::ERRCODE_OUT_OF_MEMORY, attach)?.cast(), count))
    }
}
