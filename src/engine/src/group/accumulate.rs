//! Merging the columns of a batch into the states of groups, and making columns of those again.
//!
//! A state has a word for each column. A value that is held by address is a *cell*: its length above its place.

use std::cmp::Ordering;

use super::arena::Arena;
use super::spec::Accumulator;
use crate::rows::{Batch, Column, Decimal, Field, Row, value_bytes};

/// What the engine cannot do with values by itself. Each is a column's word, or `None` for a NULL.
pub trait Operations {
    /// The order of two values of a column that [`Accumulator::Best`] compares.
    ///
    /// # Safety
    /// Both must be live values of that column.
    unsafe fn compare(&mut self, column: usize, values: [Option<u64>; 2]) -> Ordering;

    /// For a column whose values, NULLs aside, `compare` orders as signed words: whether the greater comes first.
    fn word_order(&self, column: usize) -> Option<bool>;

    /// The sum of two values of the `rest` of an [`Accumulator::DecimalSum`], and a decimal.
    ///
    /// # Safety
    /// Both must be live values of such a column.
    unsafe fn add(&mut self, rests: [Option<u64>; 2], decimal: Decimal) -> &[u8];
}

/// Where the rows of a batch go.
pub struct Targets<'a> {
    pub states: &'a [Row],
    /// The state of the rows that have no group. It may be written, but its cells not followed.
    pub ignored: Row,
    /// The rows that began a group, in ascending order.
    pub created: &'a [u32],
    pub is_one_group: bool,
}

pub struct Cells<'a> {
    pub arena: &'a mut Arena,
    pub limit: usize,
    pub fields: &'a [Field],
}

impl Cells<'_> {
    fn address(&self, cell: u64) -> u64 {
        self.arena.at(cell as u32).address()
    }

    /// Returns the new cell. It takes the place of the old one, which is zero if there is none, where that has room.
    ///
    /// # Safety
    /// The old cell must be of this arena, and the bytes lie outside it.
    #[inline]
    unsafe fn store(&mut self, old: u64, bytes: &[u8]) -> u64 {
        let words = bytes.len().div_ceil(8);
        let (place, start) = match old != 0 && words <= (old >> 32).div_ceil(8) as usize {
            true => (old as u32, self.arena.at(old as u32)),
            false => self.arena.allocate(words.max(1), self.limit),
        };
        // SAFETY: the cell has these words.
        unsafe { start.fill(bytes) };
        (bytes.len() as u64) << 32 | u64::from(place)
    }
}

/// # Safety
/// Each state must have this word.
#[inline(always)]
unsafe fn fold(targets: &Targets, place: usize, column: &Column, merge: impl Fn(u64, u64) -> u64) {
    let words = &column.words[..targets.states.len()];
    // SAFETY: the caller vouches for it.
    unsafe {
        match targets.states.first() {
            Some(state) if targets.is_one_group => {
                state.set(place, words.iter().fold(state.word(place), |total, &word| merge(total, word)));
            }
            _ => targets.states.iter().zip(words).for_each(|(to, &word)| to.set(place, merge(to.word(place), word))),
        }
    }
}

/// # Safety
/// The states must have the accumulator's words from `place` on, with cells of this arena. The batch must be valid.
pub unsafe fn merge(
    accumulator: &Accumulator,
    place: usize,
    batch: &Batch,
    targets: &Targets,
    cells: &mut Cells,
    operations: &mut dyn Operations,
) {
    let single = |word: u64| f32::from_bits(word as u32);
    let columns = &batch.columns;
    // SAFETY: the caller vouches for it.
    unsafe {
        match *accumulator {
            Accumulator::Sum(column) => fold(targets, place, &columns[column], u64::wrapping_add),
            Accumulator::Least(column) => {
                fold(targets, place, &columns[column], |a, b| (a as i64).min(b as i64) as u64)
            }
            Accumulator::Greatest(column) => {
                fold(targets, place, &columns[column], |a, b| (a as i64).max(b as i64) as u64);
            }
            Accumulator::FloatSum(column) => {
                fold(targets, place, &columns[column], |a, b| (f64::from_bits(a) + f64::from_bits(b)).to_bits());
            }
            Accumulator::SingleFloatSum(column) => {
                fold(targets, place, &columns[column], |a, b| (single(a) + single(b)).to_bits().into());
            }
            Accumulator::DecimalSum { words, rest } => {
                let (words, rest) = (words.map(|column| &columns[column]), rest.map(|column| &columns[column]));
                add_decimals(place, words, rest, targets, cells, operations);
            }
            Accumulator::Best { ref columns, compared, later_wins_tie } => {
                Best { columns, place, batch }.merge(compared, later_wins_tie, targets, cells, operations);
            }
        }
    }
}

