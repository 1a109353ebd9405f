//! Divisions that cannot meet a zero under any plan, since their own expression sees to that.
//!
//! ```sql
//! a / nullif(b, 0)
//! CASE WHEN b > 0 THEN a / b END
//! CASE b WHEN 0 THEN NULL ELSE a / b END
//! ```

use pgrx::pg_sys::{self, CaseExpr, CaseWhen, Node, NodeTag, OpExpr};

use super::failure::{WIDENINGS, constant};
use crate::pg::walk::search;
use crate::pg::{Pg, sys};

/// Looks through the casts that keep zero apart from all else.
fn uncast(expr: Pg<Node>) -> Pg<Node> {
    use pg_sys::*;
    const TO_FLOATS: [u32; 6] =
        [F_FLOAT8_INT2, F_FLOAT8_INT4, F_FLOAT8_INT8, F_FLOAT4_INT2, F_FLOAT4_INT4, F_FLOAT8_FLOAT4];
    let keeps_zero =
        |cast: &Pg<FuncExpr>| WIDENINGS.iter().chain(&TO_FLOATS).any(|&known| known == cast.funcid().to_u32());
    let cast = expr.without_relabel().cast().filter(keeps_zero);
    cast.and_then(|cast| cast.args().first()).map_or(expr.without_relabel(), uncast)
}

fn is_zero(expr: Pg<Node>) -> bool {
    use pg_sys::*;
    constant(uncast(expr)).is_some_and(|value| match value.consttype() {
        INT2OID | INT4OID | INT8OID | FLOAT4OID | FLOAT8OID => value.constvalue().value() == 0,
        // SAFETY: the function takes two numerics, and the first makes one of an integer.
        NUMERICOID => unsafe {
            let zero = sys::OidFunctionCall1Coll(F_NUMERIC_INT4.into(), InvalidOid, 0.into());
            sys::OidFunctionCall2Coll(F_NUMERIC_EQ.into(), InvalidOid, value.constvalue(), zero).value() != 0
        },
        _ => false,
    })
}

/// For a built-in comparison of a value with zero: the value, and whether it holds where that is zero.
fn compared_with_zero(test: Pg<OpExpr>) -> Option<(Pg<Node>, bool)> {
    let function = Some(sys::get_opcode(test.opno())).filter(|it| it.to_u32() < pg_sys::FirstGenbkiObjectId)?;
    let [left, right] = test.args().exactly()?;
    let value = [(left, right), (right, left)].into_iter().find(|&(_, other)| is_zero(other))?.0;
    let name = sys::function_name(function);
    let ends_in = |names: [&str; 3]| names.iter().any(|end| name.ends_with(end));
    (ends_in(["eq", "le", "ge"]) || ends_in(["ne", "lt", "gt"])).then(|| (uncast(value), ends_in(["eq", "le", "ge"])))
}

pub fn is_never_zero(divisor: Pg<Node>) -> bool {
    let divisor = uncast(divisor);
    // SAFETY: a `NullIfExpr` is an `OpExpr` under another tag.
    let test = (divisor.tag() == NodeTag::T_NullIfExpr).then(|| unsafe { divisor.view::<OpExpr>() });
    test.is_some_and(|test| test.args().get(1).is_some_and(is_zero) && compared_with_zero(test).is_some_and(|it| it.1))
}

/// The calls that the CASE reaches only if their second argument is not zero.
pub fn guarded_by<'a>(case: Pg<'a, CaseExpr>) -> Vec<Pg<'a, Node>> {
    let test_of = |when: Pg<'a, CaseWhen>| {
        let (value, holds) = compared_with_zero(when.expr().cast()?)?;
        Some((if value.tag() == NodeTag::T_CaseTestExpr { uncast(case.arg()?) } else { value }, holds))
    };
    let (mut guarded, mut ruled_out) = (Vec::new(), Vec::new());
    let branches = case.args().iter().map(|when| (test_of(when), when.result())).chain([(None, case.defresult())]);
    for (test, result) in branches {
        let own = test.filter(|&(_, holds)| !holds).map(|(value, _)| value);
        let values = Vec::from_iter(ruled_out.iter().copied().chain(own));
        search(Some(result).filter(|_| !values.is_empty()), |node, walk| {
            let divisor = node.cast::<OpExpr>().and_then(|call| call.args().get(1)).map(uncast);
            guarded.extend(divisor.filter(|&it| values.iter().any(|&value| sys::equal(value, it))).map(|_| node));
            // These are computed apart from the CASE.
            if !matches!(
                node.tag(),
                NodeTag::T_Aggref
                    | NodeTag::T_WindowFunc
                    | NodeTag::T_SubLink
                    | NodeTag::T_SubPlan
                    | NodeTag::T_PlaceHolderVar
            ) {
                walk.descend(node);
            }
            false
        });
        ruled_out.extend(test.filter(|&(_, holds)| holds).map(|(value, _)| value));
    }
    guarded
}
