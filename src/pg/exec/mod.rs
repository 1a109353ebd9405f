//! The CustomScan callbacks, written once for all operators.

mod aggregate;
mod arithmetic;
mod calls;
mod columns;
mod compare;
mod constants;
mod datum;
mod deform;
mod emit;
mod explain;
mod files;
mod heap;
mod host;
mod inputs;
mod keys;
mod memory;
mod numeric;
#[cfg_attr(not(target_os = "linux"), path = "pages_elsewhere.rs")]
mod pages;
mod reader;
mod recheck;
mod shared;
mod slabs;
mod state;

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use pgrx::pg_sys::{self, CustomExecMethods, CustomScan, CustomScanState, EState, ParallelContext, TupleTableSlot};

use super::Static;
use super::error::entry;
use super::node::{Pg, append, items};
use crate::pg::sys;
use state::State;

#[repr(C)]
struct ScanState {
    base: CustomScanState,
    /// EXPLAIN takes the node's name from these, so each node has a copy.
    methods: CustomExecMethods,
    /// Dropped with the query's memory context, since End is not called after an error.
    state: *mut State,
    on_delete: pg_sys::MemoryContextCallback,
}

static EXEC_METHODS: Static<CustomExecMethods> = Static(CustomExecMethods {
    CustomName: std::ptr::null(),
    BeginCustomScan: Some(begin),
    ExecCustomScan: Some(exec),
    EndCustomScan: Some(end),
    ReScanCustomScan: Some(rescan),
    MarkPosCustomScan: None,
    RestrPosCustomScan: None,
    EstimateDSMCustomScan: Some(estimate_dsm),
    InitializeDSMCustomScan: Some(initialize_dsm),
    ReInitializeDSMCustomScan: Some(reinitialize_dsm),
    InitializeWorkerCustomScan: Some(initialize_worker),
    ShutdownCustomScan: Some(shut_down),
    ExplainCustomScan: Some(explain),
});

/// For callbacks after `begin`.
#[inline(always)]
fn state(node: *mut CustomScanState) -> Pg<State> {
    Pg::of(Pg::of(node).view::<ScanState>().state)
}

pub unsafe extern "C-unwind" fn create_state(scan: *mut CustomScan) -> *mut pg_sys::Node {
    // SAFETY: PostgreSQL lets a provider embed its state node in a larger structure.
    entry(|| unsafe {
        let mut node = Pg::of(sys::palloc0(size_of::<ScanState>()).cast::<ScanState>());
        node.base.ss.ps.type_ = pg_sys::NodeTag::T_CustomScanState;
        node.methods = CustomExecMethods { CustomName: (*(*scan).methods).CustomName, ..EXEC_METHODS.0 };
        node.base.methods = &raw const node.methods;
        node.node()
    })
}

unsafe extern "C-unwind" fn begin(node: *mut CustomScanState, estate: *mut EState, flags: c_int) {
    entry(|| {
        let mut node = Pg::of(node).view::<ScanState>();
        let expects_rescans = flags & pg_sys::EXEC_FLAG_REWIND as c_int != 0;
        let flags =
            flags & !((pg_sys::EXEC_FLAG_REWIND | pg_sys::EXEC_FLAG_BACKWARD | pg_sys::EXEC_FLAG_MARK) as c_int);
        for plan in items::<pg_sys::Plan>(Pg::of(node.base.ss.ps.plan).view::<CustomScan>().custom_plans) {
            // SAFETY: the plan is our child.
            let child = unsafe { sys::ExecInitNode(plan.raw(), estate, flags) };
            node.base.custom_ps = append(node.base.custom_ps, child);
        }
        node.state = Box::into_raw(Box::new(State::new(node.view(), expects_rescans)));
        node.on_delete =
            pg_sys::MemoryContextCallback { func: Some(drop_state), arg: node.state.cast(), next: null_mut() };
        // SAFETY: the callback is part of the node, which is in that context.
        unsafe { sys::MemoryContextRegisterResetCallback(Pg::of(estate).es_query_cxt, &raw mut node.on_delete) };
    });
}

unsafe extern "C-unwind" fn drop_state(state: *mut c_void) {
    // SAFETY: `begin` made the box, and this is called once.
    entry(|| drop(unsafe { Box::from_raw(state.cast::<State>()) }));
}

unsafe extern "C-unwind" fn exec(node: *mut CustomScanState) -> *mut TupleTableSlot {
    #[inline(never)]
    fn next_with_guard(mut state: Pg<State>) -> *mut TupleTableSlot {
        entry(|| state.next().map_or(null_mut(), Pg::raw))
    }
    let mut state = state(node);
    state.emitter.next_ready().map_or_else(|| next_with_guard(state), Pg::raw)
}

unsafe extern "C-unwind" fn end(node: *mut CustomScanState) {
    entry(|| {
        state(node).shut_down();
        state(node).end_run();
        // SAFETY: the children are ours.
        items::<pg_sys::PlanState>(Pg::of(node).custom_ps).for_each(|child| unsafe { sys::ExecEndNode(child.raw()) });
    });
}

unsafe extern "C-unwind" fn rescan(node: *mut CustomScanState) {
    entry(|| state(node).rescan());
}

fn seats(context: *mut ParallelContext) -> usize {
    Pg::of(context).nworkers as usize + 1
}

unsafe extern "C-unwind" fn estimate_dsm(node: *mut CustomScanState, context: *mut ParallelContext) -> usize {
    entry(|| state(node).shared_size(seats(context)))
}

unsafe extern "C-unwind" fn initialize_dsm(
    node: *mut CustomScanState,
    context: *mut ParallelContext,
    memory: *mut c_void,
) {
    // With no segment there are no workers, and the node runs in private memory.
    if !Pg::of(context).seg.is_null() {
        // SAFETY: the memory has the size that we estimated. The number of workers can only have fallen.
        entry(|| unsafe { state(node).lead(memory.cast(), Pg::of(context), seats(context)) });
    }
}

unsafe extern "C-unwind" fn reinitialize_dsm(node: *mut CustomScanState, _: *mut ParallelContext, _: *mut c_void) {
    entry(|| state(node).reset_shared());
}

unsafe extern "C-unwind" fn initialize_worker(
    node: *mut CustomScanState,
    _: *mut pg_sys::shm_toc,
    memory: *mut c_void,
) {
    // SAFETY: the leader initialised this memory.
    entry(|| unsafe { state(node).follow(memory.cast()) });
}

unsafe extern "C-unwind" fn shut_down(node: *mut CustomScanState) {
    entry(|| state(node).shut_down());
}

unsafe extern "C-unwind" fn explain(
    node: *mut CustomScanState,
    ancestors: *mut pg_sys::List,
    state_of_explain: *mut pg_sys::ExplainState,
) {
    entry(|| explain::explain(&mut state(node), ancestors, Pg::of(state_of_explain)));
}

/// Whether a node could apply its filter and compute these aggregates of its scan tuple on whole columns.
pub fn can_aggregate(scan: Pg<CustomScan>, calls: &[Pg<pg_sys::Aggref>]) -> bool {
    items(scan.scan.plan.qual).all(|clause| compare::Condition::recognise(clause, &mut columns::scan_column).is_some())
        && calls.iter().all(|&call| aggregate::Aggregate::recognise(call, &mut columns::scan_column).is_some())
}

#[cfg(any(test, feature = "pg_test"))]
pub fn numeric_key(stored: &[u8]) -> Vec<u8> {
    numeric::key(stored, &mut [0; numeric::SHORT_KEY], &mut datum::Arena::default()).to_vec()
}
