//! Blocks of rows on disk.
//!
//! A participant appends all its blocks to one file. Each block starts with a
//! header that names the block before it in the same chain, so a partition
//! costs neither a file descriptor nor an index in memory.

use crate::env::Env;
use crate::file;
use crate::row::{Block, Layout, Row};
use crate::squeeze::{expand, squeeze};
use crate::stats::Counter;

/// The offset and the sizes of the block before; then the input number and the row count, 32 bits each.
pub const HEADER_WORDS: usize = 3;

/// Offsets and sizes are in words.
#[derive(Clone, Copy, Default)]
pub struct Chain {
    pub seat: usize,
    pub last_offset: u64,
    /// The last block's size on disk and in memory, with the header, 32 bits each. Zero in an empty chain.
    pub last_sizes: u64,
    pub rows: u64,
    /// In memory.
    pub words: u64,
}

impl Chain {
    /// Writes a block, whose first words are left free for the header, at the end of the file.
    pub fn append(&mut self, env: &mut Env, block: &mut [u64], rows: usize, input: usize) {
        env.seat.file_end = self.write_at(env, env.seat.file_end, block, rows, input);
    }

    /// Returns the offset after the block.
    fn write_at(&mut self, env: &mut Env, offset: u64, block: &mut [u64], rows: usize, input: usize) -> u64 {
        block[..HEADER_WORDS].copy_from_slice(&[self.last_offset, self.last_sizes, (input << 32 | rows) as u64]);
        let (seat, words) = (env.seat.number, block.len() as u64);
        let stored = if block.len() > env.plan.budget.block {
            file::write_large(env, offset, block)
        } else {
            file::write_with(env, offset, |out| {
                let (header, body) = block.split_at(HEADER_WORDS);
                out.extend_from_slice(header);
                if !squeeze(body, rows, out) {
                    out.extend_from_slice(body);
                }
            })
        } as u64;
        env.count(Counter::BytesWritten, stored as usize * 8);
        *self = Chain {
            seat,
            last_offset: offset,
            last_sizes: stored << 32 | words,
            rows: self.rows + rows as u64,
            words: self.words + words,
        };
        offset + stored
    }
}

/// Two stretches of the file that take turns to hold a shrinking list, which is rewritten in each of many passes.
#[derive(Default)]
pub struct Rewrites(Option<[u64; 2]>);

impl Rewrites {
    /// A spool for at most `words` of rows, no more than in any earlier call. It overwrites the one before the last.
    pub fn next(&mut self, env: &mut Env, words: u64, allowance: usize) -> Spool {
        let starts = self.0.get_or_insert_with(|| {
            // Any two neighbouring blocks hold more than one could.
            let blocks = 2 * words / (env.plan.budget.block - HEADER_WORDS) as u64 + 2;
            let (start, size) = (env.seat.file_end, words + blocks * HEADER_WORDS as u64);
            env.seat.file_end += 2 * size;
            [start + size, start]
        });
        starts.reverse();
        Spool { offset: Some(starts[0]), ..Spool::new(allowance) }
    }
}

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
    pub fn read_into(&mut self, env: &mut Env, space: &mut [u64]) -> usize {
        env.host.check_interrupts();
        let chain = self.chains.pop().expect("a block is left");
        let stored = (chain.last_sizes >> 32) as usize;
        if stored == space.len() {
            file::read(env, chain.seat, chain.last_offset, space);
        } else {
            let mut squeezed = std::mem::take(&mut env.seat.squeezed);
            squeezed.resize(stored, 0);
            file::read(env, chain.seat, chain.last_offset, &mut squeezed);
            space[..HEADER_WORDS].copy_from_slice(&squeezed[..HEADER_WORDS]);
            expand(&squeezed[HEADER_WORDS..], squeezed[2] as u32 as usize, &mut space[HEADER_WORDS..]);
            env.seat.squeezed = squeezed;
        }
        let rows = space[2] as u32;
        self.input = (space[2] >> 32) as usize;
        if space[1] > 0 {
            self.chains.push(Chain {
                seat: chain.seat,
                last_offset: space[0],
                last_sizes: space[1],
                rows: chain.rows - u64::from(rows),
                words: chain.words - space.len() as u64,
            });
        }
        rows as usize
    }

    /// The block is valid until the next call.
    pub fn next_block(&mut self, env: &mut Env) -> Option<Block> {
        if let Some(block) = self.resident.pop() {
            return Some(block);
        }
        let words = self.next_words()?;
        let mut buffer = std::mem::take(&mut self.buffer);
        if buffer.len() < words {
            buffer.resize(words, 0);
        }
        self.read_into(env, &mut buffer[..words]);
        self.buffer = buffer;
        let start = Row::at(self.buffer.as_mut_ptr()).skip(HEADER_WORDS);
        Some(Block { start, words: words - HEADER_WORDS, ..Block::EMPTY })
    }

    /// Puts up to a batch of rows in `rows`, valid until the next call. False at the end.
    pub fn next_rows(&mut self, env: &mut Env, layout: &Layout, rows: &mut Vec<Row>) -> bool {
        env.host.check_interrupts();
        loop {
            if self.current.as_mut().is_some_and(|block| block.take(layout, env.plan.budget.batch_rows, rows)) {
                return true;
            }
            self.current = self.next_block(env);
            if self.current.is_none() {
                return false;
            }
        }
    }
}

