//! `WinnowAdaptiveJoin`: stock's Nested Loop, until its outer rows would pay for hashing the inner side.
//!
//! ```text
//! Nested Loop (outer, Index Scan on t  Index Cond: k = outer.k  Filter: a)
//! WinnowAdaptiveJoin  Keys: k = outer.k (the same Nested Loop, Seq Scan on t  Filter: a)
//! ```
//!
//! An inner side that takes no value from the outer row is hashed by an equality of the Join Filter.
//!
//! Left as loops: a left join or a loop with no index, if the plan relies on its order; a plan that could meet an error
//! if the rows came in another; a join that runs again for each row of another; and one with a subquery in its
//! conditions. A lookup serves those that have no index.

use std::ffi::CStr;

use pgrx::pg_sys::{self, FuncExpr, JoinType as PgJoin, NestLoop, Node, NodeTag, Oid, OpExpr, SubPlan, Var};
use winnow_engine::join::{Kind, MAX_KEYS};

use super::JoinSpec;
use crate::analysis::hazards::ReadAhead;
use crate::analysis::journal::{self, Joined};
use crate::analysis::plans::{
    Conduct, below_material, conduct_of, conduct_of_expr, exec_param, hides_rows, is_partial, params_in, reads_record,
    stops_at_first_match,
};
use crate::analysis::sites::{Site, Sites, Stop};
use crate::analysis::{order, traps, tree};
use crate::build_probe::{Spec, Switching};
use crate::expr::datum::Type;
use crate::in_place::edit::{Editor, KeyExprs};
use crate::in_place::loops::{WholeTable, key_of};
use crate::in_place::probe_plans::TableScan;
use crate::pg::walk::{any_node, calls};
use crate::pg::{Pg, Tree, globals, settings, sys};

pub const NAME: &CStr = tree::ADAPTIVE_JOIN;

/// In multiples of `cpu_tuple_cost`. In a cheaper plan the node's start would show: over index probes, and over scans.
const MIN_COST: [f64; 2] = [200_000.0, 20_000.0];
/// Each participant hashes a smaller table for itself, in less time than they would wait for each other.
const MIN_SHARED_PAGES: f64 = 256.0;

pub fn is_wanted(sites: &Sites, site: &Site) -> bool {
    site.plan.cast::<NestLoop>().is_some_and(|join| {
        let cost = join.total_cost().max(sites.statement.planTree().total_cost()) / globals::cpu_tuple_cost();
        (cost >= MIN_COST[usize::from(join.nestParams().is_empty())] || settings::is_forced())
            && settings::ENABLE_ADAPTIVE_JOIN.get()
            && !site.is_fixed
            && !site.varies()
    })
}

/// Whether the outer side may be read ahead, and the rows come in another order.
fn may_read_ahead<'a>(sites: &Sites<'a>, site: &Site<'a>) -> bool {
    let statement = sites.statement;
    let conduct = conduct_of(statement, site.plan);
    // An Aggregate reads whole groups.
    let upward =
        || sites.upward(site).take_while(|above| above.plan.tag() != NodeTag::T_Agg && !tree::is_grouping(above.plan));
    let meets_no_trap = || !upward().any(|above| traps::is_in_node(above.plan));
    let is_harmless = match site.demand.stop {
        Stop::Never => true,
        Stop::IfEmpty => meets_no_trap() && !tree::plans_under([site.plan]).into_iter().any(traps::is_in_node),
        Stop::Early => meets_no_trap() && conduct == Conduct::Infallible,
    };
    is_harmless && conduct < Conduct::Volatile
}

/// The inner side's scan, if a Seq Scan could take its place.
fn table_of<'a>(sites: &Sites<'a>, join: Pg<'a, NestLoop>, params: &[i32]) -> Option<TableScan<'a>> {
    let inner = join.righttree()?;
    let plan = inner.lefttree().filter(|_| inner.tag() == NodeTag::T_Memoize).unwrap_or(below_material(inner));
    let scan =
        TableScan::of(sites.statement, plan).filter(|_| inner.initPlan().is_empty() && plan.initPlan().is_empty())?;
    let is_repeatable = match plan.tag() {
        NodeTag::T_SeqScan => params.is_empty() && conduct_of(sites.statement, plan) == Conduct::Infallible,
        _ => !params.is_empty() && globals::enable_seqscan(),
    };
    (is_repeatable
        && scan.outputs.iter().all(|output| output.without_relabel().is::<Var>())
        && !any_node(scan.quals, Pg::is::<SubPlan>)
        && !reads_record(plan)
        && scan.has_plain_filter())
    .then_some(scan)
}

