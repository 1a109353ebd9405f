//! The engine's groups as columns of the scan tuple.

use std::ops::Range;

use pgrx::pg_sys;
use winnow_engine::rows::{Batch, Column, Decimal};

use super::layout::Origin;
use super::operations::Values;
use super::spread::Moments;
use crate::expr::datum::Arena;
use crate::expr::keys::restore;
use crate::expr::{numeric, strings};
use crate::pg::error::guard;
use crate::pg::executor::Function;

pub struct Returned {
    /// Each with room for values that the engine does not have in this form.
    columns: Vec<(Origin, Column)>,
    arena: Arena,
    /// The engine's groups that have not been loaded, because the strings of those before them were large.
    postponed: Range<usize>,
    /// The loaded groups, unless they are the engine's first.
    window: Option<Batch>,
}

impl Returned {
    pub fn new(origins: &[Origin]) -> Self {
        let columns = origins.iter().map(|origin| (origin.clone(), Column::default())).collect();
        Self { columns, arena: Arena::default(), postponed: 0..0, window: None }
    }

    /// An aggregate is still finished, since that can fail.
    pub fn do_without(&mut self, index: usize) {
        if let (origin @ Origin::String(_), _) = &mut self.columns[index] {
            *origin = Origin::Unread;
        }
    }

    pub fn free_buffers(&mut self) {
        self.arena = Arena::default();
        self.columns.iter_mut().for_each(|(_, own)| *own = Column::default());
    }

    pub fn has_postponed(&self) -> bool {
        !self.postponed.is_empty()
    }

    pub fn forget(&mut self) {
        (self.postponed, self.window) = (0..0, None);
    }

    /// How many of these groups have strings of about `max_bytes` in all.
    ///
    /// # Safety
    /// As for `load`.
    unsafe fn fitting(&self, groups: &Batch, rows: Range<usize>, max_bytes: usize) -> usize {
        self.columns.iter().fold(rows.len(), |count, (origin, _)| {
            let (&Origin::String(key), mut bytes) = (origin, 0) else { return count };
            let Column { words, lens, .. } = &groups.columns[key];
            let keys = words[rows.start..][..count].iter().zip(&lens[rows.start..]).filter(|&(_, &len)| len > 0);
            // SAFETY: the caller vouches for the groups.
            let size =
                |(&word, &len)| strings::full_len(unsafe { std::slice::from_raw_parts(word as *const u8, len as _) });
            let overflows = |key| {
                bytes += size(key);
                bytes >= max_bytes
            };
            keys.map(overflows).position(|overflows| overflows).map_or(count, |last| last + 1)
        })
    }

