//! `WinnowNotIn`: NOT IN as an anti join in which a NULL matches anything.
//!
//! | Subquery | Outer key is NULL | Outer key is a value |
//! |---|---|---|
//! | is empty | kept | kept |
//! | has no NULL | dropped | kept unless found |
//! | has a NULL | dropped | dropped |
//!
//! With several columns, a row is dropped if some row of the subquery equals it
//! wherever neither is NULL. Only a row that is NULL in every column decides the
//! whole query. A correlated subquery is judged for each outer row on its own rows.
//!
//! Left to stock: operators that are not strict or not hashable, volatile
//! functions and row locks, more than 64 columns, and a correlated subquery
//! that is more than FROM and WHERE.

use std::ffi::CStr;

use winnow_engine::join::Kind;

use super::shape::{INNER, OUTER, Proposal, Shape, directions};
use crate::analysis::{Reason, require_on};
use crate::pg::settings::ENABLE_NOT_IN;

pub const NAME: &CStr = c"WinnowNotIn";

pub fn propose(join: &Shape) -> Result<Vec<Proposal>, Reason> {
    require_on(&ENABLE_NOT_IN)?;
    directions(
        Some(Proposal::new(NAME, Kind::Anti, INNER)),
        (join.null_aware_keys > 0 && join.can_hash_outer()).then(|| Proposal::new(NAME, Kind::ReverseAnti, OUTER)),
    )
}
