//! UPDATE, DELETE, MERGE and FOR UPDATE that another extension has a hand in.
//!
//! Such an extension may read the plan to learn which rows are written, and it knows only stock's nodes. For
//! `DELETE FROM t USING s WHERE t.k = s.k`, TimescaleDB drops whole compressed batches unless it finds a Nested
//! Loop, Merge Join or Hash Join above the scan of `t`, or a qual in it. So that part of the plan must be stock's.
//! Under FOR UPDATE it fails on any compressed row that a scan returns, even if a join is going to reject that.

use pgrx::pg_sys::{self, ModifyTable, NodeTag, Oid, Plan, PlannedStmt, Query};

use crate::analysis::effects::changes_stored_rows;
use crate::analysis::tree;
use crate::pg::{Pg, sys, with_relation};

/// Whether the statement's plan could have a join above the scan of a table that it changes or locks.
pub fn may_join_target(statement: Pg<Query>) -> bool {
    (changes_stored_rows(statement.commandType()) && statement.rtable().len() > 1) || may_join_locked_rows(statement)
}

/// A WITH query or a sublink may hide a level that locks or changes rows.
fn may_join_locked_rows(query: Pg<Query>) -> bool {
    query.hasSubLinks()
        || !query.cteList().is_empty()
        || (!query.rowMarks().is_empty() && query.rtable().len() > 1)
        || query.rtable().iter().filter_map(|table| table.subquery()).any(|inner| {
            sys::check_stack_depth();
            may_join_locked_rows(inner)
        })
}

/// Whether another extension's node runs one of the plan's writes or scans beside row locks, or a target is not plainly
/// PostgreSQL's own.
pub fn is_in(statement: Pg<PlannedStmt>) -> bool {
    if statement.resultRelations().is_empty() && statement.rowMarks().is_empty() {
        return false;
    }
    let is_write =
        |plan: Pg<Plan>| plan.cast::<ModifyTable>().is_some_and(|write| changes_stored_rows(write.operation()));
    let table = |index: i32| statement.rtable().numbered(index).expect("a target").relid();
    tree::plans(statement).into_iter().any(|plan| match plan.cast::<ModifyTable>().filter(|_| is_write(plan)) {
        Some(write) => {
            belongs_to_extension(table(write.nominalRelation() as i32))
                || write.resultRelations().into_iter().any(|index| has_foreign_storage(table(index)))
        }
        None if plan.tag() == NodeTag::T_LockRows => tree::plans(statement).into_iter().any(tree::is_foreign),
        None => tree::is_foreign(plan) && tree::plans_under([plan]).into_iter().any(is_write),
    })
}

fn belongs_to_extension(table: Oid) -> bool {
    sys::getExtensionOfObject(pg_sys::RelationRelationId, table) != pg_sys::InvalidOid
}

/// A foreign table, or one with an access method other than the heap.
fn has_foreign_storage(table: Oid) -> bool {
    with_relation(table, pg_sys::NoLock as i32, |relation| {
        relation.rd_rel().relkind() as u8 == pg_sys::RELKIND_FOREIGN_TABLE
            || !(relation.rd_tableam().is_null() || relation.rd_tableam() == sys::GetHeapamTableAmRoutine())
    })
}
