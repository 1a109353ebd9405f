//! PostgreSQL as the engine's host.

use pgrx::pg_sys;
use winnow_engine::host::{self, Sieve, Slab};
use winnow_engine::{Batch, Output};

use super::files::Files;
use super::inputs::Inputs;
use super::memory::Memory;
use super::pages;
use super::shared::Shared;
use crate::pg::error::check_interrupts;
use crate::pg::sys;

pub struct Host {
    pub inputs: Inputs,
    pub memory: Memory,
    pub files: Files,
    /// Present if other processes may take part in the current run.
    pub shared: Option<Shared>,
}

// SAFETY: `Inputs` keeps a batch's values until it next reads that side.
unsafe impl host::Inputs for Host {
    fn read(&mut self, input: usize, batch: &mut Batch, limit: usize, sieve: Option<&mut dyn Sieve>) -> bool {
        self.inputs.read(input, batch, limit, sieve)
    }

    fn compute_keys(&mut self, input: usize, batch: &mut Batch) {
        self.inputs.compute_keys(input, batch);
    }

    fn restart(&mut self, input: usize) {
        self.inputs.restart(input);
    }

    fn recheck(&mut self, pairs: &Output, matches: &mut [bool]) {
        self.inputs.recheck(pairs, matches);
    }
}

// SAFETY: `Memory` frees nothing before `release`, and a mapped segment outlives its pin.
unsafe impl host::Memory for Host {
    fn allocate_shared(&mut self, words: usize) -> Option<Slab> {
        self.memory.allocate_slab(self.shared, words)
    }

    fn allocate_private(&mut self, words: usize) -> *mut u64 {
        self.memory.allocate_private(words)
    }

    fn expect_writes(&mut self, start: *mut u64, words: usize) {
        pages::populate(start as usize, words * 8);
    }

    fn map_slabs(&mut self) -> Vec<*mut u64> {
        self.memory.map_slabs(self.shared)
    }

    fn retire_slabs(&mut self) {
        self.shared.into_iter().for_each(|shared| shared.slabs().retire(shared.area()));
    }

    fn release(&mut self) {
        self.memory.release(self.shared);
    }
}

impl host::Files for Host {
    fn write_at(&mut self, seat: usize, offset: u64, data: &[u8]) {
        self.files.write(self.shared, seat, offset, data);
    }

    fn read_at(&mut self, seat: usize, offset: u64, data: &mut [u8]) {
        self.files.read(self.shared, seat, offset, data);
    }
}

impl host::Signals for Host {
    fn check_interrupts(&mut self) {
        check_interrupts();
    }

    fn wait_until(&mut self, ready: &dyn Fn() -> bool) {
        let wakeup = self.shared.expect("a lone participant never waits").wakeup();
        // SAFETY: the first sleep only joins the queue, so no wake-up is missed. Sleeping checks for interrupts.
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
