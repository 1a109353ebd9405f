//! Making the server hash an array, as it does a constant one.

use pgrx::pg_sys::{self, Node, Oid, Plan, ProjectSet, ScalarArrayOpExpr};

use super::edit::Editor;
use crate::analysis::summary::{self, Change};
use crate::node::plan::entries;
use crate::pg::conditions::{case, comparison};
use crate::pg::walk::substitute;
use crate::pg::{List, Pg, make, sys};

/// The server's own threshold for constant arrays.
pub const MIN_HASHED_ELEMENTS: i32 = 9;
/// The OID of `>=` on integers.
const AT_LEAST: u32 = 525;

pub struct Hashing<'a> {
    pub function: Oid,
    /// For `<> ALL`, the function of `=`.
    pub negator: Option<Oid>,
    /// If the array has to be computed once and kept, the node that does so, as `ARRAY(SELECT unnest(array))`.
    pub keeper: Option<Pg<'a, Plan>>,
}

/// Turns each chosen `x = ANY (array)` of the node's qual into
/// `CASE WHEN cardinality(array) >= 9 THEN hashed ELSE unchanged END`. The hashed form takes no NULL or empty array.
pub fn hash_arrays<'a>(editor: &mut Editor<'a>, plan: Pg<'a, Plan>, hashing: &dyn Fn(Pg<Node>) -> Option<Hashing<'a>>) {
    let (none, call) = (pg_sys::InvalidOid, pg_sys::CoercionForm::COERCE_EXPLICIT_CALL);
    summary::note_change(Change::HashedArray);
    // SAFETY: both branches are the original's comparison, and the operator has checked that the array lasts.
    unsafe {
        let qual = substitute(plan.qual(), |node| {
            let Hashing { function, negator, keeper } = hashing(node)?;
            let hashed = node.to::<ScalarArrayOpExpr>().deep_copy();
            set!(hashed, hashfuncid: function, negfuncid: negator.unwrap_or(none));
            if let Some(keeper) = keeper {
                let place = hashed.args().slots().nth(1)?;
                let (array, kind) = (place.get()?, pg_sys::SubLinkType::ARRAY_SUBLINK);
                let elements = elements_of(editor, plan, array);
                place.set(editor.add_init_plan(keeper, (kind, elements), array));
            }
            let array = List::from_iter(hashed.args().get(1).map(Pg::deep_copy));
            let length = sys::makeFuncExpr(pg_sys::F_CARDINALITY.into(), pg_sys::INT4OID, array, none, none, call);
            let least = sys::makeConst(pg_sys::INT4OID, -1, none, 4, MIN_HASHED_ELEMENTS.into(), false, true);
            Some(case(comparison(AT_LEAST.into(), none, [length.node(), least.node()]), hashed.node(), node))
        });
        set!(plan, qual: List::of(qual).raw());
    }
}

/// The plan of `SELECT unnest(array)`, for use by `user`.
///
/// # Safety
/// The array must be one, and read no column.
pub(super) unsafe fn elements_of<'a>(editor: &mut Editor<'a>, user: Pg<'a, Plan>, array: Pg<'a, Node>) -> Pg<'a, Plan> {
    let (element, collation) = (sys::get_element_type(array.result_type()), sys::exprCollation(array));
    let (unnest, call) = (pg_sys::F_UNNEST_ANYARRAY.into(), pg_sys::CoercionForm::COERCE_EXPLICIT_CALL);
    // SAFETY: this is what the planner makes of such a query.
    unsafe {
        let elements = sys::makeFuncExpr(unnest, element, List::from_iter([array]), collation, collation, call);
        let (source, top) = (*make::<pg_sys::Result>(), *make::<ProjectSet>());
        set!(elements, funcretset: true);
        for plan in [source, top] {
            set!(plan, plan_node_id: editor.new_id(), plan_rows: 1.0, parallel_safe: (*user.raw()).parallel_safe);
        }
        set!(top, lefttree: source.raw(), targetlist: entries([elements.node()].into_iter()).raw());
        top
    }
}
