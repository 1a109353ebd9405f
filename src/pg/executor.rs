//! The executor's inline functions, for loops that run under one guard.

use std::ptr::null_mut;

use pgrx::pg_sys::{self, Datum, ExprContext, ExprState, MemoryContext, Node, Oid, PlanState, TupleTableSlot};

use super::error::Guard;
use super::{List, Pg, compat, globals, sys, unguarded};

/// Runs `work` with another current memory context. After an error PostgreSQL resets that itself.
///
/// # Safety
/// The context must be live, and nothing that `work` allocates there be used after the context's next reset.
#[inline]
pub unsafe fn in_context<T>(context: MemoryContext, work: impl FnOnce() -> T) -> T {
    // SAFETY: a backend has one thread.
    unsafe {
        let before = std::ptr::replace(&raw mut pg_sys::CurrentMemoryContext, context);
        let result = work();
        pg_sys::CurrentMemoryContext = before;
        result
    }
}

/// `ResetExprContext`.
///
/// # Safety
/// Nothing may still point into the context's per-tuple memory, and see [`Guard`].
#[inline]
pub unsafe fn reset(guard: Guard, context: Pg<ExprContext>) {
    let memory = context.ecxt_per_tuple_memory();
    // SAFETY: the caller vouches for it.
    unsafe {
        if !(*memory).isReset || !(*memory).firstchild.is_null() {
            unguarded::MemoryContextReset(guard, memory);
        }
    }
}

/// `ExecProcNode`, for a node that does not await a rescan. `None` at the end.
///
/// # Safety
/// The node must be the caller's child, and see [`Guard`].
#[inline(always)]
pub unsafe fn next_row<'e>(_: Guard, node: Pg<'e, PlanState>) -> Option<Pg<'e, TupleTableSlot>> {
    // SAFETY: the caller vouches for it.
    let slot = unsafe { Pg::maybe((*node.raw()).ExecProcNode.expect("an initialised node")(node.raw())) };
    slot.filter(|slot| slot.tts_flags() & pg_sys::TTS_FLAG_EMPTY as u16 == 0)
}

/// `ExecEvalExprSwitchContext`. It gives the value, and whether that is NULL.
///
/// # Safety
/// The context must hold what the expression reads, and see [`Guard`].
#[inline]
pub unsafe fn evaluate(_: Guard, state: Pg<ExprState>, context: Pg<ExprContext>) -> (Datum, bool) {
    let mut is_null = false;
    // SAFETY: the caller vouches for it.
    let value = unsafe {
        let function = (*state.raw()).evalfunc.expect("a compiled expression");
        in_context(context.ecxt_per_tuple_memory(), || function(state.raw(), context.raw(), &mut is_null))
    };
    (value, is_null)
}

/// `ExecQual`.
///
/// # Safety
/// As for [`evaluate`].
#[inline]
pub unsafe fn passes(guard: Guard, qual: Pg<ExprState>, context: Pg<ExprContext>) -> bool {
    // SAFETY: the caller vouches for it. A qual never gives NULL.
    unsafe { evaluate(guard, qual, context) }.0.value() as u8 != 0
}

/// `ExecProject`.
///
/// # Safety
/// As for [`evaluate`].
#[inline]
pub unsafe fn project<'e>(
    guard: Guard,
    projection: Pg<'e, pg_sys::ProjectionInfo>,
    context: Pg<ExprContext>,
) -> Pg<'e, TupleTableSlot> {
    let mut is_null = false;
    let is_null = if compat::PROJECTION_HAS_RESULT { &raw mut is_null } else { null_mut() };
    // SAFETY: the caller vouches for it. The projection fills every column of its slot.
    unsafe {
        let state = &raw mut (*projection.raw()).pi_state;
        let (function, slot) = ((*state).evalfunc.expect("a compiled projection"), Pg::new((*state).resultslot));
        free_copy(guard, slot);
        in_context(context.ecxt_per_tuple_memory(), || function(state, context.raw(), is_null));
        mark_filled(slot, slot.tts_tupleDescriptor().natts() as usize);
        slot
    }
}

