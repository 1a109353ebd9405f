//! `WinnowLookup`: an input that is scanned again and again, answered from a table that is built once.
//!
//! It is put into the finished plan, so it reaches any subquery, and leaves the rest of stock's plan as it is.
//! [`scans`] serves a scan with a qual `key = parameter`, and [`sublinks`] the subquery of an IN, ANY or ALL.
//! That asks one of the [`indexes`] first, if it can. [`results`] serves a scalar subquery, and [`loops`] a join.
//! Keys may be joined by OR, as [`either`] shows. [`arrays`] needs no node.
//!
//! | For `x IN (SELECT y ...)`, the SubPlan is shown | `x` is a value | `x` is NULL |
//! |---|---|---|
//! | rows whose `y` is a value | those with the hash of `x` | any one row |
//! | rows whose `y` is NULL | one | |
//!
//! Left to stock: volatile functions and row locks, a table of a page or two, a scan of the table that the statement
//! changes, and the scans below another extension's node.

mod arrays;
mod either;
mod indexes;
mod loops;
mod results;
mod scans;
mod sublinks;

use std::ffi::CStr;

use pgrx::pg_sys::{CustomScan, NodeTag, Plan, PlannedStmt};

use crate::analysis::hazards::ReadAhead;
use crate::analysis::plans::Conduct;
use crate::analysis::sites::{Call, Site, Sites};
use crate::analysis::{Reason, require, tree};
use crate::in_place::edit::Editor;
use crate::in_place::{self, Keys, STORED_KEYS, Spec, WANTED_KEYS};
use crate::node::explain::{Comparison, Printer};
use crate::node::plan::{exprs_of, spec_of};
use crate::node::{Execution, Operator, Started};
use crate::pg::{Pg, globals, settings};

const NAME: &CStr = tree::LOOKUP;

/// In multiples of `seq_page_cost`. Scanning a table of a page or two takes little longer than a lookup.
const MIN_SCAN_COST: f64 = 4.0;
/// In multiples of `cpu_tuple_cost`. This is less than for the ten rows that the planner expects of an unknown array.
const MIN_FUNCTION_COST: f64 = 9.0;
/// A plan that handles fewer rows than this is over before compiling it would pay.
const MIN_COMPILED_ROWS: f64 = 1e7;
/// This share of a scan's rows is read before workers would have started.
const MAX_SERIAL_SHARE: f64 = 0.01;

pub struct Lookup;

impl Operator for Lookup {
    fn node_names(&self) -> &'static [&'static CStr] {
        &[NAME]
    }

    fn edit_plan(&self, sites: &mut Sites) {
        if !settings::ENABLE_LOOKUP.get() {
            return;
        }
        let (statement, mut editor) = (sites.statement, Editor::new(sites.statement));
        // The other edits copy the SubPlans in a qual, so those get their arguments first.
        for (top, calls) in sites.subplans() {
            let is_looped = calls.iter().all(|call| !call.subplan.useHashTable());
            if sublinks::serve(&mut editor, sites, top, calls).is_some() && is_looped {
                calls
                    .iter()
                    .filter_map(|call| needless_gather(sites, call))
                    .for_each(|gather| editor.forgo_workers(gather));
            }
        }
        sites
            .editable()
            .filter(|site| !site.loop_params.is_empty())
            .for_each(|site| scans::serve(&mut editor, sites, site));
        sites.editable().rev().for_each(|site| _ = loops::serve(&mut editor, sites, site));
        sites.subplans().for_each(|(top, calls)| results::serve(&mut editor, sites, top, calls));
        let has_lookups = editor.has_added_nodes();
        editor.finish();
        // A scan's quals may now be those of a lookup.
        let sites = if has_lookups { &sites.again() } else { &*sites };
        let fixed_arrays = sites.fixed_arrays();
        let filters =
            sites.editable().filter(|site| !site.loop_params.is_empty() || arrays::filters_many_rows(site.plan));
        filters
            .filter(|site| !is_target(statement, site.plan))
            .for_each(|site| arrays::serve(&mut editor, sites, site, &fixed_arrays));
        editor.finish();
        let rows = || tree::plans(statement).into_iter().map(|plan| plan.plan_rows()).sum::<f64>();
        if has_lookups && rows() < MIN_COMPILED_ROWS {
            editor.forgo_jit();
        }
    }

    fn begin<'e>(&self, node: &Started<'e>) -> Box<dyn Execution<'e> + 'e> {
        match spec_of(node.scan()) {
            Spec { keys: Keys::Parameters { inputs }, .. } => Box::new(in_place::Results::new(node, inputs)),
            spec => Box::new(in_place::Lookup::new(node, spec)),
        }
    }

    fn explain<'a>(&self, scan: Pg<'a, CustomScan>, printer: &Printer<'a>) {
        let spec: Spec = spec_of(scan);
        match spec.keys {
            Keys::Parameters { .. } => printer.text(c"Keeps", "results by parameters"),
            Keys::Extreme { .. } => printer.text(c"Keeps", "extreme value"),
            Keys::Equal(_) if spec.sublink.is_some() => printer.text(c"Keeps", "rows by the compared columns"),
            Keys::Equal(keys) => {
                let sides = exprs_of(scan, STORED_KEYS).iter().zip(exprs_of(scan, WANTED_KEYS).iter());
                let comparisons = keys.iter().zip(sides).map(|(key, (stored, wanted))| Comparison {
                    operator: key.equality.operator(),
                    arguments: if key.stored_is_left { [stored, wanted] } else { [wanted, stored] },
                    matches_null: key.matches_null,
                    arm: key.arm,
                });
                printer.text(c"Keeps", "rows by key");
                printer.comparisons(c"Keys", comparisons);
            }
        }
    }
}

