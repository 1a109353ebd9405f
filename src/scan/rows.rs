//! Any plan as a source, a row at a time through `ExecProcNode`.

use pgrx::pg_sys::PlanState;

use super::{BatchSource, Sink, Wanted};
use crate::pg::error::guard;
use crate::pg::executor::{in_context, next_row};
use crate::pg::{Pg, sys, unguarded};

/// Any next row may be long in coming, so an eager sink gets at most this fraction of the rows before it.
const EAGER_SHARE: usize = 8;

pub struct RowReader<'e> {
    child: Pg<'e, PlanState>,
    wanted: Vec<Wanted>,
    rows_read: usize,
}

impl<'e> RowReader<'e> {
    /// # Safety
    /// As for [`open`](super::open).
    pub unsafe fn new(child: Pg<'e, PlanState>, wanted: &[Wanted]) -> Self {
        Self { child, wanted: wanted.to_vec(), rows_read: 0 }
    }
}

// SAFETY: `accept` copies the values before the child makes its next row.
unsafe impl BatchSource for RowReader<'_> {
    fn next_batch(&mut self, sink: &mut Sink) -> bool {
        let (child, wanted) = (self.child, &self.wanted[..]);
        let needed = wanted.iter().map(|column| column.source + 1).max().unwrap_or(0);
        let has_references = wanted.iter().any(|column| !column.kind.by_value);
        let before = sink.batch.len;
        let end = if sink.is_eager { before + self.rows_read / EAGER_SHARE + 1 } else { usize::MAX };
        // SAFETY: the slot has the child's columns, and the loop owns nothing.
        let has_more = guard(|guard| unsafe {
            if child.awaits_rescan() {
                sys::ExecReScan(child);
            }
            while sink.room() > 0 && sink.batch.len < end {
                let Some(slot) = next_row(guard, child) else { return false };
                if (slot.tts_nvalid() as usize) < needed {
                    unguarded::slot_getsomeattrs_int(guard, slot.raw(), needed as i32);
                }
                let (row, values, nulls) = (sink.batch.len, (*slot.raw()).tts_values, (*slot.raw()).tts_isnull);
                let put = |column: &Wanted, sink: &mut Sink| {
                    let (value, is_null) = (*values.add(column.source), *nulls.add(column.source));
                    column.kind.put(&mut sink.batch.columns[column.target], row, value, is_null);
                };
                if has_references {
                    let scratch = sink.scratch.ecxt_per_tuple_memory();
                    in_context(scratch, || wanted.iter().for_each(|column| put(column, sink)));
                    sink.accept(wanted, 1);
                } else {
                    wanted.iter().for_each(|column| put(column, sink));
                    sink.batch.len += 1;
                }
            }
            true
        });
        self.rows_read += sink.batch.len - before;
        has_more
    }

    fn rescan(&mut self) {
        self.rows_read = 0;
    }
}
