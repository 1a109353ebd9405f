//! The edits of a finished plan. They check what memory safety needs. The operator decides what keeps the answer.

use std::ffi::{CStr, CString};
use std::ptr::null_mut;

use pgrx::pg_sys::{
    self, CustomScan, IndexOnlyScan, Node, NodeTag, Oid, Param, Plan, PlannedStmt, SubLinkType, SubPlan, Var,
};
use serde::Serialize;

use super::probe_plans::{Probe, Search};
use super::{Key, Keys, Spec, Sublink};
use crate::analysis::hazards::ReadAhead;
use crate::analysis::plans::{below_material, exec_param, has_rechecks, params_in, subplans_in};
use crate::analysis::summary::{self, Change};
use crate::analysis::tree;
use crate::expr::equality::Equality;
use crate::expr::spellings::Compared;
use crate::node::plan::{entries, new_node, reference};
use crate::node::registry::FIRST_LATE_NODE_ID;
use crate::pg::conditions::is_true;
use crate::pg::walk::substitute;
use crate::pg::{Handle, List, Pg, Relids, Slot, Tree, compat, make, settings, sys};

/// A key, with the child's side and the side that is asked for.
#[derive(Clone, Copy)]
pub struct KeyExprs<'a> {
    pub key: Key,
    pub stored: Pg<'a, Node>,
    pub wanted: Pg<'a, Node>,
}

impl<'a> KeyExprs<'a> {
    /// For an equality between a side that passes `is_stored` and one that passes `is_wanted`.
    pub fn of(
        qual: Pg<'a, Node>,
        is_stored: impl Fn(Pg<'a, Node>) -> bool,
        is_wanted: impl Fn(Pg<'a, Node>) -> bool,
    ) -> Option<Self> {
        let Compared { operation, sides: [left, right], matches_null } = Compared::of(qual)?;
        let stored_is_left = is_stored(left);
        let [stored, wanted] = if stored_is_left { [left, right] } else { [right, left] };
        let is_key = (stored_is_left || is_stored(right)) && is_wanted(wanted) && subplans_in(qual).is_empty();
        let equality = is_key
            .then(|| Equality::of(operation.opno(), [left, right].map(Pg::result_type), operation.inputcollid()))??;
        Some(Self { key: Key { equality, stored_is_left, matches_null, arm: 0 }, stored, wanted })
    }
}

/// How far the child may be read, and its keys computed.
#[derive(Clone, Copy)]
pub struct Caution {
    pub read_ahead: ReadAhead,
    pub key_can_fail: bool,
}

/// What a SubPlan compares, and how.
pub struct Comparison<'a> {
    pub keys: Keys,
    /// For each key, the subquery's side and the outer row's.
    pub exprs: Vec<[Pg<'a, Node>; 2]>,
    pub keys_decide: bool,
    pub key_can_fail: bool,
}

/// The columns that a scan is to return to a new node above it.
#[derive(Default)]
pub(super) struct Lifted<'a>(pub Vec<Pg<'a, Var>>);

impl<'a> Lifted<'a> {
    /// # Safety
    /// The result refers to a scan tuple that must start with [`Lifted::columns`].
    pub(super) unsafe fn lift(&mut self, tree: impl Tree<'a>) -> List<'a, Node> {
        // SAFETY: the caller vouches for it.
        unsafe {
            List::of(substitute(tree, |node| {
                let (var, len) = (node.cast::<Var>()?, self.0.len());
                let position = self.0.iter().position(|known| known.varattno() == var.varattno()).unwrap_or(len);
                self.0.extend((position == len).then_some(var));
                Some(reference(position, var.node()))
            }))
        }
    }

    pub(super) fn columns(&self) -> impl Iterator<Item = Pg<'a, Node>> {
        self.0.iter().map(|var| var.node().deep_copy())
    }
}

pub struct Editor<'a> {
    pub statement: Pg<'a, PlannedStmt>,
    last_id: Option<i32>,
    /// Adding these to the statement's list moves the places of the others.
    new_subplans: Vec<Pg<'a, Plan>>,
}

impl<'a> Editor<'a> {
    pub fn new(statement: Pg<'a, PlannedStmt>) -> Self {
        Self { statement, last_id: None, new_subplans: Vec::new() }
    }

    /// This must follow the edits, and ends the life of every [`Site`](crate::analysis::sites::Site).
    pub fn finish(&mut self) {
        let all = self.statement.subplans();
        if self.new_subplans.is_empty() {
            return;
        }
        // SAFETY: the new list has the old one's entries at their numbers. The old one is not freed.
        unsafe {
            let entries = all.entries().chain(self.new_subplans.drain(..).map(Some));
            set!(self.statement, subplans: entries.fold(List::NIL, |list, plan| list.append(plan)).raw());
        }
    }

