//! The build-and-probe engine behind every pg_winnow node.
//!
//! It knows nothing of PostgreSQL. Rows, memory, files and waiting reach it
//! through the traits in [`host`], so it is tested without a server.
//! A caller describes the work in a [`Spec`], compiles that to a [`Plan`], and
//! runs one [`Join`] in each participant, all on the same [`Board`].

mod atomic;
mod barrier;
mod batch;
mod bitmap;
mod bloom;
mod board;
mod budget;
mod env;
mod file;
mod grid;
pub mod host;
mod join;
mod key;
mod kind;
mod partition;
mod plan;
mod pool;
mod record;
mod row;
mod seen;
mod spec;
mod spill;
mod squeeze;
mod stats;
mod table;
mod trial;
mod wildcard;

pub use batch::{Batch, Column, Output, select_flagged};
pub use board::Board;
pub use join::{HeadStart, Join};
pub use key::{KeyShape, prefetch};
pub use kind::{Keep, Kind, Side};
pub use plan::{Plan, Tuning};
pub use row::copy_bytes;
pub use spec::{Field, Key, MAX_INPUTS, MAX_KEYS, NullRule, Recheck, SideSpec, Spec};
pub use stats::{Counter, Stats};
