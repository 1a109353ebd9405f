//! Hashing the keys of a lookup's rows, and the keys that it is asked for.

use pgrx::pg_sys::{EState, ExprContext, ExprState, Node, PlanState};
use smallvec::SmallVec;
use winnow_engine::rows::{Batch, Column};

use super::Key;
use crate::analysis::plans::{exec_param, subplans_in};
use crate::expr::datum::Type;
use crate::expr::equality::KeyEncoding;
use crate::expr::projection::{Form, Projection};
use crate::expr::{scan_column, scan_columns};
use crate::pg::error::{Guard, check_interrupts, guard};
use crate::pg::executor::{Function, evaluate, in_context, reset, set_value};
use crate::pg::{List, Pg, sys};

/// What stands for the hash of keys of which one is a NULL that matches nothing. No other keys have it.
pub const NULL_HASH: u32 = 0;
/// Any value would do that tables seldom hold.
const MATCHED_NULL: u64 = 0x6A09_E667_F3BC_C908;

enum Value<'e> {
    Column(usize),
    /// With the columns that it reads.
    Expr(Pg<'e, ExprState>, Vec<usize>, Type),
}

/// An expression of the node's scan tuple or of parameters, for one row at a time.
pub struct RowExpr<'e>(Value<'e>);

impl<'e> RowExpr<'e> {
    /// # Safety
    /// The expression must be from the node's plan.
    pub unsafe fn new(node: Pg<'e, PlanState>, expr: Pg<'e, Node>) -> Self {
        Self(expr.without_relabel().cast().and_then(scan_column).map(Value::Column).unwrap_or_else(|| {
            // SAFETY: the caller vouches for it.
            let state = unsafe { sys::ExecInitExpr(Some(expr), Some(node)) }.expect("an expression");
            Value::Expr(state, scan_columns(expr), Type::of(expr.result_type()))
        }))
    }

    /// `None` stands for NULL. The value may be in the context's per-tuple memory.
    ///
    /// # Safety
    /// The row must hold live values of the scan tuple, the context have a slot for that, and see [`Guard`].
    #[inline]
    pub unsafe fn value(&self, guard: Guard, context: Pg<ExprContext>, batch: &Batch, row: usize) -> Option<u64> {
        match self.0 {
            Value::Column(column) => {
                Some(batch.columns[column].words[row]).filter(|_| !batch.columns[column].nulls[row])
            }
            // SAFETY: the caller vouches for it.
            Value::Expr(state, ref inputs, kind) => unsafe {
                for (&position, column) in inputs.iter().map(|position| (position, &batch.columns[*position])) {
                    set_value(context.ecxt_scantuple(), position, column.words[row], column.nulls[row]);
                }
                let (value, is_null) = evaluate(guard, state, context);
                (!is_null).then(|| if kind.by_value { kind.word(value) } else { value.value() as u64 })
            },
        }
    }
}

fn mix(hash: u64, own: u64) -> u64 {
    (hash.rotate_left(29) ^ own ^ own >> 32).wrapping_mul(0x9E37_79B9_7F4A_7C15)
}

fn finish(hash: Option<u64>) -> u32 {
    hash.map_or(NULL_HASH, |hash| ((hash >> 32) as u32).max(NULL_HASH + 1))
}

/// One side of the keys. An integer needs no hash function.
pub struct Hasher<'e> {
    /// Each with what a NULL adds to the hash, if it can match.
    keys: Vec<(RowExpr<'e>, Option<Function<'e>>, Option<u64>)>,
    /// The same, if all are integers that can be computed on whole columns.
    on_columns: Option<Box<Projection<'e>>>,
    /// The number and the type of the executor's parameter that is the only key, if that is an integer.
    param: Option<(usize, Type)>,
    context: Pg<'e, ExprContext>,
    estate: Pg<'e, EState>,
}

