//! The scan tuple of a join node: its children's columns, side by side.

use pgrx::pg_sys::{self, CustomScan, Node, Path, PlaceHolderVar, Plan, PlannerInfo, TargetEntry, Var};

use crate::pg::compat::nulling_rels;
use crate::pg::node::{Pg, cast, copy, items, list_of, make, slots};
use crate::pg::sys;
use crate::pg::walk::each_node;

#[derive(PartialEq)]
enum Identity {
    Column(i32, i16),
    Placeholder(u32),
}

fn identity(node: Pg<Node>) -> Option<Identity> {
    let column = node.cast::<Var>().map(|var| Identity::Column(var.varno, var.varattno));
    column.or_else(|| node.cast::<PlaceHolderVar>().map(|placeholder| Identity::Placeholder(placeholder.phid)))
}

/// The node's expressions must be its own copies. `outputs` are the columns of the join's relation.
pub fn describe_join(mut scan: Pg<CustomScan>, path: Pg<Path>, outputs: *mut pg_sys::List) {
    let columns = items::<Plan>(scan.custom_plans).flat_map(|child| items::<TargetEntry>(child.targetlist));
    // SAFETY: this only allocates.
    let entries = (1..).zip(columns).map(|(number, column)| unsafe {
        sys::makeTargetEntry(copy(column.expr), number, std::ptr::null_mut(), false)
    });
    scan.custom_scan_tlist = list_of(entries);

    rename_row_identities(scan, path, outputs);

    // A column is found in the scan tuple only if the outer joins that can null it are the same
    // in both places. They differ above and below our own join, so all uses get the output's.
    let outputs: Vec<_> =
        items::<Node>(outputs).filter_map(|output| Some((identity(output)?, *nulling_rels(output)?))).collect();
    for tree in [scan.custom_scan_tlist, scan.custom_exprs, scan.scan.plan.qual, scan.scan.plan.targetlist] {
        each_node(tree, |node| {
            if let Some((own, mut set)) = identity(node).zip(nulling_rels(node)) {
                *set = outputs.iter().find(|(output, _)| *output == own).map_or(std::ptr::null_mut(), |&(_, set)| set);
            }
        });
    }
}

fn row_identity(expr: *mut impl Sized) -> Option<Pg<Var>> {
    cast::<Var>(expr).filter(|var| var.varno == pg_sys::ROWID_VAR)
}

/// When a partitioned table is changed, its rows are identified by columns that may not appear
/// in any scan. An Append passes columns on by position, so the node below it can call them
/// something else. Having one child, it is left out of the final plan.
pub fn shield_row_identities(root: Pg<PlannerInfo>, mut path: Pg<Path>) -> Pg<Path> {
    if !items::<Node>(Pg::of(path.pathtarget).exprs).any(|column| row_identity(column.raw()).is_some()) {
        return path;
    }
    // SAFETY: the copy has a list of its own.
    path.pathtarget = unsafe { sys::copy_pathtarget(path.pathtarget) };
    for mut slot in slots(Pg::of(path.pathtarget).exprs) {
        let Some(var) = row_identity(*slot) else { continue };
        let identity = items::<pg_sys::RowIdentityVarInfo>(root.row_identity_vars).nth(var.varattno as usize - 1);
        let mut column = Pg::of(identity.expect("a known identity").rowidvar).deep_copy();
        column.varno = Pg::of(root.parse).resultRelation;
        let (mut placeholder, mut global) = (make::<PlaceHolderVar>(), Pg::of(root.glob));
        global.lastPHId += 1;
        (placeholder.phexpr, placeholder.phid) = (column.raw().cast(), global.lastPHId);
        *slot = placeholder.node();
    }
    let (children, none) = (list_of([path.raw()]), std::ptr::null_mut());
    // SAFETY: the path is complete and has no parameters.
    let append =
        unsafe { sys::create_append_path(root.raw(), path.parent, children, none, none, none.cast(), 0, false, -1.0) };
    Pg::of(append).view()
}

/// Gives the scan tuple the names that `shield_row_identities` chose.
fn rename_row_identities(scan: Pg<CustomScan>, path: Pg<Path>, outputs: *mut pg_sys::List) {
    for (output, renamed) in items::<Node>(outputs).zip(items::<pg_sys::Expr>(Pg::of(path.pathtarget).exprs)) {
        let Some(output) = row_identity(output.raw()) else { continue };
        let is_same =
            |entry: &Pg<TargetEntry>| row_identity(entry.expr).is_some_and(|var| var.varattno == output.varattno);
        items(scan.custom_scan_tlist).filter(is_same).for_each(|mut entry| entry.expr = renamed.deep_copy().raw());
    }
}
