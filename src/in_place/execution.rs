//! The run state of a lookup.
//!
//! | State | A scan gets |
//! |---|---|
//! | Looping | All the child's rows, as in stock. This lasts until they would have paid for a table |
//! | Probing | For a SubPlan with an index: the stored rows that may match, or else what the index has. This too lasts until it would have paid for a table |
//! | Storing | The stored rows that may match. If it wants more, the child is read on, and those rows are stored too |
//!
//! So the child is read only as far as some scan would have read it, give or take a batch where that is harmless.
//! A table that has spilled may be filled further, since it is searched fastest once it is complete.

use pgrx::pg_sys::{CustomScanState, Param};
use winnow_engine::lookup::Table;
use winnow_engine::rows::{Batch, Column, Field, select_flagged};

use super::child::Child;
use super::counters::Counters;
use super::either::Either;
use super::extreme::Extreme;
use super::hashing::{Hasher, NULL_HASH};
use super::probes::{Probes, passes};
use super::{Keys, STORED_KEYS, Spec, WANTED_KEYS};
use crate::analysis::hazards::ReadAhead;
use crate::expr::datum::Type;
use crate::node::explain::Printer;
use crate::node::plan::exprs_of;
use crate::node::{Execution, Started};
use crate::pg::executor::scan_contexts;
use crate::pg::{Pg, globals};
use crate::runtime::{Host, Shared};

/// Storing a row takes about as long as passing it this many times through the filter.
const LOOPS_WORTH_A_BUILD: usize = 2;
/// What a scan costs before its first row, in rows.
const ROWS_WORTH_A_RESCAN: usize = 8;
/// Fewer rows than this are not worth a table.
const MIN_LOOPED_ROWS: usize = 256;
/// Probes that turn out not to be enough are a loss against stock's hashed SubPlan. They get this share of its cost.
const HASHED_PROBED_SHARE: f64 = 0.04;

enum Store<'e> {
    Table { table: Box<Table>, stored: Hasher<'e>, wanted: Hasher<'e> },
    Either(Box<Either<'e>>),
    Extreme(Box<Extreme<'e>>),
}

impl Store<'_> {
    /// Whether the test holds for any of its tables. All are asked.
    fn any_table(&mut self, mut test: impl FnMut(&mut Table) -> bool) -> bool {
        match self {
            Store::Table { table, .. } => test(table),
            Store::Either(either) => either.tables().fold(false, |holds, table| test(table) | holds),
            Store::Extreme(_) => false,
        }
    }
}

/// What the current scan does next.
#[derive(Clone, Copy, PartialEq)]
enum Step {
    Start,
    Loop,
    /// Stored rows with the wanted hash, and then those with a NULL key.
    Matches,
    Nulls,
    /// The NULL that stands for all, and nothing after it.
    LastNull,
    /// Rows that are not stored yet.
    ReadOn,
    /// The child's batch has been returned whole, so stock's expression has passed it.
    Passed,
    Done,
}

/// Which batch the node has returned.
#[derive(Clone, Copy)]
enum Output {
    Child,
    Chosen,
    Store,
    Probe,
}

pub struct Lookup<'e> {
    node: Pg<'e, CustomScanState>,
    spec: Spec,
    returned: Vec<usize>,
    fields: Vec<Field>,
    /// It serves a SubPlan with one column. Then one row stands for all NULLs, and none is stored.
    is_lone: bool,
    budget_bytes: usize,
    batch_limits: (usize, usize),
    child: Child<'e>,
    probes: Option<Probes<'e>>,
    /// What the probes may cost, in their unit, before the child is read.
    probe_budget: f64,
    /// The wanted keys are parameters, so computing them cannot fail.
    wants_params: bool,
    store: Store<'e>,
    host: Host<'e>,
    /// The rows that loops have returned, until the table is begun.
    looped_rows: Option<usize>,
    loops: u64,
    /// The child's batch is not stored yet.
    is_pending: bool,
    stored_rows: usize,
    has_stored_null: bool,
    /// The SubPlan has set the keys for this scan.
    has_keys: bool,
    /// `None` stands for every row.
    wanted: Option<u32>,
    step: Step,
    /// The rows that this scan has returned.
    found: usize,
    output: Output,
    hashes: Vec<u32>,
    rows: Vec<u32>,
    chosen: Batch,
    counters: Counters,
}

