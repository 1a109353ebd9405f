//! The inputs of a set operation, and their paths.

use std::ptr::null_mut;

use pgrx::pg_sys::{
    self, Node, Path, PathTarget, PlannerInfo, RangeTblRef, RelOptInfo, SetOperation, SetOperationStmt,
    SubqueryScanPath, UpperRelationKind,
};

use super::path::Inputs;
use crate::pg::error::check_interrupts;
use crate::pg::node::{Pg, list_of, make, oids, pointers};
use crate::pg::sys;

pub fn leaves(node: Pg<Node>) -> *mut pg_sys::Bitmapset {
    check_interrupts();
    // SAFETY: these only allocate. The planner has checked the depth of the tree with larger frames.
    unsafe {
        match node.cast::<SetOperationStmt>() {
            Some(statement) => sys::bms_join(leaves(Pg::of(statement.larg)), leaves(Pg::of(statement.rarg))),
            None => sys::bms_make_singleton(node.view::<RangeTblRef>().rtindex),
        }
    }
}

pub fn has_same_columns(a: Pg<SetOperationStmt>, b: Pg<SetOperationStmt>) -> bool {
    oids(a.colTypes).eq(oids(b.colTypes)) && oids(a.colCollations).eq(oids(b.colCollations))
}

enum Form {
    /// The subquery's own result, and a target without the flag column of older servers.
    Leaf(Pg<RelOptInfo>, Pg<PathTarget>),
    /// Stock keeps no partial path for this, so we make one of its inputs.
    UnionAll(Vec<Arm>),
    Nested,
}

/// One input. Its first columns are those of the operation.
pub struct Arm {
    pub relation: Pg<RelOptInfo>,
    pub is_parallel_safe: bool,
    form: Form,
}

impl Arm {
    pub fn new(root: Pg<PlannerInfo>, parent: Pg<SetOperationStmt>, node: Pg<Node>) -> Self {
        // SAFETY: the planner has made a relation for every input before it comes to their parent.
        unsafe {
            let Some(reference) = node.cast::<RangeTblRef>() else {
                let relation =
                    Pg::of(sys::fetch_upper_rel(root.raw(), UpperRelationKind::UPPERREL_SETOP, leaves(node)));
                let form = Self::union_all(root, parent, node).map_or(Form::Nested, Form::UnionAll);
                return Self { relation, form, is_parallel_safe: relation.consider_parallel };
            };
            let relation = Pg::of(*root.simple_rel_array.add(reference.rtindex as usize));
            let result = Pg::of(sys::fetch_upper_rel(relation.subroot, UpperRelationKind::UPPERREL_FINAL, null_mut()));
            let mut target = Pg::of(sys::copy_pathtarget(relation.reltarget));
            target.exprs = list_of(pointers::<Node>(target.exprs).take(oids(parent.colTypes).count()));
            sys::set_pathtarget_cost_width(root.raw(), target.raw());
            let is_parallel_safe = relation.consider_parallel && sys::is_parallel_safe(root.raw(), target.exprs.cast());
            Self { relation, form: Form::Leaf(result, target), is_parallel_safe }
        }
    }

    /// The inputs of a UNION ALL of plain subqueries that has the parent's columns.
    fn union_all(root: Pg<PlannerInfo>, parent: Pg<SetOperationStmt>, node: Pg<Node>) -> Option<Vec<Arm>> {
        let (mut inputs, mut pending) = (Vec::new(), vec![node]);
        while let Some(node) = pending.pop() {
            match node.cast::<SetOperationStmt>() {
                Some(union)
                    if union.op == SetOperation::SETOP_UNION && union.all && has_same_columns(union, parent) =>
                {
                    pending.extend([union.rarg, union.larg].map(Pg::of));
                }
                Some(_) => return None,
                None => inputs.push(Arm::new(root, parent, node)),
            }
        }
        Some(inputs)
    }

    pub fn serial_path(&self) -> Pg<Path> {
        match self.form {
            Form::Leaf(result, target) => self.scan(Pg::of(result.cheapest_total_path), target),
            _ => Pg::of(self.relation.cheapest_total_path),
        }
    }

    /// With whether it is partial.
    pub fn parallel_path(&self, root: Pg<PlannerInfo>) -> Option<(Pg<Path>, bool)> {
        let path = match &self.form {
            Form::Leaf(result, target) => {
                Inputs::parallel_path(*result).map(|(path, is_partial)| (self.scan(path, *target), is_partial))
            }
            Form::UnionAll(inputs) => self.append(root, inputs).or_else(|| Inputs::parallel_path(self.relation)),
            Form::Nested => Inputs::parallel_path(self.relation),
        };
        path.filter(|(path, _)| path.parallel_safe)
    }

    fn append(&self, root: Pg<PlannerInfo>, inputs: &[Arm]) -> Option<(Pg<Path>, bool)> {
        let Inputs { paths, partial, workers } =
            Inputs::parallel(inputs.iter().map(|input| input.parallel_path(root)))?;
        let those = |wanted: bool| {
            list_of(
                paths.iter().zip(&partial).filter(|&(_, &is_partial)| is_partial == wanted).map(|(path, _)| path.raw()),
            )
        };
        // SAFETY: the relation's target is still the union's own, which is that of each input.
        unsafe {
            let is_shared = pg_sys::enable_parallel_append;
            (is_shared || !partial.contains(&false)).then(|| {
                let (complete, partial) = (those(false), those(true));
                let path = sys::create_append_path(
                    root.raw(),
                    self.relation.raw(),
                    complete,
                    partial,
                    null_mut(),
                    null_mut(),
                    workers,
                    is_shared,
                    -1.0,
                );
                (Pg::of(path).view(), true)
            })
        }
    }

    /// Unless it casts a column, this scan is removed from the final plan.
    fn scan(&self, subpath: Pg<Path>, target: Pg<PathTarget>) -> Pg<Path> {
        let mut scan = make::<SubqueryScanPath>();
        scan.subpath = subpath.raw();
        scan.path = Path {
            type_: scan.path.type_,
            pathtype: pg_sys::NodeTag::T_SubqueryScan,
            parent: self.relation.raw(),
            pathtarget: target.raw(),
            parallel_aware: false,
            parallel_safe: subpath.parallel_safe && self.is_parallel_safe,
            total_cost: subpath.total_cost + subpath.rows * target.cost.per_tuple,
            pathkeys: null_mut(),
            ..*subpath
        };
        scan.view()
    }
}
