//! The expressions of a finished plan, and what running it could do.

use pgrx::pg_sys::{self, CteScan, CustomScan, ModifyTable, Node, NodeTag, Param, Plan, PlannedStmt, SubPlan, Var};

use super::effects::{changes_stored_rows, has_side_effects, may_change_state};
use super::failure::can_fail_even_in_planning as can_fail;
use super::tree;
use crate::pg::walk::{any_node, calls, each_node};
use crate::pg::{Pg, Tree, compat, sys};

/// A plan that calls more than this is taken for the worst. That bounds the time to judge it, and how deep our nodes nest.
const MAX_SUBPLANS: usize = 32;

/// The trees that a node evaluates, with whether those are known to be all of them.
pub fn exprs_of(plan: Pg<Plan>) -> (Vec<Pg<Node>>, bool) {
    use NodeTag::*;
    let own = match plan.tag() {
        T_SeqScan | T_CteScan | T_SubqueryScan | T_Append | T_MergeAppend | T_Material | T_Sort | T_IncrementalSort
        | T_Unique | T_Group | T_Agg | T_SetOp | T_Gather | T_GatherMerge | T_Memoize | T_ProjectSet | T_BitmapAnd
        | T_BitmapOr => Some(vec![]),
        T_Result => Some(vec![plan.to::<pg_sys::Result>().resconstantqual()]),
        T_Hash => Some(vec![plan.to::<pg_sys::Hash>().hashkeys().tree()]),
        T_IndexScan => {
            let scan = plan.to::<pg_sys::IndexScan>();
            Some(vec![scan.indexqual().tree(), scan.indexqualorig().tree()])
        }
        T_IndexOnlyScan => {
            let scan = plan.to::<pg_sys::IndexOnlyScan>();
            Some(vec![scan.indexqual().tree(), scan.recheckqual().tree()])
        }
        T_BitmapIndexScan => Some(vec![plan.to::<pg_sys::BitmapIndexScan>().indexqual().tree()]),
        T_BitmapHeapScan => Some(vec![plan.to::<pg_sys::BitmapHeapScan>().bitmapqualorig().tree()]),
        T_FunctionScan => Some(vec![plan.to::<pg_sys::FunctionScan>().functions().tree()]),
        T_ValuesScan => Some(vec![plan.to::<pg_sys::ValuesScan>().values_lists().tree()]),
        T_NestLoop => Some(vec![plan.to::<pg_sys::NestLoop>().joinqual().tree()]),
        T_HashJoin => Some(vec![
            plan.to::<pg_sys::HashJoin>().joinqual().tree(),
            plan.to::<pg_sys::HashJoin>().hashclauses().tree(),
            plan.to::<pg_sys::HashJoin>().hashkeys().tree(),
        ]),
        T_MergeJoin => Some(vec![
            plan.to::<pg_sys::MergeJoin>().joinqual().tree(),
            plan.to::<pg_sys::MergeJoin>().mergeclauses().tree(),
        ]),
        T_Limit => Some(vec![plan.to::<pg_sys::Limit>().limitOffset(), plan.to::<pg_sys::Limit>().limitCount()]),
        _ => None,
    };
    let others = match plan.tag() {
        T_CustomScan => vec![plan.to::<CustomScan>().custom_exprs().tree()],
        T_ModifyTable => {
            let write = plan.to::<pg_sys::ModifyTable>();
            let lists =
                [write.withCheckOptionLists(), write.returningLists(), write.onConflictSet(), write.mergeActionLists()];
            lists.map(Tree::tree).into_iter().chain([write.onConflictWhere()]).collect()
        }
        _ => Vec::new(),
    };
    let is_complete = own.is_some();
    let all = [plan.targetlist().tree(), plan.qual().tree()].into_iter().chain(own.unwrap_or(others));
    (all.flatten().collect(), is_complete)
}

pub fn subplans_in<'a>(tree: impl Tree<'a>) -> Vec<Pg<'a, SubPlan>> {
    let mut found = Vec::new();
    each_node(tree, |node| found.extend(node.cast::<SubPlan>()));
    found
}

