//! Build rows in private memory, grouped by which of their keys are NULL.
//!
//! A probe row is compared with a group on the columns where neither has a
//! NULL. A group gets an index on such a set of columns once it has been
//! scanned for it often enough to pay for one.

use std::collections::BTreeMap;

use hashbrown::HashTable;
use hashbrown::hash_table::Entry;

use super::digest::{Digests, equal_without, hash_without};
use crate::batch::{Batch, Output, select};
use crate::env::Env;
use crate::kind::Side;
use crate::plan::Plan;
use crate::row::Row;
use crate::spec::Field;
use crate::spill::{Scan, Spool};

/// Up to this size a scan is as quick as a lookup.
const SMALL_GROUP: usize = 8;
/// Building an index costs about as much as this many scans.
const SCANS_BEFORE_INDEX: u32 = 8;
const INDEX_WORDS_PER_ROW: usize = 2;
const MAP_ENTRY_WORDS: usize = 16;
const COMPARISONS_PER_INTERRUPT_CHECK: usize = 1 << 16;
const END: u32 = u32::MAX;

/// Positions in a group's members, chained where their digests are equal.
#[derive(Default)]
struct Index {
    scans: u32,
    heads: HashTable<u32>,
    next: Vec<u32>,
}

#[derive(Default)]
struct Group {
    members: Vec<u32>,
    /// By the mask of the columns left out.
    indexes: BTreeMap<u64, Index>,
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
    #[inline]
    fn confirms(&mut self, env: &mut Env, member: u32, batch: &Batch, row: u32, skipped: u64) -> bool {
        !self.needs_packed || self.compare(env, member, batch, row, skipped)
    }

    fn compare(&mut self, env: &mut Env, member: u32, batch: &Batch, row: u32, skipped: u64) -> bool {
        let plan = env.plan;
        let layout = &plan.layouts(Side::Build).wild;
        let stored = Row::within(&self.packed[self.starts[member as usize]..]);
        let mut matches = [layout.key.strings_equal(stored, batch, &plan.spec.sides[1].keys, row as usize, skipped)];
        if matches[0] && plan.has_recheck() {
            env.host.check_interrupts();
            let pair = self.pair.get_or_insert_with(|| plan.output());
            layout.unpack(&[stored], &mut pair.sides[0], &mut self.scratch);
            plan.gather(Side::Probe, batch, &[row], &mut pair.sides[1]);
            (pair.len, pair.present) = (1, [true; 2]);
            env.host.recheck(pair, &mut matches);
        }
        matches[0]
    }
}

pub struct Patterns {
    rows: Rows,
    groups: BTreeMap<u64, Group>,
    row_words: usize,
    index_words: usize,
    comparisons: usize,
}

impl Patterns {
    pub fn new(env: &mut Env) -> Self {
        let spec = &env.plan.spec;
        let needs_packed = env.plan.has_recheck() || spec.keys.iter().any(|key| !matches!(key.field, Field::Word(_)));
        let rows = Rows { width: spec.keys.len(), needs_packed, ..Rows::default() };
        Self { rows, groups: BTreeMap::new(), row_words: 0, index_words: 0, comparisons: 0 }
    }

    /// The limit for the rows, and again for the indexes. Vectors that have just doubled take as much again.
    fn limit(plan: &Plan) -> usize {
        (plan.budget.wildcard / 5).min(END as usize / 2)
    }

    /// About how many times it would have to be filled to take all these rows.
    pub fn parts_for(plan: &Plan, rows: &Spool) -> u64 {
        (rows.words + rows.rows * plan.spec.keys.len() as u64) / Self::limit(plan) as u64 + 1
    }

    pub fn is_empty(&self) -> bool {
        self.groups.is_empty()
    }

    pub fn discard(self, env: &mut Env) {
        env.seat.let_go(self.row_words + self.index_words);
    }

