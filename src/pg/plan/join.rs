//! Offering our nodes for a join.

use pgrx::pg_sys::{
    self, JoinPath, JoinPathExtraData, JoinType as PgJoin, Node, NodeTag, Path, PlannerInfo, RelOptInfo, RestrictInfo,
};
use winnow_engine::{HeadStart, NullRule};

use super::cost::{self, Work};
use super::estimate;
use super::failure::can_fail;
use super::guard;
use super::hazards::{Hazards, hides_field_names, merges_into_view, reads_foreign_table, row_bound_may_change};
use super::join_clauses::JoinClauses;
use super::journal::{self, OfferedJoin};
use super::marker::{self, Origin, marker_of};
use super::path::{Candidate, Inputs, retain_paths, total_costs};
use super::{scan_tuple, session};
use crate::pg::equality::Method;
use crate::pg::node::{Pg, is_empty, is_member, is_subset, items, list_of, members};
use crate::pg::operator::{self, INNER, JoinType, OUTER, Proposal, Reason, Rewrite, require};
use crate::pg::spec::{Exprs, KeySpec, NodeSpec, ReadAhead};
use crate::pg::sys;
use crate::pg::{compat, registry, settings};

/// The factor by which a row estimate must be too low for that to matter.
const GROSS_ERROR: f64 = 10.0;
/// A head start is for a LIMIT that fits one batch. In case it fails, it searches only this share of the subquery.
const MOST_HEAD_START_ROWS: f64 = 1024.0;
const HEAD_START_SHARE: f64 = 1.0 / 16.0;

struct Site {
    root: Pg<PlannerInfo>,
    joined: Pg<RelOptInfo>,
    sides: [Pg<RelOptInfo>; 2],
    extra: Pg<JoinPathExtraData>,
    /// The planner leaves those in `extra` unset unless its own joins stop at a row's first match.
    factors: Option<pg_sys::SemiAntiJoinFactors>,
    join_type: JoinType,
    marker: Option<(usize, Origin)>,
}

pub fn add_paths(
    root: Pg<PlannerInfo>,
    joined: Pg<RelOptInfo>,
    sides: [Pg<RelOptInfo>; 2],
    called_as: PgJoin::Type,
    extra: Pg<JoinPathExtraData>,
) {
    let Some(site) = Site::new(root, joined, sides, called_as, extra) else { return };
    let costs = site.offer();
    if let (Err(reason), Some((number, origin))) = (costs, site.marker) {
        marker::refuse(number);
        journal::note(origin.subject, reason);
    }
    let subquery = site.marker.map(|(_, origin)| origin.subject);
    let join = || Some(OfferedJoin { join_type: site.join_type, inner: members(site.sides[INNER].relids), subquery });
    journal::note_offer(root, joined, join, costs);
}

