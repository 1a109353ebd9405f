//! The packed form of some columns of a row.
//!
//! A record is whole words: a fixed part with integers, lengths and NULL bits,
//! then each byte string, padded with zeros. If there are byte strings, the low
//! bits of the first word are the record's size in words. Equal values give
//! equal words, so a key is hashed and compared without being taken apart.

use super::batch::{Batch, Column, Field};
use super::row::Row;

/// A string is under 1 GB, and a record under 4 GB. The bits that this leaves in their word hold NULL flags.
const LENGTH_BITS: u32 = 30;
const SIZE_BITS: u32 = 29;
pub const MAX_RECORD_WORDS: usize = (1 << SIZE_BITS) - 1;

#[derive(Clone, Copy)]
struct Place {
    word: usize,
    shift: u32,
    bits: u32,
}

impl Place {
    /// # Safety
    /// The record must have this place, and nobody else may be using it.
    #[inline]
    unsafe fn put(self, record: Row, value: u64) {
        // SAFETY: the caller vouches for it.
        unsafe {
            record.or(self.word, (value << (64 - self.bits) >> (64 - self.bits)) << self.shift);
        }
    }

    /// # Safety
    /// The record must be live and have this place.
    #[inline]
    unsafe fn signed(self, record: Row) -> u64 {
        // SAFETY: the caller vouches for it.
        unsafe { ((record.word(self.word) << (64 - self.bits - self.shift)) as i64 >> (64 - self.bits)) as u64 }
    }

    /// # Safety
    /// The record must be live and have this place.
    #[inline]
    unsafe fn unsigned(self, record: Row) -> u64 {
        // SAFETY: the caller vouches for it.
        unsafe { record.word(self.word) << (64 - self.bits - self.shift) >> (64 - self.bits) }
    }
}

/// The bits in use in each word of a fixed part that is being laid out.
struct Packer(Vec<u32>);

impl Packer {
    fn place(&mut self, bits: u32) -> Place {
        let word = self.0.iter().position(|used| used + bits <= 64).unwrap_or_else(|| {
            self.0.push(0);
            self.0.len() - 1
        });
        let shift = self.0[word];
        self.0[word] += bits;
        Place { word, shift, bits }
    }

    fn place_pair(&mut self) -> Place {
        self.0.extend([64, 64]);
        Place { word: self.0.len() - 2, shift: 0, bits: 64 }
    }
}

#[derive(Clone, Copy)]
pub struct Member {
    pub column: usize,
    pub field: Field,
    pub nullable: bool,
}

#[derive(Clone)]
struct Slot {
    column: usize,
    field: Field,
    value: Place,
    null: Option<Place>,
}

#[derive(Clone)]
pub struct Record {
    slots: Vec<Slot>,
    pub fixed: usize,
    pub variable: bool,
}

impl Record {
    pub fn new(members: &[Member]) -> Self {
        let variable = members.iter().any(|member| member.field == Field::Bytes);
        Self::lay_out(members, Packer(if variable { vec![SIZE_BITS] } else { Vec::new() }), variable)
    }

    /// The same members above the low `bits` of one word, if they fit there.
    pub fn above(&self, bits: u32) -> Option<Self> {
        let member = |slot: &Slot| Member { column: slot.column, field: slot.field, nullable: slot.null.is_some() };
        let record = Self::lay_out(&self.slots.iter().map(member).collect::<Vec<_>>(), Packer(vec![bits]), false);
        (!self.variable && record.fixed == 1).then_some(record)
    }

    fn lay_out(members: &[Member], mut packer: Packer, variable: bool) -> Self {
        let mut slots: Vec<Slot> = members
            .iter()
            .map(|&Member { column, field, nullable }| {
                let value = match field {
                    // A lone integer fills its word, so that a column of them is a column of records.
                    Field::Word(_) if members.len() == 1 && !nullable => packer.place(64),
                    Field::Word(bytes) => packer.place(u32::from(bytes) * 8),
                    Field::Pair => packer.place_pair(),
                    Field::Bytes => packer.place(LENGTH_BITS),
                };
                Slot { column, field, value, null: None }
            })
            .collect();
        for (slot, member) in slots.iter_mut().zip(members) {
            slot.null = member.nullable.then(|| packer.place(1));
        }
        Self { slots, fixed: packer.0.len(), variable }
    }

    /// The column whose words are these records as they stand, if there is one.
    pub fn lone_word(&self) -> Option<usize> {
        match self.slots[..] {
            [Slot { column, field: Field::Word(_), null: None, .. }] => Some(column),
            _ => None,
        }
    }

    /// # Safety
    /// The record must be a live record of this form.
    #[inline]
    pub unsafe fn size(&self, record: Row) -> usize {
        // SAFETY: the caller vouches for it.
        unsafe { if self.variable { Self::stored_size(record) } else { self.fixed } }
    }

    /// # Safety
    /// The record must be live, and have byte strings.
    #[inline(always)]
    pub unsafe fn stored_size(record: Row) -> usize {
        // SAFETY: the caller vouches for it.
        unsafe { record.word(0) as usize & MAX_RECORD_WORDS }
    }

