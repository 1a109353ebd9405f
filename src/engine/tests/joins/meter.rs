//! What each thread really takes from the heap, whatever the engine has counted.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

thread_local! {
    static IS_ON: Cell<bool> = const { Cell::new(false) };
    static HELD: Cell<isize> = const { Cell::new(0) };
    static PEAK: Cell<isize> = const { Cell::new(0) };
}

struct Meter;

#[global_allocator]
static METER: Meter = Meter;

/// Counts memory that is taken, or with a negative size given back, if the meter is on.
pub fn note(bytes: isize) {
    if IS_ON.get() {
        HELD.set(HELD.get() + bytes);
        PEAK.set(PEAK.get().max(HELD.get()));
    }
}

// SAFETY: `System` does the work.
unsafe impl GlobalAlloc for Meter {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        note(layout.size() as isize);
        // SAFETY: the caller vouches for it.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        note(-(layout.size() as isize));
        // SAFETY: the caller vouches for it.
        unsafe { System.dealloc(block, layout) }
    }
}

/// Runs `work` with this thread's meter on or off.
pub fn counting<T>(is_on: bool, work: impl FnOnce() -> T) -> T {
    let before = IS_ON.replace(is_on);
    let result = work();
    IS_ON.set(before);
    result
}

pub fn peak_bytes() -> usize {
    PEAK.get() as usize
}
