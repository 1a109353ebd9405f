//! From PostgreSQL's expression nodes to steps. Functions and operators are in [`functions`](super::functions).

use pgrx::pg_sys::{self, BoolExprType, BoolTestType, Const, Node, NodeTag, Param, ScalarArrayOpExpr};

use super::functions::Call;
use super::{Operand, Program, Step};
use crate::expr::datum::{Type, contents, is_toasted};
use crate::expr::{Numbering, numeric};
use crate::pg::{Pg, sys};

/// Larger expressions are left to PostgreSQL. Each step holds a column.
const MAX_NESTING: usize = 16;
const MAX_STEPS: usize = 256;
/// The left side of a list is compiled for each element, so nested lists could take any time.
const MAX_VISITS: usize = 4096;
/// PostgreSQL hashes a longer list faster than we search it.
const MAX_LISTED: usize = 1024;
/// A list for any operator but an equality of words or strings takes steps for each element.
const MAX_UNROLLED: usize = 16;
/// So many cheap steps in the branches of an expression run for all rows, which is faster than listing those that reach them.
const MAX_EAGER_STEPS: usize = 12;

pub struct Compiler<'p, 'e, 'n> {
    program: &'p mut Program<'e>,
    column_of: Numbering<'n>,
    depth: usize,
    visits: usize,
    eager_steps: usize,
    /// What must be so for a row to reach the current part, as in [`Step::Reach`].
    path: Vec<(Operand, bool, bool)>,
    /// The `x` of the innermost `CASE x WHEN`.
    case_value: Option<Operand>,
}

impl<'p, 'e, 'n> Compiler<'p, 'e, 'n> {
    pub fn new(program: &'p mut Program<'e>, column_of: Numbering<'n>) -> Self {
        Self { program, column_of, depth: 0, visits: 0, eager_steps: 0, path: Vec::new(), case_value: None }
    }

    pub fn top(mut self, expr: Pg<'e, Node>, wants_decimals: bool) -> Option<Operand> {
        match expr.without_relabel().cast() {
            Some(var) if !wants_decimals => (self.column_of)(var).map(Operand::Column),
            _ => self.value(expr),
        }
    }

    fn intern(&mut self, step: Step, reach: Option<usize>) -> Option<usize> {
        let steps = &mut self.program.steps;
        let is_alike = |known: &(Step, Option<usize>)| known.0 == step && (known.1.is_none() || known.1 == reach);
        let index = steps.iter().position(is_alike).unwrap_or(steps.len());
        steps.extend((index == steps.len()).then_some((step, reach)));
        (index < MAX_STEPS).then_some(index)
    }

    pub(super) fn push(&mut self, step: Step) -> Option<Operand> {
        self.push_within(self.path.len(), step)
    }

    /// For a step that must be right for all rows that get so far along the path.
    fn push_within(&mut self, depth: usize, step: Step) -> Option<Operand> {
        self.eager_steps += usize::from(depth > 0 && !step.is_costly() && !step.is_fixed());
        let is_listed = step.is_costly() || (self.eager_steps > MAX_EAGER_STEPS && !step.is_fixed());
        let mut around = None;
        for index in (0..depth).filter(|_| is_listed) {
            let (test, value, holds) = self.path[index];
            around = Some(self.intern(Step::Reach { around, test, value, holds }, None)?);
        }
        self.intern(step, around).map(Operand::Step)
    }

    /// Compiles parts, of which each may add to the path of those after it.
    fn branching<T>(&mut self, compile: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        let len = self.path.len();
        let result = compile(self);
        self.path.truncate(len);
        result
    }

    /// For a step that is unsure where PostgreSQL may fail.
    pub(super) fn push_partial(&mut self, step: Step) -> Option<Operand> {
        self.program.can_raise = true;
        self.push(step)
    }

    pub(super) fn word(&mut self, value: i64) -> Option<Operand> {
        self.push(Step::Constant(Some(value as u64)))
    }

    pub(super) fn not(&mut self, test: Operand) -> Option<Operand> {
        let zero = self.word(0)?;
        self.push(Step::Compare([false, true, false], [test, zero]))
    }

    /// A numeric gives decimals.
    pub(super) fn value(&mut self, expr: Pg<'e, Node>) -> Option<Operand> {
        self.visits = Some(self.visits + 1).filter(|&visits| visits <= MAX_VISITS)?;
        self.depth = Some(self.depth + 1).filter(|&depth| depth <= MAX_NESTING)?;
        let (inner, is_decimal) = (expr.without_relabel(), gives_decimals(expr));
        let operand =
            (inner == expr || gives_decimals(inner) == is_decimal).then(|| self.node(inner, is_decimal)).flatten();
        self.depth -= 1;
        operand
    }