    pub(super) fn new_id(&mut self) -> i32 {
        let last =
            || tree::plans(self.statement).iter().map(|plan| plan.plan_node_id()).fold(FIRST_LATE_NODE_ID, i32::max);
        *self.last_id.insert(self.last_id.unwrap_or_else(last) + 1)
    }

    pub(super) fn new_param(&self, kind: Oid) -> i32 {
        let mut types = self.statement.paramExecTypes();
        types.push(kind);
        let id = types.len() as i32 - 1;
        // SAFETY: a parameter that nothing uses is harmless.
        unsafe { set!(self.statement, paramExecTypes: types.raw()) };
        id
    }

    /// Gives a node an InitPlan for `EXISTS (plan)` or `ARRAY(plan)`, and returns the parameter for its result.
    ///
    /// # Safety
    /// That must have the type of `like`, and the node be in the main plan. The plan must read no parameter of the executor's, and the statement have
    /// no rechecks: EvalPlanQual overwrites the result of an InitPlan that it does not know.
    pub(super) unsafe fn add_init_plan(
        &mut self,
        owner: Pg<'a, Plan>,
        (kind, plan): (SubLinkType::Type, Pg<'a, Plan>),
        like: Pg<'a, Node>,
    ) -> Pg<'a, Node> {
        let (statement, param) = (self.statement, self.new_param(like.result_type()));
        let (column, number) = (
            plan.targetlist().first().expect("a column").expr(),
            (statement.subplans().len() + self.new_subplans.len()) as i32 + 1,
        );
        let name = CString::new(compat::init_plan_name(number, param)).expect("no NUL");
        // SAFETY: this is what the planner makes of such a sublink.
        unsafe {
            let subplan = make::<SubPlan>();
            set!(subplan,
                subLinkType: kind,
                plan_id: number,
                plan_name: sys::pstrdup(name.as_ptr()),
                firstColType: column.result_type(),
                firstColTypmod: -1,
                firstColCollation: sys::exprCollation(column),
                parallel_safe: (*plan.raw()).parallel_safe,
                setParam: vec![param].raw(),
            );
            self.new_subplans.push(plan);
            set!(owner, initPlan: owner.initPlan().append(subplan).raw());
            param_like(param, like)
        }
    }

    /// Puts a one-time filter above a node, so that it does not run if the probe finds a NULL.
    pub fn skip_if_null(&mut self, place: Slot<'a>, probe: &Probe<'a>) {
        assert!(probe.scan.quals.is_empty() && !has_rechecks(self.statement));
        // SAFETY: the search reads no parameter.
        unsafe {
            let search = probe.plan(Search::Null, self.new_id());
            self.skip_if_any(place, vec![search]);
        }
    }

    /// Puts a one-time filter above a node, which runs these plans in turn. The node runs only if none has a row.
    ///
    /// # Safety
    /// As for [`Editor::add_init_plan`].
    pub(super) unsafe fn skip_if_any(&mut self, place: Slot<'a>, tests: Vec<Pg<'a, Plan>>) {
        let plan = place.get().and_then(Pg::as_plan).expect("a node");
        // SAFETY: this is the planner's gating Result, which passes on its child's columns.
        unsafe {
            let gate = make::<pg_sys::Result>();
            let outputs = plan.targetlist().deep_copy();
            // An INSERT wants a constant for a dropped column.
            outputs.iter().filter(|entry| !entry.expr().is::<pg_sys::Const>()).for_each(
                |entry| set!(entry, expr: sys::makeVarFromTargetEntry(pg_sys::OUTER_VAR, entry).raw().cast()),
            );
            (*gate.raw()).plan = self.like(plan, NodeTag::T_Result);
            let like = sys::makeBoolConst(true, false);
            let tests =
                tests.into_iter().map(|test| self.add_init_plan(*gate, (SubLinkType::EXISTS_SUBLINK, test), like));
            set!(gate, resconstantqual: List::from_iter(tests.map(sys::make_notclause)).tree().raw());
            set!(*gate, targetlist: outputs.raw(), lefttree: plan.raw());
            place.set(gate);
        }
    }

