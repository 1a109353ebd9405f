//! `x = ANY (array)` and `x <> ALL (array)` on an array that is fixed for the execution, but is no constant.
//!
//! The server hashes only a constant array, and searches any other from its start for each row.

use pgrx::pg_sys::{self, Append, ArrayExpr, Const, MergeAppend, Node, NodeTag, Oid, Param, Plan, ScalarArrayOpExpr};

use super::is_tiny;
use crate::analysis::effects::has_side_effects;
use crate::analysis::plans::{exec_param, has_rechecks};
use crate::analysis::sites::{Site, Sites};
use crate::expr::datum::Type;
use crate::expr::equality::Equality;
use crate::in_place::arrays::{Hashing, MIN_HASHED_ELEMENTS, hash_arrays};
use crate::in_place::edit::Editor;
use crate::pg::walk::any_node;
use crate::pg::{Pg, sys};

/// Hashing an array takes about as long as searching it this many times.
const MIN_FILTERED_ROWS: f64 = 16.0;
/// The scan of each partition would hash the array for itself, and keep that table.
const MAX_PARTITIONS: usize = 16;

/// The array is hashed for each execution, which the filter of a probe for one row would not repay.
pub fn filters_many_rows(plan: Pg<Plan>) -> bool {
    let is_full_scan = matches!(plan.tag(), NodeTag::T_SeqScan | NodeTag::T_CteScan | NodeTag::T_FunctionScan);
    plan.plan_rows() >= MIN_FILTERED_ROWS || (is_full_scan && !is_tiny(plan))
}

pub fn serve<'a>(editor: &mut Editor<'a>, sites: &Sites<'a>, site: &Site<'a>, fixed: &[(i32, Pg<Plan>)]) {
    let (statement, scan) = (editor.statement, site.plan);
    // The node that would compute a copy. A worker has only those below its Gather.
    let keeper = || match sites.is_in_main_plan(site) {
        _ if has_rechecks(statement) => None,
        true => Some(scan),
        false => Some(statement.planTree()).filter(|_| !statement.parallelModeNeeded()),
    };
    let hashing = |node: Pg<Node>| {
        let test = node.cast::<ScalarArrayOpExpr>()?;
        let [value, array] = test.args().exactly().filter(|&[_, array]| !array.is::<Const>())?;
        let element = Some(sys::get_element_type(array.result_type())).filter(|&kind| kind != pg_sys::InvalidOid)?;
        // The server's table points into the array. A statement's parameter may have to be unpacked for each row.
        let needs_copy = exec_param(array).is_none() && !(array.is::<Param>() && Type::of(element).by_value);
        let keeper =
            if needs_copy { Some((is_fixed(array, element) && sites.is_stable(scan)).then(keeper)??) } else { None };
        let is_lasting = exec_param(array).is_none_or(|param| fixed.iter().any(|&(known, _)| known == param));
        let operator = if test.useOr() { test.opno() } else { sys::get_negator(test.opno()) };
        let is_served = is_lasting && operator != pg_sys::InvalidOid && sys::op_strict(test.opno());
        let equality =
            is_served.then(|| Equality::of(operator, [value.result_type(), element], test.inputcollid()))??;
        Some(Hashing {
            function: equality.common_hash()?,
            negator: (!test.useOr()).then(|| equality.function()),
            keeper,
        })
    };
    let siblings = site.parent.and_then(|parent| {
        let parent = sites.nodes[parent].plan;
        parent
            .cast::<Append>()
            .map(|all| all.appendplans())
            .or(parent.cast::<MergeAppend>().map(|all| all.mergeplans()))
    });
    if siblings.is_none_or(|all| all.len() <= MAX_PARTITIONS) && any_node(scan.qual(), |node| hashing(node).is_some()) {
        hash_arrays(editor, scan, &hashing);
    }
}

/// Whether `ARRAY(SELECT unnest(array))` has the same elements for every row. A short list is not worth that.
fn is_fixed(array: Pg<Node>, element: Oid) -> bool {
    use NodeTag::*;
    let is_known = |node: Pg<Node>| match node.tag() {
        T_Param => exec_param(node).is_none(),
        tag => matches!(
            tag,
            T_Const
                | T_List
                | T_FuncExpr
                | T_OpExpr
                | T_RelabelType
                | T_CoerceViaIO
                | T_ArrayExpr
                | T_CoalesceExpr
                | T_SQLValueFunction
        ),
    };
    let is_short = array.cast::<ArrayExpr>().is_some_and(|list| list.elements().len() < MIN_HASHED_ELEMENTS as usize);
    let unpacks_whole =
        sys::get_array_type(element) == array.result_type() && sys::get_element_type(element) == pg_sys::InvalidOid;
    !is_short
        && unpacks_whole
        && element != pg_sys::RECORDOID
        && !any_node(array, |node| !is_known(node))
        && !has_side_effects(array)
}
