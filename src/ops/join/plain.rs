//! `WinnowHashJoin`: a hybrid grace hash join.
//!
//! | A row with a NULL key, or one that the Bloom filter rules out | Outer | Inner |
//! |---|---|---|
//! | inner join | dropped | dropped |
//! | left join | returned with NULLs | dropped |
//! | right join | dropped | returned with NULLs |
//! | full join | returned with NULLs | returned with NULLs |
//!
//! The planner offers each join in both orders, so the inner side is always the one hashed.
//!
//! Left to stock: joins with no hashable equality, and joins that a foreign server could run.

use std::ffi::CStr;

use winnow_engine::join::Kind;

use super::shape::{INNER, JoinType, Proposal, Shape};
use crate::analysis::{Reason, require, require_on};
use crate::pg::settings::ENABLE_HASH_JOIN;

pub const NAME: &CStr = c"WinnowHashJoin";

pub fn propose(join: &Shape) -> Result<Vec<Proposal>, Reason> {
    let (kind, label) = match join.join_type {
        // With at most one match for each outer row, the table needs no chains and may be a bitmap.
        JoinType::Inner if join.inner_is_unique && join.returns_inner_columns => (Kind::SemiPaired, "Inner"),
        JoinType::Inner if join.inner_is_unique => (Kind::Semi, "Inner"),
        JoinType::Inner => (Kind::Inner, "Inner"),
        JoinType::Left => (Kind::ProbeOuter, "Left"),
        JoinType::Right => (Kind::BuildOuter, "Right"),
        JoinType::Full => (Kind::Full, "Full"),
        JoinType::Semi | JoinType::Anti | JoinType::Mark => return Err(Reason::NotServed),
    };
    require_on(&ENABLE_HASH_JOIN)?;
    require(join.keys > 0, Reason::NoEquality)?;
    Ok(vec![Proposal::new(NAME, kind, INNER).labelled(label)])
}
