//! The rows met so far in one partition, for removing duplicates.
//!
//! Whether a row is a duplicate cannot be predicted, so the branch must not wait for memory.
//! Here the answer is in one slot, which can be prefetched. A general table takes three dependent loads.

use crate::rows::{Row, prefetch};

const FIRST_SLOTS: usize = 64;

pub struct DistinctRows {
    /// The low half of a hash, above one more than an index of `rows`. Zero is free. At most half are taken.
    slots: Vec<u64>,
    rows: Vec<Row>,
    max_slots: usize,
}

impl DistinctRows {
    /// Once it has grown to about this many words it notes no more rows, and finds only duplicates of those it has.
    pub fn within(words: usize) -> Self {
        // While it doubles it has the old slots too, and a row for every other slot.
        Self { slots: Vec::new(), rows: Vec::new(), max_slots: (words / 2).max(FIRST_SLOTS) }
    }

    /// The most that it has held.
    pub fn words(&self) -> usize {
        2 * self.slots.len()
    }

    pub fn clear(&mut self) {
        self.slots.resize(self.slots.len().max(FIRST_SLOTS), 0);
        self.slots.fill(0);
        self.rows.clear();
    }

    #[inline]
    pub fn prefetch(&self, hash: u64) {
        prefetch(self.slots.as_ptr().wrapping_add(hash as usize & (self.slots.len() - 1)));
    }

    /// Returns the earlier row that is the same, or else notes that this one will be at `place`.
    #[inline(always)]
    pub fn find_or_add(&mut self, hash: u64, place: Row, is_same: impl Fn(Row) -> bool) -> Option<Row> {
        let mask = self.slots.len() - 1;
        let mut index = hash as usize & mask;
        while let slot @ 1.. = self.slots[index] {
            if (slot >> 32) as u32 == hash as u32 && is_same(self.rows[slot as u32 as usize - 1]) {
                return Some(self.rows[slot as u32 as usize - 1]);
            }
            index = (index + 1) & mask;
        }
        let is_full = 2 * self.rows.len() > mask;
        if !is_full {
            self.rows.push(place);
            self.slots[index] = hash << 32 | self.rows.len() as u64;
            if 2 * self.rows.len() > mask && 2 * self.slots.len() <= self.max_slots {
                self.grow();
            }
        }
        None
    }

    #[cold]
    fn grow(&mut self) {
        let mask = 2 * self.slots.len() - 1;
        for slot in std::mem::replace(&mut self.slots, vec![0; mask + 1]).into_iter().filter(|&slot| slot != 0) {
            let free = ((slot >> 32) as usize..).find(|index| self.slots[index & mask] == 0).expect("a free slot");
            self.slots[free & mask] = slot;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{DistinctRows, Row};

    #[test]
    fn past_its_limit_it_still_finds_the_rows_that_it_has() {
        let mut seen = DistinctRows::within(1000);
        seen.clear();
        let mut add = |number: u64| seen.find_or_add(number.wrapping_mul(0x9E37_79B9), Row::NONE, |_| true).is_some();
        assert!(!(0..10_000).any(&mut add));
        assert_eq!((0..10_000).filter(|&number| add(number)).count(), 128);
        assert!(seen.words() <= 1000);
    }
}
