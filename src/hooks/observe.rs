//! `winnow.mode = observe`: stock's plan runs, and `winnow.statements` says what `auto` would have made of it.
//!
//! That takes planning it again, which is done only for the first of its plans that is not cheap.

use pgrx::pg_sys::{PlannedStmt, Query, RTEKind};

use super::statement::{self, Planner};
use crate::analysis::sites::{Caller, Site, Sites};
use crate::analysis::{summary, tree};
use crate::in_place::probe_plans::TableScan;
use crate::node::registry;
use crate::node::statements::{self, Used};
use crate::pg::{Pg, globals};

pub fn plan<'a>(query: Pg<'a, Query>, caller: Caller, planner: Planner<'_, 'a>) -> Pg<'a, PlannedStmt> {
    let id = query.id();
    if id == 0 || statements::is_observed(id) {
        return statement::plan_as_stock(query, planner);
    }
    // The planner changes its input.
    let copy = (!is_one_scan(query)).then(|| query.deep_copy());
    let stock = statement::plan_as_stock(query, planner);
    if (statement::is_cheap(stock) && stock.subplans().is_empty()) || statement::is_opaque(stock) {
        return stock;
    }
    let (ours, summary) = summary::during(|| {
        let ours = copy.map_or_else(|| stock.deep_copy(), |query| statement::choose(query, caller, planner));
        statement::edit(ours, caller);
        ours
    });
    let used = Used::of(ours).with(summary.changes);
    if used.is_empty() {
        statement::note_main_reason(id, stock, &summary);
    } else {
        let gain = stock.planTree().total_cost() / cost_of(&Sites::of(ours, caller));
        statements::upsert(id, |entry| {
            entry.add(used);
            entry.gain = gain as f32;
        });
    }
    statements::upsert(id, |entry| entry.is_observed = true);
    stock
}

/// Such a statement gets no path of ours and no rewrite.
fn is_one_scan(query: Pg<Query>) -> bool {
    query.rtable().len() <= 1
        && query.rtable().iter().all(|table| table.rtekind() == RTEKind::RTE_RELATION)
        && !(query.hasSubLinks() || query.hasAggs())
        && query.cteList().is_empty()
        && query.groupClause().is_empty()
        && query.distinctClause().is_empty()
}

/// A node that serves a subquery in place has the cost of stock's loops. So such a plan is priced by its scans and its
/// rows, with all that is below a lookup run once.
fn cost_of(sites: &Sites) -> f64 {
    let name = |site: &Site| registry::name_in_place(site.plan.cast()?);
    let own = |site: &Site| {
        let runs = match sites.upward(site).skip(1).any(|above| name(above) == Some(tree::LOOKUP)) {
            true => 1.0,
            false => site.demand.scale,
        };
        let rows = site.plan.plan_rows() * globals::cpu_tuple_cost();
        let whole = TableScan::of(sites.statement, site.plan).map(|scan| scan.size());
        let whole = whole.map(|size| size.pages * globals::seq_page_cost() + size.rows * globals::cpu_tuple_cost());
        runs * whole.map_or(rows, |whole| whole.min(site.plan.total_cost()))
    };
    let planned = sites.statement.planTree().total_cost();
    let serves_loop = |name| name == tree::LOOKUP || !sites.statement.subplans().is_empty();
    match sites.nodes.iter().filter_map(name).any(serves_loop) {
        true => sites.nodes.iter().map(own).sum::<f64>().min(planned),
        false => planned,
    }
}
