//! Handing a batch of the scan tuple to the parent, as slots or as a batch, after the node's filter and projection.

use pgrx::pg_sys::{CustomScan, CustomScanState, PlanState, TupleTableSlot};
use winnow_engine::rows::{Column, select_flagged};

use crate::expr::aggregate::{Aggregator, calls_of};
use crate::expr::condition::Condition;
use crate::expr::{Columns, scan_column, scan_columns};
use crate::pg::Pg;
use crate::pg::error::{check_interrupts, guard};
use crate::pg::executor::{count_filtered, free_copy, has_copy, mark_filled, passes, project, reset, set_value};
use crate::scan::{Sink, Wanted};

/// See [`Started::returned`](super::Started::returned).
pub fn returned_columns(scan: Pg<CustomScan>) -> Vec<usize> {
    let mut returned: Vec<usize> = match calls_of(scan).next() {
        Some(_) => calls_of(scan).flat_map(scan_columns).collect(),
        None => scan_columns(scan.targetlist()),
    };
    returned.extend(scan_columns(scan.qual()));
    returned.sort_unstable();
    returned.dedup();
    returned
}

/// A column of the scan tuple that is read.
struct Source {
    /// For the rows that pass the filter.
    filtered: Column,
    /// Where the current rows' values are: in `filtered`, or in the loaded batch.
    current: *const Column,
}

pub struct Emitter<'e> {
    node: Pg<'e, PlanState>,
    sources: Vec<Source>,
    /// The slot's columns that we fill, each with the index of its source.
    targets: Vec<(usize, usize)>,
    /// The node's filter, if all of it can run on a batch.
    conditions: Vec<Condition>,
    passed: Vec<bool>,
    kept: Vec<u32>,
    /// No expression is left for PostgreSQL to evaluate, so we fill the result slot ourselves.
    is_direct: bool,
    has_row_filter: bool,
    aggregator: Option<Aggregator<'e>>,
    slot: Pg<'e, TupleTableSlot>,
    width: usize,
    /// While `next` is below `len`, each source points at a live column with `len` rows.
    next: usize,
    len: usize,
}

impl<'e> Emitter<'e> {
    pub fn new(node: Pg<'e, PlanState>, returned: &[usize]) -> Self {
        let plan = node.plan();
        let mut source_of = |var: Pg<_>| returned.binary_search(&scan_column(var)?).ok();
        let conditions: Option<Vec<_>> =
            plan.qual().iter().map(|clause| Condition::recognise(clause, &mut source_of)).collect();
        let picked: Option<Vec<usize>> =
            plan.targetlist().iter().map(|entry| source_of(entry.expr().without_relabel().cast()?)).collect();
        let picked = picked.filter(|_| conditions.is_some());
        let (slot, targets) = match &picked {
            Some(picked) => (node.ps_ResultTupleSlot(), picked.iter().copied().enumerate().collect()),
            None => (node.to::<CustomScanState>().ss_ScanTupleSlot(), returned.iter().copied().zip(0..).collect()),
        };
        let width = slot.tts_tupleDescriptor().natts() as usize;
        // SAFETY: the slot has `width` columns.
        (0..width).for_each(|position| unsafe { set_value(slot, position, 0, true) });
        Self {
            node,
            sources: returned
                .iter()
                .map(|_| Source { filtered: Column::default(), current: std::ptr::null() })
                .collect(),
            targets,
            has_row_filter: conditions.is_none(),
            conditions: conditions.unwrap_or_default(),
            aggregator: Aggregator::new(node, returned),
            passed: Vec::new(),
            kept: Vec::new(),
            is_direct: picked.is_some(),
            slot,
            width,
            next: 0,
            len: 0,
        }
    }

    pub fn is_direct(&self) -> bool {
        self.is_direct
    }

    /// For a direct emitter, the index among the returned columns of one in the target list.
    pub fn source_of(&self, output: usize) -> usize {
        self.targets[output].1
    }

    pub fn has_rows(&self) -> bool {
        self.next < self.len
    }

    pub fn clear(&mut self) {
        (self.next, self.len) = (0, 0);
    }

