//! Our paths, and the plan nodes that they become.

use std::ffi::CStr;

use pgrx::pg_sys::{
    self, CustomPath, CustomPathMethods, CustomScan, List, NodeTag, Path, PathTarget, Plan, PlannerInfo, RelOptInfo,
};

use super::cost::{self, Work};
use super::{marker, scan_tuple, session};
use crate::pg::error::entry;
use crate::pg::node::{Pg, copy, items, list_of, make, pointers};
use crate::pg::spec::{Exprs, NodeSpec};
use crate::pg::sys;
use crate::pg::{Static, compat, registry, settings};

/// The children of a node.
pub struct Inputs {
    pub paths: Vec<Pg<Path>>,
    pub partial: Vec<bool>,
    /// Zero for a serial node.
    pub workers: i32,
}

impl Inputs {
    pub fn serial(paths: Vec<Pg<Path>>) -> Self {
        Self { partial: vec![false; paths.len()], paths, workers: 0 }
    }

    /// A relation's best partial path, or else a complete one that any one participant could run.
    pub fn parallel_path(relation: Pg<RelOptInfo>) -> Option<(Pg<Path>, bool)> {
        let partial = items::<Path>(relation.partial_pathlist).next().map(|path| (path, true));
        let complete = || items::<Path>(relation.pathlist).find(|path| path.parallel_safe && path.param_info.is_null());
        partial.or_else(|| complete().map(|path| (path, false)))
    }

    pub fn parallel(paths: impl Iterator<Item = Option<(Pg<Path>, bool)>>) -> Option<Self> {
        let (paths, partial): (Vec<Pg<Path>>, Vec<bool>) = paths.collect::<Option<Vec<_>>>()?.into_iter().unzip();
        let planned = paths
            .iter()
            .zip(&partial)
            .filter(|(_, is_partial)| **is_partial)
            .map(|(path, _)| path.parallel_workers)
            .max();
        // SAFETY: backends have one thread.
        let allowed = settings::is_forced().then_some(unsafe { pg_sys::max_parallel_workers_per_gather });
        let workers = planned.or(allowed).filter(|&workers| workers > 0)?;
        Some(Self { paths, partial, workers })
    }
}

/// A node that could produce a relation.
pub struct Candidate {
    pub name: &'static CStr,
    pub relation: Pg<RelOptInfo>,
    pub target: Pg<PathTarget>,
    /// It may run under a Gather, if its children may.
    pub is_parallel_safe: bool,
    pub spec: NodeSpec,
    pub exprs: Exprs,
    pub filter: *mut List,
    /// A join's conditions as the planner gave them.
    pub restrictions: *mut List,
    pub work: Work,
}

static PATH_METHODS: Static<CustomPathMethods> = Static(CustomPathMethods {
    CustomName: c"Winnow".as_ptr(),
    PlanCustomPath: Some(make_plan),
    ReparameterizeCustomPathByChild: None,
});

impl Candidate {
    /// The serial path, and the partial one if there can be one.
    pub fn paths(&self, serial: &Inputs, parallel: Option<&Inputs>) -> (Pg<Path>, Option<Pg<Path>>) {
        let (serial, partial) = (self.path(serial), parallel.map(|inputs| self.path(inputs)));
        if settings::is_forced() && partial.is_some() {
            compat::disable(serial);
        }
        (serial, partial)
    }

