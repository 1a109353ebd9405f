//! What every operator runs on: the host, one participant's memory and counters, and waiting for the others.

mod atomic;
mod barrier;
mod budget;
mod context;
mod file;
mod host;
mod memory;
mod shared_word;
mod stats;

pub(crate) use atomic::AtomicU64;
pub(crate) use barrier::Barrier;
pub(crate) use budget::{Budget, MAX_SLAB_WORDS};
pub(crate) use context::{Context, Participant};
pub use host::{Files, Host, Memory, Signals, Slab};
pub(crate) use memory::{MemoryAccount, Reservation, ReservedWords};
pub(crate) use shared_word::SharedWord;
pub(crate) use stats::COUNTERS;
pub use stats::{Counter, Stats};
