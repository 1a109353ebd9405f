//! Hashing and comparing packed keys, with one loop for each shape.
//!
//! The bits of a hash: 56-63 choose the partition, 32-47 are the table's tag,
//! and 0-31 choose the bucket.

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
            // The size of a record with strings is in its first word.
            KeyShape::Bytes => {
                let $same = std::convert::identity(
                    #[inline(always)]
                    |a: Row, b: Row| {
                        (!key.variable || a.word(0) == b.word(0))
                            && $crate::hash::same_words(a.words(key.size(b)), b.words(key.size(b)))
                    },
                );
                $body
            }
        }
    }};
}
pub(crate) use with_equality;

/// Inline, since keys are too short for `memcmp` to pay. Two ends that may overlap take fewer branches than a loop.
#[inline(always)]
pub(crate) fn same_words(a: &[u64], b: &[u64]) -> bool {
    #[inline(always)]
    fn same_ends<const N: usize>(a: &[u64], b: &[u64]) -> bool {
        let differ = |at: usize| (at..at + N).fold(0, |differ, word| differ | (a[word] ^ b[word]));
        differ(0) | differ(a.len() - N) == 0
    }
    a.len() == b.len()
        && match a.len() {
            4..=8 => same_ends::<4>(a, b),
            2..=3 => same_ends::<2>(a, b),
            _ => a.iter().zip(b).fold(0, |differ, (a, b)| differ | (a ^ b)) == 0,
        }
}

/// Both halves of a product in one word. Every bit of either factor can change every bit of it.
#[inline(always)]
fn fold(a: u64, b: u64) -> u64 {
    let product = u128::from(a) * u128::from(b);
    product as u64 ^ (product >> 64) as u64
}

/// Two to the 64, divided by the golden ratio.
const SPREAD: u64 = 0x9E37_79B9_7F4A_7C15;

/// Keys of up to eight words take a product for each pair, and one more.
#[derive(Clone, Copy)]
pub(crate) struct Hasher {
    salts: [u64; 8],
    seed: u64,
    mask: u64,
}

impl Hasher {
    /// The same seed gives the same function in every process.
    pub fn new(seed: u64, mask: u64) -> Self {
        Self { salts: std::array::from_fn(|index| xxh3_64_with_seed(&[index as u8], seed)), seed, mask }
    }

    #[inline]
    pub fn word(&self, word: u64) -> u64 {
        self.salted([word, 0])
    }

    #[inline]
    pub fn bytes(&self, bytes: &[u8]) -> u64 {
        xxh3_64_with_seed(bytes, self.seed) & self.mask
    }

    #[inline(always)]
    fn salted<const N: usize>(&self, words: [u64; N]) -> u64 {
        let pair = |at: usize| fold(words[at] ^ self.salts[at], words[at + 1] ^ self.salts[at + 1]);
        fold((0..N / 2).fold(0, |all, index| all ^ pair(2 * index)), SPREAD) & self.mask
    }

    #[inline(always)]
    pub fn words(&self, words: &[u64]) -> u64 {
        match *words {
            [a] => self.word(a),
            [a, b] => self.salted([a, b]),
            [a, b, c] => self.salted([a, b, c, 0]),
            [a, b, c, d] => self.salted([a, b, c, d]),
            [a, b, c, d, .., f] if words.len() <= 6 => self.salted([a, b, c, d, words[4], f]),
            [a, b, c, d, ..] if words.len() <= 8 => {
                let &[e, f, g, h] = words.last_chunk().expect("four words");
                self.salted([a, b, c, d, e, f, g, h])
            }
            _ => self.bytes(bytemuck::cast_slice(words)),
        }
    }

    /// Replaces the contents of `hashes` with the hash of each word.
    #[inline(never)]
    pub fn lone_words(&self, words: &[u64], hashes: &mut Vec<u64>) {
        let this = *self;
        hashes.resize(words.len(), 0);
        // SAFETY: each is a reference. A plain store would be paired with the next, by way of a vector register.
        hashes
            .iter_mut()
            .zip(words)
            .for_each(|(hash, &word)| unsafe { std::ptr::write_volatile(hash, this.word(word)) });
    }

    /// Replaces the contents of `hashes` with the hash of each row's key.
    ///
    /// # Safety
    /// The rows must be live rows of the layout.
    pub unsafe fn keys(&self, layout: &Layout, rows: &[Row], hashes: &mut Vec<u64>) {
        let (this, key, offset) = (*self, &layout.key, layout.state);
        hashes.resize(rows.len(), 0);
        let keys = hashes.iter_mut().zip(rows.iter().map(|row| row.skip(offset)));
        // SAFETY: a key record follows the state words, and has the size that its shape says.
        unsafe {
            match KeyShape::of(key) {
                KeyShape::OneWord => keys.for_each(|(hash, row)| *hash = this.word(row.word(0))),
                KeyShape::TwoWords => keys.for_each(|(hash, row)| *hash = this.salted([row.word(0), row.word(1)])),
                KeyShape::Bytes if key.variable => {
                    keys.for_each(|(hash, row)| *hash = this.words(row.words(Record::stored_size(row))))
                }
                KeyShape::Bytes => keys.for_each(|(hash, row)| *hash = this.words(row.words(key.fixed))),
            }
        }
    }
}

/// Maps a hash evenly to `0..count`, for a count up to 2^32.
#[inline]
pub(crate) fn reduce(hash: u64, count: usize) -> usize {
    ((u64::from(hash as u32) * count as u64) >> 32) as usize
}

#[cfg(test)]
mod tests {
    use super::Hasher;

    #[test]
    fn regular_keys_spread_over_every_byte_of_the_hash() {
        let patterns: [fn(u64) -> Vec<u64>; 10] = [
            |i| vec![i],
            |i| vec![i << 48],
            |i| vec![i * 1009],
            |i| vec![(i as f64).to_bits()],
            |i| vec![i % 128, i / 128],
            |i| vec![0, 0, i << 40],
            |i| vec![i, i, i, i],
            |i| vec![0, 0, 0, 0, i],
            |i| vec![0, 0, 0, 0, i % 2, i / 2],
            |i| vec![7, 0, 0, 0, i % 2, 0, i / 2],
        ];
        for (seed, (number, key)) in (0..8).flat_map(|seed| patterns.iter().enumerate().map(move |it| (seed, it))) {
            let (hasher, mut counts) = (Hasher::new(seed, u64::MAX), [[0; 256]; 8]);
            for hash in (0..1 << 14).map(|i| hasher.words(&key(i))) {
                counts.iter_mut().zip(hash.to_le_bytes()).for_each(|(counts, byte)| counts[usize::from(byte)] += 1);
            }
            // The mean is 64, and the standard deviation 8.
            assert!(counts.as_flattened().iter().all(|count| (24..=112).contains(count)), "{number}, seed {seed}");
        }
    }
}
