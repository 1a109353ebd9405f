//! Everything that touches PostgreSQL. Operators see only [`operator`] and [`settings`].

mod activation;
mod allocator;
mod compat;
mod equality;
mod error;
mod exec;
mod functions;
mod node;
pub mod operator;
mod plan;
mod reason;
mod registry;
pub mod settings;
mod spec;
mod statistics;
mod sys;
#[cfg(any(test, feature = "pg_test"))]
#[allow(clippy::module_inception, reason = "pgrx wants its tests in a schema of this name")]
mod tests;
mod unguarded;
mod walk;

/// A value in a static. A thread-local that has a destructor would allocate at its first use, and abort if it could not.
#[repr(transparent)]
struct Static<T>(T);

// SAFETY: a backend has one thread.
unsafe impl<T> Sync for Static<T> {}

/// Hooks the operators into this process. It reads no catalog, since a parallel worker calls it very early.
pub fn install(operators: &'static [&'static dyn operator::Operator]) {
    error::note_panics();
    allocator::unwind_on_failure();
    error::entry(|| {
        settings::define();
        registry::register(operators);
        activation::watch();
        statistics::reserve();
        plan::install_hooks();
    });
}
