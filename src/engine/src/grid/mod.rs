//! The counts of a set operation in an array, for keys of a few integers that turn out to be dense.
//!
//! A cell has what a group's count words would have, cut to the bits in use. Each participant counts
//! its build rows in a private grid, and these are merged. A key must not be counted both there and in
//! a partition. So once all have read their rows, either every key with no NULL goes to the grid, or none does.

mod extent;

pub use extent::{Extent, MOST_AXES};

use crate::batch::{Batch, select};
use crate::env::Env;
use crate::key::prefetch;
use crate::kind::Side;
use crate::row::Row;

/// A hashed row and its share of the directory take about this many words, so a grid may too.
const WORDS_PER_ROW: usize = 4;
const ALWAYS_SMALL_WORDS: usize = 512;
const PREFETCH_DISTANCE: usize = 32;

fn is_worth(words: usize, rows: usize) -> bool {
    words <= (WORDS_PER_ROW * rows).max(ALWAYS_SMALL_WORDS)
}

/// Whether there may yet be room for the team's grid.
fn fits(env: &Env, extent: Extent) -> bool {
    let (budget, beside) = (&env.plan.budget, env.shared().beside_grid.get() as usize);
    extent.words() <= budget.dense().min(budget.room.saturating_sub(beside)) && !env.has_spilled()
}

/// The extent of the team's grid, if it has one. For use after the Scatter phase.
/// From then on the answer changes only if the Size phase fails, which turns every grid into rows.
pub fn agreed(env: &Env) -> Option<Extent> {
    let shared = env.shared();
    let extent = Extent::empty(env.plan, env.plan.cell_bits?).announced(shared);
    let rows_each = shared.build_rows.get().checked_div(shared.grid_builders.get())? as usize;
    (fits(env, extent) && is_worth(extent.words(), rows_each)).then_some(extent)
}

/// Moves to `complete` the rows that have no NULL key.
pub fn split_complete(batch: &Batch, columns: &[usize], rows: &mut Vec<u32>, complete: &mut Vec<u32>) {
    let columns = || columns.iter().map(|&column| &batch.columns[column]).filter(|column| column.has_nulls);
    complete.clear();
    complete.append(rows);
    if columns().next().is_some() {
        let has_null = |row: u32| columns().any(|column| column.nulls[row as usize]);
        rows.extend_from_slice(complete);
        select(rows, has_null);
        select(complete, |row| !has_null(row));
    }
}

pub struct GridBuilder {
    pub extent: Extent,
    pub words: Vec<u64>,
    /// Of all keys offered.
    pub observed: Extent,
    pub offered: usize,
    complete: Vec<u32>,
    cells: Vec<u64>,
}

impl GridBuilder {
    pub fn new(env: &Env) -> Option<Self> {
        let extent = Extent::empty(env.plan, env.plan.cell_bits?);
        Some(Self { extent, words: Vec::new(), observed: extent, offered: 0, complete: Vec::new(), cells: Vec::new() })
    }

    /// Takes the batch's keys if they fit, and leaves the other rows. It may grow by `spare` words.
    /// False if the team will have no grid.
    pub fn absorb(&mut self, env: &mut Env, batch: &Batch, rows: &mut Vec<u32>, spare: usize) -> bool {
        let (columns, most) = (&env.plan.spec.sides[Side::Build as usize].keys, env.plan.budget.dense());
        split_complete(batch, columns, rows, &mut self.complete);
        let around = self.extent.around(batch, columns, &self.complete);
        self.observed = self.observed.union(around);
        self.offered += self.complete.len();
        let goes_on = fits(env, self.observed);
        if goes_on && !self.extent.contains(around) && is_worth(self.observed.words(), self.offered) {
            // Growing by a share of the size keeps the copying linear.
            let shares = if self.words.is_empty() { [64, 64] } else { [2, 8] };
            let mut wider = shares.into_iter().map(|share| self.extent.stretched(self.observed, share));
            if let Some(extent) = wider.find(|extent| extent.words() <= most.min(spare)) {
                self.move_to(env, extent, self.extent);
            }
        }
        if self.extent.contains(around) {
            self.extent.locate(batch, columns, &self.complete, &mut self.cells);
            let (words, counts) = (self.words.as_mut_slice(), env.plan.spec.kind.counts());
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

    /// Ends the Scatter phase. The participant has `committed` words, this grid among them.
    pub fn announce(&self, env: &Env, committed: usize) {
        let growth = if self.extent.contains(self.observed) { 0 } else { self.observed.words() };
        self.observed.announce(env.shared());
        env.shared().grid_builders.add(u64::from(self.offered > 0));
        env.shared().beside_grid.raise_to((committed + growth) as u64);
    }

    /// `kept` is within the old and the new extent, and has every cell in use.
    fn move_to(&mut self, env: &mut Env, extent: Extent, kept: Extent) {
        let mut words = vec![0; extent.words()];
        env.seat.hold(words.len());
        env.seat.let_go(self.words.len());
        for [from, to] in kept.lines([self.extent, extent]) {
            env.host.check_interrupts();
            words[to].copy_from_slice(&self.words[from]);
        }
        (self.extent, self.words) = (extent, words);
    }

    /// Makes room for every key that was offered.
    pub fn cover_observed(&mut self, env: &mut Env) {
        if !self.extent.contains(self.observed) {
            self.move_to(env, self.observed, self.extent.overlap(self.observed));
        }
    }

    /// Counts copies of a key that is covered.
    pub fn add(&mut self, counts: bool, key: impl Iterator<Item = i64>, copies: u64) {
        add(&mut self.words, counts, self.extent.cell_of(key), copies);
    }

    pub fn grid(&self) -> Grid {
        Grid { extent: self.extent, start: Row::within(&self.words) }
    }
}

#[inline]
fn add(words: &mut [u64], counts: bool, cell: u64, copies: u64) {
    let word = &mut words[(cell / 64) as usize];
    *word = if counts { *word + copies } else { *word | 1 << (cell % 64) };
}

/// The words must outlive it.
#[derive(Clone, Copy)]
pub struct Grid {
    pub extent: Extent,
    pub start: Row,
}

impl Grid {
    /// A cell's first word, and its first bit in that word.
    #[inline]
    pub fn place(&self, cell: u64) -> (Row, u64) {
        (self.start.skip((cell / 64) as usize), 1 << (cell % 64))
    }

    /// The cells that begin in these words and whose build count is not zero. Nobody may be writing.
    pub fn cells_in_use(self, words: std::ops::Range<usize>) -> impl Iterator<Item = u64> {
        let bits = self.extent.cell_bits;
        let step = bits.div_ceil(64) as usize;
        let first_bits = u64::MAX / (u64::MAX >> 64u64.saturating_sub(bits));
        (words.start.next_multiple_of(step)..words.end.min(self.extent.words())).step_by(step).flat_map(move |index| {
            let word = self.start.word(index);
            let mut left = if bits < 64 { word & first_bits } else { u64::from(word != 0) };
            std::iter::from_fn(move || {
                let bit = std::num::NonZero::new(left)?.trailing_zeros();
                left &= left - 1;
                Some(64 * index as u64 + u64::from(bit))
            })
        })
    }
}
