//! Exact decimal numbers of up to 35 digits, with the scales that SQL gives to results.

use std::cmp::Ordering;

/// A quotient has at least this many significant digits.
const QUOTIENT_DIGITS: i32 = 16;
const SCALE_BITS: u32 = 8;

pub const POWERS_OF_TEN: [i128; 39] = {
    let (mut powers, mut index) = ([1; 39], 1);
    while index < powers.len() {
        powers[index] = 10 * powers[index - 1];
        index += 1;
    }
    powers
};

/// `checked_mul`, which is slow, but for a second factor that is a word and a result that is far from overflowing.
#[inline(always)]
fn product(a: i128, b: i128) -> Option<i128> {
    let upper = ((a >> 64) as i64 ^ (a >> 127) as i64).checked_mul(b as i64);
    if (-1 << 61..1 << 61).contains(&b) && upper.is_some_and(|upper| upper.unsigned_abs() < 1 << 61) {
        return Some(a.wrapping_mul((b as i64).into()));
    }
    std::hint::cold_path();
    a.checked_mul(b)
}

/// An integer of 120 bits, above one more than the number of its digits that follow the point.
///
/// All zeros is [`Decimal::NONE`]. An operation gives `None` if its result does not fit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Decimal(i128);

impl Decimal {
    /// No value. It adds nothing to a sum.
    pub const NONE: Decimal = Decimal(0);

    #[inline(always)]
    pub fn new(digits: i128, scale: u32) -> Option<Self> {
        let fits = digits << SCALE_BITS >> SCALE_BITS == digits && (scale as usize) < POWERS_OF_TEN.len();
        fits.then_some(Self(digits << SCALE_BITS | i128::from(scale + 1)))
    }

    #[inline(always)]
    pub fn of_integer(value: i64) -> Self {
        Self::of_word(value, 0)
    }

    /// The scale must be at most 38.
    #[inline(always)]
    pub fn of_word(digits: i64, scale: u32) -> Self {
        Self::from_words(Self::words_of(digits, scale))
    }

    /// The same as words, in a form that a loop can vectorise.
    #[inline(always)]
    pub fn words_of(digits: i64, scale: u32) -> [u64; 2] {
        debug_assert!((scale as usize) < POWERS_OF_TEN.len());
        [(digits << SCALE_BITS) as u64 | u64::from(scale + 1), (digits >> (64 - SCALE_BITS)) as u64]
    }

    #[inline(always)]
    pub fn from_words([low, high]: [u64; 2]) -> Self {
        Self(i128::from(high as i64) << 64 | i128::from(low))
    }

    #[inline(always)]
    pub fn words(self) -> [u64; 2] {
        [self.0 as u64, (self.0 >> 64) as u64]
    }

    #[inline(always)]
    pub fn is_some(self) -> bool {
        self.0 as u8 != 0
    }

    #[inline(always)]
    pub fn digits(self) -> i128 {
        self.0 >> SCALE_BITS
    }

    #[inline(always)]
    pub fn scale(self) -> u32 {
        u32::from(self.0 as u8).saturating_sub(1)
    }

    /// The digits and the scale of most values have room in one word, and then no operation on two can overflow.
    #[inline(always)]
    fn short(self) -> Option<(i64, u32)> {
        let word = self.0 as i64;
        (i128::from(word) == self.0 && word as u8 <= 19).then_some((word >> SCALE_BITS, self.scale()))
    }

    /// The digits of both at the greater scale.
    #[inline(always)]
    fn aligned(self, other: Self) -> Option<(i128, i128, u32)> {
        let scale = self.scale().max(other.scale());
        let power = *POWERS_OF_TEN.get(self.scale().abs_diff(other.scale()) as usize)?;
        let widen = |value: Self| match i64::try_from(value.0).ok().zip(i64::try_from(power).ok()) {
            Some((word, power)) => Some(i128::from(word >> SCALE_BITS) * i128::from(power)),
            None => product(value.digits(), power),
        };
        match self.scale() == scale {
            true => Some((self.digits(), widen(other)?, scale)),
            false => Some((widen(self)?, other.digits(), scale)),
        }
    }

