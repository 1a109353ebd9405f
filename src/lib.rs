//! pg_winnow: parallel, memory-bounded hash joins for PostgreSQL. See docs/architecture.md.

#![feature(alloc_error_hook)]

mod ops;
mod pg;

use pgrx::extension_sql_file;

use pg::operator::Operator;

pgrx::pg_module_magic!();

extension_sql_file!("../sql/pg_winnow.sql", bootstrap);

static OPERATORS: &[&dyn Operator] =
    &[&ops::not_in::NotIn, &ops::semi_join::SemiJoin, &ops::set_op::SetOp, &ops::hash_join::HashJoin, &ops::mark::Mark];

#[unsafe(no_mangle)]
pub extern "C-unwind" fn _PG_init() {
    pg::install(OPERATORS);
}

/// What `cargo pgrx test` needs to start its server.
#[cfg(test)]
pub mod pg_test {
    pub fn setup(_options: Vec<&str>) {}

    pub fn postgresql_conf_options() -> Vec<&'static str> {
        Vec::new()
    }
}
