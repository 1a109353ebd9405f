//! Compiles the one function that has to be C.

use std::error::Error;

use pgrx_pg_config::{PgConfig, Pgrx};

fn main() -> Result<(), Box<dyn Error>> {
    let major = (15..=18).find(|major| std::env::var_os(format!("CARGO_FEATURE_PG{major}")).is_some());
    let label = format!("pg{}", major.ok_or("enable one of the features pg15 to pg18")?);
    let config = PgConfig::from_env().or_else(|_| Pgrx::from_config()?.get(&label))?;
    println!("cargo::rerun-if-changed=src/pg/catch.c");
    println!("cargo::rerun-if-env-changed=PGRX_PG_CONFIG_PATH");
    cc::Build::new()
        .include(config.includedir_server()?)
        .flag("-fexceptions")
        .file("src/pg/catch.c")
        .compile("winnow_catch");
    Ok(())
}
