//! What a grouping node costs, in the planner's units. The method is in docs/planner.md.

use pgrx::pg_sys::{self, Path};

use super::Spec;
use crate::node::path::{Cost, parallel_divisor};
use crate::pg::{Pg, globals, settings, sys};

// These are multiples of `cpu_operator_cost`. Stock charges 1 for each key and each aggregate of a row.
const ROW: f64 = 0.1;
const CALL: f64 = 0.2;
/// For an argument that PostgreSQL has to evaluate. Stock's own node evaluates all of a row's in one call.
const CALL_BY_ROW: f64 = 2.0;
/// Added once the table is larger than `CACHED_BYTES`.
const CACHE_MISS: f64 = 0.3;
/// For a group that goes to a partition, and is merged from there.
const SHUFFLE: f64 = 1.0;
/// For each key of a group of any grouping set, which stores all keys. Stock's sorted ROLLUP stores none, and is a
/// third faster with ten keys and a group for nearly every row and set.
const SET_KEY: f64 = 0.7;
/// Returning a group, as a share of `cpu_tuple_cost`.
const OUTPUT_ROW: f64 = 0.25;

const CACHED_BYTES: f64 = (1 << 20) as f64;
const DIRECTORY_BYTES: f64 = 20.0;
const STATE_BYTES: f64 = 16.0;
/// The share of the budget that a participant's own table gets.
const TABLE_SHARE: f64 = 0.6;

/// In multiples of `cpu_tuple_cost`. Beside a plan that costs more, our node's start does not show, and so is not charged
/// for. That keeps an estimate of one row from choosing stock's node for an input of millions.
const MIN_STOCK_COST: f64 = 10_000.0;

pub fn is_worth_a_node(stock: Pg<Path>) -> bool {
    stock.total_cost() >= MIN_STOCK_COST * globals::cpu_tuple_cost() || settings::is_forced()
}

/// The estimates are for all participants together.
pub struct Work {
    pub groups: f64,
    /// The groups that pass the node's filter.
    pub rows: f64,
    /// Of the arguments for an input row, and of the filter for a group.
    pub arguments: pg_sys::QualCost,
    pub filter: pg_sys::QualCost,
    pub arguments_by_row: usize,
}

fn group_bytes(spec: &Spec, child: Pg<Path>) -> f64 {
    f64::from(child.pathtarget().width()) + STATE_BYTES * spec.calls.len() as f64
}

/// A row counts once for each grouping set.
fn fed_rows(spec: &Spec, child: Pg<Path>) -> f64 {
    child.rows() * spec.sets.members.len().max(1) as f64
}

fn table_bytes(spec: &Spec, groups: f64, child: Pg<Path>) -> f64 {
    groups.min(fed_rows(spec, child)) * (group_bytes(spec, child) + DIRECTORY_BYTES)
}

/// The share of a participant's groups that its table holds.
pub fn kept_share(spec: &Spec, groups: f64, child: Pg<Path>) -> f64 {
    (TABLE_SHARE * sys::get_hash_memory_limit() as f64 / table_bytes(spec, groups, child)).min(1.0)
}

/// Removing repeated arguments is not charged for, since stock does not charge for the sorts that do it.
pub fn of(spec: &Spec, work: &Work, child: Pg<Path>, workers: i32) -> Cost {
    let (operator, divisor) = (globals::cpu_operator_cost(), parallel_divisor(workers));
    let rows = fed_rows(spec, child);
    let (calls, own_groups) = (spec.calls.len() as f64, work.groups.min(rows));
    let spilled_rows = rows * (1.0 - kept_share(spec, work.groups, child));
    let shuffled_rows = spilled_rows.max(if workers > 0 { own_groups } else { 0.0 });

    let key_cost = |key: usize| spec.keys[key].equality.encoding().cost();
    let sets = spec.sets();
    let keys = sets.iter().flatten().copied().map(key_cost).sum::<f64>() / sets.len() as f64;
    let miss = if table_bytes(spec, work.groups, child) > CACHED_BYTES { CACHE_MISS } else { 0.0 };
    let arguments = CALL_BY_ROW * work.arguments_by_row as f64 * operator + work.arguments.per_tuple;
    let row = (ROW + keys + miss + CALL * (calls + spec.order.len() as f64)) * operator;
    let disk = spilled_rows * group_bytes(spec, child) / f64::from(pg_sys::BLCKSZ) * 2.0 * globals::seq_page_cost();
    let startup = child.total_cost() + work.arguments.startup + work.filter.startup;
    let startup = startup + child.rows() * arguments + rows * row + shuffled_rows * SHUFFLE * operator + disk;
    let set_keys = if sets.len() > 1 { spec.keys.len() as f64 } else { 0.0 };
    let group = OUTPUT_ROW * globals::cpu_tuple_cost() + SET_KEY * set_keys * operator + work.filter.per_tuple;
    Cost { rows: sys::clamp_row_est(work.rows / divisor), startup, total: startup + work.groups / divisor * group }
}
