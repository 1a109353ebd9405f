//! Plans that a cache may keep only until their transaction ends. The next may have another isolation level.
//!
//! Such a plan depends on a function that does not exist, and the backend tells itself that this has changed.

use std::cell::Cell;
use std::ffi::c_void;

use pgrx::pg_sys::{self, PlanInvalItem, PlannedStmt, XactEvent};

use super::error::entry;
use super::{List, Pg, make, sys};

const FUNCTIONS: i32 = pg_sys::SysCacheIdentifier::PROCOID as i32;
/// Plans that call a function with the same hash are only made once more than they need be.
const HASH: u32 = u32::from_be_bytes(*b"winn");

thread_local! {
    /// Whether the current transaction has made such a plan. `None` before the backend's first.
    static HAS_PLAN: Cell<Option<bool>> = const { Cell::new(None) };
}

pub fn expire_with_transaction(statement: Pg<PlannedStmt>) {
    // SAFETY: the callback needs no argument, and the item is made in the statement's memory context.
    unsafe {
        if HAS_PLAN.get().is_none() {
            sys::RegisterXactCallback(Some(expire), std::ptr::null_mut());
        }
        HAS_PLAN.set(Some(true));
        let item = make::<PlanInvalItem>();
        set!(item, cacheId: FUNCTIONS, hashValue: HASH);
        set!(statement, invalItems: List::<PlanInvalItem>::new((*statement.raw()).invalItems).append(item).raw());
    }
}

/// # Safety
/// Only the server may call it, as a transaction's callback.
unsafe extern "C-unwind" fn expire(event: XactEvent::Type, _: *mut c_void) {
    use XactEvent::*;
    let is_end = [XACT_EVENT_COMMIT, XACT_EVENT_ABORT, XACT_EVENT_PREPARE].contains(&event);
    if is_end && HAS_PLAN.replace(Some(false)) == Some(true) {
        // SAFETY: the server calls the same callbacks at this point, and they cannot fail.
        unsafe { entry(|| sys::CallSyscacheCallbacks(FUNCTIONS, HASH)) };
    }
}
