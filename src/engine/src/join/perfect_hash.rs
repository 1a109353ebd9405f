//! A set operation's perfect hash table in each phase: agreeing on it, merging, probing and the unmatched scan.

use std::sync::atomic::Ordering::Relaxed;

use super::env::Env;
use super::kind::Side;
use super::output::Output;
use super::plan::Plan;
use super::unmatched::take_copies;
use super::{assemble, counts};
use crate::hash::{Extent, PerfectHash, PerfectHashBuilder, is_worth, split_complete};
use crate::rows::{Batch, Row, prefetch};
use crate::runtime::AtomicU64;

/// Participants claim the words to scan in stripes of 32 kB.
const STRIPE_WORDS: usize = 1 << 12;

/// The keys of a perfect hash table that has none yet, if the plan can use one.
fn empty_extent(plan: &Plan) -> Option<Extent> {
    Some(Extent::empty(plan.spec.keys.len(), plan.cell_bits?))
}

pub fn builder(plan: &Plan) -> Option<PerfectHashBuilder> {
    Some(PerfectHashBuilder::new(empty_extent(plan)?, plan.spec.kind.counts()))
}

/// The most words that the shared table may yet have. There is none after a spill.
pub fn limit(env: &Env) -> Option<usize> {
    let beside = env.shared().beside_perfect_hash.get() as usize;
    (!env.has_spilled()).then(|| env.budget.direct_mapped().min(env.budget.room.saturating_sub(beside)))
}

/// Ends the Scatter phase. The participant has `committed` words, its private table among them.
pub fn announce(env: &Env, own: &PerfectHashBuilder, committed: usize) {
    let growth = if own.extent.contains(own.observed) { 0 } else { own.observed.words() };
    own.observed.announce(&env.shared().perfect_hash_extent);
    env.shared().perfect_hash_builders.add(u64::from(own.offered > 0));
    env.shared().beside_perfect_hash.raise_to((committed + growth) as u64);
}

/// The extent of the shared table, if there is to be one. For use after the Scatter phase.
/// From then on the answer changes only if the Size phase fails, which turns every private table into rows.
pub fn agreed(env: &Env) -> Option<Extent> {
    let shared = env.shared();
    let extent = empty_extent(env.plan)?.announced(&shared.perfect_hash_extent);
    let rows_each = shared.build_rows.get().checked_div(shared.perfect_hash_builders.get())? as usize;
    (extent.words() <= limit(env)? && is_worth(extent.words(), rows_each)).then_some(extent)
}

/// Adds a private table to the shared one, and counts the groups that were new there.
///
/// # Safety
/// The shared table must be allocated and cover the observed extent, and all access to it must be atomic.
pub unsafe fn merge_private(env: &mut Env, own: &PerfectHashBuilder, shared: PerfectHash) {
    let (counts, mut groups) = (env.plan.spec.kind.counts(), 0);
    for [from, to] in own.observed.lines([own.extent, shared.extent]) {
        let combine = |target: &AtomicU64, word| {
            groups += if counts {
                u64::from(target.fetch_add(word, Relaxed) == 0)
            } else {
                (word & !target.fetch_or(word, Relaxed)).count_ones().into()
            };
        };
        // SAFETY: `to` is a line of the shared table, as long as `from`.
        unsafe { assemble::merge(env, shared.start.skip(to.start), &own.words[from], combine) };
    }
    env.shared().settled[0].add(groups);
}

#[derive(Default)]
pub struct PerfectHashProbe {
    complete: Vec<u32>,
    cells: Vec<u64>,
    groups: Vec<(Row, u64)>,
}

impl PerfectHashProbe {
    /// Counts the rows that have no NULL key, and leaves the others. Returns what [`counts::count`] does.
    ///
    /// # Safety
    /// The table must be the shared one, in a Probe phase.
    pub unsafe fn count(
        &mut self,
        env: &Env,
        perfect_hash: PerfectHash,
        input: usize,
        batch: &Batch,
        rows: &mut Vec<u32>,
    ) -> u64 {
        let columns = &env.plan.spec.sides[Side::Probe as usize].keys;
        split_complete(batch, columns, rows, &mut self.complete);
        perfect_hash.extent.locate(batch, columns, &self.complete, &mut self.cells);
        self.groups.clear();
        self.groups.extend(
            self.cells.iter().map(|&cell| perfect_hash.place(cell)).inspect(|(row, _)| prefetch(row.pointer())),
        );
        if !env.plan.spec.kind.counts() {
            // Keys that come in order share words, and so can share a locked instruction.
            self.groups.dedup_by(|next, kept| {
                kept.1 |= if next.0 == kept.0 { next.1 } else { 0 };
                next.0 == kept.0
            });
        }
        // SAFETY: `locate` gave only cells within the extent.
        unsafe { counts::count(env, input, self.groups.iter().copied()) }
    }
}

pub struct PerfectHashScan {
    perfect_hash: PerfectHash,
    /// What is left of the stripe that was last claimed.
    stripe: Box<dyn Iterator<Item = u64>>,
    /// Cells, with the copies still to be returned.
    groups: Vec<(u64, u64)>,
    cells: Vec<u64>,
}

impl PerfectHashScan {
    /// # Safety
    /// The table must be the shared one, after the last Probe phase, and stay mapped while the scan is in use.
    pub unsafe fn new(perfect_hash: PerfectHash) -> Self {
        Self { perfect_hash, stripe: Box::new(std::iter::empty()), groups: Vec::new(), cells: Vec::new() }
    }

    pub fn advance(&mut self, env: &mut Env, output: &mut Output) -> bool {
        let (plan, perfect_hash) = (env.plan, self.perfect_hash);
        while self.groups.is_empty() {
            env.check_interrupts();
            // SAFETY: the cell is one of the table that `new` was promised.
            let groups =
                self.stripe.by_ref().map(|cell| (cell, unsafe { counts::copies(plan, perfect_hash.place(cell)) }));
            self.groups.extend(groups.filter(|&(_, copies)| copies > 0).take(plan.budget.batch_rows));
            self.groups.reverse();
            if self.groups.is_empty() {
                let start = env.shared().next_to_scan.add(1) as usize * STRIPE_WORDS;
                if start >= perfect_hash.extent.words() {
                    return false;
                }
                // SAFETY: `new` was promised that the table is mapped and final.
                self.stripe = Box::new(unsafe { perfect_hash.cells_in_use(start..start + STRIPE_WORDS) });
            }
        }
        take_copies(&mut self.groups, plan.budget.batch_rows, &mut self.cells);
        let batch = output.begin_single(Side::Build, self.cells.len());
        perfect_hash.extent.write_keys(&self.cells, batch, &plan.spec.sides[Side::Build as usize].keys);
        true
    }
}
