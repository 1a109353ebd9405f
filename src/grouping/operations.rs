//! What the engine asks PostgreSQL to do with values: to order them, and to add numerics that are no decimals.

use std::cmp::Ordering;

use pgrx::pg_sys::{self, EState, ExprContext, Node, Oid, SortSupportData};
use winnow_engine::group::Operations;
use winnow_engine::rows::{Column, Decimal};

use super::Order;
use super::spread::{Moments, Spread};
use crate::expr::datum::{Arena, contents, is_toasted};
use crate::expr::numeric::{self, Parts};
use crate::expr::tree::{float_order, is_ordered_as_integer};
use crate::pg::error::{check_interrupts, guard};
use crate::pg::executor::{in_context, reset};
use crate::pg::{Pg, sys};

/// How values of the type's default order are compared without a call.
#[derive(Clone, Copy, PartialEq)]
enum Shortcut {
    None,
    Integer,
    Double,
    Numeric,
}

struct Comparator<'e> {
    support: Pg<'e, SortSupportData>,
    shortcut: Shortcut,
    is_descending: bool,
    nulls_first: bool,
}

pub struct Values<'e> {
    /// By column.
    comparators: Vec<Option<Comparator<'e>>>,
    /// The results of its calls last until the next.
    context: Pg<'e, ExprContext>,
    sum: Vec<u8>,
    places: Vec<i16>,
}

impl<'e> Comparator<'e> {
    /// # Safety
    /// The operator must order the type, and the current memory context last as long as the result.
    unsafe fn new(kind: Oid, Order { operator, collation, nulls_first }: Order) -> Self {
        // SAFETY: this is how a Sort node prepares a key. An entry of the type cache is never freed.
        unsafe {
            let support = Pg::new(sys::palloc0(size_of::<SortSupportData>()).cast::<SortSupportData>());
            set!(support, ssup_cxt: pg_sys::CurrentMemoryContext, ssup_collation: collation);
            sys::PrepareSortSupportFromOrderingOp(operator, support.raw());
            let default = *sys::lookup_type_cache(kind, (pg_sys::TYPECACHE_LT_OPR | pg_sys::TYPECACHE_GT_OPR) as i32);
            let shortcut = match kind {
                _ if ![default.lt_opr, default.gt_opr].contains(&operator) => Shortcut::None,
                pg_sys::FLOAT8OID => Shortcut::Double,
                pg_sys::NUMERICOID => Shortcut::Numeric,
                _ if is_ordered_as_integer(kind) => Shortcut::Integer,
                _ => Shortcut::None,
            };
            Self { support, shortcut, is_descending: (*support.raw()).ssup_reverse, nulls_first }
        }
    }

    /// # Safety
    /// Both must be live values of the type. The context's per-tuple memory must be free to use.
    #[inline]
    unsafe fn ascending(&self, [a, b]: [u64; 2], context: Pg<ExprContext>) -> Ordering {
        let support = self.support.raw();
        // SAFETY: the caller vouches for it.
        unsafe {
            match self.shortcut {
                Shortcut::Integer => (a as i64).cmp(&(b as i64)),
                Shortcut::Double => float_order(f64::from_bits(a)).cmp(&float_order(f64::from_bits(b))),
                Shortcut::Numeric if !is_toasted(a as *const _) && !is_toasted(b as *const _) => {
                    Parts::of(contents(a)).compare(&Parts::of(contents(b)))
                }
                _ => guard(|guard| {
                    check_interrupts();
                    reset(guard, context);
                    let compare = (*support).comparator.expect("a prepared key");
                    in_context(context.ecxt_per_tuple_memory(), || compare(a.into(), b.into(), support)).cmp(&0)
                }),
            }
        }
    }
}

