//! The run state of a grouping node.

use pgrx::pg_sys::CustomScanState;
use winnow_engine::group::{self as engine, Grouping, Plan, SharedState, Tuning};
use winnow_engine::rows::Column;
use winnow_engine::runtime::{Counter, Stats};

use super::Spec;
use super::feed::Feed;
use super::layout::Layout;
use super::operations::Values;
use super::output::Returned;
use crate::analysis::plans::{params_in, subplans_in};
use crate::node::explain::Printer;
use crate::node::plan::spec_of;
use crate::node::{Execution, Started, statistics};
use crate::pg::Pg;
use crate::pg::executor::{check_aggregate_privilege, check_execute_privilege};
use crate::runtime::{Host, Limits, Shared};

/// This participant's part in one scan.
struct Run<'e> {
    grouping: Grouping,
    host: Host<'e>,
    /// The state of a run with one participant, and the words that it is in.
    private: Option<(SharedState, Vec<u64>)>,
}

pub struct GroupingRun<'e> {
    node: Pg<'e, CustomScanState>,
    engine_spec: engine::Spec,
    plan: Plan,
    limits: Limits,
    /// A finished run is kept if a rescan may use its groups.
    run: Option<Box<Run<'e>>>,
    feed: Feed<'e>,
    values: Values<'e>,
    returned: Returned,
    shared: Option<Shared<'e>>,
    /// Of the runs that have ended.
    stats: Stats,
    arguments_have_params: bool,
}

fn compile(node: Pg<CustomScanState>, spec: &engine::Spec, feed: &mut Feed, limits: Limits) -> Plan {
    // Groups leave a node in the order of its hash, so each node has its own.
    let seed = node.plan().plan_node_id() as u64;
    let tuning = Tuning { budget_bytes: limits.budget_bytes, other_values: feed.width(), seed, hash_mask: !0 };
    let plan = Plan::new(spec.clone(), tuning);
    feed.fit_to(&plan);
    plan
}

impl<'e> GroupingRun<'e> {
    pub fn new(node: &Started<'e>) -> Self {
        let (spec, arguments): (Spec, _) = (spec_of(node.scan()), node.scan().custom_exprs());
        spec.keys.iter().for_each(|key| check_execute_privilege(key.equality.function()));
        spec.calls.iter().for_each(|call| check_aggregate_privilege(call.aggregate));
        let layout = Layout::new(node.scan(), &spec, node.returned());
        let (engine_spec, mut feed) = (layout.engine_spec(), Feed::new(node, &layout, &spec));
        Self {
            node: node.state(),
            plan: compile(node.state(), &engine_spec, &mut feed, node.limits()),
            engine_spec,
            limits: node.limits(),
            run: None,
            feed,
            values: Values::new(node.state().state(), &layout.orders),
            returned: Returned::new(&layout.origins),
            shared: None,
            stats: Stats::default(),
            arguments_have_params: !params_in(arguments).is_empty() || !subplans_in(arguments).is_empty(),
        }
    }

    fn shared_state(&self, shared: Shared) -> SharedState {
        // SAFETY: the leader zeroed words for this plan and this many participants.
        unsafe { SharedState::at(shared.words().cast(), &self.plan, shared.participants()) }
    }

    /// Not inlined, so that a run is never on the stack while the child is read.
    #[inline(never)]
    fn start_run(&self) -> Box<Run<'e>> {
        let shared = self.shared.filter(|shared| shared.has_others());
        let mut words = vec![0; if shared.is_some() { 0 } else { SharedState::words(&self.plan, 1) }];
        // SAFETY: the words are zeroed, and kept as long as the grouping. It is always given this plan and host.
        unsafe {
            let own = || SharedState::at(words.as_mut_ptr(), &self.plan, 1);
            let state = shared.map_or_else(own, |shared| self.shared_state(shared));
            let private = shared.is_none().then_some((state, words));
            Box::new(Run { grouping: Grouping::new(state), host: Host::new(shared), private })
        }
    }

    /// Adds what this participant has done since the last call to `winnow.stats`, and to the run's own counters.
    fn report(&mut self) {
        self.run.iter_mut().for_each(|run| statistics::add(self.node, run.grouping.report().into()));
    }
}

// SAFETY: `Returned` gives the engine's groups, which last until the grouping is next called, as `Layout` describes them.
unsafe impl<'e> Execution<'e> for GroupingRun<'e> {
    fn advance(&mut self) -> Option<usize> {
        if self.run.is_none() {
            self.run = Some(self.start_run());
        }
        let Run { grouping, host, .. } = self.run.as_deref_mut()?;
        (self.returned.has_postponed() || grouping.advance(&self.plan, host, &mut self.feed, &mut self.values))
            .then_some(())?;
        // SAFETY: the groups are those of the plan that was compiled from the same layout.
        Some(unsafe { self.returned.load(grouping.output(), &mut self.values, self.plan.batch_bytes()) })
    }

    fn do_without(&mut self, index: usize) {
        self.returned.do_without(index);
    }

    fn column(&self, index: usize) -> &Column {
        self.returned.column(index, self.run.as_ref().expect("there is a batch").grouping.output())
    }

    fn finish(&mut self, expects_rescan: bool) {
        if !expects_rescan {
            self.end_run();
            self.returned.free_buffers();
            self.feed.free_buffers();
        }
    }

    fn rescan(&mut self) {
        self.returned.forget();
        let may_differ = self.node.plan().parallel_aware()
            || self.feed.child.awaits_rescan()
            || (self.arguments_have_params && self.node.awaits_rescan());
        if may_differ || !self.run.as_mut().is_some_and(|run| run.grouping.rewind()) {
            self.end_run();
            self.feed.restart();
        }
    }

    fn end_run(&mut self) {
        self.returned.forget();
        self.report();
        if let Some(Run { grouping, host, private }) = self.run.take().map(|run| *run) {
            drop(grouping);
            private.iter().for_each(|(state, _)| self.stats.absorb(&state.stats()));
            host.end();
        }
    }

    fn shared_words(&self, participants: usize) -> usize {
        SharedState::words(&self.plan, participants)
    }

    unsafe fn share(&mut self, shared: Shared<'e>) {
        self.end_run();
        if shared.limits() != self.limits {
            self.limits = shared.limits();
            self.plan = compile(self.node, &self.engine_spec, &mut self.feed, self.limits);
        }
        self.shared = Some(shared);
    }

    fn unshare(&mut self) {
        let shared = self.shared.take();
        self.end_run();
        if let Some(shared) = shared {
            self.stats.absorb(&self.shared_state(shared).stats());
        }
    }

    fn explain(&mut self, printer: &Printer) {
        self.report();
        let mut stats = self.stats;
        if let Some(Run { private: Some((state, _)), .. }) = self.run.as_deref() {
            stats.absorb(&state.stats());
        }
        let kilobytes = |label, counter| printer.number(label, Some(c"kB"), stats[counter].div_ceil(1024));
        if printer.shows(self.plan.key_shape().is_some()) {
            printer.text(c"Key Shape", self.plan.key_shape().map_or("none", |shape| shape.name()));
        }
        printer.number(c"Groups", None, stats[Counter::OutputRows]);
        printer.count(c"Rows Not Reduced", stats[Counter::BypassedRows]);
        kilobytes(c"Peak Memory", Counter::PeakBytes);
        if printer.shows(stats[Counter::BytesWritten] > 0) {
            printer.number(c"Partitions Spilled", None, stats[Counter::SpilledPartitions]);
            kilobytes(c"Disk Used", Counter::BytesWritten);
        }
        printer.count(c"Repartitions", stats[Counter::Repartitions]);
    }
}
