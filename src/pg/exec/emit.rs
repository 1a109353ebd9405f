//! Handing the engine's output to the parent, as slots or as a batch.

use pgrx::pg_sys::{self, CustomScanState, Node, TargetEntry, TupleTableSlot};
use winnow_engine::{Column, Kind, Output, Side, select_flagged};

use super::aggregate::Aggregator;
use super::calls::{mark_filled, passes, project, reset, set_value};
use super::columns::{Columns, Origin, scan_column};
use super::compare::Condition;
use super::datum::{Arena, Sink, Wanted};
use super::numeric;
use crate::pg::node::{Pg, items, strip_relabel, type_of};

/// A column of the scan tuple that is read.
struct Source {
    origin: Origin,
    /// For values that the engine does not have in this form, and for the rows that pass the filter.
    own: Column,
    filtered: Column,
    /// Where the current rows' values are: in one of those, or in the engine's output.
    current: *const Column,
}

pub struct Emitter {
    node: Pg<CustomScanState>,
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
    aggregator: Option<Aggregator>,
    slot: Pg<TupleTableSlot>,
    width: usize,
    nulls: Column,
    arena: Arena,
    next: usize,
    len: usize,
}

impl Emitter {
    pub fn new(node: Pg<CustomScanState>, kind: Kind, columns: &Columns) -> Self {
        let plan = Pg::of(node.ss.ps.plan);
        let expr_of = |entry: Pg<TargetEntry>| Pg::of(entry.expr).view::<Node>();
        let scan_types: Vec<_> =
            items(plan.view::<pg_sys::CustomScan>().custom_scan_tlist).map(|entry| type_of(expr_of(entry))).collect();
        let sources = columns.returned.iter().map(|&position| Source {
            // A mark join's only inner output of this type is its mark.
            origin: columns.returned_origin(kind, position, scan_types[position] == pg_sys::BOOLOID),
            own: Column::default(),
            filtered: Column::default(),
            current: std::ptr::null(),
        });
        let mut source_of = |var| columns.returned.binary_search(&scan_column(var)?).ok();
        let conditions: Option<Vec<_>> =
            items(plan.qual).map(|clause| Condition::recognise(clause, &mut source_of)).collect();
        let picked: Option<Vec<usize>> =
            items(plan.targetlist).map(|entry| source_of(strip_relabel(expr_of(entry)).cast()?)).collect();
        let picked = picked.filter(|_| conditions.is_some());
        let (slot, width, targets) = match &picked {
            Some(picked) => (node.ss.ps.ps_ResultTupleSlot, picked.len(), picked.iter().copied().enumerate().collect()),
            None => (node.ss.ss_ScanTupleSlot, scan_types.len(), columns.returned.iter().copied().zip(0..).collect()),
        };
        let slot = Pg::of(slot);
        // SAFETY: the slot has `width` columns.
        (0..width).for_each(|position| unsafe { set_value(slot, position, 0, true) });
        Self {
            node,
            sources: sources.collect(),
            targets,
            has_row_filter: conditions.is_none(),
            conditions: conditions.unwrap_or_default(),
            aggregator: Aggregator::new(node.view(), &columns.returned),
            passed: Vec::new(),
            kept: Vec::new(),
            is_direct: picked.is_some(),
            slot,
            width,
            nulls: Column::default(),
            arena: Arena::default(),
            next: 0,
            len: 0,
        }
    }

    pub fn is_direct(&self) -> bool {
        self.is_direct
    }

    pub fn has_rows(&self) -> bool {
        self.next < self.len
    }

    pub fn clear(&mut self) {
        (self.next, self.len) = (0, 0);
    }

    pub fn free_buffers(&mut self) {
        (self.nulls, self.arena) = Default::default();
        self.sources.iter_mut().for_each(|source| (source.own, source.filtered) = Default::default());
    }

