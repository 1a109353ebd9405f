//! The functions that the executor calls on a CustomScan.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use pgrx::pg_sys::{self, CustomExecMethods, CustomScan, CustomScanState, EState, ParallelContext, TupleTableSlot};

use super::explain::Printer;
use super::state::State;
use crate::pg::error::entry;
use crate::pg::{Handle, List, Pg, Static, sys};
use crate::runtime::Shared;

#[repr(C)]
struct ScanState {
    base: CustomScanState,
    /// EXPLAIN takes the node's name from these, so each node has a copy.
    methods: CustomExecMethods,
    /// A `State`. It is dropped with the query's memory context, since End is not called after an error.
    state: *mut c_void,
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

/// # Safety
/// The node must be ours and have begun. No other reference to its state may be live, as none is while the executor
/// or the node's parent calls it.
#[inline(always)]
pub(super) unsafe fn state<'s, 'e>(node: *mut CustomScanState) -> &'s mut State<'e> {
    // SAFETY: the caller vouches for it.
    unsafe { &mut *(*node.cast::<ScanState>()).state.cast() }
}

/// Defines callbacks whose bodies run under [`entry`].
macro_rules! callbacks {
    ($($visibility:vis fn $name:ident($($argument:tt: $kind:ty),*) $(-> $result:ty)? $body:block)*) => {$(
        /// # Safety
        /// Only the server may call it, as the method that it is registered as.
        $visibility unsafe extern "C-unwind" fn $name($($argument: $kind),*) $(-> $result)? {
            // SAFETY: the server passes one of our nodes, and keeps to the order of the methods.
            unsafe { entry(|| $body) }
        }
    )*};
}

callbacks! {
    pub(super) fn create_state(scan: *mut CustomScan) -> *mut pg_sys::Node {
        let node = sys::palloc0(size_of::<ScanState>()).cast::<ScanState>();
        (*node).base.ss.ps.type_ = pg_sys::NodeTag::T_CustomScanState;
        (*node).methods = CustomExecMethods { CustomName: (*(*scan).methods).CustomName, ..EXEC_METHODS.0 };
        (*node).base.methods = &raw const (*node).methods;
        node.cast()
    }

    fn begin(node: *mut CustomScanState, estate: *mut EState, flags: c_int) {
        let (own, node, estate) = (node.cast::<ScanState>(), Pg::new(node), Pg::new(estate));
        let expects_rescans = flags & pg_sys::EXEC_FLAG_REWIND as c_int != 0;
        let flags = flags & !((pg_sys::EXEC_FLAG_REWIND | pg_sys::EXEC_FLAG_BACKWARD | pg_sys::EXEC_FLAG_MARK) as c_int);
        let plans = node.plan().lefttree().into_iter().chain(node.plan().to::<CustomScan>().custom_plans().iter());
        let mut children = plans.map(|plan| sys::ExecInitNode(plan, estate, flags));
        // Extensions such as pg_qualstats follow only these two.
        set!(**node, lefttree: children.next().raw(), righttree: children.next().raw());
        set!(node, custom_ps: List::from_iter(children).raw());
        // TimescaleDB's ChunkAppend starts with changed parameters. The executor refuses that in an uncorrelated InitPlan
        // of another ChunkAppend. Stock's plan may have hung the InitPlan on a Sort, where ours has none.
        for subplan in estate.es_subplanstates().entries().flatten() {
            if subplan.awaits_rescan() && subplan.plan().extParam().is_empty() {
                set!(subplan, chgParam: null_mut());
            }
        }
        (*own).state = Box::into_raw(Box::new(State::new(node, expects_rescans))).cast();
        (*own).on_delete = pg_sys::MemoryContextCallback { func: Some(drop_state), arg: (*own).state, next: null_mut() };
        sys::MemoryContextRegisterResetCallback(estate.es_query_cxt(), &raw mut (*own).on_delete);
    }

    fn drop_state(state: *mut c_void) {
        drop(Box::from_raw(state.cast::<State>()));
    }

    fn next_row(node: *mut CustomScanState) -> *mut TupleTableSlot {
        state(node).next_row().raw()
    }

    fn end(node: *mut CustomScanState) {
        state(node).end();
        Pg::new(node).children().for_each(|child| sys::ExecEndNode(child));
    }

    fn rescan(node: *mut CustomScanState) {
        state(node).rescan();
    }

    fn estimate_dsm(node: *mut CustomScanState, query: *mut ParallelContext) -> usize {
        Shared::size(state(node).shared_words(Pg::new(query)))
    }

    fn initialize_dsm(node: *mut CustomScanState, query: *mut ParallelContext, memory: *mut c_void) {
        // With no segment there are no workers, and the node runs in private memory.
        // Otherwise the estimate still holds, since the number of workers can only have fallen.
        if !(*query).seg.is_null() {
            state(node).lead(memory.cast(), Pg::new(query));
        }
    }

    fn reinitialize_dsm(node: *mut CustomScanState, _: *mut ParallelContext, _: *mut c_void) {
        state(node).reset_shared();
    }

    fn initialize_worker(node: *mut CustomScanState, _: *mut pg_sys::shm_toc, memory: *mut c_void) {
        state(node).follow(memory.cast());
    }

    fn shut_down(node: *mut CustomScanState) {
        state(node).shut_down();
    }

    fn explain(node: *mut CustomScanState, ancestors: *mut pg_sys::List, explain: *mut pg_sys::ExplainState) {
        state(node).explain(&Printer { state: Pg::new(explain), plan: Pg::new(node).plan(), ancestors: List::new(ancestors) });
    }
}

/// Most rows are at hand, and are returned without the cost of [`entry`].
///
/// # Safety
/// Only the server may call it, as `ExecCustomScan`.
unsafe extern "C-unwind" fn exec(node: *mut CustomScanState) -> *mut TupleTableSlot {
    /// # Safety
    /// As for `exec`.
    #[inline(never)]
    unsafe fn slowly(node: *mut CustomScanState) -> *mut TupleTableSlot {
        // SAFETY: the caller vouches for it.
        unsafe { next_row(node) }
    }
    // SAFETY: the server passes one of our nodes, and this frame holds nothing with a destructor.
    unsafe {
        match state(node).delegate.map(Pg::raw).and_then(|child| Some(((*child).ExecProcNode?, child))) {
            Some((next, child)) => next(child),
            None => state(node).ready_row().map_or_else(|| slowly(node), Pg::raw),
        }
    }
}