/// The numbers of the executor's own parameters that a tree reads, apart from those that its SubPlans' plans read.
pub fn params_in<'a>(tree: impl Tree<'a>) -> Vec<i32> {
    let mut found = Vec::new();
    each_node(tree, |node| found.extend(exec_param(node)));
    found
}

pub fn exec_param(node: Pg<Node>) -> Option<i32> {
    node.cast::<Param>().filter(|param| param.paramkind() == pg_sys::ParamKind::PARAM_EXEC).map(|param| param.paramid())
}

/// The part for each column in the test of an ANY or an ALL.
pub fn comparisons(test: Option<Pg<Node>>, is_all: bool) -> Vec<Pg<Node>> {
    let connective = if is_all { pg_sys::BoolExprType::OR_EXPR } else { pg_sys::BoolExprType::AND_EXPR };
    match test.and_then(Pg::cast::<pg_sys::BoolExpr>) {
        Some(all) if all.boolop() == connective => all.args().iter().collect(),
        _ => Vec::from_iter(test),
    }
}

/// From the most harmless.
#[derive(Clone, Copy, PartialEq, PartialOrd, Eq, Ord)]
pub enum Conduct {
    /// It gives the same rows each time, and can be read further than stock would.
    Infallible,
    /// Some row may raise an error, or there may be no end.
    Fallible,
    /// It may also give other rows the next time, as a foreign table may.
    Unknown,
    /// It calls a volatile function, or locks or changes rows.
    Volatile,
}

/// Of an expression, with the SubPlans in it. An InitPlan that it reads may not have run yet, and so may fail.
pub fn conduct_of_expr<'a>(statement: Pg<'a, PlannedStmt>, tree: impl Tree<'a>, known_params: &[i32]) -> Conduct {
    let mut called = Vec::new();
    let own = own_conduct_of_expr(tree, known_params, &mut called);
    own.max(conduct_of_subplans(statement, called))
}

pub fn conduct_of<'a>(statement: Pg<'a, PlannedStmt>, top: Pg<'a, Plan>) -> Conduct {
    let mut called = Vec::new();
    let own = own_conduct_of_plan(top, &mut called);
    own.max(conduct_of_subplans(statement, called))
}

/// With all that they call in turn.
fn conduct_of_subplans(statement: Pg<PlannedStmt>, mut pending: Vec<i32>) -> Conduct {
    let (mut seen, mut worst) = (Vec::new(), Conduct::Infallible);
    while let Some(id) = pending.pop() {
        if seen.len() > MAX_SUBPLANS {
            return Conduct::Volatile;
        }
        if !seen.contains(&id) {
            seen.push(id);
            let plan = statement.subplans().numbered(id);
            worst = worst.max(plan.map_or(Conduct::Unknown, |plan| own_conduct_of_plan(plan, &mut pending)));
        }
    }
    worst
}

fn own_conduct_of_expr<'a>(tree: impl Tree<'a>, known_params: &[i32], called: &mut Vec<i32>) -> Conduct {
    called.extend(subplans_in(tree).into_iter().map(|subplan| subplan.plan_id()));
    if has_side_effects(tree) {
        Conduct::Volatile
    } else if can_fail(tree) || any_node(tree, |node| exec_param(node).is_some_and(|id| !known_params.contains(&id))) {
        Conduct::Fallible
    } else {
        Conduct::Infallible
    }
}

