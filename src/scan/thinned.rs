//! The rows that runtime filters remove from a Seq Scan, as EXPLAIN ANALYZE shows them.
//!
//! They are counted in a field of the scan's instrumentation that it does not use, and that is summed over workers.
//! EXPLAIN shows removed rows only for a node with a filter, so the scan gets one just before it is printed.

use pgrx::pg_sys::{self, AppendState, CustomScanState, PlanState, SeqScan, SeqScanState, SubqueryScanState};

use crate::pg::executor::in_context;
use crate::pg::{List, Pg, make, sys};

pub(super) fn count(scan: Pg<SeqScanState>, rows: usize) {
    if let Some(instrument) = scan.instrument() {
        // SAFETY: any count is harmless.
        unsafe { (*instrument.raw()).ntuples2 += rows as f64 }
    }
}

/// For each scan below the node, which EXPLAIN is about to print.
pub fn show(top: Pg<PlanState>) {
    let mut pending = vec![top];
    while let Some(node) = pending.pop() {
        pending.extend(node.lefttree().into_iter().chain(node.righttree()));
        pending.extend(node.cast::<CustomScanState>().into_iter().flat_map(|scan| scan.custom_ps().iter()));
        pending.extend(node.cast::<AppendState>().into_iter().flat_map(|append| append.children()));
        pending.extend(node.cast::<SubqueryScanState>().map(|scan| scan.subplan()));
        let Some(counts) = node.instrument().filter(|counts| node.is::<SeqScanState>() && counts.ntuples2() > 0.0)
        else {
            continue;
        };
        // SAFETY: the scan's qual is already compiled, so that of its plan is only printed. The plan may be cached, and so is copied.
        unsafe {
            in_context(node.state().es_query_cxt(), || {
                let (copy, name) = (make::<SeqScan>(), sys::pstrdup(c"winnow runtime filter".as_ptr()));
                *copy.raw() = *node.plan().to::<SeqScan>().raw();
                let label = sys::makeConst(pg_sys::UNKNOWNOID, -1, pg_sys::InvalidOid, -2, name.into(), false, false);
                set!(**copy, qual: List::from_iter(copy.qual().iter().chain([label.node()])).raw());
                set!(node, plan: (**copy).raw());
            });
            set!(counts, nfiltered1: counts.nfiltered1() + counts.ntuples2(), ntuples2: 0.0);
        }
    }
}
