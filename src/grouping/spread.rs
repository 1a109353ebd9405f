//! The variance and the standard deviation of integers, from their count, their sum and the sum of their squares.

use pgrx::pg_sys;
use serde::{Deserialize, Serialize};
use winnow_engine::rows::Decimal;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Spread {
    pub is_sample: bool,
    pub is_root: bool,
}

/// The server's `Int128AggState`, which no header declares.
#[repr(C, packed(8))]
pub struct Moments {
    has_squares: bool,
    count: i64,
    sum: i128,
    squares: i128,
}

impl Moments {
    pub fn new(count: u64, sum: u64, squares: Decimal) -> Self {
        Self { has_squares: true, count: count as i64, sum: (sum as i64).into(), squares: squares.digits() }
    }
}

impl Spread {
    /// Only for smallint and integer, whose squares fit a word.
    pub fn of(aggregate: u32) -> Option<Self> {
        use pg_sys::*;
        let (is_sample, is_root) = match aggregate {
            F_VAR_POP_INT2 | F_VAR_POP_INT4 => (false, false),
            F_STDDEV_POP_INT2 | F_STDDEV_POP_INT4 => (false, true),
            F_VAR_SAMP_INT2 | F_VAR_SAMP_INT4 | F_VARIANCE_INT2 | F_VARIANCE_INT4 => (true, false),
            F_STDDEV_SAMP_INT2 | F_STDDEV_SAMP_INT4 | F_STDDEV_INT2 | F_STDDEV_INT4 => (true, true),
            _ => return None,
        };
        Some(Self { is_sample, is_root })
    }

    /// [`Decimal::NONE`] stands for NULL. `None` if a step does not fit a decimal, and the final function must do it.
    pub fn exactly(self, moments: &Moments) -> Option<Decimal> {
        let (count, sum) = (i128::from(moments.count), moments.sum);
        let freedom = count - i128::from(self.is_sample);
        if freedom <= 0 {
            return Some(Decimal::NONE);
        }
        let numerator = Decimal::new(count.checked_mul(moments.squares)? - sum * sum, 0)?;
        if numerator.digits() == 0 {
            return Some(numerator);
        }
        let variance = numerator.over(Decimal::new(count * freedom, 0)?)?;
        if self.is_root { variance.root() } else { Some(variance) }
    }

    /// It takes the address of [`Moments`].
    pub fn final_function(self) -> pg_sys::Oid {
        match (self.is_sample, self.is_root) {
            (false, false) => pg_sys::F_NUMERIC_POLY_VAR_POP,
            (false, true) => pg_sys::F_NUMERIC_POLY_STDDEV_POP,
            (true, false) => pg_sys::F_NUMERIC_POLY_VAR_SAMP,
            (true, true) => pg_sys::F_NUMERIC_POLY_STDDEV_SAMP,
        }
        .into()
    }
}
