//! Null-aware matching of partial NULLs: keys of several columns, in which a NULL matches anything.
//!
//! `(1, NULL) NOT IN (SELECT 1, 2)` is not true, since the rows could be equal, but with `SELECT 3, 2` it is.
//!
//! Rows with no NULL go through the hash table. The other pairs are found here:
//!
//! | | Build row has no NULL | Build row has one |
//! |---|---|---|
//! | Probe row has no NULL | hash table | `match_or_defer`, as it streams past |
//! | Probe row has one | `settle`, at the end of the input | `settle` |
//!
//! If the build rows with NULLs are too many for memory, every probe row waits for `settle`.

mod digest;
mod patterns;
mod resolve;

use super::env::Env;
use super::kind::Side;
use crate::rows::{Batch, Staging, split_off};
use crate::storage::{Scan, Spool};
use digest::Digests;
use patterns::Patterns;
use resolve::Resolver;

pub struct NullAware {
    /// The build rows with NULLs, if they fit.
    patterns: Option<Patterns>,
    digests: Digests,
    /// Probe rows that wait, and the union of their NULL masks.
    waiting: Spool,
    waiting_nulls: u64,
    rows: Vec<u32>,
    staging: Staging,
}

impl NullAware {
    /// # Safety
    /// As for [`Patterns::fill`].
    pub unsafe fn new(env: &mut Env, mut partial_null_rows: Scan) -> Self {
        let mut patterns = Patterns::new(env);
        // SAFETY: the caller vouches for it.
        let all_fit = !unsafe { patterns.fill(env, &mut partial_null_rows) };
        let patterns = all_fit.then_some(patterns);
        Self {
            patterns,
            digests: Digests::default(),
            waiting: Spool::new(env.budget.set_aside / 8),
            waiting_nulls: 0,
            rows: Vec::new(),
            staging: Staging::default(),
        }
    }

    /// Settles or defers what it can of the chosen rows, and leaves chosen those for the hash table.
    /// `masks` is empty if no row has a NULL key.
    ///
    /// # Safety
    /// The batch must be a valid batch of the probe side, keys included, and have the chosen rows.
    pub unsafe fn match_or_defer(
        &mut self,
        env: &mut Env,
        batch: &Batch,
        masks: &[u64],
        chosen: &mut Vec<u32>,
        matched: &mut [bool],
        deferred: &mut [bool],
    ) {
        let mask_of = |row: u32| masks.get(row as usize).copied().unwrap_or(0);
        let waits = |row: u32| self.patterns.is_none() || mask_of(row) != 0;
        split_off(chosen, &mut self.rows, waits);
        for &row in &self.rows {
            deferred[row as usize] = true;
            self.waiting_nulls |= mask_of(row);
        }
        let layout = &env.plan.layouts(Side::Probe).partial_null;
        // SAFETY: the caller vouches for the batch, and `pack` lays the rows end to end.
        unsafe {
            layout.pack(batch, &self.rows, &mut self.staging);
            self.waiting.extend_adjacent(env, layout, &self.staging.rows);
        }

        if let Some(patterns) = self.patterns.as_mut().filter(|patterns| !patterns.is_empty()) {
            // SAFETY: the caller vouches for it.
            unsafe {
                self.digests.compute(env.plan, Side::Probe, batch);
                patterns.match_rows(env, batch, &self.digests, chosen, matched);
            }
        }
    }

    /// Compares the waiting rows with all build rows. Returns the unmatched and the matched, where they are wanted.
    ///
    /// # Safety
    /// As for [`Scan::next_rows`], with the build side's `keyed` and `partial_null` layouts respectively.
    pub unsafe fn settle(self, env: &mut Env, complete_rows: Scan, partial_null_rows: Scan) -> [Spool; 2] {
        drop(self.patterns);
        if self.waiting.rows == 0 {
            return Default::default();
        }
        let (mut resolver, mut unmatched) = (Resolver::new(env), Spool::new(env.budget.set_aside / 16));
        let nulls = self.waiting_nulls | env.shared().partial_null_mask.get();
        // SAFETY: the caller vouches for the scans, and both spools have their side's `partial_null` layout.
        unsafe {
            let candidates = resolver.candidates(env, &self.waiting, nulls, complete_rows, partial_null_rows);
            resolver.resolve(env, &candidates, &self.waiting, &mut unmatched);
        }

        [unmatched, resolver.matched]
    }
}