impl<'e> Values<'e> {
    pub fn new(estate: Pg<'e, EState>, orders: &[(usize, Pg<'e, Node>, Order)]) -> Self {
        let mut comparators = Vec::new();
        for &(column, expr, order) in orders {
            comparators.resize_with(comparators.len().max(column + 1), || None);
            // SAFETY: the planner took the operator from the expression's sort clause or type.
            comparators[column] = Some(unsafe { Comparator::new(expr.result_type(), order) });
        }
        // SAFETY: the executor state owns the context.
        Self { comparators, context: unsafe { sys::CreateExprContext(estate) }, sum: Vec::new(), places: Vec::new() }
    }

    /// The sum of some numerics and a decimal, divided by a count if there is one.
    ///
    /// # Safety
    /// The words must be live numerics.
    pub unsafe fn total(&mut self, numerics: [Option<u64>; 2], decimal: Decimal, count: Option<u64>) -> &[u8] {
        // A column of long values comes here for each row.
        // SAFETY: the caller vouches for the words.
        let plain = |word: u64| unsafe { (!is_toasted(word as *const _)).then(|| contents(word)) };
        self.sum.clear();
        self.sum.extend([0; pg_sys::VARHDRSZ]);
        let is_done = match numerics.map(|word| word.map(plain)) {
            _ if decimal.is_some() || count.is_some() => false,
            [Some(Some(a)), Some(Some(b))] => numeric::add([a, b], &mut self.places, &mut self.sum),
            [Some(Some(lone)), None] | [None, Some(Some(lone))] => {
                self.sum.extend_from_slice(lone);
                true
            }
            _ => false,
        };
        if is_done {
            let mut header = 0u32;
            // SAFETY: this writes only the header.
            unsafe { pgrx::set_varsize_4b((&raw mut header).cast(), self.sum.len() as i32) };
            self.sum[..pg_sys::VARHDRSZ].copy_from_slice(&header.to_ne_bytes());
            return &self.sum;
        }
        let (mut own, mut arena) = (Column::new(2), Arena::default());
        numeric::put(decimal, &mut own, 0, &mut arena);
        numeric::put(Decimal::of_integer(count.unwrap_or(1) as i64), &mut own, 1, &mut arena);
        let addends = numerics.into_iter().flatten().map(|word| (pg_sys::F_NUMERIC_ADD, word));
        let steps = addends.chain(count.map(|_| (pg_sys::F_NUMERIC_DIV, own.words[1])));
        // SAFETY: each function gets two numerics.
        unsafe {
            self.result_of(|| {
                steps.fold(own.words[0].into(), |total, (function, word)| {
                    sys::OidFunctionCall2Coll(function.into(), pg_sys::InvalidOid, total, word.into())
                })
            })
        }
    }

    /// There must be enough values for a result.
    pub fn finish(&mut self, spread: Spread, moments: &Moments) -> &[u8] {
        let state = std::ptr::from_ref(moments).into();
        // SAFETY: the function only reads its state.
        unsafe { self.result_of(|| sys::OidFunctionCall1Coll(spread.final_function(), pg_sys::InvalidOid, state)) }
    }

    /// # Safety
    /// The calls must give a numeric.
    unsafe fn result_of(&mut self, calls: impl FnOnce() -> pg_sys::Datum) -> &[u8] {
        // SAFETY: the result is copied before the next reset.
        unsafe {
            guard(|guard| reset(guard, self.context));
            let result = in_context(self.context.ecxt_per_tuple_memory(), calls).cast_mut_ptr::<u8>();
            self.sum.clear();
            self.sum.extend_from_slice(std::slice::from_raw_parts(result, pgrx::varsize_any(result.cast())));
        }
        check_interrupts();
        &self.sum
    }
}

impl Operations for Values<'_> {
    unsafe fn compare(&mut self, column: usize, values: [Option<u64>; 2]) -> Ordering {
        let comparator = self.comparators[column].as_ref().expect("a column that is compared");
        let (order, is_reversed) = match values {
            // SAFETY: the caller vouches for the values.
            [Some(a), Some(b)] => (unsafe { comparator.ascending([a, b], self.context) }, comparator.is_descending),
            [a, b] => (a.is_none().cmp(&b.is_none()), comparator.nulls_first),
        };
        if is_reversed { order.reverse() } else { order }
    }

    fn word_order(&self, column: usize) -> Option<bool> {
        let comparator = self.comparators[column].as_ref()?;
        (comparator.shortcut == Shortcut::Integer).then_some(comparator.is_descending)
    }

    unsafe fn add(&mut self, rests: [Option<u64>; 2], decimal: Decimal) -> &[u8] {
        // SAFETY: the caller vouches for it.
        unsafe { self.total(rests, decimal, None) }
    }
}
