//! The edits that serve a Nested Loop.

use std::ffi::CStr;

use pgrx::pg_sys::{self, NestLoop, NestLoopParam, Node, NodeTag, Plan, SeqScan, Var};
use serde::Serialize;

use super::Keys;
use super::edit::{Caution, Editor, KeyExprs, names_of, param_like, spec};
use super::probe_plans::TableScan;
use crate::analysis::plans::{below_material, exec_param, exprs_of, params_in};
use crate::node::plan::{entries, reference};
use crate::pg::walk::{any_node, each_node, substitute};
use crate::pg::{List, Pg, Slot, Tree, globals, make, settings, sys};

/// A Seq Scan that is to stand for a loop's inner side.
pub struct WholeTable<'a> {
    pub scan: TableScan<'a>,
    /// Some of the scan's quals.
    pub filter: Vec<Pg<'a, Node>>,
    /// The participants of a parallel plan share it out.
    pub is_shared: bool,
}

/// For `f(inner row) = g(outer row)`, in a loop that sets these parameters.
pub fn key_of<'a>(qual: Pg<'a, Node>, params: &[i32]) -> Option<KeyExprs<'a>> {
    let is_outer = |node: Pg<Node>| match node.cast::<Var>() {
        Some(var) => var.varno() == pg_sys::OUTER_VAR,
        None => exec_param(node).is_some_and(|param| params.contains(&param)),
    };
    let is_inner = |node: Pg<Node>| node.is::<Var>() && !is_outer(node);
    KeyExprs::of(
        qual,
        |side| any_node(side, is_inner) && !any_node(side, is_outer) && params_in(side).is_empty(),
        |side| any_node(side, is_outer) && !any_node(side, is_inner),
    )
}

/// The columns of its children that some expressions of a join read, each once.
fn columns_in<'a>(trees: impl IntoIterator<Item = Pg<'a, Node>>) -> Vec<Pg<'a, Var>> {
    let mut columns = Vec::new();
    trees.into_iter().for_each(|tree| each_node(tree, |node| columns.extend(node.cast::<Var>())));
    columns.sort_by_key(|var| (var.varno(), var.varattno()));
    columns.dedup_by_key(|var| (var.varno(), var.varattno()));
    columns
}

