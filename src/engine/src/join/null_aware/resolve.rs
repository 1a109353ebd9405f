//! Comparing the waiting probe rows with all build rows, in bounded memory.
//!
//! Build rows are taken a part at a time, and probe rows drop out as they match.
//! Where that would take many passes, the problem is first made smaller:
//!
//! - Columns that are NULL in no row work as an ordinary key, and divide both sides.
//! - Failing that, the rows with a NULL in some column are set apart, which makes it such a key for the rest.

use super::digest::{Digests, hash_without};
use super::patterns::Patterns;
use crate::hash::{BloomBuilder, BloomFilter};
use crate::join::env::Env;
use crate::join::kind::Side;
use crate::rows::{Batch, Layout, Row, Staging, select_all};
use crate::storage::{Division, Rewrites, Scan, Spool, is_skewed};

/// Making a problem smaller costs about as much as this many passes over both sides.
const PASSES_WORTH_AVOIDING: u64 = 3;
/// Each division uses up a byte of the hash.
const MAX_DIVISIONS: u32 = 4;
/// Setting a column's NULLs apart makes three problems of one.
const MAX_SEPARATIONS: u32 = 4;

#[derive(Clone, Copy, Default)]
struct Depth {
    divisions: u32,
    separations: u32,
    /// Columns on which the rows have turned out to be nearly all alike.
    spent: u64,
}

pub struct Resolver {
    /// Matched probe rows, if they are wanted.
    pub matched: Spool,
    batches: [Batch; 2],
    rows: Vec<Row>,
    digests: Digests,
    hashes: Vec<u64>,
    chosen: Vec<u32>,
    scratch: Vec<usize>,
}

impl Resolver {
    pub fn new(env: &Env) -> Self {
        Self {
            matched: Spool::new(env.budget.set_aside / 16),
            batches: [Side::Build, Side::Probe].map(|side| env.plan.input_batch(side)),
            rows: Vec::new(),
            digests: Digests::default(),
            hashes: Vec::new(),
            chosen: Vec::new(),
            scratch: Vec::new(),
        }
    }

    /// Reads a batch with its digests, and chooses all its rows.
    ///
    /// # Safety
    /// As for [`Scan::next_rows`]. The layout must be one of this side's, with a key.
    unsafe fn read(&mut self, env: &mut Env, scan: &mut Scan, side: Side, layout: &Layout) -> bool {
        // SAFETY: the caller vouches for it.
        if !unsafe { scan.next_rows(env, layout, &mut self.rows) } {
            return false;
        }
        let batch = &mut self.batches[side as usize];
        // SAFETY: the scan has just given the rows.
        unsafe {
            layout.unpack(&self.rows, batch, &mut self.scratch);
            self.digests.compute(env.plan, side, batch);
        }
        select_all(&mut self.chosen, batch.len);
        true
    }

    fn hash(&mut self, env: &Env, skipped: u64) {
        self.hashes.clear();
        self.hashes.extend((0..self.rows.len()).map(|row| hash_without(env.plan, self.digests.of(row), skipped)));
    }

    /// The build rows that may match a waiting row, going by the columns outside the mask `nulls`.
    ///
    /// # Safety
    /// As for [`NullAware::settle`](super::NullAware::settle).
    /// `waiting` must have the probe side's `partial_null` layout.
    pub unsafe fn candidates(
        &mut self,
        env: &mut Env,
        waiting: &Spool,
        nulls: u64,
        complete_rows: Scan,
        partial_null_rows: Scan,
    ) -> Spool {
        let plan = env.plan;
        let words = (waiting.rows as usize / 2).min(plan.budget.set_aside / 4);
        let mut builder = BloomBuilder::new(env, words);
        let mut scan = waiting.scan();
        // SAFETY: the caller vouches for it.
        while unsafe { self.read(env, &mut scan, Side::Probe, &plan.layouts(Side::Probe).partial_null) } {
            self.hash(env, nulls);
            builder.insert(&self.hashes);
        }
        let filter = BloomFilter::complete(builder.words());

        let layouts = plan.layouts(Side::Build);
        let (mut candidates, mut staging) = (Spool::new(plan.budget.set_aside / 8), Staging::default());
        for (mut scan, layout) in [(complete_rows, &layouts.keyed), (partial_null_rows, &layouts.partial_null)] {
            // SAFETY: the caller vouches for it.
            while unsafe { self.read(env, &mut scan, Side::Build, layout) } {
                self.hash(env, nulls);
                // SAFETY: `builder` has the filter's words, and the batch points into the rows that were just read.
                unsafe {
                    filter.retain(&self.hashes, &mut self.chosen);
                    layouts.partial_null.pack(&self.batches[0], &self.chosen, &mut staging);
                    candidates.extend_adjacent(env, &layouts.partial_null, &staging.rows);
                }
            }
        }
        candidates
    }