/// A private list of rows. It stays in memory up to an allowance, and the rest goes to disk.
#[derive(Default)]
pub struct Spool {
    allowance: usize,
    /// Where it writes next, if not at the end of the file.
    offset: Option<u64>,
    full: Vec<Vec<u64>>,
    words_in_memory: usize,
    open: Vec<u64>,
    open_rows: usize,
    chain: Chain,
    pub rows: u64,
    pub words: u64,
}

impl Spool {
    pub fn new(allowance: usize) -> Self {
        Self { allowance, ..Self::default() }
    }

    pub fn words_in_memory(&self) -> usize {
        self.words_in_memory
    }

    pub fn extend(&mut self, env: &mut Env, layout: &Layout, rows: impl IntoIterator<Item = Row>) {
        for row in rows {
            let size = layout.size(row);
            self.make_room(env, size);
            self.push(row.words(size), 1);
        }
    }

    /// Like `extend`, for rows that lie end to end.
    pub fn extend_adjacent(&mut self, env: &mut Env, layout: &Layout, mut rows: &[Row]) {
        let Some(size) = layout.fixed_size() else { return self.extend(env, layout, rows.iter().copied()) };
        while let Some(first) = rows.first() {
            self.make_room(env, size);
            let count = rows.len().min((self.open.capacity() - self.open.len()) / size);
            self.push(first.words(count * size), count);
            rows = &rows[count..];
        }
    }

    fn make_room(&mut self, env: &mut Env, size: usize) {
        if self.open.len() + size > self.open.capacity() {
            self.close_block(env);
            self.open.reserve(env.plan.budget.block.max(HEADER_WORDS + size));
            self.open.resize(HEADER_WORDS, 0);
        }
    }

    fn push(&mut self, words: &[u64], rows: usize) {
        self.open.extend_from_slice(words);
        self.open_rows += rows;
        self.rows += rows as u64;
        self.words += words.len() as u64;
    }

    fn close_block(&mut self, env: &mut Env) {
        let rows = std::mem::take(&mut self.open_rows);
        if rows > 0 && self.words_in_memory + self.open.capacity() <= self.allowance {
            self.words_in_memory += self.open.capacity();
            env.seat.hold(self.open.capacity());
            self.full.push(std::mem::take(&mut self.open));
        } else if rows > 0 {
            match &mut self.offset {
                Some(offset) => *offset = self.chain.write_at(env, *offset, &mut self.open, rows, 0),
                None => self.chain.append(env, &mut self.open, rows, 0),
            }
        }
        self.open.clear();
    }

    /// The spool must not change or be dropped while the scan is in use.
    pub fn scan(&self) -> Scan {
        let blocks = self.full.iter().chain([&self.open]).filter(|block| block.len() > HEADER_WORDS);
        Scan::new(blocks.map(|block| Block::private(&block[HEADER_WORDS..])).collect(), vec![self.chain])
    }

    /// Frees the write buffer. With no allowance, the chain that this returns has every row.
    pub fn seal(&mut self, env: &mut Env) -> Chain {
        self.close_block(env);
        self.open = Vec::new();
        self.chain
    }

    pub fn discard(self, env: &mut Env) {
        env.seat.let_go(self.words_in_memory);
    }
}
