//! Typed expressions that run on whole columns.
//!
//! Running one never raises an error. Its first cheap steps are computed for every row, in every branch. A row for which some
//! step has no answer is flagged [`UNSURE`]: an overflow, a division by zero, a toasted value, a numeric of over 35 digits.
//! AND, OR, CASE and COALESCE drop the flag of a part that PostgreSQL would not have evaluated for that row. The caller
//! has PostgreSQL evaluate the rows that keep it. So errors are stock's own, for the rows that stock would evaluate.

mod calendar;
mod compile;
mod functions;
mod kernels;
mod narrow;
mod pattern;

use std::ops::Range;

use pgrx::pg_sys::{EState, Node, Var};
use winnow_engine::rows::Decimal;

use super::datum::Type;
use super::{Columns, Numbering};
use crate::pg::{List, Pg};
use calendar::Part;
pub use compile::gives_decimals;
pub use functions::{WIDENINGS, is_ordered_as_integer};
use kernels::Rows;
pub use kernels::float_order;
use pattern::Pattern;

/// A row's flags are zero if it has a value. A strict operation has the flags of all its operands.
pub const NULL: u8 = 1;
pub const UNSURE: u8 = 2;

/// Where the values of an expression are.
#[derive(Clone, Copy, PartialEq)]
pub enum Operand {
    Column(usize),
    /// The result of the step with this index.
    Step(usize),
}

#[derive(Clone, Copy, PartialEq)]
enum Arithmetic {
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
    /// The quotient, rounded down.
    Floor,
}

/// Whether less, equal and greater make a comparison true.
type Accepted = [bool; 3];

/// The operands and the result of a step are words, as a column has them, unless its name says decimals.
#[derive(Clone, PartialEq)]
enum Step {
    /// `None` is NULL.
    Constant(Option<u64>),
    DecimalConstant(Option<Decimal>),
    /// Of the executor, or else of the client.
    Param {
        is_internal: bool,
        id: usize,
        kind: Type,
    },
    /// With the least and the greatest result.
    Integer(Arithmetic, [Operand; 2], [i64; 2]),
    Float(Arithmetic, [Operand; 2]),
    Decimal(Arithmetic, [Operand; 2]),
    IntegerToFloat(Operand),
    SingleToFloat(Operand),
    IntegerToDecimal(Operand),
    NumericToDecimal(Operand),
    /// Of a count of days.
    Calendar(Part, Operand),
    /// Of signed words. [`Step::FloatOrder`] makes those of floats.
    Compare(Accepted, [Operand; 2]),
    FloatOrder(Operand),
    CompareDecimals(Accepted, [Operand; 2]),
    /// The words and the strings are sorted. With `is_padded`, trailing spaces do not count.
    OneOfWords(Operand, Vec<i64>),
    OneOfStrings {
        value: Operand,
        strings: Vec<Vec<u8>>,
        is_padded: bool,
    },
    SameStrings {
        values: [Operand; 2],
        is_padded: bool,
    },
    Like(Operand, Pattern),
    /// AND is decided by false, and OR by true.
    Connect {
        decider: bool,
        parts: [Operand; 2],
    },
    IsNull(Operand),
    /// The rows that reach a part of an expression: those that reach the part around it, and for which it is as `holds`
    /// says that the test has this value. The register's words are their numbers.
    Reach {
        around: Option<usize>,
        test: Operand,
        value: bool,
        holds: bool,
    },
    /// The first of the branches where the test is true, and else the second.
    Choose {
        test: Operand,
        branches: [Operand; 2],
        is_decimal: bool,
    },
}

impl Step {
    /// Whether it is the same for all rows.
    fn is_fixed(&self) -> bool {
        matches!(self, Step::Constant(_) | Step::DecimalConstant(_) | Step::Param { .. })
    }

    /// Whether it takes long enough to be left out for the rows that do not reach it.
    fn is_costly(&self) -> bool {
        use Step::*;
        matches!(
            self,
            Integer(Arithmetic::Divide | Arithmetic::Remainder | Arithmetic::Floor, ..)
                | NumericToDecimal(_)
                | CompareDecimals(..)
                | Decimal(..)
                | Calendar(..)
                | OneOfStrings { .. }
                | SameStrings { .. }
                | Like(..)
        )
    }
}

#[derive(Default)]
struct Register {
    words: Vec<u64>,
    decimals: Vec<Decimal>,
    flags: Vec<u8>,
    /// That of all its decimals, if the words are their digits. See [`narrow`].
    scale: Option<u32>,
    /// With a scale: `decimals` has the values too.
    is_wide: bool,
}

impl Register {
    fn sized(&mut self, len: usize) -> (&mut [u64], &mut [u8]) {
        let kernels::Target { values, flags, .. } = kernels::sized(&mut self.words, &mut self.flags, len);
        (values, flags)
    }
}

/// An operand's rows. A row with flags has no meaningful value.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub words: &'a [u64],
    decimals: &'a [Decimal],
    pub flags: &'a [u8],
    scale: Option<u32>,
}

