//! The run state of an adaptive join.
//!
//! Outer rows wait in a [backlog](super::backlog). From there they are [fed](feed) to stock's Nested Loop in growing
//! slices, and a [meter] counts its work. If the node is sure to be read to its end, the backlog grows until its rows
//! would pay for a hash table, so that none of them is looped over first. After the switch, which comes between two
//! slices, the backlog is the start of the hash join's probe side.
//!
//! In a parallel plan each participant decides for itself, and follows once another has begun the shared table.
//! One that comes too late for that loops over the rest of its rows, as does an ordered join whose table has spilled.

mod feed;
mod meter;

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use pgrx::pg_sys::{CustomScanState, NestLoop, PlanState};
use winnow_engine::rows::Column;

use super::{BuildProbe, Spec, Switching};
use crate::analysis::sites::Stop;
use crate::node::explain::Printer;
use crate::node::statistics::{self, Counts};
use crate::node::{Execution, Started};
use crate::pg::{Pg, globals, sys};
use crate::runtime::Shared;
use crate::scan::filters::Filter;
use feed::StockLoop;
use meter::{Building, Meter};

/// If the parent may stop at any row, the node works ahead by at most this fraction of what it has done.
const MODEST_SHARE: u64 = 8;
/// It does not work ahead at all for a first page, since the row after that could be far off.
const FIRST_PAGE_ROWS: u64 = 1024;
/// Rows in one participant's backlog are lost to the others. So it exceeds theirs by at most this fraction of the
/// rows that it has joined.
const PARTIAL_SHARE: u64 = 4;
/// The slices that show what a row costs, before the backlog is let grow.
const TRIAL_SLICES: u32 = 2;

fn modest_limit(rows: u64) -> usize {
    (rows.saturating_sub(FIRST_PAGE_ROWS) / MODEST_SHARE + 1) as usize
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Loop,
    Hash,
    /// The loop again, with no switch to come.
    Rest,
}

pub struct Adaptive<'e> {
    node: Pg<'e, CustomScanState>,
    switching: Switching,
    join: BuildProbe<'e>,
    stock: StockLoop<'e>,
    meter: Meter<'e>,
    /// The hashed input is the loop's own inner side.
    shares_inner: bool,
    /// This participant's part in the shared count of all backlogs' rows.
    told_rows: u64,
    phase: Phase,
    /// The loop reads its outer side itself, as it has for all of this scan.
    is_direct: bool,
    /// In this scan.
    slices: u32,
    returned: u64,
    /// Over all scans.
    looped: u64,
    switches: u64,
    is_reported: bool,
}

impl<'e> Adaptive<'e> {
    pub fn new(node: &Started<'e>, spec: Spec, switching: Switching) -> Self {
        let (stock, table) = (node.state().lefttree().expect("a loop"), node.state().righttree());
        let [outer, inner]: [Pg<PlanState>; 2] =
            [stock.lefttree(), stock.righttree()].map(|side| side.expect("an input"));
        let join = BuildProbe::over(node, spec, &[outer, table.unwrap_or(inner)]);
        let mut this = Self {
            node: node.state(),
            switching,
            // SAFETY: `adapt_loop` made the loop's outputs and the scan tuple, and the join reads all that the loop does.
            stock: unsafe { StockLoop::new(node, stock, join.inputs().probe_columns()) },
            meter: Meter::new(stock, table, node.limits().budget_bytes),
            join,
            shares_inner: table.is_none(),
            told_rows: 0,
            phase: Phase::Loop,
            is_direct: true,
            slices: 0,
            returned: 0,
            looped: 0,
            switches: 0,
            is_reported: true,
        };
        this.start_looping();
        this
    }

    fn start_looping(&mut self) {
        // EvalPlanQual has one row for each table. Under SERIALIZABLE a Seq Scan locks the table, and an index only its pages.
        let must_loop = self.node.state().es_epq_active().is_some() || (self.has_index() && globals::is_serializable());
        self.phase = if must_loop { Phase::Rest } else { Phase::Loop };
        self.meter.reset();
    }

