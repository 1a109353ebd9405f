//! One participant's part in one stage: it reduces its input, and then finishes whole partitions.

use super::accumulate::Operations;
use super::shared::SharedState;
use super::spec::{Plan, StagePlan};
use super::table::{Arrivals, Table};
use crate::rows::{Batch, Row, Staging, select_all};
use crate::runtime::{Context, Counter};
use crate::storage::{Chain, Chunk, Partitions, Pool, Scan};

/// Of the room, in eighths. The partitions' share has a write buffer for each.
const TABLE_SHARE: usize = 5;
const PARTITIONS_SHARE: usize = 3;
/// A full table has paid for itself if it took in this many rows for every four groups.
const MIN_ROWS_FOR_FOUR_GROUPS: usize = 5;
/// One that has not is bypassed for this many times as many rows, and then tried again.
const BYPASS_FACTOR: usize = 16;

/// What every step of a stage needs.
pub struct Env<'a> {
    pub cx: Context<'a>,
    pub plan: &'a Plan,
    pub state: &'a SharedState,
    pub operations: &'a mut dyn Operations,
}

/// Rows that were too many for the table, and wait on disk for a pass of their own.
struct Remainder {
    chain: Chain,
    level: u32,
}

pub struct StageRun {
    number: usize,
    table: Table,
    /// The rows that the table has taken in since it was empty, and those that are still to bypass it.
    absorbed: usize,
    bypassed: usize,
    /// `None` as long as every group is in the table.
    partitions: Option<Partitions>,
    /// The table holds finished groups.
    is_finished: bool,
    remainders: Vec<Remainder>,
    /// Blocks past this point of our file serve one claimed partition only.
    file_start: u64,
    slabs: Vec<*mut u64>,
    /// Groups that have been unloaded, or rows that have been read back.
    pub batch: Batch,
    staging: Staging,
    chosen: Vec<u32>,
    rows: Vec<Row>,
    hashes: Vec<u64>,
    offsets: Vec<usize>,
}

impl StageRun {
    /// Out of line, since its caller's frame is on the stack while the input runs, which may recurse.
    #[inline(never)]
    pub fn new(plan: &Plan, number: usize) -> Box<Self> {
        let mut table = Table::default();
        table.restart(plan.budget.room / 8 * TABLE_SHARE);
        Box::new(Self {
            number,
            table,
            absorbed: 0,
            bypassed: 0,
            partitions: None,
            is_finished: false,
            remainders: Vec::new(),
            file_start: 0,
            slabs: Vec::new(),
            batch: Batch::new(plan.fields.len(), [], 0),
            staging: Staging::default(),
            chosen: Vec::new(),
            rows: Vec::new(),
            hashes: Vec::new(),
            offsets: Vec::new(),
        })
    }

