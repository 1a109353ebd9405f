//! The nodes and SubPlans of a finished plan, each with how much of it the plan above is going to ask for.

use std::cell::OnceCell;

use pgrx::pg_sys::{
    self, Agg, AggStrategy, BoolExpr, CteScan, NestLoop, NodeTag, Plan, PlannedStmt, RecursiveUnion, SetOp,
    SetOpStrategy, SubLinkType, SubPlan,
};
use serde::{Deserialize, Serialize};

use super::effects::has_side_effects;
use super::plans::{exprs_of, stops_at_first_match, subplans_in};
use super::{order, stability, tree};
use crate::pg::{Pg, Slot, globals};

/// The planner takes a filter with a subquery to pass every other row.
const SUBLINK_SELECTIVITY: f64 = 0.5;
/// A LIMIT that keeps this share of the rows is as good as none.
const MIN_WHOLE_SHARE: f64 = 0.5;

/// Our nodes take more stack than stock's.
const MAX_DEPTH: usize = 32;

/// What is known of the statement beside its plan.
#[derive(Clone, Copy)]
pub struct Caller {
    pub is_read_whole: bool,
    /// It may go backward over a scan, or ask for the scan's current row.
    pub is_cursor: bool,
    /// The statement may ask for an order.
    pub is_ordered: bool,
    /// The values of its parameters, if they are known.
    pub params: pg_sys::ParamListInfo,
    /// See `hooks::foreign_write`.
    pub has_foreign_write: fn(Pg<PlannedStmt>) -> bool,
}

/// When the plan above may stop reading a node, whatever the estimates say.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Stop {
    Never,
    /// After its first row, if the other side of a join is empty.
    IfEmpty,
    Early,
}

#[derive(Clone, Copy)]
pub struct Demand {
    pub stop: Stop,
    /// Nothing above is likely to stop before the last row.
    pub is_whole: bool,
    pub is_rerun: bool,
    /// The rows that are expected to be read over all runs, as a multiple of the node's estimate.
    pub scale: f64,
}

#[derive(Clone)]
pub struct Site<'a> {
    pub place: Slot<'a>,
    pub plan: Pg<'a, Plan>,
    /// The index of its parent's site. The top of a subplan has none.
    pub parent: Option<usize>,
    /// The parameters that the loops around it set.
    pub loop_params: Vec<i32>,
    pub demand: Demand,
    /// It is another extension's node, or below one, which may read it. Only the subqueries that it calls can be served.
    /// Below a ModifyTable, `hooks::foreign_write` governs.
    pub is_fixed: bool,
}

impl Site<'_> {
    /// Whether it runs again with other values, for each row or step of a loop around it.
    pub fn varies(&self) -> bool {
        self.loop_params.iter().any(|&param| self.plan.extParam().contains(param))
    }
}

#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub subplan: Pg<'a, SubPlan>,
    /// The index of the site that evaluates it.
    pub site: usize,
    /// How often it is expected to run.
    pub times: f64,
    /// If it is one of the site's quals, perhaps under NOT: the qual's position, and the value that lets a row pass.
    pub filter: Option<(usize, bool)>,
}

impl Call<'_> {
    /// Whether it filters as `x NOT IN (...)` does. The hashed form of NOT EXISTS looks alike, but ignores NULLs.
    pub fn is_not_in(self) -> bool {
        match (self.subplan.subLinkType(), self.filter) {
            (SubLinkType::ANY_SUBLINK, Some((_, false))) => !self.subplan.unknownEqFalse(),
            (kind, filter) => kind == SubLinkType::ALL_SUBLINK && matches!(filter, Some((_, true))),
        }
    }
}

pub struct Sites<'a> {
    pub statement: Pg<'a, PlannedStmt>,
    top: Pg<'a, Plan>,
    caller: Caller,
    pub nodes: Vec<Site<'a>>,
    /// By plan. A partitioned table has a copy of a SubPlan in each partition's scan.
    calls: Vec<Call<'a>>,
    /// The places of the subplans that have no site yet.
    unseen: Vec<Option<Slot<'a>>>,
    /// The WITH queries among those whose owner has been met. Each waits for the scans that read it.
    ctes: Vec<(i32, Site<'a>)>,
    changes_settings: OnceCell<bool>,
}

