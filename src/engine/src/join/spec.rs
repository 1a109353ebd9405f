//! A caller's description of one join.

use serde::{Deserialize, Serialize};

use super::kind::Kind;
use crate::rows::Field;

/// A row's NULL keys are a bit each in one word.
pub const MAX_KEYS: usize = 64;
/// INTERSECT notes the inputs that held a row as a bit each in one word.
pub const MAX_INPUTS: usize = 63;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum NullRule {
    /// As `a = b`.
    MatchesNothing,
    /// As `a IS NOT DISTINCT FROM b`.
    MatchesNull,
    /// As `(a = b) IS NOT FALSE`. Allowed for `Anti` and `Mark`, and for
    /// their reverse forms with one key and no [`MatchCheck::Residual`].
    MatchesAnything,
}

/// Two keys are equal when their bytes are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key {
    pub field: Field,
    pub nulls: NullRule,
}

/// What the host must still check of two rows with equal keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MatchCheck {
    Nothing,
    /// Key confirmation: some keys are only hashes, so the values must be compared, under the keys' NULL rules.
    Keys,
    /// Any other condition on the two rows alone, such as `a.x < b.x` in `ON a.id = b.id AND a.x < b.x`.
    Residual,
}

#[derive(Clone, Debug, Default)]
pub struct SideSpec {
    /// The columns of this side's batches.
    pub fields: Vec<Field>,
    /// The column that holds each key. Keys that share a column may differ only in the width of an integer.
    pub keys: Vec<usize>,
    /// The columns that the output or [`Inputs::confirm`](super::Inputs::confirm) reads.
    pub payload: Vec<usize>,
}

#[derive(Clone, Debug)]
pub struct Spec {
    pub kind: Kind,
    pub keys: Vec<Key>,
    pub check: MatchCheck,
    /// Indexed by [`Side`](super::Side). The sides of a set operation have the same fields.
    pub sides: [SideSpec; 2],
    /// For each input, whether the participants each read a share of it. If
    /// not, one of them reads it all. Input 0 is the build side; only a set
    /// operation has more than one probe input.
    pub split: Vec<bool>,
}

impl Spec {
    /// Packed keys are compared without checks, so both sides must have every key, and no column may be read both as
    /// an integer and as an address.
    pub(super) fn keys_are_consistent(&self) -> bool {
        self.sides.iter().all(|side| {
            let keys = || side.keys.iter().zip(self.keys.iter().map(|key| std::mem::discriminant(&key.field)));
            side.keys.len() == self.keys.len()
                && keys().all(|(column, form)| keys().all(|(other, its_form)| column != other || form == its_form))
        })
    }
}
