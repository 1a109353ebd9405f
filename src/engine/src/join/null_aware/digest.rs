//! Keys as one word a column, so that any subset of the columns can be hashed.

use crate::hash::Hasher;
use crate::join::kind::Side;
use crate::join::plan::Plan;
use crate::join::spec::NullRule;
use crate::rows::{Batch, Field, value_bytes};

/// An integer is its own digest. Equal digests of other values prove nothing.
///
/// A NULL has the digest of a zero or an empty string. So if any key's NULLs match only each other, a row has one more
/// word, with the mask of those that it has.
#[derive(Default)]
pub struct Digests {
    width: usize,
    words: Vec<u64>,
    pub masks: Vec<u64>,
}

impl Digests {
    /// # Safety
    /// The batch must be a valid batch of this side, keys included.
    pub unsafe fn compute(&mut self, plan: &Plan, side: Side, batch: &Batch) {
        self.width = width(plan);
        self.words.resize(batch.len * self.width, 0);
        for (index, (key, &column)) in plan.spec.keys.iter().zip(&plan.spec.sides[side as usize].keys).enumerate() {
            let column = &batch.columns[column];
            let digests = self.words.chunks_exact_mut(self.width).map(|row| &mut row[index]);
            if let Field::Word(_) = key.field {
                digests.zip(&column.words).for_each(|(digest, &word)| *digest = word);
            } else {
                for (row, digest) in digests.enumerate() {
                    // SAFETY: the row is one of the batch, and the column has the key's field.
                    *digest = plan.hasher.bytes(unsafe { value_bytes(column, key.field, row) });
                }
            }
        }
        if self.width > plan.spec.keys.len() {
            for (row, digests) in self.words.chunks_exact_mut(self.width).enumerate() {
                digests[self.width - 1] = null_safe_nulls(plan, side, batch, row);
            }
        }
        plan.null_masks(side, batch, &mut self.masks);
        self.masks.resize(batch.len, 0);
    }

    #[inline]
    pub fn of(&self, row: usize) -> &[u64] {
        &self.words[row * self.width..][..self.width]
    }

    /// What [`hash_without`] gives for each of the rows, a column at a time.
    pub fn hash_without(&self, plan: &Plan, rows: &[u32], skipped: u64, hashes: &mut Vec<u64>) {
        hashes.clear();
        hashes.resize(rows.len(), 0);
        for index in (0..self.width).filter(|&index| !is_in(skipped, index)) {
            let (hasher, width, words) = (plan.hasher, self.width, self.words.as_slice());
            let digests = rows.iter().map(|&row| words[row as usize * width + index]);
            hashes.iter_mut().zip(digests).for_each(|(hash, digest)| *hash = extend(&hasher, *hash, digest));
        }
    }
}

/// The words in a row's digests.
pub fn width(plan: &Plan) -> usize {
    plan.spec.keys.len() + usize::from(plan.spec.keys.iter().any(|key| key.nulls == NullRule::MatchesNull))
}

/// The mask of the row's NULL keys that match only a NULL.
pub fn null_safe_nulls(plan: &Plan, side: Side, batch: &Batch, row: usize) -> u64 {
    let keys = plan.spec.keys.iter().zip(&plan.spec.sides[side as usize].keys);
    keys.rev().fold(0, |mask, (key, &column)| {
        mask << 1 | u64::from(key.nulls == NullRule::MatchesNull && batch.columns[column].nulls[row])
    })
}

/// The word after the keys may have the index 64.
#[inline]
fn is_in(mask: u64, index: usize) -> bool {
    mask.unbounded_shr(index as u32) & 1 == 1
}

/// The hash of the columns outside the mask `skipped`.
#[inline]
pub fn hash_without(plan: &Plan, digests: &[u64], skipped: u64) -> u64 {
    let kept = digests.iter().enumerate().filter(|&(index, _)| !is_in(skipped, index));
    kept.fold(0, |hash, (_, &digest)| extend(&plan.hasher, hash, digest))
}

#[inline]
fn extend(hasher: &Hasher, hash: u64, digest: u64) -> u64 {
    hasher.word(hash.rotate_left(29) ^ digest)
}

#[inline]
pub fn equal_without(a: &[u64], b: &[u64], skipped: u64) -> bool {
    a.iter().zip(b).enumerate().all(|(index, (a, b))| a == b || is_in(skipped, index))
}
