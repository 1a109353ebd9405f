//! The run state of a build-and-probe node.

use pgrx::pg_sys::{CustomScan, CustomScanState, NodeTag, PlanState};
use winnow_engine::join::{self as engine, Join, Keep, Kind, Plan, SharedState, Side, Tuning};
use winnow_engine::rows::Column;
use winnow_engine::runtime::{Counter, Stats};

use super::inputs::Inputs;
use super::layout::Layout;
use super::output::Returned;
use super::{Exprs, Spec, explain};
use crate::node::explain::Printer;
use crate::node::{Execution, Started, statistics};
use crate::pg::Pg;
use crate::pg::walk::any_node;
use crate::runtime::{Host, Limits, Shared};
use crate::scan::filters::Filter;

/// A child starts at once if at most this share of its cost comes before its first row.
const PROMPT_START: f64 = 0.01;

/// This participant's part in one scan.
struct Run<'e> {
    join: Join,
    host: Host<'e>,
    /// The state of a run with one participant, and the words that it is in.
    private: Option<(SharedState, Vec<u64>)>,
}

pub struct BuildProbe<'e> {
    node: Pg<'e, CustomScanState>,
    spec: Spec,
    engine_spec: engine::Spec,
    plan: Plan,
    limits: Limits,
    /// A finished run is kept if a rescan may use its table.
    run: Option<Box<Run<'e>>>,
    inputs: Inputs<'e>,
    returned: Returned,
    shared: Option<Shared<'e>>,
    /// Of the runs that have ended.
    stats: Stats,
    build_keys_have_params: bool,
    is_drained: bool,
}

fn compile(
    scan: Pg<CustomScan>,
    probe: Pg<PlanState>,
    spec: &Spec,
    engine_spec: &engine::Spec,
    (limits, is_drained): (Limits, bool),
) -> Plan {
    let probe = probe.plan();
    let tuning = Tuning {
        budget_bytes: limits.budget_bytes - spec.backlog_bytes(limits.budget_bytes),
        // Rows leave a spilled node in the order of its hash, so each node has its own.
        seed: scan.plan_node_id() as u64,
        hash_mask: !0,
        bloom_filter: limits.bloom_filter,
        is_drained,
        probe_starts_at_once: probe.startup_cost() <= PROMPT_START * probe.total_cost(),
        may_peek: spec.may_start_with_probe,
        keeps_order: spec.switching.is_some_and(|switching| switching.keeps_order),
        probe_is_smaller: spec.smaller_child.is_some(),
    };
    Plan::new(engine_spec.clone(), tuning)
}

impl<'e> BuildProbe<'e> {
    pub fn new(node: &Started<'e>, spec: Spec) -> Self {
        Self::over(node, spec, &Vec::from_iter(node.state().children()))
    }

