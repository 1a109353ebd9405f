//! The run state of a lookup that keeps a scalar subquery's result for each value of its parameters.
//!
//! Values count as the same only if their bytes are, since the subquery could tell 1.0 from 1.00. The table never goes
//! to disk: once full it starts again, or is given up if it has had few hits.

use std::hash::{DefaultHasher, Hash, Hasher};

use pgrx::pg_sys::{CustomScanState, ExprContext};
use winnow_engine::lookup::Table;
use winnow_engine::rows::{Batch, Column};

use super::WANTED_KEYS;
use super::child::Child;
use super::counters::Counters;
use super::hashing::RowExpr;
use crate::analysis::hazards::ReadAhead;
use crate::expr::datum::Type;
use crate::node::explain::Printer;
use crate::node::plan::exprs_of;
use crate::node::{Execution, Started};
use crate::pg::Pg;
use crate::pg::error::guard;
use crate::pg::executor::{in_context, reset, scan_contexts};
use crate::runtime::{Host, Shared};

/// A full table is worth filling again if it has had a hit for this many misses.
const MAX_MISSES_A_HIT: u64 = 8;
/// After so many misses with next to no hit, it keeps only a sample of the values, until those begin to repeat.
const MISSES_BEFORE_SAMPLING: u64 = 1024;
const SAMPLED_MISSES_A_HIT: u64 = 64;
const SAMPLED_SHARE: u32 = 16;
/// An upper bound on what the table adds to a row, and to each of its values.
const OVERHEAD_BYTES: usize = 24;
/// The SubPlan reads a second row, to see that there is none.
const TWO_ROWS: (usize, usize) = (2, usize::MAX);

struct Cache {
    table: Table,
    bytes_left: usize,
    hits: u64,
    misses: u64,
}

pub struct Results<'e> {
    node: Pg<'e, CustomScanState>,
    /// The other parameters that the subquery reads. A change of one empties the table.
    inputs: Vec<i32>,
    child: Child<'e>,
    params: Vec<RowExpr<'e>>,
    context: Pg<'e, ExprContext>,
    /// Of the result, and then of the parameters. So are the columns of `row` and of the table.
    types: Vec<Type>,
    row: Batch,
    budget_bytes: usize,
    cache: Option<Cache>,
    host: Host<'e>,
    is_given_up: bool,
    has_begun: bool,
    is_hit: bool,
    counters: Counters,
}

/// `None` for a NULL.
///
/// # Safety
/// The column's first row must be a live value of the type.
unsafe fn bytes_of(column: &Column, kind: Type) -> Option<&[u8]> {
    let (start, len) = match kind.len {
        _ if kind.by_value => (column.words.as_ptr().cast(), 8),
        len => (column.words[0] as *const u8, if len > 0 { len as usize } else { column.lens[0] as usize }),
    };
    // SAFETY: the caller vouches for it.
    (!column.nulls[0]).then(|| unsafe { std::slice::from_raw_parts(start, len) })
}

impl<'e> Results<'e> {
    pub fn new(node: &Started<'e>, inputs: Vec<i32>) -> Self {
        let (state, params) = (node.state(), exprs_of(node.scan(), WANTED_KEYS));
        let result = node.scan().custom_scan_tlist().iter().map(|entry| entry.expr());
        let types: Vec<Type> = result.chain(params.iter()).map(|expr| Type::of(expr.result_type())).collect();
        let child = state.lefttree().expect("a lookup has a child");
        // SAFETY: `edit` made the scan tuple of the child's first column. The parameters read no column.
        let (child, params, context) = unsafe {
            let [scratch, context] = scan_contexts(state);
            let params = params.iter().map(|param| RowExpr::new(**state, param)).collect();
            (Child::new(child, &types[..1], ReadAhead::Freely, scratch), params, context)
        };
        Self {
            node: state,
            inputs,
            child,
            params,
            context,
            row: Batch { len: 1, ..Batch::new(types.len(), 0..types.len(), 1) },
            types,
            budget_bytes: node.limits().budget_bytes,
            cache: None,
            host: Host::default(),
            is_given_up: false,
            has_begun: false,
            is_hit: false,
            counters: Counters::default(),
        }
    }

    /// Puts the parameters in `row`, and returns their hash.
    fn read_params(&mut self) -> u32 {
        let Self { params, context, types, row, .. } = self;
        let (none, mut hasher) = (&Batch::default(), DefaultHasher::new());
        // SAFETY: the values last until the next scan, and those of the last one are no longer in use.
        guard(|guard| unsafe {
            reset(guard, *context);
            for ((param, &kind), column) in params.iter().zip(&types[1..]).zip(&mut row.columns[1..]) {
                let value = param.value(guard, *context, none, 0);
                column.clear_nulls();
                in_context(context.ecxt_per_tuple_memory(), || {
                    kind.put(column, 0, value.unwrap_or(0).into(), value.is_none())
                });
                bytes_of(column, kind).hash(&mut hasher);
            }
        });
        hasher.finish() as u32
    }

