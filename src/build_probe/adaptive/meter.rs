//! What a Nested Loop has spent, and what a hash table would cost. Prices are rough nanoseconds, and the work is counted.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use pgrx::pg_sys::{NestLoop, NodeTag, PlanState, SeqScanState};
use winnow_engine::rows::Batch;

use super::super::backlog::Backlog;
use crate::pg::tables::Size;
use crate::pg::{Pg, globals, sys};

/// What the loop spends on an outer row beyond what a hash join does, apart from the inner side.
const OUTER_ROW: f64 = 60.0;
const INDEX_SEARCH: f64 = 400.0;
const INDEX_ROW: f64 = 70.0;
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

pub struct Meter<'e> {
    /// The inner side, below any Memoize. Its instrument counts the work.
    scan: Pg<'e, PlanState>,
    table: Option<Pg<'e, SeqScanState>>,
    budget_bytes: usize,
    /// The prices of starting a scan and of reading one of its rows.
    prices: [f64; 2],
    /// With whether it would spill.
    table_cost: Option<(f64, bool)>,
    /// Under a Memoize: the outer columns that are its keys, and a bit for the hash of each key that has been seen.
    memo: Option<(Vec<usize>, Vec<u64>)>,
    rows: u64,
    /// The scans and the rows that the instrument showed at the last reset, and after the last slice.
    before: [f64; 2],
    latest: [f64; 2],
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
        Self {
            scan,
            table: table.map(Pg::to),
            budget_bytes,
            prices: match scan.tag() {
                _ if !params.is_empty() => [INDEX_SEARCH, INDEX_ROW],
                NodeTag::T_MaterialState | NodeTag::T_CteScanState | NodeTag::T_SeqScanState => [0.0, SCANNED_ROW],
                // The work below any other node is not counted.
                _ => [scan.plan().total_cost() / globals::cpu_tuple_cost() * TABLE_ROW, SCANNED_ROW],
            },
            table_cost: None,
            memo: below_memo.map(|_| (keys(), Vec::new())),
            rows: 0,
            before: [0.0; 2],
            latest: [0.0; 2],
            scan_cost: 0.0,
        }
    }

    fn counts(&self) -> [f64; 2] {
        let counts = self.scan.instrument().expect("`new` has added one");
        let rows = counts.ntuples() + counts.tuplecount() + counts.nfiltered1() + counts.nfiltered2();
        [counts.nloops() + f64::from(u8::from(counts.running())), rows]
    }

    /// The scans since an earlier count, and their cost.
    fn since(&self, earlier: [f64; 2]) -> (f64, f64) {
        let [scans, rows] = [0, 1].map(|index| self.latest[index] - earlier[index]);
        (scans, scans * self.prices[0] + rows * self.prices[1])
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
    fn build_cost(&mut self) -> (f64, bool) {
        let spills = |rows: f64, plan: Pg<PlanState>| {
            rows * (f64::from(plan.plan().plan_width()) + ROW_OVERHEAD_BYTES) > self.budget_bytes as f64
        };
        let Some(table) = self.table else {
            // Each loop reads the whole inner side.
            let rows = (self.latest[1] - self.before[1]) / self.rows as f64;
            let spills = spills(rows, self.scan);
            return (START + self.scan_cost + rows * if spills { SPILLED_ROW } else { STORED_ROW }, spills);
        };
        *self.table_cost.get_or_insert_with(|| {
            let Size { pages, rows } = Size::on_disk(table.ss_currentRelation());
            let spills = spills(rows.min(table.plan().plan_rows().max(rows / 8.0)), **table);
            let reading = if table.plan().qual().is_empty() { TABLE_ROW } else { TABLE_ROW_FILTERED };
            (START + pages * TABLE_PAGE + rows * (reading + if spills { SPILLED_ROW } else { STORED_ROW }), spills)
        })
    }

    /// Whether to build the table. `ahead` has rows that are sure to be joined.
    pub fn has_paid(&mut self, ahead: Option<&Backlog>) -> bool {
        if self.rows == 0 {
            return false;
        }
        let (cost, spills) = self.build_cost();
        let per_row = OUTER_ROW - if spills { SPILLED_ROW } else { 0.0 };
        let spent = self.since(self.before).1 + self.rows as f64 * per_row;
        let saved = ahead.map_or(0.0, |rows| {
            let scans = if self.memo.is_some() { rows.new_keys() } else { rows.rows() };
            rows.rows() as f64 * per_row + scans as f64 * self.scan_cost
        });
        saved + spent / LOOPS_WORTH_A_RISK >= cost
    }
}
