//! The Probe phase: streaming an input past the build side.

use super::assemble::Built;
use super::env::Env;
use super::filters::{Filters, split_evicted};
use super::held::Held;
use super::inputs::Reader;
use super::kind::{Keep, Kind, Side};
use super::matcher::{Matcher, Roles, Streamed, emit_alone};
use super::null_aware::NullAware;
use super::output::Output;
use super::perfect_hash::PerfectHashProbe;
use crate::hash::DirectIndex;
use crate::rows::{Batch, Row, Staging, select, select_all, select_flagged};
use crate::runtime::Counter;
use crate::storage::{Partitions, Pool};

/// After this many lookups for each bucket of the table, a direct index would have paid for itself.
const LOOKUPS_WORTH_AN_INDEX: usize = 8;

/// The outcome of every probe row, where no lookup is needed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shortcut {
    NoneMatch,
    AllMatch,
}

#[derive(PartialEq)]
enum BatchState {
    Done,
    Peeked,
    Matching,
}

pub struct Prober {
    reader: Reader,
    batch: Batch,
    state: BatchState,
    /// The keys of the peeked batch have been computed.
    has_keys: bool,
    matched: Vec<bool>,
    /// Rows whose outcome will be found later: from disk, or by the partial-NULL pass.
    deferred: Vec<bool>,
    /// Rows that are still to be looked up.
    chosen: Vec<u32>,
    evicted: Vec<u32>,
    masks: Vec<u64>,
    keys: Staging,
    /// Most of the last batch went to disk, so `keys` has whole rows, which need no second packing.
    packs_whole_rows: bool,
    hashes: Vec<u64>,
    evicted_hashes: Vec<u64>,
    staging: Staging,
    matcher: Matcher,
    perfect_hash: PerfectHashProbe,
    /// The lookups so far, until a direct index has been tried.
    lookups: Option<usize>,
    direct: Option<DirectIndex>,
    spill: Option<Partitions>,
    filters: Option<Filters>,
    null_aware: Option<NullAware>,
    /// Unmatched and matched rows that a quiet probe may not return yet.
    held: [Held; 2],
}

impl Prober {
    #[inline(never)]
    pub fn new(env: &mut Env, input: usize) -> Box<Self> {
        let capacity = env.budget.batch_rows;
        Box::new(Self {
            reader: Reader::open(env, input),
            batch: env.plan.input_batch(Side::Probe),
            state: BatchState::Done,
            has_keys: false,
            matched: vec![false; capacity],
            deferred: vec![false; capacity],
            chosen: Vec::new(),
            evicted: Vec::new(),
            masks: Vec::new(),
            keys: Staging::default(),
            packs_whole_rows: false,
            hashes: Vec::new(),
            evicted_hashes: Vec::new(),
            staging: Staging::default(),
            matcher: Matcher::default(),
            perfect_hash: PerfectHashProbe::default(),
            lookups: Some(0),
            direct: None,
            spill: None,
            filters: None,
            null_aware: None,
            held: [false, true].map(|matched| Held::plain(env, Side::Probe, matched)),
        })
    }

    /// Reads one row, as PostgreSQL does to see whether it needs a table at all. The next could raise an error.
    pub fn peek(env: &mut Env) -> Box<Self> {
        let mut prober = Self::new(env, 1);
        if !env.plan.peeks_for_null {
            prober.reader.start_with(1);
        }
        // SAFETY: there is no `built`.
        if unsafe { prober.read(env, None) } {
            prober.state = BatchState::Peeked;
        }
        prober
    }

    /// Like `peek`, and sets the shared NULL flag if a key of the batch is NULL.
    pub fn peek_for_null(env: &mut Env) -> Box<Self> {
        let mut prober = Self::peek(env);
        if prober.state == BatchState::Peeked {
            // SAFETY: the reader has just filled this batch.
            unsafe { prober.reader.compute_keys(env, &mut prober.batch) };
            prober.has_keys = true;
            env.plan.null_masks(Side::Probe, &prober.batch, &mut prober.masks);
            if prober.masks.iter().any(|&mask| mask != 0) {
                env.note_deciding_null();
            }
        }
        prober
    }

    pub fn spill_with(&mut self, env: &Env, pool: Pool) {
        self.spill = env.has_spilled().then(|| Partitions::new(env.budget.partitions, 0, pool));
    }

    pub fn input(&self) -> usize {
        self.reader.input
    }

    pub fn start_input(&mut self, env: &Env, input: usize) {
        // Drop any peeked batch. It is of the last input, which other participants may have ended early.
        (self.reader, self.state) = (Reader::open(env, input), BatchState::Done);
    }