impl View<'_> {
    #[inline(always)]
    pub fn decimal(&self, row: usize) -> Decimal {
        self.scale.map_or_else(|| self.decimals[row], |scale| Decimal::of_word(self.words[row] as i64, scale))
    }

    pub fn copy_decimals(&self, to: &mut [Decimal]) {
        match self.scale {
            Some(scale) => {
                to.iter_mut().zip(self.words).for_each(|(to, &word)| *to = Decimal::of_word(word as i64, scale))
            }
            None => to.copy_from_slice(self.decimals),
        }
    }
}

/// Any number of expressions, which share the steps that they have in common.
#[derive(Default)]
pub struct Program<'e> {
    /// `None` in the planner, which does not run it.
    estate: Option<Pg<'e, EState>>,
    /// Each with the index of a [`Step::Reach`], if it runs only for those rows. It is unsure of the others.
    steps: Vec<(Step, Option<usize>)>,
    registers: Vec<Register>,
    can_raise: bool,
}

impl<'e> Program<'e> {
    pub fn new(estate: Pg<'e, EState>) -> Self {
        Self { estate: Some(estate), ..Self::default() }
    }

    /// `None`, with the program as it was, if some part of the expression is not known. A column may have any type.
    /// Any other numeric gives decimals, and so does a column if `wants_decimals`.
    pub fn add(&mut self, expr: Pg<'e, Node>, wants_decimals: bool, column_of: Numbering) -> Option<Operand> {
        let before = (self.steps.len(), self.can_raise);
        let operand = compile::Compiler::new(self, column_of).top(expr, wants_decimals);
        if operand.is_none() {
            self.steps.truncate(before.0);
            self.can_raise = before.1;
        }
        operand
    }

    pub fn len(&self) -> usize {
        self.steps.len()
    }

    /// Whether PostgreSQL could raise an error for a row that is unsure.
    pub fn can_raise(&self) -> bool {
        self.can_raise
    }

    pub fn free_buffers(&mut self) {
        self.registers = Vec::new();
    }

    /// Runs these steps, after those before them, for as many rows as there are flags. Only live rows need be right.
    ///
    /// # Safety
    /// The columns must hold live values of the Vars that they were numbered for.
    pub unsafe fn run(&mut self, steps: Range<usize>, columns: Columns, live: &[bool]) {
        self.registers.resize_with(self.steps.len(), Register::default);
        let estate = self.estate.expect("it is the executor's");
        for index in steps {
            let (earlier, rest) = self.registers.split_at_mut(index);
            let (step, reach) = &self.steps[index];
            let view = |operand: Operand| view_of(earlier, operand, columns, live.len());
            // SAFETY: the caller vouches for the columns, and each step was compiled for its operands' types.
            if reach.is_none() && unsafe { narrow::run(step, &view, live, &mut rest[0]) }.is_some() {
                continue;
            }
            if let Step::Decimal(_, operands)
            | Step::CompareDecimals(_, operands)
            | Step::Choose { branches: operands, .. } = step
            {
                for operand in operands {
                    if let &Operand::Step(index) = operand {
                        earlier[index].widen(live.len());
                    }
                }
            }
            let view = |operand: Operand| view_of(earlier, operand, columns, live.len());
            let rows = Rows { live, reached: reach.map(|reach| &earlier[reach].words[..]) };
            match *step {
                Step::Reach { around, test, value, holds } => {
                    let around = around.map(|around| &earlier[around].words[..]);
                    kernels::reach(Rows { live, reached: around }, view(test), (value, holds), &mut rest[0].words);
                }
                // SAFETY: the caller vouches for the columns, and each step was compiled for its operands' types.
                _ => unsafe { kernels::run(step, &view, rows, estate, &mut rest[0]) },
            }
        }
    }

    /// The digits and the scale of a step's decimals, if `run` found them to be [`narrow`].
    pub fn narrow(&self, operand: Operand) -> Option<(&[u64], u32)> {
        let Operand::Step(index) = operand else { return None };
        Some((&self.registers[index].words, self.registers[index].scale?))
    }

    /// What `run` found for so many rows.
    pub fn view<'a, 'c: 'a>(&'a self, operand: Operand, columns: Columns<'_, 'c>, len: usize) -> View<'a> {
        view_of(&self.registers, operand, columns, len)
    }
}

/// How many of the planner's expressions would have to be evaluated row by row.
pub fn count_unknown(exprs: List<Node>) -> usize {
    let (mut program, mut known) = (Program::default(), Vec::new());
    let mut column_of = |var: Pg<Var>| {
        let name = (var.varno(), var.varattno());
        known.extend((!known.contains(&name)).then_some(name));
        known.iter().position(|&other| other == name)
    };
    exprs.iter().filter(|&expr| program.add(expr, false, &mut column_of).is_none()).count()
}

fn view_of<'a, 'c: 'a>(registers: &'a [Register], operand: Operand, columns: Columns<'_, 'c>, len: usize) -> View<'a> {
    match operand {
        Operand::Column(index) => {
            let column = columns(index);
            View {
                words: &column.words[..len],
                decimals: &[],
                flags: bytemuck::cast_slice(&column.nulls[..len]),
                scale: None,
            }
        }
        Operand::Step(index) => {
            let Register { words, decimals, flags, scale, .. } = &registers[index];
            View {
                words: words.get(..len).unwrap_or(&[]),
                decimals: decimals.get(..len).unwrap_or(&[]),
                flags: &flags[..len],
                scale: *scale,
            }
        }
    }
}
