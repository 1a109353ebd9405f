//! The engine's runtime filter, as a test of a child's values. Those are encoded first, as the join's keys are.

use pgrx::pg_sys::{ExprContext, varlena};
use winnow_engine::hash::RuntimeFilter;
use winnow_engine::rows::{Batch, Column};

use crate::expr::datum::{Arena, is_toasted};
use crate::expr::keys::{BatchSize, KeyColumns, Keys};
use crate::pg::Pg;
use crate::pg::error::guard;
use crate::pg::executor::reset;
use crate::scan::filters::{Positions, Test};

/// Room for the keys of one page.
pub struct FilterKeys {
    /// The child's columns that the keys are made from, each once.
    pub values: Positions,
    varlenas: Positions,
    encoded: Positions,
    batch: Batch,
    arena: Arena,
}

impl FilterKeys {
    /// `None` if making a key could fail. A filter sees rows that the scan's qual or a join below would have dropped.
    pub fn new(keys: &[KeyColumns]) -> Option<Self> {
        let is_safe = |key: &KeyColumns| key.expr.is_none() && key.equality.encodes_any_value();
        let width = keys.iter().map(|key| key.key + 1).max().filter(|_| keys.iter().all(is_safe))?;
        let mut values: Positions = keys.iter().map(|key| key.value).collect();
        values.sort_unstable();
        values.dedup();
        Some(Self {
            values,
            varlenas: keys.iter().filter(|key| key.kind.len == -1).map(|key| key.value).collect(),
            encoded: keys.iter().filter(|key| key.key != key.value).map(|key| key.key).collect(),
            batch: Batch::new(width, [], 0),
            arena: Arena::default(),
        })
    }

    /// Moves the values into the batch, or back.
    fn exchange(&mut self, values: &mut [Column]) {
        for (&position, column) in self.values.iter().zip(values) {
            std::mem::swap(&mut self.batch.columns[position], column);
        }
    }

    /// # Safety
    /// The batch must have live values.
    unsafe fn has_toasted_value(&self) -> bool {
        let mut words = self.varlenas.iter().flat_map(|&column| &self.batch.columns[column].words[..self.batch.len]);
        // SAFETY: the caller vouches for the values, and a NULL has no address.
        words.any(|&word| word != 0 && unsafe { is_toasted(word as *const varlena) })
    }
}

pub struct KeyFilter<'a, 'e> {
    pub filter: &'a mut dyn RuntimeFilter,
    pub room: &'a mut FilterKeys,
    /// Those that `room` was made for.
    pub keys: &'a mut Keys<'e>,
    /// Its per-tuple memory must be free for the filter to use.
    pub context: Pg<'e, ExprContext>,
}

impl Test for KeyFilter<'_, '_> {
    fn wants(&mut self, rows: usize) -> bool {
        self.filter.wants(rows)
    }

    unsafe fn apply(&mut self, values: &mut [Column], needed: &mut [bool]) {
        let Self { filter, room, keys, context } = self;
        room.exchange(values);
        room.batch.len = needed.len();
        for &column in &room.encoded {
            if room.batch.columns[column].words.len() < needed.len() {
                room.batch.columns[column] = Column::new(needed.len().next_power_of_two());
            }
        }
        // SAFETY: the caller vouches for the values, from which all keys are made, with no expression.
        unsafe {
            if room.has_toasted_value() {
                // In full, the values of one page could take any amount of memory.
                needed.fill(true);
            } else {
                if !keys.is_trivial() {
                    room.arena.reset();
                    guard(|guard| reset(guard, *context));
                    keys.compute(&mut room.batch, *context, *context, &mut room.arena, BatchSize::default());
                }
                filter.apply(&room.batch, needed);
            }
        }
        room.exchange(values);
    }
}
