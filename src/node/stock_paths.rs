//! Paths of stock's that an operator puts below or above its own.

use pgrx::pg_sys::{self, Node, Path, PathTarget, PlannerInfo, RelOptInfo, SubqueryScanPath};

use super::path::Children;
use crate::pg::{List, Pg, Relids, globals, make, sys};

/// A Gather above a partial path, which gives so many rows in all.
pub fn gather<'a>(root: Pg<'a, PlannerInfo>, partial: Pg<'a, Path>, mut rows: f64) -> Pg<'a, Path> {
    let relation = partial.parent();
    // SAFETY: the target is the path's own.
    unsafe { *sys::create_gather_path(root, relation, partial, partial.pathtarget(), Relids::EMPTY, &mut rows) }
}

/// A Gather Merge above a Sort of a partial path, whose target must have what the first window sorts by.
pub fn gather_for_window<'a>(root: Pg<'a, PlannerInfo>, partial: Pg<'a, Path>, mut rows: f64) -> Pg<'a, Path> {
    let (relation, order) = (partial.parent(), root.window_pathkeys());
    let sorted = sort(root, partial, order);
    // SAFETY: the target is the path's own.
    unsafe {
        *sys::create_gather_merge_path(root, relation, sorted, partial.pathtarget(), order, Relids::EMPTY, &mut rows)
    }
}

pub fn sort<'a>(root: Pg<'a, PlannerInfo>, path: Pg<'a, Path>, order: List<'a, Node>) -> Pg<'a, Path> {
    // SAFETY: the relation is the path's own.
    unsafe { *sys::create_sort_path(root, path.parent(), path, order, -1.0) }
}

/// With workers, it is a Parallel Append if `enable_parallel_append` allows.
pub fn append<'a>(root: Pg<'a, PlannerInfo>, relation: Pg<'a, RelOptInfo>, children: &Children<'a>) -> Pg<'a, Path> {
    let types = |target: Pg<PathTarget>| Vec::from_iter(target.exprs().iter().map(Pg::result_type));
    let wanted = types(relation.reltarget());
    assert!(children.paths.iter().all(|child| wanted.starts_with(&types(child.pathtarget()))));
    let [complete, partial] = [false, true].map(|kind| {
        children
            .paths
            .iter()
            .zip(&children.partial)
            .filter(|&(_, &is_partial)| is_partial == kind)
            .map(|(&path, _)| path)
            .collect()
    });
    let (workers, is_shared) = (children.workers, children.workers > 0 && globals::enable_parallel_append());
    // SAFETY: the children have the relation's columns.
    unsafe {
        *sys::create_append_path(root, relation, complete, partial, List::NIL, Relids::EMPTY, workers, is_shared, -1.0)
    }
}

/// An Append of paths that each give a part of the relation, though each is estimated as the whole.
pub fn append_parts<'a>(
    root: Pg<'a, PlannerInfo>,
    relation: Pg<'a, RelOptInfo>,
    paths: Vec<Pg<'a, Path>>,
) -> Pg<'a, Path> {
    let (rows, workers) = (paths[0].rows(), paths[0].parallel_workers());
    let path = append(root, relation, &Children { partial: vec![workers > 0; paths.len()], paths, workers });
    // SAFETY: any estimate is harmless.
    unsafe { set!(path, rows: rows) };
    path
}

/// A scan of the subquery that `relation` stands for. Unless its target casts a column, it is left out of the final plan.
pub fn subquery_scan<'a>(
    relation: Pg<'a, RelOptInfo>,
    child: Pg<'a, Path>,
    target: Pg<'a, PathTarget>,
    is_parallel_safe: bool,
) -> Pg<'a, Path> {
    assert!(relation.subroot().is_some());
    // SAFETY: the path is filled in as `create_subqueryscan_path` would, at the child's cost.
    unsafe {
        let scan = make::<SubqueryScanPath>();
        let path = Path {
            type_: scan.tag(),
            pathtype: pg_sys::NodeTag::T_SubqueryScan,
            parent: relation.raw(),
            pathtarget: target.raw(),
            parallel_aware: false,
            parallel_safe: child.parallel_safe() && is_parallel_safe,
            total_cost: child.total_cost() + child.rows() * target.cost().per_tuple,
            pathkeys: std::ptr::null_mut(),
            ..*child.raw()
        };
        set!(scan, subpath: child.raw(), path: path);
        *scan
    }
}

/// A copy of the target with only its first columns.
pub fn leading_columns<'a>(root: Pg<'a, PlannerInfo>, target: Pg<'a, PathTarget>, count: usize) -> Pg<'a, PathTarget> {
    let copy = sys::copy_pathtarget(target);
    // SAFETY: the copy is ours, and its sort references are at least as many as its columns.
    unsafe {
        set!(copy, exprs: List::from_iter(target.exprs().iter().take(count)).raw());
        sys::set_pathtarget_cost_width(root, copy)
    }
}
