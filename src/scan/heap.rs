//! The page reader: drives a Seq Scan child a page at a time.
//!
//! Pruning, visibility, serializable conflicts, read-ahead and the sharing of a parallel scan are all the heap's own.
//! One call fetches a page's first tuple and lists its other visible ones. We take those, and set the scan's position
//! to the last, so the next call turns the page. While the pages are cached, the [pager](compat::pager) does that first.

use pgrx::pg_sys::{self, Const, HeapScanDescData, ItemPointerData, Node, Param, SeqScanState, Var};
use winnow_engine::rows::select_flagged;

use super::deform::{Deformer, Tuple};
use super::filters::EarlyColumns;
use super::lookahead::Lookahead;
use super::stages::{self, Stage};
use super::trail::Trail;
use super::{BatchSource, Sink, Wanted, thinned};
use crate::analysis::failure::can_fail;
use crate::pg::buffers::page_of;
use crate::pg::error::{check_interrupts, guard};
use crate::pg::executor::{count_filtered, passes, reset};
use crate::pg::walk::any_node;
use crate::pg::{Pg, compat, globals, sys, unguarded};

/// No page holds more tuples than it has room for a header and a line pointer for.
const MAX_TUPLES: usize = pg_sys::BLCKSZ as usize / 28;
/// Copying one value takes as long as copying this much of a page.
const BYTES_WORTH_A_VALUE: usize = 128;

/// An output column that is not stored among the tuple's attributes.
enum Special {
    Constant(pg_sys::Datum, bool),
    Ctid,
}

pub struct HeapReader<'e> {
    scan: Pg<'e, SeqScanState>,
    wanted: Vec<Wanted>,
    deformer: Deformer,
    specials: Vec<(Wanted, Special)>,
    stages: Vec<Stage<'e>>,
    /// Whether reading a page could raise an error that depends on its rows.
    pub can_fail: bool,
    /// The current page, its tuples that passed, their line numbers, and how many have been read.
    page: *const u8,
    tuples: Vec<Tuple>,
    lines: Vec<u16>,
    position: usize,
    passed: Vec<bool>,
    kept: Vec<u32>,
    lookahead: Lookahead,
    /// The pager has not yet left this scan to the heap.
    has_pager: bool,
    /// Only in a worker's part of a parallel scan.
    trail: Option<Trail>,
    /// Each wanted attribute, with its column. Those that a runtime filter has tested are in `keys`.
    attributes: Vec<(usize, usize)>,
    keys: Vec<EarlyColumns>,
    filters_precede_quals: bool,
    /// The rest of a row takes long enough to decode for a lone filter to pay, though the reader tests the key again.
    has_slow_rest: bool,
    ctids: Vec<ItemPointerData>,
    /// How many of the wanted values point into a tuple. Zero if any points elsewhere.
    references: usize,
    copies: Vec<Tuple>,
}

