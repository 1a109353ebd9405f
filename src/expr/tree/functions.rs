//! The built-in functions and operators that have steps.

use pgrx::pg_sys::{self, FuncExpr, Node, Oid, OpExpr};

use super::calendar::{DATES, MICROSECONDS_A_DAY, Part, TIMESTAMPS};
use super::compile::{Compiler, bytes_of, word_of};
use super::pattern::Pattern;
use super::{Accepted, Arithmetic, Operand, Step};
use crate::expr::datum::without_padding;
use crate::pg::{Pg, sys};

/// Casts that change nothing in a sign-extended word.
pub const WIDENINGS: [u32; 3] = [pg_sys::F_INT4_INT2, pg_sys::F_INT8_INT2, pg_sys::F_INT8_INT4];

const INTEGERS: [Oid; 3] = [pg_sys::INT2OID, pg_sys::INT4OID, pg_sys::INT8OID];
const FLOATS: [Oid; 2] = [pg_sys::FLOAT4OID, pg_sys::FLOAT8OID];
const ORDERED_AS_INTEGERS: [Oid; 5] =
    [pg_sys::BOOLOID, pg_sys::DATEOID, pg_sys::TIMEOID, pg_sys::TIMESTAMPOID, pg_sys::TIMESTAMPTZOID];

const INT2: [i64; 2] = [i16::MIN as i64, i16::MAX as i64];
const INT4: [i64; 2] = [i32::MIN as i64, i32::MAX as i64];
const INT8: [i64; 2] = [i64::MIN, i64::MAX];

pub fn is_ordered_as_integer(kind: Oid) -> bool {
    INTEGERS.contains(&kind) || ORDERED_AS_INTEGERS.contains(&kind)
}

pub struct Call<'e> {
    pub function: Oid,
    pub operator: Option<Oid>,
    pub collation: Oid,
    pub arguments: Vec<Pg<'e, Node>>,
}

impl<'e> Call<'e> {
    pub fn of(expr: Pg<'e, Node>) -> Option<Self> {
        let (function, operator, arguments) = match expr.cast::<OpExpr>() {
            Some(call) => (call.opfuncid(), Some(call.opno()), call.args()),
            None => expr.cast::<FuncExpr>().map(|call| (call.funcid(), None, call.args()))?,
        };
        Some(Self {
            function,
            operator,
            collation: sys::exprInputCollation(expr),
            arguments: arguments.iter().collect(),
        })
    }

    fn is_bytewise(&self) -> bool {
        self.collation != pg_sys::InvalidOid && sys::get_collation_isdeterministic(self.collation)
    }

    /// For `=` or `<>` on text or char: whether trailing spaces are ignored, and the result for equal strings.
    fn string_equality(&self) -> Option<(bool, bool)> {
        let found = match self.function.to_u32() {
            pg_sys::F_TEXTEQ => (false, true),
            pg_sys::F_TEXTNE => (false, false),
            pg_sys::F_BPCHAREQ => (true, true),
            pg_sys::F_BPCHARNE => (true, false),
            _ => return None,
        };
        self.is_bytewise().then_some(found)
    }

    /// For a built-in comparison of values whose order we know, with their types.
    fn comparison(&self) -> Option<(Accepted, [Oid; 2])> {
        let operator = self.operator.filter(|operator| operator.to_u32() < pg_sys::FirstGenbkiObjectId)?;
        let types = <[_; 2]>::try_from(&self.arguments[..]).ok()?.map(Pg::result_type);
        let are_among = |family: &[Oid]| types.iter().all(|kind| family.contains(kind));
        let is_known = is_integral(types)
            || [&FLOATS[..], &[pg_sys::NUMERICOID], &[pg_sys::DATEOID, pg_sys::TIMESTAMPOID]]
                .into_iter()
                .any(are_among);
        is_known.then_some(())?;
        // SAFETY: an entry of the type cache is never freed.
        let family = unsafe { (*sys::lookup_type_cache(types[0], pg_sys::TYPECACHE_BTREE_OPFAMILY as i32)).btree_opf };
        let strategy = |operator: Oid| sys::get_op_opfamily_strategy(operator, family) as u32;
        let accepted = match strategy(operator) {
            pg_sys::BTLessStrategyNumber => [true, false, false],
            pg_sys::BTLessEqualStrategyNumber => [true, true, false],
            pg_sys::BTEqualStrategyNumber => [false, true, false],
            pg_sys::BTGreaterEqualStrategyNumber => [false, true, true],
            pg_sys::BTGreaterStrategyNumber => [false, false, true],
            _ if strategy(sys::get_negator(operator)) == pg_sys::BTEqualStrategyNumber => [true, false, true],
            _ => return None,
        };
        Some((accepted, types))
    }
}

