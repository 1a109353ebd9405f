//! One participant's groups: a directory over rows that are a state and a key.

use super::accumulate::{self, Cells, Operations};
use super::arena::{Arena, MAX_WORDS};
use super::direct::DirectIndex;
use super::directory::Directory;
use super::spec::{Plan, StagePlan};
use crate::hash::with_equality;
use crate::rows::{Batch, Row, prefetch, select_all, touch};
use crate::runtime::{Context, Reservation};

/// Buckets and groups are prefetched this many rows ahead, unless there are so few groups that they stay in the cache.
const LOOKAHEAD: usize = 32;
const CACHED_GROUPS: usize = 2048;
/// A new group's bucket is visited twice. So many stay in the first-level cache in between.
const CACHED_BUCKETS: usize = 256;

/// Rows that are to be merged into a table.
#[derive(Clone, Copy)]
pub struct Arrivals<'a> {
    /// Those whose groups have to be searched for, in ascending order, with their key records and the hashes of those.
    pub rows: &'a [u32],
    pub keys: &'a [Row],
    pub hashes: &'a [u64],
    /// It has the accumulators' columns.
    pub batch: &'a Batch,
    /// It has the key's columns too, and `rows` is from [`Table::list_unknown`]. Otherwise that has all rows.
    pub has_keys: bool,
}

#[derive(Default)]
pub struct Table {
    directory: Directory,
    direct: DirectIndex,
    rows: Arena,
    cells: Arena,
    pub groups: usize,
    /// The words that it may take.
    limit: usize,
    reservation: Reservation,
    /// For each row of the last batch: its group's state, or `ignored` if it has none.
    states: Vec<Row>,
    ignored: Vec<u64>,
    /// The arrivals that `find_known` has a guess for, with its place, and those that it left.
    candidates: Vec<(u32, u32)>,
    others: Vec<u32>,
    /// For each arrival, the slot of its guess.
    slots: Vec<u32>,
    /// The rows of the last batch that began a group, and those that found none.
    created: Vec<u32>,
    pub missed: Vec<u32>,
    /// The chunk and the word at which the next group to be unloaded starts.
    cursor: (usize, usize),
}

impl Table {
    pub fn words(&self) -> usize {
        self.directory.words() + self.direct.words() + self.rows.words() + self.cells.words()
    }

    /// Forgets the groups. It keeps their memory, if that is within the new limit.
    pub fn restart(&mut self, limit: usize) {
        self.direct = DirectIndex::default();
        if self.words() > limit {
            *self = Self::default();
        }
        self.directory.clear();
        self.rows.clear();
        (self.cells, self.groups, self.cursor, self.limit) = (Arena::default(), 0, (0, 0), limit.min(MAX_WORDS));
    }

    /// Whether the rows would fit if each began a group. An empty table takes any.
    ///
    /// # Safety
    /// The keys must be live records of the stage.
    pub unsafe fn has_room(&mut self, stage: &StagePlan, keys: &[Row]) -> bool {
        let key = &stage.keyed.key;
        // SAFETY: the caller vouches for it.
        let key_words = |record: &Row| unsafe { key.size(*record) };
        let key_words = if key.variable { keys.iter().map(key_words).sum() } else { keys.len() * key.fixed };
        let slots = self.directory.growth(self.groups + keys.len());
        let fits = |this: &Self| {
            this.words() + slots + this.rows.growth(key_words + keys.len() * stage.initial.len(), this.limit)
                <= this.limit
        };
        self.groups == 0 || fits(self) || {
            self.rows.trim();
            self.direct.free();
            fits(self)
        }
    }

    /// Lists the rows whose groups have to be searched for. It keeps the states of the others for the next `absorb`.
    pub fn list_unknown(&mut self, stage: &StagePlan, batch: &Batch, rows: &mut Vec<u32>) {
        self.states.resize(batch.len, Row::NONE);
        if !stage.integer_key.is_some_and(|key| self.direct.look_up(&batch.columns[key], &mut self.states, rows)) {
            select_all(rows, batch.len);
        }
    }

