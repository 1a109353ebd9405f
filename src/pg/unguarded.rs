//! PostgreSQL's functions as they are, for loops that run under one [`guard`](super::error::guard),
//! and for raising errors. Everything else is called through [`sys`](super::sys).

use std::ffi::{c_char, c_int};

use pgrx::pg_sys::*;

unsafe extern "C-unwind" {
    pub fn pg_re_throw() -> !;
    pub fn errstart(level: c_int, domain: *const c_char) -> bool;
    pub fn errcode(code: c_int) -> c_int;
    pub fn errmsg_internal(format: *const c_char, ...) -> c_int;
    pub fn errdetail_internal(format: *const c_char, ...) -> c_int;
    pub fn errfinish(file: *const c_char, line: c_int, function: *const c_char);
    pub fn standard_planner(
        query: *mut Query,
        text: *const c_char,
        options: c_int,
        params: ParamListInfo,
    ) -> *mut PlannedStmt;
    pub fn ExecReScan(state: *mut PlanState);
    pub fn ExecStoreBufferHeapTuple(tuple: HeapTuple, slot: *mut TupleTableSlot, buffer: Buffer)
    -> *mut TupleTableSlot;
    pub fn slot_getsomeattrs_int(slot: *mut TupleTableSlot, count: c_int);
    pub fn MemoryContextReset(context: MemoryContext);
    pub fn InstrStartNode(instrument: *mut Instrumentation);
    pub fn InstrStopNode(instrument: *mut Instrumentation, rows: f64);
    pub fn pgstat_init_function_usage(call: FunctionCallInfo, usage: *mut PgStat_FunctionCallUsage);
    pub fn pgstat_end_function_usage(usage: *mut PgStat_FunctionCallUsage, finalize: bool);
    pub fn detoast_attr(value: *mut varlena) -> *mut varlena;
    pub fn detoast_external_attr(value: *mut varlena) -> *mut varlena;
    pub fn toast_raw_datum_size(value: Datum) -> usize;
}
