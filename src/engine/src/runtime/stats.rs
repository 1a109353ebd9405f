//! What an operator did.

use std::ops::{Index, IndexMut};

#[derive(Clone, Copy, Debug)]
pub enum Counter {
    /// Each run is counted by one of its participants: all runs, parallel runs, and those that spilled.
    Runs,
    SharedRuns,
    SpilledRuns,
    OutputRows,
    /// Rows that were read to fill a table, and rows that were read to be looked up in one.
    BuildRows,
    ProbeRows,
    /// The sum of the participants' peaks.
    PeakBytes,
    SpilledPartitions,
    BytesWritten,
    /// Spilled partitions that were divided again.
    Repartitions,
    /// Spilled partitions that were hashed on the input that is otherwise streamed.
    SideSwaps,
    /// Passes over a spilled partition after its first.
    ExtraPasses,
    /// Rows that needed no lookup because a key was NULL.
    NullKeyRows,
    /// Rows that a Bloom filter tested and rejected, and the times that one was dropped for rejecting too few.
    FilterTested,
    FilterRejected,
    FilterDrops,
    /// Rows that a scan dropped because a runtime filter rejected their keys.
    RuntimeFilterRows,
    /// Runs in which one NULL key decided the result.
    NullStops,
    /// Inputs that were left unread because they could no longer change the result.
    EarlyStops,
    /// Rows that were counted in the shared perfect hash table.
    PerfectHashRows,
    /// Rows that went straight to a partition, because a grouping's table did not reduce them.
    BypassedRows,
    /// Rows that became bits of a bitmap.
    BitmapRows,
}

pub(crate) const COUNTERS: usize = Counter::BitmapRows as usize + 1;

#[derive(Clone, Copy, Debug, Default)]
pub struct Stats(pub(crate) [u64; COUNTERS]);

impl Stats {
    /// Adds a later run of the same node.
    pub fn absorb(&mut self, run: &Stats) {
        let peak = self[Counter::PeakBytes].max(run[Counter::PeakBytes]);
        self.0.iter_mut().zip(run.0).for_each(|(total, count)| *total += count);
        self[Counter::PeakBytes] = peak;
    }
}

impl Index<Counter> for Stats {
    type Output = u64;

    fn index(&self, counter: Counter) -> &u64 {
        &self.0[counter as usize]
    }
}

impl IndexMut<Counter> for Stats {
    fn index_mut(&mut self, counter: Counter) -> &mut u64 {
        &mut self.0[counter as usize]
    }
}
