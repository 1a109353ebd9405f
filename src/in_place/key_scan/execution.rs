//! The run state of a key scan. Before its first row it chooses a plan, and then passes on that plan's rows.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use pgrx::pg_sys::{CustomScanState, Datum, ExprContext, ExprState, PlanState};
use winnow_engine::rows::Column;

use super::{FIRST_COUNTER, INDEXED, KEY_COST, KeyArray, PAGE_COST, STOCK, Spec};
use crate::expr::datum::Type;
use crate::node::explain::Printer;
use crate::node::plan::exprs_of;
use crate::node::statistics::{self, Counts};
use crate::node::{Execution, Started};
use crate::pg::error::{check_interrupts, guard};
use crate::pg::executor::{next_row, passes};
use crate::pg::{Pg, globals, sys, unguarded};
use crate::runtime::Shared;

/// What an array's builder keeps for an element, beside its bytes.
const ELEMENT_OVERHEAD: usize = 24;

/// The values of the shared word. The first participant that has chosen sets it, and runs the bitmap scan alone.
const UNDECIDED: u64 = 0;
const ALL_SCAN: u64 = 1;
const ONE_SEARCHES: u64 = 2;

pub struct KeyScan<'e> {
    node: Pg<'e, CustomScanState>,
    spec: Spec,
    budget_bytes: usize,
    /// For stock's plan, and the one on the indexes.
    has_run: [bool; 2],
    switch: Option<(Pg<'e, ExprState>, Pg<'e, ExprContext>)>,
    shared: Option<Shared<'e>>,
    /// What the last choice found, for EXPLAIN ANALYZE.
    outcome: Option<Result<(), &'static str>>,
    spent: f64,
    keys: u64,
    matches: u64,
}

/// Rescans a node, and gives `visit` the value in one column of each row, until that returns false. Returns whether it ended.
///
/// # Safety
/// The node must have the column, nothing else be reading it, and `visit` own nothing.
unsafe fn each_row(node: Pg<PlanState>, column: Option<usize>, mut visit: impl FnMut(Option<Datum>) -> bool) -> bool {
    // SAFETY: the caller vouches for it.
    guard(|guard| unsafe {
        sys::ExecReScan(node);
        while let Some(slot) = next_row(guard, node) {
            check_interrupts();
            let value = column.and_then(|column| {
                if slot.tts_nvalid() as usize <= column {
                    unguarded::slot_getsomeattrs_int(guard, slot.raw(), column as i32 + 1);
                }
                (!*(*slot.raw()).tts_isnull.add(column)).then(|| *(*slot.raw()).tts_values.add(column))
            });
            if !visit(value) {
                return false;
            }
        }
        true
    })
}

impl<'e> KeyScan<'e> {
    pub fn new(node: &Started<'e>, spec: Spec) -> Self {
        let (state, scan) = (node.state(), node.scan());
        // SAFETY: the switch reads no column.
        let switch =
            unsafe { sys::ExecInitQual(exprs_of(scan, 0), **state).map(|switch| (switch, state.ps_ExprContext())) };
        Self {
            node: state,
            spec,
            budget_bytes: node.limits().budget_bytes,
            has_run: [false; 2],
            switch,
            shared: None,
            outcome: None,
            spent: 0.0,
            keys: 0,
            matches: 0,
        }
    }

