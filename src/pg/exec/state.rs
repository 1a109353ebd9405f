//! One node's state over its life: set up once, then run any number of times.

use pgrx::pg_sys::{self, CustomScan, CustomScanState, NodeTag, PlanState, TupleTableSlot};
use winnow_engine::{Board, Join, Keep, Plan, Side, Spec, Stats, Tuning};

use super::ScanState;
use super::columns::Columns;
use super::datum::{Sink, Wanted};
use super::emit::Emitter;
use super::files::Files;
use super::host::Host;
use super::inputs::Inputs;
use super::memory::Memory;
use super::shared::Shared;
use crate::pg::error::guard;
use crate::pg::node::{Pg, is_empty, is_member, items};
use crate::pg::spec::{Exprs, NodeSpec};
use crate::pg::sys;
use crate::pg::walk::any_node;
use crate::pg::{registry, settings, statistics};

/// A child starts at once if at most this share of its cost comes before its first row.
const PROMPT_START: f64 = 0.01;

struct Run {
    join: Join,
    /// The board of a run with one participant.
    private_board: Option<(Board, Vec<u64>)>,
}

pub struct State {
    pub node: Pg<CustomScanState>,
    pub spec: NodeSpec,
    pub plan: Plan,
    /// Of the runs that have ended.
    pub stats: Stats,
    pub emitter: Emitter,
    engine_spec: Spec,
    limits: (usize, bool),
    host: Host,
    run: Option<Run>,
    /// Present while the node is part of a running parallel query.
    shared: Option<Shared>,
    /// That query, in its leader.
    parallel_query: Option<Pg<pg_sys::ParallelContext>>,
    /// There are no more rows before the next rescan.
    is_finished: bool,
    /// A finished run is kept, since the next may use its table. A SubPlan and a nested loop
    /// rescan their input even before its first run, so in most cases this is known in time.
    expects_rescans: bool,
    build_keys_have_params: bool,
}

fn current_limits() -> (usize, bool) {
    // SAFETY: this only reads settings.
    (unsafe { sys::get_hash_memory_limit() }, settings::ENABLE_BLOOM_FILTER.get())
}

fn compile(
    node: Pg<CustomScanState>,
    node_spec: &NodeSpec,
    spec: &Spec,
    (budget_bytes, bloom_filter): (usize, bool),
) -> Plan {
    let probe_child = node_spec.input_children().nth(1).expect("a probe input");
    // Rows leave a spilled node in the order of its hash, so each node has its own.
    let seed = Pg::of(node.ss.ps.plan).plan_node_id as u64;
    let scan = Pg::of(node.ss.ps.plan).view::<CustomScan>();
    let is_drained = super::aggregate::calls_of(scan).next().is_some();
    let probe_starts_at_once = items::<pg_sys::Plan>(scan.custom_plans)
        .nth(probe_child)
        .is_some_and(|probe| probe.startup_cost <= PROMPT_START * probe.total_cost);
    let probe_is_smaller = node_spec.smaller_child.is_some();
    Plan::new(
        spec.clone(),
        Tuning { budget_bytes, seed, hash_mask: !0, bloom_filter, is_drained, probe_starts_at_once, probe_is_smaller },
    )
}

impl State {
    /// The node's children must have been initialised.
    pub fn new(node: Pg<CustomScanState>, expects_rescans: bool) -> Self {
        let scan = Pg::of(node.ss.ps.plan).view::<CustomScan>();
        let (spec, exprs) = (NodeSpec::from_private(scan.custom_private), Exprs::from_list(scan.custom_exprs));
        let columns = Columns::new(scan, &spec);
        let engine_spec = columns.engine_spec(&spec, !exprs.residual.is_null());
        let limits = current_limits();
        let plan = compile(node, &spec, &engine_spec, limits);
        let mut inputs = Inputs::new(node, &spec, &columns, exprs);
        inputs.fit_to(&plan);
        Self {
            node,
            plan,
            stats: Stats::default(),
            emitter: Emitter::new(node, spec.kind, &columns),
            engine_spec,
            limits,
            host: Host { inputs, memory: Memory::default(), files: Files::default(), shared: None },
            run: None,
            shared: None,
            parallel_query: None,
            is_finished: false,
            expects_rescans: expects_rescans || !Pg::of(node.ss.ps.state).es_epq_active.is_null(),
            build_keys_have_params: any_node(exprs.keys[0], &mut |node| {
                matches!(node.tag(), NodeTag::T_Param | NodeTag::T_SubPlan)
            }),
            spec,
        }
    }

