//! A node that runs a statement of its own, and returns its rows.

use std::ffi::{CStr, c_int};
use std::ptr::null_mut;

use pgrx::pg_sys::{
    self, CustomScan, CustomScanState, NamedTuplestoreScan, PlanState, PlannedStmt, QueryDesc, SubqueryScan,
};
use winnow_engine::rows::Column;

use super::edit::Editor;
use crate::analysis::tree;
use crate::node::explain::Printer;
use crate::node::plan::{entries, reference};
use crate::node::statistics::{self, Counts};
use crate::node::{Execution, Started};
use crate::pg::{List, Pg, Tree, compat, make, sys};
use crate::rewrite::fetched;
use crate::runtime::Shared;

/// Replaces each scan that stands for one of the inputs. The statement takes over the locks, checks and dependencies
/// of `whole`, which is the other planner's plan for all of it.
pub fn attach<'a>(
    name: &CStr,
    statement: Pg<'a, PlannedStmt>,
    inputs: &[Pg<'a, PlannedStmt>],
    whole: Pg<'a, PlannedStmt>,
) {
    let mut editor = Editor::new(statement);
    let children = tree::plans(statement).into_iter().flat_map(tree::child_slots);
    for place in children.chain(statement.subplans().slots()).chain([statement.top_slot()]) {
        let Some(scan) = place.get().and_then(Pg::cast::<NamedTuplestoreScan>) else { continue };
        let Some(input) = fetched::number_of(scan.enrname()).map(|number| inputs[number].deep_copy()) else { continue };
        // SAFETY: the input has the tuplestore's columns, and a Subquery Scan reads its child as that scan would the tuplestore.
        unsafe {
            let outputs = input.planTree().targetlist().iter().filter(|output| !output.resjunk());
            let columns = Vec::from_iter(
                outputs.map(|output| sys::makeVarFromTargetEntry(scan.scanrelid() as c_int, output).node()),
            );
            let above = make::<SubqueryScan>();
            (*above.raw()).scan = *(*scan).raw();
            set!(**above, type_: pg_sys::NodeTag::T_SubqueryScan, initPlan: null_mut());
            let node = editor.node((name, &()), **scan, &[], columns.iter().copied(), &[]);
            set!(**above, initPlan: std::ptr::replace(&raw mut (*(**node).raw()).initPlan, null_mut()));
            set!(**node, targetlist: entries(columns.iter().enumerate().map(|(position, &column)| reference(position, column))).raw());
            set!(node, custom_private: List::from_iter([input]).raw());
            set!(above, subplan: (**node).raw());
            place.set(above);
        }
    }
    compat::adopt_tables(statement, whole);
}

pub struct Fetch<'e> {
    node: Pg<'e, CustomScanState>,
    /// `None` once it has ended.
    query: Option<Pg<'e, QueryDesc>>,
    has_run: bool,
}

impl<'e> Fetch<'e> {
    pub fn new(node: &Started<'e>) -> Self {
        let mut this = Self { node: node.state(), query: None, has_run: false };
        let (estate, input) = (this.node.state().raw(), input_of(node.scan()));
        // SAFETY: the statement runs within ours, with its snapshot, parameters and memory.
        this.query = Some(this.with_snapshot(|| unsafe {
            let pg_sys::EState { es_sourceText, es_param_list_info, es_instrument, .. } = *estate;
            let (snapshot, nobody) = (sys::GetActiveSnapshot(), pg_sys::None_Receiver);
            let query = sys::CreateQueryDesc(
                input.raw(),
                es_sourceText,
                snapshot,
                null_mut(),
                nobody,
                es_param_list_info,
                null_mut(),
                es_instrument,
            );
            sys::ExecutorStart(query, this.explain_only());
            Pg::new(query)
        }));
        this
    }

    fn explain_only(&self) -> c_int {
        self.node.state().es_top_eflags() & pg_sys::EXEC_FLAG_EXPLAIN_ONLY as c_int
    }

    fn with_snapshot<T>(&self, work: impl FnOnce() -> T) -> T {
        // SAFETY: the snapshot is registered. After an error, the rollback pops it.
        unsafe {
            sys::PushActiveSnapshot(self.node.state().es_snapshot().expect("a snapshot").raw());
            let result = work();
            sys::PopActiveSnapshot();
            result
        }
    }
}

fn input_of(scan: Pg<CustomScan>) -> Pg<PlannedStmt> {
    scan.custom_private().first().tree().expect("an input").to()
}

// SAFETY: it makes no batches.
unsafe impl<'e> Execution<'e> for Fetch<'e> {
    fn passes_slots(&self) -> bool {
        true
    }

    fn choose_child(&mut self) -> Option<Pg<'e, PlanState>> {
        let query = self.query?;
        statistics::add(self.node, Counts { executions: 1, ..Counts::default() });
        // SAFETY: the statement has been started. A run that does not move lets the executor's hooks prepare it, and
        // Citus then runs its own subqueries.
        unsafe {
            match std::mem::replace(&mut self.has_run, true) {
                true => sys::ExecReScan(query.planstate()),
                false => self.with_snapshot(|| compat::run(query, pg_sys::ScanDirection::NoMovementScanDirection)),
            }
        }
        Some(query.planstate())
    }

    fn advance(&mut self) -> Option<usize> {
        unreachable!("a fetch passes slots")
    }

    fn column(&self, _index: usize) -> &Column {
        unreachable!("a fetch passes slots")
    }

    fn finish(&mut self, _expects_rescan: bool) {}

    fn rescan(&mut self) {}

    fn end_run(&mut self) {
        let Some(query) = self.query.take() else { return };
        // SAFETY: the statement has been started, and none of its rows is read any more.
        unsafe {
            if self.explain_only() == 0 {
                sys::ExecutorFinish(query.raw());
            }
            sys::ExecutorEnd(query.raw());
            sys::FreeQueryDesc(query.raw());
        }
    }

    fn shared_words(&self, _participants: usize) -> usize {
        unreachable!("a fetch is not parallel")
    }

    unsafe fn share(&mut self, _shared: Shared<'e>) {}

    fn unshare(&mut self) {}

    fn explain(&mut self, _printer: &Printer) {}

    fn explain_statement(&self, printer: &Printer) {
        self.query.into_iter().for_each(|query| printer.statement(query));
    }
}
