//! Matching one batch of probe rows against a table.
//!
//! The first state word of a linked row holds the address of the next row with
//! the same key, and the row's match bit.

use std::sync::atomic::Ordering::Relaxed;

use super::counts;
use super::env::Env;
use super::kind::{Keep, Kind, Side};
use super::output::Output;
use super::plan::{Plan, is_linked};
use crate::hash::{Hit, Lookup, Table};
use crate::rows::{Address, Batch, Layout, Row, prefetch, select};

const MATCHED: u64 = 1 << 63;
const MAX_NARROWING: u32 = 12;

/// # Safety
/// The row must be a live linked row.
pub unsafe fn is_marked(row: Row) -> bool {
    // SAFETY: the caller vouches for it.
    unsafe { row.state(0).load(Relaxed) & MATCHED != 0 }
}

/// True for exactly one caller, however many race.
///
/// # Safety
/// The row must be a live linked row.
unsafe fn mark(row: Row) -> bool {
    // SAFETY: the caller vouches for it.
    unsafe { !is_marked(row) && row.state(0).fetch_or(MATCHED, Relaxed) & MATCHED == 0 }
}

/// # Safety
/// The row must be a live linked row.
unsafe fn link_of(row: Row) -> Address {
    // SAFETY: the caller vouches for it.
    unsafe { Address(row.state(0).load(Relaxed) & !MATCHED) }
}

/// # Safety
/// The row must be a live linked row of the table.
#[inline]
pub unsafe fn next_in_chain(row: Row, table: &Table) -> Row {
    // SAFETY: the caller vouches for it.
    let link = unsafe { link_of(row) };
    if link == Address::NONE { Row::NONE } else { link.resolve(&table.slabs) }
}

/// Like `next_in_chain`, but it unlinks marked rows so that later probes need not pass them.
/// Racing participants may undo each other's shortening, but no link ever skips an unmarked row.
///
/// # Safety
/// The row must be a live linked row of the table.
#[inline]
unsafe fn next_unmarked(row: Row, table: &Table) -> Row {
    // SAFETY: the caller vouches for the row, and a link leads to another row of the table.
    unsafe {
        let first = link_of(row);
        let mut link = first;
        while link != Address::NONE && is_marked(link.resolve(&table.slabs)) {
            link = link_of(link.resolve(&table.slabs));
        }
        if link != first {
            let _ = row.state(0).fetch_update(Relaxed, Relaxed, |word| Some(word & MATCHED | link.0));
        }
        if link == Address::NONE { Row::NONE } else { link.resolve(&table.slabs) }
    }
}

/// Which side is in the table. `kind` calls that the build side.
#[derive(Clone, Copy)]
pub struct Roles<'a> {
    pub kind: Kind,
    pub stored_side: Side,
    pub stored: &'a Layout,
    pub is_linked: bool,
}

impl<'a> Roles<'a> {
    pub fn new(plan: &'a Plan, swapped: bool) -> Self {
        let (kind, stored_side, stored) = match plan.spec.kind.mirrored().filter(|_| swapped) {
            Some(mirrored) => (mirrored, Side::Probe, &plan.linked_probe),
            None => (plan.spec.kind, Side::Build, &plan.layouts(Side::Build).keyed),
        };
        Self { kind, stored_side, stored, is_linked: is_linked(kind, plan.spec.check) }
    }
}

/// The rows that stream past the table.
pub struct Streamed<'a> {
    pub batch: &'a Batch,
    pub input: usize,
    pub matched: &'a mut [bool],
}

#[derive(Default)]
pub struct Matcher {
    /// Its hits are cursors: the next build row to try for each probe row.
    pub lookup: Lookup,
    /// Build rows settled since the caller last took this.
    pub settled: u64,
    /// Rows to take from each chain in the next round.
    run: usize,
    /// Only the last `batch_rows >> narrowing` cursors take part in a round, and so many of them stayed open in the last.
    narrowing: u32,
    stayed_open: usize,
    pairs: Vec<Hit>,
    passed: Vec<bool>,
    rows: Vec<Row>,
    probes: Vec<u32>,
    scratch: Vec<usize>,
}

