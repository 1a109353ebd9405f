//! pg_winnow: parallel, memory-bounded hash joins for PostgreSQL. See docs/architecture.md.
//!
//! The modules are layers, listed in scripts/layers.sh. Each imports only those below it.

#![feature(alloc_error_hook)]
#![deny(clippy::undocumented_unsafe_blocks, clippy::missing_safety_doc)]

#[macro_use]
mod pg;

mod analysis;
mod build_probe;
mod expr;
mod grouping;
mod hooks;
mod in_place;
mod node;
mod ops;
mod rewrite;
mod runtime;
mod scan;
#[cfg(any(test, feature = "pg_test"))]
#[allow(clippy::module_inception, reason = "pgrx wants its tests in a schema of this name")]
mod tests;

pgrx::pg_module_magic!();

pgrx::extension_sql_file!("../sql/pg_winnow.sql", bootstrap);

static OPERATORS: &[&dyn node::Operator] = &[
    &ops::join::Join,
    &ops::set_op::SetOp,
    &ops::key_scan::KeyScanOperator,
    &ops::lookup::Lookup,
    &ops::aggregate::Aggregate,
    &ops::fetch::FetchOperator,
];

/// It reads no catalog, since a parallel worker calls it very early.
///
/// # Safety
/// Only the server may call it, when it loads the library.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn _PG_init() {
    pg::error::note_panics();
    pg::allocator::unwind_on_failure();
    // SAFETY: the server is the caller.
    unsafe {
        pg::error::entry(|| {
            pg::settings::define();
            node::registry::register(OPERATORS);
            pg::shared_memory::reserve(node::statistics::BYTES + node::statements::RESERVED_BYTES);
            hooks::install();
        });
    }
}

/// What `cargo pgrx test` needs to start its server.
#[cfg(test)]
pub mod pg_test {
    pub fn setup(_options: Vec<&str>) {}

    pub fn postgresql_conf_options() -> Vec<&'static str> {
        Vec::new()
    }
}
