//! Comparing a column of strings or numerics with constants, with no function call for each row.

use std::cmp::Ordering;

use pgrx::pg_sys::{self, Const, Oid, varlena};
use winnow_engine::rows::Column;

use super::datum::{contents, is_toasted, without_padding};
use super::numeric;
use crate::pg::{Pg, sys};

/// A longer list is left to PostgreSQL, which hashes it.
const MAX_ELEMENTS: usize = 8;

pub enum Comparison {
    /// Whether the value is one of these strings must be as `wanted`.
    OneOf { strings: Vec<Vec<u8>>, is_padded: bool, wanted: bool },
    /// `accepted` says whether less, equal and greater pass.
    Numeric { constant: Vec<u8>, accepted: [bool; 3] },
}

impl Comparison {
    /// For `=` or `<>` on text or char.
    ///
    /// # Safety
    /// The constants must be live values of the function's argument type.
    pub unsafe fn strings(function: Oid, collation: Oid, constants: &[u64]) -> Option<Self> {
        let (is_padded, wanted) = match function.to_u32() {
            pg_sys::F_TEXTEQ => (false, true),
            pg_sys::F_TEXTNE => (false, false),
            pg_sys::F_BPCHAREQ => (true, true),
            pg_sys::F_BPCHARNE => (true, false),
            _ => return None,
        };
        if collation == pg_sys::InvalidOid || !sys::get_collation_isdeterministic(collation) {
            return None;
        }
        let copy = |bytes: &[u8]| if is_padded { without_padding(bytes) } else { bytes }.to_vec();
        // SAFETY: the function takes strings.
        let strings = constants.iter().map(|&word| unsafe { with_contents(word, copy) }).collect();
        Some(Self::OneOf { strings, is_padded, wanted })
    }

    /// # Safety
    /// The constant must be a live numeric.
    pub unsafe fn numeric(constant: u64, accepted: [bool; 3]) -> Self {
        // SAFETY: the caller vouches for it.
        Self::Numeric { constant: unsafe { with_contents(constant, <[u8]>::to_vec) }, accepted }
    }

    /// Clears the flag of each row that fails.
    ///
    /// # Safety
    /// Each row whose flag is set must hold a live value of the compared type.
    pub unsafe fn apply(&self, column: &Column, passed: &mut [bool]) {
        /// # Safety
        /// As for `apply`.
        #[inline(always)]
        unsafe fn each(column: &Column, passed: &mut [bool], test: impl Fn(&[u8]) -> bool) {
            for (passed, &word) in passed.iter_mut().zip(&column.words).filter(|(passed, _)| **passed) {
                // SAFETY: the column has live values of the type that the comparison was made for.
                *passed = unsafe { with_contents(word, &test) };
            }
        }
        // SAFETY: the caller vouches for the values.
        unsafe {
            match self {
                // As in stock, a large value is not fetched if its length settles the matter.
                Self::OneOf { strings, is_padded: false, wanted } if has_toasted(column, passed) => {
                    for (passed, &word) in passed.iter_mut().zip(&column.words).filter(|(passed, _)| **passed) {
                        let size = sys::toast_raw_datum_size(word.into()) - pg_sys::VARHDRSZ;
                        let equals =
                            |string: &Vec<u8>| string.len() == size && with_contents(word, |value| value == string);
                        *passed = strings.iter().any(equals) == *wanted;
                    }
                }
                Self::OneOf { strings, is_padded, wanted } => each(column, passed, |value| {
                    let equals = |string: &Vec<u8>| {
                        value.split_at_checked(string.len()).is_some_and(|(start, rest)| {
                            start.iter().eq(string) && rest.iter().all(|&byte| *is_padded && byte == b' ')
                        })
                    };
                    strings.iter().any(equals) == *wanted
                }),
                Self::Numeric { constant, accepted: [less, equal, greater] } => {
                    let constant = numeric::Parts::of(constant);
                    each(column, passed, |value| match numeric::Parts::of(value).compare(&constant) {
                        Ordering::Less => *less,
                        Ordering::Equal => *equal,
                        Ordering::Greater => *greater,
                    })
                }
            }
        }
    }
}

/// # Safety
/// The rows that have passed must be live varlenas.
unsafe fn has_toasted(column: &Column, passed: &[bool]) -> bool {
    // SAFETY: the caller vouches for it.
    passed.iter().zip(&column.words).any(|(&passed, &word)| passed && unsafe { is_toasted(word as *const varlena) })
}

/// The elements of a short array constant with no NULLs.
pub fn elements(array: Pg<Const>) -> Option<Vec<u64>> {
    if array.constisnull() || sys::get_element_type(sys::getBaseType(array.consttype())) == pg_sys::InvalidOid {
        return None;
    }
    let (mut len, mut by_value, mut alignment) = (0, false, 0);
    let (mut values, mut nulls, mut count) = (std::ptr::null_mut(), std::ptr::null_mut(), 0);
    // SAFETY: the constant is an array, and the elements live as long as the current memory context.
    unsafe {
        let array: *mut pg_sys::ArrayType = sys::pg_detoast_datum(array.constvalue().cast_mut_ptr()).cast();
        let (size, kind) = (sys::ArrayGetNItems((*array).ndim, array.add(1).cast()) as usize, (*array).elemtype);
        if !(1..=MAX_ELEMENTS).contains(&size) || sys::array_contains_nulls(array) {
            return None;
        }
        sys::get_typlenbyvalalign(kind, &mut len, &mut by_value, &mut alignment);
        sys::deconstruct_array(array, kind, len.into(), by_value, alignment, &mut values, &mut nulls, &mut count);
        Some((0..size).map(|index| (*values.add(index)).value() as u64).collect())
    }
}

/// # Safety
/// The word must be the address of a live varlena.
#[inline(always)]
unsafe fn with_contents<T>(word: u64, read: impl FnOnce(&[u8]) -> T) -> T {
    // SAFETY: the caller vouches for the value, and the copy is ours.
    unsafe {
        if !is_toasted(word as *const varlena) {
            return read(contents(word));
        }
        let copy = sys::detoast_attr(word as *mut varlena);
        let result = read(contents(copy as u64));
        sys::pfree(copy.cast());
        crate::pg::error::check_interrupts();
        result
    }
}
