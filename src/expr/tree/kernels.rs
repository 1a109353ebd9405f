//! The loop of each step.

use std::cmp::Ordering;
use std::hint::select_unpredictable;

use pgrx::pg_sys::{EState, varlena};
use winnow_engine::rows::Decimal;

use super::{Accepted, Arithmetic, NULL, Operand, Register, Step, UNSURE, View};
use crate::expr::datum::{contents, is_toasted, without_padding};
use crate::expr::numeric;
use crate::pg::Pg;

/// Up to this many constants are tried one by one, which takes no branch.
const MAX_SCANNED: usize = 8;
/// A cheap step runs for all rows unless fewer than one in so many reach it.
const SPARSE_SHARE: usize = 4;

/// An integer that orders as PostgreSQL orders floats: the zeros are equal, and NaN is the greatest.
#[inline(always)]
pub fn float_order(value: f64) -> i64 {
    let bits = (value + 0.0).to_bits() as i64;
    if value.is_nan() { i64::MAX } else { bits ^ (bits >> 63 & i64::MAX) }
}

/// The rows for which a step must be right.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    pub live: &'a [bool],
    /// The numbers of those live rows that reach it, unless all do.
    pub reached: Option<&'a [u64]>,
}

/// Lists the rows for which it is as `holds` says that the test has this value.
pub fn reach(rows: Rows, test: View, (value, holds): (bool, bool), reached: &mut Vec<u64>) {
    let mut count = 0;
    reached.resize(rows.reached.map_or(rows.live.len(), <[u64]>::len), 0);
    let mut offer = |row: usize| {
        reached[count] = row as u64;
        count += usize::from(rows.live[row] & (((test.flags[row] == 0) & ((test.words[row] != 0) == value)) == holds));
    };
    match rows.reached {
        Some(around) => around.iter().for_each(|&row| offer(row as usize)),
        None => (0..rows.live.len()).for_each(offer),
    }
    reached.truncate(count);
}

/// The rows of a register that a step writes.
pub struct Target<'a, T> {
    pub values: &'a mut [T],
    pub flags: &'a mut [u8],
    reached: Option<&'a [u64]>,
}

pub fn sized<'a, T: Copy + Default>(values: &'a mut Vec<T>, flags: &'a mut Vec<u8>, len: usize) -> Target<'a, T> {
    if values.len() < len {
        values.resize(len.next_power_of_two(), T::default());
        flags.resize(values.len().max(flags.len()), 0);
    }
    Target { values: &mut values[..len], flags: &mut flags[..len], reached: None }
}

