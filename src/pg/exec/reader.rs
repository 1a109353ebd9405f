//! Filling batches from a child plan, in the quickest way that its type allows.

use pgrx::pg_sys::{self, AppendState, Node, PlanState, TargetEntry, Var};

use super::datum::{Sink, Wanted};
use super::heap::HeapReader;
use super::state::State;
use crate::pg::node::{Pg, items, strip_relabel};
use crate::pg::spec::ReadAhead;
use crate::pg::{settings, unguarded};

enum Source {
    /// Any plan, through `ExecProcNode`.
    Rows,
    Heap(Box<HeapReader>),
    /// A reader for each subplan, made when it is first chosen.
    Append(Vec<Option<Reader>>),
    /// A node that only renames its child's columns.
    Renaming(Box<Reader>),
    /// Another of our nodes, which hands over whole batches.
    Stacked(Pg<State>),
}

pub struct Reader {
    child: Pg<PlanState>,
    wanted: Vec<Wanted>,
    read_ahead: ReadAhead,
    source: Source,
}

impl Reader {
    pub fn new(child: Pg<PlanState>, wanted: Vec<Wanted>, read_ahead: ReadAhead) -> Self {
        let source = Source::fast(child, &wanted, read_ahead).unwrap_or(Source::Rows);
        Self { child, wanted, read_ahead, source }
    }

    /// Forgets its position, for a rescan of the child.
    pub fn reset(&mut self) {
        match &mut self.source {
            Source::Heap(heap) => heap.reset(),
            Source::Append(readers) => readers.iter_mut().flatten().for_each(Reader::reset),
            Source::Renaming(reader) => reader.reset(),
            Source::Rows | Source::Stacked(_) => {}
        }
    }

    /// Adds rows to the sink. Returns false at the end, which may come with rows.
    ///
    /// # Safety
    /// The caller must be under a guard.
    pub unsafe fn read(&mut self, sink: &mut Sink) -> bool {
        let (child, before) = (self.child, sink.batch.len);
        // SAFETY: this does for the child what `ExecProcNode` would.
        unsafe {
            if !child.chgParam.is_null() {
                unguarded::ExecReScan(child.raw());
            }
            if let Source::Rows = self.source {
                return read_rows(child, &self.wanted, sink);
            }
            if !child.instrument.is_null() {
                unguarded::InstrStartNode(child.instrument);
            }
            let has_more = match &mut self.source {
                Source::Heap(heap) => heap.read(sink),
                Source::Append(readers) => read_append(child.view(), readers, &self.wanted, self.read_ahead, sink),
                Source::Renaming(reader) => reader.read(sink),
                Source::Stacked(state) => state.hand_over(&self.wanted, sink),
                Source::Rows => unreachable!("handled above"),
            };
            if !child.instrument.is_null() {
                unguarded::InstrStopNode(child.instrument, (sink.batch.len - before) as f64);
            }
            has_more
        }
    }
}

impl Source {
    fn fast(child: Pg<PlanState>, wanted: &[Wanted], read_ahead: ReadAhead) -> Option<Self> {
        if let Some(state) = State::of(child) {
            return state.can_hand_over().then_some(Source::Stacked(state));
        }
        if let Some(scan) = child.cast().filter(|_| settings::ENABLE_PAGE_READER.get()) {
            let heap = HeapReader::new(scan, wanted).filter(|heap| read_ahead != ReadAhead::Never || !heap.can_fail());
            return heap.map(|heap| Source::Heap(Box::new(heap)));
        }
        // A recheck of a locked row substitutes that row in scan nodes, so those must run.
        if !Pg::of(child.state).es_epq_active.is_null() {
            return None;
        }
        if let Some(append) = child.cast::<AppendState>().filter(|append| append.as_nasyncplans == 0) {
            return Some(Source::Append((0..append.as_nplans).map(|_| None).collect()));
        }
        let below = match (child.cast::<pg_sys::SubqueryScanState>(), child.cast::<pg_sys::ResultState>()) {
            (Some(scan), _) => scan.subplan,
            (_, Some(result)) if result.resconstantqual.is_null() => child.lefttree,
            _ => return None,
        };
        let below = Pg::maybe(below).filter(|_| child.qual.is_null())?;
        let source_of = |entry: Pg<TargetEntry>| {
            let output = strip_relabel(Pg::of(entry.expr).view::<Node>());
            match output.cast::<Var>() {
                Some(var) => usize::try_from(var.varattno - 1).ok().map(Some),
                None => output.cast::<pg_sys::Const>().map(|_| None),
            }
        };
        let sources: Vec<Option<usize>> = items(Pg::of(child.plan).targetlist).map(source_of).collect::<Option<_>>()?;
        let wanted = wanted
            .iter()
            .map(|&column| Some(Wanted { source: sources[column.source]?, ..column }))
            .collect::<Option<_>>()?;
        Some(Source::Renaming(Box::new(Reader::new(below, wanted, read_ahead))))
    }
}

unsafe fn read_rows(child: Pg<PlanState>, wanted: &[Wanted], sink: &mut Sink) -> bool {
    let needed = wanted.iter().map(|column| column.source + 1).max().unwrap_or(0);
    let has_references = wanted.iter().any(|column| !column.kind.by_value);
    while sink.room() > 0 {
        // SAFETY: the slot has the child's columns, and `accept` copies the values before the next row.
        unsafe {
            let slot = Pg::maybe(child.ExecProcNode.expect("an initialised node")(child.raw()));
            let Some(slot) = slot.filter(|slot| slot.tts_flags & pg_sys::TTS_FLAG_EMPTY as u16 == 0) else {
                return false;
            };
            if (slot.tts_nvalid as usize) < needed {
                unguarded::slot_getsomeattrs_int(slot.raw(), needed as i32);
            }
            let row = sink.batch.len;
            let put = |column: &Wanted, sink: &mut Sink| {
                let (value, is_null) = (*slot.tts_values.add(column.source), *slot.tts_isnull.add(column.source));
                column.kind.put(&mut sink.batch.columns[column.target], row, value, is_null);
            };
            if has_references {
                super::calls::in_context(sink.scratch, || wanted.iter().for_each(|column| put(column, sink)));
                sink.accept(wanted, 1);
            } else {
                wanted.iter().for_each(|column| put(column, sink));
                sink.batch.len += 1;
            }
        }
    }
    true
}

/// Follows `ExecAppend`, so that pruning and the sharing of a Parallel Append are stock's.
unsafe fn read_append(
    mut append: Pg<AppendState>,
    readers: &mut [Option<Reader>],
    wanted: &[Wanted],
    read_ahead: ReadAhead,
    sink: &mut Sink,
) -> bool {
    let choose_next = append.choose_next_subplan.expect("an initialised Append");
    // SAFETY: `as_whichplan` is an index of `appendplans` whenever a choice has succeeded.
    unsafe {
        if !append.as_begun {
            if append.as_nplans == 0 || !choose_next(append.raw()) {
                return false;
            }
            append.as_begun = true;
        }
        loop {
            let index = append.as_whichplan as usize;
            let subplan = Pg::of(*append.appendplans.add(index));
            if readers[index].get_or_insert_with(|| Reader::new(subplan, wanted.to_vec(), read_ahead)).read(sink) {
                return true;
            }
            if !choose_next(append.raw()) {
                return false;
            }
            // What a small subplan gave, a deciding NULL perhaps, should not wait for a slow one.
            if sink.batch.len > 0 {
                return true;
            }
        }
    }
}
