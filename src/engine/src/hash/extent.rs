//! The keys that a perfect hash table covers, and where the cell of each lies.

use crate::rows::{Batch, as_run, select};
use crate::runtime::SharedWord;

pub const MAX_AXES: usize = 4;

/// The values of one key column, from `low` to `high`.
#[derive(Clone, Copy, PartialEq)]
struct Axis {
    low: i64,
    high: i64,
}

impl Axis {
    const EMPTY: Axis = Axis { low: i64::MAX, high: i64::MIN };

    fn len(self) -> u64 {
        if self.low > self.high { 0 } else { self.high.abs_diff(self.low).saturating_add(1) }
    }

    fn union(self, other: Axis) -> Axis {
        Axis { low: self.low.min(other.low), high: self.high.max(other.high) }
    }
}

/// The union of the extents that participants have announced, as the bounds of each axis. All zeros is empty.
#[repr(transparent)]
pub struct SharedExtent([[SharedWord; 2]; MAX_AXES]);

/// Cells follow one another along the first axis, whose lines are whole words. A cell is known by its first bit.
#[derive(Clone, Copy, PartialEq)]
pub struct Extent {
    axes: [Axis; MAX_AXES],
    count: usize,
    pub cell_bits: u64,
}

impl Extent {
    pub fn empty(axes: usize, cell_bits: u64) -> Self {
        Self { axes: [Axis::EMPTY; MAX_AXES], count: axes, cell_bits }.aligned()
    }

    fn axes(&self) -> &[Axis] {
        &self.axes[..self.count]
    }

    fn map(mut self, change: impl Fn(usize, Axis) -> Axis) -> Self {
        self.axes[..self.count].iter_mut().enumerate().for_each(|(index, axis)| *axis = change(index, *axis));
        self.aligned()
    }

    fn aligned(mut self) -> Self {
        let within_word = (64 / self.cell_bits).saturating_sub(1) as i64;
        self.axes[0] = Axis { low: self.axes[0].low & !within_word, high: self.axes[0].high | within_word };
        self
    }

    /// An extent that is too large to count has more words than any budget.
    pub fn words(&self) -> usize {
        (self.axes().iter().fold(self.cell_bits, |bits, axis| bits.saturating_mul(axis.len())) / 64) as usize
    }

    pub fn union(self, other: Self) -> Self {
        self.map(|index, axis| axis.union(other.axes[index]))
    }

    pub fn overlap(self, other: Self) -> Self {
        let overlap = |a: Axis, b: Axis| Axis { low: a.low.max(b.low), high: a.high.min(b.high) };
        self.map(|index, axis| overlap(axis, other.axes[index]))
    }

    pub fn contains(self, other: Self) -> bool {
        self.union(other) == self
    }

    /// The extent of the rows' keys, which are in `columns` and not NULL.
    pub fn around(self, batch: &Batch, columns: &[usize], rows: &[u32]) -> Self {
        let run = as_run(rows);
        self.map(|index, _| {
            let words = batch.columns[columns[index]].words.as_slice();
            let widen = |axis: Axis, word: u64| axis.union(Axis { low: word as i64, high: word as i64 });
            match run.clone() {
                Some(run) => words[run].iter().copied().fold(Axis::EMPTY, widen),
                None => rows.iter().map(|&row| words[row as usize]).fold(Axis::EMPTY, widen),
            }
        })
    }

    /// Covers `other` too, and on each side where that takes more, a further `1 / share` of the length.
    pub fn stretched(self, other: Self, share: u64) -> Self {
        self.union(other).map(|index, axis| {
            let (old, extra) = (self.axes[index], axis.len() / share);
            Axis {
                low: axis.low.saturating_sub_unsigned(if axis.low < old.low { extra } else { 0 }),
                high: axis.high.saturating_add_unsigned(if axis.high > old.high { extra } else { 0 }),
            }
        })
    }

    /// Widens the shared extent to cover this one. Bounds are encoded so that a larger word is always a wider axis.
    pub fn announce(&self, shared: &SharedExtent) {
        for (axis, [low, high]) in self.axes().iter().zip(&shared.0) {
            low.raise_to(i64::MAX.abs_diff(axis.low));
            high.raise_to(axis.high.abs_diff(i64::MIN));
        }
    }

    pub fn announced(self, shared: &SharedExtent) -> Self {
        self.map(|index, _| {
            let [low, high] = &shared.0[index];
            Axis { low: i64::MAX.wrapping_sub_unsigned(low.get()), high: i64::MIN.wrapping_add_unsigned(high.get()) }
        })
    }

    /// Each axis with the bits from one of its values to the next.
    fn strides(&self) -> impl Iterator<Item = (Axis, u64)> {
        self.axes().iter().scan(self.cell_bits, |bits, &axis| Some((axis, std::mem::replace(bits, *bits * axis.len()))))
    }

    /// The cell of a key that is covered.
    pub fn cell_of(&self, key: impl IntoIterator<Item = i64>) -> u64 {
        self.strides().zip(key).map(|((axis, stride), value)| value.abs_diff(axis.low) * stride).sum()
    }

    /// Finds the cells of the rows' keys, which are in `columns` and not NULL. Keys that have none are left out.
    pub fn locate(&self, batch: &Batch, columns: &[usize], rows: &[u32], cells: &mut Vec<u64>) {
        const OUTSIDE: u64 = 1 << 63;
        cells.clear();
        cells.resize(rows.len(), 0);
        let run = as_run(rows);
        for ((axis, stride), &column) in self.strides().zip(columns) {
            let (words, len) = (batch.columns[column].words.as_slice(), axis.len());
            let advance = |(cell, word): (&mut u64, u64)| {
                let step = word.wrapping_sub(axis.low as u64);
                *cell =
                    std::hint::select_unpredictable(step < len, cell.wrapping_add(step.wrapping_mul(stride)), OUTSIDE);
            };
            match run.clone() {
                Some(run) => cells.iter_mut().zip(words[run].iter().copied()).for_each(advance),
                None => cells.iter_mut().zip(rows.iter().map(|&row| words[row as usize])).for_each(advance),
            }
        }
        if cells.iter().fold(0, |any, cell| any | cell) >= OUTSIDE {
            select(cells, |cell| cell < OUTSIDE);
        }
    }

    /// Makes the batch the cells' keys, in those of `columns` that it has storage for.
    pub fn write_keys(&self, cells: &[u64], batch: &mut Batch, columns: &[usize]) {
        batch.len = cells.len();
        for ((axis, stride), &column) in self.strides().zip(columns) {
            let column = &mut batch.columns[column];
            column.clear_nulls();
            for (word, &cell) in column.words.iter_mut().zip(cells) {
                *word = (axis.low as u64).wrapping_add(cell / stride % axis.len());
            }
        }
    }

    /// For each line of this extent, its words in two extents that contain it.
    pub fn lines(self, outers: [Self; 2]) -> impl Iterator<Item = [std::ops::Range<usize>; 2]> {
        let len = (self.axes[0].len() * self.cell_bits / 64) as usize;
        (0..self.words()).step_by(len.max(1)).map(move |word| {
            outers.map(|outer| {
                let step = |axis: Axis, stride: u64| (64 * word as u64 / stride % axis.len()) as i64;
                let start = outer.cell_of(self.strides().map(|(axis, stride)| axis.low + step(axis, stride))) / 64;
                start as usize..start as usize + len
            })
        })
    }
}
