//! One participant's rows, divided by hash into partitions that are in memory or on disk.

use crate::batch::select;
use crate::bloom::FilterBuilder;
use crate::env::Env;
use crate::file;
use crate::key::{partition_of, prefetch};
use crate::pool::{Chunk, Pool};
use crate::row::{Block, Layout, Row};
use crate::spill::{Chain, HEADER_WORDS};

const PREFETCH_WORDS: usize = 12;

#[derive(Clone, Copy)]
struct Cursor {
    next: Row,
    room: usize,
    rows: usize,
}

const CLOSED: Cursor = Cursor { next: Row::NONE, room: 0, rows: 0 };

#[derive(Default)]
struct List {
    /// The cursor writes to the last.
    chunks: Vec<Chunk>,
    /// The size of all the chunks that it has had in memory.
    taken_words: usize,
    chain: Chain,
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
    /// If there is one, it gets the key of every row that goes to disk.
    pub filter: Option<FilterBuilder>,
    rows: Vec<Row>,
    hashes: Vec<u64>,
}

impl Partitions {
    pub fn new(count: usize, resident: usize, pool: Pool) -> Self {
        Self {
            cursors: vec![CLOSED; count + 1],
            lists: (0..=count).map(|_| List::default()).collect(),
            pool,
            resident,
            input: 0,
            filter: None,
            rows: Vec::new(),
            hashes: Vec::new(),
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
    pub fn scatter(&mut self, env: &mut Env, layout: &Layout, rows: &[Row], hashes: &[u64], level: u32) -> usize {
        let count = self.count();
        let lists = hashes.iter().map(|&hash| partition_of(hash, level, count));
        let added = match layout.fixed_size() {
            Some(1) => self.add(env, rows, lists, |_| 1),
            Some(2) => self.add(env, rows, lists, |_| 2),
            Some(3) => self.add(env, rows, lists, |_| 3),
            _ => self.add(env, rows, lists, |row| layout.size(row)),
        };
        if let Some(filter) = &mut self.filter {
            // Keys in memory only add false positives, so a few are not worth sorting out.
            if self.resident <= count / 8 {
                filter.insert(&hashes[..added]);
            } else {
                self.hashes.clear();
                self.hashes.extend_from_slice(&hashes[..added]);
                select(&mut self.hashes, |hash| partition_of(hash, level, count) >= self.resident);
                filter.insert(&self.hashes);
            }
        }
        added
    }

    /// Like `scatter`, for the extra list.
    pub fn set_aside(&mut self, env: &mut Env, layout: &Layout, rows: &[Row]) -> usize {
        self.add(env, rows, std::iter::repeat(self.count()), |row| layout.size(row))
    }

    #[inline]
    fn add(
        &mut self,
        env: &mut Env,
        rows: &[Row],
        lists: impl Iterator<Item = usize>,
        size_of: impl Fn(Row) -> usize,
    ) -> usize {
        for (index, (&row, list)) in rows.iter().zip(lists).enumerate() {
            let size = size_of(row);
            if self.cursors[list].room < size {
                if !self.is_resident(list) && HEADER_WORDS + size > env.plan.budget.block {
                    self.write_large_row(env, list, row.words(size));
                    continue;
                }
                if !self.open_chunk(env, list, size) {
                    return index;
                }
            }
            self.push(list, row, size);
        }
        rows.len()
    }

    #[inline(always)]
    fn push(&mut self, list: usize, row: Row, size: usize) {
        let cursor = &mut self.cursors[list];
        let copy = cursor.next;
        *cursor = Cursor { next: copy.skip(size), room: cursor.room - size, rows: cursor.rows + 1 };
        // There are too many lists for the processor to follow by itself.
        prefetch(copy.skip(size + PREFETCH_WORDS).pointer());
        copy.copy_from(row, size);
    }

    #[cold]
    fn open_chunk(&mut self, env: &mut Env, list: usize, size: usize) -> bool {
        let chunk = if self.is_resident(list) {
            let taken = &mut self.lists[list].taken_words;
            self.pool.take_next(env, size, *taken).inspect(|chunk| *taken += chunk.capacity)
        } else {
            self.write_out(env, list);
            Some(self.pool.take_buffer(env))
        };
        chunk.map(|chunk| self.continue_in(list, chunk)).is_some()
    }

    fn continue_in(&mut self, list: usize, chunk: Chunk) {
        self.note_progress(list);
        self.cursors[list] =
            Cursor { next: chunk.start.skip(chunk.used), room: chunk.capacity - chunk.used, rows: chunk.rows };
        self.lists[list].chunks.push(chunk);
    }

    /// Brings the list's last chunk up to date with its cursor.
    fn note_progress(&mut self, list: usize) {
        if let Some(chunk) = self.lists[list].chunks.last_mut() {
            chunk.used = chunk.capacity - self.cursors[list].room;
            chunk.rows = self.cursors[list].rows;
        }
    }

    pub fn chunks(&mut self, list: usize) -> &[Chunk] {
        self.note_progress(list);
        &self.lists[list].chunks
    }

    pub fn rows_in_memory(&mut self, list: usize) -> usize {
        self.chunks(list).iter().map(|chunk| chunk.rows).sum()
    }

    pub fn chain(&self, list: usize) -> Chain {
        self.lists[list].chain
    }

    fn take_chunks(&mut self, list: usize) -> Vec<Chunk> {
        self.note_progress(list);
        self.cursors[list] = CLOSED;
        std::mem::take(&mut self.lists[list].chunks)
    }

    #[cold]
    fn write_large_row(&mut self, env: &mut Env, list: usize, row: &[u64]) {
        let mut block = [&[0; HEADER_WORDS], row].concat();
        self.lists[list].chain.append(env, &mut block, 1, self.input);
    }

    fn write_out(&mut self, env: &mut Env, list: usize) {
        for chunk in self.take_chunks(list) {
            env.host.check_interrupts();
            self.lists[list].chain.append(env, chunk.start.words_mut(chunk.used), chunk.rows, self.input);
            self.pool.give_back(chunk);
        }
    }

    /// Moves the partitions from `resident` on to disk.
    pub fn evict_to(&mut self, env: &mut Env, layout: &Layout, resident: usize) {
        let before = self.resident;
        self.resident = resident.min(before);
        for list in self.resident..before {
            self.add_to_filter(env, layout, list);
            self.write_out(env, list);
        }
        if self.resident < before && before == self.count() {
            self.write_out(env, before);
        }
    }

    fn add_to_filter(&mut self, env: &Env, layout: &Layout, list: usize) {
        self.note_progress(list);
        let Some(filter) = &mut self.filter else { return };
        for mut block in self.lists[list].chunks.iter().map(Chunk::block) {
            while block.take(layout, env.plan.budget.batch_rows, &mut self.rows) {
                env.plan.hasher.keys(&layout.key, &self.rows, layout.state, &mut self.hashes);
                filter.insert(&self.hashes);
            }
        }
    }

    /// Empties the write buffers of the lists on disk.
    pub fn flush(&mut self, env: &mut Env) {
        for list in 0..self.lists.len() {
            if !self.is_resident(list) {
                self.write_out(env, list);
            }
        }
        file::flush(env);
    }

    /// Rewrites a list in memory. `keep` gets a chunk's rows, the index of each in turn, and its place if it is kept.
    pub fn retain(
        &mut self,
        env: &mut Env,
        layout: &Layout,
        list: usize,
        mut keep: impl FnMut(&[Row], usize, Row) -> bool,
    ) {
        let (mut copy, mut rows) = (Vec::new(), Vec::new());
        for chunk in self.take_chunks(list) {
            env.host.check_interrupts();
            copy.clear();
            copy.extend_from_slice(chunk.block().start.words(chunk.block().words));
            // Whatever does not fit the chunk being filled fits the chunk that it came from.
            let mut emptied = Some(Chunk::over(chunk.start, chunk.address, chunk.capacity));
            Block::private(&copy).take(layout, usize::MAX, &mut rows);
            for (index, &row) in rows.iter().enumerate() {
                let size = layout.size(row);
                if self.cursors[list].room < size {
                    self.continue_in(list, emptied.take().expect("a chunk holds its own rows"));
                }
                if keep(&rows, index, self.cursors[list].next) {
                    self.push(list, row, size);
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
            self.cursors[list] = self.lists[list].chunks.last().map_or(CLOSED, |last| Cursor {
                next: last.start.skip(last.used),
                room: last.capacity - last.used,
                rows: last.rows,
            });
        }
    }
}
