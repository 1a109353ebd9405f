//! Where every `Vec` and `Box` of this library gets its memory.
//!
//! Rust aborts when an allocation fails, and the postmaster would then restart every session. Here the failure
//! unwinds instead, and [`entry`](super::error::entry) reports it as error 53200. Large blocks are mapped one by
//! one: `malloc` keeps freed blocks of up to 32 MB, so an idle backend would go on holding its last hash table.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::UnsafeCell;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use super::Static;

/// Fresh pages cost a fault each, so this is above the size of the buffers that come and go with a batch.
const MIN_MAPPED_BYTES: usize = 1 << 20;
const SMALL_PAGE: usize = 4 << 10;
pub const HUGE_PAGE: usize = 2 << 20;

/// Unwinding takes one small allocation of its own, for the exception object.
const RESERVE_SLOTS: usize = 4;

#[repr(align(16))]
struct Slot(#[expect(dead_code, reason = "it is used by address")] [u8; 256]);

static RESERVE: Static<UnsafeCell<[Slot; RESERVE_SLOTS]>> =
    Static(UnsafeCell::new([const { Slot([0; 256]) }; RESERVE_SLOTS]));
static SLOT_IS_TAKEN: [AtomicBool; RESERVE_SLOTS] = [const { AtomicBool::new(false) }; RESERVE_SLOTS];
/// False while the library is being loaded, when there is nothing to unwind to.
static FAILURES_UNWIND: AtomicBool = AtomicBool::new(false);
static LAST_REQUEST: AtomicUsize = AtomicUsize::new(0);

/// The payload of the unwind that reports a failed allocation. It has no size, so its box needs no memory.
pub struct OutOfMemory;

impl OutOfMemory {
    pub fn last_request() -> usize {
        LAST_REQUEST.load(Relaxed)
    }
}

pub fn unwind_on_failure() {
    std::alloc::set_alloc_error_hook(|layout| {
        LAST_REQUEST.store(layout.size(), Relaxed);
        std::panic::resume_unwind(Box::new(OutOfMemory))
    });
    FAILURES_UNWIND.store(true, Relaxed);
}

struct Allocator;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

// SAFETY: a block's layout and address tell which of the three sources it came from.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if is_mapped(layout) {
            return map(layout.size());
        }
        // SAFETY: the caller vouches for the layout.
        let block = unsafe { System.alloc(layout) };
        if block.is_null() { take_reserve(layout) } else { block }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller vouches for the layout.
        if is_mapped(layout) { map(layout.size()) } else { unsafe { System.alloc_zeroed(layout) } }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        match reserve_slot(block) {
            Some(is_taken) => is_taken.store(false, Relaxed),
            // SAFETY: `map` gave the block, with this size.
            None if is_mapped(layout) => _ = unsafe { libc::munmap(block.cast(), layout.size()) },
            // SAFETY: `System` gave the block.
            None => unsafe { System.dealloc(block, layout) },
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller vouches for the block, its layout and the new size.
        unsafe {
            let wanted = Layout::from_size_align_unchecked(size, layout.align());
            if !is_mapped(layout) && !is_mapped(wanted) && reserve_slot(block).is_none() {
                return System.realloc(block, layout, size);
            }
            let moved = self.alloc(wanted);
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(block, layout.size().min(size));
                self.dealloc(block, layout);
            }
            moved
        }
    }
}

fn is_mapped(layout: Layout) -> bool {
    layout.size() >= MIN_MAPPED_BYTES && layout.align() <= SMALL_PAGE
}

/// Zeroed memory, or null. What fills a huge page starts on one, and asks for them.
fn map(bytes: usize) -> *mut u8 {
    // SAFETY: the setting is fixed.
    let len = bytes.next_multiple_of(unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize);
    let slack = if bytes >= HUGE_PAGE { HUGE_PAGE } else { 0 };
    let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: only parts of the new mapping are unmapped or advised on.
    unsafe {
        let mapping = libc::mmap(null_mut(), len + slack, access, flags, -1, 0);
        if mapping == libc::MAP_FAILED {
            return null_mut();
        }
        if slack == 0 {
            return mapping.cast();
        }
        let before = mapping.addr().wrapping_neg() % HUGE_PAGE;
        let start = mapping.byte_add(before);
        libc::munmap(mapping, before);
        libc::munmap(start.byte_add(len), slack - before);
        #[cfg(target_os = "linux")]
        libc::madvise(start, len, libc::MADV_HUGEPAGE);
        start.cast()
    }
}

/// Null, unless a failure now would abort the process.
#[cold]
fn take_reserve(layout: Layout) -> *mut u8 {
    let fits = layout.size() <= size_of::<Slot>() && layout.align() <= align_of::<Slot>();
    if !fits || (FAILURES_UNWIND.load(Relaxed) && !std::thread::panicking()) {
        return null_mut();
    }
    let free = SLOT_IS_TAKEN.iter().position(|is_taken| !is_taken.swap(true, Relaxed));
    free.map_or(null_mut(), |slot| RESERVE.0.get().cast::<Slot>().wrapping_add(slot).cast())
}

fn reserve_slot(block: *mut u8) -> Option<&'static AtomicBool> {
    SLOT_IS_TAKEN.get(block.addr().wrapping_sub(RESERVE.0.get().addr()) / size_of::<Slot>())
}
