//! Exact partial counts, sums, minimums and maximums of a batch, which the Aggregate node above us combines.

use std::ffi::CStr;

use pgrx::pg_sys::{self, Aggref, CustomScan, ExprContext, TargetEntry, TupleTableSlot, Var};
use winnow_engine::Column;

use super::arithmetic::Expression;
use super::calls::{Function, check_privileges, in_context, mark_filled, reset, set_value};
use super::columns::scan_column;
use super::compare::{Condition, is_ordered_as_integer};
use crate::pg::error::{check_interrupts, guard};
use crate::pg::node::{Pg, items, type_of};
use crate::pg::sys;

enum Method {
    Count,
    /// Of integers that are narrower than the sum, so that a batch cannot overflow it.
    Sum,
    Least,
    Greatest,
    /// A comparison that holds if the earlier of two values is to be kept. It frees what it detoasts.
    Choose(pg_sys::Oid),
}

pub struct Aggregate {
    method: Method,
    argument: Option<Expression>,
    filter: Option<Condition>,
}

impl Aggregate {
    pub fn recognise(call: Pg<Aggref>, column_of: &mut dyn FnMut(Pg<Var>) -> Option<usize>) -> Option<Self> {
        use pg_sys::*;
        let function = call.aggfnoid.to_u32();
        if function >= FirstGenbkiObjectId || !call.aggdistinct.is_null() || !call.aggorder.is_null() {
            return None;
        }
        let argument = items::<TargetEntry>(call.args).next().map(|entry| Pg::of(entry.expr).view::<Node>());
        let method = match function {
            F_COUNT_ | F_COUNT_ANY => Method::Count,
            F_SUM_INT2 | F_SUM_INT4 => Method::Sum,
            F_MIN_TEXT => Method::Choose(F_TEXT_LT.into()),
            F_MAX_TEXT => Method::Choose(F_TEXT_GT.into()),
            F_MIN_NUMERIC => Method::Choose(F_NUMERIC_LT.into()),
            F_MAX_NUMERIC => Method::Choose(F_NUMERIC_GT.into()),
            _ if !is_ordered_as_integer(type_of(argument?)) => return None,
            // SAFETY: this only reads the catalog.
            _ => match unsafe { CStr::from_ptr(sys::get_func_name(call.aggfnoid)) }.to_bytes() {
                b"min" => Method::Least,
                b"max" => Method::Greatest,
                _ => return None,
            },
        };
        let argument = argument.map_or(Some(None), |expr| Expression::recognise(expr, column_of).map(Some))?;
        let filter = Pg::maybe(call.aggfilter)
            .map_or(Some(None), |filter| Condition::recognise(filter.view(), column_of).map(Some))?;
        Some(Self { method, argument, filter })
    }
}

/// The aggregates that a node returns in place of its rows.
pub fn calls_of(scan: Pg<CustomScan>) -> impl Iterator<Item = Pg<Aggref>> {
    items::<TargetEntry>(scan.custom_scan_tlist).filter_map(|entry| Pg::of(entry.expr).cast())
}

pub struct Aggregator {
    aggregates: Vec<(Aggregate, Option<Function>)>,
    slot: Pg<TupleTableSlot>,
    context: Pg<ExprContext>,
    chosen: Vec<bool>,
}

impl Aggregator {
    /// `None` if the node returns rows. `returned` lists the scan tuple's columns in the order in which they will be given.
    pub fn new(node: Pg<pg_sys::PlanState>, returned: &[usize]) -> Option<Self> {
        let prepare = |call: Pg<Aggref>| {
            let aggregate = Aggregate::recognise(call, &mut |var| returned.binary_search(&scan_column(var)?).ok());
            let aggregate = aggregate.expect("the planner has checked it");
            items::<TargetEntry>(call.args).map(|entry| entry.expr).chain([call.aggfilter]).for_each(check_privileges);
            let function = match aggregate.method {
                Method::Choose(function) => Some(Function::new(function, 2, call.inputcollid)),
                _ => None,
            };
            (aggregate, function)
        };
        let aggregates: Vec<_> = calls_of(Pg::of(node.plan).view()).map(prepare).collect();
        let (slot, context) = (Pg::of(node.ps_ResultTupleSlot), Pg::of(node.ps_ExprContext));
        (!aggregates.is_empty()).then_some(Self { aggregates, slot, context, chosen: Vec::new() })
    }

    /// The result is valid as long as the columns are, and until the next call.
    pub fn apply<'a>(&mut self, column: &dyn Fn(usize) -> &'a Column, len: usize) -> Pg<TupleTableSlot> {
        // SAFETY: the parent is done with the last result.
        guard(|| unsafe { reset(self.context) });
        for (position, (aggregate, function)) in self.aggregates.iter_mut().enumerate() {
            let chosen = &mut self.chosen;
            chosen.clear();
            chosen.resize(len, true);
            aggregate.filter.iter().for_each(|filter| filter.apply(column, chosen));
            aggregate.argument.iter_mut().for_each(|argument| argument.evaluate(column, chosen));
            let values = aggregate.argument.as_ref().and_then(|argument| argument.values(column).ok());
            if let Some(values) = values.filter(|values| values.has_nulls) {
                chosen.iter_mut().zip(&values.nulls).for_each(|(chosen, null)| *chosen &= !null);
            }
            let count = chosen.iter().map(|&chosen| u32::from(chosen)).sum::<u32>();
            let words = values.map_or(&[][..], |values| &values.words).iter().zip(chosen.iter());
            let or =
                |neutral: i64| words.clone().map(move |(&word, &chosen)| if chosen { word as i64 } else { neutral });
            let result = match aggregate.method {
                Method::Count => Some(count.into()),
                _ if count == 0 => None,
                Method::Sum => Some(or(0).sum()),
                Method::Least => or(i64::MAX).min(),
                Method::Greatest => or(i64::MIN).max(),
                Method::Choose(_) => {
                    let (function, words) =
                        (function.as_mut().expect("prepared"), words.filter(|(_, chosen)| **chosen));
                    // SAFETY: the values have the function's type, and we are under a guard.
                    guard(|| unsafe { choose(function, words.map(|(&word, _)| word), self.context) })
                }
            };
            // SAFETY: the slot has a column for each aggregate.
            unsafe { set_value(self.slot, position, result.unwrap_or(0) as u64, result.is_none()) };
        }
        mark_filled(self.slot, self.aggregates.len());
        self.slot
    }
}

unsafe fn choose(function: &mut Function, words: impl Iterator<Item = u64>, context: Pg<ExprContext>) -> Option<i64> {
    let keep_best = |best, word| {
        check_interrupts();
        // SAFETY: the caller vouches for it.
        if unsafe { function.call([best, word]) }.is_some_and(|holds| holds as u8 != 0) { best } else { word }
    };
    in_context(context.ecxt_per_tuple_memory, || words.reduce(keep_best)).map(|word| word as i64)
}
