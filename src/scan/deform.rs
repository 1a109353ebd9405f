//! Taking heap tuples apart, one attribute of many tuples at a time.

use std::hint::select_unpredictable;

use pgrx::pg_sys::{self, HeapTupleHeaderData, TupleDescData};
use pgrx::varlena::{varatt_is_1b, varatt_is_1b_e, varsize_1b, varsize_any};
use winnow_engine::rows::Column;

use super::lookahead::Lookahead;
use crate::expr::datum::Type;
use crate::pg::{Pg, compat, sys};

pub type Tuple = *const HeapTupleHeaderData;

/// The size of a tuple's header when it has no NULL bitmap.
const PLAIN_HEADER: usize = 24;

struct Attribute {
    kind: Type,
    alignment: usize,
    /// The columns that get this attribute.
    targets: Vec<usize>,
    /// Its value in tuples that were written before it was added.
    missing: Option<pg_sys::Datum>,
    /// How many from this one on are unwanted, have its length and alignment, and if that is fixed need no padding.
    alike: usize,
}

pub struct Deformer {
    /// Up to the last that is wanted, dropped ones included.
    attributes: Vec<Attribute>,
    /// For each tuple, the address after the last attribute that was passed.
    cursors: Vec<usize>,
    /// For each tuple, which of the current 64 attributes have a value.
    masks: Vec<u64>,
}

impl Deformer {
    /// `wanted` pairs an attribute's index with a column.
    pub fn new(descriptor: Pg<TupleDescData>, wanted: &[(usize, usize)]) -> Self {
        let count = wanted.iter().map(|&(index, _)| index + 1).max().unwrap_or(0);
        let attributes = compat::attributes(descriptor).take(count).enumerate().map(|(index, attribute)| {
            let mut is_null = true;
            // SAFETY: the descriptor has this attribute, and keeps the value alive.
            let missing = unsafe { sys::getmissingattr(descriptor.raw(), index as i32 + 1, &mut is_null) };
            Attribute {
                kind: Type { len: attribute.attlen(), by_value: attribute.attbyval() },
                alignment: match attribute.attalign() as u8 {
                    b'c' => 1,
                    b's' => 2,
                    b'i' => 4,
                    _ => 8,
                },
                targets: wanted.iter().filter(|&&(wanted, _)| wanted == index).map(|&(_, target)| target).collect(),
                missing: (!is_null).then_some(missing),
                alike: 0,
            }
        });
        let (mut attributes, mut next) = (Vec::from_iter(attributes), (0, 0, 0));
        for Attribute { kind: Type { len, .. }, alignment, targets, alike, .. } in attributes.iter_mut().rev() {
            if targets.is_empty() && (*len == -1 || (*len > 0 && (*len as usize).is_multiple_of(*alignment))) {
                *alike = 1 + if (next.0, next.1) == (*len, *alignment) { next.2 } else { 0 };
            }
            next = (*len, *alignment, *alike);
        }
        Self { attributes, cursors: Vec::new(), masks: Vec::new() }
    }

    /// Whether it must pass a value of varying length.
    pub fn is_slow(&self) -> bool {
        self.attributes.iter().any(|attribute| attribute.kind.len < 0)
    }

    /// As `deform`, in place of what the columns held. They grow as needed.
    ///
    /// # Safety
    /// As for `deform`.
    pub unsafe fn deform_anew(&mut self, tuples: &[Tuple], columns: &mut [Column], lookahead: &mut Lookahead) {
        for column in columns.iter_mut() {
            if column.words.len() < tuples.len() {
                *column = Column::new(tuples.len().next_power_of_two());
            }
            column.clear_nulls();
        }
        // SAFETY: the caller vouches for it.
        unsafe { self.deform(tuples, columns, 0, lookahead) }
    }

