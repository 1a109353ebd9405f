//! The run state of a lookup.
//!
//! | State | A scan gets |
//! |---|---|
//! | Looping | All the child's rows, as in stock. This lasts until they would have paid for a table |
//! | Storing | The stored rows that may match. If it wants more, the child is read on, and those rows are stored too |
//!
//! So the child is read only as far as some scan would have read it, give or take a batch where that is harmless.

use pgrx::pg_sys::{self, CustomScanState, ExprContext, PlanState};
use winnow_engine::lookup::Table;
use winnow_engine::rows::{Batch, Column, Field, select_flagged};
use winnow_engine::runtime::{Counter, Stats};

use super::extreme::Extreme;
use super::hashing::{Hasher, NULL_HASH};
use super::{Keys, STORED_KEYS, Spec, WANTED_KEYS};
use crate::analysis::hazards::ReadAhead;
use crate::expr::datum::{Arena, Type};
use crate::node::explain::Printer;
use crate::node::plan::exprs_of;
use crate::node::statistics::{self, Counts};
use crate::node::{Execution, Started, open_own};
use crate::pg::error::{check_interrupts, guard};
use crate::pg::executor::{reset, scan_contexts};
use crate::pg::{Pg, sys};
use crate::runtime::{Host, Shared};
use crate::scan::{self, Access, Sink, Source, Wanted};

/// Storing a row takes about as long as passing it this many times through the filter.
const LOOPS_WORTH_A_BUILD: usize = 2;
/// What a scan costs before its first row, in rows.
const ROWS_WORTH_A_RESCAN: usize = 8;
/// Fewer rows than this are not worth a table.
const MIN_LOOPED_ROWS: usize = 256;
const FIRST_BATCH_ROWS: usize = 16;

/// The child, and the batch that was last read from it.
struct Child<'e> {
    node: Pg<'e, PlanState>,
    source: Source<'e>,
    wanted: Vec<Wanted>,
    batch: Batch,
    arena: Arena,
    scratch: Pg<'e, ExprContext>,
    /// The rows since its start, and the most that any scan has read since its parameters last changed.
    position: usize,
    furthest: usize,
    has_begun: bool,
    is_exhausted: bool,
}

impl Child<'_> {
    /// False at the end.
    fn read(&mut self, read_ahead: ReadAhead, (max_rows, max_bytes): (usize, usize)) -> bool {
        let limit = match read_ahead {
            // Rows that have been read before are known not to fail.
            ReadAhead::Never => {
                self.furthest.saturating_sub(self.position).clamp(1, self.position.max(FIRST_BATCH_ROWS))
            }
            _ => self.position.max(FIRST_BATCH_ROWS),
        };
        let limit = limit.min(max_rows);
        if self.batch.columns.first().is_some_and(|column| column.words.len() < limit) {
            self.batch = Batch::new(self.wanted.len(), 0..self.wanted.len(), limit.next_power_of_two());
        }
        self.batch.columns.iter_mut().for_each(Column::clear_nulls);
        (self.batch.len, self.has_begun) = (0, true);
        if self.wanted.iter().any(|column| !column.kind.by_value) {
            self.arena.reset();
            // SAFETY: the last batch is no longer in use.
            guard(|guard| unsafe { reset(guard, self.scratch) });
        }
        let mut sink = Sink {
            batch: &mut self.batch,
            arena: &mut self.arena,
            scratch: self.scratch,
            limit,
            bytes_left: max_bytes,
            is_eager: true,
            filter: None,
            rejected: 0,
            has_hidden_rows: true,
        };
        while sink.batch.len == 0 && !self.is_exhausted {
            check_interrupts();
            self.is_exhausted = !self.source.next_batch(&mut sink);
        }
        self.position += self.batch.len;
        self.furthest = self.furthest.max(self.position);
        self.batch.len > 0
    }

    /// A child with changed parameters rescans when it is next read.
    fn restart(&mut self) {
        self.source.rescan();
        (self.position, self.batch.len, self.is_exhausted) = (0, 0, false);
        if std::mem::take(&mut self.has_begun) && !self.node.awaits_rescan() {
            // SAFETY: the child is ours.
            unsafe { sys::ExecReScan(self.node) };
        }
    }
}