fn is_integral(types: [Oid; 2]) -> bool {
    types.iter().all(|kind| INTEGERS.contains(kind)) || (types[0] == types[1] && is_ordered_as_integer(types[0]))
}

/// With the range of the result.
fn integer_arithmetic(function: u32) -> Option<(Arithmetic, [i64; 2])> {
    use Arithmetic::*;
    use pg_sys::*;
    Some(match function {
        F_INT2PL => (Add, INT2),
        F_INT4PL | F_INT24PL | F_INT42PL => (Add, INT4),
        F_INT8PL | F_INT48PL | F_INT84PL | F_INT28PL | F_INT82PL => (Add, INT8),
        F_INT2MI => (Subtract, INT2),
        F_INT4MI | F_INT24MI | F_INT42MI => (Subtract, INT4),
        F_INT8MI | F_INT48MI | F_INT84MI | F_INT28MI | F_INT82MI => (Subtract, INT8),
        F_INT2MUL => (Multiply, INT2),
        F_INT4MUL | F_INT24MUL | F_INT42MUL => (Multiply, INT4),
        F_INT8MUL | F_INT48MUL | F_INT84MUL | F_INT28MUL | F_INT82MUL => (Multiply, INT8),
        F_INT2DIV => (Divide, INT2),
        F_INT4DIV | F_INT24DIV | F_INT42DIV => (Divide, INT4),
        F_INT8DIV | F_INT48DIV | F_INT84DIV | F_INT28DIV | F_INT82DIV => (Divide, INT8),
        F_INT2MOD | F_INT4MOD | F_INT8MOD => (Remainder, INT8),
        _ => return None,
    })
}

impl<'e> Compiler<'_, 'e, '_> {
    pub(super) fn call(&mut self, call: Call<'e>) -> Option<Operand> {
        match call.arguments[..] {
            [argument] => self.unary(call.function.to_u32(), argument),
            [left, right] => self.binary(&call, [left, right]),
            _ => None,
        }
    }

    fn by_constant(
        &mut self,
        operation: Arithmetic,
        value: Operand,
        constant: i64,
        range: [i64; 2],
    ) -> Option<Operand> {
        let constant = self.word(constant)?;
        self.push(Step::Integer(operation, [value, constant], range))
    }

    /// Unsure outside the range. That leaves infinite dates and timestamps to PostgreSQL.
    fn within(&mut self, value: Pg<'e, Node>, range: [i64; 2]) -> Option<Operand> {
        let value = self.value(value)?;
        self.by_constant(Arithmetic::Add, value, 0, range)
    }

    fn midnight(&mut self, days: Operand) -> Option<Operand> {
        self.by_constant(Arithmetic::Multiply, days, MICROSECONDS_A_DAY, TIMESTAMPS)
    }

    fn day_of(&mut self, timestamp: Pg<'e, Node>) -> Option<Operand> {
        let finite = self.within(timestamp, TIMESTAMPS)?;
        self.by_constant(Arithmetic::Floor, finite, MICROSECONDS_A_DAY, INT8)
    }

