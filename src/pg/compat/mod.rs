//! Every difference between PostgreSQL 15, 16, 17 and 18.

#[cfg(any(feature = "pg17", feature = "pg18"))]
pub mod pager;

/// Before 17 the heap cannot list the visible tuples of a page that it has not read itself.
#[cfg(any(feature = "pg15", feature = "pg16"))]
pub mod pager {
    use pgrx::pg_sys::{Buffer, HeapScanDescData};

    /// # Safety
    /// It does nothing.
    pub unsafe fn turn(
        _: crate::pg::error::Guard,
        _: *mut HeapScanDescData,
        _: Option<Buffer>,
        _: impl FnMut(),
    ) -> bool {
        false
    }

    /// # Safety
    /// It is for a scan that `turn` has turned, and there is none.
    pub unsafe fn coming_blocks(_: *mut HeapScanDescData) -> [pgrx::pg_sys::BlockNumber; 2] {
        unreachable!("there is no pager")
    }
}

use std::collections::{HashMap, HashSet};
use std::ffi::{c_int, c_void};

use pgrx::pg_sys::{self, Bitmapset, JoinType, Node, Path};

use super::error::guard;
use super::sys::guarded;
use super::{Handle, List, Pg, Relids};

/// Whether the planner calls this join with the sides of the query exchanged.
pub fn is_reversed(join_type: JoinType::Type) -> bool {
    match join_type {
        JoinType::JOIN_RIGHT | JoinType::JOIN_UNIQUE_OUTER => true,
        #[cfg(not(feature = "pg15"))]
        JoinType::JOIN_RIGHT_ANTI => true,
        #[cfg(feature = "pg18")]
        JoinType::JOIN_RIGHT_SEMI => true,
        _ => false,
    }
}

pub fn is_right_anti(_join_type: JoinType::Type) -> bool {
    #[cfg(not(feature = "pg15"))]
    return _join_type == JoinType::JOIN_RIGHT_ANTI;
    #[cfg(feature = "pg15")]
    false
}

/// Where a Var or a PlaceHolderVar lists the outer joins that can make it NULL. 15 does not track them.
pub fn nulling_rels(_node: Pg<Node>) -> Option<*mut *mut Bitmapset> {
    #[cfg(not(feature = "pg15"))]
    // SAFETY: this only computes the addresses of fields.
    unsafe {
        if let Some(var) = _node.cast::<pg_sys::Var>() {
            return Some(&raw mut (*var.raw()).varnullingrels);
        }
        if let Some(placeholder) = _node.cast::<pg_sys::PlaceHolderVar>() {
            return Some(&raw mut (*placeholder.raw()).phnullingrels);
        }
    }
    None
}

/// Lets the planner put conditions with no columns above the node. Before 17 it offers no such join.
pub fn set_restrictions<'a>(_path: Pg<'a, pg_sys::CustomPath>, _restrictions: List<'a, pg_sys::RestrictInfo>) {
    #[cfg(any(feature = "pg17", feature = "pg18"))]
    // SAFETY: the list has the field's type.
    unsafe {
        set!(_path, custom_restrictinfo: _restrictions.raw());
    }
}

/// Whether the planner makes a semi join of `x IN (subquery)` when the subquery is correlated.
pub const PULLS_UP_CORRELATED_IN: bool = cfg!(any(feature = "pg17", feature = "pg18"));

/// What EXPLAIN calls the InitPlan with this number, which sets this parameter.
pub fn init_plan_name(number: i32, param: i32) -> String {
    match cfg!(any(feature = "pg15", feature = "pg16")) {
        true => format!("InitPlan {number} (returns ${param})"),
        false => format!("InitPlan {number}"),
    }
}

/// From 18 on, a compiled projection must not be given a place for a result.
pub const PROJECTION_HAS_RESULT: bool = !cfg!(feature = "pg18");

pub const GATES_CUSTOM_JOINS: bool = cfg!(any(feature = "pg17", feature = "pg18"));

