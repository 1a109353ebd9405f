//! The build-and-probe driver, and the protocol by which participants share a join.
//!
//! A serial join is the same code with one participant. The phases, each ended by the barrier:
//!
//! | Phase | Who | What |
//! |---|---|---|
//! | Peek | all | Read one probe batch. If nobody finds a row, the build side is never run. |
//! | Scatter | all | Read the build side into partitions. Whoever runs out of memory evicts some, for everyone. A reverse NOT IN peeks here. |
//! | Publish | all | Move rows to the private perfect hash table or out of it, as the keys of all participants allow. Tell where the rows are. |
//! | Size | all | Allocate the pieces of the directory, the merged bitmap or perfect hash table, and the filters, from exact counts. |
//! | Flush | all | Write out evicted partitions. Merge the private bitmap, perfect hash table and filter into the common ones. |
//! | Index | all | Claim partitions in memory, and fill their regions of the directory. |
//! | Probe | all | One phase for each probe input. Rows of evicted partitions go to disk. |
//!
//! Then, detached and never waiting again, each participant returns the rows it
//! held back, runs the unmatched scan over stripes of the perfect hash table and its own
//! build rows, and claims evicted partitions one by one.
//!
//! **No deadlock.** A participant that has returned a row may be blocked for
//! ever, so nobody may wait for it. Up to Probe nothing is returned. Probe then
//! runs in one of two ways. If nothing was evicted and the kind returns rows
//! while probing, it *streams*: participants leave without waiting, and the last
//! to leave scans all build rows. Otherwise it is *quiet*: rows are held back
//! until after the barrier, unless the caller is sure not to block, as under an
//! aggregate. Pairs could be too many to hold back, so a parallel join that returns
//! pairs evicts all partitions or none.
//!
//! **Late participants** attach to the current phase and take what work is left.
//! Nothing counts on a participant that has not attached.
//!
//! **Early exits.** A deciding NULL, an empty side and the last open build row
//! being settled are all facts in the shared state that never change back. Whoever sees
//! one may leave, which can end a phase early, so these facts are checked after
//! attaching and after each barrier, before the phase is trusted.
//!
//! **Memory safety.** The phases are also what makes unchecked access to shared rows sound. A participant writes only
//! to its own chunks and to what it has claimed, and others read those only after the next barrier. From the Probe
//! phase on, only state words change, atomically. A step that relies on a phase is an `unsafe fn`, and this file
//! calls it in that phase. A participant keeps the slabs mapped until its unmatched scan has ended.

mod assemble;
mod common;
mod counts;
mod env;
mod filters;
mod grace;
mod held;
mod index;
mod inputs;
mod kind;
mod matcher;
mod null_aware;
mod output;
mod pass;
mod perfect_hash;
mod plan;
mod probe;
mod scatter;
mod shared;
mod spec;
mod unmatched;

use crate::rows::Block;
use crate::runtime::{Context, Counter, Host, Participant, Reservation, Stats};
use crate::storage::Scan;
use assemble::Built;
use common::Common;
use env::Env;
use grace::Grace;
use held::{Drain, Held};
pub use inputs::Inputs;
pub use kind::{Keep, Kind, Side};
use matcher::Roles;
pub use output::Output;
use perfect_hash::PerfectHashScan;
pub use plan::{Plan, Tuning};
use probe::{Prober, Shortcut};
use scatter::Scatter;
pub use shared::SharedState;
pub use spec::{Key, MAX_INPUTS, MAX_KEYS, MatchCheck, NullRule, SideSpec, Spec};
use unmatched::UnmatchedScan;

const PEEK: usize = 0;
const SCATTER: usize = 1;
const PUBLISH: usize = 2;
const SIZE: usize = 3;
const FLUSH: usize = 4;
const INDEX: usize = 5;
/// Probe input `n` is read in phase `INDEX + n`.
const PROBE: usize = 6;

/// What is on the stack while an input is read must be small, since nodes and the functions that they call nest.
/// So states are boxed, and the functions that make them are not inlined.
enum Stage {
    Start,
    Probe(Box<Prober>),
    Drain(Box<Drain>),
    PerfectHash(Box<PerfectHashScan>),
    UnmatchedScan(Box<UnmatchedScan>),
    Grace(Box<Grace>),
    Done,
}

