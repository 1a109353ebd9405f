//! Simple conditions that run on whole columns.

use pgrx::pg_sys::{self, BoolExpr, Const, Node, NullTest, Oid, OpExpr};
use winnow_engine::rows::Column;

use super::constants::{Comparison, elements};
use super::datum::Type;
use super::{Columns, Numbering};
use crate::pg::{Pg, sys};

#[derive(Clone, Copy)]
pub enum Operand {
    Column(usize),
    Constant(i64),
}

/// Each says only whether an expression is true, which is all that AND and OR need to know.
pub enum Condition {
    Null {
        column: usize,
        wanted: bool,
    },
    /// `accepted` says whether less, equal and greater pass.
    Order {
        left: usize,
        right: Operand,
        accepted: [bool; 3],
    },
    Constants(usize, Comparison),
    All(Vec<Condition>),
    Any(Vec<Condition>),
}

/// Deeper conditions are left to PostgreSQL.
const MAX_NESTING: usize = 8;

pub const MICROSECONDS_A_DAY: i64 = 86_400_000_000;

const INTEGERS: [Oid; 3] = [pg_sys::INT2OID, pg_sys::INT4OID, pg_sys::INT8OID];
const ORDERED_AS_INTEGERS: [Oid; 5] =
    [pg_sys::BOOLOID, pg_sys::DATEOID, pg_sys::TIMEOID, pg_sys::TIMESTAMPOID, pg_sys::TIMESTAMPTZOID];

impl Condition {
    pub fn recognise(clause: Pg<Node>, column_of: Numbering) -> Option<Self> {
        Self::nested(clause, column_of, MAX_NESTING)
    }

    /// A boolean column, or one with a constant in place of NULL, that has the wanted value.
    fn boolean(expr: Pg<Node>, wanted: bool, column_of: Numbering) -> Option<Self> {
        let (var, if_null) = match expr.cast::<pg_sys::CoalesceExpr>().and_then(|coalesce| coalesce.args().exactly()) {
            Some([var, default]) => {
                (var, Some(default.cast::<Const>().filter(|default| !default.constisnull())?.constvalue().value() != 0))
            }
            None => (expr, None),
        };
        let column = column_of(var.cast()?)?;
        let has_value =
            Self::Order { left: column, right: Operand::Constant(wanted.into()), accepted: [false, true, false] };
        Some(if if_null == Some(wanted) {
            Self::Any(vec![has_value, Self::Null { column, wanted: true }])
        } else {
            has_value
        })
    }

    fn nested(clause: Pg<Node>, column_of: Numbering, depth: usize) -> Option<Self> {
        if let Some(connective) = clause.cast::<BoolExpr>() {
            let mut arguments = connective.args().iter();
            if connective.boolop() == pg_sys::BoolExprType::NOT_EXPR {
                return Self::boolean(arguments.next()?, false, column_of);
            }
            let parts =
                arguments.map(|part| Self::nested(part, column_of, depth.checked_sub(1)?)).collect::<Option<_>>()?;
            return Some(if connective.boolop() == pg_sys::BoolExprType::AND_EXPR {
                Self::All(parts)
            } else {
                Self::Any(parts)
            });
        }
        if let Some(condition) = Self::boolean(clause, true, column_of) {
            return Some(condition);
        }
        if let Some(test) = clause.cast::<NullTest>().filter(|test| !test.argisrow()) {
            let column = column_of(test.arg().without_relabel().cast()?)?;
            return Some(Self::Null { column, wanted: test.nulltesttype() == pg_sys::NullTestType::IS_NULL });
        }
        if let Some(list) = clause.cast::<pg_sys::ScalarArrayOpExpr>() {
            return Self::list(list, column_of);
        }
        let operation = clause.cast::<OpExpr>()?;
        let mut sides = operation.args().exactly::<2>()?;
        let (mut accepted, is_reversed) =
            (accepted_orders(operation.opno(), sides.map(Pg::result_type)), is_constant(sides[0]));
        if is_reversed {
            sides.reverse();
            accepted.iter_mut().for_each(|accepted| accepted.reverse());
        }
        let [left, right] = sides.map(Pg::without_relabel);
        let types = sides.map(Pg::result_type);
        let Some(constant) = right.cast::<Const>() else {
            let accepted = accepted.filter(|_| is_integral(types))?;
            let (left, right) = (column_of(left.cast()?)?, Operand::Column(column_of(right.cast()?)?));
            return Some(Self::Order { left, right, accepted });
        };
        let (word, left) = (constant.constvalue().value() as u64, left.cast().filter(|_| !constant.constisnull())?);
        match (types, accepted) {
            ([pg_sys::NUMERICOID, _], Some(accepted)) => {
                // SAFETY: `accepted_orders` knows a numeric only beside another, and this one is not NULL.
                Some(Self::Constants(column_of(left)?, unsafe { Comparison::numeric(word, accepted) }))
            }
            (_, Some(accepted)) => Self::order(column_of(left)?, types, word, accepted),
            _ => {
                // SAFETY: the constant is the operator's argument, and is not NULL.
                let test = unsafe { Comparison::strings(operation.opfuncid(), operation.inputcollid(), &[word]) }?;
                Some(Self::Constants(column_of(left)?, test))
            }
        }
    }