/// How many nodes of the path an `enable_*` setting has turned off. Before 18 that is part of the cost.
pub fn disabled_nodes(_path: Pg<Path>) -> c_int {
    #[cfg(feature = "pg18")]
    // SAFETY: the path is well-formed.
    return unsafe { (*_path.raw()).disabled_nodes };
    #[cfg(not(feature = "pg18"))]
    0
}

pub fn set_disabled_nodes(_path: Pg<Path>, _count: c_int) {
    #[cfg(feature = "pg18")]
    // SAFETY: any count is harmless.
    unsafe {
        set!(_path, disabled_nodes: _count);
    }
}

/// Makes a path a last resort, as the `enable_*` settings do.
pub fn disable(path: Pg<Path>) {
    #[cfg(feature = "pg18")]
    set_disabled_nodes(path, disabled_nodes(path) + 1);
    #[cfg(not(feature = "pg18"))]
    // SAFETY: any cost is harmless.
    unsafe {
        let cost = pg_sys::disable_cost;
        set!(path, startup_cost: path.startup_cost() + cost, total_cost: path.total_cost() + cost);
    }
}

pub fn inputs_of_set_operation(path: Pg<pg_sys::SetOpPath>) -> Vec<Pg<Path>> {
    // SAFETY: the path is well-formed.
    unsafe {
        #[cfg(feature = "pg18")]
        return vec![Pg::new((*path.raw()).leftpath), Pg::new((*path.raw()).rightpath)];
        #[cfg(not(feature = "pg18"))]
        vec![Pg::new((*path.raw()).subpath)]
    }
}

/// Raises the error that the executor would if the user may not use the statement's tables.
pub fn check_table_privileges(statement: Pg<pg_sys::PlannedStmt>) {
    // SAFETY: the statement is well-formed.
    unsafe {
        #[cfg(feature = "pg15")]
        ExecCheckRTPerms(statement.rtable().raw(), true);
        #[cfg(not(feature = "pg15"))]
        ExecCheckPermissions(statement.rtable().raw(), (*statement.raw()).permInfos, true);
    }
}

pub fn may_execute(role: pg_sys::Oid, function: pg_sys::Oid) -> bool {
    let right = pg_sys::ACL_EXECUTE as pg_sys::AclMode;
    // SAFETY: this only reads the catalogs.
    let result = unsafe {
        #[cfg(feature = "pg15")]
        let result = pg_proc_aclcheck(function, role, right);
        #[cfg(not(feature = "pg15"))]
        let result = object_aclcheck(pg_sys::ProcedureRelationId, function, role, right);
        result
    };
    result == pg_sys::AclResult::ACLCHECK_OK
}

/// Whether the node is `merge_action()`, which came with 17, or a use of OLD or NEW in RETURNING, which came with 18.
pub fn reads_write_state(_node: Pg<Node>) -> bool {
    #[cfg(feature = "pg17")]
    return _node.tag() == pg_sys::NodeTag::T_MergeSupportFunc;
    #[cfg(feature = "pg18")]
    return matches!(_node.tag(), pg_sys::NodeTag::T_MergeSupportFunc | pg_sys::NodeTag::T_ReturningExpr);
    #[cfg(any(feature = "pg15", feature = "pg16"))]
    false
}

#[cfg(feature = "pg15")]
type CheckEntry = pg_sys::RangeTblEntry;
#[cfg(not(feature = "pg15"))]
type CheckEntry = pg_sys::RTEPermissionInfo;

/// The table, role, rights and columns of a check of privileges.
type Check = ([u32; 2], pg_sys::AclMode, Vec<i32>);

/// Those that the executor will make.
fn checks_of(statement: Pg<pg_sys::PlannedStmt>) -> impl Iterator<Item = (Pg<CheckEntry>, Check)> {
    // SAFETY: the statement is well-formed.
    unsafe {
        #[cfg(feature = "pg15")]
        let entries = statement.rtable();
        #[cfg(not(feature = "pg15"))]
        let entries = List::<CheckEntry>::new((*statement.raw()).permInfos);
        entries.iter().filter(|&entry| (*entry.raw()).requiredPerms != 0).map(|entry| {
            let check = &*entry.raw();
            let columns = Relids::from_raw(check.selectedCols).members();
            (entry, ([check.relid, check.checkAsUser].map(u32::from), check.requiredPerms, columns))
        })
    }
}