impl<'e> HeapReader<'e> {
    /// `None` if the scan has to be read a row at a time.
    ///
    /// # Safety
    /// As for [`open`](super::open), where the outputs, each a column or a constant, stand for the target list.
    pub unsafe fn new(scan: Pg<'e, SeqScanState>, outputs: &[Pg<'e, Node>], wanted: &[Wanted]) -> Option<Self> {
        let (relation, estate, plan) = (scan.ss_currentRelation(), scan.state(), scan.plan());
        let is_heap = relation.rd_tableam() == sys::GetHeapamTableAmRoutine();
        let is_mvcc = estate.es_snapshot()?.snapshot_type() == pg_sys::SnapshotType::SNAPSHOT_MVCC;
        if !is_heap || !is_mvcc || estate.es_epq_active().is_some() {
            return None;
        }
        let (mut attributes, mut specials) = (Vec::new(), Vec::new());
        for &column in wanted {
            let output = outputs[column.source].without_relabel();
            match output.cast::<Var>().map(|var| i32::from(var.varattno())) {
                None => specials.push((
                    column,
                    Special::Constant(output.to::<Const>().constvalue(), output.to::<Const>().constisnull()),
                )),
                Some(number @ 1..) => attributes.push((number as usize - 1, column.target)),
                Some(pg_sys::SelfItemPointerAttributeNumber) => specials.push((column, Special::Ctid)),
                Some(pg_sys::TableOidAttributeNumber) => {
                    specials.push((column, Special::Constant(relation.rd_id().into(), false)))
                }
                Some(_) => return None,
            }
        }

        let stages = stages::split(estate, relation.rd_att(), plan.qual());
        let can_raise = stages.iter().any(|stage| stage.conditions.can_raise());
        let deformer = Deformer::new(relation.rd_att(), &attributes);

        // Stock evaluates the qual on every row, so a runtime filter may go first only if neither the qual
        // nor an InitPlan that it reads could raise an error.
        let is_computed = |node: Pg<Node>| {
            node.cast::<Param>().is_some_and(|param| param.paramkind() == pg_sys::ParamKind::PARAM_EXEC)
        };
        let precedes_quals = if can_raise {
            !can_fail(plan.qual()) && !any_node(plan.qual(), is_computed)
        } else {
            stages.first().is_some_and(|stage| stage.deformer.is_slow())
        };
        let references = wanted.iter().filter(|column| !column.kind.by_value).count();
        Some(Self {
            scan,
            wanted: wanted.to_vec(),
            attributes,
            keys: Vec::new(),
            filters_precede_quals: precedes_quals,
            has_slow_rest: precedes_quals || deformer.is_slow(),
            references: if specials.iter().all(|(column, _)| column.kind.by_value) { references } else { 0 },
            copies: Vec::new(),
            deformer,
            specials,
            stages,
            can_fail: can_raise,
            page: std::ptr::null(),
            tuples: Vec::with_capacity(MAX_TUPLES),
            lines: Vec::with_capacity(MAX_TUPLES),
            position: 0,
            lookahead: Lookahead::default(),
            has_pager: false,
            trail: (plan.parallel_aware() && globals::is_parallel_worker()).then(Trail::default),
            passed: Vec::with_capacity(MAX_TUPLES),
            kept: Vec::new(),
            ctids: Vec::with_capacity(MAX_TUPLES),
        })
    }

    /// Where one copy of the tuples is cheaper than one of each value, makes it and returns its distance from them.
    ///
    /// # Safety
    /// The scan must still be on the page that `turn_page` found.
    unsafe fn copy_tuples(&self, sink: &mut Sink, count: usize) -> Option<isize> {
        let tuples = Some(&self.tuples[self.position..][..count]).filter(|_| self.references > 0)?;
        let start = tuples.iter().copied().min()?.cast::<u8>();
        let bytes = self.page.addr() + pg_sys::BLCKSZ as usize - start.addr();
        if bytes > BYTES_WORTH_A_VALUE * count * self.references || bytes >= sink.bytes_left {
            return None;
        }
        sink.bytes_left -= bytes;
        let copy = sink.arena.allocate(bytes);
        // SAFETY: the bytes are on the pinned page. Others change only those that we do not read.
        unsafe { start.copy_to_nonoverlapping(copy.as_mut_ptr(), bytes) };
        Some(copy.as_ptr().expose_provenance().wrapping_sub(start.addr()) as isize)
    }

    /// # Safety
    /// The scan must still be on the page that `turn_page` found.
    unsafe fn decode(&mut self, sink: &mut Sink, count: usize, distance: isize) {
        let (at, range) = (sink.batch.len, self.position..self.position + count);
        let mut tuples = &self.tuples[range.clone()];
        if distance != 0 {
            self.copies.clear();
            self.copies.extend(tuples.iter().map(|tuple| tuple.addr().wrapping_add_signed(distance) as Tuple));
            tuples = &self.copies;
        }
        // SAFETY: the tuples are on the pinned page, or copies. The vector of ctids has its full capacity, so it does not move.
        unsafe {
            self.deformer.deform(tuples, &mut sink.batch.columns, at, &mut self.lookahead);
            if self.specials.iter().any(|(_, special)| matches!(special, Special::Ctid)) {
                let block = (*self.descriptor()).rs_ctup.t_self.ip_blkid;
                self.ctids.clear();
                self.ctids
                    .extend(self.lines[range].iter().map(|&line| ItemPointerData { ip_blkid: block, ip_posid: line }));
            }
            for (column, special) in &self.specials {
                for row in 0..count {
                    let (value, is_null) = match *special {
                        Special::Constant(value, is_null) => (value, is_null),
                        Special::Ctid => ((&raw const self.ctids[row]).into(), false),
                    };
                    column.kind.put(&mut sink.batch.columns[column.target], at + row, value, is_null);
                }
            }
        }
    }

    /// Null before the first page.
    fn descriptor(&self) -> *mut HeapScanDescData {
        // SAFETY: the node is well-formed.
        unsafe { (*self.scan.raw()).ss.ss_currentScanDesc.cast() }
    }

    /// Lists the visible tuples of the next page that has any. False at the end.
    /// For a reader that wants one row, and a qual that could fail on the next, it takes only one.
    fn turn_page(&mut self, takes_one: bool) -> bool {
        use pg_sys::ScanOptions::*;
        let (relation, scan) = (self.scan.ss_currentRelation(), self.scan.raw());
        self.rescan();
        self.lookahead.pass();
        // SAFETY: this is what the Seq Scan would do itself. The heap checks for interrupts at each page.
        let has_page = guard(|guard| unsafe {
            let heap = &*relation.rd_tableam();
            if (*scan).ss.ss_currentScanDesc.is_null() {
                let options = SO_TYPE_SEQSCAN | SO_ALLOW_STRAT | SO_ALLOW_SYNC | SO_ALLOW_PAGEMODE;
                let (begin, snapshot) = (heap.scan_begin.expect("heap"), (*(*scan).ss.ps.state).es_snapshot);
                (*scan).ss.ss_currentScanDesc =
                    begin(relation.raw(), snapshot, 0, std::ptr::null_mut(), std::ptr::null_mut(), options);
            }
            let descriptor = self.descriptor();
            self.has_pager = (self.has_pager || !(*descriptor).rs_inited)
                && compat::pager::turn(guard, descriptor, self.lookahead.buffer(), || self.lookahead.pass());
            let forward = pg_sys::ScanDirection::ForwardScanDirection;
            heap.scan_getnextslot.expect("heap")((*scan).ss.ss_currentScanDesc, forward, (*scan).ss.ss_ScanTupleSlot)
        });
        if !has_page {
            return false;
        }
        // SAFETY: the scan is the heap's, and has pinned the page.
        unsafe {
            let descriptor = &mut *self.descriptor();
            assert!(descriptor.rs_base.rs_flags & SO_ALLOW_PAGEMODE != 0);
            self.page = page_of(descriptor.rs_cbuf);
            if descriptor.rs_cindex == 0 && descriptor.rs_cblock + 1 < descriptor.rs_nblocks {
                self.trail.iter_mut().for_each(|trail| trail.follow(descriptor.rs_cbuf));
                let (page, tuples) = ((descriptor.rs_cblock, descriptor.rs_cbuf), descriptor.rs_ntuples as usize);
                let in_order = [1, 2].map(|pages| page.0.wrapping_add(pages));
                let coming = if self.has_pager { compat::pager::coming_blocks(descriptor) } else { in_order };
                self.lookahead.follow(page, coming, tuples);
            }
            self.lines.clear();
            let last = if takes_one { descriptor.rs_cindex } else { descriptor.rs_ntuples - 1 };
            self.lines.extend_from_slice(&descriptor.rs_vistuples[descriptor.rs_cindex as usize..=last as usize]);
            descriptor.rs_cindex = last;
            let page = self.page;
            self.lookahead.pass();
            let tuple = |line: usize| page.add(line_pointer(page, line).lp_off() as usize).cast();
            let span = usize::from(self.lines[0])..usize::from(self.lines[self.lines.len() - 1]) + 1;
            // With no gaps, the loop takes vector instructions.
            if span.len() == self.lines.len() {
                self.tuples.extend(span.map(tuple));
            } else {
                self.tuples.extend(self.lines.iter().map(|&line| tuple(line.into())));
            }
        }
        compat::count_tuples_returned(relation, self.tuples.len() as i64 - 1);
        true
    }

    /// # Safety
    /// The scan must still be on the page that `turn_page` found.
    unsafe fn apply_runtime_filters(&mut self, sink: &mut Sink, before_quals: bool) {
        if sink.filters.is_empty() || (self.filters_precede_quals && !sink.has_hidden_rows) != before_quals {
            return;
        }
        for filter in &sink.filters {
            if self.keys.iter().all(|key| key.targets != filter.columns) {
                let descriptor = self.scan.ss_currentRelation().rd_att();
                self.keys.extend(EarlyColumns::new(descriptor, &self.attributes, &filter.columns));
            }
        }
        self.keys.sort_by_key(EarlyColumns::passed_share);
        let (offered, is_lone) = (self.tuples.len(), sink.filters.len() == 1);
        for index in 0..self.keys.len() {
            let key = &self.keys[index];
            let only_repeats = |column: &Wanted| {
                if key.targets.contains(&column.target) { column.is_key } else { column.kind.by_value }
            };
            if is_lone
                && sink.tests_keys_again
                && self.wanted.iter().all(only_repeats)
                && (!self.has_slow_rest || key.is_slow())
            {
                continue;
            }
            for filter in &mut sink.filters {
                if filter.columns == self.keys[index].targets
                    && !self.tuples.is_empty()
                    && filter.test.wants(self.tuples.len())
                {
                    // SAFETY: the tuples are on the pinned page.
                    unsafe { self.keys[index].test(filter.test, &self.tuples, &mut self.passed, &mut self.lookahead) };
                    self.keep_passed();
                }
            }
        }
        sink.rejected += offered - self.tuples.len();
        thinned::count(self.scan, offered - self.tuples.len());
    }

    /// # Safety
    /// The scan must still be on the page that `turn_page` found.
    unsafe fn apply_quals(&mut self) {
        let offered = self.tuples.len();
        for index in 0..self.stages.len() {
            // SAFETY: the tuples are on the pinned page.
            let is_settled = unsafe { self.stages[index].apply(&self.tuples, &mut self.passed, &mut self.lookahead) };
            if !is_settled {
                // SAFETY: the caller vouches for it.
                unsafe { self.evaluate_qual(index) };
            }
            self.keep_passed();
            if !is_settled || self.tuples.is_empty() {
                break;
            }
        }
        count_filtered(**self.scan, offered - self.tuples.len());
    }

    /// Notes in `passed` what `ExecQual` says of each tuple that the stages up to this one have left open.
    ///
    /// # Safety
    /// The scan must still be on the page that `turn_page` found.
    unsafe fn evaluate_qual(&mut self, stage: usize) {
        let last = self.stages.get(stage).filter(|_| stage + 1 == self.stages.len());
        let (descriptor, context, slot) = (self.descriptor(), self.scan.ps_ExprContext(), self.scan.ss_ScanTupleSlot());
        let qual = self.scan.qual().expect("the scan has a qual");
        // SAFETY: the scan's own tuple is pointed at another on its page, as its next call would do.
        guard(|guard| unsafe {
            for (row, (&tuple, &line)) in self.tuples.iter().zip(&self.lines).enumerate() {
                if !self.passed[row] || last.is_some_and(|stage| !stage.conditions.is_open(row)) {
                    continue;
                }
                let current = &raw mut (*descriptor).rs_ctup;
                ((*current).t_data, (*current).t_len) =
                    (tuple.cast_mut(), line_pointer(self.page, line.into()).lp_len());
                (*current).t_self.ip_posid = line;
                unguarded::ExecStoreBufferHeapTuple(guard, current, slot.raw(), (*descriptor).rs_cbuf);
                set!(context, ecxt_scantuple: slot.raw());
                reset(guard, context);
                check_interrupts();
                self.passed[row] = passes(guard, qual, context);
            }
        });
    }

    fn keep_passed(&mut self) {
        if self.passed.iter().fold(true, |all, &passed| all & passed) {
            return;
        }
        select_flagged(&mut self.kept, self.passed.iter().copied());
        let (tuples, lines) = (self.tuples.as_mut_slice(), &mut self.lines[..self.passed.len()]);
        for (to, &from) in self.kept.iter().enumerate() {
            (tuples[to], lines[to]) = (tuples[from as usize], lines[from as usize]);
        }
        self.tuples.truncate(self.kept.len());
        self.lines.truncate(self.kept.len());
    }
}

