//! Filling batches from a child plan, in the quickest way that its type allows.

mod append;
mod computed;
mod deform;
pub mod filters;
mod heap;
mod lookahead;
mod rows;
mod sink;
mod stages;
pub mod thinned;
mod trail;

use pgrx::pg_sys::{AppendState, CustomScanState, Node, PlanState, SeqScanState, SubqueryScanState, Var};

use crate::analysis::effects::has_side_effects;
use crate::analysis::hazards::ReadAhead;
use crate::analysis::plans::{reads_record, subplans_in};
use crate::analysis::renaming::{plain_outputs, position_of, unfiltered_child};
use crate::expr::projection::{Form, Projection};
use crate::pg::{Pg, settings, sys};
use append::AppendReader;
use computed::Computed;
pub use computed::Computer;
use heap::HeapReader;
use rows::RowReader;
pub use sink::{Sink, Wanted};

/// Anything that can fill a batch: a scan, or one of our own nodes.
///
/// # Safety
/// The values that it adds must have the wanted types, and live as long as the sink's arena holds its own, or
/// until the next call if the sink may borrow.
pub unsafe trait BatchSource {
    /// Adds rows to the sink, and may apply the sink's runtime filters. Returns false at the end, which may come with rows.
    fn next_batch(&mut self, sink: &mut Sink) -> bool;

    /// Forgets its position. The caller rescans the plan node.
    fn rescan(&mut self) {}
}

pub type Source<'e> = Box<dyn BatchSource + 'e>;

/// Opens a node if it is one of ours that can hand over batches of these outputs, with whether it will be drained.
type OpenOwn = for<'e> unsafe fn(Pg<'e, CustomScanState>, &[Pg<'e, Node>], &[Wanted], bool) -> Option<Source<'e>>;

/// How a node reads a child, and all below that.
#[derive(Clone, Copy)]
pub struct Access {
    pub read_ahead: ReadAhead,
    /// The reader takes every row, and never waits for another process before it has.
    pub is_drained: bool,
    pub open_own: OpenOwn,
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
    // EvalPlanQual substitutes the row under test in scan nodes, so those must run.
    if child.state().es_epq_active().is_some() && !child.is::<CustomScanState>() {
        return None;
    }
    // SAFETY: the caller vouches for it.
    unsafe {
        if let Some(append) = child.cast::<AppendState>() {
            return (append.as_nasyncplans() == 0)
                .then(|| Box::new(AppendReader::new(append, wanted, access)) as Source);
        }
        let plain = plain_outputs(child.plan()).and_then(|outputs| open_columns(child, &outputs, wanted, access));
        plain.or_else(|| open_computed(child, wanted, access))
    }
}

/// A source of columns and constants, which stand for the child's target list.
///
/// # Safety
/// As for [`open`].
unsafe fn open_columns<'e>(
    child: Pg<'e, PlanState>,
    outputs: &[Pg<'e, Node>],
    wanted: &[Wanted],
    access: Access,
) -> Option<Source<'e>> {
    // SAFETY: the caller vouches for it, and the columns of a node that filters nothing are those of its child.
    unsafe {
        if let Some(node) = child.cast() {
            return (access.open_own)(node, outputs, wanted, access.is_drained);
        }
        if let Some(scan) = child.cast().filter(|_| settings::ENABLE_PAGE_READER.get()) {
            let heap = HeapReader::new(scan, outputs, wanted)?;
            return (access.read_ahead != ReadAhead::Never || !heap.can_fail).then(|| Box::new(heap) as Source);
        }
        unfiltered_child(child.plan())?;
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

/// A source that computes the child's target list on batches. An expression is computed even if nobody wants it,
/// since that could fail.
///
/// # Safety
/// As for [`open`].
unsafe fn open_computed<'e>(child: Pg<'e, PlanState>, wanted: &[Wanted], access: Access) -> Option<Source<'e>> {
    let (plan, estate) = (child.plan(), child.state());
    let outputs = Vec::from_iter(plan.targetlist().iter().map(|entry| entry.expr()));
    let is_computed = |output: &Pg<Node>| !output.without_relabel().is::<Var>();
    let is_candidate =
        (child.is::<SeqScanState>() || child.is::<CustomScanState>() || unfiltered_child(plan).is_some())
            && access.read_ahead == ReadAhead::Freely
            && outputs.iter().any(is_computed)
            && subplans_in(plan.targetlist()).is_empty()
            && !has_side_effects(plan.targetlist())
            && !reads_record(plan);
    let unwanted = (0..outputs.len())
        .filter(|&index| is_computed(&outputs[index]) && wanted.iter().all(|column| column.source != index));
    let exprs = wanted.iter().map(|column| column.source).chain(unwanted).map(|index| (outputs[index], Form::Datums));
    let keys = Vec::from_iter((0..wanted.len()).filter(|&index| wanted[index].is_key));
    // SAFETY: the expressions are the child's, and read only the columns that are opened in their place.
    unsafe {
        let projection = is_candidate.then(|| Projection::detached(estate, &Vec::from_iter(exprs)))?;
        let open = |inputs: &[Wanted], vars: &[Pg<'e, Var>]| {
            open_columns(child, &Vec::from_iter(vars.iter().map(|var| var.node())), inputs, access)
        };
        Some(Box::new(Computed::new(Computer::new(estate, projection, |input, _| input, &keys, open)?, wanted)))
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
