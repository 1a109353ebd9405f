//! Where the rows of a join come from.

use super::env::Env;
use super::output::Output;
use crate::hash::RuntimeFilter;
use crate::rows::Batch;
use crate::runtime::Counter;

/// The first batch of an input is small, so that a LIMIT or very wide rows cost little.
const FIRST_BATCH_ROWS: usize = 16;

/// # Safety
/// In a column of a [`Field::Pair`](crate::rows::Field::Pair) or [`Field::Bytes`](crate::rows::Field::Bytes), each of
/// the batch's rows must have an address that is readable for its length, or be set by
/// [`Column::set_null`](crate::rows::Column::set_null). It must stay readable until the same input is next read or
/// restarted. That holds for payload columns after `read`, and for key columns after `compute_keys`.
/// A batch must keep its columns and their storage, and never have more than `limit` rows.
pub unsafe trait Inputs {
    /// Fills the batch with at least one row and at most `limit`, or returns
    /// false at the end of the input. It is not called again after that, short of a restart.
    /// It may leave out rows that the runtime filter rejects, and the batch may then be empty.
    fn read(
        &mut self,
        input: usize,
        batch: &mut Batch,
        limit: usize,
        runtime_filter: Option<&mut dyn RuntimeFilter>,
    ) -> bool;

    /// Fills the key columns of the batch just read. This is a separate step
    /// because it can fail, and a join with an empty side needs no keys.
    /// If the keys are large it may shorten the batch, and give the other rows at the next read.
    ///
    /// # Safety
    /// The batch must be as the last `read` of this input left it.
    unsafe fn compute_keys(&mut self, input: usize, batch: &mut Batch);

    /// Says of each pair with equal keys whether it passes the spec's [`MatchCheck`](super::MatchCheck).
    ///
    /// # Safety
    /// The pairs must hold live copies of values that these inputs gave.
    unsafe fn confirm(&mut self, pairs: &Output, matches: &mut [bool]);
}

/// This participant's part of one input.
pub(crate) struct Reader {
    pub input: usize,
    limit: usize,
    is_open: bool,
}

impl Reader {
    pub fn open(env: &Env, input: usize) -> Self {
        let is_open = env.is_alone() || env.plan.spec.split[input] || env.shared().readers[input].claim();
        Self { input, limit: FIRST_BATCH_ROWS, is_open }
    }

    pub fn start_with(&mut self, rows: usize) {
        self.limit = rows;
    }

    pub fn read(&mut self, env: &mut Env, batch: &mut Batch, runtime_filter: Option<&mut dyn RuntimeFilter>) -> bool {
        env.check_interrupts();
        self.is_open = self.is_open && env.inputs.read(self.input, batch, self.limit, runtime_filter);
        self.limit = (self.limit * 2).max(FIRST_BATCH_ROWS).min(env.budget.batch_rows);
        if self.is_open {
            env.count(self.counter(), batch.len);
        }
        self.is_open
    }

    /// # Safety
    /// The batch must be the one that this reader has just filled.
    pub unsafe fn compute_keys(&self, env: &mut Env, batch: &mut Batch) {
        let read = batch.len;
        // SAFETY: the caller vouches for it.
        unsafe { env.inputs.compute_keys(self.input, batch) };
        env.participant.stats[self.counter()] -= (read - batch.len) as u64;
    }

    fn counter(&self) -> Counter {
        if self.input == 0 { Counter::BuildRows } else { Counter::ProbeRows }
    }
}
