//! Computing expressions for the rows of a batch: on whole columns where that is possible, and else row by row.

use pgrx::pg_sys::{self, CustomScanState, EState, ExprContext, ExprState, Node, PlanState, Var};
use winnow_engine::rows::{Column, Decimal};

use super::datum::{Arena, Type, contents, is_toasted};
use super::tree::{NULL, Operand, Program, UNSURE, gives_decimals};
use super::{Columns, numeric, scan_column};
use crate::pg::error::{check_interrupts, guard};
use crate::pg::executor::{contexts_for, evaluate, in_context, reset, scan_contexts, set_value};
use crate::pg::walk::{each_node, substitute};
use crate::pg::{List, Pg, sys};

/// The form in which an expression's values are wanted.
#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Datums,
    /// For a numeric. The column then has only the values that are no decimal, and is NULL elsewhere.
    Decimals,
}

/// The values of an expression that is wanted as decimals.
#[derive(Clone, Copy)]
pub enum Decimals<'a> {
    /// The digits of every row, and their scale.
    Narrow(&'a [u64], u32),
    /// A row that has none is [`Decimal::NONE`].
    Wide(&'a [Decimal]),
}

struct Output<'e> {
    form: Form,
    kind: Type,
    /// `None` if only PostgreSQL can compute it.
    operand: Option<Operand>,
    /// The operand has decimals.
    is_decimal: bool,
    /// `None` for an input that is wanted as it is.
    state: Option<Pg<'e, ExprState>>,
    column: Column,
    decimals: Vec<Decimal>,
    /// For the current batch: the program's register has the decimals, in their narrow form.
    is_narrow: bool,
    /// For the current batch: the rows that are left to PostgreSQL. It is empty if there are none.
    open: Vec<bool>,
}

pub struct Projection<'e> {
    program: Program<'e>,
    outputs: Vec<Output<'e>>,
    inputs: Vec<Pg<'e, Var>>,
    /// Where the context's scan tuple has each.
    positions: Vec<usize>,
    context: Pg<'e, ExprContext>,
    arena: Arena,
    all_rows: Vec<bool>,
}

