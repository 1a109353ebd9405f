//! Reading the build side into partitions, within the budget.

mod convert;

use super::env::Env;
use super::held::Held;
use super::inputs::Reader;
use super::kind::{Keep, Side};
use super::perfect_hash;
use crate::hash::{
    BUCKET_WORDS, BitmapBuilder, BloomBuilder, DistinctRows, KeyShape, PerfectHashBuilder, TIGHT, same_words,
};
use crate::rows::{Batch, Block, Row, Staging, select, select_all, select_flagged};
use crate::runtime::Counter;
use crate::storage::{Chunk, Partitions, Pool, partition_of};

/// Duplicates are first looked for at this many rows, and again each time the rows have doubled.
const FIRST_DEDUP_ROWS: usize = 1 << 15;
const PREFETCH_DISTANCE: usize = 8;
/// Sorting out the rows of fewer partitions than this share takes longer than to spill them, unless first rows matter.
const MIN_RESIDENT_SHARE: usize = 8;

pub struct Scatter {
    pub partitions: Partitions,
    pub bitmap: BitmapBuilder,
    pub perfect_hash: Option<PerfectHashBuilder>,
    /// If there is one, it gets the key of every row that goes to disk.
    pub filter: Option<BloomBuilder>,
    held: Held,
    staging: Staging,
    hashes: Vec<u64>,
    evicted_hashes: Vec<u64>,
    resident_rows: usize,
    next_dedup: usize,
    /// After looking for duplicates has failed to make room, it waits until this many rows have been seen.
    next_relief: usize,
    has_duplicates: bool,
    /// Of all rows packed, for their mean size.
    rows_seen: usize,
    words_seen: usize,
}

impl Scatter {
    #[inline(never)]
    pub fn new(env: &Env) -> Box<Self> {
        let budget = &env.budget;
        Box::new(Self {
            partitions: Partitions::new(budget.partitions, budget.partitions, Pool::new(budget.block)),
            bitmap: BitmapBuilder::default(),
            perfect_hash: perfect_hash::builder(env.plan),
            filter: None,
            held: Held::plain(env, Side::Build, false),
            staging: Staging::default(),
            hashes: Vec::new(),
            evicted_hashes: Vec::new(),
            resident_rows: 0,
            next_dedup: FIRST_DEDUP_ROWS,
            next_relief: 0,
            has_duplicates: false,
            rows_seen: 0,
            words_seen: 0,
        })
    }

    pub fn take_held(&mut self) -> Held {
        let empty = self.held.emptied();
        std::mem::replace(&mut self.held, empty)
    }

    /// Reads to the end of the input, or until anyone meets a deciding NULL.
    /// `after_first_batch` is called if this participant gets any rows.
    pub fn read_input(&mut self, env: &mut Env, after_first_batch: impl FnOnce(&mut Env)) {
        let (plan, mut after_first_batch) = (env.plan, Some(after_first_batch));
        let mut reader = Reader::open(env, 0);
        let mut batch = plan.input_batch(Side::Build);
        let (mut chosen, mut masks) = (Vec::new(), Vec::new());
        while !env.shared().deciding_null.is_set() && reader.read(env, &mut batch, None) {
            // SAFETY: the reader has just filled this batch.
            unsafe { reader.compute_keys(env, &mut batch) };
            select_all(&mut chosen, batch.len);
            if plan.null_masks(Side::Build, &batch, &mut masks) {
                // SAFETY: `Inputs` vouches for the batch.
                unsafe { self.sort_out_nulls(env, &batch, &masks) };
                select_flagged(&mut chosen, masks.iter().map(|&mask| mask == 0));
            }
            env.shared().build_rows.add(chosen.len() as u64);
            if plan.may_use_bitmap() {
                let keys = &batch.columns[plan.spec.sides[0].keys[0]].words;
                // With several participants, the merged bitmap will take as many words again.
                let spare = self.spare(env) / if env.is_alone() { 1 } else { 2 };
                let offered = chosen.len();
                self.bitmap.absorb(env, &env.shared().bitmap_range, keys, &mut chosen, spare);
                env.count(Counter::BitmapRows, offered - chosen.len());
            }
            self.offer_to_perfect_hash(env, &batch, &mut chosen);
            // SAFETY: `Inputs` vouches for the batch.
            unsafe { self.add(env, &batch, &chosen, std::iter::repeat(1)) };
            after_first_batch.take().into_iter().for_each(|call| call(env));
        }
        self.perfect_hash.iter().for_each(|own| perfect_hash::announce(env, own, self.committed(env)));
    }