    /// The start of a new node with the costs and the parameters of `model`.
    pub(super) fn like(&mut self, model: Pg<'a, Plan>, tag: NodeTag) -> Plan {
        Plan {
            type_: tag,
            plan_node_id: self.new_id(),
            parallel_aware: false,
            targetlist: null_mut(),
            qual: null_mut(),
            lefttree: null_mut(),
            righttree: null_mut(),
            initPlan: null_mut(),
            extParam: sys::bms_union(model.extParam(), Relids::EMPTY).raw(),
            allParam: sys::bms_union(model.allParam(), Relids::EMPTY).raw(),
            // SAFETY: the model is well-formed.
            ..unsafe { *model.raw() }
        }
    }

    /// The place of a SubPlan's plan, and that plan.
    pub(super) fn plan_of(&self, subplan: Pg<'a, SubPlan>) -> (Slot<'a>, Pg<'a, Plan>) {
        let place = self.statement.subplans().slots().nth(subplan.plan_id() as usize - 1).expect("a subplan");
        (place, place.get().and_then(Pg::as_plan).expect("a subplan"))
    }

    pub fn has_added_nodes(&self) -> bool {
        self.last_id.is_some()
    }

    /// A node with the costs, the parameters and the InitPlans of `model`, whose scan tuple is `columns` of its children.
    ///
    /// # Safety
    /// The caller must give it a target list. The expressions must be in terms of the scan tuple.
    pub(super) unsafe fn node(
        &mut self,
        (name, spec): (&CStr, &impl Serialize),
        model: Pg<'a, Plan>,
        children: &[Pg<'a, Plan>],
        columns: impl Iterator<Item = Pg<'a, Node>>,
        exprs: &[List<'a, Node>],
    ) -> Pg<'a, CustomScan> {
        // SAFETY: the caller vouches for it.
        unsafe {
            let scan = new_node(name, spec, exprs);
            (*scan.raw()).scan.plan =
                Plan { initPlan: model.initPlan().raw(), ..self.like(model, NodeTag::T_CustomScan) };
            set!(model, initPlan: null_mut());
            set!(scan, custom_plans: List::from_iter(children.iter().copied()).raw(), custom_scan_tlist: entries(columns).raw());
            scan
        }
    }

    /// Puts a lookup in the place of a scan. The scan keeps its first `kept` quals, and the lookup takes the rest.
    /// Outputs that fail `is_read` become NULL. `own_params` are those that the scan needs apart from its quals.
    pub fn serve_scan(
        &mut self,
        name: &CStr,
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
        let mut lifted = Lifted::default();
        // SAFETY: each Var of the scan is replaced by a reference to the same column, which the scan now returns.
        unsafe {
            let read_outputs = outputs.iter().map(|entry| match entry.expr().cast::<Var>() {
                Some(var) if !is_read(entry.resno()) => {
                    let null = sys::makeNullConst(var.vartype(), var.vartypmod(), var.varcollid()).node();
                    sys::makeTargetEntry(null, entry.resno(), null_mut(), entry.resjunk())
                }
                _ => entry,
            });
            let (target_list, lifted_filter) = (lifted.lift(List::from_iter(read_outputs)), lifted.lift(filter));
            let stored = lifted.lift(List::from_iter(keys.iter().map(|key| key.stored)));
            let wanted = keys.iter().map(|key| key.wanted.deep_copy()).collect();
            let mut spec = spec(Keys::Equal(keys.iter().map(|key| key.key).collect()), None, caution);
            spec.build_after = spec.build_after.or(settings::is_forced().then_some(1));
            let lookup = self.node((name, &spec), scan, &[scan], lifted.columns(), &[stored, wanted]);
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
                targetlist: entries(lifted.columns()).raw(),
                qual: List::from_iter(quals.iter().take(kept)).raw(),
                extParam: external.raw(),
                allParam: all.raw(),
            );
            place.set(lookup);
        }
    }

