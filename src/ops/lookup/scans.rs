//! A scan that a loop repeats with another value in a qual: `(SELECT sum(x) FROM b WHERE b.k = a.k)`.

use pgrx::pg_sys::{self, Agg, CteScan, HashJoin, Node, NodeTag, Plan, SubqueryScan, Var};

use super::either::with_arms;
use super::{NAME, is_target, is_tiny, read_ahead};
use crate::analysis::plans::{
    Conduct, conduct_of, conduct_of_expr, exprs_of, hides_rows, params_in, reads_record, stored_calls,
};
use crate::analysis::sites::{Site, Sites};
use crate::in_place::edit::{Caution, Editor, KeyExprs};
use crate::in_place::joins::copy_to_outer_scan;
use crate::pg::walk::{any_node, each_node};
use crate::pg::{Pg, sys};

fn may_serve(plan: Pg<Plan>) -> bool {
    (matches!(plan.tag(), NodeTag::T_SeqScan | NodeTag::T_CteScan | NodeTag::T_SubqueryScan)
        || stored_calls(plan).is_some())
        && !plan.parallel_aware()
        && !is_tiny(plan)
}

pub fn serve<'a>(editor: &mut Editor<'a>, sites: &Sites<'a>, site: &Site<'a>) {
    let statement = editor.statement;
    // It may have become the child of a SubPlan's lookup.
    let Some(scan) = site.place.get().and_then(Pg::as_plan).filter(|&plan| may_serve(plan)) else { return };
    let conduct = |tree: Pg<'a, Node>| conduct_of_expr(statement, tree, &site.loop_params);
    let join = site.parent.and_then(|parent| sites.nodes[parent].plan.cast::<HashJoin>());
    if let Some(join) = join.filter(|join| join.lefttree() == Some(scan) && !is_target(statement, scan)) {
        let is_key = |&qual: &Pg<'a, Node>| {
            key_of(qual, &site.loop_params).is_some()
                && conduct(qual) == Conduct::Infallible
                && !(sys::contain_leaked_vars(qual) && hides_rows(statement))
        };
        join.joinqual().iter().filter(is_key).for_each(|qual| copy_to_outer_scan(join, qual));
    }
    let quals: Vec<_> = scan.qual().iter().collect();
    let kept =
        quals.iter().take_while(|&&qual| params_in(qual).is_empty() && conduct(qual) == Conduct::Infallible).count();
    // Any but the first of the other quals is evaluated only for some rows, so its keys must be harmless for all.
    let is_harmless = |key: &KeyExprs<'a>, qual| {
        [key.stored, key.wanted].map(conduct) == [Conduct::Infallible; 2]
            && !(sys::contain_leaked_vars(qual) && hides_rows(statement))
    };
    let keys = quals.iter().enumerate().skip(kept).filter_map(|(index, &qual)| {
        key_of(qual, &site.loop_params).filter(|key| index == kept || is_harmless(key, qual))
    });
    let keys: Vec<KeyExprs> = keys.collect();
    let key_can_fail = keys.first().is_some_and(|key| conduct(key.stored) != Conduct::Infallible);
    let keys = with_arms(keys, quals.iter().copied().skip(kept), conduct, |part| {
        key_of(part, &site.loop_params).filter(|key| is_harmless(key, part))
    });
    let source = match scan.tag() {
        NodeTag::T_CteScan => statement.subplans().numbered(scan.to::<CteScan>().ctePlanId()),
        NodeTag::T_SubqueryScan => Some(scan.to::<SubqueryScan>().subplan()),
        _ => None,
    };
    let own_params = source.map_or(Vec::new(), |plan| plan.extParam().members());
    // A table that is made again whenever its keys change would never be used.
    let is_remade = keys.iter().any(|key| params_in(key.wanted).iter().any(|param| own_params.contains(param)));
    if keys.is_empty()
        || is_remade
        || (source.is_some() && !scan.initPlan().is_empty())
        || is_target(statement, scan)
        || reads_record(scan)
        || !sites.is_stable(scan)
        || quals.iter().any(|&qual| conduct(qual) > Conduct::Fallible)
    {
        return;
    }
    // A function has made all its rows, or failed, before it gives the first.
    let below = source.map_or(Conduct::Infallible, |plan| conduct_of(statement, plan));
    // A WITH query runs only once, whatever it reads.
    if below <= if scan.is::<CteScan>() { Conduct::Unknown } else { Conduct::Fallible } {
        let caution = Caution { read_ahead: read_ahead(below), key_can_fail };
        let read = site.parent.and_then(|parent| columns_read_by(sites.nodes[parent].plan));
        editor.serve_scan(
            NAME,
            site.place,
            (kept, &keys),
            |column| read.as_ref().is_none_or(|read| read.contains(&column)),
            &own_params,
            caution,
        );
    }
}

/// For `f(columns) = g(parameters)`, where a loop sets one of those.
fn key_of<'a>(qual: Pg<'a, Node>, loop_params: &[i32]) -> Option<KeyExprs<'a>> {
    KeyExprs::of(
        qual,
        |side| params_in(side).is_empty() && any_node(side, Pg::is::<Var>),
        |side| params_in(side).iter().any(|param| loop_params.contains(param)) && !any_node(side, Pg::is::<Var>),
    )
}

/// Below these nodes the planner lets a scan return every column of its table. They need not all be stored.
fn columns_read_by(parent: Pg<Plan>) -> Option<Vec<i16>> {
    let is_plain = |aggregate: Pg<Agg>| {
        aggregate.aggstrategy() == pg_sys::AggStrategy::AGG_PLAIN && aggregate.groupingSets().is_empty()
    };
    let mut read = match parent.cast::<pg_sys::NestLoop>() {
        Some(join) => join.nestParams().iter().map(|param| param.paramval().varattno()).collect(),
        None if parent.cast().is_some_and(is_plain) => Vec::new(),
        None => return None,
    };
    exprs_of(parent)
        .0
        .into_iter()
        .for_each(|tree| each_node(tree, |node| read.extend(node.cast::<Var>().map(|var| var.varattno()))));
    Some(read)
}
