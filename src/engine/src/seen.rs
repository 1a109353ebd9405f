//! The rows met so far in one partition, for removing repeats.
//!
//! Whether a row is a repeat cannot be predicted, so each answer should be at hand at once.
//! Here it is in one slot, which can be prefetched. A general table takes three dependent loads.

use crate::key::prefetch;
use crate::row::Row;

const FIRST_SLOTS: usize = 64;

#[derive(Default)]
pub struct Seen {
    /// The low half of a hash, above one more than an index of `rows`. Zero is free. At most half are taken.
    slots: Vec<u64>,
    rows: Vec<Row>,
}

impl Seen {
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
        self.rows.push(place);
        self.slots[index] = hash << 32 | self.rows.len() as u64;
        if 2 * self.rows.len() > mask {
            self.grow();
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
