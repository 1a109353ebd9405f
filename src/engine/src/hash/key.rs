//! Hashing and comparing packed keys, with one loop for each shape.
//!
//! The bits of a hash: 56-63 choose the partition, 32-47 are the table's tag,
//! and 0-31 choose the bucket.

use ahash::RandomState;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::rows::{Layout, Record, Row};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyShape {
    OneWord,
    TwoWords,
    Bytes,
}

impl KeyShape {
    pub fn name(self) -> &'static str {
        match self {
            KeyShape::OneWord => "8 bytes",
            KeyShape::TwoWords => "16 bytes",
            KeyShape::Bytes => "byte string",
        }
    }

    pub(crate) fn of(key: &Record) -> Self {
        match (key.variable, key.fixed) {
            (false, 1) => KeyShape::OneWord,
            (false, 2) => KeyShape::TwoWords,
            _ => KeyShape::Bytes,
        }
    }
}

/// Runs `$body` with `$same` bound to the shape's own equality of two key records.
/// It reads them unchecked, so the macro needs an `unsafe` block, and `$same` must be given live records.
macro_rules! with_equality {
    ($key:expr, $same:ident => $body:expr) => {{
        use $crate::hash::KeyShape;
        use $crate::rows::Row;
        let key = $key;
        match KeyShape::of(key) {
            KeyShape::OneWord => {
                let $same = |a: Row, b: Row| a.word(0) == b.word(0);
                $body
            }
            KeyShape::TwoWords => {
                let $same = |a: Row, b: Row| (a.word(0) ^ b.word(0)) | (a.word(1) ^ b.word(1)) == 0;
                $body
            }
            KeyShape::Bytes => {
                let $same = std::convert::identity(
                    #[inline(always)]
                    |a: Row, b: Row| $crate::hash::same_words(a.words(key.size(a)), b.words(key.size(b))),
                );
                $body
            }
        }
    }};
}
pub(crate) use with_equality;

/// The first and the last `N` words, if together they are all. Unlike a loop, reading those takes no branch on the length.
#[inline(always)]
fn ends<const N: usize>(words: &[u64]) -> Option<[&[u64; N]; 2]> {
    Some([words.first_chunk()?, words.last_chunk()?]).filter(|_| words.len() <= 2 * N)
}

/// Inline, since keys are too short for `memcmp` to pay.
#[inline(always)]
pub(crate) fn same_words(a: &[u64], b: &[u64]) -> bool {
    if let (Some(ours), Some(theirs)) = (ends::<4>(a), ends::<4>(b)) {
        let differ = |end: usize| (0..4).fold(0, |differ, word| differ | (ours[end][word] ^ theirs[end][word]));
        return (differ(0) | differ(1) == 0) & (a.len() == b.len());
    }
    if let (Some(ours), Some(theirs)) = (ends::<2>(a), ends::<2>(b)) {
        return (ours == theirs) & (a.len() == b.len());
    }
    a.len() == b.len() && a.iter().zip(b).fold(0, |differ, (a, b)| differ | (a ^ b)) == 0
}

pub(crate) struct Hasher {
    words: RandomState,
    seed: u64,
    mask: u64,
}

impl Hasher {
    pub fn new(seed: u64, mask: u64) -> Self {
        let [a, b, c, d] = [0u8, 1, 2, 3].map(|index| xxh3_64_with_seed(&[index], seed));
        // Only `with_seeds` gives the same function in every process.
        Self { words: RandomState::with_seeds(a, b, c, d), seed, mask }
    }

    #[inline]
    pub fn word(&self, word: u64) -> u64 {
        self.words.hash_one(word) & self.mask
    }

    #[inline]
    pub fn bytes(&self, bytes: &[u8]) -> u64 {
        xxh3_64_with_seed(bytes, self.seed) & self.mask
    }

    #[inline]
    fn two_words(&self, first: u64, second: u64) -> u64 {
        self.words.hash_one(u128::from(first) << 64 | u128::from(second)) & self.mask
    }

    #[inline]
    pub fn words(&self, words: &[u64]) -> u64 {
        match *words {
            [word] => self.word(word),
            [first, second] => self.two_words(first, second),
            _ => self.many_words(words),
        }
    }

    #[inline(always)]
    fn many_words(&self, words: &[u64]) -> u64 {
        let pair = |words: &[u64], at: usize| u128::from(words[at]) << 64 | u128::from(words[at + 1]);
        if let Some([first, last]) = ends::<2>(words) {
            self.words.hash_one((pair(first, 0), pair(last, 0))) & self.mask
        } else if let Some([first, last]) = ends::<4>(words) {
            self.words.hash_one((pair(first, 0), pair(first, 2), pair(last, 0), pair(last, 2))) & self.mask
        } else {
            self.bytes(bytemuck::cast_slice(words))
        }
    }

    /// Replaces the contents of `hashes` with the hash of each row's key.
    ///
    /// # Safety
    /// The rows must be live rows of the layout.
    pub unsafe fn keys(&self, layout: &Layout, rows: &[Row], hashes: &mut Vec<u64>) {
        let (key, offset) = (&layout.key, layout.state);
        let keys = rows.iter().map(|row| row.skip(offset));
        hashes.clear();
        // SAFETY: a key record follows the state words, and has the size that its shape says.
        unsafe {
            match KeyShape::of(key) {
                KeyShape::OneWord => hashes.extend(keys.map(|row| self.word(row.word(0)))),
                KeyShape::TwoWords => hashes.extend(keys.map(|row| self.two_words(row.word(0), row.word(1)))),
                KeyShape::Bytes => hashes.extend(keys.map(|row| self.many_words(row.words(key.size(row))))),
            }
        }
    }
}

/// Maps a hash evenly to `0..count`, for a count up to 2^32.
#[inline]
pub(crate) fn reduce(hash: u64, count: usize) -> usize {
    ((u64::from(hash as u32) * count as u64) >> 32) as usize
}