    /// `None` also if the scales differ.
    #[inline(always)]
    pub fn plus_alike(self, other: Self) -> Option<Self> {
        let is_alike = (self.0 as u8 == other.0 as u8) | !other.is_some();
        self.0.checked_add(other.0 & !0xFF).filter(|_| is_alike).map(Self)
    }

    #[inline(always)]
    pub fn plus(self, other: Self) -> Option<Self> {
        if (self.0 as u8 == other.0 as u8) | !other.is_some() {
            return self.plus_alike(other);
        }
        let (a, b, scale) = self.aligned(other)?;
        Self::new(a.checked_add(b)?, scale)
    }

    #[inline(always)]
    pub fn minus(self, other: Self) -> Option<Self> {
        if self.0 as u8 == other.0 as u8 {
            return self.0.checked_sub(other.0 & !0xFF).map(Self);
        }
        let (a, b, scale) = self.aligned(other)?;
        Self::new(a.checked_sub(b)?, scale)
    }

    #[inline(always)]
    pub fn times(self, other: Self) -> Option<Self> {
        let digits = match (self.short(), other.short()) {
            (Some(a), Some(b)) => {
                return Some(Self((i128::from(a.0 << SCALE_BITS) * i128::from(b.0)) | i128::from(a.1 + b.1 + 1)));
            }
            (Some((short, _)), None) => product(other.digits(), short.into()),
            (None, _) => product(self.digits(), other.digits()),
        };
        Self::new(digits?, self.scale() + other.scale())
    }

    #[inline(always)]
    pub fn compare(self, other: Self) -> Option<Ordering> {
        self.aligned(other).map(|(a, b, _)| a.cmp(&b))
    }

    /// The position and the value of the first digit in base 10,000. Both are zero for zero.
    fn leading(self) -> (i32, u128) {
        let size = self.digits().unsigned_abs();
        let Some(last) = size.checked_ilog10().map(|last| last as i32) else { return (0, 0) };
        let exponent = last - self.scale() as i32;
        let excess = last - exponent.rem_euclid(4);
        let power = POWERS_OF_TEN[excess.unsigned_abs() as usize] as u128;
        (exponent.div_euclid(4), if excess > 0 { size / power } else { size * power })
    }

    /// The square root of a positive value, rounded at the same scale. `None` also if it has over 24 digits.
    pub fn root(self) -> Option<Self> {
        let power = POWERS_OF_TEN[self.scale() as usize];
        let estimate = Some((self.digits() as f64 * power as f64).sqrt()).filter(|root| (1.0..1e24).contains(root))?;
        // The squares may wrap around, but the estimate is so close that their difference does not.
        let (square, mut root) = (self.digits().wrapping_mul(power), estimate as i128);
        loop {
            let rest = square.wrapping_sub(root.wrapping_mul(root));
            if (0..=2 * root).contains(&rest) {
                return Self::new(root + i128::from(rest > root), self.scale());
            }
            root += rest.div_euclid(2 * root);
        }
    }

    /// Rounded half away from zero, at the scale that PostgreSQL chooses. `None` also for a divisor of zero.
    pub fn over(self, divisor: Self) -> Option<Self> {
        let ((weight, first), (divisor_weight, divisor_first)) = (self.leading(), divisor.leading());
        let weight = weight - divisor_weight - i32::from(first <= divisor_first);
        let scale = (QUOTIENT_DIGITS - 4 * weight).max(self.scale().max(divisor.scale()) as i32) as u32;
        let power = *POWERS_OF_TEN.get((scale + divisor.scale() - self.scale()) as usize)?;
        let (dividend, size) = (self.digits().checked_mul(power)?.unsigned_abs(), divisor.digits().unsigned_abs());
        let quotient = i128::try_from((dividend + size / 2).checked_div(size)?).ok()?;
        Self::new(quotient * self.digits().signum() * divisor.digits().signum(), scale)
    }
}
