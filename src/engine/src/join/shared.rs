//! The state that the participants of one join share. All zeros is its start.

use super::kind::Side;
use super::plan::Plan;
use super::spec::MAX_INPUTS;
use crate::hash::SharedExtent;
use crate::runtime::{Barrier, COUNTERS, SharedWord, Stats};
use crate::storage::Chain;

/// Faulting in new memory is slow, so up to this many participants each allocate a piece of the directory.
pub(crate) const MAX_PIECES: usize = 8;

#[repr(C)]
pub(crate) struct Header {
    pub barrier: Barrier,
    pub participants_attached: SharedWord,
    /// The shared NULL flag: a row has been seen that matches every row of the other side.
    pub deciding_null: SharedWord,
    pub probe_seen: SharedWord,
    /// Build rows that could match something.
    pub build_rows: SharedWord,
    /// Build rows that were held back because they cannot match.
    pub held_rows: SharedWord,
    /// The union of the NULL masks of build rows with partial NULLs.
    pub partial_null_mask: SharedWord,
    /// How many partitions, counted from the last, have gone to disk.
    pub evicted: SharedWord,
    /// The keys that the participants' bitmaps may cover.
    pub bitmap_range: SharedWord,
    /// The least and the greatest value of each key column, and how many participants have read any.
    pub perfect_hash_extent: SharedExtent,
    pub perfect_hash_builders: SharedWord,
    /// The most words that a participant needs beside the shared perfect hash table.
    /// One that has given up on the table sets every bit.
    pub beside_perfect_hash: SharedWord,
    /// Room that the participants have not used, in words.
    pub spare: SharedWord,
    pub next_to_allocate: SharedWord,
    /// The slab of each piece of the directory. The first also has the bitmap or perfect hash table, and the filters.
    pub pieces: [SharedWord; MAX_PIECES],
    /// There was no shared memory for a piece, so none is used.
    pub lacks_directory: SharedWord,
    pub run_is_counted: SharedWord,
    pub spill_is_counted: SharedWord,
    pub next_to_index: SharedWord,
    pub next_to_scan: SharedWord,
    pub next_to_join: SharedWord,
    /// For each input, whether a participant has taken on reading all of it.
    pub readers: [SharedWord; MAX_INPUTS],
    /// Entry 0: the rows in the table, and the groups in the perfect hash table.
    /// The others: how many of them each probe input has settled.
    pub settled: [SharedWord; MAX_INPUTS],
    stats: [SharedWord; COUNTERS],
}

/// What one participant put in one partition.
#[repr(C)]
pub(crate) struct Share {
    pub first_chunk: SharedWord,
    pub resident_rows: SharedWord,
    chains: [[SharedWord; 4]; 2],
}

impl Share {
    pub fn publish(&self, side: Side, chain: Chain) {
        let values = [chain.last_offset, chain.last_sizes, chain.rows, chain.words];
        self.chains[side as usize].iter().zip(values).for_each(|(cell, value)| cell.set(value));
    }
}

#[derive(Clone, Copy)]
pub struct SharedState {
    header: *const Header,
    participants: usize,
    lists: usize,
}

impl SharedState {
    /// Its size for up to so many participants, in 8-byte words.
    pub fn words(plan: &Plan, participants: usize) -> usize {
        (size_of::<Header>() + participants * (plan.budget.partitions + 1) * size_of::<Share>()) / 8
    }

    /// # Safety
    /// `memory` must hold [`SharedState::words`] words that were zeroed before any participant
    /// began, be used for nothing else, and outlive every use of the shared state. It must be aligned to 8 bytes.
    pub unsafe fn at(memory: *mut u64, plan: &Plan, participants: usize) -> Self {
        Self { header: memory.cast(), participants, lists: plan.budget.partitions + 1 }
    }

    /// The sum of what the participants have reported.
    pub fn stats(&self) -> Stats {
        Stats(self.header().stats.each_ref().map(SharedWord::get))
    }

    pub fn has_begun(&self) -> bool {
        self.header().participants_attached.is_set()
    }

    pub(crate) fn report(&self, stats: Stats) {
        for (cell, count) in self.header().stats.iter().zip(stats.0) {
            cell.add(count);
        }
    }

    pub(crate) fn participants(&self) -> usize {
        self.participants
    }

    pub(crate) fn header(&self) -> &Header {
        // SAFETY: `at` was promised the memory, and a header is atomics only.
        unsafe { &*self.header }
    }

    pub(crate) fn share(&self, participant: usize, list: usize) -> &Share {
        assert!(participant < self.participants && list < self.lists);
        // SAFETY: the shares follow the header, the index is within them, and a share is atomics only.
        unsafe { &*self.header.add(1).cast::<Share>().add(participant * self.lists + list) }
    }

    pub(crate) fn shares(&self, list: usize) -> impl Iterator<Item = &Share> {
        (0..self.participants).map(move |participant| self.share(participant, list))
    }

    /// Everything on disk for one side of a partition.
    pub(crate) fn chains(&self, list: usize, side: Side) -> Vec<Chain> {
        let chains = self.shares(list).enumerate().map(|(participant, share)| {
            let [last_offset, last_sizes, rows, words] = share.chains[side as usize].each_ref().map(SharedWord::get);
            Chain { participant, last_offset, last_sizes, rows, words }
        });
        chains.filter(|chain| chain.rows > 0).collect()
    }
}
