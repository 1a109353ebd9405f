//! Expressions of integers and timestamps that run on whole columns.

use std::borrow::Cow;

use pgrx::pg_sys::{self, Const, FuncExpr, Node, Oid, OpExpr};
use winnow_engine::rows::Column;

use super::condition::MICROSECONDS_A_DAY;
use super::datum::Type;
use super::{Columns, Numbering};
use crate::analysis::failure::truncation_unit;
use crate::pg::Pg;
use crate::pg::error::guard;
use crate::pg::executor::Function;

/// Deeper expressions are left to PostgreSQL.
const MAX_NESTING: usize = 8;
/// Casts that change nothing in a sign-extended word.
pub const WIDENINGS: [u32; 3] = [pg_sys::F_INT4_INT2, pg_sys::F_INT8_INT2, pg_sys::F_INT8_INT4];

#[derive(Clone, Copy)]
enum Operation {
    Add,
    Subtract,
    Multiply,
    /// A timestamp, down to a multiple of the right operand.
    Truncate,
    /// A timestamp, as a count of the right operand.
    Date,
}

impl Operation {
    fn of(function: Oid) -> Option<Self> {
        use pg_sys::*;
        Some(match function.to_u32() {
            F_INT2PL | F_INT4PL | F_INT24PL | F_INT42PL | F_INT8PL | F_INT48PL | F_INT84PL => Operation::Add,
            F_INT2MI | F_INT4MI | F_INT24MI | F_INT42MI | F_INT8MI | F_INT48MI | F_INT84MI => Operation::Subtract,
            F_INT2MUL | F_INT4MUL | F_INT24MUL | F_INT42MUL | F_INT8MUL | F_INT48MUL | F_INT84MUL => {
                Operation::Multiply
            }
            _ => return None,
        })
    }
}

pub enum Expression {
    Column(usize),
    Constant(i64),
    Binary(Box<Binary>),
}

pub struct Binary {
    operation: Operation,
    function: Oid,
    result_bytes: i16,
    operands: [Expression; 2],
    result: Column,
}

impl Expression {
    /// A plain column may have any type.
    pub fn recognise(expr: Pg<Node>, column_of: Numbering) -> Option<Self> {
        Self::nested(expr, column_of, MAX_NESTING).filter(|this| !matches!(this, Self::Constant(_)))
    }

    fn nested(expr: Pg<Node>, column_of: Numbering, depth: usize) -> Option<Self> {
        let (expr, depth) = (expr.without_relabel(), depth.checked_sub(1)?);
        if let Some(var) = expr.cast() {
            return column_of(var).map(Self::Column);
        }
        if let Some(constant) = expr.cast::<Const>().filter(|constant| constant.constbyval() && !constant.constisnull())
        {
            return Some(Self::Constant(
                Type { len: constant.constlen() as i16, by_value: true }.word(constant.constvalue()) as i64,
            ));
        }
        let mut operand = |operand| Self::nested(operand, column_of, depth);
        let (operation, function, operands) = match expr.cast::<FuncExpr>() {
            Some(call) => {
                let (function, last) = (call.funcid(), call.args().iter().next_back()?);
                let (operation, unit) = match function.to_u32() {
                    cast if WIDENINGS.contains(&cast) => return operand(last),
                    pg_sys::F_DATE_TIMESTAMP => (Operation::Date, MICROSECONDS_A_DAY),
                    _ => (Operation::Truncate, truncation_unit(call)?),
                };
                (operation, function, [operand(last)?, Self::Constant(unit)])
            }
            None => {
                let call = expr.cast::<OpExpr>()?;
                let (operation, [left, right]) = (Operation::of(call.opfuncid())?, call.args().exactly::<2>()?);
                (operation, call.opfuncid(), [operand(left)?, operand(right)?])
            }
        };
        let result_bytes = Type::of(expr.result_type()).len;
        Some(Self::Binary(Box::new(Binary { operation, function, result_bytes, operands, result: Column::default() })))
    }

    /// Computes the values for the chosen rows, and for no others, which might overflow.
    pub fn evaluate<'a>(&mut self, column: Columns<'_, 'a>, chosen: &[bool]) {
        let Self::Binary(binary) = self else { return };
        let Binary { operation, function, result_bytes, operands, result } = &mut **binary;
        operands.iter_mut().for_each(|operand| operand.evaluate(column, chosen));
        if result.words.len() < chosen.len() {
            *result = Column::new(chosen.len().next_power_of_two());
        }
        result.clear_nulls();
        let [left, right] = operands.each_ref().map(|operand| operand.values(column));
        for operand in [left, right].into_iter().flatten().filter(|operand| operand.has_nulls) {
            result.has_nulls = true;
            result.nulls.iter_mut().zip(&operand.nulls[..chosen.len()]).for_each(|(null, other)| *null |= other);
        }
        let unused = 64 - 8 * *result_bytes as u32;
        let words = [left, right].map(|operand| match operand {
            Ok(column) => Cow::Borrowed(&column.words[..chosen.len()]),
            Err(constant) => Cow::Owned(vec![constant as u64; chosen.len()]),
        });
        let overflow = match operation {
            Operation::Add => compute(&words, chosen, unused, result, i64::overflowing_add),
            Operation::Subtract => compute(&words, chosen, unused, result, i64::overflowing_sub),
            Operation::Multiply => compute(&words, chosen, unused, result, i64::overflowing_mul),
            // Each type's least and greatest value are its infinities.
            Operation::Truncate => compute(&words, chosen, unused, result, |time, unit| match time {
                i64::MIN | i64::MAX => (time, false),
                _ => (time.wrapping_sub(time.rem_euclid(unit)), false),
            }),
            Operation::Date => compute(&words, chosen, unused, result, |time, _| match time {
                i64::MIN | i64::MAX => (time >> 32, false),
                _ => (time.div_euclid(MICROSECONDS_A_DAY), false),
            }),
        };
        if let Some(row) = overflow {
            let arguments = words.each_ref().map(|words| words[row]);
            // SAFETY: the function takes two integers, which are passed alike whatever their size.
            unsafe {
                let mut function = Function::new(*function, &[pg_sys::INT8OID; 2], pg_sys::INT8OID, pg_sys::InvalidOid);
                guard(|guard| function.call(guard, arguments));
            }
            unreachable!("the function reports the overflow");
        }
    }

    /// What `evaluate` found, or a constant.
    pub fn values<'a: 'b, 'b>(&'b self, column: Columns<'_, 'a>) -> Result<&'b Column, i64> {
        match self {
            Self::Column(index) => Ok(column(*index)),
            Self::Constant(value) => Err(*value),
            Self::Binary(binary) => Ok(&binary.result),
        }
    }
}

/// Fills the words of a result that leaves its top `unused` bits to the sign. Returns the first chosen row that overflows.
fn compute(
    [left, right]: &[Cow<[u64]>; 2],
    chosen: &[bool],
    unused: u32,
    result: &mut Column,
    apply: impl Fn(i64, i64) -> (i64, bool),
) -> Option<usize> {
    let operands = left.iter().zip(right.iter()).zip(chosen);
    let mut rows = result.words.iter_mut().zip(&result.nulls).zip(operands);
    rows.position(|((result, &is_null), ((&left, &right), &is_chosen))| {
        let (word, wrapped) = apply(left as i64, right as i64);
        *result = if is_null { 0 } else { word as u64 };
        (wrapped | (word << unused >> unused != word)) & is_chosen & !is_null
    })
}
