//! Packed rows, as they lie in memory and on disk: state words, the key record, the payload record.

use crate::atomic::AtomicU64;
use crate::batch::{Batch, as_run};
use crate::key::prefetch;
use crate::record::{MOST_RECORD_WORDS, Record};

const PREFETCH_WORDS: usize = 128;
/// Rows are packed a column at a time, in groups that stay in the first-level cache.
const PACKED_TOGETHER: usize = 128;

/// A position in packed rows.
///
/// This is the engine's one raw pointer type, and it does not leave the crate.
/// Its methods rely on two rules. A `Row` is not used after the memory that it
/// was made from is released or refilled. It is read only as far as the
/// [`Layout`] that wrote it says. State words are accessed as atomics; all
/// others are written by one participant, before the barrier that publishes them.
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

    #[inline]
    pub fn word(self, index: usize) -> u64 {
        // SAFETY: by the type's rules the word is live and nobody is writing it.
        unsafe { *self.0.add(index) }
    }

    #[inline]
    pub fn set(self, index: usize, value: u64) {
        // SAFETY: by the type's rules the word is live and not yet published.
        unsafe { *self.0.add(index) = value }
    }

    #[inline]
    pub fn or(self, index: usize, bits: u64) {
        self.set(index, self.word(index) | bits);
    }

    #[inline]
    pub fn words<'a>(self, len: usize) -> &'a [u64] {
        // SAFETY: as for `word`.
        unsafe { std::slice::from_raw_parts(self.0, len) }
    }

    #[inline]
    pub fn words_mut<'a>(self, len: usize) -> &'a mut [u64] {
        // SAFETY: as for `set`.
        unsafe { std::slice::from_raw_parts_mut(self.0, len) }
    }

    #[inline]
    pub fn atomics<'a>(self, len: usize) -> &'a [AtomicU64] {
        // SAFETY: the words are live and aligned, and while they are shared all access is atomic.
        unsafe { std::slice::from_raw_parts(self.0.cast(), len) }
    }

    #[inline]
    pub fn state<'a>(self, index: usize) -> &'a AtomicU64 {
        &self.skip(index).atomics(1)[0]
    }

    #[inline]
    pub fn fill(self, bytes: &[u8]) {
        copy_bytes(&mut bytemuck::cast_slice_mut(self.words_mut(bytes.len().div_ceil(8)))[..bytes.len()], bytes);
    }

    /// Narrow rows are the usual case, and a call to `memcpy` would cost more than the copy.
    #[inline(always)]
    pub fn copy_from(self, source: Row, len: usize) {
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

/// Copies between `N` and `2 * N` items with two moves that may overlap.
#[inline(always)]
fn copy_ends<T: Copy, const N: usize>(to: &mut [T], from: &[T]) {
    let last = from.len() - N;
    to[..N].copy_from_slice(&from[..N]);
    to[last..last + N].copy_from_slice(&from[last..]);
}

/// `copy_from_slice` for values that are mostly short.
#[inline(always)]
pub fn copy_bytes(to: &mut [u8], from: &[u8]) {
    match from.len() {
        4..8 => copy_ends::<_, 4>(to, from),
        8..16 => copy_ends::<_, 8>(to, from),
        16..=32 => copy_ends::<_, 16>(to, from),
        _ => to.copy_from_slice(from),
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

/// Whole rows, end to end.
#[derive(Clone, Copy)]
pub struct Block {
    pub start: Row,
    pub words: usize,
    pub address: Address,
}

impl Block {
    pub const EMPTY: Block = Block { start: Row::NONE, words: 0, address: Address::NONE };

    pub fn private(words: &[u64]) -> Block {
        Block { start: Row::within(words), words: words.len(), address: Address::NONE }
    }

    /// Moves up to `limit` rows from the front of the block to `rows`. False if there were none.
    pub fn take(&mut self, layout: &Layout, limit: usize, rows: &mut Vec<Row>) -> bool {
        rows.clear();
        let start = self.start;
        let mut taken = 0;
        if let Some(size) = layout.fixed_size() {
            let count = limit.min(self.words / size);
            rows.extend((0..count).map(|index| start.skip(index * size)));
            taken = count * size;
        } else {
            while taken < self.words && rows.len() < limit {
                // Each row's place depends on the row before, so the processor cannot look ahead by itself.
                prefetch(start.skip(taken + PREFETCH_WORDS).pointer());
                rows.push(start.skip(taken));
                taken += layout.size(start.skip(taken));
            }
        }
        *self = Block { start: start.skip(taken), words: self.words - taken, address: self.address.skip(taken) };
        taken > 0
    }
}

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
        (!self.key.variable && !self.payload.variable).then_some(self.least_size())
    }

    pub fn least_size(&self) -> usize {
        self.state + self.key.fixed + self.payload.fixed
    }

    #[inline]
    pub fn size(&self, row: Row) -> usize {
        let payload = self.state + self.key.size(row.skip(self.state));
        payload + self.payload.size(row.skip(payload))
    }

    /// Everything after the state words.
    #[inline]
    pub fn body<'a>(&self, row: Row) -> &'a [u64] {
        row.skip(self.state).words(self.size(row) - self.state)
    }

    /// Packs the chosen rows of a batch, with zero state words.
    pub fn pack(&self, batch: &Batch, chosen: &[u32], staging: &mut Staging) {
        let Staging { words, rows, records, sizes } = staging;
        let mut space = |len: usize| {
            if words.len() < len {
                words.resize(len, 0);
            }
            Row::at(words.as_mut_ptr())
        };
        rows.clear();
        let end = if let Some(size) = self.fixed_size() {
            let start = space(chosen.len() * size);
            rows.extend((0..chosen.len()).map(|index| start.skip(index * size)));
            start.skip(chosen.len() * size)
        } else {
            sizes.clear();
            sizes.resize(chosen.len(), self.least_size());
            self.key.add_string_sizes(batch, chosen, sizes);
            self.payload.add_string_sizes(batch, chosen, sizes);
            let total = sizes.iter().sum();
            if total > MOST_RECORD_WORDS {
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
        let whole_run = as_run(chosen);
        for (part, (chosen, packed)) in chosen.chunks(PACKED_TOGETHER).zip(rows.chunks(PACKED_TOGETHER)).enumerate() {
            if needs_zeros {
                let after = rows.get((part + 1) * PACKED_TOGETHER).unwrap_or(&end);
                packed[0].words_mut(after.words_since(packed[0])).fill(0);
            }
            let run = whole_run.as_ref().map(|_| chosen[0] as usize..chosen[0] as usize + chosen.len());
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

    /// Fills the columns that the batch has storage for.
    pub fn unpack(&self, rows: &[Row], batch: &mut Batch, scratch: &mut Vec<usize>) {
        batch.len = rows.len();
        let keys = rows.iter().map(|row| row.skip(self.state));
        self.tucked.read(rows.iter().copied(), batch, scratch);
        self.key.read(keys.clone(), batch, scratch);
        if self.key.variable {
            self.payload.read(keys.map(|key| key.skip(self.key.size(key))), batch, scratch);
        } else {
            self.payload.read(keys.map(|key| key.skip(self.key.fixed)), batch, scratch);
        }
    }
}
