//! The order of `numeric` values, a key in which 1.0 and 1.00 are the same, and their form as decimals.
//!
//! The stored format is fixed, since pg_upgrade keeps data files. It is a 16-bit
//! header, in the long form a 16-bit weight, and then digits in base 10,000.

use std::cmp::Ordering;
use std::hint::select_unpredictable;

use pgrx::pg_sys::varlena;
use pgrx::varlena::{varatt_is_1b, varsize_1b};
use winnow_engine::rows::{Column, Decimal, POWERS_OF_TEN, copy_bytes};

use super::datum::Arena;

const FORM_MASK: u16 = 0xC000;
const LONG_NEGATIVE: u16 = 0x4000;
const SHORT: u16 = 0x8000;
/// NaN and the infinities, told apart by the top four bits.
const SPECIAL: u16 = 0xC000;
const SPECIAL_MASK: u16 = 0xF000;
const SHORT_NEGATIVE: u16 = 0x2000;
const SHORT_WEIGHT_BITS: u32 = 7;
const SHORT_SCALE_BITS: u32 = 6;

const NOT_A_NUMBER: u16 = 0xC000;
const INFINITY: u16 = 0xD000;

/// A value with no zero at either end of its digits. Zero has no digits, and no sign or weight.
pub struct Parts<'a> {
    /// 1 if it is negative, or the header of a special value.
    sign: u16,
    weight: i16,
    digits: &'a [u8],
}

impl<'a> Parts<'a> {
    #[inline(always)]
    pub fn of(stored: &'a [u8]) -> Self {
        let word = |index: usize| u16::from_ne_bytes([stored[2 * index], stored[2 * index + 1]]);
        let header = word(0);
        let (sign, mut weight, mut digits) = match header & FORM_MASK {
            SPECIAL => return Self { sign: header & SPECIAL_MASK, weight: 0, digits: &[] },
            SHORT => (u16::from(header & SHORT_NEGATIVE != 0), short_weight(header), &stored[2..]),
            form => (u16::from(form == LONG_NEGATIVE), word(1) as i16, &stored[4..]),
        };
        while let [0, 0, rest @ ..] = digits {
            (weight, digits) = (weight.wrapping_sub(1), rest);
        }
        while let [rest @ .., 0, 0] = digits {
            digits = rest;
        }
        if digits.is_empty() { Self { sign: 0, weight: 0, digits } } else { Self { sign, weight, digits } }
    }

    /// From minus infinity, through negative, zero and positive, to infinity and NaN.
    fn rank(&self) -> i8 {
        match self.sign {
            0 => (!self.digits.is_empty()).into(),
            1 => -1,
            INFINITY => 2,
            NOT_A_NUMBER => 3,
            _ => -2,
        }
    }

    #[inline]
    pub fn compare(&self, other: &Self) -> Ordering {
        let digits = |of: &Self| of.digits.as_chunks().0.iter().map(|&digit| u16::from_ne_bytes(digit));
        self.rank().cmp(&other.rank()).then_with(|| {
            let sizes = self.weight.cmp(&other.weight).then_with(|| digits(self).cmp(digits(other)));
            if self.sign == 1 { sizes.reverse() } else { sizes }
        })
    }
}

/// The size of the key of a value with up to two digits.
pub const SHORT_KEY: usize = 8;

/// A short key goes in `space`, and a longer one in the arena.
#[inline(always)]
pub fn key<'a>(stored: &[u8], space: &'a mut [u8; SHORT_KEY], arena: &'a mut Arena) -> &'a [u8] {
    let Parts { sign, weight, digits } = Parts::of(stored);
    let len = 4 + digits.len();
    let key = if len <= SHORT_KEY { &mut space[..len] } else { arena.allocate(len) };
    key[..4].copy_from_slice(&(u32::from(sign) << 16 | u32::from(weight as u16)).to_ne_bytes());
    match digits.len() {
        2 => key[4..6].copy_from_slice(&digits[..2]),
        _ => copy_bytes(&mut key[4..], digits),
    }
    key
}