/// Whether a parent has called `ExecMaterializeSlot`, so that the slot owns a copy of its values.
#[inline(always)]
pub fn has_copy(slot: Pg<TupleTableSlot>) -> bool {
    slot.tts_flags() & pg_sys::TTS_FLAG_SHOULDFREE as u16 != 0
}

/// # Safety
/// Nothing may still use the slot's values, and see [`Guard`].
#[inline]
pub unsafe fn free_copy(_: Guard, slot: Pg<TupleTableSlot>) {
    if has_copy(slot) {
        // SAFETY: every kind of slot has this method.
        unsafe { (*(*slot.raw()).tts_ops).clear.expect("a slot")(slot.raw()) }
    }
}

/// `ExecStoreVirtualTuple`.
///
/// # Safety
/// The slot must be virtual, and have this many columns. Those that are read must hold live values by then.
#[inline]
pub unsafe fn mark_filled(slot: Pg<TupleTableSlot>, columns: usize) {
    // SAFETY: the caller vouches for it.
    unsafe { set!(slot, tts_flags: slot.tts_flags() & !(pg_sys::TTS_FLAG_EMPTY as u16), tts_nvalid: columns as i16) }
}

/// # Safety
/// The slot must have the column, and the value be of its type.
#[inline]
pub unsafe fn set_value(slot: Pg<TupleTableSlot>, column: usize, word: u64, is_null: bool) {
    // SAFETY: the caller vouches for it.
    unsafe {
        *(*slot.raw()).tts_values.add(column) = Datum::from(word);
        *(*slot.raw()).tts_isnull.add(column) = is_null;
    }
}

/// Contexts for a node's own expressions. They share a slot for its scan tuple that is not the node's own,
/// since that may still hold the row that the node last returned.
///
/// # Safety
/// A column of the slot must be set before an expression reads it.
pub unsafe fn scan_contexts<const N: usize>(node: Pg<pg_sys::CustomScanState>) -> [Pg<ExprContext>; N] {
    // SAFETY: the caller vouches for it.
    unsafe { contexts_for(node.state(), node.ss_ScanTupleSlot().tts_tupleDescriptor()) }
}

/// Contexts that share a new slot of this form as their scan tuple.
///
/// # Safety
/// As for [`scan_contexts`].
pub unsafe fn contexts_for<'e, const N: usize>(
    estate: Pg<'e, pg_sys::EState>,
    descriptor: Pg<'e, pg_sys::TupleDescData>,
) -> [Pg<'e, ExprContext>; N] {
    // SAFETY: the executor state owns the slot and the contexts.
    unsafe {
        let slot = sys::ExecInitExtraTupleSlot(estate, descriptor, &raw const pg_sys::TTSOpsVirtual);
        mark_filled(slot, descriptor.natts() as usize);
        [(); N].map(|()| {
            let context = sys::CreateExprContext(estate);
            set!(context, ecxt_scantuple: slot.raw());
            context
        })
    }
}

/// Adds to what EXPLAIN ANALYZE shows as Rows Removed by Filter.
#[inline]
pub fn count_filtered(node: Pg<PlanState>, rows: usize) {
    if let Some(instrument) = node.instrument() {
        // SAFETY: any count is harmless.
        unsafe { (*instrument.raw()).nfiltered1 += rows as f64 }
    }
}

/// A strict function that is ready to be called many times.
pub struct Function<'e> {
    call: Pg<'e, pg_sys::FunctionCallInfoBaseData>,
    /// Its calls are counted in `pg_stat_user_functions`.
    is_tracked: bool,
}

