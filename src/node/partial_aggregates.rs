//! Moving the work of a plain Aggregate into our node below it, in a finished plan.
//!
//! Handing over a row costs more than finding it. So the node returns one row of partial
//! results for each batch, and the Aggregate combines those, as it would those of workers.

use std::ptr::null_mut;

use pgrx::pg_sys::{self, Agg, Aggref, CustomScan, Node, Plan, PlannedStmt, RelabelType, Var};

use super::registry;
use crate::analysis::renaming::{Renaming, plain_outputs, position_of};
use crate::analysis::tree;
use crate::expr::aggregate::Aggregate;
use crate::expr::condition::Condition;
use crate::expr::scan_column;
use crate::pg::walk::{each_node, substitute};
use crate::pg::{List, Pg, Tree, sys};

pub fn push_down(statement: Pg<PlannedStmt>) {
    for plan in tree::plans(statement).into_iter().filter_map(Pg::cast::<Agg>) {
        let combines = plan.aggsplit() & pg_sys::AGGSPLITOP_COMBINE != 0;
        if plan.aggstrategy() == pg_sys::AggStrategy::AGG_PLAIN && plan.groupingSets().is_empty() && !combines {
            try_to_move(plan);
        }
    }
}

/// Our node, if at most renamings lie between. The expressions are the plan's outputs in terms of its scan tuple.
fn source(plan: Pg<Plan>) -> Option<(Pg<CustomScan>, Vec<Pg<Node>>)> {
    // An aggregate is recognised by its argument's type, which a relabelling would change.
    let keep_types = |outputs: &Vec<Pg<Node>>| !outputs.iter().any(|output| output.is::<RelabelType>());
    if let Some(scan) = plan.cast::<CustomScan>() {
        return registry::type_of(scan).and(Some((scan, plain_outputs(plan).filter(keep_types)?)));
    }
    // The renaming nodes are left out of the plan, and their InitPlans would be lost.
    let Renaming { child, outputs } = Renaming::of(plan).filter(|_| plan.initPlan().is_empty())?;
    let (scan, columns) = source(child).filter(|_| keep_types(&outputs))?;
    let renamed = outputs.into_iter().map(|output| output.cast().map_or(Some(output), |var| column(var, &columns)));
    Some((scan, renamed.collect::<Option<_>>()?))
}

fn column<'a>(var: Pg<Var>, columns: &[Pg<'a, Node>]) -> Option<Pg<'a, Node>> {
    columns.get(position_of(var)?).copied()
}

fn try_to_move<'a>(plan: Pg<'a, Agg>) -> Option<()> {
    let (scan, columns) = source(plan.lefttree()?)?;
    let mut uses: Vec<Pg<Aggref>> = Vec::new();
    for tree in [plan.targetlist().tree(), plan.qual().tree()] {
        each_node(tree, |node| uses.extend(node.cast::<Aggref>()));
    }
    let mut distinct = uses.clone();
    distinct.sort_by_key(|call| call.aggtransno());
    distinct.dedup_by_key(|call| call.aggtransno());
    // SAFETY: each column is replaced by the expression that it stands for.
    let lower =
        |call: Pg<'a, Aggref>| unsafe { substitute(call, |node| Some(column(node.cast()?, &columns)?.deep_copy())) };
    let partials: Vec<Pg<Aggref>> = distinct.into_iter().filter_map(lower).map(Pg::to).collect();
    let runs_on_columns = scan.qual().iter().all(|clause| Condition::recognise(clause, &mut scan_column).is_some())
        && partials.iter().all(|&call| Aggregate::recognise(call, &mut scan_column).is_some());
    if partials.is_empty() || !runs_on_columns {
        return None;
    }

    let (mut scan_tuple, mut outputs) = (scan.custom_scan_tlist(), List::NIL);
    let combining = plan.aggsplit() | pg_sys::AGGSPLITOP_COMBINE;
    // SAFETY: for each of these aggregates the state has the type of the result.
    unsafe {
        for (number, partial) in (1..).zip(partials) {
            set!(partial, aggsplit: pg_sys::AggSplit::AGGSPLIT_INITIAL_SERIAL);
            let entry = sys::makeTargetEntry(partial.node(), scan_tuple.len() as i16 + 1, null_mut(), false);
            let output = sys::makeVarFromTargetEntry(pg_sys::INDEX_VAR, entry);
            let output = sys::makeTargetEntry(output.node(), number, null_mut(), false);
            (scan_tuple, outputs) = (scan_tuple.append(entry), outputs.append(output));
            for call in uses.iter().filter(|call| call.aggtransno() == partial.aggtransno()) {
                let state = sys::makeVarFromTargetEntry(pg_sys::OUTER_VAR, output);
                let arguments = List::from_iter([sys::makeTargetEntry(state.node(), 1, null_mut(), false)]);
                set!(call, args: arguments.raw(), aggfilter: null_mut(), aggsplit: combining);
            }
        }
        set!(scan, custom_scan_tlist: scan_tuple.raw());
        set!(**scan, targetlist: outputs.raw());
        set!(plan, aggsplit: combining);
        set!(*plan, lefttree: (**scan).raw());
    }
    Some(())
}
