//! What every step of a join has at hand.

use std::ops::{Deref, DerefMut};

use super::inputs::Inputs;
use super::plan::Plan;
use super::shared::{Header, SharedState};
use crate::runtime::{Context, Counter};

/// A [`Context`] with the join's own parts. It dereferences to the context, which is all that storage and tables see.
pub(super) struct Env<'a> {
    pub plan: &'a Plan,
    pub state: &'a SharedState,
    pub inputs: &'a mut dyn Inputs,
    pub context: Context<'a>,
}

impl<'a> Deref for Env<'a> {
    type Target = Context<'a>;

    fn deref(&self) -> &Context<'a> {
        &self.context
    }
}

impl<'a> DerefMut for Env<'a> {
    fn deref_mut(&mut self) -> &mut Context<'a> {
        &mut self.context
    }
}

impl<'a> Env<'a> {
    pub fn shared(&self) -> &'a Header {
        self.state.header()
    }

    pub fn is_alone(&self) -> bool {
        self.state.participants() == 1
    }

    pub fn count_run(&mut self) {
        if self.shared().run_is_counted.claim() {
            self.count(Counter::Runs, 1);
            let is_shared = !self.is_alone();
            self.count(Counter::SharedRuns, is_shared.into());
        }
    }

    pub fn note_deciding_null(&mut self) {
        let was_first = self.shared().deciding_null.claim();
        self.count(Counter::NullStops, was_first.into());
    }

    /// Partitions below this number are in memory.
    pub fn resident(&self) -> usize {
        self.plan.budget.partitions - self.shared().evicted.get() as usize
    }

    pub fn has_spilled(&self) -> bool {
        self.shared().evicted.is_set()
    }
}
