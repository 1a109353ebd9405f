//! A source whose columns are expressions of another's.

use std::ops::Range;

use pgrx::pg_sys::{EState, ExprContext, Var};
use winnow_engine::rows::{Batch, Column};

use super::filters::renamed;
use super::{BatchSource, Sink, Source, Wanted};
use crate::expr::datum::{Arena, Type};
use crate::expr::projection::{Decimals, Projection};
use crate::pg::error::guard;
use crate::pg::executor::reset;
use crate::pg::{Pg, sys};

/// Reads the inputs of a projection, and computes it.
pub struct Computer<'e> {
    source: Source<'e>,
    projection: Projection<'e>,
    inputs: Vec<Wanted>,
    batch: Batch,
    arena: Arena,
    scratch: Pg<'e, ExprContext>,
    /// Rows of the batch that have not been computed, because the values of those before them were large.
    postponed: Range<usize>,
    is_exhausted: bool,
}

impl<'e> Computer<'e> {
    /// `position_of` says where the source has the input with this number. `keys` are the outputs that will be keys.
    ///
    /// # Safety
    /// `open` must give a source of the wanted columns.
    pub unsafe fn new(
        estate: Pg<'e, EState>,
        projection: Projection<'e>,
        position_of: impl Fn(usize, Pg<Var>) -> usize,
        keys: &[usize],
        open: impl FnOnce(&[Wanted], &[Pg<'e, Var>]) -> Option<Source<'e>>,
    ) -> Option<Self> {
        let inputs = Vec::from_iter(projection.inputs().iter().enumerate().map(|(target, &var)| Wanted {
            source: position_of(target, var),
            target,
            kind: Type::of(var.vartype()),
            is_key: keys.iter().any(|&key| projection.may_pass_on(target, key)),
        }));
        Some(Self {
            source: open(&inputs, projection.inputs())?,
            projection,
            batch: Batch::new(inputs.len(), [], 0),
            inputs,
            arena: Arena::default(),
            // SAFETY: the executor state owns the context.
            scratch: unsafe { sys::CreateExprContext(estate) },
            postponed: 0..0,
            is_exhausted: false,
        })
    }

    pub fn width(&self) -> usize {
        self.projection.width()
    }

    /// Computes the next rows, and returns how many. `None` at the end. A `reader` lends its filters and its manner.
    pub fn advance(&mut self, limits: (usize, usize), reader: Option<(&mut Sink, &[Wanted])>) -> Option<usize> {
        let Self { source, projection, batch, arena, .. } = self;
        batch.len = self.postponed.len();
        if batch.len > 0 {
            batch.columns.iter_mut().for_each(|column| column.move_to_front(self.postponed.clone()));
        } else if self.is_exhausted {
            return None;
        } else {
            for column in &mut batch.columns {
                if column.words.len() < limits.0 {
                    *column = Column::new(limits.0.next_power_of_two());
                }
                column.clear_nulls();
            }
            arena.reset();
            // SAFETY: the rows before are no longer in use.
            guard(|guard| unsafe { reset(guard, self.scratch) });
            let mut sink = Sink { may_borrow: true, ..Sink::new(batch, arena, self.scratch, limits) };
            let mut rejected = &mut 0;
            if let Some((reader, wanted)) = reader {
                let input_of = |target| projection.input_of(wanted.iter().position(|column| column.target == target)?);
                (sink.is_eager, sink.has_hidden_rows) = (reader.is_eager, reader.has_hidden_rows);
                (sink.filters, rejected) = (renamed(&mut reader.filters, input_of), &mut reader.rejected);
            }
            self.is_exhausted = !source.next_batch(&mut sink);
            *rejected += sink.rejected;
        }
        // SAFETY: the batch has the projection's inputs.
        let len = unsafe { projection.evaluate(&|input| &batch.columns[input], batch.len, limits.1) };
        self.postponed = len..batch.len;
        Some(len)
    }

    /// An output's values for the rows of the last `advance`.
    pub fn column(&self, output: usize) -> &Column {
        self.projection.column(output, &|input| &self.batch.columns[input])
    }

    pub fn decimals(&self, output: usize) -> Decimals<'_> {
        self.projection.decimals(output)
    }

    /// Forgets its position. The caller rescans the plan node.
    pub fn rescan(&mut self) {
        (self.postponed, self.is_exhausted) = (0..0, false);
        self.source.rescan();
    }

    pub fn free_buffers(&mut self) {
        self.projection.free_buffers();
        (self.batch, self.arena) = (Batch::new(self.inputs.len(), [], 0), Arena::default());
    }
}

/// The target list of a node that is read without it. Its first outputs are the wanted columns, in their order.
pub struct Computed<'e> {
    computer: Computer<'e>,
    wanted: Vec<Wanted>,
    /// The computed rows that have not been handed over.
    ready: Range<usize>,
}

impl<'e> Computed<'e> {
    pub fn new(computer: Computer<'e>, wanted: &[Wanted]) -> Self {
        let wanted = wanted.iter().enumerate().map(|(source, &column)| Wanted { source, ..column }).collect();
        Self { computer, wanted, ready: 0..0 }
    }
}

// SAFETY: the values are those of the node's own expressions, which last until the next call.
unsafe impl BatchSource for Computed<'_> {
    fn next_batch(&mut self, sink: &mut Sink) -> bool {
        if self.ready.is_empty() && sink.room() > 0 {
            let Some(len) = self.computer.advance((sink.room(), sink.bytes_left), Some((sink, &self.wanted))) else {
                return false;
            };
            self.ready = 0..len;
        }
        if !self.ready.is_empty() && sink.room() > 0 {
            let column = |wanted: &Wanted| self.computer.column(wanted.source);
            // SAFETY: the rows have been computed, and there is room.
            self.ready.start += unsafe { sink.copy(&self.wanted, column, self.ready.clone()) };
        }
        true
    }

    fn rescan(&mut self) {
        self.ready = 0..0;
        self.computer.rescan();
    }
}
