//! Packed rows, as they lie in memory and on disk: state words, the key record, the payload record.

use super::batch::Batch;
use super::copy::{prefetch, touch};
use super::record::{MAX_RECORD_WORDS, Record};
use super::row::Row;
use super::select::as_run;

/// Rows are packed a column at a time, in groups that stay in the first-level cache.
const PACKED_TOGETHER: usize = 128;
const LIKELY_STRING_WORDS: usize = 3;

/// Rows that have just been packed.
#[derive(Default)]
pub struct Staging {
    words: Vec<u64>,
    pub rows: Vec<Row>,
    records: Vec<Row>,
    sizes: Vec<usize>,
}

#[derive(Clone)]
pub struct Layout {
    pub state: usize,
    pub key: Record,
    pub payload: Record,
    /// A payload that lies in the spare bits of the first state word.
    tucked: Record,
}

impl Layout {
    pub fn new(state: usize, key: Record, payload: Record) -> Self {
        // A row of no words could not be counted.
        let state = if key.fixed + payload.fixed == 0 { state.max(1) } else { state };
        Self { state, key, payload, tucked: Record::new(&[]) }
    }

    /// Saves the payload's word, if it fits above the low `bits` of the first state word.
    pub fn tuck_payload(&mut self, bits: u32) {
        if let Some(tucked) = self.payload.above(bits) {
            (self.tucked, self.payload) = (tucked, Record::new(&[]));
        }
    }

    pub fn fixed_size(&self) -> Option<usize> {
        (!self.key.variable && !self.payload.variable).then_some(self.min_size())
    }

    pub fn min_size(&self) -> usize {
        self.state + self.key.fixed + self.payload.fixed
    }

    /// How much of a row to prefetch, beside the strings of its key. Most strings of a payload are short.
    pub fn likely_size(&self) -> usize {
        self.min_size() + if self.payload.variable { LIKELY_STRING_WORDS } else { 0 }
    }

    /// # Safety
    /// The row must be a live row of this layout.
    #[inline]
    pub unsafe fn size(&self, row: Row) -> usize {
        // SAFETY: the caller vouches for it.
        unsafe {
            let payload = self.state + self.key.size(row.skip(self.state));
            payload + self.payload.size(row.skip(payload))
        }
    }

    /// Brings short rows into the cache.
    ///
    /// # Safety
    /// The rows must be live rows of this layout, which has a key.
    #[inline]
    pub unsafe fn touch(&self, rows: impl Iterator<Item = Row> + Clone) {
        // SAFETY: only state words are written once a row is in a table.
        unsafe {
            touch(rows.clone().flat_map(|row| {
                prefetch(row.pointer());
                [self.state, self.min_size() - 1].map(|word| row.skip(word).pointer())
            }));
            if self.fixed_size().is_none() {
                touch(rows.map(|row| row.skip(self.size(row) - 1).pointer()));
            }
        }
    }

    /// Everything after the state words.
    ///
    /// # Safety
    /// The row must be a live row of this layout for all of `'a`.
    #[inline]
    pub unsafe fn body<'a>(&self, row: Row) -> &'a [u64] {
        // SAFETY: the caller vouches for it.
        unsafe { row.skip(self.state).words(self.size(row) - self.state) }
    }

    /// Packs the chosen rows of a batch, with zero state words. They are live until `staging` is next used.
    ///
    /// # Safety
    /// The batch must be valid in the chosen rows of this layout's columns.
    pub unsafe fn pack(&self, batch: &Batch, chosen: &[u32], staging: &mut Staging) {
        let Staging { words, rows, records, sizes } = staging;
        let mut space = |len: usize| {
            if words.len() < len {
                words.resize(len, 0);
            }
            Row::at(words.as_mut_ptr())
        };
        rows.clear();
        let whole_run = as_run(chosen);
        let end = if let Some(size) = self.fixed_size() {
            let start = space(chosen.len() * size);
            rows.extend((0..chosen.len()).map(|index| start.skip(index * size)));
            start.skip(chosen.len() * size)
        } else {
            sizes.clear();
            sizes.resize(chosen.len(), self.min_size());
            self.key.add_string_sizes(batch, chosen, &whole_run, sizes);
            self.payload.add_string_sizes(batch, chosen, &whole_run, sizes);
            let total = sizes.iter().sum();
            if total > MAX_RECORD_WORDS {
                std::alloc::handle_alloc_error(std::alloc::Layout::array::<u64>(total).expect("a size in memory"));
            }
            let mut next = space(total);
            rows.extend(sizes.iter().map(|&size| {
                let row = next;
                next = next.skip(size);
                row
            }));
            next
        };
        let needs_zeros = self.state > 0 || !self.key.fills_its_words() || !self.payload.fills_its_words();
        for (part, (chosen, packed)) in chosen.chunks(PACKED_TOGETHER).zip(rows.chunks(PACKED_TOGETHER)).enumerate() {
            if needs_zeros {
                let after = rows.get((part + 1) * PACKED_TOGETHER).unwrap_or(&end);
                // SAFETY: these rows lie end to end in `words`, which was sized for them.
                unsafe { packed[0].words_mut(after.words_since(packed[0])).fill(0) };
            }
            let run = whole_run.as_ref().map(|_| chosen[0] as usize..chosen[0] as usize + chosen.len());
            // SAFETY: each row was given its size, and zeroed if need be. A key is complete before its size is read.
            unsafe {
                self.tucked.write(batch, chosen, &run, packed);
                if self.state == 0 {
                    self.key.write(batch, chosen, &run, packed);
                } else {
                    records.clear();
                    records.extend(packed.iter().map(|row| row.skip(self.state)));
                    self.key.write(batch, chosen, &run, records);
                }
                if self.payload.fixed > 0 {
                    records.clear();
                    let keys = packed.iter().map(|row| row.skip(self.state));
                    records.extend(keys.map(|key| key.skip(self.key.size(key))));
                    self.payload.write(batch, chosen, &run, records);
                }
            }
        }
    }

    /// Fills the columns that the batch has storage for.
    ///
    /// # Safety
    /// The rows must be live rows of this layout.
    pub unsafe fn unpack(&self, rows: &[Row], batch: &mut Batch, scratch: &mut Vec<usize>) {
        // SAFETY: the caller vouches for it, and a key record follows the state words.
        unsafe {
            self.key.read(rows.iter().map(|row| row.skip(self.state)), batch, scratch);
            self.unpack_payload(rows, batch, scratch);
        }
    }

    /// The same, without the key.
    ///
    /// # Safety
    /// The rows must be live rows of this layout.
    pub unsafe fn unpack_payload(&self, rows: &[Row], batch: &mut Batch, scratch: &mut Vec<usize>) {
        batch.len = rows.len();
        let keys = rows.iter().map(|row| row.skip(self.state));
        // SAFETY: a row is its state words, then its key record, then its payload record.
        unsafe {
            self.tucked.read(rows.iter().copied(), batch, scratch);
            if self.key.variable {
                self.payload.read(keys.map(|key| key.skip(self.key.size(key))), batch, scratch);
            } else {
                self.payload.read(keys.map(|key| key.skip(self.key.fixed)), batch, scratch);
            }
        }
    }
}
