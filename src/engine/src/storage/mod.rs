//! Where packed rows are kept: chunks of memory, partitions, and blocks in temporary files.

mod compression;
mod partition;
mod pool;
mod repartition;
mod scan;
mod spill;
mod spool;

pub(crate) use partition::{Partitions, partition_of};
pub(crate) use pool::{Chunk, Pool};
pub(crate) use repartition::{Division, is_skewed};
pub(crate) use scan::Scan;
pub(crate) use spill::{Chain, HEADER_WORDS};
pub(crate) use spool::{Rewrites, Spool};