    /// Merges rows into their groups. Unless it `may_add` groups, it lists in `missed` the rows that have none.
    ///
    /// # Safety
    /// The table must always get this stage. The keys must be live records of it, and the batch valid. If that has its
    /// keys, `list_unknown` must have been called for it since the last `restart`, and groups may be added.
    pub unsafe fn absorb(
        &mut self,
        cx: &mut Context,
        (plan, stage): (&Plan, &StagePlan),
        operations: &mut dyn Operations,
        arrivals: Arrivals,
        may_add: bool,
    ) {
        let (key, len) = (&stage.keyed.key, arrivals.batch.len);
        let (was_mostly_new, mut found) = (2 * self.created.len() > len, 0);
        let is_settled = self.created.is_empty() && (1..=CACHED_GROUPS).contains(&self.groups);
        self.created.clear();
        self.missed.clear();
        self.ignored.resize(stage.initial.len(), 0);
        self.states.resize(len, Row::NONE);
        // SAFETY: the caller vouches for it, and the two searches give each row a state.
        unsafe {
            if key.fixed == 0 {
                if self.groups == 0 {
                    add(&mut self.rows, self.limit, stage, Row::at(std::ptr::dangling_mut()));
                    self.created.push(0);
                }
                self.states.fill(self.rows.chunk(0).expect("the only group").0);
            } else {
                self.directory.reserve(cx, self.groups + if may_add { arrivals.rows.len() } else { 0 });
                let Arrivals { rows, keys, hashes, .. } = arrivals;
                let size = if was_mostly_new { CACHED_BUCKETS } else { rows.len().max(1) };
                for ((rows, keys), hashes) in rows.chunks(size).zip(keys.chunks(size)).zip(hashes.chunks(size)) {
                    let part = Arrivals { rows, keys, hashes, ..arrivals };
                    with_equality!(key, same => {
                        if is_settled {
                            self.find_cached(stage, part, same);
                        } else {
                            self.find_known(stage, part, same);
                        }
                        self.find_others(stage, part, may_add, same);
                    });
                    found += rows.len() - self.others.len();
                }
            }
            self.groups += self.created.len();
            if let Some(keys) = stage.integer_key.filter(|_| arrivals.has_keys).map(|key| &arrivals.batch.columns[key])
            {
                let spare = self.limit.saturating_sub(self.words());
                self.direct.follow(keys, &self.created, found, (self.groups, spare));
                self.direct.remember(keys, arrivals.rows, &self.states);
            }
            if self.groups > CACHED_GROUPS && arrivals.rows.len() < len && !stage.initial.is_empty() {
                touch(
                    self.states
                        .iter()
                        .flat_map(|state| [state.pointer(), state.skip(stage.initial.len() - 1).pointer()]),
                );
            }
            let targets = accumulate::Targets {
                states: &self.states,
                ignored: Row::at(self.ignored.as_mut_ptr()),
                created: &self.created,
                is_one_group: key.fixed == 0,
            };
            let mut cells = Cells { arena: &mut self.cells, limit: self.limit, fields: &plan.fields };
            for (accumulator, place) in &stage.accumulators {
                accumulate::merge(accumulator, *place, arrivals.batch, &targets, &mut cells, operations);
            }
        }
        if self.reservation.words() != self.words() {
            self.reservation = Reservation::default();
            self.reservation = cx.reserve(self.words());
        }
    }

    /// Gives their states to the rows whose group is the directory's first guess, and lists the others in ascending order.
    /// It goes in passes, so that cache misses overlap and no branch depends on whether a group is new.
    ///
    /// # Safety
    /// As for `absorb`. The directory must have been reserved.
    #[inline(never)]
    unsafe fn find_known(&mut self, stage: &StagePlan, arrivals: Arrivals, same: impl Fn(Row, Row) -> bool) {
        let (Arrivals { rows, keys, hashes, .. }, state_words) = (arrivals, stage.initial.len());
        let Self { directory, rows: groups, states, candidates, others, slots, .. } = self;
        slots.resize(hashes.len(), 0);
        candidates.resize(hashes.len(), (0, 0));
        others.resize(hashes.len(), 0);
        let (guessed, unknown, mut count) = (&mut candidates[..], &mut others[..], 0);
        hashes.iter().take(LOOKAHEAD).for_each(|&hash| directory.prefetch(hash));
        for (index, (&hash, slot)) in hashes.iter().zip(slots).enumerate() {
            hashes.get(index + LOOKAHEAD).into_iter().for_each(|&ahead| directory.prefetch(ahead));
            let place;
            (place, *slot) = directory.guess(hash);
            (guessed[count], unknown[index - count]) = ((index as u32, place), index as u32);
            count += usize::from(place != 0);
        }
        others.truncate(hashes.len() - count);
        let (guessed, states, last_word) =
            (&guessed[..count], &mut states[..], state_words + stage.keyed.key.fixed - 1);
        let fetch =
            |&(_, place): &(u32, u32)| [0, last_word].map(|word| prefetch(groups.at(place).skip(word).pointer()));
        let is_large = self.groups > CACHED_GROUPS;
        guessed.iter().take(LOOKAHEAD).for_each(|guess| _ = fetch(guess));
        for (position, &(index, place)) in guessed.iter().enumerate() {
            guessed.get(position + LOOKAHEAD).filter(|_| is_large).map(fetch);
            let group = groups.at(place);
            states[rows[index as usize] as usize] = group;
            if !same(group.skip(state_words), keys[index as usize]) {
                others.push(index);
            }
        }
        if others.len() + count > hashes.len() {
            others.sort_unstable();
        }
    }