impl<'a> Sites<'a> {
    pub fn of(statement: Pg<'a, PlannedStmt>, caller: Caller) -> Self {
        let unseen = statement.subplans().slots().map(Some).collect();
        let mut this = Self {
            statement,
            top: statement.planTree(),
            caller,
            nodes: Vec::with_capacity(tree::USUAL_NODES),
            calls: Vec::new(),
            unseen,
            ctes: Vec::new(),
            changes_settings: OnceCell::new(),
        };
        let stop = if caller.is_read_whole { Stop::Never } else { Stop::Early };
        let demand = Demand { stop, is_whole: caller.is_read_whole, is_rerun: false, scale: 1.0 };
        this.add(statement.top_slot(), None, Vec::new(), demand);
        let mut index = 0;
        while let Some(Site { plan, loop_params, demand, .. }) = this.site_at(index) {
            let trees = if this.unseen.is_empty() { Vec::new() } else { exprs_of(plan).0 };
            let first = this.calls.len();
            this.calls
                .extend(trees.into_iter().flat_map(subplans_in).map(|subplan| call(subplan, index, plan, demand)));
            let called: Vec<_> = this.calls[first..].iter().map(|call| (call.subplan, call.times)).collect();
            for (subplan, times) in called.into_iter().chain(plan.initPlan().iter().map(|subplan| (subplan, 1.0))) {
                let Some(place) = this.unseen[subplan.plan_id() as usize - 1].take() else { continue };
                let is_whole = match subplan.subLinkType() {
                    SubLinkType::CTE_SUBLINK => below(plan, false, demand).is_whole,
                    kind => kind != SubLinkType::EXISTS_SUBLINK,
                };
                let is_rerun = place.get().and_then(Pg::as_plan).is_some_and(|top| !top.extParam().is_empty());
                let stop = match subplan.subLinkType() {
                    SubLinkType::EXPR_SUBLINK | SubLinkType::ARRAY_SUBLINK => Stop::Never,
                    _ if subplan.useHashTable() => Stop::Never,
                    _ => Stop::Early,
                };
                let own = Demand { stop, is_whole, is_rerun, scale: if is_rerun { times } else { 1.0 } };
                let loop_params = [&loop_params[..], &subplan.parParam()].concat();
                match place.get().and_then(Pg::as_plan).filter(|_| subplan.subLinkType() == SubLinkType::CTE_SUBLINK) {
                    Some(plan) => this.ctes.push((
                        subplan.plan_id(),
                        Site { place, plan, parent: None, loop_params, demand: own, is_fixed: false },
                    )),
                    None => this.add(place, None, loop_params, own),
                }
            }
            for (position, child) in tree::child_slots(plan).into_iter().enumerate() {
                if child.get().is_none() {
                    continue;
                }
                let mut loop_params = loop_params.clone();
                if position == 1 {
                    if let Some(join) = plan.cast::<NestLoop>() {
                        loop_params.extend(join.nestParams().iter().map(|param| param.paramno()));
                    }
                    loop_params.extend(plan.cast::<RecursiveUnion>().map(|union| union.wtParam()));
                }
                this.add(child, Some(index), loop_params, below(plan, position == 1, demand));
            }
            index += 1;
        }
        this.calls.sort_by_key(|call| call.subplan.plan_id());
        this
    }

