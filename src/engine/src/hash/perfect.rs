//! A perfect hash table: an array with a cell of counts for each key, when keys are a few integers in narrow ranges.
//!
//! A cell has what a group's count words would have, cut to the bits in use. Each participant counts
//! its rows in a private table, and these are merged. A key must not be counted both there and in
//! a partition. So once all have read their rows, either every key with no NULL goes to the table, or none does.

use super::extent::Extent;
use crate::rows::{Batch, Row, prefetch, split_off};
use crate::runtime::{Context, ReservedWords};

/// A hashed row and its share of the directory take about this many words, so a perfect hash table may too.
const WORDS_PER_ROW: usize = 4;
const ALWAYS_SMALL_WORDS: usize = 512;
const PREFETCH_DISTANCE: usize = 32;

pub fn is_worth(words: usize, rows: usize) -> bool {
    words <= (WORDS_PER_ROW * rows).max(ALWAYS_SMALL_WORDS)
}

/// Moves to `complete` the rows that have no NULL key.
pub fn split_complete(batch: &Batch, columns: &[usize], rows: &mut Vec<u32>, complete: &mut Vec<u32>) {
    let columns = || columns.iter().map(|&column| &batch.columns[column]).filter(|column| column.has_nulls);
    complete.clear();
    complete.append(rows);
    if columns().next().is_some() {
        split_off(complete, rows, |row| columns().any(|column| column.nulls[row as usize]));
    }
}

pub struct PerfectHashBuilder {
    pub extent: Extent,
    pub words: ReservedWords,
    /// Of all keys offered.
    pub observed: Extent,
    pub offered: usize,
    /// A cell starts with a count of its rows, and not just a bit for whether it has any.
    counts: bool,
    complete: Vec<u32>,
    cells: Vec<u64>,
}

impl PerfectHashBuilder {
    pub fn new(empty: Extent, counts: bool) -> Self {
        let (words, complete, cells) = Default::default();
        Self { extent: empty, words, observed: empty, offered: 0, counts, complete, cells }
    }

    /// Takes the keys in `columns` if they fit, and leaves the other rows. It may grow by `spare` words.
    /// False if the keys so far span more than `limit` words, or if `limit` is `None`.
    /// The caller should then hash them.
    pub fn absorb(
        &mut self,
        cx: &mut Context,
        batch: &Batch,
        columns: &[usize],
        rows: &mut Vec<u32>,
        spare: usize,
        limit: Option<usize>,
    ) -> bool {
        let max = cx.budget.direct_mapped();
        split_complete(batch, columns, rows, &mut self.complete);
        let around = self.extent.around(batch, columns, &self.complete);
        self.observed = self.observed.union(around);
        self.offered += self.complete.len();
        let goes_on = limit.is_some_and(|limit| self.observed.words() <= limit);
        if goes_on && !self.extent.contains(around) && is_worth(self.observed.words(), self.offered) {
            // Growing by a share of the size keeps the copying linear.
            let shares = if self.words.is_empty() { [64, 64] } else { [2, 8] };
            let mut wider = shares.into_iter().map(|share| self.extent.stretched(self.observed, share));
            if let Some(extent) = wider.find(|extent| extent.words() <= max.min(spare)) {
                self.move_to(cx, extent, self.extent);
            }
        }
        if self.extent.contains(around) {
            self.extent.locate(batch, columns, &self.complete, &mut self.cells);
            let (words, counts) = (&mut *self.words, self.counts);
            for (index, &cell) in self.cells.iter().enumerate() {
                if let Some(&ahead) = self.cells.get(index + PREFETCH_DISTANCE) {
                    prefetch(words.as_ptr().wrapping_add((ahead / 64) as usize));
                }
                add(words, counts, cell, 1);
            }
        } else {
            rows.append(&mut self.complete);
        }
        goes_on
    }

    /// `kept` is within the old and the new extent, and has every cell in use.
    fn move_to(&mut self, cx: &mut Context, extent: Extent, kept: Extent) {
        let mut words = cx.zeroed(extent.words());
        for [from, to] in kept.lines([self.extent, extent]) {
            cx.check_interrupts();
            words[to].copy_from_slice(&self.words[from]);
        }
        (self.extent, self.words) = (extent, words);
    }

    /// Makes room for every key that was offered.
    pub fn cover_observed(&mut self, cx: &mut Context) {
        if !self.extent.contains(self.observed) {
            self.move_to(cx, self.observed, self.extent.overlap(self.observed));
        }
    }

    /// Counts copies of a key that is covered.
    pub fn add(&mut self, key: impl Iterator<Item = i64>, copies: u64) {
        add(&mut self.words, self.counts, self.extent.cell_of(key), copies);
    }

    pub fn view(&self) -> PerfectHash {
        PerfectHash { extent: self.extent, start: Row::within(&self.words) }
    }
}

#[inline]
fn add(words: &mut [u64], counts: bool, cell: u64, copies: u64) {
    let word = &mut words[(cell / 64) as usize];
    *word = if counts { *word + copies } else { *word | 1 << (cell % 64) };
}

/// Where a table is. It does not borrow the words.
#[derive(Clone, Copy)]
pub struct PerfectHash {
    pub extent: Extent,
    pub start: Row,
}

impl PerfectHash {
    /// A cell's first word, and its first bit in that word.
    #[inline]
    pub fn place(&self, cell: u64) -> (Row, u64) {
        (self.start.skip((cell / 64) as usize), 1 << (cell % 64))
    }

    /// The cells that begin in these words and whose first count is not zero.
    ///
    /// # Safety
    /// While the iterator is in use, the extent's words must be allocated and nobody may be writing them.
    pub unsafe fn cells_in_use(self, words: std::ops::Range<usize>) -> impl Iterator<Item = u64> {
        let bits = self.extent.cell_bits;
        let step = bits.div_ceil(64) as usize;
        let first_bits = u64::MAX / (u64::MAX >> 64u64.saturating_sub(bits));
        (words.start.next_multiple_of(step)..words.end.min(self.extent.words())).step_by(step).flat_map(move |index| {
            // SAFETY: the index is within the extent.
            let word = unsafe { self.start.word(index) };
            let mut left = if bits < 64 { word & first_bits } else { u64::from(word != 0) };
            std::iter::from_fn(move || {
                let bit = std::num::NonZero::new(left)?.trailing_zeros();
                left &= left - 1;
                Some(64 * index as u64 + u64::from(bit))
            })
        })
    }
}
