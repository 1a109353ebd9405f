//! The one row, and the one NULL, that decide `x > ALL (SELECT y ...)` and the like.

use pgrx::pg_sys::{self, ExprContext, Oid};
use winnow_engine::rows::Batch;

use crate::expr::datum::{Arena, Type};
use crate::expr::tree::is_ordered_as_integer;
use crate::pg::Pg;
use crate::pg::error::{check_interrupts, guard};
use crate::pg::executor::{Function, in_context, reset};

pub struct Extreme<'e> {
    beats: Function<'e>,
    kind: Type,
    is_integer: bool,
    context: Pg<'e, ExprContext>,
    /// One column. The extreme value comes first, if there has been any.
    rows: Batch,
    arena: Arena,
    has_value: bool,
    has_null: bool,
}

impl<'e> Extreme<'e> {
    /// # Safety
    /// The function must compare two values of the column as the other type, and the current memory context last as long as the other.
    pub unsafe fn new(function: Oid, [column, kind]: [Oid; 2], collation: Oid, context: Pg<'e, ExprContext>) -> Self {
        // SAFETY: the caller vouches for it.
        let beats = unsafe { Function::new(function, &[kind; 2], pg_sys::BOOLOID, collation) };
        let (rows, arena) = (Batch::new(1, [0], 2), Arena::default());
        Self {
            beats,
            kind: Type::of(column),
            is_integer: column == kind && is_ordered_as_integer(kind),
            context,
            rows,
            arena,
            has_value: false,
            has_null: false,
        }
    }

    pub fn clear(&mut self) {
        (self.rows.len, self.has_value, self.has_null) = (0, false, false);
    }

    pub fn rows(&self) -> &Batch {
        &self.rows
    }

    /// Returns whether the rows have changed.
    ///
    /// # Safety
    /// The batch's first column must hold live values of the type.
    pub unsafe fn add(&mut self, batch: &Batch) -> bool {
        let (values, own) = (&batch.columns[0], &mut self.rows.columns[0]);
        let (mut best, mut winner, context) = (self.has_value.then_some(own.words[0]), None, self.context);
        let known = || (0..batch.len).filter(|&row| !values.nulls[row]);
        let word = |&row: &usize| values.words[row] as i64;
        // Of integers, only the least and the greatest can win.
        let ends = if self.is_integer { [known().min_by_key(word), known().max_by_key(word)] } else { [None; 2] };
        let others = known().take(if self.is_integer { 0 } else { batch.len });
        // SAFETY: the caller vouches for the values. The winner is copied before the batch can change.
        unsafe {
            guard(|guard| {
                for row in ends.into_iter().flatten().chain(others) {
                    check_interrupts();
                    reset(guard, context);
                    let mut beats =
                        |best| self.beats.call(guard, [values.words[row], best]).is_some_and(|holds| holds as u8 != 0);
                    if best.is_none_or(|best| in_context(context.ecxt_per_tuple_memory(), || beats(best))) {
                        (best, winner) = (Some(values.words[row]), Some(row));
                    }
                }
            });
            own.clear_nulls();
            if let Some(row) = winner {
                (own.words[0], own.lens[0], self.has_value) = (values.words[row], values.lens[row], true);
                if !self.kind.by_value {
                    self.arena.reset();
                    self.arena.adopt(own, 0..1, self.kind);
                }
            }
        }
        let had_null = self.has_null;
        self.has_null |= values.has_nulls && values.nulls[..batch.len].contains(&true);
        if self.has_null {
            own.set_null(self.has_value.into());
        }
        self.rows.len = usize::from(self.has_value) + usize::from(self.has_null);
        winner.is_some() || had_null != self.has_null
    }
}
