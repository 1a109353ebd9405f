//! Rows in columns, rows packed into words, and the conversions between them.
//!
//! A packed row is known by its address, and a string in a batch by its address and length. Neither is checked on
//! access, so every function that follows one is `unsafe`. Their contracts use two terms:
//!
//! - A *live row* of a layout is a whole row that this layout packed, or a copy of one, in memory that has not been
//!   freed or refilled. Nobody is writing to it, except to its state words, atomically. A *live record* is the same
//!   for one record of a row.
//! - In a *valid batch*, each value that is held by address is readable for its length. A batch that was unpacked from
//!   rows points into them, and is valid for as long as they are live.

mod batch;
mod block;
mod copy;
mod decimal;
mod layout;
mod record;
mod row;
mod select;

pub use batch::{Batch, Column, Field};
pub(crate) use block::Block;
pub use copy::{copy_bytes, prefetch, touch};
pub use decimal::{Decimal, POWERS_OF_TEN};
pub(crate) use layout::{Layout, Staging};
pub(crate) use record::{Member, Record, value_bytes};
pub(crate) use row::{Address, Row};
pub(crate) use select::{as_run, select, select_all, split_off};
pub use select::{count_flagged, select_flagged};
