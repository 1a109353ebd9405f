//! The node's children and expressions, as the engine's inputs.

use std::ops::Range;

use pgrx::pg_sys::{ExprContext, PlanState};
use winnow_engine::hash::RuntimeFilter;
use winnow_engine::join::{self as engine, Output, Plan};
use winnow_engine::rows::{Batch, Column};

use super::Spec;
use super::confirm::Confirmation;
use super::layout::Layout;
use crate::analysis::hazards::ReadAhead;
use crate::analysis::plans::hides_rows;
use crate::expr::datum::Arena;
use crate::expr::keys::{BatchSize, Keys};
use crate::node::{Started, open_own};
use crate::pg::error::guard;
use crate::pg::executor::{reset, scan_contexts};
use crate::pg::{Pg, sys};
use crate::scan::{self, Access, Sink, Source, Wanted};

/// With modest read-ahead, a batch is at most this fraction of the rows read before it.
const MODEST_SHARE: usize = 8;

struct Input<'e> {
    child: Pg<'e, PlanState>,
    source: Source<'e>,
    read_ahead: ReadAhead,
    rows_read: usize,
    is_exhausted: bool,
}

/// What the inputs of one side share.
struct SideState<'e> {
    wanted: Vec<Wanted>,
    keys: Keys<'e>,
    /// These hold the current batch's values, its keys, and what was detoasted for those.
    arena: Arena,
    key_arena: Arena,
    context: Pg<'e, ExprContext>,
    /// Rows that were cut from the end of the current batch, because its keys grew large.
    postponed: Range<usize>,
}

pub struct Inputs<'e> {
    inputs: Vec<Input<'e>>,
    sides: [SideState<'e>; 2],
    confirmation: Confirmation<'e>,
    /// It is reset for each row that an expression sees.
    expr_context: Pg<'e, ExprContext>,
    batch_size: BatchSize,
    has_hidden_rows: bool,
}

impl<'e> Inputs<'e> {
    pub fn new(node: &Started<'e>, spec: &Spec, layout: &Layout<'e>, plan: &Plan) -> Self {
        let (state, estate) = (node.state(), node.state().state());
        let inputs = spec.input_children().enumerate().map(|(input, child)| {
            let child = state.custom_ps().get(child).expect("a child for each input");
            let read_ahead = if input == 0 { ReadAhead::Freely } else { spec.read_ahead };
            // SAFETY: the layout was worked out from the children's target lists, and `restart_from` rescans both.
            let source =
                unsafe { scan::open(child, &layout.sides[input.min(1)].wanted, Access { read_ahead, open_own }) };
            Input { child, source, read_ahead, rows_read: 0, is_exhausted: false }
        });
        // SAFETY: keys and the residual set the columns that they read.
        let [build_context, probe_context, expr_context] = unsafe { scan_contexts(state) };
        let sides =
            [(&layout.sides[0], build_context), (&layout.sides[1], probe_context)].map(|(side, context)| SideState {
                wanted: side.wanted.clone(),
                // SAFETY: the layout has the expressions of the node's plan.
                keys: unsafe { Keys::new(**state, &side.keys, side.key_inputs.clone()) },
                arena: Arena::default(),
                context,
                key_arena: Arena::default(),
                postponed: 0..0,
            });
        let mut this = Self {
            inputs: inputs.collect(),
            sides,
            confirmation: Confirmation::new(node, spec, layout),
            expr_context,
            batch_size: BatchSize::default(),
            has_hidden_rows: hides_rows(estate.es_plannedstmt()),
        };
        this.fit_to(plan);
        this
    }

    pub fn fit_to(&mut self, plan: &Plan) {
        self.batch_size = BatchSize { rows: plan.batch_rows(), bytes: plan.batch_bytes() };
    }

    pub fn child(&self, input: usize) -> Pg<'e, PlanState> {
        self.inputs[input].child
    }

    /// For use when no run is going on.
    pub fn free_buffers(&mut self) {
        for side in &mut self.sides {
            (side.arena, side.key_arena) = Default::default();
            // SAFETY: the context holds only what belongs to the last batch.
            guard(|guard| unsafe { reset(guard, side.context) });
        }
    }

    /// Makes the inputs from `first` on start again. A child with changed parameters rescans when it is next read.
    pub fn restart_from(&mut self, first: usize) {
        for (index, input) in self.inputs.iter_mut().enumerate().skip(first) {
            self.sides[index.min(1)].postponed = 0..0;
            input.source.rescan();
            (input.rows_read, input.is_exhausted) = (0, false);
            if !input.child.awaits_rescan() {
                // SAFETY: the child is ours.
                unsafe { sys::ExecReScan(input.child) };
            }
        }
    }
}

// SAFETY: a batch's values are in the side's arenas and context, which are reset only when that side is next read.
unsafe impl engine::Inputs for Inputs<'_> {
    fn read(&mut self, input: usize, batch: &mut Batch, limit: usize, filter: Option<&mut dyn RuntimeFilter>) -> bool {
        let (side, input) = (&mut self.sides[input.min(1)], &mut self.inputs[input]);
        side.key_arena.reset();
        // SAFETY: the engine is done with the batch before.
        guard(|guard| unsafe { reset(guard, side.context) });
        batch.len = side.postponed.len();
        if batch.len > 0 {
            let rows = std::mem::take(&mut side.postponed);
            side.wanted.iter().for_each(|wanted| batch.columns[wanted.target].move_to_front(rows.clone()));
            return true;
        }
        for wanted in &side.wanted {
            let column = &mut batch.columns[wanted.target];
            if !column.is_used() {
                *column = Column::new(self.batch_size.rows);
            }
            column.clear_nulls();
        }
        side.arena.reset();
        let allowed = match input.read_ahead {
            ReadAhead::Freely => limit,
            ReadAhead::Modestly => input.rows_read / MODEST_SHARE + 1,
            ReadAhead::Never => 1,
        };
        let mut sink = Sink {
            batch,
            arena: &mut side.arena,
            scratch: side.context,
            limit: limit.min(allowed),
            bytes_left: self.batch_size.bytes,
            is_eager: input.read_ahead != ReadAhead::Freely,
            filter: filter.map(|filter| filter as _),
            rejected: 0,
            has_hidden_rows: self.has_hidden_rows,
        };
        while sink.batch.len + sink.rejected == 0 && !input.is_exhausted {
            input.is_exhausted = !input.source.next_batch(&mut sink);
        }
        let rows = sink.batch.len + sink.rejected;
        input.rows_read += rows;
        rows > 0
    }

    unsafe fn compute_keys(&mut self, input: usize, batch: &mut Batch) {
        let side = &mut self.sides[input.min(1)];
        if side.keys.is_trivial() {
            return;
        }
        let read = batch.len;
        // SAFETY: the batch has just been read from this side, and the context has our slot.
        unsafe { side.keys.compute(batch, side.context, self.expr_context, &mut side.key_arena, self.batch_size) };
        side.postponed = batch.len..read;
    }

    unsafe fn confirm(&mut self, pairs: &Output, matches: &mut [bool]) {
        // SAFETY: the pairs are the engine's, and the context has our slot.
        unsafe { self.confirmation.apply(pairs, matches, self.expr_context) };
    }
}
