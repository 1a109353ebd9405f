//! `WinnowKeyScan`: a scan whose small subqueries drive its table's indexes.
//!
//! ```sql
//! WHERE owner = 7 OR id IN (SELECT ticket FROM watchers)
//! WHERE (owner = 7 OR id = ANY (keys of the subquery)) AND (owner = 7 OR id IN (SELECT ticket FROM watchers))
//! ```
//!
//! The new condition holds wherever the old one does, and a bitmap scan can search by it. The node has both plans. It reads
//! the keys and counts what the indexes have for them, and runs stock's scan as soon as either turns out to be many.
//! Both plans give the rows in the same order.
//!
//! Left to stock: a small table, a scan that runs for each row of another, a cursor, and an arm that no B-tree starts with.

mod arms;

use std::ffi::CStr;

use pgrx::pg_sys::{CustomScan, Limit, NodeTag, Plan, SubPlan};

use crate::analysis::failure::{can_fail_outside, constant_count};
use crate::analysis::journal::{self, Joined, Rule};
use crate::analysis::plans::{Conduct, conduct_of, reads_record};
use crate::analysis::sites::{Site, Sites, Stop};
use crate::analysis::{Reason, require, require_on, tree};
use crate::in_place::edit::Editor;
use crate::in_place::key_scan::{KEY_COST, KeyScan, Route, Spec, Wanted};
use crate::in_place::probe_plans::TableScan;
use crate::node::explain::Printer;
use crate::node::plan::spec_of;
use crate::node::{Execution, Operator, Started};
use crate::pg::indexes::order_of;
use crate::pg::walk::any_node;
use crate::pg::{Pg, Tree, globals, settings};

const NAME: &CStr = tree::KEY_SCAN;

/// In multiples of `cpu_tuple_cost`. Beside a cheaper scan, the start of the other plans would show.
const MIN_COST: f64 = 20_000.0;
/// The share of the scan's rows that may be spent on counting. A bitmap scan for that many takes a fraction of its time.
const COUNTED_SHARE: f64 = 0.04;
/// Fetching and sorting a match takes as long as scanning this many rows.
const MATCH_COST: f64 = 4.0;
/// A subquery is tried unless it is estimated at this many times the keys that would do.
const MAX_OVERESTIMATE: f64 = 100.0;
/// With this share of a Gather's cost in the scan, the rest is not worth starting workers for.
const MIN_GATHERED_SHARE: f64 = 0.6;

pub struct KeyScanOperator;

impl Operator for KeyScanOperator {
    fn node_names(&self) -> &'static [&'static CStr] {
        &[NAME]
    }

    fn edit_plan(&self, sites: &mut Sites) {
        if sites.statement.subplans().is_empty() {
            return;
        }
        let mut editor = Editor::new(sites.statement);
        for site in sites.nodes.iter().rev() {
            let Some((scan, route)) = consider(sites, site) else { continue };
            let route =
                route.inspect_err(|&reason| journal::note_rule(Rule::KeyScan, [scan.table].into_iter(), Err(reason)));
            let Ok(route) = route else { continue };
            route.subplans().for_each(|subplan| journal::note_joined(Joined::Subplan(subplan.plan_id()), NAME));
            let (top, cost) = (top_of(sites, site), sites.statement.planTree().total_cost());
            if site.plan.total_cost() * site.demand.scale >= MIN_GATHERED_SHARE * cost {
                editor.forgo_jit();
            }
            editor.add_key_scan(NAME, [top.place, site.place], &scan, route);
        }
        if editor.has_added_nodes() {
            *sites = sites.again();
        }
    }

    fn begin<'e>(&self, node: &Started<'e>) -> Box<dyn Execution<'e> + 'e> {
        Box::new(KeyScan::new(node, spec_of(node.scan())))
    }

    fn explain<'a>(&self, scan: Pg<'a, CustomScan>, printer: &Printer<'a>) {
        printer.number(c"Index Budget", None, spec_of::<Spec>(scan).budget as u64);
    }
}

/// Whether the plan has a scan that is expected to take its indexes. A join would read all of its table.
pub fn is_promising(sites: &Sites) -> bool {
    let mut routes = sites.nodes.iter().filter_map(|site| consider(sites, site)?.1.ok());
    routes.any(|route| keys_of(sites, &route) * KEY_COST <= route.budget)
}

fn plans_of<'a>(sites: &Sites<'a>, route: &Route<'a>) -> impl Iterator<Item = Pg<'a, Plan>> {
    route.subplans().filter_map(|subplan| sites.statement.subplans().numbered(subplan.plan_id()))
}

fn keys_of<'a>(sites: &Sites<'a>, route: &Route<'a>) -> f64 {
    plans_of(sites, route).map(|plan| plan.plan_rows()).sum()
}

/// `None` unless it is a large scan with a subquery that an index could take the keys of.
fn consider<'a>(sites: &Sites<'a>, site: &Site<'a>) -> Option<(TableScan<'a>, Result<Route<'a>, Reason>)> {
    let (statement, plan) = (sites.statement, site.plan);
    let is_large = plan.total_cost() >= MIN_COST * globals::cpu_tuple_cost() || settings::is_forced();
    (is_large && !site.is_fixed && any_node(plan.qual(), Pg::is::<SubPlan>)).then_some(())?;
    let scan = TableScan::of(statement, plan)?;
    let first = scan.searched;
    let found = scan
        .quals
        .iter()
        .enumerate()
        .skip(first)
        .filter_map(|(position, qual)| Some((position, arms::of(statement, &scan, qual)?)));
    let (position, arms) = found.min_by_key(|(_, arms)| arms.is_err())?;
    let route = arms.and_then(|arms| route(sites, site, &scan, position - first, arms));
    Some((scan, route))
}

