//! Every difference between PostgreSQL 15, 16, 17 and 18.

use std::collections::BTreeSet;
use std::ffi::{c_int, c_void};

use pgrx::pg_sys::{self, Bitmapset, JoinType, List, Node, Path};

use super::error::guard;
use super::node::{Pg, items, members};
use super::sys::guarded;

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

/// The outer joins that can make a Var or a PlaceHolderVar NULL. 15 does not track them.
pub fn nulling_rels(_node: Pg<Node>) -> Option<Pg<*mut Bitmapset>> {
    #[cfg(not(feature = "pg15"))]
    {
        if let Some(mut var) = _node.cast::<pg_sys::Var>() {
            return Some(Pg::of(&raw mut var.varnullingrels));
        }
        if let Some(mut placeholder) = _node.cast::<pg_sys::PlaceHolderVar>() {
            return Some(Pg::of(&raw mut placeholder.phnullingrels));
        }
    }
    None
}

/// Lets the planner put conditions with no columns above the node. Before 17 it offers no such join.
pub fn set_restrictions(mut _path: Pg<pg_sys::CustomPath>, _restrictions: *mut List) {
    #[cfg(any(feature = "pg17", feature = "pg18"))]
    {
        _path.custom_restrictinfo = _restrictions;
    }
}

/// Whether the planner makes a semi join of `x IN (subquery)` when the subquery is correlated.
pub const PULLS_UP_CORRELATED_IN: bool = cfg!(any(feature = "pg17", feature = "pg18"));

/// From 18 on, a compiled projection must not be given a place for a result.
pub const PROJECTION_HAS_RESULT: bool = !cfg!(feature = "pg18");

pub const GATES_CUSTOM_JOINS: bool = cfg!(any(feature = "pg17", feature = "pg18"));

/// How many nodes of the path an `enable_*` setting has turned off. Before 18 that is part of the cost.
pub fn disabled_nodes(_path: Pg<Path>) -> c_int {
    #[cfg(feature = "pg18")]
    return _path.disabled_nodes;
    #[cfg(not(feature = "pg18"))]
    0
}

pub fn inherit_disabled_nodes(mut _path: Pg<Path>, _count: c_int) {
    #[cfg(feature = "pg18")]
    {
        _path.disabled_nodes = _count;
    }
}

/// Makes a path a last resort, as the `enable_*` settings do.
pub fn disable(mut path: Pg<Path>) {
    #[cfg(feature = "pg18")]
    {
        path.disabled_nodes += 1;
    }
    #[cfg(not(feature = "pg18"))]
    {
        // SAFETY: backends have one thread.
        let cost = unsafe { pg_sys::disable_cost };
        path.startup_cost += cost;
        path.total_cost += cost;
    }
}

pub fn inputs_of_set_operation(path: Pg<pg_sys::SetOpPath>) -> Vec<*mut Path> {
    #[cfg(feature = "pg18")]
    return vec![path.leftpath, path.rightpath];
    #[cfg(not(feature = "pg18"))]
    vec![path.subpath]
}

