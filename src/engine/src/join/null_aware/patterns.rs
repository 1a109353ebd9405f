//! Build rows in private memory, grouped by which of their keys are NULL.
//!
//! A probe row is compared with a group on the columns where neither has a
//! NULL. A group gets an index on such a set of columns once it has been
//! scanned for it often enough to pay for one.

use std::collections::HashMap;
use std::hash::BuildHasherDefault;

use super::digest::{Digests, equal_without, hash_without, null_safe_nulls, width};
use crate::hash::ChainedIndex;
use crate::join::env::Env;
use crate::join::kind::Side;
use crate::join::output::Output;
use crate::join::plan::Plan;
use crate::rows::{Batch, Field, Row, select};
use crate::runtime::Reservation;
use crate::storage::{Scan, Spool};

/// Up to this size a scan is as quick as a lookup.
const SMALL_GROUP: usize = 8;
/// Building an index costs about as much as this many scans.
const SCANS_BEFORE_INDEX: u32 = 8;

const MAP_ENTRY_WORDS: usize = 16;
const COMPARISONS_PER_INTERRUPT_CHECK: usize = 1 << 16;

type ByMask<T> = HashMap<u64, T, BuildHasherDefault<ahash::AHasher>>;

/// How a group is searched on one set of columns.
#[derive(Default)]
struct Index {
    scans: u32,
    /// Of positions in the group's members, once enough scans have paid for it.
    chains: Option<ChainedIndex>,
}

#[derive(Default)]
struct Group {
    members: Vec<u32>,
    /// By the mask of the columns left out.
    indexes: ByMask<Index>,
}

#[derive(Default)]
struct Rows {
    width: usize,
    digests: Vec<u64>,
    /// Kept only if digests cannot decide a match.
    packed: Vec<u64>,
    starts: Vec<usize>,
    needs_packed: bool,
    pair: Option<Output>,
    scratch: Vec<usize>,
}

impl Rows {
    #[inline]
    fn digests(&self, member: u32) -> &[u64] {
        &self.digests[member as usize * self.width..][..self.width]
    }

    /// Whether a member with the right digests really matches a row.
    ///
    /// # Safety
    /// The batch must be a valid batch of the probe side, and have this row.
    #[inline]
    unsafe fn confirms(&mut self, env: &mut Env, member: u32, batch: &Batch, row: u32, skipped: u64) -> bool {
        // SAFETY: the caller vouches for it.
        unsafe { !self.needs_packed || self.compare(env, member, batch, row, skipped) }
    }

    /// # Safety
    /// The batch must be a valid batch of the probe side, and have this row.
    unsafe fn compare(&mut self, env: &mut Env, member: u32, batch: &Batch, row: u32, skipped: u64) -> bool {
        let plan = env.plan;
        let layout = &plan.layouts(Side::Build).partial_null;
        // The digests have shown that the member has these NULLs too.
        let skipped = skipped | null_safe_nulls(plan, Side::Probe, batch, row as usize);
        let stored = Row::within(&self.packed[self.starts[member as usize]..]);
        // SAFETY: `fill` copied a whole row of this layout there, and the caller vouches for the batch.
        let mut matches =
            [unsafe { layout.key.strings_equal(stored, batch, &plan.spec.sides[1].keys, row as usize, skipped) }];
        if matches[0] && plan.needs_confirmation() {
            env.check_interrupts();
            let pair = self.pair.get_or_insert_with(|| plan.output());
            // SAFETY: as above.
            unsafe { layout.unpack(&[stored], &mut pair.sides[0], &mut self.scratch) };
            plan.gather(Side::Probe, batch, &[row], &mut pair.sides[1]);
            (pair.len, pair.present) = (1, [true; 2]);
            // SAFETY: both rows are live records.
            unsafe { env.inputs.confirm(pair, &mut matches) };
        }
        matches[0]
    }
}

pub struct Patterns {
    rows: Rows,
    groups: ByMask<Group>,
    for_rows: Reservation,
    for_indexes: Reservation,
    comparisons: usize,
    hashes: Vec<u64>,
}

impl Patterns {
    pub fn new(env: &mut Env) -> Self {
        let spec = &env.plan.spec;
        let needs_packed =
            env.plan.needs_confirmation() || spec.keys.iter().any(|key| !matches!(key.field, Field::Word(_)));
        let rows = Rows { width: width(env.plan), needs_packed, ..Rows::default() };
        Self {
            rows,
            groups: ByMask::default(),
            for_rows: Reservation::default(),
            for_indexes: Reservation::default(),
            comparisons: 0,
            hashes: Vec::new(),
        }
    }

    /// The limit for the rows, and again for the indexes. Vectors that have just doubled take as much again.
    fn limit(plan: &Plan) -> usize {
        (plan.budget.set_aside / 5).min(ChainedIndex::MAX_ROWS)
    }

    /// About how many times it would have to be filled to take all these rows.
    pub fn parts_for(plan: &Plan, rows: &Spool) -> u64 {
        (rows.words + rows.rows * width(plan) as u64) / Self::limit(plan) as u64 + 1
    }

    pub fn is_empty(&self) -> bool {
        self.groups.is_empty()
    }

