//! A set of integers as a bitmap, for keys that turn out to lie in a narrow range.
//!
//! Each participant fills a private bitmap, and these are merged. Keys that do
//! not fit go to the hash table, so a few outliers do not lose the bitmap.

use crate::rows::{Row, select};
use crate::runtime::{Context, ReservedWords, SharedWord};

/// Bitmaps cover whole pages of 2^14 keys, which is 2 kB.
const PAGE_SHIFT: u32 = 14;
const PAGE_WORDS: usize = 1 << (PAGE_SHIFT - 6);
/// The page count shares a word with the first page's number.
const MAX_PAGES: u64 = (1 << PAGE_SHIFT) - 1;

/// Makes the order of signed keys that of unsigned ones.
#[inline]
fn unsigned(key: u64) -> u64 {
    key ^ (1 << 63)
}

/// A run of pages.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Range {
    first: u64,
    pages: u64,
}

impl Range {
    pub fn unpack(word: u64) -> Self {
        Self { first: word >> PAGE_SHIFT, pages: word & MAX_PAGES }
    }

    fn pack(self) -> u64 {
        self.first << PAGE_SHIFT | self.pages
    }

    pub fn words(self) -> usize {
        (self.pages as usize).saturating_mul(PAGE_WORDS)
    }

    fn around(keys: impl Iterator<Item = u64>) -> Self {
        let (low, high) = keys.map(unsigned).fold((u64::MAX, 0), |(low, high), key| (low.min(key), high.max(key)));
        let first = low >> PAGE_SHIFT;
        Self { first, pages: ((high >> PAGE_SHIFT) + 1).saturating_sub(first) }
    }

    fn union(self, other: Self) -> Self {
        if self.pages == 0 || other.pages == 0 {
            return if self.pages == 0 { other } else { self };
        }
        let first = self.first.min(other.first);
        Self { first, pages: (self.first + self.pages).max(other.first + other.pages) - first }
    }

    /// Where this range starts in the words of one that contains it.
    pub fn offset_in(self, outer: Self) -> usize {
        (self.first - outer.first) as usize * PAGE_WORDS
    }

    /// The key's bit. For a key outside the range it is past the end.
    #[inline]
    fn bit(self, key: u64) -> u64 {
        unsigned(key).wrapping_sub(self.first << PAGE_SHIFT)
    }
}

#[derive(Default)]
pub struct BitmapBuilder {
    pub range: Range,
    pub words: ReservedWords,
    /// The range of all keys offered, while there is no bitmap.
    observed: Range,
    offered: usize,
}

impl BitmapBuilder {
    /// Takes the keys that fit, and leaves the rows of the others. It may grow by `spare` words.
    /// `merged` holds the packed [`Range`] that covers the bitmaps of all participants.
    pub fn absorb(&mut self, cx: &Context, merged: &SharedWord, keys: &[u64], rows: &mut Vec<u32>, spare: usize) {
        self.offered += rows.len();
        self.insert_all(keys, rows);
        if rows.is_empty() {
            return;
        }
        let outside = Range::around(rows.iter().map(|&row| keys[row as usize]));
        self.observed = self.observed.union(outside);
        let wanted = if self.words.is_empty() { self.observed } else { self.range.union(outside) };
        // A bitmap must be no larger than its keys would be as rows.
        if wanted.words() <= self.offered.max(2 * PAGE_WORDS) && self.grow(cx, merged, wanted, spare) {
            self.insert_all(keys, rows);
        }
    }

    fn insert_all(&mut self, keys: &[u64], rows: &mut Vec<u32>) {
        if self.words.is_empty() {
            return;
        }
        // Neighbours share a word when keys are in order. Gathering them avoids a chain of stores and loads.
        let (range, words) = (self.range, &mut *self.words);
        let (mut open, mut bits, mut left) = (0, 0, 0);
        for index in 0..rows.len() {
            let bit = range.bit(keys[rows[index] as usize]);
            let word = (bit / 64) as usize;
            if word >= words.len() {
                rows[left] = rows[index];
                left += 1;
                continue;
            }
            if word != open {
                words[open] |= bits;
                (open, bits) = (word, 0);
            }
            bits |= 1 << (bit % 64);
        }
        words[open] |= bits;
        rows.truncate(left);
    }

    /// False if the key is out of range.
    pub fn insert(&mut self, key: u64) -> bool {
        let bit = self.range.bit(key);
        self.words.get_mut((bit / 64) as usize).map(|word| *word |= 1 << (bit % 64)).is_some()
    }

    fn grow(&mut self, cx: &Context, merged: &SharedWord, wanted: Range, spare: usize) -> bool {
        let max = ((cx.budget.direct_mapped() / PAGE_WORDS) as u64).min(MAX_PAGES);
        // Growing by a share of the size keeps the copying linear. It tapers off near the limit.
        let extra = (self.range.pages / 2).min(max.saturating_sub(wanted.pages) / 2);
        let range = if wanted.first < self.range.first {
            let extra = extra.min(wanted.first);
            Range { first: wanted.first - extra, pages: wanted.pages + extra }
        } else {
            let pages_left = (1 << (64 - PAGE_SHIFT)) - wanted.first;
            Range { first: wanted.first, pages: (wanted.pages + extra).min(pages_left) }
        };
        // The merged bitmap covers the ranges of all participants, and must be within the limit too.
        let agree = |shared| Some(Range::unpack(shared).union(range)).filter(|all| all.pages <= max).map(Range::pack);
        if range.words() > spare || !merged.update(agree) {
            return false;
        }
        let mut words = cx.zeroed(range.words());
        if !self.words.is_empty() {
            words[self.range.offset_in(range)..][..self.words.len()].copy_from_slice(&self.words);
        }
        (self.range, self.words) = (range, words);
        true
    }

    pub fn keys(&self) -> impl Iterator<Item = u64> {
        let bits =
            (0..self.words.len() as u64 * 64).filter(|bit| self.words[*bit as usize / 64] >> (bit % 64) & 1 == 1);
        bits.map(|bit| unsigned((self.range.first << PAGE_SHIFT) + bit))
    }
}

/// A complete bitmap.
#[derive(Clone, Copy)]
pub struct Bitmap {
    range: Range,
    start: Row,
}

impl Bitmap {
    /// # Safety
    /// The words must stay allocated and unchanged while the bitmap or a copy of it is in use.
    pub unsafe fn complete(range: Range, words: &[u64]) -> Self {
        assert_eq!(words.len(), range.words());
        Self { range, start: Row::within(words) }
    }

    #[inline(always)]
    fn has(self, key: u64) -> bool {
        // SAFETY: `complete` checked the length, and was promised that the words stay.
        let (words, bit) = (unsafe { self.start.words(self.range.words()) }, self.range.bit(key));
        words.get((bit / 64) as usize).is_some_and(|word| word >> (bit % 64) & 1 == 1)
    }

    /// Notes for each key whether it is here.
    pub fn probe_all(self, keys: &[u64], matched: &mut [bool]) {
        matched.iter_mut().zip(keys).for_each(|(matched, &key)| *matched = self.has(key));
    }

    /// Notes for each row whether its key is here, and keeps the rows whose keys are not.
    pub fn probe(self, keys: &[u64], rows: &mut Vec<u32>, matched: &mut [bool]) {
        select(rows, |row| {
            let found = self.has(keys[row as usize]);
            matched[row as usize] = found;
            !found
        });
    }
}
