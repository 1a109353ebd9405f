//! The engine's groups as columns of the scan tuple.

use pgrx::pg_sys;
use winnow_engine::rows::{Batch, Column, Decimal};

use super::layout::Origin;
use super::operations::Values;
use crate::expr::datum::Arena;
use crate::expr::keys::restore;
use crate::expr::numeric;
use crate::pg::error::guard;
use crate::pg::executor::Function;

pub struct Returned {
    /// Each with room for values that the engine does not have in this form.
    columns: Vec<(Origin, Column)>,
    arena: Arena,
}

impl Returned {
    pub fn new(origins: &[Origin]) -> Self {
        Self { columns: origins.iter().map(|&origin| (origin, Column::default())).collect(), arena: Arena::default() }
    }

    pub fn free_buffers(&mut self) {
        self.arena = Arena::default();
        self.columns.iter_mut().for_each(|(_, own)| *own = Column::default());
    }

    /// # Safety
    /// The groups must be live, and have the columns of the layout.
    pub unsafe fn load(&mut self, groups: &Batch, values: &mut Values) {
        let (len, arena) = (groups.len, &mut self.arena);
        let words = |column: usize| &groups.columns[column].words[..len];
        arena.reset();
        for (origin, own) in self.columns.iter_mut().filter(|(origin, _)| !matches!(origin, Origin::Column(_))) {
            if own.words.len() < len {
                *own = Column::new(len.next_power_of_two());
            }
            own.clear_nulls();
            match *origin {
                Origin::Column(_) => {}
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
    }

    /// `groups` are those that were last loaded.
    pub fn column<'c>(&'c self, index: usize, groups: &'c Batch) -> &'c Column {
        match self.columns[index] {
            (Origin::Column(column), _) => &groups.columns[column],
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
    let total = unsafe { values.total([rest, None], sum, count) };
    let copy = arena.allocate(total.len());
    copy.copy_from_slice(total);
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