impl Site {
    fn new(
        root: Pg<PlannerInfo>,
        joined: Pg<RelOptInfo>,
        mut sides: [Pg<RelOptInfo>; 2],
        called_as: PgJoin::Type,
        extra: Pg<JoinPathExtraData>,
    ) -> Option<Self> {
        let conditions = items::<RestrictInfo>(extra.restrictlist);
        let (special, marker) =
            (Pg::of(extra.sjinfo), conditions.filter(|condition| !condition.is_pushed_down).find_map(marker_of));
        let join_type = match (special.jointype, called_as) {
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
        let mut has_factors = matches!(called_as, PgJoin::JOIN_SEMI | PgJoin::JOIN_ANTI) || extra.inner_unique;
        if matches!(join_type, JoinType::Semi | JoinType::Anti | JoinType::Mark) && called_as != special.jointype {
            // The planner is trying another way to run a join that we have seen. That
            // matters only if the paths it has just added must not stand.
            if compat::is_reversed(called_as) {
                sides.reverse();
                has_factors = false;
            }
            let is_legal = is_subset(special.min_lefthand, sides[OUTER].relids)
                && is_subset(special.min_righthand, sides[INNER].relids);
            if !is_legal || !(settings::is_forced() || marker.is_some()) {
                return None;
            }
        }
        Some(Self { root, joined, sides, extra, factors: has_factors.then(|| extra.semifactors), join_type, marker })
    }

    /// Returns the least cost of our serial and of our partial paths.
    fn offer(&self) -> Result<[f64; 2], Reason> {
        let Self { root, joined, extra, .. } = *self;
        let is_gated = items::<RestrictInfo>(extra.restrictlist).any(|condition| condition.pseudoconstant);
        require(compat::GATES_CUSTOM_JOINS || !is_gated, Reason::Gated)?;
        require(is_empty(joined.lateral_relids), Reason::Lateral)?;
        require(joined.fdwroutine.is_null() || self.marker.is_some(), Reason::Foreign)?;
        // SAFETY: this only compares sets.
        let has_target = unsafe { sys::bms_overlap(root.all_result_relids, joined.relids) };
        require(!(has_target && session::with(|session| session.has_foreign_write)), Reason::ForeignWrite)?;
        let must_win = settings::is_forced() || self.marker.is_some();
        let [outer, inner] = self.sides.map(|side| {
            Pg::maybe(side.cheapest_total_path).filter(|path| path.param_info.is_null()).ok_or(Reason::Lateral)
        });
        let (outer, inner, mut costs) = (outer?, inner?, [f64::INFINITY; 2]);
        let cannot_win = !must_win && self.is_cheap_already([outer, inner]);
        if cannot_win && !journal::is_kept() {
            return Ok(costs);
        }
        let hazards = Hazards::of(root);
        require(!hazards.has_side_effects, Reason::SideEffects)?;
        require(
            !self.sides.iter().any(|side| hides_field_names(root, Pg::of(side.reltarget).exprs)),
            Reason::RecordField,
        )?;
        require(!merges_into_view(Pg::of(root.parse)), Reason::MergeIntoView)?;
        let clauses = JoinClauses::sort(root, joined, self.sides, self.join_type, extra.restrictlist);
        let shape = self.shape(&clauses, hazards);
        let proposals = Reason::first_offer(registry::operators().map(|operator| operator.plan_join(&shape)));
        let is_unhashable = |reason| reason == Reason::NoEquality && clauses.has_unhashable_equality;
        let proposals = proposals.map_err(|reason| if is_unhashable(reason) { Reason::Unhashable } else { reason })?;
        if let Some((number, origin)) = self.marker {
            require(!self.differs_from_stock(origin, &shape, &clauses), Reason::CouldFail)?;
            let may_vary = origin.runs_twice && Pg::maybe(self.sides[INNER].subroot).is_some_and(reads_foreign_table);
            require(!may_vary, Reason::MayVary)?;
            marker::note_offered(root, number, Pg::of(extra.sjinfo), self.sides[INNER].rows);
        }
        if must_win {
            retain_paths(joined, |path| !self.displaces(path));
        }
        let serial = Inputs::serial(vec![outer, inner]);
        let head_start = self.head_start(&shape, &clauses, hazards);
        let parallel = (self.may_be_parallel() && head_start.is_none() && !self.stock_may_beat_workers(&shape))
            .then(|| Inputs::parallel(self.sides.iter().map(|&side| Inputs::parallel_path(side))))
            .flatten();
        for proposal in proposals {
            let mut candidate = self.candidate(proposal, &clauses, hazards);
            candidate.spec.head_start = head_start;
            require(must_win || !self.misleads_later_joins(&candidate.work), Reason::Underestimated)?;
            let (serial_path, partial_path) = candidate.paths(&serial, parallel.as_ref());
            let offered = total_costs(serial_path, partial_path);
            costs = [0, 1].map(|form| costs[form].min(offered[form]));
            if !cannot_win {
                // SAFETY: the paths are complete, and the planner takes them over.
                unsafe {
                    sys::add_path(joined.raw(), scan_tuple::shield_row_identities(root, serial_path).raw());
                    partial_path.into_iter().for_each(|path| sys::add_partial_path(joined.raw(), path.raw()));
                }
            }
        }
        Ok(costs)
    }

    fn may_be_parallel(&self) -> bool {
        self.joined.consider_parallel && !row_bound_may_change(self.root)
    }

    /// Whether a rewritten test could raise an error that stock's would not. Views are open to us only now.
    fn differs_from_stock(&self, origin: Origin, shape: &operator::Join, clauses: &JoinClauses) -> bool {
        let inner = self.sides[INNER];
        // Stock drops a test that nothing reads, and does not even check its privileges.
        let is_unread = self.join_type == JoinType::Mark && !shape.returns_inner_columns && clauses.filter.is_empty();
        let subquery = Pg::maybe(inner.subroot).map_or(std::ptr::null_mut(), |level| level.parse.cast());
        let mut evaluated = clauses
            .keys
            .iter()
            .flat_map(|key| key.exprs)
            .chain(clauses.residual.iter().copied())
            .map(Pg::raw)
            .chain([subquery]);
        is_unread
            || (origin.is_conditional && evaluated.any(can_fail))
            || (origin.may_be_hashed_filter
                && guard::stock_would_hash(inner)
                && guard::protects_a_condition(self.root, Pg::of(self.extra.sjinfo)))
    }

    /// The planner loops over rows that it takes to be few. Making such a join cheap would draw it to do this one first.
    fn misleads_later_joins(&self, work: &Work) -> bool {
        work.least_rows > GROSS_ERROR * self.joined.rows && !is_subset(self.root.all_baserels, self.joined.relids)
    }

    /// Stock's loop stops at each outer row's first match. If the rows are few and their matches come early,
    /// it is done before a worker could start. Only the serial reverse node is as quick.
    fn stock_may_beat_workers(&self, shape: &operator::Join) -> bool {
        let stock_loops = || match self.marker {
            Some(_) => !guard::stock_would_hash(self.sides[INNER]),
            None => items::<Path>(self.joined.pathlist)
                .any(|path| path.param_info.is_null() && path.tag() == NodeTag::T_NestPath),
        };
        matches!(self.join_type, JoinType::Semi | JoinType::Anti | JoinType::Mark)
            && !settings::is_forced()
            && cost::shortest_loop_beats_workers(self.sides[OUTER].rows, self.root.limit_tuples)
            && shape.can_hash_outer()
            && stock_loops()
    }

    /// For a first page, where stock would loop over the subquery and could be done before we had hashed either side.
    fn head_start(&self, shape: &operator::Join, clauses: &JoinClauses, hazards: Hazards) -> Option<HeadStart> {
        let (limit, [outer, inner]) = (self.root.limit_tuples, self.sides);
        let is_first_page = hazards.read_ahead == ReadAhead::Modestly
            && !hazards.is_rerun
            && (1.0..=MOST_HEAD_START_ROWS.min(outer.rows / 2.0)).contains(&limit);
        let has_plain_keys =
            !shape.has_residual && clauses.keys.iter().all(|key| key.equality.method != Method::Hashed);
        // If it fails, the first outer rows are made again.
        let [outer_path, inner_path] = self.sides.map(|side| Pg::of(side.cheapest_total_path));
        let first_rows_cost = outer_path.startup_cost + outer_path.total_cost * limit / outer.rows;
        (self.marker?.1.allows_head_start
            && is_first_page
            && first_rows_cost < inner_path.total_cost
            && has_plain_keys
            && !reads_foreign_table(self.root)
            && shape.can_hash_outer()
            && !guard::stock_would_hash(inner))
        .then(|| HeadStart { rows: limit as usize, searched_rows: (inner.rows * HEAD_START_SHARE) as usize })
    }

    /// Spares small and indexed joins the work of costing our nodes.
    fn is_cheap_already(&self, inputs: [Pg<Path>; 2]) -> bool {
        let best = items::<Path>(self.joined.pathlist).find(|path| path.param_info.is_null());
        let workers = self
            .sides
            .iter()
            .flat_map(|side| items::<Path>(side.partial_pathlist))
            .map(|path| path.parallel_workers)
            .max();
        let least = cost::least(inputs, workers.unwrap_or(0));
        best.is_some_and(|best| best.total_cost < least && compat::disabled_nodes(best) == 0)
    }

    /// Whether a path must make way for ours, whatever it costs.
    fn displaces(&self, path: Pg<Path>) -> bool {
        if !matches!(path.tag(), NodeTag::T_NestPath | NodeTag::T_MergePath | NodeTag::T_HashPath) {
            return false;
        }
        let join = path.view::<JoinPath>();
        let [outer, inner] = [join.outerjoinpath, join.innerjoinpath].map(Pg::of);
        let is_this_join = [outer, inner].iter().any(|side| side.parent == self.sides[INNER].raw());
        // A loop over the whole subquery is one bad estimate away from the quadratic plan that we are here to avoid.
        let is_blind_loop = path.tag() == NodeTag::T_NestPath && inner.param_info.is_null();
        settings::is_forced() || (is_this_join && (is_blind_loop || self.join_type == JoinType::Mark))
    }

    fn shape(&self, clauses: &JoinClauses, hazards: Hazards) -> operator::Join {
        let is_inner = |column: Pg<Node>| match column.cast::<pg_sys::Var>() {
            Some(var) if var.varno == pg_sys::ROWID_VAR => {
                is_member(Pg::of(self.root.parse).resultRelation as u32, self.sides[INNER].relids)
            }
            // SAFETY: these only walk an expression and compare sets.
            _ => unsafe { sys::bms_overlap(sys::pull_varnos(self.root.raw(), column.raw()), self.sides[INNER].relids) },
        };
        let returns_inner_columns = items(Pg::of(self.joined.reltarget).exprs).any(is_inner);
        operator::Join {
            join_type: self.join_type,
            is_rewritten: self.marker.is_some(),
            keys: clauses.keys.len(),
            null_aware_keys: clauses.keys.iter().filter(|key| key.nulls == NullRule::MatchesAnything).count(),
            has_residual: !clauses.residual.is_empty(),
            returns_inner_columns,
            inner_is_unique: self.extra.inner_unique,
            outer_keys_can_fail: clauses.keys.iter().any(|key| can_fail(key.exprs[OUTER].raw())),
            must_stream_outer: hazards.read_ahead == ReadAhead::Never,
            must_keep_inner: self.marker.is_some()
                && hazards.is_rerun
                && guard::stock_would_hash(self.sides[INNER])
                && settings::SEMI_DIRECTION.get() != settings::Direction::Reverse,
        }
    }

    fn candidate(&self, proposal: Proposal, clauses: &JoinClauses, hazards: Hazards) -> Candidate {
        let (build, probe) = (proposal.build_input, 1 - proposal.build_input);
        let key_exprs = |side: usize| list_of(clauses.keys.iter().map(|key| key.exprs[side].raw()));
        let list = |clauses: &[Pg<Node>]| list_of(clauses.iter().map(|clause| clause.raw()));
        let exprs = Exprs { keys: [key_exprs(build), key_exprs(probe)], residual: list(&clauses.residual) };
        let keys = clauses.keys.iter().map(|key| KeySpec {
            equality: key.equality,
            nulls: key.nulls,
            build_is_left: key.outer_is_left == (build == OUTER),
        });
        let spec = NodeSpec {
            kind: proposal.kind,
            keys: keys.collect(),
            build_child: build,
            smaller_child: None,
            partial: Vec::new(),
            read_ahead: if proposal.kind.emits_while_probing() { hazards.read_ahead } else { ReadAhead::Freely },
            head_start: None,
            marker: self.marker.map(|(number, _)| number),
            label: proposal.label.map(String::from),
        };
        let filter = list(&clauses.filter);
        let sides = [self.sides[build], self.sides[probe]];
        let work: Work =
            estimate::join(self.root, &spec, sides, exprs, filter, Pg::of(self.extra.sjinfo).jointype, self.factors);
        Candidate {
            name: proposal.name,
            relation: self.joined,
            target: Pg::of(self.joined.reltarget),
            is_parallel_safe: self.may_be_parallel(),
            spec,
            exprs,
            filter,
            restrictions: self.extra.restrictlist,
            work,
        }
    }
}
