//! Which expressions can raise an error, depending on the rows that they meet.

use std::ffi::CStr;
use std::ptr::null_mut;

use pgrx::pg_sys::{self, Const, FuncExpr, Node, NodeTag, Oid, OpExpr, Query, SubLink, SubLinkType, TargetEntry};

use crate::pg::walk::{any_node, calls, search};
use crate::pg::{List, Pg, Tree, compat, sys};

/// Built-in functions that are not leakproof, yet have a result for all arguments short of a gigabyte.
const TOTAL: &[&str] = &[
    "bool_and",
    "bool_or",
    "btrim",
    "count",
    "every",
    "int2out",
    "int4out",
    "int8out",
    "jsonb_contains",
    "jsonb_exists",
    "jsonb_object_field",
    "jsonb_object_field_text",
    "length",
    "lower",
    "ltrim",
    "max",
    "md5",
    "min",
    "now",
    "rtrim",
    "textcat",
    "textin",
    "textout",
    "upper",
    "uuid_out",
    "varcharin",
    "varcharout",
];
/// Comparisons of these built-in types are total too.
const COMPARED: &[&str] = &["numeric_", "enum_", "date_", "timestamp_", "timestamptz_", "jsonb_"];
const COMPARISONS: &[&str] = &["eq", "ne", "lt", "le", "gt", "ge"];
/// So are these operations on integers.
const BITWISE: &[&str] = &["and", "or", "xor", "not", "shl", "shr"];
/// The casts of an integer to a wider one, or to numeric.
pub(super) const WIDENINGS: [u32; 6] = {
    use pg_sys::*;
    [F_INT4_INT2, F_INT8_INT2, F_INT8_INT4, F_NUMERIC_INT2, F_NUMERIC_INT4, F_NUMERIC_INT8]
};
const DIVISIONS: &[&str] = &["int2div", "int4div", "int8div", "int84div", "int42div", "int2mod", "int4mod", "int8mod"];
const PATTERN_MATCHES: &[&str] = &["textlike", "textnlike", "texticlike", "texticnlike", "bpcharlike", "bpcharnlike"];

/// It errs towards true. It does not look behind the names of WITH queries or of a subquery's columns.
pub fn can_fail<'a>(tree: impl Tree<'a>) -> bool {
    fails(tree.tree(), false, &[])
}

/// Like `can_fail`, but for some of its parts.
pub fn can_fail_outside(tree: Pg<Node>, excused: &[Pg<Node>]) -> bool {
    fails(Some(tree), false, excused)
}

/// Like `can_fail`, for an expression that stock's planner may drop without looking at it.
pub fn can_fail_even_in_planning<'a>(tree: impl Tree<'a>) -> bool {
    fails(tree.tree(), true, &[])
}

/// The planner has yet to put their expressions in place of such columns.
pub fn has_virtual_columns<'a>(tree: impl Tree<'a>) -> bool {
    any_node(tree, |node| {
        let tables = node.cast::<Query>().into_iter().flat_map(|query| query.rtable().iter());
        tables
            .filter(|table| table.rtekind() == pg_sys::RTEKind::RTE_RELATION)
            .any(|table| compat::has_virtual_columns(table.relid()))
    })
}

/// Whether anything could fail but the outputs, which are computed for the same rows under any plan,
/// and the `excused` expressions. A recursive query counts, since it may have no end.
pub fn can_fail_before_output(statement: Pg<Query>, excused: &[Pg<Node>]) -> bool {
    // A sort key can be computed in a scan, below a join.
    let fails_early = |node: Pg<Node>| match node.tag() {
        NodeTag::T_SubLink => can_fail(node.to::<SubLink>().subselect()),
        NodeTag::T_TargetEntry => node.to::<TargetEntry>().ressortgroupref() != 0 && can_fail(node),
        _ => false,
    };
    let is_recursive = |node: Pg<Node>| node.cast::<pg_sys::CommonTableExpr>().is_some_and(|cte| cte.cterecursive());
    if any_node(statement, is_recursive)
        || has_virtual_columns(statement)
        || any_node(statement.targetList(), fails_early)
    {
        return true;
    }
    // SAFETY: the copy is only walked, and outlives that.
    unsafe {
        fails(
            Pg::new(&mut Query {
                targetList: null_mut(),
                limitCount: null_mut(),
                limitOffset: null_mut(),
                ..*statement.raw()
            })
            .tree(),
            false,
            excused,
        )
    }
}

/// Whether a node can raise an error, whatever is below it.
#[derive(PartialEq)]
enum Risk {
    None,
    /// It calls a function that has no result for some arguments.
    PartialFunction,
    Other,
}

