//! The B-tree indexes of a table.

use pgrx::pg_sys::{self, Oid, RangeTblEntry, RelationData};

use super::{Pg, sys, with_relation};

pub struct Btree {
    pub oid: Oid,
    /// The table's column for each of its own. Zero stands for an expression.
    pub columns: Vec<i16>,
    /// Of its first column.
    pub family: Oid,
    pub collation: Oid,
    /// No two rows have the same value in its first column.
    pub is_unique: bool,
}

/// Those that have all the table's rows, and that any later snapshot may use.
pub fn whole_btrees(table: Pg<RangeTblEntry>) -> Vec<Btree> {
    // The planner has taken these locks.
    let indexes = with_relation(table.relid(), pg_sys::NoLock as i32, sys::RelationGetIndexList);
    indexes.into_iter().filter_map(|index| with_relation(index, table.rellockmode(), describe)).collect()
}

pub fn is_partial(table: Pg<RangeTblEntry>, index: Oid) -> bool {
    // SAFETY: the relation is an index.
    with_relation(index, table.rellockmode(), |index| !unsafe { sys::RelationGetIndexPredicate(index.raw()) }.is_null())
}

/// How many columns its key has, if that is unique.
pub fn unique_columns(table: Pg<RangeTblEntry>, index: Oid) -> Option<usize> {
    // SAFETY: the relation is an index.
    let form = |index: Pg<RelationData>| unsafe {
        let form = (*index.raw()).rd_index;
        (*form).indisunique.then_some((*form).indnkeyatts as usize)
    };
    with_relation(index, table.rellockmode(), form)
}

fn describe(index: Pg<RelationData>) -> Option<Btree> {
    // SAFETY: the relation is an index, and a B-tree has at least one key.
    unsafe {
        let (relation, form) = (index.raw(), (*index.raw()).rd_index);
        // Some snapshots could miss rows in an index that was built over broken HOT chains.
        let is_usable = || {
            let header = (*(*relation).rd_indextuple).t_data;
            let is_frozen = u32::from((*header).t_infomask) & pg_sys::HEAP_XMIN_FROZEN == pg_sys::HEAP_XMIN_FROZEN;
            is_frozen || sys::TransactionIdPrecedes((*header).t_choice.t_heap.t_xmin, pg_sys::TransactionXmin)
        };
        let is_whole = index.rd_rel().relam() == pg_sys::BTREE_AM_OID
            && (*form).indisvalid
            && (!(*form).indcheckxmin || is_usable())
            && !sys::ReindexIsProcessingIndex(index.rd_id())
            && sys::RelationGetIndexPredicate(relation).is_null();
        is_whole.then(|| Btree {
            oid: index.rd_id(),
            columns: std::slice::from_raw_parts((&raw const (*form).indkey.values).cast(), (*form).indnatts as usize)
                .to_vec(),
            family: *(*relation).rd_opfamily,
            collation: *(*relation).rd_indcollation,
            is_unique: (*form).indisunique && (*form).indimmediate && (*form).indnkeyatts == 1,
        })
    }
}
