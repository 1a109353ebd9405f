//! The edits of a finished plan. They check what memory safety needs. The operator decides what keeps the answer.

use std::ffi::CStr;
use std::ptr::null_mut;

use pgrx::pg_sys::{self, CustomScan, Node, NodeTag, Param, Plan, PlannedStmt, SubPlan, TargetEntry, Var};

use super::{Key, Keys, Spec, Sublink};
use crate::analysis::hazards::ReadAhead;
use crate::analysis::plans::{exec_param, params_in, subplans_in};
use crate::analysis::tree;
use crate::node::plan::new_node;
use crate::node::registry::FIRST_LATE_NODE_ID;
use crate::pg::walk::substitute;
use crate::pg::{Handle, List, Pg, Relids, Slot, Tree, make, settings, sys};

/// A key, with the child's side and the side that is asked for.
#[derive(Clone, Copy)]
pub struct KeyExprs<'a> {
    pub key: Key,
    pub stored: Pg<'a, Node>,
    pub wanted: Pg<'a, Node>,
}

/// How far the child may be read, and its keys computed.
#[derive(Clone, Copy)]
pub struct Caution {
    pub read_ahead: ReadAhead,
    pub key_can_fail: bool,
}

pub struct Editor<'a> {
    pub statement: Pg<'a, PlannedStmt>,
    name: &'static CStr,
    last_id: Option<i32>,
}

impl<'a> Editor<'a> {
    pub fn new(statement: Pg<'a, PlannedStmt>, name: &'static CStr) -> Self {
        Self { statement, name, last_id: None }
    }

    pub fn has_added_nodes(&self) -> bool {
        self.last_id.is_some()
    }