pub fn privilege_checks(statement: Pg<pg_sys::PlannedStmt>) -> HashSet<Check> {
    checks_of(statement).map(|(_, check)| check).collect()
}

/// Leaves the statement no more copies of each check for SELECT than the model has. An audit logs every one.
pub fn drop_repeated_checks(statement: Pg<pg_sys::PlannedStmt>, model: Pg<pg_sys::PlannedStmt>) {
    let mut left = HashMap::<Check, isize>::new();
    checks_of(model).for_each(|(_, check)| *left.entry(check).or_default() += 1);
    let is_read = |(_, (_, rights, _)): &(_, Check)| *rights == pg_sys::ACL_SELECT as pg_sys::AclMode;
    let mut is_surplus = |check| left.get_mut(&check).is_some_and(|count| std::mem::replace(count, *count - 1) <= 0);
    let surplus = Vec::from_iter(
        checks_of(statement).filter(is_read).filter_map(|(entry, check)| is_surplus(check).then_some(entry)),
    );
    // SAFETY: an equal check stays, and the executor needs no other of a table that it only reads.
    unsafe {
        #[cfg(feature = "pg15")]
        surplus.into_iter().for_each(|entry| set!(entry, requiredPerms: 0));
        #[cfg(not(feature = "pg15"))]
        if !surplus.is_empty() {
            let (all, mut kept) = (List::<CheckEntry>::new((*statement.raw()).permInfos), List::NIL);
            for table in statement.rtable().iter() {
                let own = all.numbered((*table.raw()).perminfoindex).filter(|entry| !surplus.contains(entry));
                kept = own.map_or(kept, |entry| kept.append(entry));
                set!(table, perminfoindex: own.map_or(0, |_| kept.len() as pg_sys::Index));
            }
            set!(statement, permInfos: kept.raw());
        }
    }
}

/// Gives the statement the tables of another, to be locked and checked, and all else that the other depends on.
pub fn adopt_tables<'a>(statement: Pg<'a, pg_sys::PlannedStmt>, other: Pg<'a, pg_sys::PlannedStmt>) {
    // SAFETY: the lists only grow, and each entry keeps its own check.
    unsafe {
        let (own, theirs) = (statement.raw(), *other.raw());
        for table in other.rtable().iter().filter(|table| table.relid() != pg_sys::InvalidOid).map(Pg::deep_copy) {
            #[cfg(not(feature = "pg15"))]
            if let Some(check) = List::<CheckEntry>::new(theirs.permInfos).numbered((*table.raw()).perminfoindex) {
                let checks = List::new((*own).permInfos).append(check);
                (*own).permInfos = checks.raw();
                set!(table, perminfoindex: checks.len() as pg_sys::Index);
            }
            (*own).rtable = statement.rtable().append(table).raw();
        }
        (*own).relationOids = super::sys::list_concat((*own).relationOids, theirs.relationOids);
        (*own).invalItems = super::sys::list_concat((*own).invalItems, theirs.invalItems);
        (*own).dependsOnRole |= theirs.dependsOnRole;
    }
    drop_repeated_checks(statement, other);
}

/// # Safety
/// The query must have been started, and its snapshot be the active one.
pub unsafe fn run_to_end(query: Pg<pg_sys::QueryDesc>) {
    let direction = pg_sys::ScanDirection::ForwardScanDirection;
    // SAFETY: the caller vouches for it.
    unsafe {
        #[cfg(feature = "pg18")]
        ExecutorRun(query.raw(), direction, 0);
        #[cfg(not(feature = "pg18"))]
        ExecutorRun(query.raw(), direction, 0, true);
    }
}

/// No less than `USER_TIMEOUT`, which asks `RegisterTimeout` for any free number.
pub const ANY_TIMEOUT: c_int = 16;