    /// The output must stay as it is until its rows have been taken, or `clear` is called.
    pub fn load(&mut self, output: &Output) {
        (self.next, self.len) = (0, output.len);
        let is_absent = |source: &Source| match source.origin {
            Origin::Column(side, _) => output.side(side).is_none(),
            origin => origin == Origin::Null,
        };
        if self.nulls.words.len() < output.len && self.sources.iter().any(is_absent) {
            self.nulls = Column::new(output.matched.len());
            (0..output.matched.len()).for_each(|row| self.nulls.set_null(row));
        }
        self.arena.reset();
        for target in &mut self.sources {
            if matches!(target.origin, Origin::Mark | Origin::Key(..)) && target.own.words.len() < output.len {
                target.own = Column::new(output.matched.len());
            }
            target.own.clear_nulls();
            target.current = match target.origin {
                Origin::Column(side, column) => output.side(side).map_or(&self.nulls, |batch| &batch.columns[column]),
                Origin::Null => &self.nulls,
                Origin::Mark => {
                    let marks = &output.matched[..output.len];
                    target.own.words.iter_mut().zip(marks).for_each(|(word, &matched)| *word = matched.into());
                    target.own.nulls.iter_mut().zip(marks).for_each(|(null, &matched)| *null = !matched);
                    target.own.has_nulls = true;
                    &target.own
                }
                Origin::Key(column, scale) => {
                    let columns = &output.sides[Side::Build as usize].columns;
                    let scales = scale.map(|scale| &columns[scale]);
                    restore(&columns[column], scales, output.len, &mut target.own, &mut self.arena);
                    &target.own
                }
            };
        }
        if !self.conditions.is_empty() {
            self.filter(output.matched.len());
        }
    }

    fn filter(&mut self, capacity: usize) {
        self.passed.clear();
        self.passed.resize(self.len, true);
        for condition in &self.conditions {
            // SAFETY: `load` has just pointed each source at a live column.
            condition.apply(&|source| unsafe { &*self.sources[source].current }, &mut self.passed);
        }
        select_flagged(&mut self.kept, self.passed.iter().copied());
        if let Some(mut instrument) = Pg::maybe(self.node.ss.ps.instrument) {
            instrument.nfiltered1 += (self.len - self.kept.len()) as f64;
        }
        self.len = self.kept.len();
        for source in &mut self.sources {
            if source.filtered.words.len() < capacity {
                source.filtered = Column::new(capacity);
            }
            // SAFETY: as above, and that column is not `filtered`.
            source.filtered.gather(unsafe { &*source.current }, &self.kept, true);
            source.current = &source.filtered;
        }
    }

    /// The next row, if it is at hand and returning it can neither fail nor allocate.
    #[inline(always)]
    pub fn next_ready(&mut self) -> Option<Pg<TupleTableSlot>> {
        let is_materialised = self.slot.tts_flags & pg_sys::TTS_FLAG_SHOULDFREE as u16 != 0;
        (self.is_direct && self.has_rows() && !is_materialised).then(|| self.fill())
    }

    #[inline(always)]
    fn fill(&mut self) -> Pg<TupleTableSlot> {
        for &(position, source) in &self.targets {
            // SAFETY: `load` pointed each source at a column with `len` rows, and the slot has the position.
            unsafe {
                let column = &*self.sources.get_unchecked(source).current;
                set_value(
                    self.slot,
                    position,
                    *column.words.get_unchecked(self.next),
                    *column.nulls.get_unchecked(self.next),
                );
            }
        }
        self.next += 1;
        mark_filled(self.slot, self.width);
        self.slot
    }

    /// One row that stands for all those at hand, if the node aggregates.
    pub fn next_aggregated(&mut self) -> Option<Pg<TupleTableSlot>> {
        let aggregator = self.aggregator.as_mut().filter(|_| self.next < self.len)?;
        self.next = self.len;
        // EXPLAIN shows the rows of the join, which are what the planner estimated.
        Pg::maybe(self.node.ss.ps.instrument)
            .into_iter()
            .for_each(|mut instrument| instrument.tuplecount += (self.len - 1) as f64);
        // SAFETY: `load` pointed each source at a live column.
        Some(aggregator.apply(&|source| unsafe { &*self.sources[source].current }, self.len))
    }