impl<T: Copy + Default> Target<'_, T> {
    /// Where few rows reach a cheap step, gives those their result and flags, and returns true.
    #[inline(always)]
    fn is_done_sparsely(&mut self, compute: impl Fn(usize) -> (T, u8)) -> bool {
        let Some(rows) = self.reached.filter(|rows| rows.len() < self.values.len() / SPARSE_SHARE) else {
            return false;
        };
        fill_some_rows(self.values, self.flags, rows, compute);
        true
    }

    /// For a strict operation that is cheap, and has a result for any words.
    #[inline(always)]
    fn total<A: Copy, B: Copy>(mut self, a: (&[A], &[u8]), b: (&[B], &[u8]), apply: impl Fn(A, B) -> T) {
        if !self.is_done_sparsely(|row| (apply(a.0[row], b.0[row]), a.1[row] | b.1[row])) {
            self.values.iter_mut().zip(a.0.iter().zip(b.0)).for_each(|(to, (&a, &b))| *to = apply(a, b));
            self.flags.iter_mut().zip(a.1.iter().zip(b.1)).for_each(|(to, (&a, &b))| *to = a | b);
        }
    }

    /// For a cheap operation that is not strict. `compute` gives a row's result and flags.
    #[inline(always)]
    fn lenient(mut self, compute: impl Fn(usize) -> (T, u8)) {
        if !self.is_done_sparsely(&compute) {
            fill_rows(self.values, self.flags, compute);
        }
    }

    /// `compute` gives a row's result, or `None` where it is unsure, and the flags of its operands.
    #[inline(always)]
    fn each(self, compute: impl Fn(usize) -> (Option<T>, u8)) {
        let settle = std::convert::identity(
            #[inline(always)]
            move |row: usize| {
                let (result, given) = compute(row);
                (result.unwrap_or_default(), if result.is_none() && given == 0 { UNSURE } else { given })
            },
        );
        match self.reached {
            Some(rows) => fill_some_rows(self.values, self.flags, rows, settle),
            None => fill_rows(self.values, self.flags, settle),
        }
    }

    /// For one that is harmless for any values, and gives `None` where it is unsure.
    #[inline(always)]
    fn partial<A: Copy, B: Copy>(self, a: (&[A], &[u8]), b: (&[B], &[u8]), apply: impl Fn(A, B) -> Option<T>) {
        let len = self.values.len();
        let (a, b) = ((&a.0[..len], &a.1[..len]), (&b.0[..len], &b.1[..len]));
        self.each(
            #[inline(always)]
            move |row| (apply(a.0[row], b.0[row]), a.1[row] | b.1[row]),
        );
    }

    /// For one that reads the contents of varlenas. It skips the rows that are not live.
    ///
    /// # Safety
    /// A live row with no flags must hold live varlenas.
    #[inline(always)]
    unsafe fn of_contents<const N: usize>(
        self,
        views: [View; N],
        live: &[bool],
        apply: impl Fn([&[u8]; N]) -> Option<T>,
    ) {
        let len = self.values.len();
        let (views, live) = (views.map(|view| (&view.words[..len], &view.flags[..len])), &live[..len]);
        // SAFETY: the caller vouches for it.
        self.each(
            #[inline(always)]
            move |row| unsafe {
                let (words, flags) =
                    (views.map(|view| view.0[row]), views.iter().fold(0, |all, view| all | view.1[row]));
                let is_plain = flags == 0 && live[row] && !words.iter().any(|&word| is_toasted(word as *const varlena));
                (if is_plain { apply(words.map(|word| contents(word))) } else { None }, flags)
            },
        );
    }

    fn fill(self, value: T, flags: u8) {
        self.values.fill(value);
        self.flags.fill(flags);
    }

    #[inline(always)]
    fn choose(self, test: View, [first, second]: [(&[T], &[u8]); 2]) {
        let len = self.values.len();
        let [first, second] = [first, second].map(|(values, flags)| (&values[..len], &flags[..len]));
        let (words, flags) = (&test.words[..len], &test.flags[..len]);
        self.lenient(
            #[inline(always)]
            move |row| {
                let holds = (flags[row] == 0) & (words[row] != 0);
                let own_flags = select_unpredictable(holds, first.1[row], second.1[row]);
                (select_unpredictable(holds, first.0[row], second.0[row]), own_flags | flags[row] & UNSURE)
            },
        );
    }
}

/// Out of line, the compiler knows that the stores leave the operands alone.
#[inline(never)]
fn fill_rows<T>(values: &mut [T], flags: &mut [u8], compute: impl Fn(usize) -> (T, u8)) {
    for (row, (value, flags)) in values.iter_mut().zip(flags).enumerate() {
        (*value, *flags) = compute(row);
    }
}

/// The other rows are unsure.
#[inline(never)]
fn fill_some_rows<T>(values: &mut [T], flags: &mut [u8], rows: &[u64], compute: impl Fn(usize) -> (T, u8)) {
    flags.fill(UNSURE);
    for &row in rows {
        (values[row as usize], flags[row as usize]) = compute(row as usize);
    }
}

#[inline(always)]
pub fn accepts([less, equal, greater]: Accepted, order: Ordering) -> u64 {
    u64::from((less & order.is_lt()) | (equal & order.is_eq()) | (greater & order.is_gt()))
}

fn integers(operation: Arithmetic, [least, greatest]: [i64; 2], [a, b]: [View; 2], to: Target<u64>) {
    macro_rules! each {
        ($apply:expr) => {
            to.partial((a.words, a.flags), (b.words, b.flags), move |a, b| {
                $apply(a as i64, b as i64)
                    .filter(|result| (least..=greatest).contains(result))
                    .map(|result| result as u64)
            })
        };
    }
    match operation {
        Arithmetic::Add => each!(i64::checked_add),
        Arithmetic::Subtract => each!(i64::checked_sub),
        Arithmetic::Multiply => each!(i64::checked_mul),
        Arithmetic::Divide => each!(i64::checked_div),
        Arithmetic::Remainder => each!(i64::checked_rem),
        Arithmetic::Floor => each!(i64::checked_div_euclid),
    }
}

