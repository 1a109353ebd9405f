//! The types of the server's structures and of the fields that we read, under the server's own names.
//!
//! A getter that gives a plain [`Pg`] panics if the field is null. A handle dereferences to its parent type, as
//! `Pg<Agg>` does to `Pg<Plan>`.

#![allow(non_snake_case, clippy::wrong_self_convention, reason = "these are PostgreSQL's names")]

use std::ffi::{CStr, c_char};
use std::ops::Deref;

use pgrx::pg_sys::{self, *};

use super::handle::{Coerce, Handle, IsNode, Pg, Tagged};
use super::list::List;
use super::{Relids, Slot, sys};

macro_rules! nodes {
    ($($name:ident $(= $tag:ident)? $(: $parent:ident)?),* $(,)?) => {$(
        // SAFETY: each entry follows the server's headers.
        unsafe impl IsNode for pg_sys::$name {}
        $(
            // SAFETY: as above.
            unsafe impl Tagged for pg_sys::$name {
                const TAG: NodeTag = NodeTag::$tag;
            }
        )?
        $(impl<'a> Deref for Pg<'a, pg_sys::$name> {
            type Target = Pg<'a, $parent>;

            #[inline(always)]
            fn deref(&self) -> &Self::Target {
                // SAFETY: a handle is only a pointer, and the structure starts with its parent.
                unsafe { &*std::ptr::from_ref(self).cast() }
            }
        })?
    )*};
}

nodes! {
    Node, String = T_String, RawStmt, CreateTableAsStmt = T_CreateTableAsStmt, ExecuteStmt = T_ExecuteStmt,

    Aggref = T_Aggref, ArrayExpr = T_ArrayExpr, BoolExpr = T_BoolExpr, BooleanTest = T_BooleanTest,
    CaseExpr = T_CaseExpr, CaseWhen = T_CaseWhen, CoalesceExpr = T_CoalesceExpr, CoerceViaIO = T_CoerceViaIO,
    Const = T_Const, FuncExpr = T_FuncExpr, GroupingFunc = T_GroupingFunc, NullTest = T_NullTest, OpExpr = T_OpExpr,
    Param = T_Param, PlaceHolderVar = T_PlaceHolderVar, RelabelType = T_RelabelType, RowExpr = T_RowExpr,
    ScalarArrayOpExpr = T_ScalarArrayOpExpr, SubLink = T_SubLink, SubPlan = T_SubPlan, TargetEntry = T_TargetEntry, Var = T_Var,
    WindowFunc = T_WindowFunc,

    CommonTableExpr = T_CommonTableExpr, FromExpr = T_FromExpr, JoinExpr = T_JoinExpr, Query = T_Query,
    RangeTblEntry = T_RangeTblEntry, RangeTblFunction = T_RangeTblFunction, RangeTblRef = T_RangeTblRef,
    SetOperationStmt = T_SetOperationStmt, SortGroupClause = T_SortGroupClause,

    RestrictInfo, Path, AggPath = T_AggPath: Path, AppendPath = T_AppendPath: Path, CustomPath = T_CustomPath: Path, GatherPath: Path,
    GatherMergePath: Path, SortPath: Path,
    MergeAppendPath = T_MergeAppendPath: Path, ProjectionPath = T_ProjectionPath: Path,
    RecursiveUnionPath = T_RecursiveUnionPath: Path, SetOpPath = T_SetOpPath: Path,
    SubqueryScanPath = T_SubqueryScanPath: Path,

    Plan, Agg = T_Agg: Plan, SetOp = T_SetOp: Plan, Append = T_Append: Plan, MergeAppend = T_MergeAppend: Plan,
    ModifyTable = T_ModifyTable: Plan, Result = T_Result: Plan, Scan: Plan, CustomScan = T_CustomScan: Scan,
    SubqueryScan = T_SubqueryScan: Scan, BitmapHeapScan = T_BitmapHeapScan: Scan, CteScan = T_CteScan: Scan,
    FunctionScan = T_FunctionScan: Scan, IndexOnlyScan = T_IndexOnlyScan: Scan, IndexScan = T_IndexScan: Scan,
    BitmapIndexScan = T_BitmapIndexScan: Scan, BitmapAnd = T_BitmapAnd: Plan, BitmapOr = T_BitmapOr: Plan,
    Hash = T_Hash: Plan, Material = T_Material: Plan, Sort = T_Sort: Plan, Unique = T_Unique: Plan,
    ProjectSet = T_ProjectSet: Plan, Gather = T_Gather: Plan, GatherMerge = T_GatherMerge: Plan,
    ValuesScan = T_ValuesScan: Scan, Limit = T_Limit: Plan, Join: Plan, HashJoin = T_HashJoin: Join,
    MergeJoin = T_MergeJoin: Join, NestLoop = T_NestLoop: Join, NestLoopParam = T_NestLoopParam,
    RecursiveUnion = T_RecursiveUnion: Plan, SeqScan = T_SeqScan: Scan, NamedTuplestoreScan = T_NamedTuplestoreScan: Scan,
    PlannedStmt = T_PlannedStmt, PlanInvalItem = T_PlanInvalItem,

    PlanState, AppendState = T_AppendState: PlanState, ScanState: PlanState,
    CustomScanState = T_CustomScanState: ScanState, SeqScanState = T_SeqScanState: ScanState,
    SubqueryScanState = T_SubqueryScanState: ScanState,
}

