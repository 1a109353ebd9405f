//! Making the plans of a key scan. They are what the planner makes of such paths.

use std::ffi::CStr;
use std::ptr::null_mut;

use pgrx::pg_sys::{self, BitmapHeapScan, BitmapOr, Material, NodeTag, Plan, Sort, SubPlan, Var};

use super::{KeyArray, Route, Spec, Wanted};
use crate::analysis::tree;
use crate::in_place::edit::{Editor, Lifted, names_of, param_like};
use crate::in_place::probe_plans::{Search, TableScan};
use crate::node::plan::{entries, reference};
use crate::pg::conditions::{all_of, any_of, case, is_not_true, is_true};
use crate::pg::indexes::SortKey;
use crate::pg::walk::each_node;
use crate::pg::{Handle, List, Pg, Slot, make, sys};

/// A target list of the child's columns.
fn passed_on(child: Pg<Plan>) -> *mut pg_sys::List {
    // SAFETY: the list is for the child's parent.
    let columns =
        child.targetlist().iter().map(|entry| unsafe { sys::makeVarFromTargetEntry(pg_sys::OUTER_VAR, entry) });
    entries(columns.map(Pg::node)).raw()
}

/// # Safety
/// The current memory context must be the plan's.
unsafe fn array_of<T>(values: impl ExactSizeIterator<Item = T>) -> *mut T {
    // SAFETY: the array has room for all.
    unsafe {
        let array = sys::palloc0(values.len() * size_of::<T>()).cast::<T>();
        values.enumerate().for_each(|(index, value)| array.add(index).write(value));
        array
    }
}

