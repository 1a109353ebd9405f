//! A node that runs a statement of its own, and stores its rows for the scans of a named tuplestore.
//!
//! Each is an InitPlan of a one-time filter at the plan's top. So all have run before the first row comes, as Citus's own
//! subqueries have: later, the rows' receiver may hold the connections, and the client may have changed the shards.

use std::ffi::{CStr, c_int};
use std::ptr::null_mut;

use pgrx::pg_sys::{self, CustomScanState, NamedTuplestoreScan, PlanState, PlannedStmt, QueryDesc, Tuplestorestate};
use winnow_engine::rows::Column;

use super::edit::Editor;
use crate::analysis::tree;
use crate::node::explain::Printer;
use crate::node::plan::{entries, new_node, spec_of};
use crate::node::statistics::{self, Counts};
use crate::node::{Execution, Started};
use crate::pg::executor::storing_receiver;
use crate::pg::{Pg, compat, globals, sys};
use crate::rewrite::fetched;
use crate::runtime::Shared;

/// Adds a node for each input. The statement takes over the locks, checks and dependencies of `whole`, which is the other
/// planner's plan for all of it. `None` if a subplan reads an input, since the executor begins that before our nodes.
pub fn attach<'a>(
    name: &CStr,
    statement: Pg<'a, PlannedStmt>,
    inputs: &[Pg<'a, PlannedStmt>],
    whole: Pg<'a, PlannedStmt>,
) -> Option<()> {
    (!tree::plans_under(statement.subplans().entries().flatten()).into_iter().any(Pg::is::<NamedTuplestoreScan>))
        .then_some(())?;
    let mut editor = Editor::new(statement);
    // SAFETY: the node returns no row, and reads no parameter of the executor's.
    unsafe {
        let nodes = inputs.iter().enumerate().map(|(number, &input)| {
            let node = new_node(name, &number, &[]);
            set!(node, custom_private: node.custom_private().append(input.node()).raw());
            set!(**node, plan_node_id: editor.new_id(), targetlist: entries([sys::makeBoolConst(true, false)].into_iter()).raw());
            **node
        });
        let nodes = Vec::from_iter(nodes);
        editor.skip_if_any(statement.top_slot(), nodes);
    }
    editor.finish();
    compat::adopt_tables(statement, whole);
    Some(())
}

pub struct Fetch<'e> {
    node: Pg<'e, CustomScanState>,
    /// `None` once it has ended.
    query: Option<Pg<'e, QueryDesc>>,
    store: *mut Tuplestorestate,
}

impl<'e> Fetch<'e> {
    pub fn new(node: &Started<'e>) -> Self {
        let (number, estate): (usize, _) = (spec_of(node.scan()), node.state().state().raw());
        let input = node.scan().custom_private().get(1).expect("an input").to::<PlannedStmt>();
        // SAFETY: the statement runs within ours, with its snapshot, parameters and memory. Ours reads no other named tuplestore.
        unsafe {
            let store = sys::tuplestore_begin_heap(false, false, globals::work_mem());
            let mut this = Self { node: node.state(), query: None, store };
            let pg_sys::EState { es_sourceText, es_param_list_info, es_instrument, es_query_cxt, .. } = *estate;
            let receiver = storing_receiver(store, es_query_cxt);
            let query = this.with_snapshot(|| {
                let (plan, snapshot) = (input.raw(), sys::GetActiveSnapshot());
                let query = sys::CreateQueryDesc(
                    plan,
                    es_sourceText,
                    snapshot,
                    null_mut(),
                    receiver,
                    es_param_list_info,
                    null_mut(),
                    es_instrument,
                );
                sys::ExecutorStart(query, this.explain_only());
                query
            });
            if number == 0 {
                (*estate).es_queryEnv = sys::create_queryEnv();
            }
            let named = sys::palloc0(size_of::<pg_sys::EphemeralNamedRelationData>())
                .cast::<pg_sys::EphemeralNamedRelationData>();
            ((*named).md.name, (*named).md.tupdesc) =
                (sys::pstrdup(fetched::name_of(number).as_ptr()), sys::CreateTupleDescCopy((*query).tupDesc));
            (*named).reldata = store.cast();
            sys::register_ENR((*estate).es_queryEnv, named);
            this.query = Some(Pg::new(query));
            this
        }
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

// SAFETY: it makes no batches.
unsafe impl<'e> Execution<'e> for Fetch<'e> {
    fn passes_slots(&self) -> bool {
        true
    }

    fn choose_child(&mut self) -> Option<Pg<'e, PlanState>> {
        let query = self.query?;
        // SAFETY: the statement has been started, and an InitPlan with no parameters runs once.
        self.with_snapshot(|| unsafe { compat::run_to_end(query) });
        statistics::add(self.node, Counts { executions: 1, rows: query.estate().es_processed(), ..Counts::default() });
        None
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
        // SAFETY: the statement has been started, and the executor ends subplans after the scans of their rows.
        unsafe {
            if self.explain_only() == 0 {
                sys::ExecutorFinish(query.raw());
            }
            sys::ExecutorEnd(query.raw());
            sys::FreeQueryDesc(query.raw());
            sys::tuplestore_end(self.store);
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
