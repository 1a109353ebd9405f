//! Walking finished plans and paths.

use std::ffi::CStr;

use pgrx::pg_sys::{self, NodeTag, Path, Plan, PlannedStmt, PlannerInfo};
use smallvec::SmallVec;

use crate::pg::{Pg, Slot, compat};

/// Our nodes take more stack than stock's, so they stay out of a statement's upper levels once it is this deep.
const MAX_DEPTH: usize = 100;

/// Room for the nodes of a small plan, whose walk would otherwise go mostly on growing a list.
pub const USUAL_NODES: usize = 8;

pub const ADAPTIVE_JOIN: &CStr = c"WinnowAdaptiveJoin";
pub const KEY_SCAN: &CStr = c"WinnowKeyScan";
pub const LOOKUP: &CStr = c"WinnowLookup";
pub const AGGREGATE: &CStr = c"WinnowAggregate";
pub const DISTINCT: &CStr = c"WinnowDistinct";
pub const UNION: &CStr = c"WinnowUnion";
pub const GROUPINGS: [&CStr; 3] = [AGGREGATE, DISTINCT, UNION];

/// All nodes of a statement, those of its subplans included.
pub fn plans(statement: Pg<PlannedStmt>) -> Vec<Pg<Plan>> {
    plans_under(statement.subplans().entries().flatten().chain([statement.planTree()]))
}

/// Whether it is a lone node of stock's, as for a statement that fetches a row by its key.
pub fn is_one_node(statement: Pg<PlannedStmt>) -> bool {
    let top = statement.planTree();
    top.as_scan().is_some()
        && !matches!(top.tag(), NodeTag::T_CustomScan | NodeTag::T_SubqueryScan)
        && statement.subplans().is_empty()
}

/// These nodes, and all below them.
pub fn plans_under<'a>(tops: impl IntoIterator<Item = Pg<'a, Plan>>) -> Vec<Pg<'a, Plan>> {
    let (mut all, mut visited) = (Vec::with_capacity(USUAL_NODES), 0);
    all.extend(tops);
    while let Some(&plan) = all.get(visited) {
        all.extend(child_slots(plan).into_iter().filter_map(|slot| slot.get()?.as_plan()));
        visited += 1;
    }
    all
}

/// The places of a node's children. Those of the outer and the inner one come first, and may be empty.
pub fn child_slots(plan: Pg<Plan>) -> SmallVec<[Slot; 2]> {
    let mut slots = SmallVec::from_buf([slot!(plan, lefttree), slot!(plan, righttree)]);
    match plan.tag() {
        NodeTag::T_Append => slots.extend(plan.to::<pg_sys::Append>().appendplans().slots()),
        NodeTag::T_MergeAppend => slots.extend(plan.to::<pg_sys::MergeAppend>().mergeplans().slots()),
        NodeTag::T_CustomScan => slots.extend(plan.to::<pg_sys::CustomScan>().custom_plans().slots()),
        NodeTag::T_SubqueryScan => slots.push(slot!(plan.to::<pg_sys::SubqueryScan>(), subplan)),
        _ => {}
    }
    slots
}

pub fn is_ours(scan: Pg<pg_sys::CustomScan>) -> bool {
    scan.provider().to_bytes().starts_with(b"Winnow")
}

/// Whether it is another extension's node.
pub fn is_foreign(plan: Pg<Plan>) -> bool {
    plan.cast().is_some_and(|scan| !is_ours(scan))
}

/// Whether it is another extension's node that runs part of the statement in its own way, as Citus does on its workers.
pub fn is_opaque(plan: Pg<Plan>) -> bool {
    let is_leaf = |scan: Pg<pg_sys::CustomScan>| scan.custom_plans().is_empty() && scan.lefttree().is_none();
    plan.cast::<pg_sys::CustomScan>().is_some_and(|scan| scan.scanrelid() == 0 && is_leaf(scan) && !is_ours(scan))
}

/// Whether it is a node of ours that groups its child's rows. It reads them all before it returns any, in any order.
pub fn is_grouping(plan: Pg<Plan>) -> bool {
    plan.cast::<pg_sys::CustomScan>().is_some_and(|scan| GROUPINGS.contains(&scan.provider()))
}

/// Whether it is a node of ours that gives the rows of its first child, in their order.
pub fn is_key_scan(plan: Pg<Plan>) -> bool {
    plan.cast::<pg_sys::CustomScan>().is_some_and(|scan| scan.provider() == KEY_SCAN)
}

pub fn grouped_input(plan: Pg<Plan>) -> Option<Pg<Plan>> {
    is_grouping(plan).then(|| plan.to::<pg_sys::CustomScan>().custom_plans().first())?
}

/// Whether the node runs its first child, a Nested Loop, on rows of its own choice. No edit may come between the two.
pub fn drives_loop(scan: Pg<pg_sys::CustomScan>) -> bool {
    scan.provider() == ADAPTIVE_JOIN
}

/// Whether the query levels and WITH queries around a node and the plan levels below it come to more than [`MAX_DEPTH`].
pub fn is_too_deep(root: Pg<PlannerInfo>, children: &[Pg<Path>]) -> bool {
    let mut level = children.to_vec();
    // A WITH query may read the one before it, which is no path below it.
    let with_queries: usize = root.levels().map(|level| level.parse().cteList().len()).sum();
    for _ in root.query_level() as usize + with_queries..MAX_DEPTH {
        level = level.into_iter().flat_map(children_of_path).collect();
        if level.is_empty() {
            return false;
        }
    }
    true
}

pub fn children_of_path(path: Pg<Path>) -> Vec<Pg<Path>> {
    use NodeTag::*;
    if let Some(join) = path.as_join() {
        return vec![join.outerjoinpath(), join.innerjoinpath()];
    }
    match path.tag() {
        T_RecursiveUnionPath => {
            let union = path.to::<pg_sys::RecursiveUnionPath>();
            vec![union.leftpath(), union.rightpath()]
        }
        T_SetOpPath => compat::inputs_of_set_operation(path.to()),
        T_AppendPath => path.to::<pg_sys::AppendPath>().subpaths().iter().collect(),
        T_MergeAppendPath => path.to::<pg_sys::MergeAppendPath>().subpaths().iter().collect(),
        T_CustomPath => path.to::<pg_sys::CustomPath>().custom_paths().iter().collect(),
        T_SubqueryScanPath
        | T_MaterialPath
        | T_MemoizePath
        | T_UniquePath
        | T_GatherPath
        | T_GatherMergePath
        | T_ProjectionPath
        | T_ProjectSetPath
        | T_SortPath
        | T_IncrementalSortPath
        | T_GroupPath
        | T_UpperUniquePath
        | T_AggPath
        | T_GroupingSetsPath
        | T_WindowAggPath
        | T_LockRowsPath
        | T_ModifyTablePath
        | T_LimitPath => {
            // SAFETY: in each of these the child is the first field after the `Path`.
            unsafe { path.view::<pg_sys::MaterialPath>() }.subpath().into_iter().collect()
        }
        _ => Vec::new(),
    }
}
