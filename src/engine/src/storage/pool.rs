//! Chunks of memory for rows, cut from slabs that the host provides.

use super::spill::HEADER_WORDS;
use crate::rows::{Address, Block, Row};
use crate::runtime::{Context, MAX_SLAB_WORDS};

const PRIVATE: Address = Address(1 << 48);
/// A slab is announced to the host in steps of 256 kB, since its end may never be used.
const ANNOUNCED_WORDS: usize = 1 << 15;
const LINE_WORDS: usize = 8;
/// A partition's first chunks are small, so that a table of a few rows takes little memory. They double from this
/// size up to a sixteenth of an ordinary chunk, and add up to half of one.
/// Only an ordinary chunk can become a write buffer.
const MIN_CHUNK_WORDS: usize = 32;
/// Slabs for small chunks double from 32 kB to 128 kB.
const SMALL_SLAB_WORDS: [usize; 2] = [1 << 12, 1 << 14];
const LARGE_SLAB_WORDS: usize = 1 << 20;

/// Words of a slab that belong to whoever holds this, until the host's memory is released.
///
/// A chunk starts with room for a block's header. In memory that holds the
/// address of the next chunk of the partition, and the size of this one's rows.
pub struct Chunk {
    start: Row,
    address: Address,
    capacity: usize,
    /// With the header.
    used: usize,
    rows: usize,
}

impl Chunk {
    const NONE: Chunk = Chunk { start: Row::NONE, address: PRIVATE, capacity: 0, used: HEADER_WORDS, rows: 0 };

    /// # Safety
    /// The words must be allocated for as long as the chunk is in use, and belong to nothing else.
    unsafe fn over(start: Row, address: Address, capacity: usize) -> Self {
        Self { start, address, capacity, ..Self::NONE }
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub(super) fn capacity(&self) -> usize {
        self.capacity
    }

    /// Where the next row goes, and the words that are left from there.
    pub(super) fn free_space(&self) -> (Row, usize) {
        (self.start.skip(self.used), self.capacity - self.used)
    }

    /// Notes that it has so many rows in all, which leave `room` words.
    pub(super) fn set_filled(&mut self, rows: usize, room: usize) {
        assert!(room <= self.capacity - HEADER_WORDS);
        (self.rows, self.used) = (rows, self.capacity - room);
    }

    pub(super) fn emptied(self) -> Self {
        Self { used: HEADER_WORDS, rows: 0, ..self }
    }

    /// The header and the rows.
    pub(super) fn words_mut(&mut self) -> &mut [u64] {
        // SAFETY: the chunk owns its words, and `used` is within them.
        unsafe { self.start.words_mut(self.used) }
    }

    pub fn block(&self) -> Block {
        Block {
            start: self.start.skip(HEADER_WORDS),
            words: self.used - HEADER_WORDS,
            address: self.address.skip(HEADER_WORDS),
        }
    }

    /// Links chunks for other participants to follow, and returns the address of the first one's rows.
    pub fn link(chunks: &[Chunk]) -> Address {
        chunks.iter().rev().fold(Address::NONE, |next, chunk| {
            // SAFETY: a chunk owns its header, and others read it only once it has been published.
            unsafe {
                chunk.start.set(0, next.0);
                chunk.start.set(1, chunk.block().words as u64);
            }
            chunk.block().address
        })
    }

    /// Adds the blocks of the chunks that were linked from this address.
    ///
    /// # Safety
    /// The address must be from [`Chunk::link`], the chunks unchanged since, and `slabs` this participant's map.
    pub unsafe fn follow(mut address: Address, slabs: &[*mut u64], blocks: &mut Vec<Block>) {
        while address != Address::NONE {
            let header = Address(address.0 - HEADER_WORDS as u64).resolve(slabs);
            // SAFETY: `link` wrote both words.
            let (next, words) = unsafe { (header.word(0), header.word(1) as usize) };
            blocks.push(Block { start: header.skip(HEADER_WORDS), words, address });
            address = Address(next);
        }
    }

    /// Private chunks have no address, and so may hold only rows on their way to disk.
    fn is_private(&self) -> bool {
        self.address == PRIVATE
    }

    fn split_off_front(&mut self, words: usize) -> Chunk {
        assert!(words <= self.capacity);
        let front = Chunk { capacity: words, start: self.start, address: self.address, ..Chunk::NONE };
        let address = if self.is_private() { PRIVATE } else { self.address.skip(words) };
        *self = Chunk { start: self.start.skip(words), address, capacity: self.capacity - words, ..Chunk::NONE };
        front
    }
}

pub struct Pool {
    chunk_words: usize,
    free: Vec<Chunk>,
    free_small: Vec<Chunk>,
    free_private: Vec<Chunk>,
    uncut: Chunk,
    /// What is left of the chunk from which small ones are cut.
    divided: Chunk,
    /// How much of the end of `uncut` has not been announced.
    unannounced: usize,
    /// The words in all slabs.
    pub allocated: usize,
    /// The pool asks for no slab that would take it past this.
    pub limit: usize,
    /// The host has no more shared memory.
    pub is_starved: bool,
}

impl Pool {
    pub fn new(chunk_words: usize) -> Self {
        Self {
            chunk_words,
            free: Vec::new(),
            free_small: Vec::new(),
            free_private: Vec::new(),
            uncut: Chunk::NONE,
            divided: Chunk::NONE,
            unannounced: 0,
            allocated: 0,
            limit: 0,
            is_starved: false,
        }
    }

