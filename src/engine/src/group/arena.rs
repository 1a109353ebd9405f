//! Words that never move, known by 32-bit places.

use crate::rows::Row;

const OFFSET_BITS: u32 = 20;
const MIN_CHUNK_WORDS: usize = 256;
/// Chunks grow to this share of the table's limit, so a place has room for the number of each.
const MAX_CHUNK_SHARE: usize = 16;
pub const MAX_WORDS: usize = 1 << 31;

/// No place is zero.
#[derive(Default)]
pub struct Arena {
    /// Those past `open` are empty, and kept for the next use.
    chunks: Vec<Vec<u64>>,
    /// Where each chunk starts, from index 1 on.
    bases: Vec<Row>,
    open: usize,
    capacity: usize,
}

impl Arena {
    pub fn words(&self) -> usize {
        self.capacity
    }

    /// Keeps the memory.
    pub fn clear(&mut self) {
        self.chunks.iter_mut().for_each(Vec::clear);
        self.bases.truncate(1);
        self.open = 0;
    }

    /// Frees the chunks that are not in use.
    pub fn trim(&mut self) {
        self.capacity -= self.chunks.drain(self.open..).map(|chunk| chunk.capacity()).sum::<usize>();
    }

    /// What it would have to allocate for so many more words, roughly.
    pub fn growth(&self, words: usize, limit: usize) -> usize {
        let spare = self.chunks[self.open.saturating_sub(1)..].iter().map(|chunk| chunk.capacity() - chunk.len());
        match words.saturating_sub(spare.sum()) {
            0 => 0,
            lacking => lacking.max(self.next_size(limit)),
        }
    }

    fn next_size(&self, limit: usize) -> usize {
        (self.capacity / 2).min(limit / MAX_CHUNK_SHARE).clamp(MIN_CHUNK_WORDS, 1 << OFFSET_BITS)
    }

    /// The words are not initialised, and the caller must do that before [`Arena::chunk`] is read.
    #[inline(always)]
    pub fn allocate(&mut self, words: usize, limit: usize) -> (u32, Row) {
        let has_room = |chunk: &Vec<u64>| chunk.len() + words <= chunk.capacity().min(1 << OFFSET_BITS);
        if !self.chunks.get(self.open.wrapping_sub(1)).is_some_and(has_room) {
            self.open_chunk(words, limit);
        }
        let chunk = &mut self.chunks[self.open - 1];
        let offset = chunk.len();
        // SAFETY: the chunk has the room. Its words are read only through raw pointers.
        unsafe { chunk.set_len(offset + words) };
        ((self.open << OFFSET_BITS | offset) as u32, self.bases[self.open].skip(offset))
    }

    #[cold]
    fn open_chunk(&mut self, words: usize, limit: usize) {
        assert!(self.open + 1 < 1 << (32 - OFFSET_BITS));
        if self.chunks.get(self.open).is_none_or(|chunk| chunk.capacity() < words) {
            self.trim();
            let size = self.next_size(limit).max(words);
            self.capacity += self.chunks.push_mut(Vec::with_capacity(size)).capacity();
        }
        self.bases.resize(self.open + 1, Row::NONE);
        self.bases.push(Row::at(self.chunks[self.open].as_mut_ptr()));
        self.open += 1;
    }

    #[inline(always)]
    pub fn at(&self, place: u32) -> Row {
        self.bases[(place >> OFFSET_BITS) as usize].skip(place as usize % (1 << OFFSET_BITS))
    }

    /// The start of a chunk that is in use, and the words that have been given out of it.
    pub fn chunk(&self, index: usize) -> Option<(Row, usize)> {
        (index < self.open).then(|| (self.bases[index + 1], self.chunks[index].len()))
    }
}