/// How the hash join tests what the loop does.
struct Conditions<'a> {
    /// Of the Seq Scan.
    filter: Vec<Pg<'a, Node>>,
    keys: Vec<KeyExprs<'a>>,
    residual: Vec<Pg<'a, Node>>,
}

fn is_long(node: Pg<Node>) -> bool {
    node.cast::<Var>().is_some_and(|var| Type::of(var.vartype()).len < 0 && var.vartype() != pg_sys::NUMERICOID)
}

/// Whether a condition could take far longer than reading its row, as `body ILIKE '%a%'` can.
pub fn is_costly(qual: Pg<Node>) -> bool {
    let is_users = |function: Oid| function.to_u32() >= pg_sys::FirstNormalObjectId;
    sys::contain_leaked_vars(qual) && any_node(qual, |node| is_long(node) || calls(node, &is_users))
}

/// For `other.id <> t.id`. Unlike a range, it rejects only one value, which an index's order does not put last.
fn is_inequality(qual: Pg<Node>) -> bool {
    qual.cast::<OpExpr>().is_some_and(|test| sys::get_oprrest(test.opno()).to_u32() == pg_sys::F_NEQSEL)
}

/// A filter and the inner side of a key meet rows that the loop never reads, so they must not be able to fail.
fn sort<'a>(
    sites: &Sites<'a>,
    join: Pg<'a, NestLoop>,
    table: Option<&TableScan<'a>>,
    params: &[i32],
) -> Conditions<'a> {
    let is_harmless = |tree: Pg<'a, Node>| conduct_of_expr(sites.statement, tree, params) == Conduct::Infallible;
    // A policy's condition may end up in the residual, which comes last.
    let could_leak = |qual: Pg<Node>| sys::contain_leaked_vars(qual) && hides_rows(sites.statement);
    // An index spares the loop most of the table's values, and those may be far larger than their pages show.
    let is_bulky = |tree: Pg<'a, Node>| {
        !params.is_empty() && any_node(tree, is_long) && table.is_some_and(TableScan::may_have_large_values)
    };
    let (filter, rest): (Vec<_>, Vec<_>) = table.into_iter().flat_map(|scan| scan.quals.iter()).partition(|&qual| {
        let is_cheap =
            || params.is_empty() || !(is_costly(qual) || (is_bulky(qual) && any_node(qual, Pg::is::<FuncExpr>)));
        params_in(qual).is_empty() && is_harmless(qual) && !could_leak(qual) && is_cheap()
    });
    let mut conditions = Conditions { filter, keys: Vec::new(), residual: Vec::new() };
    for (position, qual) in rest.into_iter().chain(join.joinqual().iter()).enumerate() {
        // The loop computes an index condition's value for each outer row, and its first Join Filter for each pair.
        let is_searched = table.is_some_and(|scan| scan.quals.iter().take(scan.searched).any(|known| known == qual));
        let is_key = |key: &KeyExprs<'a>| {
            (table.is_none() && position == 0)
                || (is_harmless(key.stored)
                    && (is_searched || is_harmless(key.wanted))
                    && !could_leak(qual)
                    && !(is_bulky(key.stored) && !(is_searched && key.stored.without_relabel().is::<Var>())))
        };
        match key_of(qual, params).filter(|key| conditions.keys.len() < MAX_KEYS && is_key(key)) {
            Some(key) => conditions.keys.push(key),
            None => conditions.residual.push(qual),
        }
    }
    conditions
}

