//! A head start for a lone mark join whose parent wants only the first few rows.
//!
//! A loop over the subquery is quick if those rows all match early, and hashing a whole side is then far slower.
//! So they are first looked for in the subquery's first rows. If that fails, both inputs begin again.

use serde::{Deserialize, Serialize};

use super::env::Env;
use super::inputs::Reader;
use super::kind::Side;
use super::matcher::emit_alone;
use super::output::Output;
use super::plan::Plan;
use crate::hash::{ChainedIndex, same_words};
use crate::rows::{Batch, Staging, select, select_all};
use crate::runtime::Counter;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct HeadStart {
    /// The rows that the parent wants.
    pub rows: usize,
    /// How far the subquery is searched.
    pub searched_rows: usize,
}

/// A batch of one side, with the keys that have no NULL.
struct Keys {
    side: Side,
    reader: Reader,
    batch: Batch,
    chosen: Vec<u32>,
    masks: Vec<u64>,
    staging: Staging,
    hashes: Vec<u64>,
}

impl Keys {
    fn open(env: &Env, side: Side) -> Self {
        let (reader, batch) = (Reader::open(env, side as usize), env.plan.input_batch(side));
        Self {
            side,
            reader,
            batch,
            chosen: Vec::new(),
            masks: Vec::new(),
            staging: Staging::default(),
            hashes: Vec::new(),
        }
    }

    /// Returns how many rows were read, which may be more than the batch has kept.
    fn read(&mut self, env: &mut Env) -> usize {
        if !self.reader.read(env, &mut self.batch, None) {
            return 0;
        }
        let (read, layout) = (self.batch.len, &env.plan.layouts(self.side).key_only);
        // SAFETY: the reader has just filled this batch.
        unsafe { self.reader.compute_keys(env, &mut self.batch) };
        select_all(&mut self.chosen, self.batch.len);
        if env.plan.null_masks(self.side, &self.batch, &mut self.masks) {
            select(&mut self.chosen, |row| self.masks[row as usize] == 0);
        }
        // SAFETY: `Inputs` vouches for the batch, and the rows have just been packed.
        unsafe {
            layout.pack(&self.batch, &self.chosen, &mut self.staging);
            env.plan.hasher.keys(layout, &self.staging.rows, &mut self.hashes);
        }
        read
    }

    /// The packed key of one of the chosen rows.
    fn key(&self, plan: &Plan, index: u32) -> &[u64] {
        // SAFETY: `read` packed the rows in this layout, and `staging` is borrowed with the result.
        unsafe { plan.layouts(self.side).key_only.body(self.staging.rows[index as usize]) }
    }
}

impl HeadStart {
    /// Returns whether it put the first rows in the output, after which the join can begin as if new.
    /// `None` if the outer side is empty.
    pub(super) fn run(self, env: &mut Env, output: &mut Output) -> Option<bool> {
        env.count_run();
        let side = env.plan.spec.kind.marked_side().expect("a mark join");
        let (mut outer, mut inner) = (Keys::open(env, side), Keys::open(env, side.other()));
        outer.reader.start_with(self.rows.min(env.budget.batch_rows));
        let read = Some(outer.read(env)).filter(|&read| read > 0)?;
        let has_matched = outer.chosen.len() == read && self.finds_all(env, &outer, &mut inner);
        env.inputs.restart(inner.reader.input);
        if !has_matched {
            env.inputs.restart(outer.reader.input);
            return Some(false);
        }
        env.count(Counter::HeadStartRows, read);
        Some(emit_alone(env.plan, side, &outer.batch, &outer.chosen, &vec![true; read], output))
    }

    fn finds_all(self, env: &mut Env, outer: &Keys, inner: &mut Keys) -> bool {
        let plan = env.plan;
        let are_equal = |a, b| same_words(outer.key(plan, a), outer.key(plan, b));
        let mut open = ChainedIndex::new(env, outer.hashes.len(), |row| outer.hashes[row as usize], are_equal);
        let mut searched = 0;
        while !open.is_empty() && searched < self.searched_rows && inner.read(env) > 0 {
            searched += inner.batch.len;
            for (index, &hash) in (0..).zip(&inner.hashes) {
                open.remove(hash, |row| same_words(outer.key(plan, row), inner.key(plan, index)));
            }
        }
        open.is_empty()
    }
}
