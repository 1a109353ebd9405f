//! A scan's own filter as a join, in the finished plan.
//!
//! ```text
//! Seq Scan on t  Filter: a AND x NOT IN (SELECT y FROM s) AND b
//! WinnowNotIn (Seq Scan on t  Filter: a, Seq Scan on s)  Filter: b
//! ```
//!
//! The conditions keep their order. So this reaches what no rewrite does: policies, inlined functions, and statements
//! in which something else could fail. Each parallel worker hashes the whole subquery. `x = ANY (array)` is served
//! in the same way.

use pgrx::pg_sys::{self, Node, NodeTag, Param, Plan, ScalarArrayOpExpr, SubLinkType, Var};
use winnow_engine::join::{Kind, MAX_KEYS, NullRule};

use super::{JoinSpec, not_in, semi};
use crate::analysis::journal::{self, Joined};
use crate::analysis::plans::{
    Conduct, below_material, conduct_of, conduct_of_expr, exec_param, has_rechecks, params_in, reads_record,
};
use crate::analysis::sites::{Call, Site, Sites};
use crate::build_probe::{KeySpec, Spec};
use crate::expr::equality::Equality;
use crate::in_place::edit::Editor;
use crate::in_place::joins::{Inner, Role};
use crate::pg::walk::any_node;
use crate::pg::{Pg, globals, settings, sys};
use crate::rewrite::equalities;

/// With fewer outer rows than this, or than this share of the subquery's, a lookup may not have to read it all.
const MIN_OUTER_ROWS: f64 = 10_000.0;
const MIN_OUTER_SHARE: f64 = 1.0 / 16.0;

/// One of a scan's quals.
pub struct Filter<'a> {
    position: usize,
    is_not_in: bool,
    /// Each with the outer row's side.
    keys: Vec<(Equality, Pg<'a, Node>)>,
    inner: Inner<'a>,
}

/// At most one for each site.
pub fn find<'a>(sites: &Sites<'a>) -> Vec<Option<Filter<'a>>> {
    let fixed = sites.fixed_arrays();
    let mut filters: Vec<_> = sites.nodes.iter().map(|site| of_array(sites, site, &fixed)).collect();
    for (_, calls) in sites.subplans() {
        if let Some(filter) = of_subquery(sites, calls) {
            filters[calls[0].site] = Some(filter);
        }
    }
    filters
}

fn is_scanned_once(site: &Site) -> bool {
    site.plan.tag() == NodeTag::T_SeqScan && !site.is_fixed && site.demand.is_whole && !site.demand.is_rerun
}

fn of_subquery<'a>(sites: &Sites<'a>, calls: &[Call<'a>]) -> Option<Filter<'a>> {
    let &[call @ Call { subplan, filter: Some((position, passes_if)), .. }] = calls else { return None };
    let (site, top) = (&sites.nodes[call.site], sites.statement.subplans().numbered(subplan.plan_id())?);
    let is_all = subplan.subLinkType() == SubLinkType::ALL_SUBLINK;
    let is_in = (is_all || subplan.subLinkType() == SubLinkType::ANY_SUBLINK) && passes_if != is_all;
    let min_rows = MIN_OUTER_ROWS.max(MIN_OUTER_SHARE * below_material(top).plan_rows());
    let is_wanted = (is_in || call.is_not_in())
        && is_scanned_once(site)
        && top.extParam().is_empty()
        && (settings::is_forced() || (!subplan.useHashTable() && site.plan.plan_rows() >= min_rows))
        && conduct_of(sites.statement, top) == Conduct::Infallible
        && conduct_of_expr(sites.statement, subplan.testexpr(), &subplan.paramIds()) == Conduct::Infallible;
    let tests = is_wanted.then(|| equalities(subplan.testexpr(), is_all))?.filter(|tests| tests.len() <= MAX_KEYS)?;
    let keys = tests.iter().map(|test| {
        let sides @ [outer, inner] = test.args().exactly()?;
        let equality = Equality::of(test.opno(), sides.map(Pg::result_type), test.inputcollid())?;
        (params_in(outer).is_empty() && !any_node(inner, Pg::is::<Var>)).then_some(((equality, outer), inner))
    });
    let (keys, inner_keys): (Vec<_>, Vec<_>) = keys.collect::<Option<_>>()?;
    Some(Filter {
        position,
        is_not_in: !is_in,
        keys,
        inner: Inner::Subquery(subplan, inner_keys.into_iter().collect()),
    })
}

fn of_array<'a>(sites: &Sites<'a>, site: &Site<'a>, fixed: &[(i32, Pg<'a, Plan>)]) -> Option<Filter<'a>> {
    let is_large = site.plan.total_cost() >= MIN_OUTER_ROWS * globals::cpu_tuple_cost() || settings::is_forced();
    (is_large && is_scanned_once(site)).then_some(())?;
    let is_harmless = |param| {
        fixed.iter().any(|&(known, plan)| known == param && conduct_of(sites.statement, plan) == Conduct::Infallible)
    };
    site.plan.qual().iter().enumerate().find_map(|(position, qual)| {
        let test = qual.cast::<ScalarArrayOpExpr>().filter(|test| test.useOr())?;
        let [value, array] = test.args().exactly().filter(|&[_, array]| array.is::<Param>())?;
        let element = sys::get_element_type(array.result_type());
        let is_served = ![pg_sys::InvalidOid, pg_sys::RECORDOID].contains(&element)
            && exec_param(array).is_none_or(is_harmless)
            && conduct_of_expr(sites.statement, qual, &params_in(array)) == Conduct::Infallible;
        let equality =
            is_served.then(|| Equality::of(test.opno(), [value.result_type(), element], test.inputcollid()))??;
        Some(Filter { position, is_not_in: false, keys: vec![(equality, value)], inner: Inner::Array(array) })
    })
}

pub fn join<'a>(editor: &mut Editor<'a>, site: &Site<'a>, Filter { position, is_not_in, keys, inner }: Filter<'a>) {
    let (statement, scan) = (editor.statement, site.plan);
    let (name, switch, kind, nulls) = match is_not_in {
        true => (not_in::NAME, &settings::ENABLE_NOT_IN, Kind::Anti, NullRule::MatchesAnything),
        false => (semi::SEMI, &settings::ENABLE_SEMI_JOIN, Kind::Semi, NullRule::MatchesNothing),
    };
    // The node reads the scan further than its parent asks.
    let is_possible = switch.get()
        && !has_rechecks(statement)
        && scan.qual().iter().take(position).all(|qual| conduct_of_expr(statement, qual, &[]) == Conduct::Infallible)
        && conduct_of(statement, scan) < Conduct::Volatile
        && !reads_record(scan);
    if is_possible {
        let specs = keys.iter().map(|&(equality, _)| KeySpec { equality, nulls, build_is_left: false }).collect();
        let spec =
            (Spec { partial: vec![false; 2], ..Spec::new(kind, specs, 1) }, JoinSpec { marker: None, join_type: None });
        editor.join_filter(
            (name, &spec),
            (site.place, position, Role::Filter),
            keys.iter().map(|&(_, outer)| outer).collect(),
            inner,
        );
        if let Inner::Subquery(subplan, _) = inner {
            journal::note_joined(Joined::Subplan(subplan.plan_id()), name);
        }
    }
}
