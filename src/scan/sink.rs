//! A batch that is being filled, within its limits of rows and bytes.

use std::ops::Range;

use pgrx::pg_sys::{ExprContext, varlena};
use winnow_engine::rows::{Batch, Column};

use super::filters::Filter;
use crate::expr::datum::{Arena, Type, is_toasted};
use crate::pg::Pg;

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
    /// Its per-tuple memory is for values that are flattened on their way in.
    pub scratch: Pg<'a, ExprContext>,
    pub limit: usize,
    pub bytes_left: usize,
    /// Return once there is a row, rather than search long for more.
    pub is_eager: bool,
    /// A source may leave out the rows that any of these rejects. A scan counts them in `rejected`.
    pub filters: Vec<Filter<'a>>,
    pub rejected: usize,
    /// The reader looks each key up anyway.
    pub tests_keys_again: bool,
    /// A scan's qual may hide rows, as a row security policy does. No filter may see those,
    /// since EXPLAIN ANALYZE shows its count.
    pub has_hidden_rows: bool,
    /// The reader is done with the batch before it next reads or rescans the source, so values may stay in that.
    pub may_borrow: bool,
}

/// Rows that fill this share of a batch end it, if that saves copying their values.
const MIN_BORROWED_SHARE: usize = 4;
/// A batch ends once this many times its size have been rejected, so that the reader can see whether it is finished.
const MAX_REJECTED_BATCHES: usize = 16;
/// The size of a pointer to a TOAST table. A compressed value that is shorter holds under 600 bytes.
const MIN_GROWING_BYTES: u32 = 18;

impl<'a> Sink<'a> {
    /// For an empty batch of at most so many rows and about so many bytes.
    pub fn new(
        batch: &'a mut Batch,
        arena: &'a mut Arena,
        scratch: Pg<'a, ExprContext>,
        limits: (usize, usize),
    ) -> Self {
        let (limit, bytes_left) = limits;
        Self {
            batch,
            arena,
            scratch,
            limit,
            bytes_left,
            is_eager: false,
            filters: Vec::new(),
            rejected: 0,
            tests_keys_again: false,
            has_hidden_rows: true,
            may_borrow: false,
        }
    }

    /// Adds the first of some rows of another batch, and returns how many. There must be room for one.
    ///
    /// # Safety
    /// The columns must hold values of the wanted types in those rows, which live until the source is next read or rescanned.
    pub unsafe fn copy<'c>(
        &mut self,
        wanted: &[Wanted],
        source: impl Fn(&Wanted) -> &'c Column,
        rows: Range<usize>,
    ) -> usize {
        let count = self.room().min(rows.len());
        let (from, to) = (rows.start..rows.start + count, self.batch.len..self.batch.len + count);
        for column in wanted {
            let (source, target) = (source(column), &mut self.batch.columns[column.target]);
            target.words[to.clone()].copy_from_slice(&source.words[from.clone()]);
            if !column.kind.by_value {
                target.lens[to.clone()].copy_from_slice(&source.lens[from.clone()]);
            }
            if source.has_nulls {
                target.has_nulls = true;
                target.nulls[to.clone()].copy_from_slice(&source.nulls[from.clone()]);
            }
        }
        let has_references = wanted.iter().any(|column| !column.kind.by_value);
        // SAFETY: the caller vouches for it. With no room left, the source is not asked for more.
        unsafe {
            if !(self.may_borrow && has_references && count * MIN_BORROWED_SHARE >= self.limit) {
                return self.accept(wanted, count);
            }
            let count = self.admit(wanted, count);
            self.bytes_left = 0;
            count
        }
    }

    pub fn room(&self) -> usize {
        if self.bytes_left == 0 || self.rejected >= MAX_REJECTED_BATCHES * self.limit {
            0
        } else {
            self.limit - self.batch.len
        }
    }

    /// Takes in up to `count` rows that have been put after the end of the batch, and copies
    /// their values. It takes fewer, but at least one, if they are large. Returns how many.
    ///
    /// # Safety
    /// The rows must hold live values of the wanted types.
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
            let lens = &values.lens[start..start + count];
            let mut bytes: usize = lens.iter().map(|&len| len as usize).sum();
            // SAFETY: the caller vouches for the values, and a NULL has no address.
            let may_grow = |&word: &u64| word != 0 && unsafe { is_toasted(word as *const varlena) };
            let will_grow = column.is_key
                && column.kind.len == -1
                && lens.iter().fold(false, |any, &len| any | (len >= MIN_GROWING_BYTES))
                && values.words[start..start + count].iter().any(may_grow);
            if bytes < self.bytes_left && !will_grow {
                self.bytes_left -= bytes;
                continue;
            }
            bytes = 0;
            for row in start..start + count {
                bytes += if column.is_key {
                    // SAFETY: the caller vouches for the value.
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