    /// # Safety
    /// As for [`Prober::advance`], if there is a `built`.
    unsafe fn read(&mut self, env: &mut Env, built: Option<&Built>) -> bool {
        let has_rows = match self.filters.as_mut().zip(built) {
            Some((filters, built)) => {
                // SAFETY: the caller vouches for it.
                unsafe {
                    filters
                        .read(env, built, |env, runtime_filter| self.reader.read(env, &mut self.batch, runtime_filter))
                }
            }
            None => self.reader.read(env, &mut self.batch, None),
        };
        if has_rows && !env.shared().probe_seen.is_set() {
            env.shared().probe_seen.set(1);
        }
        has_rows
    }

    /// Returns false at the end of the current input.
    ///
    /// # Safety
    /// Every call must pass the same `built`. Unless that has a shortcut, the Index phase must have ended.
    pub unsafe fn advance(&mut self, env: &mut Env, built: &Built, output: &mut Output) -> bool {
        let roles = Roles::new(env.plan, false);
        self.filters.get_or_insert_with(|| Filters::new(built));
        loop {
            if self.state == BatchState::Matching {
                let stream = Streamed { batch: &self.batch, input: self.reader.input, matched: &mut self.matched };
                // SAFETY: the hits are from this table, and the input has not been read since the lookup.
                if unsafe { self.matcher.advance(env, &built.table, roles, stream, output) } {
                    return true;
                }
                self.state = BatchState::Done;
                // SAFETY: the input has not been read since this batch.
                if unsafe { self.finish_batch(env, output) } {
                    return true;
                }
            }
            if self.is_decided(env, built) {
                return false;
            }
            // SAFETY: the caller vouches for it.
            if self.state == BatchState::Done && !unsafe { self.read(env, Some(built)) } {
                return false;
            }
            // SAFETY: the batch is the last that was read, and any hits are from this table.
            unsafe {
                self.start_batch(env, built);
                self.matcher.begin(env.plan, roles);
            }
            self.state = BatchState::Matching;
        }
    }

    /// The shared counter for build rows that this input settles.
    fn settled_cell(&self, kind: Kind) -> usize {
        if matches!(kind, Kind::Intersect | Kind::IntersectAll) { self.input() } else { 1 }
    }

    /// Whether the rest of this input can make no difference.
    fn is_decided(&self, env: &mut Env, built: &Built) -> bool {
        let (shared, kind) = (env.shared(), env.plan.spec.kind);
        if let Some(shortcut) = built.shortcut {
            return !kind.keeps(Side::Probe).wants(shortcut == Shortcut::AllMatch);
        }
        if shared.deciding_null.is_set() {
            return true;
        }
        let cell = self.settled_cell(kind);
        let (open, settled) = (shared.settled[cell - 1].get(), shared.settled[cell].get());
        let nothing_is_open = match kind {
            _ if self.spill.is_some() => false,
            Kind::IntersectAll => open == 0,
            _ => (kind.settles_build_row_once() || kind.is_set_operation()) && settled == open,
        };
        // `NULL NOT IN (SELECT ...)` depends on whether the subquery is empty, so at least one row must be read.
        let is_decided = nothing_is_open && shared.probe_seen.is_set();
        env.count(Counter::EarlyStops, is_decided.into());
        is_decided
    }