    fn node(&mut self, expr: Pg<'e, Node>, is_decimal: bool) -> Option<Operand> {
        use NodeTag::*;
        let datum = match expr.tag() {
            T_Var => Operand::Column((self.column_of)(expr.to())?),
            T_Param => self.param(expr.to())?,
            T_Const if is_decimal => {
                let is_null = expr.to::<Const>().constisnull();
                let decimal = if is_null { None } else { Some(numeric::decimal(bytes_of(expr)?)?) };
                return self.push(Step::DecimalConstant(decimal));
            }
            T_Const => self.push(Step::Constant(word_of(expr.to())))?,
            T_CaseTestExpr => return self.case_value,
            T_FuncExpr | T_OpExpr => return self.call(Call::of(expr)?),
            T_ScalarArrayOpExpr => return self.list(expr.to()),
            T_BoolExpr => return self.connective(expr.to()),
            T_NullTest => return self.null_test(expr.to()),
            T_BooleanTest => return self.boolean_test(expr.to()),
            T_CaseExpr => return self.case(expr.to(), is_decimal),
            T_CoalesceExpr => return self.coalesce(expr.to(), is_decimal),
            T_NullIfExpr => return self.null_if(expr, is_decimal),
            _ => return None,
        };
        if is_decimal { self.push(Step::NumericToDecimal(datum)) } else { Some(datum) }
    }

    /// Reading a parameter may run an InitPlan, or a hook. The step does neither.
    fn param(&mut self, param: Pg<Param>) -> Option<Operand> {
        let (id, kind) = (param.paramid() as usize, Type::of(param.node().result_type()));
        match param.paramkind() {
            pg_sys::ParamKind::PARAM_EXEC => self.push_partial(Step::Param { is_internal: true, id, kind }),
            pg_sys::ParamKind::PARAM_EXTERN
                if self.program.estate.is_none_or(|estate| estate.has_plain_param(param)) =>
            {
                self.push(Step::Param { is_internal: false, id, kind })
            }
            _ => None,
        }
    }

    fn connect<T>(
        &mut self,
        decider: bool,
        parts: impl IntoIterator<Item = T>,
        compile: impl Fn(&mut Self, T) -> Option<Operand>,
    ) -> Option<Operand> {
        self.branching(|this| {
            let mut tests = Vec::new();
            for part in parts {
                let test = compile(this, part)?;
                tests.push((this.path.len(), test));
                this.path.push((test, decider, false));
            }
            let (_, last) = tests.pop()?;
            tests.into_iter().try_rfold(last, |rest, (depth, test)| {
                this.push_within(depth, Step::Connect { decider, parts: [test, rest] })
            })
        })
    }

    fn connective(&mut self, expr: Pg<'e, pg_sys::BoolExpr>) -> Option<Operand> {
        match expr.boolop() {
            BoolExprType::NOT_EXPR => self.value(expr.args().first()?).and_then(|test| self.not(test)),
            kind => self.connect(kind == BoolExprType::OR_EXPR, expr.args().iter(), Self::value),
        }
    }

    fn null_test(&mut self, test: Pg<'e, pg_sys::NullTest>) -> Option<Operand> {
        let value = match test.arg().without_relabel().cast() {
            _ if test.argisrow() => return None,
            Some(var) => Operand::Column((self.column_of)(var)?),
            None => self.value(test.arg())?,
        };
        let is_null = self.push(Step::IsNull(value))?;
        if test.nulltesttype() == pg_sys::NullTestType::IS_NULL { Some(is_null) } else { self.not(is_null) }
    }

    fn boolean_test(&mut self, test: Pg<'e, pg_sys::BooleanTest>) -> Option<Operand> {
        use BoolTestType::*;
        let (value, kind) = (self.value(test.arg())?, test.booltesttype());
        let holds = match kind {
            IS_TRUE | IS_NOT_TRUE => value,
            IS_FALSE | IS_NOT_FALSE => self.not(value)?,
            _ => self.push(Step::IsNull(value))?,
        };
        let wanted = matches!(kind, IS_TRUE | IS_FALSE | IS_UNKNOWN);
        let branches = [self.word(wanted.into())?, self.word((!wanted).into())?];
        self.push(Step::Choose { test: holds, branches, is_decimal: false })
    }

    fn case(&mut self, case: Pg<'e, pg_sys::CaseExpr>, is_decimal: bool) -> Option<Operand> {
        let own = case.arg().map_or(Some(self.case_value), |value| self.value(value).map(Some))?;
        self.branching(|this| {
            let mut arms = Vec::new();
            for when in case.args().iter() {
                let outer = std::mem::replace(&mut this.case_value, own);
                let test = this.value(when.expr());
                this.case_value = outer;
                this.path.push((test?, true, true));
                arms.push((this.path.len() - 1, test?, this.value(when.result())?));
                this.path.last_mut()?.2 = false;
            }
            arms.into_iter().try_rfold(this.value(case.defresult())?, |otherwise, (depth, test, result)| {
                this.push_within(depth, Step::Choose { test, branches: [result, otherwise], is_decimal })
            })
        })
    }

