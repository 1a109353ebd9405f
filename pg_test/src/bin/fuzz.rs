//! Runs the fuzzer.

use anyhow::Result;
use winnow_test::Cluster;
use winnow_test::fuzz::Environment;

const DEFAULT_SECONDS: u64 = 600;

fn main() -> Result<()> {
    Environment::read(DEFAULT_SECONDS)?.run(|_| Cluster::plain()).map(drop)
}
