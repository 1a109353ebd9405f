//! What the statistics say about the work of a join.

use std::ptr::null_mut;

use pgrx::pg_sys::JoinType::{JOIN_ANTI, JOIN_INNER, JOIN_SEMI};
use pgrx::pg_sys::{self, List, Node, PlannerInfo, QualCost, RelOptInfo, SemiAntiJoinFactors};
use winnow_engine::Kind;

use super::cost::Work;
use crate::pg::equality::Method;
use crate::pg::error::guard;
use crate::pg::node::{Pg, items, members};
use crate::pg::spec::{Exprs, NodeSpec};
use crate::pg::sys;

/// `sides` are the build and the probe side.
pub fn join(
    root: Pg<PlannerInfo>,
    spec: &NodeSpec,
    sides: [Pg<RelOptInfo>; 2],
    exprs: Exprs,
    filter: *mut List,
    join_type: pg_sys::JoinType::Type,
    factors: Option<SemiAntiJoinFactors>,
) -> Work {
    let per_row = |clauses: *mut List| {
        let mut cost = QualCost::default();
        // SAFETY: the expressions are of this query level.
        unsafe { sys::cost_qual_eval(&mut cost, clauses, root.raw()) };
        cost
    };
    let rows = sides.map(|side| side.rows.max(1.0));
    // SAFETY: as above.
    let distinct = [0, 1].map(|side| unsafe {
        sys::estimate_num_groups(root.raw(), exprs.keys[side], rows[side], null_mut(), null_mut())
    });
    let mut pairs = rows[0] * rows[1] / distinct[0].max(distinct[1]);
    if let Some(factors) = factors.filter(|_| spec.kind.settles_probe_row_once() || spec.kind.settles_build_row_once())
    {
        // As for stock's loops: a row with matches meets the first after a share of its candidates.
        let (matched, matches) = (factors.outer_match_frac, factors.match_count);
        pairs *= 1.0 - matched + matched * (2.0 / (matches + 1.0)).min(1.0);
    }
    let is_set = matches!(spec.kind, Kind::Semi | Kind::Anti | Kind::Mark) && exprs.residual.is_null();
    let span = match (&spec.keys[..], items::<Node>(exprs.keys[0]).next()) {
        ([key], Some(expr)) if is_set && matches!(key.equality.method, Method::Integer(_)) => span_of(root, expr),
        _ => None,
    };
    let is_hash_join = spec.marker.is_none() && !matches!(join_type, JOIN_SEMI | JOIN_ANTI);
    let (residual, filter) = (per_row(exprs.residual), per_row(filter));
    Work {
        distinct_build_keys: if exprs.residual.is_null() { distinct[0] } else { rows[0] },
        key_span: span,
        key_exprs: exprs.keys.map(|keys| per_row(keys).per_tuple),
        rechecked_pairs: if exprs.residual.is_null() { 0.0 } else { pairs },
        residual: residual.per_tuple,
        filter: filter.per_tuple,
        startup: residual.startup + filter.startup,
        least_rows: if spec.keys.len() > 1 && join_type == JOIN_INNER && exprs.residual.is_null() {
            rows[0] * rows[1]
                / exprs.keys.map(|keys| most_combinations(root, keys)).into_iter().chain(rows).fold(1.0, f64::max)
        } else {
            0.0
        },
        // Against a unique key, `final_cost_hashjoin` takes the share of all pairs that match for that of outer rows.
        charged_rows: factors.filter(|_| is_hash_join).map(|factors| rows[1] * factors.outer_match_frac),
    }
}

/// The planner takes a join's keys to be independent, so for a composite foreign key it expects
/// far more combinations than the tables have rows, and next to no matches.
fn most_combinations(root: Pg<PlannerInfo>, keys: *mut List) -> f64 {
    // SAFETY: the keys are of this query level. An outer join's number has no relation.
    unsafe {
        let tables = members(sys::pull_varnos(root.raw(), keys.cast())).into_iter();
        let tables = tables.filter_map(|number| Pg::maybe(*root.simple_rel_array.add(number)));
        tables.map(|table| table.tuples.max(table.rows)).fold(1.0, f64::max)
    }
}

/// The distance between the least and the greatest value of an integer column, as ANALYZE saw it.
fn span_of(root: Pg<PlannerInfo>, expr: Pg<Node>) -> Option<f64> {
    let mut variable = pg_sys::VariableStatData::default();
    let (mut least, mut greatest) = (i64::MAX, i64::MIN);
    // SAFETY: each slot and the statistics are released. Values are only compared here, so none can leak.
    unsafe {
        sys::examine_variable(root.raw(), expr.raw(), 0, &mut variable);
        if variable.statsTuple.is_null() {
            return None;
        }
        for kind in [pg_sys::STATISTIC_KIND_HISTOGRAM, pg_sys::STATISTIC_KIND_MCV] {
            let mut slot = pg_sys::AttStatsSlot::default();
            if sys::get_attstatsslot(
                &mut slot,
                variable.statsTuple,
                kind as i32,
                pg_sys::InvalidOid,
                pg_sys::ATTSTATSSLOT_VALUES as i32,
            ) {
                for value in (0..slot.nvalues as usize).map(|index| (*slot.values.add(index)).value() as i64) {
                    (least, greatest) = (least.min(value), greatest.max(value));
                }
                sys::free_attstatsslot(&mut slot);
            }
        }
        let free = variable.freefunc.expect("statistics have a destructor");
        guard(|| free(variable.statsTuple));
    }
    (least <= greatest).then_some(greatest as f64 - least as f64)
}