impl<'e> Lookup<'e> {
    pub fn new(node: &Started<'e>, spec: Spec) -> Self {
        let (state, scan) = (node.state(), node.scan());
        let types: Vec<_> = scan.custom_scan_tlist().iter().map(|entry| entry.expr().result_type()).collect();
        let kinds: Vec<Type> = types.iter().map(|&kind| Type::of(kind)).collect();
        let fields: Vec<Field> = kinds.iter().map(|kind| kind.field()).collect();
        let is_lone = fields.len() == 1 && spec.sublink.is_some_and(|sublink| sublink.keys_decide);
        let table = Box::new(Table::new(&fields, !is_lone, node.limits().budget_bytes));
        let (batch_limits, child) = (table.batch_limits(), state.lefttree().expect("a lookup has a child"));
        // SAFETY: `edit` made the scan tuple of the child's first columns, and the keys of that tuple's columns.
        let (child, probes, store) = unsafe {
            let [scratch, context] = scan_contexts(state);
            let store = match spec.keys {
                Keys::Equal(ref keys) if keys.iter().any(|key| key.arm > 0) => {
                    let (exprs, budget) =
                        ([STORED_KEYS, WANTED_KEYS].map(|side| exprs_of(scan, side)), node.limits().budget_bytes);
                    Store::Either(Box::new(Either::new((**state, context), (keys, exprs), &fields, budget)))
                }
                Keys::Equal(ref keys) => {
                    let [stored, wanted] = [STORED_KEYS, WANTED_KEYS]
                        .map(|side| Hasher::new(**state, context, keys, exprs_of(scan, side), side == STORED_KEYS));
                    Store::Table { table, stored, wanted }
                }
                Keys::Extreme { function, kind, collation } => {
                    Store::Extreme(Box::new(Extreme::new(function, [types[0], kind], collation, context)))
                }
                Keys::Parameters { .. } => unreachable!("results have a run state of their own"),
            };
            (
                Child::new(child, &kinds, spec.read_ahead, scratch),
                Probes::new(state, &kinds, spec.sublink.is_some_and(|sublink| sublink.nulls_matter), scratch),
                store,
            )
        };
        let probed_share =
            if spec.sublink.is_some_and(|sublink| sublink.was_hashed) { HASHED_PROBED_SHARE } else { 1.0 };
        Self {
            node: state,
            returned: node.returned().to_vec(),
            budget_bytes: node.limits().budget_bytes,
            batch_limits,
            is_lone,
            probe_budget: probed_share * child.node.plan().total_cost() / globals::cpu_tuple_cost(),
            wants_params: exprs_of(scan, WANTED_KEYS).iter().all(|key| key.without_relabel().is::<Param>()),
            child,
            probes,
            store,
            host: Host::default(),
            looped_rows: Some(0),
            loops: 0,
            is_pending: false,
            stored_rows: 0,
            has_stored_null: false,
            has_keys: spec.sublink.is_none(),
            wanted: None,
            step: Step::Start,
            found: 0,
            output: Output::Child,
            hashes: Vec::new(),
            rows: Vec::new(),
            chosen: Batch::new(fields.len(), [], 0),
            counters: Counters::default(),
            fields,
            spec,
        }
    }

    /// A SubPlan's rows are stored from the start, as stock's Materialize stores them.
    fn has_paid(&self, looped_rows: usize) -> bool {
        // Where a key can fail, the first scan of the table is a loop too.
        let loops = LOOPS_WORTH_A_BUILD - usize::from(self.spec.key_can_fail);
        let has_paid = looped_rows >= MIN_LOOPED_ROWS.max(loops * self.child.furthest);
        self.spec.sublink.is_some() || self.spec.build_after.map_or(has_paid, |loops| self.loops >= loops)
    }

    fn is_probing(&self) -> bool {
        let is_cheaper = |probes: &Probes| {
            self.spec.build_after.map_or(probes.cost() < self.probe_budget, |count| probes.count() < count)
        };
        !self.child.is_exhausted && self.probes.as_ref().is_some_and(is_cheaper)
    }

