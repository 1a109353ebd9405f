//! The passes over one partition on disk: load what fits of one side, stream the other, scan for unmatched rows.

use super::env::Env;
use super::index::Indexer;
use super::kind::{Keep, Side};
use super::matcher::{Matcher, Roles, Streamed};
use super::output::Output;
use super::plan::Plan;
use super::unmatched::UnmatchedScan;
use crate::hash::{BUCKET_WORDS, ROOMY, Region, TIGHT, Table, buckets_for};
use crate::rows::{Address, Batch, Block, Row, select, select_all};
use crate::runtime::{Counter, MAX_SLAB_WORDS};
use crate::storage::{Chain, HEADER_WORDS, Rewrites, Scan, Spool};

/// Private memory that serves one partition after another.
#[derive(Default)]
pub struct Arena {
    start: Option<Row>,
    words: usize,
}

impl Arena {
    /// The rest of the room is for a read buffer and two write buffers.
    pub fn limit(plan: &Plan) -> usize {
        (plan.budget.room - 3 * plan.budget.block).min(MAX_SLAB_WORDS)
    }

    /// What the arena held may be lost.
    ///
    /// # Safety
    /// Nothing in the host's memory may be in use, in the arena or outside it.
    pub unsafe fn with_words(&mut self, env: &mut Env, words: usize) -> Row {
        match self.start {
            Some(start) if words <= self.words => start,
            _ => {
                // SAFETY: the caller vouches for it.
                unsafe { env.release_memory() };
                self.words = words.max((words + words / 4).min(Self::limit(env.plan)));
                *self.start.insert(Row::at(env.allocate_private(self.words)))
            }
        }
    }
}

fn directory_words(rows: usize, rows_per_bucket: usize) -> usize {
    (buckets_for(rows, rows_per_bucket) + 1) * BUCKET_WORDS
}

/// The state words that a row gains when it is loaded.
fn added_state(plan: &Plan, roles: Roles) -> usize {
    roles.stored.state - plan.layouts(roles.stored_side).keyed.state
}

pub fn words_to_store(plan: &Plan, roles: Roles, chains: &[Chain]) -> usize {
    let rows = chains.iter().map(|chain| chain.rows as usize).sum();
    let words: usize = chains.iter().map(|chain| chain.words as usize).sum();
    words + rows * added_state(plan, roles) + directory_words(rows, TIGHT)
}

enum Step {
    Idle,
    Load,
    Stream { scan: Scan, already_matched: bool, is_matching: bool },
    UnmatchedScan(UnmatchedScan),
}

pub struct Passes {
    step: Step,
    swapped: bool,
    /// Rows of the stored side that no pass has loaded.
    unloaded: Scan,
    needed_words: usize,
    /// Streamed rows that have no match so far, and those that have one but must meet every part.
    streamed: [Vec<Chain>; 2],
    /// The same, as this pass finds them.
    next_streamed: [Spool; 2],
    /// For the list that shrinks from pass to pass: `unloaded` in a set operation, and otherwise the unmatched rows.
    rewrites: Rewrites,
    table: Table,
    loaded: Vec<Block>,
    batches: [Batch; 2],
    rows: Vec<Row>,
    hashes: Vec<u64>,
    chosen: Vec<u32>,
    matched: Vec<bool>,
    scratch: Vec<usize>,
    indexer: Indexer,
    matcher: Matcher,
}

impl Passes {
    pub fn new(plan: &Plan) -> Self {
        Self {
            step: Step::Idle,
            swapped: false,
            unloaded: Scan::default(),
            needed_words: 0,
            streamed: Default::default(),
            next_streamed: Default::default(),
            rewrites: Rewrites::default(),
            table: Table::default(),
            loaded: Vec::new(),
            batches: [Side::Build, Side::Probe].map(|side| plan.payload_batch(side)),
            rows: Vec::new(),
            hashes: Vec::new(),
            chosen: Vec::new(),
            matched: vec![false; plan.budget.batch_rows],
            scratch: Vec::new(),
            indexer: Indexer::default(),
            matcher: Matcher::default(),
        }
    }