    /// A pool in private memory that the caller already has.
    ///
    /// # Safety
    /// The words must be allocated for as long as the pool or its chunks are in use, and belong to nothing else.
    pub unsafe fn within(chunk_words: usize, start: Row, words: usize) -> Self {
        let mut pool = Self::new(chunk_words);
        // SAFETY: the caller vouches for it.
        pool.give_back(unsafe { Chunk::over(start, PRIVATE, words) });
        pool
    }

    /// The next chunk for a partition in memory that has taken `taken` words so far, with room for a row of `words`.
    pub fn take_next(&mut self, cx: &mut Context, words: usize, taken: usize) -> Option<Chunk> {
        let needed = (HEADER_WORDS + words).next_multiple_of(LINE_WORDS);
        if let Some(chunk) = self.free_small.pop_if(|chunk| chunk.capacity >= needed) {
            return Some(chunk);
        }
        let small = taken.min(self.chunk_words / 16).max(MIN_CHUNK_WORDS).max(needed);
        if taken + small > self.chunk_words / 2 {
            return self.take(cx, words);
        }
        if self.divided.capacity < small {
            let fresh = self.take(cx, 0)?;
            let rest = std::mem::replace(&mut self.divided, fresh);
            self.give_back(rest);
        }
        Some(self.divided.split_off_front(small))
    }

    /// A chunk with room for a row of `words`, if the limit allows.
    fn take(&mut self, cx: &mut Context, words: usize) -> Option<Chunk> {
        let needed = (HEADER_WORDS + words).next_multiple_of(self.chunk_words);
        if needed == self.chunk_words
            && let Some(chunk) = self.free.pop()
        {
            return Some(chunk);
        }
        if self.uncut.capacity < needed {
            self.add_slab(cx, needed)?;
        }
        while self.unannounced > self.uncut.capacity - needed {
            let words = self.unannounced.min(ANNOUNCED_WORDS);
            // SAFETY: `uncut` is the end of a slab, and `unannounced` is within it.
            unsafe { cx.expect_writes(self.uncut.start.skip(self.uncut.capacity - self.unannounced).pointer(), words) };
            self.unannounced -= words;
        }
        Some(self.uncut.split_off_front(needed))
    }

    fn add_slab(&mut self, cx: &mut Context, needed: usize) -> Option<()> {
        let one_each = cx.budget.partitions * self.chunk_words;
        let growth = if self.allocated < one_each / 2 {
            self.allocated.clamp(SMALL_SLAB_WORDS[0], SMALL_SLAB_WORDS[1])
        } else {
            // The small chunks are full, so every partition is about to need an ordinary one. Large slabs must
            // be few, since the server has a fixed number of shared segments. Yet even their unused pages take time.
            self.allocated.clamp(one_each, LARGE_SLAB_WORDS)
        };
        let wanted = growth.max(self.allocated / 8).max(needed);
        let allowed = self.limit.saturating_sub(self.allocated).min(MAX_SLAB_WORDS);
        let words = wanted.min(allowed) / self.chunk_words * self.chunk_words;
        if self.is_starved || words < needed.max(self.allocated / 16) {
            return None;
        }
        let slab = cx.allocate_shared(words + LINE_WORDS);
        self.is_starved = slab.is_none();
        let slab = slab?;
        // A chunk's first row starts a cache line, so rows of 2, 4 or 8 words never lie in two.
        let skipped = (slab.base.addr() / 8 + HEADER_WORDS).wrapping_neg() % LINE_WORDS;
        let address = Address::new(slab.number, skipped as u32);
        // SAFETY: the slab is new, and is a line longer than `words`.
        let uncut = unsafe { Chunk::over(Row::at(slab.base).skip(skipped), address, words) };
        let rest = std::mem::replace(&mut self.uncut, uncut);
        self.give_back(rest);
        // The first ordinary chunks may stay nearly empty, so their pages are not faulted in ahead.
        (self.allocated, self.unannounced) =
            (self.allocated + words, if self.allocated > one_each { words } else { 0 });
        Some(())
    }

    /// An ordinary chunk for rows on their way to disk, whatever the limit.
    pub fn take_buffer(&mut self, cx: &mut Context) -> Chunk {
        self.free_private.pop().or_else(|| self.take(cx, 0)).unwrap_or_else(|| {
            self.allocated += self.chunk_words;
            // SAFETY: the words are new.
            unsafe { Chunk::over(Row::at(cx.allocate_private(self.chunk_words)), PRIVATE, self.chunk_words) }
        })
    }

    /// The size of the chunks that could become write buffers at once.
    pub fn free_words(&self) -> usize {
        (self.free.len() + self.free_private.len()) * self.chunk_words + self.uncut.capacity
    }

    pub fn give_back(&mut self, mut chunk: Chunk) {
        let free = if chunk.is_private() { &mut self.free_private } else { &mut self.free };
        while chunk.capacity >= self.chunk_words {
            free.push(chunk.split_off_front(self.chunk_words));
        }
        if chunk.capacity >= MIN_CHUNK_WORDS && !chunk.is_private() {
            self.free_small.push(chunk.emptied());
        }
    }
}
