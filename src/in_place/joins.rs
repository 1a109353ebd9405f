//! The edits that put a join into a finished plan.

use std::ffi::CStr;

use pgrx::pg_sys::{self, HashJoin, Node, OpExpr, SubPlan, Var};
use serde::Serialize;

use super::arrays;
use super::edit::{Editor, KeyExprs, Lifted, in_scan_tuple, names_of};
use crate::analysis::plans::{below_material, exec_param};
use crate::node::plan::{entries, reference};
use crate::pg::conditions::is_true;
use crate::pg::walk::{any_node, substitute};
use crate::pg::{List, Pg, Slot, Tree, sys};

/// What a filter compares with.
#[derive(Clone, Copy)]
pub enum Inner<'a> {
    /// An uncorrelated SubPlan that nothing else calls, with its side of each key.
    Subquery(Pg<'a, SubPlan>, List<'a, Node>),
    /// It reads no column.
    Array(Pg<'a, Node>),
}

/// What a join does for a scan's qual.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// It stands for the whole qual, and hashes what that compares with.
    Filter,
    /// The same, but it hashes the scan's rows.
    HashedFilter,
    /// It hashes the scan's rows, and its mark stands for the SubPlan in the qual.
    HashedMark,
}

/// Gives a Hash Join's outer scan a copy of a Join Filter, if that reads only its plain columns and the join drops the
/// rows that fail it. The join rescans that scan whenever it is rescanned itself.
pub fn copy_to_outer_scan<'a>(join: Pg<'a, HashJoin>, qual: Pg<'a, Node>) {
    let scan = join.lefttree().expect("an input");
    let column = |node: Pg<'a, Node>| {
        let var = node.cast::<Var>().filter(|var| var.varno() == pg_sys::OUTER_VAR)?;
        Some(scan.targetlist().numbered(var.varattno())?.expr()).filter(|output| output.is::<Var>())
    };
    let is_inner = matches!(join.jointype(), pg_sys::JoinType::JOIN_INNER | pg_sys::JoinType::JOIN_SEMI);
    if is_inner && scan.as_scan().is_some() && !any_node(qual, |node| node.is::<Var>() && column(node).is_none()) {
        // SAFETY: each column is replaced by what the scan returns for it.
        unsafe {
            let copy = substitute(qual, |node| column(node).map(Pg::deep_copy));
            set!(scan, qual: List::from_iter(scan.qual().iter().chain(copy)).raw());
        }
    }
}

impl<'a> Editor<'a> {
    /// Puts a join in the place of a scan. The scan keeps the quals before this position, and the join takes those after it.
    pub fn join_filter(
        &mut self,
        (name, spec): (&CStr, &impl Serialize),
        (place, position, role): (Slot<'a>, usize, Role),
        outer_keys: List<'a, Node>,
        inner: Inner<'a>,
    ) {
        let (scan, mut lifted) = (place.get().and_then(Pg::as_plan).expect("a scan"), Lifted::default());
        let (quals, mut init_plans) = (scan.qual(), Vec::from_iter(scan.initPlan().iter()));
        assert!(scan.lefttree().is_none());
        // SAFETY: the scan tuple is the scan's new outputs, and then those of the other child.
        unsafe {
            let (target_list, outer_keys) = (lifted.lift(scan.targetlist()), lifted.lift(outer_keys));
            let first_kept = position + usize::from(role != Role::HashedMark);
            let mut filter = lifted.lift(List::from_iter(quals.iter().skip(first_kept)));
            let (child, inner_keys) = match inner {
                Inner::Subquery(subplan, keys) => {
                    let (own_place, top) = self.plan_of(subplan);
                    own_place.set(None::<Pg<Node>>);
                    init_plans.extend(top.initPlan().iter().filter(|_| top != below_material(top)));
                    (below_material(top), in_scan_tuple(keys, subplan, lifted.0.len()))
                }
                Inner::Array(array) => {
                    let child = arrays::elements_of(self, scan, array);
                    (child, child.targetlist().iter().map(|entry| reference(lifted.0.len(), entry.expr())).collect())
                }
            };
            let mut columns = Vec::from_iter(lifted.columns().chain(names_of(child)));
            if let (Role::HashedMark, Inner::Subquery(subplan, _)) = (role, inner) {
                // EXPLAIN calls the mark by the comparison.
                let name_of = |node| {
                    let index = subplan.paramIds().iter().position(|&id| Some(id) == exec_param(node))?;
                    Some(columns[lifted.0.len() + index].deep_copy())
                };
                let name = substitute(subplan.testexpr(), name_of).expect("a comparison");
                let is_called =
                    |node: Pg<Node>| node.cast::<SubPlan>().is_some_and(|it| it.plan_id() == subplan.plan_id());
                filter = List::of(substitute(filter, |node| {
                    is_called(node).then(|| is_true(reference(columns.len(), name)))
                }));
                let outputs = child.targetlist().iter().map(|entry| entry.expr());
                set!(child, targetlist: entries(outputs.chain([sys::makeBoolConst(true, false)])).raw());
                columns.push(name);
            }
            let [build, probe] = if role == Role::Filter { [inner_keys, outer_keys] } else { [outer_keys, inner_keys] };
            let node = self.node((name, spec), scan, &[scan, child], columns.into_iter(), &[build, probe, List::NIL]);
            set!(**node, targetlist: target_list.raw(), qual: filter.raw(), initPlan: List::from_iter(init_plans).raw());
            set!(scan, targetlist: entries(lifted.columns()).raw(), qual: List::from_iter(quals.iter().take(position)).raw());
            place.set(node);
        }
    }

    /// Puts a join in the place of a Hash Join, whose Join Filter has been sorted into more keys and a residual.
    /// Its second child is the hashed input.
    pub fn replace_hash_join(
        &mut self,
        spec: (&CStr, &impl Serialize),
        place: Slot<'a>,
        keys: &[KeyExprs<'a>],
        residual: Vec<Pg<'a, Node>>,
    ) {
        let join = place.get().expect("a join").to::<HashJoin>();
        let children =
            [join.lefttree(), join.righttree().and_then(|hash| hash.lefttree())].map(|child| child.expect("an input"));
        let side = |side: usize| {
            let own = join.hashclauses().iter().filter_map(|clause| clause.to::<OpExpr>().args().get(side));
            List::from_iter(own.chain(keys.iter().map(|key| [key.wanted, key.stored][side]))).tree()
        };
        // SAFETY: the scan tuple is the outputs of both children, and a Hash has those of its own.
        unsafe {
            let in_scan_tuple = |tree: Option<Pg<'a, Node>>| {
                List::of(substitute(tree, |node| {
                    let var = node.cast::<Var>()?;
                    let first = if var.varno() == pg_sys::INNER_VAR { children[0].targetlist().len() } else { 0 };
                    Some(reference(first + var.varattno() as usize - 1, node))
                }))
            };
            let exprs = [side(1), side(0), List::from_iter(residual).tree()].map(in_scan_tuple);
            let node = self.node(spec, **join, &children, children.into_iter().flat_map(names_of), &exprs);
            let [outputs, filter] = [join.targetlist().tree(), join.qual().tree()].map(in_scan_tuple);
            set!(**node, targetlist: outputs.raw(), qual: filter.raw(), parallel_aware: join.parallel_aware());
            place.set(node);
        }
    }
}
