//! What in a query level makes it unsafe to read rows earlier, later or less often than stock would.

use pgrx::pg_sys::{
    self, CmdType, CommonTableExpr, Node, NodeTag, Param, PlannerInfo, Query, RelOptInfo, SubLinkType, Var,
};
use serde::{Deserialize, Serialize};

use super::effects::{
    self, ctes_have_side_effects, has_side_effects, reading_has_side_effects, reads_cte, row_sources,
};
use super::failure::{can_fail, has_at_most_one_row};
use super::plans::exec_param;
use super::{planning, traps};
use crate::pg::walk::any_node;
use crate::pg::{List, Pg, Tree};

/// How far a node may read a child beyond the rows that it has been asked for.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum ReadAhead {
    /// The parent reads to the end.
    Freely,
    /// The parent may stop early, and should not wait long for its rows.
    Modestly,
    /// Also, a row that stock would never reach could raise an error.
    Never,
}

#[derive(Clone, Copy)]
pub struct Hazards {
    /// Reading the tables and subqueries of this level can change something, or give different rows each time.
    pub has_side_effects: bool,
    pub read_ahead: ReadAhead,
    /// The level may run for each row of another, or for each row that EvalPlanQual rechecks.
    pub is_rerun: bool,
    pub has_trap: bool,
}

impl Hazards {
    pub fn of(root: Pg<PlannerInfo>) -> Self {
        let known = planning::with(|run| run.hazards.iter().copied().find(|&(level, _)| level == root.address()));
        if let Some((_, hazards)) = known {
            return hazards;
        }
        let query = root.parse();
        let read_ahead = match may_stop_early(root) {
            false => ReadAhead::Freely,
            true if row_sources(query).any(must_not_be_overread)
                // A WITH query runs only as far as it is read.
                || (root.levels().any(|level| must_not_be_overread(level.parse().cteList())) && reads_cte(query)) =>
            {
                ReadAhead::Never
            }
            true => ReadAhead::Modestly,
        };
        let is_rerun = root.levels().any(reruns_its_parts);
        let has_side_effects =
            reading_has_side_effects(query) || root.levels().any(|level| ctes_have_side_effects(level.parse()));
        let hazards = Self { has_side_effects, read_ahead, is_rerun, has_trap: traps::has_trap(root) };
        planning::with(|run| run.hazards.push((root.address(), hazards)));
        hazards
    }
}

fn reruns_its_parts(level: Pg<PlannerInfo>) -> bool {
    effects::has_rechecks(level.parse()) || level.hasRecursion() || !level.plan_params().is_empty()
}

/// A recursive query may have no end.
fn must_not_be_overread<'a>(tree: impl Tree<'a>) -> bool {
    can_fail(tree) || any_node(tree, |node| node.cast::<CommonTableExpr>().is_some_and(|cte| cte.cterecursive()))
}

fn may_stop_early(root: Pg<PlannerInfo>) -> bool {
    // Our nodes promise no order, so a level that sorts or groups reads them to the end.
    let passes_rows_on = |level: &Pg<PlannerInfo>| {
        !level.parse().hasAggs() && level.parse().groupClause().is_empty() && level.sort_pathkeys().is_empty()
    };
    root.levels().take_while(passes_rows_on).any(|level| level.tuple_fraction() > 0.0)
}

/// Whether the statement may be over before it has read all of this level's groups.
pub fn groups_may_go_unread(root: Pg<PlannerInfo>) -> bool {
    root.tuple_fraction() > 0.0
        || root.parent_root().is_some_and(may_stop_early)
        || !planning::with(|run| run.is_read_whole)
}

/// The same, or a join above could stop reading them.
pub fn groups_may_be_cut(root: Pg<PlannerInfo>) -> bool {
    groups_may_go_unread(root) || root.parent_root().is_some()
}

/// Whether this level may run for each row of another, or for each step of a recursion.
pub fn is_correlated(root: Pg<PlannerInfo>) -> bool {
    root.levels().skip(1).any(|level| level.hasRecursion() || !level.plan_params().is_empty())
}

/// Whether this level is under a LIMIT or OFFSET that can differ from one scan to the next, as in
/// `SELECT (SELECT count(*) FROM (... LIMIT quota) s) FROM t`. A Gather there would lose rows:
/// `ExecParallelReinitialize` leaves the workers with the bound of the first scan.
pub fn row_bound_may_change(root: Pg<PlannerInfo>) -> bool {
    let may_change = |node: Pg<Node>| match node.cast::<Param>() {
        Some(param) => param.paramkind() != pg_sys::ParamKind::PARAM_EXTERN,
        None => matches!(node.tag(), NodeTag::T_Var | NodeTag::T_Aggref | NodeTag::T_SubLink | NodeTag::T_SubPlan),
    };
    let subqueries = root.levels().filter(|level| level.parent_root().is_some()).map(|level| level.parse());
    let mut bounds = subqueries.flat_map(|query| [query.limitCount(), query.limitOffset()]);
    bounds.any(|bound| any_node(bound, may_change) || has_side_effects(bound))
}

pub fn note_table(root: Pg<PlannerInfo>, relation: Pg<RelOptInfo>) {
    if relation.fdwroutine().is_some() {
        planning::with(|run| run.foreign_levels.extend(root.levels().map(Pg::address)));
    }
}

/// Whether a foreign table is scanned at or below this level. Its source may be a program, and differ when read again.
pub fn reads_foreign_table(root: Pg<PlannerInfo>) -> bool {
    planning::with(|run| run.foreign_levels.contains(&root.address()))
}

/// For `SELECT (r).f1 FROM (SELECT ROW(a, b) AS r ...) s`, EXPLAIN follows the record down the plan to find the
/// field's name, and cannot follow it through a CustomScan.
pub fn hides_field_names(root: Pg<PlannerInfo>, columns: List<Node>) -> bool {
    let is_record = |var: Pg<Var>| var.vartype() == pg_sys::RECORDOID && var.varattno() > 0;
    any_node(columns, |node| node.cast().is_some_and(is_record))
        && root.levels().any(|level| any_node(level.parse(), |node| node.tag() == NodeTag::T_FieldSelect))
}

/// The planner does not note that the view's columns can be NULL after the join, which only its own join nodes tolerate.
pub fn merges_into_view(query: Pg<Query>) -> bool {
    let target = query.rtable().numbered(query.resultRelation());
    query.commandType() == CmdType::CMD_MERGE
        && target.is_some_and(|table| table.relkind() as u8 == pg_sys::RELKIND_VIEW)
}

/// Whether the level reads an InitPlan that could fail. A Gather runs those before its workers start, needed or not.
pub fn reads_fallible_init_plan(root: Pg<PlannerInfo>) -> bool {
    root.levels().flat_map(|level| level.init_plans().iter()).any(|plan| {
        let is_result = |node: Pg<Node>| exec_param(node).is_some_and(|param| plan.setParam().contains(&param));
        let is_scalar = !matches!(plan.subLinkType(), SubLinkType::EXISTS_SUBLINK | SubLinkType::ARRAY_SUBLINK);
        let query = root.glob().subroots().numbered(plan.plan_id()).map(|level| level.parse());
        any_node(root.parse(), is_result)
            && query.is_none_or(|query| can_fail(query) || (is_scalar && !has_at_most_one_row(query)))
    })
}