    /// Adds to `unmatched` the probe rows that match no build row.
    ///
    /// # Safety
    /// Each spool must have its side's `partial_null` layout.
    pub unsafe fn resolve(&mut self, env: &mut Env, build: &Spool, probe: &Spool, unmatched: &mut Spool) {
        // SAFETY: the caller vouches for it.
        unsafe { self.resolve_at(env, Depth::default(), build, probe, unmatched) };
    }

    /// # Safety
    /// Each spool must have its side's `partial_null` layout.
    unsafe fn resolve_at(&mut self, env: &mut Env, depth: Depth, build: &Spool, probe: &Spool, unmatched: &mut Spool) {
        // SAFETY: the caller vouches for the spools, and the parts of a spool have its layout.
        unsafe {
            let passes = Patterns::parts_for(env.plan, build);
            if passes * probe.rows <= PASSES_WORTH_AVOIDING * (build.rows + probe.rows) {
                return self.compare_in_parts(env, build, probe, unmatched);
            }
            let nulls = [self.count_nulls(env, build, Side::Build), self.count_nulls(env, probe, Side::Probe)];
            // A column that is all NULL on one side matches everything, so it cannot divide the rows.
            let is_useful =
                |&key: &usize| depth.spent >> key & 1 == 0 && nulls[0][key] < build.rows && nulls[1][key] < probe.rows;
            let useful = (0..env.plan.spec.keys.len()).filter(is_useful);
            let common = useful
                .clone()
                .filter(|&key| nulls[0][key] + nulls[1][key] == 0)
                .fold(0u64, |mask, key| mask | 1 << key);
            if common != 0 && depth.divisions < MAX_DIVISIONS {
                // Level 0 is the top byte of the hash, which is left to the indexes of `Patterns`.
                let (plan, division) =
                    (env.plan, Division { parts: env.budget.partitions / 2, level: depth.divisions + 1 });
                let hash = |digests: &Digests, row| hash_without(plan, digests.of(row), !common);
                let builds = self.divide(env, build, Side::Build, division, hash);
                let probes = self.divide(env, probe, Side::Probe, division, hash);
                for (part, probe) in builds.iter().zip(&probes) {
                    let spent = depth.spent | if is_skewed(part.rows, build.rows) { common } else { 0 };
                    self.resolve_at(
                        env,
                        Depth { divisions: depth.divisions + 1, spent, ..depth },
                        part,
                        probe,
                        unmatched,
                    );
                }
            } else if let Some(key) = useful
                .min_by_key(|&key| nulls[0][key] + nulls[1][key])
                .filter(|_| common == 0 && depth.separations < MAX_SEPARATIONS)
            {
                let depth = Depth { separations: depth.separations + 1, ..depth };
                let is_null =
                    |digests: &Digests, row: usize| Division::hash_of_flag(digests.masks[row] >> key & 1 == 1);
                let builds = self.divide(env, build, Side::Build, Division::BY_FLAG, is_null);
                let probes = self.divide(env, probe, Side::Probe, Division::BY_FLAG, is_null);
                let mut survivors = Spool::default();
                self.resolve_at(env, depth, &builds[1], &probes[0], &mut survivors);
                survivors.seal(env);
                self.resolve_at(env, depth, &builds[0], &survivors, unmatched);
                self.resolve_at(env, depth, build, &probes[1], unmatched);
            } else {
                self.compare_in_parts(env, build, probe, unmatched);
            }
        }
    }

