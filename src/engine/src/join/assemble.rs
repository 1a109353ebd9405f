//! Turning scattered rows into what the probe reads: the Flush and Index phases.

use std::sync::atomic::Ordering::Relaxed;

use super::common::{Common, resident_rows};
use super::env::Env;
use super::index::Indexer;
use super::kind::Side;
use super::matcher::Roles;
use super::perfect_hash;
use super::probe::Shortcut;
use super::scatter::Scatter;
use crate::hash::{BUCKET_WORDS, Bitmap, BitmapBuilder, BloomBuilder, BloomFilter, PerfectHash, Range, Region, Table};
use crate::rows::{Address, Block, Row};
use crate::runtime::{AtomicU64, Counter};
use crate::storage::{Chunk, Pool, Scan};

/// Writes out evicted partitions, and merges what this participant built in private into common memory.
///
/// # Safety
/// The participant must be attached in the Flush phase.
pub unsafe fn contribute(env: &mut Env, scatter: &mut Scatter) {
    scatter.follow_evictions(env);
    if env.shared().spill_is_counted.claim() {
        let evicted = env.shared().evicted.get() as usize;
        env.count(Counter::SpilledPartitions, evicted);
        env.count(Counter::SpilledRuns, (evicted > 0).into());
    }
    if env.shared().lacks_directory.is_set() {
        scatter.bitmap_to_rows(env);
        scatter.perfect_hash_to_rows(env);
    }
    scatter.partitions.flush(env);
    for list in 0..=scatter.partitions.count() {
        env.state.share(env.participant.number, list).publish(Side::Build, scatter.partitions.chain(list));
    }
    let slabs = env.map_slabs();
    let common = Common::find(env, &slabs);
    if let Some(own) = scatter.perfect_hash.take()
        && let Some((extent, (_, start))) = perfect_hash::agreed(env).zip(common.as_ref())
    {
        // SAFETY: the Size phase made zeroed room for the agreed extent, which covers every announced one.
        unsafe { perfect_hash::merge_private(env, &own, PerfectHash { extent, start: *start }) };
        env.count(Counter::PerfectHashRows, own.offered);
    }
    if env.is_alone() {
        return;
    }
    let (bitmap, filter) = (std::mem::take(&mut scatter.bitmap), scatter.filter.take());
    let filter = filter.as_ref().map_or(&[][..], BloomBuilder::words);
    if let Some((common, start)) = common {
        let unite = |target: &AtomicU64, word| _ = target.fetch_or(word, Relaxed);
        if !bitmap.words.is_empty() {
            let offset = bitmap.range.offset_in(Range::unpack(env.shared().bitmap_range.get()));
            // SAFETY: the Size phase made zeroed room for `bitmap_range`, which covers every private bitmap.
            unsafe { merge(env, start.skip(offset), &bitmap.words, unite) };
        }
        // SAFETY: a participant has a filter only after a spill, and then one of the same size follows the bitmap.
        unsafe { merge(env, start.skip(common.direct_mapped), filter, unite) };
    }
}

/// Calls `combine` for each private word that is not zero, with its place in common memory.
///
/// # Safety
/// As for [`Row::atomics`], for as many words at `target` as there are in `words`.
pub unsafe fn merge(env: &mut Env, target: Row, words: &[u64], mut combine: impl FnMut(&AtomicU64, u64)) {
    const STRIPE: usize = 1 << 12;
    // Participants begin at different stripes, so that they do not fight over cache lines.
    let stripes = words.len().div_ceil(STRIPE);
    let first = stripes * env.participant.number / env.state.participants();
    for stripe in (first..stripes).chain(0..first) {
        env.check_interrupts();
        let words = &words[stripe * STRIPE..words.len().min((stripe + 1) * STRIPE)];
        // SAFETY: the stripe is within the words that the caller vouches for.
        let targets = unsafe { target.skip(stripe * STRIPE).atomics(words.len()) };
        for (target, &word) in targets.iter().zip(words) {
            if word != 0 {
                combine(target, word);
            }
        }
    }
}

/// The build side, ready to be probed.
#[derive(Default)]
pub struct Built {
    pub shortcut: Option<Shortcut>,
    pub table: Table,
    pub table_is_empty: bool,
    pub bitmap: Option<Bitmap>,
    pub perfect_hash: Option<PerfectHash>,
    /// Of the keys on disk, and of those in the table.
    pub filter: Option<BloomFilter>,
    pub table_filter: Option<BloomFilter>,
    /// A lone participant's `bitmap` and `filter` point into these.
    _own: (BitmapBuilder, Option<BloomBuilder>),
}

impl Built {
    pub fn without_table(shortcut: Shortcut) -> Self {
        Self { shortcut: Some(shortcut), ..Self::default() }
    }

