//! `x = ANY (array)` and `x <> ALL (array)` on an array that is fixed for the execution, but is no constant.
//!
//! The server hashes only a constant array, and searches any other from its start for each row.

use pgrx::pg_sys::{self, Node, NodeTag, Param, Plan, ScalarArrayOpExpr, SubLinkType};

use super::is_tiny;
use crate::analysis::plans::exec_param;
use crate::expr::datum::Type;
use crate::expr::equality::Equality;
use crate::in_place::arrays::{Hashing, hash_arrays};
use crate::pg::walk::any_node;
use crate::pg::{Pg, sys};

/// Hashing an array takes about as long as searching it this many times.
const MIN_FILTERED_ROWS: f64 = 16.0;

/// The parameters of the node's `ARRAY(subquery)`s that run only once.
pub fn fixed_by<'a>(statement: Pg<'a, pg_sys::PlannedStmt>, plan: Pg<'a, Plan>) -> impl Iterator<Item = i32> {
    let runs_once = move |id: i32| statement.subplans().numbered(id).is_some_and(|plan| plan.extParam().is_empty());
    let arrays = plan.initPlan().iter().filter(|subplan| subplan.subLinkType() == SubLinkType::ARRAY_SUBLINK);
    arrays.filter(move |subplan| runs_once(subplan.plan_id())).flat_map(|subplan| subplan.setParam())
}

/// The array is hashed for each execution, which the filter of a probe for one row would not repay.
pub fn filters_many_rows(plan: Pg<Plan>) -> bool {
    let is_full_scan = matches!(plan.tag(), NodeTag::T_SeqScan | NodeTag::T_CteScan | NodeTag::T_FunctionScan);
    plan.plan_rows() >= MIN_FILTERED_ROWS || (is_full_scan && !is_tiny(plan))
}

pub fn serve(scan: Pg<Plan>, fixed: &[i32]) {
    let hashing = |node: Pg<Node>| {
        let test = node.cast::<ScalarArrayOpExpr>()?;
        let [value, array] = test.args().exactly().filter(|&[_, array]| array.is::<Param>())?;
        let element = Some(sys::get_element_type(sys::getBaseType(array.result_type())))
            .filter(|&kind| kind != pg_sys::InvalidOid)?;
        // The server's table points into the array. A statement's parameter may have to be unpacked for each row.
        let is_lasting = match exec_param(array) {
            Some(param) => fixed.contains(&param),
            None => Type::of(element).by_value,
        };
        let operator = if test.useOr() { test.opno() } else { sys::get_negator(test.opno()) };
        let is_served = is_lasting && operator != pg_sys::InvalidOid && sys::op_strict(test.opno());
        let equality =
            is_served.then(|| Equality::of(operator, [value.result_type(), element], test.inputcollid()))??;
        Some(Hashing { function: equality.common_hash()?, negator: (!test.useOr()).then(|| equality.function()) })
    };
    if any_node(scan.qual(), |node| hashing(node).is_some()) {
        hash_arrays(scan, &hashing);
    }
}