    /// The state of a plan node, if that is one of ours.
    pub fn of(node: Pg<PlanState>) -> Option<Pg<State>> {
        let scan = Pg::of(node.cast::<CustomScanState>()?.ss.ps.plan).view::<CustomScan>();
        registry::number_of(scan).map(|_| Pg::of(node.view::<ScanState>().state))
    }

    /// Loads the emitter with more rows. False at the end.
    fn advance(&mut self) -> bool {
        self.emitter.clear();
        if self.is_finished {
            return false;
        }
        if self.run.is_none() {
            self.run = Some(self.start_run());
        }
        let join = &mut self.run.as_mut().expect("just started").join;
        let has_rows = join.advance(&self.plan, &mut self.host);
        if has_rows {
            self.emitter.load(join.output());
        } else if self.expects_rescans && !Pg::of(self.node.ss.ps.plan).parallel_aware {
            self.host.files.close();
        } else {
            self.end_run();
            self.emitter.free_buffers();
            self.host.inputs.free_buffers();
            self.is_finished = true;
        }
        has_rows
    }

    fn start_run(&mut self) -> Run {
        // A leader that got no workers has nobody to share memory with.
        self.host.shared = self.shared.filter(|_| self.parallel_query.is_none_or(|query| query.nworkers_launched > 0));
        if let Some(shared) = self.host.shared {
            return Run { join: Join::new(&self.plan, shared.board(&self.plan)), private_board: None };
        }
        let mut words = vec![0; Board::words(&self.plan, 1)];
        // SAFETY: the words are zeroed, and kept as long as the join.
        let board = unsafe { Board::at(words.as_mut_ptr(), &self.plan, 1) };
        let mut join = Join::new(&self.plan, board);
        if let Some(head_start) = self.spec.head_start {
            join = join.with_head_start(&self.plan, head_start);
        }
        Run { join, private_board: Some((board, words)) }
    }

    pub fn next(&mut self) -> Option<Pg<TupleTableSlot>> {
        loop {
            // SAFETY: we are under a guard.
            let slot = self.emitter.next_aggregated().or_else(|| guard(|| unsafe { self.emitter.next() }));
            if slot.is_some() || !self.advance() {
                return slot;
            }
        }
    }

    pub fn can_hand_over(&self) -> bool {
        self.emitter.is_direct()
    }

    /// Adds rows to the batch of a parent that is also ours. False at the end.
    ///
    /// # Safety
    /// The caller must be under a guard.
    pub unsafe fn hand_over(&mut self, wanted: &[Wanted], sink: &mut Sink) -> bool {
        // SAFETY: this only compares addresses.
        unsafe { sys::check_stack_depth() };
        while sink.room() > 0 {
            if self.emitter.has_rows() {
                // SAFETY: the caller vouches for it.
                unsafe { self.emitter.hand_over(wanted, sink) };
            } else if sink.is_eager && sink.batch.len > 0 {
                break;
            } else if !self.advance() {
                return false;
            }
        }
        true
    }

    /// Drops this participant's part of the current run. Shared state is left alone.
    pub fn end_run(&mut self) {
        self.emitter.clear();
        self.report();
        if let Some(run) = self.run.take() {
            run.private_board.iter().for_each(|(board, _)| self.stats.absorb(&board.stats()));
        }
        self.host.files.close();
        self.host.memory.release(self.host.shared.take());
    }