    /// Leaves chosen the rows that the private perfect hash table does not take.
    fn offer_to_perfect_hash(&mut self, env: &mut Env, batch: &Batch, chosen: &mut Vec<u32>) {
        let (spare, columns) = (self.spare(env), &env.plan.spec.sides[Side::Build as usize].keys);
        let Some(own) = &mut self.perfect_hash else { return };
        let limit = perfect_hash::limit(env);
        if !own.absorb(env, batch, columns, chosen, spare, limit) {
            env.shared().beside_perfect_hash.set(u64::MAX);
            self.perfect_hash_to_rows(env);
        }
    }

    /// # Safety
    /// The batch must be a valid batch of the build side.
    unsafe fn sort_out_nulls(&mut self, env: &mut Env, batch: &Batch, masks: &[u64]) {
        let (plan, shared) = (env.plan, env.shared());
        let rows_with = |any: u64, none: u64| {
            let mut rows = Vec::new();
            select_flagged(&mut rows, masks.iter().map(|&mask| (mask & any != 0) & (mask & none == 0)));
            rows
        };
        // In a reverse NOT IN the build side is the outer one. `NULL NOT IN (SELECT ...)` is true only if the
        // subquery is empty, so such a row needs no lookup and is held back until that is known.
        let lookups_only = !plan.spec.kind.settles_build_row_once();
        let unmatchable = rows_with(if lookups_only { plan.strict_keys } else { !0 }, 0);
        env.count(Counter::NullKeyRows, unmatchable.len());
        if plan.spec.kind.keeps(Side::Build).wants(false) {
            shared.held_rows.add(unmatchable.len() as u64);
            // SAFETY: the caller vouches for it.
            unsafe { self.held.add(env, batch, &unmatchable, &mut self.staging) };
        }
        if plan.null_aware_keys == 0 || !lookups_only {
            return;
        }
        if plan.deciding_nulls != 0 && masks.contains(&plan.deciding_nulls) {
            return env.note_deciding_null();
        }
        let partial_null = rows_with(!0, plan.strict_keys);
        shared.build_rows.add(partial_null.len() as u64);
        shared.partial_null_mask.or(partial_null.iter().fold(0, |all, &row| all | masks[row as usize]));
        let layouts = plan.layouts(Side::Build);
        // SAFETY: the caller vouches for it.
        unsafe { layouts.partial_null.pack(batch, &partial_null, &mut self.staging) };
        self.store(env, |this, env, done| {
            // SAFETY: the rows have just been packed, and making room does not touch `staging`.
            unsafe { this.partitions.set_aside(env, &layouts.partial_null, &this.staging.rows[done..]) }
        });
    }

    /// In a set operation, each row stands for its entry of `copies`.
    ///
    /// # Safety
    /// The batch must be a valid batch of the build side.
    unsafe fn add(&mut self, env: &mut Env, batch: &Batch, chosen: &[u32], copies: impl Iterator<Item = u64>) {
        if chosen.is_empty() {
            return;
        }
        let plan = env.plan;
        let layout = &plan.layouts(Side::Build).keyed;
        // SAFETY: the caller vouches for it.
        unsafe { layout.pack(batch, chosen, &mut self.staging) };
        let rows = &self.staging.rows;
        if plan.spec.kind.is_set_operation() {
            // SAFETY: the rows have just been packed, with a count word.
            rows.iter().zip(copies).for_each(|(row, copies)| unsafe { row.or(plan.count_word, copies) });
        }
        // SAFETY: the rows have just been packed.
        unsafe { plan.hasher.keys(layout, rows, &mut self.hashes) };
        let last = rows[rows.len() - 1];
        self.rows_seen += rows.len();
        // SAFETY: as above.
        self.words_seen += last.words_since(rows[0]) + unsafe { layout.size(last) };

        self.store(env, |this, env, done| {
            let hashes = &this.hashes[done..];
            // SAFETY: as above, since making room does not touch `staging`.
            let added = unsafe { this.partitions.scatter(env, layout, &this.staging.rows[done..], hashes, 0) };
            let (resident, count) = (this.partitions.resident(), this.partitions.count());
            if let Some(filter) = &mut this.filter {
                // Keys in memory only add false positives, so a few are not worth sorting out.
                if resident <= count / 8 {
                    filter.insert(&hashes[..added]);
                } else {
                    this.evicted_hashes.clear();
                    this.evicted_hashes.extend_from_slice(&hashes[..added]);
                    select(&mut this.evicted_hashes, |hash| partition_of(hash, 0, count) >= resident);
                    filter.insert(&this.evicted_hashes);
                }
            }
            this.resident_rows += if resident == count {
                added
            } else if resident == 0 {
                0
            } else {
                hashes[..added].iter().filter(|&&hash| partition_of(hash, 0, count) < resident).count()
            };
            added
        });
        if self.resident_rows >= self.next_dedup {
            self.remove_duplicates(env, 3);
        }
        while self.partitions.resident() > 0 && self.committed(env) > plan.budget.room {
            self.relieve(env);
        }
    }

