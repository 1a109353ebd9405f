//! Blocks of rows on disk.
//!
//! A participant appends all its blocks to one file. Each block starts with a
//! header that names the block before it in the same chain, so a partition
//! costs neither a file descriptor nor an index in memory.

use super::compression::compress;
use crate::runtime::{Context, Counter};

/// The offset and the sizes of the block before; then the input number and the row count, 32 bits each.
pub const HEADER_WORDS: usize = 3;

/// Offsets and sizes are in words.
#[derive(Clone, Copy, Default)]
pub struct Chain {
    pub participant: usize,
    pub last_offset: u64,
    /// The last block's size on disk and in memory, with the header, 32 bits each. Zero in an empty chain.
    pub last_sizes: u64,
    pub rows: u64,
    /// In memory.
    pub words: u64,
}

impl Chain {
    /// Writes a block, whose first words are left free for the header, at the end of the file.
    pub fn append(&mut self, cx: &mut Context, block: &mut [u64], rows: usize, input: usize) {
        cx.participant.file.end = self.write_at(cx, cx.participant.file.end, block, rows, input);
    }

    /// Returns the offset after the block.
    pub(super) fn write_at(
        &mut self,
        cx: &mut Context,
        offset: u64,
        block: &mut [u64],
        rows: usize,
        input: usize,
    ) -> u64 {
        block[..HEADER_WORDS].copy_from_slice(&[self.last_offset, self.last_sizes, (input << 32 | rows) as u64]);
        let (participant, words) = (cx.participant.number, block.len() as u64);
        let stored = if block.len() > cx.budget.block {
            cx.write_large(offset, block)
        } else {
            cx.write_with(offset, |out| {
                let (header, body) = block.split_at(HEADER_WORDS);
                out.extend_from_slice(header);
                if !compress(body, rows, out) {
                    out.extend_from_slice(body);
                }
            })
        } as u64;
        cx.count(Counter::BytesWritten, stored as usize * 8);
        *self = Chain {
            participant,
            last_offset: offset,
            last_sizes: stored << 32 | words,
            rows: self.rows + rows as u64,
            words: self.words + words,
        };
        offset + stored
    }
}