    /// Puts a lookup on top of an uncorrelated ANY or ALL SubPlan's plan, in the place of its Materialize.
    ///
    /// The parts of the outer row's sides for which `is_passed` holds are evaluated by the SubPlan, and the rest by the
    /// lookup. The result serves to [`pass_keys`] from any SubPlan with the same plan.
    pub fn serve_sublink(
        &mut self,
        name: &CStr,
        subplan: Pg<'a, SubPlan>,
        comparison: &Comparison<'a>,
        is_passed: &dyn Fn(Pg<Node>) -> bool,
        (nulls_matter, null_decides): (bool, bool),
        (read_ahead, probe): (ReadAhead, Option<&Probe<'a>>),
    ) -> Passing<'a> {
        let ((place, top), width) = (self.plan_of(subplan), subplan.paramIds().len());
        let (child, Comparison { keys, exprs, keys_decide, key_can_fail }) = (below_material(top), comparison);
        let sides = |side: usize| List::from_iter(exprs.iter().map(|pair| pair[side]));
        let first_param = self.statement.paramExecTypes().len() as i32;
        let (wanted, passed) = abstracted(sides(1), is_passed, first_param);
        passed.iter().for_each(|argument| _ = self.new_param(argument.result_type()));
        let (keys_decide, was_hashed) = (*keys_decide, subplan.useHashTable());
        let sublink = Sublink { param: first_param, keys_decide, nulls_matter, null_decides, was_hashed };
        let spec = spec(keys.clone(), Some(sublink), Caution { read_ahead, key_can_fail: *key_can_fail });
        // SAFETY: the lookup returns the compared columns of the child. A probe is for a lone key.
        unsafe {
            let mut children = vec![child];
            if let Some((probe, value)) = probe.zip(wanted.first()) {
                let has_window = read_ahead != ReadAhead::Never && probe.has_window(value);
                let searches = [
                    Some(Search::Value(value)),
                    nulls_matter.then_some(Search::Null),
                    has_window.then_some(Search::Window(value)),
                ];
                children.extend(searches.into_iter().flatten().map(|search| probe.plan(search, self.new_id())));
            }
            let exprs = [in_scan_tuple(sides(0), subplan, 0), wanted];
            self.cover((name, &spec), (place, top), &children, width, &exprs);
            if top != child {
                // No later edit may reach the child through the node that is gone.
                set!(top, lefttree: null_mut());
            }
        }
        Passing { wanted, first_param }
    }

    /// Puts a lookup of results on top of the plan of a correlated scalar SubPlan.
    pub fn keep_results(&mut self, name: &CStr, subplan: Pg<'a, SubPlan>) {
        let ((place, top), own) = (self.plan_of(subplan), subplan.parParam());
        assert!(subplan.subLinkType() == SubLinkType::EXPR_SUBLINK);
        let inputs = top.extParam().members().into_iter().filter(|param| !own.contains(param)).collect();
        let spec =
            spec(Keys::Parameters { inputs }, None, Caution { read_ahead: ReadAhead::Freely, key_can_fail: false });
        // SAFETY: the SubPlan sets each parameter to its argument, and reads one column.
        unsafe {
            let params = own.iter().zip(subplan.args().iter()).map(|(&id, argument)| param_like(id, argument));
            self.cover((name, &spec), (place, top), &[top], 1, &[List::NIL, params.collect()]);
        }
    }

    /// Makes a node that returns the first columns of its first child, in the place of a subplan's top.
    ///
    /// # Safety
    /// The SubPlans must read no other columns, and see [`Editor::node`].
    pub(super) unsafe fn cover(
        &mut self,
        spec: (&CStr, &Spec),
        (place, top): (Slot<'a>, Pg<'a, Plan>),
        children: &[Pg<'a, Plan>],
        width: usize,
        exprs: &[List<'a, Node>],
    ) {
        let columns: Vec<_> = names_of(children[0]).take(width).collect();
        // SAFETY: the caller vouches for it.
        unsafe {
            let node = self.node(spec, top, children, columns.iter().copied(), exprs);
            set!(**node, targetlist: entries(columns.iter().enumerate().map(|(position, &column)| reference(position, column))).raw());
            place.set(node);
        }
    }

    /// The leader then runs all that is below the Gather or Gather Merge.
    pub fn forgo_workers(&self, gather: Pg<'a, Plan>) {
        summary::note_change(Change::NoWorkers);
        // SAFETY: a parallel plan must work with no workers.
        unsafe {
            gather.cast::<pg_sys::Gather>().into_iter().for_each(|gather| set!(gather, num_workers: 0));
            gather.cast::<pg_sys::GatherMerge>().into_iter().for_each(|gather| set!(gather, num_workers: 0));
        }
    }

    /// Compiling is judged by the cost of stock's loops, which are gone.
    pub fn forgo_jit(&self) {
        if self.statement.jitFlags() != 0 {
            summary::note_change(Change::NoCompiling);
            // SAFETY: this is what a cheap plan has.
            unsafe { set!(self.statement, jitFlags: 0) };
        }
    }

    /// Gives the top of the plan an InitPlan with this name, which sets no parameter and so never runs. Every form of
    /// EXPLAIN shows it, and it lasts as long as the plan.
    pub fn add_note(mut self, name: String) {
        let (top, name) = (self.statement.planTree(), CString::new(name).expect("no NUL"));
        // SAFETY: nothing reads the empty Result.
        unsafe {
            let (plan, subplan) = (*make::<pg_sys::Result>(), make::<SubPlan>());
            set!(plan, plan_node_id: self.new_id());
            self.new_subplans.push(plan);
            set!(subplan,
                subLinkType: SubLinkType::EXISTS_SUBLINK,
                plan_id: (self.statement.subplans().len() + self.new_subplans.len()) as i32,
                plan_name: sys::pstrdup(name.as_ptr()),
            );
            set!(top, initPlan: top.initPlan().append(subplan).raw());
        }
        self.finish();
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
        if subplan.useHashTable() && subplan.unknownEqFalse() {
            // It may stand for an EXISTS, which is never NULL. Only the hashed form heeds that flag.
            set!(subplan, testexpr: subplan.testexpr().map(is_true).raw());
        }
        set!(subplan, useHashTable: false);
        if is_alike && !arguments.is_empty() {
            set!(subplan, parParam: params.raw(), args: List::from_iter(arguments).raw());
        }
    }
}

/// The expressions with a new Param for each part that is passed, and those parts. Keys always have at least one.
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
                passed.push(node.deep_copy());
                param_like(first_param + passed.len() as i32 - 1, node)
            })
        });
        if passed.is_empty() && !exprs.is_empty() {
            passed.push(sys::makeBoolConst(true, false));
        }
        (List::of(form), passed)
    }
}

