//! The keys of jsonb values and arrays, in which equal values have equal bytes.
//!
//! Both stored formats are fixed, since pg_upgrade keeps data files. Offsets are aligned as they would be after a header
//! of four bytes, though a short value has lost that.

use pgrx::varlena::{vardata_any, varsize_any, varsize_any_exhdr};
use serde::{Deserialize, Serialize};

use super::numeric;
use crate::pg::error::check_interrupts;

const JSONB_COUNT: u32 = 0x0FFF_FFFF;
const JSONB_OBJECT: u32 = 0x2000_0000;
/// An entry has a member's type, and its length or else the offset of its end.
const ENTRY_TYPE: u32 = 0x7000_0000;
const ENTRY_HAS_OFFSET: u32 = 0x8000_0000;
const ENTRY_NUMERIC: u32 = 0x1000_0000;
const ENTRY_CONTAINER: u32 = 0x5000_0000;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Elements {
    /// They have no padding, and are equal only if their bytes are.
    Fixed,
    Strings,
    Numerics,
}

fn word(bytes: &[u8], index: usize) -> u32 {
    u32::from_ne_bytes(bytes.as_chunks().0[index])
}

/// The contents of the varlena at the start of the bytes, and its whole size.
fn varlena(bytes: &[u8]) -> (&[u8], usize) {
    let mut header = [0u32; 2];
    let known = bytes.len().min(4);
    bytemuck::bytes_of_mut(&mut header)[..known].copy_from_slice(&bytes[..known]);
    let header = header.as_ptr().cast();
    // SAFETY: these read only the header, of which this is an aligned copy.
    let (start, len, size) =
        unsafe { (vardata_any(header).addr() - header.addr(), varsize_any_exhdr(header), varsize_any(header)) };
    (&bytes[start..start + len], size)
}

/// Puts the length first: in one byte, or else in five.
#[inline(always)]
fn append_counted(key: &mut Vec<u8>, append: impl FnOnce(&mut Vec<u8>)) {
    let start = key.len();
    key.push(u8::MAX);
    append(key);
    match key.len() - start - 1 {
        len @ ..255 => key[start] = len as u8,
        len => drop(key.splice(start + 1..start + 1, (len as u32).to_ne_bytes())),
    }
}

/// An object's keys are stored in a fixed order, so only numbers and offsets can differ between equal values.
pub fn jsonb_key(stored: &[u8], key: &mut Vec<u8>) {
    let (mut next, mut pending) = (Some(stored), Vec::new());
    while let Some(container) = next {
        check_interrupts();
        let header = word(container, 0);
        let count = ((header & JSONB_COUNT) as usize) << usize::from(header & JSONB_OBJECT != 0);
        let (members, mut start) = (&container[4 + 4 * count..], 0usize);
        key.extend(header.to_ne_bytes());
        for entry in (1..=count).map(|index| word(container, index)) {
            let end = (entry & JSONB_COUNT) as usize + if entry & ENTRY_HAS_OFFSET == 0 { start } else { 0 };
            let aligned = || &members[start.next_multiple_of(4)..end];
            key.push(((entry & ENTRY_TYPE) >> 28) as u8);
            match entry & ENTRY_TYPE {
                ENTRY_CONTAINER => pending.push(aligned()),
                ENTRY_NUMERIC => append_counted(key, |key| numeric::append_key(varlena(aligned()).0, key)),
                _ => append_counted(key, |key| key.extend_from_slice(&members[start..end])),
            }
            start = end;
        }
        next = pending.pop();
    }
}

/// An array may have a bitmap though it has no NULL, and any bits past the end of that.
pub fn array_key(stored: &[u8], elements: Elements, key: &mut Vec<u8>) {
    let (dimensions, data_offset) = (word(stored, 0) as usize, word(stored, 1) as usize);
    let count =
        if dimensions == 0 { 0 } else { (0..dimensions).map(|index| word(stored, 3 + index) as usize).product() };
    let (bounds, rest) = stored[12..].split_at(8 * dimensions);
    key.push(dimensions as u8);
    key.extend_from_slice(bounds);
    let mut values = rest;
    append_counted(key, |key| {
        if data_offset != 0 {
            values = &stored[data_offset - 4..];
            let nulls = (0..count as u32).filter(|&index| rest[index as usize / 8] >> (index % 8) & 1 == 0);
            key.extend(nulls.flat_map(u32::to_ne_bytes));
        }
    });
    if elements == Elements::Fixed {
        return key.extend_from_slice(values);
    }
    while !values.is_empty() {
        let (value, size) = varlena(values);
        match elements {
            Elements::Numerics => append_counted(key, |key| numeric::append_key(value, key)),
            _ => append_counted(key, |key| key.extend_from_slice(value)),
        }
        values = &values[size.next_multiple_of(4).min(values.len())..];
    }
}
