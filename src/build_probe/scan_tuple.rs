//! Describing a node's scan tuple to the planner.

use std::ptr::null_mut;

use pgrx::pg_sys::{self, CustomScan, Node, Path, PlaceHolderVar, PlannerInfo, TargetEntry, Var};

use crate::node::plan::NewPlan;
use crate::pg::compat::nulling_rels;
use crate::pg::walk::each_node;
use crate::pg::{List, Pg, Relids, Tree, make, sys};

#[derive(PartialEq)]
enum Identity {
    Column(i32, i16),
    Placeholder(u32),
}

fn identity(node: Pg<Node>) -> Option<Identity> {
    let column = node.cast::<Var>().map(|var| Identity::Column(var.varno(), var.varattno()));
    column.or_else(|| node.cast::<PlaceHolderVar>().map(|placeholder| Identity::Placeholder(placeholder.phid())))
}

/// A join's scan tuple is its children's columns, side by side.
pub fn describe_join(plan: NewPlan) {
    let scan = plan.scan;
    let columns = scan.custom_plans().iter().flat_map(|child| child.targetlist().iter());
    // SAFETY: the trees are the node's own copies, and the sets are those of the same columns.
    unsafe {
        let entries = (1..)
            .zip(columns)
            .map(|(number, column)| sys::makeTargetEntry(column.expr().deep_copy(), number, null_mut(), false));
        set!(scan, custom_scan_tlist: List::from_iter(entries).raw());
        rename_row_identities(plan);

        // `set_plan_references` finds a Var in the scan tuple only if its `varnullingrels` are the same in both
        // places. In `a LEFT JOIN b`, those of `b.x` differ above and below the join, so all uses get the output's.
        let outputs: Vec<_> =
            plan.columns.iter().filter_map(|output| Some((identity(output)?, *nulling_rels(output)?))).collect();
        for tree in
            [scan.custom_scan_tlist().tree(), scan.custom_exprs().tree(), scan.qual().tree(), scan.targetlist().tree()]
        {
            each_node(tree, |node| {
                if let Some((own, set)) = identity(node).zip(nulling_rels(node)) {
                    *set = outputs.iter().find(|(output, _)| *output == own).map_or(null_mut(), |&(_, set)| set);
                }
            });
        }
    }
}

fn row_identity(expr: Pg<Node>) -> Option<Pg<Var>> {
    expr.cast::<Var>().filter(|var| var.varno() == pg_sys::ROWID_VAR)
}

/// In `DELETE FROM partitioned USING ...`, rows are identified by `ROWID_VAR` columns, which may not appear in any
/// scan's target list. An Append passes columns on by position, so our node below it can call them something else.
/// Having one child, that Append is left out of the final plan.
pub fn shield_row_identities<'a>(root: Pg<'a, PlannerInfo>, path: Pg<'a, Path>) -> Pg<'a, Path> {
    if !path.pathtarget().exprs().iter().any(|column| row_identity(column).is_some()) {
        return path;
    }
    let (target, global) = (sys::copy_pathtarget(path.pathtarget()), root.glob());
    // SAFETY: the copy has a list of its own, and each placeholder has the type of the column that it replaces.
    unsafe {
        for slot in target.exprs().slots() {
            let Some(var) = slot.get().and_then(row_identity) else { continue };
            let column =
                root.row_identity_vars().numbered(var.varattno()).expect("a known identity").rowidvar().deep_copy();
            let placeholder = make::<PlaceHolderVar>();
            set!(column, varno: root.parse().resultRelation());
            set!(global, lastPHId: global.lastPHId() + 1);
            set!(placeholder, phexpr: column.raw().cast(), phid: global.lastPHId());
            slot.set(placeholder);
        }
        set!(path, pathtarget: target.raw());
        *sys::create_append_path(
            root,
            path.parent(),
            List::from_iter([path]),
            List::NIL,
            List::NIL,
            Relids::EMPTY,
            0,
            false,
            -1.0,
        )
    }
}

/// Gives the scan tuple the names that `shield_row_identities` chose.
fn rename_row_identities(plan: NewPlan) {
    for (output, renamed) in plan.columns.iter().zip(plan.path.pathtarget().exprs().iter()) {
        let Some(output) = row_identity(output) else { continue };
        let is_same =
            |entry: &Pg<TargetEntry>| row_identity(entry.expr()).is_some_and(|var| var.varattno() == output.varattno());
        for entry in plan.scan.custom_scan_tlist().iter().filter(is_same) {
            // SAFETY: the two are names for the same column.
            unsafe { set!(entry, expr: renamed.deep_copy().raw().cast()) };
        }
    }
}

/// A set operation's scan tuple is its own target list.
pub fn describe_set_operation(plan: NewPlan) {
    // SAFETY: the list is a copy.
    unsafe { set!(plan.scan, custom_scan_tlist: plan.scan.targetlist().deep_copy().raw()) }
}

/// A set operation's columns belong to no table, which EXPLAIN VERBOSE cannot print. Once references have been set,
/// this makes the first `columns` those of the leftmost input, which had this range table index.
pub fn name_set_operation(scan: Pg<CustomScan>, columns: usize, leftmost: i32) {
    for (index, entry) in scan.custom_scan_tlist().iter().enumerate() {
        let Some(var) = entry.expr().cast::<Var>() else { continue };
        let (kind, modifier, collation) = (var.vartype(), var.vartypmod(), var.varcollid());
        // SAFETY: the types stay, and the list is never evaluated. Table zero has been moved up by the level's offset.
        unsafe {
            let expr = match index < columns {
                true => sys::makeVar(var.varno() + leftmost, var.varattno(), kind, modifier, collation, 0).node(),
                false => sys::makeNullConst(kind, modifier, collation).node(),
            };
            set!(entry, expr: expr.raw().cast());
        }
    }
}