// SAFETY: the values are decoded as the table's descriptor says, and copied off the page.
unsafe impl BatchSource for HeapReader<'_> {
    fn rescan(&mut self) {
        self.tuples.clear();
        self.position = 0;
    }

    fn next_batch(&mut self, sink: &mut Sink) -> bool {
        while sink.room() > 0 {
            // SAFETY: the scan keeps the current page pinned until we turn it, and the values are copied.
            unsafe {
                if self.position < self.tuples.len() {
                    let count = sink.room().min(self.tuples.len() - self.position);
                    if self.references > 0 {
                        self.lookahead.pass();
                    }
                    let copy = self.copy_tuples(sink, count);
                    self.decode(sink, count, copy.unwrap_or(0));
                    self.position +=
                        if copy.is_some() { sink.admit(&self.wanted, count) } else { sink.accept(&self.wanted, count) };
                } else if sink.is_eager && sink.batch.len > 0 {
                    break;
                } else if self.turn_page(self.can_fail && sink.limit == 1) {
                    self.apply_runtime_filters(sink, true);
                    self.apply_quals();
                    self.apply_runtime_filters(sink, false);
                } else {
                    return false;
                }
            }
        }
        true
    }
}

/// # Safety
/// The page must be pinned, and have the line.
#[inline(always)]
unsafe fn line_pointer(page: *const u8, line: usize) -> pg_sys::ItemIdData {
    // SAFETY: the scan listed this line as visible, and the pin keeps it from being moved.
    unsafe {
        *page.add(std::mem::offset_of!(pg_sys::PageHeaderData, pd_linp)).cast::<pg_sys::ItemIdData>().add(line - 1)
    }
}
