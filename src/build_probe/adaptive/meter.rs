//! What a Nested Loop has spent, and what a hash table would cost. Prices are rough nanoseconds, and the work is counted.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use pgrx::pg_sys::{NestLoop, NodeTag, PlanState, SeqScanState};
use winnow_engine::rows::Batch;

use super::super::backlog::Backlog;
use crate::pg::tables::Size;
use crate::pg::{Pg, globals, sys};

/// What the loop spends on an outer row beyond what a hash join does, apart from the inner side.
const OUTER_ROW: f64 = 60.0;
const INDEX_SEARCH: f64 = 150.0;
const INDEX_ROW: f64 = 60.0;
/// For each page that a search visits, if that is in the processor's cache and if not. In a large table only the top
/// levels of the index are.
const VISITED_PAGE: [f64; 2] = [120.0, 800.0];
const MAX_CACHED_PAGES: f64 = 2048.0;
const CACHED_LEVELS: f64 = 2.0;
/// A search visits about so many pages, and one for each row. Any more are leaves whose entries it has tested in vain.
const SEARCH_PAGES: f64 = 8.0;
const FRUITLESS_PAGE: f64 = 2000.0;
const READ_PAGE: f64 = 1500.0;
const SCANNED_ROW: f64 = 40.0;

const START: f64 = 30_000.0;
/// A table may have to come from the system's cache, though the pages that an index leads to are in the server's.
const TABLE_PAGE: f64 = 1200.0;
const TABLE_ROW: f64 = 15.0;
const TABLE_ROW_FILTERED: f64 = 25.0;
const STORED_ROW: f64 = 20.0;
/// For a build row or a probe row that goes to disk and back.
const SPILLED_ROW: f64 = 80.0;
const ROW_OVERHEAD_BYTES: f64 = 21.0;

/// With no more rows in sight, the table is built once the loop has cost this many times as much.
/// So a table that is hardly used adds only that fraction to the loop's time.
const LOOPS_WORTH_A_RISK: f64 = 8.0;
const SKETCH_WORDS: usize = 4096;

/// How the table would be built.
#[derive(Clone, Copy)]
pub struct Building {
    pub participants: usize,
    /// It would store only the rows that match the backlog.
    pub needs_few_keys: bool,
    pub may_spill: bool,
}

/// Scans of the inner side, their rows, the pages that they have visited, and those that they have read in.
type Work = [f64; 4];

pub struct Meter<'e> {
    /// The inner side, below any Memoize. Its instrument counts the work.
    scan: Pg<'e, PlanState>,
    table: Option<Pg<'e, SeqScanState>>,
    budget_bytes: usize,
    prices: Work,
    size: Option<Size>,
    pages: [f64; 2],
    /// Under a Memoize: the outer columns that are its keys, and a bit for the hash of each key that has been seen.
    memo: Option<(Vec<usize>, Vec<u64>)>,
    rows: u64,
    /// At the last reset, and after the last slice.
    before: Work,
    latest: Work,
    /// The lesser of the mean cost of a scan and its cost in the last slice that had any.
    scan_cost: f64,
}

impl<'e> Meter<'e> {
    pub fn new(stock: Pg<'e, PlanState>, table: Option<Pg<'e, PlanState>>, budget_bytes: usize) -> Self {
        let (inner, params) = (stock.righttree().expect("an input"), stock.plan().to::<NestLoop>().nestParams());
        let below_memo = inner.lefttree().filter(|_| inner.tag() == NodeTag::T_MemoizeState);
        let scan = below_memo.unwrap_or(inner);
        // SAFETY: the scan has not run yet, and with no options an instrument only counts rows.
        unsafe { set!(scan, instrument: scan.instrument().unwrap_or_else(|| sys::InstrAlloc(1, 0, false)).raw()) };
        let keys = || params.iter().map(|param| param.paramval().varattno() as usize - 1).collect();
        let table: Option<Pg<SeqScanState>> = table.map(Pg::to);
        let size = table.map(|table| Size::on_disk(table.ss_currentRelation()));
        let page = VISITED_PAGE[usize::from(size.is_some_and(|size| size.pages > MAX_CACHED_PAGES))];
        Self {
            scan,
            table,
            budget_bytes,
            prices: match scan.tag() {
                _ if !params.is_empty() => {
                    [INDEX_SEARCH - CACHED_LEVELS * (page - VISITED_PAGE[0]), INDEX_ROW, page, READ_PAGE]
                }
                NodeTag::T_MaterialState | NodeTag::T_CteScanState | NodeTag::T_SeqScanState => {
                    [0.0, SCANNED_ROW, 0.0, 0.0]
                }
                // The work below any other node is not counted.
                _ => [scan.plan().total_cost() / globals::cpu_tuple_cost() * TABLE_ROW, SCANNED_ROW, 0.0, 0.0],
            },
            size,
            pages: [0.0; 2],
            memo: below_memo.map(|_| (keys(), Vec::new())),
            rows: 0,
            before: Work::default(),
            latest: Work::default(),
            scan_cost: 0.0,
        }
    }