/// The same key, as part of a longer one.
pub fn append_key(stored: &[u8], key: &mut Vec<u8>) {
    let Parts { sign, weight, digits } = Parts::of(stored);
    key.extend([sign.to_ne_bytes(), weight.to_ne_bytes()].as_flattened().iter().chain(digits));
}

/// The number of decimal places that a value shows, which is all that its key leaves out.
#[inline]
pub fn scale(stored: &[u8]) -> u16 {
    let header = u16::from_ne_bytes([stored[0], stored[1]]);
    match header & FORM_MASK {
        SPECIAL => 0,
        SHORT => (header >> SHORT_WEIGHT_BITS) % (1 << SHORT_SCALE_BITS),
        _ => header & !FORM_MASK,
    }
}

/// Appends the stored form of the value that has this key and scale.
pub fn from_key(key: &[u8], scale: u16, stored: &mut Vec<u8>) {
    let (start, digits) = key.split_first_chunk().expect("a key has a sign and a weight");
    write(((u32::from_ne_bytes(*start) >> 16) as u16, u32::from_ne_bytes(*start) as i16), digits, scale, stored);
}

fn write((sign, weight): (u16, i16), digits: &[u8], scale: u16, stored: &mut Vec<u8>) {
    let weight_bits = weight as u16 % (1 << SHORT_WEIGHT_BITS);
    let header: &[u16] = if sign > 1 {
        &[sign]
    } else if scale < 1 << SHORT_SCALE_BITS && short_weight(weight_bits) == weight {
        &[SHORT | (sign * SHORT_NEGATIVE) | scale << SHORT_WEIGHT_BITS | weight_bits]
    } else {
        &[(sign * LONG_NEGATIVE) | scale, weight as u16]
    };
    stored.extend(header.iter().flat_map(|word| word.to_ne_bytes()));
    stored.extend_from_slice(digits);
}

/// Up to eight digits make an integer, of which the value's own is a multiple by ten to one of these powers.
const EXPONENTS: std::ops::RangeInclusive<i32> = -32..=2;

/// For each of those, a shift and a factor. A division that leaves nothing over is a product with an inverse.
/// The low half of a factor does the same for a word.
const RESCALINGS: [(u32, u128); 35] = {
    const INVERSE_OF_FIVE: u128 = 0xCCCC_CCCC_CCCC_CCCC_CCCC_CCCC_CCCC_CCCD;
    let (mut all, mut index) = ([(0, 0); 35], 0);
    while index < all.len() {
        all[index] = match index as i32 + *EXPONENTS.start() {
            exponent @ 0.. => (0, 10u128.pow(exponent as u32)),
            exponent => (-exponent as u32, INVERSE_OF_FIVE.wrapping_pow(-exponent as u32)),
        };
        index += 1;
    }
    all
};

/// For the integer that the first `count` digits make.
#[inline(always)]
fn rescaling(header: u16, count: usize, scale: u32) -> Option<(u32, u128)> {
    let exponent = 4 * (i32::from(short_weight(header)) + 1 - count as i32) + scale as i32;
    RESCALINGS.get(exponent.wrapping_sub(*EXPONENTS.start()) as usize).copied()
}

/// `None` for NaN, the infinities, and a value with too many digits. It does not branch on how many a short one has.
#[inline(always)]
pub fn decimal(stored: &[u8]) -> Option<Decimal> {
    let words = stored.as_chunks::<2>().0;
    let header = u16::from_ne_bytes(*words.first()?);
    let scale = u32::from((header >> SHORT_WEIGHT_BITS) % (1 << SHORT_SCALE_BITS));
    let is_short = header & FORM_MASK == SHORT && words.len() <= 9;
    let Some((shift, factor)) = rescaling(header, 8, scale).filter(|_| is_short) else { return long_decimal(stored) };
    let digit = |index: usize| {
        let place = select_unpredictable(index < words.len(), words.as_ptr().wrapping_add(index), &[0; 2]);
        // SAFETY: it is one of the words, or the zero.
        u64::from(u16::from_ne_bytes(unsafe { *place }))
    };
    let four = |at: usize| (digit(at) * 10_000 + digit(at + 1)) * 100_000_000 + digit(at + 2) * 10_000 + digit(at + 3);
    let all = u128::from(four(1)) * POWERS_OF_TEN[16] as u128 + u128::from(four(5));
    let size = (all >> (shift % 64)).wrapping_mul(factor) as i128;
    Decimal::new(select_unpredictable(header & SHORT_NEGATIVE != 0, -size, size), scale)
}

