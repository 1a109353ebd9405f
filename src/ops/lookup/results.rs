//! A correlated scalar subquery that works through many rows for its one: `(SELECT avg(x) FROM b WHERE b.k = a.k)`.

use pgrx::pg_sys::{CteScan, NodeTag, Plan, SubLinkType};

use super::NAME;
use crate::analysis::plans::{Conduct, conduct_of, reads_record};
use crate::analysis::sites::{Call, Sites};
use crate::analysis::tree;
use crate::in_place::edit::Editor;
use crate::pg::{Pg, globals, settings};

/// In multiples of `random_page_cost`. Beside a subquery that reads fewer pages, storing its result would show.
/// The cost of scanning a WITH query is a guess, and does not count.
const MIN_COST: f64 = 6.0;

pub fn serve<'a>(editor: &mut Editor<'a>, sites: &Sites<'a>, top: Pg<'a, Plan>, calls: &[Call<'a>]) {
    let subplan = calls[0].subplan;
    let reads_all = |plan: Pg<Plan>| matches!(plan.tag(), NodeTag::T_Agg | NodeTag::T_Sort) || tree::is_grouping(plan);
    if subplan.subLinkType() == SubLinkType::EXPR_SUBLINK
        && !subplan.parParam().is_empty()
        && (top.total_cost() >= MIN_COST * globals::random_page_cost()
            || tree::plans_under([top]).into_iter().any(Pg::is::<CteScan>)
            || settings::is_forced())
        && tree::plans_under([top]).into_iter().any(reads_all)
        && !reads_record(top)
        && sites.is_stable(top)
        && conduct_of(editor.statement, top) <= Conduct::Fallible
    {
        editor.keep_results(NAME, subplan);
    }
}
