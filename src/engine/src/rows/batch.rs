//! Rows in columns: what the engine reads and what it returns.

use serde::{Deserialize, Serialize};

use super::select::as_run;

/// How the values of a column are held.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Field {
    /// An integer of 1, 2, 4 or 8 bytes.
    Word(u8),
    /// Sixteen bytes, by address.
    Pair,
    /// Any number of bytes, by address. Stored copies are aligned to 8 bytes.
    Bytes,
}

/// One value for each row of a batch.
///
/// A value of a [`Field::Word`] is its word, sign-extended.
/// For the other fields the word is an address and `lens` holds the byte count.
/// A NULL has a zero word and a zero length.
#[derive(Default)]
pub struct Column {
    pub words: Vec<u64>,
    pub lens: Vec<u32>,
    pub nulls: Vec<bool>,
    /// False promises that no row of the batch is NULL here.
    pub has_nulls: bool,
}

impl Column {
    pub fn new(capacity: usize) -> Self {
        Self { words: vec![0; capacity], lens: vec![0; capacity], nulls: vec![false; capacity], has_nulls: false }
    }

    /// A batch leaves the columns that nobody reads without storage.
    pub fn is_used(&self) -> bool {
        !self.words.is_empty()
    }

    pub fn clear_nulls(&mut self) {
        if std::mem::take(&mut self.has_nulls) {
            self.nulls.fill(false);
        }
    }

    #[inline]
    pub fn set_null(&mut self, row: usize) {
        self.words[row] = 0;
        self.lens[row] = 0;
        self.nulls[row] = true;
        self.has_nulls = true;
    }

    /// Makes so many rows NULL.
    pub fn fill_nulls(&mut self, len: usize) {
        self.words[..len].fill(0);
        self.lens[..len].fill(0);
        self.nulls[..len].fill(true);
        self.has_nulls |= len > 0;
    }

    /// Whether any of so many rows is not NULL.
    #[inline]
    pub fn has_values(&self, len: usize) -> bool {
        !self.nulls[..len].iter().fold(true, |all, &is_null| all & is_null)
    }

    pub fn move_to_front(&mut self, rows: std::ops::Range<usize>) {
        self.words.copy_within(rows.clone(), 0);
        self.lens.copy_within(rows.clone(), 0);
        self.nulls.copy_within(rows, 0);
    }

    /// Makes this column the chosen rows of another.
    pub fn gather(&mut self, from: &Column, rows: &[u32], with_lens: bool) {
        fn pick<T: Copy>(to: &mut [T], from: &[T], rows: &[u32]) {
            if let Some(run) = as_run(rows) {
                return to[..rows.len()].copy_from_slice(&from[run]);
            }
            for (to, &row) in to.iter_mut().zip(rows) {
                *to = from[row as usize];
            }
        }
        pick(&mut self.words, &from.words, rows);
        if with_lens {
            pick(&mut self.lens, &from.lens, rows);
        }
        self.clear_nulls();
        if from.has_nulls {
            self.has_nulls = true;
            pick(&mut self.nulls, &from.nulls, rows);
        }
    }
}

#[derive(Default)]
pub struct Batch {
    pub len: usize,
    pub columns: Vec<Column>,
}

impl Batch {
    /// A batch of `width` columns, with storage for those in `used`.
    pub fn new(width: usize, used: impl IntoIterator<Item = usize>, capacity: usize) -> Self {
        let mut columns: Vec<Column> = (0..width).map(|_| Column::default()).collect();
        for column in used {
            if !columns[column].is_used() {
                columns[column] = Column::new(capacity);
            }
        }
        Self { len: 0, columns }
    }
}