pub(super) fn spec(keys: Keys, sublink: Option<Sublink>, Caution { read_ahead, key_can_fail }: Caution) -> Spec {
    Spec { keys, sublink, read_ahead, key_can_fail, build_after: settings::LOOKUP_BUILD.get() }
}

/// # Safety
/// The executor's parameter with this number must have the expression's type.
pub(super) unsafe fn param_like(id: i32, like: Pg<Node>) -> Pg<Node> {
    // SAFETY: the caller vouches for it.
    unsafe {
        let param = make::<Param>();
        set!(param,
            paramkind: pg_sys::ParamKind::PARAM_EXEC,
            paramid: id,
            paramtype: like.result_type(),
            paramtypmod: sys::exprTypmod(like),
            paramcollid: sys::exprCollation(like),
            location: -1,
        );
        param.node()
    }
}

/// What stands for a child's outputs in a scan tuple. EXPLAIN can name a table's column there, but no OUTER_VAR.
pub(super) fn names_of<'a>(child: Pg<'a, Plan>) -> impl Iterator<Item = Pg<'a, Node>> {
    let origin = |(plan, expr): &(Pg<'a, Plan>, Pg<'a, Node>)| {
        let var = expr.cast::<Var>()?;
        let (plan, columns) = match var.varno() {
            pg_sys::OUTER_VAR => {
                let below = tree::child_slots(*plan).into_iter().find_map(|slot| slot.get()?.as_plan())?;
                (below, below.targetlist())
            }
            pg_sys::INNER_VAR => plan.righttree().map(|below| (below, below.targetlist()))?,
            pg_sys::INDEX_VAR => (
                *plan,
                plan.cast::<CustomScan>()
                    .map(|scan| scan.custom_scan_tlist())
                    .or(plan.cast::<IndexOnlyScan>().map(|scan| scan.indextlist()))?,
            ),
            _ => return None,
        };
        Some((plan, columns.numbered(var.varattno())?.expr()))
    };
    child.targetlist().iter().map(|entry| entry.expr()).map(move |output| {
        let (_, source) = std::iter::successors(Some((child, output)), origin).last().unwrap_or((child, output));
        let is_named = source.cast::<Var>().is_some_and(|var| var.varno() > 0 && var.vartype() == output.result_type());
        // SAFETY: the constant is made in the memory context of the plan.
        let unnamed =
            || unsafe { sys::makeNullConst(output.result_type(), sys::exprTypmod(output), sys::exprCollation(output)) };
        if is_named { source.deep_copy() } else { unnamed().node() }
    })
}

/// Parts of a SubPlan's `testexpr`, with a column of the scan tuple for each of the subquery's.
///
/// # Safety
/// The scan tuple must have the subquery's columns from this position on.
pub(super) unsafe fn in_scan_tuple<'a>(
    exprs: List<'a, Node>,
    subplan: Pg<'a, SubPlan>,
    first: usize,
) -> List<'a, Node> {
    let columns = subplan.paramIds();
    // SAFETY: the caller vouches for it.
    unsafe {
        List::of(substitute(exprs, |node| {
            let id = exec_param(node)?;
            Some(reference(first + columns.iter().position(|&known| known == id)?, node))
        }))
    }
}
