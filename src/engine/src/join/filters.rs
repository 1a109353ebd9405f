//! Ruling out probe rows by their keys: before they go to disk, and if the host can, before it decodes them.

use super::assemble::Built;
use super::env::Env;
use super::kind::Side;
use super::plan::Plan;
use crate::hash::{BloomOnTrial, DirectBits, RuntimeFilter, Trial};
use crate::rows::{Batch, Staging, count_flagged, select_all, select_flagged, split_off};
use crate::runtime::{Counter, Stats};
use crate::storage::partition_of;

/// A row that passes the runtime filter is looked up twice, so the filter must reject half of the rows to pay.
const MIN_FILTERED_SHARE: usize = 2;
/// Testing a bitmap twice takes far less than decoding and copying the row.
const MIN_BITMAP_SHARE: usize = 4;
/// A filter's test costs about an eighth of spilling a row and joining it later, and a third of a lookup.
const MIN_EVICTED_SHARE: usize = 8;
const MIN_TABLE_FILTER_SHARE: usize = 3;
/// After this many tests for each bucket of the table, a bit for each key would have paid for itself.
const TESTS_WORTH_BITS: usize = 32;
/// One read can test so many rows, so a small table gets its bits before the first.
const FIRST_TESTS: usize = 1 << 15;

pub struct Filters {
    filter: Option<BloomOnTrial>,
    table_filter: Option<BloomOnTrial>,
    trial: Trial,
    /// The rows that the runtime filter has tested, until bits have been tried.
    tests: Option<usize>,
    bits: Option<DirectBits>,
    /// The current batch has passed the runtime filter, which includes the Bloom filters.
    is_filtered: bool,
    keys: Staging,
    hashes: Vec<u64>,
    rows: Vec<u32>,
    evicted: Vec<u32>,
}

impl Filters {
    pub fn new(built: &Built) -> Self {
        Self {
            filter: built.filter.map(|filter| BloomOnTrial::new(filter, MIN_EVICTED_SHARE)),
            table_filter: built.table_filter.map(|filter| BloomOnTrial::new(filter, MIN_TABLE_FILTER_SHARE)),
            trial: Trial::new(if built.table_is_empty && built.filter.is_none() {
                MIN_BITMAP_SHARE
            } else {
                MIN_FILTERED_SHARE
            }),
            tests: (built.bitmap.is_none() && built.filter.is_none()).then_some(FIRST_TESTS),
            bits: None,
            is_filtered: false,
            keys: Staging::default(),
            hashes: Vec::new(),
            rows: Vec::new(),
            evicted: Vec::new(),
        }
    }

    /// Runs a read, with a runtime filter if this is a join on keys that does not return unmatched rows.
    ///
    /// # Safety
    /// `built` must be the one that this was made from, and the Index phase must have ended.
    pub unsafe fn read(
        &mut self,
        env: &mut Env,
        built: &Built,
        read: impl FnOnce(&mut Env, Option<&mut dyn RuntimeFilter>) -> bool,
    ) -> bool {
        let plan = env.plan;
        let drops_unmatched = !plan.spec.kind.keeps(Side::Probe).wants(false) && plan.null_aware_keys == 0;
        let is_keyed_join = !plan.spec.keys.is_empty() && !plan.spec.kind.is_set_operation();
        if !drops_unmatched || !is_keyed_join || built.shortcut.is_some() {
            return read(env, None);
        }
        self.is_filtered = false;
        if self.tests.take_if(|tests| *tests > TESTS_WORTH_BITS * built.table.buckets()).is_some()
            && plan.layouts(Side::Probe).key_only.key.lone_word().is_some()
            && !env.has_spilled()
        {
            // SAFETY: the caller vouches for the table, which has all partitions. Both sides pack their keys alike.
            self.bits = unsafe { DirectBits::of(env, &built.table, &plan.layouts(Side::Build).keyed) };
            self.bits.iter().for_each(|_| self.trial = Trial::new(MIN_BITMAP_SHARE));
        }
        let mut runtime_filter =
            KeyFilter { filters: self, plan, built, resident: env.resident(), stats: Stats::default() };
        let has_more = read(env, Some(&mut runtime_filter));
        env.participant.stats.absorb(&runtime_filter.stats);
        has_more
    }

