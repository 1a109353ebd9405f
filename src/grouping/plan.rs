//! The paths of a grouping node, its scan tuple, and what EXPLAIN says of its plan.

use pgrx::pg_sys::{self, Aggref, CustomScan, Node, NodeTag, Path, PlannerInfo};

use super::Spec;
use super::cost::{self, Work};
use crate::analysis::estimates::cost_of;
use crate::analysis::{hazards, tree};
use crate::expr::tree::count_unknown;
use crate::node::explain::Printer;
use crate::node::path::{
    Children, Offers, Template, can_do_without_leader, parallel_divisor, prefers_workers, retain_paths,
};
use crate::node::plan::{NewPlan, entries, exprs_of, reference, spec_of};
use crate::node::stock_paths;
use crate::pg::walk::substitute;
use crate::pg::{List, Pg, globals, make, settings, sys};

/// A node that could produce a relation.
pub struct Candidate<'a> {
    pub root: Pg<'a, PlannerInfo>,
    /// Its lists of expressions are the arguments of the calls; the results, which are the calls after those of
    /// GROUPING; and with grouping sets, the keys as the outputs spell them.
    pub template: Template<'a>,
    pub spec: Spec,
    pub groups: f64,
    /// Stock's best path for the relation.
    pub stock: Pg<'a, Path>,
    /// The planner would sort the groups for their window in the leader alone.
    pub feeds_window: bool,
}

/// The planner takes costs within this factor for equal, and then prefers a sorted path.
const FUZZ: f64 = 1.01;

fn sorts_to_group(top: Pg<Path>) -> bool {
    use NodeTag::*;
    match top.tag() {
        T_AggPath | T_GroupPath | T_GroupingSetsPath | T_UpperUniquePath | T_GatherMergePath => {
            tree::children_of_path(top).into_iter().any(|child| child.tag() == T_SortPath || sorts_to_group(child))
        }
        _ => false,
    }
}

impl<'a> Candidate<'a> {
    fn path(&self, child: Pg<'a, Path>, is_partial: bool) -> Pg<'a, Path> {
        let workers = if is_partial { child.parallel_workers() } else { 0 };
        let arguments = self.template.exprs.first().copied().unwrap_or(List::NIL);
        let arguments_by_row = count_unknown(arguments);
        let [arguments, filter] = [arguments, self.template.filter].map(|exprs| cost_of(self.root, exprs));
        let work = Work { groups: self.groups, rows: self.stock.rows(), arguments, filter, arguments_by_row };
        let children = Children { paths: vec![child], partial: vec![is_partial], workers };
        self.template.path(&children, &self.spec, cost::of(&self.spec, &work, child, workers))
    }

    /// Sorting groups that fit in memory is no more work than sorting their rows, and far less where they are fewer
    /// than the planner has guessed. A sorted path stays if it starts sooner, or could leave groups uncomputed.
    fn displace_sorts(&self, serial: Option<Pg<'a, Path>>, partial: Option<Pg<'a, Path>>) {
        if hazards::groups_may_be_cut(self.root) {
            return;
        }
        let fits = |own: Pg<Path>| {
            tree::children_of_path(own).into_iter().all(|child| cost::kept_share(&self.spec, self.groups, child) == 1.0)
        };
        let start = [(serial, 0.0), (partial, globals::parallel_setup_cost())]
            .into_iter()
            .filter_map(|(path, setup)| Some(path.filter(|&own| fits(own))?.startup_cost() + setup))
            .fold(f64::INFINITY, f64::min);
        retain_paths(self.template.relation, |path| !sorts_to_group(path) || path.startup_cost() * FUZZ < start);
    }

    /// Workers claim partitions only while the leader keeps up with their rows. So however many groups there are, they
    /// take no longer than if the leader finished all. That does not hold if the workers had better sort them too, and
    /// says nothing against a plan of stock's that beats our serial one.
    fn gather(&self, partial: Pg<'a, Path>, serial: Option<Pg<'a, Path>>) -> Pg<'a, Path> {
        if self.feeds_window {
            return stock_paths::gather_for_window(self.root, partial, self.stock.rows());
        }
        let gather = stock_paths::gather(self.root, partial, self.stock.rows());
        if self.root.sort_pathkeys().is_empty() && serial.is_some_and(|it| it.total_cost() < self.stock.total_cost()) {
            let finishing =
                (partial.total_cost() - partial.startup_cost()) * parallel_divisor(partial.parallel_workers());
            // SAFETY: any cost is harmless.
            unsafe { set!(gather, total_cost: gather.total_cost().min(gather.startup_cost() + finishing)) };
        }
        gather
    }

