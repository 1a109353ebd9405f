//! The server's `Bitmapset`, which mostly holds range table indexes.

use std::marker::PhantomData;

use pgrx::pg_sys::Bitmapset;

use super::sys;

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
        self.is_null() || self.is_subset(Self::EMPTY)
    }

    pub fn is_subset(self, of: Relids) -> bool {
        sys::bms_is_subset(self, of)
    }

    pub fn overlaps(self, other: Relids) -> bool {
        sys::bms_overlap(self, other)
    }

    pub fn contains(self, member: i32) -> bool {
        sys::bms_is_member(member, self)
    }

    /// In ascending order.
    pub fn members(self) -> Vec<i32> {
        // SAFETY: -1 starts the search.
        let after = |&member: &i32| Some(unsafe { sys::bms_next_member(self, member) }).filter(|&next| next >= 0);
        std::iter::successors(after(&-1), after).collect()
    }
}