    fn order(left: usize, types: [Oid; 2], constant: u64, mut accepted: [bool; 3]) -> Option<Self> {
        let mut constant = Some(Type::of(types[1])).filter(|kind| kind.by_value)?.word(constant.into()) as i64;
        if types == [pg_sys::DATEOID, pg_sys::TIMESTAMPOID] && constant != i64::MIN && constant != i64::MAX {
            if constant % MICROSECONDS_A_DAY != 0 {
                accepted[1] = accepted[0];
            }
            constant = constant.div_euclid(MICROSECONDS_A_DAY);
        } else if !is_integral(types) {
            return None;
        }
        Some(Self::Order { left, right: Operand::Constant(constant), accepted })
    }

    /// `column op ANY (constants)`, or ALL.
    fn list(list: Pg<pg_sys::ScalarArrayOpExpr>, column_of: Numbering) -> Option<Self> {
        let [value, array] = list.args().exactly()?;
        let (var, constants) = (value.without_relabel().cast()?, elements(array.cast()?)?);
        // SAFETY: the elements are the operator's arguments.
        if let Some(test) = unsafe { Comparison::strings(list.opfuncid(), list.inputcollid(), &constants) } {
            let is_in_or_not_in = matches!(test, Comparison::OneOf { wanted, .. } if wanted == list.useOr());
            return Some(Self::Constants(column_of(var).filter(|_| is_in_or_not_in)?, test));
        }
        let types = [value.result_type(), sys::get_element_type(array.result_type())];
        let (accepted, column) = (accepted_orders(list.opno(), types)?, column_of(var)?);
        let parts =
            constants.into_iter().map(|word| Self::order(column, types, word, accepted)).collect::<Option<_>>()?;
        Some(if list.useOr() { Self::Any(parts) } else { Self::All(parts) })
    }

    /// Clears the flag of each row that fails.
    ///
    /// # Safety
    /// The columns must hold live values of the Vars that they were numbered for.
    pub unsafe fn apply<'a>(&self, column: Columns<'_, 'a>, passed: &mut [bool]) {
        let mut require_null = |column: &Column, wanted: bool| {
            if column.has_nulls || wanted {
                passed.iter_mut().zip(&column.nulls).for_each(|(passed, &null)| *passed &= null == wanted);
            }
        };
        match *self {
            // SAFETY: the caller vouches for the columns.
            Self::All(ref parts) => parts.iter().for_each(|part| unsafe { part.apply(column, passed) }),
            Self::Any(ref parts) => {
                let (mut any, mut one) = (vec![false; passed.len()], vec![true; passed.len()]);
                for part in parts {
                    one.copy_from_slice(passed);
                    // SAFETY: as above.
                    unsafe { part.apply(column, &mut one) };
                    any.iter_mut().zip(&one).for_each(|(any, one)| *any |= one);
                }
                passed.iter_mut().zip(any).for_each(|(passed, any)| *passed &= any);
            }
            Self::Null { column: index, wanted } => require_null(column(index), wanted),
            Self::Constants(index, ref test) => {
                require_null(column(index), false);
                // SAFETY: as above, and the flags of the NULLs are clear.
                unsafe { test.apply(column(index), passed) };
            }
            Self::Order { left, right, accepted: [less, equal, greater] } => {
                require_null(column(left), false);
                if let Operand::Column(right) = right {
                    require_null(column(right), false);
                }
                let accepts = |a: i64, b: i64| (less & (a < b)) | (equal & (a == b)) | (greater & (a > b));
                let rows = passed.iter_mut().zip(&column(left).words);
                match right {
                    Operand::Constant(b) => rows.for_each(|(passed, &a)| *passed &= accepts(a as i64, b)),
                    Operand::Column(right) => {
                        rows.zip(&column(right).words)
                            .for_each(|((passed, &a), &b)| *passed &= accepts(a as i64, b as i64));
                    }
                }
            }
        }
    }
}

pub fn is_ordered_as_integer(kind: Oid) -> bool {
    INTEGERS.contains(&kind) || ORDERED_AS_INTEGERS.contains(&kind)
}

fn is_constant(expr: Pg<Node>) -> bool {
    expr.without_relabel().cast::<Const>().is_some()
}

fn is_integral(types: [Oid; 2]) -> bool {
    types.iter().all(|kind| INTEGERS.contains(kind)) || (types[0] == types[1] && is_ordered_as_integer(types[0]))
}

/// For a built-in comparison of values whose order we know.
fn accepted_orders(operator: Oid, types: [Oid; 2]) -> Option<[bool; 3]> {
    let is_known = is_integral(types)
        || types == [pg_sys::NUMERICOID; 2]
        || types.iter().all(|kind| [pg_sys::DATEOID, pg_sys::TIMESTAMPOID].contains(kind));
    if !is_known || operator.to_u32() >= pg_sys::FirstGenbkiObjectId {
        return None;
    }
    // SAFETY: an entry of the type cache is never freed.
    let family = unsafe { (*sys::lookup_type_cache(types[0], pg_sys::TYPECACHE_BTREE_OPFAMILY as i32)).btree_opf };
    let [strategy, negated_strategy] =
        [operator, sys::get_negator(operator)].map(|operator| sys::get_op_opfamily_strategy(operator, family) as u32);
    match strategy {
        pg_sys::BTLessStrategyNumber => Some([true, false, false]),
        pg_sys::BTLessEqualStrategyNumber => Some([true, true, false]),
        pg_sys::BTEqualStrategyNumber => Some([false, true, false]),
        pg_sys::BTGreaterEqualStrategyNumber => Some([false, true, true]),
        pg_sys::BTGreaterStrategyNumber => Some([false, false, true]),
        _ => (negated_strategy == pg_sys::BTEqualStrategyNumber).then_some([true, false, true]),
    }
}
