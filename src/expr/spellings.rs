//! The spellings of a condition that a hash table can test.
//!
//! | Written | Means |
//! |---|---|
//! | `a IS NOT DISTINCT FROM b`, or `a = b OR (a IS NULL AND b IS NULL)` | `a = b`, where a NULL matches a NULL |
//! | `a = b OR a = c`, or `a IN (b, c)` | One of several arms, each of which is a key of its own |

use pgrx::pg_sys::{
    self, ArrayExpr, BoolExpr, BoolExprType, FuncExpr, Node, NodeTag, NullTest, OpExpr, ScalarArrayOpExpr,
};

use crate::pg::conditions::comparison;
use crate::pg::{List, Pg, sys};

/// Each arm takes a table or a join.
pub const MAX_ARMS: usize = 8;

/// An operator on two values. Whether it is a hashable equality is yet to be seen.
#[derive(Clone, Copy)]
pub struct Compared<'a> {
    pub operation: Pg<'a, OpExpr>,
    pub sides: [Pg<'a, Node>; 2],
    pub matches_null: bool,
}

impl<'a> Compared<'a> {
    /// It holds just where the condition is true. Where that is not, it may be NULL for false.
    pub fn of(condition: Pg<'a, Node>) -> Option<Self> {
        let with = |operation: Pg<'a, OpExpr>, matches_null| {
            Some(Self { operation, sides: operation.args().exactly()?, matches_null })
        };
        if let Some(operation) = condition.cast() {
            return with(operation, false);
        }
        if let Some([test]) = arguments(condition, BoolExprType::NOT_EXPR).exactly() {
            // SAFETY: that is an `OpExpr` under another tag.
            return with((test.tag() == NodeTag::T_DistinctExpr).then(|| unsafe { test.view() })?, true);
        }
        let [first, second] = arguments(condition, BoolExprType::OR_EXPR).exactly()?;
        let (this, nulls) = if first.is::<OpExpr>() { (first, second) } else { (second, first) };
        let (this, [a, b]) = (with(this.cast()?, true)?, arguments(nulls, BoolExprType::AND_EXPR).exactly()?);
        let is_tested =
            |tests: [Pg<Node>; 2]| tests_null(tests[0], this.sides[0]) && tests_null(tests[1], this.sides[1]);
        (is_tested([a, b]) || is_tested([b, a])).then_some(this)
    }
}

/// Those of a condition with this connective, or else none.
pub fn arguments(condition: Pg<Node>, connective: BoolExprType::Type) -> List<Node> {
    condition.cast::<BoolExpr>().filter(|all| all.boolop() == connective).map_or(List::NIL, |all| all.args())
}

/// Whether the test is `value IS NULL`, but for the casts that an operator puts on its arguments.
fn tests_null<'a>(test: Pg<'a, Node>, value: Pg<'a, Node>) -> bool {
    let uncast = |value: &Pg<'a, Node>| {
        let is_implicit = |cast: &Pg<FuncExpr>| {
            cast.funcformat() == pg_sys::CoercionForm::COERCE_IMPLICIT_CAST
                && cast.funcid().to_u32() < pg_sys::FirstGenbkiObjectId
                && sys::func_strict(cast.funcid())
        };
        Some(value.cast().filter(is_implicit)?.args().exactly::<1>()?[0].without_relabel())
    };
    test.cast::<NullTest>().is_some_and(|test| {
        let mut forms = std::iter::successors(Some(value.without_relabel()), uncast);
        test.nulltesttype() == pg_sys::NullTestType::IS_NULL
            && !test.argisrow()
            && forms.any(|form| sys::equal(form, test.arg().without_relabel()))
    })
}

/// The parts of a condition that are joined by AND, however they are nested.
pub fn conjuncts(condition: Option<Pg<Node>>) -> Vec<Pg<Node>> {
    let (mut parts, mut pending) = (Vec::new(), Vec::from_iter(condition));
    while let Some(part) = pending.pop() {
        match arguments(part, BoolExprType::AND_EXPR) {
            all if all.is_empty() => parts.push(part),
            all => pending.extend(all.iter().rev()),
        }
    }
    parts
}

/// The conditions of which this one is the OR. `None` unless they are from two to [`MAX_ARMS`].
pub fn arms(condition: Pg<Node>) -> Option<Vec<Pg<Node>>> {
    let (mut arms, mut pending) = (Vec::new(), vec![condition]);
    while let Some(part) = pending.pop().filter(|_| arms.len() <= MAX_ARMS) {
        let inner = arguments(part, BoolExprType::OR_EXPR);
        if let Some(equalities) = part.cast().and_then(listed) {
            arms.extend(equalities);
        } else if inner.is_empty() || Compared::of(part).is_some() {
            arms.push(part);
        } else {
            pending.extend(inner.iter().rev());
        }
    }
    (2..=MAX_ARMS).contains(&arms.len()).then_some(arms)
}

fn listed(test: Pg<ScalarArrayOpExpr>) -> Option<Vec<Pg<Node>>> {
    let [value, array] = test.args().exactly().filter(|_| test.useOr())?;
    let list = array.cast::<ArrayExpr>().filter(|list| !list.multidims() && list.elements().len() <= MAX_ARMS)?;
    // SAFETY: the operator is applied to each element.
    let compare = |element| unsafe { comparison(test.opno(), test.inputcollid(), [value.deep_copy(), element]) };
    Some(list.elements().iter().map(compare).collect()).filter(|_| !list.elements().is_empty())
}