/// Whether joins could do much better than lookups in this plan: for its uncorrelated and its correlated sublinks.
pub fn leaves_to_joins(sites: &Sites) -> [Result<(), Reason>; 2] {
    if settings::is_forced() {
        return [Ok(()); 2];
    }
    let is_cut_short = |(_, calls): (_, &[Call])| calls.iter().all(|call| !sites.nodes[call.site].demand.is_whole);
    let is_on = settings::ENABLE_LOOKUP.get() && sites.subplans().next().is_some();
    let uncorrelated = require(!(is_on && sites.subplans().all(is_cut_short)), Reason::FirstRows).and_then(|()| {
        require(
            !(is_on && sites.subplans().any(|(top, calls)| sublinks::needs_few_probes(sites.statement, top, calls))),
            Reason::Indexed,
        )
    });
    let is_probe = |site: &Site| {
        matches!(site.plan.tag(), NodeTag::T_IndexScan | NodeTag::T_IndexOnlyScan | NodeTag::T_BitmapHeapScan)
            && site.plan.extParam().members().iter().any(|param| site.loop_params.contains(param))
    };
    let in_subplans = tree::plans_under(sites.subplans().map(|(top, _)| top).filter(|top| !top.extParam().is_empty()));
    let has_probes = sites.nodes.iter().any(|site| is_probe(site) && in_subplans.contains(&site.plan));
    [uncorrelated, uncorrelated.and(require(!has_probes, Reason::Indexed))]
}

/// A Gather above the call that only the cost of stock's loops has called for, since a LIMIT wants few of its rows.
fn needless_gather<'a>(sites: &Sites<'a>, call: &Call) -> Option<Pg<'a, Plan>> {
    use NodeTag::*;
    let gather =
        sites.upward(&sites.nodes[call.site]).find(|site| matches!(site.plan.tag(), T_Gather | T_GatherMerge))?;
    let reads_all = |plan: Pg<Plan>| matches!(plan.tag(), T_Sort | T_Hash | T_Agg | T_BitmapHeapScan | T_CustomScan);
    (gather.demand.scale <= MAX_SERIAL_SHARE && !tree::plans_under([gather.plan]).into_iter().any(reads_all))
        .then_some(gather.plan)
}

/// Whether the plan scans a table that is known to be tiny, or a function of a short constant array or series. Unlike
/// an estimate of rows, that rests on its size.
fn is_tiny(plan: Pg<Plan>) -> bool {
    let max_cost = match plan.tag() {
        NodeTag::T_SeqScan => MIN_SCAN_COST * globals::seq_page_cost(),
        NodeTag::T_FunctionScan => MIN_FUNCTION_COST * globals::cpu_tuple_cost(),
        _ => return false,
    };
    plan.total_cost() < max_cost && !settings::is_forced()
}

/// Another extension may read the quals of a table that is being changed. See `hooks::foreign_write`.
fn is_target(statement: Pg<PlannedStmt>, plan: Pg<Plan>) -> bool {
    plan.as_scan().is_some_and(|scan| statement.resultRelations().contains(&(scan.scanrelid() as i32)))
}

fn read_ahead(conduct: Conduct) -> ReadAhead {
    if conduct == Conduct::Infallible { ReadAhead::Modestly } else { ReadAhead::Never }
}