    /// Writes the wanted attributes to the columns from row `at` on, where no NULL may be set yet.
    /// Values that are passed by reference point into the tuples.
    ///
    /// # Safety
    /// The tuples must be the relation's and stay pinned.
    pub unsafe fn deform(&mut self, tuples: &[Tuple], columns: &mut [Column], at: usize, lookahead: &mut Lookahead) {
        if self.attributes.is_empty() {
            return;
        }
        // SAFETY: each read is of a header, or of an attribute that the header says is there.
        unsafe {
            lookahead.pass();
            let Survey { has_nulls, fewest, is_plain } = survey(tuples);
            // So many of the first attributes are in every tuple, and in its first mask.
            let known = self.attributes.len().min(fewest).min(64);
            let mut present = !u64::MAX.unbounded_shl(known as u32);
            if has_nulls {
                present &= load_first_masks(&mut self.masks, tuples);
            }
            let is_complete = |index: usize| index < 64 && present >> index & 1 == 1;
            // Until the first NULL or varlena, an attribute is at the same offset in every tuple.
            let (mut offset, mut done) = (0usize, 0);
            for attribute in self.attributes.iter().take_while(|attribute| attribute.kind.len > 0) {
                if !is_complete(done) {
                    break;
                }
                offset = (offset + attribute.alignment - 1) & !(attribute.alignment - 1);
                for &target in &attribute.targets {
                    lookahead.pass();
                    if is_plain {
                        attribute.read_all(
                            tuples.iter().map(|&tuple| tuple as usize + PLAIN_HEADER + offset),
                            &mut columns[target],
                            at,
                        );
                    } else {
                        attribute.read_all(tuples.iter().map(|&tuple| data(tuple) + offset), &mut columns[target], at);
                    }
                }
                (offset, done) = (offset + attribute.kind.len as usize, done + 1);
            }
            if done == self.attributes.len() {
                return;
            }
            self.cursors.clear();
            if is_plain {
                self.cursors.extend(tuples.iter().map(|&tuple| tuple as usize + PLAIN_HEADER + offset));
            } else {
                self.cursors.extend(tuples.iter().map(|&tuple| data(tuple) + offset));
            }
            let (Self { attributes, cursors, masks }, mut masked) = (self, known);
            while let Some(attribute) = attributes.get(done) {
                let (index, bit) = (done, done % 64);
                let end = fewest.min(attributes.len()).min(index - bit + 64);
                let mut run = attribute.alike.min(end.saturating_sub(index));
                if attribute.kind.len < 0 {
                    run = (index..index + run).take_while(|&index| is_complete(index)).count();
                }
                done += run.max(1);
                lookahead.pass();
                if (index..done).all(is_complete) {
                    match run {
                        0 => attribute.walk_all(cursors, columns, at),
                        _ if attribute.kind.len < 0 => attribute.skip_varlenas(cursors, run),
                        _ => attribute.skip(cursors, std::iter::repeat(run)),
                    }
                    continue;
                }
                if index >= fewest || attribute.targets.len() > 1 || attribute.kind.len < -1 {
                    attribute.walk_each(index, tuples, cursors, columns, at);
                    continue;
                }
                if masked < end {
                    load_masks(masks, tuples, index / 8..end.div_ceil(8));
                    masked = end;
                }
                let has_value = masks.iter().map(|mask| mask >> bit & 1 == 1);
                match run {
                    0 if attribute.kind.by_value => attribute.walk_words(has_value, cursors, columns, at),
                    0 => attribute.walk_references(has_value, cursors, columns, at),
                    1 => attribute.skip(cursors, has_value.map(usize::from)),
                    _ => {
                        attribute.skip(cursors, masks.iter().map(|mask| (mask >> bit << (64 - run)).count_ones() as _))
                    }
                }
            }
        }
    }
}

/// Puts the first eight bytes of each NULL bitmap in a word, and returns the bits that all have.
/// Those past a tuple's attributes mean nothing.
///
/// # Safety
/// The tuples must be readable.
unsafe fn load_first_masks(masks: &mut Vec<u64>, tuples: &[Tuple]) -> u64 {
    let mut in_all = !0;
    masks.resize(tuples.len(), 0);
    for (mask, &tuple) in masks.iter_mut().zip(tuples) {
        // SAFETY: a bitmap starts in the last byte of a plain header, and a longer header has at least another word.
        unsafe {
            let start = (&raw const (*tuple).t_bits).cast::<u8>();
            let is_long = usize::from((*tuple).t_hoff) > PLAIN_HEADER;
            let word = select_unpredictable(is_long, start, start.wrapping_sub(7)).cast::<u64>().read_unaligned();
            let bits = select_unpredictable(is_long, u64::from_le(word), u64::from_le(word) >> 56);
            *mask = select_unpredictable((*tuple).t_infomask & pg_sys::HEAP_HASNULL as u16 != 0, bits, !0);
        }
        in_all &= *mask;
    }
    in_all
}