fn own_conduct_of_plan(top: Pg<Plan>, called: &mut Vec<i32>) -> Conduct {
    use NodeTag::*;
    let plans = tree::plans_under([top]);
    let loops = plans.iter().filter_map(|plan| plan.cast::<pg_sys::NestLoop>());
    let loop_params: Vec<i32> = loops.flat_map(|join| join.nestParams().iter().map(|param| param.paramno())).collect();
    let of_node = |&plan: &Pg<Plan>| {
        let (exprs, is_complete) = exprs_of(plan);
        called.extend(plan.initPlan().iter().map(|subplan| subplan.plan_id()));
        called.extend(plan.cast::<CteScan>().map(|scan| scan.ctePlanId()));
        let own = match plan.tag() {
            T_LockRows | T_ModifyTable => Conduct::Volatile,
            T_RecursiveUnion | T_WorkTableScan | T_WindowAgg | T_ProjectSet | T_Limit => Conduct::Fallible,
            T_CustomScan if tree::is_ours(plan.to()) => Conduct::Infallible,
            // Another extension makes a table's rows of those of other plans.
            T_CustomScan
                if plan.to::<CustomScan>().scanrelid() > 0 && !plan.to::<CustomScan>().custom_plans().is_empty() =>
            {
                Conduct::Fallible
            }
            _ if is_complete => Conduct::Infallible,
            _ => Conduct::Unknown,
        };
        let stored = stored_calls(plan);
        let of_expr = |expr| match own_conduct_of_expr(expr, &loop_params, called) {
            conduct if stored == Some(expr) => conduct.min(Conduct::Fallible),
            conduct => conduct,
        };
        exprs.into_iter().map(of_expr).fold(own, Ord::max)
    };
    plans.iter().map(of_node).max().unwrap_or(Conduct::Infallible)
}

/// The calls of a Function Scan, if they change nothing and are made only once. Each rescan then reads the same stored rows.
pub fn stored_calls(plan: Pg<Plan>) -> Option<Pg<Node>> {
    let is_obstacle =
        |node: Pg<Node>| exec_param(node).is_some() || node.is::<SubPlan>() || calls(node, &may_change_state);
    plan.cast::<pg_sys::FunctionScan>()?.functions().tree().filter(|&functions| !any_node(functions, is_obstacle))
}

/// Whether the statement has row security or a security barrier. A view that is changed no longer says if it is one.
pub fn hides_rows(statement: Pg<PlannedStmt>) -> bool {
    let is_change = statement.commandType() != pg_sys::CmdType::CMD_SELECT;
    let has_policies =
        |table| sys::check_enable_rls(table, pg_sys::InvalidOid, true) != pg_sys::CheckEnableRlsResult::RLS_NONE as i32;
    let is_barrier = |entry: Pg<pg_sys::RangeTblEntry>| {
        entry.security_barrier() || (is_change && entry.relkind() as u8 == pg_sys::RELKIND_VIEW)
    };
    // Policies are those of the tables that the statement names, not of their partitions.
    statement.rtable().iter().any(is_barrier)
        || compat::privilege_checks(statement).iter().any(|([table, _], ..)| has_policies((*table).into()))
}

/// Whether EvalPlanQual may run part of the plan again.
pub fn has_rechecks(statement: Pg<PlannedStmt>) -> bool {
    let is_write =
        |plan: Pg<Plan>| plan.cast().is_some_and(|write: Pg<ModifyTable>| changes_stored_rows(write.operation()));
    !statement.rowMarks().is_empty()
        || (!statement.resultRelations().is_empty() && tree::plans(statement).into_iter().any(is_write))
}

/// EXPLAIN cannot follow an anonymous record through a CustomScan.
pub fn reads_record(plan: Pg<Plan>) -> bool {
    let is_record = |var: Pg<Var>| var.varattno() == 0 || var.vartype() == pg_sys::RECORDOID;
    exprs_of(plan).0.into_iter().any(|tree| any_node(tree, |node| node.cast().is_some_and(is_record)))
}

/// A subplan's plan, without the Materialize that stock puts on one that it does not hash.
pub fn below_material(top: Pg<Plan>) -> Pg<Plan> {
    top.lefttree().filter(|_| top.tag() == NodeTag::T_Material).unwrap_or(top)
}

/// Whether each participant of a parallel query gets only some of the plan's rows.
pub fn is_partial(top: Pg<Plan>) -> bool {
    let mut pending = vec![top];
    while let Some(plan) = pending.pop() {
        if plan.parallel_aware() {
            return true;
        }
        if !matches!(plan.tag(), NodeTag::T_Gather | NodeTag::T_GatherMerge) {
            pending.extend(tree::child_slots(plan).into_iter().filter_map(|slot| slot.get()?.as_plan()));
        }
    }
    false
}

pub fn stops_at_first_match(join: Pg<pg_sys::NestLoop>) -> bool {
    join.inner_unique() || matches!(join.jointype(), pg_sys::JoinType::JOIN_SEMI | pg_sys::JoinType::JOIN_ANTI)
}
