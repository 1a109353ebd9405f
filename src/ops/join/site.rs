//! Offering our nodes for a join.

use pgrx::pg_sys::{self, JoinPathExtraData, JoinType as PgJoin, Node, NodeTag, Path, PlannerInfo, RelOptInfo, Var};
use winnow_engine::join::{Keep, NullRule, Side};

use super::clauses::JoinClauses;
use super::shape::{INNER, JoinType, OUTER, Proposal, Shape};
use super::{JoinSpec, either, estimate, propose};
use crate::analysis::estimates::stock_would_hash;
use crate::analysis::failure::{can_fail, can_fail_outside};
use crate::analysis::hazards::{
    Hazards, ReadAhead, hides_field_names, merges_into_view, reads_foreign_table, row_bound_may_change,
};
use crate::analysis::renaming::renamed_path;
use crate::analysis::{Reason, journal, planning, require, tree};
use crate::build_probe::cost;
use crate::build_probe::{Candidate, Exprs, KeySpec, Paths, Spec, scan_tuple};
use crate::expr::spellings::{Compared, arms};
use crate::node::path::{self, Children, Offers, Template, retain_paths};
use crate::node::stock_paths;
use crate::pg::{JoinCall, List, Pg, compat, settings, sys};
use crate::rewrite::marker::{self, Origin, Rewrite, marker_of};

struct Site<'a> {
    root: Pg<'a, PlannerInfo>,
    joined: Pg<'a, RelOptInfo>,
    sides: [Pg<'a, RelOptInfo>; 2],
    extra: Pg<'a, JoinPathExtraData>,
    factors: Option<pg_sys::SemiAntiJoinFactors>,
    join_type: JoinType,
    marker: Option<(usize, Origin)>,
}

pub fn offer_paths<'a>(call: JoinCall<'a>, offers: &mut Offers<'a>) {
    let Some(site) = Site::new(call) else { return };
    // Most joins end here, and only `winnow.explain` asks what else stands against them.
    if !site.must_win() && site.is_left_to_edits() && !journal::is_kept() {
        return;
    }
    let costs = site.offer(offers);
    if let (Err(reason), Some((number, origin))) = (costs, site.marker) {
        marker::refuse(number);
        journal::note(origin.subject, reason);
    }
    let kind = match site.join_type {
        JoinType::Semi => "semi join",
        JoinType::Anti => "anti join",
        _ => "join",
    };
    let subquery = site.marker.map(|(_, origin)| origin.subject);
    let work = || journal::Work { kind: kind.into(), inner: Some(site.sides[INNER].relids().members()), subquery };
    journal::note_offer(call.root, call.joined, work, costs);
}

/// Whether its inner side takes no value from the outer row.
fn is_blind(join: Pg<pg_sys::JoinPath>) -> bool {
    join.innerjoinpath().param_info().is_none()
}

impl<'a> Site<'a> {
    fn new(call: JoinCall<'a>) -> Option<Self> {
        let JoinCall { root, joined, mut sides, join_type: called_as, extra } = call;
        let special = extra.sjinfo();
        let mut conditions = extra.restrictlist().iter().filter(|condition| !condition.is_pushed_down());
        let marker = marker::is_planning_rewrite().then(|| conditions.find_map(marker_of)).flatten();
        let join_type = match (special.jointype(), called_as) {
            (PgJoin::JOIN_LEFT, _) if matches!(marker, Some((_, Origin { rewrite: Rewrite::MarkJoin, .. }))) => {
                JoinType::Mark
            }
            (PgJoin::JOIN_SEMI, _) => JoinType::Semi,
            (PgJoin::JOIN_ANTI, _) => JoinType::Anti,
            (_, PgJoin::JOIN_INNER) => JoinType::Inner,
            (_, PgJoin::JOIN_LEFT) => JoinType::Left,
            (_, PgJoin::JOIN_RIGHT) => JoinType::Right,
            (_, PgJoin::JOIN_FULL) => JoinType::Full,
            _ => return None,
        };
        let mut factors = extra.semifactors(called_as);
        if matches!(join_type, JoinType::Semi | JoinType::Anti | JoinType::Mark) && called_as != special.jointype() {
            // The planner is trying another way to run a join for which we have offered paths, such as
            // JOIN_UNIQUE_INNER. We take part again only to remove the paths that it has just added.
            if compat::is_reversed(called_as) {
                sides.reverse();
                factors = None;
            }
            let is_legal = special.min_lefthand().is_subset(sides[OUTER].relids())
                && special.min_righthand().is_subset(sides[INNER].relids());
            if !is_legal || !(settings::is_forced() || marker.is_some()) {
                return None;
            }
        }
        Some(Self { root, joined, sides, extra, factors, join_type, marker })
    }

