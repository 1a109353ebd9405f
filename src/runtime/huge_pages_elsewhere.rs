//! `huge_pages` for a system other than Linux.

use std::ffi::c_void;

use pgrx::pg_sys::dsm_segment;

/// # Safety
/// As on Linux.
pub unsafe fn populate(_address: usize, _bytes: usize) {}

pub fn has_shared_memory_for(_bytes: usize) -> bool {
    true
}

pub fn dsa_can_grow() -> bool {
    true
}

pub fn should_grow(_bytes: usize) -> bool {
    false
}

/// # Safety
/// As on Linux.
pub unsafe fn grow(_segment: *mut dsm_segment, _bytes: usize) -> Option<*mut c_void> {
    None
}

pub use grow as map_aligned;
