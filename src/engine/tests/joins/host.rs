//! A host made of threads and vectors.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::time::Duration;
#[cfg(not(feature = "shuttle"))]
pub use std::{
    sync::{Condvar, Mutex},
    thread,
};

#[cfg(feature = "shuttle")]
pub use shuttle::{
    sync::{Condvar, Mutex},
    thread,
};
use winnow_engine::hash::RuntimeFilter;
use winnow_engine::join::{Inputs, Join, Output, Plan, SharedState, Side, SideSpec, Tuning};
use winnow_engine::rows::{Batch, Field};
use winnow_engine::runtime::{Files, Memory, Signals, Slab, Stats};

use crate::meter;
use crate::model::{Case, ResultRow, Tuple, Value, confirm, last_rule};

#[derive(Clone, Copy, Debug)]
pub struct Setting {
    pub participants: usize,
    pub budget_bytes: usize,
    pub hash_mask: u64,
    pub bloom_filter: bool,
    /// The slabs that the participants can get.
    pub shared_slabs: usize,
    /// Each participant starts this much later than the one before.
    pub stagger: Duration,
    /// A participant's first rows are not taken until every other has rows too, or has finished.
    pub has_slow_reader: bool,
    /// The engine is told so, if there is no slow reader.
    pub is_drained: bool,
    pub probe_is_smaller: bool,
}

impl Setting {
    pub fn new(participants: usize, budget_bytes: usize) -> Self {
        Self {
            participants,
            budget_bytes,
            hash_mask: !0,
            bloom_filter: true,
            shared_slabs: usize::MAX,
            stagger: Duration::ZERO,
            has_slow_reader: false,
            is_drained: false,
            probe_is_smaller: false,
        }
    }
}

/// Filled with a pattern, so that a read of fresh or freed memory shows.
///
/// Whichever thread unmaps a slab last frees it. So the meter ignores that, and credits the maker when it releases.
struct Allocation(*mut [u64]);

// SAFETY: the engine's protocol decides who may touch the words.
unsafe impl Send for Allocation {}
// SAFETY: as above.
unsafe impl Sync for Allocation {}

impl Allocation {
    fn new(words: usize) -> Arc<Self> {
        Arc::new(Self(Box::into_raw(vec![0xdead_beef_dead_beef; words].into_boxed_slice())))
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the pointer came from a box, and this is its last owner.
        let words = unsafe { Box::from_raw(self.0) };
        meter::counting(false, || std::hint::black_box(words).fill(0xdead_beef_dead_beef));
    }
}

pub struct Participants {
    setting: Setting,
    slabs: Mutex<Vec<Weak<Allocation>>>,
    pinned: Mutex<Vec<Arc<Allocation>>>,
    files: Vec<Mutex<Vec<u8>>>,
    /// The participants that have neither returned a row nor finished.
    silent: AtomicUsize,
    lock: Mutex<()>,
    wake: Condvar,
}

impl Participants {
    pub fn new(setting: Setting) -> Self {
        Self {
            setting,
            slabs: Mutex::default(),
            pinned: Mutex::default(),
            files: (0..setting.participants).map(|_| Mutex::default()).collect(),
            silent: AtomicUsize::new(setting.participants),
            lock: Mutex::default(),
            wake: Condvar::new(),
        }
    }
}

pub struct Member<'a> {
    shared: &'a Participants,
    memory: Vec<Arc<Allocation>>,
    /// The size of the allocations in `memory` that this member made.
    own_bytes: isize,
}

impl<'a> Member<'a> {
    pub fn new(shared: &'a Participants) -> Self {
        Self { shared, memory: Vec::new(), own_bytes: 0 }
    }

    pub fn stop_being_silent(&mut self) {
        _ = self.shared.silent.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1));
        self.wake_all();
    }

    /// A slow reader does not take it until every other participant has a row too, or has finished.
    pub fn hand_over_first_row(&mut self) {
        let shared = self.shared;
        if shared.setting.has_slow_reader {
            self.stop_being_silent();
            self.wait_until(&|| shared.silent.load(SeqCst) == 0);
        }
    }
}

struct Tuples<'a> {
    case: &'a Case,
    /// For inputs that are split, and for those that are not.
    shared_cursors: &'a [AtomicUsize],
    cursors: Vec<AtomicUsize>,
    reads: usize,
}

pub fn fill(batch: &mut Batch, tuples: &[&Vec<Value>]) {
    batch.len = tuples.len();
    for (index, column) in batch.columns.iter_mut().enumerate().filter(|(_, column)| column.is_used()) {
        column.clear_nulls();
        for (row, tuple) in tuples.iter().enumerate() {
            match &tuple[index] {
                Value::Null => column.set_null(row),
                Value::Int(int) => column.words[row] = *int as u64,
                Value::Bytes(bytes) => {
                    (column.words[row], column.lens[row]) = (bytes.as_ptr() as u64, bytes.len() as u32)
                }
            }
        }
    }
}

