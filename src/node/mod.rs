//! CustomPath and CustomScan, written once for all operators.
//!
//! An [`Operator`] offers paths, and gives each of its plan nodes an [`Execution`]. That makes batches of the node's
//! scan tuple. This module filters and projects them, and hands them to the parent.

mod callbacks;
mod emit;
pub mod explain;
pub mod path;
pub mod plan;
pub mod registry;
mod state;
pub mod statements;
pub mod statistics;
pub mod stock_paths;

use std::ffi::CStr;

use pgrx::pg_sys::{CustomScan, CustomScanState, PlanState};
use winnow_engine::rows::Column;

use crate::analysis::sites::Sites;
use crate::pg::{PathSite, Pg};
use crate::runtime::{Limits, Shared};
use crate::scan::filters::Filter;
use explain::Printer;
use path::Offers;
use plan::NewPlan;
pub use state::open_own;

pub trait Operator: Sync {
    /// The names that EXPLAIN shows for its nodes.
    fn node_names(&self) -> &'static [&'static CStr];

    /// Adds to `offers` the paths by which it could produce the site's relation. Each has a cost and a spec.
    fn offer_paths<'a>(&self, _site: &PathSite<'a>, _offers: &mut Offers<'a>) {}

    /// One of its paths has become a plan node, which has no scan tuple yet.
    fn complete_plan(&self, _plan: NewPlan) {}

    /// The planner has finished the statement that this node was made for.
    fn after_planning(&self, _scan: Pg<CustomScan>) {}

    /// May put its nodes into the plan that the statement will run, without paths. It keeps the sites up to date.
    fn edit_plan(&self, _plan: &mut Sites) {}

    fn begin<'e>(&self, node: &Started<'e>) -> Box<dyn Execution<'e> + 'e>;

    /// Prints what the plan alone says of the node.
    fn explain<'a>(&self, scan: Pg<'a, CustomScan>, printer: &Printer<'a>);
}

/// A node whose children have been initialised.
pub struct Started<'e> {
    state: Pg<'e, CustomScanState>,
    returned: Vec<usize>,
    limits: Limits,
}

impl<'e> Started<'e> {
    pub fn state(&self) -> Pg<'e, CustomScanState> {
        self.state
    }

    pub fn scan(&self) -> Pg<'e, CustomScan> {
        self.state.plan().to()
    }

    /// The positions in the scan tuple that the target list or the filter reads, in ascending order.
    pub fn returned(&self) -> &[usize] {
        &self.returned
    }

    pub fn limits(&self) -> Limits {
        self.limits
    }
}

/// The run state of one node. It is dropped with the query's memory context, so its destructor must not call the server.
///
/// # Safety
/// After either form of [`Execution::advance`], each column must hold that many values of the scan tuple's type at its position.
/// The columns and their values must stay where they are until a method other than `explain` takes `&mut self`.
pub unsafe trait Execution<'e> {
    /// Makes the next batch, and returns its number of rows. `None` at the end.
    fn advance(&mut self) -> Option<usize>;

    /// The same, but it may leave out rows that a filter rejects. Those name their columns as [`Execution::column`] does.
    fn advance_filtered(&mut self, _filters: &mut [Filter]) -> Option<usize> {
        self.advance()
    }

    /// Whether the node makes no batches, and returns the slots of the child that [`Execution::choose_child`] gives.
    fn passes_slots(&self) -> bool {
        false
    }

    /// Comes before the first row of each scan. The child must have the node's columns, and await no rescan. `None` for no rows.
    fn choose_child(&mut self) -> Option<Pg<'e, PlanState>> {
        None
    }

    /// Comes before the first batch, if the parent is sure to take every row without ever waiting for another process.
    fn expect_draining(&mut self) {}

    /// Comes before the first batch, if nobody will read the column with this index. It may then be NULL.
    fn do_without(&mut self, _index: usize) {}

    /// The current batch's values of the column with this index in [`Started::returned`].
    fn column(&self, index: usize) -> &Column;

    /// Comes after the last batch. It frees all that it can, but may keep a table if a rescan is expected.
    fn finish(&mut self, expects_rescan: bool);

    /// Starts again, and rescans the children that must. They already know which parameters have changed.
    fn rescan(&mut self);

    /// Ends this participant's part in the current run.
    fn end_run(&mut self);

    /// The size of its state in shared memory.
    fn shared_words(&self, participants: usize) -> usize;

    /// Later runs are part of a parallel query.
    ///
    /// # Safety
    /// The words must be as many as [`Execution::shared_words`] gave in the leader.
    unsafe fn share(&mut self, shared: Shared<'e>);

    /// Ends the run, takes in what all participants have counted, and forgets the shared memory.
    fn unshare(&mut self);

    /// Prints what happened at run time.
    fn explain(&mut self, printer: &Printer);

    /// Prints the plan of a statement that it runs, with or without ANALYZE.
    fn explain_statement(&self, _printer: &Printer) {}
}