/// Puts these bytes of each NULL bitmap in a word, where they would be in their group of eight.
///
/// # Safety
/// The tuples must be readable, and have an attribute in each of the bytes.
unsafe fn load_masks(masks: &mut Vec<u64>, tuples: &[Tuple], bytes: std::ops::Range<usize>) {
    masks.clear();
    masks.resize(tuples.len(), 0);
    for byte in bytes {
        // SAFETY: the caller vouches for it.
        let bits = tuples.iter().map(|&tuple| u64::from(unsafe { presence(tuple, byte) }) << (byte % 8 * 8));
        masks.iter_mut().zip(bits).for_each(|(mask, bits)| *mask |= bits);
    }
}

/// # Safety
/// The tuple's header must be readable.
#[inline(always)]
unsafe fn data(tuple: Tuple) -> usize {
    // SAFETY: the caller vouches for the tuple.
    tuple as usize + usize::from(unsafe { (*tuple).t_hoff })
}

/// # Safety
/// The tuple's header must be readable.
#[inline(always)]
unsafe fn attribute_count(tuple: Tuple) -> usize {
    // SAFETY: the caller vouches for the tuple.
    usize::from(unsafe { (*tuple).t_infomask2 } & pg_sys::HEAP_NATTS_MASK as u16)
}

/// The byte of the NULL bitmap with this number.
///
/// # Safety
/// The tuple must be readable, and have an attribute in that byte.
#[inline(always)]
unsafe fn presence(tuple: Tuple, byte: usize) -> u8 {
    // SAFETY: a bitmap covers all of its tuple's attributes.
    unsafe {
        let has_nulls = (*tuple).t_infomask & pg_sys::HEAP_HASNULL as u16 != 0;
        *select_unpredictable(has_nulls, (&raw const (*tuple).t_bits).cast::<u8>().wrapping_add(byte), &u8::MAX)
    }
}

struct Survey {
    has_nulls: bool,
    /// The attribute count of the oldest tuple.
    fewest: usize,
    /// All headers have the plain size.
    is_plain: bool,
}

/// # Safety
/// The tuples must be readable.
unsafe fn survey(tuples: &[Tuple]) -> Survey {
    const START: usize = std::mem::offset_of!(HeapTupleHeaderData, t_infomask2) - 2;
    let (mut in_any, mut in_all) = (0, !0);
    // SAFETY: the caller vouches for the tuples. One aligned word of a header has all the fields that matter here.
    unsafe {
        for &tuple in tuples {
            let word = tuple.byte_add(START).cast::<u64>().read();
            (in_any, in_all) = (in_any | word, in_all & word);
        }
        let [in_any, in_all] = [in_any, in_all].map(|word| [0, 0, word]);
        let [any, all]: [Tuple; 2] = [in_any.as_ptr().cast(), in_all.as_ptr().cast()];
        let fewest = if attribute_count(any) == attribute_count(all) {
            attribute_count(all)
        } else {
            tuples.iter().map(|&tuple| attribute_count(tuple)).min().unwrap_or(0)
        };
        let has_nulls = (*any).t_infomask & pg_sys::HEAP_HASNULL as u16 != 0;
        let is_plain = [any, all].iter().all(|&header| usize::from((*header).t_hoff) == PLAIN_HEADER);
        Survey { has_nulls, fewest, is_plain }
    }
}

impl Attribute {
    /// Reads a value at each address.
    ///
    /// # Safety
    /// Each must be that of a value of this attribute.
    #[inline(always)]
    unsafe fn read_all(&self, addresses: impl ExactSizeIterator<Item = usize>, column: &mut Column, at: usize) {
        let rows = at..at + addresses.len();
        let words = column.words[rows.clone()].iter_mut().zip(addresses);
        // SAFETY: the caller vouches for the addresses, which are aligned as the attribute is.
        unsafe {
            match (self.kind.by_value, self.kind.len) {
                (true, 1) => words.for_each(|(word, address)| *word = *(address as *const i8) as u64),
                (true, 2) => words.for_each(|(word, address)| *word = *(address as *const i16) as u64),
                (true, 4) => words.for_each(|(word, address)| *word = *(address as *const i32) as u64),
                (true, _) => words.for_each(|(word, address)| *word = *(address as *const u64)),
                (false, len @ 0..) => {
                    words.for_each(|(word, address)| *word = address as u64);
                    column.lens[rows].fill(len as u32);
                }
                (false, _) => words.zip(&mut column.lens[rows]).for_each(|((word, address), len)| {
                    (*word, *len) = (address as u64, self.size(address) as u32);
                }),
            }
        }
    }