    fn must_win(&self) -> bool {
        settings::is_forced() || self.marker.is_some()
    }

    /// Returns the least cost of our serial and of our partial paths.
    fn offer(&self, offers: &mut Offers<'a>) -> Result<[f64; 2], Reason> {
        let Self { root, joined, extra, .. } = *self;
        let is_gated = extra.restrictlist().iter().any(|condition| condition.pseudoconstant());
        require(compat::GATES_CUSTOM_JOINS || !is_gated, Reason::Gated)?;
        require(joined.lateral_relids().is_empty(), Reason::Lateral)?;
        require(joined.fdwroutine().is_none() || self.marker.is_some(), Reason::Foreign)?;
        let has_target = root.all_result_relids().overlaps(joined.relids()) || !root.parse().rowMarks().is_empty();
        require(!(has_target && planning::with(|run| run.has_foreign_write)), Reason::ForeignWrite)?;
        let must_win = self.must_win();
        let [outer, inner] = self
            .sides
            .map(|side| side.cheapest_total_path().filter(|path| path.param_info().is_none()).ok_or(Reason::Lateral));
        let (outer, inner, mut costs) = (outer?, inner?, [f64::INFINITY; 2]);
        let cannot_win = !must_win && self.is_cheap_already([outer, inner]);
        if cannot_win && !journal::is_kept() {
            return Ok(costs);
        }
        require(!tree::is_too_deep(root, &[outer, inner]), Reason::TooDeep)?;
        let hazards = Hazards::of(root);
        require(!hazards.has_side_effects, Reason::SideEffects)?;
        require(!hazards.has_trap || self.marker.is_some(), Reason::CouldFail)?;
        require(!self.sides.iter().any(|side| hides_field_names(root, side.reltarget().exprs())), Reason::RecordField)?;
        require(!merges_into_view(root.parse()), Reason::MergeIntoView)?;
        let clauses = JoinClauses::sort(root, joined, self.sides, self.join_type, extra);
        // Stock refuses a full join that it cannot hash or merge. A statement should not come to need us.
        require(!joined.pathlist().is_empty(), Reason::NoEquality)?;
        if self.join_type == JoinType::Inner && clauses.keys.is_empty() && !clauses.has_unhashable_equality {
            return self.offer_arms(&either::split(root, self.sides, &clauses)?, [outer, inner], hazards, offers);
        }
        let shape = self.shape(&clauses, hazards);
        let proposals = propose(&shape);
        let is_unhashable = |reason| reason == Reason::NoEquality && clauses.has_unhashable_equality;
        let mut proposals =
            proposals.map_err(|reason| if is_unhashable(reason) { Reason::Unhashable } else { reason })?;
        // A table of the inner side can outlast a rescan.
        let can_hash = |side: usize| {
            (side == INNER || !hazards.is_rerun) && proposals.iter().any(|proposal| proposal.build_input == side)
        };
        if let Some(small) = [INNER, OUTER].into_iter().find(|&side| self.is_surely_small(side) && can_hash(side)) {
            proposals.retain(|proposal| proposal.build_input == small);
        }
        require(must_win || !self.is_left_to_edits(), Reason::StockJoin)?;
        if let Some((number, origin)) = self.marker {
            // Stock drops a sublink that nothing reads, and does not even check its privileges.
            require(
                self.join_type != JoinType::Mark || shape.returns_inner_columns || !clauses.filter.is_empty(),
                Reason::Complex,
            )?;
            // A table that has spilled is built again for each run.
            require(
                !hazards.is_rerun || !stock_would_hash(self.sides[INNER]) || settings::is_forced(),
                Reason::HashedOnce,
            )?;
            let may_vary = origin.runs_twice && self.sides[INNER].subroot().is_some_and(reads_foreign_table);
            require(!may_vary, Reason::MayVary)?;
            marker::note_offered(root, number, extra.sjinfo(), self.sides[INNER].rows());
        }
        if must_win {
            retain_paths(joined, |path| !self.displaces(path));
        }
        let serial = Children::serial(vec![outer, inner]);
        let parallel = self.parallel_children().filter(|_| !self.stock_may_beat_workers(&shape));
        for proposal in proposals {
            let candidate = self.candidate(proposal, &clauses, hazards);
            let paths = candidate.paths(&serial, parallel.as_ref());
            costs = [0, 1].map(|form| costs[form].min(paths.total_costs()[form]));
            if !cannot_win {
                offers.add(scan_tuple::shield_row_identities(root, paths.serial));
                paths.partial.into_iter().for_each(|path| offers.add_partial(path));
            }
        }
        Ok(costs)
    }