    pub fn path(&self, inputs: &Inputs) -> Pg<Path> {
        let spec = NodeSpec { partial: inputs.partial.clone(), ..self.spec.clone() };
        let all_rows = self.relation.rows.max(self.work.least_rows);
        // SAFETY: this is arithmetic.
        let rows = unsafe { sys::clamp_row_est(all_rows / cost::parallel_divisor(inputs.workers)) };
        let (startup, total) = cost::of(&spec, &self.work, inputs, rows);
        let mut custom = make::<CustomPath>();
        custom.methods = &PATH_METHODS.0;
        custom.custom_paths = list_of(inputs.paths.iter().map(|path| path.raw()));
        // SAFETY: the name is static, and is only read.
        let name = unsafe { sys::makeString(self.name.as_ptr().cast_mut()) };
        custom.custom_private = list_of([
            spec.to_node(),
            name.cast(),
            self.exprs.to_list().cast(),
            self.filter.cast(),
            self.target.exprs.cast(),
        ]);
        // The planner then replaces our target list after `make_plan`, too late for anything but plain columns.
        let is_plain = |column: Pg<pg_sys::Node>| column.cast::<pg_sys::Var>().is_some_and(|var| var.varno > 0);
        if !spec.kind.is_set_operation() && items(self.target.exprs).all(is_plain) {
            custom.flags = pg_sys::CUSTOMPATH_SUPPORT_PROJECTION;
        }
        compat::set_restrictions(custom, self.restrictions);

        let mut path = custom.view::<Path>();
        (path.pathtype, path.parent, path.pathtarget) = (NodeTag::T_CustomScan, self.relation.raw(), self.target.raw());
        path.parallel_safe = self.is_parallel_safe && inputs.paths.iter().all(|child| child.parallel_safe);
        (path.parallel_aware, path.parallel_workers) = (inputs.workers > 0, inputs.workers);
        path.rows = rows;
        path.startup_cost = startup + self.target.cost.startup;
        path.total_cost = total + self.target.cost.startup + self.target.cost.per_tuple * rows;
        compat::inherit_disabled_nodes(path, inputs.paths.iter().map(|&child| compat::disabled_nodes(child)).sum());
        path
    }
}

pub fn total_costs(serial: Pg<Path>, partial: Option<Pg<Path>>) -> [f64; 2] {
    [serial.total_cost, partial.map_or(f64::INFINITY, |path| path.total_cost)]
}

/// The name of the node that a path would become, if the path is ours.
pub fn node_name(path: Pg<Path>) -> Option<&'static CStr> {
    let custom = path.cast::<CustomPath>().filter(|custom| custom.methods == &PATH_METHODS.0)?;
    // SAFETY: this is the static name that `Candidate::path` stored.
    items::<pg_sys::String>(custom.custom_private).nth(1).map(|name| unsafe { CStr::from_ptr(name.sval) })
}

/// Removes from a relation the paths that fail the test.
pub fn retain_paths(mut relation: Pg<RelOptInfo>, keep: impl Fn(Pg<Path>) -> bool) {
    let retain = |list| list_of(items::<Path>(list).filter(|&path| keep(path)).map(Pg::raw));
    (relation.pathlist, relation.partial_pathlist) = (retain(relation.pathlist), retain(relation.partial_pathlist));
}

unsafe extern "C-unwind" fn make_plan(
    root: *mut PlannerInfo,
    relation: *mut RelOptInfo,
    path: *mut CustomPath,
    target_list: *mut List,
    _clauses: *mut List,
    children: *mut List,
) -> *mut Plan {
    entry(|| {
        let private: Vec<*mut List> = pointers(Pg::of(path).custom_private).collect();
        let [spec_node, _name, exprs, filter, columns] = private[..] else {
            unreachable!("`Candidate::path` made the list")
        };
        let mut scan = make::<CustomScan>();
        scan.methods = registry::scan_methods(node_name(Pg::of(path).view()).expect("our path"));
        (scan.custom_plans, scan.custom_private, scan.custom_exprs) = (children, list_of([spec_node]), copy(exprs));
        (scan.scan.plan.targetlist, scan.scan.plan.qual) = (copy(target_list), copy(filter));

        scan.flags = Pg::of(path).flags;

        session::with(|session| session.has_nodes = true);
        let spec = NodeSpec::from_private(scan.custom_private);
        if spec.kind.is_set_operation() {
            scan.custom_scan_tlist = copy(target_list);
            // SAFETY: a set operation's relation has its leaves as members.
            let leftmost = unsafe { sys::bms_next_member((*relation).relids, -1) };
            session::with(|session| session.set_operations.push((scan, leftmost as u32)));
        } else {
            scan_tuple::describe_join(scan, Pg::of(path).view(), columns);
        }
        spec.marker.into_iter().for_each(|number| marker::note_planned(Pg::of(root), number));
        scan.raw().cast()
    })
}