    /// Once the other sites are done, adds the last WITH query. That is read as far as the least eager of its scans reads.
    fn site_at(&mut self, index: usize) -> Option<Site<'a>> {
        while index == self.nodes.len() {
            let last = (0..self.ctes.len()).max_by_key(|&position| self.ctes[position].0)?;
            let (id, Site { place, loop_params, demand, .. }) = self.ctes.swap_remove(last);
            let scans =
                self.nodes.iter().filter(|site| site.plan.cast::<CteScan>().is_some_and(|scan| scan.ctePlanId() == id));
            let stop = scans.map(|scan| scan.demand.stop).max().unwrap_or(Stop::Early);
            self.add(place, None, loop_params, Demand { stop, ..demand });
        }
        Some(self.nodes[index].clone())
    }

    fn add(&mut self, place: Slot<'a>, parent: Option<usize>, loop_params: Vec<i32>, demand: Demand) {
        let Some(plan) = place.get().and_then(Pg::as_plan) else { return };
        let is_read = |above: &Site| above.is_fixed && above.plan.tag() != NodeTag::T_ModifyTable;
        let is_fixed = tree::is_foreign(plan) || parent.is_some_and(|parent| is_read(&self.nodes[parent]));
        self.nodes.push(Site { place, plan, parent, loop_params, demand, is_fixed });
    }

    /// The sites whose nodes may be changed or replaced.
    pub fn editable(&self) -> impl DoubleEndedIterator<Item = &Site<'a>> {
        self.nodes.iter().filter(|site| !site.is_fixed)
    }

    /// The sites after some edits.
    pub fn again(&self) -> Self {
        Self::of(self.statement, self.caller)
    }

    pub fn is_cursor(&self) -> bool {
        self.caller.is_cursor
    }

    pub fn has_foreign_write(&self) -> bool {
        (self.caller.has_foreign_write)(self.statement)
    }

    /// Whether the plan gives the same rows for the same parameters, as far as settings go.
    pub fn is_stable(&self, plan: Pg<'a, Plan>) -> bool {
        !*self.changes_settings.get_or_init(|| stability::changes_settings(self.statement))
            || !stability::reads_settings(self.statement, plan)
    }

    /// Whether the site is shallow enough for one more of our nodes.
    pub fn has_stack_for(&self, site: &Site<'a>) -> bool {
        self.upward(site).count() + self.statement.subplans().len() <= MAX_DEPTH
    }

    /// Whether anything above the site could rely on the order of its rows.
    pub fn heeds_order(&self, site: &Site<'a>) -> bool {
        use NodeTag::*;
        let verdict = self.upward(site).skip(1).find_map(|above| match above.plan.tag() {
            // As in `SELECT nextval('s'), * FROM (... ORDER BY id) rows`.
            _ if exprs_of(above.plan).0.into_iter().any(has_side_effects) => Some(true),
            T_Gather if above.plan.to::<pg_sys::Gather>().single_copy() => None,
            T_Sort | T_Hash | T_Gather => Some(false),
            T_CustomScan if tree::is_grouping(above.plan) => Some(false),
            T_Agg => Some(order::heeds_order(above.plan.to())),
            T_NestLoop | T_HashJoin | T_CustomScan | T_Append | T_SubqueryScan | T_Material | T_Result
            | T_ModifyTable => None,
            _ => Some(true),
        });
        verdict.unwrap_or_else(|| match self.is_in_main_plan(site) {
            true => self.caller.is_ordered,
            false => {
                let top = self.upward(site).last().map(|top| top.plan);
                !self.subplans().any(|(plan, calls)| Some(plan) == top && calls[0].subplan.useHashTable())
            }
        })
    }

    /// The site, and those above it in the same plan.
    pub fn upward<'s>(&'s self, site: &'s Site<'a>) -> impl Iterator<Item = &'s Site<'a>> {
        std::iter::successors(Some(site), |site| Some(&self.nodes[site.parent?]))
    }

    /// The executor begins subplans in the order of their numbers, so only the main plan can have a new InitPlan.
    pub fn is_in_main_plan(&self, site: &Site<'a>) -> bool {
        self.upward(site).any(|site| site.plan == self.top)
    }

    /// The parameters of the `ARRAY(subquery)`s that run only once, with their plans.
    pub fn fixed_arrays(&self) -> Vec<(i32, Pg<'a, Plan>)> {
        if self.statement.subplans().is_empty() {
            return Vec::new();
        }
        let init_plans = self.nodes.iter().flat_map(|site| site.plan.initPlan().iter());
        let arrays = init_plans.filter(|subplan| subplan.subLinkType() == SubLinkType::ARRAY_SUBLINK);
        let plans = arrays.filter_map(|subplan| {
            Some((subplan.setParam()[0], self.statement.subplans().numbered(subplan.plan_id())?))
        });
        plans.filter(|(_, plan)| plan.extParam().is_empty()).collect()
    }

    /// Each subplan that an expression calls, with those calls.
    pub fn subplans(&self) -> impl Iterator<Item = (Pg<'a, Plan>, &[Call<'a>])> {
        let groups = self.calls.chunk_by(|a, b| a.subplan.plan_id() == b.subplan.plan_id());
        groups.filter_map(|calls| Some((self.statement.subplans().numbered(calls[0].subplan.plan_id())?, calls)))
    }
}

