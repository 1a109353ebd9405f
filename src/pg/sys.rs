//! The functions of PostgreSQL that we call, each under a [`guard`](super::error::guard).
//!
//! pgrx's bindings are not called. They copy an error into Rust strings, which loses its context and its
//! encoding, takes time at every level that it crosses, and brings the server down if memory has run out.
//! They only check our signatures against the version that is being built.

#![allow(non_snake_case, clippy::too_many_arguments, reason = "these are PostgreSQL's signatures")]

use std::ffi::{CStr, c_char, c_int, c_void};

use pgrx::pg_sys::{self, *};

use super::handle::Coerce;
use super::{Handle, List, Pg, Relids};

type Maybe<'a, T> = Option<Pg<'a, T>>;

/// Declares functions in terms of handles.
macro_rules! wrapped {
    ($($safety:ident fn $name:ident($($argument:ident: $kind:ty),* $(,)?) $(-> $result:ty)?;)*) => {
        $(wrapped!(@$safety $name($($argument: $kind),*) ($($result)?));)*
    };
    (@safe $($rest:tt)*) => { wrapped!(@define [pub] $($rest)*); };
    (@unsafe $($rest:tt)*) => {
        wrapped!(@define [
            /// # Safety
            /// As for the C function. The current memory context must last as long as the result is used.
            pub unsafe
        ] $($rest)*);
    };
    (@define [$($head:tt)*] $name:ident($($argument:ident: $kind:ty),*) $result:ty) => {
        #[allow(unused_parens, clippy::extra_unused_lifetimes, clippy::needless_lifetimes, clippy::unused_unit)]
        $($head)* fn $name<'a>($($argument: $kind),*) -> $result {
            unsafe extern "C-unwind" {
                fn $name<'a>($($argument: <$kind as Handle>::Raw),*) -> <$result as Handle>::Raw;
            }
            $(let $argument = Handle::raw($argument);)*
            // SAFETY: this is never called.
            let _check = || -> <$result as Handle>::Raw { unsafe { pg_sys::$name($($argument.coerce()),*) }.coerce() };
            // SAFETY: the handles are well-formed, and the caller of an unsafe function vouches for the rest.
            unsafe { Handle::from_raw(super::error::guard(|_| $name($($argument),*))) }
        }
    };
}

/// Declares functions in terms of raw pointers.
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
            $crate::pg::error::guard(|_| unsafe { $name($($argument),*) })
        }
    )*};
}

pub(super) use guarded;

