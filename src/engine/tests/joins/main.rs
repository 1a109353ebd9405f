//! The engine against simple models, with threads for participants.

#![deny(clippy::undocumented_unsafe_blocks)]

mod cases;
mod groups;
mod host;
mod lookups;
mod meter;
mod model;
mod properties;
mod resources;
#[cfg(feature = "shuttle")]
mod schedules;
mod specs;