    fn find(&mut self, hash: u32) -> bool {
        let Some(Cache { table, hits, .. }) = &mut self.cache else { return false };
        // SAFETY: the table always gets this host, and has the columns of `row`.
        unsafe {
            table.find(&mut self.host, Some(hash));
            while table.next(&mut self.host, 1) > 0 {
                let mut params = self.types.iter().zip(table.output().columns.iter().zip(&self.row.columns)).skip(1);
                if params.all(|(&kind, (known, wanted))| bytes_of(known, kind) == bytes_of(wanted, kind)) {
                    *hits += 1;
                    return true;
                }
            }
        }
        false
    }

    /// Stores the child's one row. A subquery with no row gives NULL.
    fn store(&mut self, hash: u32) {
        match self.child.batch.len {
            0 => self.row.columns[0].set_null(0),
            _ => self.row.columns[0].gather(&self.child.batch.columns[0], &[0], true),
        }
        let bytes = self.row.columns.iter().map(|column| column.lens[0] as usize + OVERHEAD_BYTES).sum();
        if let Some(full) = self.cache.as_ref().filter(|cache| cache.bytes_left < bytes) {
            self.is_given_up = full.misses > MAX_MISSES_A_HIT * full.hits;
            self.discard();
        }
        // The rest of the budget is for the table to grow in.
        let room = self.budget_bytes / 2;
        if self.is_given_up || bytes > room {
            return;
        }
        let cache = self.cache.get_or_insert_with(|| {
            self.counters.builds += 1;
            let fields = Vec::from_iter(self.types.iter().map(|kind| kind.field()));
            Cache { table: Table::new(&fields, true, self.budget_bytes), bytes_left: room, hits: 0, misses: 0 }
        });
        (cache.bytes_left, cache.misses) = (cache.bytes_left - bytes, cache.misses + 1);
        // SAFETY: the row's values are live, and the table always gets this host.
        unsafe { cache.table.add(&mut self.host, &self.row, &[0], &[hash]) };
    }

    fn collect_stats(&mut self) {
        self.cache.iter_mut().for_each(|cache| self.counters.tables.absorb(&cache.table.take_stats()));
    }

    fn discard(&mut self) {
        self.collect_stats();
        self.cache = None;
    }
}

// SAFETY: a batch has the result as its first column, and changes only in `advance`, `rescan` and `end_run`.
unsafe impl<'e> Execution<'e> for Results<'e> {
    fn advance(&mut self) -> Option<usize> {
        if std::mem::replace(&mut self.has_begun, true) {
            return (!self.is_hit && !self.child.is_exhausted && self.child.read(TWO_ROWS))
                .then_some(self.child.batch.len);
        }
        let is_sampling =
            self.cache.as_ref().is_some_and(|it| it.misses > MISSES_BEFORE_SAMPLING + SAMPLED_MISSES_A_HIT * it.hits);
        let hash = (!self.is_given_up).then(|| self.read_params());
        let hash = hash.filter(|hash| !is_sampling || hash.is_multiple_of(SAMPLED_SHARE));
        self.is_hit = hash.is_some_and(|hash| self.find(hash));
        self.counters.scans += 1;
        *if self.is_hit { &mut self.counters.hits } else { &mut self.counters.misses } += 1;
        if !self.is_hit {
            self.child.restart();
            self.child.fill(TWO_ROWS);
            hash.filter(|_| self.child.is_exhausted && self.child.batch.len <= 1)
                .into_iter()
                .for_each(|hash| self.store(hash));
        }
        let len = if self.is_hit { 1 } else { self.child.batch.len };
        self.counters.rows += len as u64;
        (len > 0).then_some(len)
    }

    fn column(&self, _index: usize) -> &Column {
        &self.cache.as_ref().filter(|_| self.is_hit).map_or(&self.child.batch, |cache| cache.table.output()).columns[0]
    }

    fn finish(&mut self, _expects_rescan: bool) {}

    fn rescan(&mut self) {
        if self.inputs.iter().any(|&param| self.node.has_changed(param)) {
            self.discard();
        }
        self.has_begun = false;
    }

    fn end_run(&mut self) {
        self.discard();
        self.host.close_files();
        self.has_begun = false;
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