fn route<'a>(
    sites: &Sites<'a>,
    site: &Site<'a>,
    scan: &TableScan<'a>,
    position: usize,
    mut arms: arms::Arms<'a>,
) -> Result<Route<'a>, Reason> {
    let (statement, plan, demand) = (sites.statement, site.plan, site.demand);
    require_on(&settings::ENABLE_SEMI_JOIN)?;
    require(site.loop_params.is_empty() && !demand.is_rerun, Reason::Correlated)?;
    require(!sites.is_cursor(), Reason::FirstRows)?;
    require(conduct_of(statement, plan) < Conduct::Volatile && sites.is_stable(plan), Reason::SideEffects)?;
    require(!reads_record(plan), Reason::RecordField)?;
    require(sites.has_stack_for(site), Reason::TooDeep)?;
    require(!sites.has_foreign_write(), Reason::ForeignWrite)?;
    // A merge join goes back to rows that it has marked.
    let reader = sites.upward(site).skip(1).find(|above| above.plan.tag() != NodeTag::T_Result);
    let is_marked = reader.is_some_and(|reader| reader.plan.tag() == NodeTag::T_MergeJoin);
    require(!is_marked && scan.has_plain_filter(), Reason::NeedsItsIndex)?;
    let order = match scan.ordered_by() {
        Some((index, is_backward)) if demand.stop != Stop::Never || sites.heeds_order(site) => {
            order_of(scan.table, index, is_backward).ok_or(Reason::NeedsItsIndex)?
        }
        _ => Vec::new(),
    };
    // A sort takes in rows that stock would stop short of.
    let is_harmless = || !can_fail_outside(scan.quals.tree().expect("the condition"), &arms.evaluated);
    require(demand.stop == Stop::Never || order.is_empty() || is_harmless(), Reason::CouldFail)?;
    require(!arms.could_fail || plan.tag() != NodeTag::T_BitmapHeapScan, Reason::CouldFail)?;

    let rows = scan.size().rows.min(plan.total_cost() / globals::cpu_tuple_cost());
    // If `k` of `m` matches are wanted, stock reads `k * rows / m` rows and the bitmap scan `m` at a higher price.
    let wanted = match demand.stop {
        Stop::Early if demand.scale < 1.0 => (plan.plan_rows() * demand.scale).max(1.0),
        Stop::Early => 1.0,
        _ => rows,
    };
    let budget = if settings::is_forced() {
        2.0 * rows
    } else {
        (COUNTED_SHARE * rows).min((wanted * rows / MATCH_COST).sqrt())
    };
    // What needs no keys is counted first.
    arms.searches.sort_by_key(|(_, wanted)| matches!(wanted, Wanted::Keys { .. }));
    let mut route = Route { searches: arms.searches, switches: arms.switches, order, trial: None, budget };
    // Stock may never come to the subqueries.
    let is_costly = plans_of(sites, &route).map(|plan| plan.total_cost()).sum::<f64>()
        > COUNTED_SHARE * plan.total_cost() * (wanted / rows).min(1.0);
    if arms.could_fail || (is_costly && plan.tag() != NodeTag::T_BitmapHeapScan) {
        route.trial = Some((position, rows_surely_read(sites, site)));
    }
    let overestimate = if demand.stop == Stop::Early { 1.0 } else { MAX_OVERESTIMATE };
    require(
        keys_of(sites, &route) * KEY_COST <= overestimate * budget || settings::is_forced(),
        Reason::LargeSubquery,
    )?;
    Ok(route)
}

/// How many of the scan's rows stock reads, if there are so many.
fn rows_surely_read<'a>(sites: &Sites<'a>, site: &Site<'a>) -> u64 {
    let parent = site.parent.map(|parent| &sites.nodes[parent]).filter(|parent| parent.demand.stop == Stop::Never);
    let limit = parent.and_then(|parent| constant_count(parent.plan.cast::<Limit>()?.limitCount()));
    if site.demand.stop == Stop::Never { u64::MAX } else { limit.map_or(1, |count| count as u64) }
}

/// The site that the node goes above. That is the scan's own, or a Gather that is there for the scan, with a Limit above it.
fn top_of<'a, 's>(sites: &'s Sites<'a>, site: &'s Site<'a>) -> &'s Site<'a> {
    use NodeTag::*;
    let mut above = sites.upward(site).skip_while(|above| !matches!(above.plan.tag(), T_Gather | T_GatherMerge));
    let Some(gather) = above.next() else { return site };
    // A Limit tells a Sort in the workers how many rows to keep.
    let passes_bound =
        |plan: Pg<Plan>| matches!(plan.tag(), T_Limit | T_Result | T_SubqueryScan | T_Append | T_MergeAppend);
    let limit = above.take_while(|above| passes_bound(above.plan)).find(|above| above.plan.is::<Limit>());
    let top = limit.unwrap_or(gather);
    // The copy must share no state with its original.
    let is_plain = |plan: &Pg<Plan>| {
        (plan.initPlan().is_empty() || *plan == top.plan)
            && !matches!(plan.tag(), T_Append | T_MergeAppend)
            && !tree::is_key_scan(*plan)
            && plan.cast::<CustomScan>().is_none_or(tree::is_ours)
    };
    let below = gather.plan.lefttree().map_or(0.0, |plan| plan.total_cost());
    let is_for_scan = site.plan.parallel_aware() && site.plan.total_cost() >= MIN_GATHERED_SHARE * below;
    let is_movable = || tree::plans_under([top.plan]).iter().all(is_plain) && !reads_record(top.plan);
    if is_for_scan && !top.demand.is_rerun && is_movable() { top } else { site }
}