    /// # Safety
    /// The record must be a live record of this form.
    pub unsafe fn has_nulls(&self, record: Row) -> bool {
        // SAFETY: the caller vouches for it.
        unsafe { self.slots.iter().any(|slot| slot.null.is_some_and(|null| null.unsigned(record) == 1)) }
    }

    /// The values of a record whose members are all integers.
    ///
    /// # Safety
    /// The record must be a live record of this form while the iterator is in use.
    pub unsafe fn integers(&self, record: Row) -> impl Iterator<Item = i64> {
        // SAFETY: the caller vouches for it.
        self.slots.iter().map(move |slot| unsafe { slot.value.signed(record) } as i64)
    }

    /// Adds to `sizes` the words that each chosen row needs for its byte strings. `run` is as for [`Record::write`].
    pub fn add_string_sizes(
        &self,
        batch: &Batch,
        chosen: &[u32],
        run: &Option<std::ops::Range<usize>>,
        sizes: &mut [usize],
    ) {
        for slot in self.slots.iter().filter(|slot| slot.field == Field::Bytes) {
            let lens = &batch.columns[slot.column].lens;
            let add = |(size, len): (&mut usize, u32)| *size += (len as usize + 7) >> 3;
            match run {
                Some(run) => sizes.iter_mut().zip(lens[run.clone()].iter().copied()).for_each(add),
                None => sizes.iter_mut().zip(chosen.iter().map(|&row| lens[row as usize])).for_each(add),
            }
        }
    }

    /// Whether `write` sets every word, whatever it held.
    /// It skips a NULL pair with no flag, in a row that is never used.
    pub fn fills_its_words(&self) -> bool {
        let leaves_gap = |slot: &Slot| slot.null.is_some_and(|null| null.shift == 0 || slot.field == Field::Pair);
        !self.variable && !self.slots.iter().any(leaves_gap)
    }

    /// Writes the chosen rows to records of the right size, which are zeroed unless it fills its words.
    /// `run` is the chosen rows as a range, if they are one.
    ///
    /// # Safety
    /// The batch must be valid. There must be a record for each chosen row, which nobody else is using, with room for
    /// the fixed part and for the strings that [`Record::add_string_sizes`] counted.
    pub unsafe fn write(&self, batch: &Batch, chosen: &[u32], run: &Option<std::ops::Range<usize>>, records: &[Row]) {
        if self.variable {
            // SAFETY: each record has a fixed part.
            records.iter().for_each(|record| unsafe { record.or(0, self.fixed as u64) });
        }
        for slot in &self.slots {
            let Column { words, lens, nulls, has_nulls } = &batch.columns[slot.column];
            if let Some(run) = run {
                let values = words[run.clone()].iter().zip(&lens[run.clone()]).zip(&nulls[run.clone()]);
                // SAFETY: the values are those of the chosen rows, and the slots are written in order.
                unsafe { slot.write(records, values.map(|((&word, &len), &null)| (word, len, null)), *has_nulls) };
            } else {
                let (lens, nulls) = (&lens[..words.len()], &nulls[..words.len()]);
                let values = chosen.iter().map(|&row| (words[row as usize], lens[row as usize], nulls[row as usize]));
                // SAFETY: as above.
                unsafe { slot.write(records, values, *has_nulls) };
            }
        }
        // These go last, since the first value of a word overwrites the rest of it.
        for slot in &self.slots {
            let column = &batch.columns[slot.column];
            if let Some(flag) = slot.null.filter(|_| column.has_nulls) {
                let nulls = column.nulls.as_slice();
                // SAFETY: the flag is in the fixed part.
                records
                    .iter()
                    .zip(chosen)
                    .for_each(|(&record, &row)| unsafe { flag.put(record, nulls[row as usize].into()) });
            }
        }
    }

    /// Fills those of our columns that the batch has storage for. They point into the records.
    ///
    /// # Safety
    /// The records must be live records of this form.
    pub unsafe fn read(&self, records: impl Iterator<Item = Row> + Clone, batch: &mut Batch, offsets: &mut Vec<usize>) {
        if self.variable {
            offsets.clear();
            offsets.extend(records.clone().map(|_| self.fixed));
        }
        for (index, slot) in self.slots.iter().enumerate() {
            let (column, len) = (&mut batch.columns[slot.column], slot.value);
            if column.is_used() {
                // SAFETY: the slot is one of these records', and `offsets` has passed the strings before it.
                unsafe { slot.read(records.clone(), column, offsets) };
            }
            let is_string = |slot: &Slot| slot.field == Field::Bytes;
            if is_string(slot) && self.slots[index + 1..].iter().any(is_string) {
                for (offset, record) in offsets.iter_mut().zip(records.clone()) {
                    // SAFETY: the length is in the fixed part.
                    *offset += unsafe { len.unsigned(record) }.div_ceil(8) as usize;
                }
            }
        }
    }