enum Store<'e> {
    Table { table: Box<Table>, stored: Hasher<'e>, wanted: Hasher<'e> },
    Extreme(Box<Extreme<'e>>),
}

/// What the current scan does next.
#[derive(Clone, Copy, PartialEq)]
enum Step {
    Start,
    Loop,
    /// Stored rows with the wanted hash, and then those with a NULL key.
    Matches,
    Nulls,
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
}

#[derive(Default)]
struct Counters {
    scans: u64,
    loops: u64,
    builds: u64,
    hits: u64,
    misses: u64,
    rows: u64,
    tables: Stats,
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
    store: Store<'e>,
    host: Host<'e>,
    /// The rows that loops have returned, until the table is begun.
    looped_rows: Option<usize>,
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
        let column = |(index, &kind)| Wanted { source: index, target: index, kind: Type::of(kind), is_key: false };
        let wanted: Vec<Wanted> = types.iter().enumerate().map(column).collect();
        let fields: Vec<Field> = wanted.iter().map(|column| column.kind.field()).collect();
        let is_lone = fields.len() == 1 && spec.sublink.is_some_and(|sublink| sublink.keys_decide);
        let table = Box::new(Table::new(&fields, !is_lone, node.limits().budget_bytes));
        let (batch_limits, child) = (table.batch_limits(), state.custom_ps().first().expect("a lookup has a child"));
        // SAFETY: `edit` made the scan tuple of the child's first columns, and the keys of that tuple's columns.
        let (source, scratch, store) = unsafe {
            let [scratch, context] = scan_contexts(state);
            let store = match spec.keys {
                Keys::Equal(ref keys) => {
                    let [stored, wanted] = [STORED_KEYS, WANTED_KEYS]
                        .map(|side| Hasher::new(**state, context, keys, exprs_of(scan, side), side == STORED_KEYS));
                    Store::Table { table, stored, wanted }
                }
                Keys::Extreme { function, collation } => {
                    Store::Extreme(Box::new(Extreme::new(function, types[0], collation, context)))
                }
            };
            (scan::open(child, &wanted, Access { read_ahead: spec.read_ahead, open_own }), scratch, store)
        };
        let empty = || Batch::new(fields.len(), [], 0);
        Self {
            node: state,
            returned: node.returned().to_vec(),
            budget_bytes: node.limits().budget_bytes,
            batch_limits,
            is_lone,
            child: Child {
                node: child,
                source,
                wanted,
                batch: empty(),
                arena: Arena::default(),
                scratch,
                position: 0,
                furthest: 0,
                has_begun: false,
                is_exhausted: false,
            },
            store,
            host: Host::default(),
            looped_rows: Some(0),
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
            chosen: empty(),
            counters: Counters::default(),
            fields,
            spec,
        }
    }

    /// A SubPlan's rows are stored from the start, as stock's Materialize stores them.
    fn has_paid(&self, looped_rows: usize) -> bool {
        // Where a key can fail, the first scan of the table is a loop too.
        let loops = LOOPS_WORTH_A_BUILD - usize::from(self.spec.key_can_fail);
        let price = if self.spec.is_forced { 1 } else { MIN_LOOPED_ROWS.max(loops * self.child.furthest) };
        self.spec.sublink.is_some() || looped_rows >= price
    }

    fn start(&mut self) -> Step {
        self.counters.scans += 1;
        if let Some(looped_rows) = self.looped_rows {
            self.child.restart();
            if !self.has_paid(looped_rows) {
                self.looped_rows = Some(looped_rows + ROWS_WORTH_A_RESCAN);
                self.counters.loops += 1;
                return Step::Loop;
            }
            self.looped_rows = None;
            self.counters.builds += 1;
        }
        // Stock evaluates the wanted keys only if there is a row to compare them with.
        if self.stored_rows == 0 && !self.fetch() {
            return Step::Done;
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

    /// Makes sure that the child's batch has rows that are not stored yet. False at the child's end.
    fn fetch(&mut self) -> bool {
        if !self.is_pending && !self.child.is_exhausted {
            self.is_pending = self.child.read(self.spec.read_ahead, self.batch_limits);
        }
        if let (false, Store::Table { table, .. }) = (self.is_pending, &mut self.store) {
            table.complete();
        }
        self.is_pending
    }

    /// Stores the child's batch. Returns whether the extreme rows have changed.
    fn store_batch(&mut self) -> bool {
        let batch = &self.child.batch;
        (self.is_pending, self.stored_rows) = (false, self.stored_rows + batch.len);
        let (table, stored) = match &mut self.store {
            Store::Table { table, stored, .. } => (table, stored),
            // SAFETY: the batch has just been read.
            Store::Extreme(extreme) => return unsafe { extreme.add(batch) },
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
            (Step::Loop, _) => {
                let has_rows = self.child.read(self.spec.read_ahead, self.batch_limits);
                self.looped_rows.iter_mut().for_each(|rows| *rows += self.child.batch.len);
                (self.child.batch.len, Output::Child, if has_rows { Step::Loop } else { Step::Done })
            }
            (Step::Matches | Step::Nulls, Store::Extreme(extreme)) => (extreme.rows().len, Output::Store, Step::ReadOn),
            // SAFETY: the table always gets this host.
            (step @ (Step::Matches | Step::Nulls), Store::Table { table, .. }) => unsafe {
                // Most scans stop at their first row.
                match table.next(&mut self.host, 2 * self.found + 1) {
                    0 if wants_nulls && self.is_lone => {
                        let column = &mut self.chosen.columns[0];
                        if !column.is_used() {
                            *column = Column::new(1);
                        }
                        column.set_null(0);
                        (1, Output::Chosen, Step::ReadOn)
                    }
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
                let is_table = matches!(store, Store::Table { .. });
                match self.fetch() {
                    false => (0, self.output, Step::Done),
                    true if self.spec.key_can_fail => (self.child.batch.len, Output::Child, Step::Passed),
                    true => match self.store_batch() {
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
        if let Store::Table { table, .. } = &mut self.store {
            self.counters.tables.absorb(&table.take_stats());
        }
    }

    /// Forgets all that was stored, and goes back to looping.
    fn discard(&mut self) {
        if self.looped_rows.replace(0).is_none() {
            self.collect_stats();
            match &mut self.store {
                Store::Table { table, .. } => **table = Table::new(&self.fields, !self.is_lone, self.budget_bytes),
                Store::Extreme(extreme) => extreme.clear(),
            }
            self.host.close_files();
        }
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
            (Output::Store, Store::Table { table, .. }) => table.output(),
            (Output::Store, Store::Extreme(extreme)) => extreme.rows(),
        };
        &batch.columns[self.returned[index]]
    }

    /// The table is there for the scans to come.
    fn finish(&mut self, _expects_rescan: bool) {}

    fn rescan(&mut self) {
        if self.child.node.awaits_rescan() && self.child.has_begun {
            self.discard();
        }
        self.has_keys = self.spec.sublink.is_none_or(|sublink| self.node.has_changed(sublink.param));
        (self.step, self.found) = (Step::Start, 0);
    }

    fn end_run(&mut self) {
        self.discard();
        self.step = Step::Start;
        let Counters { scans, rows, tables, .. } = std::mem::take(&mut self.counters);
        let counts = Counts {
            executions: scans,
            parallel_executions: 0,
            rows,
            spills: u64::from(tables[Counter::BytesWritten] > 0),
            bytes_spilled: tables[Counter::BytesWritten],
            early_null_stops: 0,
            bloom_rejections: tables[Counter::FilterRejected],
        };
        statistics::add(self.node.plan().to::<pg_sys::CustomScan>(), counts);
    }

    fn shared_words(&self, _participants: usize) -> usize {
        unreachable!("a lookup is not parallel aware")
    }

    unsafe fn share(&mut self, _shared: Shared<'e>) {}

    fn unshare(&mut self) {}

    fn explain(&mut self, printer: &Printer) {
        self.collect_stats();
        let Counters { loops, builds, hits, misses, tables, .. } = self.counters;
        printer.number(c"Loops Before Build", None, loops);
        printer.number(c"Builds", None, builds);
        printer.number(c"Build Rows", None, tables[Counter::BuildRows]);
        printer.number(c"Hits", None, hits);
        printer.number(c"Misses", None, misses);
        printer.number(c"Peak Memory", Some(c"kB"), tables[Counter::PeakBytes].div_ceil(1024));
        printer.number(c"Disk Used", Some(c"kB"), tables[Counter::BytesWritten].div_ceil(1024));
    }
}
