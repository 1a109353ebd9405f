//! The state that the participants of one grouping share. All zeros is its start.

use super::spec::Plan;
use crate::rows::Address;
use crate::runtime::{Barrier, COUNTERS, SharedWord, Stats};
use crate::storage::Chain;

pub const MAX_STAGES: usize = 2;

#[repr(C)]
pub(super) struct Header {
    /// Phase `n` is the input of stage `n`.
    pub barrier: Barrier,
    pub participants_attached: SharedWord,
    pub spill_is_counted: SharedWord,
    /// For each stage, the partitions that have been claimed.
    pub claimed: [SharedWord; MAX_STAGES],
    stats: [SharedWord; COUNTERS],
}

/// What one participant put in one partition of one stage.
#[repr(C)]
pub(super) struct Share([SharedWord; 5]);

impl Share {
    pub fn publish(&self, first_chunk: Address, chain: Chain) {
        let values = [first_chunk.0, chain.last_offset, chain.last_sizes, chain.rows, chain.words];
        self.0.iter().zip(values).for_each(|(cell, value)| cell.set(value));
    }
}

#[derive(Clone, Copy)]
pub struct SharedState {
    header: *const Header,
    participants: usize,
    partitions: usize,
    stages: usize,
}

impl SharedState {
    /// Its size for up to so many participants, in 8-byte words.
    pub fn words(plan: &Plan, participants: usize) -> usize {
        (size_of::<Header>() + participants * plan.stages.len() * plan.budget.partitions * size_of::<Share>()) / 8
    }

    /// # Safety
    /// `memory` must hold [`SharedState::words`] words that were zeroed before any participant
    /// began, be used for nothing else, and outlive every use of the shared state. It must be aligned to 8 bytes.
    pub unsafe fn at(memory: *mut u64, plan: &Plan, participants: usize) -> Self {
        assert!((1..=MAX_STAGES).contains(&plan.stages.len()));
        Self { header: memory.cast(), participants, partitions: plan.budget.partitions, stages: plan.stages.len() }
    }

    /// The sum of what the participants have reported.
    pub fn stats(&self) -> Stats {
        Stats(self.header().stats.each_ref().map(SharedWord::get))
    }

    pub(super) fn report(&self, stats: Stats) {
        self.header().stats.iter().zip(stats.0).for_each(|(cell, count)| _ = cell.add(count));
    }

    pub(super) fn participants(&self) -> usize {
        self.participants
    }

    pub(super) fn header(&self) -> &Header {
        // SAFETY: `at` was promised the memory, and a header is atomics only.
        unsafe { &*self.header }
    }

    pub(super) fn share(&self, stage: usize, participant: usize, partition: usize) -> &Share {
        assert!(stage < self.stages && participant < self.participants && partition < self.partitions);
        let index = (stage * self.participants + participant) * self.partitions + partition;
        // SAFETY: the shares follow the header, the index is within them, and a share is atomics only.
        unsafe { &*self.header.add(1).cast::<Share>().add(index) }
    }

    /// Each participant's first chunk in memory, and its blocks on disk.
    pub(super) fn shares(&self, stage: usize, partition: usize) -> impl Iterator<Item = (Address, Chain)> {
        (0..self.participants).map(move |participant| {
            let [first_chunk, last_offset, last_sizes, rows, words] =
                self.share(stage, participant, partition).0.each_ref().map(SharedWord::get);
            (Address(first_chunk), Chain { participant, last_offset, last_sizes, rows, words })
        })
    }
}