/// For a subquery that takes over entries of the query's range table. From 16 on, those refer to a list of their level.
pub fn copy_privilege_checks<'a>(_query: Pg<'a, pg_sys::Query>, _subquery: Pg<'a, pg_sys::Query>) {
    #[cfg(not(feature = "pg15"))]
    // SAFETY: a check that no entry refers to is never made.
    unsafe {
        set!(_subquery, rteperminfos: List::<Node>::new((*_query.raw()).rteperminfos).deep_copy().raw());
    }
}

/// The table must be locked. Virtual generated columns came with 18.
pub fn has_virtual_columns(_table: pg_sys::Oid) -> bool {
    #[cfg(feature = "pg18")]
    // SAFETY: the descriptor is well-formed.
    return super::with_relation(_table, pg_sys::NoLock as i32, |relation| unsafe {
        (*relation.rd_att().raw()).constr.as_ref().is_some_and(|constraints| constraints.has_generated_virtual)
    });
    #[cfg(not(feature = "pg18"))]
    false
}

/// The columns of a row type, dropped ones included.
pub fn attributes(descriptor: Pg<pg_sys::TupleDescData>) -> impl Iterator<Item = Pg<pg_sys::FormData_pg_attribute>> {
    let count = descriptor.natts() as usize;
    // SAFETY: the array follows the descriptor. From 18 on an array of compact forms comes between.
    unsafe {
        #[cfg(feature = "pg18")]
        let first = (&raw mut (*descriptor.raw()).compact_attrs).cast::<pg_sys::CompactAttribute>().add(count);
        #[cfg(not(feature = "pg18"))]
        let first = &raw mut (*descriptor.raw()).attrs;
        (0..count).map(move |index| Pg::new(first.cast::<pg_sys::FormData_pg_attribute>().add(index)))
    }
}

/// The keys that the planner groups by. From 16 on, it leaves those that it finds redundant in the query.
pub fn group_clauses(root: Pg<pg_sys::PlannerInfo>) -> List<pg_sys::SortGroupClause> {
    #[cfg(feature = "pg15")]
    return root.parse().groupClause();
    #[cfg(not(feature = "pg15"))]
    // SAFETY: the list has this type.
    unsafe {
        List::new((*root.raw()).processed_groupClause)
    }
}

/// A key without the marks by which, from 18 on, an output says that a grouping set can make it NULL.
pub fn before_grouping_sets<'a>(_root: Pg<'a, pg_sys::PlannerInfo>, key: Pg<'a, Node>) -> Pg<'a, Node> {
    #[cfg(feature = "pg18")]
    if !_root.parse().groupingSets().is_empty() {
        // SAFETY: the trees are well-formed, and the result is a copy.
        unsafe {
            let step = super::sys::bms_add_member(Relids::EMPTY, (*_root.raw()).group_rtindex);
            return Pg::new(remove_nulling_relids(key.raw(), Handle::raw(step), std::ptr::null()));
        }
    }
    key
}

/// From 18 on, a grouped query's outputs only refer to its keys, which are in this list.
pub fn grouping_keys(_query: Pg<pg_sys::Query>) -> List<Node> {
    #[cfg(feature = "pg18")]
    if let Some(entry) = grouping_entry(_query) {
        // SAFETY: the entry is of the kind that has this list.
        return unsafe { List::new((*entry.raw()).groupexprs) };
    }
    List::NIL
}

#[cfg(feature = "pg18")]
fn grouping_entry(query: Pg<pg_sys::Query>) -> Option<Pg<pg_sys::RangeTblEntry>> {
    query.rtable().iter().find(|entry| entry.rtekind() == pg_sys::RTEKind::RTE_GROUP)
}

/// One of the query's outputs, with its grouping keys in place of references to them.
pub fn ungrouped<'a>(
    _query: Pg<'a, pg_sys::Query>,
    output: Pg<'a, pg_sys::TargetEntry>,
) -> Pg<'a, pg_sys::TargetEntry> {
    #[cfg(feature = "pg18")]
    // SAFETY: the query is well-formed, and the result is a copy.
    unsafe {
        if (*_query.raw()).hasGroupRTE {
            return Pg::new(flatten_group_exprs(std::ptr::null_mut(), _query.raw(), output.node().raw())).to();
        }
    }
    output
}

