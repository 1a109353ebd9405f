//! The order of `numeric` values, and a key in which 1.0 and 1.00 are the same.
//!
//! The stored format is fixed, since pg_upgrade keeps data files. It is a 16-bit
//! header, in the long form a 16-bit weight, and then digits in base 10,000.

use std::cmp::Ordering;

use winnow_engine::rows::copy_bytes;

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
    let (sign, weight) = ((u32::from_ne_bytes(*start) >> 16) as u16, u32::from_ne_bytes(*start) as i16);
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

fn short_weight(header: u16) -> i16 {
    (header as i16) << (16 - SHORT_WEIGHT_BITS) >> (16 - SHORT_WEIGHT_BITS)
}