    /// Counts the pages that a call of the loop visits.
    pub fn watch<T>(&mut self, call: impl FnOnce() -> T) -> T {
        let (before, result, after) = (globals::page_visits(), call(), globals::page_visits());
        self.pages = [0, 1].map(|kind| self.pages[kind] + (after[kind] - before[kind]) as f64);
        result
    }

    fn counts(&self) -> Work {
        let counts = self.scan.instrument().expect("`new` has added one");
        let rows = counts.ntuples() + counts.tuplecount() + counts.nfiltered1() + counts.nfiltered2();
        [counts.nloops() + f64::from(u8::from(counts.running())), rows, self.pages[0], self.pages[1]]
    }

    /// The scans since an earlier count, and their cost.
    fn since(&self, earlier: Work) -> (f64, f64) {
        let work: Work = std::array::from_fn(|kind| self.latest[kind] - earlier[kind]);
        let [scans, rows, pages, _] = work;
        let fruitless = if self.prices[2] > 0.0 { (pages - SEARCH_PAGES * scans - rows).max(0.0) } else { 0.0 };
        let cost: f64 = work.iter().zip(self.prices).map(|(count, price)| count * price).sum();
        (scans, cost.max(0.0) + fruitless * FRUITLESS_PAGE)
    }

    pub fn reset(&mut self) {
        (self.rows, self.scan_cost, self.before, self.latest) = (0, 0.0, self.counts(), self.counts());
    }

    /// The outer rows that have been looped over.
    pub fn rows(&self) -> u64 {
        self.rows
    }

    pub fn note_slice(&mut self, rows: usize) {
        let (earlier, now) = (self.latest, self.counts());
        (self.rows, self.latest) = (self.rows + rows as u64, now);
        let [(all_scans, all), (scans, cost)] = [self.before, earlier].map(|counts| self.since(counts));
        if scans > 0.0 {
            self.scan_cost = (all / all_scans).min(cost / scans);
        }
    }

    /// At least this many of some new outer rows will have to scan the inner side.
    pub fn new_keys(&mut self, batch: &Batch) -> usize {
        let Some((columns, seen)) = &mut self.memo else { return batch.len };
        seen.resize(SKETCH_WORDS, 0);
        let is_new = |&row: &usize| {
            let hash = columns.iter().map(|&column| &batch.columns[column]).fold(0u64, |hash, column| {
                let own = match column.lens[row] {
                    0 => column.words[row],
                    // SAFETY: only a value that is passed by reference has a length, and the backlog holds its bytes.
                    len => BuildHasherDefault::<DefaultHasher>::new()
                        .hash_one(unsafe { std::slice::from_raw_parts(column.words[row] as *const u8, len as usize) }),
                };
                (hash.rotate_left(29) ^ own).wrapping_mul(0x9E37_79B9_7F4A_7C15)
            });
            let (word, bit) = (&mut seen[(hash >> 46) as usize % SKETCH_WORDS], 1 << (hash >> 58));
            std::mem::replace(word, *word | bit) & bit == 0
        };
        (0..batch.len).filter(is_new).count()
    }

    /// With whether the table would spill.
    fn build_cost(&self, few_keys: Option<usize>) -> (f64, bool) {
        let storing = |rows: f64, plan: Pg<PlanState>| {
            let spills = rows * (f64::from(plan.plan().plan_width()) + ROW_OVERHEAD_BYTES) > self.budget_bytes as f64;
            (START + rows * if spills { SPILLED_ROW } else { STORED_ROW }, spills)
        };
        let rows_a_loop = (self.latest[1] - self.before[1]) / self.rows as f64;
        let Some((table, Size { pages, rows })) = self.table.zip(self.size) else {
            // Each loop reads the whole inner side.
            let (cost, spills) = storing(rows_a_loop, self.scan);
            return (cost + self.scan_cost, spills);
        };
        let passing = rows.min(table.plan().plan_rows().max(rows / 8.0));
        let (cost, spills) = storing(few_keys.map_or(passing, |keys| passing.min(keys as f64 * rows_a_loop)), **table);
        let reading = if table.plan().qual().is_empty() { TABLE_ROW } else { TABLE_ROW_FILTERED };
        (cost + pages * TABLE_PAGE + rows * reading, spills)
    }

    /// Whether to build the table. `ahead` has rows that are sure to be joined.
    pub fn has_paid(&self, ahead: Option<&Backlog>, building: Building) -> bool {
        if self.rows == 0 {
            return false;
        }
        let (cost, spills) = self.build_cost(ahead.filter(|_| building.needs_few_keys).map(Backlog::rows));
        let per_row = OUTER_ROW - if spills { SPILLED_ROW } else { 0.0 };
        let spent = self.since(self.before).1 + self.rows as f64 * per_row;
        let saved = ahead.map_or(0.0, |rows| {
            let scans = if self.memo.is_some() { rows.new_keys() } else { rows.rows() };
            rows.rows() as f64 * per_row + scans as f64 * self.scan_cost
        });
        (building.may_spill || !spills) && saved + spent / LOOPS_WORTH_A_RISK >= cost / building.participants as f64
    }
}