/// PostgreSQL reports a result that has become infinite, and a product or a quotient that has become zero.
#[inline(always)]
fn float(operation: Arithmetic, a: f64, b: f64) -> Option<u64> {
    let (result, may_be_zero) = match operation {
        Arithmetic::Add => (a + b, true),
        Arithmetic::Subtract => (a - b, true),
        Arithmetic::Multiply => (a * b, a == 0.0 || b == 0.0),
        _ => (a / b, a == 0.0),
    };
    (result.is_finite() && (result != 0.0 || may_be_zero)).then_some(result.to_bits())
}

fn connect(decider: bool, parts: [View; 2], to: Target<u64>) {
    let [a, b] = parts.map(|part| (&part.words[..to.values.len()], &part.flags[..to.values.len()]));
    to.lenient(
        #[inline(always)]
        move |row| {
            let decides = |(words, flags): (&[u64], &[u8])| (flags[row] == 0) & ((words[row] != 0) == decider);
            let is_decided = decides(a) | (decides(b) & (a.1[row] & UNSURE == 0));
            (u64::from(is_decided == decider), if is_decided { 0 } else { a.1[row] | b.1[row] })
        },
    );
}

#[inline(always)]
fn trimmed(string: &[u8], is_padded: bool) -> &[u8] {
    if is_padded { without_padding(string) } else { string }
}

/// Inline, since most strings are too short for `memcmp` to pay.
#[inline(always)]
pub fn same(a: &[u8], b: &[u8]) -> bool {
    a.len() == b.len() && if a.len() > 16 { a == b } else { a.iter().zip(b).all(|(a, b)| a == b) }
}