    /// The next row at hand that passes the filter.
    ///
    /// # Safety
    /// The caller must be under a guard.
    pub unsafe fn next(&mut self) -> Option<Pg<TupleTableSlot>> {
        let (state, mut context) = (self.node.view::<pg_sys::PlanState>(), Pg::of(self.node.ss.ps.ps_ExprContext));
        while self.has_rows() {
            // SAFETY: this does what `ExecScan` and `ExecProject` would.
            unsafe {
                clear_slot(self.slot);
                let slot = self.fill();
                if self.is_direct {
                    return Some(slot);
                }
                reset(context);
                context.ecxt_scantuple = slot.raw();
                if self.has_row_filter && !passes(Pg::of(state.qual), context) {
                    Pg::maybe(state.instrument).into_iter().for_each(|mut instrument| instrument.nfiltered1 += 1.0);
                    crate::pg::error::check_interrupts();
                    continue;
                }
                let Some(projection) = Pg::maybe(state.ps_ProjInfo) else { return Some(slot) };
                let result = Pg::of(projection.pi_state.resultslot);
                clear_slot(result);
                project(projection, context);
                mark_filled(result, (*result.tts_tupleDescriptor).natts as usize);
                return Some(result);
            }
        }
        None
    }

    /// Copies rows at hand to a parent's batch. The emitter must be direct.
    ///
    /// # Safety
    /// The caller must be under a guard.
    pub unsafe fn hand_over(&mut self, wanted: &[Wanted], sink: &mut Sink) {
        let count = sink.room().min(self.len - self.next);
        let (from, to) = (self.next..self.next + count, sink.batch.len..sink.batch.len + count);
        for column in wanted {
            // SAFETY: `load` pointed the target at a live column.
            let (source, target) = (
                unsafe { &*self.sources[self.targets[column.source].1].current },
                &mut sink.batch.columns[column.target],
            );
            target.words[to.clone()].copy_from_slice(&source.words[from.clone()]);
            if !column.kind.by_value {
                target.lens[to.clone()].copy_from_slice(&source.lens[from.clone()]);
            }
            if source.has_nulls {
                target.has_nulls = true;
                target.nulls[to.clone()].copy_from_slice(&source.nulls[from.clone()]);
            }
        }
        // SAFETY: the values are live, and have the types of our target list.
        self.next += unsafe { sink.accept(wanted, count) };
    }
}

/// Frees the copy that a parent may have made in the slot.
#[inline]
unsafe fn clear_slot(slot: Pg<TupleTableSlot>) {
    if slot.tts_flags & pg_sys::TTS_FLAG_SHOULDFREE as u16 != 0 {
        // SAFETY: every kind of slot has this method.
        unsafe { (*slot.tts_ops).clear.expect("a slot")(slot.raw()) }
    }
}

/// Makes varlenas of the keys of strings, or of numerics with these scales.
fn restore(keys: &Column, scales: Option<&Column>, len: usize, values: &mut Column, arena: &mut Arena) {
    let mut number = Vec::new();
    for row in 0..len {
        if keys.nulls[row] {
            values.set_null(row);
            continue;
        }
        // The copies of a row come together, and may be a whole batch of one large value.
        if row > 0 && (keys.words[row], keys.lens[row]) == (keys.words[row - 1], keys.lens[row - 1]) {
            (values.words[row], values.lens[row]) = (values.words[row - 1], values.lens[row - 1]);
            continue;
        }
        // SAFETY: the engine's output is live.
        let mut contents = unsafe { std::slice::from_raw_parts(keys.words[row] as *const u8, keys.lens[row] as usize) };
        if let Some(scales) = scales {
            number.clear();
            numeric::from_key(contents, scales.words[row] as u16, &mut number);
            contents = &number;
        }
        let value = arena.allocate(pg_sys::VARHDRSZ + contents.len());
        value[pg_sys::VARHDRSZ..].copy_from_slice(contents);
        // SAFETY: the value has room for a header.
        unsafe { pgrx::varlena::set_varsize_4b(value.as_mut_ptr().cast(), value.len() as i32) };
        (values.words[row], values.lens[row]) = (value.as_ptr() as u64, value.len() as u32);
    }
}