macro_rules! fields {
    ($($name:ident { $($field:ident: $kind:ty),* $(,)? })*) => {$(
        #[allow(clippy::needless_lifetimes, reason = "most have a field that needs it")]
        impl<'a> Pg<'a, pg_sys::$name> {$(
            #[inline(always)]
            pub fn $field(self) -> $kind {
                // SAFETY: the structure is well-formed, and the type is the one that the server's headers give.
                unsafe { <$kind as Handle>::from_raw((*self.raw()).$field.coerce()) }
            }
        )*}
    )*};
}

type Maybe<'a, T> = Option<Pg<'a, T>>;

// Expressions.
fields! {
    Aggref {
        aggfnoid: Oid, aggtype: Oid, inputcollid: Oid, args: List<'a, TargetEntry>, aggorder: List<'a, Node>,
        aggdistinct: List<'a, SortGroupClause>, aggfilter: Maybe<'a, Node>, agglevelsup: Index,
    }
    ArrayExpr { multidims: bool, elements: List<'a, Node> }
    BoolExpr { boolop: BoolExprType::Type, args: List<'a, Node> }
    BooleanTest { arg: Pg<'a, Node>, booltesttype: BoolTestType::Type, location: i32 }
    CaseExpr { arg: Maybe<'a, Node>, args: List<'a, CaseWhen>, defresult: Pg<'a, Node> }
    CaseWhen { expr: Pg<'a, Node>, result: Pg<'a, Node> }
    CoalesceExpr { args: List<'a, Node> }
    Const { consttype: Oid, constlen: i32, constvalue: Datum, constisnull: bool, constbyval: bool }
    FuncExpr { funcid: Oid, funcformat: CoercionForm::Type, args: List<'a, Node> }
    GroupingFunc { refs: Vec<i32> }
    NullTest { arg: Pg<'a, Node>, nulltesttype: NullTestType::Type, argisrow: bool }
    OpExpr { opno: Oid, opfuncid: Oid, inputcollid: Oid, args: List<'a, Node> }
    Param { paramkind: ParamKind::Type, paramid: i32 }
    PlaceHolderVar { phid: Index }
    RelabelType { arg: Pg<'a, Node> }
    ScalarArrayOpExpr { opno: Oid, opfuncid: Oid, useOr: bool, inputcollid: Oid, args: List<'a, Node> }
    String { sval: &'a CStr }
    SubLink { subLinkType: SubLinkType::Type, testexpr: Maybe<'a, Node>, operName: List<'a, pg_sys::String>, subselect: Pg<'a, Node> }
    SubPlan {
        subLinkType: SubLinkType::Type, testexpr: Maybe<'a, Node>, paramIds: Vec<i32>, plan_id: i32, plan_name: Option<&'a CStr>,
        useHashTable: bool,
        unknownEqFalse: bool, setParam: Vec<i32>, parParam: Vec<i32>, args: List<'a, Node>,
    }
    TargetEntry { expr: Pg<'a, Node>, resno: AttrNumber, ressortgroupref: Index, resjunk: bool }
    Var { varno: i32, varattno: AttrNumber, vartype: Oid, vartypmod: i32, varcollid: Oid, varlevelsup: Index }
}

// Queries.
fields! {
    Alias { aliasname: &'a CStr }
    CommonTableExpr {
        ctename: &'a CStr, ctematerialized: CTEMaterialize::Type, ctequery: Pg<'a, Node>, cterecursive: bool,
        cterefcount: i32,
    }
    CreateTableAsStmt { query: Pg<'a, Node> }
    ExecuteStmt { name: &'a CStr, params: List<'a, Node> }
    FromExpr { fromlist: List<'a, Node>, quals: Maybe<'a, Node> }
    JoinExpr { jointype: JoinType::Type, larg: Pg<'a, Node>, rarg: Pg<'a, Node>, rtindex: i32 }
    Query {
        commandType: CmdType::Type, utilityStmt: Maybe<'a, Node>, resultRelation: i32, hasAggs: bool,
        hasWindowFuncs: bool, hasTargetSRFs: bool, hasSubLinks: bool, hasDistinctOn: bool, hasModifyingCTE: bool,
        cteList: List<'a, CommonTableExpr>, rtable: List<'a, RangeTblEntry>, jointree: Maybe<'a, FromExpr>,
        targetList: List<'a, TargetEntry>, groupClause: List<'a, SortGroupClause>, groupingSets: List<'a, Node>,
        havingQual: Maybe<'a, Node>, distinctClause: List<'a, SortGroupClause>, sortClause: List<'a, SortGroupClause>,
        limitOffset: Maybe<'a, Node>, limitCount: Maybe<'a, Node>, rowMarks: List<'a, Node>,
        setOperations: Maybe<'a, Node>, returningList: List<'a, Node>, withCheckOptions: List<'a, Node>, stmt_len: i32,
    }
    RangeTblEntry {
        rtekind: RTEKind::Type, relid: Oid, relkind: c_char, rellockmode: i32, tablesample: Maybe<'a, TableSampleClause>,
        subquery: Maybe<'a, Query>, security_barrier: bool, functions: List<'a, Node>,
        ctename: Option<&'a CStr>, eref: Pg<'a, Alias>, lateral: bool, inh: bool, inFromCl: bool,
        self_reference: bool, securityQuals: List<'a, Node>,
    }
    RangeTblFunction { funcexpr: Maybe<'a, Node> }
    RangeTblRef { rtindex: i32 }
    SetOperationStmt {
        op: SetOperation::Type, all: bool, larg: Pg<'a, Node>, rarg: Pg<'a, Node>, colTypes: Vec<Oid>,
        colCollations: Vec<Oid>, groupClauses: List<'a, SortGroupClause>,
    }
    SortGroupClause { tleSortGroupRef: Index, eqop: Oid, sortop: Oid, nulls_first: bool, hashable: bool }
}

// The planner.
fields! {
    AggPath { aggsplit: AggSplit::Type }
    AppendPath { subpaths: List<'a, Path> }
    CustomPath { flags: u32, custom_paths: List<'a, Path>, custom_private: List<'a, Node>, methods: *const CustomPathMethods }
    JoinPath { outerjoinpath: Pg<'a, Path>, innerjoinpath: Pg<'a, Path> }
    JoinPathExtraData { restrictlist: List<'a, RestrictInfo>, inner_unique: bool, sjinfo: Pg<'a, SpecialJoinInfo> }
    MaterialPath { subpath: Maybe<'a, Path> }
    MergeAppendPath { subpaths: List<'a, Path> }
    Path {
        pathtype: NodeTag, parent: Pg<'a, RelOptInfo>, pathtarget: Pg<'a, PathTarget>,
        param_info: Maybe<'a, ParamPathInfo>, parallel_safe: bool, parallel_workers: i32, rows: f64, startup_cost: f64,
        total_cost: f64, pathkeys: List<'a, Node>,
    }
    PathTarget { exprs: List<'a, Node>, cost: QualCost, width: i32 }
    PlannerGlobal { subroots: List<'a, PlannerInfo>, lastPHId: Index }
    PlannerInfo {
        init_plans: List<'a, SubPlan>,
        parse: Pg<'a, Query>, glob: Pg<'a, PlannerGlobal>, query_level: Index, parent_root: Maybe<'a, PlannerInfo>,
        plan_params: List<'a, Node>, join_info_list: List<'a, SpecialJoinInfo>,
        all_result_relids: Relids<'a>, row_identity_vars: List<'a, RowIdentityVarInfo>, rowMarks: List<'a, PlanRowMark>,
        sort_pathkeys: List<'a, Node>, tuple_fraction: f64, limit_tuples: f64, hasPseudoConstantQuals: bool,
        hasRecursion: bool, window_pathkeys: List<'a, Node>, processed_tlist: List<'a, TargetEntry>,
    }
    PlanRowMark { prti: Index }
    ProjectionPath { subpath: Pg<'a, Path> }
    RecursiveUnionPath { leftpath: Pg<'a, Path>, rightpath: Pg<'a, Path> }
    RelOptInfo {
        reloptkind: RelOptKind::Type, relids: Relids<'a>, rows: f64, consider_parallel: bool,
        reltarget: Pg<'a, PathTarget>, pathlist: List<'a, Path>, partial_pathlist: List<'a, Path>,
        cheapest_total_path: Maybe<'a, Path>, lateral_relids: Relids<'a>, pages: BlockNumber, tuples: f64,
        subroot: Maybe<'a, PlannerInfo>,
        fdwroutine: Maybe<'a, FdwRoutine>, baserestrictinfo: List<'a, RestrictInfo>, joininfo: List<'a, RestrictInfo>,
    }
    RestrictInfo {
        clause: Pg<'a, Node>, is_pushed_down: bool, pseudoconstant: bool, security_level: Index,
        clause_relids: Relids<'a>, required_relids: Relids<'a>,
    }
    RowIdentityVarInfo { rowidvar: Pg<'a, Var> }
    SetOpPath { cmd: SetOpCmd::Type, strategy: SetOpStrategy::Type }
    SpecialJoinInfo {
        min_lefthand: Relids<'a>, min_righthand: Relids<'a>, syn_lefthand: Relids<'a>, syn_righthand: Relids<'a>,
        jointype: JoinType::Type,
    }
    SubqueryScanPath { subpath: Pg<'a, Path> }
}

// Plans.
fields! {
    SetOp { strategy: SetOpStrategy::Type }
    Agg { aggstrategy: AggStrategy::Type, groupingSets: List<'a, Node> }
    Append { appendplans: List<'a, Plan> }
    BitmapHeapScan { bitmapqualorig: List<'a, Node> }
    CteScan { ctePlanId: i32 }
    CustomScan {
        custom_plans: List<'a, Plan>, custom_exprs: List<'a, Node>, custom_private: List<'a, Node>,
        custom_scan_tlist: List<'a, TargetEntry>, methods: *const CustomScanMethods,
    }
    FunctionScan { functions: List<'a, Node> }
    HashJoin { hashclauses: List<'a, Node>, hashkeys: List<'a, Node> }
    IndexOnlyScan {
        indexid: Oid, indexqual: List<'a, Node>, recheckqual: List<'a, Node>, indextlist: List<'a, TargetEntry>,
        indexorderdir: ScanDirection::Type,
    }
    BitmapAnd { bitmapplans: List<'a, Plan> }
    BitmapOr { bitmapplans: List<'a, Plan> }
    BitmapIndexScan { indexid: Oid, indexqual: List<'a, Node> }
    Hash { hashkeys: List<'a, Node> }
    IndexScan { indexid: Oid, indexqual: List<'a, Node>, indexqualorig: List<'a, Node>, indexorderdir: ScanDirection::Type }
    Join { jointype: JoinType::Type, inner_unique: bool, joinqual: List<'a, Node> }
    Gather { single_copy: bool }
    Limit { limitOffset: Maybe<'a, Node>, limitCount: Maybe<'a, Node> }
    MergeAppend { mergeplans: List<'a, Plan> }
    MergeJoin { mergeclauses: List<'a, Node> }
    ModifyTable {
        operation: CmdType::Type, nominalRelation: Index, resultRelations: Vec<i32>,
        withCheckOptionLists: List<'a, Node>, returningLists: List<'a, Node>, onConflictSet: List<'a, Node>,
        onConflictWhere: Maybe<'a, Node>, mergeActionLists: List<'a, Node>,
    }
    NestLoop { nestParams: List<'a, NestLoopParam> }
    NestLoopParam { paramno: i32, paramval: Pg<'a, Var> }
    Plan {
        startup_cost: f64, total_cost: f64, parallel_aware: bool, plan_node_id: i32, targetlist: List<'a, TargetEntry>,
        qual: List<'a, Node>, lefttree: Maybe<'a, Plan>, righttree: Maybe<'a, Plan>, initPlan: List<'a, SubPlan>,
        plan_rows: f64, plan_width: i32, extParam: Relids<'a>, allParam: Relids<'a>,
    }
    PlannedStmt {
        commandType: CmdType::Type, planTree: Pg<'a, Plan>, rtable: List<'a, RangeTblEntry>, subplans: List<'a, Plan>,
        rowMarks: List<'a, PlanRowMark>, resultRelations: Vec<i32>, paramExecTypes: Vec<Oid>, parallelModeNeeded: bool, jitFlags: i32,
        rewindPlanIDs: Relids<'a>,
    }
    RecursiveUnion { wtParam: i32 }
    Result { resconstantqual: Maybe<'a, Node> }
    Scan { scanrelid: Index }
    SubqueryScan { subplan: Pg<'a, Plan> }
    ValuesScan { values_lists: List<'a, Node> }
}

// The executor.
fields! {
    AppendState { as_nplans: i32, as_whichplan: i32, as_begun: bool, as_nasyncplans: i32 }
    CustomScanState { custom_ps: List<'a, PlanState> }
    EPQState { epqParam: i32 }
    EState {
        es_snapshot: Maybe<'a, SnapshotData>,
        es_plannedstmt: Pg<'a, PlannedStmt>, es_query_cxt: MemoryContext, es_epq_active: Maybe<'a, EPQState>,
        es_query_dsa: *mut dsa_area, es_top_eflags: i32, es_processed: u64, es_subplanstates: List<'a, PlanState>,
    }
    ExplainState { analyze: bool, format: ExplainFormat::Type, deparse_cxt: List<'a, Node> }
    ExprContext {
        ecxt_scantuple: Pg<'a, TupleTableSlot>, ecxt_per_tuple_memory: MemoryContext,
    }
    Instrumentation { running: bool, tuplecount: f64, ntuples: f64, nloops: f64, ntuples2: f64, nfiltered1: f64, nfiltered2: f64 }
    ParallelContext { nworkers: i32, nworkers_launched: i32, seg: *mut dsm_segment }
    PlanState {
        plan: Pg<'a, Plan>, state: Pg<'a, EState>, instrument: Maybe<'a, Instrumentation>, qual: Maybe<'a, ExprState>,
        lefttree: Maybe<'a, PlanState>, ps_ResultTupleSlot: Pg<'a, TupleTableSlot>, ps_ExprContext: Pg<'a, ExprContext>,
        ps_ProjInfo: Maybe<'a, ProjectionInfo>, righttree: Maybe<'a, PlanState>, ps_ResultTupleDesc: Pg<'a, TupleDescData>,
    }
    QueryDesc { plannedstmt: Pg<'a, PlannedStmt>, estate: Pg<'a, EState>, totaltime: Maybe<'a, Instrumentation> }
    ScanState { ss_currentRelation: Pg<'a, RelationData>, ss_ScanTupleSlot: Pg<'a, TupleTableSlot> }
    SnapshotData { snapshot_type: SnapshotType::Type }
    SubqueryScanState { subplan: Pg<'a, PlanState> }
    TupleTableSlot { tts_flags: u16, tts_nvalid: AttrNumber, tts_tupleDescriptor: Pg<'a, TupleDescData> }
}

// Catalogs.
fields! {
    FormData_pg_attribute {
        atttypid: Oid, atttypmod: i32, attlen: i16, attbyval: bool, attalign: c_char, attisdropped: bool,
        attcollation: Oid,
    }
    FormData_pg_class { relam: Oid, relkind: c_char, relpages: i32, reltuples: f32, reltoastrelid: Oid, relhassubclass: bool }
    RelationData {
        rd_id: Oid, rd_rel: Pg<'a, FormData_pg_class>, rd_att: Pg<'a, TupleDescData>, rd_tableam: *const TableAmRoutine,
    }
    TupleDescData { natts: i32 }
}

impl<'a> Pg<'a, Node> {
    /// Looks through casts that change only the type's name, as `varchar` to `text` does.
    pub fn without_relabel(self) -> Self {
        std::iter::successors(Some(self), |expr| Some(expr.cast::<RelabelType>()?.arg())).last().unwrap_or(self)
    }

    pub fn as_plan(self) -> Maybe<'a, Plan> {
        let is_plan = (NodeTag::T_Result as u32..=NodeTag::T_Limit as u32).contains(&(self.tag() as u32));
        // SAFETY: the tags of the plan nodes are a range, in which only one is something else.
        (is_plan && self.tag() != NodeTag::T_NestLoopParam).then(|| unsafe { self.view() })
    }

    pub fn result_type(self) -> Oid {
        sys::exprType(self)
    }
}

impl<'a> Pg<'a, SubLink> {
    pub fn subquery(self) -> Pg<'a, Query> {
        self.subselect().to()
    }
}

impl<'a> Pg<'a, RangeTblEntry> {
    /// Empty unless the entry is VALUES. Citus keeps integers in this field of a table's entry.
    pub fn values_lists(self) -> List<'a, Node> {
        // SAFETY: an entry of this kind has a list of lists of expressions.
        if self.rtekind() == RTEKind::RTE_VALUES { unsafe { List::new((*self.raw()).values_lists) } } else { List::NIL }
    }
}

impl<'a> Pg<'a, Query> {
    /// As pg_stat_statements shows it. Zero unless `compute_query_id` is in effect.
    pub fn id(self) -> i64 {
        // SAFETY: the query is well-formed. The field's type differs between versions.
        i64::from_ne_bytes(unsafe { (*self.raw()).queryId }.to_ne_bytes())
    }

    /// FROM and WHERE. Only a utility statement has none.
    pub fn from(self) -> Pg<'a, FromExpr> {
        self.jointree().expect("a query that can be planned")
    }
}

impl<'a> Pg<'a, PlannerInfo> {
    /// This query level, and those around it.
    pub fn levels(self) -> impl Iterator<Item = Self> + Clone {
        std::iter::successors(Some(self), |level| level.parent_root())
    }

    /// The relation of a stage after the joins. Only a set operation's has members.
    pub fn upper_relation(self, stage: UpperRelationKind::Type, members: &[i32]) -> Pg<'a, RelOptInfo> {
        assert!(stage <= UpperRelationKind::UPPERREL_FINAL);
        // SAFETY: the set is new, and a relation that is not there yet is made.
        unsafe {
            let members = members.iter().fold(Relids::EMPTY, |set, &member| sys::bms_add_member(set, member));
            sys::fetch_upper_rel(self, stage, members)
        }
    }

    /// The base relation with this range table index. An outer join has an index, but no relation.
    pub fn base_relation(self, index: i32) -> Maybe<'a, RelOptInfo> {
        // SAFETY: the array has this size.
        unsafe {
            let root = self.raw();
            (0..(*root).simple_rel_array_size)
                .contains(&index)
                .then(|| Pg::maybe(*(*root).simple_rel_array.add(index as usize)))?
        }
    }
}

impl<'a> Pg<'a, PlannedStmt> {
    pub fn top_slot(self) -> Slot<'a> {
        slot!(self, planTree)
    }

    /// As for a query.
    pub fn id(self) -> i64 {
        // SAFETY: the statement is well-formed. The field's type differs between versions.
        i64::from_ne_bytes(unsafe { (*self.raw()).queryId }.to_ne_bytes())
    }
}

impl<'a> Pg<'a, Plan> {
    pub fn as_scan(self) -> Maybe<'a, Scan> {
        let is_scan = (NodeTag::T_SeqScan as u32..=NodeTag::T_CustomScan as u32).contains(&(self.tag() as u32));
        // SAFETY: the tags of the nodes that start with a `Scan` are a range.
        is_scan.then(|| unsafe { self.view() })
    }
}

impl Pg<'_, Agg> {
    /// The child's column, the equality and the collation, if it groups by just one.
    pub fn only_key(self) -> Option<(AttrNumber, Oid, Oid)> {
        // SAFETY: the arrays have `numCols` entries.
        unsafe {
            let Agg { numCols, grpColIdx, grpOperators, grpCollations, .. } = *self.raw();
            (numCols == 1 && self.groupingSets().is_empty()).then(|| (*grpColIdx, *grpOperators, *grpCollations))
        }
    }
}

impl Pg<'_, Unique> {
    /// As for an aggregate.
    pub fn only_key(self) -> Option<(AttrNumber, Oid, Oid)> {
        // SAFETY: the arrays have `numCols` entries.
        unsafe {
            let Unique { numCols, uniqColIdx, uniqOperators, uniqCollations, .. } = *self.raw();
            (numCols == 1).then(|| (*uniqColIdx, *uniqOperators, *uniqCollations))
        }
    }
}

impl<'a> Pg<'a, CustomScan> {
    pub fn provider(self) -> &'a CStr {
        // SAFETY: a provider's methods and name are never freed.
        unsafe { CStr::from_ptr((*self.methods()).CustomName) }
    }
}

impl<'a> Pg<'a, AppendState> {
    pub fn children(self) -> impl Iterator<Item = Pg<'a, PlanState>> {
        // SAFETY: the array has this many entries.
        (0..self.as_nplans() as usize).map(move |index| unsafe { Pg::new(*(*self.raw()).appendplans.add(index)) })
    }
}

impl<'a> Pg<'a, CustomScanState> {
    pub fn children(self) -> impl Iterator<Item = Pg<'a, PlanState>> {
        self.lefttree().into_iter().chain(self.righttree()).chain(self.custom_ps().iter())
    }
}

impl<'a> Pg<'a, Path> {
    pub fn as_join(self) -> Maybe<'a, JoinPath> {
        // SAFETY: these three start with a `JoinPath`.
        matches!(self.tag(), NodeTag::T_NestPath | NodeTag::T_MergePath | NodeTag::T_HashPath)
            .then(|| unsafe { self.view() })
    }
}

impl Pg<'_, JoinPathExtraData> {
    /// The planner fills these in only for joins that stop at a row's first match.
    pub fn semifactors(self, called_as: JoinType::Type) -> Option<SemiAntiJoinFactors> {
        let are_set = matches!(called_as, JoinType::JOIN_SEMI | JoinType::JOIN_ANTI) || self.inner_unique();
        // SAFETY: this is the condition in `add_paths_to_joinrel`.
        are_set.then(|| unsafe { (*self.raw()).semifactors })
    }
}

impl Pg<'_, EState> {
    /// Whether the client's parameter is in an array, and has the type that the plan expects.
    pub fn has_plain_param(self, param: Pg<Param>) -> bool {
        // SAFETY: without a hook, the list has `numParams` entries.
        unsafe {
            let (list, id) = ((*self.raw()).es_param_list_info, param.paramid());
            !list.is_null()
                && (*list).paramFetch.is_none()
                && (1..=(*list).numParams).contains(&id)
                && (*(*list).params.as_ptr().add(id as usize - 1)).ptype == (*param.raw()).paramtype
        }
    }

    /// Gives one of the executor's parameters a value that is not NULL, so that its InitPlan does not run.
    ///
    /// # Safety
    /// The parameter must be one of the plan, and the value be of its type and last as long as it is read.
    pub unsafe fn set_param(self, id: i32, value: Datum) {
        // SAFETY: the caller vouches for it.
        unsafe {
            *(*self.raw()).es_param_exec_vals.add(id as usize) = ParamExecData { value, ..ParamExecData::default() };
        }
    }

    /// A parameter's value, and whether that is NULL. `None` if its InitPlan has yet to run.
    ///
    /// # Safety
    /// The executor's parameter must be one of the plan, and the client's one for which `has_plain_param` holds.
    pub unsafe fn ready_param(self, is_internal: bool, id: usize) -> Option<(Datum, bool)> {
        // SAFETY: the caller vouches for it.
        unsafe {
            if is_internal {
                let param = *(*self.raw()).es_param_exec_vals.add(id);
                return param.execPlan.is_null().then_some((param.value, param.isnull));
            }
            let param = *(*(*self.raw()).es_param_list_info).params.as_ptr().add(id - 1);
            Some((param.value, param.isnull))
        }
    }
}

impl Pg<'_, PlanState> {
    /// The parameters that have changed since the node's last scan. The server frees the set at a rescan.
    pub fn changed_params(self) -> Vec<i32> {
        // SAFETY: the set is not kept.
        unsafe { Relids::from_raw((*self.raw()).chgParam) }.members()
    }

    pub fn has_changed(self, param: i32) -> bool {
        // SAFETY: the set is not kept.
        unsafe { Relids::from_raw((*self.raw()).chgParam) }.contains(param)
    }

    /// Whether `ExecProcNode` would rescan the node first.
    #[inline]
    pub fn awaits_rescan(self) -> bool {
        // SAFETY: the structure is well-formed.
        unsafe { !(*self.raw()).chgParam.is_null() }
    }
}

/// Reads a table's or an index's description. The lock is kept to the end of the transaction.
pub fn with_relation<T>(relation: Oid, lock: LOCKMODE, read: impl for<'a> FnOnce(Pg<'a, RelationData>) -> T) -> T {
    // SAFETY: the relation stays open while it is read. After an error, the resource owner closes it.
    unsafe {
        let open = sys::relation_open(relation, lock);
        let result = read(Pg::new(open));
        sys::relation_close(open, NoLock as i32);
        result
    }
}
