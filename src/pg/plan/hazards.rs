//! What in a query makes it unsafe to read rows earlier, later or less often than stock would.

use std::ffi::c_void;

use pgrx::pg_sys::{self, CmdType, CommonTableExpr, Node, NodeTag, Oid, PlannerInfo, Query, RangeTblEntry, RelOptInfo};

use super::failure::can_fail;
use super::session;
use crate::pg::compat;
use crate::pg::error::entry;
use crate::pg::node::{Pg, cast, items};
use crate::pg::spec::ReadAhead;
use crate::pg::sys;
use crate::pg::walk::{any_node, search};

#[derive(Clone, Copy)]
pub struct Hazards {
    /// Reading the tables and subqueries of this level can change something, or give different rows each time.
    pub has_side_effects: bool,
    pub read_ahead: ReadAhead,
    /// The level may run for each row of another, or for each row that a concurrent transaction has changed.
    pub is_rerun: bool,
}

impl Hazards {
    pub fn of(root: Pg<PlannerInfo>) -> Self {
        let known = session::with(|session| {
            session.hazards.iter().find(|(known, _)| *known == root.raw()).map(|(_, hazards)| *hazards)
        });
        known.unwrap_or_else(|| {
            let query = Pg::of(root.parse);
            let mut levels = std::iter::successors(Some(root), |level| Pg::maybe(level.parent_root));
            let read_ahead = match may_stop_early(levels.clone()) {
                false => ReadAhead::Freely,
                true if row_sources(query).any(must_not_be_overread)
                    || (reads_cte(query.node()) && levels.clone().any(has_unsafe_cte)) =>
                {
                    ReadAhead::Never
                }
                true => ReadAhead::Modestly,
            };
            let is_rerun = levels.clone().any(reruns_its_parts);
            let has_side_effects =
                reading_has_side_effects(query) || levels.any(|level| ctes_have_side_effects(Pg::of(level.parse)));
            let hazards = Self { has_side_effects, read_ahead, is_rerun };
            session::with(|session| session.hazards.push((root.raw(), hazards)));
            hazards
        })
    }
}

fn reruns_its_parts(level: Pg<PlannerInfo>) -> bool {
    let query = Pg::of(level.parse);
    let is_rechecked =
        !matches!(query.commandType, CmdType::CMD_SELECT | CmdType::CMD_INSERT) || !query.rowMarks.is_null();
    is_rechecked || level.hasRecursion || !level.plan_params.is_null()
}

/// Whether this level is under a LIMIT or OFFSET that can differ from one scan to the next, as in
/// `SELECT (SELECT count(*) FROM (... LIMIT quota) s) FROM t`. A Gather there would lose rows:
/// `ExecParallelReinitialize` leaves the workers with the bound of the first scan.
pub fn row_bound_may_change(root: Pg<PlannerInfo>) -> bool {
    let mut may_change = |node: Pg<Node>| match node.cast::<pg_sys::Param>() {
        Some(param) => param.paramkind != pg_sys::ParamKind::PARAM_EXTERN,
        None => matches!(node.tag(), NodeTag::T_Var | NodeTag::T_Aggref | NodeTag::T_SubLink | NodeTag::T_SubPlan),
    };
    let levels = std::iter::successors(Some(root), |level| Pg::maybe(level.parent_root));
    let subqueries = levels.filter(|level| !level.parent_root.is_null()).map(|level| Pg::of(level.parse));
    let mut bounds = subqueries.flat_map(|query| [query.limitCount, query.limitOffset]);
    bounds.any(|bound| any_node(bound, &mut may_change) || has_side_effects(bound))
}

/// Runs for each table of a rewritten statement, whose joins could otherwise get a Gather where stock's SubPlan has none.
pub fn keep_gather_from_changing_bound(root: Pg<PlannerInfo>, mut relation: Pg<RelOptInfo>) {
    if row_bound_may_change(root) {
        (relation.consider_parallel, relation.partial_pathlist) = (false, std::ptr::null_mut());
    }
}

pub fn reads_cte(tree: *mut Node) -> bool {
    let is_cte = |table: Pg<RangeTblEntry>| table.rtekind == pg_sys::RTEKind::RTE_CTE;
    any_node(tree, &mut |node| node.cast::<Query>().is_some_and(|query| items(query.rtable).any(is_cte)))
}

/// A WITH query runs only as far as it is read.
fn has_unsafe_cte(level: Pg<PlannerInfo>) -> bool {
    must_not_be_overread(Pg::of(level.parse).cteList.cast())
}

/// A recursive query may have no end.
fn must_not_be_overread(tree: *mut Node) -> bool {
    can_fail(tree) || any_node(tree, &mut |node| node.cast::<CommonTableExpr>().is_some_and(|cte| cte.cterecursive))
}

fn may_stop_early(levels: impl Iterator<Item = Pg<PlannerInfo>>) -> bool {
    // Our nodes promise no order, so a level that sorts or groups reads them to the end.
    let passes_rows_on = |level: &Pg<PlannerInfo>| {
        let query = Pg::of(level.parse);
        !query.hasAggs && query.groupClause.is_null() && level.sort_pathkeys.is_null()
    };
    levels.take_while(passes_rows_on).any(|level| level.tuple_fraction > 0.0)
}

/// The parts of a query that are evaluated below its joins. A function in FROM is left out unless it is
/// LATERAL: it runs once, to its end.
fn row_sources(query: Pg<Query>) -> impl Iterator<Item = *mut Node> {
    use pg_sys::RTEKind::{RTE_FUNCTION, RTE_SUBQUERY, RTE_VALUES};
    // Only the fields of the entry's kind are trees: Citus keeps integers in a table's `values_lists`.
    let parts = items::<RangeTblEntry>(query.rtable).flat_map(|table| {
        let source = match table.rtekind {
            RTE_SUBQUERY => table.subquery.cast(),
            RTE_VALUES => table.values_lists.cast(),
            RTE_FUNCTION if table.lateral => table.functions.cast(),
            _ => std::ptr::null_mut(),
        };
        [source, table.securityQuals.cast()]
    });
    parts.chain([query.jointree.cast()])
}

