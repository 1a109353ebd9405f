//! The node's children and expressions, as the engine's inputs.

use std::ops::Range;

use pgrx::pg_sys::{self, CustomScanState, ExprContext, PlanState};
use winnow_engine::host::Sieve;
use winnow_engine::{Batch, Column, Output, Plan, Side};

use super::calls::{mark_filled, reset};
use super::columns::Columns;
use super::datum::{Arena, Sink, Wanted};
use super::keys::Keys;
use super::reader::Reader;
use super::recheck::Recheck;
use crate::pg::error::guard;
use crate::pg::node::{Pg, items};
use crate::pg::spec::{Exprs, NodeSpec, ReadAhead};
use crate::pg::sys;

/// With modest read-ahead, a batch is at most this fraction of the rows read before it.
const MODEST_SHARE: usize = 8;

struct Input {
    child: Pg<PlanState>,
    reader: Reader,
    read_ahead: ReadAhead,
    rows_read: usize,
    is_exhausted: bool,
}

/// What the inputs of one side share.
struct SideState {
    wanted: Vec<Wanted>,
    keys: Keys,
    /// These hold the current batch's values, its keys, and what was detoasted for those.
    arena: Arena,
    key_arena: Arena,
    context: Pg<ExprContext>,
    /// Rows that were cut from the end of the current batch, because its keys grew large.
    postponed: Range<usize>,
}

pub struct Inputs {
    inputs: Vec<Input>,
    sides: [SideState; 2],
    recheck: Recheck,
    /// It is reset for each row that an expression sees.
    expr_context: Pg<ExprContext>,
    batch_rows: usize,
    batch_bytes: usize,
    /// The parent is sure to want this many rows.
    first_rows: usize,
    has_hidden_rows: bool,
}

/// Whether the statement has row security or a security barrier. A view that is changed no longer says if it is one.
fn hides_rows(estate: Pg<pg_sys::EState>) -> bool {
    let is_change = Pg::of(estate.es_plannedstmt).commandType != pg_sys::CmdType::CMD_SELECT;
    // SAFETY: this only reads the catalog.
    let has_policies = |table| unsafe { sys::check_enable_rls(table, pg_sys::InvalidOid, true) } != pg_sys::CheckEnableRlsResult::RLS_NONE as i32;
    items::<pg_sys::RangeTblEntry>(estate.es_range_table).any(|entry| {
        entry.security_barrier
            || (is_change && entry.relkind as u8 == pg_sys::RELKIND_VIEW)
            || has_policies(entry.relid)
    })
}

impl Inputs {
    pub fn new(node: Pg<CustomScanState>, spec: &NodeSpec, columns: &Columns, exprs: Exprs) -> Self {
        let children: Vec<Pg<PlanState>> = items(node.custom_ps).collect();
        let inputs = spec.input_children().enumerate().map(|(input, child)| {
            let read_ahead = if input == 0 { ReadAhead::Freely } else { spec.read_ahead };
            let reader = Reader::new(children[child], columns.sides[input.min(1)].wanted.clone(), read_ahead);
            Input { child: children[child], reader, read_ahead, rows_read: 0, is_exhausted: false }
        });
        // The scan slot may still hold the row that we last returned, so expressions get another.
        // SAFETY: the executor state owns the slot and the contexts.
        let new_context = unsafe {
            let (estate, descriptor) = (node.ss.ps.state, (*node.ss.ss_ScanTupleSlot).tts_tupleDescriptor);
            let slot = Pg::of(sys::ExecInitExtraTupleSlot(estate, descriptor, &raw const pg_sys::TTSOpsVirtual));
            mark_filled(slot, (*descriptor).natts as usize);
            move || {
                let mut context = Pg::of(sys::CreateExprContext(estate));
                context.ecxt_scantuple = slot.raw();
                context
            }
        };
        let sides = [Side::Build, Side::Probe].map(|side| {
            let columns = &columns.sides[side as usize];
            let keys = Keys::new(node.view(), spec, side, columns);
            SideState {
                wanted: columns.wanted.clone(),
                keys,
                arena: Arena::default(),
                context: new_context(),
                key_arena: Arena::default(),
                postponed: 0..0,
            }
        });
        Self {
            inputs: inputs.collect(),
            sides,
            recheck: Recheck::new(node.view(), spec, columns, exprs.residual),
            expr_context: new_context(),
            batch_rows: 0,
            batch_bytes: 0,
            first_rows: spec.head_start.map_or(0, |head_start| head_start.rows),
            has_hidden_rows: hides_rows(Pg::of(node.ss.ps.state)),
        }
    }