    /// Whether the parent is going to ask for all rows.
    fn is_drained(&self) -> bool {
        self.switching.stop == Stop::Never || (self.switching.stop == Stop::IfEmpty && self.returned > 0)
    }

    /// Whether the next slice is part of a first page, for which no row would be read ahead anyway.
    fn stays_direct(&self) -> bool {
        let building = Building { participants: self.join.builders(), needs_few_keys: false, may_spill: true };
        let has_paid = self
            .switching
            .after_rows
            .map_or_else(|| self.meter.has_paid(None, building), |rows| self.meter.rows() >= rows);
        !self.is_drained() && self.meter.rows() < FIRST_PAGE_ROWS && !has_paid && !self.join.is_under_way()
    }

    /// Whether the slices so far have shown what a row costs. With no index, each costs what the first did.
    fn is_measured(&self) -> bool {
        let slices = if self.has_index() { TRIAL_SLICES } else { 1 };
        self.slices >= slices || self.meter.rows() >= 1 << slices
    }

    fn has_index(&self) -> bool {
        !self.stock.node().plan().to::<NestLoop>().nestParams().is_empty()
    }

    /// Tells the other participants the size of this one's backlog, and returns the mean of theirs.
    fn others_backlog(&mut self) -> usize {
        let Some(shared) = self.join.shared_with_others() else { return 0 };
        let own = self.join.inputs().backlog().rows() as u64;
        let change = own.wrapping_sub(std::mem::replace(&mut self.told_rows, own));
        // SAFETY: `shared_words` has added this last word, which lasts as long as `shared`.
        let total = unsafe { AtomicU64::from_ptr(shared.words().cast::<u64>().add(shared.words().len() - 1)) };
        let total = total.fetch_add(change, Relaxed).wrapping_add(change);
        total.saturating_sub(own) as usize / (shared.participants() - 1)
    }

    /// Makes sure that the backlog has a row, unless the outer side has ended, and decides whether to switch.
    fn look_ahead(&mut self, filters: &mut [Filter]) -> bool {
        let [_, filters] = &mut self.join.filters_by_side(filters);
        let (is_drained, may_switch) = (self.is_drained(), self.phase == Phase::Loop);
        let is_measured = self.is_measured();
        loop {
            let limit = match self.meter.rows() {
                rows if !is_drained => modest_limit(rows),
                rows if self.switching.is_partial => (rows / PARTIAL_SHARE + 1) as usize + self.others_backlog(),
                _ => usize::MAX,
            };
            let backlog = self.join.inputs().backlog();
            if backlog.rows() > 0 {
                let has_paid = match self.switching.after_rows {
                    _ if !may_switch => return false,
                    _ if self.join.is_under_way() => true,
                    Some(rows) => self.meter.rows() >= rows.max(self.shares_inner.into()),
                    None => {
                        let building = Building {
                            participants: self.join.builders(),
                            needs_few_keys: self.join.needs_few_keys(),
                            may_spill: !self.switching.keeps_order,
                        };
                        self.meter.has_paid((is_drained && is_measured).then_some(backlog), building)
                    }
                };
                if has_paid
                    || !(is_drained && is_measured)
                    || backlog.is_full()
                    || backlog.rows() >= limit
                    || self.switching.after_rows.is_some()
                {
                    return has_paid;
                }
            }
            let (limit, meter) = (limit - backlog.rows(), &mut self.meter);
            if !self.join.inputs_mut().read_ahead(
                limit,
                filters,
                |batch| if may_switch { meter.new_keys(batch) } else { 0 },
            ) {
                return false;
            }
        }
    }

    fn switch(&mut self) {
        (self.phase, self.switches) = (Phase::Hash, self.switches + 1);
        if self.shares_inner {
            self.join.inputs_mut().restart(0);
        }
    }

    fn feed_slice(&mut self, available: usize) {
        let left =
            self.switching.after_rows.map(|rows| rows.saturating_sub(self.meter.rows())).filter(|&left| left > 0);
        self.stock.begin_slice(available.min(1 << self.slices.min(16)).min(left.unwrap_or(u64::MAX) as usize));
        self.slices += 1;
    }

