//! A compact index of rows that the caller holds and numbers from 0. Rows with equal keys are chained.

use hashbrown::HashTable;
use hashbrown::hash_table::Entry;

use crate::runtime::Context;

const END: u32 = u32::MAX;
const ROWS_PER_INTERRUPT_CHECK: u32 = 1 << 16;

/// It stores neither keys nor hashes, and takes 10 to 16 bytes a row.
pub struct ChainedIndex {
    /// The last row with each key.
    heads: HashTable<u32>,
    /// For each row, the one before it with the same key.
    next: Vec<u32>,
}

impl ChainedIndex {
    pub const WORDS_PER_ROW: usize = 2;
    pub const MAX_ROWS: usize = END as usize / 2;

    pub fn new(cx: &mut Context, rows: usize, hash: impl Fn(u32) -> u64, are_equal: impl Fn(u32, u32) -> bool) -> Self {
        // Sized once, since growth would hold two tables.
        let (mut heads, mut next) = (HashTable::with_capacity(rows), Vec::with_capacity(rows));
        for row in 0..rows as u32 {
            if row.is_multiple_of(ROWS_PER_INTERRUPT_CHECK) {
                cx.check_interrupts();
            }
            next.push(match heads.entry(hash(row), |&other| are_equal(other, row), |&other| hash(other)) {
                Entry::Occupied(mut head) => std::mem::replace(head.get_mut(), row),
                Entry::Vacant(entry) => {
                    entry.insert(row);
                    END
                }
            });
        }
        Self { heads, next }
    }

    /// One of the rows with a key. [`ChainedIndex::chain`] gives them all.
    #[inline]
    pub fn find(&self, hash: u64, has_key: impl Fn(u32) -> bool) -> Option<u32> {
        self.heads.find(hash, |&row| has_key(row)).copied()
    }

    #[inline]
    pub fn chain(&self, found: Option<u32>) -> impl Iterator<Item = u32> {
        std::iter::successors(found, |&row| Some(self.next[row as usize]).filter(|&next| next != END))
    }
}
