//! Conditions that a subquery test protects from rows on which they would fail.
//!
//! In `t NOT IN (SELECT v FROM bad) AND t::int > 0`, stock runs the test first if
//! it hashes the subquery, because that is the cheaper condition. A join would
//! run it last. If stock does not hash it, stock runs it last too.
//! A condition that is itself a NOT IN becomes a join as well, and is kept above the others.

use pgrx::pg_sys::{self, FromExpr, JoinExpr, Node, PlannerInfo, RelOptInfo, RestrictInfo, SpecialJoinInfo};

use super::failure::can_fail;
use super::marker::is_not_in;
use crate::pg::node::{Pg, is_subset, items};
use crate::pg::sys;

/// The size of a minimal tuple's header in stock's own test.
const HEADER_BYTES: f64 = 24.0;

pub fn stock_would_hash(subquery: Pg<RelOptInfo>) -> bool {
    let width = (f64::from(Pg::of(subquery.reltarget).width) / 8.0).ceil() * 8.0;
    // SAFETY: this only reads settings.
    subquery.rows * (width + HEADER_BYTES) <= unsafe { sys::get_hash_memory_limit() } as f64
}

/// Whether another condition on the tables that the join tests could fail.
pub fn protects_a_condition(root: Pg<PlannerInfo>, join: Pg<SpecialJoinInfo>) -> bool {
    let is_exposed = |condition: Pg<Node>| {
        // SAFETY: these only walk an expression and compare sets.
        let is_related = unsafe {
            let tables = sys::pull_varnos(root.raw(), condition.raw());
            sys::bms_overlap(tables, join.min_lefthand) && !sys::bms_overlap(tables, join.syn_righthand)
        };
        is_related && !is_not_in(condition) && can_fail(condition.raw())
    };
    let mut pending = vec![Pg::of(Pg::of(root.parse).jointree).view::<Node>()];
    while let Some(node) = pending.pop() {
        // By now the conditions of each node are a list.
        let conditions = if let Some(from) = node.cast::<FromExpr>() {
            pending.extend(items(from.fromlist));
            from.quals
        } else if let Some(join) = node.cast::<JoinExpr>() {
            pending.extend([join.larg, join.rarg].map(Pg::of));
            join.quals
        } else {
            continue;
        };
        if items(conditions.cast()).any(is_exposed) {
            return true;
        }
    }
    false
}

/// If the condition of a NOT IN could fail, makes its join wait for the anti joins that come before it on the same tables.
pub fn keep_order(root: Pg<PlannerInfo>, condition: Pg<RestrictInfo>) {
    let joins =
        items::<SpecialJoinInfo>(root.join_info_list).filter(|join| join.jointype == pg_sys::JoinType::JOIN_ANTI);
    // SAFETY: these only compare and unite sets. A join may always be made to wait for what is below it in FROM.
    unsafe {
        let is_own = |join: &Pg<SpecialJoinInfo>| {
            sys::bms_overlap(join.syn_righthand, condition.clause_relids)
                && sys::bms_overlap(join.syn_lefthand, condition.clause_relids)
        };
        let Some(mut own) = joins.clone().find(is_own).filter(|_| can_fail(condition.clause.cast())) else { return };
        for earlier in joins {
            if is_subset(earlier.syn_righthand, own.syn_lefthand)
                && sys::bms_overlap(earlier.min_lefthand, own.min_lefthand)
            {
                own.min_lefthand =
                    sys::bms_union(own.min_lefthand, sys::bms_union(earlier.min_lefthand, earlier.min_righthand));
            }
        }
    }
}