    /// Adds rows until the scan ends or, returning true, until there is no more room.
    ///
    /// # Safety
    /// As for [`Scan::next_rows`], with the build side's `partial_null` layout.
    pub unsafe fn fill(&mut self, env: &mut Env, scan: &mut Scan) -> bool {
        let plan = env.plan;
        let layout = &plan.layouts(Side::Build).partial_null;
        let (mut packed, mut batch, mut digests) = (Vec::new(), None, Digests::default());
        // SAFETY: the caller vouches for it.
        while unsafe { scan.next_rows(env, layout, &mut packed) } {
            let batch = batch.get_or_insert_with(|| plan.input_batch(Side::Build));
            // SAFETY: the scan has just given the rows.
            unsafe {
                layout.unpack(&packed, batch, &mut self.rows.scratch);
                digests.compute(plan, Side::Build, batch);
            }
            let rows = &mut self.rows;
            for (index, &row) in packed.iter().enumerate() {
                let member = (rows.digests.len() / rows.width) as u32;
                self.groups.entry(digests.masks[index]).or_default().members.push(member);
                rows.digests.extend_from_slice(digests.of(index));
                if rows.needs_packed {
                    rows.starts.push(rows.packed.len());
                    // SAFETY: as above.
                    rows.packed.extend_from_slice(unsafe { layout.body(row) });
                }
            }
            let members = rows.digests.len() / rows.width;
            let words = rows.digests.len() + rows.packed.len() + members + self.groups.len() * MAP_ENTRY_WORDS;
            self.for_rows.merge(env.reserve(words - self.for_rows.words()));
            if words > Self::limit(plan) {
                return true;
            }
        }
        false
    }

    /// Marks the chosen rows that match a row here, and leaves the others chosen.
    ///
    /// # Safety
    /// The batch must be a valid batch of the probe side, and have the chosen rows.
    pub unsafe fn match_rows(
        &mut self,
        env: &mut Env,
        batch: &Batch,
        digests: &Digests,
        chosen: &mut Vec<u32>,
        matched: &mut [bool],
    ) {
        let mask_of = |row: u32| digests.masks[row as usize];
        let is_uniform = chosen.windows(2).all(|pair| mask_of(pair[0]) == mask_of(pair[1]));
        if !is_uniform {
            chosen.sort_unstable_by_key(|&row| mask_of(row));
        }
        let mut masks: Vec<u64> = self.groups.keys().copied().collect();
        masks.sort_unstable();
        for mask in masks {
            for run in chosen.chunk_by(|&a, &b| is_uniform || mask_of(a) == mask_of(b)) {
                // SAFETY: the caller vouches for it.
                unsafe { self.match_run(env, mask, batch, digests, run, matched) };
            }
            select(chosen, |row| !matched[row as usize]);
            if chosen.is_empty() {
                return;
            }
        }
    }

    /// Compares rows that have the same NULL mask with one group.
    ///
    /// # Safety
    /// As for [`Patterns::match_rows`].
    unsafe fn match_run(
        &mut self,
        env: &mut Env,
        mask: u64,
        batch: &Batch,
        digests: &Digests,
        run: &[u32],
        matched: &mut [bool],
    ) {
        let plan = env.plan;
        if self.for_indexes.words() > Self::limit(plan) {
            self.groups.values_mut().for_each(|group| group.indexes.clear());
            self.for_indexes = Reservation::default();
        }
        let skipped = mask | digests.masks[run[0] as usize];
        let Group { members, indexes } = self.groups.get_mut(&mask).expect("the mask is a group's");
        let rows = &mut self.rows;
        let mut index = None;
        if members.len() > SMALL_GROUP {
            let entry = indexes.entry(skipped).or_default();
            let mut words = if entry.scans == 0 { MAP_ENTRY_WORDS } else { 0 };
            entry.scans = entry.scans.saturating_add(run.len() as u32);
            if entry.scans > SCANS_BEFORE_INDEX && entry.chains.is_none() {
                let digests = |position: u32| rows.digests(members[position as usize]);
                let hash = |position| hash_without(plan, digests(position), skipped);
                let are_equal = |a, b| equal_without(digests(a), digests(b), skipped);
                entry.chains = Some(ChainedIndex::new(env, members.len(), hash, are_equal));
                words += members.len() * ChainedIndex::WORDS_PER_ROW;
            }
            self.for_indexes.merge(env.reserve(words));
            index = entry.chains.as_ref();
        }
        if index.is_some() {
            digests.hash_without(plan, run, skipped, &mut self.hashes);
        }
        for (place, &row) in run.iter().enumerate() {
            let wanted = digests.of(row as usize);
            let is_equal =
                |rows: &Rows, position: u32| equal_without(rows.digests(members[position as usize]), wanted, skipped);
            // SAFETY: the caller vouches for it.
            let mut confirms = |rows: &mut Rows, position: u32| unsafe {
                rows.confirms(env, members[position as usize], batch, row, skipped)
            };
            matched[row as usize] = if let Some(index) = index {
                self.comparisons += 1;
                let found = index.find(self.hashes[place], |position| is_equal(rows, position));
                index.chain(found).any(|position| confirms(rows, position))
            } else {
                self.comparisons += members.len();
                (0..members.len() as u32).any(|position| is_equal(rows, position) && confirms(rows, position))
            };
            if self.comparisons > COMPARISONS_PER_INTERRUPT_CHECK {
                self.comparisons = 0;
                env.check_interrupts();
            }
        }
    }
}
