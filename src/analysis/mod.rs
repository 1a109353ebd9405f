//! Facts about queries, paths and plans, and the reasons that `winnow.explain` gives.

pub mod effects;
pub mod estimates;
pub mod failure;
mod guards;
pub mod hazards;
pub mod journal;
pub mod names;
pub mod order;
pub mod planning;
pub mod plans;
mod reason;
pub mod renaming;
pub mod sites;
mod stability;
pub mod summary;
pub mod traps;
pub mod tree;

pub use reason::{Reason, require, require_on};