/// One participant's run of a join.
pub struct Join {
    state: SharedState,
    participant: Participant,
    output: Output,
    stage: Stage,
    progress: Progress,
}

#[derive(Default)]
struct Progress {
    /// The phase, while attached to the barrier.
    phase: Option<usize>,
    built: Option<Built>,
    held: Vec<Held>,
    /// The build rows that this participant's unmatched scan must read.
    to_scan: Vec<Block>,
    /// Evicted partitions may be waiting to be joined.
    has_grace_work: bool,
    has_left_probe_side: bool,
    /// For the batches, from the start of the build.
    batches: Reservation,
}

impl Join {
    /// # Safety
    /// - `state` must have been made for this plan, and all its participants must have equal plans and hosts that share
    ///   their slabs and files.
    /// - Every later call must pass the same plan, host and inputs.
    /// - Between calls, nothing else may release the host's memory, write its files or read the inputs.
    /// - Once a call has unwound, the join may only be reported and dropped.
    pub unsafe fn new(plan: &Plan, state: SharedState) -> Self {
        Self {
            state,
            participant: Participant::default(),
            output: plan.output(),
            stage: Stage::Start,
            progress: Progress::default(),
        }
    }

    /// The rows that the last call of [`Join::advance`] found.
    pub fn output(&self) -> &Output {
        &self.output
    }

    /// Finds at least one more row, or returns false at the end of this participant's share.
    pub fn advance(&mut self, plan: &Plan, host: &mut dyn Host, inputs: &mut dyn Inputs) -> bool {
        let Self { state, participant, output, stage, progress } = self;
        // SAFETY: `new` was promised one host, whose memory nothing else releases.
        let context = unsafe { Context::new(host, participant, &plan.budget) };
        let env = &mut Env { plan, state, inputs, context };
        loop {
            let has_rows = match stage {
                Stage::Start => {
                    *stage = progress.build(env);
                    continue;
                }
                // SAFETY: this stage follows the Index phase or has a shortcut, and keeps the same `built`.
                Stage::Probe(prober) => unsafe { prober.advance(env, progress.built.as_ref().expect("built"), output) },
                Stage::Drain(drain) => drain.advance(env, output),
                Stage::PerfectHash(scan) => scan.advance(env, output),
                // SAFETY: `to_scan` held build rows in slabs, which stay mapped until this stage ends.
                Stage::UnmatchedScan(scan) => unsafe { scan.advance(env, Roles::new(plan, false), output) },
                Stage::Grace(grace) => grace.advance(env, output),
                Stage::Done => return false,
            };
            if has_rows {
                if plan.spec.kind == Kind::ReverseMark && env.shared().deciding_null.is_set() {
                    output.matched.fill(true);
                }
                env.count(Counter::OutputRows, output.len);
                return true;
            }
            *stage = progress.after(env, std::mem::replace(stage, Stage::Done));
        }
    }

    /// Whether this participant has ended without reading its probe input: because it attached after the last Probe
    /// phase, or could not keep the order.
    pub fn has_left_probe_side(&self) -> bool {
        self.progress.has_left_probe_side
    }

    /// Adds to the shared state, and returns, what has been counted since the last report.
    pub fn report(&mut self) -> Stats {
        let stats = self.participant.take_stats();
        self.state.report(stats);
        stats
    }

    /// Prepares to probe the same table with the probe input from its start. False if that is not possible.
    pub fn rewind(&mut self, plan: &Plan, host: &mut dyn Host, inputs: &mut dyn Inputs) -> bool {
        // SAFETY: as in `advance`.
        let context = unsafe { Context::new(host, &mut self.participant, &plan.budget) };
        let env = &mut Env { plan, state: &self.state, inputs, context };
        if !self.progress.is_reusable(env) {
            return false;
        }
        env.count(Counter::Runs, 1);
        env.participant.file.end = 0;
        self.stage = Stage::Probe(Prober::new(env, 1));
        true
    }
}

impl Progress {
    fn is_reusable(&self, env: &Env) -> bool {
        env.is_alone() && self.built.is_some() && !env.has_spilled() && !env.plan.spec.kind.marks_build_rows()
    }

