//! A small table's test against a large one as a reverse join, in the finished plan.
//!
//! ```text
//! Seq Scan on t  Filter: a AND (b OR x IN (SELECT y FROM s))
//! WinnowMark (Seq Scan on t  Filter: a, Seq Scan on s)  Filter: b OR mark IS TRUE
//! ```
//!
//! The rows of `t` are hashed, and `s` is read until all have matched. If the matches come early, stock's loops are over
//! in less time than a second planning takes. NOT IN as a filter is served in the same way.

use pgrx::pg_sys::{BoolExpr, BoolExprType, Limit, Node, NodeTag, SubLinkType, Var};
use winnow_engine::join::{Kind, NullRule};

use super::loops::is_costly;
use super::{JoinSpec, mark, not_in};
use crate::analysis::failure::{can_fail, can_fail_outside, constant_count};
use crate::analysis::journal::{self, Joined};
use crate::analysis::plans::{
    Conduct, below_material, conduct_of, conduct_of_expr, exec_param, has_rechecks, params_in, reads_record,
};
use crate::analysis::sites::{Call, Site, Sites, Stop};
use crate::analysis::{Reason, require};
use crate::build_probe::{KeySpec, Spec};
use crate::expr::datum::Type;
use crate::expr::equality::Equality;
use crate::in_place::edit::Editor;
use crate::in_place::indexes;
use crate::in_place::joins::{Inner, Role};
use crate::in_place::probe_plans::TableScan;
use crate::pg::conditions::{all_of, is_not_true, null_unless};
use crate::pg::settings::{self, Direction};
use crate::pg::walk::any_node;
use crate::pg::{List, Pg, sys};
use crate::rewrite::equalities;

/// With more, stock's shortest loops take ten times as long as a second planning, which may find a parallel plan.
const MAX_ROWS: f64 = 512.0;

pub struct Test<'a> {
    call: Call<'a>,
    /// Of the scan's qual that has it.
    position: usize,
    equality: Equality,
    /// The outer row's, and the subquery's.
    sides: [Pg<'a, Node>; 2],
}

impl Test<'_> {
    pub fn site(&self) -> usize {
        self.call.site
    }
}

/// What must hold of a row for stock to evaluate a part of a qual. `None` unless only AND
/// and OR are above the part, so that NULL is as good as false.
fn conditions_before<'a>(qual: Pg<'a, Node>, part: Pg<'a, Node>) -> Option<Vec<Pg<'a, Node>>> {
    if qual == part {
        return Some(Vec::new());
    }
    sys::check_stack_depth();
    let all = qual.cast::<BoolExpr>().filter(|all| all.boolop() != BoolExprType::NOT_EXPR)?;
    let (index, within) =
        all.args().iter().enumerate().find_map(|(index, it)| Some((index, conditions_before(it, part)?)))?;
    let earlier = all.args().iter().take(index);
    let reaches = |it| if all.boolop() == BoolExprType::OR_EXPR { is_not_true(it) } else { it };
    Some(earlier.map(reaches).chain(within).collect())
}