// These take only values, and at most read the catalogs.
wrapped! {
    safe fn check_enable_rls(table: Oid, role: Oid, is_quiet: bool) -> c_int;
    safe fn check_stack_depth();
    safe fn clamp_row_est(rows: f64) -> f64;
    safe fn func_parallel(function: Oid) -> c_char;
    safe fn func_strict(function: Oid) -> bool;
    safe fn func_volatile(function: Oid) -> c_char;
    safe fn get_array_type(element: Oid) -> Oid;
    safe fn get_collation_isdeterministic(collation: Oid) -> bool;
    safe fn get_commutator(operator: Oid) -> Oid;
    safe fn get_element_type(kind: Oid) -> Oid;
    safe fn get_extension_oid(name: &'a CStr, may_be_missing: bool) -> Oid;
    safe fn get_func_leakproof(function: Oid) -> bool;
    safe fn get_hash_memory_limit() -> usize;
    safe fn get_multirange_range(kind: Oid) -> Oid;
    safe fn get_negator(operator: Oid) -> Oid;
    safe fn get_op_hash_functions(operator: Oid, left: &'a mut Oid, right: &'a mut Oid) -> bool;
    safe fn get_op_opfamily_strategy(operator: Oid, family: Oid) -> c_int;
    safe fn get_opcode(operator: Oid) -> Oid;
    safe fn get_opfamily_member(family: Oid, left: Oid, right: Oid, strategy: i16) -> Oid;
    safe fn get_oprrest(operator: Oid) -> Oid;
    safe fn get_range_collation(kind: Oid) -> Oid;
    safe fn get_range_subtype(kind: Oid) -> Oid;
    safe fn get_typlenbyval(kind: Oid, len: &'a mut i16, by_value: &'a mut bool);
    safe fn get_typlenbyvalalign(kind: Oid, len: &'a mut i16, by_value: &'a mut bool, alignment: &'a mut c_char);
    safe fn getBaseType(kind: Oid) -> Oid;
    safe fn GetCurrentTimestamp() -> TimestampTz;
    safe fn GetDatabaseEncoding() -> c_int;
    safe fn getExtensionOfObject(class: Oid, object: Oid) -> Oid;
    safe fn GetHeapamTableAmRoutine() -> *const TableAmRoutine;
    safe fn GetUserId() -> Oid;
    safe fn has_privs_of_role(member: Oid, role: Oid) -> bool;
    safe fn op_hashjoinable(operator: Oid, kind: Oid) -> bool;
    safe fn op_strict(operator: Oid) -> bool;
    safe fn pg_database_encoding_max_length() -> c_int;
    safe fn ReindexIsProcessingIndex(index: Oid) -> bool;
    safe fn TransactionIdPrecedes(a: TransactionId, b: TransactionId) -> bool;
    safe fn type_is_collatable(kind: Oid) -> bool;
    safe fn type_is_range(kind: Oid) -> bool;
}

// These read well-formed structures, or make new ones from them. They free nothing that a handle could lead to.
wrapped! {
    safe fn bms_is_subset(inner: Relids<'a>, outer: Relids<'a>) -> bool;
    safe fn bms_overlap(a: Relids<'a>, b: Relids<'a>) -> bool;
    safe fn bms_union(a: Relids<'a>, b: Relids<'a>) -> Relids<'a>;
    safe fn contain_aggs_of_level(tree: Maybe<'a, Node>, level: c_int) -> bool;
    safe fn contain_leaked_vars(clause: Pg<'a, Node>) -> bool;
    safe fn contain_mutable_functions(clause: Pg<'a, Node>) -> bool;
    safe fn contain_vars_of_level(tree: Maybe<'a, Node>, level: c_int) -> bool;
    safe fn copy_pathtarget(target: Pg<'a, PathTarget>) -> Pg<'a, PathTarget>;
    safe fn copyObjectImpl(tree: Pg<'a, Node>) -> Pg<'a, Node>;
    safe fn cost_qual_eval(cost: &'a mut QualCost, clauses: List<'a, Node>, root: Pg<'a, PlannerInfo>);
    safe fn cost_qual_eval_node(cost: &'a mut QualCost, clause: Pg<'a, Node>, root: Pg<'a, PlannerInfo>);
    safe fn create_projection_path(
        root: Pg<'a, PlannerInfo>, relation: Pg<'a, RelOptInfo>, child: Pg<'a, Path>, target: Pg<'a, PathTarget>
    ) -> Pg<'a, ProjectionPath>;
    safe fn equal(a: Pg<'a, Node>, b: Pg<'a, Node>) -> bool;
    safe fn ExplainPropertyBool(label: &'a CStr, value: bool, state: Pg<'a, ExplainState>);
    safe fn ExplainPropertyText(label: &'a CStr, value: &'a CStr, state: Pg<'a, ExplainState>);
    safe fn ExplainPropertyUInteger(label: &'a CStr, unit: Option<&'a CStr>, value: u64, state: Pg<'a, ExplainState>);
    safe fn exprCollation(expr: Pg<'a, Node>) -> Oid;
    safe fn exprInputCollation(expr: Pg<'a, Node>) -> Oid;
    safe fn exprType(expr: Pg<'a, Node>) -> Oid;
    safe fn exprTypmod(expr: Pg<'a, Node>) -> i32;
    safe fn find_nonnullable_rels(condition: Pg<'a, Node>) -> Relids<'a>;
    safe fn get_sortgroupclause_expr(clause: Pg<'a, SortGroupClause>, outputs: List<'a, TargetEntry>) -> Pg<'a, Node>;
    safe fn is_parallel_safe(root: Pg<'a, PlannerInfo>, tree: Maybe<'a, Node>) -> bool;
    safe fn make_and_qual(a: Maybe<'a, Node>, b: Maybe<'a, Node>) -> Maybe<'a, Node>;
    safe fn make_ands_implicit(clause: Pg<'a, Node>) -> List<'a, Node>;
    safe fn make_notclause(clause: Pg<'a, Node>) -> Pg<'a, Node>;
    safe fn pull_varnos(root: Maybe<'a, PlannerInfo>, tree: Maybe<'a, Node>) -> Relids<'a>;
    safe fn pull_vars_of_level(tree: Maybe<'a, Node>, level: c_int) -> List<'a, Node>;
    safe fn RelationGetIndexList(table: Pg<'a, RelationData>) -> Vec<Oid>;
    safe fn RelationGetNumberOfBlocksInFork(table: Pg<'a, RelationData>, fork: ForkNumber::Type) -> BlockNumber;
}

// These change or free their arguments, rely on more than their types say, or give a result of any lifetime.
wrapped! {
    unsafe fn add_partial_path(relation: Pg<'a, RelOptInfo>, path: Pg<'a, Path>);
    unsafe fn add_path(relation: Pg<'a, RelOptInfo>, path: Pg<'a, Path>);
    unsafe fn bms_add_member(set: Relids<'a>, member: c_int) -> Relids<'a>;
    unsafe fn create_append_path(
        root: Pg<'a, PlannerInfo>, relation: Pg<'a, RelOptInfo>, complete: List<'a, Path>, partial: List<'a, Path>,
        pathkeys: List<'a, Node>, required_outer: Relids<'a>, workers: c_int, is_parallel_aware: bool, rows: f64
    ) -> Pg<'a, AppendPath>;
    unsafe fn create_gather_merge_path(
        root: Pg<'a, PlannerInfo>, relation: Pg<'a, RelOptInfo>, child: Pg<'a, Path>, target: Pg<'a, PathTarget>,
        pathkeys: List<'a, Node>, required_outer: Relids<'a>, rows: *mut f64
    ) -> Pg<'a, GatherMergePath>;
    unsafe fn create_gather_path(
        root: Pg<'a, PlannerInfo>, relation: Pg<'a, RelOptInfo>, child: Pg<'a, Path>, target: Pg<'a, PathTarget>,
        required_outer: Relids<'a>, rows: *mut f64
    ) -> Pg<'a, GatherPath>;
    unsafe fn create_sort_path(
        root: Pg<'a, PlannerInfo>, relation: Pg<'a, RelOptInfo>, child: Pg<'a, Path>, pathkeys: List<'a, Node>, limit: f64
    ) -> Pg<'a, SortPath>;
    unsafe fn mark_dummy_rel(relation: Pg<'a, RelOptInfo>);
    unsafe fn CreateExprContext(estate: Pg<'a, EState>) -> Pg<'a, ExprContext>;
    unsafe fn estimate_num_groups(
        root: Pg<'a, PlannerInfo>, exprs: List<'a, Node>, rows: f64, set: *mut *mut pg_sys::List, info: *mut EstimationInfo
    ) -> f64;
    unsafe fn ExecEndNode(node: Pg<'a, PlanState>);
    unsafe fn ExecInitExpr(expr: Maybe<'a, Node>, parent: Maybe<'a, PlanState>) -> Maybe<'a, ExprState>;
    unsafe fn ExecInitExtraTupleSlot(
        estate: Pg<'a, EState>, descriptor: Pg<'a, TupleDescData>, methods: *const TupleTableSlotOps
    ) -> Pg<'a, TupleTableSlot>;
    unsafe fn ExecInitNode(plan: Pg<'a, Plan>, estate: Pg<'a, EState>, flags: c_int) -> Pg<'a, PlanState>;
    unsafe fn ExecInitQual(clauses: List<'a, Node>, parent: Pg<'a, PlanState>) -> Maybe<'a, ExprState>;
    unsafe fn ExecReScan(node: Pg<'a, PlanState>);
    unsafe fn ExecTypeFromExprList(exprs: List<'a, Node>) -> Pg<'a, TupleDescData>;
    unsafe fn fetch_upper_rel(root: Pg<'a, PlannerInfo>, kind: UpperRelationKind::Type, members: Relids<'a>) -> Pg<'a, RelOptInfo>;
    unsafe fn get_cheapest_fractional_path(relation: Pg<'a, RelOptInfo>, fraction: f64) -> Pg<'a, Path>;
    unsafe fn get_func_name(function: Oid) -> Option<&'a CStr>;
    unsafe fn get_opname(operator: Oid) -> Option<&'a CStr>;
    unsafe fn IncrementVarSublevelsUp(tree: Pg<'a, Node>, by: c_int, from_level: c_int);
    unsafe fn InstrAlloc(count: c_int, options: c_int, is_async: bool) -> Pg<'a, Instrumentation>;
    unsafe fn InstrStartNode(instrument: Pg<'a, Instrumentation>);
    unsafe fn InstrStopNode(instrument: Pg<'a, Instrumentation>, rows: f64);
    unsafe fn make_ands_explicit(clauses: List<'a, Node>) -> Pg<'a, Node>;
    unsafe fn make_orclause(clauses: List<'a, Node>) -> Pg<'a, Node>;
    unsafe fn makeBoolConst(value: bool, is_null: bool) -> Pg<'a, Node>;
    unsafe fn makeConst(
        kind: Oid, modifier: i32, collation: Oid, len: c_int, value: Datum, is_null: bool, by_value: bool
    ) -> Pg<'a, Const>;
    unsafe fn makeFuncExpr(
        function: Oid, kind: Oid, arguments: List<'a, Node>, collation: Oid, input_collation: Oid, form: CoercionForm::Type
    ) -> Pg<'a, FuncExpr>;
    unsafe fn makeNullConst(kind: Oid, modifier: i32, collation: Oid) -> Pg<'a, Const>;
    unsafe fn makeString(text: *mut c_char) -> Pg<'a, pg_sys::String>;
    unsafe fn makeTargetEntry(expr: Pg<'a, Node>, number: AttrNumber, name: *mut c_char, is_junk: bool) -> Pg<'a, TargetEntry>;
    unsafe fn makeVar(
        table: c_int, column: AttrNumber, kind: Oid, modifier: i32, collation: Oid, levels_up: Index
    ) -> Pg<'a, Var>;
    unsafe fn makeVarFromTargetEntry(table: c_int, entry: Pg<'a, TargetEntry>) -> Pg<'a, Var>;
    unsafe fn pg_parse_query(text: &'a CStr) -> List<'a, RawStmt>;
    unsafe fn QueryRewrite(query: Pg<'a, Query>) -> List<'a, Query>;
    unsafe fn set_pathtarget_cost_width(root: Pg<'a, PlannerInfo>, target: Pg<'a, PathTarget>) -> Pg<'a, PathTarget>;
}

pub fn function_name(function: Oid) -> std::string::String {
    // SAFETY: the name is copied at once.
    unsafe { get_func_name(function) }.map(|name| name.to_string_lossy().into_owned()).unwrap_or_default()
}

pub fn operator_name(operator: Oid) -> Option<std::ffi::CString> {
    // SAFETY: the name is copied at once.
    unsafe { get_opname(operator) }.map(CStr::to_owned)
}

guarded! {
    fn accumArrayResult(
        builder: *mut ArrayBuildState, value: Datum, is_null: bool, element: Oid, context: MemoryContext
    ) -> *mut ArrayBuildState;
    fn aclcheck_error(result: AclResult::Type, kind: ObjectType::Type, name: *const c_char);
    fn addRangeTableEntryForSubquery(
        pstate: *mut ParseState, subquery: *mut Query, alias: *mut Alias, lateral: bool, inFromCl: bool
    ) -> *mut ParseNamespaceItem;
    fn array_contains_nulls(array: *mut ArrayType) -> bool;
    fn ArrayGetNItems(ndim: c_int, dims: *const c_int) -> c_int;
    fn assign_expr_collations(state: *mut ParseState, expr: *mut Node);
    fn CacheRegisterSyscacheCallback(cacheid: c_int, func: SyscacheCallbackFunction, arg: Datum);
    fn check_functions_in_node(node: *mut Node, checker: check_function_callback, context: *mut c_void) -> bool;
    fn coerce_to_target_type(
        state: *mut ParseState, expr: *mut Node, from: Oid, to: Oid, modifier: i32, context: CoercionContext::Type,
        form: CoercionForm::Type, location: c_int
    ) -> *mut Node;
    fn CommandCounterIncrement();
    fn ConditionVariableBroadcast(cv: *mut ConditionVariable);
    fn ConditionVariableCancelSleep();
    fn ConditionVariableInit(cv: *mut ConditionVariable);
    fn ConditionVariableSleep(variable: *mut ConditionVariable, wait_event: u32);
    fn create_queryEnv() -> *mut QueryEnvironment;
    fn CreateQueryDesc(
        statement: *mut PlannedStmt, text: *const c_char, snapshot: Snapshot, crosscheck: Snapshot, receiver: *mut DestReceiver,
        params: ParamListInfo, environment: *mut QueryEnvironment, instrument: c_int
    ) -> *mut QueryDesc;
    fn CreateTupleDescCopy(descriptor: TupleDesc) -> TupleDesc;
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
    fn DefineCustomIntVariable(
        name: *const c_char, short_desc: *const c_char, long_desc: *const c_char, valueAddr: *mut c_int,
        bootValue: c_int, minValue: c_int, maxValue: c_int, context: GucContext::Type, flags: c_int,
        check_hook: GucIntCheckHook, assign_hook: GucIntAssignHook, show_hook: GucShowHook
    );
    fn DefineCustomStringVariable(
        name: *const c_char, short_desc: *const c_char, long_desc: *const c_char, valueAddr: *mut *mut c_char,
        bootValue: *const c_char, context: GucContext::Type, flags: c_int, check_hook: GucStringCheckHook,
        assign_hook: GucStringAssignHook, show_hook: GucShowHook
    );
    fn deparse_expression(expr: *mut Node, dpcontext: *mut pg_sys::List, forceprefix: bool, showimplicit: bool) -> *mut c_char;
    fn detoast_attr(value: *mut varlena) -> *mut varlena;
    fn detoast_external_attr(value: *mut varlena) -> *mut varlena;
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
    fn evaluate_expr(expr: *mut Expr, kind: Oid, modifier: i32, collation: Oid) -> *mut Expr;
    fn examine_variable(root: *mut PlannerInfo, node: *mut Node, varRelid: c_int, vardata: *mut VariableStatData);
    fn ExecutorEnd(query: *mut QueryDesc);
    fn ExecutorFinish(query: *mut QueryDesc);
    fn ExecutorStart(query: *mut QueryDesc, flags: c_int);
    fn ExplainPrintPlan(state: *mut ExplainState, query: *mut QueryDesc);
    fn ExplainPropertyList(label: *const c_char, data: *mut pg_sys::List, state: *mut ExplainState);
    fn expression_planner(expr: *mut Expr) -> *mut Expr;
    fn FetchPreparedStatement(name: *const c_char, must_exist: bool) -> *mut PreparedStatement;
    fn FileClose(file: File);
    fn FileSetCreate(fileset: *mut FileSet, name: *const c_char) -> File;
    fn FileSetOpen(fileset: *mut FileSet, name: *const c_char, mode: c_int) -> File;
    fn FlushErrorState();
    fn fmgr_info(functionId: Oid, finfo: *mut FmgrInfo);
    fn free_attstatsslot(sslot: *mut AttStatsSlot);
    fn FreeQueryDesc(query: *mut QueryDesc);
    fn get_attstatsslot(
        sslot: *mut AttStatsSlot, statstuple: HeapTuple, reqkind: c_int, reqop: Oid, flags: c_int
    ) -> bool;
    fn GetActiveSnapshot() -> Snapshot;
    fn geterrcode() -> c_int;
    fn getmissingattr(tupleDesc: TupleDesc, attnum: c_int, isnull: *mut bool) -> Datum;
    fn getTypeOutputInfo(kind: Oid, function: *mut Oid, is_long: *mut bool);
    fn initArrayResult(element: Oid, context: MemoryContext, has_own_context: bool) -> *mut ArrayBuildState;
    fn InitMaterializedSRF(call: FunctionCallInfo, flags: u32);
    fn InstrEndLoop(instrument: *mut Instrumentation);
    fn lappend(list: *mut pg_sys::List, datum: *mut c_void) -> *mut pg_sys::List;
    fn lappend_int(list: *mut pg_sys::List, datum: c_int) -> *mut pg_sys::List;
    fn lappend_oid(list: *mut pg_sys::List, datum: Oid) -> *mut pg_sys::List;
    fn list_concat(list: *mut pg_sys::List, more: *const pg_sys::List) -> *mut pg_sys::List;
    fn list_delete_ptr(list: *mut pg_sys::List, datum: *mut c_void) -> *mut pg_sys::List;
    fn lookup_type_cache(type_id: Oid, flags: c_int) -> *mut TypeCacheEntry;
    fn LWLockReleaseAll();
    fn make_parsestate(parentParseState: *mut ParseState) -> *mut ParseState;
    fn makeAlias(aliasname: *const c_char, colnames: *mut pg_sys::List) -> *mut Alias;
    fn makeArrayResult(builder: *mut ArrayBuildState, context: MemoryContext) -> Datum;
    fn makeParamList(count: c_int) -> ParamListInfo;
    fn MarkGUCPrefixReserved(className: *const c_char);
    fn MemoryContextDelete(context: MemoryContext);
    fn MemoryContextRegisterResetCallback(context: MemoryContext, cb: *mut MemoryContextCallback);
    fn RegisterXactCallback(callback: XactCallback, argument: *mut c_void);
    fn CallSyscacheCallbacks(cache: c_int, hash: u32);
    fn on_dsm_detach(seg: *mut dsm_segment, function: on_dsm_detach_callback, arg: Datum);
    fn OpenTemporaryFile(interXact: bool) -> File;
    fn OidFunctionCall1Coll(function: Oid, collation: Oid, argument: Datum) -> Datum;
    fn OidFunctionCall2Coll(function: Oid, collation: Oid, first: Datum, second: Datum) -> Datum;
    fn OutputFunctionCall(function: *mut FmgrInfo, value: Datum) -> *mut c_char;
    fn palloc0(size: Size) -> *mut c_void;
    fn parse_analyze_fixedparams(
        statement: *mut RawStmt, text: *const c_char, types: *const Oid, count: c_int, environment: *mut QueryEnvironment
    ) -> *mut Query;
    fn parse_analyze_varparams(
        statement: *mut RawStmt, text: *const c_char, types: *mut *mut Oid, count: *mut c_int,
        environment: *mut QueryEnvironment
    ) -> *mut Query;
    fn pg_detoast_datum(datum: *mut varlena) -> *mut varlena;
    fn planner(query: *mut Query, text: *const c_char, options: c_int, params: ParamListInfo) -> *mut PlannedStmt;
    fn PopActiveSnapshot();
    fn PrepareSortSupportFromOrderingOp(operator: Oid, support: SortSupport);
    fn PrepareTempTablespaces();
    fn ProcessInterrupts();
    fn pstrdup(in_: *const c_char) -> *mut c_char;
    fn PushActiveSnapshot(snapshot: Snapshot);
    fn PushCopiedSnapshot(snapshot: Snapshot);
    fn register_ENR(environment: *mut QueryEnvironment, relation: EphemeralNamedRelation);
    fn RegisterCustomScanMethods(methods: *const CustomScanMethods);
    fn relation_close(relation: Relation, lockmode: LOCKMODE);
    fn relation_open(relationId: Oid, lockmode: LOCKMODE) -> Relation;
    fn RelationGetIndexPredicate(relation: Relation) -> *mut pg_sys::List;
    fn RequestAddinShmemSpace(size: Size);
    fn ResetPlanCache();
    fn RunFunctionExecuteHook(function: Oid);
    fn set_deparse_context_plan(dpcontext: *mut pg_sys::List, plan: *mut Plan, ancestors: *mut pg_sys::List) -> *mut pg_sys::List;
    fn SharedFileSetAttach(fileset: *mut SharedFileSet, seg: *mut dsm_segment);
    fn SharedFileSetDeleteAll(fileset: *mut SharedFileSet);
    fn SharedFileSetInit(fileset: *mut SharedFileSet, seg: *mut dsm_segment);
    fn ShmemInitStruct(name: *const c_char, size: Size, foundPtr: *mut bool) -> *mut c_void;
    fn slot_getsomeattrs_int(slot: *mut TupleTableSlot, count: c_int);
    fn text_to_cstring(t: *const text) -> *mut c_char;
    fn toast_raw_datum_size(value: Datum) -> usize;
    fn transformExpr(state: *mut ParseState, expr: *mut Node, kind: ParseExprKind::Type) -> *mut Node;
    fn tuplestore_begin_heap(goes_backward: bool, outlasts_transaction: bool, kilobytes: c_int) -> *mut Tuplestorestate;
    fn tuplestore_end(store: *mut Tuplestorestate);
    fn tuplestore_putvalues(state: *mut Tuplestorestate, tdesc: TupleDesc, values: *mut Datum, isnull: *mut bool);
    fn UpdateActiveSnapshotCommandId();
    fn UpdateChangedParamSet(node: *mut PlanState, newchg: *mut Bitmapset);
}