    fn start(&mut self) -> Step {
        self.counters.scans += 1;
        if let Some(looped_rows) = self.looped_rows {
            self.child.restart();
            if !self.has_paid(looped_rows) {
                (self.looped_rows, self.loops) = (Some(looped_rows + ROWS_WORTH_A_RESCAN), self.loops + 1);
                (self.counters.loops, self.wanted) = (self.counters.loops + 1, None);
                return Step::Loop;
            }
            self.looped_rows = None;
        }
        self.read_ahead();
        if self.has_stored_null
            && self.is_lone
            && self.has_keys
            && self.spec.sublink.is_some_and(|sublink| sublink.null_decides)
        {
            return Step::LastNull;
        }
        // Stock evaluates the wanted keys only if there is a row to compare them with.
        if self.stored_rows == 0 && !(self.wants_params && self.is_probing()) && !self.fetch() {
            return Step::Done;
        }
        if let Store::Either(either) = &mut self.store {
            either.find();
        }
        let Store::Table { table, wanted, .. } = &mut self.store else { return Step::Matches };
        self.wanted = None;
        if self.has_keys {
            // SAFETY: these keys read only parameters.
            unsafe { wanted.each(&self.chosen, 1, |hash| self.wanted = Some(hash)) };
        }
        if self.wanted == Some(NULL_HASH) {
            // `NULL IN (SELECT y ...)` is NULL if there is any row, but `(NULL, 1) IN (...)` may be false.
            if self.spec.sublink.is_none_or(|sublink| !sublink.nulls_matter) {
                return Step::Done;
            }
            self.wanted = None;
        }
        // SAFETY: the table always gets this host.
        unsafe { table.find(&mut self.host, self.wanted) };
        Step::Matches
    }

    fn read_ahead(&mut self) {
        let is_harmless = self.spec.read_ahead != ReadAhead::Never && !self.spec.key_can_fail;
        if is_harmless && self.store.any_table(Table::is_worth_doubling) {
            let goal = 2 * self.stored_rows;
            while self.stored_rows < goal && self.fetch() {
                self.store_batch();
            }
        }
    }

    /// The next rows of a loop. Comparing the hashes of integers takes less than stock's expression does.
    fn next_of_loop(&mut self) -> (usize, Output, Step) {
        if !self.child.read(self.batch_limits) {
            return (0, Output::Child, Step::Done);
        }
        let batch = &self.child.batch;
        self.looped_rows.iter_mut().for_each(|rows| *rows += batch.len);
        match &mut self.store {
            Store::Table { stored, wanted, .. } if stored.is_quick() && !self.spec.key_can_fail => {
                self.hashes.clear();
                // SAFETY: the wanted keys read only parameters, and the batch has just been read.
                unsafe {
                    if self.wanted.is_none() {
                        wanted.each(&self.chosen, 1, |hash| self.wanted = Some(hash));
                    }
                    stored.each(batch, batch.len, |hash| self.hashes.push(hash));
                }
                (self.choose(), Output::Chosen, Step::Loop)
            }
            _ => (batch.len, Output::Child, Step::Loop),
        }
    }

    /// What the index has for the wanted value. A row that it finds is stored, since values repeat.
    fn probe(&mut self, hash: u32) -> (usize, Output, Step) {
        let (Some(probes), Store::Table { table, stored, wanted }) = (&mut self.probes, &mut self.store) else {
            unreachable!("only a table has probes")
        };
        // SAFETY: the wanted key reads only parameters, and only integers have windows.
        let integer = probes.has_windows().then(|| unsafe { wanted.integer() });
        let is_known = integer.is_some_and(|value| probes.knows(value));
        self.counters.probes += u64::from(!is_known);
        // SAFETY: the batch has just been read, and the table always gets this host.
        let store = |batch: &Batch| unsafe {
            self.hashes.clear();
            stored.each(batch, batch.len, |hash| self.hashes.push(hash));
            select_flagged(&mut self.rows, (0..batch.len).map(|row| passes(batch, row)));
            table.add(&mut self.host, batch, &self.rows, &self.hashes);
        };
        if !is_known && integer.is_some_and(|value| probes.read_window(value, store)) {
            // SAFETY: as above.
            unsafe { table.find(&mut self.host, Some(hash)) };
            return (0, self.output, Step::Matches);
        }
        let max_cost = if self.spec.build_after.is_some() { f64::INFINITY } else { self.probe_budget };
        let Some(is_found) = (if is_known { Some(false) } else { probes.find(max_cost) }) else {
            return (0, self.output, Step::ReadOn);
        };
        if is_found {
            // SAFETY: the row has just been read, and the table always gets this host.
            unsafe { table.add(&mut self.host, probes.row(), &[0], &[hash]) };
            return (1, Output::Probe, Step::Done);
        }
        let Some(is_new) = (if self.has_stored_null { Some(false) } else { probes.has_null(max_cost) }) else {
            return (0, self.output, Step::ReadOn);
        };
        self.has_stored_null |= is_new;
        (0, self.output, if is_new { Step::LastNull } else { Step::Done })
    }

