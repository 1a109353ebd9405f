//! The aggregates that run on batches. All of them ignore NULLs, and the order of their rows.

use pgrx::pg_sys::{self, Aggref};
use serde::{Deserialize, Serialize};

use super::spread::Spread;
use super::{Call, Key, Order};
use crate::expr::tree::is_ordered_as_integer;
use crate::pg::{Pg, compat, sys};

/// What is added up.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Number {
    /// A smallint or an integer, whose sum is a bigint.
    Narrow,
    Bigint,
    Numeric,
    Single,
    Double,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Function {
    Count,
    Sum(Number),
    Average(Number),
    Spread(Spread),
    /// Of signed words: `min`, `max`, `bool_and` and `bool_or`.
    Least,
    Greatest,
    /// Any other `min` or `max`.
    First {
        order: Order,
        later_wins_tie: bool,
    },
}

impl Function {
    fn of(call: Pg<Aggref>) -> Option<Self> {
        use Number::*;
        use pg_sys::*;
        Some(match call.aggfnoid().to_u32() {
            F_COUNT_ | F_COUNT_ANY => Self::Count,
            F_SUM_INT2 | F_SUM_INT4 => Self::Sum(Narrow),
            F_SUM_INT8 => Self::Sum(Bigint),
            F_SUM_NUMERIC => Self::Sum(Numeric),
            F_SUM_FLOAT4 => Self::Sum(Single),
            F_SUM_FLOAT8 => Self::Sum(Double),
            F_AVG_INT2 | F_AVG_INT4 => Self::Average(Narrow),
            F_AVG_INT8 => Self::Average(Bigint),
            F_AVG_NUMERIC => Self::Average(Numeric),
            F_AVG_FLOAT4 => Self::Average(Single),
            F_AVG_FLOAT8 => Self::Average(Double),
            F_BOOL_AND | F_EVERY => Self::Least,
            F_BOOL_OR => Self::Greatest,
            FirstGenbkiObjectId.. => return None,
            _ => match &*sys::function_name(call.aggfnoid()) {
                "min" => Self::extreme(call, false)?,
                "max" => Self::extreme(call, true)?,
                _ => Self::Spread(Spread::of(call.aggfnoid().to_u32())?),
            },
        })
    }

    fn extreme(call: Pg<Aggref>, is_max: bool) -> Option<Self> {
        use pg_sys::*;
        const COMPARED: [Oid; 6] = [TEXTOID, BPCHAROID, NUMERICOID, FLOAT4OID, FLOAT8OID, INTERVALOID];
        let (kind, collation) = (call.aggtype(), call.inputcollid());
        if is_ordered_as_integer(kind) {
            return Some(if is_max { Self::Greatest } else { Self::Least });
        }
        (COMPARED.contains(&kind) && (collation != InvalidOid || !sys::type_is_collatable(kind))).then_some(())?;
        // SAFETY: an entry of the type cache is never freed.
        let order = unsafe { *sys::lookup_type_cache(kind, (TYPECACHE_LT_OPR | TYPECACHE_GT_OPR) as i32) };
        let order = Order { operator: if is_max { order.gt_opr } else { order.lt_opr }, collation, nulls_first: false };
        // Of 1.0 and 1.00, `numeric_smaller` gives its second argument. Only `bpchar_smaller` gives its first.
        Some(Self::First { order, later_wins_tie: kind != BPCHAROID })
    }
}

impl Call {
    /// `None` for any other aggregate, and for one that the user may not call.
    pub fn of(call: Pg<Aggref>) -> Option<Self> {
        use Function::*;
        let is_usable = call.aggorder().is_empty() && compat::may_execute(sys::GetUserId(), call.aggfnoid());
        let function = Function::of(call).filter(|_| is_usable)?;
        let distinct = match (call.aggdistinct().first(), function) {
            (None, _) | (_, Least | Greatest) => None,
            (Some(clause), Count | Sum(Number::Narrow | Number::Bigint) | Average(Number::Narrow | Number::Bigint)) => {
                Some(Key::equality_of(clause, call.args().first()?.expr())?)
            }
            // The result would show which of 1.0 and 1.00 was kept.
            _ => return None,
        };
        Some(Self { aggregate: call.aggfnoid(), function, distinct })
    }
}