    fn stage<'p>(&self, plan: &'p Plan) -> &'p StagePlan {
        &plan.stages[self.number]
    }

    /// Most groupings are small, so the batch gets no more storage than it needs.
    fn size_batch(&mut self, plan: &Plan, rows: usize) {
        let (columns, rows) = (&self.stage(plan).columns, rows.min(plan.budget.batch_rows));
        if columns.iter().any(|&column| self.batch.columns[column].words.len() < rows) {
            self.batch = Batch::new(plan.fields.len(), columns.iter().copied(), rows.next_power_of_two());
        }
    }

    /// # Safety
    /// The batch must be valid in the stage's columns.
    // The frames of this, `publish` and `next` would otherwise be on the stack while the input runs, which may recurse.
    #[inline(never)]
    pub unsafe fn add(&mut self, env: &mut Env, batch: &Batch) {
        let (plan, stage) = (env.plan, self.stage(env.plan));
        // SAFETY: the caller vouches for the batch, and the staged keys last until the next `pack`.
        unsafe {
            if self.bypassed > 0 {
                self.bypassed = self.bypassed.saturating_sub(batch.len);
                env.cx.count(Counter::BypassedRows, batch.len);
                return self.scatter(env, batch, 0);
            }
            if stage.keyed.key.fixed > 0 {
                self.table.list_unknown(stage, batch, &mut self.chosen);
                stage.keyed.pack(batch, &self.chosen, &mut self.staging);
                stage.hasher.keys(&stage.keyed, &self.staging.rows, &mut self.hashes);
            }
            if !self.table.has_room(stage, &self.staging.rows) {
                let has_paid = 4 * self.absorbed >= MIN_ROWS_FOR_FOUR_GROUPS * self.table.groups;
                (self.bypassed, self.absorbed) = (if has_paid { 0 } else { BYPASS_FACTOR * self.absorbed }, 0);
                self.evacuate(env, 0);
                self.table.restart(plan.budget.room / 8 * TABLE_SHARE);
                return self.add(env, batch);
            }
            let arrivals =
                Arrivals { rows: &self.chosen, keys: &self.staging.rows, hashes: &self.hashes, batch, has_keys: true };
            self.table.absorb(&mut env.cx, (plan, stage), env.operations, arrivals, true);
        }
        self.absorbed += batch.len;
    }

    fn partitions(&mut self, plan: &Plan) -> &mut Partitions {
        let budget = &plan.budget;
        self.partitions.get_or_insert_with(|| {
            let mut pool = Pool::new(budget.block);
            pool.limit = budget.room / 8 * PARTITIONS_SHARE;
            Partitions::new(budget.partitions, budget.partitions, pool)
        })
    }

    /// # Safety
    /// The batch must be valid in the stage's columns.
    unsafe fn scatter(&mut self, env: &mut Env, batch: &Batch, level: u32) {
        let stage = self.stage(env.plan);
        let (mut staging, mut hashes) = (std::mem::take(&mut self.staging), std::mem::take(&mut self.hashes));
        select_all(&mut self.chosen, batch.len);
        // SAFETY: the caller vouches for the batch.
        unsafe {
            stage.whole.pack(batch, &self.chosen, &mut staging);
            stage.hasher.keys(&stage.whole, &staging.rows, &mut hashes);
            self.scatter_rows(env, &staging.rows, &hashes, level);
        }
        (self.staging, self.hashes) = (staging, hashes);
    }

    /// # Safety
    /// The rows must be live, whole rows of the stage.
    unsafe fn scatter_rows(&mut self, env: &mut Env, mut rows: &[Row], mut hashes: &[u64], level: u32) {
        let (layout, partitions) = (&self.stage(env.plan).whole, self.partitions(env.plan));
        loop {
            // SAFETY: the caller vouches for it.
            let done = unsafe { partitions.scatter(&mut env.cx, layout, rows, hashes, level) };
            (rows, hashes) = (&rows[done..], &hashes[done..]);
            if rows.is_empty() {
                return;
            }
            note_spill(env);
            let before = partitions.resident();
            partitions.evict_to(&mut env.cx, before * 3 / 4);
            env.cx.count(Counter::SpilledPartitions, before - partitions.resident());
        }
    }

    /// Copies the table's groups to the partitions.
    fn evacuate(&mut self, env: &mut Env, level: u32) {
        self.size_batch(env.plan, self.table.groups);
        let mut batch = std::mem::take(&mut self.batch);
        // SAFETY: the table is this stage's, and does not change while the batch points into it.
        unsafe {
            while self.table.unload((env.plan, self.stage(env.plan)), &mut batch, &mut self.offsets) {
                env.cx.check_interrupts();
                self.scatter(env, &batch, level);
            }
        }
        self.batch = batch;
    }

    /// Ends the input, and tells the others where its rows are.
    #[inline(never)]
    pub fn publish(&mut self, env: &mut Env) {
        let (room, held) = (env.plan.budget.room, self.table.words());
        if env.state.participants() == 1 && self.partitions.is_none() {
            return self.is_finished = true;
        }
        if self.table.groups > 0 {
            let pool = &mut self.partitions(env.plan).pool;
            pool.limit = pool.limit.max(room.saturating_sub(held.max(room / 2)));
            self.evacuate(env, 0);
        }
        self.table = Table::default();
        let Some(partitions) = &mut self.partitions else { return };
        partitions.flush(&mut env.cx);
        for list in 0..partitions.count() {
            let share = env.state.share(self.number, env.cx.participant.number, list);
            share.publish(Chunk::link(partitions.chunks(list)), partitions.chain(list));
        }
    }

    /// For use once every participant has published this stage.
    pub fn map_partitions(&mut self, cx: &mut Context) {
        if !self.is_finished {
            (self.slabs, self.file_start) = (cx.map_slabs(), cx.participant.file.end);
        }
    }

    /// Starts the result again. False unless all of it is in the table.
    pub fn rewind(&mut self, state: &SharedState) -> bool {
        self.table.rewind();
        self.is_finished && self.partitions.is_none() && state.participants() == 1
    }

    /// Makes `batch` the next finished groups. False once there is no partition left to claim.
    ///
    /// # Safety
    /// `map_partitions` must have been called, and the host's memory not released since.
    #[inline(never)]
    pub unsafe fn next(&mut self, env: &mut Env) -> bool {
        let (plan, stage) = (env.plan, self.stage(env.plan));
        loop {
            env.cx.check_interrupts();
            if self.is_finished {
                self.size_batch(plan, self.table.groups);
                // SAFETY: the table is this stage's.
                if unsafe { self.table.unload((plan, stage), &mut self.batch, &mut self.offsets) } {
                    return true;
                }
                if self.partitions.is_none() && env.state.participants() == 1 {
                    return false;
                }
            }
            let remainder = self.remainders.pop().map(|part| (Scan::new(Vec::new(), vec![part.chain]), part.level));
            // SAFETY: the caller vouches for the slabs.
            let Some((scan, level)) = remainder.or_else(|| unsafe { self.claim(env) }.map(|scan| (scan, 1))) else {
                return false;
            };
            // SAFETY: the scan has whole rows of this stage.
            unsafe { self.finish_partition(env, scan, level) };
        }
    }

    /// # Safety
    /// As for `next`.
    unsafe fn claim(&mut self, env: &mut Env) -> Option<Scan> {
        // The next stage may be writing to the file.
        if self.number + 1 == env.plan.stages.len() {
            env.cx.participant.file.end = self.file_start;
        }
        loop {
            let partition = env.state.header().claimed[self.number].add(1) as usize;
            if partition >= env.plan.budget.partitions {
                return None;
            }
            let (mut blocks, mut chains) = (Vec::new(), Vec::new());
            for (first_chunk, chain) in env.state.shares(self.number, partition) {
                // SAFETY: the chunks were linked before the barrier, and nobody changes them afterwards.
                unsafe { Chunk::follow(first_chunk, &self.slabs, &mut blocks) };
                chains.extend(Some(chain).filter(|chain| chain.rows > 0));
            }
            if !blocks.is_empty() || !chains.is_empty() {
                return Some(Scan::new(blocks, chains));
            }
        }
    }

    /// Groups as many of the rows as fit. Those of the other groups are divided by the hash's byte for this level.
    ///
    /// # Safety
    /// The scan must have live, whole rows of the stage.
    unsafe fn finish_partition(&mut self, env: &mut Env, mut scan: Scan, level: u32) {
        let (plan, stage) = (env.plan, self.stage(env.plan));
        let room = plan.budget.room;
        let pooled = self.partitions.as_ref().map_or(0, |partitions| partitions.pool.allocated);
        // A quarter is for write buffers, unless the pool has some to spare.
        let spare = self.partitions.as_ref().map_or(0, |partitions| partitions.pool.free_words()).min(room / 4);
        let limit = (room - room / 4 + spare).saturating_sub(pooled).max(room / 4);
        self.table.restart(limit);
        self.size_batch(plan, plan.budget.batch_rows);
        // The table's size when it stopped taking new groups.
        let (mut closed_at, mut has_divided) = (None, false);
        let (mut rows, mut hashes) = (std::mem::take(&mut self.rows), Vec::new());
        self.is_finished = true;
        // SAFETY: the caller vouches for the rows, which start with their keys.
        unsafe {
            while scan.next_rows(&mut env.cx, &stage.whole, &mut rows) {
                stage.hasher.keys(&stage.whole, &rows, &mut hashes);
                stage.whole.unpack_payload(&rows, &mut self.batch, &mut self.offsets);
                if closed_at.is_none() && !self.table.has_room(stage, &rows) {
                    closed_at = Some(self.table.words());
                    if !std::mem::replace(&mut has_divided, true) {
                        self.begin_division(env, room / 4);
                    }
                }
                select_all(&mut self.chosen, rows.len());
                let arrivals =
                    Arrivals { rows: &self.chosen, keys: &rows, hashes: &hashes, batch: &self.batch, has_keys: false };
                self.table.absorb(&mut env.cx, (plan, stage), env.operations, arrivals, closed_at.is_none());
                let missed = self.table.missed.iter().map(|&row| (rows[row as usize], hashes[row as usize]));
                let (missed, missed_hashes): (Vec<Row>, Vec<u64>) = missed.unzip();
                if !missed.is_empty() {
                    self.scatter_rows(env, &missed, &missed_hashes, level);
                }
                // The values that the groups keep have grown. Any group may now have rows on disk.
                if closed_at.is_some_and(|words| self.table.words() > words + limit / 8) {
                    self.evacuate(env, level);
                    self.table.restart(limit);
                    (closed_at, self.is_finished) = (None, false);
                }
            }
        }
        self.rows = rows;
        if !self.is_finished {
            self.evacuate(env, level);
        }
        if let Some(partitions) = self.partitions.as_mut().filter(|_| has_divided) {
            partitions.flush(&mut env.cx);
            let chains = (0..partitions.count()).map(|list| partitions.chain(list)).filter(|chain| chain.rows > 0);
            self.remainders.extend(chains.map(|chain| Remainder { chain, level: level + 1 }));
        }
    }

    /// The new partitions are on disk. The chunks that others may be reading do not go back to the pool.
    fn begin_division(&mut self, env: &mut Env, buffer_words: usize) {
        note_spill(env);
        env.cx.count(Counter::Repartitions, 1);
        let budget = &env.plan.budget;
        let mut pool = self.partitions.take().map_or_else(|| Pool::new(budget.block), |partitions| partitions.pool);
        // Slabs may have been retired by now.
        pool.limit = 0;
        let count = 1 << (buffer_words / budget.block).clamp(2, budget.partitions).ilog2();
        self.partitions = Some(Partitions::new(count, 0, pool));
    }
}

fn note_spill(env: &mut Env) {
    env.cx.count(Counter::SpilledRuns, env.state.header().spill_is_counted.claim().into());
}