    /// Where the value is, given the end of the one before.
    ///
    /// # Safety
    /// A value of this attribute must follow the cursor.
    #[inline(always)]
    unsafe fn locate(&self, cursor: usize) -> usize {
        // Padding is zero, and a varlena with a one-byte header has none before it.
        // SAFETY: the caller vouches that a value follows.
        let is_unpadded = self.kind.len == -1 && unsafe { *(cursor as *const u8) } != 0;
        if is_unpadded { cursor } else { (cursor + self.alignment - 1) & !(self.alignment - 1) }
    }

    /// # Safety
    /// The address must be that of a value of this attribute.
    #[inline(always)]
    unsafe fn size(&self, address: usize) -> usize {
        // SAFETY: the caller vouches for the value.
        unsafe {
            match self.kind.len {
                -1 => varsize_any(address as *const pg_sys::varlena),
                -2 => std::ffi::CStr::from_ptr(address as *const _).count_bytes() + 1,
                len => len as usize,
            }
        }
    }

    /// Moves the cursor past a varlena, and returns its address and size.
    ///
    /// # Safety
    /// A value of this attribute must follow the cursor.
    #[inline(always)]
    unsafe fn pass_varlena(&self, cursor: &mut usize) -> (u64, u32) {
        let value = *cursor as *const pg_sys::varlena;
        // SAFETY: the caller vouches that a value follows.
        let (address, size) = unsafe {
            if varatt_is_1b(value) && !varatt_is_1b_e(value) {
                (*cursor, varsize_1b(value))
            } else {
                let address = self.locate(*cursor);
                (address, varsize_any(address as *const _))
            }
        };
        *cursor = address + size;
        (address as u64, size as u32)
    }

    /// Passes an attribute that every tuple has.
    ///
    /// # Safety
    /// A value of this attribute must follow each cursor.
    unsafe fn walk_all(&self, cursors: &mut [usize], columns: &mut [Column], at: usize) {
        // SAFETY: the caller vouches that each cursor is before a value of this attribute.
        unsafe {
            if let (-1, &[target]) = (self.kind.len, &self.targets[..]) {
                let Column { words, lens, .. } = &mut columns[target];
                let values = words[at..].iter_mut().zip(&mut lens[at..]);
                return values.zip(cursors).for_each(|((word, len), cursor)| (*word, *len) = self.pass_varlena(cursor));
            }
            let mask = self.alignment - 1;
            if let (len @ 0.., &[target]) = (self.kind.len, &self.targets[..]) {
                let pass = |cursor: &mut usize| {
                    let address = (*cursor + mask) & !mask;
                    *cursor = address + len as usize;
                    address
                };
                return self.read_all(cursors.iter_mut().map(pass), &mut columns[target], at);
            }
            match self.kind.len {
                -1 => cursors.iter_mut().for_each(|cursor| *cursor = self.locate(*cursor)),
                _ => cursors.iter_mut().for_each(|cursor| *cursor = (*cursor + mask) & !mask),
            }
            for &target in &self.targets {
                self.read_all(cursors.iter().copied(), &mut columns[target], at);
            }
            match self.kind.len {
                len @ 0.. => cursors.iter_mut().for_each(|cursor| *cursor += len as usize),
                _ => cursors.iter_mut().for_each(|cursor| *cursor += self.size(*cursor)),
            }
        }
    }

    /// Passes so many varlenas, up to four in one visit of each tuple.
    ///
    /// # Safety
    /// That many values with this attribute's alignment must follow each cursor.
    unsafe fn skip_varlenas(&self, cursors: &mut [usize], count: usize) {
        macro_rules! pass {
            ($count:literal) => {
                for cursor in cursors.iter_mut() {
                    let mut next = *cursor;
                    // SAFETY: the caller vouches for the values.
                    (0..$count).for_each(|_| _ = unsafe { self.pass_varlena(&mut next) });
                    *cursor = next;
                }
            };
        }
        (0..count / 4).for_each(|_| pass!(4));
        match count % 4 {
            0 => {}
            1 => pass!(1),
            2 => pass!(2),
            _ => pass!(3),
        }
    }

    /// Passes so many values of this length.
    #[inline(always)]
    fn skip(&self, cursors: &mut [usize], counts: impl Iterator<Item = usize>) {
        let (mask, len) = (self.alignment - 1, self.kind.len as usize);
        for (cursor, count) in cursors.iter_mut().zip(counts) {
            *cursor = select_unpredictable(count > 0, ((*cursor + mask) & !mask) + count * len, *cursor);
        }
    }

