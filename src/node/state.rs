//! One node's state over its life: set up once, then run any number of times.

use pgrx::pg_sys::{CustomScan, CustomScanState, Node, ParallelContext, PlanState, TupleTableSlot};

use super::emit::{Emitter, returned_columns};
use super::explain::Printer;
use super::{Execution, Operator, Started, callbacks, registry};
use crate::pg::error::guard;
use crate::pg::executor::next_row;
use crate::pg::{Pg, sys};
use crate::runtime::{Limits, Shared};
use crate::scan::filters::{Filter, renamed};
use crate::scan::{BatchSource, Sink, Source, Wanted, thinned};

pub struct State<'e> {
    node: Pg<'e, CustomScanState>,
    operator: &'static dyn Operator,
    /// It points into the execution's batch, so it is cleared before any call that could change that.
    emitter: Emitter<'e>,
    execution: Box<dyn Execution<'e> + 'e>,
    limits: Limits,
    /// Present while the node is part of a running parallel query.
    shared: Option<Shared<'e>>,
    /// There are no more rows before the next rescan.
    is_finished: bool,
    /// A SubPlan and a nested loop rescan their input even before its first run, so in most cases this is known in time.
    expects_rescans: bool,
    /// Of the children after the second.
    children_have_params: bool,
    /// The child whose slots it returns in this scan.
    pub delegate: Option<Pg<'e, PlanState>>,
}

impl<'e> State<'e> {
    /// The node's children must have been initialised.
    pub fn new(node: Pg<'e, CustomScanState>, expects_rescans: bool) -> Self {
        let scan = node.plan().to::<CustomScan>();
        let operator = registry::type_of(scan).expect("our node").operator;
        let started = Started { state: node, returned: returned_columns(scan), limits: Limits::current() };
        let execution = operator.begin(&started);
        if execution.passes_slots() {
            // SAFETY: as for an Append, the parent then expects any kind of slot.
            unsafe { set!(**node, resultopsset: true, resultopsfixed: false) };
        }
        Self {
            node,
            operator,
            execution,
            delegate: None,
            emitter: Emitter::new(**node, &started.returned),
            limits: started.limits,
            shared: None,
            is_finished: false,
            children_have_params: node.custom_ps().iter().any(|child| !child.plan().allParam().is_null()),
            expects_rescans: expects_rescans || node.state().es_epq_active().is_some(),
        }
    }

    fn execution(&mut self) -> &mut dyn Execution<'e> {
        self.emitter.clear();
        &mut *self.execution
    }

    /// Loads the emitter with more rows. False at the end.
    fn advance(&mut self, filters: &mut [Filter]) -> bool {
        if self.is_finished {
            return false;
        }
        let Some(len) = self.execution().advance_filtered(filters) else {
            let may_run_again = self.expects_rescans && !self.node.plan().parallel_aware();
            self.execution().finish(may_run_again);
            if !may_run_again {
                self.emitter.free_buffers();
                self.is_finished = true;
            }
            return false;
        };
        // SAFETY: `Execution` vouches for the columns, and `execution` clears the emitter before they can change.
        unsafe { self.emitter.load(&|index| self.execution.column(index), len) };
        true
    }

    /// The next row, if it is at hand and returning it can neither fail nor allocate.
    #[inline(always)]
    pub fn ready_row(&mut self) -> Option<Pg<'e, TupleTableSlot>> {
        self.emitter.ready_row()
    }

    pub fn next_row(&mut self) -> Option<Pg<'e, TupleTableSlot>> {
        if self.execution.passes_slots() {
            self.delegate = (!std::mem::replace(&mut self.is_finished, true)).then(|| self.execution.choose_child())?;
            // SAFETY: the child is ours.
            return self.delegate.and_then(|child| guard(|guard| unsafe { next_row(guard, child) }));
        }
        loop {
            let slot = self.emitter.ready_row().or_else(|| self.emitter.next_row());
            if slot.is_some() || !self.advance(&mut []) {
                return slot;
            }
        }
    }

    pub fn rescan(&mut self) {
        if self.node.awaits_rescan() && self.children_have_params {
            // SAFETY: `ExecReScan` does this only for the first two.
            self.node.custom_ps().iter().for_each(|child| unsafe {
                sys::UpdateChangedParamSet(child.raw(), (*self.node.raw()).ss.ps.chgParam);
            });
        }
        (self.is_finished, self.expects_rescans, self.delegate) = (false, true, None);
        self.execution().rescan();
    }

    pub fn shared_words(&self, query: Pg<ParallelContext>) -> usize {
        self.execution.shared_words(Shared::participants_of(query))
    }

    /// # Safety
    /// As for [`Shared::create`], with the size that `shared_words` gives.
    pub unsafe fn lead(&mut self, memory: *mut u8, query: Pg<'e, ParallelContext>) {
        self.execution().end_run();
        // SAFETY: the caller vouches for it, and `shut_down` drops every copy.
        unsafe { self.share(Shared::create(memory, query, self.node.state(), self.shared_words(query), self.limits)) }
    }

    /// # Safety
    /// `memory` must be what the leader gave to `lead`.
    pub unsafe fn follow(&mut self, memory: *mut u8) {
        // SAFETY: the caller vouches for it, and `shut_down` drops every copy.
        unsafe { self.share(Shared::attach(memory, self.node.state())) }
    }

    /// # Safety
    /// As for [`Execution::share`].
    unsafe fn share(&mut self, shared: Shared<'e>) {
        self.shared = Some(shared);
        // SAFETY: the caller vouches for it.
        unsafe { self.execution().share(shared) }
    }

    /// # Safety
    /// This must be the leader, between two scans, when all workers have finished.
    pub unsafe fn reset_shared(&mut self) {
        self.execution().unshare();
        if let Some(shared) = self.shared {
            // SAFETY: the workers are gone, and our own run has ended.
            unsafe {
                shared.reset();
                self.share(shared);
            }
        }
    }

    /// Lets go of shared memory, which is about to be unmapped.
    /// A private run goes on, because a cursor gets this call after every FETCH.
    pub fn shut_down(&mut self) {
        if self.shared.take().is_some() {
            self.execution().unshare();
            (self.is_finished, self.delegate) = (true, None);
        }
    }

    pub fn end(&mut self) {
        self.shut_down();
        self.execution().end_run();
    }

    pub fn explain(&mut self, printer: &Printer<'e>) {
        let scan = self.node.plan().to();
        self.operator.explain(scan, printer);
        // Readers of the structured formats may expect this field.
        printer.count(c"Partial Aggregates", 0);
        if printer.state.analyze() {
            self.execution.explain(printer);
            thinned::show(**self.node);
        }
        self.execution.explain_statement(printer);
    }
}

