//! Making a CustomScan of a path, and reading back what the operator put in it.

use std::ffi::{CStr, CString};

use pgrx::pg_sys::{self, CustomPath, CustomScan, Node, Path, Plan, PlannedStmt, PlannerInfo, RelOptInfo, TargetEntry};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::path::Private;
use super::registry;
use crate::analysis::sites::Sites;
use crate::analysis::tree;
use crate::pg::error::entry;
use crate::pg::{List, Pg, Scoped, Tree, make, sys};

/// The addresses of the nodes that the current run of the planner has made.
static MADE: Scoped<Vec<usize>> = Scoped::new();

/// A plan node that has just been made. Its expressions are its own copies, and their references are not yet set.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct NewPlan<'a> {
    pub root: Pg<'a, PlannerInfo>,
    pub path: Pg<'a, Path>,
    pub scan: Pg<'a, CustomScan>,
    /// The expressions of the target that the path was made with.
    pub columns: List<'a, Node>,
}

/// # Safety
/// Only the planner may call it, for one of our paths.
pub(super) unsafe extern "C-unwind" fn make_plan(
    root: *mut PlannerInfo,
    _relation: *mut RelOptInfo,
    path: *mut CustomPath,
    target_list: *mut pg_sys::List,
    _clauses: *mut pg_sys::List,
    children: *mut pg_sys::List,
) -> *mut Plan {
    // SAFETY: the planner is the caller, and the operator completes the node.
    unsafe {
        entry(|| {
            let (path, scan) = (Pg::new(path), make::<CustomScan>());
            let Private { spec, name, exprs, filter, columns } = Private::of(*path).expect("our path");
            let kind = registry::named(name);
            set!(scan,
                methods: &kind.methods.0,
                flags: path.flags(),
                custom_plans: children,
                custom_private: List::from_iter([spec]).raw(),
                custom_exprs: exprs.deep_copy().raw(),
            );
            set!(**scan, targetlist: List::<Node>::new(target_list).deep_copy().raw(), qual: filter.deep_copy().raw());
            MADE.with(|made| made.push(scan.address()));
            kind.operator.complete_plan(NewPlan { root: Pg::new(root), path: *path, scan, columns });
            (**scan).raw()
        })
    }
}

/// A node of ours that comes from no path.
///
/// # Safety
/// The caller must fill in the rest, and the current memory context last for `'a`.
pub unsafe fn new_node<'a>(name: &CStr, spec: &impl Serialize, exprs: &[List<'a, Node>]) -> Pg<'a, CustomScan> {
    // SAFETY: the caller vouches for it.
    unsafe {
        let scan = make::<CustomScan>();
        set!(scan,
            methods: &registry::named(name).methods.0,
            custom_private: List::from_iter([spec_node(spec)]).raw(),
            custom_exprs: list_of(exprs.iter().map(|list| list.tree())).raw(),
        );
        scan
    }
}

/// # Safety
/// The current memory context must last for `'a`.
pub(super) unsafe fn spec_node<'a>(spec: &impl Serialize) -> Pg<'a, Node> {
    let json = CString::new(serde_json::to_string(spec).expect("a spec is plain data")).expect("JSON escapes NUL");
    // SAFETY: the text is copied.
    unsafe { sys::makeString(sys::pstrdup(json.as_ptr())) }.node()
}

/// # Safety
/// The current memory context must last for `'a`.
pub(super) unsafe fn list_of<'a>(trees: impl IntoIterator<Item = Option<Pg<'a, Node>>>) -> List<'a, Node> {
    // SAFETY: the list is new.
    trees.into_iter().fold(List::NIL, |list, tree| unsafe { list.append(tree) })
}

/// Runs the planner, and finishes the nodes of ours that it made. With the plan comes whether there were any.
pub fn with_nodes<'a>(planner: impl FnOnce() -> Pg<'a, PlannedStmt>) -> (Pg<'a, PlannedStmt>, bool) {
    let (statement, made) = MADE.during(Some(Vec::new()), planner);
    let made = made.unwrap_or_default();
    if !made.is_empty() {
        // Another extension may have put nodes of an earlier run in the plan, or have thrown some of these away.
        let scans = tree::plans(statement).into_iter().filter_map(Pg::cast::<CustomScan>);
        for scan in scans.filter(|scan| made.contains(&scan.address())) {
            registry::type_of(scan).into_iter().for_each(|kind| kind.operator.after_planning(scan));
        }
    }
    (statement, !made.is_empty())
}

/// Makes the lone child of each of our nodes above another extension's opaque one its `lefttree`. Citus looks for its
/// node only there, and would send no intermediate results to the workers of a subquery in which it finds none.
///
/// No edit may follow.
pub fn show_opaque_nodes(sites: &Sites) {
    let above = sites.nodes.iter().filter(|site| tree::is_opaque(site.plan)).flat_map(|site| sites.upward(site));
    for scan in above.filter_map(|site| site.plan.cast::<CustomScan>()).filter(|&scan| tree::is_ours(scan)) {
        if let Some([child]) = scan.custom_plans().exactly() {
            // SAFETY: the node takes its children from both places.
            unsafe {
                set!(**scan, lefttree: child.raw());
                set!(scan, custom_plans: std::ptr::null_mut());
            }
        }
    }
}

/// The spec that the node's path was made with.
pub fn spec_of<S: DeserializeOwned>(scan: Pg<CustomScan>) -> S {
    let json = scan.custom_private().first().expect("our nodes have a spec").to::<pg_sys::String>().sval();
    serde_json::from_slice(json.to_bytes()).expect("this library wrote the spec")
}

/// The list with this index in the `exprs` of the path's template.
pub fn exprs_of(scan: Pg<CustomScan>, index: usize) -> List<Node> {
    List::of(scan.custom_exprs().get(index))
}

/// # Safety
/// The scan tuple must have a column of the expression's type at this position.
pub unsafe fn reference(position: usize, like: Pg<Node>) -> Pg<Node> {
    let (kind, modifier, collation) = (like.result_type(), sys::exprTypmod(like), sys::exprCollation(like));
    // SAFETY: the caller vouches for it.
    unsafe { sys::makeVar(pg_sys::INDEX_VAR, position as i16 + 1, kind, modifier, collation, 0) }.node()
}

pub fn entries<'a>(exprs: impl Iterator<Item = Pg<'a, Node>>) -> List<'a, TargetEntry> {
    // SAFETY: the entries are made in the memory context of their expressions.
    (1..)
        .zip(exprs)
        .map(|(number, expr)| unsafe { sys::makeTargetEntry(expr, number, std::ptr::null_mut(), false) })
        .collect()
}
