//! The engine behind every pg_winnow node.
//!
//! It knows nothing of PostgreSQL. Memory, files and waiting reach it through [`runtime::Host`], and rows through
//! [`join::Inputs`], so it is tested without a server. A caller describes a join in a [`join::Spec`], compiles that
//! to a [`join::Plan`], and runs one [`join::Join`] in each participant, all on the same [`join::SharedState`].
//! A [`group::Grouping`] is run in the same way. A [`lookup::Table`] is private to one process.
//!
//! A folder imports only those after it in this list: `join`, `group` and `lookup`, `hash`, `storage`, `rows`, `runtime`.

#![deny(unsafe_op_in_unsafe_fn, clippy::undocumented_unsafe_blocks, clippy::missing_safety_doc)]

pub mod group;
pub mod hash;
pub mod join;
pub mod lookup;
pub mod rows;
pub mod runtime;
mod storage;