impl<'e> Projection<'e> {
    /// For expressions of a node's scan tuple.
    ///
    /// # Safety
    /// They must be from the node's plan. The current memory context must last as long as the result.
    pub unsafe fn of_node(node: Pg<'e, CustomScanState>, exprs: &[(Pg<'e, Node>, Form)]) -> Self {
        let inputs = distinct_vars(exprs);
        let positions = inputs.iter().map(|&var| scan_column(var).expect("a column of the scan tuple")).collect();
        // SAFETY: the caller vouches for it.
        unsafe { Self::new(node.state(), Some(**node), exprs, (inputs, positions), scan_contexts::<1>(node)[0]) }
    }

    /// For expressions of any other node, which have no SubPlan. Their Vars must be of one tuple.
    ///
    /// # Safety
    /// They must be from a plan of this executor. The current memory context must last as long as the result.
    pub unsafe fn detached(estate: Pg<'e, EState>, exprs: &[(Pg<'e, Node>, Form)]) -> Self {
        let inputs = distinct_vars(exprs);
        // SAFETY: each Var becomes a column of the same type in a slot of our own.
        unsafe {
            let renumber = |node: Pg<'e, Node>| {
                let var = node.cast::<Var>()?.deep_copy();
                let index = inputs.iter().position(|known| known.varattno() == var.varattno())?;
                set!(var, varno: pg_sys::INDEX_VAR, varattno: index as i16 + 1);
                Some(var.node())
            };
            let exprs =
                Vec::from_iter(exprs.iter().filter_map(|&(expr, form)| Some((substitute(expr, renumber)?, form))));
            let descriptor = sys::ExecTypeFromExprList(List::from_iter(inputs.iter().map(|var| var.node())));
            let positions = (0..inputs.len()).collect();
            Self::new(estate, None, &exprs, (inputs, positions), contexts_for::<1>(estate, descriptor)[0])
        }
    }

    /// # Safety
    /// The expressions must read only these positions of the context's scan tuple.
    unsafe fn new(
        estate: Pg<'e, EState>,
        parent: Option<Pg<'e, PlanState>>,
        exprs: &[(Pg<'e, Node>, Form)],
        (inputs, positions): (Vec<Pg<'e, Var>>, Vec<usize>),
        context: Pg<'e, ExprContext>,
    ) -> Self {
        let mut program = Program::new(estate);
        let mut input_of = |var: Pg<Var>| positions.iter().position(|&position| Some(position) == scan_column(var));
        let outputs = Vec::from_iter(exprs.iter().map(|&(expr, form)| {
            let operand = program.add(expr, form == Form::Decimals, &mut input_of);
            let is_input = matches!(operand, Some(Operand::Column(_)));
            let computed = Some(expr).filter(|expr| !is_input || !expr.without_relabel().is::<Var>());
            Output {
                form,
                kind: Type::of(expr.result_type()),
                operand,
                is_decimal: !is_input && gives_decimals(expr),
                // SAFETY: the caller vouches for it. This also checks the privileges on the functions that we do without.
                state: unsafe { sys::ExecInitExpr(computed, parent) },
                column: Column::default(),
                decimals: Vec::new(),
                is_narrow: false,
                open: Vec::new(),
            }
        }));
        Self { program, outputs, inputs, positions, context, arena: Arena::default(), all_rows: Vec::new() }
    }

    /// The columns that the expressions read, in the order in which they must be given.
    pub fn inputs(&self) -> &[Pg<'e, Var>] {
        &self.inputs
    }

    /// The input that an expression is, if it needs no computing.
    pub fn input_of(&self, output: usize) -> Option<usize> {
        match self.outputs[output].operand {
            Some(Operand::Column(input)) => Some(input),
            _ => None,
        }
    }

    /// Whether an output may have an input's own value, as that of a CASE may.
    pub fn may_pass_on(&self, input: usize, output: usize) -> bool {
        let Output { operand, kind, is_decimal, .. } = self.outputs[output];
        operand == Some(Operand::Column(input))
            || (matches!(operand, Some(Operand::Step(_))) && !kind.by_value && !is_decimal)
    }

    /// Whether no expression has to be evaluated row by row as a rule.
    pub fn is_on_columns(&self) -> bool {
        self.outputs.iter().all(|output| output.operand.is_some())
    }

    /// The columns that it holds for each row, roughly.
    pub fn width(&self) -> usize {
        self.inputs.len() + self.outputs.len() + self.program.len() / 2
    }

    pub fn free_buffers(&mut self) {
        self.program.free_buffers();
        self.arena = Arena::default();
        self.outputs.iter_mut().for_each(|output| (output.column, output.decimals, output.open) = Default::default());
    }

    /// Computes the first rows, and returns how many: all, unless their values come to more than `max_bytes`.
    ///
    /// # Safety
    /// The columns must hold `len` live values of the inputs. The results may point into them.
    pub unsafe fn evaluate(&mut self, columns: Columns, len: usize, max_bytes: usize) -> usize {
        self.arena.reset();
        self.all_rows.resize(len, true);
        // SAFETY: the caller vouches for it.
        unsafe {
            self.program.run(0..self.program.len(), columns, &self.all_rows);
            let computed = self.outputs.iter_mut().filter(|output| !matches!(output.operand, Some(Operand::Column(_))));
            computed.for_each(|output| output.export(&self.program, columns, len, &mut self.arena));
            if self.outputs.iter().all(|output| output.open.is_empty()) {
                len
            } else {
                self.finish(columns, len, max_bytes)
            }
        }
    }

    /// Has PostgreSQL evaluate the open rows.
    ///
    /// # Safety
    /// As for `evaluate`.
    unsafe fn finish(&mut self, columns: Columns, len: usize, max_bytes: usize) -> usize {
        let Self { outputs, positions, context, arena, .. } = self;
        let (slot, mut bytes) = (context.ecxt_scantuple(), 0);
        let inputs = &Vec::from_iter(positions.iter().copied().zip((0..).map(columns)));
        // SAFETY: the slot gets every input, each result is copied before the next reset, and the loop owns nothing.
        guard(|guard| unsafe {
            for row in 0..len {
                if bytes >= max_bytes && row > 0 {
                    return row;
                }
                check_interrupts();
                reset(guard, *context);
                inputs.iter().for_each(|&(at, column)| set_value(slot, at, column.words[row], column.nulls[row]));
                for output in outputs.iter_mut().filter(|output| output.open.get(row) == Some(&true)) {
                    let (value, is_null) = evaluate(guard, output.state.expect("it is computed"), *context);
                    let Output { kind, column, decimals, .. } = output;
                    column.nulls[row] = false;
                    in_context(context.ecxt_per_tuple_memory(), || kind.put(column, row, value, is_null));
                    if kind.by_value || is_null {
                        continue;
                    }
                    let fits = output.form == Form::Decimals && !is_toasted(column.words[row] as *const _);
                    if let Some(decimal) = fits.then(|| numeric::decimal(contents(column.words[row]))).flatten() {
                        decimals[row] = decimal;
                        column.set_null(row);
                    } else {
                        arena.adopt(column, row..row + 1, *kind);
                        bytes += kind.full_size(column, row);
                    }
                }
            }
            len
        })
    }

    /// What `evaluate` found. It must be given the same columns.
    pub fn column<'a, 'c: 'a>(&'a self, output: usize, columns: Columns<'_, 'c>) -> &'a Column {
        self.input_of(output).map_or(&self.outputs[output].column, |input| columns(input))
    }

    /// For an expression that is wanted as decimals.
    pub fn decimals(&self, output: usize) -> Decimals<'_> {
        let Output { operand, decimals, is_narrow, .. } = &self.outputs[output];
        let narrow = operand.filter(|_| *is_narrow).and_then(|operand| self.program.narrow(operand));
        narrow.map_or(Decimals::Wide(decimals), |(digits, scale)| Decimals::Narrow(digits, scale))
    }
}

