//! A count that is only compared with zero.
//!
//! ```sql
//! WHERE (SELECT count(*) FROM s WHERE s.k = t.k) = 0
//! WHERE NOT EXISTS (SELECT FROM s WHERE s.k = t.k)
//! ```
//!
//! The count is never NULL, and is zero just if there is no row. EXISTS stops at the first, and can become a join.

use std::ptr::null_mut;

use pgrx::pg_sys::{self, Aggref, Node, OpExpr, Query, SubLink, SubLinkType};

use super::sublink::is_plain_select;
use crate::analysis::failure::constant;
use crate::pg::{Pg, sys};

/// The sublink, and whether the comparison holds if it has a row.
pub fn recognise(node: Pg<Node>) -> Option<(Pg<SubLink>, bool)> {
    let comparison =
        node.cast::<OpExpr>().filter(|comparison| comparison.opno().to_u32() < pg_sys::FirstGenbkiObjectId)?;
    let [left, right] = comparison.args().exactly()?;
    let is_reversed = right.is::<SubLink>();
    let [link, bound] = if is_reversed { [right, left] } else { [left, right] };
    let link = link
        .cast::<SubLink>()
        .filter(|link| link.subLinkType() == SubLinkType::EXPR_SUBLINK && is_count(link.subquery()))?;
    let function = sys::function_name(sys::get_opcode(comparison.opno()));
    let relation = ["int84", "int48", "int8"].into_iter().find_map(|types| function.strip_prefix(types))?;
    let holds_with_rows = match (relation, is_reversed, constant(bound)?.constvalue().value()) {
        ("ne", _, 0) | ("gt", false, 0) | ("lt", true, 0) | ("ge", false, 1) | ("le", true, 1) => true,
        ("eq", _, 0) | ("le", false, 0) | ("ge", true, 0) | ("lt", false, 1) | ("gt", true, 1) => false,
        _ => return None,
    };
    Some((link, holds_with_rows))
}

fn is_count(query: Pg<Query>) -> bool {
    let counts_rows = |call: Pg<Aggref>| {
        call.aggfnoid().to_u32() == pg_sys::F_COUNT_ && call.aggfilter().is_none() && call.agglevelsup() == 0
    };
    // SAFETY: the copy is only walked, and outlives that.
    let is_plain_but_for_that =
        || unsafe { is_plain_select(Pg::new(&mut Query { hasAggs: false, ..*query.raw() }), false) };
    query.targetList().exactly().is_some_and(|[output]| output.expr().cast().is_some_and(counts_rows))
        && is_plain_but_for_that()
}

/// # Safety
/// The sublink must be one that `recognise` gave, in the rewriter's own copy of the statement.
pub unsafe fn into_exists(link: Pg<SubLink>, holds_with_rows: bool) -> Pg<Node> {
    // SAFETY: the caller vouches for it. Only the count could be sorted or made distinct.
    unsafe {
        set!(link.subquery(), hasAggs: false, targetList: null_mut(), sortClause: null_mut(), distinctClause: null_mut());
        set!(link, subLinkType: SubLinkType::EXISTS_SUBLINK);
    }
    if holds_with_rows { link.node() } else { sys::make_notclause(link.node()) }
}
