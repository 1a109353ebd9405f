//! What EXPLAIN shows of a node.

use std::ffi::{CStr, CString};

use pgrx::pg_sys::{self, CustomScan, ExplainState, List, Node};
use winnow_engine::{Counter, KeyShape, NullRule, Stats};

use super::state::State;
use crate::pg::equality::Method;
use crate::pg::node::{Pg, items, list_of, make};
use crate::pg::spec::Exprs;
use crate::pg::sys;

struct Printer {
    state: Pg<ExplainState>,
    plan: *mut pg_sys::Plan,
    ancestors: *mut List,
}

impl Printer {
    fn text(&self, label: &CStr, value: &str) {
        let value = CString::new(value).expect("our texts have no NUL");
        // SAFETY: both strings are copied.
        unsafe { sys::ExplainPropertyText(label.as_ptr(), value.as_ptr(), self.state.raw()) }
    }

    fn number(&self, label: &CStr, unit: Option<&CStr>, value: u64) {
        // SAFETY: as above.
        unsafe {
            sys::ExplainPropertyUInteger(
                label.as_ptr(),
                unit.map_or(std::ptr::null(), CStr::as_ptr),
                value,
                self.state.raw(),
            )
        }
    }

    /// The text format leaves out what did not happen. The others always have the same fields.
    fn shows(&self, happened: bool) -> bool {
        happened || self.state.format != pg_sys::ExplainFormat::EXPLAIN_FORMAT_TEXT
    }

    fn count(&self, label: &CStr, value: u64) {
        if self.shows(value > 0) {
            self.number(label, None, value);
        }
    }

    fn flag(&self, label: &CStr, value: bool) {
        // SAFETY: the label is copied.
        unsafe { sys::ExplainPropertyBool(label.as_ptr(), value, self.state.raw()) }
    }

    fn conditions(&self, label: &CStr, clauses: *mut List) {
        if clauses.is_null() {
            return;
        }
        // SAFETY: the clauses refer to our scan tuple. The text stays in the server's encoding.
        unsafe {
            let context = sys::set_deparse_context_plan(self.state.deparse_cxt, self.plan, self.ancestors);
            let text = sys::deparse_expression(sys::make_ands_explicit(clauses).cast(), context, true, false);
            sys::ExplainPropertyText(label.as_ptr(), text, self.state.raw());
        }
    }
}

pub fn explain(state: &mut State, ancestors: *mut List, explain: Pg<ExplainState>) {
    let printer = Printer { state: explain, plan: state.node.ss.ps.plan, ancestors };
    let (spec, exprs) = (&state.spec, Exprs::from_list(Pg::of(printer.plan).view::<CustomScan>().custom_exprs));
    if let Some(label) = &spec.label {
        printer.text(if spec.kind.is_set_operation() { c"Command" } else { c"Join Type" }, label);
    }
    let keys = |wild: bool| {
        let keys = spec.keys.iter().zip(items::<Node>(exprs.keys[0]).zip(items::<Node>(exprs.keys[1])));
        list_of(keys.filter(|(key, _)| (key.nulls == NullRule::MatchesAnything) == wild).map(
            |(key, (build, probe))| {
                let mut clause = make::<pg_sys::OpExpr>();
                (clause.opno, clause.opresulttype) = (key.equality.operator, pg_sys::BOOLOID);
                clause.args =
                    list_of(if key.build_is_left { [build.raw(), probe.raw()] } else { [probe.raw(), build.raw()] });
                clause.raw()
            },
        ))
    };
    printer.conditions(c"NULL-Aware Keys", keys(true));
    printer.conditions(c"Keys", keys(false));
    printer.conditions(c"Join Filter", exprs.residual);
    printer.number(c"Hashed Input", None, spec.build_child as u64 + 1);
    printer.count(c"Partial Aggregates", super::aggregate::calls_of(Pg::of(printer.plan).view()).count() as u64);
    if explain.analyze {
        let stats = state.total_stats();
        printer.text(c"Key Shape", key_shape(state, &stats));
        show_stats(&printer, state, &stats);
    }
}

fn key_shape(state: &State, stats: &Stats) -> &'static str {
    match state.plan.key_shape() {
        _ if state.spec.keys.is_empty() => "none",
        _ if state.spec.keys.iter().any(|key| key.equality.method == Method::Hashed) => "generic",
        _ if stats[Counter::BitmapRows] > stats[Counter::BuildRows] / 2 => "bitmap",
        _ if stats[Counter::GridRows] > stats[Counter::BuildRows] / 2 => "array",
        KeyShape::OneWord => "8 bytes",
        KeyShape::TwoWords => "16 bytes",
        KeyShape::Bytes => "byte string",
    }
}

fn show_stats(printer: &Printer, state: &State, stats: &Stats) {
    let kilobytes = |label, counter| printer.number(label, Some(c"kB"), stats[counter].div_ceil(1024));
    printer.number(c"Build Rows", None, stats[Counter::BuildRows]);
    printer.number(c"Probe Rows", None, stats[Counter::ProbeRows]);
    printer.count(c"Head Start Rows", stats[Counter::HeadStartRows]);
    printer.count(c"Rows With NULL Keys", stats[Counter::NullKeyRows]);
    printer.count(c"Rows Rejected In Scan", stats[Counter::SiftedRows]);
    kilobytes(c"Peak Memory", Counter::PeakBytes);
    printer.number(c"Partitions Spilled", None, stats[Counter::SpilledPartitions]);
    kilobytes(c"Disk Used", Counter::BytesWritten);
    printer.count(c"Repartitions", stats[Counter::Repartitions]);
    printer.count(c"Side Swaps", stats[Counter::SideSwaps]);
    printer.count(c"Extra Passes", stats[Counter::ExtraPasses]);
    if printer.shows(stats[Counter::FilterTested] > 0) {
        printer.number(c"Bloom Rows Tested", None, stats[Counter::FilterTested]);
        printer.number(c"Bloom Rows Rejected", None, stats[Counter::FilterRejected]);
        printer.flag(c"Bloom Dropped", stats[Counter::FilterDrops] > 0);
    }
    if state.spec.keys.iter().any(|key| key.nulls == NullRule::MatchesAnything) {
        printer.flag(c"Stopped By NULL", stats[Counter::NullStops] > 0);
    }
    if printer.shows(stats[Counter::EarlyStops] > 0) {
        printer.flag(c"Stopped Early", stats[Counter::EarlyStops] > 0);
    }
}