    /// Whether the values held by address are equal, in the members outside the mask `skipped`.
    ///
    /// # Safety
    /// The record must be a live record of this form. The batch must be valid, and `columns` have the same fields.
    pub unsafe fn strings_equal(
        &self,
        record: Row,
        batch: &Batch,
        columns: &[usize],
        row: usize,
        skipped: u64,
    ) -> bool {
        let mut offset = self.fixed;
        self.slots.iter().zip(columns).enumerate().all(|(index, (slot, &column))| {
            let (start, len) = match slot.field {
                Field::Word(_) => return true,
                Field::Pair => (slot.value.word, 16),
                Field::Bytes => {
                    // SAFETY: the length is in the fixed part.
                    let (start, len) = (offset, unsafe { slot.value.unsigned(record) } as usize);
                    offset += len.div_ceil(8);
                    (start, len)
                }
            };
            // SAFETY: the strings lie end to end in the order of the slots, and the caller vouches for the batch.
            skipped >> index & 1 == 1
                || unsafe {
                    let stored: &[u8] = bytemuck::cast_slice(record.skip(start).words(len.div_ceil(8)));
                    &stored[..len] == value_bytes(&batch.columns[column], slot.field, row)
                }
        })
    }
}

impl Slot {
    /// The values are words, lengths and NULL flags.
    ///
    /// # Safety
    /// As for [`Record::write`]. The first word of a record with strings must hold the size written so far.
    #[inline(never)]
    unsafe fn write(&self, records: &[Row], values: impl Iterator<Item = (u64, u32, bool)>, has_nulls: bool) {
        let (place, targets) = (self.value, records.iter().copied().zip(values));
        // SAFETY: the caller vouches for the addresses, and for room at the slot's place and after the last string.
        unsafe {
            match self.field {
                Field::Word(_) if place.shift == 0 => {
                    let mask = u64::MAX >> (64 - place.bits);
                    targets.for_each(|(record, (word, ..))| record.set(place.word, word & mask))
                }
                Field::Word(_) => targets.for_each(|(record, (word, ..))| place.put(record, word)),
                Field::Pair if !has_nulls => {
                    targets.for_each(|(record, (word, ..))| record.skip(place.word).fill(bytes_at(word, 16)))
                }
                Field::Pair => targets
                    .filter(|&(_, (.., null))| !null)
                    .for_each(|(record, (word, ..))| record.skip(place.word).fill(bytes_at(word, 16))),
                Field::Bytes => targets.for_each(|(record, (word, len, _))| {
                    let first = record.word(0);
                    record.skip(first as usize & MAX_RECORD_WORDS).fill(bytes_at(word, len as usize));
                    record.set(0, first + u64::from(len.div_ceil(8)));
                    place.put(record, len.into());
                }),
            }
        }
    }

    /// # Safety
    /// The records must be live and have this slot.
    unsafe fn read(&self, records: impl Iterator<Item = Row> + Clone, column: &mut Column, offsets: &[usize]) {
        let (targets, place) = (column.words.iter_mut().zip(records.clone()), self.value);
        // The flags are collected in the same pass. With none, any word of the record will do.
        let (flag_word, mut flags) = (self.null.map_or(place.word, |null| null.word), 0);
        // SAFETY: the caller vouches for it, and the flag is in the fixed part.
        unsafe {
            let targets = targets.inspect(|(_, record)| flags |= record.word(flag_word));
            match self.field {
                Field::Word(_) => targets.for_each(|(word, record)| *word = place.signed(record)),
                Field::Pair => targets.for_each(|(word, record)| *word = record.skip(place.word).address()),
                Field::Bytes => {
                    targets.zip(&mut column.lens).zip(offsets).for_each(|(((word, record), len), &offset)| {
                        (*word, *len) = (record.skip(offset).address(), place.unsigned(record) as u32);
                    })
                }
            }
        }
        column.clear_nulls();
        if let Some(null) = self.null.filter(|null| flags >> null.shift & 1 == 1) {
            for (row, record) in records.enumerate() {
                // SAFETY: as above.
                let is_null = unsafe { null.unsigned(record) } == 1;
                column.nulls[row] = is_null;
                column.words[row] = if is_null { 0 } else { column.words[row] };
            }
            column.has_nulls = true;
        }
    }
}

/// The bytes of a value that is held by address. A NULL has none.
///
/// # Safety
/// The column must have this field, and the row must be one of a valid batch.
#[inline]
pub unsafe fn value_bytes(column: &Column, field: Field, row: usize) -> &[u8] {
    // SAFETY: the caller vouches for it.
    unsafe {
        match field {
            Field::Pair if !column.nulls[row] => bytes_at(column.words[row], 16),
            Field::Bytes => bytes_at(column.words[row], column.lens[row] as usize),
            _ => &[],
        }
    }
}

/// # Safety
/// Unless `len` is zero, so many bytes must be readable at the address for all of `'a`.
#[inline]
unsafe fn bytes_at<'a>(address: u64, len: usize) -> &'a [u8] {
    if len == 0 {
        return &[];
    }
    // SAFETY: the caller vouches for it.
    unsafe { std::slice::from_raw_parts(address as *const u8, len) }
}
