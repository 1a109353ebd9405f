//! Grouping rows by their keys, and the protocol by which participants share that.
//!
//! A serial grouping is the same code with one participant. Each stage has two steps, with the barrier between them:
//!
//! | Step | What each participant does |
//! |---|---|
//! | Reduce | Merges its input rows in a private table. A full table is emptied into partitions by hash, and bypassed for a while if it did not reduce the rows. Partitions go to disk as memory runs out |
//! | Finish | Claims partitions one by one, and merges the rows that all participants put there. Those groups are complete. If they do not fit, the rest are divided again |
//!
//! A lone participant whose groups all fit its table has no partitions. With two stages, a participant reduces the
//! groups that it finishes in the first as input of the second.
//!
//! **No deadlock.** Nothing is returned before the last barrier, and a participant leaves at once after it.
//!
//! **Late participants** attach to the current phase. One that comes after the first reads no input, since the others
//! have read all of it. One that comes after all have left has nothing to do, since those will claim every partition.
//!
//! **Memory safety.** A participant writes only to its own chunks, and others read those only after the barrier. Slabs
//! are mapped only while attached, and retired by the last to leave.

mod accumulate;
mod arena;
mod direct;
mod directory;
mod shared;
mod spec;
mod stage;
mod table;

use crate::rows::Batch;
use crate::runtime::{Context, Counter, Host, Participant, Reservation, Stats};
pub use accumulate::Operations;
pub use shared::SharedState;
pub use spec::{Accumulator, Plan, Spec, Stage, Tuning};
use stage::{Env, StageRun};

/// # Safety
/// A batch must be valid in the first stage's columns until the next call, and have at most [`Plan::batch_rows`] rows.
pub unsafe trait Input {
    /// This participant's next rows. `None` at the end.
    fn read(&mut self) -> Option<&Batch>;
}

/// One participant's run of a grouping.
pub struct Grouping {
    state: SharedState,
    participant: Participant,
    has_begun: bool,
    /// The last stage, once its input has ended.
    result: Option<Box<StageRun>>,
    batches: Reservation,
}

impl Grouping {
    /// # Safety
    /// - `state` must have been made for one plan, and all its participants must have equal plans and hosts that share
    ///   their slabs and files.
    /// - Every later call must pass that plan, and the same host.
    /// - Between calls, nothing else may release the host's memory or write its files.
    /// - Once a call has unwound, the grouping may only be reported and dropped.
    pub unsafe fn new(state: SharedState) -> Self {
        let participant = Participant::default();
        Self { state, participant, has_begun: false, result: None, batches: Reservation::default() }
    }

    /// Finishes at least one more group, or returns false at the end of this participant's share.
    pub fn advance(
        &mut self,
        plan: &Plan,
        host: &mut dyn Host,
        input: &mut dyn Input,
        operations: &mut dyn Operations,
    ) -> bool {
        // SAFETY: `new` was promised one host, whose memory nothing else releases.
        let cx = unsafe { Context::new(host, &mut self.participant, &plan.budget) };
        let env = &mut Env { cx, plan, state: &self.state, operations };
        if !std::mem::replace(&mut self.has_begun, true) {
            self.batches = env.cx.reserve(plan.stages.len() * plan.budget.batch_words);
            self.result = reduce(env, input);
        }
        let Some(result) = &mut self.result else { return false };
        // SAFETY: `reduce` has mapped the partitions.
        let has_rows = unsafe { result.next(env) };
        env.cx.count(Counter::OutputRows, if has_rows { result.batch.len } else { 0 });
        has_rows
    }

    /// The groups that the last call of [`Grouping::advance`] found, in the last stage's columns.
    pub fn output(&self) -> &Batch {
        &self.result.as_ref().expect("there are groups").batch
    }

    /// Prepares to return the same groups again. False if they are not all at hand.
    pub fn rewind(&mut self) -> bool {
        let is_kept = self.result.as_mut().is_some_and(|result| result.rewind(&self.state));
        self.participant.stats[Counter::Runs] += u64::from(is_kept);
        is_kept
    }

    /// Adds to the shared state, and returns, what has been counted since the last report.
    pub fn report(&mut self) -> Stats {
        let stats = self.participant.take_stats();
        self.state.report(stats);
        stats
    }
}

/// Takes part in what is left of the phases, and returns the last stage. `None` if they are over.
fn reduce(env: &mut Env, input: &mut dyn Input) -> Option<Box<StageRun>> {
    let (plan, state) = (env.plan, env.state);
    let (barrier, stages) = (&state.header().barrier, plan.stages.len());
    let first = barrier.attach();
    env.cx.participant.number = state.header().participants_attached.add(1) as usize;
    assert!(env.cx.participant.number < state.participants(), "more participants than the shared state was made for");
    if env.cx.participant.number == 0 {
        env.cx.count(Counter::Runs, 1);
        env.cx.count(Counter::SharedRuns, (state.participants() > 1).into());
    }
    let mut before = (1..=stages).contains(&first).then(|| StageRun::new(plan, first - 1));
    before.iter_mut().for_each(|stage| stage.map_partitions(&mut env.cx));
    for number in first..stages {
        let mut stage = StageRun::new(plan, number);
        // SAFETY: `Input` vouches for its batches, and a stage's groups have the columns of the next.
        unsafe {
            match before.take() {
                Some(mut before) => {
                    while before.next(env) {
                        stage.add(env, &before.batch);
                    }
                }
                None => {
                    while let Some(batch) = input.read() {
                        env.cx.check_interrupts();
                        env.cx.count(Counter::BuildRows, batch.len);
                        stage.add(env, batch);
                    }
                }
            }
        }
        stage.publish(env);
        barrier.arrive(env.cx.signals());
        stage.map_partitions(&mut env.cx);
        before = Some(stage);
    }
    if barrier.leave(env.cx.signals()) {
        // SAFETY: only an attached participant maps slabs, and one that attaches after this has no phase to do it in.
        unsafe { env.cx.retire_slabs() };
    }
    before
}
