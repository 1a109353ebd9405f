//! Asking an index for the value that a SubPlan wants, and counting what that costs.
//!
//! Integers that are asked for in close ascending order, as for a page by id, are fetched a window at a time.

use std::ops::RangeInclusive;

use pgrx::pg_sys::{self, CustomScanState, ExprContext};
use winnow_engine::rows::Batch;

use super::child::Child;
use super::probe_plans::WINDOW_BITS;
use crate::analysis::hazards::ReadAhead;
use crate::expr::datum::Type;
use crate::pg::Pg;

/// In multiples of `cpu_tuple_cost`: a descent of the index, and each further row that is read from it.
pub const PROBE_COST: f64 = 40.0;
const ROW_COST: f64 = 8.0;
/// A window is read after this many values that each lie at most `MAX_STEP` above the one before.
const MIN_STEPS: u32 = 4;
const MAX_STEP: i64 = 4;
/// With more rows than this in a window, values repeat too often for windows to pay.
const MAX_WINDOW_ROWS: usize = 256;
const ONE_ROW: (usize, usize) = (1, usize::MAX);

pub struct Probes<'e> {
    value: Child<'e>,
    /// Present if a NULL matters.
    null: Option<Child<'e>>,
    has_null: Option<bool>,
    window: Option<Child<'e>>,
    /// The last value, and the number of close steps that led to it.
    trend: (i64, u32),
    /// All rows with these values have been handed over.
    known: Option<RangeInclusive<i64>>,
    /// Since the subquery's parameters last changed: the searches, and the rows that they read apart from a match.
    count: u64,
    rows: usize,
}

impl<'e> Probes<'e> {
    /// `None` if the lookup has only the subquery as a child.
    ///
    /// # Safety
    /// As for [`Child::new`], for the lookup's other children.
    pub unsafe fn new(
        lookup: Pg<'e, CustomScanState>,
        types: &[Type],
        nulls_matter: bool,
        scratch: Pg<'e, ExprContext>,
    ) -> Option<Self> {
        let types = [*types.first()?, Type::of(pg_sys::BOOLOID)];
        // SAFETY: the caller vouches for it, and a probe also returns whether the row passes.
        let open = |scan| unsafe { Child::new(scan, &types, ReadAhead::Freely, scratch) };
        let mut children = lookup.children().skip(1).map(open);
        let (value, null) = (children.next()?, nulls_matter.then(|| children.next()).flatten());
        let window = children.next();
        Some(Self { value, null, has_null: None, window, trend: (0, 0), known: None, count: 0, rows: 0 })
    }

    pub fn has_windows(&self) -> bool {
        self.window.is_some()
    }

    pub fn knows(&self, value: i64) -> bool {
        self.known.as_ref().is_some_and(|known| known.contains(&value))
    }

    /// If this value continues a trend, gives `store` the rows of its window, to be tested with [`passes`], and returns true.
    pub fn read_window(&mut self, value: i64, mut store: impl FnMut(&Batch)) -> bool {
        let (last, steps) = self.trend;
        let last = self.known.as_ref().map_or(last, |known| last.max(*known.end()));
        let is_close = value.checked_sub(last).is_some_and(|step| (1..=MAX_STEP).contains(&step));
        self.trend = (value, if is_close { steps.saturating_add(1) } else { 0 });
        self.known = None;
        let Some(window) = self.window.as_mut().filter(|_| self.trend.1 >= MIN_STEPS) else { return false };
        window.restart();
        let mut rows = 0;
        while rows <= MAX_WINDOW_ROWS && !window.is_exhausted && window.read((MAX_WINDOW_ROWS, usize::MAX)) {
            rows += window.batch.len;
            store(&window.batch);
        }
        (self.count, self.rows) = (self.count + 1, self.rows + rows);
        match window.is_exhausted {
            true => self.known = Some(value..=value | WINDOW_BITS),
            false => self.window = None,
        }
        true
    }

    pub fn count(&self) -> u64 {
        self.count
    }

    pub fn cost(&self) -> f64 {
        self.count as f64 * PROBE_COST + self.rows as f64 * ROW_COST
    }

    /// Whether a row has the value that the SubPlan has passed. It is then in [`Probes::row`].
    /// `None` if the cost has reached the limit first.
    pub fn find(&mut self, max_cost: f64) -> Option<bool> {
        self.count += 1;
        let max_rows = self.max_rows(max_cost);
        search(&mut self.value, &mut self.rows, max_rows)
    }

    fn max_rows(&self, max_cost: f64) -> usize {
        (((max_cost - self.count as f64 * PROBE_COST) / ROW_COST) as usize).max(self.rows)
    }

    pub fn row(&self) -> &Batch {
        &self.value.batch
    }

    /// `None` as for [`Probes::find`].
    pub fn has_null(&mut self, max_cost: f64) -> Option<bool> {
        let max_rows = self.max_rows(max_cost);
        let Some(null) = &mut self.null else { return Some(false) };
        self.has_null = self.has_null.or_else(|| search(null, &mut self.rows, max_rows));
        self.has_null
    }

    pub fn forget(&mut self) {
        (self.has_null, self.count, self.rows) = (None, 0, 0);
        (self.trend, self.known) = ((0, 0), None);
    }
}

/// Whether a row of a probe meets the subquery's conditions.
pub fn passes(batch: &Batch, row: usize) -> bool {
    batch.columns[1].words[row] != 0
}

/// Reads up to the first row that passes, and counts the others. `None` once that count is past the limit.
fn search(scan: &mut Child, rows: &mut usize, max_rows: usize) -> Option<bool> {
    scan.restart();
    while *rows <= max_rows {
        if !scan.read(ONE_ROW) {
            return Some(false);
        }
        if passes(&scan.batch, 0) {
            return Some(true);
        }
        *rows += 1;
    }
    None
}