/// Raises the error that the executor would if the user may not use the statement's tables.
pub fn check_table_privileges(statement: Pg<pg_sys::PlannedStmt>) {
    // SAFETY: the statement is complete.
    unsafe {
        #[cfg(feature = "pg15")]
        ExecCheckRTPerms(statement.rtable, true);
        #[cfg(not(feature = "pg15"))]
        ExecCheckPermissions(statement.rtable, statement.permInfos, true);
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

/// Whether the node is SQL/JSON syntax around an aggregate, as `json_arrayagg(x)` is. That came with 16.
pub fn wraps_aggregate(_node: Pg<Node>) -> bool {
    #[cfg(not(feature = "pg15"))]
    if _node.tag() == pg_sys::NodeTag::T_JsonConstructorExpr {
        return super::node::cast::<pg_sys::Aggref>(_node.view::<pg_sys::JsonConstructorExpr>().func).is_some();
    }
    false
}

/// The table, role, rights and columns of each check that the executor will make.
pub fn privilege_checks(statement: Pg<pg_sys::PlannedStmt>) -> BTreeSet<([u32; 2], pg_sys::AclMode, Vec<usize>)> {
    #[cfg(feature = "pg15")]
    let checks = items::<pg_sys::RangeTblEntry>(statement.rtable);
    #[cfg(not(feature = "pg15"))]
    let checks = items::<pg_sys::RTEPermissionInfo>(statement.permInfos);
    let checks = checks.filter(|check| check.requiredPerms != 0);
    checks
        .map(|check| {
            ([check.relid, check.checkAsUser].map(u32::from), check.requiredPerms, members(check.selectedCols))
        })
        .collect()
}

/// The table must be locked. Virtual generated columns came with 18.
pub fn has_virtual_columns(_table: pg_sys::Oid) -> bool {
    #[cfg(feature = "pg18")]
    return super::node::with_relation(_table, pg_sys::NoLock as i32, |relation| {
        Pg::maybe(Pg::of(relation.rd_att).constr).is_some_and(|constraints| constraints.has_generated_virtual)
    });
    #[cfg(not(feature = "pg18"))]
    false
}

/// The columns of a row type, dropped ones included.
pub fn attributes(descriptor: Pg<pg_sys::TupleDescData>) -> impl Iterator<Item = Pg<pg_sys::FormData_pg_attribute>> {
    let count = descriptor.natts as usize;
    // SAFETY: the array follows the descriptor. From 18 on an array of compact forms comes between.
    let first: *mut pg_sys::FormData_pg_attribute = unsafe {
        #[cfg(feature = "pg18")]
        let first = (&raw mut (*descriptor.raw()).compact_attrs).cast::<pg_sys::CompactAttribute>().add(count).cast();
        #[cfg(not(feature = "pg18"))]
        let first = (&raw mut (*descriptor.raw()).attrs).cast();
        first
    };
    (0..count).map(move |index| Pg::of(first.wrapping_add(index)))
}

/// From 18 on, a grouped query's outputs only refer to its keys, which are in this list.
pub fn grouping_keys(_query: Pg<pg_sys::Query>) -> *mut pg_sys::List {
    #[cfg(feature = "pg18")]
    if let Some(entry) = grouping_entry(_query) {
        return entry.groupexprs;
    }
    std::ptr::null_mut()
}

#[cfg(feature = "pg18")]
fn grouping_entry(query: Pg<pg_sys::Query>) -> Option<Pg<pg_sys::RangeTblEntry>> {
    super::node::items::<pg_sys::RangeTblEntry>(query.rtable).find(|entry| entry.rtekind == pg_sys::RTEKind::RTE_GROUP)
}

/// A part of the query, with its grouping keys in place of references to them.
pub fn ungrouped(_query: Pg<pg_sys::Query>, tree: *mut pg_sys::Node) -> *mut pg_sys::Node {
    #[cfg(feature = "pg18")]
    if _query.hasGroupRTE {
        // SAFETY: this only allocates.
        return unsafe { flatten_group_exprs(std::ptr::null_mut(), _query.raw(), tree) };
    }
    tree
}

/// Removes GROUP BY from a query that has no aggregates, grouping sets or HAVING.
pub fn ungroup(mut query: Pg<pg_sys::Query>) {
    query.targetList = ungrouped(query, query.targetList.cast()).cast();
    (query.groupClause, query.groupDistinct) = (std::ptr::null_mut(), false);
    #[cfg(feature = "pg18")]
    if let Some(mut entry) = grouping_entry(query) {
        // Later entries must keep their numbers.
        (entry.rtekind, entry.groupexprs) = (pg_sys::RTEKind::RTE_RESULT, std::ptr::null_mut());
        query.hasGroupRTE = false;
    }
}

pub fn count_tuples_returned(mut table: Pg<pg_sys::PgStat_TableStatus>, count: i64) {
    #[cfg(feature = "pg15")]
    {
        table.t_counts.t_tuples_returned += count;
    }
    #[cfg(not(feature = "pg15"))]
    {
        table.counts.tuples_returned += count;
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
pub fn write_file(file: pg_sys::File, data: &[u8], offset: u64, wait_event: u32) -> isize {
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
pub fn read_file(file: pg_sys::File, data: &mut [u8], offset: u64, wait_event: u32) -> isize {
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
    guard(|| unsafe {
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
pub unsafe fn mutate_children(node: Pg<Node>, mutator: Mutator, context: *mut c_void) -> *mut Node {
    // SAFETY: the caller vouches for it.
    guard(|| unsafe { expression_tree_mutator(node.raw(), mutator, context) })
}

guarded! {
    #[cfg(feature = "pg15")]
    fn pg_proc_aclcheck(function: pg_sys::Oid, role: pg_sys::Oid, right: pg_sys::AclMode) -> pg_sys::AclResult::Type;
    #[cfg(not(feature = "pg15"))]
    fn object_aclcheck(class: pg_sys::Oid, object: pg_sys::Oid, role: pg_sys::Oid, right: pg_sys::AclMode) -> pg_sys::AclResult::Type;
    #[cfg(feature = "pg15")]
    fn ExecCheckRTPerms(tables: *mut List, reports: bool) -> bool;
    #[cfg(not(feature = "pg15"))]
    fn ExecCheckPermissions(tables: *mut List, checks: *mut List, reports: bool) -> bool;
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