    fn unary(&mut self, function: u32, argument: Pg<'e, Node>) -> Option<Operand> {
        use pg_sys::*;
        let step = match function {
            _ if WIDENINGS.contains(&function) => return self.value(argument),
            F_DATE_TIMESTAMP => return self.day_of(argument),
            F_NUMERIC_INT2 | F_NUMERIC_INT4 | F_NUMERIC_INT8 => Step::IntegerToDecimal(self.value(argument)?),
            F_FLOAT8_INT2 | F_FLOAT8_INT4 | F_FLOAT8_INT8 => Step::IntegerToFloat(self.value(argument)?),
            F_FLOAT8_FLOAT4 => Step::SingleToFloat(self.value(argument)?),
            _ => {
                let (operation, constant, range) = match function {
                    F_INT2_INT4 | F_INT2_INT8 => (Arithmetic::Add, 0, INT2),
                    F_INT4_INT8 | F_INT4_BOOL => (Arithmetic::Add, 0, INT4),
                    F_INT2UM => (Arithmetic::Multiply, -1, INT2),
                    F_INT4UM => (Arithmetic::Multiply, -1, INT4),
                    F_INT8UM => (Arithmetic::Multiply, -1, INT8),
                    F_TIMESTAMP_DATE => (Arithmetic::Multiply, MICROSECONDS_A_DAY, TIMESTAMPS),
                    _ => return None,
                };
                let operands = [self.value(argument)?, self.word(constant)?];
                return self.push_partial(Step::Integer(operation, operands, range));
            }
        };
        self.push(step)
    }

    fn both(&mut self, [left, right]: [Pg<'e, Node>; 2]) -> Option<[Operand; 2]> {
        Some([self.value(left)?, self.value(right)?])
    }

    fn binary(&mut self, call: &Call<'e>, arguments @ [left, right]: [Pg<'e, Node>; 2]) -> Option<Operand> {
        use Arithmetic::*;
        use pg_sys::*;
        let function = call.function.to_u32();
        if let Some((operation, range)) = integer_arithmetic(function) {
            let divisor = right.cast().and_then(word_of).filter(|_| matches!(operation, Divide | Remainder));
            let step = Step::Integer(operation, self.both(arguments)?, range);
            return if divisor.is_some_and(|divisor| divisor as i64 > 0) {
                self.push(step)
            } else {
                self.push_partial(step)
            };
        }
        let step = match function {
            F_NUMERIC_ADD => Step::Decimal(Add, self.both(arguments)?),
            F_NUMERIC_SUB => Step::Decimal(Subtract, self.both(arguments)?),
            F_NUMERIC_MUL => Step::Decimal(Multiply, self.both(arguments)?),
            F_NUMERIC_DIV => Step::Decimal(Divide, self.both(arguments)?),
            F_FLOAT8PL => Step::Float(Add, self.both(arguments)?),
            F_FLOAT8MI => Step::Float(Subtract, self.both(arguments)?),
            F_FLOAT8MUL => Step::Float(Multiply, self.both(arguments)?),
            F_FLOAT8DIV => Step::Float(Divide, self.both(arguments)?),
            F_DATE_PLI => Step::Integer(Add, [self.within(left, DATES)?, self.value(right)?], DATES),
            F_DATE_MII => Step::Integer(Subtract, [self.within(left, DATES)?, self.value(right)?], DATES),
            F_DATE_MI => Step::Integer(Subtract, [self.within(left, DATES)?, self.within(right, DATES)?], INT4),
            F_DATE_TRUNC_TEXT_TIMESTAMP => return self.truncate(&bytes_of(left)?.to_ascii_lowercase(), right),
            F_EXTRACT_TEXT_DATE | F_EXTRACT_TEXT_TIMESTAMP => {
                let part = Part::field(&bytes_of(left)?.to_ascii_lowercase())?;
                let day = if function == F_EXTRACT_TEXT_DATE { self.within(right, DATES) } else { self.day_of(right) }?;
                let field = self.push(Step::Calendar(part, day))?;
                return self.push(Step::IntegerToDecimal(field));
            }
            F_TEXTLIKE | F_TEXTNLIKE | F_BPCHARLIKE | F_BPCHARNLIKE if call.is_bytewise() => {
                let step = Step::Like(self.value(left)?, Pattern::new(bytes_of(right)?)?);
                let is_like = self.push(step)?;
                return if matches!(function, F_TEXTLIKE | F_BPCHARLIKE) { Some(is_like) } else { self.not(is_like) };
            }
            _ => return self.compare(call, arguments),
        };
        self.push_partial(step)
    }

