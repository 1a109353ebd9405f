//! Probe rows that were read before there was a table for them.

use std::collections::VecDeque;

use winnow_engine::rows::{Batch, Column};

use crate::expr::datum::Arena;
use crate::scan::Wanted;
use crate::scan::filters::{Filter, Positions, Test};

/// What a batch takes for each value, apart from what it points to.
const VALUE_BYTES: usize = 13;
const BITS_FOR_A_KEY: usize = 16;

#[derive(Default)]
pub struct Chunk {
    pub batch: Batch,
    pub arena: Arena,
    capacity: usize,
    bytes: usize,
    new_keys: usize,
}

#[derive(Default)]
pub struct Backlog {
    chunks: VecDeque<Chunk>,
    /// The rows of the first chunk that are gone.
    skipped: usize,
    rows: usize,
    bytes: usize,
    max_bytes: usize,
    new_keys: usize,
    spare: Chunk,
}

impl Backlog {
    pub fn new(max_bytes: usize) -> Self {
        Self { max_bytes, ..Self::default() }
    }

    pub fn clear(&mut self) {
        *self = Self::new(self.max_bytes);
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn is_full(&self) -> bool {
        self.bytes >= self.max_bytes
    }

    /// The sum of the counts that were pushed, but for that of the first chunk.
    pub fn new_keys(&self) -> usize {
        self.new_keys - self.chunks.front().map_or(0, |chunk| chunk.new_keys)
    }

    /// A batch whose rows are the next, from this one on.
    pub fn front(&self) -> Option<(&Batch, usize)> {
        Some((&self.chunks.front()?.batch, self.skipped))
    }

    /// An empty chunk, for [`Backlog::push`].
    pub fn new_chunk(&mut self, wanted: &[Wanted], rows: usize) -> Chunk {
        let mut chunk = std::mem::take(&mut self.spare);
        if chunk.capacity < rows {
            let targets = || wanted.iter().map(|column| column.target);
            chunk.capacity = rows.next_power_of_two();
            chunk.batch = Batch::new(targets().max().map_or(0, |last| last + 1), targets(), chunk.capacity);
        }
        chunk.batch.len = 0;
        chunk.batch.columns.iter_mut().for_each(Column::clear_nulls);
        chunk.arena.reset();
        chunk
    }

    /// The chunk must have a row.
    pub fn push(&mut self, mut chunk: Chunk, new_keys: usize) {
        let columns = chunk.batch.columns.iter().filter(|column| column.is_used()).count();
        (chunk.bytes, chunk.new_keys) = (chunk.arena.bytes() + chunk.capacity * columns * VALUE_BYTES, new_keys);
        (self.rows, self.bytes) = (self.rows + chunk.batch.len, self.bytes + chunk.bytes);
        self.new_keys += new_keys;
        self.chunks.push_back(chunk);
    }

    /// A filter for the first of these columns, which passes the values of the backlog's second.
    pub fn key_bits(&self, [column, own]: [usize; 2]) -> KeyBits {
        let mut keys = KeyBits { column, words: vec![0; (self.rows * BITS_FOR_A_KEY).div_ceil(64).max(1)] };
        for batch in self.chunks.iter().map(|chunk| &chunk.batch) {
            for &key in &batch.columns[own].words[..batch.len] {
                let (word, bits) = keys.place(key);
                keys.words[word] |= bits;
            }
        }
        keys
    }

    /// Drops some rows of the first chunk.
    pub fn skip(&mut self, rows: usize) {
        (self.skipped, self.rows) = (self.skipped + rows, self.rows - rows);
        if let Some(chunk) = self.chunks.pop_front_if(|chunk| self.skipped == chunk.batch.len) {
            (self.skipped, self.bytes, self.new_keys) = (0, self.bytes - chunk.bytes, self.new_keys - chunk.new_keys);
            self.spare = chunk;
        }
    }
}

/// A Bloom filter with two bits for each integer.
pub struct KeyBits {
    column: usize,
    words: Vec<u64>,
}

impl KeyBits {
    pub fn filter(&mut self) -> Filter<'_> {
        Filter { columns: Positions::from_slice(&[self.column]), test: self }
    }

    fn place(&self, key: u64) -> (usize, u64) {
        let hash = (key ^ key >> 32).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        ((((hash >> 32) * self.words.len() as u64) >> 32) as usize, 1 << (hash >> 20 & 63) | 1 << (hash >> 26 & 63))
    }
}

impl Test for KeyBits {
    fn wants(&mut self, _rows: usize) -> bool {
        true
    }

    unsafe fn apply(&mut self, values: &mut [Column], needed: &mut [bool]) {
        for (&key, needed) in values[0].words.iter().zip(needed) {
            let (word, bits) = self.place(key);
            *needed = self.words[word] & bits == bits;
        }
    }
}
