//! Our paths, and handing them to the planner.

use std::ffi::CStr;

use pgrx::pg_sys::{
    self, CustomPath, CustomPathMethods, Node, NodeTag, Path, PathTarget, PlannerInfo, RelOptInfo, RestrictInfo,
};
use serde::Serialize;

use super::{plan, registry};
use crate::analysis::plans::params_in;
use crate::analysis::tree;
use crate::pg::{List, PathSite, Pg, Static, Tree, compat, globals, make, settings, sys};

/// The children of a node.
pub struct Children<'a> {
    pub paths: Vec<Pg<'a, Path>>,
    pub partial: Vec<bool>,
    /// Zero for a serial node.
    pub workers: i32,
}

/// A path that can run under a Gather, with whether it is partial.
pub type ParallelChild<'a> = Option<(Pg<'a, Path>, bool)>;

impl<'a> Children<'a> {
    pub fn serial(paths: Vec<Pg<'a, Path>>) -> Self {
        Self { partial: vec![false; paths.len()], paths, workers: 0 }
    }

    /// A relation's best partial path, or else a complete one that any one participant could run.
    pub fn parallel_path(relation: Pg<RelOptInfo>) -> ParallelChild {
        let partial = relation.partial_pathlist().first().map(|path| (path, true));
        let complete = || relation.pathlist().iter().find(|path| path.parallel_safe() && path.param_info().is_none());
        partial.or_else(|| complete().map(|path| (path, false)))
    }

    pub fn parallel(paths: impl Iterator<Item = ParallelChild<'a>>) -> Option<Self> {
        let (paths, partial): (Vec<Pg<Path>>, Vec<bool>) = paths.collect::<Option<Vec<_>>>()?.into_iter().unzip();
        let shared_out = paths.iter().zip(&partial).filter(|(_, is_partial)| **is_partial);
        shared_out.clone().all(|(&path, _)| can_do_without_leader(path)).then_some(())?;
        let planned = shared_out.map(|(path, _)| path.parallel_workers()).max();
        let allowed = settings::is_forced().then(globals::max_parallel_workers_per_gather);
        let workers = planned.or(allowed).filter(|&workers| workers > 0)?;
        Some(Self { paths, partial, workers })
    }

    /// The share of a partial path's rows that one participant gets, inverted.
    pub fn divisor(&self) -> f64 {
        parallel_divisor(self.workers)
    }
}

/// Whether workers alone would read all of a partial path. They may finish a phase of ours before the leader comes to it.
///
/// TimescaleDB 2.29 gives its workers no chunks if a table's conditions have a subquery or its result, and nothing else
/// that is fixed only at run time. Its rows then all come from the leader, as they do in stock's plans.
pub fn can_do_without_leader(partial: Pg<Path>) -> bool {
    let mut pending = vec![partial];
    while let Some(path) = pending.pop() {
        let has_param = |condition: Pg<RestrictInfo>| !params_in(condition.clause()).is_empty();
        if path.is::<CustomPath>()
            && node_name(path).is_none()
            && path.parent().baserestrictinfo().iter().any(has_param)
        {
            return false;
        }
        pending.extend(tree::children_of_path(path));
    }
    true
}

/// The planner's `get_parallel_divisor`, and 1 for no workers.
pub fn parallel_divisor(workers: i32) -> f64 {
    let leader = if globals::parallel_leader_participation() { (1.0 - 0.3 * f64::from(workers)).max(0.0) } else { 0.0 };
    if workers == 0 { 1.0 } else { f64::from(workers) + leader }
}

/// What the serial and the parallel form of a node have in common.
pub struct Template<'a> {
    pub name: &'static CStr,
    pub relation: Pg<'a, RelOptInfo>,
    pub target: Pg<'a, PathTarget>,
    /// It may run under a Gather, if its children may.
    pub is_parallel_safe: bool,
    /// The planner may give it another target list, made of the same columns.
    pub can_project: bool,
    /// Expressions that the operator evaluates. [`plan::exprs_of`] gives them back, in terms of the scan tuple.
    pub exprs: Vec<List<'a, Node>>,
    /// Conditions on the node's result.
    pub filter: List<'a, Node>,
    /// All conditions as the planner gave them.
    pub restrictions: List<'a, RestrictInfo>,
}

/// For one participant, before the target list is computed.
pub struct Cost {
    pub rows: f64,
    pub startup: f64,
    pub total: f64,
}

static PATH_METHODS: Static<CustomPathMethods> = Static(CustomPathMethods {
    CustomName: c"Winnow".as_ptr(),
    PlanCustomPath: Some(plan::make_plan),
    ReparameterizeCustomPathByChild: None,
});

/// The entries of a path's `custom_private`.
pub(super) struct Private<'a> {
    pub spec: Pg<'a, Node>,
    pub name: &'a CStr,
    pub exprs: List<'a, Node>,
    pub filter: List<'a, Node>,
    pub columns: List<'a, Node>,
}

impl<'a> Private<'a> {
    /// `None` unless the path is ours.
    pub fn of(path: Pg<'a, Path>) -> Option<Self> {
        let entries = path.cast::<CustomPath>().filter(|custom| custom.methods() == &PATH_METHODS.0)?.custom_private();
        let [exprs, filter, columns] = [2, 3, 4].map(|index| List::of(entries.get(index)));
        Some(Self {
            spec: entries.get(0)?,
            name: entries.get(1)?.to::<pg_sys::String>().sval(),
            exprs,
            filter,
            columns,
        })
    }
}

