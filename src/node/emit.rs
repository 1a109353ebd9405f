//! Handing a batch of the scan tuple to the parent, as slots or as a batch, after the node's filter and projection.

use pgrx::pg_sys::{CustomScan, CustomScanState, PlanState, TupleTableSlot, Var};
use winnow_engine::rows::{Column, select_flagged};

use crate::expr::condition::Conditions;
use crate::expr::{Columns, scan_column, scan_columns};
use crate::pg::Pg;
use crate::pg::error::{check_interrupts, guard};
use crate::pg::executor::{count_filtered, free_copy, has_copy, mark_filled, passes, project, reset, set_value};
use crate::scan::{Sink, Wanted};

/// See [`Started::returned`](super::Started::returned).
pub fn returned_columns(scan: Pg<CustomScan>) -> Vec<usize> {
    let mut returned = scan_columns(scan.targetlist());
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
    /// The node's filter, if all of it can run on a batch. That has rows which the parent may never ask for.
    conditions: Option<Conditions<'e>>,
    /// The same if it could raise an error, until the parent says that it will take every row.
    risky_conditions: Option<Conditions<'e>>,
    returned: Vec<usize>,
    passed: Vec<bool>,
    kept: Vec<u32>,
    /// No expression is left for PostgreSQL to evaluate, so we fill the result slot ourselves.
    is_direct: bool,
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
        let (conditions, risky_conditions) = match Conditions::new(node.state(), plan.qual(), &mut source_of) {
            all if all.can_raise() => (None, Some(all).filter(Conditions::is_complete)),
            all => (Some(all), None),
        };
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
            conditions,
            risky_conditions,
            returned: returned.to_vec(),
            passed: Vec::new(),
            kept: Vec::new(),
            is_direct: picked.is_some(),
            slot,
            width,
            next: 0,
            len: 0,
        }
    }

    /// The index among the returned columns of one of the scan tuple. `None` if rows must be filtered one by one.
    pub fn source_of(&self, var: Pg<Var>) -> Option<usize> {
        self.returned.binary_search(&scan_column(var).filter(|_| self.filters_batches())?).ok()
    }

    /// The indexes of the returned columns that the filter does not read.
    pub fn untested(&self) -> impl Iterator<Item = usize> {
        let tested = scan_columns(self.node.plan().qual());
        (0..self.returned.len()).filter(move |&index| !tested.contains(&self.returned[index]))
    }

    pub fn expect_draining(&mut self) {
        if !self.has_rows() {
            self.conditions = self.conditions.take().or(self.risky_conditions.take());
        }
    }

    pub fn filters_batches(&self) -> bool {
        self.conditions.is_some()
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
        let Some(conditions) = self.conditions.as_mut().filter(|conditions| !conditions.is_empty()) else { return };
        self.passed.clear();
        self.passed.resize(len, true);
        // SAFETY: the caller vouches for the columns.
        unsafe {
            if !conditions.apply(column, &mut self.passed) {
                self.settle_open_rows(column);
            }
        }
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

    /// # Safety
    /// As for `load`. The parent must be done with the last row.
    #[cold]
    unsafe fn settle_open_rows(&mut self, column: Columns) {
        let (node, context, conditions) = (self.node, self.node.ps_ExprContext(), self.conditions.as_ref());
        let (slot, qual) = (node.to::<CustomScanState>().ss_ScanTupleSlot(), node.qual().expect("there is a filter"));
        let (passed, returned) = (&mut self.passed, &self.returned);
        // SAFETY: the slot gets every column that the filter reads, and the loop owns nothing.
        guard(|guard| unsafe {
            free_copy(guard, slot);
            mark_filled(slot, slot.tts_tupleDescriptor().natts() as usize);
            set!(context, ecxt_scantuple: slot.raw());
            for (row, passed) in passed.iter_mut().enumerate() {
                if *passed && conditions.is_some_and(|conditions| conditions.is_open(row)) {
                    check_interrupts();
                    reset(guard, context);
                    for (index, &position) in returned.iter().enumerate() {
                        set_value(slot, position, column(index).words[row], column(index).nulls[row]);
                    }
                    *passed = passes(guard, qual, context);
                }
            }
        });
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

    /// The next row at hand that passes the filter.
    pub fn next_row(&mut self) -> Option<Pg<'e, TupleTableSlot>> {
        if !self.has_rows() {
            return None;
        }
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
                if node.qual().filter(|_| !self.filters_batches()).is_none_or(|qual| passes(guard, qual, context)) {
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
    /// The emitter must filter batches and have rows, and `wanted` give the indexes and the types of returned columns.
    pub unsafe fn hand_over(&mut self, wanted: &[Wanted], sink: &mut Sink) {
        // SAFETY: see `next`. The caller vouches for the types.
        unsafe {
            let source = |column: &Wanted| &*self.sources[column.source].current;
            self.next += sink.copy(wanted, source, self.next..self.len);
        }
    }
}