/// Reads values of one scale that have a one-byte header, the short form and up to four digits, as most stored ones do.
pub struct Narrow {
    pub scale: u32,
    /// The bits of a header that say the form and the scale.
    pattern: u16,
}

impl Narrow {
    const PATTERN_MASK: u16 = FORM_MASK | ((1 << SHORT_SCALE_BITS) - 1) << SHORT_WEIGHT_BITS;

    /// The header and the size of a value with up to `N` digits.
    ///
    /// # Safety
    /// The word must be the address of a live numeric.
    #[inline(always)]
    unsafe fn start<const N: usize>(value: u64) -> Option<(u16, usize)> {
        let value = value as *const varlena;
        // SAFETY: the caller vouches for it. The size in a one-byte header is 1 for a value that is stored elsewhere.
        unsafe {
            let size = Some(varsize_1b(value)).filter(|size| varatt_is_1b(value) && (3..=3 + 2 * N).contains(size))?;
            Some((value.cast::<u16>().byte_add(1).read_unaligned(), size))
        }
    }

    /// # Safety
    /// The word must be the address of a live numeric.
    pub unsafe fn like(value: u64) -> Option<Self> {
        // SAFETY: the caller vouches for it.
        let (header, _) = unsafe { Self::start::<4>(value) }.filter(|(header, _)| header & FORM_MASK == SHORT)?;
        let scale = u32::from(scale(&header.to_ne_bytes()));
        ((scale as usize) < POWERS_OF_TEN.len()).then_some(Self { scale, pattern: header & Self::PATTERN_MASK })
    }

    /// The value times ten to the scale. `None` also if it has more than `N` digits, which is two or four.
    ///
    /// # Safety
    /// The word must be the address of a live numeric.
    #[inline(always)]
    pub unsafe fn digits<const N: usize>(&self, value: u64) -> Option<i64> {
        // SAFETY: the caller vouches for it.
        let (header, size) =
            unsafe { Self::start::<N>(value) }.filter(|(header, _)| header & Self::PATTERN_MASK == self.pattern)?;
        let (shift, factor) = rescaling(header, N, self.scale)?;
        let digit = |index: usize| {
            let place = select_unpredictable(2 * index + 1 < size, (value as usize + 1 + 2 * index) as *const u16, &0);
            // SAFETY: it is one of the digits, or the zero.
            u64::from(unsafe { place.read_unaligned() })
        };
        let all = (1..=N).fold(0, |all, index| all * 10_000 + digit(index));
        let size = (all >> shift).wrapping_mul(factor as u64) as i64;
        Some(select_unpredictable(header & SHORT_NEGATIVE != 0, -size, size))
    }
}

#[inline(never)]
fn long_decimal(stored: &[u8]) -> Option<Decimal> {
    let Parts { sign: sign @ ..=1, weight, digits } = Parts::of(stored) else { return None };
    (digits.len() <= 22 && usize::from(scale(stored)) < POWERS_OF_TEN.len()).then_some(())?;
    let digits = digits.as_chunks::<2>().0;
    let (scale, count) = (scale(stored), digits.len() as i32);
    let exponent = if count == 0 { 0 } else { 4 * (i32::from(weight) + 1 - count) + i32::from(scale) };
    let word =
        |digits: &[[u8; 2]]| digits.iter().fold(0, |word, &digit| word * 10_000 + u64::from(u16::from_ne_bytes(digit)));
    // Four digits fit a word, and nine cannot overflow.
    let (first, rest) = digits.split_at(digits.len() % 4);
    let append = |size: i128, digits: &[[u8; 2]; 4]| {
        let shifted = if count <= 9 { size * POWERS_OF_TEN[16] } else { size.checked_mul(POWERS_OF_TEN[16])? };
        shifted.checked_add(word(digits).into())
    };
    let size = rest.as_chunks().0.iter().try_fold(word(first).into(), append)?;
    let power = *POWERS_OF_TEN.get(exponent.unsigned_abs() as usize)?;
    let size = match exponent {
        0 => size,
        ..0 => size / power,
        _ => size.checked_mul(power)?,
    };
    Decimal::new(if sign == 1 { -size } else { size }, scale.into())
}

