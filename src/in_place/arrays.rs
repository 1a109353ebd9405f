//! Making the server hash an array, as it does a constant one.

use pgrx::pg_sys::{self, CaseExpr, CaseWhen, Node, Oid, OpExpr, Plan, ScalarArrayOpExpr};

use crate::pg::walk::substitute;
use crate::pg::{List, Pg, make, sys};

/// The server's own threshold for constant arrays.
const MIN_HASHED_ELEMENTS: i32 = 9;
/// The OID of `>=` on integers.
const AT_LEAST: u32 = 525;

pub struct Hashing {
    pub function: Oid,
    /// For `<> ALL`, the function of `=`.
    pub negator: Option<Oid>,
}

/// Turns each chosen `x = ANY (array)` of the node's qual into
/// `CASE WHEN cardinality(array) >= 9 THEN hashed ELSE unchanged END`. The hashed form takes no NULL or empty array.
pub fn hash_arrays(plan: Pg<Plan>, hashing: &dyn Fn(Pg<Node>) -> Option<Hashing>) {
    let (none, call) = (pg_sys::InvalidOid, pg_sys::CoercionForm::COERCE_EXPLICIT_CALL);
    // SAFETY: both branches are the original's comparison, and the operator has checked that the array lasts.
    unsafe {
        let qual = substitute(plan.qual(), |node| {
            let Hashing { function, negator } = hashing(node)?;
            let hashed = node.to::<ScalarArrayOpExpr>().deep_copy();
            set!(hashed, hashfuncid: function, negfuncid: negator.unwrap_or(none));
            let array = List::from_iter(hashed.args().get(1).map(Pg::deep_copy));
            let length = sys::makeFuncExpr(pg_sys::F_CARDINALITY.into(), pg_sys::INT4OID, array, none, none, call);
            let least = sys::makeConst(pg_sys::INT4OID, -1, none, 4, MIN_HASHED_ELEMENTS.into(), false, true);
            let (is_long, when, case) = (make::<OpExpr>(), make::<CaseWhen>(), make::<CaseExpr>());
            set!(is_long,
                opno: AT_LEAST.into(),
                opfuncid: pg_sys::F_INT4GE.into(),
                opresulttype: pg_sys::BOOLOID,
                args: List::from_iter([length.node(), least.node()]).raw(),
                location: -1,
            );
            set!(when, expr: is_long.raw().cast(), result: hashed.raw().cast(), location: -1);
            set!(case, casetype: pg_sys::BOOLOID, args: List::from_iter([when]).raw(), defresult: node.raw().cast(), location: -1);
            Some(case.node())
        });
        set!(plan, qual: List::of(qual).raw());
    }
}
