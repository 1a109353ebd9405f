//! PostgreSQL's values as the engine's columns.

use pgrx::pg_sys::{self, Datum, Oid, varlena};
use pgrx::varlena::{varatt_is_1b_e, varatt_is_4b_c, vardata_any, varsize_any, varsize_any_exhdr, vartag_external};
use winnow_engine::rows::{Column, Field, copy_bytes};

use crate::pg::sys;

#[derive(Clone, Copy, PartialEq)]
pub struct Type {
    /// As `typlen`: -1 for a varlena, -2 for a C string.
    pub len: i16,
    pub by_value: bool,
}

impl Type {
    pub fn of(oid: Oid) -> Self {
        let mut this = Self { len: 0, by_value: false };
        sys::get_typlenbyval(oid, &mut this.len, &mut this.by_value);
        this
    }

    pub fn field(self) -> Field {
        match self {
            Type { len, by_value: true } => Field::Word(len as u8),
            Type { len: 16, .. } => Field::Pair,
            _ => Field::Bytes,
        }
    }

    /// A value that is passed by value, sign-extended whatever made the datum.
    #[inline]
    pub fn word(self, datum: Datum) -> u64 {
        let unused = 64 - 8 * self.len as u32;
        (((datum.value() as u64) << unused) as i64 >> unused) as u64
    }

    /// The size of a value that is passed by reference, once it has been detoasted.
    ///
    /// # Safety
    /// The row must be NULL or hold a live value of this type.
    #[inline]
    pub unsafe fn full_size(self, column: &Column, row: usize) -> usize {
        let value = column.words[row] as *const varlena;
        // SAFETY: the caller vouches for it, and a NULL has no address.
        unsafe {
            if self.len == -1 && !value.is_null() && is_toasted(value) {
                sys::toast_raw_datum_size(value.into())
            } else {
                column.lens[row] as usize
            }
        }
    }

    /// Puts a value in a column. One that is passed by reference is not copied.
    ///
    /// # Safety
    /// The datum must be NULL or a live value of this type.
    #[inline]
    pub unsafe fn put(self, column: &mut Column, row: usize, datum: Datum, is_null: bool) {
        if is_null {
            return column.set_null(row);
        }
        if self.by_value {
            column.words[row] = self.word(datum);
            return;
        }
        let mut value = datum.cast_mut_ptr::<varlena>();
        // SAFETY: the caller vouches for the value.
        let len = unsafe {
            match self.len {
                -1 => {
                    // Expanded and indirect values point into this process's memory.
                    if varatt_is_1b_e(value)
                        && u32::from(vartag_external(value)) != pg_sys::vartag_external::VARTAG_ONDISK
                    {
                        value = sys::detoast_external_attr(value);
                    }
                    varsize_any(value)
                }
                -2 => std::ffi::CStr::from_ptr(value.cast()).count_bytes() + 1,
                len => len as usize,
            }
        };
        (column.words[row], column.lens[row]) = (value as u64, len as u32);
    }
}

/// # Safety
/// The value must be a varlena.
#[inline]
pub unsafe fn is_toasted(value: *const varlena) -> bool {
    // SAFETY: both tests read only the first byte.
    unsafe { varatt_is_1b_e(value) | varatt_is_4b_c(value) }
}

/// The bytes of a varlena that is not toasted.
///
/// # Safety
/// The word must be its address, and it must outlive the slice.
#[inline(always)]
pub unsafe fn contents<'a>(word: u64) -> &'a [u8] {
    let value = word as *const varlena;
    // SAFETY: the caller vouches for the value.
    unsafe { std::slice::from_raw_parts(vardata_any(value).cast(), varsize_any_exhdr(value)) }
}

#[inline]
pub fn without_padding(bytes: &[u8]) -> &[u8] {
    &bytes[..bytes.iter().rposition(|&byte| byte != b' ').map_or(0, |last| last + 1)]
}

const ARENA_BLOCK_WORDS: usize = 4096;

/// Memory for the values of one batch.
#[derive(Default)]
pub struct Arena {
    blocks: Vec<Vec<u64>>,
    /// The blocks in use, and the words used in the last of them.
    open: usize,
    used: usize,
}

impl Arena {
    pub fn reset(&mut self) {
        self.blocks.retain(|block| block.len() == ARENA_BLOCK_WORDS);
        (self.open, self.used) = (0, 0);
    }

    pub fn bytes(&self) -> usize {
        self.blocks.iter().map(|block| 8 * block.len()).sum()
    }

    /// The bytes are aligned to 8, and stay where they are until the next reset.
    #[inline]
    pub fn allocate(&mut self, len: usize) -> &mut [u8] {
        let words = len.div_ceil(8);
        if self.open == 0 || self.used + words > self.blocks[self.open - 1].len() {
            self.open_block(words);
        }
        let start = self.blocks[self.open - 1].as_mut_ptr().wrapping_add(self.used);
        self.used += words;
        // SAFETY: the block has these words, and nothing else refers to them.
        unsafe { std::slice::from_raw_parts_mut(start.cast(), len) }
    }

    /// Makes a row of a column a new varlena, and returns the place for its contents.
    #[inline]
    pub fn allocate_varlena(&mut self, len: usize, column: &mut Column, row: usize) -> &mut [u8] {
        let value = self.allocate(pg_sys::VARHDRSZ + len);
        // SAFETY: the value has room for a header.
        unsafe { pgrx::varlena::set_varsize_4b(value.as_mut_ptr().cast(), value.len() as i32) };
        (column.words[row], column.lens[row]) = (value.as_ptr() as u64, value.len() as u32);
        &mut value[pg_sys::VARHDRSZ..]
    }

    #[cold]
    fn open_block(&mut self, words: usize) {
        if self.blocks.get(self.open).is_none_or(|block| block.len() < words) {
            self.blocks.insert(self.open, vec![0; words.max(ARENA_BLOCK_WORDS)]);
        }
        (self.open, self.used) = (self.open + 1, 0);
    }

    /// Makes rows of a column point to copies of their values.
    ///
    /// # Safety
    /// The column must hold live values of this type, which is passed by reference.
    #[inline]
    pub unsafe fn adopt(&mut self, column: &mut Column, rows: std::ops::Range<usize>, kind: Type) {
        const TOGETHER: usize = 64;
        let Column { words, lens, .. } = column;
        for (words, lens) in words[rows.clone()].chunks_mut(TOGETHER).zip(lens[rows].chunks(TOGETHER)) {
            let size = |len: u32| if kind.len == 16 { 16 } else { len as usize };
            let mut space = self.allocate(lens.iter().map(|&len| size(len).next_multiple_of(8)).sum());
            // A NULL has no address.
            for (word, &len) in words.iter_mut().zip(lens).filter(|(word, _)| **word != 0) {
                let to;
                (to, space) = space.split_at_mut(size(len).next_multiple_of(8));
                // SAFETY: the caller vouches for the source.
                copy_bytes(&mut to[..size(len)], unsafe { std::slice::from_raw_parts(*word as *const u8, size(len)) });
                *word = to.as_ptr() as u64;
            }
        }
    }
}
