//! What the planner's statistics and cost model say about expressions.

use std::ptr::null_mut;

use pgrx::pg_sys::{self, Node, PlannerInfo, QualCost};

use crate::pg::error::guard;
use crate::pg::{List, Pg, sys};

pub fn cost_of<'a>(root: Pg<'a, PlannerInfo>, exprs: List<'a, Node>) -> QualCost {
    let mut cost = QualCost::default();
    sys::cost_qual_eval(&mut cost, exprs, root);
    cost
}

/// How many combinations of values the expressions have in this many rows.
pub fn distinct_values<'a>(root: Pg<'a, PlannerInfo>, exprs: List<'a, Node>, rows: f64) -> f64 {
    // SAFETY: the two optional results are not asked for.
    unsafe { sys::estimate_num_groups(root, exprs, rows, null_mut(), null_mut()) }
}

/// The distance between the least and the greatest value of an integer column, as ANALYZE saw it.
pub fn span_of(root: Pg<PlannerInfo>, expr: Pg<Node>) -> Option<f64> {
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
        guard(|_| free(variable.statsTuple));
    }
    (least <= greatest).then_some(greatest as f64 - least as f64)
}

/// Whether a SubPlan over this subquery would be hashed. It follows `subplan_is_hashable`.
pub fn stock_would_hash(subquery: Pg<pg_sys::RelOptInfo>) -> bool {
    const HEADER_BYTES: f64 = 24.0;
    let width = (f64::from(subquery.reltarget().width()) / 8.0).ceil() * 8.0;
    subquery.rows() * (width + HEADER_BYTES) <= sys::get_hash_memory_limit() as f64
}
