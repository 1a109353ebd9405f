//! Whether a finished plan could rely on the order of a node's rows. The planner's pathkeys are gone by then.

use pgrx::pg_sys::{Agg, AggStrategy, Aggref, Append, CteScan, CustomScan, NodeTag, Plan, PlannedStmt, SubqueryScan};

use super::tree;
use crate::pg::walk::any_node;
use crate::pg::{Pg, Tree, sys};

const BLIND_AGGREGATES: &[&str] = &[
    "avg",
    "bool_and",
    "bool_or",
    "count",
    "every",
    "max",
    "min",
    "stddev",
    "stddev_samp",
    "sum",
    "var_samp",
    "variance",
];

/// False if the rows come from a heap or a hash table, in an order that no query asks for.
pub fn may_be_sorted<'a>(statement: Pg<'a, PlannedStmt>, top: Pg<'a, Plan>) -> bool {
    use NodeTag::*;
    let mut pending = vec![top];
    while let Some(plan) = pending.pop() {
        match plan.tag() {
            T_SeqScan | T_BitmapHeapScan | T_Gather => {}
            T_Agg if plan.to::<Agg>().aggstrategy() != AggStrategy::AGG_SORTED => {}
            T_CustomScan if tree::drives_loop(plan.to()) || tree::is_key_scan(plan) => {
                pending.extend(plan.to::<CustomScan>().custom_plans().first())
            }
            T_CustomScan if tree::is_ours(plan.to()) => {}
            T_NestLoop | T_HashJoin | T_Material | T_Result => pending.extend(plan.lefttree()),
            T_SubqueryScan => pending.push(plan.to::<SubqueryScan>().subplan()),
            T_CteScan => pending.extend(statement.subplans().numbered(plan.to::<CteScan>().ctePlanId())),
            T_Append => pending.extend(plan.to::<Append>().appendplans().iter()),
            _ => return true,
        }
    }
    false
}

/// `array_agg` can be fed by a sorted subquery, and an aggregate with DISTINCT by a sorted scan.
pub fn heeds_order(aggregate: Pg<Agg>) -> bool {
    let heeds = |call: Pg<Aggref>| {
        !call.aggorder().is_empty()
            || !call.aggdistinct().is_empty()
            || !BLIND_AGGREGATES.contains(&&*sys::function_name(call.aggfnoid()))
    };
    !matches!(aggregate.aggstrategy(), AggStrategy::AGG_PLAIN | AggStrategy::AGG_HASHED)
        || [aggregate.targetlist().tree(), aggregate.qual().tree()]
            .into_iter()
            .any(|tree| any_node(tree, |node| node.cast().is_some_and(heeds)))
}
