//! A participant's own array from a dense integer key to its row in a finished table, as a dimension's ids allow.

use super::perfect::is_worth;
use super::table::{Hit, Table};
use crate::rows::{Layout, Row};
use crate::runtime::{Context, ReservedWords};

const BUCKETS_AT_ONCE: usize = 256;
/// The rows of so few keys stay in the cache.
const CACHED_KEYS: usize = 4096;

pub struct DirectIndex {
    least: u64,
    /// The address of each key's row, or zero. One more zero stands for all other keys.
    rows: ReservedWords,
}

impl DirectIndex {
    /// `None` if the keys are sparse, or the participant has no room.
    ///
    /// # Safety
    /// The table must be ready for every hash, and hold rows of the layout, whose key is a lone word.
    pub unsafe fn of(cx: &mut Context, table: &Table, layout: &Layout) -> Option<Self> {
        let (mut rows, mut keys) = (Vec::new(), Vec::new());
        // The keys are read in a loop of their own, so that their cache misses overlap.
        // SAFETY: the caller vouches for it.
        let mut each = |cx: &mut Context, visit: &mut dyn FnMut(&[u64], &[Row]) -> bool| unsafe {
            table.regions.iter().flat_map(|region| region.parts(BUCKETS_AT_ONCE)).all(|part| {
                cx.check_interrupts();
                table.list_rows(part, &mut rows);
                keys.clear();
                keys.extend(rows.iter().map(|row| row.word(layout.state)));
                visit(&keys, &rows)
            })
        };
        let spare = cx.budget.room.saturating_sub(cx.participant.memory.held());
        let (mut least, mut greatest, mut count) = (i64::MAX, i64::MIN, 0);
        let fits = each(cx, &mut |keys, _| {
            keys.iter().for_each(|&key| (least, greatest) = (least.min(key as i64), greatest.max(key as i64)));
            count += keys.len();
            count == 0 || greatest.abs_diff(least) < spare.saturating_sub(1) as u64
        });
        let span =
            (fits && count > 0).then(|| greatest.abs_diff(least) as usize + 1).filter(|&span| is_worth(span, count))?;
        let mut this = Self { least: least as u64, rows: cx.zeroed(span + 1) };
        each(cx, &mut |keys, rows| {
            let (least, slots) = (this.least, &mut *this.rows);
            keys.iter().zip(rows).for_each(|(key, row)| slots[key.wrapping_sub(least) as usize] = row.address());
            true
        });
        Some(this)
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