    /// # Safety
    /// The spool must have its side's `partial_null` layout.
    unsafe fn count_nulls(&mut self, env: &mut Env, spool: &Spool, side: Side) -> Vec<u64> {
        let (mut counts, mut scan) = (vec![0; env.plan.spec.keys.len()], spool.scan());
        // SAFETY: the caller vouches for it.
        while unsafe { self.read(env, &mut scan, side, &env.plan.layouts(side).partial_null) } {
            for (key, count) in counts.iter_mut().enumerate() {
                *count += self.digests.masks.iter().map(|mask| mask >> key & 1).sum::<u64>();
            }
        }
        counts
    }

    /// `hash` gets the digests of a batch, and the number of a row in it.
    ///
    /// # Safety
    /// The spool must have its side's `partial_null` layout.
    unsafe fn divide(
        &mut self,
        env: &mut Env,
        spool: &Spool,
        side: Side,
        division: Division,
        hash: impl Fn(&Digests, usize) -> u64,
    ) -> Vec<Spool> {
        let (plan, batch) = (env.plan, &mut self.batches[side as usize]);
        let layout = &plan.layouts(side).partial_null;
        let mut buffers = Vec::with_capacity(division.buffer_words(env));
        // SAFETY: the caller vouches for the spool, `buffers` is ours, and the closure is given live rows.
        unsafe {
            division.run(env, layout, spool.scan(), Row::at(buffers.as_mut_ptr()), |rows, hashes| {
                layout.unpack(rows, batch, &mut self.scratch);
                self.digests.compute(plan, side, batch);
                hashes.clear();
                hashes.extend((0..rows.len()).map(|row| hash(&self.digests, row)));
            })
        }
    }

    /// # Safety
    /// Each spool must have its side's `partial_null` layout.
    unsafe fn compare_in_parts(&mut self, env: &mut Env, build: &Spool, probe: &Spool, unmatched: &mut Spool) {
        let plan = env.plan;
        let (layout, keep) = (&plan.layouts(Side::Probe).partial_null, plan.spec.kind.keeps(Side::Probe));
        let mut matched = vec![false; plan.budget.batch_rows];
        let (mut unread, mut rewrites, mut open) = (build.scan(), Rewrites::default(), None);
        while let Some(probe) = Some(open.as_ref().unwrap_or(probe)).filter(|probe| probe.rows > 0) {
            let mut patterns = Patterns::new(env);
            // SAFETY: the caller vouches for it.
            let is_last = !unsafe { patterns.fill(env, &mut unread) };
            let mut still_open =
                if is_last { Spool::default() } else { rewrites.next(env, probe.words, plan.budget.set_aside / 16) };
            let mut scan = probe.scan();
            // SAFETY: the spool is the caller's, or was filled from it by the last pass.
            while unsafe { self.read(env, &mut scan, Side::Probe, layout) } {
                matched.fill(false);
                // SAFETY: the batch points into the rows that were just read.
                unsafe { patterns.match_rows(env, &self.batches[1], &self.digests, &mut self.chosen, &mut matched) };
                let target = if is_last { &mut *unmatched } else { &mut still_open };
                // SAFETY: the rows were just read.
                unsafe { target.extend(env, layout, self.chosen.iter().map(|&row| self.rows[row as usize])) };
                if keep.wants(true) {
                    let rows = self.rows.iter().zip(&matched).filter(|&(_, &matched)| matched);
                    // SAFETY: as above.
                    unsafe { self.matched.extend(env, layout, rows.map(|(&row, _)| row)) };
                }
            }
            open = Some(still_open);
        }
    }
}