impl Function<'_> {
    /// The function can ask for the types of its arguments, as a polymorphic one must.
    ///
    /// # Safety
    /// The current memory context must last as long as the result is used.
    pub unsafe fn new(function: Oid, arguments: &[Oid], result: Oid, collation: Oid) -> Self {
        let size = size_of::<pg_sys::FunctionCallInfoBaseData>() + arguments.len() * size_of::<pg_sys::NullableDatum>();
        // SAFETY: both structures are allocated in full, and zero is their default. The expression is never evaluated.
        unsafe {
            let call = Pg::new(sys::palloc0(size).cast::<pg_sys::FunctionCallInfoBaseData>());
            let info: *mut pg_sys::FmgrInfo = sys::palloc0(size_of::<pg_sys::FmgrInfo>()).cast();
            sys::fmgr_info(function, info);
            let columns =
                arguments.iter().map(|&kind| sys::makeVar(pg_sys::INDEX_VAR, 1, kind, -1, collation, 0).node());
            (*info).fn_expr = call_of(function, columns.collect(), result, collation).raw();
            set!(call, flinfo: info, fncollation: collation, nargs: arguments.len() as i16);
            Self { call, is_tracked: false }
        }
    }

    /// Follows `track_functions`, as an operator in one of stock's expressions does.
    pub fn tracked(self) -> Self {
        // SAFETY: `new` filled this in.
        let threshold = unsafe { (*(*self.call.raw()).flinfo).fn_stats };
        Self { is_tracked: globals::pgstat_track_functions() > threshold.into(), ..self }
    }

    /// `None` stands for NULL.
    ///
    /// # Safety
    /// The arguments must be the function's, and see [`Guard`].
    #[inline]
    pub unsafe fn call<const N: usize>(&mut self, guard: Guard, arguments: [u64; N]) -> Option<u64> {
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
                unguarded::pgstat_init_function_usage(guard, call, &mut usage);
                let result = function(call);
                unguarded::pgstat_end_function_usage(guard, &mut usage, true);
                result
            } else {
                function(call)
            };
            (!(*call).isnull).then_some(result.value() as u64)
        }
    }
}

/// # Safety
/// The result must not be evaluated, and the current memory context last as long as it is used.
unsafe fn call_of(function: Oid, arguments: List<Node>, result: Oid, collation: Oid) -> Pg<Node> {
    let form = pg_sys::CoercionForm::COERCE_EXPLICIT_CALL;
    // SAFETY: the caller vouches for it.
    unsafe { sys::makeFuncExpr(function, result, arguments, pg_sys::InvalidOid, collation, form) }.node()
}

/// Raises the error that stock would if the user may not call a function of the expression. A fast path calls none.
pub fn check_privileges(expr: Pg<Node>) {
    // SAFETY: the expression is compiled, which makes the check, and never run.
    unsafe { sys::ExecInitExpr(Some(expr), None) };
}

pub fn check_execute_privilege(function: Oid) {
    // SAFETY: the call is only compiled, at once.
    check_privileges(unsafe { call_of(function, List::NIL, pg_sys::BOOLOID, pg_sys::InvalidOid) });
}

/// What `ExecInitAgg` does before it uses an aggregate: it checks the privilege, and tells any auditing extension.
pub fn check_aggregate_privilege(aggregate: Oid) {
    // SAFETY: these take only the function and its name.
    unsafe {
        if !compat::may_execute(sys::GetUserId(), aggregate) {
            let name = sys::get_func_name(aggregate).unwrap_or_default();
            sys::aclcheck_error(
                pg_sys::AclResult::ACLCHECK_NO_PRIV,
                pg_sys::ObjectType::OBJECT_AGGREGATE,
                name.as_ptr(),
            );
        }
        if (&raw const pg_sys::object_access_hook).read().is_some() {
            sys::RunFunctionExecuteHook(aggregate);
        }
    }
}

/// A receiver that puts a statement's rows into the store.
///
/// # Safety
/// The store and its memory context must outlast the receiver's use.
pub unsafe fn storing_receiver(
    store: *mut pg_sys::Tuplestorestate,
    context: MemoryContext,
) -> *mut pg_sys::DestReceiver {
    // pgrx has no bindings for these, which are the same from 15 to 18.
    unsafe extern "C-unwind" {
        fn CreateTuplestoreDestReceiver() -> *mut pg_sys::DestReceiver;
        fn SetTuplestoreDestReceiverParams(
            receiver: *mut pg_sys::DestReceiver,
            store: *mut pg_sys::Tuplestorestate,
            context: MemoryContext,
            detoasts: bool,
            columns: pg_sys::TupleDesc,
            failure: *const std::ffi::c_char,
        );
    }
    // SAFETY: the caller vouches for it.
    super::error::guard(|_| unsafe {
        let receiver = CreateTuplestoreDestReceiver();
        SetTuplestoreDestReceiverParams(receiver, store, context, false, std::ptr::null_mut(), std::ptr::null());
        receiver
    })
}
