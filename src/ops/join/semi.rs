//! `WinnowDedupSemi`, `WinnowAnti` and their reverse forms: IN, EXISTS and NOT EXISTS.
//!
//! | A row with a NULL key | Outer | Subquery |
//! |---|---|---|
//! | semi join | dropped | dropped |
//! | anti join | returned | dropped |
//!
//! The forward nodes hash the subquery's distinct keys. The reverse nodes hash
//! the outer rows and give each a match bit. With no equality, the reverse node
//! is a nested loop from which matched outer rows drop out.

use std::ffi::CStr;

use winnow_engine::join::Kind;

use super::shape::{INNER, JoinType, OUTER, Proposal, Shape, directions};
use crate::analysis::{Reason, require, require_on};
use crate::pg::settings::ENABLE_SEMI_JOIN;

pub const SEMI: &CStr = c"WinnowDedupSemi";
pub const SEMI_REVERSE: &CStr = c"WinnowDedupSemiReverse";
pub const ANTI: &CStr = c"WinnowAnti";
pub const ANTI_REVERSE: &CStr = c"WinnowAntiReverse";

pub fn propose(join: &Shape) -> Result<Vec<Proposal>, Reason> {
    require(!join.is_rewritten && join.null_aware_keys == 0, Reason::NotServed)?;
    // `DELETE FROM t WHERE k IN (SELECT k FROM s)` returns the matched row's ctid, for EvalPlanQual.
    let (forward, reverse) = match (join.join_type, join.returns_inner_columns) {
        (JoinType::Semi, false) => ((SEMI, Kind::Semi), (SEMI_REVERSE, Kind::ReverseSemi)),
        (JoinType::Semi, true) => ((SEMI, Kind::SemiPaired), (SEMI_REVERSE, Kind::ReverseSemiPaired)),
        (JoinType::Anti, _) => ((ANTI, Kind::Anti), (ANTI_REVERSE, Kind::ReverseAnti)),
        _ => return Err(Reason::NotServed),
    };
    require_on(&ENABLE_SEMI_JOIN)?;
    require(!join.can_fail_past_match, Reason::CouldFail)?;
    directions(
        (join.keys > 0).then(|| Proposal::new(forward.0, forward.1, INNER)),
        (!join.must_stream_outer).then(|| Proposal::new(reverse.0, reverse.1, OUTER)),
    )
}