    /// Offers an Append of joins, each with one of these sets of conditions.
    fn offer_arms(
        &self,
        arms: &[JoinClauses<'a>],
        inputs: [Pg<'a, Path>; 2],
        hazards: Hazards,
        offers: &mut Offers<'a>,
    ) -> Result<[f64; 2], Reason> {
        let candidates = arms.iter().map(|clauses| {
            let shape = Shape { inner_is_unique: false, ..self.shape(clauses, hazards) };
            Ok(self.candidate(propose(&shape)?[0], clauses, hazards))
        });
        let candidates = candidates.collect::<Result<Vec<_>, Reason>>()?;
        require(self.must_win() || !self.is_left_to_edits(), Reason::StockJoin)?;
        if self.must_win() {
            retain_paths(self.joined, |path| !self.displaces(path));
        }
        let append = |inputs: &Children<'a>| {
            let joins = candidates.iter().map(|candidate| candidate.path(inputs));
            stock_paths::append_parts(self.root, self.joined, joins.collect())
        };
        let (serial, partial) =
            (append(&Children::serial(inputs.into())), self.parallel_children().map(|it| append(&it)));
        let paths = Paths::new(serial, partial);
        offers.add(paths.serial);
        paths.partial.into_iter().for_each(|path| offers.add_partial(path));
        Ok(paths.total_costs())
    }

    fn parallel_children(&self) -> Option<Children<'a>> {
        self.may_be_parallel()
            .then(|| Children::parallel(self.sides.iter().map(|&side| Children::parallel_path(side))))?
    }

    /// Hashing it then costs next to nothing, whereas the other side's estimate may be far too low.
    /// A hashed outer side also ends the join as soon as all its rows have matched, as stock's loop does.
    fn is_surely_small(&self, side: usize) -> bool {
        const MAX_ROWS: f64 = 8192.0;
        // A rewritten sublink is a subquery.
        let paths = std::iter::successors(self.sides[side].cheapest_total_path(), |&path| renamed_path(path));
        let is_small = |path: Pg<Path>| path.pathtype() == NodeTag::T_SeqScan && path.parent().tuples() <= MAX_ROWS;
        matches!(self.join_type, JoinType::Semi | JoinType::Anti | JoinType::Mark)
            && !settings::is_forced()
            && paths.last().is_some_and(is_small)
    }