    /// Adds rows until the scan ends or, returning true, until there is no more room.
    pub fn fill(&mut self, env: &mut Env, scan: &mut Scan) -> bool {
        let plan = env.plan;
        let layout = &plan.layouts(Side::Build).wild;
        let (mut packed, mut batch, mut digests) = (Vec::new(), None, Digests::default());
        while scan.next_rows(env, layout, &mut packed) {
            let batch = batch.get_or_insert_with(|| plan.input_batch(Side::Build));
            layout.unpack(&packed, batch, &mut self.rows.scratch);
            digests.compute(plan, Side::Build, batch);
            let rows = &mut self.rows;
            for (index, &row) in packed.iter().enumerate() {
                let member = (rows.digests.len() / rows.width) as u32;
                self.groups.entry(digests.masks[index]).or_default().members.push(member);
                rows.digests.extend_from_slice(digests.of(index));
                if rows.needs_packed {
                    rows.starts.push(rows.packed.len());
                    rows.packed.extend_from_slice(layout.body(row));
                }
            }
            let members = rows.digests.len() / rows.width;
            let words = rows.digests.len() + rows.packed.len() + members + self.groups.len() * MAP_ENTRY_WORDS;
            env.seat.hold(words - std::mem::replace(&mut self.row_words, words));
            if words > Self::limit(plan) {
                return true;
            }
        }
        false
    }

    /// Marks the chosen rows that match a row here, and leaves the others chosen.
    pub fn match_rows(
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
        let masks: Vec<u64> = self.groups.keys().copied().collect();
        for mask in masks {
            for run in chosen.chunk_by(|&a, &b| mask_of(a) == mask_of(b)) {
                self.match_run(env, mask, batch, digests, run, matched);
            }
            select(chosen, |row| !matched[row as usize]);
            if chosen.is_empty() {
                return;
            }
        }
    }

    /// Compares rows that have the same NULL mask with one group.
    fn match_run(
        &mut self,
        env: &mut Env,
        mask: u64,
        batch: &Batch,
        digests: &Digests,
        run: &[u32],
        matched: &mut [bool],
    ) {
        let plan = env.plan;
        if self.index_words > Self::limit(plan) {
            self.groups.values_mut().for_each(|group| group.indexes.clear());
            env.seat.let_go(std::mem::take(&mut self.index_words));
        }
        let skipped = mask | digests.masks[run[0] as usize];
        let Group { members, indexes } = self.groups.get_mut(&mask).expect("the mask is a group's");
        let rows = &mut self.rows;
        let mut index = None;
        if members.len() > SMALL_GROUP {
            let entry = indexes.entry(skipped).or_default();
            let mut words = if entry.scans == 0 { MAP_ENTRY_WORDS } else { 0 };
            entry.scans = entry.scans.saturating_add(run.len() as u32);
            if entry.scans > SCANS_BEFORE_INDEX && entry.next.is_empty() {
                entry.build(env, rows, members, skipped);
                words += members.len() * INDEX_WORDS_PER_ROW;
            }
            env.seat.hold(words);
            self.index_words += words;
            index = Some(&*entry).filter(|entry| !entry.next.is_empty());
        }
        for &row in run {
            let wanted = digests.of(row as usize);
            let is_equal =
                |rows: &Rows, position: u32| equal_without(rows.digests(members[position as usize]), wanted, skipped);
            matched[row as usize] = if let Some(index) = index {
                self.comparisons += 1;
                let head = index.heads.find(hash_without(plan, wanted, skipped), |&position| is_equal(rows, position));
                let next = |&position: &u32| Some(index.next[position as usize]).filter(|&next| next != END);
                std::iter::successors(head.copied(), next)
                    .any(|position| rows.confirms(env, members[position as usize], batch, row, skipped))
            } else {
                self.comparisons += members.len();
                (0..members.len() as u32).any(|position| {
                    is_equal(rows, position) && rows.confirms(env, members[position as usize], batch, row, skipped)
                })
            };
            if self.comparisons > COMPARISONS_PER_INTERRUPT_CHECK {
                self.comparisons = 0;
                env.host.check_interrupts();
            }
        }
    }
}

impl Index {
    fn build(&mut self, env: &mut Env, rows: &Rows, members: &[u32], skipped: u64) {
        let plan = env.plan;
        let digests = |position: u32| rows.digests(members[position as usize]);
        let hash = |&position: &u32| hash_without(plan, digests(position), skipped);
        // Sized once, since growth would hold two tables.
        self.heads = HashTable::with_capacity(members.len());
        self.next.reserve(members.len());
        for position in 0..members.len() as u32 {
            if (position as usize).is_multiple_of(COMPARISONS_PER_INTERRUPT_CHECK) {
                env.host.check_interrupts();
            }
            let is_equal = |&other: &u32| equal_without(digests(other), digests(position), skipped);
            self.next.push(match self.heads.entry(hash(&position), is_equal, hash) {
                Entry::Occupied(mut head) => std::mem::replace(head.get_mut(), position),
                Entry::Vacant(entry) => {
                    entry.insert(position);
                    END
                }
            });
        }
    }
}
