//! Seeing through nodes that only pass their child's columns on, as the Subquery Scan of a view does.

use pgrx::pg_sys::{self, Const, Node, Path, Plan, ProjectionPath, SubqueryScan, SubqueryScanPath, Var};

use crate::pg::Pg;

/// The plan's outputs, if each is a column or a constant, perhaps relabelled.
/// Any other must be computed even if nobody reads it, since computing it could fail.
pub fn plain_outputs(plan: Pg<Plan>) -> Option<Vec<Pg<Node>>> {
    let is_plain = |output: &Pg<Node>| output.without_relabel().is::<Var>() || output.without_relabel().is::<Const>();
    plan.targetlist().iter().map(|entry| Some(entry.expr()).filter(is_plain)).collect()
}

/// The child of a Subquery Scan or a Result that filters nothing.
pub fn unfiltered_child(plan: Pg<Plan>) -> Option<Pg<Plan>> {
    match (plan.cast::<SubqueryScan>(), plan.cast::<pg_sys::Result>()) {
        _ if !plan.qual().is_empty() => None,
        (Some(scan), _) => Some(scan.subplan()),
        (_, Some(result)) if result.resconstantqual().is_none() => plan.lefttree(),
        _ => None,
    }
}

/// The position among a child's outputs that a Var refers to. A whole row and a system column have none.
pub fn position_of(var: Pg<Var>) -> Option<usize> {
    usize::try_from(var.varattno() - 1).ok()
}

/// The child of a path that is likely to only pass its columns on, or to be left out of the plan.
pub fn renamed_path(path: Pg<Path>) -> Option<Pg<Path>> {
    match (path.cast::<SubqueryScanPath>(), path.cast::<ProjectionPath>()) {
        (Some(scan), _) if path.parent().baserestrictinfo().is_empty() => Some(scan.subpath()),
        (_, Some(projection)) if path.pathtarget().cost().per_tuple == 0.0 => Some(projection.subpath()),
        _ => None,
    }
}