impl<'a> Editor<'a> {
    /// Puts a join above a Nested Loop, which then returns plain columns and leaves its own filter to the join.
    /// The scan tuple is the outer side's columns, and then those of the table or else of the inner side.
    /// The keys and the residual are conditions of the loop or of the table's scan.
    pub fn adapt_loop(
        &mut self,
        spec: (&CStr, &impl Serialize),
        place: Slot<'a>,
        table: Option<WholeTable<'a>>,
        keys: &[KeyExprs<'a>],
        residual: &[Pg<'a, Node>],
    ) {
        let join = place.get().expect("a join").to::<NestLoop>();
        let [outer, inner] = [join.lefttree(), join.righttree()].map(|child| child.expect("an input"));
        let width = outer.targetlist().len();
        let mut table_columns = Vec::from_iter(table.iter().flat_map(|table| table.scan.outputs.iter()));
        let mut position_of = |node: Pg<'a, Node>| {
            let passed = join.nestParams().iter().find(|param| exec_param(node) == Some(param.paramno()));
            let var = passed.map(|param| param.paramval()).or(node.cast())?;
            let is_same =
                |known: &Pg<Node>| known.cast::<Var>().is_some_and(|known| known.varattno() == var.varattno());
            Some(match var.varno() {
                pg_sys::OUTER_VAR => var.varattno() as usize - 1,
                pg_sys::INNER_VAR => width + var.varattno() as usize - 1,
                _ => {
                    width
                        + table_columns.iter().position(is_same).unwrap_or_else(|| {
                            table_columns.push(node);
                            table_columns.len() - 1
                        })
                }
            })
        };
        // SAFETY: each column and parameter is replaced by its place in the scan tuple. The Seq Scan starts with the
        // columns of the inner side.
        unsafe {
            let sides = [keys.iter().map(|key| key.stored).collect(), keys.iter().map(|key| key.wanted).collect()];
            let [stored, wanted] = sides.map(|side: List<Node>| side.tree());
            let trees = [stored, wanted, List::from_iter(residual.iter().copied()).tree()];
            let mut in_scan_tuple =
                |tree| List::of(substitute(tree, |node: Pg<'a, Node>| Some(reference(position_of(node)?, node))));
            let own = [join.targetlist().tree(), join.qual().tree()];
            let (exprs, [outputs, filter]) = (trees.map(&mut in_scan_tuple), own.map(&mut in_scan_tuple));
            let returned = columns_in(own.into_iter().flatten()).into_iter().map(|var| var.node().deep_copy());
            let scan = table.as_ref().map(|table| self.seq_scan(join, table, &table_columns));
            let columns = names_of(outer).chain(names_of(scan.unwrap_or(inner)));
            let node = self.node(spec, **join, &Vec::from_iter([**join].into_iter().chain(scan)), columns, &exprs);
            set!(**node, targetlist: outputs.raw(), qual: filter.raw(), parallel_aware: table.is_some_and(|table| table.is_shared));
            set!(**join, targetlist: entries(returned).raw(), qual: std::ptr::null_mut());
            place.set(node);
        }
    }

    /// # Safety
    /// The columns must be those of the table.
    unsafe fn seq_scan(
        &mut self,
        join: Pg<'a, NestLoop>,
        table: &WholeTable<'a>,
        columns: &[Pg<'a, Node>],
    ) -> Pg<'a, Plan> {
        let (size, model) = (table.scan.size(), *table.scan.scan);
        // SAFETY: the caller vouches for it. The join's parameters include that by which a Gather rescans its nodes.
        unsafe {
            let scan = *make::<SeqScan>();
            (*scan.raw()).plan = self.like(**join, NodeTag::T_SeqScan);
            set!(scan, scanrelid: table.scan.scan.scanrelid());
            set!(*scan,
                startup_cost: 0.0,
                total_cost: size.pages * globals::seq_page_cost() + size.rows * globals::cpu_tuple_cost(),
                plan_rows: if model.tag() == NodeTag::T_SeqScan { model.plan_rows() } else { size.rows },
                plan_width: model.plan_width(),
                parallel_aware: table.is_shared,
                targetlist: entries(columns.iter().map(|column| column.deep_copy())).raw(),
                qual: List::from_iter(table.filter.iter().map(|qual| qual.deep_copy())).raw(),
            );
            *scan
        }
    }

    /// Puts a lookup on the inner side of a loop that has no parameters, in the place of its Materialize.
    pub fn serve_inner(&mut self, name: &CStr, join: Pg<'a, NestLoop>, keys: &[KeyExprs<'a>], caution: Caution) {
        let top = join.righttree().expect("an input");
        let (child, passed) = (below_material(top), columns_in(keys.iter().map(|key| key.wanted)));
        let ids: Vec<i32> = passed.iter().map(|var| self.new_param(var.vartype())).collect();
        let mut spec = spec(Keys::Equal(keys.iter().map(|key| key.key).collect()), None, caution);
        // Below a Materialize the input runs only once.
        spec.build_after = if top != child { Some(0) } else { spec.build_after.or(settings::is_forced().then_some(1)) };
        let read = columns_in(exprs_of(**join).0);
        let is_read = |number| read.iter().any(|var| (var.varno(), var.varattno()) == (pg_sys::INNER_VAR, number));
        let (place, width) = (slot!(**join, righttree), child.targetlist().len());
        // SAFETY: the loop sets each parameter to the column that it replaces, and the lookup has its child's columns.
        unsafe {
            let sides = |side: fn(&KeyExprs<'a>) -> Pg<'a, Node>| List::from_iter(keys.iter().map(side));
            let stored = substitute(sides(|key| key.stored), |node| {
                Some(reference(node.cast::<Var>()?.varattno() as usize - 1, node))
            });
            let wanted = substitute(sides(|key| key.wanted), |node| {
                let column = node.cast::<Var>()?.varattno();
                Some(param_like(ids[passed.iter().position(|var| var.varattno() == column)?], node))
            });
            let params = passed.iter().zip(&ids).map(|(var, &id)| {
                let param = make::<NestLoopParam>();
                set!(param, paramno: id, paramval: var.deep_copy().raw());
                param
            });
            set!(join, nestParams: List::from_iter(params).raw());
            // The planner lets such a scan return every column of its table. They need not all be stored.
            if matches!(top.tag(), NodeTag::T_SeqScan | NodeTag::T_CteScan | NodeTag::T_SubqueryScan) {
                for entry in top.targetlist().iter().filter(|entry| !is_read(entry.resno())) {
                    let Some(var) = entry.expr().cast::<Var>() else { continue };
                    set!(entry, expr: sys::makeNullConst(var.vartype(), var.vartypmod(), var.varcollid()).raw().cast());
                }
            }
            self.cover((name, &spec), (place, top), &[child], width, &[List::of(stored), List::of(wanted)]);
            if top != child {
                // No later edit may reach the child through the node that is gone.
                set!(top, lefttree: std::ptr::null_mut());
            }
        }
    }
}
