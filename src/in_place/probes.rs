//! Asking an index for the value that a SubPlan wants, and counting what that costs.
//!
//! Integers that are asked for in close ascending order, as for a page by id, are fetched a window at a time.

use std::ops::RangeInclusive;

use pgrx::pg_sys::{CustomScanState, ExprContext};
use winnow_engine::rows::Batch;

use super::child::Child;
use super::probe_plans::WINDOW_BITS;
use crate::analysis::hazards::ReadAhead;
use crate::expr::datum::Type;
use crate::pg::{Pg, sys};

/// In multiples of `cpu_tuple_cost`: a descent of the index, and each further row that is read from it.
pub const PROBE_COST: f64 = 40.0;
const ROW_COST: f64 = 4.0;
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
    window_rows: usize,
    /// Since the subquery's parameters last changed.
    count: u64,
    rejected_before: f64,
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
        // SAFETY: the caller vouches for it. No scan has run yet, and with no options an instrument only counts rows.
        let mut children = lookup.custom_ps().iter().skip(1).map(|scan| unsafe {
            set!(scan, instrument: scan.instrument().unwrap_or_else(|| sys::InstrAlloc(1, 0, false)).raw());
            Child::new(scan, types, ReadAhead::Freely, scratch)
        });
        let (value, null) = (children.next()?, nulls_matter.then(|| children.next()).flatten());
        let window = children.next();
        Some(Self {
            value,
            null,
            has_null: None,
            window,
            trend: (0, 0),
            known: None,
            window_rows: 0,
            count: 0,
            rejected_before: 0.0,
        })
    }

    fn rejected(&self) -> f64 {
        self.window
            .iter()
            .chain([&self.value])
            .filter_map(|scan| scan.node.instrument())
            .map(|counts| counts.nfiltered1())
            .sum()
    }

    pub fn has_windows(&self) -> bool {
        self.window.is_some()
    }

    pub fn knows(&self, value: i64) -> bool {
        self.known.as_ref().is_some_and(|known| known.contains(&value))
    }

    /// If this value continues a trend, gives `store` the rows of its window and returns true.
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
        (self.count, self.window_rows) = (self.count + 1, self.window_rows + rows);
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
        self.count as f64 * PROBE_COST + (self.rejected() - self.rejected_before + self.window_rows as f64) * ROW_COST
    }

    /// Whether a row has the value that the SubPlan has passed. It is then in [`Probes::row`].
    pub fn find(&mut self) -> bool {
        self.count += 1;
        self.value.restart();
        self.value.read(ONE_ROW)
    }

    pub fn row(&self) -> &Batch {
        &self.value.batch
    }

    pub fn has_null(&mut self) -> bool {
        let Some(null) = &mut self.null else { return false };
        *self.has_null.get_or_insert_with(|| {
            null.restart();
            null.read(ONE_ROW)
        })
    }

    pub fn forget(&mut self) {
        (self.has_null, self.count, self.rejected_before) = (None, 0, self.rejected());
        (self.trend, self.known, self.window_rows) = ((0, 0), None, 0);
    }
}