    pub fn fit_to(&mut self, plan: &Plan) {
        (self.batch_rows, self.batch_bytes) = (plan.batch_rows(), plan.batch_bytes());
        self.sides.iter_mut().for_each(|side| side.keys.fit_to(plan));
    }

    pub fn child(&self, input: usize) -> Pg<PlanState> {
        self.inputs[input].child
    }

    pub fn free_buffers(&mut self) {
        for side in &mut self.sides {
            (side.arena, side.key_arena) = Default::default();
            // SAFETY: no batch is in use, and we are under a guard.
            guard(|| unsafe { reset(side.context) });
        }
    }

    /// Makes the inputs from `first` on start again.
    pub fn rescan(&mut self, first: usize) {
        (first..self.inputs.len()).for_each(|input| self.restart(input));
    }

    /// A child with changed parameters rescans when it is next read.
    pub fn restart(&mut self, input: usize) {
        self.sides[input.min(1)].postponed = 0..0;
        let input = &mut self.inputs[input];
        input.reader.reset();
        (input.rows_read, input.is_exhausted) = (0, false);
        if input.child.chgParam.is_null() {
            // SAFETY: the child is ours.
            guard(|| unsafe { crate::pg::unguarded::ExecReScan(input.child.raw()) });
        }
    }

    pub fn read(&mut self, input: usize, batch: &mut Batch, limit: usize, sieve: Option<&mut dyn Sieve>) -> bool {
        let (side, input) = (&mut self.sides[input.min(1)], &mut self.inputs[input]);
        side.key_arena.reset();
        // SAFETY: the engine is done with the batch before, and we are under a guard.
        guard(|| unsafe { reset(side.context) });
        batch.len = side.postponed.len();
        if batch.len > 0 {
            let rows = std::mem::take(&mut side.postponed);
            side.wanted.iter().for_each(|wanted| batch.columns[wanted.target].move_to_front(rows.clone()));
            return true;
        }
        for wanted in &side.wanted {
            let column = &mut batch.columns[wanted.target];
            if !column.is_used() {
                *column = Column::new(self.batch_rows);
            }
            column.clear_nulls();
        }
        side.arena.reset();
        let is_wanted = input.rows_read < self.first_rows;
        let allowed = match input.read_ahead {
            ReadAhead::Freely => limit,
            ReadAhead::Modestly if is_wanted => self.first_rows - input.rows_read,
            ReadAhead::Modestly => input.rows_read / MODEST_SHARE + 1,
            ReadAhead::Never => 1,
        };
        let mut sink = Sink {
            batch,
            arena: &mut side.arena,
            scratch: side.context.ecxt_per_tuple_memory,
            limit: limit.min(allowed),
            bytes_left: self.batch_bytes,
            is_eager: input.read_ahead != ReadAhead::Freely && !is_wanted,
            sieve: sieve.map(|sieve| sieve as _),
            sifted: 0,
            has_hidden_rows: self.has_hidden_rows,
        };
        // SAFETY: we are under a guard.
        guard(|| unsafe {
            while sink.batch.len + sink.sifted == 0 && !input.is_exhausted {
                input.is_exhausted = !input.reader.read(&mut sink);
            }
        });
        let rows = sink.batch.len + sink.sifted;
        input.rows_read += rows;
        rows > 0
    }

    pub fn compute_keys(&mut self, input: usize, batch: &mut Batch) {
        let side = &mut self.sides[input.min(1)];
        if side.keys.is_trivial() {
            return;
        }
        let read = batch.len;
        // SAFETY: the batch has just been read from this side, and we are under a guard.
        guard(|| unsafe { side.keys.compute(batch, side.context, self.expr_context, &mut side.key_arena) });
        side.postponed = batch.len..read;
    }

    pub fn recheck(&mut self, pairs: &Output, matches: &mut [bool]) {
        // SAFETY: the context has our slot, and we are under a guard.
        guard(|| unsafe { self.recheck.apply(pairs, matches, self.expr_context) });
    }
}
