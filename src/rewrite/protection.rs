//! Conditions that a sublink protects from rows on which they would fail.
//!
//! In `t NOT IN (SELECT v FROM bad) AND t::int > 0`, stock runs the NOT IN first if
//! it hashes the subquery, because that is the cheaper condition. A join would
//! run it last. If stock does not hash it, stock runs it last too.
//! A condition that is itself a NOT IN becomes a join as well, and is kept above the others.

use pgrx::pg_sys::{self, FromExpr, JoinExpr, Node, PlannerInfo, RelOptInfo, RestrictInfo, SpecialJoinInfo};

use super::marker::is_not_in;
use crate::analysis::failure::can_fail;
use crate::pg::{List, Pg, sys};

/// The size of a minimal tuple's header in stock's own test.
const HEADER_BYTES: f64 = 24.0;

pub fn stock_would_hash(subquery: Pg<RelOptInfo>) -> bool {
    let width = (f64::from(subquery.reltarget().width()) / 8.0).ceil() * 8.0;
    subquery.rows() * (width + HEADER_BYTES) <= sys::get_hash_memory_limit() as f64
}

/// Whether another condition on the tables that the join tests could fail.
pub fn protects_a_condition<'a>(root: Pg<'a, PlannerInfo>, join: Pg<SpecialJoinInfo>) -> bool {
    let is_exposed = |condition: Pg<'a, Node>| {
        let tables = sys::pull_varnos(Some(root), Some(condition));
        let is_related = tables.overlaps(join.min_lefthand()) && !tables.overlaps(join.syn_righthand());
        is_related && !is_not_in(condition) && can_fail(condition)
    };
    let mut pending = vec![root.parse().from().node()];
    while let Some(node) = pending.pop() {
        // By now the conditions of each node are a list.
        let conditions = if let Some(from) = node.cast::<FromExpr>() {
            pending.extend(from.fromlist().iter());
            from.quals()
        } else if let Some(join) = node.cast::<JoinExpr>() {
            pending.extend([join.larg(), join.rarg()]);
            join.quals()
        } else {
            continue;
        };
        if List::of(conditions).iter().any(is_exposed) {
            return true;
        }
    }
    false
}

/// If the condition of a NOT IN could fail, makes its join wait for the anti joins that come before it on the same tables.
pub fn keep_order(root: Pg<PlannerInfo>, condition: Pg<RestrictInfo>) {
    let joins = root.join_info_list().iter().filter(|join| join.jointype() == pg_sys::JoinType::JOIN_ANTI);
    let is_own = |join: &Pg<SpecialJoinInfo>| {
        [join.syn_lefthand(), join.syn_righthand()].iter().all(|side| side.overlaps(condition.clause_relids()))
    };
    let Some(own) = joins.clone().find(is_own).filter(|_| can_fail(condition.clause())) else { return };
    for earlier in joins {
        if earlier.syn_righthand().is_subset(own.syn_lefthand()) && earlier.min_lefthand().overlaps(own.min_lefthand())
        {
            let below = sys::bms_union(earlier.min_lefthand(), earlier.min_righthand());
            // SAFETY: a join may always be made to wait for what is below it in FROM.
            unsafe { set!(own, min_lefthand: sys::bms_union(own.min_lefthand(), below).raw()) };
        }
    }
}