    /// The pool has the write buffers that the build side is done with.
    ///
    /// # Safety
    /// The Flush phase must have ended. The result must not be used after the host's memory is released.
    pub unsafe fn gather(env: &mut Env, scatter: Scatter) -> (Self, Pool) {
        let Scatter { partitions, bitmap: own_bitmap, filter: own_filter, .. } = scatter;
        let mut pool = partitions.pool;
        pool.limit = 0;
        let slabs = env.map_slabs();
        // SAFETY: `_own` keeps the words.
        let mut bitmap =
            (!own_bitmap.words.is_empty()).then(|| unsafe { Bitmap::complete(own_bitmap.range, &own_bitmap.words) });
        let mut filter = own_filter.as_ref().map(|filter| BloomFilter::complete(filter.words()));
        let (mut table_filter, mut perfect_hash) = (None, None);
        let mut regions = vec![Region { start: Row::NONE, buckets: 0 }; env.budget.partitions];
        if let Some((common, start)) = Common::find(env, &slabs) {
            perfect_hash = perfect_hash::agreed(env).map(|extent| PerfectHash { extent, start });
            if perfect_hash.is_none() && common.direct_mapped > 0 {
                let range = Range::unpack(env.shared().bitmap_range.get());
                // SAFETY: the merged bitmap starts the first piece, and is not written after the Flush phase.
                bitmap = Some(unsafe { Bitmap::complete(range, start.words(common.direct_mapped)) });
            }
            if common.filter > 0 {
                // SAFETY: the merged filter follows the bitmap, and is not written after the Flush phase.
                filter = Some(BloomFilter::complete(unsafe { start.skip(common.direct_mapped).words(common.filter) }));
            }
            if common.table_filter > 0 {
                let start = start.skip(common.direct_mapped + common.filter);
                table_filter = Some(BloomFilter::in_parts(start, common.table_filter, env.budget.partitions));
            }
            common.place_regions(env, &slabs, &mut regions);
        }
        let table_is_empty = (0..env.resident()).all(|list| resident_rows(env, list) == 0);
        let table = Table { regions, slabs };
        (
            Self {
                shortcut: None,
                table,
                table_is_empty,
                bitmap,
                perfect_hash,
                filter,
                table_filter,
                _own: (own_bitmap, own_filter),
            },
            pool,
        )
    }

    /// Claims partitions in memory, and enters their rows in the table.
    ///
    /// # Safety
    /// The participant must be attached in the Index phase.
    pub unsafe fn index_partitions(&self, env: &mut Env) {
        let mut indexer = Indexer::default();
        indexer.filter = self.table_filter;
        loop {
            let list = env.shared().next_to_index.add(1) as usize;
            if list >= env.resident() {
                return;
            }
            let region = self.table.regions[list];
            // SAFETY: the Size phase allocated a region and a part of the filter for each partition in memory,
            // and this one is ours by the claim.
            unsafe {
                env.expect_writes(region.start.pointer(), region.buckets * BUCKET_WORDS);
                region.clear();
                self.table_filter.iter().for_each(|filter| filter.clear_part(list));
            }
            for block in self.blocks(env, list..list + 1) {
                // SAFETY: the rows are of the claimed partition, and its region was sized for their count.
                let added = unsafe { indexer.add(env, &self.table, Roles::new(env.plan, false), block) };
                env.shared().settled[0].add(added);
            }
        }
    }

    fn blocks(&self, env: &Env, lists: std::ops::Range<usize>) -> Vec<Block> {
        let mut blocks = Vec::new();
        for share in lists.flat_map(|list| env.state.shares(list)) {
            // SAFETY: the chunks were linked in the Publish phase. Callers ask only for lists that stayed in memory.
            unsafe { Chunk::follow(Address(share.first_chunk.get()), &self.table.slabs, &mut blocks) };
        }
        blocks
    }

    /// Everyone's rows in the table.
    pub fn all_blocks(&self, env: &Env) -> Vec<Block> {
        self.blocks(env, 0..env.resident())
    }

    /// Everyone's rows in partitions, in memory or on disk.
    pub fn scan_partitions(&self, env: &Env) -> Scan {
        let evicted = env.resident()..env.budget.partitions;
        Scan::new(self.all_blocks(env), evicted.flat_map(|list| env.state.chains(list, Side::Build)).collect())
    }

    /// Everyone's rows with partial NULLs.
    pub fn scan_partial_nulls(&self, env: &Env) -> Scan {
        let list = env.budget.partitions;
        let in_memory = if env.has_spilled() { Vec::new() } else { self.blocks(env, list..list + 1) };
        Scan::new(in_memory, env.state.chains(list, Side::Build))
    }
}
