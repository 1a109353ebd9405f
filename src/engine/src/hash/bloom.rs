//! A Bloom filter that keeps each key's bits in one word, so a test reads one cache line.

use super::key::reduce;
use super::trial::Trial;
use crate::rows::{Row, prefetch, select};
use crate::runtime::{Context, Counter, ReservedWords, Stats};
use crate::storage::partition_of;

const PREFETCH_DISTANCE: usize = 40;

/// Words with four bits set. Looking one up and rotating it is quicker than setting the bits.
static PATTERNS: [u64; 512] = {
    let (mut patterns, mut index, mut dice) = ([0u64; 512], 0, 1u64);
    while index < patterns.len() {
        dice = dice.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        patterns[index] |= 1 << (dice >> 58);
        index += (patterns[index].count_ones() == 4) as usize;
    }
    patterns
};

#[inline]
fn bits_of(hash: u64) -> u64 {
    PATTERNS[(hash >> 38) as usize % PATTERNS.len()].rotate_left((hash >> 32) as u32)
}

/// A filter that still lacks keys, and so cannot be asked.
pub struct BloomBuilder(ReservedWords);

impl BloomBuilder {
    pub fn new(cx: &Context, words: usize) -> Self {
        Self(cx.zeroed(words.max(1)))
    }

    pub fn insert(&mut self, hashes: &[u64]) {
        let words = &mut *self.0;
        for (index, &hash) in hashes.iter().enumerate() {
            if let Some(&ahead) = hashes.get(index + PREFETCH_DISTANCE) {
                prefetch(&words[reduce(ahead, words.len())]);
            }
            words[reduce(hash, words.len())] |= bits_of(hash);
        }
    }

    pub fn words(&self) -> &[u64] {
        &self.0
    }
}

/// A filter of 32-bit hashes that is asked while it grows, one hash at a time.
pub struct GrowingBloom(BloomBuilder);

impl GrowingBloom {
    pub fn new(cx: &Context, words: usize) -> Self {
        Self(BloomBuilder::new(cx, words))
    }

    /// The word's index and its bits.
    fn place(&self, hash: u32) -> (usize, u64) {
        let wide = u64::from(hash).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        (((u64::from(hash) * self.0.0.len() as u64) >> 32) as usize, bits_of(wide))
    }

    pub fn insert(&mut self, hash: u32) {
        let (word, bits) = self.place(hash);
        self.0.0[word] |= bits;
    }

    pub fn may_have(&self, hash: u32) -> bool {
        let (word, bits) = self.place(hash);
        !self.0.0[word] & bits == 0
    }
}

/// A complete filter: it holds every key that it will ever hold.
#[derive(Clone, Copy)]
pub struct BloomFilter {
    start: Row,
    /// Each partition has `len` words of its own.
    len: usize,
    partitions: usize,
}

impl BloomFilter {
    /// A filter of one partition. It does not borrow the words: see [`BloomFilter::retain`].
    pub fn complete(words: &[u64]) -> Self {
        Self::in_parts(Row::within(words), words.len(), 1)
    }

    /// A filter that participants fill a partition each. It is complete once all have.
    pub fn in_parts(start: Row, len: usize, partitions: usize) -> Self {
        Self { start, len, partitions }
    }

    #[inline]
    fn word_of(&self, hash: u64) -> Row {
        self.start.skip(partition_of(hash, 0, self.partitions) * self.len + reduce(hash, self.len))
    }

    /// # Safety
    /// The partition's words must be allocated, and nobody else may be using them.
    pub unsafe fn clear_part(&self, partition: usize) {
        // SAFETY: the caller vouches for it.
        unsafe { self.start.skip(partition * self.len).words_mut(self.len).fill(0) };
    }

    /// # Safety
    /// The partitions of these hashes must have been cleared, and nobody else may be using them.
    pub unsafe fn fill_part(&self, hashes: &[u64]) {
        // SAFETY: `word_of` is within the hash's partition.
        hashes.iter().for_each(|&hash| unsafe { self.word_of(hash).or(0, bits_of(hash)) });
    }

    /// Keeps the rows whose hashes may have been inserted.
    ///
    /// # Safety
    /// The words of the partitions of the rows' hashes must be allocated, complete and not empty.
    pub unsafe fn retain(self, hashes: &[u64], rows: &mut Vec<u32>) {
        // SAFETY: both closures give a word within the hash's partition.
        unsafe {
            if self.partitions == 1 {
                Self::retain_by(hashes, rows, |hash| self.start.skip(reduce(hash, self.len)));
            } else {
                Self::retain_by(hashes, rows, |hash| self.word_of(hash));
            }
        }
    }

    /// # Safety
    /// `word_of` must give a readable word for the hash of each of the rows.
    #[inline(always)]
    unsafe fn retain_by(hashes: &[u64], rows: &mut Vec<u32>, word_of: impl Fn(u64) -> Row) {
        select(rows, |row| {
            if let Some(&ahead) = hashes.get(row as usize + PREFETCH_DISTANCE) {
                prefetch(word_of(ahead).pointer());
            }
            let hash = hashes[row as usize];
            // SAFETY: the caller vouches for it.
            !unsafe { word_of(hash).word(0) } & bits_of(hash) == 0
        });
    }
}

/// A filter that is used only while it rejects enough.
pub struct BloomOnTrial {
    filter: BloomFilter,
    trial: Trial,
}

impl BloomOnTrial {
    /// It must reject one row in `share`.
    pub fn new(filter: BloomFilter, share: usize) -> Self {
        Self { filter, trial: Trial::new(share) }
    }

    /// # Safety
    /// As for [`BloomFilter::retain`].
    pub unsafe fn retain(&mut self, stats: &mut Stats, hashes: &[u64], rows: &mut Vec<u32>) {
        let offered = rows.len();
        if self.trial.wants(offered) {
            // SAFETY: the caller vouches for it.
            unsafe { self.filter.retain(hashes, rows) };
            stats[Counter::FilterTested] += offered as u64;
            stats[Counter::FilterRejected] += (offered - rows.len()) as u64;
            stats[Counter::FilterDrops] += u64::from(self.trial.fails(offered, offered - rows.len()));
        }
    }
}
