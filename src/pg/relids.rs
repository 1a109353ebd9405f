//! The server's `Bitmapset`, which mostly holds range table indexes.

use std::marker::PhantomData;

use pgrx::pg_sys::{Bitmapset, bitmapword};

use super::sys;

const WORD_BITS: u32 = bitmapword::BITS;

#[derive(Clone, Copy)]
pub struct Relids<'a>(*mut Bitmapset, PhantomData<&'a ()>);

handles! {
    ['a] Relids<'a> = *mut Bitmapset, Relids::raw, |set| Self(set, PhantomData);
}

impl Relids<'_> {
    pub const EMPTY: Self = Self(std::ptr::null_mut(), PhantomData);

    pub fn raw(self) -> *mut Bitmapset {
        self.0
    }

    /// On 15 a set that is not null can be empty too.
    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    pub fn is_empty(self) -> bool {
        self.words().all(|word| word == 0)
    }

    pub fn is_subset(self, of: Relids) -> bool {
        sys::bms_is_subset(self, of)
    }

    pub fn overlaps(self, other: Relids) -> bool {
        sys::bms_overlap(self, other)
    }

    #[inline]
    pub fn contains(self, member: i32) -> bool {
        let word = u32::try_from(member).ok().and_then(|member| self.words().nth((member / WORD_BITS) as usize));
        word.is_some_and(|word| word >> (member as u32 % WORD_BITS) & 1 != 0)
    }

    /// In ascending order.
    pub fn members(self) -> Vec<i32> {
        let in_word = |(index, word): (u32, bitmapword)| {
            let rests = std::iter::successors(Some(word), |rest| Some(rest & rest.wrapping_sub(1)));
            rests.take_while(|&rest| rest != 0).map(move |rest| (index * WORD_BITS + rest.trailing_zeros()) as i32)
        };
        (0..).zip(self.words()).flat_map(in_word).collect()
    }

    #[inline]
    fn words(self) -> impl Iterator<Item = bitmapword> {
        let set = self.0;
        // SAFETY: a set has `nwords` words.
        unsafe {
            let len = if set.is_null() { 0 } else { (*set).nwords as usize };
            (0..len).map(move |index| *(&raw const (*set).words).cast::<bitmapword>().add(index))
        }
    }
}
