//! The functions of PostgreSQL that we call, each under a [`guard`](super::error::guard).
//!
//! pgrx's bindings are not called. They copy an error into Rust strings, which loses its context and its
//! encoding, takes time at every level that it crosses, and brings the server down if memory has run out.

#![allow(non_snake_case, clippy::too_many_arguments, reason = "these are PostgreSQL's signatures")]

use std::ffi::{c_char, c_int, c_void};

use pgrx::pg_sys::{self, *};

/// Declares functions of the server. Their signatures are checked against the bindings for the version being built.
macro_rules! guarded {
    ($($(#[$attribute:meta])* fn $name:ident($($argument:ident: $kind:ty),* $(,)?) $(-> $result:ty)?;)*) => {$(
        /// # Safety
        /// As for the C function.
        $(#[$attribute])*
        #[allow(non_snake_case)]
        pub unsafe fn $name($($argument: $kind),*) $(-> $result)? {
            unsafe extern "C-unwind" {
                fn $name($($argument: $kind),*) $(-> $result)?;
            }
            // SAFETY: this is never called.
            let _check = || unsafe { let _result $(: $result)? = pgrx::pg_sys::$name($($argument),*); };
            // SAFETY: the caller vouches for the arguments.
            $crate::pg::error::guard(|| unsafe { $name($($argument),*) })
        }
    )*};
}

pub(super) use guarded;

guarded! {
    fn add_partial_path(parent_rel: *mut RelOptInfo, new_path: *mut Path);
    fn add_path(parent_rel: *mut RelOptInfo, new_path: *mut Path);
    fn addRangeTableEntryForSubquery(
        pstate: *mut ParseState, subquery: *mut Query, alias: *mut Alias, lateral: bool, inFromCl: bool
    ) -> *mut ParseNamespaceItem;
    fn array_contains_nulls(array: *mut ArrayType) -> bool;
    fn ArrayGetNItems(ndim: c_int, dims: *const c_int) -> c_int;
    fn bms_add_member(a: *mut Bitmapset, x: c_int) -> *mut Bitmapset;
    fn bms_is_member(x: c_int, a: *const Bitmapset) -> bool;
    fn bms_is_subset(a: *const Bitmapset, b: *const Bitmapset) -> bool;
    fn bms_join(a: *mut Bitmapset, b: *mut Bitmapset) -> *mut Bitmapset;
    fn bms_make_singleton(x: c_int) -> *mut Bitmapset;
    fn bms_next_member(a: *const Bitmapset, prevbit: c_int) -> c_int;
    fn bms_num_members(a: *const Bitmapset) -> c_int;
    fn bms_overlap(a: *const Bitmapset, b: *const Bitmapset) -> bool;
    fn bms_union(a: *const Bitmapset, b: *const Bitmapset) -> *mut Bitmapset;
    fn CacheRegisterSyscacheCallback(cacheid: c_int, func: SyscacheCallbackFunction, arg: Datum);
    fn check_enable_rls(relid: Oid, checkAsUser: Oid, noError: bool) -> c_int;
    fn check_functions_in_node(node: *mut Node, checker: check_function_callback, context: *mut c_void) -> bool;
    fn check_stack_depth();
    fn clamp_row_est(nrows: f64) -> f64;
    fn ConditionVariableBroadcast(cv: *mut ConditionVariable);
    fn ConditionVariableCancelSleep();
    fn ConditionVariableInit(cv: *mut ConditionVariable);
    fn ConditionVariableSleep(variable: *mut ConditionVariable, wait_event: u32);
    fn contain_aggs_of_level(node: *mut Node, levelsup: c_int) -> bool;
    fn contain_vars_of_level(node: *mut Node, levelsup: c_int) -> bool;
    fn copy_pathtarget(src: *mut PathTarget) -> *mut PathTarget;
    fn copyObjectImpl(from: *const c_void) -> *mut c_void;
    fn cost_qual_eval(cost: *mut QualCost, quals: *mut List, root: *mut PlannerInfo);
    fn cost_qual_eval_node(cost: *mut QualCost, qual: *mut Node, root: *mut PlannerInfo);
    fn create_append_path(
        root: *mut PlannerInfo, rel: *mut RelOptInfo, subpaths: *mut List, partial_subpaths: *mut List,
        pathkeys: *mut List, required_outer: Relids, parallel_workers: c_int, parallel_aware: bool, rows: f64
    ) -> *mut AppendPath;
    fn create_gather_path(
        root: *mut PlannerInfo, rel: *mut RelOptInfo, subpath: *mut Path, target: *mut PathTarget,
        required_outer: Relids, rows: *mut f64
    ) -> *mut GatherPath;
    fn create_projection_path(
        root: *mut PlannerInfo, rel: *mut RelOptInfo, subpath: *mut Path, target: *mut PathTarget
    ) -> *mut ProjectionPath;
    fn CreateExprContext(estate: *mut EState) -> *mut ExprContext;
    fn cstring_to_text_with_len(s: *const c_char, len: c_int) -> *mut text;
    fn deconstruct_array(
        array: *mut ArrayType, elmtype: Oid, elmlen: c_int, elmbyval: bool, elmalign: c_char, elemsp: *mut *mut Datum,
        nullsp: *mut *mut bool, nelemsp: *mut c_int
    );
    fn DefineCustomBoolVariable(
        name: *const c_char, short_desc: *const c_char, long_desc: *const c_char, valueAddr: *mut bool, bootValue: bool,
        context: GucContext::Type, flags: c_int, check_hook: GucBoolCheckHook, assign_hook: GucBoolAssignHook,
        show_hook: GucShowHook
    );
    fn DefineCustomEnumVariable(
        name: *const c_char, short_desc: *const c_char, long_desc: *const c_char, valueAddr: *mut c_int,
        bootValue: c_int, options: *const config_enum_entry, context: GucContext::Type, flags: c_int,
        check_hook: GucEnumCheckHook, assign_hook: GucEnumAssignHook, show_hook: GucShowHook
    );
    fn deparse_expression(expr: *mut Node, dpcontext: *mut List, forceprefix: bool, showimplicit: bool) -> *mut c_char;
    fn dsa_allocate_extended(area: *mut dsa_area, size: usize, flags: c_int) -> dsa_pointer;
    fn dsa_free(area: *mut dsa_area, dp: dsa_pointer);
    fn dsa_get_address(area: *mut dsa_area, dp: dsa_pointer) -> *mut c_void;
    fn dsm_attach(h: dsm_handle) -> *mut dsm_segment;
    fn dsm_create(size: Size, flags: c_int) -> *mut dsm_segment;
    fn dsm_detach(seg: *mut dsm_segment);
    fn dsm_find_mapping(handle: dsm_handle) -> *mut dsm_segment;
    fn dsm_pin_segment(seg: *mut dsm_segment);
    fn dsm_segment_address(seg: *mut dsm_segment) -> *mut c_void;
    fn dsm_segment_handle(seg: *mut dsm_segment) -> dsm_handle;
    fn dsm_segment_map_length(seg: *mut dsm_segment) -> Size;
    fn dsm_unpin_segment(handle: dsm_handle);
    fn equal(a: *const c_void, b: *const c_void) -> bool;
    fn estimate_num_groups(
        root: *mut PlannerInfo, groupExprs: *mut List, input_rows: f64, pgset: *mut *mut List,
        estinfo: *mut EstimationInfo
    ) -> f64;
    fn examine_variable(root: *mut PlannerInfo, node: *mut Node, varRelid: c_int, vardata: *mut VariableStatData);
    fn ExecEndNode(state: *mut PlanState);
    fn ExecInitExpr(expr: *mut Expr, parent: *mut PlanState) -> *mut ExprState;
    fn ExecInitExtraTupleSlot(
        estate: *mut EState, tupledesc: TupleDesc, tts_ops: *const TupleTableSlotOps
    ) -> *mut TupleTableSlot;
    fn ExecInitNode(plan: *mut Plan, estate: *mut EState, flags: c_int) -> *mut PlanState;
    fn ExecInitQual(qual: *mut List, parent: *mut PlanState) -> *mut ExprState;
    fn ExecSupportsBackwardScan(node: *mut Plan) -> bool;
    fn ExplainPropertyBool(qlabel: *const c_char, value: bool, es: *mut ExplainState);
    fn ExplainPropertyText(qlabel: *const c_char, value: *const c_char, es: *mut ExplainState);
    fn ExplainPropertyUInteger(qlabel: *const c_char, unit: *const c_char, value: uint64, es: *mut ExplainState);
    fn exprCollation(expr: *const Node) -> Oid;
    fn exprInputCollation(expr: *const Node) -> Oid;
    fn exprType(expr: *const Node) -> Oid;
    fn exprTypmod(expr: *const Node) -> int32;
    fn fetch_upper_rel(root: *mut PlannerInfo, kind: UpperRelationKind::Type, relids: Relids) -> *mut RelOptInfo;
    fn FileClose(file: File);
    fn FileSetCreate(fileset: *mut FileSet, name: *const c_char) -> File;
    fn FileSetOpen(fileset: *mut FileSet, name: *const c_char, mode: c_int) -> File;
    fn FlushErrorState();
    fn fmgr_info(functionId: Oid, finfo: *mut FmgrInfo);
    fn free_attstatsslot(sslot: *mut AttStatsSlot);
    fn func_parallel(funcid: Oid) -> c_char;
    fn func_strict(funcid: Oid) -> bool;
    fn func_volatile(funcid: Oid) -> c_char;
    fn get_attstatsslot(
        sslot: *mut AttStatsSlot, statstuple: HeapTuple, reqkind: c_int, reqop: Oid, flags: c_int
    ) -> bool;
    fn get_cheapest_fractional_path(relation: *mut RelOptInfo, fraction: f64) -> *mut Path;
    fn get_collation_isdeterministic(colloid: Oid) -> bool;
    fn get_element_type(typid: Oid) -> Oid;
    fn get_extension_oid(extname: *const c_char, missing_ok: bool) -> Oid;
    fn get_func_leakproof(funcid: Oid) -> bool;
    fn get_func_name(funcid: Oid) -> *mut c_char;
    fn get_hash_memory_limit() -> usize;
    fn get_multirange_range(multirangeOid: Oid) -> Oid;
    fn get_negator(opno: Oid) -> Oid;
    fn get_op_hash_functions(opno: Oid, lhs_procno: *mut RegProcedure, rhs_procno: *mut RegProcedure) -> bool;
    fn get_op_opfamily_strategy(opno: Oid, opfamily: Oid) -> c_int;
    fn get_opcode(opno: Oid) -> RegProcedure;
    fn get_oprrest(opno: Oid) -> RegProcedure;
    fn get_range_collation(rangeOid: Oid) -> Oid;
    fn get_range_subtype(rangeOid: Oid) -> Oid;
    fn get_sortgroupclause_expr(sgClause: *mut SortGroupClause, targetList: *mut List) -> *mut Node;
    fn get_typlenbyval(typid: Oid, typlen: *mut int16, typbyval: *mut bool);
    fn get_typlenbyvalalign(typid: Oid, typlen: *mut int16, typbyval: *mut bool, typalign: *mut c_char);
    fn getBaseType(typid: Oid) -> Oid;
    fn GetCurrentTimestamp() -> TimestampTz;
    fn geterrcode() -> c_int;
    fn getExtensionOfObject(classId: Oid, objectId: Oid) -> Oid;
    fn GetHeapamTableAmRoutine() -> *const TableAmRoutine;
    fn getmissingattr(tupleDesc: TupleDesc, attnum: c_int, isnull: *mut bool) -> Datum;
    fn GetUserId() -> Oid;
    fn IncrementVarSublevelsUp(node: *mut Node, delta_sublevels_up: c_int, min_sublevels_up: c_int);
    fn InitMaterializedSRF(call: FunctionCallInfo, flags: u32);
    fn is_parallel_safe(root: *mut PlannerInfo, node: *mut Node) -> bool;
    fn lappend(list: *mut List, datum: *mut c_void) -> *mut List;
    fn lappend_int(list: *mut List, datum: c_int) -> *mut List;
    fn lappend_oid(list: *mut List, datum: Oid) -> *mut List;
    fn list_concat(list1: *mut List, list2: *const List) -> *mut List;
    fn list_delete_ptr(list: *mut List, datum: *mut c_void) -> *mut List;
    fn lookup_type_cache(type_id: Oid, flags: c_int) -> *mut TypeCacheEntry;
    fn LWLockReleaseAll();
    fn make_and_qual(qual1: *mut Node, qual2: *mut Node) -> *mut Node;
    fn make_ands_explicit(andclauses: *mut List) -> *mut Expr;
    fn make_ands_implicit(clause: *mut Expr) -> *mut List;
    fn make_notclause(notclause: *mut Expr) -> *mut Expr;
    fn make_orclause(orclauses: *mut List) -> *mut Expr;
    fn make_parsestate(parentParseState: *mut ParseState) -> *mut ParseState;
    fn makeAlias(aliasname: *const c_char, colnames: *mut List) -> *mut Alias;
    fn makeBoolConst(value: bool, isnull: bool) -> *mut Node;
    fn makeConst(
        consttype: Oid, consttypmod: int32, constcollid: Oid, constlen: c_int, constvalue: Datum, constisnull: bool,
        constbyval: bool
    ) -> *mut Const;
    fn makeFuncExpr(
        funcid: Oid, rettype: Oid, args: *mut List, funccollid: Oid, inputcollid: Oid, fformat: CoercionForm::Type
    ) -> *mut FuncExpr;
    fn makeNullConst(consttype: Oid, consttypmod: int32, constcollid: Oid) -> *mut Const;
    fn makeString(text: *mut c_char) -> *mut pg_sys::String;
    fn makeTargetEntry(expr: *mut Expr, resno: AttrNumber, resname: *mut c_char, resjunk: bool) -> *mut TargetEntry;
    fn makeVar(
        varno: c_int, varattno: AttrNumber, vartype: Oid, vartypmod: int32, varcollid: Oid, varlevelsup: Index
    ) -> *mut Var;
    fn makeVarFromTargetEntry(varno: c_int, tle: *mut TargetEntry) -> *mut Var;
    fn MarkGUCPrefixReserved(className: *const c_char);
    fn MemoryContextRegisterResetCallback(context: MemoryContext, cb: *mut MemoryContextCallback);
    fn on_dsm_detach(seg: *mut dsm_segment, function: on_dsm_detach_callback, arg: Datum);
    fn op_hashjoinable(opno: Oid, inputtype: Oid) -> bool;
    fn op_strict(opno: Oid) -> bool;
    fn OpenTemporaryFile(interXact: bool) -> File;
    fn palloc0(size: Size) -> *mut c_void;
    fn parse_analyze_varparams(
        statement: *mut RawStmt, text: *const c_char, types: *mut *mut Oid, count: *mut c_int,
        environment: *mut QueryEnvironment
    ) -> *mut Query;
    fn pfree(pointer: *mut c_void);
    fn pg_detoast_datum(datum: *mut varlena) -> *mut varlena;
    fn pg_parse_query(text: *const c_char) -> *mut List;
    fn planner(query: *mut Query, text: *const c_char, options: c_int, params: ParamListInfo) -> *mut PlannedStmt;
    fn PrepareTempTablespaces();
    fn ProcessInterrupts();
    fn pstrdup(in_: *const c_char) -> *mut c_char;
    fn pull_varnos(root: *mut PlannerInfo, node: *mut Node) -> *mut Bitmapset;
    fn QueryRewrite(query: *mut Query) -> *mut List;
    fn RegisterCustomScanMethods(methods: *const CustomScanMethods);
    fn relation_close(relation: Relation, lockmode: LOCKMODE);
    fn relation_open(relationId: Oid, lockmode: LOCKMODE) -> Relation;
    fn RelationGetIndexList(relation: Relation) -> *mut List;
    fn RelationGetIndexPredicate(relation: Relation) -> *mut List;
    fn RequestAddinShmemSpace(size: Size);
    fn ResetPlanCache();
    fn set_deparse_context_plan(dpcontext: *mut List, plan: *mut Plan, ancestors: *mut List) -> *mut List;
    fn set_pathtarget_cost_width(root: *mut PlannerInfo, target: *mut PathTarget) -> *mut PathTarget;
    fn SharedFileSetAttach(fileset: *mut SharedFileSet, seg: *mut dsm_segment);
    fn SharedFileSetDeleteAll(fileset: *mut SharedFileSet);
    fn SharedFileSetInit(fileset: *mut SharedFileSet, seg: *mut dsm_segment);
    fn ShmemInitStruct(name: *const c_char, size: Size, foundPtr: *mut bool) -> *mut c_void;
    fn text_to_cstring(t: *const text) -> *mut c_char;
    fn tuplestore_putvalues(state: *mut Tuplestorestate, tdesc: TupleDesc, values: *mut Datum, isnull: *mut bool);
    fn type_is_collatable(typid: Oid) -> bool;
    fn type_is_range(typid: Oid) -> bool;
    fn UpdateChangedParamSet(node: *mut PlanState, newchg: *mut Bitmapset);
}
