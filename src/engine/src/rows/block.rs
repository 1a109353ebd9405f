//! Runs of packed rows.

use super::copy::prefetch;
use super::layout::Layout;
use super::row::{Address, Row};

const PREFETCH_WORDS: usize = 128;

/// Whole rows, end to end.
#[derive(Clone, Copy)]
pub struct Block {
    pub start: Row,
    pub words: usize,
    pub address: Address,
}

impl Block {
    pub const EMPTY: Block = Block { start: Row::NONE, words: 0, address: Address::NONE };

    pub fn private(words: &[u64]) -> Block {
        Block { start: Row::within(words), words: words.len(), address: Address::NONE }
    }

    /// Moves up to `limit` rows from the front of the block to `rows`. False if there were none.
    ///
    /// # Safety
    /// The block must consist of live rows of the layout.
    pub unsafe fn take(&mut self, layout: &Layout, limit: usize, rows: &mut Vec<Row>) -> bool {
        rows.clear();
        let start = self.start;
        let mut taken = 0;
        if let Some(size) = layout.fixed_size() {
            let count = limit.min(self.words / size);
            rows.extend((0..count).map(|index| start.skip(index * size)));
            taken = count * size;
        } else {
            while taken < self.words && rows.len() < limit {
                // Each row's place depends on the row before, so the processor cannot look ahead by itself.
                prefetch(start.skip(taken + PREFETCH_WORDS).pointer());
                rows.push(start.skip(taken));
                // SAFETY: a row starts here, since one ended here and the block has not.
                taken += unsafe { layout.size(start.skip(taken)) };
            }
        }
        *self = Block { start: start.skip(taken), words: self.words - taken, address: self.address.skip(taken) };
        taken > 0
    }
}
