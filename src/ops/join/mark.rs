//! `WinnowMark`: IN, NOT IN or EXISTS as a value, under OR, in CASE or in a select list.
//!
//! | `x IN (subquery)` | |
//! |---|---|
//! | some row equals x | true |
//! | none does, but one could if NULLs were filled in | NULL |
//! | otherwise, and always for an empty subquery | false |
//!
//! Left to stock: what NOT IN leaves to it, and a sublink that could raise an error
//! where stock might never have evaluated it.

use std::ffi::CStr;

use winnow_engine::join::Kind;

use super::shape::{INNER, OUTER, Proposal, Shape, directions};
use crate::analysis::Reason;

pub const NAME: &CStr = c"WinnowMark";

/// Only a rewrite makes such a join, and that has looked at the settings.
pub fn propose(join: &Shape) -> Result<Vec<Proposal>, Reason> {
    directions(
        Some(Proposal::new(NAME, Kind::Mark, INNER)),
        (join.keys > 0 && join.can_hash_outer()).then(|| Proposal::new(NAME, Kind::ReverseMark, OUTER)),
    )
}