    fn may_be_parallel(&self) -> bool {
        self.joined.consider_parallel() && !row_bound_may_change(self.root)
    }

    /// Whether an inner or outer join is better served by editing stock's plan. A cheaper path would change the order of
    /// the joins, displace index loops and give up workers, all on estimates. So there is one only where stock would merge,
    /// cannot run the join in parallel, or would loop over all pairs for want of a plain equality.
    fn is_left_to_edits(&self) -> bool {
        let best = self.joined.pathlist().iter().find(|path| path.param_info().is_none());
        let lacks_workers = || {
            self.joined.partial_pathlist().is_empty()
                && self.sides.iter().any(|side| !side.partial_pathlist().is_empty())
        };
        match self.join_type {
            JoinType::Semi | JoinType::Anti | JoinType::Mark => false,
            JoinType::Right | JoinType::Full if self.may_be_parallel() && lacks_workers() => false,
            // A small join that runs for each row of another would pay for the node's start each time.
            _ if self.root.levels().any(|level| !level.plan_params().is_empty()) => true,
            _ => !best.is_some_and(|path| match path.tag() {
                NodeTag::T_NestPath => path.as_join().is_some_and(is_blind) && self.has_disguised_key(),
                NodeTag::T_AppendPath => self.has_disguised_key(),
                tag => tag == NodeTag::T_MergePath || path::node_name(path).is_some(),
            }),
        }
    }

    /// Whether a condition may be a key, though stock takes it for none.
    fn has_disguised_key(&self) -> bool {
        let mut clauses = self.extra.restrictlist().iter().map(|condition| condition.clause());
        clauses.any(|clause| Compared::of(clause).map_or_else(|| arms(clause).is_some(), |test| test.matches_null))
    }

    /// Stock's loop stops at each outer row's first match. If the rows are few and their matches come early,
    /// it is done before a worker could start. Only the serial reverse node is as quick.
    fn stock_may_beat_workers(&self, shape: &Shape) -> bool {
        let stock_loops = || match self.marker {
            Some(_) => !stock_would_hash(self.sides[INNER]),
            None => self
                .joined
                .pathlist()
                .iter()
                .any(|path| path.param_info().is_none() && path.tag() == NodeTag::T_NestPath),
        };
        matches!(self.join_type, JoinType::Semi | JoinType::Anti | JoinType::Mark)
            && !settings::is_forced()
            && cost::shortest_loop_beats_workers(self.sides[OUTER].rows(), self.root.limit_tuples())
            && shape.can_hash_outer()
            && stock_loops()
    }

