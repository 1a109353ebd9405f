//! Moving the work of a plain Aggregate into our node below it, in a finished plan.
//!
//! Handing over a row costs more than joining it. So the node returns one row of partial
//! results for each batch, and the Aggregate combines those, as it would those of workers.

use std::ptr::null_mut;

use pgrx::pg_sys::{self, Agg, Aggref, Const, CustomScan, Node, Plan, PlannedStmt, TargetEntry, Var};

use super::tree;
use crate::pg::node::{Pg, append, copy, items, list_of};
use crate::pg::sys;
use crate::pg::walk::{each_node, substitute};
use crate::pg::{exec, registry};

pub fn push_down(statement: Pg<PlannedStmt>) {
    for plan in tree::plans(statement).into_iter().filter_map(|plan| plan.cast::<Agg>()) {
        let combines = plan.aggsplit & pg_sys::AGGSPLITOP_COMBINE != 0;
        if plan.aggstrategy == pg_sys::AggStrategy::AGG_PLAIN && plan.groupingSets.is_null() && !combines {
            try_to_move(plan);
        }
    }
}

/// Our node, if at most renamings lie between. The expressions are the plan's outputs in terms of its scan tuple.
fn source(plan: Pg<Plan>) -> Option<(Pg<CustomScan>, Vec<Pg<Node>>)> {
    let outputs = items::<TargetEntry>(plan.targetlist).map(|entry| Pg::of(entry.expr).view::<Node>());
    // An output that nobody reads must still be computed, if computing it could fail.
    if !outputs.clone().all(|output| output.cast::<Var>().is_some() || output.cast::<Const>().is_some()) {
        return None;
    }
    if let Some(scan) = plan.cast::<CustomScan>() {
        return registry::number_of(scan).map(|_| (scan, outputs.collect()));
    }
    let below = match (plan.cast::<pg_sys::SubqueryScan>(), plan.cast::<pg_sys::Result>()) {
        _ if !plan.qual.is_null() || !plan.initPlan.is_null() => return None,
        (Some(scan), _) => scan.subplan,
        (_, Some(result)) if result.resconstantqual.is_null() => plan.lefttree,
        _ => return None,
    };
    let (scan, columns) = source(Pg::maybe(below)?)?;
    let rename = |output: Pg<Node>| output.cast::<Var>().map_or(Some(output), |var| column(var, &columns));
    Some((scan, outputs.map(rename).collect::<Option<_>>()?))
}

fn column(var: Pg<Var>, columns: &[Pg<Node>]) -> Option<Pg<Node>> {
    columns.get(usize::try_from(var.varattno - 1).ok()?).copied()
}

fn try_to_move(mut plan: Pg<Agg>) -> Option<()> {
    let (mut scan, columns) = source(Pg::of(plan.plan.lefttree))?;
    let mut uses: Vec<Pg<Aggref>> = Vec::new();
    [plan.plan.targetlist, plan.plan.qual]
        .into_iter()
        .for_each(|tree| each_node(tree, |node| uses.extend(node.cast::<Aggref>())));
    let mut distinct = uses.clone();
    distinct.sort_by_key(|call| call.aggtransno);
    distinct.dedup_by_key(|call| call.aggtransno);
    let lower = |call: &Pg<Aggref>| {
        Pg::of(substitute(call.raw(), &mut |node| Some(copy(column(node.cast()?, &columns)?.raw()))))
    };
    let partials: Vec<Pg<Aggref>> = distinct.iter().map(lower).collect();
    if partials.is_empty() || !exec::can_aggregate(scan, &partials) {
        return None;
    }

    scan.scan.plan.targetlist = null_mut();
    // SAFETY: these only allocate. For each of these aggregates the state has the type of the result.
    unsafe {
        for (number, mut partial) in (1..).zip(partials) {
            partial.aggsplit = pg_sys::AggSplit::AGGSPLIT_INITIAL_SERIAL;
            let place = items::<Node>(scan.custom_scan_tlist).len() as i16 + 1;
            let entry = sys::makeTargetEntry(partial.raw().cast(), place, null_mut(), false);
            scan.custom_scan_tlist = append(scan.custom_scan_tlist, entry);
            let output = sys::makeVarFromTargetEntry(pg_sys::INDEX_VAR, entry);
            let output = sys::makeTargetEntry(output.cast(), number, null_mut(), false);
            scan.scan.plan.targetlist = append(scan.scan.plan.targetlist, output);
            for mut call in uses.iter().copied().filter(|call| call.aggtransno == partial.aggtransno) {
                let state = sys::makeVarFromTargetEntry(pg_sys::OUTER_VAR, output);
                call.args = list_of([sys::makeTargetEntry(state.cast(), 1, null_mut(), false)]);
                (call.aggfilter, call.aggsplit) = (null_mut(), plan.aggsplit | pg_sys::AGGSPLITOP_COMBINE);
            }
        }
    }
    plan.aggsplit |= pg_sys::AGGSPLITOP_COMBINE;
    plan.plan.lefttree = scan.raw().cast();
    Some(())
}