/// Removes GROUP BY.
///
/// # Safety
/// The query must have no aggregates, grouping sets or HAVING.
pub unsafe fn ungroup(query: Pg<pg_sys::Query>) {
    let outputs: List<_> = query.targetList().iter().map(|output| ungrouped(query, output)).collect();
    // SAFETY: nothing refers to the groups any more.
    unsafe {
        set!(query, targetList: outputs.raw(), groupClause: std::ptr::null_mut(), groupDistinct: false);
        #[cfg(feature = "pg18")]
        if let Some(entry) = grouping_entry(query) {
            // Later entries must keep their numbers.
            set!(entry, rtekind: pg_sys::RTEKind::RTE_RESULT, groupexprs: std::ptr::null_mut());
            set!(query, hasGroupRTE: false);
        }
    }
}

/// Adds to the table's `seq_tup_read`.
pub fn count_tuples_returned(table: Pg<pg_sys::RelationData>, count: i64) {
    // SAFETY: any count is harmless.
    if let Some(status) = unsafe { (*table.raw()).pgstat_info.as_mut() } {
        #[cfg(feature = "pg15")]
        let total = &mut status.t_counts.t_tuples_returned;
        #[cfg(not(feature = "pg15"))]
        let total = &mut status.counts.tuples_returned;
        *total += count;
    }
}

pub fn add_time(total: &mut pg_sys::instr_time, time: std::time::Duration) {
    #[cfg(feature = "pg15")]
    {
        let sum = std::time::Duration::new(total.tv_sec as u64, total.tv_nsec as u32) + time;
        (total.tv_sec, total.tv_nsec) = (sum.as_secs() as _, sum.subsec_nanos().into());
    }
    #[cfg(not(feature = "pg15"))]
    {
        total.ticks += time.as_nanos() as i64;
    }
}

/// Returns the bytes written, or -1 with `errno` set.
///
/// # Safety
/// The file must be open.
pub unsafe fn write_file(file: pg_sys::File, data: &[u8], offset: u64, wait_event: u32) -> isize {
    // SAFETY: the call reads no more than the slice.
    unsafe {
        #[cfg(any(feature = "pg15", feature = "pg16"))]
        return FileWrite(file, data.as_ptr() as _, data.len() as _, offset as _, wait_event) as isize;
        #[cfg(any(feature = "pg17", feature = "pg18"))]
        FileWriteV(
            file,
            &pg_sys::iovec { iov_base: data.as_ptr() as _, iov_len: data.len() },
            1,
            offset as _,
            wait_event,
        )
    }
}

/// Returns the bytes read, or -1 with `errno` set.
///
/// # Safety
/// The file must be open.
pub unsafe fn read_file(file: pg_sys::File, data: &mut [u8], offset: u64, wait_event: u32) -> isize {
    // SAFETY: the call writes no more than the slice.
    unsafe {
        #[cfg(any(feature = "pg15", feature = "pg16"))]
        return FileRead(file, data.as_mut_ptr().cast(), data.len() as _, offset as _, wait_event) as isize;
        #[cfg(any(feature = "pg17", feature = "pg18"))]
        FileReadV(
            file,
            &pg_sys::iovec { iov_base: data.as_mut_ptr().cast(), iov_len: data.len() },
            1,
            offset as _,
            wait_event,
        )
    }
}

type Walker = unsafe extern "C-unwind" fn(*mut Node, *mut c_void) -> bool;
type Mutator = unsafe extern "C-unwind" fn(*mut Node, *mut c_void) -> *mut Node;

// From 16 on the walkers are macros around functions with other names.
unsafe extern "C-unwind" {
    #[cfg_attr(not(feature = "pg15"), link_name = "query_tree_walker_impl")]
    fn query_tree_walker(query: *mut pg_sys::Query, walker: Walker, context: *mut c_void, flags: c_int) -> bool;
    #[cfg_attr(not(feature = "pg15"), link_name = "expression_tree_walker_impl")]
    fn expression_tree_walker(node: *mut Node, walker: Walker, context: *mut c_void) -> bool;
    #[cfg_attr(not(feature = "pg15"), link_name = "expression_tree_mutator_impl")]
    fn expression_tree_mutator(node: *mut Node, mutator: Mutator, context: *mut c_void) -> *mut Node;
}

