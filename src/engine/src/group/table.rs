//! One participant's groups: a directory over rows that are a state and a key.

use super::accumulate::{self, Cells, Operations};
use super::arena::{Arena, MAX_WORDS};
use super::spec::{Plan, StagePlan};
use crate::hash::with_equality;
use crate::rows::{Batch, Row, prefetch};
use crate::runtime::{Context, Reservation};

const FIRST_SLOTS: usize = 64;
/// Up to here the directory stays in the cache, and is kept sparse, since a collision is a mispredicted branch.
const CACHED_SLOTS: usize = 1 << 14;
/// A slot is prefetched this many rows ahead, and its group half as many.
const LOOKAHEAD: usize = 24;

/// Rows that are to be merged into a table.
#[derive(Clone, Copy)]
pub struct Arrivals<'a> {
    /// Their key records, and the hashes of those.
    pub keys: &'a [Row],
    pub hashes: &'a [u64],
    /// It has the accumulators' columns.
    pub batch: &'a Batch,
}

#[derive(Default)]
pub struct Table {
    /// The low half of a hash, above the place of a row. Zero is free.
    slots: Vec<u64>,
    rows: Arena,
    cells: Arena,
    pub groups: usize,
    /// The words that it may take.
    limit: usize,
    reservation: Reservation,
    /// For each row of the last batch: its group's state, or `ignored` if it has none.
    states: Vec<Row>,
    ignored: Vec<u64>,
    /// The rows of the last batch that began a group, and those that found none.
    created: Vec<u32>,
    pub missed: Vec<u32>,
    /// The chunk and the word at which the next group to be unloaded starts.
    cursor: (usize, usize),
}

fn slots_for(groups: usize) -> usize {
    (4 * groups).min(CACHED_SLOTS).max(groups + groups * 3 / 5 + 1).max(FIRST_SLOTS).next_power_of_two()
}

impl Table {
    pub fn words(&self) -> usize {
        self.slots.len() + self.rows.words() + self.cells.words()
    }

    /// Forgets the groups. It keeps their memory, if that is within the new limit.
    pub fn restart(&mut self, limit: usize) {
        if self.words() > limit {
            *self = Self::default();
        }
        self.slots.fill(0);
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
        let slots = Some(slots_for(self.groups + keys.len())).filter(|&slots| slots > self.slots.len()).unwrap_or(0);
        let fits = |this: &Self| {
            this.words() + slots + this.rows.growth(key_words + keys.len() * stage.initial.len(), this.limit)
                <= this.limit
        };
        self.groups == 0 || fits(self) || {
            self.rows.trim();
            fits(self)
        }
    }

    fn reserve_slots(&mut self, cx: &mut Context, groups: usize) {
        let count = slots_for(groups);
        if count <= self.slots.len() {
            return;
        }
        let _new = cx.reserve(count);
        let mut slots = vec![0; count];
        for part in self.slots.chunks(CACHED_SLOTS) {
            cx.check_interrupts();
            for &slot in part.iter().filter(|&&slot| slot != 0) {
                let mut index = (slot >> 32) as usize & (count - 1);
                while slots[index] != 0 {
                    index = (index + 1) & (count - 1);
                }
                slots[index] = slot;
            }
        }
        self.slots = slots;
    }

    /// Merges rows into their groups. Unless it `may_add` groups, it lists in `missed` the rows that have none.
    ///
    /// # Safety
    /// The table must always get this stage. The keys must be live records of it, and the batch valid.
    pub unsafe fn absorb(
        &mut self,
        cx: &mut Context,
        (plan, stage): (&Plan, &StagePlan),
        operations: &mut dyn Operations,
        arrivals: Arrivals,
        may_add: bool,
    ) {
        let (key, len) = (&stage.keyed.key, arrivals.batch.len);
        self.created.clear();
        self.missed.clear();
        self.ignored.resize(stage.initial.len(), 0);
        self.states.resize(len, Row::NONE);
        // SAFETY: the caller vouches for it, and `find` gives each row a state.
        unsafe {
            if key.fixed == 0 {
                if self.groups == 0 {
                    self.add(stage, 0, Row::at(std::ptr::dangling_mut()));
                }
                self.states.fill(self.rows.chunk(0).expect("the only group").0);
            } else {
                self.reserve_slots(cx, self.groups + if may_add { len } else { 0 });
                with_equality!(key, same => self.find(stage, arrivals, may_add, same));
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

    /// # Safety
    /// The key must be a live record of the stage.
    #[inline(always)]
    unsafe fn add(&mut self, stage: &StagePlan, row: usize, key: Row) -> (u32, Row) {
        let state_words = stage.initial.len();
        // SAFETY: the new row has room for a state and this key.
        unsafe {
            let key_words = stage.keyed.key.size(key);
            let (place, state) = self.rows.allocate(state_words + key_words, self.limit);
            if state_words > 0 {
                state.copy_from(Row::within(&stage.initial), state_words);
            }
            state.skip(state_words).copy_from(key, key_words);
            self.groups += 1;
            self.created.push(row as u32);
            (place, state)
        }
    }

    /// # Safety
    /// As for `absorb`. The directory must have a free slot beside those for the groups that may be added.
    #[inline(never)]
    unsafe fn find(&mut self, stage: &StagePlan, arrivals: Arrivals, may_add: bool, same: impl Fn(Row, Row) -> bool) {
        let Arrivals { keys, hashes, .. } = arrivals;
        let (mut slots, mut states) = (std::mem::take(&mut self.slots), std::mem::take(&mut self.states));
        let (mask, state_words, is_large) = (slots.len() - 1, stage.initial.len(), slots.len() > CACHED_SLOTS);
        for (row, ((&key, &hash), state)) in keys.iter().zip(hashes).zip(&mut states).enumerate() {
            if let Some(&[near, .., far]) = hashes.get(row + LOOKAHEAD / 2..=row + LOOKAHEAD).filter(|_| is_large) {
                prefetch(&raw const slots[far as usize & mask]);
                let (first, second) = (slots[near as usize & mask], slots[(near as usize + 1) & mask]);
                let likely = std::hint::select_unpredictable((first >> 32) as u32 == near as u32, first, second);
                let group = self.rows.at(likely as u32);
                prefetch(group.pointer());
                prefetch(group.skip(state_words + 1).pointer());
            }
            let mut index = hash as usize & mask;
            *state = loop {
                let slot = slots[index];
                if slot == 0 {
                    if !may_add {
                        self.missed.push(row as u32);
                        break Row::at(self.ignored.as_mut_ptr());
                    }
                    // SAFETY: the caller vouches for the key.
                    let (place, group) = unsafe { self.add(stage, row, key) };
                    slots[index] = hash << 32 | u64::from(place);
                    break group;
                }
                if (slot >> 32) as u32 == hash as u32 {
                    let group = self.rows.at(slot as u32);
                    if same(group.skip(state_words), key) {
                        break group;
                    }
                }
                index = (index + 1) & mask;
            };
        }
        (self.slots, self.states) = (slots, states);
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