    /// The loop's next rows, which may be none at the end of a slice.
    fn run_slice(&mut self) -> usize {
        let limit = if self.is_drained() { usize::MAX } else { modest_limit(self.returned) };
        let rows = self.join.inputs().backlog().front();
        assert!(rows.is_none() == self.is_direct);
        // SAFETY: the backlog has the outer side's rows, and keeps the slice until it has ended.
        let (len, ended) = self.meter.watch(|| unsafe { self.stock.read(rows, limit) });
        if let Some(slice) = ended {
            if !self.is_direct {
                self.join.inputs_mut().skip_ahead(slice);
            }
            self.meter.note_slice(slice);
            self.looped += slice as u64;
        }
        len
    }

    /// The hash join reports its own runs.
    fn report(&mut self) {
        if !std::mem::replace(&mut self.is_reported, true) {
            let executions = u64::from(self.phase != Phase::Hash && !self.join.has_left_probe_side());
            statistics::add(self.node, Counts { executions, rows: self.returned, ..Counts::default() });
        }
        (self.slices, self.returned) = (0, 0);
    }
}

// SAFETY: the loop's batch and the join's both have the returned columns, and last until the next call.
unsafe impl<'e> Execution<'e> for Adaptive<'e> {
    fn advance(&mut self) -> Option<usize> {
        self.advance_filtered(&mut [])
    }

    fn advance_filtered(&mut self, filters: &mut [Filter]) -> Option<usize> {
        self.is_reported = false;
        loop {
            if self.phase == Phase::Hash {
                match self.join.advance_filtered(filters) {
                    None if self.join.has_left_probe_side() => self.phase = Phase::Rest,
                    len => return len,
                }
            } else if self.stock.has_slice() {
                let len = self.run_slice();
                self.returned += len as u64;
                if len > 0 {
                    return Some(len);
                }
            } else if self.stock.has_ended() {
                return None;
            } else if self.is_direct {
                self.is_direct = self.stays_direct();
                if self.is_direct {
                    self.feed_slice((self.meter.rows() / MODEST_SHARE + 1) as usize);
                }
            } else if self.look_ahead(filters) {
                self.switch();
            } else {
                let (rows, first) = self.join.inputs().backlog().front()?;
                self.feed_slice(rows.len - first);
            }
        }
    }

    fn expect_draining(&mut self) {
        self.join.expect_draining();
    }

    fn column(&self, index: usize) -> &Column {
        if self.phase == Phase::Hash { self.join.column(index) } else { self.stock.column(index) }
    }

    fn finish(&mut self, expects_rescan: bool) {
        self.report();
        self.join.finish(expects_rescan);
    }

    fn rescan(&mut self) {
        self.report();
        self.stock.forget_slice();
        // SAFETY: the loop is our child. This tells its inputs which parameters have changed.
        unsafe { sys::ExecReScan(self.stock.node()) };
        let is_same_inner = self.join.build_is_unchanged();
        self.join.rescan();
        self.is_direct = !self.join.has_table();
        if !self.join.has_table() && (self.phase != Phase::Loop || !is_same_inner) {
            self.start_looping();
        }
    }

    fn end_run(&mut self) {
        self.report();
        self.join.end_run();
    }

    fn shared_words(&self, participants: usize) -> usize {
        self.join.shared_words(participants) + 1
    }

    unsafe fn share(&mut self, shared: Shared<'e>) {
        self.told_rows = 0;
        // SAFETY: the caller vouches for it.
        unsafe { self.join.share(shared) }
    }

    fn unshare(&mut self) {
        self.report();
        self.join.unshare();
    }

    fn explain(&mut self, printer: &Printer) {
        printer.number(c"Rows Before Switch", None, self.looped);
        printer.flag(c"Switched", self.switches > 0 || self.join.has_run());
        if printer.shows(self.switches > 0 || self.join.has_run()) {
            self.join.explain(printer);
        }
    }
}