    /// # Safety
    /// As for [`Prober::advance`]. The batch must be the last that was read.
    // Its frame would otherwise be on the stack while the input runs, which may recurse.
    #[inline(never)]
    unsafe fn start_batch(&mut self, env: &mut Env, built: &Built) {
        let (plan, len) = (env.plan, self.batch.len);
        self.matched[..len].fill(built.shortcut == Some(Shortcut::AllMatch));
        self.deferred[..len].fill(false);
        if built.shortcut.is_some() {
            return;
        }
        if !std::mem::take(&mut self.has_keys) {
            // SAFETY: the reader has just filled this batch.
            unsafe { self.reader.compute_keys(env, &mut self.batch) };
        }
        select_all(&mut self.chosen, self.batch.len);
        if plan.null_masks(Side::Probe, &self.batch, &mut self.masks) {
            self.sort_out_nulls(env);
        }
        if plan.has_partial_nulls {
            // SAFETY: `Inputs` vouches for the batch, and the list that was set aside has the build rows with NULLs.
            unsafe {
                let null_aware =
                    self.null_aware.get_or_insert_with(|| NullAware::new(env, built.scan_partial_nulls(env)));
                null_aware.match_or_defer(
                    env,
                    &self.batch,
                    &self.masks,
                    &mut self.chosen,
                    &mut self.matched,
                    &mut self.deferred,
                );
            }
        }
        if let Some(bitmap) = &built.bitmap {
            let keys = &self.batch.columns[plan.spec.sides[1].keys[0]].words;
            if built.table_is_empty && self.spill.is_none() && self.chosen.len() == self.batch.len {
                return bitmap.probe_all(keys, &mut self.matched[..self.batch.len]);
            }
            bitmap.probe(keys, &mut self.chosen, &mut self.matched);
        }
        if let Some(perfect_hash) = built.perfect_hash {
            // SAFETY: this is a Probe phase, and the table is the shared one.
            self.matcher.settled +=
                unsafe { self.perfect_hash.count(env, perfect_hash, self.reader.input, &self.batch, &mut self.chosen) };
        }
        if self.chosen.is_empty() || (built.table_is_empty && self.spill.is_none()) {
            return;
        }
        let (stored, offset) = (&plan.layouts(Side::Build).keyed, plan.layouts(Side::Probe).key_only.state);
        if let Some(column) = plan.layouts(Side::Probe).key_only.key.lone_word().filter(|_| self.spill.is_none()) {
            self.lookups = self.lookups.map(|lookups| lookups + self.chosen.len());
            if self.lookups.take_if(|lookups| *lookups > LOOKUPS_WORTH_AN_INDEX * built.table.buckets()).is_some() {
                // SAFETY: nothing has spilled, so every partition has been indexed. Both sides pack their keys alike.
                self.direct = unsafe { DirectIndex::of(env, &built.table, stored) };
            }
            if let Some(direct) = &self.direct {
                let (keys, hits) = (&self.batch.columns[column].words, &mut self.matcher.lookup.hits);
                // SAFETY: the index is of this table.
                return unsafe { direct.look_up(stored, keys, &self.chosen, hits) };
            }
        }
        // SAFETY: `Inputs` vouches for the batch. `divert_evicted` leaves chosen only the rows of partitions in
        // memory, which have been indexed. Both sides pack their keys alike.
        unsafe {
            self.hash_keys(env);
            self.divert_evicted(env);
            self.filters.iter_mut().for_each(|filters| filters.retain_resident(env, &self.hashes, &mut self.chosen));
            built.table.look_up(stored, &self.keys.rows, offset, &self.hashes, &self.chosen, &mut self.matcher.lookup);
        }
    }

    /// Leaves chosen the rows that have no NULL key, and those for the partial-NULL pass.
    fn sort_out_nulls(&mut self, env: &mut Env) {
        let (plan, masks, matched) = (env.plan, &self.masks, &mut self.matched);
        if plan.null_aware_keys == 0 {
            select_flagged(&mut self.chosen, masks.iter().map(|&mask| mask == 0));
        } else {
            // `NULL NOT IN (SELECT ...)` is true only for an empty subquery, which has taken a shortcut.
            let (deciding, strict) = (plan.deciding_nulls, plan.strict_keys);
            matched.iter_mut().zip(masks).for_each(|(matched, &mask)| *matched = (mask != 0) & (mask == deciding));
            select_flagged(
                &mut self.chosen,
                masks.iter().zip(&*matched).map(|(&mask, &matched)| !matched & (mask & strict == 0)),
            );
        }
        let settled = self.batch.len - self.chosen.len();
        env.count(Counter::NullKeyRows, settled);
        if plan.spec.kind.settles_build_row_once() && plan.null_aware_keys != 0 && settled > 0 {
            env.note_deciding_null();
        }
    }

    /// Packs and hashes the keys of all rows, so that both are indexed by row.
    ///
    /// # Safety
    /// The batch must be valid, keys included.
    unsafe fn hash_keys(&mut self, env: &Env) {
        let layouts = env.plan.layouts(Side::Probe);
        let layout = if self.packs_whole_rows { &layouts.keyed } else { &layouts.key_only };
        if let Some(column) = layout.key.lone_word() {
            let words = &self.batch.columns[column].words[..self.batch.len];
            self.keys.rows.clear();
            self.keys.rows.extend((0..self.batch.len).map(|row| Row::within(words).skip(row)));
            return env.plan.hasher.lone_words(words, &mut self.hashes);
        }
        select_all(&mut self.evicted, self.batch.len);
        // SAFETY: the caller vouches for the batch, and the rows have just been packed.
        unsafe {
            layout.pack(&self.batch, &self.evicted, &mut self.keys);
            env.plan.hasher.keys(layout, &self.keys.rows, &mut self.hashes);
        }
    }