    fn null_row(&mut self, next: Step) -> (usize, Output, Step) {
        let column = &mut self.chosen.columns[0];
        if !column.is_used() {
            *column = Column::new(1);
        }
        column.set_null(0);
        (1, Output::Chosen, next)
    }

    /// Makes sure that the child's batch has rows that are not stored yet. False at the child's end.
    fn fetch(&mut self) -> bool {
        if !self.is_pending && !self.child.is_exhausted {
            self.counters.builds += u64::from(self.stored_rows == 0);
            self.is_pending = self.child.read(self.batch_limits);
        }
        if !self.is_pending {
            self.store.any_table(|table| {
                table.complete();
                true
            });
        }
        self.is_pending
    }

    /// Stores the child's batch. Returns whether the extreme rows have changed.
    fn store_batch(&mut self) -> bool {
        let batch = &mut self.child.batch;
        (self.is_pending, self.stored_rows) = (false, self.stored_rows + batch.len);
        let (table, stored) = match &mut self.store {
            Store::Table { table, stored, .. } => (table, stored),
            // SAFETY: the batch has just been read.
            Store::Extreme(extreme) => return unsafe { extreme.add(batch) },
            Store::Either(either) => {
                // SAFETY: as above.
                unsafe { either.add(batch) };
                return false;
            }
        };
        self.hashes.clear();
        // SAFETY: as above.
        unsafe { stored.each(batch, batch.len, |hash| self.hashes.push(hash)) };
        // A row with a NULL key matters only to a SubPlan.
        let keeps_nulls = self.spec.sublink.is_some() && !self.is_lone;
        self.has_stored_null |= self.hashes.contains(&NULL_HASH);
        let is_kept = |&hash: &u32| hash != NULL_HASH || keeps_nulls;
        select_flagged(&mut self.rows, self.hashes.iter().map(is_kept));
        // SAFETY: as above, and the table always gets this host.
        unsafe { table.add(&mut self.host, batch, &self.rows, &self.hashes) };
        false
    }

    /// The rows of the batch that was just stored that this scan must see.
    fn choose(&mut self) -> usize {
        let (wanted, wants_nulls) = (self.wanted, self.wants_nulls());
        let may_match = |&hash: &u32| wanted.is_none_or(|wanted| hash == wanted || (wants_nulls && hash == NULL_HASH));
        select_flagged(&mut self.rows, self.hashes.iter().map(may_match));
        for (to, from) in
            self.chosen.columns.iter_mut().zip(&self.child.batch.columns).filter(|_| !self.rows.is_empty())
        {
            if to.words.len() < self.rows.len() {
                *to = Column::new(from.words.len());
            }
            to.gather(from, &self.rows, true);
        }
        self.rows.len()
    }

    fn wants_nulls(&self) -> bool {
        self.spec.sublink.is_some_and(|sublink| sublink.nulls_matter) && (self.wanted.is_some() || self.is_lone)
    }

    /// Whether the left side is a lone NULL, which any one row has compared as NULL.
    fn is_decided(&self) -> bool {
        self.is_lone
            && self.has_keys
            && self.wanted.is_none()
            && self.found > 0
            && matches!(self.store, Store::Table { .. })
    }