/// # Safety
/// As for [`merge`].
unsafe fn add_decimals(
    place: usize,
    [low, high]: [&Column; 2],
    rest: Option<&Column>,
    targets: &Targets,
    cells: &mut Cells,
    operations: &mut dyn Operations,
) {
    let mut add_to_rest = |state: Row, value: Option<u64>, decimal: Decimal| {
        if state != targets.ignored {
            assert!(rest.is_some(), "a sum with no rest cannot overflow");
            // SAFETY: the state has a cell after the decimal, and the sum is the caller's own copy.
            unsafe {
                let cell = state.word(place + 2);
                let sum = operations.add([(cell != 0).then(|| cells.address(cell)), value], decimal);
                state.set(place + 2, cells.store(cell, sum));
            }
        }
    };
    let values =
        low.words[..targets.states.len()].iter().zip(&high.words).map(|(&low, &high)| Decimal::from_words([low, high]));
    let one_sum = targets.is_one_group.then(|| values.clone().try_fold(Decimal::NONE, Decimal::plus)).flatten();
    let mut add_slowly = |state: Row, total: Decimal, value: Decimal| {
        total.plus(value).unwrap_or_else(|| {
            add_to_rest(state, None, total);
            value
        })
    };
    let add_slowly: &mut dyn FnMut(Row, Decimal, Decimal) -> Decimal = &mut add_slowly;
    // SAFETY: the caller vouches for the states.
    unsafe {
        match one_sum {
            Some(sum) => add_each(place, targets.states.iter().copied().zip([sum]), add_slowly),
            None => add_each(place, targets.states.iter().copied().zip(values), add_slowly),
        }
    }
    if let Some(rest) = rest.filter(|rest| rest.has_values(targets.states.len())) {
        // A NULL has no address.
        let present = targets.states.iter().zip(&rest.words).filter(|&(_, &word)| word != 0);
        present.for_each(|(&state, &word)| add_to_rest(state, Some(word), Decimal::NONE));
    }
}

/// `add_slowly` gets the sums that change their scale or overflow.
///
/// # Safety
/// Each state must have a decimal at this place.
#[inline(never)]
unsafe fn add_each(
    place: usize,
    rows: impl Iterator<Item = (Row, Decimal)>,
    add_slowly: &mut dyn FnMut(Row, Decimal, Decimal) -> Decimal,
) {
    for (state, value) in rows {
        // SAFETY: the caller vouches for it.
        unsafe {
            let total = Decimal::from_words([state.word(place), state.word(place + 1)]);
            let [low, high] = total.plus_alike(value).unwrap_or_else(|| add_slowly(state, total, value)).words();
            state.set(place, low);
            state.set(place + 1, high);
        }
    }
}

struct Best<'a> {
    columns: &'a [usize],
    place: usize,
    batch: &'a Batch,
}

/// The word of a state that says whether a column of `Best` is NULL, and the bit.
fn null_flag(place: usize, columns: usize, index: usize) -> (usize, u64) {
    (place + columns + index / 64, 1 << (index % 64))
}