    /// Calls `add`, which stores staged rows from an index on, and makes room until all are stored.
    fn store(&mut self, env: &mut Env, mut add: impl FnMut(&mut Self, &mut Env, usize) -> usize) {
        self.follow_evictions(env);
        let mut done = 0;
        loop {
            self.partitions.pool.limit = self.pool_limit(env);
            done += add(self, env, done);
            if done == self.staging.rows.len() {
                return;
            }
            self.relieve(env);
        }
    }

    /// What is reserved beside the batches and the rows, and what the merged bitmap will need.
    fn extras(&self, env: &Env) -> usize {
        let merged_bitmap = if env.is_alone() { 0 } else { self.bitmap.words.len() };
        env.participant.heap_words() - env.budget.batch_words + merged_bitmap
    }

    /// What is in use, and what the directory will need.
    fn committed(&self, env: &Env) -> usize {
        self.partitions.pool.allocated + self.resident_rows * BUCKET_WORDS / TIGHT + self.extras(env)
    }

    fn spare(&self, env: &Env) -> usize {
        env.budget.room.saturating_sub(self.committed(env))
    }

    /// The rows' share of the room. Slabs cannot be given back, so it leaves space for a filter too.
    fn pool_limit(&self, env: &Env) -> usize {
        let budget = &env.budget;
        let directory = self.rows_seen * BUCKET_WORDS / TIGHT;
        let share = (self.words_seen + 1) as f64 / (self.words_seen + 1 + directory) as f64;
        let room = budget.room.saturating_sub(self.extras(env));
        let filter = if env.plan.bloom_filter && self.filter.is_none() { budget.filter() } else { 0 };
        // The first eviction allocates the filter. If that left no room for the directory of most of the rows,
        // it would force many more evictions.
        (room as f64 * share).min(room.saturating_sub(filter) as f64 * (1.0 + 15.0 * share) / 16.0) as usize
    }

    fn relieve(&mut self, env: &mut Env) {
        let starved = self.partitions.pool.is_starved;
        if !starved && self.rows_seen >= self.next_relief {
            if self.remove_duplicates(env, 8) {
                return;
            }
            self.next_relief = self.rows_seen + self.rows_seen / 2;
        }
        let count = self.partitions.count();
        let all_or_none = env.plan.spec.kind.returns_pairs() && !env.is_alone();
        let few_stay = env.plan.is_drained && self.partitions.resident() <= count / MIN_RESIDENT_SHARE;
        let evicted = if starved || all_or_none || few_stay { count } else { count + 1 - self.partitions.resident() };
        env.shared().evicted.raise_to(evicted as u64);
        self.follow_evictions(env);
    }

    pub fn follow_evictions(&mut self, env: &mut Env) {
        let (plan, resident) = (env.plan, env.resident());
        if resident == self.partitions.resident() {
            return;
        }
        if plan.bloom_filter && self.filter.is_none() {
            self.filter = Some(BloomBuilder::new(env, plan.budget.filter()));
        }
        for list in resident..self.partitions.resident() {
            self.add_to_filter(env, list);
        }
        self.partitions.evict_to(env, resident);
        self.recount();
    }

    /// Notes the keys of a partition that is about to be evicted.
    fn add_to_filter(&mut self, env: &mut Env, list: usize) {
        let Some(filter) = &mut self.filter else { return };
        let (plan, layout, mut rows) = (env.plan, &env.plan.layouts(Side::Build).keyed, Vec::new());
        env.check_interrupts();
        for mut block in self.partitions.chunks(list).iter().map(Chunk::block) {
            // SAFETY: a partition's chunks have rows of this layout.
            while unsafe { block.take(layout, plan.budget.batch_rows, &mut rows) } {
                // SAFETY: as above.
                unsafe { plan.hasher.keys(layout, &rows, &mut self.evicted_hashes) };
                filter.insert(&self.evicted_hashes);
            }
        }
    }

    fn recount(&mut self) {
        self.resident_rows = (0..self.partitions.resident()).map(|list| self.partitions.rows_in_memory(list)).sum();
    }

