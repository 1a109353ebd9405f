//! Taking the place of stock's Hash Join, in the finished plan.
//!
//! The node has the same inputs, hashes the same one and starts with the same one, and is parallel where stock's is.
//! So the rest of the plan is stock's too, and no estimate of ours can make it worse.

use pgrx::pg_sys::{self, HashJoin, JoinType as PgJoin, Node, OpExpr, Var};
use winnow_engine::join::{MAX_KEYS, NullRule};

use super::shape::{INNER, JoinType, OUTER, Shape};
use super::{JoinSpec, propose};
use crate::analysis::failure::can_fail;
use crate::analysis::hazards::ReadAhead;
use crate::analysis::journal::{self, Joined};
use crate::analysis::plans::{Conduct, conduct_of, conduct_of_expr, params_in, reads_record};
use crate::analysis::sites::{Site, Sites, Stop};
use crate::analysis::{traps, tree};
use crate::build_probe::{KeySpec, Spec};
use crate::expr::equality::Equality;
use crate::in_place::edit::{Editor, KeyExprs};
use crate::in_place::loops::key_of;
use crate::pg::walk::any_node;
use crate::pg::{Pg, compat, globals, settings};

/// In multiples of `cpu_tuple_cost`. Beside inputs that cost less to read, our node's start would show: once, and in each rescan.
const MIN_COST: [f64; 2] = [8_000.0, 40_000.0];

pub fn is_wanted(site: &Site) -> bool {
    // A join that runs again may keep its table.
    let inputs = site.plan.lefttree().into_iter().chain(site.plan.righttree().filter(|_| !site.varies()));
    let cost = inputs.map(|input| input.total_cost()).sum::<f64>() / globals::cpu_tuple_cost();
    // A lookup may serve its outer side by a Join Filter.
    let is_correlated =
        |join: Pg<HashJoin>| params_in(join.joinqual()).iter().any(|param| site.loop_params.contains(param));
    site.plan.cast().is_some_and(|join| !site.is_fixed && !is_correlated(join))
        && (cost >= MIN_COST[usize::from(site.demand.is_rerun)] || settings::is_forced())
}

pub fn replace<'a>(editor: &mut Editor<'a>, sites: &Sites<'a>, site: &Site<'a>) -> Option<()> {
    let join = site.plan.cast::<HashJoin>().filter(|_| is_wanted(site))?;
    let (probe, hash) = (join.lefttree()?, join.righttree()?);
    let (join_type, build) = match join.jointype() {
        PgJoin::JOIN_INNER => (JoinType::Inner, INNER),
        PgJoin::JOIN_LEFT => (JoinType::Left, INNER),
        PgJoin::JOIN_RIGHT => (JoinType::Right, INNER),
        PgJoin::JOIN_FULL => (JoinType::Full, INNER),
        PgJoin::JOIN_SEMI => (JoinType::Semi, INNER),
        PgJoin::JOIN_ANTI => (JoinType::Anti, INNER),
        other if compat::is_right_anti(other) => (JoinType::Anti, OUTER),
        // Stock's Right Semi Join returns a row at its first match, and ours only after the last probe.
        // It also does without its hashed input if the other is empty.
        _ if site.demand.stop == Stop::Early || tree::plans_under([hash]).into_iter().any(traps::is_in_node) => {
            return None;
        }
        _ => (JoinType::Semi, OUTER),
    };
    let may_stop = match site.demand.stop {
        Stop::Never => false,
        Stop::IfEmpty => tree::plans_under([site.plan]).into_iter().any(traps::is_in_node),
        Stop::Early => true,
    };
    let is_possible = sites.has_stack_for(site)
        && join.hashclauses().len() <= MAX_KEYS
        && !reads_record(site.plan)
        && !reads_record(hash)
        && conduct_of(sites.statement, site.plan) <= if may_stop { Conduct::Infallible } else { Conduct::Unknown }
        && !sites.has_foreign_write();
    let keys = join.hashclauses().iter().map(|clause| {
        let test = clause.cast::<OpExpr>().filter(|_| is_possible)?;
        let equality = Equality::of(test.opno(), test.args().exactly()?.map(Pg::result_type), test.inputcollid())?;
        Some(KeySpec { equality, nulls: NullRule::MatchesNothing, build_is_left: false })
    });
    let mut keys: Vec<KeySpec> = keys.collect::<Option<_>>()?;
    // Stock takes a NULL-safe equality for a Join Filter, and tests it on all pairs that have the other keys.
    let (mut null_safe, mut residual) = (Vec::new(), Vec::new());
    for qual in join.joinqual().iter() {
        let is_harmless = || conduct_of_expr(sites.statement, qual, &[]) == Conduct::Infallible;
        match key_of(qual, &[]).filter(|it| it.key.matches_null && !join.inner_unique() && keys.len() < MAX_KEYS) {
            Some(exprs @ KeyExprs { key, .. }) if is_harmless() => {
                keys.push(super::spec_of_key(key));
                null_safe.push(exprs);
            }
            _ => residual.push(qual),
        }
    }
    let inner_var = if build == INNER { pg_sys::INNER_VAR } else { pg_sys::OUTER_VAR };
    let is_inner = |node: Pg<Node>| node.cast::<Var>().is_some_and(|var| var.varno() == inner_var);
    let shape = Shape {
        join_type,
        is_rewritten: false,
        keys: keys.len(),
        null_aware_keys: 0,
        has_residual: !residual.is_empty(),
        returns_inner_columns: any_node(join.targetlist(), is_inner) || any_node(join.qual(), is_inner),
        inner_is_unique: join.inner_unique(),
        outer_keys_can_fail: false,
        can_fail_past_match: can_fail(join.joinqual()),
        must_stream_outer: false,
    };
    let proposal = propose(&shape).ok()?.into_iter().find(|proposal| proposal.build_input == build)?;
    // This follows `ExecHashJoinImpl`.
    let may_start_with_probe = !join.parallel_aware()
        && (matches!(join.jointype(), PgJoin::JOIN_LEFT | PgJoin::JOIN_ANTI)
            || probe.startup_cost() < hash.total_cost());
    let spec = Spec {
        partial: vec![join.parallel_aware(); 2],
        read_ahead: if may_stop { ReadAhead::Modestly } else { ReadAhead::Freely },
        may_start_with_probe,
        ..Spec::new(proposal.kind, keys, 1)
    };
    journal::note_joined(Joined::Stock(hash.total_cost(), join.plan_rows()), proposal.name);
    let own = JoinSpec { marker: None, join_type: proposal.label.map(String::from) };
    editor.replace_hash_join((proposal.name, &(spec, own)), site.place, &null_safe, residual);
    Some(())
}
