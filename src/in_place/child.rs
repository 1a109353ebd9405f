//! A child of a lookup, with the batch that was last read from it.

use pgrx::pg_sys::{ExprContext, PlanState};
use winnow_engine::rows::{Batch, Column};

use crate::analysis::hazards::ReadAhead;
use crate::expr::datum::{Arena, Type};
use crate::node::open_own;
use crate::pg::error::{check_interrupts, guard};
use crate::pg::executor::reset;
use crate::pg::{Pg, sys};
use crate::scan::{self, Access, Sink, Source, Wanted};

const FIRST_BATCH_ROWS: usize = 16;

pub struct Child<'e> {
    pub node: Pg<'e, PlanState>,
    source: Source<'e>,
    read_ahead: ReadAhead,
    has_references: bool,
    pub batch: Batch,
    arena: Arena,
    scratch: Pg<'e, ExprContext>,
    /// The rows since its start, and the most that any scan has read since its parameters last changed.
    position: usize,
    pub furthest: usize,
    has_begun: bool,
    pub is_exhausted: bool,
}

impl<'e> Child<'e> {
    /// # Safety
    /// The node's first columns must have these types, and nothing else read it. `scratch` must be the lookup's own.
    pub unsafe fn new(
        node: Pg<'e, PlanState>,
        types: &[Type],
        read_ahead: ReadAhead,
        scratch: Pg<'e, ExprContext>,
    ) -> Self {
        let column = |(index, &kind)| Wanted { source: index, target: index, kind, is_key: false };
        let wanted: Vec<Wanted> = types.iter().enumerate().map(column).collect();
        Self {
            node,
            // SAFETY: the caller vouches for it, and `restart` rescans both.
            source: unsafe { scan::open(node, &wanted, Access { read_ahead, is_drained: false, open_own }) },
            read_ahead,
            has_references: types.iter().any(|kind| !kind.by_value),
            batch: Batch::new(types.len(), [], 0),
            arena: Arena::default(),
            scratch,
            position: 0,
            furthest: 0,
            has_begun: false,
            is_exhausted: false,
        }
    }

    /// Reads the rows that are at hand. False at the end.
    pub fn read(&mut self, limits: (usize, usize)) -> bool {
        self.read_batch(limits, true)
    }

    /// Reads until the batch is full, or the child has ended.
    pub fn fill(&mut self, limits: (usize, usize)) {
        self.read_batch(limits, false);
    }

    fn read_batch(&mut self, (max_rows, max_bytes): (usize, usize), is_eager: bool) -> bool {
        let mut limit = self.position.max(FIRST_BATCH_ROWS).min(max_rows);
        if self.read_ahead == ReadAhead::Never {
            // Rows that have been read before are known not to fail.
            limit = self.furthest.saturating_sub(self.position).clamp(1, limit);
        }
        let width = self.batch.columns.len();
        if self.batch.columns.first().is_some_and(|column| column.words.len() < limit) {
            self.batch = Batch::new(width, 0..width, limit.next_power_of_two());
        }
        self.batch.columns.iter_mut().for_each(Column::clear_nulls);
        (self.batch.len, self.has_begun) = (0, true);
        if self.has_references {
            self.arena.reset();
            // SAFETY: a batch's values are in its arena.
            guard(|guard| unsafe { reset(guard, self.scratch) });
        }
        let mut sink =
            Sink { is_eager, ..Sink::new(&mut self.batch, &mut self.arena, self.scratch, (limit, max_bytes)) };
        while sink.batch.len == 0 && !self.is_exhausted {
            check_interrupts();
            self.is_exhausted = !self.source.next_batch(&mut sink);
        }
        self.position += self.batch.len;
        self.furthest = self.furthest.max(self.position);
        self.batch.len > 0
    }

    pub fn restart(&mut self) {
        self.source.rescan();
        (self.position, self.batch.len, self.is_exhausted) = (0, 0, false);
        if std::mem::take(&mut self.has_begun) || self.node.awaits_rescan() {
            // SAFETY: the child is ours.
            unsafe { sys::ExecReScan(self.node) };
        }
    }
}