fn fails(tree: Option<Pg<Node>>, in_planning: bool, excused: &[Pg<Node>]) -> bool {
    search(tree, |node, walk| match risk_of(node) {
        _ if excused.contains(&node) => false,
        Risk::None => {
            if node.tag() != NodeTag::T_RangeTblFunction {
                walk.descend(node);
            }
            false
        }
        // The calls below one that is folded are folded too.
        Risk::PartialFunction if !in_planning && is_folded_by_planner(node) => {
            any_node(node, |below| risk_of(below) == Risk::Other)
        }
        _ => true,
    })
}

fn risk_of(node: Pg<Node>) -> Risk {
    use NodeTag::*;
    let fails_itself = match node.tag() {
        T_List | T_Var | T_Const | T_Param | T_PlaceHolderVar | T_TargetEntry | T_BoolExpr | T_BooleanTest
        | T_NullTest | T_RelabelType | T_CollateExpr | T_CaseExpr | T_CaseWhen | T_CaseTestExpr | T_CoalesceExpr
        | T_RowExpr | T_FieldSelect | T_SQLValueFunction | T_FromExpr | T_JoinExpr | T_RangeTblRef
        | T_SetOperationStmt | T_CommonTableExpr | T_SortGroupClause | T_CurrentOfExpr | T_ArrayCoerceExpr => false,
        T_RangeTblFunction => !is_integer_series(node.to::<pg_sys::RangeTblFunction>().funcexpr()),
        T_SubLink => match node.to::<SubLink>().subLinkType() {
            SubLinkType::ANY_SUBLINK | SubLinkType::ALL_SUBLINK | SubLinkType::EXISTS_SUBLINK => false,
            SubLinkType::EXPR_SUBLINK => !node.to::<SubLink>().subselect().cast().is_some_and(has_at_most_one_row),
            _ => true,
        },
        T_ArrayExpr => node.to::<pg_sys::ArrayExpr>().multidims(),
        T_Query => [node.to::<Query>().limitCount(), node.to::<Query>().limitOffset()]
            .into_iter()
            .flatten()
            .any(may_be_negative),
        T_FuncExpr | T_OpExpr | T_DistinctExpr | T_NullIfExpr | T_ScalarArrayOpExpr | T_RowCompareExpr
        | T_CoerceViaIO | T_Aggref => {
            return if calls(node, &|function| !is_total(function, node)) { Risk::PartialFunction } else { Risk::None };
        }
        _ => true,
    };
    if fails_itself { Risk::Other } else { Risk::None }
}

/// `SELECT max(x) FROM t` cannot raise "more than one row returned by a subquery".
pub fn has_at_most_one_row(query: Pg<Query>) -> bool {
    query.hasAggs() && query.groupClause().is_empty() && query.groupingSets().is_empty() && !query.hasTargetSRFs()
}

/// The planner evaluates such an expression for stock's plan too, to simplify it or to estimate with it.
fn is_folded_by_planner(node: Pg<Node>) -> bool {
    use NodeTag::*;
    !any_node(node, |node| {
        matches!(node.tag(), T_Var | T_Param | T_Aggref | T_SubLink | T_CaseTestExpr | T_PlaceHolderVar)
    }) && !any_node(node, |node| calls(node, &|function| !is_built_in(function)))
}

fn is_built_in(function: Oid) -> bool {
    function.to_u32() < pg_sys::FirstGenbkiObjectId
}

fn is_integer_series(call: Option<Pg<Node>>) -> bool {
    let series = [pg_sys::F_GENERATE_SERIES_INT4_INT4, pg_sys::F_GENERATE_SERIES_INT8_INT8];
    call.and_then(Pg::cast::<FuncExpr>)
        .is_some_and(|call| series.contains(&call.funcid().to_u32()) && !can_fail(call.args()))
}

fn may_be_negative(limit: Pg<Node>) -> bool {
    let is_all = limit.cast::<Const>().is_some_and(|limit| limit.constisnull());
    !is_all && constant(limit).is_none_or(|limit| (limit.constvalue().value() as i64) < 0)
}

/// Looks through the casts that the parser puts on a literal.
pub fn constant(expr: Pg<Node>) -> Option<Pg<Const>> {
    let expr = expr.without_relabel();
    match expr.cast::<FuncExpr>() {
        Some(cast) if cast.funcid().to_u32() == pg_sys::F_INT8_INT4 => constant(cast.args().iter().next()?),
        _ => expr.cast::<Const>().filter(|constant| !constant.constisnull()),
    }
}

/// The value of arithmetic on integer literals, as in `BETWEEN 1 AND 1 + 3`, unless that overflows.
fn folded_integer(expr: Pg<Node>) -> Option<i32> {
    let literal = |expr: Pg<Node>| Some(constant(expr)?.constvalue().value() as i32);
    let call = expr.cast::<OpExpr>()?;
    let [a, b] = call.args().exactly()?.map(literal);
    match sys::get_opcode(call.opno()).to_u32() {
        pg_sys::F_INT4PL => a?.checked_add(b?),
        pg_sys::F_INT4MI => a?.checked_sub(b?),
        _ => a?.checked_mul(b?),
    }
}

