//! What Linux can do for large tables. Small pages cost more to get, map and free than the rows cost to hash,
//! and miss the TLB on nearly every probe.

use std::ffi::{CString, c_void};
use std::fs::File;
use std::io::{Error, ErrorKind};
use std::os::fd::{AsRawFd, FromRawFd};
use std::ptr::null_mut;
use std::sync::OnceLock;

use pgrx::pg_sys::{self, Datum, dsm_segment};

use crate::pg::allocator::HUGE_PAGE;
use crate::pg::error::check_interrupts;
use crate::pg::sys;

const SMALL_PAGE: usize = 4 << 10;
/// Memory is claimed in steps, between which a query can be cancelled.
const STEP: usize = 16 * HUGE_PAGE;
/// This share of `/dev/shm` is left to other queries, which would fail where we can spill.
const RESERVED_SHARE: u64 = 4;
/// Since Linux 6.1.
const MADV_COLLAPSE: i32 = 25;

/// Whether the administrator gives huge pages to a program that asks, even if that takes compaction.
fn may_collapse() -> bool {
    // A `LazyLock` would be poisoned if reading the files ran out of memory.
    static ANSWER: OnceLock<bool> = OnceLock::new();
    *ANSWER.get_or_init(|| {
        let read =
            |name| std::fs::read_to_string(format!("/sys/kernel/mm/transparent_hugepage/{name}")).unwrap_or_default();
        let serves_advice = |choices: String| choices.contains("[always]") || choices.contains("madvise]");
        read("hpage_pmd_size").trim().parse() == Ok(HUGE_PAGE)
            && ["enabled", "defrag"].map(read).into_iter().all(serves_advice)
    })
}

/// One call is cheaper than a fault for each page.
///
/// # Safety
/// The bytes must be mapped, and writable.
pub unsafe fn populate(address: usize, bytes: usize) {
    let start = address / SMALL_PAGE * SMALL_PAGE;
    if bytes >= 4 * SMALL_PAGE {
        // SAFETY: the pages are mapped, and keep their contents. Older kernels refuse the advice.
        unsafe { libc::madvise(start as *mut _, address + bytes - start, libc::MADV_POPULATE_WRITE) };
    }
}

fn is_posix() -> bool {
    // SAFETY: the setting is fixed when the server starts.
    unsafe { pg_sys::dynamic_shared_memory_type == pg_sys::DSM_IMPL_POSIX as i32 }
}

/// The size of `/dev/shm` and its free bytes, if the segments are there and it has a limit.
fn shared_space() -> Option<(u64, u64)> {
    // SAFETY: the structure is plain data, which the call fills.
    unsafe {
        let mut space: libc::statvfs = std::mem::zeroed();
        let is_limited = is_posix() && libc::statvfs(c"/dev/shm".as_ptr(), &mut space) == 0 && space.f_blocks > 0;
        is_limited.then(|| (space.f_blocks * space.f_frsize, space.f_bavail * space.f_frsize))
    }
}

pub fn has_shared_memory_for(bytes: usize) -> bool {
    shared_space().is_none_or(|(size, free)| free.saturating_sub(size / RESERVED_SHARE) >= bytes as u64)
}

/// Whether there is room for a DSA area's next segment. That is at most half as large as the area, and a megabyte more.
pub fn dsa_can_grow() -> bool {
    shared_space().is_none_or(|(size, free)| free.saturating_sub(size / RESERVED_SHARE) > (size - free) / 2 + (1 << 20))
}

/// Whether a segment of this size should be made small and then grown, since `dsm_create` would fill it with small pages.
pub fn should_grow(bytes: usize) -> bool {
    // SAFETY: the setting is fixed when the server starts.
    bytes >= HUGE_PAGE && is_posix() && unsafe { pg_sys::min_dynamic_shared_memory } == 0 && may_collapse()
}