    /// Spares small and indexed joins the work of costing our nodes.
    fn is_cheap_already(&self, inputs: [Pg<'a, Path>; 2]) -> bool {
        let best = self.joined.pathlist().iter().find(|path| path.param_info().is_none());
        let workers =
            self.sides.iter().flat_map(|side| side.partial_pathlist().iter()).map(|path| path.parallel_workers()).max();
        let floor = cost::floor(inputs, workers.unwrap_or(0));
        best.is_some_and(|best| best.total_cost() < floor && compat::disabled_nodes(best) == 0)
    }

    /// Whether a path must make way for ours, whatever it costs.
    fn displaces(&self, path: Pg<'a, Path>) -> bool {
        let Some(join) = path.as_join() else { return false };
        let [outer, inner] = [join.outerjoinpath(), join.innerjoinpath()];
        let is_this_join = [outer, inner].iter().any(|side| side.parent() == self.sides[INNER]);
        // A loop over the whole subquery is one bad estimate away from the quadratic plan that we are here to avoid.
        let is_blind_loop = path.tag() == NodeTag::T_NestPath && is_blind(join);
        settings::is_forced() || (is_this_join && (is_blind_loop || self.join_type == JoinType::Mark))
    }

    fn shape(&self, clauses: &JoinClauses<'a>, hazards: Hazards) -> Shape {
        let inner = self.sides[INNER].relids();
        let is_inner = |column: Pg<'a, Node>| match column.cast::<Var>() {
            Some(var) if var.varno() == pg_sys::ROWID_VAR => inner.contains(self.root.parse().resultRelation()),
            _ => sys::pull_varnos(Some(self.root), Some(column)).overlaps(inner),
        };
        let returns_inner_columns = self.joined.reltarget().exprs().iter().any(is_inner);
        let restrictions = self.sides[INNER].baserestrictinfo().iter().map(|condition| condition.clause());
        // With keys, stock's hash join reads the whole inner side too, but tries a key's rows in another order.
        let has_keys = !clauses.keys.is_empty();
        let residual = clauses.residual.iter().copied().filter(|_| !(has_keys && self.extra.inner_unique()));
        let mut inner_conditions = residual.chain(restrictions.filter(|_| !has_keys));
        // In `b.k > a.k * 2`, the product is the same for each inner row.
        let fails_by_inner_row = |clause: Pg<'a, Node>| {
            let operands = clause.cast::<pg_sys::OpExpr>().into_iter().flat_map(|operation| operation.args().iter());
            can_fail_outside(clause, &Vec::from_iter(operands.filter(|&operand| !is_inner(operand))))
        };
        Shape {
            join_type: self.join_type,
            is_rewritten: self.marker.is_some(),
            keys: clauses.keys.len(),
            null_aware_keys: clauses.keys.iter().filter(|key| key.nulls == NullRule::MatchesAnything).count(),
            has_residual: !clauses.residual.is_empty(),
            returns_inner_columns,
            inner_is_unique: self.extra.inner_unique(),
            outer_keys_can_fail: clauses.keys.iter().any(|key| can_fail(key.exprs[OUTER])),
            can_fail_past_match: inner_conditions.any(fails_by_inner_row),
            must_stream_outer: hazards.read_ahead == ReadAhead::Never,
        }
    }

    fn candidate(&self, proposal: Proposal, clauses: &JoinClauses<'a>, hazards: Hazards) -> Candidate<'a, JoinSpec> {
        let Proposal { name, kind, build_input: build, label } = proposal;
        let exprs = Exprs {
            keys: [build, 1 - build].map(|side| clauses.keys.iter().map(|key| key.exprs[side]).collect()),
            residual: clauses.residual.iter().copied().collect(),
        };
        let keys = clauses.keys.iter().map(|key| KeySpec {
            equality: key.equality,
            nulls: key.nulls,
            build_is_left: key.outer_is_left == (build == OUTER),
        });
        let spec = Spec {
            read_ahead: if kind.emits_while_probing() { hazards.read_ahead } else { ReadAhead::Freely },
            // A sublink's tables lose their row marks: see `marker::note_offered`.
            build_outlives_rechecks: self.marker.is_some() && kind.keeps(Side::Probe) != Keep::None,
            ..Spec::new(kind, keys.collect(), build)
        };
        let (target, filter) = (self.joined.reltarget(), List::from_iter(clauses.filter.iter().copied()));
        let join = estimate::Join {
            root: self.root,
            sides: [self.sides[build], self.sides[1 - build]],
            exprs,
            filter,
            join_type: self.extra.sjinfo().jointype(),
            factors: self.factors,
            is_rewritten: self.marker.is_some(),
        };
        let template = Template {
            name,
            relation: self.joined,
            target,
            is_parallel_safe: self.may_be_parallel(),
            // The planner replaces the target list after the scan tuple has been described, too late for a PlaceHolderVar.
            can_project: target.exprs().iter().all(|column| column.cast::<Var>().is_some_and(|var| var.varno() > 0)),
            exprs: exprs.lists(),
            filter,
            restrictions: self.extra.restrictlist(),
        };
        let own = JoinSpec { marker: self.marker.map(|(number, _)| number), join_type: label.map(String::from) };
        Candidate { template, work: estimate::work(join, &spec), spec, own }
    }
}
