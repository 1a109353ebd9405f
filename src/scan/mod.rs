//! Filling batches from a child plan, in the quickest way that its type allows.

mod append;
mod deform;
pub mod filters;
mod heap;
mod rows;
mod sink;

use pgrx::pg_sys::{AppendState, PlanState, SubqueryScanState, Var};

use crate::analysis::hazards::ReadAhead;
use crate::analysis::renaming::{Renaming, position_of};
use crate::pg::{Pg, settings, sys};
use append::AppendReader;
use heap::HeapReader;
use rows::RowReader;
pub use sink::{Sink, Wanted};

/// Anything that can fill a batch: a scan, or one of our own nodes.
///
/// # Safety
/// The values that it adds must have the wanted types, and live as long as the sink's arena holds its own.
pub unsafe trait BatchSource {
    /// Adds rows to the sink, and may apply the sink's runtime filters. Returns false at the end, which may come with rows.
    fn next_batch(&mut self, sink: &mut Sink) -> bool;

    /// Forgets its position. The caller rescans the plan node.
    fn rescan(&mut self) {}
}

pub type Source<'e> = Box<dyn BatchSource + 'e>;

/// How a node reads a child, and all below that.
#[derive(Clone, Copy)]
pub struct Access {
    pub read_ahead: ReadAhead,
    /// Opens a plan node if it is one of ours that can hand over batches. Its contract is that of [`open`].
    pub open_own: for<'e> unsafe fn(Pg<'e, PlanState>, &[Wanted]) -> Option<Source<'e>>,
}

/// # Safety
/// `wanted` must give the types of the child's columns. Only this source may read the child, which must be
/// rescanned only along with it.
pub unsafe fn open<'e>(child: Pg<'e, PlanState>, wanted: &[Wanted], access: Access) -> Source<'e> {
    // SAFETY: the caller vouches for it.
    unsafe {
        match open_directly(child, wanted, access) {
            Some(source) => Box::new(Bypass { child, source }),
            None => Box::new(RowReader::new(child, wanted)),
        }
    }
}

/// A source that does without the child's `ExecProcNode`.
///
/// # Safety
/// As for [`open`].
unsafe fn open_directly<'e>(child: Pg<'e, PlanState>, wanted: &[Wanted], access: Access) -> Option<Source<'e>> {
    // SAFETY: the caller vouches for it, and a renaming node's child has the same types.
    unsafe {
        if let Some(own) = (access.open_own)(child, wanted) {
            return Some(own);
        }
        if let Some(scan) = child.cast().filter(|_| settings::ENABLE_PAGE_READER.get()) {
            let heap = HeapReader::new(scan, wanted)?;
            return (access.read_ahead != ReadAhead::Never || !heap.can_fail()).then(|| Box::new(heap) as Source);
        }
        // EvalPlanQual substitutes the row under test in scan nodes, so those must run.
        if child.state().es_epq_active().is_some() {
            return None;
        }
        if let Some(append) = child.cast::<AppendState>().filter(|append| append.as_nasyncplans() == 0) {
            return Some(Box::new(AppendReader::new(append, wanted, access)));
        }
        let Renaming { outputs, .. } = Renaming::of(child.plan())?;
        let below = child.cast::<SubqueryScanState>().map(|scan| scan.subplan()).or(child.lefttree())?;
        let column_of = |index: usize| outputs[index].without_relabel().cast::<Var>().map(position_of);
        // A whole row is computed, though it is a Var.
        if (0..outputs.len()).any(|index| column_of(index) == Some(None)) {
            return None;
        }
        let renamed = wanted.iter().map(|&column| Some(Wanted { source: column_of(column.source)??, ..column }));
        Some(open(below, &renamed.collect::<Option<Vec<_>>>()?, access))
    }
}

/// Does what `ExecProcNode` would for a child that is read without it.
struct Bypass<'e> {
    child: Pg<'e, PlanState>,
    source: Source<'e>,
}

// SAFETY: the rows are those of another source.
unsafe impl BatchSource for Bypass<'_> {
    fn next_batch(&mut self, sink: &mut Sink) -> bool {
        let (instrument, before) = (self.child.instrument(), sink.batch.len);
        // SAFETY: the child is the reader's own, and its timer is started and stopped in turn.
        unsafe {
            if self.child.awaits_rescan() {
                sys::ExecReScan(self.child);
            }
            instrument.into_iter().for_each(|instrument| sys::InstrStartNode(instrument));
            let has_more = self.source.next_batch(sink);
            instrument
                .into_iter()
                .for_each(|instrument| sys::InstrStopNode(instrument, (sink.batch.len - before) as f64));
            has_more
        }
    }

    fn rescan(&mut self) {
        self.source.rescan();
    }
}