    #[inline(never)]
    fn after(&mut self, env: &mut Env, stage: Stage) -> Stage {
        match stage {
            Stage::Start => Stage::Start,
            Stage::Probe(prober) => self.finish_input(env, prober),
            Stage::Drain(_) | Stage::PerfectHash(_) => {
                if let Some(table) = self.built.as_mut().and_then(|built| built.perfect_hash.take()) {
                    // SAFETY: a set operation gets here after its last Probe phase, and the slabs stay mapped.
                    return Stage::PerfectHash(Box::new(unsafe { PerfectHashScan::new(table) }));
                }
                Stage::UnmatchedScan(Box::new(UnmatchedScan::new(Scan::new(
                    std::mem::take(&mut self.to_scan),
                    Vec::new(),
                ))))
            }
            Stage::UnmatchedScan(_) if self.is_reusable(env) => Stage::Done,
            Stage::UnmatchedScan(_) => {
                self.built = None;
                // SAFETY: the table is gone, every scan of its rows has ended, and the grace stage starts from disk.
                unsafe { env.release_memory() };
                if !self.has_grace_work {
                    return Stage::Done;
                }
                // SAFETY: there is grace work only after the last Probe phase, and the memory has been released.
                Stage::Grace(Box::new(unsafe { Grace::new(env) }))
            }
            Stage::Grace(_) | Stage::Done => {
                // SAFETY: no stage follows.
                unsafe { env.release_memory() };
                Stage::Done
            }
        }
    }

    /// Does the work of a phase and waits for its end, if that is the current phase.
    fn take_part(&mut self, env: &mut Env, phase: usize, work: impl FnOnce(&mut Env)) {
        if self.phase == Some(phase) {
            work(env);
            env.shared().barrier.arrive(env.signals());
            self.phase = Some(phase + 1);
        }
    }

    /// True for the last to leave.
    fn leave(&mut self, env: &mut Env) -> bool {
        let is_last = self.phase.take().is_some() && env.shared().barrier.leave(env.signals());
        if is_last {
            // SAFETY: only an attached participant maps slabs, and one that attaches after this has no phase
            // to do it in.
            unsafe { env.retire_slabs() };
        }
        is_last
    }

    fn drain(&mut self, env: &mut Env) -> Stage {
        self.leave(env);
        Stage::Drain(Box::new(Drain::new(std::mem::take(&mut self.held))))
    }

    /// Ends a join that has no result.
    #[inline(never)]
    fn abandon(&mut self, env: &mut Env) -> Stage {
        self.held.clear();
        self.to_scan.clear();
        self.drain(env)
    }

    #[inline(never)]
    fn build(&mut self, env: &mut Env) -> Stage {
        let (plan, shared) = (env.plan, env.shared());
        self.phase = Some(shared.barrier.attach());
        env.participant.number = shared.participants_attached.add(1) as usize;
        assert!(
            env.participant.number < env.state.participants(),
            "more participants than the shared state was made for"
        );
        self.batches = env.reserve(plan.budget.batch_words);
        env.count_run();

        let mut peeked = None;
        self.take_part(env, PEEK, |env| peeked = plan.peeks.then(|| Prober::peek(env)));
        if plan.peeks && !shared.probe_seen.is_set() {
            return self.abandon(env);
        }

        let mut scatter = Scatter::new(env);
        if self.phase == Some(SCATTER) {
            // The subquery is peeked at only after the first outer batch. With no outer row PostgreSQL never runs it,
            // and running it could raise an error.
            scatter.read_input(env, |env| {
                if plan.peeks_for_null {
                    peeked = Some(Prober::peek_for_null(env));
                }
            });
        }
        self.finish_build(env, scatter, peeked)
    }

