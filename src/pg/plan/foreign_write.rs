//! UPDATE, DELETE and MERGE that another extension has a hand in.
//!
//! Such an extension may read the plan to learn which rows are written, and it knows only stock's nodes. For
//! `DELETE FROM t USING s WHERE t.k = s.k`, TimescaleDB drops whole compressed batches unless it finds a Nested
//! Loop, Merge Join or Hash Join above the scan of `t`, or a qual in it. So that part of the plan must be stock's.

use pgrx::pg_sys::{self, CmdType, CustomScan, ModifyTable, Oid, Plan, PlannedStmt, Query, RangeTblEntry};

use super::tree;
use crate::pg::node::{Pg, integers, items, with_relation};
use crate::pg::registry;
use crate::pg::sys;

/// Whether the query level scans a table in order to change its rows.
pub fn scans_target(query: Pg<Query>) -> bool {
    changes_stored_rows(query.commandType)
}

fn changes_stored_rows(command: CmdType::Type) -> bool {
    matches!(command, CmdType::CMD_UPDATE | CmdType::CMD_DELETE | CmdType::CMD_MERGE)
}

/// Whether the statement's plan could have a join above the scan of a table that it changes.
pub fn may_join_target(statement: Pg<Query>) -> bool {
    let has_other_input = statement.hasSubLinks || items::<RangeTblEntry>(statement.rtable).len() > 1;
    statement.hasModifyingCTE || (scans_target(statement) && has_other_input)
}

/// Whether another extension's node runs one of the plan's writes, or a target is not plainly PostgreSQL's own.
pub fn is_in(statement: Pg<PlannedStmt>) -> bool {
    let as_write = |plan: Pg<Plan>| plan.cast::<ModifyTable>().filter(|write| changes_stored_rows(write.operation));
    let table = |index: usize| items::<RangeTblEntry>(statement.rtable).nth(index - 1).expect("a target").relid;
    tree::plans(statement).into_iter().any(|plan| match as_write(plan) {
        Some(write) => {
            belongs_to_extension(table(write.nominalRelation as usize))
                || integers(write.resultRelations).any(|index| has_foreign_storage(table(index as usize)))
        }
        None => {
            plan.cast::<CustomScan>().is_some_and(|scan| registry::number_of(scan).is_none())
                && tree::plans_under([plan]).into_iter().any(|below| as_write(below).is_some())
        }
    })
}

fn belongs_to_extension(table: Oid) -> bool {
    // SAFETY: this only reads the catalog.
    unsafe { sys::getExtensionOfObject(pg_sys::RelationRelationId, table) != pg_sys::InvalidOid }
}

/// A foreign table, or one with an access method other than the heap.
fn has_foreign_storage(table: Oid) -> bool {
    with_relation(table, pg_sys::NoLock as i32, |relation| {
        // SAFETY: the routine is a constant.
        let heap = unsafe { sys::GetHeapamTableAmRoutine() };
        Pg::of(relation.rd_rel).relkind as u8 == pg_sys::RELKIND_FOREIGN_TABLE
            || !(relation.rd_tableam.is_null() || relation.rd_tableam == heap)
    })
}