fn distinct_vars<'e>(exprs: &[(Pg<'e, Node>, Form)]) -> Vec<Pg<'e, Var>> {
    let mut vars: Vec<Pg<Var>> = Vec::new();
    exprs.iter().for_each(|&(expr, _)| each_node(expr, |node| vars.extend(node.cast())));
    vars.sort_by_key(|var| var.varattno());
    vars.dedup_by_key(|var| var.varattno());
    vars
}

impl Output<'_> {
    /// Makes a column of the program's result, and notes the rows for which that has none.
    ///
    /// # Safety
    /// The program must have run on these columns.
    unsafe fn export(&mut self, program: &Program, columns: Columns, len: usize, arena: &mut Arena) {
        let Self { column, decimals, is_narrow, open, kind, .. } = self;
        let is_new = column.words.len() < len;
        if is_new {
            *column = Column::new(len.next_power_of_two());
        }
        if self.form == Form::Decimals {
            // Only an open row gets a value in the column.
            column.fill_nulls(if is_new { column.words.len() } else { open.len() });
            decimals.resize(len, Decimal::NONE);
        } else {
            column.clear_nulls();
        }
        open.clear();
        let Some(view) = self.operand.map(|operand| program.view(operand, columns, len)) else {
            decimals.fill(Decimal::NONE);
            return open.resize(len, true);
        };
        let any = view.flags.iter().fold(0, |any, flags| any | flags);
        if any & UNSURE != 0 {
            open.extend(view.flags.iter().map(|flags| flags & UNSURE != 0));
        }
        *is_narrow = any == 0 && self.operand.and_then(|operand| program.narrow(operand)).is_some();
        if self.form == Form::Decimals {
            if *is_narrow {
                return;
            }
            view.copy_decimals(decimals);
            let rows = decimals.iter_mut().zip(view.flags).take(if any == 0 { 0 } else { len });
            return rows.for_each(|(to, &flags)| *to = if flags == 0 { *to } else { Decimal::NONE });
        }
        if any & NULL != 0 {
            column.has_nulls = true;
            column.nulls.iter_mut().zip(view.flags).for_each(|(null, &flags)| *null = flags != 0);
        }
        if kind.by_value {
            let rows = column.words.iter_mut().zip(view.words.iter().zip(view.flags));
            return rows.for_each(|(to, (&word, &flags))| *to = if flags == 0 { word } else { 0 });
        }
        for (row, &flags) in view.flags.iter().enumerate() {
            match flags {
                0 if self.is_decimal => numeric::put(view.decimal(row), column, row, arena),
                // SAFETY: the word is that of an input, a constant or a parameter of this type.
                _ => unsafe { kind.put(column, row, view.words.get(row).map_or(0, |&word| word).into(), flags != 0) },
            }
        }
    }
}
