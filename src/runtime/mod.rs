//! PostgreSQL as the engine's host: memory, temporary files, and waiting for other participants.

mod files;
#[cfg_attr(not(target_os = "linux"), path = "huge_pages_elsewhere.rs")]
mod huge_pages;
mod memory;
mod shared;
mod slabs;

use pgrx::pg_sys;
use winnow_engine::runtime::{self as engine, Slab};

use crate::pg::error::check_interrupts;
use crate::pg::sys;
use files::Files;
use memory::Memory;
pub use shared::{Limits, Shared};

/// What one participant holds during one run of a node. It has no destructor that calls the server:
/// after an error, the resource owner closes the files and detaches the segments.
#[derive(Default)]
pub struct Host<'e> {
    memory: Memory,
    files: Files,
    /// Present if other processes may take part in the run.
    shared: Option<Shared<'e>>,
}

impl<'e> Host<'e> {
    pub fn new(shared: Option<Shared<'e>>) -> Self {
        Self { shared, ..Self::default() }
    }

    pub fn close_files(&mut self) {
        self.files.close();
    }

    /// Gives up all that it holds.
    pub fn end(mut self) {
        self.close_files();
        engine::Memory::release(&mut self);
    }
}

// SAFETY: `Memory` frees nothing before `release`, and a mapped segment outlives its pin.
unsafe impl engine::Memory for Host<'_> {
    fn allocate_shared(&mut self, words: usize) -> Option<Slab> {
        self.memory.allocate_slab(self.shared, words)
    }

    fn allocate_private(&mut self, words: usize) -> *mut u64 {
        self.memory.allocate_private(words)
    }

    unsafe fn expect_writes(&mut self, start: *mut u64, words: usize) {
        // SAFETY: the caller vouches that they are in a mapped slab.
        unsafe { huge_pages::populate(start as usize, words * 8) };
    }

    fn map_slabs(&mut self) -> Vec<*mut u64> {
        self.memory.map_slabs(self.shared)
    }

    fn retire_slabs(&mut self) {
        // SAFETY: the area is the query's.
        self.shared.into_iter().for_each(|shared| unsafe { shared.slabs().retire(shared.area()) });
    }

    fn release(&mut self) {
        // SAFETY: the trait promises the memory only up to this call.
        unsafe { self.memory.release(self.shared) };
    }
}

// SAFETY: a short read or write raises an error.
unsafe impl engine::Files for Host<'_> {
    fn write_at(&mut self, participant: usize, offset: u64, data: &[u8]) {
        self.files.write(self.shared, participant, offset, data);
    }

    fn read_at(&mut self, participant: usize, offset: u64, data: &mut [u8]) {
        self.files.read(self.shared, participant, offset, data);
    }
}

// SAFETY: `wait_until` leaves its loop only once `ready` has held.
unsafe impl engine::Signals for Host<'_> {
    fn check_interrupts(&mut self) {
        check_interrupts();
    }

    fn wait_until(&mut self, ready: &dyn Fn() -> bool) {
        let wakeup = self.shared.expect("a lone participant never waits").wakeup();
        // SAFETY: the first sleep only enters the queue, so no wake-up is missed. Sleeping checks for interrupts.
        unsafe {
            while !ready() {
                sys::ConditionVariableSleep(wakeup, pg_sys::PG_WAIT_EXTENSION);
            }
            sys::ConditionVariableCancelSleep();
        }
    }

    fn wake_all(&mut self) {
        if let Some(shared) = self.shared {
            // SAFETY: the leader initialised the variable.
            unsafe { sys::ConditionVariableBroadcast(shared.wakeup()) }
        }
    }
}