    /// Removes duplicate rows if the fullest partition shows that at least one in `worth` would go.
    /// Returns whether that many went.
    fn remove_duplicates(&mut self, env: &mut Env, worth: usize) -> bool {
        let kind = env.plan.spec.kind;
        let before = self.resident_rows;
        let lists = 0..self.partitions.resident();
        if (kind.settles_probe_row_once() || kind.is_set_operation())
            && let Some((rows, fullest)) = lists.clone().map(|list| (self.partitions.rows_in_memory(list), list)).max()
        {
            // It borrows the room that is kept for the directory.
            let mut seen = DistinctRows::within(before * BUCKET_WORDS / TIGHT + self.spare(env));
            self.dedup_partition(env, fullest, &mut seen);
            if (rows - self.partitions.rows_in_memory(fullest)) * worth >= rows {
                self.has_duplicates = true;
                lists.filter(|&list| list != fullest).for_each(|list| self.dedup_partition(env, list, &mut seen));
            }
            drop(env.reserve(seen.words()));
            self.recount();
        }
        self.next_dedup = FIRST_DEDUP_ROWS.max(2 * self.resident_rows);
        (before - self.resident_rows) * worth > before
    }

    fn dedup_partition(&mut self, env: &mut Env, list: usize, seen: &mut DistinctRows) {
        let plan = env.plan;
        let layout = &plan.layouts(Side::Build).keyed;
        // SAFETY: `dedup_by` gives the closures live rows of this layout, and they read within them.
        unsafe {
            let key = |row: Row, words: usize| row.skip(layout.state).words(words);
            match plan.key_shape() {
                // Confirmation may read any column, so only rows that are equal in all of them are duplicates.
                _ if plan.needs_confirmation() => self.dedup_by(env, list, seen, |row| layout.body(row)),
                KeyShape::OneWord => self.dedup_by(env, list, seen, |row| key(row, 1)),
                KeyShape::TwoWords => self.dedup_by(env, list, seen, |row| key(row, 2)),
                KeyShape::Bytes => {
                    self.dedup_by(env, list, seen, |row| key(row, layout.key.size(row.skip(layout.state))))
                }
            }
        }
    }

    fn dedup_by<'a>(
        &mut self,
        env: &mut Env,
        list: usize,
        seen: &mut DistinctRows,
        identity: impl Fn(Row) -> &'a [u64],
    ) {
        let plan = env.plan;
        let mut hashes = Vec::new();
        let counts = plan.spec.kind.counts();
        seen.clear();
        let keep = |rows: &[Row], index: usize, place: Row| {
            if index == 0 {
                hashes.clear();
                hashes.extend(rows.iter().map(|&row| plan.hasher.words(identity(row))));
            }
            hashes.get(index + PREFETCH_DISTANCE).into_iter().for_each(|&ahead| seen.prefetch(ahead));
            let row = rows[index];
            let Some(first) =
                seen.find_or_add(hashes[index], place, |other| same_words(identity(other), identity(row)))
            else {
                return true;
            };
            if counts {
                // SAFETY: `first` is the place of a row that was kept, and rows of this kind have a count word.
                unsafe { first.set(plan.count_word, first.word(plan.count_word) + row.word(plan.count_word)) };
            }
            false
        };
        // SAFETY: the partitions have rows of this layout, which are private until `publish`.
        unsafe { self.partitions.retain(env, &plan.layouts(Side::Build).keyed, list, keep) };
    }

    /// Makes the rows in memory final, and tells the other participants where they are.
    pub fn publish(&mut self, env: &mut Env) {
        let shared_extent = perfect_hash::agreed(env);
        if shared_extent.is_some() {
            self.rows_to_perfect_hash(env);
        } else {
            self.perfect_hash_to_rows(env);
        }
        self.follow_evictions(env);
        self.rows_to_bitmap(env);
        for list in 0..=self.partitions.count() {
            let share = env.state.share(env.participant.number, list);
            share.first_chunk.set(Chunk::link(self.partitions.chunks(list)).0);
            share.resident_rows.set(self.partitions.rows_in_memory(list) as u64);
        }
        // Duplicates take no slot in the directory, so where there are many it needs no extra room.
        if !self.has_duplicates {
            env.shared()
                .spare
                .add(self.spare(env).saturating_sub(shared_extent.map_or(0, |extent| extent.words())) as u64);
        }
    }

    /// The rows in memory that this participant read, if the unmatched scan will need them.
    pub fn own_blocks(&mut self, env: &Env) -> Vec<Block> {
        let mut blocks = Vec::new();
        if env.plan.spec.kind.keeps(Side::Build) != Keep::None {
            for list in 0..self.partitions.resident() {
                blocks.extend(self.partitions.chunks(list).iter().map(Chunk::block));
            }
        }
        blocks
    }
}
