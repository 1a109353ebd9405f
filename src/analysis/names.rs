//! The names of tables, as `winnow.explain` shows them. They are in the server's encoding.

use pgrx::pg_sys::{self, Query, RangeTblEntry};

use crate::pg::Pg;

pub fn tables_of(query: Pg<Query>) -> Vec<u8> {
    names(query.rtable().iter())
}

/// The names by which the query knows its tables. A subquery stands for those in it.
pub fn names<'a>(entries: impl Iterator<Item = Pg<'a, RangeTblEntry>>) -> Vec<u8> {
    let name = |entry: Pg<RangeTblEntry>| match entry.subquery() {
        Some(subquery) if entry.relid() == pg_sys::InvalidOid => tables_of(subquery),
        _ if !entry.inFromCl() && entry.rtekind() != pg_sys::RTEKind::RTE_RELATION => Vec::new(),
        _ if entry.rtekind() == pg_sys::RTEKind::RTE_JOIN => Vec::new(),
        _ => entry.eref().aliasname().to_bytes().to_vec(),
    };
    entries.map(name).filter(|name| !name.is_empty()).collect::<Vec<_>>().join(&b", "[..])
}