fn call<'a>(subplan: Pg<'a, SubPlan>, site: usize, plan: Pg<'a, Plan>, demand: Demand) -> Call<'a> {
    let filter = plan.qual().iter().enumerate().find_map(|(position, qual)| {
        let negated = qual.cast::<BoolExpr>().filter(|not| not.boolop() == pg_sys::BoolExprType::NOT_EXPR);
        (negated.and_then(|not| not.args().first()).unwrap_or(qual) == subplan.node())
            .then_some((position, negated.is_none()))
    });
    // Later quals reject an unknown share of what it sees.
    let is_early = plan.qual().iter().rev().skip(1).any(|qual| subplans_in(qual).contains(&subplan));
    let input = tree::grouped_input(plan).or(plan.lefttree());
    let rows = match is_early {
        true => (plan.total_cost() - plan.startup_cost()) / globals::cpu_tuple_cost(),
        // An aggregate's arguments and a join's conditions are evaluated for the rows that come in.
        false => (plan.plan_rows() / SUBLINK_SELECTIVITY).max(input.map_or(0.0, |input| input.plan_rows())),
    };
    Call { subplan, site, times: rows * demand.scale, filter }
}

fn below(plan: Pg<Plan>, is_inner: bool, demand: Demand) -> Demand {
    use NodeTag::*;
    let outer_rows = plan.lefttree().map_or(1.0, |outer| outer.plan_rows().max(1.0));
    let drained = Demand { stop: Stop::Never, is_whole: true, scale: demand.scale.max(1.0), ..demand };
    match plan.tag() {
        T_Limit => {
            let share = plan.plan_rows() / outer_rows;
            let is_whole = demand.is_whole && share >= MIN_WHOLE_SHARE;
            Demand { stop: Stop::Early, is_whole, scale: demand.scale * share, ..demand }
        }
        T_Sort | T_Hash | T_ModifyTable => drained,
        T_Agg if plan.to::<Agg>().aggstrategy() != AggStrategy::AGG_SORTED => drained,
        T_CustomScan if tree::is_grouping(plan) => drained,
        T_NestLoop | T_RecursiveUnion if is_inner => {
            let stop = if plan.cast().is_some_and(stops_at_first_match) { Stop::Early } else { demand.stop };
            Demand { stop, is_rerun: true, scale: demand.scale * outer_rows, ..demand }
        }
        T_MergeJoin | T_WindowAgg => Demand { stop: Stop::Early, ..demand },
        T_SetOp if plan.to::<SetOp>().strategy() == SetOpStrategy::SETOP_SORTED => {
            Demand { stop: Stop::Early, ..demand }
        }
        T_CustomScan if tree::is_key_scan(plan) => demand,
        T_CustomScan if tree::is_foreign(plan) => Demand { stop: Stop::Early, ..demand },
        T_HashJoin | T_CustomScan | T_SetOp => Demand { stop: demand.stop.max(Stop::IfEmpty), ..demand },
        _ => demand,
    }
}