pub fn reading_has_side_effects(query: Pg<Query>) -> bool {
    row_sources(query).any(has_side_effects)
}

pub fn ctes_have_side_effects(query: Pg<Query>) -> bool {
    selecting_ctes(query).any(has_side_effects)
}

/// A WITH query that changes rows is no hazard: it runs to its end however much of it is read.
fn selecting_ctes(query: Pg<Query>) -> impl Iterator<Item = *mut Node> {
    let queries = items::<CommonTableExpr>(query.cteList).filter_map(|cte| cast::<Query>(cte.ctequery));
    queries.filter(|query| query.commandType == CmdType::CMD_SELECT).map(Pg::node)
}

/// Volatile functions and row locks.
pub fn has_side_effects(tree: *mut Node) -> bool {
    // SAFETY: this only reads the catalog.
    let is_volatile = |function| unsafe { sys::func_volatile(function) } as u8 == pg_sys::PROVOLATILE_VOLATILE;
    search(tree, |node, walk| {
        let Some(query) = node.cast::<Query>() else {
            walk.descend(node);
            return node.tag() == NodeTag::T_NextValueExpr || calls(node, &is_volatile);
        };
        let own_parts = [
            query.targetList.cast(),
            compat::grouping_keys(query).cast(),
            query.havingQual,
            query.limitCount,
            query.limitOffset,
        ];
        row_sources(query).chain(selecting_ctes(query)).chain(own_parts).for_each(|part| walk.visit(part));
        !query.rowMarks.is_null()
    })
}

/// Whether two runs of a subquery under one snapshot could give different rows.
pub fn may_vary(tree: *mut Node) -> bool {
    let ignores_order = [c"count", c"min", c"max", c"bool_and", c"bool_or"];
    any_node(tree, &mut |node| match node.tag() {
        NodeTag::T_TableSampleClause | NodeTag::T_WindowFunc => true,
        NodeTag::T_RangeTblFunction => has_side_effects(node.raw()),
        NodeTag::T_Aggref => {
            let aggregate = node.view::<pg_sys::Aggref>();
            // SAFETY: this only reads the catalog.
            let name = unsafe { std::ffi::CStr::from_ptr(sys::get_func_name(aggregate.aggfnoid)) };
            let is_exact_sum = name == c"sum" && [pg_sys::INT8OID, pg_sys::NUMERICOID].contains(&aggregate.aggtype);
            aggregate.aggfnoid.to_u32() >= pg_sys::FirstGenbkiObjectId
                || !(ignores_order.contains(&name) || is_exact_sum)
        }
        _ => node
            .cast::<Query>()
            .is_some_and(|query| query.hasDistinctOn || !query.limitCount.is_null() || !query.limitOffset.is_null()),
    })
}

pub fn note_table(root: Pg<PlannerInfo>, relation: Pg<RelOptInfo>) {
    if !relation.fdwroutine.is_null() {
        session::with(|session| session.foreign_levels.push(root));
    }
}

/// Whether a foreign table is scanned at or below this level. Its source may be a program, and differ when read again.
pub fn reads_foreign_table(root: Pg<PlannerInfo>) -> bool {
    let is_below = |&level: &Pg<PlannerInfo>| {
        std::iter::successors(Some(level), |level| Pg::maybe(level.parent_root)).any(|level| level.raw() == root.raw())
    };
    session::with(|session| session.foreign_levels.iter().any(is_below))
}

/// EXPLAIN cannot follow an anonymous record through a custom node to find the name of a field.
pub fn hides_field_names(root: Pg<PlannerInfo>, columns: *mut pg_sys::List) -> bool {
    let mut is_record = |node: Pg<Node>| {
        node.cast::<pg_sys::Var>().is_some_and(|var| var.vartype == pg_sys::RECORDOID && var.varattno > 0)
    };
    let mut selects_field = |node: Pg<Node>| node.tag() == NodeTag::T_FieldSelect;
    let mut levels = std::iter::successors(Some(root), |level| Pg::maybe(level.parent_root));
    any_node(columns, &mut is_record) && levels.any(|level| any_node(level.parse, &mut selects_field))
}

/// The planner does not note that the view's columns can be NULL after the join, which only its own join nodes tolerate.
pub fn merges_into_view(query: Pg<Query>) -> bool {
    let target = || items::<RangeTblEntry>(query.rtable).nth(query.resultRelation as usize - 1);
    query.commandType == CmdType::CMD_MERGE && target().is_some_and(|table| table.relkind as u8 == pg_sys::RELKIND_VIEW)
}

/// Whether the node itself calls a function that passes the test.
pub fn calls(node: Pg<Node>, mut test: &dyn Fn(Oid) -> bool) -> bool {
    unsafe extern "C-unwind" fn check(function: Oid, test: *mut c_void) -> bool {
        // SAFETY: the context is the test below.
        entry(|| unsafe { (*test.cast::<&dyn Fn(Oid) -> bool>())(function) })
    }
    use NodeTag::*;
    // These are most nodes, and not worth a call into the server.
    let is_plain =
        matches!(node.tag(), T_Var | T_Const | T_Param | T_List | T_TargetEntry | T_RangeTblRef | T_FromExpr);
    // SAFETY: the test outlives the call.
    !is_plain && unsafe { sys::check_functions_in_node(node.raw(), Some(check), (&raw mut test).cast()) }
}