    /// A lookup with the costs and the parameters of `model`, whose scan tuple is `columns` of the child.
    ///
    /// # Safety
    /// The caller must give it a target list. The expressions must be in terms of the scan tuple.
    unsafe fn lookup(
        &mut self,
        model: Pg<'a, Plan>,
        child: Pg<'a, Plan>,
        columns: List<'a, TargetEntry>,
        (spec, exprs): (Spec, [List<'a, Node>; 2]),
    ) -> Pg<'a, CustomScan> {
        let last =
            || tree::plans(self.statement).iter().map(|plan| plan.plan_node_id()).fold(FIRST_LATE_NODE_ID, i32::max);
        let id = self.last_id.unwrap_or_else(last) + 1;
        self.last_id = Some(id);
        // SAFETY: the caller vouches for it.
        unsafe {
            let scan = new_node(self.name, &spec, &exprs);
            let plan = Plan {
                type_: NodeTag::T_CustomScan,
                plan_node_id: id,
                targetlist: null_mut(),
                qual: null_mut(),
                lefttree: null_mut(),
                righttree: null_mut(),
                extParam: sys::bms_union(model.extParam(), Relids::EMPTY).raw(),
                allParam: sys::bms_union(model.allParam(), Relids::EMPTY).raw(),
                ..*model.raw()
            };
            (*scan.raw()).scan.plan = plan;
            set!(model, initPlan: null_mut());
            set!(scan, custom_plans: List::from_iter([child]).raw(), custom_scan_tlist: columns.raw());
            scan
        }
    }

    /// Puts a lookup in the place of a scan. The scan keeps its first `kept` quals, and the lookup takes the rest.
    /// Outputs that fail `is_read` become NULL. `own_params` are those that the scan needs apart from its quals.
    pub fn serve_scan(
        &mut self,
        place: Slot<'a>,
        (kept, keys): (usize, &[KeyExprs<'a>]),
        is_read: impl Fn(i16) -> bool,
        own_params: &[i32],
        caution: Caution,
    ) {
        let scan = place.get().and_then(Pg::as_plan).expect("a scan");
        let (quals, outputs) = (scan.qual(), scan.targetlist());
        let filter: List<Node> = quals.iter().skip(kept).collect();
        assert!(scan.lefttree().is_none() && keys.iter().all(|key| params_in(key.stored).is_empty()));
        let mut columns: Vec<Pg<Var>> = Vec::new();
        // SAFETY: each Var of the scan is replaced by a reference to the same column, which the scan now returns.
        unsafe {
            let mut lift = |tree: Option<Pg<'a, Node>>| {
                List::of(substitute(tree, |node| {
                    let var = node.cast::<Var>()?;
                    let position =
                        columns.iter().position(|known| known.varattno() == var.varattno()).unwrap_or(columns.len());
                    columns.extend((position == columns.len()).then_some(var));
                    Some(reference(position, var.node()))
                }))
            };
            let read_outputs = outputs.iter().map(|entry| match entry.expr().cast::<Var>() {
                Some(var) if !is_read(entry.resno()) => {
                    let null = sys::makeNullConst(var.vartype(), var.vartypmod(), var.varcollid()).node();
                    sys::makeTargetEntry(null, entry.resno(), null_mut(), entry.resjunk())
                }
                _ => entry,
            });
            let (target_list, lifted_filter) = (lift(List::from_iter(read_outputs).tree()), lift(filter.tree()));
            let stored = lift(List::from_iter(keys.iter().map(|key| key.stored)).tree());
            let wanted = keys.iter().map(|key| key.wanted.deep_copy()).collect();
            let spec = spec(Keys::Equal(keys.iter().map(|key| key.key).collect()), None, caution);
            let columns = entries(columns.iter().map(|var| var.node()));
            let lookup = self.lookup(scan, scan, columns.deep_copy(), (spec, [stored, wanted]));
            set!(**lookup, targetlist: target_list.raw(), qual: lifted_filter.raw());

            // A change of a parameter that only the lookup reads must not reach the scan.
            let moved_trees = [filter.tree(), outputs.tree()];
            let subplans = moved_trees.into_iter().flat_map(subplans_in).chain(lookup.initPlan().iter());
            let plans = subplans.filter_map(|subplan| self.statement.subplans().numbered(subplan.plan_id()));
            let moved: Vec<i32> = plans
                .flat_map(|plan| plan.extParam().members())
                .chain(moved_trees.into_iter().flat_map(params_in))
                .collect();
            let is_kept = |param: &i32| own_params.contains(param) || !moved.contains(param);
            let [external, all] = [scan.extParam(), scan.allParam()].map(|set| {
                set.members()
                    .into_iter()
                    .filter(is_kept)
                    .fold(Relids::EMPTY, |set, param| sys::bms_add_member(set, param))
            });
            set!(scan,
                targetlist: columns.raw(),
                qual: List::from_iter(quals.iter().take(kept)).raw(),
                extParam: external.raw(),
                allParam: all.raw(),
            );
            place.set(lookup);
        }
    }

    /// Puts a lookup on top of an uncorrelated ANY or ALL SubPlan's plan, in the place of its Materialize.
    ///
    /// The `stored` side of each key is part of the SubPlan's `testexpr`, and so is the `wanted` side. The parts of
    /// that for which `is_passed` holds are evaluated by the SubPlan, and the rest by the lookup. The result serves
    /// to [`pass_keys`] from any other SubPlan with the same plan.
    pub fn serve_sublink(
        &mut self,
        subplan: Pg<'a, SubPlan>,
        (keys, exprs): (Keys, &[[Pg<'a, Node>; 2]]),
        is_passed: &dyn Fn(Pg<Node>) -> bool,
        (keys_decide, nulls_matter): (bool, bool),
        caution: Caution,
    ) -> Passing<'a> {
        let place = self.statement.subplans().slots().nth(subplan.plan_id() as usize - 1).expect("a subplan");
        let top = place.get().and_then(Pg::as_plan).expect("a subplan");
        let child = top.lefttree().filter(|_| top.tag() == NodeTag::T_Material).unwrap_or(top);
        let column_params = subplan.paramIds();
        let sides = |side: usize| List::from_iter(exprs.iter().map(|pair| pair[side]));
        let mut types = self.statement.paramExecTypes();
        let first_param = types.len() as i32;
        let (wanted, passed) = abstracted(sides(1), is_passed, first_param);
        types.extend(passed.iter().map(|argument| argument.result_type()));
        // SAFETY: the lookup returns the compared columns of the child, and each Param for one becomes a Var for it.
        unsafe {
            let outputs = child.targetlist().iter().take(column_params.len()).map(|entry| entry.expr());
            // EXPLAIN follows an OUTER_VAR of the scan tuple to the first child only if that is `lefttree`.
            let columns = entries(outputs.clone().map(|output| match output.cast::<Var>() {
                Some(var) if var.varno() > 0 => output.deep_copy(),
                _ => {
                    sys::makeNullConst(output.result_type(), sys::exprTypmod(output), sys::exprCollation(output)).node()
                }
            }));
            let stored = List::of(substitute(sides(0), |node| {
                let id = exec_param(node)?;
                Some(reference(column_params.iter().position(|&known| known == id)?, node))
            }));
            let spec = spec(keys, Some(Sublink { param: first_param, keys_decide, nulls_matter }), caution);
            let lookup = self.lookup(top, child, columns, (spec, [stored, wanted]));
            set!(**lookup, targetlist: entries(outputs.enumerate().map(|(position, output)| reference(position, output))).raw());
            set!(self.statement, paramExecTypes: types.raw());
            if top.tag() == NodeTag::T_Material {
                // No later edit may reach the child through the node that is gone.
                set!(top, lefttree: null_mut());
            }
            place.set(lookup);
        }
        Passing { wanted, first_param }
    }

    /// Compiling is judged by the cost of stock's loops, which are gone.
    pub fn forgo_jit(&self) {
        // SAFETY: this is what a cheap plan has.
        unsafe { set!(self.statement, jitFlags: 0) };
    }
}

/// How a sublink's lookup takes its keys.
#[derive(Clone, Copy)]
pub struct Passing<'a> {
    wanted: List<'a, Node>,
    first_param: i32,
}

/// Makes a SubPlan set the lookup's parameters. It does nothing if the keys have another form than the lookup's,
/// as they can in two branches of a UNION ALL. That SubPlan then gets all the rows.
pub fn pass_keys<'a>(
    subplan: Pg<'a, SubPlan>,
    wanted: List<'a, Node>,
    is_passed: &dyn Fn(Pg<Node>) -> bool,
    to: Passing<'a>,
) {
    let (form, arguments) = abstracted(wanted, is_passed, to.first_param);
    let is_alike = form.len() == to.wanted.len() && form.iter().zip(to.wanted.iter()).all(|(a, b)| sys::equal(a, b));
    let params: Vec<i32> = (to.first_param..).take(arguments.len()).collect();
    // SAFETY: the parameters have the types of the arguments, since the forms are equal.
    unsafe {
        set!(subplan, useHashTable: false);
        if is_alike {
            set!(subplan, parParam: params.raw(), args: List::from_iter(arguments).raw());
        }
    }
}

/// The expressions with a new Param for each part that is passed, and those parts. There is always at least one.
fn abstracted<'a>(
    exprs: List<'a, Node>,
    is_passed: &dyn Fn(Pg<Node>) -> bool,
    first_param: i32,
) -> (List<'a, Node>, Vec<Pg<'a, Node>>) {
    let mut passed = Vec::new();
    // SAFETY: each Param has the type of the part that it replaces.
    unsafe {
        let form = substitute(exprs, |node| {
            (node.tag() != NodeTag::T_List && is_passed(node)).then(|| {
                let param = make::<Param>();
                set!(param,
                    paramkind: pg_sys::ParamKind::PARAM_EXEC,
                    paramid: first_param + passed.len() as i32,
                    paramtype: node.result_type(),
                    paramtypmod: sys::exprTypmod(node),
                    paramcollid: sys::exprCollation(node),
                    location: -1,
                );
                passed.push(node.deep_copy());
                param.node()
            })
        });
        if passed.is_empty() {
            passed.push(sys::makeBoolConst(true, false));
        }
        (List::of(form), passed)
    }
}

fn spec(keys: Keys, sublink: Option<Sublink>, Caution { read_ahead, key_can_fail }: Caution) -> Spec {
    Spec { keys, sublink, read_ahead, key_can_fail, is_forced: settings::is_forced() }
}

/// # Safety
/// The scan tuple must have a column of the expression's type at this position.
unsafe fn reference(position: usize, like: Pg<Node>) -> Pg<Node> {
    let (kind, modifier, collation) = (like.result_type(), sys::exprTypmod(like), sys::exprCollation(like));
    // SAFETY: the caller vouches for it.
    unsafe { sys::makeVar(pg_sys::INDEX_VAR, position as i16 + 1, kind, modifier, collation, 0) }.node()
}

fn entries<'a>(exprs: impl Iterator<Item = Pg<'a, Node>>) -> List<'a, TargetEntry> {
    // SAFETY: the entries are made in the memory context of their expressions.
    (1..).zip(exprs).map(|(number, expr)| unsafe { sys::makeTargetEntry(expr, number, null_mut(), false) }).collect()
}
