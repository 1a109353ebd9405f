//! `WinnowLookup`: an input that is scanned again and again, answered from a table that is built once.
//!
//! It is put into the finished plan, so it reaches any subquery, and leaves the rest of stock's plan as it is.
//! [`scans`] serves a scan with a qual `key = parameter`, and [`sublinks`] the subquery of an IN, ANY or ALL.
//! [`arrays`] needs no node.
//!
//! | For `x IN (SELECT y ...)`, the SubPlan is shown | `x` is a value | `x` is NULL |
//! |---|---|---|
//! | rows whose `y` is a value | those with the hash of `x` | any one row |
//! | rows whose `y` is NULL | one | |
//!
//! Left to stock: volatile functions and row locks, a table of a page or two, a scan of the table that the statement
//! changes, and all that is below another extension's node.

mod arrays;
mod scans;
mod sublinks;

use std::ffi::CStr;

use pgrx::pg_sys::{CustomScan, NestLoop, NodeTag, Plan, PlannedStmt};

use crate::analysis::hazards::ReadAhead;
use crate::analysis::plans::{Conduct, exprs_of as trees_of, subplans_in};
use crate::analysis::tree;
use crate::in_place::edit::Editor;
use crate::in_place::{self, Keys, STORED_KEYS, Spec, WANTED_KEYS};
use crate::node::explain::Printer;
use crate::node::plan::{exprs_of, spec_of};
use crate::node::{Execution, Operator, Started};
use crate::pg::{Pg, Slot, globals, settings};

const NAME: &CStr = c"WinnowLookup";

/// In multiples of `seq_page_cost`. Scanning a table of a page or two takes little longer than a lookup.
const MIN_SCAN_COST: f64 = 4.0;
/// A plan that handles fewer rows than this is over before compiling it would pay.
const MIN_COMPILED_ROWS: f64 = 1e7;

pub struct Lookup;

/// A node that has yet to be looked at.
struct Visit<'a> {
    place: Slot<'a>,
    parent: Option<Pg<'a, Plan>>,
    /// The parameters that the loops around it set.
    loop_params: Vec<i32>,
}

impl Operator for Lookup {
    fn node_names(&self) -> &'static [&'static CStr] {
        &[NAME]
    }

    fn edit_plan(&self, statement: Pg<PlannedStmt>) {
        if !settings::ENABLE_LOOKUP.get() {
            return;
        }
        let (mut editor, mut sublinks, mut scans) = (Editor::new(statement, NAME), Vec::new(), Vec::new());
        let (mut filters, mut fixed_arrays) = (Vec::new(), Vec::new());
        let mut unseen: Vec<Option<Slot>> = statement.subplans().slots().map(Some).collect();
        let mut pending = vec![Visit { place: statement.top_slot(), parent: None, loop_params: Vec::new() }];
        while let Some(Visit { place, parent, loop_params }) = pending.pop() {
            let Some(plan) = place.get().and_then(Pg::as_plan) else { continue };
            if plan.cast::<CustomScan>().is_some_and(|scan| !tree::is_ours(scan)) {
                continue;
            }
            if !unseen.is_empty() {
                let called: Vec<_> = trees_of(plan).0.into_iter().flat_map(subplans_in).collect();
                for subplan in called.iter().copied().chain(plan.initPlan().iter()) {
                    let place = unseen[subplan.plan_id() as usize - 1].take();
                    pending.extend(place.map(|place| Visit {
                        place,
                        parent: None,
                        loop_params: [&loop_params[..], &subplan.parParam()].concat(),
                    }));
                }
                sublinks.extend(called);
            }
            for (index, child) in tree::child_slots(plan).into_iter().enumerate() {
                let own = plan
                    .cast::<NestLoop>()
                    .filter(|_| index == 1)
                    .into_iter()
                    .flat_map(|join| join.nestParams().iter());
                let loop_params = loop_params.iter().copied().chain(own.map(|param| param.paramno())).collect();
                pending.push(Visit { place: child, parent: Some(plan), loop_params });
            }
            fixed_arrays.extend(arrays::fixed_by(statement, plan));
            if (!loop_params.is_empty() || arrays::filters_many_rows(plan)) && !is_target(statement, plan) {
                filters.push(plan);
            }
            if !loop_params.is_empty() && scans::may_serve(plan) {
                scans.push(Visit { place, parent, loop_params });
            }
        }
        // The other edits copy the SubPlans in a qual, so they get their arguments first.
        sublinks::serve(&mut editor, &sublinks);
        filters.into_iter().for_each(|plan| arrays::serve(plan, &fixed_arrays));
        scans.into_iter().for_each(|visit| scans::serve(&mut editor, visit));
        let rows = || tree::plans(statement).into_iter().map(|plan| plan.plan_rows()).sum::<f64>();
        if editor.has_added_nodes() && rows() < MIN_COMPILED_ROWS {
            editor.forgo_jit();
        }
    }

    fn begin<'e>(&self, node: &Started<'e>) -> Box<dyn Execution<'e> + 'e> {
        Box::new(in_place::Lookup::new(node, spec_of(node.scan())))
    }

    fn explain<'a>(&self, scan: Pg<'a, CustomScan>, printer: &Printer<'a>) {
        let spec: Spec = spec_of(scan);
        match spec.keys {
            Keys::Extreme { .. } => printer.text(c"Keeps", "extreme value"),
            Keys::Equal(_) if spec.sublink.is_some() => printer.text(c"Keeps", "rows by the compared columns"),
            Keys::Equal(keys) => {
                let sides = exprs_of(scan, STORED_KEYS).iter().zip(exprs_of(scan, WANTED_KEYS).iter());
                let comparisons = keys.iter().zip(sides).map(|(key, (stored, wanted))| {
                    (key.equality.operator(), if key.stored_is_left { [stored, wanted] } else { [wanted, stored] })
                });
                printer.text(c"Keeps", "rows by key");
                printer.comparisons(c"Keys", comparisons);
            }
        }
    }
}

/// Whether the plan scans a table that is known to be tiny. Unlike an estimate of rows, that rests on its size on disk.
fn is_tiny(plan: Pg<Plan>) -> bool {
    plan.tag() == NodeTag::T_SeqScan
        && plan.total_cost() < MIN_SCAN_COST * globals::seq_page_cost()
        && !settings::is_forced()
}

/// Another extension may read the quals of a table that is being changed. See `hooks::foreign_write`.
fn is_target(statement: Pg<PlannedStmt>, plan: Pg<Plan>) -> bool {
    plan.as_scan().is_some_and(|scan| statement.resultRelations().contains(&(scan.scanrelid() as i32)))
}

fn read_ahead(conduct: Conduct) -> ReadAhead {
    if conduct == Conduct::Infallible { ReadAhead::Modestly } else { ReadAhead::Never }
}