/// # Safety
/// The operands must have the types that the step was compiled for, and live values in the rows that have no flags.
pub unsafe fn run<'a>(
    step: &Step,
    view: &dyn Fn(Operand) -> View<'a>,
    Rows { live, reached }: Rows,
    estate: Pg<EState>,
    register: &mut Register,
) {
    let (len, Register { words, decimals, flags, scale, is_wide }) = (live.len(), register);
    if !matches!(step, Step::DecimalConstant(_)) {
        *scale = None;
    }
    let words_of = |operand: Operand| (view(operand).words, view(operand).flags);
    let decimals_of = |operand: Operand| (view(operand).decimals, view(operand).flags);
    macro_rules! to {
        ($values:ident) => {
            Target { reached, ..sized($values, flags, len) }
        };
    }
    macro_rules! map {
        ($values:ident, $operand:ident, $apply:expr) => {{
            let values = words_of($operand);
            to!($values).total(values, values, |word, _| $apply(word))
        }};
    }
    match *step {
        // A constant fills its whole register, once.
        Step::Constant(_) | Step::DecimalConstant(_) if flags.len() >= len => {}
        Step::Constant(value) => {
            sized(words, flags, len.next_power_of_two())
                .fill(value.unwrap_or(0), if value.is_some() { 0 } else { NULL });
        }
        Step::DecimalConstant(value) => {
            sized(decimals, flags, len.next_power_of_two())
                .fill(value.unwrap_or_default(), if value.is_some() { 0 } else { NULL });
            let narrow = value.and_then(|value| Some((i64::try_from(value.digits()).ok()?, value.scale())));
            (*scale, *is_wide) = (narrow.map(|(_, scale)| scale), true);
            words.resize(decimals.len(), narrow.map_or(0, |(digits, _)| digits as u64));
        }
        // SAFETY: the plan has this parameter, and the compiler has checked one of the client's.
        Step::Param { is_internal, id, kind } => match unsafe { estate.ready_param(is_internal, id) } {
            Some((value, false)) => {
                to!(words).fill(if kind.by_value { kind.word(value) } else { value.value() as u64 }, 0)
            }
            Some((_, true)) => to!(words).fill(0, NULL),
            None => to!(words).fill(0, UNSURE),
        },
        Step::Integer(operation, operands, range) => integers(operation, range, operands.map(view), to!(words)),
        Step::Float(operation, [a, b]) => {
            to!(words).partial(words_of(a), words_of(b), |a, b| float(operation, f64::from_bits(a), f64::from_bits(b)));
        }
        Step::Decimal(Arithmetic::Add, [a, b]) => to!(decimals).partial(decimals_of(a), decimals_of(b), Decimal::plus),
        Step::Decimal(Arithmetic::Subtract, [a, b]) => {
            to!(decimals).partial(decimals_of(a), decimals_of(b), Decimal::minus)
        }
        Step::Decimal(Arithmetic::Multiply, [a, b]) => {
            to!(decimals).partial(decimals_of(a), decimals_of(b), Decimal::times)
        }
        Step::Decimal(_, [a, b]) => to!(decimals).partial(decimals_of(a), decimals_of(b), Decimal::over),
        Step::IntegerToFloat(a) => map!(words, a, |word| (word as i64 as f64).to_bits()),
        Step::SingleToFloat(a) => map!(words, a, |word| f64::from(f32::from_bits(word as u32)).to_bits()),
        Step::IntegerToDecimal(a) => map!(decimals, a, |word| Decimal::of_integer(word as i64)),
        Step::FloatOrder(a) => map!(words, a, |word| float_order(f64::from_bits(word)) as u64),
        Step::Calendar(part, a) => {
            to!(words).partial(words_of(a), words_of(a), |word, _| Some(part.of((word as i32).into()) as u64));
        }
        Step::Compare(accepted, [a, b]) => {
            to!(words).total(words_of(a), words_of(b), |a, b| accepts(accepted, (a as i64).cmp(&(b as i64))));
        }
        Step::CompareDecimals(accepted, [a, b]) => {
            to!(words).partial(decimals_of(a), decimals_of(b), |a, b| Some(accepts(accepted, a.compare(b)?)));
        }
        Step::OneOfWords(a, ref listed) if listed.len() <= MAX_SCANNED => {
            map!(words, a, |word| listed.iter().fold(0, |any, &one| any | u64::from(one == word as i64)));
        }
        Step::OneOfWords(a, ref listed) => map!(words, a, |word| listed.binary_search(&(word as i64)).is_ok().into()),
        Step::Reach { .. } => unreachable!("it makes no column"),
        Step::Connect { decider, parts } => connect(decider, parts.map(view), to!(words)),
        Step::IsNull(a) => {
            let given = &view(a).flags[..len];
            to!(words).lenient(move |row| ((given[row] & NULL).into(), given[row] & UNSURE));
        }
        Step::Choose { test, branches, is_decimal: true } => {
            to!(decimals).choose(view(test), branches.map(decimals_of))
        }
        Step::Choose { test, branches, is_decimal: false } => to!(words).choose(view(test), branches.map(words_of)),
        // SAFETY: the caller vouches for the operands of this and the next three.
        Step::NumericToDecimal(a) => unsafe {
            to!(decimals).of_contents([view(a)], live, |[stored]| numeric::decimal(stored))
        },
        // SAFETY: see above.
        Step::OneOfStrings { value, ref strings, is_padded } => unsafe {
            to!(words).of_contents([view(value)], live, |[string]| {
                let string = trimmed(string, is_padded);
                Some(u64::from(match strings.len() {
                    ..=MAX_SCANNED => strings.iter().any(|listed| same(listed, string)),
                    _ => strings.binary_search_by(|listed| listed[..].cmp(string)).is_ok(),
                }))
            });
        },
        // SAFETY: see above.
        Step::SameStrings { values, is_padded } => unsafe {
            let test = |[a, b]: [&[u8]; 2]| Some((trimmed(a, is_padded) == trimmed(b, is_padded)).into());
            to!(words).of_contents(values.map(view), live, test);
        },
        // SAFETY: see above.
        Step::Like(a, ref pattern) => unsafe {
            to!(words).of_contents([view(a)], live, |[string]| Some(pattern.matches(string).into()));
        },
    }
}