    fn truncate(&mut self, unit: &[u8], timestamp: Pg<'e, Node>) -> Option<Operand> {
        let seconds = match unit {
            b"second" => 1,
            b"minute" => 60,
            b"hour" => 3600,
            b"day" => 86_400,
            _ => {
                let step = Step::Calendar(Part::start_of(unit)?, self.day_of(timestamp)?);
                // The start of the first year is out of range.
                let days = self.push_partial(step)?;
                return self.midnight(days);
            }
        };
        let finite = self.within(timestamp, TIMESTAMPS)?;
        let units = self.by_constant(Arithmetic::Floor, finite, seconds * 1_000_000, INT8)?;
        self.by_constant(Arithmetic::Multiply, units, seconds * 1_000_000, INT8)
    }

    fn compare(&mut self, call: &Call<'e>, arguments: [Pg<'e, Node>; 2]) -> Option<Operand> {
        if let Some((is_padded, if_equal)) = call.string_equality() {
            let constant = (0..2).find_map(|side| Some((arguments[1 - side], bytes_of(arguments[side])?)));
            let step = match constant {
                Some((value, string)) => self.one_of_strings(value, vec![string], is_padded)?,
                None => Step::SameStrings { values: self.both(arguments)?, is_padded },
            };
            let is_equal = self.push(step)?;
            return if if_equal { Some(is_equal) } else { self.not(is_equal) };
        }
        let (mut accepted, types) = call.comparison()?;
        if types[0] == pg_sys::NUMERICOID {
            let operands = self.both(arguments)?;
            return self.push(Step::CompareDecimals(accepted, operands));
        }
        let time = arguments[1].cast().and_then(word_of).map(|word| word as i64);
        let is_finite = |time: &i64| (TIMESTAMPS[0]..=TIMESTAMPS[1]).contains(time);
        if let Some(time) = time.filter(is_finite).filter(|_| types == [pg_sys::DATEOID, pg_sys::TIMESTAMPOID]) {
            // The date of a time after midnight is less than that time.
            accepted[1] = accepted[usize::from(time % MICROSECONDS_A_DAY == 0)];
            let operands = [self.value(arguments[0])?, self.word(time.div_euclid(MICROSECONDS_A_DAY))?];
            return self.push(Step::Compare(accepted, operands));
        }
        let [left, right] = [0, 1].map(|side| {
            let mut value = self.value(arguments[side])?;
            if types[side] == pg_sys::FLOAT4OID {
                value = self.push(Step::SingleToFloat(value))?;
            }
            match types[side] {
                pg_sys::FLOAT4OID | pg_sys::FLOAT8OID => self.push(Step::FloatOrder(value)),
                pg_sys::DATEOID if !is_integral(types) => self.midnight(value),
                _ => Some(value),
            }
        });
        self.push(Step::Compare(accepted, [left?, right?]))
    }

    fn one_of_strings(&mut self, value: Pg<'e, Node>, strings: Vec<&[u8]>, is_padded: bool) -> Option<Step> {
        let trimmed = |string| if is_padded { without_padding(string) } else { string };
        let mut strings = Vec::from_iter(strings.into_iter().map(|string| trimmed(string).to_vec()));
        strings.sort_unstable();
        Some(Step::OneOfStrings { value: self.value(value)?, strings, is_padded })
    }

    /// Whether the call's first argument is one of the constants, if for equal values the call gives `if_equal`, and
    /// for others the opposite.
    pub(super) fn one_of(&mut self, call: Call<'e>, constants: &[Pg<'e, Node>], if_equal: bool) -> Option<Operand> {
        let (value, constants) = (call.arguments[0], constants.iter().copied());
        let step = match call.string_equality() {
            Some((is_padded, own)) if own == if_equal => {
                self.one_of_strings(value, constants.map(bytes_of).collect::<Option<_>>()?, is_padded)?
            }
            _ => {
                let wanted = [!if_equal, if_equal, !if_equal];
                call.comparison().filter(|&(accepted, types)| accepted == wanted && is_integral(types))?;
                let mut words: Vec<i64> = constants.filter_map(|word| Some(word_of(word.cast()?)? as i64)).collect();
                words.sort_unstable();
                Step::OneOfWords(self.value(value)?, words)
            }
        };
        self.push(step)
    }
}