    fn coalesce(&mut self, expr: Pg<'e, pg_sys::CoalesceExpr>, is_decimal: bool) -> Option<Operand> {
        self.branching(|this| {
            let mut values = expr.args().iter();
            let (first, depth) = (values.next()?, this.path.len());
            values.filter(|&value| !sys::equal(value, first)).try_fold(this.value(first)?, |before, value| {
                let test = this.push_within(depth, Step::IsNull(before))?;
                this.path.push((test, true, true));
                let branches = [this.value(value)?, before];
                this.push_within(depth, Step::Choose { test, branches, is_decimal })
            })
        })
    }

    fn null_if(&mut self, expr: Pg<'e, Node>, is_decimal: bool) -> Option<Operand> {
        // SAFETY: a `NullIfExpr` is an `OpExpr` under another tag.
        let equality = unsafe { expr.view::<pg_sys::OpExpr>() };
        let arguments = Vec::from_iter(equality.args().iter());
        let value = self.value(*arguments.first()?)?;
        let (function, collation) = (equality.opfuncid(), equality.inputcollid());
        let test = self.call(Call { function, operator: Some(equality.opno()), collation, arguments })?;
        let null = self.push(if is_decimal { Step::DecimalConstant(None) } else { Step::Constant(None) })?;
        self.push(Step::Choose { test, branches: [null, value], is_decimal })
    }

    /// `value op ANY (constants)`, or ALL.
    fn list(&mut self, list: Pg<'e, ScalarArrayOpExpr>) -> Option<Operand> {
        let [value, array] = list.args().exactly()?;
        let (elements, is_any) = (elements(array.cast()?)?, list.useOr());
        let call = |element: Pg<'e, Node>| Call {
            function: list.opfuncid(),
            operator: Some(list.opno()),
            collation: list.inputcollid(),
            arguments: vec![value, element],
        };
        if let Some(is_listed) = self.one_of(call(elements[0]), &elements, is_any) {
            return if is_any { Some(is_listed) } else { self.not(is_listed) };
        }
        let elements = Some(elements).filter(|elements| elements.len() <= MAX_UNROLLED)?;
        self.connect(is_any, elements, |this, element| this.call(call(element)))
    }
}

/// Whether [`Program::add`] gives decimals for the expression, unless it is a column.
pub fn gives_decimals(expr: Pg<Node>) -> bool {
    let kind = expr.result_type();
    kind == pg_sys::NUMERICOID
        || (kind.to_u32() >= pg_sys::FirstGenbkiObjectId && sys::getBaseType(kind) == pg_sys::NUMERICOID)
}

pub(super) fn word_of(constant: Pg<Const>) -> Option<u64> {
    let (kind, value) = (Type { len: constant.constlen() as i16, by_value: true }, constant.constvalue());
    (!constant.constisnull()).then(|| if constant.constbyval() { kind.word(value) } else { value.value() as u64 })
}

/// The contents of a constant varlena that is neither NULL nor toasted.
pub(super) fn bytes_of(expr: Pg<'_, Node>) -> Option<&[u8]> {
    let word = word_of(expr.without_relabel().cast::<Const>().filter(|constant| constant.constlen() == -1)?)?;
    // SAFETY: the constant is a varlena, and lasts as long as its handle.
    unsafe { (!is_toasted(word as *const _)).then(|| contents(word)) }
}

/// Constants for the elements of an array that has some, not too many, and no NULL.
fn elements(array: Pg<Const>) -> Option<Vec<Pg<Node>>> {
    if array.constisnull() || sys::get_element_type(sys::getBaseType(array.consttype())) == pg_sys::InvalidOid {
        return None;
    }
    let (mut len, mut by_value, mut alignment) = (0, false, 0);
    let (mut values, mut nulls, mut count) = (std::ptr::null_mut(), std::ptr::null_mut(), 0);
    // SAFETY: the constant is an array, and the elements live as long as the current memory context.
    unsafe {
        let array: *mut pg_sys::ArrayType = sys::pg_detoast_datum(array.constvalue().cast_mut_ptr()).cast();
        let (size, kind) = (sys::ArrayGetNItems((*array).ndim, array.add(1).cast()) as usize, (*array).elemtype);
        if !(1..=MAX_LISTED).contains(&size) || sys::array_contains_nulls(array) {
            return None;
        }
        sys::get_typlenbyvalalign(kind, &mut len, &mut by_value, &mut alignment);
        sys::deconstruct_array(array, kind, len.into(), by_value, alignment, &mut values, &mut nulls, &mut count);
        let constant = |value| sys::makeConst(kind, -1, pg_sys::InvalidOid, len.into(), value, false, by_value).node();
        Some((0..size).map(|index| constant(*values.add(index))).collect())
    }
}