    /// Writes rows of evicted partitions to disk, unless the filter shows that they have no match.
    ///
    /// # Safety
    /// As for [`Prober::start_batch`], and `hash_keys` must have run on this batch.
    unsafe fn divert_evicted(&mut self, env: &mut Env) {
        let (Some(spill), Some(filters), hashes) = (&mut self.spill, &mut self.filters, &self.hashes) else { return };
        split_evicted(env.plan, env.resident(), hashes, &mut self.chosen, &mut self.evicted);
        // SAFETY: the caller vouches for it.
        unsafe { filters.retain_evicted(env, hashes, &mut self.evicted) };
        let layout = &env.plan.layouts(Side::Probe).keyed;
        spill.input = self.reader.input;
        if self.packs_whole_rows && self.evicted.len() == self.batch.len {
            self.deferred.fill(true);
            // SAFETY: `hash_keys` has packed the rows in this layout.
            unsafe { spill.scatter(env, layout, &self.keys.rows, hashes, 0) };
            return;
        }
        let (deferred, hashes) = (self.deferred.as_mut_slice(), hashes.as_slice());
        self.evicted_hashes.clear();
        self.evicted_hashes.extend(self.evicted.iter().map(|&row| {
            deferred[row as usize] = true;
            hashes[row as usize]
        }));
        if self.packs_whole_rows {
            self.staging.rows.clear();
            let packed = self.keys.rows.as_slice();
            self.staging.rows.extend(self.evicted.iter().map(|&row| packed[row as usize]));
        } else {
            // SAFETY: the caller vouches for it.
            unsafe { layout.pack(&self.batch, &self.evicted, &mut self.staging) };
        }
        self.packs_whole_rows = layout.key.lone_word().is_none() && self.evicted.len() > self.batch.len / 4 * 3;
        // SAFETY: the rows were packed in this layout, just now or by `hash_keys`.
        unsafe { spill.scatter(env, layout, &self.staging.rows, &self.evicted_hashes, 0) };
    }

    /// Returns whether it put rows in the output.
    ///
    /// # Safety
    /// The batch must be the last that was read.
    #[inline(never)]
    unsafe fn finish_batch(&mut self, env: &mut Env, output: &mut Output) -> bool {
        let kind = env.plan.spec.kind;
        if self.matcher.settled > 0 {
            env.shared().settled[self.settled_cell(kind)].add(std::mem::take(&mut self.matcher.settled));
        }
        let keep = kind.keeps(Side::Probe);
        if keep == Keep::None {
            return false;
        }
        let matched = &self.matched[..self.batch.len];
        let [if_unmatched, if_matched] = [false, true].map(|matched| keep.wants(matched));
        let outcomes = matched.iter().zip(&self.deferred);
        let flags = outcomes.map(|(&matched, &deferred)| !deferred & (matched & if_matched | !matched & if_unmatched));
        select_flagged(&mut self.chosen, flags);
        if self.spill.is_none() || env.is_alone() || env.plan.is_drained {
            return emit_alone(env.plan, Side::Probe, &self.batch, &self.chosen, matched, output);
        }
        for held in self.held.iter_mut().filter(|held| keep.wants(held.matched)) {
            self.evicted.clone_from(&self.chosen);
            select(&mut self.evicted, |row| matched[row as usize] == held.matched);
            // SAFETY: the caller vouches for it.
            unsafe { held.add(env, &self.batch, &self.evicted, &mut self.staging) };
        }
        false
    }

    /// Publishes what went to disk, and hands over the rows that were held back.
    pub fn finish_input(&mut self, env: &mut Env, built: &Built, held: &mut Vec<Held>) {
        if let Some(spill) = &mut self.spill {
            spill.flush(env);
            for list in 0..spill.count() {
                env.state.share(env.participant.number, list).publish(Side::Probe, spill.chain(list));
            }
        }
        if let Some(null_aware) = self.null_aware.take() {
            let (complete, partial_null) = (built.scan_partitions(env), built.scan_partial_nulls(env));
            // SAFETY: the scans are of the build rows in those two layouts, and the result is of probe rows with NULLs.
            unsafe {
                let [unmatched, matched] = null_aware.settle(env, complete, partial_null);
                held.extend([Held::partial_null(unmatched, false), Held::partial_null(matched, true)]);
            }
        }
        for own in &mut self.held {
            let empty = own.emptied();
            held.push(std::mem::replace(own, empty));
        }
    }
}