    /// These nodes stand for the children of the spec.
    pub(super) fn over(node: &Started<'e>, spec: Spec, children: &[Pg<'e, PlanState>]) -> Self {
        let (scan, exprs) = (node.scan(), Exprs::of(node.scan()));
        let layout = Layout::new(scan, &spec, children, node.returned());
        let engine_spec = layout.engine_spec(&spec, !exprs.residual.is_empty());
        let probe = children[spec.input_children().nth(1).expect("a probe input")];
        let plan = compile(scan, probe, &spec, &engine_spec, (node.limits(), false));
        Self {
            node: node.state(),
            inputs: Inputs::new(node, &spec, children, &layout, &plan),
            returned: Returned::new(node, spec.kind, &layout),
            plan,
            engine_spec,
            limits: node.limits(),
            run: None,
            shared: None,
            stats: Stats::default(),
            build_keys_have_params: any_node(exprs.keys[0], |node| {
                matches!(node.tag(), NodeTag::T_Param | NodeTag::T_SubPlan)
            }),
            is_drained: false,
            spec,
        }
    }

    /// No run may be going on.
    fn compile_again(&mut self) {
        let (scan, probe) = (self.node.plan().to(), self.inputs.child(1));
        self.plan = compile(scan, probe, &self.spec, &self.engine_spec, (self.limits, self.is_drained));
        self.inputs.fit_to(&self.plan);
    }

    fn shared_state(&self, shared: Shared) -> SharedState {
        // SAFETY: the leader zeroed words for this plan and this many participants.
        unsafe { SharedState::at(shared.words().cast(), &self.plan, shared.participants()) }
    }

    /// Not inlined, so that a run is never on the stack while a child is read.
    #[inline(never)]
    fn start_run(&self) -> Box<Run<'e>> {
        let shared = self.shared_with_others();
        // SAFETY: the words are zeroed, and kept as long as the join. It is always given this plan, host and inputs.
        unsafe {
            if let Some(shared) = shared {
                return Box::new(Run {
                    join: Join::new(&self.plan, self.shared_state(shared)),
                    host: Host::new(Some(shared)),
                    private: None,
                });
            }
            let mut words = vec![0; SharedState::words(&self.plan, 1)];
            let state = SharedState::at(words.as_mut_ptr(), &self.plan, 1);
            let join = Join::new(&self.plan, state);
            Box::new(Run { join, host: Host::new(None), private: Some((state, words)) })
        }
    }

    /// Adds what this participant has done since the last call to `winnow.stats`, and to the run's own counters.
    fn report(&mut self) {
        self.run.iter_mut().for_each(|run| statistics::add(self.node, run.join.report().into()));
    }

    /// Those of a parent's filters that can test the rows of each side. A row that is dropped must take only its own
    /// outputs with it.
    pub(super) fn filters_by_side<'f>(&self, filters: &'f mut [Filter]) -> [Vec<Filter<'f>>; 2] {
        let kind = self.spec.kind;
        let may_thin = [kind == Kind::Inner && self.may_thin_table(), kind.keeps(Side::Build) == Keep::None];
        let mut sides = [Vec::new(), Vec::new()];
        for filter in filters {
            let origins = filter.columns.iter().map(|&column| self.returned.origin(column));
            let columns_in = |side: Side| {
                let columns =
                    origins.clone().map(|origin| origin.filter(|origin| origin.0 == side).map(|origin| origin.1));
                Some((side, columns.collect::<Option<_>>().filter(|_| may_thin[side as usize])?))
            };
            if let Some((side, columns)) = [Side::Build, Side::Probe].into_iter().find_map(columns_in) {
                sides[side as usize].push(Filter { columns, test: filter.test });
            }
        }
        sides
    }

    /// A rescan cannot use a table that lacks rows, so only the first is built that way.
    fn may_thin_table(&self) -> bool {
        !self.has_run()
    }

    /// Whether the table needs only the keys of the backlog, since that has all probe rows.
    pub(super) fn needs_few_keys(&self) -> bool {
        self.may_thin_table() && self.builders() == 1 && self.inputs.has_all_keys()
    }

    pub(super) fn inputs(&self) -> &Inputs<'e> {
        &self.inputs
    }

    pub(super) fn inputs_mut(&mut self) -> &mut Inputs<'e> {
        &mut self.inputs
    }

    /// Whether another participant has begun a shared run.
    pub(super) fn is_under_way(&self) -> bool {
        self.shared.is_some_and(|shared| self.shared_state(shared).has_begun())
    }

    pub(super) fn shared_with_others(&self) -> Option<Shared<'e>> {
        self.shared.filter(|shared| shared.has_others())
    }

    pub(super) fn builders(&self) -> usize {
        self.shared_with_others().map_or(1, |shared| shared.participants())
    }

    /// Whether the run has ended with this participant's probe rows still to be joined.
    pub(super) fn has_left_probe_side(&self) -> bool {
        self.run.as_ref().is_some_and(|run| run.join.has_left_probe_side())
    }

    pub(super) fn has_table(&self) -> bool {
        self.run.is_some()
    }

    /// In any participant.
    pub(super) fn has_run(&self) -> bool {
        self.stats[Counter::Runs] > 0
    }

    pub(super) fn build_is_unchanged(&self) -> bool {
        if self.node.plan().parallel_aware()
            || (self.has_table() && self.inputs.is_thinned())
            || (self.build_keys_have_params && !self.node.changed_params().is_empty())
        {
            return false;
        }
        // EvalPlanQual rescans the whole plan for each row, by marking a parameter of its own as changed.
        let recheck = self.node.state().es_epq_active().filter(|_| self.spec.build_outlives_rechecks);
        let changed = self.inputs.child(0).changed_params();
        changed.iter().all(|&param| recheck.is_some_and(|recheck| param == recheck.epqParam()))
    }
}

// SAFETY: `Returned` gives the engine's output, which lasts until the join is next called, as `Layout` describes it.
unsafe impl<'e> Execution<'e> for BuildProbe<'e> {
    fn advance(&mut self) -> Option<usize> {
        self.advance_filtered(&mut [])
    }

    fn advance_filtered(&mut self, filters: &mut [Filter]) -> Option<usize> {
        let filters = self.filters_by_side(filters);
        if self.run.is_none() {
            self.inputs.begin_table(self.needs_few_keys());
            self.run = Some(self.start_run());
        }
        let Run { join, host, .. } = self.run.as_deref_mut()?;
        let output = join.advance(&self.plan, host, &mut self.inputs.filtered_by(filters)).then(|| join.output())?;
        // SAFETY: the output is that of the plan that was compiled from the same layout.
        unsafe { self.returned.load(output) };
        Some(output.len)
    }

    fn expect_draining(&mut self) {
        if self.run.is_none() && self.node.plan().parallel_aware() {
            self.is_drained = true;
            self.compile_again();
        }
    }

    fn column(&self, index: usize) -> &Column {
        self.returned.column(index, self.run.as_ref().expect("there is a batch").join.output())
    }

    fn finish(&mut self, expects_rescan: bool) {
        if expects_rescan {
            return self.run.iter_mut().for_each(|run| run.host.close_files());
        }
        self.end_run();
        self.returned.free_buffers();
        self.inputs.free_buffers();
    }

    fn rescan(&mut self) {
        let keeps_table = self.run.is_some()
            && self.build_is_unchanged()
            && self.run.as_mut().is_some_and(|run| {
                run.join.rewind(&self.plan, &mut run.host, &mut self.inputs.filtered_by(Default::default()))
            });
        if !keeps_table {
            self.end_run();
        }
        self.inputs.restart_from(keeps_table.into());
    }

    fn end_run(&mut self) {
        self.report();
        if let Some(Run { join, host, private }) = self.run.take().map(|run| *run) {
            drop(join);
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
            self.compile_again();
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
        explain::show_run(printer, &self.spec, self.plan.key_shape(), &stats);
    }
}