impl<'a> Template<'a> {
    /// The spec travels as JSON, so that the plan can be copied, cached and sent to workers. See [`plan::spec_of`].
    pub fn path(&self, children: &Children<'a>, spec: &impl Serialize, cost: Cost) -> Pg<'a, Path> {
        let (paths, own) = (children.paths.iter().copied(), self.target.cost());
        // SAFETY: the path is filled in as `Private::of` and the planner expect. The name is static, and is only read.
        unsafe {
            let (spec, name) = (plan::spec_node(spec).tree(), sys::makeString(self.name.as_ptr().cast_mut()).tree());
            let exprs = plan::list_of(self.exprs.iter().map(|list| list.tree()));
            let custom = make::<CustomPath>();
            set!(custom,
                methods: &PATH_METHODS.0,
                flags: if self.can_project { pg_sys::CUSTOMPATH_SUPPORT_PROJECTION } else { 0 },
                custom_paths: List::from_iter(paths.clone()).raw(),
                custom_private: plan::list_of([spec, name, exprs.tree(), self.filter.tree(), self.target.exprs().tree()]).raw(),
            );
            set!(*custom,
                pathtype: NodeTag::T_CustomScan,
                parent: self.relation.raw(),
                pathtarget: self.target.raw(),
                parallel_safe: self.is_parallel_safe && paths.clone().all(|child| child.parallel_safe()),
                parallel_aware: children.workers > 0,
                parallel_workers: children.workers,
                rows: cost.rows,
                startup_cost: cost.startup + own.startup,
                total_cost: cost.total + own.startup + own.per_tuple * cost.rows,
            );
            compat::set_restrictions(custom, self.restrictions);
            compat::set_disabled_nodes(*custom, paths.map(compat::disabled_nodes).sum());
            *custom
        }
    }
}

/// The name of the node that a path would become, if the path is ours.
pub fn node_name(path: Pg<'_, Path>) -> Option<&CStr> {
    Private::of(path).map(|private| private.name)
}

/// Whether a node at the top of a statement is to run below a Gather, given the costs of its serial form and of that.
///
/// Workers claim partitions only while the leader keeps up with their rows, and a guess of what HAVING or EXCEPT lets
/// through must not keep them from the input. So between our two forms, the rows that cross the Gather do not count.
pub fn prefers_workers(root: Pg<PlannerInfo>, partial: Pg<Path>, [serial, gather]: [f64; 2], stock: Pg<Path>) -> bool {
    partial.total_cost() + globals::parallel_setup_cost() < serial
        && gather < stock.total_cost()
        && root.parent_root().is_none()
}

/// Removes from a relation the paths that fail the test.
pub fn retain_paths<'a>(relation: Pg<'a, RelOptInfo>, keep: impl Fn(Pg<'a, Path>) -> bool) {
    let retain = |paths: List<'a, Path>| List::from_iter(paths.iter().filter(|&path| keep(path))).raw();
    // SAFETY: the lists stay in order of cost, and nothing is freed.
    unsafe {
        set!(relation, pathlist: retain(relation.pathlist()), partial_pathlist: retain(relation.partial_pathlist()))
    }
}

/// Says whether the relation's paths may run under a Gather. The planner leaves this false for a set operation.
pub fn set_consider_parallel(relation: Pg<RelOptInfo>, may: bool) {
    // SAFETY: a worker refuses what it may not do with an error.
    unsafe { set!(relation, consider_parallel: may) }
}

/// New paths for a relation. The planner frees a path that loses, so it gets them only after the operator has returned.
#[derive(Default)]
pub struct Offers<'a>(Vec<(Pg<'a, Path>, bool)>);

impl<'a> Offers<'a> {
    pub fn add(&mut self, path: Pg<'a, Path>) {
        self.push(path, false);
    }

    pub fn add_partial(&mut self, path: Pg<'a, Path>) {
        self.push(path, true);
    }

    /// The path must be new, and share no path of its relation with another offer: that could be freed while in use.
    fn push(&mut self, path: Pg<'a, Path>, is_partial: bool) {
        let own_parts = |path: Pg<'a, Path>| {
            std::iter::successors(Some(path), move |&part| {
                tree::children_of_path(part).into_iter().find(|child| child.parent() == path.parent())
            })
        };
        let listed = path.parent().pathlist().iter().chain(path.parent().partial_pathlist().iter());
        let mut known = listed.chain(self.0.iter().flat_map(|&(other, _)| own_parts(other)));
        let parts: Vec<_> = own_parts(path).collect();
        assert!(!known.any(|other| parts.contains(&other)));
        self.0.push((path, is_partial));
    }
}

/// Asks each operator for its paths.
///
/// # Safety
/// The caller must hold no handle to a path of the site's relation, since those that lose are freed.
pub unsafe fn add_paths(site: PathSite) {
    let mut offers = Offers::default();
    for operator in registry::operators() {
        operator.offer_paths(&site, &mut offers);
        if offers.0.is_empty() {
            continue;
        }
        for (path, is_partial) in offers.0.drain(..) {
            assert!(path.parent() == site.relation());
            // SAFETY: the operator has returned, and the caller vouches for the rest.
            unsafe {
                if is_partial { sys::add_partial_path(path.parent(), path) } else { sys::add_path(path.parent(), path) }
            }
        }
    }
}