    fn child(&self, index: usize) -> Pg<'e, PlanState> {
        self.node.children().nth(index).expect("a child")
    }

    /// Whether stock would come to a row that fails the condition, and so evaluate all its arms.
    fn is_reached(&self, mut passing: u64) -> bool {
        let (mut left, mut is_reached) = (self.spec.budget, false);
        let visit = |fails: Option<Datum>| {
            is_reached = fails.is_some_and(|fails| fails.value() as u8 != 0);
            (left, passing) = (left - 1.0, passing.saturating_sub(u64::from(fails.is_some())));
            !is_reached && left > 0.0 && passing > 0
        };
        // SAFETY: the trial is ours, and gives a boolean.
        unsafe { each_row(self.child(FIRST_COUNTER + self.spec.searches), Some(0), visit) };
        is_reached
    }

    /// Sets the array's parameter, unless its keys are too many. `bytes` is the memory that is left for that.
    fn read_keys(&mut self, KeyArray { plan_id, position, element, param }: KeyArray, bytes: &mut usize) -> bool {
        let (estate, kind) = (self.node.state(), Type::of(element));
        let subquery = estate.es_subplanstates().numbered(plan_id).expect("a subplan");
        // SAFETY: a SubPlan rescans its plan before it reads it. The column has the element's form, and the parameter the array's type.
        unsafe {
            let builder = sys::initArrayResult(element, estate.es_query_cxt(), true);
            let is_whole = each_row(subquery, Some(position), |key| {
                (self.keys, self.spent) = (self.keys + 1, self.spent + KEY_COST);
                let size = key
                    .filter(|_| kind.len == -1)
                    .map_or(kind.len.max(0) as usize, |key| sys::toast_raw_datum_size(key));
                *bytes = bytes.saturating_sub(2 * size + ELEMENT_OVERHEAD);
                let fits = *bytes > 0 && self.spent <= self.spec.budget;
                if let Some(key) = key.filter(|_| fits) {
                    sys::accumArrayResult(builder, key, false, element, estate.es_query_cxt());
                }
                fits
            });
            if is_whole {
                estate.set_param(param, sys::makeArrayResult(builder, estate.es_query_cxt()));
            } else {
                sys::MemoryContextDelete((*builder).mcontext);
            }
            is_whole
        }
    }

    /// Why the indexes are not to be taken, if they are not.
    fn try_indexes(&mut self) -> Result<(), &'static str> {
        let ensure = |holds: bool, otherwise| if holds { Ok(()) } else { Err(otherwise) };
        (self.keys, self.matches, self.spent) = (0, 0, 0.0);
        ensure(self.node.state().es_epq_active().is_none(), "recheck")?;
        ensure(self.spec.trial_rows.is_none_or(|rows| self.is_reached(rows)), "the first rows need no subquery")?;
        // SAFETY: the switch reads no column.
        let is_on =
            self.switch.is_some_and(|(switch, context)| guard(|guard| unsafe { passes(guard, switch, context) }));
        ensure(!is_on, "an arm is true for all rows")?;
        let (end, mut bytes) = (FIRST_COUNTER + self.spec.searches, self.budget_bytes / 2);
        let first_keyed = end - self.spec.arrays.len();
        ensure((FIRST_COUNTER..first_keyed).all(|index| self.count(index)), "many matches")?;
        ensure(self.spec.arrays.clone().into_iter().all(|array| self.read_keys(array, &mut bytes)), "many keys")?;
        ensure((first_keyed..end).all(|index| self.count(index)), "many matches")
    }

    /// Runs the counter with this index. False if that passes the budget.
    fn count(&mut self, index: usize) -> bool {
        let pages = || globals::page_visits().iter().sum::<i64>();
        let mut before = pages();
        // SAFETY: the counter is ours.
        unsafe {
            each_row(self.child(index), None, |_| {
                self.matches += 1;
                self.spent += 1.0 + PAGE_COST * (pages() - std::mem::replace(&mut before, pages())) as f64;
                self.spent <= self.spec.budget
            })
        }
    }

    /// The index of the child to run. `None` if another participant returns all the rows.
    fn choose(&mut self) -> Option<usize> {
        // SAFETY: the node has one shared word, which is only used through this.
        let word = self.shared.map(|shared| unsafe { AtomicU64::from_ptr(shared.words().cast()) });
        let mut known = word.map_or(UNDECIDED, |word| word.load(SeqCst));
        if known == UNDECIDED {
            let outcome = self.try_indexes();
            let own = if outcome.is_ok() { ONE_SEARCHES } else { ALL_SCAN };
            self.outcome = Some(outcome);
            match word.and_then(|word| word.compare_exchange(UNDECIDED, own, SeqCst, SeqCst).err()) {
                Some(first) => known = first,
                None => return Some(if outcome.is_ok() { INDEXED } else { STOCK }),
            }
        }
        (known == ALL_SCAN).then_some(STOCK)
    }
}

// SAFETY: it makes no batches.
unsafe impl<'e> Execution<'e> for KeyScan<'e> {
    fn passes_slots(&self) -> bool {
        true
    }

    /// A rescan of the plan on the indexes reads the arrays, so it waits until they are set.
    fn choose_child(&mut self) -> Option<Pg<'e, PlanState>> {
        let index = self.choose();
        let counts = Counts { executions: 1, rows: self.matches, ..Counts::default() };
        statistics::add(self.node, counts);
        let child = self.child(index?);
        if std::mem::replace(&mut self.has_run[index?], true) || child.awaits_rescan() {
            // SAFETY: the child is ours.
            unsafe { sys::ExecReScan(child) };
        }
        Some(child)
    }

    fn advance(&mut self) -> Option<usize> {
        unreachable!("a key scan passes slots")
    }

    fn column(&self, _index: usize) -> &Column {
        unreachable!("a key scan passes slots")
    }

    fn finish(&mut self, _expects_rescan: bool) {}

    fn rescan(&mut self) {}

    fn end_run(&mut self) {}

    fn shared_words(&self, _participants: usize) -> usize {
        1
    }

    unsafe fn share(&mut self, shared: Shared<'e>) {
        self.shared = Some(shared);
    }

    fn unshare(&mut self) {
        self.shared = None;
    }

    fn explain(&mut self, printer: &Printer) {
        let (method, why) = match self.outcome {
            Some(Ok(())) => ("indexes", None),
            Some(Err(why)) => ("scan", Some(why)),
            None => ("not chosen here", None),
        };
        printer.text(c"Method", method);
        if printer.shows(why.is_some()) {
            printer.text(c"Scanned For", why.unwrap_or_default());
        }
        printer.number(c"Keys Read", None, self.keys);
        printer.number(c"Index Matches", None, self.matches);
    }
}
