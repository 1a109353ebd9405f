//! Decimals of a batch that all have one scale and fit a word, as those of a `numeric(p, s)` column mostly do.
//!
//! Their register has only the digits, and a step on those is one on integers. Where that does not hold for some row,
//! the step gives up, and runs on its operands' wide form.

use std::hint::select_unpredictable;

use winnow_engine::rows::{Decimal, POWERS_OF_TEN};

use super::kernels::accepts;
use super::{Arithmetic, Operand, Register, Step, UNSURE, View};
use crate::expr::numeric;

/// The greatest power of ten that fits a word.
const MAX_EXPONENT: u32 = 18;

impl Register {
    /// Gives it the wide form too.
    pub(super) fn widen(&mut self, len: usize) {
        if let Some(scale) = self.scale.filter(|_| !std::mem::replace(&mut self.is_wide, true)) {
            if self.decimals.len() < len {
                self.decimals.resize(self.words.len(), Decimal::NONE);
            }
            let rows = self.decimals.iter_mut().zip(&self.words[..len]);
            rows.for_each(|(to, &digits)| *to = Decimal::of_word(digits as i64, scale));
        }
    }
}

/// Runs the step for all rows, if it is one on decimals and can do so on words.
///
/// # Safety
/// As for [`kernels::run`](super::kernels::run).
pub(super) unsafe fn run<'a>(
    step: &Step,
    view: &dyn Fn(Operand) -> View<'a>,
    live: &[bool],
    register: &mut Register,
) -> Option<()> {
    let len = live.len();
    let scale = match *step {
        Step::NumericToDecimal(a) => {
            let (words, flags) = register.sized(len);
            // SAFETY: the caller vouches for it.
            Some(unsafe { decode(view(a), live, words, flags) }?)
        }
        Step::IntegerToDecimal(a) => {
            let (words, flags) = register.sized(len);
            words.copy_from_slice(view(a).words);
            flags.copy_from_slice(view(a).flags);
            Some(0)
        }
        Step::Decimal(Arithmetic::Multiply, operands) => {
            let [a, b] = operands.map(view);
            let scale = Some(a.scale? + b.scale?).filter(|&scale| (scale as usize) < POWERS_OF_TEN.len())?;
            combine([a, b], register.sized(len), i64::overflowing_mul)?;
            Some(scale)
        }
        Step::Decimal(Arithmetic::Add, operands) => {
            Some(aligned(operands.map(view), register.sized(len), i64::overflowing_add)?)
        }
        Step::Decimal(Arithmetic::Subtract, operands) => {
            Some(aligned(operands.map(view), register.sized(len), i64::overflowing_sub)?)
        }
        Step::CompareDecimals(accepted, operands) => {
            aligned(operands.map(view), register.sized(len), |a, b| (accepts(accepted, a.cmp(&b)) as i64, false))?;
            None
        }
        _ => return None,
    };
    (register.scale, register.is_wide) = (scale, false);
    Some(())
}

type Target<'a> = (&'a mut [u64], &'a mut [u8]);

/// `None` if `apply` reports an overflow.
#[inline(always)]
fn combine([a, b]: [View; 2], (words, flags): Target, apply: impl Fn(i64, i64) -> (i64, bool)) -> Option<()> {
    let mut has_overflowed = false;
    for (to, (&a, &b)) in words.iter_mut().zip(a.words.iter().zip(b.words)) {
        let (result, overflows) = apply(a as i64, b as i64);
        (*to, has_overflowed) = (result as u64, has_overflowed | overflows);
    }
    flags.iter_mut().zip(a.flags.iter().zip(b.flags)).for_each(|(to, (&a, &b))| *to = a | b);
    (!has_overflowed).then_some(())
}

/// Combines the operands at the greater scale, and returns that.
#[inline(always)]
fn aligned([a, b]: [View; 2], to: Target, apply: impl Fn(i64, i64) -> (i64, bool)) -> Option<u32> {
    let scales = [a.scale?, b.scale?];
    let exponent = Some(scales[0].abs_diff(scales[1])).filter(|&exponent| exponent <= MAX_EXPONENT)?;
    let factor = POWERS_OF_TEN[exponent as usize] as i64;
    let either = |(result, first): (i64, bool), second: bool| (result, first | second);
    match scales[0].cmp(&scales[1]) {
        std::cmp::Ordering::Equal => combine([a, b], to, apply),
        std::cmp::Ordering::Less => {
            combine([a, b], to, |a, b| either(apply(a.wrapping_mul(factor), b), a.overflowing_mul(factor).1))
        }
        std::cmp::Ordering::Greater => {
            combine([a, b], to, |a, b| either(apply(a, b.wrapping_mul(factor)), b.overflowing_mul(factor).1))
        }
    }?;
    Some(scales[0].max(scales[1]))
}

/// Returns the scale.
///
/// # Safety
/// A live row with no flags must hold a live numeric.
#[inline(never)]
unsafe fn decode(from: View, live: &[bool], words: &mut [u64], flags: &mut [u8]) -> Option<u32> {
    let given = from.flags.iter().zip(live);
    flags
        .iter_mut()
        .zip(given)
        .for_each(|(to, (&flags, &is_live))| *to = if flags == 0 && !is_live { UNSURE } else { flags });
    let first = from.words[flags.iter().position(|&flags| flags == 0)?];
    // SAFETY: the caller vouches for it.
    unsafe {
        let reader = numeric::Narrow::like(first)?;
        words.copy_from_slice(&from.words[..words.len()]);
        if flags.iter().fold(0, |any, &flags| any | flags) != 0 {
            let values = words.iter_mut().zip(&*flags);
            values.for_each(|(word, &flags)| *word = select_unpredictable(flags == 0, *word, first));
        }
        // The shorter loop gives up at the first value that is too long for it.
        let mut rest = words.iter_mut();
        for word in &mut rest {
            let Some(digits) = reader.digits::<2>(*word) else {
                *word = reader.digits::<4>(*word)? as u64;
                break;
            };
            *word = digits as u64;
        }
        for word in rest {
            *word = reader.digits::<4>(*word)? as u64;
        }
        Some(reader.scale)
    }
}