    /// Keeps the rows that may have a match in memory.
    ///
    /// # Safety
    /// The Index phase must have ended, and the rows must be of partitions in memory.
    pub unsafe fn retain_resident(&mut self, env: &mut Env, hashes: &[u64], rows: &mut Vec<u32>) {
        if let Some(filter) = self.table_filter.as_mut().filter(|_| !self.is_filtered) {
            // SAFETY: each partition in memory has a part of this filter.
            unsafe { filter.retain(&mut env.participant.stats, hashes, rows) };
        }
    }

    /// Keeps the rows that may have a match on disk.
    ///
    /// # Safety
    /// What this was made from must still be in memory.
    pub unsafe fn retain_evicted(&mut self, env: &mut Env, hashes: &[u64], rows: &mut Vec<u32>) {
        if let Some(filter) = self.filter.as_mut().filter(|_| !self.is_filtered) {
            // SAFETY: this filter has one part, for every hash.
            unsafe { filter.retain(&mut env.participant.stats, hashes, rows) };
        }
    }
}

/// Moves to `evicted` the rows whose partitions are on disk.
pub fn split_evicted(plan: &Plan, resident: usize, hashes: &[u64], rows: &mut Vec<u32>, evicted: &mut Vec<u32>) {
    let is_resident = |row: u32| partition_of(hashes[row as usize], 0, plan.budget.partitions) < resident;
    evicted.clear();
    if resident == 0 {
        std::mem::swap(rows, evicted);
    } else if resident < plan.budget.partitions {
        split_off(rows, evicted, |row| !is_resident(row));
    }
}

struct KeyFilter<'a> {
    filters: &'a mut Filters,
    plan: &'a Plan,
    built: &'a Built,
    resident: usize,
    stats: Stats,
}

impl RuntimeFilter for KeyFilter<'_> {
    fn wants(&mut self, rows: usize) -> bool {
        self.filters.trial.wants(rows)
    }

    unsafe fn apply(&mut self, batch: &Batch, needed: &mut [bool]) {
        let Filters { filter, trial, tests, bits, is_filtered, keys, hashes, rows, evicted, .. } = self.filters;
        let words = &batch.columns[self.plan.spec.sides[1].keys[0]].words[..batch.len];
        *tests = tests.map(|tests| tests + batch.len);
        match (self.built.bitmap, &*bits) {
            (Some(bitmap), _) => bitmap.probe_all(words, needed),
            (_, Some(bits)) => bits.probe_all(words, needed),
            _ => needed.fill(false),
        }
        if bits.is_none() && (!self.built.table_is_empty || self.resident < self.plan.budget.partitions) {
            match self.built.bitmap {
                Some(_) => select_flagged(rows, needed.iter().map(|&needed| !needed)),
                None => select_all(rows, batch.len),
            }
            let layout = &self.plan.layouts(Side::Probe).key_only;
            if layout.key.lone_word().is_some() {
                self.plan.hasher.lone_words(words, hashes);
            } else {
                select_all(evicted, batch.len);
                // SAFETY: the caller vouches for the keys, and the rows have just been packed.
                unsafe {
                    layout.pack(batch, evicted, keys);
                    self.plan.hasher.keys(layout, &keys.rows, hashes);
                }
            }
            split_evicted(self.plan, self.resident, hashes, rows, evicted);
            // SAFETY: this filter has one part, for every hash, and `built` is borrowed.
            filter.iter_mut().for_each(|filter| unsafe { filter.retain(&mut self.stats, hashes, evicted) });
            evicted.iter().for_each(|&row| needed[row as usize] = true);
            if let Some(filter) = self.built.table_filter {
                // SAFETY: `rows` now has only partitions in memory, and `read` was promised that they are indexed.
                unsafe { filter.retain(hashes, rows) };
                rows.iter().for_each(|&row| needed[row as usize] = true);
            } else {
                // SAFETY: as above.
                unsafe { self.built.table.note_candidates(hashes, rows, needed) };
            }
        }
        let rejected = needed.len() - count_flagged(needed);
        trial.fails(batch.len, rejected);
        self.stats[Counter::RuntimeFilterRows] += rejected as u64;
        self.stats[Counter::ProbeRows] += rejected as u64;
        *is_filtered = true;
    }
}