    fn report(&mut self) {
        if let Some(run) = &mut self.run {
            let number = registry::number_of(Pg::of(self.node.ss.ps.plan).view()).expect("our node");
            statistics::add(number, &run.join.report());
        }
    }

    /// All runs so far, the current one included.
    pub fn total_stats(&mut self) -> Stats {
        let mut total = self.stats;
        self.report();
        if let Some(Run { private_board: Some((board, _)), .. }) = &self.run {
            total.absorb(&board.stats());
        }
        total
    }

    pub fn rescan(&mut self) {
        let changed = self.node.ss.ps.chgParam;
        if !changed.is_null() {
            // SAFETY: `ExecReScan` does this for other nodes' children, but not for ours.
            items::<PlanState>(self.node.custom_ps)
                .for_each(|child| unsafe { sys::UpdateChangedParamSet(child.raw(), changed) });
        }
        self.emitter.clear();
        (self.is_finished, self.expects_rescans) = (false, true);
        let keeps_table = self.build_is_unchanged()
            && self.run.as_mut().is_some_and(|run| run.join.rewind(&self.plan, &mut self.host));
        if !keeps_table {
            self.end_run();
        }
        self.host.inputs.rescan(keeps_table.into());
    }

    fn build_is_unchanged(&self) -> bool {
        let (node, changed) = (self.node.ss.ps, self.host.inputs.child(0).chgParam);
        if Pg::of(node.plan).parallel_aware || (self.build_keys_have_params && !is_empty(node.chgParam)) {
            return false;
        }
        // Each recheck of a locked row rescans everything, but a subquery without row marks stays the same.
        let is_subquery = self.spec.marker.is_some() && self.spec.kind.keeps(Side::Probe) != Keep::None;
        let recheck = Pg::maybe(Pg::of(node.state).es_epq_active).filter(|_| is_subquery);
        // SAFETY: a null pointer is the empty set.
        let is_single = unsafe { sys::bms_num_members(changed) } == 1;
        is_empty(changed) || recheck.is_some_and(|recheck| is_single && is_member(recheck.epqParam as u32, changed))
    }

    pub fn shared_size(&self, seats: usize) -> usize {
        Shared::size(&self.plan, seats)
    }

    /// # Safety
    /// `memory` must be `shared_size` bytes of the query's segment.
    pub unsafe fn lead(&mut self, memory: *mut u8, query: Pg<pg_sys::ParallelContext>, seats: usize) {
        self.end_run();
        // SAFETY: the caller vouches for it.
        let shared = unsafe { Shared::create(memory, Pg::of(query.seg), self.area(), &self.plan, seats, self.limits) };
        (self.shared, self.parallel_query) = (Some(shared), Some(query));
    }

    /// # Safety
    /// `memory` must be what the leader gave to `lead`.
    pub unsafe fn follow(&mut self, memory: *mut u8) {
        // SAFETY: the caller vouches for it.
        let shared = unsafe { Shared::attach(memory, self.area()) };
        self.plan = compile(self.node, &self.spec, &self.engine_spec, shared.limits());
        self.host.inputs.fit_to(&self.plan);
        self.shared = Some(shared);
    }

    /// The leader's is set only while the Gather calls us.
    fn area(&self) -> Pg<pg_sys::dsa_area> {
        Pg::of(Pg::of(self.node.ss.ps.state).es_query_dsa)
    }

    /// For the leader, between two scans, when all workers have finished.
    pub fn reset_shared(&mut self) {
        self.end_run();
        if let Some(shared) = self.shared {
            self.stats.absorb(&shared.board(&self.plan).stats());
            // SAFETY: the workers are gone, and our own run has ended.
            unsafe { shared.reset(&self.plan) };
        }
    }

    /// Lets go of shared memory, which is about to be unmapped.
    /// A private run goes on, because a cursor gets this call after every FETCH.
    pub fn shut_down(&mut self) {
        if let Some(shared) = self.shared.take() {
            self.end_run();
            self.stats.absorb(&shared.board(&self.plan).stats());
            (self.parallel_query, self.is_finished) = (None, true);
        }
    }
}