impl<'e> Hasher<'e> {
    /// # Safety
    /// The expressions must be from the node's plan, and the context be the lookup's own, with a scan slot.
    pub unsafe fn new(
        node: Pg<'e, PlanState>,
        context: Pg<'e, ExprContext>,
        keys: &[Key],
        exprs: List<'e, Node>,
        is_stored: bool,
    ) -> Self {
        let is_integer = |key: &Key| matches!(key.equality.encoding(), KeyEncoding::Integer(_));
        let is_candidate = is_stored && keys.iter().all(is_integer) && subplans_in(exprs).is_empty();
        let param = exprs.exactly().filter(|_| keys.iter().all(is_integer));
        let param = param.and_then(|[expr]| Some((exec_param(expr)? as usize, Type::of(expr.result_type()))));
        let forms = || Vec::from_iter(exprs.iter().map(|expr| (expr, Form::Datums)));
        // SAFETY: the caller vouches for it, and the current memory context lasts as long as the node.
        let on_columns = is_candidate.then(|| unsafe { Projection::of_node(node.to(), &forms()) });
        let on_columns = on_columns.filter(Projection::is_on_columns).map(Box::new);
        // SAFETY: the caller vouches for it, and the current memory context lasts as long as the node.
        let keys = keys.iter().zip(exprs.iter()).map(|(key, expr)| unsafe {
            (
                RowExpr::new(node, expr),
                (!is_integer(key)).then(|| key.equality.prepare_hash(key.stored_is_left == is_stored)),
                key.matches_null.then_some(MATCHED_NULL),
            )
        });
        Self { keys: keys.collect(), on_columns, param, context, estate: node.state() }
    }

    /// The first key, which must be an integer that is not NULL.
    ///
    /// # Safety
    /// It must read only parameters.
    pub unsafe fn integer(&self) -> i64 {
        let none = &Batch::default();
        // SAFETY: the caller vouches for it.
        guard(|guard| unsafe { self.keys[0].0.value(guard, self.context, none, 0) }).unwrap_or(0) as i64
    }

    /// Whether it calls no function for a row.
    pub fn is_quick(&self) -> bool {
        self.on_columns.is_some()
    }

    /// Gives `visit` the hash of each of the first `len` rows.
    ///
    /// # Safety
    /// If the keys read the scan tuple, the rows must hold live values of it. `visit` must own nothing.
    #[inline]
    pub unsafe fn each(&mut self, batch: &Batch, len: usize, mut visit: impl FnMut(u32)) {
        let Self { keys, on_columns, param, context, estate } = self;
        // SAFETY: the plan has this parameter.
        let ready = param.and_then(|(id, kind)| Some((unsafe { estate.ready_param(true, id) }?, kind)));
        if let Some(((value, false), kind)) = ready {
            return (0..len).for_each(|_| visit(finish(Some(mix(0, kind.word(value))))));
        }
        if let Some(projection) = on_columns {
            let positions =
                SmallVec::<[usize; 4]>::from_iter(projection.inputs().iter().filter_map(|&var| scan_column(var)));
            let column = &|input: usize| &batch.columns[positions[input]];
            // SAFETY: the caller vouches for the rows.
            unsafe { projection.evaluate(column, len, usize::MAX) };
            let columns =
                SmallVec::<[&Column; 4]>::from_iter((0..keys.len()).map(|key| projection.column(key, column)));
            let hash = |row: usize| {
                columns.iter().zip(keys.iter()).try_fold(0, |hash, (column, &(.., null))| {
                    Some(mix(hash, if column.nulls[row] { null? } else { column.words[row] }))
                })
            };
            return (0..len).for_each(|row| visit(finish(hash(row))));
        }
        // SAFETY: the caller vouches for it. A value is hashed before the next reset.
        guard(|guard| unsafe {
            in_context(context.ecxt_per_tuple_memory(), || {
                for row in 0..len {
                    check_interrupts();
                    reset(guard, *context);
                    let hash = keys.iter_mut().try_fold(0u64, |hash, (expr, function, null)| {
                        let Some(value) = expr.value(guard, *context, batch, row) else {
                            return Some(mix(hash, (*null)?));
                        };
                        let own = function
                            .as_mut()
                            .map_or(value, |function| function.call(guard, [value]).unwrap_or(0) as u32 as u64);
                        Some(mix(hash, own))
                    });
                    visit(finish(hash));
                }
            });
        });
    }
}