impl Matcher {
    /// Call this after each lookup.
    ///
    /// # Safety
    /// The hits must be live rows of the table, in the layout of `roles`.
    pub unsafe fn begin(&mut self, plan: &Plan, roles: Roles) {
        self.run = 1;
        if plan.keeps_order {
            self.lookup.hits.sort_by_key(|hit| hit.probe);
        }
        if roles.kind.settles_build_row_once() && !plan.needs_confirmation() {
            // The participant that marked the head of a chain also marks the rest, so the chain can be skipped.
            // SAFETY: such a kind has linked rows.
            select(&mut self.lookup.hits, |hit| !unsafe { is_marked(hit.row) });
        }
    }

    /// Works until it has pairs to return, or, returning false, until the batch is done.
    ///
    /// # Safety
    /// The hits must be live rows of the table, in the layout of `roles`. The streamed batch must be valid.
    pub unsafe fn advance(
        &mut self,
        env: &mut Env,
        table: &Table,
        roles: Roles,
        stream: Streamed,
        output: &mut Output,
    ) -> bool {
        let (plan, kind) = (env.plan, roles.kind);
        while !self.lookup.hits.is_empty() {
            env.check_interrupts();
            // SAFETY: the caller vouches for it.
            unsafe { self.next_round(plan, table, roles) };
            output.len = 0;
            if plan.needs_confirmation() && !self.pairs.is_empty() {
                // SAFETY: the pairs come from the hits and their chains.
                unsafe { self.fill(plan, roles, stream.batch, output) };
                self.passed.resize(self.pairs.len(), false);
                // SAFETY: the rows are stored ones, or of the current batch.
                unsafe { env.inputs.confirm(output, &mut self.passed) };
                let mut passed = self.passed.iter();
                select(&mut self.pairs, |_| passed.next() == Some(&true));
            }
            // SAFETY: as for `fill`.
            unsafe { self.apply(env, kind, stream.input, stream.matched) };
            if kind.returns_pairs() && !self.pairs.is_empty() {
                if output.len != self.pairs.len() {
                    // SAFETY: as above.
                    unsafe { self.fill(plan, roles, stream.batch, output) };
                }
                return true;
            }
        }
        false
    }

    /// Moves candidates from the chains to `pairs`, at most a batch of them.
    ///
    /// # Safety
    /// The hits must be live rows of the table, in the layout of `roles`.
    unsafe fn next_round(&mut self, plan: &Plan, table: &Table, roles: Roles) {
        let (cursors, pairs) = (&mut self.lookup.hits, &mut self.pairs);
        pairs.clear();
        if !roles.is_linked {
            return std::mem::swap(cursors, pairs);
        }
        if plan.keeps_order && roles.kind.returns_pairs() {
            // Each chain is taken to its end before the next.
            let mut done = 0;
            while let Some(cursor) = cursors.get_mut(done).filter(|_| pairs.len() < plan.budget.batch_rows) {
                pairs.push(*cursor);
                // SAFETY: the rows are linked, and this is a hit or follows one in its chain.
                cursor.row = unsafe { next_in_chain(cursor.row, table) };
                done += usize::from(cursor.row == Row::NONE);
            }
            cursors.drain(..done);
            return;
        }
        // Runs start at one row and double, since a semi join stops at the first match.
        let waiting = cursors.len().saturating_sub((plan.budget.batch_rows >> self.narrowing).max(1));
        let skips_marked = roles.kind.settles_build_row_once();
        // SAFETY: the rows are linked, and each is a hit or follows one in its chain.
        if waiting == 0 && cursors.iter().all(|cursor| unsafe { link_of(cursor.row) } == Address::NONE) {
            if skips_marked && plan.needs_confirmation() {
                // SAFETY: as above.
                select(cursors, |cursor| !unsafe { is_marked(cursor.row) });
            }
            self.stayed_open = 0;
            return std::mem::swap(cursors, pairs);
        }
        let run = self.run.min(plan.budget.batch_rows / (cursors.len() - waiting));
        self.run = 2 * run;
        let mut open = waiting;
        for index in waiting..cursors.len() {
            let Hit { probe, mut row } = cursors[index];
            for _ in 0..run {
                // SAFETY: the rows are linked, and this is a hit or follows one in its chain.
                if !(skips_marked && unsafe { is_marked(row) }) {
                    pairs.push(Hit { probe, row });
                }
                // SAFETY: as above.
                row = unsafe { if skips_marked { next_unmarked(row, table) } else { next_in_chain(row, table) } };
                if row == Row::NONE {
                    break;
                }
            }
            if row != Row::NONE {
                prefetch(row.pointer());
                cursors[open] = Hit { probe, row };
                open += 1;
            }
        }
        cursors.truncate(open);
        self.stayed_open = open - waiting;
    }