    /// Passes an attribute that may be NULL, and is a varlena or has a fixed length. It has at most one target.
    ///
    /// # Safety
    /// A value of this attribute must follow each cursor for which `has_value` says so.
    #[inline(always)]
    unsafe fn walk_references(
        &self,
        has_value: impl Iterator<Item = bool>,
        cursors: &mut [usize],
        columns: &mut [Column],
        at: usize,
    ) {
        const EMPTY: &u32 = &(if cfg!(target_endian = "little") { 0x03 } else { 0x81 << 24 });
        let count = cursors.len();
        let values = has_value.zip(cursors).map(|(is_present, cursor)| {
            let mut next = select_unpredictable(is_present, *cursor, std::ptr::from_ref(EMPTY) as usize);
            // SAFETY: a value follows, or else an empty varlena.
            let (address, size) = unsafe {
                if self.kind.len == -1 {
                    self.pass_varlena(&mut next)
                } else {
                    let address = self.locate(next);
                    next = address + self.kind.len as usize;
                    (address as u64, self.kind.len as u32)
                }
            };
            *cursor = select_unpredictable(is_present, next, *cursor);
            (select_unpredictable(is_present, address, 0), select_unpredictable(is_present, size, 0), !is_present)
        });
        let Some(&target) = self.targets.first() else { return values.for_each(drop) };
        let Column { words, lens, nulls, has_nulls, .. } = &mut columns[target];
        let rows = words[at..].iter_mut().zip(&mut lens[at..]).zip(&mut nulls[at..]).zip(values);
        rows.for_each(|(((word, len), null), value)| (*word, *len, *null) = value);
        *has_nulls |= nulls[at..at + count].contains(&true);
    }

    /// Passes an attribute that is passed by value and may be NULL, with no branch on that. It has at most one target.
    ///
    /// # Safety
    /// As for `walk_references`.
    #[inline(always)]
    unsafe fn walk_words(
        &self,
        has_value: impl Iterator<Item = bool>,
        cursors: &mut [usize],
        columns: &mut [Column],
        at: usize,
    ) {
        const ZERO: &u64 = &0;
        let (mask, len, count) = (self.alignment - 1, self.kind.len as usize, cursors.len());
        let values = has_value.zip(cursors).map(|(is_present, cursor)| {
            let address = (*cursor + mask) & !mask;
            *cursor = select_unpredictable(is_present, address + len, *cursor);
            (select_unpredictable(is_present, address, std::ptr::from_ref(ZERO) as usize), !is_present)
        });
        let Some(&target) = self.targets.first() else { return values.for_each(drop) };
        let Column { words, nulls, has_nulls, .. } = &mut columns[target];
        let rows = words[at..].iter_mut().zip(&mut nulls[at..]).zip(values);
        // SAFETY: each address is that of a value, or of the zero.
        unsafe {
            match len {
                1 => rows.for_each(|((word, null), value)| (*word, *null) = (*(value.0 as *const i8) as u64, value.1)),
                2 => rows.for_each(|((word, null), value)| (*word, *null) = (*(value.0 as *const i16) as u64, value.1)),
                4 => rows.for_each(|((word, null), value)| (*word, *null) = (*(value.0 as *const i32) as u64, value.1)),
                _ => rows.for_each(|((word, null), value)| (*word, *null) = (*(value.0 as *const u64), value.1)),
            }
        }
        *has_nulls |= nulls[at..at + count].contains(&true);
    }

    /// Passes an attribute that may be NULL or missing.
    ///
    /// # Safety
    /// Each cursor must be after the attribute before in its tuple.
    unsafe fn walk_each(
        &self,
        index: usize,
        tuples: &[Tuple],
        cursors: &mut [usize],
        columns: &mut [Column],
        at: usize,
    ) {
        for (row, (&tuple, cursor)) in (at..).zip(tuples.iter().zip(cursors)) {
            // SAFETY: the caller vouches for the tuple, and only a value that it has is read.
            unsafe {
                if index >= attribute_count(tuple) {
                    for &target in &self.targets {
                        self.kind.put(
                            &mut columns[target],
                            row,
                            self.missing.unwrap_or(0.into()),
                            self.missing.is_none(),
                        );
                    }
                } else if presence(tuple, index / 8) >> (index % 8) & 1 == 0 {
                    self.targets.iter().for_each(|&target| columns[target].set_null(row));
                } else {
                    let address = self.locate(*cursor);
                    for &target in &self.targets {
                        self.read_all(std::iter::once(address), &mut columns[target], row);
                    }
                    *cursor = address + self.size(address);
                }
            }
        }
    }
}
