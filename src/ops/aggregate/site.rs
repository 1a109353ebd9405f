//! What GROUP BY and DISTINCT have in common: when stock's plan stays, and which input our node gets.
//!
//! Stock's plan stays if it is cheap; if it runs for each row of another; if it returns its first groups at once and no
//! more may be wanted; if it would not have met a group that can raise an error; and if it does not group in one place.

use std::ffi::CStr;

use pgrx::pg_sys::JoinType::{JOIN_ANTI, JOIN_SEMI};
use pgrx::pg_sys::{
    AggPath, AggSplit, CustomPath, Node, NodeTag, Path, PathTarget, PlannerInfo, ProjectionPath, RelOptInfo,
    RelOptKind, SortGroupClause,
};

use crate::analysis::effects::has_side_effects;
use crate::analysis::estimates::distinct_values;
use crate::analysis::failure::constant_count;
use crate::analysis::hazards::{self, Hazards, hides_field_names, row_bound_may_change};
use crate::analysis::{Reason, journal, require, require_on, traps, tree};
use crate::grouping::{Candidate, Key, Spec, is_worth_a_node};
use crate::node::path::{Offers, Template, node_name};
use crate::node::stock_paths;
use crate::pg::compat::{self, disabled_nodes};
use crate::pg::{List, Pg, Tree, settings, sys};
use crate::rewrite::marker::marker_of;

/// A path starts at once if less than this share of its cost comes before its first row.
const PROMPT_START: f64 = 0.5;

/// Hashed grouping sets beside a grand total have the cost of a prompt start, but read all their unsorted input first.
fn is_prompt(path: Pg<Path>) -> bool {
    let hashes_sets = || {
        path.tag() == NodeTag::T_GroupingSetsPath
            && tree::children_of_path(path).iter().all(|input| input.pathkeys().is_empty())
    };
    path.startup_cost() < PROMPT_START * path.total_cost() && !hashes_sets()
}

#[derive(Clone, Copy)]
pub struct Site<'a> {
    pub root: Pg<'a, PlannerInfo>,
    pub input: Pg<'a, RelOptInfo>,
    pub relation: Pg<'a, RelOptInfo>,
}

/// What the node is to compute.
pub struct Proposal<'a> {
    pub spec: Spec,
    pub target: Pg<'a, PathTarget>,
    /// As a candidate's template has them.
    pub exprs: Vec<List<'a, Node>>,
    pub filter: List<'a, Node>,
    pub is_parallel_safe: bool,
}