    /// # Safety
    /// The chains must hold each side's rows in its `keyed` layout, and not be overwritten during the passes.
    pub unsafe fn start(&mut self, plan: &Plan, swapped: bool, [build, probe]: [Vec<Chain>; 2]) {
        let (stored, streamed) = if swapped { (probe, build) } else { (build, probe) };
        self.needed_words = words_to_store(plan, Roles::new(plan, swapped), &stored);
        (self.swapped, self.rewrites) = (swapped, Rewrites::default());
        self.unloaded = Scan::new(Vec::new(), stored);
        self.streamed = [streamed, Vec::new()];
        self.step = Step::Load;
    }

    fn is_last(&self) -> bool {
        self.unloaded.next_words().is_none()
    }

    /// Returns false when the partition is finished.
    ///
    /// # Safety
    /// It must get the same arena until it returns false. Until then nothing else may use the host's memory.
    pub unsafe fn advance(&mut self, env: &mut Env, arena: &mut Arena, output: &mut Output) -> bool {
        let roles = Roles::new(env.plan, self.swapped);
        loop {
            self.step = match std::mem::replace(&mut self.step, Step::Idle) {
                Step::Idle => return false,
                Step::Load => {
                    // SAFETY: the last pass is done with the arena.
                    unsafe { self.load(env, arena, roles) };
                    self.stream(true)
                }
                Step::Stream { mut scan, already_matched, mut is_matching } => {
                    // SAFETY: the Load step filled the table, and the scan is of the streamed side.
                    if unsafe { self.probe(env, roles, &mut scan, already_matched, &mut is_matching, output) } {
                        self.step = Step::Stream { scan, already_matched, is_matching };
                        return true;
                    }
                    if already_matched { self.stream(false) } else { self.finish_stream(env, roles) }
                }
                Step::UnmatchedScan(mut scan) => {
                    // SAFETY: the scan is of the loaded rows, which stay until the next Load step.
                    if unsafe { scan.advance(env, roles, output) } {
                        self.step = Step::UnmatchedScan(scan);
                        return true;
                    }
                    let is_done =
                        self.is_last() || (self.streamed_rows() == 0 && !roles.kind.keeps(Side::Build).wants(false));
                    env.count(Counter::ExtraPasses, (!is_done).into());
                    if is_done { Step::Idle } else { Step::Load }
                }
            }
        }
    }

    fn streamed_rows(&self) -> u64 {
        self.streamed.iter().flatten().map(|chain| chain.rows).sum()
    }

    fn stream(&self, already_matched: bool) -> Step {
        let scan = Scan::new(Vec::new(), self.streamed[usize::from(already_matched)].clone());
        Step::Stream { scan, already_matched, is_matching: false }
    }

    /// Whether the outcome of a streamed row must be remembered from pass to pass.
    fn tracks_streamed(roles: Roles) -> bool {
        roles.kind.settles_probe_row_once() || roles.kind.keeps(Side::Probe) != Keep::None
    }

    fn finish_stream(&mut self, env: &mut Env, roles: Roles) -> Step {
        if Self::tracks_streamed(roles) {
            let [unmatched, matched] = std::mem::take(&mut self.next_streamed).map(|mut spool| spool.seal(env));
            self.streamed[0] = vec![unmatched];
            self.streamed[1].push(matched);
        }
        let scans = roles.kind.keeps(Side::Build) != Keep::None;
        Step::UnmatchedScan(UnmatchedScan::new(Scan::new(
            if scans { self.loaded.clone() } else { Vec::new() },
            Vec::new(),
        )))
    }

