//! The server's lists.

use std::marker::PhantomData;
use std::ptr::null_mut;

use pgrx::pg_sys::{self, ListCell, Node, NodeTag, Oid};

use super::handle::{Handle, IsNode, Pg, Slot, Tree};
use super::sys;

/// A list of pointers to `T`. Each access goes through its header, so it may grow while it is read.
pub struct List<'a, T>(*mut pg_sys::List, PhantomData<Pg<'a, T>>);

impl<T> Clone for List<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for List<'_, T> {}

impl<'a, T> List<'a, T> {
    pub const NIL: Self = Self(null_mut(), PhantomData);

    /// # Safety
    /// The pointer must be null, or lead to a list of `T` that is well-formed for all of `'a`.
    pub unsafe fn new(list: *mut pg_sys::List) -> Self {
        Self(list, PhantomData)
    }

    pub fn raw(self) -> *mut pg_sys::List {
        self.0
    }

    pub fn is_empty(self) -> bool {
        self.0.is_null()
    }

    pub fn len(self) -> usize {
        // SAFETY: see `new`.
        if self.is_empty() { 0 } else { unsafe { (*self.0).length as usize } }
    }

    fn cell(self, index: usize) -> Option<*mut ListCell> {
        // SAFETY: a list has `length` elements.
        (index < self.len()).then(|| unsafe { (*self.0).elements.add(index) })
    }

    /// `None` past the end, and for a null entry.
    pub fn get(self, index: usize) -> Option<Pg<'a, T>> {
        // SAFETY: see `new`.
        unsafe { Pg::maybe((*self.cell(index)?).ptr_value.cast()) }
    }

    pub fn first(self) -> Option<Pg<'a, T>> {
        self.get(0)
    }

    /// The entry with this number, counted from 1 as a range table index is.
    pub fn numbered(self, number: impl TryInto<usize>) -> Option<Pg<'a, T>> {
        self.get(number.try_into().ok()?.checked_sub(1)?)
    }

    /// For a list that may have null entries.
    pub fn entries(self) -> impl DoubleEndedIterator<Item = Option<Pg<'a, T>>> + ExactSizeIterator + Clone {
        (0..self.len()).map(move |index| self.get(index))
    }

    pub fn iter(self) -> impl DoubleEndedIterator<Item = Pg<'a, T>> + ExactSizeIterator + Clone {
        self.entries().map(|entry| entry.expect("a list without null entries"))
    }

    /// The entries, if there are exactly `N`.
    pub fn exactly<const N: usize>(self) -> Option<[Pg<'a, T>; N]> {
        (self.len() == N).then(|| std::array::from_fn(|index| self.get(index).expect("a list without null entries")))
    }

    /// # Safety
    /// The list is changed in place, so its owner must stay well-formed, and no [`Slot`] of it be in use.
    pub unsafe fn append(self, item: impl Into<Option<Pg<'a, T>>>) -> Self {
        // SAFETY: the caller vouches for it.
        unsafe { Self::new(sys::lappend(self.0, item.into().map_or(null_mut(), Pg::raw).cast())) }
    }
}

impl<'a, T: IsNode> List<'a, T> {
    pub fn slots(self) -> impl DoubleEndedIterator<Item = Slot<'a>> {
        // SAFETY: the cells hold nodes.
        (0..self.len()).filter_map(move |index| Some(unsafe { Slot::at(&raw mut (*self.cell(index)?).ptr_value) }))
    }

    pub fn deep_copy(self) -> Self {
        self.tree().map_or(self, |list| Self(list.deep_copy().raw().cast(), PhantomData))
    }
}

impl<'a> List<'a, Node> {
    /// For a tree that can only be a list of nodes. Any other panics.
    pub fn of(tree: impl Tree<'a>) -> Self {
        tree.tree().map_or(Self::NIL, |list| {
            assert!(list.tag() == NodeTag::T_List);
            Self(list.raw().cast(), PhantomData)
        })
    }
}

impl<'a, T: IsNode> Tree<'a> for List<'a, T> {
    fn tree(self) -> Option<Pg<'a, Node>> {
        // SAFETY: a list is a node.
        unsafe { Pg::maybe(self.0.cast()) }
    }
}

impl<'a, T> FromIterator<Pg<'a, T>> for List<'a, T> {
    fn from_iter<I: IntoIterator<Item = Pg<'a, T>>>(items: I) -> Self {
        // SAFETY: the list is new.
        items.into_iter().fold(Self::NIL, |list, item| unsafe { list.append(item) })
    }
}

handles! {
    ['a, T] List<'a, T> = *mut pg_sys::List, List::raw, List::new;
}

/// A list of values is copied to a vector, and back.
macro_rules! value_lists {
    ($($kind:ty: $field:ident, $append:ident;)*) => {$(
        impl Handle for Vec<$kind> {
            type Raw = *mut pg_sys::List;

            fn raw(self) -> Self::Raw {
                // SAFETY: the list is new.
                self.into_iter().fold(null_mut(), |list, value| unsafe { sys::$append(list, value) })
            }

            unsafe fn from_raw(list: Self::Raw) -> Self {
                let list = List::<()>(list, PhantomData);
                // SAFETY: the caller vouches that the list holds such values.
                (0..list.len()).filter_map(|index| Some(unsafe { (*list.cell(index)?).$field })).collect()
            }
        }
    )*};
}

impl Pg<'_, pg_sys::Node> {
    /// The values of a list of integers.
    pub fn integers(self) -> Vec<i32> {
        assert!(self.tag() == pg_sys::NodeTag::T_IntList);
        // SAFETY: the tag says so.
        unsafe { Handle::from_raw(self.raw().cast::<pg_sys::List>()) }
    }
}

value_lists! {
    Oid: oid_value, lappend_oid;
    i32: int_value, lappend_int;
}
