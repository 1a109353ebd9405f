//! Lists of rows that one participant writes and reads back.

use super::scan::Scan;
use super::spill::{Chain, HEADER_WORDS};
use crate::rows::{Block, Layout, Row};
use crate::runtime::{Context, Reservation};

/// A private list of rows. It stays in memory up to an allowance, and the rest goes to disk.
#[derive(Default)]
pub struct Spool {
    allowance: usize,
    /// Where it writes next, if not at the end of the file.
    offset: Option<u64>,
    full: Vec<Vec<u64>>,
    /// For the blocks in `full`.
    reservation: Reservation,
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

    /// A spool of rows that are already on disk, in so many blocks.
    pub(super) fn on_disk(chain: Chain, blocks: usize) -> Self {
        Self { chain, rows: chain.rows, words: chain.words - (blocks * HEADER_WORDS) as u64, ..Self::default() }
    }

    /// # Safety
    /// The rows must be live rows of the layout.
    pub unsafe fn extend(&mut self, cx: &mut Context, layout: &Layout, rows: impl IntoIterator<Item = Row>) {
        for row in rows {
            // SAFETY: the caller vouches for it.
            let words = unsafe { row.words(layout.size(row)) };
            self.make_room(cx, words.len());
            self.push(words, 1);
        }
    }

    /// Like `extend`, but with one copy for many rows.
    ///
    /// # Safety
    /// The rows must be live rows of the layout that lie end to end.
    pub unsafe fn extend_adjacent(&mut self, cx: &mut Context, layout: &Layout, mut rows: &[Row]) {
        let Some(size) = layout.fixed_size() else {
            // SAFETY: the caller vouches for it.
            return unsafe { self.extend(cx, layout, rows.iter().copied()) };
        };
        while let Some(first) = rows.first() {
            self.make_room(cx, size);
            let count = rows.len().min((self.open.capacity() - self.open.len()) / size);
            // SAFETY: at least `count` rows follow one another from here.
            self.push(unsafe { first.words(count * size) }, count);
            rows = &rows[count..];
        }
    }

    fn make_room(&mut self, cx: &mut Context, size: usize) {
        if self.open.len() + size > self.open.capacity() {
            self.close_block(cx);
            self.open.reserve(cx.budget.block.max(HEADER_WORDS + size));
            self.open.resize(HEADER_WORDS, 0);
        }
    }

    fn push(&mut self, words: &[u64], rows: usize) {
        self.open.extend_from_slice(words);
        self.open_rows += rows;
        self.rows += rows as u64;
        self.words += words.len() as u64;
    }

    fn close_block(&mut self, cx: &mut Context) {
        let rows = std::mem::take(&mut self.open_rows);
        if rows > 0 && self.reservation.words() + self.open.capacity() <= self.allowance {
            self.reservation.merge(cx.reserve(self.open.capacity()));
            self.full.push(std::mem::take(&mut self.open));
        } else if rows > 0 {
            match &mut self.offset {
                Some(offset) => *offset = self.chain.write_at(cx, *offset, &mut self.open, rows, 0),
                None => self.chain.append(cx, &mut self.open, rows, 0),
            }
        }
        self.open.clear();
    }

    /// The scan's rows are live until the spool is changed or dropped.
    pub fn scan(&self) -> Scan {
        let blocks = self.full.iter().chain([&self.open]).filter(|block| block.len() > HEADER_WORDS);
        Scan::new(blocks.map(|block| Block::private(&block[HEADER_WORDS..])).collect(), vec![self.chain])
    }

    /// Frees the write buffer. With no allowance, the chain that this returns has every row.
    pub fn seal(&mut self, cx: &mut Context) -> Chain {
        self.close_block(cx);
        self.open = Vec::new();
        self.chain
    }
}

/// Two stretches of the file that take turns to hold a shrinking list, which is rewritten in each of many passes.
#[derive(Default)]
pub struct Rewrites(Option<[u64; 2]>);

impl Rewrites {
    /// A spool for at most `words` of rows, no more than in any earlier call. It overwrites the one before the last.
    pub fn next(&mut self, cx: &mut Context, words: u64, allowance: usize) -> Spool {
        let starts = self.0.get_or_insert_with(|| {
            // A block is closed only when the next row does not fit, so blocks are on average at least half full.
            let blocks = 2 * words / (cx.budget.block - HEADER_WORDS) as u64 + 2;
            let (start, size) = (cx.participant.file.end, words + blocks * HEADER_WORDS as u64);
            cx.participant.file.end += 2 * size;
            [start + size, start]
        });
        starts.reverse();
        Spool { offset: Some(starts[0]), ..Spool::new(allowance) }
    }
}