    /// # Safety
    /// As for [`Arena::with_words`].
    unsafe fn load(&mut self, env: &mut Env, arena: &mut Arena, roles: Roles) {
        let plan = env.plan;
        let (limit, added) = (Arena::limit(plan), added_state(plan, roles));
        let min_size = plan.layouts(roles.stored_side).keyed.min_size();
        let at_most = |rows: usize, used: usize, block: usize| {
            used + block + block / min_size * added + directory_words(rows + block / min_size, TIGHT)
        };
        let fits = self.needed_words <= limit;
        let wanted = if fits { self.needed_words + self.needed_words / 2 } else { limit };
        // One block is always taken, however large its row.
        let first = if fits { 0 } else { at_most(0, 0, self.unloaded.next_words().unwrap_or(0)) };
        let space = wanted.min(limit).max(first);
        // SAFETY: the caller vouches for it.
        let start = unsafe { arena.with_words(env, space) };

        self.loaded.clear();
        let (mut used, mut rows) = (0, 0);
        while let Some(words) = self.unloaded.next_words().filter(|&words| fits || at_most(rows, used, words) <= space)
        {
            let first_row = used + HEADER_WORDS;
            // SAFETY: `space` has room for the block with its added state words, by `needed_words` or by `at_most`.
            let count = unsafe {
                if added == 0 {
                    self.unloaded.read_into(env, start.skip(used).words_mut(words))
                } else {
                    self.load_with_state(env, roles, start.skip(first_row))
                }
            };
            let words = words - HEADER_WORDS + count * added;
            self.loaded.push(Block { start: start.skip(first_row), words, address: Address::new(0, first_row as u32) });
            (used, rows) = (first_row + words, rows + count);
        }

        let rows_per_bucket = [ROOMY / 2, ROOMY].into_iter().find(|&per| used + directory_words(rows, per) <= space);
        let buckets = buckets_for(rows, rows_per_bucket.unwrap_or(TIGHT));
        let region = Region { start: Region::align(start.skip(used)), buckets };
        // SAFETY: `space` also has room for a directory of these rows, and for its alignment.
        unsafe { region.clear() };
        self.table = Table { regions: vec![region], slabs: vec![start.pointer()] };
        for &block in &self.loaded {
            // SAFETY: the rows and the region are in the arena, which is slab 0 of this table.
            unsafe { self.indexer.add(env, &self.table, roles, block) };
        }
        if roles.kind.is_set_operation() && !self.is_last() {
            // SAFETY: the table has just been filled.
            unsafe { self.merge_unloaded(env, roles) };
        } else if Self::tracks_streamed(roles) && !self.is_last() {
            self.next_streamed[0] = self.rewrites.next(env, self.streamed[0].iter().map(|chain| chain.words).sum(), 0);
        }
    }

    /// # Safety
    /// `target` must have room for the next block's rows in the layout of `roles`.
    unsafe fn load_with_state(&mut self, env: &mut Env, roles: Roles, mut target: Row) -> usize {
        let source = &env.plan.layouts(roles.stored_side).keyed;
        let mut block = self.unloaded.next_block(env).expect("a block is left");
        // SAFETY: `start` was promised rows of this layout, and the caller vouches for the room.
        unsafe {
            block.take(source, usize::MAX, &mut self.rows);
            for &row in &self.rows {
                let body = source.body(row);
                target.words_mut(roles.stored.state).fill(0);
                target.skip(roles.stored.state).copy_from(Row::within(body), body.len());
                target = target.skip(roles.stored.state + body.len());
            }
        }
        self.rows.len()
    }

    /// A set operation must know a group's whole count in one pass, so unloaded copies of loaded rows are counted now.
    ///
    /// # Safety
    /// The table must hold the loaded rows.
    unsafe fn merge_unloaded(&mut self, env: &mut Env, roles: Roles) {
        let layout = roles.stored;
        let mut rest = self.rewrites.next(env, self.needed_words as u64, 0);
        // SAFETY: a set operation does not swap sides, so the chains have the stored layout.
        while unsafe { self.unloaded.next_rows(env, layout, &mut self.rows) } {
            select_all(&mut self.chosen, self.rows.len());
            // SAFETY: the scan has just given the rows, and the table's one region serves every hash.
            unsafe {
                env.plan.hasher.keys(layout, &self.rows, &mut self.hashes);
                self.table.look_up(
                    layout,
                    &self.rows,
                    layout.state,
                    &self.hashes,
                    &self.chosen,
                    &mut self.matcher.lookup,
                );
            }
            self.matched.fill(false);
            for hit in self.matcher.lookup.hits.drain(..) {
                let row = self.rows[hit.probe as usize];
                // SAFETY: the hit is in the table and the row in the scan's buffer, and both are private.
                self.matched[hit.probe as usize] = unsafe { self.indexer.merge(env, &self.table, roles, hit.row, row) };
            }
            let unmerged = self.rows.iter().zip(&self.matched).filter(|&(_, &merged)| !merged);
            // SAFETY: the rows are still those of the scan.
            unsafe { rest.extend(env, layout, unmerged.map(|(&row, _)| row)) };
        }
        self.unloaded = Scan::new(Vec::new(), vec![rest.seal(env)]);
    }