pub fn adapt<'a>(editor: &mut Editor<'a>, sites: &Sites<'a>, site: &Site<'a>) -> Option<()> {
    let join = site.plan.cast::<NestLoop>().filter(|_| is_wanted(sites, site))?;
    let (outer, inner) = (join.lefttree()?, join.righttree()?);
    let params: Vec<i32> = join.nestParams().iter().map(|param| param.paramno()).collect();
    let is_single = stops_at_first_match(join);
    // Any other inner side is hashed only after one loop has read all of it, and so has shown its size and its errors.
    let is_read_whole = || {
        let is_stored = matches!(inner.tag(), NodeTag::T_Material | NodeTag::T_CteScan);
        params.is_empty() && !is_single && (is_stored || conduct_of(sites.statement, inner) <= Conduct::Fallible)
    };
    let scan = table_of(sites, join, &params);
    let sorted = |scan: Option<&TableScan<'a>>| Some(sort(sites, join, scan, &params)).filter(|it| !it.keys.is_empty());
    let (scan, Conditions { filter, keys, residual }) = match scan.as_ref().and_then(|scan| sorted(Some(scan))) {
        Some(conditions) => (scan, conditions),
        None => (None, is_read_whole().then(|| sorted(None))??),
    };
    let is_tested = |&param: &i32| {
        let mut trees = keys.iter().map(|key| key.wanted).chain(residual.iter().copied());
        trees.any(|tree| any_node(tree, |node| exec_param(node) == Some(param)))
    };
    // The loop stops at a row's first match, and the hash join may try other candidates before that one. They could
    // fail, and there could be many more than the index's order has put before it.
    let can_fail = |&qual: &Pg<'a, Node>| conduct_of_expr(sites.statement, qual, &params) != Conduct::Infallible;
    let has_many = !params.is_empty() && !scan.as_ref().is_some_and(TableScan::finds_one_row);
    let may_be_rare = |&qual: &Pg<'a, Node>| has_many && !(residual.len() == 1 && is_inequality(qual));
    let tries_past_match =
        is_single && !join.inner_unique() && residual.iter().any(|qual| may_be_rare(qual) || can_fail(qual));
    // The index of `ON e.device = a.device AND e.at BETWEEN a.start AND a.stop` finds far fewer pairs than the key does.
    // A Memoize tests each inner row once, and keeps only those that pass.
    let is_tested_more_often = scan
        .iter()
        .flat_map(|scan| scan.quals.iter().enumerate().map(move |qual| (scan, qual)))
        .any(|(scan, (position, qual))| {
            residual.contains(&qual)
                && (position < scan.searched || (inner.tag() == NodeTag::T_Memoize && (has_many || is_costly(qual))))
        });
    let is_possible = !is_tested_more_often
        && params.iter().all(is_tested)
        && !any_node(join.joinqual(), Pg::is::<SubPlan>)
        && !tries_past_match
        && !reads_record(site.plan)
        && sites.is_stable(site.plan)
        && sites.has_stack_for(site)
        && may_read_ahead(sites, site)
        && !sites.has_foreign_write();
    is_possible.then_some(())?;

    let is_inner = |node: Pg<Node>| node.cast::<Var>().is_some_and(|var| var.varno() == pg_sys::INNER_VAR);
    let is_paired = [join.targetlist().tree(), join.qual().tree()].into_iter().any(|tree| any_node(tree, is_inner));
    let single = if is_paired { Kind::SemiPaired } else { Kind::Semi };
    let (kind, label) = match join.jointype() {
        PgJoin::JOIN_INNER => (if is_single { single } else { Kind::Inner }, "Inner"),
        PgJoin::JOIN_LEFT => (Kind::ProbeOuter, "Left"),
        PgJoin::JOIN_SEMI => (single, "Semi"),
        PgJoin::JOIN_ANTI => (Kind::Anti, "Anti"),
        _ => return None,
    };
    // A table that does not fit in memory leaves such a join to its loop, which without an index would be quadratic.
    let keeps_order = sites.heeds_order(site) && order::may_be_sorted(sites.statement, outer);
    let can_keep_order =
        !params.is_empty() && kind != Kind::ProbeOuter && (kind != Kind::SemiPaired || join.inner_unique());
    (!keeps_order || can_keep_order).then_some(())?;
    let table = scan.map(|scan| {
        // See `can_do_without_leader`.
        let is_shared = is_partial(outer)
            && !keeps_order
            && !tree::plans_under([outer]).into_iter().any(tree::is_foreign)
            && (scan.size().pages >= MIN_SHARED_PAGES || settings::is_forced());
        WholeTable { scan, filter, is_shared }
    });
    let specs = keys.iter().map(|key| super::spec_of_key(key.key));
    let after_rows = settings::SWITCH_AFTER.get().or(settings::is_forced().then_some(1));
    let spec = Spec {
        partial: vec![table.as_ref().is_some_and(|table| table.is_shared); 2],
        read_ahead: if site.demand.stop == Stop::Early { ReadAhead::Modestly } else { ReadAhead::Freely },
        may_start_with_probe: false,
        switching: Some(Switching { stop: site.demand.stop, is_partial: is_partial(outer), keeps_order, after_rows }),
        ..Spec::new(kind, specs.collect(), 1)
    };
    journal::note_joined(Joined::Stock(inner.total_cost(), join.plan_rows()), NAME);
    let own = JoinSpec { marker: None, join_type: Some(label.into()) };
    editor.adapt_loop((NAME, &(spec, own)), site.place, table, &keys, &residual);
    Some(())
}
