//! The B-tree indexes of a table.

use pgrx::pg_sys::{self, Oid, RangeTblEntry, RelationData};

use super::{Pg, compat, sys, with_relation};

const DESCENDING: u32 = pg_sys::INDOPTION_DESC;
const NULLS_FIRST: u32 = pg_sys::INDOPTION_NULLS_FIRST;

#[derive(Clone)]
pub struct Btree {
    pub oid: Oid,
    /// The table's column for each of its own. Zero stands for an expression.
    pub columns: Vec<i16>,
    /// Of its first column.
    pub family: Oid,
    pub collation: Oid,
    /// No two rows have the same value in its first column.
    pub is_unique: bool,
    /// How many of its columns are the table's primary key, if that is checked at once.
    primary_columns: Option<usize>,
}

pub struct SortKey {
    pub column: i16,
    pub kind: Oid,
    pub operator: Oid,
    pub collation: Oid,
    pub nulls_first: bool,
}

/// Those that have all the table's rows, and that any later snapshot may use.
pub fn whole_btrees(table: Pg<RangeTblEntry>) -> Vec<Btree> {
    // The planner has taken these locks.
    let indexes = with_relation(table.relid(), pg_sys::NoLock as i32, sys::RelationGetIndexList);
    indexes.into_iter().filter_map(|index| with_relation(index, table.rellockmode(), describe)).collect()
}

pub fn primary_key(table: Pg<RangeTblEntry>) -> Option<Vec<i16>> {
    whole_btrees(table).into_iter().find_map(|index| Some(index.columns[..index.primary_columns?].to_vec()))
}

/// The order in which a B-tree gives its rows, if it has only plain columns. Rows with equal keys come by their place,
/// though a backward scan does not keep to that among deduplicated entries.
pub fn order_of(table: Pg<RangeTblEntry>, index: Oid, is_backward: bool) -> Option<Vec<SortKey>> {
    const TID_ORDER: [u32; 2] = [pg_sys::TIDLessOperator, 2800];
    let types = with_relation(table.relid(), pg_sys::NoLock as i32, |table| {
        Vec::from_iter(compat::attributes(table.rd_att()).map(|column| column.atttypid()))
    });
    // SAFETY: the relation is an index, whose arrays have an entry for each key.
    let keys = with_relation(index, table.rellockmode(), |open| unsafe {
        let (columns, index) = (describe(open)?.columns, &*open.raw());
        let keys = (0..(*index.rd_index).indnkeyatts as usize).map(|key| {
            let has = |option: u32| (*index.rd_indoption.add(key) as u32 & option != 0) != is_backward;
            let strategy = if has(DESCENDING) { pg_sys::BTGreaterStrategyNumber } else { pg_sys::BTLessStrategyNumber };
            let (family, compared) = (*index.rd_opfamily.add(key), *index.rd_opcintype.add(key));
            Some(SortKey {
                column: columns[key],
                kind: *types.get(usize::try_from(columns[key] - 1).ok()?)?,
                operator: Some(sys::get_opfamily_member(family, compared, compared, strategy as i16))
                    .filter(|&operator| operator != pg_sys::InvalidOid)?,
                collation: *index.rd_indcollation.add(key),
                nulls_first: has(NULLS_FIRST),
            })
        });
        keys.collect::<Option<Vec<_>>>()
    })?;
    let place = SortKey {
        column: pg_sys::SelfItemPointerAttributeNumber as i16,
        kind: pg_sys::TIDOID,
        operator: TID_ORDER[usize::from(is_backward)].into(),
        collation: pg_sys::InvalidOid,
        nulls_first: false,
    };
    Some(keys.into_iter().chain([place]).collect())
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
            primary_columns: ((*form).indisprimary && (*form).indimmediate).then_some((*form).indnkeyatts as usize),
        })
    }
}
