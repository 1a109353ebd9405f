//! Reading rows back from memory and from disk.

use super::compression::decompress;
use super::spill::{Chain, HEADER_WORDS};
use crate::rows::{Block, Layout, Row};
use crate::runtime::Context;

/// Reads blocks that are in memory, then chains.
#[derive(Default)]
pub struct Scan {
    resident: Vec<Block>,
    chains: Vec<Chain>,
    buffer: Vec<u64>,
    current: Option<Block>,
    /// The input that the current block's rows came from.
    pub input: usize,
}

impl Scan {
    pub fn new(mut resident: Vec<Block>, mut chains: Vec<Chain>) -> Self {
        resident.reverse();
        chains.retain(|chain| chain.rows > 0);
        Self { resident, chains, ..Self::default() }
    }

    /// The size of the next block on disk, with its header.
    pub fn next_words(&self) -> Option<usize> {
        self.chains.last().map(|chain| chain.last_sizes as u32 as usize)
    }

    /// Reads the next block on disk into a space of `next_words`, and returns its row count.
    pub fn read_into(&mut self, cx: &mut Context, space: &mut [u64]) -> usize {
        cx.check_interrupts();
        let chain = self.chains.pop().expect("a block is left");
        let stored = (chain.last_sizes >> 32) as usize;
        if stored == space.len() {
            cx.read_file(chain.participant, chain.last_offset, space);
        } else {
            let mut compressed = std::mem::take(&mut cx.participant.file.compressed);
            compressed.resize(stored, 0);
            cx.read_file(chain.participant, chain.last_offset, &mut compressed);
            space[..HEADER_WORDS].copy_from_slice(&compressed[..HEADER_WORDS]);
            decompress(&compressed[HEADER_WORDS..], compressed[2] as u32 as usize, &mut space[HEADER_WORDS..]);
            cx.participant.file.compressed = compressed;
        }
        let rows = space[2] as u32;
        self.input = (space[2] >> 32) as usize;
        if space[1] > 0 {
            self.chains.push(Chain {
                participant: chain.participant,
                last_offset: space[0],
                last_sizes: space[1],
                rows: chain.rows - u64::from(rows),
                words: chain.words - space.len() as u64,
            });
        }
        rows as usize
    }

    /// The block is valid until the next call.
    pub fn next_block(&mut self, cx: &mut Context) -> Option<Block> {
        if let Some(block) = self.resident.pop() {
            return Some(block);
        }
        let words = self.next_words()?;
        self.current = None;
        let mut buffer = std::mem::take(&mut self.buffer);
        if buffer.len() < words {
            buffer.resize(words, 0);
        }
        self.read_into(cx, &mut buffer[..words]);
        self.buffer = buffer;
        let start = Row::at(self.buffer.as_mut_ptr()).skip(HEADER_WORDS);
        Some(Block { start, words: words - HEADER_WORDS, ..Block::EMPTY })
    }

    /// Puts up to a batch of rows in `rows`, live until the next call. False at the end.
    ///
    /// # Safety
    /// The scan's blocks in memory must consist of live rows of the layout. Its chains must have been written with
    /// that layout, and not overwritten since.
    pub unsafe fn next_rows(&mut self, cx: &mut Context, layout: &Layout, rows: &mut Vec<Row>) -> bool {
        cx.check_interrupts();
        loop {
            // SAFETY: the block is one that the caller vouches for, or is in `buffer`, which only `next_block` refills.
            if self.current.as_mut().is_some_and(|block| unsafe { block.take(layout, cx.budget.batch_rows, rows) }) {
                return true;
            }
            self.current = self.next_block(cx);
            if self.current.is_none() {
                return false;
            }
        }
    }
}