/// Gives a segment that only we have mapped its full size, in huge pages if there are any, and returns its new address.
/// All of it is claimed now: touching a page that `/dev/shm` cannot supply would kill the process.
///
/// # Safety
/// `should_grow` must hold, and the segment be attached.
pub unsafe fn grow(segment: *mut dsm_segment, bytes: usize) -> Option<*mut c_void> {
    // SAFETY: the name is the one that `dsm_impl.c` gave the segment, and the descriptor is ours to close.
    unsafe {
        let name = CString::new(format!("/PostgreSQL.{}", sys::dsm_segment_handle(segment))).ok()?;
        let descriptor = libc::shm_open(name.as_ptr(), libc::O_RDWR, 0);
        let file = (descriptor >= 0).then(|| File::from_raw_fd(descriptor))?;
        let base = map_aligned(segment, bytes)?;
        let mut collapses = true;
        for start in (0..bytes).step_by(STEP) {
            let len = STEP.min(bytes - start);
            let whole = len / HUGE_PAGE * HUGE_PAGE;
            if collapses && whole > 0 {
                // The kernel fills out a huge page only around a small one.
                let mut ends = (start + HUGE_PAGE..=start + whole).step_by(HUGE_PAGE);
                ends.try_for_each(|end| claim(&file, end - SMALL_PAGE, SMALL_PAGE))?;
                collapses = libc::madvise(base.byte_add(start), whole, MADV_COLLAPSE) == 0;
            }
            claim(&file, start, len)?;
        }
        Some(base)
    }
}

fn claim(file: &File, start: usize, len: usize) -> Option<()> {
    // An older kernel undoes a call that a signal interrupts, so one call must be short.
    for at in (start..start + len).step_by(HUGE_PAGE) {
        check_interrupts();
        // SAFETY: the file is open.
        while unsafe { libc::fallocate(file.as_raw_fd(), 0, at as _, HUGE_PAGE.min(start + len - at) as _) } != 0 {
            if Error::last_os_error().kind() != ErrorKind::Interrupted {
                return None;
            }
            check_interrupts();
        }
    }
    Some(())
}

/// Maps a segment a second time, at an address where its huge pages can be used as such, until it is detached.
///
/// # Safety
/// `should_grow` must hold, and the segment be attached.
pub unsafe fn map_aligned(segment: *mut dsm_segment, bytes: usize) -> Option<*mut c_void> {
    /// The address has the number of huge pages in its low bits.
    ///
    /// # Safety
    /// Only the server may call it, when it detaches the segment.
    unsafe extern "C-unwind" fn unmap(_: *mut dsm_segment, mapping: Datum) {
        let pages = mapping.value() % HUGE_PAGE;
        // SAFETY: the mapping has the life of the segment's own.
        unsafe { libc::munmap((mapping.value() - pages) as *mut _, pages * HUGE_PAGE) };
    }
    let len = bytes.next_multiple_of(HUGE_PAGE);
    // SAFETY: only addresses that the first call reserves are mapped over or unmapped.
    unsafe {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        let reserved = libc::mmap(null_mut(), len + HUGE_PAGE, libc::PROT_NONE, flags, -1, 0);
        if reserved == libc::MAP_FAILED {
            return None;
        }
        let before = reserved.addr().wrapping_neg() % HUGE_PAGE;
        let base = reserved.byte_add(before);
        libc::munmap(reserved, before);
        libc::munmap(base.byte_add(len), HUGE_PAGE - before);
        let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
        if libc::mremap(sys::dsm_segment_address(segment), 0, len, flags, base) != base {
            libc::munmap(base, len);
            return None;
        }
        let mapping = scopeguard::guard((), |()| _ = libc::munmap(base, len));
        sys::on_dsm_detach(segment, Some(unmap), (base.addr() + len / HUGE_PAGE).into());
        scopeguard::ScopeGuard::into_inner(mapping);
        Some(base)
    }
}