    /// Offers a serial path, a partial one and a Gather above that, each under what `finish` adds. `child` gives a
    /// complete or a partial path, which is new if it belongs to the same relation. Returns the costs of the first two.
    pub fn offer(
        &self,
        child: impl Fn(bool) -> Option<Pg<'a, Path>>,
        finish: impl Fn(Pg<'a, Path>) -> Pg<'a, Path>,
        offers: &mut Offers<'a>,
    ) -> [f64; 2] {
        let path = |is_partial: bool| {
            let is_possible = |child: &Pg<Path>| {
                !is_partial
                    || (self.template.is_parallel_safe
                        && child.parallel_safe()
                        && child.parallel_workers() > 0
                        && can_do_without_leader(*child))
            };
            child(is_partial).filter(is_possible).map(|child| finish(self.path(child, is_partial)))
        };
        let (serial, partial) = (path(false), path(true));
        let gather = path(true).map(|partial| self.gather(partial, serial));
        let costs = [serial, gather].map(|path| path.map_or(f64::INFINITY, |path| path.total_cost()));
        let wants_workers = partial
            .is_some_and(|partial| settings::is_forced() || prefers_workers(self.root, partial, costs, self.stock));
        if settings::is_forced() && serial.or(gather).is_some() {
            retain_paths(self.template.relation, |_| false);
        }
        self.displace_sorts(serial, partial);
        serial.filter(|_| !wants_workers).into_iter().chain(gather).for_each(|path| offers.add(path));
        partial.into_iter().for_each(|path| offers.add_partial(path));
        costs
    }
}

/// The call's argument for the rows that pass its FILTER, and NULL for the others.
pub fn argument_of(call: Pg<Aggref>) -> Pg<Node> {
    // SAFETY: this is what the parser makes of `CASE WHEN filter THEN value END`.
    unsafe {
        let value = call.args().first().map_or_else(|| sys::makeBoolConst(true, false), |entry| entry.expr());
        let Some(filter) = call.aggfilter() else { return value };
        let (kind, collation) = (value.result_type(), sys::exprCollation(value));
        let (case, when) = (make::<pg_sys::CaseExpr>(), make::<pg_sys::CaseWhen>());
        set!(when, expr: filter.raw().cast(), result: value.raw().cast(), location: -1);
        set!(case,
            casetype: kind,
            casecollid: collation,
            args: List::from_iter([when]).raw(),
            defresult: sys::makeNullConst(kind, -1, collation).raw().cast(),
            location: -1,
        );
        case.node()
    }
}

/// Gives the node its scan tuple. The results move there, since `set_plan_references` must find them whole.
///
/// From 18 on, an output marks a key as one that a grouping set can make NULL. The scan tuple and the arguments get
/// the same marks, since one column cannot be found under two spellings.
pub fn describe(plan: NewPlan) {
    let (scan, results, spec) = (plan.scan, exprs_of(plan.scan, 1), spec_of::<Spec>(plan.scan));
    let child = scan.custom_plans().first().expect("a grouping has a child");
    let mut columns = Vec::from_iter(child.targetlist().iter().map(|entry| entry.expr().deep_copy()));
    let keys = spec.keys.iter().zip(exprs_of(scan, 2).iter());
    let marked = Vec::from_iter(keys.map(|(key, spelt)| (std::mem::replace(&mut columns[key.column], spelt), spelt)));
    // SAFETY: the trees are the node's own copies.
    unsafe {
        let mark = |node| marked.iter().find(|(plain, _)| sys::equal(*plain, node)).map(|(_, spelt)| spelt.deep_copy());
        let arguments = List::<Node>::NIL.append(substitute(exprs_of(scan, 0), mark));
        let tuple = entries(columns.into_iter().chain(results.iter()));
        set!(scan, custom_scan_tlist: tuple.raw(), custom_exprs: arguments.raw());
    }
}

/// A reference to a column of the node's scan tuple.
pub(super) fn scan_var(scan: Pg<CustomScan>, position: usize) -> Pg<Node> {
    // SAFETY: the reference has the column's own type.
    unsafe { reference(position, scan.custom_scan_tlist().get(position).expect("a column of the scan tuple").expr()) }
}

pub fn explain<'a>(scan: Pg<'a, CustomScan>, printer: &Printer<'a>) {
    let spec: Spec = spec_of(scan);
    printer.expressions(c"Group Key", spec.keys.iter().map(|key| scan_var(scan, key.column)).collect());
    printer.count(c"Sets", spec.sets.members.len() as u64);
    printer.expressions(c"First By", spec.order.iter().map(|&(column, _)| scan_var(scan, column)).collect());
}
