//! Making boolean expressions. A boolean is passed by value, so an argument of another type could only give a wrong result.

use pgrx::pg_sys::{self, BoolTestType, BooleanTest, CaseExpr, CaseWhen, Node, Oid, OpExpr};

use super::{List, Pg, make, sys};

pub fn constant<'a>(value: bool) -> Pg<'a, Node> {
    // SAFETY: it is made in the memory context of the trees that it is for.
    unsafe { sys::makeBoolConst(value, false) }
}

pub fn boolean_test(condition: Pg<Node>, kind: BoolTestType::Type, location: i32) -> Pg<Node> {
    // SAFETY: see the module.
    unsafe {
        let test = make::<BooleanTest>();
        set!(test, arg: condition.raw().cast(), booltesttype: kind, location: location);
        test.node()
    }
}

pub fn is_true(condition: Pg<Node>) -> Pg<Node> {
    boolean_test(condition, BoolTestType::IS_TRUE, -1)
}

pub fn is_not_true(condition: Pg<Node>) -> Pg<Node> {
    boolean_test(condition, BoolTestType::IS_NOT_TRUE, -1)
}

pub fn is_not_false(condition: Pg<Node>) -> Pg<Node> {
    boolean_test(condition, BoolTestType::IS_NOT_FALSE, -1)
}

pub fn all_of<'a>(conditions: impl IntoIterator<Item = Pg<'a, Node>>) -> Pg<'a, Node> {
    // SAFETY: see the module.
    unsafe { sys::make_ands_explicit(conditions.into_iter().collect()) }
}

/// There must be at least one.
pub fn any_of<'a>(conditions: impl IntoIterator<Item = Pg<'a, Node>>) -> Pg<'a, Node> {
    let arms: List<Node> = conditions.into_iter().collect();
    // SAFETY: see the module.
    if arms.len() > 1 { unsafe { sys::make_orclause(arms) } } else { arms.first().expect("a condition") }
}

/// `CASE WHEN test THEN result ELSE otherwise END`.
pub fn case<'a>(test: Pg<'a, Node>, result: Pg<'a, Node>, otherwise: Pg<'a, Node>) -> Pg<'a, Node> {
    // SAFETY: see the module.
    unsafe {
        let (when, case) = (make::<CaseWhen>(), make::<CaseExpr>());
        set!(when, expr: test.raw().cast(), result: result.raw().cast(), location: -1);
        set!(case, casetype: pg_sys::BOOLOID, args: List::from_iter([when]).raw(), defresult: otherwise.raw().cast(), location: -1);
        case.node()
    }
}

/// `CASE WHEN test THEN value END`, of the value's type.
pub fn null_unless<'a>(test: Pg<'a, Node>, value: Pg<'a, Node>) -> Pg<'a, Node> {
    let (kind, collation) = (value.result_type(), sys::exprCollation(value));
    // SAFETY: both branches have this type.
    unsafe {
        let case = case(test, value, sys::makeNullConst(kind, -1, collation).node());
        set!(case.to::<CaseExpr>(), casetype: kind, casecollid: collation);
        case
    }
}

/// # Safety
/// If it is evaluated, the arguments must have the operator's types.
pub unsafe fn comparison<'a>(operator: Oid, collation: Oid, arguments: [Pg<'a, Node>; 2]) -> Pg<'a, Node> {
    // SAFETY: the caller vouches for it.
    unsafe {
        let comparison = make::<OpExpr>();
        set!(comparison,
            opno: operator,
            opfuncid: sys::get_opcode(operator),
            opresulttype: pg_sys::BOOLOID,
            inputcollid: collation,
            args: List::from_iter(arguments).raw(),
            location: -1,
        );
        comparison.node()
    }
}
