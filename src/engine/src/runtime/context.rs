//! What storage and tables need of the operator that uses them: the host, the participant and its memory.

use super::budget::Budget;
use super::file::TempFile;
use super::host::{Host, Signals, Slab};
use super::memory::{MemoryAccount, Reservation, ReservedWords};
use super::stats::{Counter, Stats};

/// One participant's own state for one run of an operator.
#[derive(Default)]
pub struct Participant {
    pub number: usize,
    pub file: TempFile,
    pub stats: Stats,
    pub memory: MemoryAccount,
    /// For all that the host has allocated, which it frees only as a whole.
    host_memory: Reservation,
    reported_peak: usize,
}

impl Participant {
    /// The reserved words that are on the heap, and not the host's.
    pub fn heap_words(&self) -> usize {
        self.memory.held() - self.host_memory.words()
    }

    /// What has been counted since the last call. The peak is given as its growth, so that reports add up.
    pub fn take_stats(&mut self) -> Stats {
        let peak = self.memory.peak();
        self.stats[Counter::PeakBytes] = 8 * (peak - std::mem::replace(&mut self.reported_peak, peak)) as u64;
        std::mem::take(&mut self.stats)
    }
}

pub struct Context<'a> {
    pub(super) host: &'a mut dyn Host,
    pub participant: &'a mut Participant,
    pub budget: &'a Budget,
}

impl<'a> Context<'a> {
    /// # Safety
    /// Every context of a participant must have the same host, whose memory nothing else releases while
    /// anything that was allocated or mapped through these contexts is in use.
    pub unsafe fn new(host: &'a mut dyn Host, participant: &'a mut Participant, budget: &'a Budget) -> Self {
        Self { host, participant, budget }
    }

    pub fn count(&mut self, counter: Counter, amount: usize) {
        self.participant.stats[counter] += amount as u64;
    }

    /// Unwinds if the work has been cancelled.
    pub fn check_interrupts(&mut self) {
        self.host.check_interrupts();
    }

    pub fn signals(&mut self) -> &mut dyn Signals {
        self.host
    }

    pub fn reserve(&self, words: usize) -> Reservation {
        self.participant.memory.reserve(words)
    }

    pub fn zeroed(&self, words: usize) -> ReservedWords {
        ReservedWords::zeroed(&self.participant.memory, words)
    }

    /// The slab stays reserved until [`Context::release_memory`].
    pub fn allocate_shared(&mut self, words: usize) -> Option<Slab> {
        let slab = self.host.allocate_shared(words)?;
        self.participant.host_memory.merge(self.reserve(words));
        Some(slab)
    }

    /// The words stay reserved until [`Context::release_memory`].
    pub fn allocate_private(&mut self, words: usize) -> *mut u64 {
        self.participant.host_memory.merge(self.reserve(words));
        self.host.allocate_private(words)
    }

    /// # Safety
    /// As for [`Memory::expect_writes`](super::Memory::expect_writes).
    pub unsafe fn expect_writes(&mut self, start: *mut u64, words: usize) {
        // SAFETY: the caller vouches for it.
        unsafe { self.host.expect_writes(start, words) }
    }

    pub fn map_slabs(&mut self) -> Vec<*mut u64> {
        self.host.map_slabs()
    }

    /// # Safety
    /// No participant may map slabs after this.
    pub unsafe fn retire_slabs(&mut self) {
        self.host.retire_slabs();
    }

    /// # Safety
    /// Nothing that lies in the host's memory may be used after this: no pool, row, table, bitmap or filter.
    pub unsafe fn release_memory(&mut self) {
        self.host.release();
        self.participant.host_memory = Reservation::default();
    }
}