impl Best<'_> {
    /// # Safety
    /// As for [`merge`].
    unsafe fn merge(
        &self,
        compared: usize,
        later_wins_tie: bool,
        targets: &Targets,
        cells: &mut Cells,
        operations: &mut dyn Operations,
    ) {
        let (states, all) = (targets.states, 0..self.columns.len());
        let mut winners = Vec::new();
        // SAFETY: the caller vouches for it. A group's first row is stored before any is compared with it.
        unsafe {
            all.clone().for_each(|index| self.keep(index, targets.created, states, cells));
            if compared == 0 || targets.created.len() == states.len() {
                return;
            }
            let rows = (0..).zip(states).filter(|&(_, &state)| state != targets.ignored);
            let (first, (flags, bit)) = (&self.batch.columns[self.columns[0]], null_flag(self.place, all.end, 0));
            let word_order = operations.word_order(self.columns[0]).filter(|_| !first.has_nulls);
            let flip = if word_order == Some(true) { !0 } else { 0 };
            winners.resize(states.len(), 0);
            let mut count = 0;
            for (row, &state) in rows {
                let (word, kept) = (first.words[row as usize], state.word(self.place));
                let wins = if word_order.is_some() && word != kept && state.word(flags) & bit == 0 {
                    let wins = ((word ^ flip) as i64) < (kept ^ flip) as i64;
                    state.set(self.place, std::hint::select_unpredictable(wins, word, kept));
                    if compared > 1 && wins {
                        (1..compared).for_each(|index| self.keep(index, &[row], states, cells));
                    }
                    wins
                } else {
                    self.contend(row, (compared, later_wins_tie), states, cells, operations)
                };
                winners[count] = row;
                count += usize::from(wins);
            }
            all.skip(compared).for_each(|index| self.keep(index, &winners[..count], states, cells));
        }
    }

    /// Whether a row comes before the one that its group has kept. If so, the group keeps its compared values.
    ///
    /// # Safety
    /// As for `kept`.
    #[inline(never)]
    unsafe fn contend(
        &self,
        row: u32,
        (compared, later_wins_tie): (usize, bool),
        states: &[Row],
        cells: &mut Cells,
        operations: &mut dyn Operations,
    ) -> bool {
        let at = row as usize;
        // SAFETY: the caller vouches for it.
        unsafe {
            let mut orders = self.columns[..compared].iter().enumerate().map(|(index, &column)| {
                let Column { words, nulls, .. } = &self.batch.columns[column];
                operations.compare(column, [(!nulls[at]).then(|| words[at]), self.kept(index, states[at], cells)])
            });
            let wins = orders.find(|order| order.is_ne()).map_or(later_wins_tie, Ordering::is_lt);
            (0..if wins { compared } else { 0 }).for_each(|index| self.keep(index, &[row], states, cells));
            wins
        }
    }

    /// # Safety
    /// As for [`merge`], and the state must have been given a row.
    #[inline(always)]
    unsafe fn kept(&self, index: usize, state: Row, cells: &Cells) -> Option<u64> {
        let (flags, bit) = null_flag(self.place, self.columns.len(), index);
        // SAFETY: the caller vouches for it.
        let word = unsafe { (state.word(flags) & bit == 0).then(|| state.word(self.place + index)) }?;
        Some(if matches!(cells.fields[self.columns[index]], Field::Word(_)) { word } else { cells.address(word) })
    }

    /// Stores one column of these rows in their groups, in their order.
    ///
    /// # Safety
    /// As for [`merge`].
    #[inline(always)]
    unsafe fn keep(&self, index: usize, rows: &[u32], states: &[Row], cells: &mut Cells) {
        let (values, field) = (&self.batch.columns[self.columns[index]], cells.fields[self.columns[index]]);
        let (place, (flags, bit)) = (self.place + index, null_flag(self.place, self.columns.len(), index));
        for row in rows.iter().map(|&row| row as usize) {
            let state = states[row];
            // SAFETY: the caller vouches for it. A NULL leaves the cell for the next value to use.
            unsafe {
                state.set(flags, state.word(flags) & !bit | if values.nulls[row] { bit } else { 0 });
                match field {
                    Field::Word(_) => state.set(place, values.words[row]),
                    _ if values.nulls[row] => {}
                    _ => state.set(place, cells.store(state.word(place), value_bytes(values, field, row))),
                }
            }
        }
    }
}

/// Fills the accumulator's columns from the states.
///
/// # Safety
/// The states must have the accumulator's words from `place` on, with cells of this arena.
pub unsafe fn unload(accumulator: &Accumulator, place: usize, states: &[Row], cells: &Cells, batch: &mut Batch) {
    use Accumulator::*;
    let mut fill = |column: usize, place: usize, is_null: Option<&dyn Fn(Row) -> bool>| {
        let values = &mut batch.columns[column];
        values.clear_nulls();
        // SAFETY: the caller vouches for it.
        values.words.iter_mut().zip(states).for_each(|(word, state)| *word = unsafe { state.word(place) });
        let Some(is_null) = is_null else { return };
        for (row, &state) in states.iter().enumerate() {
            match (cells.fields[column], values.words[row]) {
                _ if is_null(state) => values.set_null(row),
                (Field::Word(_), _) => {}
                (_, cell) => (values.words[row], values.lens[row]) = (cells.address(cell), (cell >> 32) as u32),
            }
        }
    };
    match *accumulator {
        Sum(column) | Least(column) | Greatest(column) | FloatSum(column) | SingleFloatSum(column) => {
            fill(column, place, None);
        }
        DecimalSum { words: [low, high], rest } => {
            fill(low, place, None);
            fill(high, place + 1, None);
            // SAFETY: the caller vouches for it.
            rest.into_iter()
                .for_each(|rest| fill(rest, place + 2, Some(&|state| unsafe { state.word(place + 2) } == 0)));
        }
        Best { ref columns, .. } => {
            for (index, &column) in columns.iter().enumerate() {
                let (flags, bit) = null_flag(place, columns.len(), index);
                // SAFETY: the caller vouches for it.
                fill(column, place + index, Some(&|state| unsafe { state.word(flags) } & bit != 0));
            }
        }
    }
}
