//! The engine's grouping, run on PostgreSQL's rows. The aggregate and the set operation operators share it.
//!
//! An operator describes the work in a [`Spec`] and makes paths from a [`Candidate`]. A node has one child. Its scan
//! tuple is that child's columns, and then the result of each GROUPING and of each aggregate.

mod cost;
mod execution;
mod feed;
pub mod function;
mod layout;
mod operations;
mod output;
mod plan;
mod spec;
mod spread;

pub use cost::is_worth_a_node;
pub use execution::GroupingRun;
pub use plan::{Candidate, argument_of, describe, explain};
pub use spec::{Call, Key, Order, Sets, Spec};
