//! Expressions that run on whole columns, the encodings of keys, and PostgreSQL's values as the engine's columns.

pub mod condition;
mod containers;
pub mod datum;
pub mod equality;
pub mod keys;
pub mod numeric;
pub mod ordering;
pub mod projection;
pub mod spellings;
pub mod strings;
pub mod tree;

use pgrx::pg_sys::{self, Var};
use winnow_engine::rows::Column;

use crate::pg::walk::each_node;
use crate::pg::{Pg, Tree};

/// Numbers the columns that an expression reads, or refuses one.
pub type Numbering<'f> = &'f mut dyn FnMut(Pg<Var>) -> Option<usize>;

/// Gives the column with such a number.
pub type Columns<'f, 'c> = &'f dyn Fn(usize) -> &'c Column;

/// The position in a CustomScan's scan tuple that a Var refers to.
pub fn scan_column(var: Pg<Var>) -> Option<usize> {
    (var.varno() == pg_sys::INDEX_VAR).then(|| var.varattno() as usize - 1)
}

/// The positions in the scan tuple that a tree reads.
pub fn scan_columns<'a>(tree: impl Tree<'a>) -> Vec<usize> {
    let mut positions = Vec::new();
    each_node(tree, |node| positions.extend(node.cast().and_then(scan_column)));
    positions
}