    /// As `find_known`, in one pass. That is quicker if the groups are in the cache and few rows begin one.
    ///
    /// # Safety
    /// As for `find_known`.
    #[inline(never)]
    unsafe fn find_cached(&mut self, stage: &StagePlan, arrivals: Arrivals, same: impl Fn(Row, Row) -> bool) {
        let (Arrivals { rows, keys, hashes, .. }, state_words) = (arrivals, stage.initial.len());
        let Self { directory, rows: groups, states, others, slots, .. } = self;
        slots.resize(hashes.len(), 0);
        others.clear();
        let (directory, groups, states) = (&*directory, &*groups, &mut states[..]);
        for (index, ((&hash, &key), &row)) in hashes.iter().zip(keys).zip(rows).enumerate() {
            let group = directory.first_with_tag(hash).map(|place| groups.at(place));
            if let Some(group) = group.filter(|group| same(group.skip(state_words), key)) {
                states[row as usize] = group;
            } else {
                slots[index] = directory.guess(hash).1;
                others.push(index as u32);
            }
        }
    }

    /// # Safety
    /// As for `absorb`. The directory must have been reserved for the groups that may be added.
    #[inline(never)]
    unsafe fn find_others(
        &mut self,
        stage: &StagePlan,
        Arrivals { rows, keys, hashes, .. }: Arrivals,
        may_add: bool,
        same: impl Fn(Row, Row) -> bool,
    ) {
        let Self { directory, rows: groups, states, others, slots, created, missed, ignored, limit, .. } = self;
        let (states, slots, state_words) = (&mut states[..], &slots[..], stage.initial.len());
        for &index in others.iter() {
            let (row, key, hash) = (rows[index as usize], keys[index as usize], hashes[index as usize]);
            let has_key = |place| Some(groups.at(place)).filter(|group| same(group.skip(state_words), key));
            let found = match directory.vacancy(hash, slots[index as usize]) {
                Some(vacancy) => Err(vacancy),
                None => directory.search(hash, has_key),
            };
            states[row as usize] = match found {
                Ok(group) => group,
                Err(vacancy) if may_add => {
                    // SAFETY: the caller vouches for the key.
                    let (place, group) = unsafe { add(groups, *limit, stage, key) };
                    vacancy.fill(place);
                    created.push(row);
                    group
                }
                Err(_) => {
                    missed.push(row);
                    Row::at(ignored.as_mut_ptr())
                }
            };
        }
    }

    /// Makes `unload` start again.
    pub fn rewind(&mut self) {
        self.cursor = (0, 0);
    }

    /// Makes the batch the next groups. It points into the table. False at the end.
    ///
    /// # Safety
    /// The table must always get this stage, and the batch have storage for the stage's columns.
    pub unsafe fn unload(
        &mut self,
        (plan, stage): (&Plan, &StagePlan),
        batch: &mut Batch,
        scratch: &mut Vec<usize>,
    ) -> bool {
        let (key, state_words) = (&stage.keyed.key, stage.initial.len());
        let mut words_left = plan.budget.batch_words;
        self.states.clear();
        while let Some((start, used)) = self.rows.chunk(self.cursor.0) {
            let mut offset = self.cursor.1;
            while offset < used && self.states.len() < plan.budget.batch_rows && words_left > 0 {
                self.states.push(start.skip(offset));
                // SAFETY: a row starts here, since one ended here and the chunk has not.
                let size = state_words + unsafe { key.size(start.skip(offset + state_words)) };
                (offset, words_left) = (offset + size, words_left.saturating_sub(size));
            }
            if offset < used {
                self.cursor.1 = offset;
                break;
            }
            self.cursor = (self.cursor.0 + 1, 0);
        }
        batch.len = self.states.len();
        let cells = Cells { arena: &mut self.cells, limit: self.limit, fields: &plan.fields };
        // SAFETY: each row is a state of these accumulators, and then a key.
        unsafe {
            key.read(self.states.iter().map(|state| state.skip(state_words)), batch, scratch);
            for (accumulator, place) in &stage.accumulators {
                accumulate::unload(accumulator, *place, &self.states, &cells, batch);
            }
        }
        batch.len > 0
    }
}

/// Begins a group, and returns its place and its state.
///
/// # Safety
/// The key must be a live record of the stage.
#[inline(always)]
unsafe fn add(rows: &mut Arena, limit: usize, stage: &StagePlan, key: Row) -> (u32, Row) {
    let state_words = stage.initial.len();
    // SAFETY: the new row has room for a state and this key.
    unsafe {
        let key_words = stage.keyed.key.size(key);
        let (place, state) = rows.allocate(state_words + key_words, limit);
        if state_words > 0 {
            state.copy_from(Row::within(&stage.initial), state_words);
        }
        state.skip(state_words).copy_from(key, key_words);
        (place, state)
    }
}
