//! The operators. Each says when it applies, what its paths cost, how it runs and what EXPLAIN shows of it.
//! They do not import each other.

#![forbid(unsafe_code)]

pub mod aggregate;
pub mod fetch;
pub mod join;
pub mod key_scan;
pub mod lookup;
pub mod set_op;