    /// # Safety
    /// The table must hold the loaded rows. The scan must be of the streamed side, and the same while `is_matching`.
    unsafe fn probe(
        &mut self,
        env: &mut Env,
        roles: Roles,
        scan: &mut Scan,
        already_matched: bool,
        is_matching: &mut bool,
        output: &mut Output,
    ) -> bool {
        let (plan, side) = (env.plan, roles.stored_side.other());
        let layout = &plan.layouts(side).keyed;
        loop {
            if *is_matching {
                let stream =
                    Streamed { batch: &self.batches[side as usize], input: scan.input, matched: &mut self.matched };
                // SAFETY: the hits are from this table, and the batch points into the scan's current rows.
                if unsafe { self.matcher.advance(env, &self.table, roles, stream, output) } {
                    return true;
                }
                *is_matching = false;
                // SAFETY: the scan has not been read since it gave `rows`.
                if !already_matched && Self::tracks_streamed(roles) && unsafe { self.finish_batch(env, roles, output) }
                {
                    return true;
                }
            }
            // SAFETY: the caller vouches for it.
            if !unsafe { scan.next_rows(env, layout, &mut self.rows) } {
                return false;
            }
            select_all(&mut self.chosen, self.rows.len());
            self.matched.fill(false);
            // SAFETY: the scan has just given the rows, and the table's one region serves every hash.
            unsafe {
                if plan.needs_confirmation() || roles.kind.returns_pairs() {
                    layout.unpack(&self.rows, &mut self.batches[side as usize], &mut self.scratch);
                }
                plan.hasher.keys(layout, &self.rows, &mut self.hashes);
                self.table.look_up(
                    roles.stored,
                    &self.rows,
                    layout.state,
                    &self.hashes,
                    &self.chosen,
                    &mut self.matcher.lookup,
                );
                self.matcher.begin(plan, roles);
            }
            *is_matching = true;
        }
    }

    /// Returns whether it put rows in the output.
    ///
    /// # Safety
    /// `rows` must be live rows of the streamed side.
    unsafe fn finish_batch(&mut self, env: &mut Env, roles: Roles, output: &mut Output) -> bool {
        let (side, is_last) = (roles.stored_side.other(), self.is_last());
        let (matched, layout) = (&self.matched, &env.plan.layouts(side).keyed);
        if !is_last {
            let rows_with =
                |outcome: bool| self.rows.iter().zip(matched).filter(move |&(_, &m)| m == outcome).map(|(&row, _)| row);
            // SAFETY: the caller vouches for it.
            unsafe { self.next_streamed[0].extend(env, layout, rows_with(false)) };
            if !roles.kind.settles_probe_row_once() {
                // SAFETY: the caller vouches for it.
                unsafe { self.next_streamed[1].extend(env, layout, rows_with(true)) };
            }
        }
        let keep = roles.kind.keeps(Side::Probe);
        let wanted = [is_last && keep.wants(false), keep.wants(true)];
        select(&mut self.chosen, |row| wanted[usize::from(matched[row as usize])]);
        for (index, &row) in self.chosen.iter().enumerate() {
            (self.rows[index], output.matched[index]) = (self.rows[row as usize], matched[row as usize]);
        }
        let rows = &self.rows[..self.chosen.len()];
        // SAFETY: the caller vouches for it.
        unsafe { layout.unpack(rows, output.begin_single(side, rows.len()), &mut self.scratch) };
        !rows.is_empty()
    }
}
