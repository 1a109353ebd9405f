//! One participant's rows, divided by hash into partitions that are in memory or on disk.

use super::pool::{Chunk, Pool};
use super::spill::{Chain, HEADER_WORDS};
use super::spool::Spool;
use crate::rows::{Block, Layout, Row, prefetch};
use crate::runtime::Context;

const PREFETCH_WORDS: usize = 12;

/// One of `count` partitions, a power of two up to 256. Each level of repartitioning divides rows afresh.
#[inline]
pub(crate) fn partition_of(hash: u64, level: u32, count: usize) -> usize {
    (hash.rotate_left(8 * level) >> 56) as usize & (count - 1)
}

#[derive(Clone, Copy)]
struct Cursor {
    next: Row,
    room: usize,
    rows: usize,
}

const CLOSED: Cursor = Cursor { next: Row::NONE, room: 0, rows: 0 };

impl Cursor {
    fn at_end_of(chunk: &Chunk) -> Self {
        let (next, room) = chunk.free_space();
        Self { next, room, rows: chunk.rows() }
    }

    /// # Safety
    /// It must have room for `size` words, and so many must be readable at `row`, outside that room.
    #[inline(always)]
    unsafe fn push(&mut self, row: Row, size: usize) {
        let copy = self.next;
        *self = Self { next: copy.skip(size), room: self.room - size, rows: self.rows + 1 };
        // There are too many lists for the processor to follow by itself.
        prefetch(copy.skip(size + PREFETCH_WORDS).pointer());
        // SAFETY: the room is in a chunk that the list owns.
        unsafe { copy.copy_from(row, size) };
    }
}

#[derive(Default)]
struct List {
    /// The cursor writes to the last.
    chunks: Vec<Chunk>,
    /// The size of all the chunks that it has had in memory.
    taken_words: usize,
    chain: Chain,
    /// The blocks in the chain.
    blocks: usize,
}

/// There is one list for each partition, and a last one for rows that belong to none.
pub struct Partitions {
    cursors: Vec<Cursor>,
    lists: Vec<List>,
    pub pool: Pool,
    /// Partitions from this one on are on disk. The extra list is on disk if any partition is.
    resident: usize,
    /// The input that rows now come from.
    pub input: usize,
}

impl Partitions {
    pub fn new(count: usize, resident: usize, pool: Pool) -> Self {
        Self {
            cursors: vec![CLOSED; count + 1],
            lists: (0..=count).map(|_| List::default()).collect(),
            pool,
            resident,
            input: 0,
        }
    }

    pub fn count(&self) -> usize {
        self.lists.len() - 1
    }

    pub fn resident(&self) -> usize {
        self.resident
    }

    fn is_resident(&self, list: usize) -> bool {
        list < self.resident || self.resident == self.count()
    }

    /// Adds rows until a partition in memory needs a chunk that the pool refuses. Returns how many it added.
    ///
    /// # Safety
    /// The rows must be live rows of the layout.
    pub unsafe fn scatter(
        &mut self,
        cx: &mut Context,
        layout: &Layout,
        rows: &[Row],
        hashes: &[u64],
        level: u32,
    ) -> usize {
        let count = self.count();
        let lists = hashes.iter().map(|&hash| partition_of(hash, level, count));
        // SAFETY: the caller vouches for the rows, and each case gives their size.
        unsafe {
            match layout.fixed_size() {
                Some(1) => self.add(cx, rows, lists, |_| 1),
                Some(2) => self.add(cx, rows, lists, |_| 2),
                Some(3) => self.add(cx, rows, lists, |_| 3),
                _ => self.add(cx, rows, lists, |row| layout.size(row)),
            }
        }
    }

    /// Like `scatter`, for the extra list.
    ///
    /// # Safety
    /// The rows must be live rows of the layout.
    pub unsafe fn set_aside(&mut self, cx: &mut Context, layout: &Layout, rows: &[Row]) -> usize {
        // SAFETY: the caller vouches for it.
        unsafe { self.add(cx, rows, std::iter::repeat(self.count()), |row| layout.size(row)) }
    }

    /// # Safety
    /// Each row must be readable for the size that `size_of` gives, and not lie in these partitions.
    #[inline(always)]
    unsafe fn add(
        &mut self,
        cx: &mut Context,
        rows: &[Row],
        lists: impl Iterator<Item = usize>,
        size_of: impl Fn(Row) -> usize,
    ) -> usize {
        let mut cursors = self.cursors.as_mut_slice();
        for (index, (&row, list)) in rows.iter().zip(lists).enumerate() {
            let size = size_of(row);
            if cursors[list].room < size {
                let is_large = !self.is_resident(list) && HEADER_WORDS + size > cx.budget.block;
                if is_large {
                    // SAFETY: the caller vouches for it.
                    self.write_large_row(cx, list, unsafe { row.words(size) });
                } else if !self.open_chunk(cx, list, size) {
                    return index;
                }
                cursors = &mut self.cursors;
                if is_large {
                    continue;
                }
            }
            // SAFETY: the cursor has room, and the caller vouches for the row.
            unsafe { cursors[list].push(row, size) };
        }
        rows.len()
    }

