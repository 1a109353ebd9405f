//! What a participant makes for itself of a finished table whose key is a dense integer, as a dimension's ids are: an
//! array from key to row, and a bit for each key.

use super::perfect::is_worth;
use super::table::{Hit, Table};
use crate::rows::{Layout, Row};
use crate::runtime::{Context, ReservedWords};

const BUCKETS_AT_ONCE: usize = 256;
/// The rows of so few keys stay in the cache.
const CACHED_KEYS: usize = 4096;

/// The keys are read in a loop of their own, so that their cache misses overlap. False once `visit` has said so.
///
/// # Safety
/// The table must be ready for every hash, and hold rows of the layout, whose key is a lone word.
unsafe fn each_key(
    cx: &mut Context,
    table: &Table,
    layout: &Layout,
    mut visit: impl FnMut(&[u64], &[Row]) -> bool,
) -> bool {
    let (mut rows, mut keys) = (Vec::new(), Vec::new());
    // SAFETY: the caller vouches for it.
    table.regions.iter().flat_map(|region| region.parts(BUCKETS_AT_ONCE)).all(|part| unsafe {
        cx.check_interrupts();
        table.list_rows(part, &mut rows);
        keys.clear();
        keys.extend(rows.iter().map(|row| row.word(layout.state)));
        visit(&keys, &rows)
    })
}

/// The least key, and zeroed words for the keys from there on, and for one more that stands for all others.
/// `None` if the keys are sparse, or the participant has no room.
///
/// # Safety
/// As for [`each_key`].
unsafe fn cover(cx: &mut Context, table: &Table, layout: &Layout, keys_in_word: u64) -> Option<(u64, ReservedWords)> {
    let spare = cx.budget.room.saturating_sub(cx.participant.memory.held());
    let (mut least, mut greatest, mut count) = (i64::MAX, i64::MIN, 0);
    let measure = |keys: &[u64], _: &[Row]| {
        keys.iter().for_each(|&key| (least, greatest) = (least.min(key as i64), greatest.max(key as i64)));
        count += keys.len();
        count == 0 || greatest.abs_diff(least) / keys_in_word < spare.saturating_sub(1) as u64
    };
    // SAFETY: the caller vouches for it.
    (unsafe { each_key(cx, table, layout, measure) } && count > 0).then_some(())?;
    let words = (greatest.abs_diff(least) / keys_in_word) as usize + 1;
    is_worth(words, count).then(|| (least as u64, cx.zeroed(words + 1)))
}

pub struct DirectBits {
    least: u64,
    words: ReservedWords,
}

impl DirectBits {
    /// # Safety
    /// As for [`DirectIndex::of`].
    pub unsafe fn of(cx: &mut Context, table: &Table, layout: &Layout) -> Option<Self> {
        // SAFETY: the caller vouches for it.
        unsafe {
            let (least, mut words) = cover(cx, table, layout, 64)?;
            each_key(cx, table, layout, |keys, _| {
                let bits = keys.iter().map(|key| key.wrapping_sub(least));
                bits.for_each(|bit| words[(bit / 64) as usize] |= 1 << (bit % 64));
                true
            });
            Some(Self { least, words })
        }
    }

    /// Notes for each key whether the table has it.
    pub fn probe_all(&self, keys: &[u64], found: &mut [bool]) {
        let (words, outside) = (&*self.words, self.words.len() as u64 - 1);
        for (found, key) in found.iter_mut().zip(keys) {
            let bit = key.wrapping_sub(self.least);
            *found = words[(bit / 64).min(outside) as usize] >> (bit % 64) & 1 == 1;
        }
    }
}

pub struct DirectIndex {
    least: u64,
    /// The address of each key's row, or zero.
    rows: ReservedWords,
}

impl DirectIndex {
    /// `None` if the keys are sparse, or the participant has no room.
    ///
    /// # Safety
    /// The table must be ready for every hash, and hold rows of the layout, whose key is a lone word.
    pub unsafe fn of(cx: &mut Context, table: &Table, layout: &Layout) -> Option<Self> {
        // SAFETY: the caller vouches for it.
        unsafe {
            let (least, mut slots) = cover(cx, table, layout, 1)?;
            each_key(cx, table, layout, |keys, rows| {
                keys.iter().zip(rows).for_each(|(key, row)| slots[key.wrapping_sub(least) as usize] = row.address());
                true
            });
            Some(Self { least, rows: slots })
        }
    }

    /// # Safety
    /// The table must still be ready, and the layout be its own.
    pub unsafe fn look_up(&self, layout: &Layout, keys: &[u64], chosen: &[u32], hits: &mut Vec<Hit>) {
        let (rows, outside) = (&*self.rows, self.rows.len() as u64 - 1);
        hits.resize(chosen.len(), Hit { probe: 0, row: Row::NONE });
        let (found, least, mut count) = (hits.as_mut_slice(), self.least, 0);
        for &probe in chosen {
            let address = rows[keys[probe as usize].wrapping_sub(least).min(outside) as usize];
            found[count] = Hit { probe, row: Row::at(address as *mut u64) };
            count += usize::from(address != 0);
        }
        hits.truncate(count);
        if rows.len() > CACHED_KEYS {
            // SAFETY: the hits are rows of the table.
            unsafe { layout.touch(hits.iter().map(|hit| hit.row)) };
        }
    }
}