    /// Takes the postponed groups, or else those of a new batch, as far as they fit. Returns how many.
    ///
    /// # Safety
    /// The groups must be live, and have the columns of the layout. They must be the last ones, if any are postponed.
    pub unsafe fn load(&mut self, groups: &Batch, values: &mut Values, max_bytes: usize) -> usize {
        let start = if self.has_postponed() { self.postponed.start } else { 0 };
        // SAFETY: the caller vouches for it.
        let len = unsafe { self.fitting(groups, start..groups.len, max_bytes) };
        self.postponed = start + len..groups.len;
        self.window = (start > 0).then(|| {
            let (mut window, rows) =
                (Batch::new(groups.columns.len(), [], 0), Vec::from_iter((start as u32..).take(len)));
            for (to, from) in window.columns.iter_mut().zip(&groups.columns).filter(|(_, from)| from.is_used()) {
                *to = Column::new(len);
                to.gather(from, &rows, true);
            }
            window
        });
        let (groups, arena) = (self.window.as_ref().unwrap_or(groups), &mut self.arena);
        let words = |column: usize| &groups.columns[column].words[..len];
        arena.reset();
        for (origin, own) in self.columns.iter_mut().filter(|(origin, _)| !matches!(origin, Origin::Column(_))) {
            if own.words.len() < len {
                *own = Column::new(len.next_power_of_two());
            }
            own.clear_nulls();
            match *origin {
                Origin::Column(_) => {}
                Origin::Unread => own.fill_nulls(len),
                // SAFETY: the caller vouches for the groups.
                Origin::String(key) => unsafe { restore(&groups.columns[key], None, len, own, arena) },
                Origin::Word { value, count } => {
                    own.words[..len].copy_from_slice(words(value));
                    (0..len).filter(|&row| words(count)[row] == 0).for_each(|row| own.set_null(row));
                }
                Origin::IntegerAverage { sum, count } => {
                    for (row, (&sum, &count)) in words(sum).iter().zip(words(count)).enumerate() {
                        let sum = if count == 0 { Decimal::NONE } else { Decimal::of_integer(sum as i64) };
                        // SAFETY: there is no numeric.
                        unsafe { put_numeric((sum, None), Some(count), values, (own, row), arena) };
                    }
                }
                Origin::Decimal { sum, has_rest, count } => {
                    for (row, (&low, &high)) in words(sum).iter().zip(words(sum + 1)).enumerate() {
                        let rest = has_rest.then(|| words(sum + 2)[row]).filter(|&word| word != 0);
                        let (sum, count) =
                            ((Decimal::from_words([low, high]), rest), count.map(|count| words(count)[row]));
                        // SAFETY: the caller vouches for the groups.
                        unsafe { put_numeric(sum, count, values, (own, row), arena) };
                    }
                }
                Origin::OfSet { set, ref results } => {
                    own.words.iter_mut().zip(words(set)).for_each(|(to, &set)| *to = results[set as usize]);
                }
                Origin::Spread { spread, count, sum, squares } => {
                    for row in 0..len {
                        let squares = Decimal::from_words([words(squares)[row], words(squares + 1)[row]]);
                        let moments = Moments::new(words(count)[row], words(sum)[row], squares);
                        match spread.exactly(&moments) {
                            Some(Decimal::NONE) => own.set_null(row),
                            Some(value) => numeric::put(value, own, row, arena),
                            None => put_copy(values.finish(spread, &moments), (own, row), arena),
                        }
                    }
                }
                Origin::Float { sum, count, not_finite, is_single, is_average } => {
                    for (row, (&word, &count)) in words(sum).iter().zip(words(count)).enumerate() {
                        let sum = if is_single { f32::from_bits(word as u32).into() } else { f64::from_bits(word) };
                        if !sum.is_finite() && words(not_finite)[row] == 0 {
                            report_overflow();
                        }
                        // Stock's sum for an average starts from zero, and its plain sum from the first value.
                        own.words[row] = if is_average { ((sum + 0.0) / count as f64).to_bits() } else { word };
                        if is_single {
                            own.words[row] = word as i32 as u64;
                        }
                        if count == 0 {
                            own.set_null(row);
                        }
                    }
                }
            }
        }
        len
    }

    /// `groups` are those that were last loaded.
    pub fn column<'c>(&'c self, index: usize, groups: &'c Batch) -> &'c Column {
        match self.columns[index] {
            (Origin::Column(column), _) => &self.window.as_ref().unwrap_or(groups).columns[column],
            (_, ref own) => own,
        }
    }
}

/// Makes a row the sum of a decimal and a numeric, over a count if there is one. It is NULL if both are absent.
///
/// # Safety
/// The numeric must be live.
#[inline]
unsafe fn put_numeric(
    (sum, rest): (Decimal, Option<u64>),
    count: Option<u64>,
    values: &mut Values,
    (column, row): (&mut Column, usize),
    arena: &mut Arena,
) {
    if sum == Decimal::NONE && rest.is_none() {
        return column.set_null(row);
    }
    let exact = rest.is_none().then(|| count.map_or(Some(sum), |count| sum.over(Decimal::of_integer(count as i64))));
    if let Some(value) = exact.flatten() {
        return numeric::put(value, column, row, arena);
    }
    // SAFETY: the caller vouches for it.
    put_copy(unsafe { values.total([rest, None], sum, count) }, (column, row), arena);
}

fn put_copy(value: &[u8], (column, row): (&mut Column, usize), arena: &mut Arena) {
    let copy = arena.allocate(value.len());
    copy.copy_from_slice(value);
    (column.words[row], column.lens[row]) = (copy.as_ptr() as u64, copy.len() as u32);
}

/// Has PostgreSQL raise its own error for a sum of finite floats that is not finite.
#[cold]
fn report_overflow() {
    let (kind, greatest) = (pg_sys::FLOAT8OID, f64::MAX.to_bits());
    // SAFETY: the function takes two doubles.
    unsafe {
        let mut add = Function::new(pg_sys::F_FLOAT8PL.into(), &[kind; 2], kind, pg_sys::InvalidOid);
        guard(|guard| add.call(guard, [greatest; 2]));
    }
}