/// Calls `walker` for each direct child of a query or an expression.
///
/// # Safety
/// The context must be what `walker` expects.
pub unsafe fn walk_children(node: Pg<Node>, walker: Walker, context: *mut c_void) {
    // SAFETY: each function gets the kind of node that it is for.
    guard(|_| unsafe {
        match node.cast::<pg_sys::Query>() {
            Some(query) => query_tree_walker(query.raw(), walker, context, 0),
            None => expression_tree_walker(node.raw(), walker, context),
        }
    });
}

/// A copy of an expression node, with what `mutator` returns for each direct child.
///
/// # Safety
/// The context must be what `mutator` expects.
pub unsafe fn mutate_children(node: Pg<Node>, mutator: Mutator, context: *mut c_void) -> Pg<Node> {
    // SAFETY: the caller vouches for it.
    guard(|_| unsafe { Pg::new(expression_tree_mutator(node.raw(), mutator, context)) })
}

guarded! {
    #[cfg(feature = "pg15")]
    fn pg_proc_aclcheck(function: pg_sys::Oid, role: pg_sys::Oid, right: pg_sys::AclMode) -> pg_sys::AclResult::Type;
    #[cfg(not(feature = "pg15"))]
    fn object_aclcheck(class: pg_sys::Oid, object: pg_sys::Oid, role: pg_sys::Oid, right: pg_sys::AclMode) -> pg_sys::AclResult::Type;
    #[cfg(feature = "pg15")]
    fn ExecCheckRTPerms(tables: *mut pg_sys::List, reports: bool) -> bool;
    #[cfg(not(feature = "pg15"))]
    fn ExecCheckPermissions(tables: *mut pg_sys::List, checks: *mut pg_sys::List, reports: bool) -> bool;
    #[cfg(feature = "pg18")]
    fn ExecutorRun(query: *mut pg_sys::QueryDesc, direction: pg_sys::ScanDirection::Type, count: u64);
    #[cfg(not(feature = "pg18"))]
    fn ExecutorRun(query: *mut pg_sys::QueryDesc, direction: pg_sys::ScanDirection::Type, count: u64, is_once: bool);
    #[cfg(feature = "pg18")]
    fn remove_nulling_relids(node: *mut Node, removed: *const Bitmapset, except: *const Bitmapset) -> *mut Node;
    #[cfg(feature = "pg18")]
    fn flatten_group_exprs(root: *mut pg_sys::PlannerInfo, query: *mut pg_sys::Query, node: *mut Node) -> *mut Node;
    #[cfg(feature = "pg15")]
    fn FileWrite(file: pg_sys::File, data: *mut std::ffi::c_char, len: c_int, offset: pg_sys::off_t, event: u32) -> c_int;
    #[cfg(feature = "pg15")]
    fn FileRead(file: pg_sys::File, data: *mut std::ffi::c_char, len: c_int, offset: pg_sys::off_t, event: u32) -> c_int;
    #[cfg(feature = "pg16")]
    fn FileWrite(file: pg_sys::File, data: *const c_void, len: usize, offset: pg_sys::off_t, event: u32) -> c_int;
    #[cfg(feature = "pg16")]
    fn FileRead(file: pg_sys::File, data: *mut c_void, len: usize, offset: pg_sys::off_t, event: u32) -> c_int;
    #[cfg(any(feature = "pg17", feature = "pg18"))]
    fn FileWriteV(file: pg_sys::File, parts: *const pg_sys::iovec, count: c_int, offset: pg_sys::off_t, event: u32) -> isize;
    #[cfg(any(feature = "pg17", feature = "pg18"))]
    fn FileReadV(file: pg_sys::File, parts: *const pg_sys::iovec, count: c_int, offset: pg_sys::off_t, event: u32) -> isize;
}
