//! A participant's own array from a dense integer key to its row in a finished table, as a dimension's ids allow.

use super::perfect::is_worth;
use super::table::{Hit, Table};
use crate::rows::{Layout, Row, prefetch};
use crate::runtime::{Context, ReservedWords};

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
        // SAFETY: the caller vouches for it.
        let each = |cx: &mut Context, visit: &mut dyn FnMut(u64, Row) -> bool| unsafe {
            table.regions.iter().all(|&region| {
                cx.check_interrupts();
                table.rows_of(region).all(|row| visit(row.word(layout.state), row))
            })
        };
        let spare = cx.budget.room.saturating_sub(cx.participant.memory.held());
        let (mut least, mut greatest, mut count) = (i64::MAX, i64::MIN, 0);
        let fits = each(cx, &mut |key, _| {
            (least, greatest, count) = (least.min(key as i64), greatest.max(key as i64), count + 1);
            greatest.abs_diff(least) < spare.saturating_sub(1) as u64
        });
        let span =
            (fits && count > 0).then(|| greatest.abs_diff(least) as usize + 1).filter(|&span| is_worth(span, count))?;
        let mut this = Self { least: least as u64, rows: cx.zeroed(span + 1) };
        each(cx, &mut |key, row| {
            this.rows[key.wrapping_sub(this.least) as usize] = row.address();
            true
        });
        Some(this)
    }

    pub fn look_up(&self, keys: &[u64], chosen: &[u32], hits: &mut Vec<Hit>) {
        let (rows, outside) = (&*self.rows, self.rows.len() as u64 - 1);
        hits.clear();
        hits.extend(chosen.iter().map(|&probe| {
            let place = keys[probe as usize].wrapping_sub(self.least).min(outside);
            Hit { probe, row: Row::at(rows[place as usize] as *mut u64) }
        }));
        let mut kept = 0;
        for index in 0..hits.len() {
            let hit = hits[index];
            prefetch(hit.row.pointer());
            hits[kept] = hit;
            kept += usize::from(hit.row.address() != 0);
        }
        hits.truncate(kept);
    }
}
