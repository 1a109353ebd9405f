//! The executor's inline functions, for loops that run under one guard.

use std::ptr::null_mut;

use pgrx::pg_sys::{self, Datum, ExprContext, ExprState, MemoryContext, Oid, TupleTableSlot};

use crate::pg::node::{Pg, list_of};
use crate::pg::sys;
use crate::pg::{compat, unguarded};

/// Runs `work` with another current memory context. After an error PostgreSQL resets that itself.
#[inline]
pub fn in_context<T>(context: MemoryContext, work: impl FnOnce() -> T) -> T {
    // SAFETY: backends have one thread.
    unsafe {
        let before = std::ptr::replace(&raw mut pg_sys::CurrentMemoryContext, context);
        let result = work();
        pg_sys::CurrentMemoryContext = before;
        result
    }
}

/// # Safety
/// Nothing may still point into the context's per-tuple memory.
#[inline]
pub unsafe fn reset(context: Pg<ExprContext>) {
    let memory = Pg::of(context.ecxt_per_tuple_memory);
    if !memory.isReset || !memory.firstchild.is_null() {
        // SAFETY: the caller vouches for it.
        unsafe { unguarded::MemoryContextReset(memory.raw()) }
    }
}

/// # Safety
/// The context must hold what the expression reads, and the caller be under a guard.
#[inline]
pub unsafe fn evaluate(state: Pg<ExprState>, context: Pg<ExprContext>) -> (Datum, bool) {
    let mut is_null = false;
    let function = state.evalfunc.expect("a compiled expression");
    // SAFETY: the caller vouches for it.
    let value =
        in_context(context.ecxt_per_tuple_memory, || unsafe { function(state.raw(), context.raw(), &mut is_null) });
    (value, is_null)
}

/// # Safety
/// As for `evaluate`.
#[inline]
pub unsafe fn passes(qual: Pg<ExprState>, context: Pg<ExprContext>) -> bool {
    // SAFETY: the caller vouches for it. A qual never gives NULL.
    unsafe { evaluate(qual, context) }.0.value() as u8 != 0
}

/// Fills the projection's result slot, which must be clear.
///
/// # Safety
/// As for `evaluate`.
#[inline]
pub unsafe fn project(mut projection: Pg<pg_sys::ProjectionInfo>, context: Pg<ExprContext>) {
    let (function, mut is_null) = (projection.pi_state.evalfunc.expect("a compiled projection"), false);
    let is_null = if compat::PROJECTION_HAS_RESULT { &raw mut is_null } else { null_mut() };
    // SAFETY: the caller vouches for it.
    in_context(context.ecxt_per_tuple_memory, || unsafe {
        function(&raw mut projection.pi_state, context.raw(), is_null)
    });
}

/// Declares the values of a virtual slot valid.
#[inline]
pub fn mark_filled(mut slot: Pg<TupleTableSlot>, columns: usize) {
    slot.tts_flags &= !(pg_sys::TTS_FLAG_EMPTY as u16);
    slot.tts_nvalid = columns as i16;
}

/// # Safety
/// The slot must have the column.
#[inline]
pub unsafe fn set_value(slot: Pg<TupleTableSlot>, column: usize, word: u64, is_null: bool) {
    // SAFETY: the caller vouches for it.
    unsafe {
        *slot.tts_values.add(column) = Datum::from(word);
        *slot.tts_isnull.add(column) = is_null;
    }
}

/// A strict function that is ready to be called many times.
pub struct Function {
    call: Pg<pg_sys::FunctionCallInfoBaseData>,
    /// Its calls are counted in `pg_stat_user_functions`.
    is_tracked: bool,
}

impl Function {
    pub fn new(function: Oid, arguments: usize, collation: Oid) -> Self {
        let size = size_of::<pg_sys::FunctionCallInfoBaseData>() + arguments * size_of::<pg_sys::NullableDatum>();
        // SAFETY: both structures are allocated in full, and zero is their default.
        unsafe {
            let mut call = Pg::of(sys::palloc0(size).cast::<pg_sys::FunctionCallInfoBaseData>());
            call.flinfo = sys::palloc0(size_of::<pg_sys::FmgrInfo>()).cast();
            sys::fmgr_info(function, call.flinfo);
            (call.fncollation, call.nargs) = (collation, arguments as i16);
            Self { call, is_tracked: false }
        }
    }

    /// A function that can ask for the types of its arguments, as a polymorphic one must.
    pub fn with_types(function: Oid, arguments: &[Oid], result: Oid, collation: Oid) -> Self {
        let (mut this, form) =
            (Self::new(function, arguments.len(), collation), pg_sys::CoercionForm::COERCE_EXPLICIT_CALL);
        // SAFETY: these only allocate. The expression is never evaluated.
        unsafe {
            let arguments =
                list_of(arguments.iter().map(|&kind| sys::makeVar(pg_sys::INDEX_VAR, 1, kind, -1, collation, 0)));
            (*this.call.flinfo).fn_expr =
                sys::makeFuncExpr(function, result, arguments, pg_sys::InvalidOid, collation, form).cast();
        }
        this
    }

    /// Follows `track_functions`, as an operator in one of stock's expressions does.
    pub fn tracked(self) -> Self {
        // SAFETY: backends have one thread.
        Self {
            is_tracked: unsafe { pg_sys::pgstat_track_functions } > Pg::of(self.call.flinfo).fn_stats.into(),
            ..self
        }
    }

    /// `None` stands for NULL.
    ///
    /// # Safety
    /// The arguments must be the function's, and the caller under a guard.
    #[inline]
    pub unsafe fn call<const N: usize>(&mut self, arguments: [u64; N]) -> Option<u64> {
        let call = self.call.raw();
        // SAFETY: the caller vouches for it.
        unsafe {
            for (index, argument) in arguments.into_iter().enumerate() {
                *(*call).args.as_mut_ptr().add(index) = pg_sys::NullableDatum { value: argument.into(), isnull: false };
            }
            (*call).isnull = false;
            let function = (*(*call).flinfo).fn_addr.expect("a looked-up function");
            let result = if self.is_tracked {
                let mut usage = pg_sys::PgStat_FunctionCallUsage::default();
                unguarded::pgstat_init_function_usage(call, &mut usage);
                let result = function(call);
                unguarded::pgstat_end_function_usage(&mut usage, true);
                result
            } else {
                function(call)
            };
            (!(*call).isnull).then_some(result.value() as u64)
        }
    }
}

/// Raises the error that stock would if the user may not call a function of the expression. A fast path calls none.
pub fn check_privileges(expr: *mut pg_sys::Expr) {
    // SAFETY: the expression is compiled, which makes the check, and never run.
    unsafe { sys::ExecInitExpr(expr, null_mut()) };
}

pub fn check_execute_privilege(function: Oid) {
    let (form, none) = (pg_sys::CoercionForm::COERCE_EXPLICIT_CALL, pg_sys::InvalidOid);
    // SAFETY: this only allocates.
    check_privileges(unsafe { sys::makeFuncExpr(function, pg_sys::BOOLOID, null_mut(), none, none, form) }.cast());
}