    #[inline(never)]
    fn finish_build(&mut self, env: &mut Env, mut scatter: Box<Scatter>, peeked: Option<Box<Prober>>) -> Stage {
        let (plan, shared) = (env.plan, env.shared());
        if self.phase == Some(SCATTER) {
            self.held.push(scatter.take_held());
        }
        if !shared.deciding_null.is_set() {
            self.take_part(env, SCATTER, |_| ());
        }
        if let Some(shortcut) = shortcut(env) {
            return self.skip_table(env, shortcut, peeked);
        }

        if plan.keeps_order && env.has_spilled() {
            self.has_left_probe_side = true;
            return self.abandon(env);
        }
        self.take_part(env, PUBLISH, |env| scatter.publish(env));
        self.take_part(env, SIZE, Common::allocate);
        // SAFETY: this runs only in the Flush phase.
        self.take_part(env, FLUSH, |env| unsafe { assemble::contribute(env, &mut scatter) });
        let inputs = plan.spec.split.len();
        if self.phase >= Some(INDEX + inputs) {
            (self.has_grace_work, self.has_left_probe_side) = (env.has_spilled(), true);
            return self.drain(env);
        }
        self.to_scan = scatter.own_blocks(env);
        // SAFETY: the Flush phase has ended, and `built` is dropped before the memory is released.
        let (built, pool) = unsafe { Built::gather(env, *scatter) };
        // SAFETY: this runs only in the Index phase.
        self.take_part(env, INDEX, |env| unsafe { built.index_partitions(env) });
        self.built = Some(built);

        let input = self.phase.unwrap_or(PROBE) - INDEX;
        let mut prober = peeked.unwrap_or_else(|| Prober::new(env, input));
        prober.spill_with(env, pool);
        Stage::Probe(prober)
    }

    /// Goes on without a table, since every probe row has the same outcome.
    fn skip_table(&mut self, env: &mut Env, shortcut: Shortcut, peeked: Option<Box<Prober>>) -> Stage {
        self.leave(env);
        self.built = Some(Built::without_table(shortcut));
        if shortcut == Shortcut::AllMatch {
            self.held.clear();
        }
        Stage::Probe(peeked.unwrap_or_else(|| Prober::new(env, 1)))
    }

    fn finish_input(&mut self, env: &mut Env, mut prober: Box<Prober>) -> Stage {
        let (plan, shared, kind) = (env.plan, env.shared(), env.plan.spec.kind);
        let built = self.built.as_ref().expect("built");
        if has_no_result(env) {
            return self.abandon(env);
        }
        prober.finish_input(env, built, &mut self.held);
        if self.phase.is_none() {
            return self.drain(env);
        }
        if kind.emits_while_probing() && !env.has_spilled() {
            let is_last = self.leave(env);
            let scans = is_last && kind.keeps(Side::Build) != Keep::None;
            self.to_scan = if scans { self.built.as_ref().expect("built").all_blocks(env) } else { Vec::new() };
            return self.drain(env);
        }

        let input = prober.input();
        self.take_part(env, INDEX + input, |_| ());
        if has_no_result(env) {
            return self.abandon(env);
        }
        if input + 1 < plan.spec.split.len() {
            prober.start_input(env, input + 1);
            return Stage::Probe(prober);
        }
        // SAFETY: the last Probe phase has ended, and a participant that attaches after it maps nothing.
        unsafe { env.retire_slabs() };
        if plan.null_aware_keys != 0 && kind.settles_build_row_once() && shared.probe_seen.is_set() {
            // The subquery has a row, so `NULL NOT IN (SELECT ...)` is not true: the held rows count as matched.
            self.held.iter_mut().for_each(|held| held.matched = true);
            self.held.retain(|_| kind.keeps(Side::Build).wants(true));
        }
        self.has_grace_work = env.has_spilled();
        self.drain(env)
    }
}

/// The outcome of every probe row, if the build side has already decided it.
fn shortcut(env: &Env) -> Option<Shortcut> {
    let shared = env.shared();
    // `NULL NOT IN (SELECT ...)` is true only if the subquery is empty, so held rows need the probe side to be read.
    let needs_probe = env.plan.null_aware_keys != 0 && shared.held_rows.is_set();
    if shared.deciding_null.is_set() {
        Some(Shortcut::AllMatch)
    } else {
        (!shared.build_rows.is_set() && !needs_probe).then_some(Shortcut::NoneMatch)
    }
}

/// Whether a reverse NOT IN has met a NULL in its subquery: `x NOT IN (SELECT NULL)` is true for no `x`.
fn has_no_result(env: &Env) -> bool {
    env.plan.spec.kind == Kind::ReverseAnti && env.shared().deciding_null.is_set()
}