    /// Records the matches, and leaves in `pairs` those that count.
    ///
    /// # Safety
    /// The pairs must have live rows, in the stored layout of this kind.
    unsafe fn apply(&mut self, env: &Env, kind: Kind, input: usize, matched: &mut [bool]) {
        if kind.settles_build_row_once() {
            let passed = self.pairs.len();
            // SAFETY: such a kind has linked rows.
            select(&mut self.pairs, |pair| unsafe { mark(pair.row) });
            // Cursors that walk one long chain in step each pair with a row before any has marked it. They take turns.
            let is_crowded = 2 * self.pairs.len() < passed && 2 * self.stayed_open * self.run > passed;
            self.narrowing =
                if is_crowded { (self.narrowing + 2).min(MAX_NARROWING) } else { self.narrowing.saturating_sub(1) };
            self.settled += self.pairs.len() as u64;
        } else if kind.is_set_operation() {
            // SAFETY: the caller vouches for it.
            self.settled += unsafe { counts::count(env, input, self.pairs.iter().map(|pair| (pair.row, 1))) };
            if !self.lookup.hits.is_empty() {
                self.pairs.iter().for_each(|pair| matched[pair.probe as usize] = true);
                select(&mut self.lookup.hits, |cursor| !matched[cursor.probe as usize]);
            }
        } else if kind.settles_probe_row_once() && env.plan.needs_confirmation() {
            select(&mut self.pairs, |pair| !std::mem::replace(&mut matched[pair.probe as usize], true));
            select(&mut self.lookup.hits, |cursor| !matched[cursor.probe as usize]);
        } else {
            // With nothing to confirm, a semi, anti or mark join has at most one candidate for each probe row.
            if kind.keeps(Side::Probe) != Keep::None || kind.settles_probe_row_once() {
                self.pairs.iter().for_each(|pair| matched[pair.probe as usize] = true);
            }
            if kind.keeps(Side::Build) != Keep::None {
                // SAFETY: an outer join has linked rows.
                self.pairs.iter().for_each(|pair| _ = unsafe { mark(pair.row) });
            }
        }
    }

    /// # Safety
    /// The pairs must have live rows, in the layout of `roles`.
    unsafe fn fill(&mut self, plan: &Plan, roles: Roles, batch: &Batch, output: &mut Output) {
        self.rows.clear();
        self.rows.extend(self.pairs.iter().map(|pair| pair.row));
        self.probes.clear();
        self.probes.extend(self.pairs.iter().map(|pair| pair.probe));
        let streamed_side = roles.stored_side.other();
        // SAFETY: the caller vouches for it.
        unsafe { roles.stored.unpack(&self.rows, &mut output.sides[roles.stored_side as usize], &mut self.scratch) };
        plan.gather(streamed_side, batch, &self.probes, &mut output.sides[streamed_side as usize]);
        (output.len, output.present) = (self.pairs.len(), [true; 2]);
    }
}

/// Returns the chosen streamed rows on their own. False if there are none.
pub fn emit_alone(
    plan: &Plan,
    side: Side,
    batch: &Batch,
    chosen: &[u32],
    matched: &[bool],
    output: &mut Output,
) -> bool {
    plan.gather(side, batch, chosen, output.begin_single(side, chosen.len()));
    if plan.spec.kind.marked_side().is_some() {
        output.matched.iter_mut().zip(chosen).for_each(|(mark, &row)| *mark = matched[row as usize]);
    }
    !chosen.is_empty()
}