    /// Takes one step, and returns the number of rows that it has found.
    #[inline]
    fn step(&mut self) -> usize {
        let wants_nulls = self.has_stored_null && self.wants_nulls();
        let (len, output, next) = match (self.step, &mut self.store) {
            (Step::Done, _) => return 0,
            (Step::Start, _) => (0, self.output, self.start()),
            (Step::Loop, _) => self.next_of_loop(),
            (Step::LastNull, _) => self.null_row(Step::Done),
            (Step::Matches | Step::Nulls, Store::Extreme(extreme)) => (extreme.rows().len, Output::Store, Step::ReadOn),
            (Step::Matches | Step::Nulls, Store::Either(either)) => match either.next() {
                0 => (0, Output::Store, Step::ReadOn),
                len => (len, Output::Store, Step::Matches),
            },
            // SAFETY: the table always gets this host.
            (step @ (Step::Matches | Step::Nulls), Store::Table { table, .. }) => unsafe {
                // Most scans stop at their first row.
                match table.next(&mut self.host, 2 * self.found + 1) {
                    0 if wants_nulls && self.is_lone => self.null_row(Step::ReadOn),
                    0 if step == Step::Matches && wants_nulls => {
                        table.find(&mut self.host, Some(NULL_HASH));
                        (0, Output::Store, Step::Nulls)
                    }
                    0 => (0, Output::Store, Step::ReadOn),
                    len => (len, Output::Store, step),
                }
            },
            (Step::Passed, _) => {
                self.store_batch();
                (0, self.output, Step::ReadOn)
            }
            (Step::ReadOn, store) => {
                let (is_table, is_either) = (matches!(store, Store::Table { .. }), matches!(store, Store::Either(_)));
                match self.wanted.filter(|_| self.is_probing()) {
                    Some(hash) => self.probe(hash),
                    None if !self.fetch() => (0, self.output, Step::Done),
                    None if self.spec.key_can_fail || is_either => (self.child.batch.len, Output::Child, Step::Passed),
                    None => match self.store_batch() {
                        _ if is_table => (self.choose(), Output::Chosen, Step::ReadOn),
                        has_changed => (0, self.output, if has_changed { Step::Matches } else { Step::ReadOn }),
                    },
                }
            }
        };
        (self.output, self.step) = (output, next);
        len
    }

    fn collect_stats(&mut self) {
        match &mut self.store {
            Store::Table { table, .. } => self.counters.tables.absorb(&table.take_stats()),
            Store::Either(either) => self.counters.tables.absorb(&either.take_stats()),
            Store::Extreme(_) => {}
        }
    }

    /// Forgets all that was stored, and goes back to looping.
    fn discard(&mut self) {
        if self.looped_rows.replace(0).is_none() {
            self.collect_stats();
            match &mut self.store {
                Store::Table { table, .. } => **table = Table::new(&self.fields, !self.is_lone, self.budget_bytes),
                Store::Either(either) => either.clear(),
                Store::Extreme(extreme) => extreme.clear(),
            }
            self.host.close_files();
            self.probes.iter_mut().for_each(Probes::forget);
        }
        self.loops = 0;
        (self.is_pending, self.stored_rows, self.has_stored_null, self.child.furthest) = (false, 0, false, 0);
    }
}

// SAFETY: each batch has the columns of the scan tuple, and changes only in `advance`, `rescan` and `end_run`.
unsafe impl<'e> Execution<'e> for Lookup<'e> {
    fn advance(&mut self) -> Option<usize> {
        let is_first = self.found == 0 && self.step != Step::Done;
        let mut len = 0;
        while len == 0 && self.step != Step::Done && !self.is_decided() {
            len = self.step();
        }
        if is_first && self.looped_rows.is_none() {
            *if len > 0 { &mut self.counters.hits } else { &mut self.counters.misses } += 1;
        }
        (self.found, self.counters.rows) = (self.found + len, self.counters.rows + len as u64);
        (len > 0).then_some(len)
    }

    fn column(&self, index: usize) -> &Column {
        let batch = match (self.output, &self.store) {
            (Output::Child, _) => &self.child.batch,
            (Output::Chosen, _) => &self.chosen,
            (Output::Probe, _) => self.probes.as_ref().expect("a probe has run").row(),
            (Output::Store, Store::Table { table, .. }) => table.output(),
            (Output::Store, Store::Either(either)) => either.output(),
            (Output::Store, Store::Extreme(extreme)) => extreme.rows(),
        };
        &batch.columns[self.returned[index]]
    }

    /// The table is there for the scans to come.
    fn finish(&mut self, _expects_rescan: bool) {}

    fn rescan(&mut self) {
        if self.child.node.awaits_rescan() {
            self.discard();
        }
        self.has_keys = self.spec.sublink.is_none_or(|sublink| self.node.has_changed(sublink.param));
        (self.step, self.found) = (Step::Start, 0);
    }

    fn end_run(&mut self) {
        self.discard();
        self.step = Step::Start;
        std::mem::take(&mut self.counters).report(self.node);
    }

    fn shared_words(&self, _participants: usize) -> usize {
        unreachable!("a lookup is not parallel aware")
    }

    unsafe fn share(&mut self, _shared: Shared<'e>) {}

    fn unshare(&mut self) {}

    fn explain(&mut self, printer: &Printer) {
        self.collect_stats();
        self.counters.explain(printer);
    }
}