    pub fn free_buffers(&mut self) {
        self.clear();
        self.sources.iter_mut().for_each(|source| source.filtered = Column::default());
    }

    /// # Safety
    /// The columns must hold `len` live values of what `returned` listed, until they have been taken or `clear` is called.
    pub unsafe fn load(&mut self, column: Columns, len: usize) {
        (self.next, self.len) = (0, len);
        self.sources.iter_mut().enumerate().for_each(|(index, source)| source.current = column(index));
        if self.conditions.is_empty() {
            return;
        }
        self.passed.clear();
        self.passed.resize(len, true);
        // SAFETY: the caller vouches for the columns.
        self.conditions.iter().for_each(|condition| unsafe { condition.apply(column, &mut self.passed) });
        select_flagged(&mut self.kept, self.passed.iter().copied());
        count_filtered(self.node, len - self.kept.len());
        self.len = self.kept.len();
        for (index, source) in self.sources.iter_mut().enumerate() {
            if source.filtered.words.len() < len {
                source.filtered = Column::new(column(index).words.len());
            }
            source.filtered.gather(column(index), &self.kept, true);
            source.current = &source.filtered;
        }
    }

    /// The next row, if it is at hand and returning it can neither fail nor allocate.
    #[inline(always)]
    pub fn ready_row(&mut self) -> Option<Pg<'e, TupleTableSlot>> {
        // SAFETY: there is a row.
        (self.is_direct && self.has_rows() && !has_copy(self.slot)).then(|| unsafe { self.fill() })
    }

    /// # Safety
    /// There must be a row at hand.
    #[inline(always)]
    unsafe fn fill(&mut self) -> Pg<'e, TupleTableSlot> {
        // SAFETY: see `next`. The slot has each position, and is NULL at the others.
        unsafe {
            for &(position, source) in &self.targets {
                let column = &*self.sources.get_unchecked(source).current;
                set_value(
                    self.slot,
                    position,
                    *column.words.get_unchecked(self.next),
                    *column.nulls.get_unchecked(self.next),
                );
            }
            mark_filled(self.slot, self.width);
        }
        self.next += 1;
        self.slot
    }

    /// The next row at hand that passes the filter. If the node aggregates, one row stands for all those at hand.
    pub fn next_row(&mut self) -> Option<Pg<'e, TupleTableSlot>> {
        if !self.has_rows() {
            return None;
        }
        let Some(aggregator) = &mut self.aggregator else { return self.next_projected() };
        self.next = self.len;
        // SAFETY: see `next`. EXPLAIN is to show the rows before aggregation, which are what the planner estimated.
        unsafe {
            self.node.instrument().into_iter().for_each(|counts| (*counts.raw()).tuplecount += (self.len - 1) as f64);
            Some(aggregator.apply(&|source| &*self.sources[source].current, self.len))
        }
    }

    fn next_projected(&mut self) -> Option<Pg<'e, TupleTableSlot>> {
        let (node, context) = (self.node, self.node.ps_ExprContext());
        // SAFETY: this does what `ExecScan` would, and the loop owns nothing.
        guard(|guard| unsafe {
            while self.has_rows() {
                free_copy(guard, self.slot);
                let slot = self.fill();
                if self.is_direct {
                    return Some(slot);
                }
                reset(guard, context);
                set!(context, ecxt_scantuple: slot.raw());
                if node.qual().filter(|_| self.has_row_filter).is_none_or(|qual| passes(guard, qual, context)) {
                    return Some(node.ps_ProjInfo().map_or(slot, |projection| project(guard, projection, context)));
                }
                count_filtered(node, 1);
                check_interrupts();
            }
            None
        })
    }

    /// Copies rows at hand to a parent's batch.
    ///
    /// # Safety
    /// The emitter must be direct and have rows, and `wanted` give the types of the node's target list.
    pub unsafe fn hand_over(&mut self, wanted: &[Wanted], sink: &mut Sink) {
        // SAFETY: see `next`. The caller vouches for the types.
        unsafe {
            let source = |column: &Wanted| &*self.sources[self.source_of(column.source)].current;
            self.next += sink.copy(wanted, source, self.next..self.len);
        }
    }
}
