//! Probe rows that were read before there was a table for them.

use std::collections::VecDeque;

use winnow_engine::rows::{Batch, Column};

use crate::expr::datum::Arena;
use crate::scan::Wanted;

/// What a batch takes for each value, apart from what it points to.
const VALUE_BYTES: usize = 13;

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

    /// Drops some rows of the first chunk.
    pub fn skip(&mut self, rows: usize) {
        (self.skipped, self.rows) = (self.skipped + rows, self.rows - rows);
        if let Some(chunk) = self.chunks.pop_front_if(|chunk| self.skipped == chunk.batch.len) {
            (self.skipped, self.bytes, self.new_keys) = (0, self.bytes - chunk.bytes, self.new_keys - chunk.new_keys);
            self.spare = chunk;
        }
    }
}
