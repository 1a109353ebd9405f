//! Taking the place of stock's Hash Join, in the finished plan.
//!
//! The node has the same inputs, hashes the same one and starts with the same one. So it serves the joins for which
//! no path may be offered, such as those beside a [trap](crate::analysis::traps).

use pgrx::pg_sys::{self, HashJoin, JoinType as PgJoin, Node, OpExpr, Var};
use winnow_engine::join::{MAX_KEYS, NullRule};

use super::shape::{INNER, JoinType, OUTER, Shape};
use super::{JoinSpec, propose};
use crate::analysis::failure::can_fail;
use crate::analysis::journal::{self, Joined};
use crate::analysis::plans::{Conduct, conduct_of, reads_record};
use crate::analysis::sites::{Site, Sites};
use crate::build_probe::{KeySpec, Spec};
use crate::expr::equality::Equality;
use crate::in_place::edit::Editor;
use crate::pg::walk::any_node;
use crate::pg::{Pg, compat, settings};

/// With fewer rows than this in its inputs, our node's start would show.
const MIN_ROWS: f64 = 20_000.0;
/// Our nodes take more stack than stock's.
const MAX_DEPTH: usize = 32;

pub fn is_wanted(site: &Site) -> bool {
    site.plan.is::<HashJoin>()
        && site.demand.is_whole
        && !site.demand.is_rerun
        && (settings::is_forced()
            || site
                .plan
                .lefttree()
                .into_iter()
                .chain(site.plan.righttree())
                .map(|input| input.plan_rows())
                .sum::<f64>()
                >= MIN_ROWS)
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
        _ => (JoinType::Semi, OUTER),
    };
    let is_possible = sites.upward(site).count() + sites.statement.subplans().len() <= MAX_DEPTH
        && join.hashclauses().len() <= MAX_KEYS
        && !reads_record(site.plan)
        && !reads_record(hash)
        && conduct_of(sites.statement, site.plan) < Conduct::Volatile;
    let keys = join.hashclauses().iter().map(|clause| {
        let test = clause.cast::<OpExpr>().filter(|_| is_possible)?;
        let equality = Equality::of(test.opno(), test.args().exactly()?.map(Pg::result_type), test.inputcollid())?;
        Some(KeySpec { equality, nulls: NullRule::MatchesNothing, build_is_left: false })
    });
    let keys: Vec<KeySpec> = keys.collect::<Option<_>>()?;
    let inner_var = if build == INNER { pg_sys::INNER_VAR } else { pg_sys::OUTER_VAR };
    let is_inner = |node: Pg<Node>| node.cast::<Var>().is_some_and(|var| var.varno() == inner_var);
    let shape = Shape {
        join_type,
        is_rewritten: false,
        keys: keys.len(),
        null_aware_keys: 0,
        has_residual: !join.joinqual().is_empty(),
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
    let spec =
        Spec { partial: vec![join.parallel_aware(); 2], may_start_with_probe, ..Spec::new(proposal.kind, keys, 1) };
    journal::note_joined(Joined::HashJoin(hash.total_cost(), join.plan_rows()), proposal.name);
    let own = JoinSpec { marker: None, join_type: proposal.label.map(String::from) };
    editor.replace_hash_join((proposal.name, &(spec, own)), site.place);
    Some(())
}
