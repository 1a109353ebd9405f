//! The memory that participants have in common: the merged bitmap or perfect hash table, the filters and the directory.

use super::env::Env;
use super::perfect_hash;
use super::shared::MAX_PIECES;
use crate::hash::{BUCKET_WORDS, ROOMY, Range, Region, TIGHT, buckets_for};
use crate::rows::Row;

/// With more rows the directory outgrows the cache, so a Bloom filter of a byte a row is put in front of it.
const FILTERED_ROWS: usize = 1 << 16;
/// A piece of the directory is worth a slab of its own at 4 MB, or at this share of a smaller budget.
const MIN_PIECE_WORDS: usize = 1 << 19;
const MIN_PIECE_SHARE: usize = 8;

/// Sizes are in words. Every participant works out the same from the shared state.
pub struct Common {
    /// The bitmap or the perfect hash table.
    pub direct_mapped: usize,
    pub filter: usize,
    /// For each partition in memory.
    pub table_filter: usize,
    buckets: Vec<usize>,
    pieces: usize,
}

impl Common {
    fn new(env: &Env) -> Self {
        let rows: Vec<usize> = (0..env.resident()).map(|list| resident_rows(env, list)).collect();
        let (roomy, spare) = (Self::with_load(env, &rows, ROOMY), env.shared().spare.get() as usize);
        if roomy.words() <= spare {
            return roomy;
        }
        let tight = Self::with_load(env, &rows, TIGHT);
        if roomy.words() <= tight.words() + spare { roomy } else { tight }
    }

    fn with_load(env: &Env, rows: &[usize], rows_per_bucket: usize) -> Self {
        // A lone participant's own bitmap and filter are already complete.
        let merges = !env.is_alone();
        let bitmap = if merges { Range::unpack(env.shared().bitmap_range.get()).words() } else { 0 };
        let has_filter = merges && env.plan.bloom_filter && env.has_spilled();
        let all_rows: usize = rows.iter().sum();
        let filters_table = env.plan.bloom_filter && rows_per_bucket == ROOMY && all_rows >= FILTERED_ROWS;
        let pieces = all_rows / TIGHT * BUCKET_WORDS / MIN_PIECE_WORDS.min(env.budget.room / MIN_PIECE_SHARE);
        Self {
            direct_mapped: perfect_hash::agreed(env).map_or(bitmap, |extent| extent.words()),
            filter: if has_filter { env.budget.filter() } else { 0 },
            table_filter: if filters_table { all_rows / rows.len() / 8 + 1 } else { 0 },
            buckets: rows.iter().map(|&rows| buckets_for(rows, rows_per_bucket)).collect(),
            pieces: pieces.clamp(1, env.state.participants().min(MAX_PIECES)),
        }
    }

    fn words(&self) -> usize {
        (0..self.pieces).map(|piece| self.words_of(piece)).sum()
    }

    /// With room to align the directory to a cache line.
    fn words_of(&self, piece: usize) -> usize {
        let buckets: usize = self.partitions_of(piece).map(|list| self.buckets[list]).sum();
        self.before_directory(piece) + (buckets + 1) * BUCKET_WORDS
    }

    fn partitions_of(&self, piece: usize) -> impl Iterator<Item = usize> {
        (piece..self.buckets.len()).step_by(self.pieces)
    }

    fn before_directory(&self, piece: usize) -> usize {
        if piece == 0 { self.direct_mapped + self.filter + self.table_filter * self.buckets.len() } else { 0 }
    }

    /// The Size phase. If there is no shared memory left, everything goes to disk.
    pub fn allocate(env: &mut Env) {
        let (shared, common) = (env.shared(), Self::new(env));
        // A participant that fails to allocate evicts everything, which makes the sizes in `common` wrong.
        while !shared.lacks_directory.is_set() {
            let piece = shared.next_to_allocate.add(1) as usize;
            if piece >= common.pieces {
                return;
            }
            if let Some(slab) = env.allocate_shared(common.words_of(piece)) {
                let merged = if piece == 0 { common.direct_mapped + common.filter } else { 0 };
                // SAFETY: these are the first words of the new slab.
                unsafe { env.expect_writes(slab.base, merged) };
                // SAFETY: as above, and nobody knows of the slab yet.
                unsafe { Row::at(slab.base).words_mut(merged).fill(0) };
                shared.pieces[piece].set(slab.number.into());
            } else {
                shared.lacks_directory.set(1);
                shared.evicted.set(env.budget.partitions as u64);
            }
        }
    }

    /// For use after the Size phase.
    /// The row is the start of the bitmap or perfect hash table, which the filters follow.
    pub fn find(env: &Env, slabs: &[*mut u64]) -> Option<(Self, Row)> {
        (!env.shared().lacks_directory.is_set()).then(|| (Self::new(env), start_of(env, slabs, 0)))
    }

    pub fn place_regions(&self, env: &Env, slabs: &[*mut u64], regions: &mut [Region]) {
        for piece in 0..self.pieces {
            let mut next = Region::align(start_of(env, slabs, piece).skip(self.before_directory(piece)));
            for list in self.partitions_of(piece) {
                regions[list] = Region { start: next, buckets: self.buckets[list] };
                next = next.skip(self.buckets[list] * BUCKET_WORDS);
            }
        }
    }
}

fn start_of(env: &Env, slabs: &[*mut u64], piece: usize) -> Row {
    Row::at(slabs[env.shared().pieces[piece].get() as usize])
}

pub fn resident_rows(env: &Env, list: usize) -> usize {
    env.state.shares(list).map(|share| share.resident_rows.get() as usize).sum()
}
