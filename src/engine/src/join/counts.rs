//! The counts of a set operation.
//!
//! A group is the first build row with its key. Its count word starts as the
//! number of its copies for the ALL forms, and as 1 for the others. In a row
//! that was merged into a group it is 0. Without ALL only one bit for each input is used,
//! and in a perfect hash table several groups share a word.
//!
//! | Kind | A probe row of input `n` | Copies returned |
//! |---|---|---|
//! | EXCEPT | clears bit 0 of the count | that bit |
//! | EXCEPT ALL | takes 1 from the count | the count, if positive |
//! | INTERSECT | sets bit `n` of the count | 1 if every bit is set |
//! | INTERSECT ALL | adds 1 to the `n`th word after the count | the least of the words |

use std::sync::atomic::Ordering::Relaxed;

use super::env::Env;
use super::kind::Kind;
use super::plan::Plan;
use crate::rows::Row;

/// Counts probe rows. Each entry of `groups` has the lowest bit of one count, or without ALL of several, in a row.
/// Returns how many groups now have no copies left (EXCEPT), or have now been seen in every input so far (INTERSECT).
///
/// # Safety
/// Each entry must be at a live build row or at a cell of the shared perfect hash table.
pub unsafe fn count(env: &Env, input: usize, groups: impl Iterator<Item = (Row, u64)>) -> u64 {
    let word = env.plan.count_word;
    // A plain load first spares the locked instruction once a group is settled.
    // SAFETY: a row or a cell has the count words of its kind, and all access to them is now atomic.
    unsafe {
        match env.plan.spec.kind {
            Kind::Intersect => {
                let newly_complete =
                    |count: u64| (0..input).fold(!count >> input, |all, earlier| all & count >> earlier);
                groups
                    .filter(|&(row, bits)| !row.state(word).load(Relaxed) >> input & bits != 0)
                    .map(|(row, bits)| newly_complete(row.state(word).fetch_or(bits << input, Relaxed)) & bits)
                    .map(|changed| u64::from(changed.count_ones()))
                    .sum()
            }
            Kind::Except => groups
                .filter(|&(row, bits)| row.state(word).load(Relaxed) & bits != 0)
                .map(|(row, bits)| u64::from((row.state(word).fetch_and(!bits, Relaxed) & bits).count_ones()))
                .sum(),
            Kind::IntersectAll => {
                let is_first = |(row, _): &(Row, u64)| {
                    let [before, own] = [word + input - 1, word + input].map(|index| row.state(index));
                    own.load(Relaxed) < row.state(word).load(Relaxed)
                        && own.fetch_add(1, Relaxed) == 0
                        && before.load(Relaxed) > 0
                };
                groups.filter(is_first).count() as u64
            }
            _ => {
                let counts = groups.map(|(row, _)| row.state(word));
                counts.filter(|count| count.load(Relaxed) as i64 > 0 && count.fetch_sub(1, Relaxed) == 1).count() as u64
            }
        }
    }
}

/// For the group whose count starts at this one bit.
///
/// # Safety
/// As for an entry of [`count`].
pub unsafe fn copies(plan: &Plan, (row, bit): (Row, u64)) -> u64 {
    let inputs = plan.spec.split.len();
    // SAFETY: as in `count`.
    let word = |index: usize| unsafe { row.state(plan.count_word + index) }.load(Relaxed);
    match plan.spec.kind {
        Kind::Intersect => u64::from(!word(0) & (((1 << inputs) - 1) * bit) == 0),
        Kind::Except => u64::from(word(0) & bit != 0),
        Kind::IntersectAll => (0..inputs).map(word).min().unwrap_or(0),
        _ => (word(0) as i64).max(0) as u64,
    }
}
