//! The table behind `winnow.statements`, with an entry for each user, database and query id.
//!
//! A key has one set of entries to be in, and displaces the one that was used least recently. Finding that a statement
//! has no entry takes no lock, and writes nothing.

use std::cell::{OnceCell, UnsafeCell};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use bytemuck::Zeroable;
use pgrx::pg_sys::{CustomScan, PlannedStmt};

use super::registry;
use crate::analysis::summary::Changes;
use crate::analysis::{Reason, tree};
use crate::pg::{Pg, globals, shared_memory, sys};

const WAYS: usize = 8;
const RESERVED_SETS: usize = 512;
/// A library that is loaded late takes these 22 kB of the 100 kB that the server has to spare.
const SPARE_SETS: usize = 16;
pub const RESERVED_BYTES: usize = RESERVED_SETS * size_of::<Set>();

/// The longest reason fits.
const REASON_BYTES: usize = 84;

/// What a plan has of ours.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Used {
    /// A bit for each of [`registry::node_types`].
    nodes: u16,
    changes: Changes,
}

impl Used {
    pub fn of(statement: Pg<PlannedStmt>) -> Self {
        if tree::is_one_node(statement) {
            return Self::default();
        }
        let kinds = tree::plans(statement).into_iter().filter_map(Pg::cast::<CustomScan>).filter_map(registry::type_of);
        Self { nodes: kinds.fold(0, |nodes, kind| nodes | 1 << kind.number), changes: Changes::of(statement) }
    }

    pub fn with(self, changes: Changes) -> Self {
        Self { changes, ..self }
    }

    pub fn is_empty(self) -> bool {
        self == Self::default()
    }
}

#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub struct Entry {
    /// Zero in an entry that is free.
    pub query: i64,
    pub user: u32,
    pub database: u32,
    used_at: u64,
    /// Without us, and with us.
    pub calls: [u64; 2],
    pub seconds: [f64; 2],
    pub spills: u64,
    pub bytes_spilled: u64,
    pub is_observed: bool,
    /// Zero unless it would have been served then.
    pub gain: f32,
    nodes: u16,
    changes: u16,
    reason: [u8; REASON_BYTES],
}

impl Entry {
    /// A statement that is served has no reason not to be.
    pub fn add(&mut self, used: Used) {
        self.nodes |= used.nodes;
        self.changes |= used.changes.0;
        self.reason[0] = 0;
    }

    pub fn node_names(&self) -> Vec<&'static str> {
        let kinds = registry::node_types().iter().filter(|kind| self.nodes >> kind.number & 1 == 1);
        kinds.filter_map(|kind| kind.name.to_str().ok()).collect()
    }

    pub fn changes(&self) -> Changes {
        Changes(self.changes)
    }

    pub fn reason(&self) -> Option<&[u8]> {
        self.reason.split(|&byte| byte == 0).next().filter(|text| !text.is_empty())
    }
}

#[repr(C)]
struct Set {
    /// The hash of each entry's key.
    tags: [AtomicU64; WAYS],
    is_locked: AtomicBool,
    entries: UnsafeCell<[Entry; WAYS]>,
}

impl Set {
    /// `work` must be short, and must not fail.
    fn locked<T>(&self, work: impl FnOnce(&mut [Entry; WAYS]) -> T) -> T {
        while self.is_locked.swap(true, Acquire) {
            std::thread::yield_now();
        }
        // SAFETY: we hold the lock.
        let result = work(unsafe { &mut *self.entries.get() });
        self.is_locked.store(false, Release);
        result
    }
}

/// Empty if the server has no memory for them.
fn sets() -> &'static [Set] {
    thread_local! {
        static SETS: OnceCell<&'static [Set]> = const { OnceCell::new() };
    }
    let count = if shared_memory::is_reserved() { RESERVED_SETS } else { SPARE_SETS };
    // SAFETY: a set of zeros is free and unlocked. The planner and the executor hold no lock when they call us.
    let find = || unsafe { shared_memory::find(c"pg_winnow statements", count) }.unwrap_or_default();
    SETS.with(|sets| *sets.get_or_init(find))
}

/// An empty entry for the current user's statement, its tag and its set.
fn locate(query: i64) -> Option<(Entry, u64, &'static Set)> {
    let sets = (query != 0).then(sets)?;
    let key = Entry { query, user: sys::GetUserId().into(), database: globals::database().into(), ..Entry::zeroed() };
    // A query id is a hash already.
    let tag = query as u64 ^ (u64::from(key.user) << 32 | u64::from(key.database)).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    Some((key, tag, sets.get((tag >> 32) as usize % sets.len().max(1))?))
}

pub fn has_entry(query: i64) -> bool {
    locate(query).is_some_and(|(_, tag, set)| set.tags.iter().any(|known| known.load(Relaxed) == tag))
}

pub fn is_observed(query: i64) -> bool {
    let mut is_observed = false;
    if has_entry(query) {
        update(query, |entry| is_observed = entry.is_observed);
    }
    is_observed
}

fn change(query: i64, may_add: bool, work: impl FnOnce(&mut Entry)) {
    let Some((key, tag, set)) = locate(query) else { return };
    set.locked(|entries| {
        let known = entries.iter().position(|it| (it.query, it.user, it.database) == (query, key.user, key.database));
        let oldest = || (0..WAYS).min_by_key(|&way| entries[way].used_at).filter(|_| may_add);
        let Some(way) = known.or_else(oldest) else { return };
        let now = entries.iter().fold(0, |latest, entry| entry.used_at.max(latest)) + 1;
        entries[way] = Entry { used_at: now, ..if known.is_some() { entries[way] } else { key } };
        set.tags[way].store(tag, Relaxed);
        work(&mut entries[way]);
    });
}

/// Changes the entry of the current user's statement, if it has one. `work` must be short, and must not fail.
pub fn update(query: i64, work: impl FnOnce(&mut Entry)) {
    change(query, false, work);
}

/// The same, but it makes the entry if need be.
pub fn upsert(query: i64, work: impl FnOnce(&mut Entry)) {
    change(query, true, work);
}

pub fn note_reason(query: i64, reason: Reason) {
    let mut text = [0; REASON_BYTES];
    text.iter_mut().zip(reason.describe().0.bytes()).for_each(|(place, byte)| *place = byte);
    upsert(query, |entry| entry.reason = text);
}

pub fn read() -> Vec<Entry> {
    sets().iter().flat_map(|set| set.locked(|entries| *entries)).filter(|entry| entry.query != 0).collect()
}

pub fn reset() {
    for set in sets() {
        set.locked(|entries| {
            entries.fill(Entry::zeroed());
            set.tags.iter().for_each(|tag| tag.store(0, Relaxed));
        });
    }
}