/// For the calls of one SubPlan.
pub fn find<'a>(sites: &Sites<'a>, calls: &[Call<'a>]) -> Option<Test<'a>> {
    consider(sites, calls)?.ok()
}

/// The error is for one that a lookup serves better than any join.
fn consider<'a>(sites: &Sites<'a>, calls: &[Call<'a>]) -> Option<Result<Test<'a>, Reason>> {
    let (&[call @ Call { subplan, .. }], statement) = (calls, sites.statement) else { return None };
    let (site, top) = (&sites.nodes[call.site], statement.subplans().numbered(subplan.plan_id())?);
    let is_wanted = match settings::SEMI_DIRECTION.get() {
        direction if settings::is_forced() => direction == Direction::Reverse,
        direction => direction != Direction::Forward && !subplan.useHashTable() && site.plan.plan_rows() <= MAX_ROWS,
    };
    let is_plain = matches!(below_material(top).tag(), NodeTag::T_SeqScan | NodeTag::T_IndexOnlyScan)
        && top.extParam().is_empty()
        && site.plan.tag() == NodeTag::T_SeqScan
        && !site.is_fixed
        && site.demand.stop != Stop::IfEmpty
        && !site.demand.is_rerun;
    (is_wanted && is_plain).then_some(())?;
    let (position, conditions) = match call.filter {
        Some((position, _)) if call.is_not_in() => {
            Some((position, Vec::new())).filter(|_| settings::ENABLE_NOT_IN.get())
        }
        _ if subplan.subLinkType() != SubLinkType::ANY_SUBLINK || !settings::ENABLE_SEMI_JOIN.get() => None,
        _ => site
            .plan
            .qual()
            .iter()
            .enumerate()
            .find_map(|(index, it)| Some((index, conditions_before(it, subplan.node())?))),
    }?;
    let [test] = equalities(subplan.testexpr(), subplan.subLinkType() == SubLinkType::ALL_SUBLINK)?[..] else {
        return None;
    };
    let sides @ [outer, inner] = test.args().exactly()?;
    let equality = Equality::of(test.opno(), sides.map(Pg::result_type), test.inputcollid())?;
    let rows = TableScan::of(statement, site.plan)?.size().rows;
    (rows <= MAX_ROWS || settings::is_forced()).then_some(())?;

    let is_harmless = |expr| conduct_of_expr(statement, expr, &subplan.paramIds()) == Conduct::Infallible;
    let is_indexed = || {
        exec_param(inner.without_relabel())
            .and_then(|_| indexes::find(statement, subplan, (below_material(top), 0), equality))
    };
    // Stock tells strings of different lengths apart without decompressing them.
    let is_bulky = || {
        Type::of(inner.result_type()).len < 0
            && TableScan::of(statement, below_material(top)).is_some_and(|scan| scan.may_have_large_values())
    };
    let suits_join = require(is_read_to_end(sites, site, call, rows), Reason::FirstRows)
        .and_then(|()| require(!settings::ENABLE_LOOKUP.get() || is_indexed().is_none(), Reason::Indexed))
        // They are evaluated twice.
        .and_then(|()| require(conditions.iter().all(|&it| is_harmless(it) && !is_costly(it)), Reason::CouldFail))
        .and_then(|()| require(settings::is_forced() || !is_bulky(), Reason::Small));
    if let Err(reason) = suits_join {
        return (settings::ENABLE_LOOKUP.get() && !settings::is_forced()).then_some(Err(reason));
    }
    let is_possible = params_in(outer).is_empty()
        && !any_node(inner, Pg::is::<Var>)
        && !has_rechecks(statement)
        && !reads_record(site.plan)
        && sites.is_in_main_plan(site)
        && sites.has_stack_for(site)
        && conduct_of(statement, top) == Conduct::Infallible
        && is_harmless(test.node())
        && site.plan.qual().iter().take(position).all(is_harmless)
        && conduct_of(statement, site.plan) < Conduct::Volatile;
    // A row that does not ask must not keep the join reading.
    let outer = if conditions.is_empty() { outer } else { null_unless(all_of(conditions), outer) };
    is_possible.then_some(Ok(Test { call, position, equality, sides: [outer, inner] }))
}

/// Also under a LIMIT that is no less than the table's rows. The table may outgrow that, and the join's rows come in
/// another order, so nothing in the scan may then be able to fail.
fn is_read_to_end<'a>(sites: &Sites<'a>, site: &Site<'a>, call: Call<'a>, rows: f64) -> bool {
    let takes_all = |parent: &Site| {
        let count = parent.plan.cast::<Limit>().and_then(|limit| constant_count(limit.limitCount()));
        parent.demand.stop == Stop::Never && count.is_some_and(|count| count as f64 >= rows)
    };
    site.demand.stop == Stop::Never
        || (site.parent.is_some_and(|parent| takes_all(&sites.nodes[parent]))
            && !site.plan.qual().iter().any(|qual| can_fail_outside(qual, &[call.subplan.node()]))
            && !can_fail(site.plan.targetlist()))
}

pub fn join<'a>(editor: &mut Editor<'a>, site: &Site<'a>, Test { call, position, equality, sides }: Test<'a>) {
    let (name, kind, nulls, role) = match call.is_not_in() {
        true => (not_in::NAME, Kind::ReverseAnti, NullRule::MatchesAnything, Role::HashedFilter),
        false => (mark::NAME, Kind::ReverseMark, NullRule::MatchesNothing, Role::HashedMark),
    };
    let keys = vec![KeySpec { equality, nulls, build_is_left: true }];
    let spec =
        (Spec { partial: vec![false; 2], ..Spec::new(kind, keys, 0) }, JoinSpec { marker: None, join_type: None });
    let [outer, inner] = sides.map(|side| List::from_iter([side]));
    editor.join_filter((name, &spec), (site.place, position, role), outer, Inner::Subquery(call.subplan, inner));
    journal::note_joined(Joined::Subplan(call.subplan.plan_id()), name);
}

/// Whether the statement only tests a few rows, in this way or by a lookup, so that no other plan is called for.
pub fn is_all_of(sites: &Sites) -> bool {
    let mut subplans = sites.subplans();
    let (Some((_, calls)), None) = (subplans.next(), subplans.next()) else { return false };
    let scans =
        sites.nodes.iter().filter(|site| site.plan.as_scan().is_some() && site.plan.tag() != NodeTag::T_SubqueryScan);
    sites.statement.subplans().len() == 1 && scans.count() == 2 && consider(sites, calls).is_some()
}
