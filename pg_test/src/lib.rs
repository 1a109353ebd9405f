//! Private PostgreSQL servers with pg_winnow, and what runs against them.
//!
//! The environment variable `PG_CONFIG` names the installation, in which the extension must be installed.

pub mod bench;
mod cluster;
pub mod fixtures;
pub mod fuzz;
pub mod neighbours;
mod plan;
pub mod regress;
mod server;
mod session;

pub use cluster::{Cluster, Loading, Product};
pub use plan::Plan;
pub use server::{Server, compile_module, output_of, pg_config};
pub use session::{Answer, PARALLEL, SERIAL, Session};
