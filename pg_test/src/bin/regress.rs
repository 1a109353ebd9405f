//! `regress [VARIANT]...` runs the suites of the source tree that `PG_SOURCE` names.

use anyhow::{Context, Result};

fn main() -> Result<()> {
    let source = std::env::var_os("PG_SOURCE").context("PG_SOURCE is not set; use make regress")?;
    winnow_test::regress::run(source.as_ref(), &std::env::args().skip(1).collect::<Vec<_>>())
}