/// One of our nodes as the child of another, to which it hands whole batches.
struct OwnNode<'e> {
    node: Pg<'e, CustomScanState>,
    /// Each source is an index among the returned columns.
    wanted: Vec<Wanted>,
}

/// `None` unless the node is ours and filters whole batches, and the outputs are columns of its scan tuple.
///
/// # Safety
/// As for [`scan::open`](crate::scan::open), where the outputs stand for the node's target list.
pub unsafe fn open_own<'e>(
    node: Pg<'e, CustomScanState>,
    outputs: &[Pg<'e, Node>],
    wanted: &[Wanted],
    is_drained: bool,
) -> Option<Source<'e>> {
    registry::type_of(node.plan().to())?;
    // SAFETY: the node is ours, and the caller is its parent.
    let state = unsafe { callbacks::state(node.raw()) };
    if state.execution.passes_slots() {
        return None;
    }
    if is_drained {
        state.emitter.expect_draining();
    }
    let source_of = |column: &Wanted| state.emitter.source_of(outputs[column.source].without_relabel().cast()?);
    let wanted = wanted.iter().map(|column| Some(Wanted { source: source_of(column)?, ..*column }));
    let wanted: Vec<_> = wanted.collect::<Option<_>>().filter(|_| state.emitter.filters_batches())?;
    for index in state.emitter.untested().filter(|&index| wanted.iter().all(|column| column.source != index)) {
        state.execution.do_without(index);
    }
    if is_drained {
        state.execution().expect_draining();
    }
    Some(Box::new(OwnNode { node, wanted }))
}

// SAFETY: the values are those of the node's target list, which `wanted` describes. They last until it advances.
unsafe impl BatchSource for OwnNode<'_> {
    fn next_batch(&mut self, sink: &mut Sink) -> bool {
        sys::check_stack_depth();
        // SAFETY: the node is ours, and only its parent has this source.
        let state = unsafe { callbacks::state(self.node.raw()) };
        while sink.room() > 0 {
            if state.emitter.has_rows() {
                // SAFETY: `open_own` has checked the emitter, and its caller vouches for `wanted`.
                unsafe { state.emitter.hand_over(&self.wanted, sink) };
            } else if sink.is_eager && sink.batch.len > 0 {
                break;
            } else {
                // What a policy or a barrier hides may be decided by this node.
                let wanted =
                    |target| self.wanted.iter().find(|column| column.target == target && !sink.has_hidden_rows);
                let mut filters = renamed(&mut sink.filters, |target| Some(wanted(target)?.source));
                if !state.advance(&mut filters) {
                    return false;
                }
            }
        }
        true
    }
}