impl<'a> Site<'a> {
    /// Every path of the input has these columns.
    pub fn columns(self) -> Pg<'a, PathTarget> {
        self.input.pathlist().first().expect("a planned input").pathtarget()
    }

    /// The position among the input's columns of the expression that a clause names, and that expression.
    pub fn column_of(self, clause: Pg<'a, SortGroupClause>) -> Result<(usize, Pg<'a, Node>), Reason> {
        let expr = sys::get_sortgroupclause_expr(clause, self.root.processed_tlist());
        let is_grouped = self.input.reloptkind() == RelOptKind::RELOPT_UPPER_REL;
        let expr = if is_grouped { expr } else { compat::before_grouping_sets(self.root, expr) };
        let position = self.columns().exprs().iter().position(|column| sys::equal(column, expr));
        Ok((position.ok_or(Reason::Complex)?, expr))
    }

    pub fn keys(self, clauses: List<'a, SortGroupClause>) -> Result<Vec<Key>, Reason> {
        let key = |clause| {
            let (column, expr) = self.column_of(clause)?;
            Ok(Key { column, equality: Key::equality_of(clause, expr).ok_or(Reason::NoGroupKey)? })
        };
        clauses.iter().map(key).collect()
    }

    pub fn offer(
        self,
        (name, kind): (&'static CStr, &str),
        propose: impl FnOnce() -> Result<Proposal<'a>, Reason>,
        offers: &mut Offers<'a>,
    ) {
        let Some(cheapest) = self.relation.pathlist().first() else { return };
        let stock_cost = cheapest.total_cost();
        // The proposal gives the more telling reason, but takes time.
        let costs = require_on(&settings::ENABLE_AGGREGATE)
            .and(require(is_worth_a_node(cheapest) || journal::is_kept(), Reason::Small))
            .and_then(|()| propose())
            .and_then(|proposal| self.try_offer(name, proposal, offers));
        journal::note_grouping(self.root, self.relation, (name, kind), stock_cost, costs);
    }

    fn try_offer(
        self,
        name: &'static CStr,
        proposal: Proposal<'a>,
        offers: &mut Offers<'a>,
    ) -> Result<[f64; 2], Reason> {
        let Self { root, input, relation } = self;
        let Proposal { spec, target, exprs, filter, is_parallel_safe } = proposal;
        let may_stop = hazards::groups_may_go_unread(root);
        let stock = self.stock_path(may_stop);
        require(is_worth_a_node(relation.pathlist().first().expect("a path")), Reason::Small)?;
        require(!self.has_surely_few_rows() || settings::is_forced(), Reason::Small)?;
        require(!hazards::is_correlated(root) || settings::is_forced(), Reason::Correlated)?;
        let stock_input = self.input_of(stock).ok_or(Reason::GroupedElsewhere)?;
        let (hazards, outputs) = (Hazards::of(root), [target.exprs().tree(), filter.tree()]);
        let is_volatile = outputs.into_iter().chain([self.columns().exprs().tree()]).any(has_side_effects);
        require(!hazards.has_side_effects && !is_volatile, Reason::SideEffects)?;
        require(!hides_field_names(root, self.columns().exprs()), Reason::RecordField)?;
        require(!tree::is_too_deep(root, &[stock_input]), Reason::TooDeep)?;

        // A sorted plan computes only the groups that are read.
        let is_input = |expr| self.columns().exprs().iter().any(|column| sys::equal(column, expr));
        let has_trap = target.exprs().iter().chain(filter.iter()).any(|expr| traps::is_in(expr) && !is_input(expr));
        let avoids_trap =
            |path| (has_trap || (is_prompt(path) && hazards.has_trap)) && self.may_win_sorted(path, stock);
        require(!(hazards::groups_may_be_cut(root) && relation.pathlist().iter().any(avoids_trap)), Reason::CouldFail)?;
        require(!(may_stop && is_prompt(stock) && !spec.is_plain), Reason::FirstGroups)?;

        let cheapest_input = input.cheapest_total_path().expect("a planned input");
        let groups_of = |set: &Vec<usize>| {
            let keys = set.iter().filter_map(|&key| self.columns().exprs().get(spec.keys[key].column));
            distinct_values(root, keys.collect(), cheapest_input.rows())
        };
        let candidate = Candidate {
            root,
            groups: spec.sets().iter().map(groups_of).sum(),
            template: Template {
                name,
                relation,
                target,
                is_parallel_safe: is_parallel_safe && relation.consider_parallel() && !row_bound_may_change(root),
                can_project: false,
                exprs,
                filter,
                restrictions: List::NIL,
            },
            // A set-returning function is evaluated above the grouping.
            feeds_window: !root.window_pathkeys().is_empty() && !spec.is_plain && !root.parse().hasTargetSRFs(),
            spec,
            stock,
        };
        let child = |is_partial: bool| match is_partial {
            true if stock_input.parallel_workers() == 0 && hazards::reads_fallible_init_plan(root) => None,
            // The order of the joins decides which rows a trap sees.
            _ if hazards.has_trap && input.reloptkind() != RelOptKind::RELOPT_BASEREL => {
                Some(stock_input).filter(|path| (path.parallel_workers() > 0) == is_partial)
            }
            true => input.partial_pathlist().first(),
            false => Some(cheapest_input),
        };
        Ok(candidate.offer(child, |path| path, offers))
    }

    /// Whether the sizes of its tables and the LIMITs of its subqueries show that, whatever a subquery costs. A test of a subquery adds no rows.
    fn has_surely_few_rows(self) -> bool {
        const MAX_ROWS: f64 = 256.0;
        let is_tested = |table: &Pg<RelOptInfo>| {
            let mut joins =
                self.root.join_info_list().iter().filter(|join| table.relids().is_subset(join.syn_righthand()));
            joins.any(|join| {
                matches!(join.jointype(), JOIN_SEMI | JOIN_ANTI)
                    || table.joininfo().iter().any(|it| marker_of(it).is_some())
            })
        };
        let tables = self.input.relids().members().into_iter().filter_map(|index| self.root.base_relation(index));
        let size = |table: Pg<RelOptInfo>| match table.subroot() {
            // `FETCH FIRST ... WITH TIES` can give more rows, but seldom many.
            Some(level) => constant_count(level.parse().limitCount()).map_or(f64::INFINITY, |count| count as f64),
            None if table.pages() > 0 => table.tuples(),
            None => f64::INFINITY,
        };
        let sizes = tables.filter(|table| !is_tested(table)).map(size);
        sizes.reduce(|a, b| a * b).is_some_and(|rows| rows <= MAX_ROWS)
    }

    /// Whether the path gives its rows in an order that spares the statement's own sort some work, or no order is asked for.
    fn is_in_wanted_order(self, path: Pg<Path>) -> bool {
        path.pathkeys().first().is_some_and(|own| self.root.sort_pathkeys().first().is_none_or(|wanted| wanted == own))
    }

    /// Whether stock could choose the path for its order, over sorting the groups of its best one.
    fn may_win_sorted(self, path: Pg<'a, Path>, best: Pg<'a, Path>) -> bool {
        self.is_in_wanted_order(path)
            && path.startup_cost() <= stock_paths::sort(self.root, best, path.pathkeys()).total_cost()
    }

    /// The path that stock is going to choose, as far as that can be told here.
    fn stock_path(self, may_stop: bool) -> Pg<'a, Path> {
        let cost = |path: &Pg<Path>| {
            let share = match self.root.tuple_fraction() {
                fraction if fraction <= 0.0 || !may_stop || !self.is_in_wanted_order(*path) => 1.0,
                fraction if fraction < 1.0 => fraction,
                rows => (rows / path.rows()).min(1.0),
            };
            path.startup_cost() + share * (path.total_cost() - path.startup_cost())
        };
        self.relation
            .pathlist()
            .iter()
            .min_by(|a, b| disabled_nodes(*a).cmp(&disabled_nodes(*b)).then(cost(a).total_cmp(&cost(b))))
            .expect("a path")
    }

    /// The input's path below one of stock's. `None` if that is no plain grouping: a whole one for each partition, one on a
    /// foreign server, an index lookup for a min or max, or the first row where all keys are constant.
    fn input_of(self, stock: Pg<'a, Path>) -> Option<Pg<'a, Path>> {
        use NodeTag::*;
        let (mut path, mut is_partial) = (stock, false);
        loop {
            let is_step = matches!(path.tag(), T_SortPath | T_IncrementalSortPath | T_GatherPath | T_GatherMergePath);
            if is_partial
                && matches!(path.tag(), T_AppendPath | T_MergeAppendPath | T_CustomPath)
                && self.groups_parts(path)
            {
                let is_table = self.input.reloptkind() == RelOptKind::RELOPT_BASEREL;
                let is_plain = || !self.paths_under(path).any(|part| self.groups_itself(part));
                return self.input.cheapest_total_path().filter(|_| is_table && is_plain());
            }
            if path.parent() == self.input && !is_step {
                let scan = path.cast::<ProjectionPath>().map_or(path, |projection| projection.subpath());
                return (!self.is_decoding(scan)).then_some(path);
            }
            if matches!(path.tag(), T_AppendPath | T_CustomPath | T_LimitPath) {
                return None;
            }
            is_partial |=
                path.cast::<AggPath>().is_some_and(|last| last.aggsplit() == AggSplit::AGGSPLIT_FINAL_DESERIAL);
            path = <[_; 1]>::try_from(tree::children_of_path(path)).ok()?[0];
        }
    }

    /// The path, and those below it in this query level.
    fn paths_under(self, top: Pg<'a, Path>) -> impl Iterator<Item = Pg<'a, Path>> {
        let mut pending = vec![top];
        std::iter::from_fn(move || {
            let path = pending.pop()?;
            pending
                .extend(tree::children_of_path(path).into_iter().filter(|_| path.tag() != NodeTag::T_SubqueryScanPath));
            Some(path)
        })
    }

    fn groups_parts(self, append: Pg<'a, Path>) -> bool {
        self.paths_under(append).any(|path| path.is::<AggPath>() || path.tag() == NodeTag::T_ForeignPath)
    }

    fn groups_itself(self, part: Pg<'a, Path>) -> bool {
        part.tag() == NodeTag::T_ForeignPath || self.is_decoding(part)
    }

    /// Whether another extension makes a table's rows of those of other plans, as TimescaleDB does a compressed chunk's.
    /// It may aggregate them without making them, which the cost does not show.
    fn is_decoding(self, path: Pg<'a, Path>) -> bool {
        let is_lone_table = || match path.parent().relids().members()[..] {
            [index] => self.root.parse().rtable().numbered(index).is_some_and(|table| !table.inh()),
            _ => false,
        };
        path.cast::<CustomPath>().is_some_and(|scan| !scan.custom_paths().is_empty())
            && node_name(path).is_none()
            && is_lone_table()
    }
}
