//! The engine against a nested-loop model, with threads for participants.

mod cases;
mod host;
mod meter;
mod model;
mod properties;
mod resources;
#[cfg(feature = "shuttle")]
mod schedules;
