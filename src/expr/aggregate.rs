//! Exact partial counts, sums, minimums and maximums of a batch, which the Aggregate node above us combines.

use pgrx::pg_sys::{self, Aggref, CustomScan, ExprContext, PlanState, TupleTableSlot};

use super::arithmetic::Expression;
use super::condition::{Condition, is_ordered_as_integer};
use super::{Columns, Numbering, scan_column};
use crate::pg::error::{check_interrupts, guard};
use crate::pg::executor::{Function, check_privileges, in_context, mark_filled, reset, set_value};
use crate::pg::{Pg, sys};

enum Reduction {
    Count,
    /// Of integers that are narrower than the sum, so that a batch cannot overflow it.
    Sum,
    Least,
    Greatest,
    /// A comparison that holds if the earlier of two values is to be kept. It frees what it detoasts.
    Choose(pg_sys::Oid),
}

pub struct Aggregate {
    reduction: Reduction,
    argument: Option<Expression>,
    filter: Option<Condition>,
}

impl Aggregate {
    pub fn recognise(call: Pg<Aggref>, column_of: Numbering) -> Option<Self> {
        use pg_sys::*;
        let function = call.aggfnoid().to_u32();
        if function >= FirstGenbkiObjectId || !call.aggdistinct().is_empty() || !call.aggorder().is_empty() {
            return None;
        }
        let argument = call.args().first().map(|entry| entry.expr());
        let reduction = match function {
            F_COUNT_ | F_COUNT_ANY => Reduction::Count,
            F_SUM_INT2 | F_SUM_INT4 => Reduction::Sum,
            F_MIN_TEXT => Reduction::Choose(F_TEXT_LT.into()),
            F_MAX_TEXT => Reduction::Choose(F_TEXT_GT.into()),
            F_MIN_NUMERIC => Reduction::Choose(F_NUMERIC_LT.into()),
            F_MAX_NUMERIC => Reduction::Choose(F_NUMERIC_GT.into()),
            _ if !is_ordered_as_integer(argument?.result_type()) => return None,
            _ => match &*sys::function_name(call.aggfnoid()) {
                "min" => Reduction::Least,
                "max" => Reduction::Greatest,
                _ => return None,
            },
        };
        let argument = argument.map_or(Some(None), |expr| Expression::recognise(expr, column_of).map(Some))?;
        let filter = call.aggfilter().map_or(Some(None), |filter| Condition::recognise(filter, column_of).map(Some))?;
        Some(Self { reduction, argument, filter })
    }
}

/// The aggregates that a node returns in place of its rows.
pub fn calls_of(scan: Pg<CustomScan>) -> impl Iterator<Item = Pg<Aggref>> {
    scan.custom_scan_tlist().iter().filter_map(|entry| entry.expr().cast())
}

pub struct Aggregator<'e> {
    aggregates: Vec<(Aggregate, Option<Function<'e>>)>,
    slot: Pg<'e, TupleTableSlot>,
    context: Pg<'e, ExprContext>,
    chosen: Vec<bool>,
}

impl<'e> Aggregator<'e> {
    /// `None` if the node returns rows. `returned` lists the scan tuple's columns in the order in which they will be given.
    pub fn new(node: Pg<'e, PlanState>, returned: &[usize]) -> Option<Self> {
        let prepare = |call: Pg<Aggref>| {
            let aggregate = Aggregate::recognise(call, &mut |var| returned.binary_search(&scan_column(var)?).ok());
            let aggregate = aggregate.expect("the planner has checked it");
            call.args().iter().map(|entry| entry.expr()).chain(call.aggfilter()).for_each(check_privileges);
            let function = match aggregate.reduction {
                Reduction::Choose(function) => {
                    // SAFETY: the current memory context lasts as long as the node.
                    Some(unsafe { Function::new(function, &[call.aggtype(); 2], pg_sys::BOOLOID, call.inputcollid()) })
                }
                _ => None,
            };
            (aggregate, function)
        };
        let aggregates: Vec<_> = calls_of(node.plan().to()).map(prepare).collect();
        let (slot, context) = (node.ps_ResultTupleSlot(), node.ps_ExprContext());
        (!aggregates.is_empty()).then_some(Self { aggregates, slot, context, chosen: Vec::new() })
    }

    /// The result is valid as long as the columns are, and until the next call.
    ///
    /// # Safety
    /// The columns must hold `len` live values of what `returned` listed.
    pub unsafe fn apply(&mut self, column: Columns, len: usize) -> Pg<'e, TupleTableSlot> {
        // SAFETY: the parent is done with the last result.
        guard(|guard| unsafe { reset(guard, self.context) });
        for (position, (aggregate, function)) in self.aggregates.iter_mut().enumerate() {
            let chosen = &mut self.chosen;
            chosen.clear();
            chosen.resize(len, true);
            // SAFETY: the caller vouches for the columns.
            aggregate.filter.iter().for_each(|filter| unsafe { filter.apply(column, chosen) });
            aggregate.argument.iter_mut().for_each(|argument| argument.evaluate(column, chosen));
            let values = aggregate.argument.as_ref().and_then(|argument| argument.values(column).ok());
            if let Some(values) = values.filter(|values| values.has_nulls) {
                chosen.iter_mut().zip(&values.nulls).for_each(|(chosen, null)| *chosen &= !null);
            }
            let count = chosen.iter().map(|&chosen| u32::from(chosen)).sum::<u32>();
            let words = values.map_or(&[][..], |values| &values.words).iter().zip(chosen.iter());
            let or =
                |neutral: i64| words.clone().map(move |(&word, &chosen)| if chosen { word as i64 } else { neutral });
            let result = match aggregate.reduction {
                Reduction::Count => Some(count.into()),
                _ if count == 0 => None,
                Reduction::Sum => Some(or(0).sum()),
                Reduction::Least => or(i64::MAX).min(),
                Reduction::Greatest => or(i64::MIN).max(),
                Reduction::Choose(_) => {
                    let (function, words) =
                        (function.as_mut().expect("prepared"), words.filter(|(_, chosen)| **chosen));
                    // SAFETY: the values have the function's type.
                    unsafe { choose(function, words.map(|(&word, _)| word), self.context) }
                }
            };
            // SAFETY: the slot has a column for each aggregate.
            unsafe { set_value(self.slot, position, result.unwrap_or(0) as u64, result.is_none()) };
        }
        // SAFETY: as above.
        unsafe { mark_filled(self.slot, self.aggregates.len()) };
        self.slot
    }
}

/// # Safety
/// The words must be live arguments of the function.
unsafe fn choose(function: &mut Function, words: impl Iterator<Item = u64>, context: Pg<ExprContext>) -> Option<i64> {
    // SAFETY: the caller vouches for it. The result is one of the words, so nothing in the context is kept.
    let best = guard(|guard| unsafe {
        let keep_best = |best, word| {
            check_interrupts();
            if function.call(guard, [best, word]).is_some_and(|holds| holds as u8 != 0) { best } else { word }
        };
        in_context(context.ecxt_per_tuple_memory(), || words.reduce(keep_best))
    });
    best.map(|word| word as i64)
}
