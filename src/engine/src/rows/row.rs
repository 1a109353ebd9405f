//! Positions in packed rows: within this process, and in a form that all participants share.

use super::copy::{copy_bytes, copy_ends};
use crate::runtime::AtomicU64;

/// A position in packed rows.
///
/// Like a raw pointer, it is safe to make and to move, and unsafe to read or write through. It does not leave the
/// crate. State words are accessed as atomics while they are shared. All others are written by one participant,
/// before the barrier that publishes them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd)]
pub struct Row(*mut u64);

impl Row {
    pub const NONE: Row = Row(std::ptr::null_mut());

    pub fn at(start: *mut u64) -> Row {
        Row(start)
    }

    /// For rows that will only be read.
    pub fn within(words: &[u64]) -> Row {
        Row(words.as_ptr().cast_mut())
    }

    #[inline]
    pub fn skip(self, words: usize) -> Row {
        Row(self.0.wrapping_add(words))
    }

    #[inline]
    pub fn words_since(self, start: Row) -> usize {
        (self.0 as usize - start.0 as usize) / 8
    }

    #[inline]
    pub fn address(self) -> u64 {
        self.0 as u64
    }

    #[inline]
    pub fn pointer(self) -> *mut u64 {
        self.0
    }

    /// # Safety
    /// The word must be allocated and initialised, and nobody may be writing it.
    #[inline]
    pub unsafe fn word(self, index: usize) -> u64 {
        // SAFETY: the caller vouches for it.
        unsafe { *self.0.add(index) }
    }

    /// # Safety
    /// The word must be allocated and writable, and nobody else may be using it.
    #[inline]
    pub unsafe fn set(self, index: usize, value: u64) {
        // SAFETY: the caller vouches for it.
        unsafe { *self.0.add(index) = value }
    }

    /// # Safety
    /// As for both [`Row::word`] and [`Row::set`].
    #[inline]
    pub unsafe fn or(self, index: usize, bits: u64) {
        // SAFETY: the caller vouches for it.
        unsafe {
            self.set(index, self.word(index) | bits);
        }
    }

    /// # Safety
    /// As for [`Row::word`], for each of the words and for all of `'a`.
    #[inline]
    pub unsafe fn words<'a>(self, len: usize) -> &'a [u64] {
        // SAFETY: the caller vouches for it.
        unsafe { std::slice::from_raw_parts(self.0, len) }
    }

    /// # Safety
    /// As for [`Row::set`], for each of the words and for all of `'a`.
    #[inline]
    pub unsafe fn words_mut<'a>(self, len: usize) -> &'a mut [u64] {
        // SAFETY: the caller vouches for it.
        unsafe { std::slice::from_raw_parts_mut(self.0, len) }
    }

    /// # Safety
    /// For all of `'a`, the words must be allocated and initialised, and any access that races with ours atomic.
    #[inline]
    pub unsafe fn atomics<'a>(self, len: usize) -> &'a [AtomicU64] {
        // SAFETY: the caller vouches for it.
        unsafe { std::slice::from_raw_parts(self.0.cast(), len) }
    }

    /// # Safety
    /// As for [`Row::atomics`].
    #[inline]
    pub unsafe fn state<'a>(self, index: usize) -> &'a AtomicU64 {
        // SAFETY: the caller vouches for it.
        unsafe { &self.skip(index).atomics(1)[0] }
    }

    /// # Safety
    /// As for [`Row::words_mut`], for the words that the bytes will take.
    #[inline]
    pub unsafe fn fill(self, bytes: &[u8]) {
        // SAFETY: the caller vouches for it.
        copy_bytes(
            &mut bytemuck::cast_slice_mut(unsafe { self.words_mut(bytes.len().div_ceil(8)) })[..bytes.len()],
            bytes,
        );
    }

    /// Narrow rows are the usual case, and a call to `memcpy` would cost more than the copy.
    ///
    /// # Safety
    /// As for [`Row::words_mut`] here and [`Row::words`] at `source`. The two must not overlap.
    #[inline(always)]
    pub unsafe fn copy_from(self, source: Row, len: usize) {
        // SAFETY: the caller vouches for it.
        unsafe {
            match len {
                1 => self.words_mut(1).copy_from_slice(source.words(1)),
                2 => self.words_mut(2).copy_from_slice(source.words(2)),
                3 => self.words_mut(3).copy_from_slice(source.words(3)),
                4..=8 => copy_ends::<_, 4>(self.words_mut(len), source.words(len)),
                9..=16 => copy_ends::<_, 8>(self.words_mut(len), source.words(len)),
                _ => self.words_mut(len).copy_from_slice(source.words(len)),
            }
        }
    }
}

/// Where a row is, in a form that holds in every participant: a slab and a word in it.
#[derive(Clone, Copy, PartialEq, Eq, Default)]
pub struct Address(pub u64);

impl Address {
    /// No row starts a slab.
    pub const NONE: Address = Address(0);

    #[inline]
    pub fn new(slab: u16, word: u32) -> Self {
        Address(u64::from(slab) << 32 | u64::from(word))
    }

    #[inline]
    pub fn skip(self, words: usize) -> Self {
        Address(self.0 + words as u64)
    }

    #[inline]
    pub fn resolve(self, slabs: &[*mut u64]) -> Row {
        Row::at(slabs[(self.0 >> 32) as usize]).skip(self.0 as u32 as usize)
    }
}