/// The value of a LIMIT, if that is a constant.
pub fn constant_count(count: Option<Pg<Node>>) -> Option<i64> {
    Some(constant(count?)?.constvalue().value() as i64)
}

fn is_total(function: Oid, call: Pg<Node>) -> bool {
    use pg_sys::{
        F_AVG_INT2, F_AVG_INT4, F_AVG_INT8, F_AVG_NUMERIC, F_SUM_INT2, F_SUM_INT4, F_SUM_INT8, F_SUM_NUMERIC,
        F_TEXT_BPCHAR, F_TEXT_NAME,
    };
    let arguments = match call.tag() {
        NodeTag::T_OpExpr => call.to::<OpExpr>().args(),
        NodeTag::T_FuncExpr => call.to::<FuncExpr>().args(),
        _ => List::NIL,
    };
    let has_collation = |argument: Pg<Node>| sys::exprCollation(argument) != pg_sys::InvalidOid;
    let has_conflict = sys::exprInputCollation(call) == pg_sys::InvalidOid && arguments.iter().any(has_collation);
    if has_conflict || sys::get_func_leakproof(function) {
        return !has_conflict;
    }
    let name = sys::function_name(function);
    let second = || constant(arguments.get(1)?);
    let is_comparison = |kind: &&str| {
        name.strip_prefix(kind).is_some_and(|rest| COMPARISONS.contains(&rest.split('_').next().unwrap_or(rest)))
    };
    let is_widening = WIDENINGS.iter().chain(&[F_TEXT_BPCHAR, F_TEXT_NAME]).any(|&cast| cast == function.to_u32());
    // A sum of numerics would need 131,072 digits to overflow.
    let sums = [F_SUM_INT2, F_SUM_INT4, F_SUM_INT8, F_SUM_NUMERIC, F_AVG_INT2, F_AVG_INT4, F_AVG_INT8, F_AVG_NUMERIC];
    is_built_in(function)
        && match &*name {
            _ if is_widening || sums.contains(&function.to_u32()) => true,
            "int4pl" | "int4mi" | "int4mul" => folded_integer(call).is_some(),
            "date" => function.to_u32() == pg_sys::F_DATE_TIMESTAMP,
            "date_trunc" => call.cast().and_then(truncation_unit).is_some(),
            // The form with an encoding checks its input.
            "length" => arguments.len() == 1,
            name if DIVISIONS.contains(&name) => {
                second().is_some_and(|divisor| divisor.constvalue().value() as i64 > 0)
            }
            name if PATTERN_MATCHES.contains(&name) => arguments
                .get(1)
                .and_then(|pattern| constant(without_case_change(pattern)))
                .is_some_and(|pattern| is_sound_pattern(pattern, call)),
            name if name
                .strip_prefix("int")
                .and_then(|rest| rest.get(1..))
                .is_some_and(|rest| BITWISE.contains(&rest)) =>
            {
                true
            }
            name => TOTAL.contains(&name) || COMPARED.iter().any(is_comparison),
        }
}

/// In microseconds, for `date_trunc('hour', timestamp)` and the like. A unit longer than a day can leave the type's range.
pub fn truncation_unit(call: Pg<FuncExpr>) -> Option<i64> {
    let is_truncation = call.funcid().to_u32() == pg_sys::F_DATE_TRUNC_TEXT_TIMESTAMP;
    let unit = constant(call.args().first().filter(|_| is_truncation)?)?;
    // SAFETY: the function's first argument is text.
    let unit = unsafe { CStr::from_ptr(sys::text_to_cstring(unit.constvalue().cast_mut_ptr())) }.to_bytes();
    let units = [("second", 1), ("minute", 60), ("hour", 3600), ("day", 86_400)];
    units.iter().find(|(name, _)| unit.eq_ignore_ascii_case(name.as_bytes())).map(|(_, seconds)| seconds * 1_000_000)
}

/// Django writes `UPPER(x) LIKE UPPER('%a%')`.
fn without_case_change(expr: Pg<Node>) -> Pg<Node> {
    let call = expr
        .cast::<FuncExpr>()
        .filter(|call| [pg_sys::F_UPPER_TEXT, pg_sys::F_LOWER_TEXT].contains(&call.funcid().to_u32()));
    call.and_then(|call| call.args().first()).unwrap_or(expr)
}

/// `LIKE 'a\'` fails, and so does LIKE under a nondeterministic collation.
fn is_sound_pattern(pattern: Pg<Const>, call: Pg<Node>) -> bool {
    let collation = sys::exprInputCollation(call);
    // SAFETY: the second argument of each of these functions is text.
    let text = unsafe { CStr::from_ptr(sys::text_to_cstring(pattern.constvalue().cast_mut_ptr())) };
    !text.to_bytes().ends_with(b"\\")
        && collation != pg_sys::InvalidOid
        && sys::get_collation_isdeterministic(collation)
}
