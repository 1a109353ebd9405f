//! Walking finished plans and paths.

use pgrx::pg_sys::{self, NodeTag, Path, Plan, PlannedStmt};

use crate::pg::compat;
use crate::pg::node::{Pg, items, pointers};

/// All nodes of a statement, those of its subplans included.
pub fn plans(statement: Pg<PlannedStmt>) -> Vec<Pg<Plan>> {
    plans_under(pointers(statement.subplans).chain([statement.planTree]).filter_map(Pg::maybe))
}

/// These nodes, and all below them.
pub fn plans_under(tops: impl IntoIterator<Item = Pg<Plan>>) -> Vec<Pg<Plan>> {
    let (mut all, mut visited) = (Vec::from_iter(tops), 0);
    while let Some(&plan) = all.get(visited) {
        all.extend([plan.lefttree, plan.righttree].into_iter().filter_map(Pg::maybe));
        match plan.tag() {
            NodeTag::T_Append => all.extend(items(plan.view::<pg_sys::Append>().appendplans)),
            NodeTag::T_MergeAppend => all.extend(items(plan.view::<pg_sys::MergeAppend>().mergeplans)),
            NodeTag::T_CustomScan => all.extend(items(plan.view::<pg_sys::CustomScan>().custom_plans)),
            NodeTag::T_SubqueryScan => all.push(Pg::of(plan.view::<pg_sys::SubqueryScan>().subplan)),
            _ => {}
        }
        visited += 1;
    }
    all
}

pub fn children_of_path(path: Pg<Path>) -> Vec<Pg<Path>> {
    use NodeTag::*;
    let children = match path.tag() {
        T_NestPath | T_MergePath | T_HashPath => {
            let join = path.view::<pg_sys::JoinPath>();
            vec![join.outerjoinpath, join.innerjoinpath]
        }
        T_RecursiveUnionPath => {
            let union = path.view::<pg_sys::RecursiveUnionPath>();
            vec![union.leftpath, union.rightpath]
        }
        T_SetOpPath => compat::inputs_of_set_operation(path.view()),
        T_AppendPath => pointers(path.view::<pg_sys::AppendPath>().subpaths).collect(),
        T_MergeAppendPath => pointers(path.view::<pg_sys::MergeAppendPath>().subpaths).collect(),
        T_CustomPath => pointers(path.view::<pg_sys::CustomPath>().custom_paths).collect(),
        // In each of these the child is the first field.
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
        | T_LimitPath => vec![path.view::<pg_sys::MaterialPath>().subpath],
        _ => Vec::new(),
    };
    children.into_iter().filter_map(Pg::maybe).collect()
}
