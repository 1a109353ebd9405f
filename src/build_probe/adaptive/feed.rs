//! Running stock's Nested Loop on rows that we give it.
//!
//! During each call, the loop's outer child is a stand-in that returns one slice of the backlog. At the slice's end the
//! loop reports its own end, and waits for a new outer row, so it can be called again for the next slice.
//! The first slices can also come straight from the real child, which spares a first page the backlog's work.

use std::ops::Range;

use pgrx::pg_sys::{self, ExprContext, PlanState, TupleTableSlot, Var};
use winnow_engine::rows::{Batch, Column};

use crate::analysis::hazards::ReadAhead;
use crate::expr::datum::{Arena, Type};
use crate::node::{Started, open_own};
use crate::pg::error::guard;
use crate::pg::executor::{mark_filled, reset, scan_contexts, set_value};
use crate::pg::{Pg, sys};
use crate::scan::{self, Access, Sink, Source, Wanted};

const MAX_ROWS: usize = 256;
const MAX_BYTES: usize = 32 << 10;

#[repr(C)]
struct Feeder<'e> {
    base: PlanState,
    slot: Pg<'e, TupleTableSlot>,
    /// The outer side's columns that anything reads. The others are NULL.
    columns: Vec<usize>,
    /// Valid during a call of the loop. It is null if the rows come from `outer`.
    batch: *const Batch,
    rows: Range<usize>,
    outer: Pg<'e, PlanState>,
    outer_has_ended: bool,
}

/// # Safety
/// Only the loop may call it, during [`StockLoop::read`].
unsafe extern "C-unwind" fn next_outer_row(feeder: *mut PlanState) -> *mut TupleTableSlot {
    // SAFETY: the node is a `Feeder`, whose batch has these columns and rows. An error may jump over this frame.
    unsafe {
        let feeder = &mut *feeder.cast::<Feeder>();
        let Some(row) = feeder.rows.next() else { return std::ptr::null_mut() };
        let Some(batch) = feeder.batch.as_ref() else {
            let slot = (*feeder.outer.raw()).ExecProcNode.expect("an initialised node")(feeder.outer.raw());
            feeder.outer_has_ended = slot.is_null() || (*slot).tts_flags & pg_sys::TTS_FLAG_EMPTY as u16 != 0;
            feeder.rows.start -= usize::from(feeder.outer_has_ended);
            return slot;
        };
        for &position in &feeder.columns {
            let column = batch.columns.get_unchecked(position);
            set_value(feeder.slot, position, *column.words.get_unchecked(row), *column.nulls.get_unchecked(row));
        }
        feeder.slot.raw()
    }
}

pub struct StockLoop<'e> {
    node: Pg<'e, PlanState>,
    source: Source<'e>,
    feeder: Box<Feeder<'e>>,
    /// The length of the current slice, and how many of its rows the loop has taken.
    slice: Option<(usize, usize)>,
    batch: Batch,
    arena: Arena,
    scratch: Pg<'e, ExprContext>,
}

impl<'e> StockLoop<'e> {
    /// # Safety
    /// The loop must be the node's child, and return each column of the scan tuple that the node does.
    /// It must read no columns of its outer side but these.
    pub unsafe fn new(node: &Started<'e>, stock: Pg<'e, PlanState>, outer_columns: &[Wanted]) -> Self {
        let outer = stock.lefttree().expect("an input");
        let width = outer.plan().targetlist().len();
        let wanted = stock.plan().targetlist().iter().enumerate().filter_map(|(source, entry)| {
            let var = entry.expr().to::<Var>();
            let position = var.varattno() as usize - 1 + if var.varno() == pg_sys::INNER_VAR { width } else { 0 };
            let target = node.returned().binary_search(&position).ok()?;
            Some(Wanted { source, target, kind: Type::of(var.vartype()), is_key: false })
        });
        let wanted: Vec<Wanted> = wanted.collect();
        assert!(wanted.len() == node.returned().len());
        // SAFETY: the caller vouches for it. An expression takes a virtual slot wherever it expects another kind.
        unsafe {
            let slot = sys::ExecInitExtraTupleSlot(
                stock.state(),
                outer.ps_ResultTupleDesc(),
                &raw const pg_sys::TTSOpsVirtual,
            );
            (0..width).for_each(|position| set_value(slot, position, 0, true));
            mark_filled(slot, width);
            let base = PlanState { ExecProcNode: Some(next_outer_row), ..PlanState::default() };
            let columns = outer_columns.iter().map(|column| column.source).collect();
            let [scratch] = scan_contexts(node.state());
            Self {
                node: stock,
                source: scan::open(
                    stock,
                    &wanted,
                    Access { read_ahead: ReadAhead::Freely, is_drained: false, open_own },
                ),
                feeder: Box::new(Feeder {
                    base,
                    slot,
                    columns,
                    batch: std::ptr::null(),
                    rows: 0..0,
                    outer,
                    outer_has_ended: false,
                }),
                slice: None,
                batch: Batch::new(wanted.len(), 0..wanted.len(), MAX_ROWS),
                arena: Arena::default(),
                scratch,
            }
        }
    }

    pub fn node(&self) -> Pg<'e, PlanState> {
        self.node
    }

    pub fn has_slice(&self) -> bool {
        self.slice.is_some()
    }

    pub fn begin_slice(&mut self, len: usize) {
        self.slice = Some((len, 0));
    }

    /// The caller rescans the loop.
    pub fn forget_slice(&mut self) {
        (self.slice, self.feeder.outer_has_ended) = (None, false);
    }

    /// Whether a slice that came straight from the outer side has met its end.
    pub fn has_ended(&self) -> bool {
        self.feeder.outer_has_ended
    }

    /// Returns how many rows the loop has given, and the slice's length if it has ended.
    ///
    /// # Safety
    /// The slice must be in the batch from that row on, in each call, with live values of the outer side. If there is
    /// no batch, nothing else may have read the outer side in this scan.
    pub unsafe fn read(&mut self, rows: Option<(&Batch, usize)>, limit: usize) -> (usize, Option<usize>) {
        let ((len, taken), first) = (self.slice.expect("a slice has begun"), rows.map_or(0, |(_, first)| first));
        assert!(rows.is_none_or(|(rows, _)| first + len <= rows.len) && !self.node.awaits_rescan());
        self.batch.len = 0;
        self.batch.columns.iter_mut().for_each(Column::clear_nulls);
        self.arena.reset();
        let (node, outer) = (self.node, self.node.lefttree().expect("an input"));
        let mut sink = Sink::new(&mut self.batch, &mut self.arena, self.scratch, (limit.min(MAX_ROWS), MAX_BYTES));
        // SAFETY: the last batch is no longer in use. Only `ExecNestLoop` sees the stand-in, and only calls it.
        let has_more = unsafe {
            guard(|guard| reset(guard, self.scratch));
            if rows.is_none() && outer.awaits_rescan() {
                sys::ExecReScan(outer);
            }
            self.feeder.batch = rows.map_or(std::ptr::null(), |(rows, _)| rows);
            self.feeder.rows = first + taken..first + len;
            set!(node, lefttree: (&raw mut *self.feeder).cast());
            let _restore = scopeguard::guard((), |()| set!(node, lefttree: outer.raw()));
            self.source.next_batch(&mut sink)
        };
        let taken = self.feeder.rows.start - first;
        self.slice = has_more.then_some((len, taken));
        (self.batch.len, (!has_more).then_some(taken))
    }

    pub fn column(&self, index: usize) -> &Column {
        &self.batch.columns[index]
    }
}
