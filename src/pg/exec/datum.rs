//! PostgreSQL's values as the engine's columns.

use pgrx::pg_sys::{self, Datum, Oid, varlena};
use pgrx::varlena::{varatt_is_1b_e, varatt_is_4b_c, vardata_any, varsize_any, varsize_any_exhdr, vartag_external};
use winnow_engine::host::Sieve;
use winnow_engine::{Batch, Column, Field, copy_bytes};

use crate::pg::sys;
use crate::pg::unguarded;

#[derive(Clone, Copy, PartialEq)]
pub struct Type {
    /// As `typlen`: -1 for a varlena, -2 for a C string.
    pub len: i16,
    pub by_value: bool,
}

impl Type {
    pub fn of(oid: Oid) -> Self {
        let mut this = Self { len: 0, by_value: false };
        // SAFETY: this only reads the catalog.
        unsafe { sys::get_typlenbyval(oid, &mut this.len, &mut this.by_value) };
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
                unguarded::toast_raw_datum_size(value.into())
            } else {
                column.lens[row] as usize
            }
        }
    }

    /// Puts a value in a column. One that is passed by reference is not copied.
    ///
    /// # Safety
    /// The datum must be of this type, and the caller under a guard.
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
                        value = unguarded::detoast_external_attr(value);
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

/// A column of a child plan that the node reads.
#[derive(Clone, Copy)]
pub struct Wanted {
    /// Its position in the plan's output, and in the batch.
    pub source: usize,
    pub target: usize,
    pub kind: Type,
    /// It will be detoasted, so its full size counts.
    pub is_key: bool,
}

/// A batch that is being filled.
pub struct Sink<'a> {
    pub batch: &'a mut Batch,
    pub arena: &'a mut Arena,
    /// For values that are flattened on their way in.
    pub scratch: pg_sys::MemoryContext,
    pub limit: usize,
    pub bytes_left: usize,
    /// Return once there is a row, rather than search long for more.
    pub is_eager: bool,
    pub sieve: Option<&'a mut dyn Sieve>,
    /// The rows that the sieve has rejected.
    pub sifted: usize,
    /// A scan's qual may hide rows, which the sieve's counts must not betray.
    pub has_hidden_rows: bool,
}

/// A batch ends once this many times its size have been rejected, so that the join can see whether it is finished.
const MOST_SIFTED_BATCHES: usize = 16;

impl Sink<'_> {
    pub fn room(&self) -> usize {
        if self.bytes_left == 0 || self.sifted >= MOST_SIFTED_BATCHES * self.limit {
            0
        } else {
            self.limit - self.batch.len
        }
    }

    /// Takes in up to `count` rows that have been put after the end of the batch, and copies
    /// their values. It takes fewer, but at least one, if they are large. Returns how many.
    ///
    /// # Safety
    /// The rows must hold live values of the wanted types, and the caller be under a guard.
    pub unsafe fn accept(&mut self, wanted: &[Wanted], count: usize) -> usize {
        let start = self.batch.len;
        // SAFETY: the caller vouches for the values.
        unsafe {
            let count = self.admit(wanted, count);
            for column in wanted.iter().filter(|column| !column.kind.by_value) {
                self.arena.adopt(&mut self.batch.columns[column.target], start..start + count, column.kind);
            }
            count
        }
    }

    /// Like `accept`, without the copies.
    ///
    /// # Safety
    /// As for `accept`, and the values must last as long as the batch.
    pub unsafe fn admit(&mut self, wanted: &[Wanted], mut count: usize) -> usize {
        let start = self.batch.len;
        for column in wanted.iter().filter(|column| !column.kind.by_value) {
            let values = &self.batch.columns[column.target];
            let mut bytes: usize = values.lens[start..start + count].iter().map(|&len| len as usize).sum();
            // SAFETY: the caller vouches for the values, and a NULL has no address.
            let may_grow = |&word: &u64| word != 0 && unsafe { is_toasted(word as *const varlena) };
            let will_grow =
                column.is_key && column.kind.len == -1 && values.words[start..start + count].iter().any(may_grow);
            if bytes < self.bytes_left && !will_grow {
                self.bytes_left -= bytes;
                continue;
            }
            bytes = 0;
            for row in start..start + count {
                // SAFETY: the caller vouches for the value.
                bytes += if column.is_key {
                    unsafe { column.kind.full_size(values, row) }
                } else {
                    values.lens[row] as usize
                };
                if bytes >= self.bytes_left {
                    count = row + 1 - start;
                    break;
                }
            }
            self.bytes_left = self.bytes_left.saturating_sub(bytes);
        }
        self.batch.len += count;
        count
    }
}