// SAFETY: addresses point into the case, which outlives the join.
unsafe impl Inputs for Tuples<'_> {
    fn read(
        &mut self,
        input: usize,
        batch: &mut Batch,
        limit: usize,
        runtime_filter: Option<&mut dyn RuntimeFilter>,
    ) -> bool {
        let Case { spec, inputs } = self.case;
        let cursor = if spec.split[input] { &self.shared_cursors[input] } else { &self.cursors[input] };
        let mut tuples: Vec<_> = inputs[input].iter().skip(cursor.fetch_add(limit, SeqCst)).take(limit).collect();
        let offered = tuples.len();
        // With no runtime filter for some batches, both ways of reading are tested.
        if let Some(runtime_filter) = runtime_filter.filter(|_| offered > 0 && !self.reads.is_multiple_of(3))
            && runtime_filter.wants(offered)
        {
            let keys = spec.sides[1].keys.iter().copied();
            let (mut keys, mut needed) = (Batch::new(batch.columns.len(), keys, offered), vec![true; offered]);
            fill(&mut keys, &tuples);
            // SAFETY: the batch has the key columns, which point into the case.
            unsafe { runtime_filter.apply(&keys, &mut needed) };
            tuples = tuples.into_iter().zip(needed).filter_map(|(tuple, needed)| needed.then_some(tuple)).collect();
        }
        self.reads += 1;
        fill(batch, &tuples);
        thread::yield_now();
        offered > 0
    }

    unsafe fn compute_keys(&mut self, _: usize, _: &mut Batch) {}

    unsafe fn confirm(&mut self, pairs: &Output, matches: &mut [bool]) {
        let spec = &self.case.spec;
        for (row, matches) in matches.iter_mut().enumerate() {
            let [build, probe] = [0, 1].map(|side| {
                let fields = &spec.sides[side].fields;
                value_at(&pairs.sides[side], fields, fields.len() - 1, row)
            });
            *matches = confirm(spec.check, &build, &probe, last_rule(spec));
        }
    }
}

// SAFETY: an allocation lives while a member or `pinned` holds it.
unsafe impl Memory for Member<'_> {
    fn allocate_shared(&mut self, words: usize) -> Option<Slab> {
        let mut slabs = self.shared.slabs.lock().unwrap();
        if slabs.len() >= self.shared.setting.shared_slabs {
            return None;
        }
        let base = self.allocate_private(words);
        let allocation = self.memory.last().unwrap();
        slabs.push(Arc::downgrade(allocation));
        self.shared.pinned.lock().unwrap().push(allocation.clone());
        Some(Slab { number: slabs.len() as u16 - 1, base })
    }

    fn allocate_private(&mut self, words: usize) -> *mut u64 {
        self.memory.push(Allocation::new(words));
        self.own_bytes += 8 * words as isize;
        self.memory.last().unwrap().0.cast()
    }

    fn map_slabs(&mut self) -> Vec<*mut u64> {
        let slabs: Vec<_> =
            self.shared.slabs.lock().unwrap().iter().map(|slab| slab.upgrade().expect("not retired")).collect();
        self.memory.extend(slabs.iter().cloned());
        slabs.iter().map(|slab| slab.0.cast()).collect()
    }

    fn retire_slabs(&mut self) {
        self.shared.pinned.lock().unwrap().clear();
    }

    fn release(&mut self) {
        self.memory.clear();
        meter::note(-std::mem::take(&mut self.own_bytes));
    }
}

// SAFETY: a file is a vector that only `write_at` changes.
unsafe impl Files for Member<'_> {
    fn write_at(&mut self, participant: usize, offset: u64, data: &[u8]) {
        let mut file = self.shared.files[participant].lock().unwrap();
        let end = offset as usize + data.len();
        if file.len() < end {
            meter::counting(false, || file.resize(end, 0));
        }
        file[offset as usize..end].copy_from_slice(data);
    }

    fn read_at(&mut self, participant: usize, offset: u64, data: &mut [u8]) {
        data.copy_from_slice(&self.shared.files[participant].lock().unwrap()[offset as usize..][..data.len()]);
    }
}

