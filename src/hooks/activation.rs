//! How the library was loaded, and whether the extension has been created in this database.

use std::cell::Cell;
use std::ffi::c_int;

use pgrx::pg_sys;

use crate::pg::sys;

thread_local! {
    static LOADED_BY: Cell<&'static str> = const { Cell::new("") };
    static IS_CREATED: Cell<Option<bool>> = const { Cell::new(None) };
    static INVALIDATIONS: Cell<u64> = const { Cell::new(0) };
}

/// The extension owns a schema, so creating or dropping it changes `pg_namespace`.
/// PostgreSQL discards cached plans on the same event.
pub fn watch() {
    extern "C-unwind" fn forget(_: pg_sys::Datum, _: c_int, _: u32) {
        IS_CREATED.set(None);
        INVALIDATIONS.set(INVALIDATIONS.get() + 1);
    }
    LOADED_BY.set(current_loader());
    let cache = pg_sys::SysCacheIdentifier::NAMESPACEOID as c_int;
    // SAFETY: registering reads no catalog, and the callback cannot fail.
    unsafe { sys::CacheRegisterSyscacheCallback(cache, Some(forget), 0.into()) }
}

fn current_loader() -> &'static str {
    // SAFETY: backends have one thread.
    unsafe {
        match pg_sys::ActivePortal.as_ref() {
            _ if pg_sys::process_shared_preload_libraries_in_progress => "shared_preload_libraries",
            _ if pg_sys::creating_extension => "CREATE EXTENSION",
            Some(portal) if portal.commandTag == pg_sys::CommandTag::CMDTAG_LOAD => "LOAD",
            None if pg_sys::debug_query_string.is_null() => "session_preload_libraries",
            _ => "a function call",
        }
    }
}

pub fn loaded_by() -> &'static str {
    LOADED_BY.get()
}

pub fn is_created() -> bool {
    IS_CREATED.get().unwrap_or_else(|| {
        let before = INVALIDATIONS.get();
        let is_created = sys::get_extension_oid(c"pg_winnow", true) != pg_sys::InvalidOid;
        IS_CREATED.set((INVALIDATIONS.get() == before).then_some(is_created));
        is_created
    })
}
