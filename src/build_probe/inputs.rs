//! The node's children and expressions, as the engine's inputs.

use std::ops::Range;

use pgrx::pg_sys::{ExprContext, PlanState};
use winnow_engine::hash::RuntimeFilter;
use winnow_engine::join::{self as engine, Output, Plan};
use winnow_engine::rows::{Batch, Column};

use super::Spec;
use super::backlog::{Backlog, KeyBits};
use super::confirm::Confirmation;
use super::key_filter::{FilterKeys, KeyFilter};
use super::layout::Layout;
use crate::analysis::hazards::ReadAhead;
use crate::analysis::plans::hides_rows;
use crate::expr::datum::Arena;
use crate::expr::keys::{BatchSize, Keys};
use crate::node::{Started, open_own};
use crate::pg::error::guard;
use crate::pg::executor::{reset, scan_contexts};
use crate::pg::{Pg, sys};
use crate::scan::filters::{Filter, renamed};
use crate::scan::{self, Access, Sink, Source, Wanted};

/// With modest read-ahead, a batch is at most this fraction of the rows read before it.
const MODEST_SHARE: usize = 8;
const FIRST_AHEAD_ROWS: usize = 16;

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
    /// `None` if the probe side cannot be filtered by its keys.
    filter_keys: Option<FilterKeys>,
    /// The start of the first probe input.
    backlog: Backlog,
    /// For the build and the probe side, the columns of a key that is an integer as it stands.
    integer_key: Option<[usize; 2]>,
    /// The keys of the backlog, if the table needs no others.
    probe_keys: Option<KeyBits>,
    /// A filter has left rows out of the table.
    is_thinned: bool,
}