    #[cold]
    fn open_chunk(&mut self, cx: &mut Context, list: usize, size: usize) -> bool {
        let chunk = if self.is_resident(list) {
            let taken = &mut self.lists[list].taken_words;
            self.pool.take_next(cx, size, *taken).inspect(|chunk| *taken += chunk.capacity())
        } else {
            self.write_out(cx, list);
            Some(self.pool.take_buffer(cx))
        };
        chunk.map(|chunk| self.continue_in(list, chunk)).is_some()
    }

    fn continue_in(&mut self, list: usize, chunk: Chunk) {
        self.note_progress(list);
        self.cursors[list] = Cursor::at_end_of(&chunk);
        self.lists[list].chunks.push(chunk);
    }

    /// Brings the list's last chunk up to date with its cursor.
    fn note_progress(&mut self, list: usize) {
        if let Some(chunk) = self.lists[list].chunks.last_mut() {
            chunk.set_filled(self.cursors[list].rows, self.cursors[list].room);
        }
    }

    pub fn chunks(&mut self, list: usize) -> &[Chunk] {
        self.note_progress(list);
        &self.lists[list].chunks
    }

    pub fn rows_in_memory(&mut self, list: usize) -> usize {
        self.chunks(list).iter().map(Chunk::rows).sum()
    }

    pub fn chain(&self, list: usize) -> Chain {
        self.lists[list].chain
    }

    /// What a list has written to disk.
    pub(super) fn spool(&self, list: usize) -> Spool {
        Spool::on_disk(self.lists[list].chain, self.lists[list].blocks)
    }

    fn take_chunks(&mut self, list: usize) -> Vec<Chunk> {
        self.note_progress(list);
        self.cursors[list] = CLOSED;
        std::mem::take(&mut self.lists[list].chunks)
    }

    #[cold]
    fn write_large_row(&mut self, cx: &mut Context, list: usize, row: &[u64]) {
        let mut block = [&[0; HEADER_WORDS], row].concat();
        self.append(cx, list, &mut block, 1);
    }

    fn append(&mut self, cx: &mut Context, list: usize, block: &mut [u64], rows: usize) {
        self.lists[list].chain.append(cx, block, rows, self.input);
        self.lists[list].blocks += 1;
    }

    fn write_out(&mut self, cx: &mut Context, list: usize) {
        for mut chunk in self.take_chunks(list) {
            cx.check_interrupts();
            let rows = chunk.rows();
            self.append(cx, list, chunk.words_mut(), rows);
            self.pool.give_back(chunk);
        }
    }

    /// Moves the partitions from `resident` on to disk.
    pub fn evict_to(&mut self, cx: &mut Context, resident: usize) {
        let before = self.resident;
        self.resident = resident.min(before);
        for list in self.resident..before {
            self.write_out(cx, list);
        }
        if self.resident < before && before == self.count() {
            self.write_out(cx, before);
        }
    }

    /// Empties the write buffers of the lists on disk.
    pub fn flush(&mut self, cx: &mut Context) {
        for list in 0..self.lists.len() {
            if !self.is_resident(list) {
                self.write_out(cx, list);
            }
        }
        cx.flush_file();
    }

    /// Rewrites a list in memory. `keep` gets a chunk's rows, the index of each in turn, and its place if it is kept.
    /// The rows that it gets are live during the call, and a place from then on if `keep` returned true.
    ///
    /// # Safety
    /// The list's rows must have this layout, and nobody else may be using them.
    pub unsafe fn retain(
        &mut self,
        cx: &mut Context,
        layout: &Layout,
        list: usize,
        mut keep: impl FnMut(&[Row], usize, Row) -> bool,
    ) {
        let (mut copy, mut rows) = (Vec::new(), Vec::new());
        for mut chunk in self.take_chunks(list) {
            cx.check_interrupts();
            copy.clear();
            copy.extend_from_slice(&chunk.words_mut()[HEADER_WORDS..]);
            // Whatever does not fit the chunk being filled fits the chunk that it came from.
            let mut emptied = Some(chunk.emptied());
            // SAFETY: `copy` has the chunk's rows, and is left alone until the next chunk.
            unsafe { Block::private(&copy).take(layout, usize::MAX, &mut rows) };
            for (index, &row) in rows.iter().enumerate() {
                // SAFETY: as above.
                let size = unsafe { layout.size(row) };
                if self.cursors[list].room < size {
                    self.continue_in(list, emptied.take().expect("a chunk holds its own rows"));
                }
                if keep(&rows, index, self.cursors[list].next) {
                    // SAFETY: the cursor has room, and the row is in `copy`.
                    unsafe { self.cursors[list].push(row, size) };
                }
            }
            if let Some(chunk) = emptied {
                self.pool.give_back(chunk);
            }
            self.drop_empty_chunk(list);
        }
    }

    fn drop_empty_chunk(&mut self, list: usize) {
        if self.cursors[list].rows == 0
            && let Some(empty) = self.lists[list].chunks.pop()
        {
            self.pool.give_back(empty);
            self.cursors[list] = self.lists[list].chunks.last().map_or(CLOSED, Cursor::at_end_of);
        }
    }
}