impl<'a> Editor<'a> {
    /// Puts the node in the first place. That is the second, which has the scan, or a place above it. All between is copied.
    pub fn add_key_scan(&mut self, name: &CStr, places: [Slot<'a>; 2], scan: &TableScan<'a>, route: Route<'a>) {
        let [top, stock] = places.map(|place| place.get().and_then(Pg::as_plan).expect("a node"));
        let (mut arrays, mut init_plans) = (Vec::new(), Vec::new());
        // SAFETY: both plans have the same columns, and the node sets the arrays before a search reads them.
        unsafe {
            let searches = Vec::from_iter(route.searches.iter().map(|&(ref probe, wanted)| match wanted {
                Wanted::Value(value) => (probe, Search::Value(value)),
                Wanted::Any(array) => (probe, Search::Any(array)),
                Wanted::Null => (probe, Search::Null),
                Wanted::Keys { subplan, position, element } => {
                    let like = sys::makeNullConst(sys::get_array_type(element), -1, probe.collation).node();
                    let param = self.new_param(like.result_type());
                    arrays.push(KeyArray { plan_id: subplan.plan_id(), position, element, param });
                    init_plans.push(self.keep_rows(subplan, param));
                    (probe, Search::Any(param_like(param, like)))
                }
            }));
            let bitmaps = searches.iter().map(|&(probe, search)| probe.bitmap(search, self.new_id())).collect();
            let mut indexed = self.bitmap_scan(scan, bitmaps, &route.order);
            let counters = Vec::from_iter(searches.iter().map(|&(probe, search)| probe.counter(search, self.new_id())));
            let trial = route.trial.map(|(position, _)| self.trial(stock, position));
            if top != stock {
                places[1].set(indexed);
                indexed = top.deep_copy();
                places[1].set(stock);
                set!(indexed, initPlan: null_mut());
                for plan in tree::plans_under([indexed]) {
                    set!(plan, plan_node_id: self.new_id());
                    self.forgo_workers(plan);
                }
            }
            let spec = Spec {
                arrays,
                searches: searches.len(),
                trial_rows: route.trial.map(|(_, rows)| rows),
                budget: route.budget,
            };
            let children = Vec::from_iter([top, indexed].into_iter().chain(counters).chain(trial));
            let switch = List::from_iter((!route.switches.is_empty()).then(|| any_of(route.switches).deep_copy()));
            let node = self.node((name, &spec), top, &children, names_of(top), &[switch]);
            // An INSERT wants a constant for a dropped column, and a write finds its row by the names of the junk ones.
            let outputs = top.targetlist().deep_copy();
            for (position, entry) in outputs.iter().enumerate().filter(|(_, entry)| !entry.expr().is::<pg_sys::Const>())
            {
                set!(entry, expr: reference(position, entry.expr()).raw().cast());
            }
            let init_plans = List::from_iter(node.initPlan().iter().chain(init_plans));
            set!(**node, targetlist: outputs.raw(), initPlan: init_plans.raw(), parallel_aware: top.parallel_aware());
            places[0].set(node);
        }
    }

    /// Makes a subquery run only once, however many read it. Returns an InitPlan that names it as the source of the
    /// parameter, which EXPLAIN needs.
    ///
    /// # Safety
    /// The InitPlan must never run.
    unsafe fn keep_rows(&mut self, subplan: Pg<'a, SubPlan>, param: i32) -> Pg<'a, SubPlan> {
        let ((place, plan), statement) = (self.plan_of(subplan), self.statement);
        // SAFETY: a Materialize returns its child's rows, and stores them if it is told to expect a rescan.
        unsafe {
            if !plan.is::<Material>() {
                let store = *make::<Material>();
                *store.raw() = self.like(plan, NodeTag::T_Material);
                set!(store, targetlist: passed_on(plan), lefttree: plan.raw());
                place.set(store);
            }
            set!(statement, rewindPlanIDs: sys::bms_add_member(statement.rewindPlanIDs(), subplan.plan_id()).raw());
            let source = subplan.deep_copy();
            set!(source,
                subLinkType: pg_sys::SubLinkType::ARRAY_SUBLINK,
                testexpr: null_mut(),
                paramIds: null_mut(),
                useHashTable: false,
                setParam: vec![param].raw(),
            );
            source
        }
    }

    /// A scan of the bitmaps' union with all the quals of `scan`. Those hold no less than the searches, so there is no recheck.
    ///
    /// # Safety
    /// The bitmaps must be of the scan's table.
    unsafe fn bitmap_scan(&mut self, scan: &TableScan<'a>, bitmaps: List<'a, Plan>, order: &[SortKey]) -> Pg<'a, Plan> {
        let (model, table) = (*scan.scan, scan.scan.scanrelid());
        // SAFETY: the caller vouches for it. The sort keys are columns of the table.
        unsafe {
            let mut fill = |plan: Pg<'a, Plan>, child: Option<Pg<'a, Plan>>| {
                let cost = bitmaps.iter().map(|bitmap| bitmap.total_cost()).sum();
                *plan.raw() =
                    Plan { startup_cost: cost, total_cost: cost, plan_rows: 1.0, ..self.like(model, plan.tag()) };
                set!(plan, lefttree: child.raw());
                plan
            };
            let (union, heap) = (make::<BitmapOr>(), make::<BitmapHeapScan>());
            set!(union, bitmapplans: bitmaps.raw());
            set!(*heap, scanrelid: table);
            let union = fill(*union, None);
            let heap = fill(**heap, Some(union));
            set!(heap, qual: scan.quals.deep_copy().raw());
            if order.is_empty() {
                set!(heap, targetlist: entries(scan.outputs.deep_copy().iter()).raw());
                return heap;
            }
            // The outputs are computed above the sort, for only the rows that are read.
            let mut lifted = Lifted::default();
            let outputs = lifted.lift(scan.outputs);
            each_node(outputs, |node| {
                node.cast::<Var>().into_iter().for_each(|var| set!(var, varno: pg_sys::OUTER_VAR))
            });
            let keys =
                order.iter().map(|key| sys::makeVar(table as i32, key.column, key.kind, -1, key.collation, 0).node());
            set!(heap, targetlist: entries(lifted.columns().chain(keys)).raw());
            let width = lifted.0.len();
            let (sort, result) = (make::<Sort>(), *make::<pg_sys::Result>());
            set!(sort,
                numCols: order.len() as i32,
                sortColIdx: array_of((0..order.len()).map(|index| (width + index + 1) as i16)),
                sortOperators: array_of(order.iter().map(|key| key.operator)),
                collations: array_of(order.iter().map(|key| key.collation)),
                nullsFirst: array_of(order.iter().map(|key| key.nulls_first)),
            );
            set!(fill(*sort, Some(heap)), targetlist: passed_on(heap));
            set!(fill(result, Some(*sort)), targetlist: entries(outputs.iter()).raw());
            result
        }
    }

    /// The scan without its filter. For each row it says whether that fails the qual with this position, and NULL if it
    /// does not reach that.
    ///
    /// # Safety
    /// The scan must have no child.
    unsafe fn trial(&mut self, scan: Pg<'a, Plan>, position: usize) -> Pg<'a, Plan> {
        let trial = scan.deep_copy();
        let (earlier, own) =
            (trial.qual().iter().take(position).map(is_true), trial.qual().get(position).expect("a qual"));
        // SAFETY: a scan's quals and its outputs read the same tuple.
        unsafe {
            let verdict = case(all_of(earlier), is_not_true(own), sys::makeBoolConst(false, true));
            set!(trial,
                plan_node_id: self.new_id(),
                parallel_aware: false,
                plan_rows: 1.0,
                initPlan: null_mut(),
                qual: null_mut(),
                targetlist: entries([verdict].into_iter()).raw(),
            );
        }
        trial
    }
}