impl<'e> Inputs<'e> {
    pub fn new(
        node: &Started<'e>,
        spec: &Spec,
        children: &[Pg<'e, PlanState>],
        layout: &Layout<'e>,
        plan: &Plan,
    ) -> Self {
        let (state, estate) = (node.state(), node.state().state());
        let inputs = spec.input_children().enumerate().map(|(input, child)| {
            let child = children[child];
            let read_ahead = if input == 0 { ReadAhead::Freely } else { spec.read_ahead };
            // SAFETY: the layout was worked out from the children's target lists, and `restart_from` rescans both.
            let source = unsafe {
                scan::open(
                    child,
                    &layout.sides[input.min(1)].wanted,
                    Access { read_ahead, is_drained: false, open_own },
                )
            };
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
            filter_keys: FilterKeys::new(&layout.sides[1].keys),
            backlog: Backlog::new(spec.backlog_bytes(node.limits().budget_bytes)),
            integer_key: layout.integer_key(),
            probe_keys: None,
            is_thinned: false,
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
        self.backlog.clear();
        self.probe_keys = None;
        for side in &mut self.sides {
            (side.arena, side.key_arena) = Default::default();
            // SAFETY: the context holds only what belongs to the last batch.
            guard(|guard| unsafe { reset(guard, side.context) });
        }
    }

    /// Makes the inputs from `first` on start again.
    pub fn restart_from(&mut self, first: usize) {
        (first..self.inputs.len()).for_each(|index| self.restart(index));
        if self.backlog.rows() > 0 {
            self.backlog.clear();
        }
    }

    /// A child with changed parameters rescans when it is next read.
    pub fn restart(&mut self, index: usize) {
        let input = &mut self.inputs[index];
        self.sides[index.min(1)].postponed = 0..0;
        input.source.rescan();
        (input.rows_read, input.is_exhausted) = (0, false);
        if !input.child.awaits_rescan() {
            // SAFETY: the child is ours.
            unsafe { sys::ExecReScan(input.child) };
        }
    }

    pub fn probe_columns(&self) -> &[Wanted] {
        &self.sides[1].wanted
    }

    pub fn backlog(&self) -> &Backlog {
        &self.backlog
    }

    /// Whether the backlog has all the probe rows that are left, and their keys can filter the build side.
    pub fn has_all_keys(&self) -> bool {
        self.inputs[1].is_exhausted && self.backlog.rows() > 0 && self.integer_key.is_some()
    }

    pub fn begin_table(&mut self, needs_few_keys: bool) {
        self.probe_keys = self.integer_key.filter(|_| needs_few_keys).map(|columns| self.backlog.key_bits(columns));
        self.is_thinned = false;
    }

    pub fn is_thinned(&self) -> bool {
        self.is_thinned
    }

    /// Adds up to `limit` probe rows to the backlog, with a count of their new keys. False at the input's end.
    /// It is for use while the engine holds no probe batch.
    pub fn read_ahead(&mut self, limit: usize, filters: &mut [Filter], new_keys: impl FnOnce(&Batch) -> usize) -> bool {
        let (side, input) = (&mut self.sides[1], &mut self.inputs[1]);
        if input.is_exhausted {
            return false;
        }
        let limit = limit.min(self.batch_size.rows).min(input.rows_read.max(FIRST_AHEAD_ROWS));
        let mut chunk = self.backlog.new_chunk(&side.wanted, limit);
        // SAFETY: the values of earlier chunks are in their own arenas.
        guard(|guard| unsafe { reset(guard, side.context) });
        let mut sink = Sink::new(&mut chunk.batch, &mut chunk.arena, side.context, (limit, self.batch_size.bytes));
        (sink.is_eager, sink.has_hidden_rows) = (input.read_ahead != ReadAhead::Freely, self.has_hidden_rows);
        sink.filters = renamed(filters, Some);
        let has_rows = input.fill(&mut sink);
        if chunk.batch.len > 0 {
            let new_keys = new_keys(&chunk.batch);
            self.backlog.push(chunk, new_keys);
        }
        has_rows
    }

    /// Drops rows from the backlog that have been joined without the engine.
    pub fn skip_ahead(&mut self, rows: usize) {
        self.backlog.skip(rows);
    }
}

impl Input<'_> {
    /// False if the input has ended, with no row read or rejected.
    fn fill(&mut self, sink: &mut Sink) -> bool {
        while sink.batch.len + sink.rejected == 0 && !self.is_exhausted {
            self.is_exhausted = !self.source.next_batch(sink);
        }
        self.rows_read += sink.batch.len + sink.rejected;
        sink.batch.len + sink.rejected > 0
    }
}

/// The inputs for one call of the engine, with the filters that the joins above have for each side.
pub struct Filtered<'i, 'e, 'f> {
    inputs: &'i mut Inputs<'e>,
    filters: [Vec<Filter<'f>>; 2],
}

// SAFETY: a batch's values are in the side's arenas, context or source, which change only when that side is next read.
unsafe impl engine::Inputs for Filtered<'_, '_, '_> {
    fn read(&mut self, input: usize, batch: &mut Batch, limit: usize, own: Option<&mut dyn RuntimeFilter>) -> bool {
        // The first probe row may be read only to see whether there is one.
        let takes_others = input == 0 || self.inputs.inputs[input].rows_read > 0;
        let others = if takes_others { &mut self.filters[input.min(1)][..] } else { &mut [] };
        self.inputs.read(input, batch, limit, own, others)
    }

    unsafe fn compute_keys(&mut self, input: usize, batch: &mut Batch) {
        let Inputs { sides, expr_context, batch_size, .. } = self.inputs;
        let side = &mut sides[input.min(1)];
        if side.keys.is_trivial() {
            return;
        }
        let read = batch.len;
        // SAFETY: the batch has just been read from this side, and the context has our slot.
        unsafe { side.keys.compute(batch, side.context, *expr_context, &mut side.key_arena, *batch_size) };
        side.postponed = batch.len..read;
    }

    unsafe fn confirm(&mut self, pairs: &Output, matches: &mut [bool]) {
        // SAFETY: the pairs are the engine's, and the context has our slot.
        unsafe { self.inputs.confirmation.apply(pairs, matches, self.inputs.expr_context) };
    }
}

impl<'e> Inputs<'e> {
    pub fn filtered_by<'f>(&mut self, filters: [Vec<Filter<'f>>; 2]) -> Filtered<'_, 'e, 'f> {
        Filtered { inputs: self, filters }
    }

    fn read(
        &mut self,
        input: usize,
        batch: &mut Batch,
        limit: usize,
        own: Option<&mut dyn RuntimeFilter>,
        others: &mut [Filter],
    ) -> bool {
        let is_build = input == 0;
        let mut key_filter;
        let mut filters = renamed(others, Some);
        filters.extend(self.probe_keys.as_mut().filter(|_| is_build).map(KeyBits::filter));
        self.is_thinned |= is_build && !filters.is_empty();
        let waiting = self.backlog.front().filter(|_| input == 1);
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
        // Rows that are postponed, or taken from the backlog, outlast what they came from.
        let may_borrow = waiting.is_none() && !side.keys.has_expressions();
        let allowed = match input.read_ahead {
            ReadAhead::Freely => limit,
            ReadAhead::Modestly => input.rows_read / MODEST_SHARE + 1,
            ReadAhead::Never => 1,
        };
        if let Some((filter, room)) = own.zip(self.filter_keys.as_mut()) {
            let columns = room.values.clone();
            key_filter = KeyFilter { filter, room, keys: &mut side.keys, context: self.expr_context };
            filters.push(Filter { columns, test: &mut key_filter });
        }
        let mut sink = Sink {
            is_eager: input.read_ahead != ReadAhead::Freely,
            filters,
            tests_keys_again: !is_build,
            may_borrow,
            has_hidden_rows: self.has_hidden_rows,
            ..Sink::new(batch, &mut side.arena, side.context, (limit.min(allowed), self.batch_size.bytes))
        };
        let Some((rows, first)) = waiting else {
            // A batch of the build side has a row.
            while input.fill(&mut sink) {
                if !is_build || sink.batch.len > 0 {
                    return true;
                }
                sink.rejected = 0;
            }
            return false;
        };
        // SAFETY: the backlog has the same columns, and holds their values.
        let taken = unsafe { sink.copy(&side.wanted, |column| &rows.columns[column.target], first..rows.len) };
        self.backlog.skip(taken);
        true
    }
}