/// Makes a row of a column the numeric with this value, in the form that PostgreSQL would give it.
#[inline]
pub fn put(value: Decimal, column: &mut Column, row: usize, arena: &mut Arena) {
    let (scale, mut size) = (value.scale(), value.digits().unsigned_abs());
    // From the last digit on. That has only the places that the scale leaves over.
    let (mut digits, mut count) = ([0u16; 12], 0);
    let mut take = |base: u64, factor: u64, size: &mut u128| {
        let (rest, digit) = match u64::try_from(*size) {
            Ok(small) => ((small / base).into(), small % base),
            Err(_) => (*size / u128::from(base), (*size % u128::from(base)) as u64),
        };
        (digits[count], count, *size) = ((digit * factor) as u16, count + 1, rest);
    };
    match scale % 4 {
        0 => {}
        1 => take(10, 1000, &mut size),
        2 => take(100, 100, &mut size),
        _ => take(1000, 10, &mut size),
    }
    while size > 0 {
        take(10_000, 1, &mut size);
    }
    let digits = &digits[digits[..count].iter().position(|&digit| digit != 0).unwrap_or(count)..count];
    let weight = if digits.is_empty() { 0 } else { count as i16 - 1 - scale.div_ceil(4) as i16 };
    let sign = if value.digits() < 0 { SHORT_NEGATIVE } else { 0 };
    let header = SHORT | sign | (scale as u16) << SHORT_WEIGHT_BITS | (weight as u16 % (1 << SHORT_WEIGHT_BITS));
    let stored = arena.allocate_varlena(2 + 2 * digits.len(), column, row).as_chunks_mut().0;
    stored
        .iter_mut()
        .zip([&header].into_iter().chain(digits.iter().rev()))
        .for_each(|(to, word)| *to = word.to_ne_bytes());
}

/// Appends the stored form of a sum. False, with nothing appended, for one that is not finite or could overflow.
pub fn add(addends: [&[u8]; 2], places: &mut Vec<i16>, stored: &mut Vec<u8>) -> bool {
    const BASE: i16 = 10_000;
    let (scale, mut parts) = (scale(addends[0]).max(scale(addends[1])), addends.map(Parts::of));
    let top = i32::from(parts[0].weight.max(parts[1].weight)) + 1;
    if parts.iter().any(|part| part.sign > 1) || top > i16::MAX.into() {
        return false;
    }
    let is_smaller = || Parts { sign: 0, ..parts[0] }.compare(&Parts { sign: 0, ..parts[1] }).is_lt();
    if parts[0].sign != parts[1].sign && is_smaller() {
        parts.swap(0, 1);
    }
    places.clear();
    for part in &parts {
        let (start, sign) = ((top - i32::from(part.weight)) as usize, if part.sign == parts[0].sign { 1 } else { -1 });
        places.resize(places.len().max(start + part.digits.len() / 2), 0);
        let digits = places[start..].iter_mut().zip(part.digits.as_chunks().0);
        digits.for_each(|(place, &digit)| *place += sign * i16::from_ne_bytes(digit));
    }
    places.iter_mut().rfold(0, |carry, place| {
        let next = i16::from(*place + carry >= BASE) - i16::from(*place + carry < 0);
        *place += carry - next * BASE;
        next
    });
    let (first, last) = (places.iter().position(|&place| place != 0), places.iter().rposition(|&place| place != 0));
    match first.zip(last) {
        Some((first, last)) => {
            write(
                (parts[0].sign, (top - first as i32) as i16),
                bytemuck::cast_slice(&places[first..=last]),
                scale,
                stored,
            );
        }
        None => write((0, 0), &[], scale, stored),
    }
    true
}

fn short_weight(header: u16) -> i16 {
    (header as i16) << (16 - SHORT_WEIGHT_BITS) >> (16 - SHORT_WEIGHT_BITS)
}