// SAFETY: a wait that times out panics.
unsafe impl Signals for Member<'_> {
    fn check_interrupts(&mut self) {}

    fn wait_until(&mut self, ready: &dyn Fn() -> bool) {
        let guard = self.shared.lock.lock().unwrap();
        let (guard, wait) = self.shared.wake.wait_timeout_while(guard, Duration::from_secs(60), |()| !ready()).unwrap();
        drop(guard);
        assert!(!wait.timed_out(), "deadlock");
    }

    fn wake_all(&mut self) {
        let _guard = self.shared.lock.lock().unwrap();
        self.shared.wake.notify_all();
    }
}

pub fn value_at(batch: &Batch, fields: &[Field], index: usize, row: usize) -> Value {
    let column = &batch.columns[index];
    let len = match fields[index] {
        _ if column.nulls[row] => return Value::Null,
        Field::Word(_) => return Value::Int(column.words[row] as i64),
        Field::Pair => 16,
        Field::Bytes => column.lens[row] as usize,
    };
    // SAFETY: the engine's output is valid until it is next called.
    Value::Bytes(unsafe { std::slice::from_raw_parts(column.words[row] as *const u8, len) }.to_vec())
}

fn drain(join: &mut Join, plan: &Plan, member: &mut Member, tuples: &mut Tuples) -> Vec<ResultRow> {
    let spec = &tuples.case.spec;
    let mut rows = Vec::new();
    while meter::counting(true, || join.advance(plan, member, tuples)) {
        if rows.is_empty() {
            member.hand_over_first_row();
        }
        let output = join.output();
        assert!(output.len > 0);
        let tuple = |side: Side, row: usize| -> Option<Tuple> {
            let SideSpec { fields, payload, .. } = &spec.sides[side as usize];
            output.side(side).map(|batch| payload.iter().map(|&column| value_at(batch, fields, column, row)).collect())
        };
        let mark = |row: usize| spec.kind.marked_side().map(|_| output.matched[row]);
        rows.extend((0..output.len).map(|row| (tuple(Side::Build, row), tuple(Side::Probe, row), mark(row))));
    }
    if rows.is_empty() {
        member.stop_being_silent();
    }
    rows
}

pub struct Outcome {
    pub rows: Vec<ResultRow>,
    /// The rows of a second probe of the same table, if the join allowed one.
    pub rewound: Option<Vec<ResultRow>>,
    pub stats: Stats,
    /// The most that any participant had taken from the heap.
    pub peak_bytes: usize,
}

pub fn run(case: &Case, setting: Setting) -> Outcome {
    let Setting { participants, budget_bytes, hash_mask, bloom_filter, probe_is_smaller, .. } = setting;
    let is_drained = setting.is_drained && !setting.has_slow_reader;
    let plan = Plan::new(
        case.spec.clone(),
        Tuning {
            budget_bytes,
            seed: 7,
            hash_mask,
            bloom_filter,
            is_drained,
            probe_starts_at_once: true,
            probe_is_smaller,
            may_peek: true,
            keeps_order: false,
        },
    );
    let cursors = || case.inputs.iter().map(|_| AtomicUsize::new(0)).collect();
    let (shared, shared_cursors): (_, Vec<_>) = (Participants::new(setting), cursors());
    let mut words = vec![0u64; SharedState::words(&plan, participants)];
    let address = words.as_mut_ptr() as usize;
    // SAFETY: the words are zeroed, and outlive the threads.
    let state = || unsafe { SharedState::at(address as *mut u64, &plan, participants) };
    let peak_bytes = AtomicUsize::new(0);
    let participate = |number: usize| {
        thread::sleep(setting.stagger * number as u32);
        let mut member = Member::new(&shared);
        let mut tuples = Tuples { case, shared_cursors: &shared_cursors, cursors: cursors(), reads: 0 };
        // SAFETY: this thread uses the join with one plan, host and set of inputs, which nothing else touches.
        let mut join = meter::counting(true, || unsafe { Join::new(&plan, state()) });
        let rows = drain(&mut join, &plan, &mut member, &mut tuples);
        join.report();
        let rewound = join.rewind(&plan, &mut member, &mut tuples).then(|| {
            shared_cursors[1].store(0, SeqCst);
            tuples.cursors[1].store(0, SeqCst);
            drain(&mut join, &plan, &mut member, &mut tuples)
        });
        peak_bytes.fetch_max(meter::peak_bytes(), SeqCst);
        (rows, rewound)
    };
    let (rows, mut rewound): (Vec<_>, Vec<_>) = thread::scope(|scope| {
        let threads: Vec<_> = (0..participants).map(|number| scope.spawn(move || participate(number))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).unzip()
    });
    Outcome {
        rows: rows.concat(),
        rewound: rewound.pop().flatten(),
        stats: state().stats(),
        peak_bytes: peak_bytes.into_inner(),
    }
}
