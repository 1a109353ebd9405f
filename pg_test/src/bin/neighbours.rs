//! Tests pg_winnow beside each product that the server has. With `BENCH` set, it times the same statements instead.
//!
//! The arguments pick products.

use anyhow::{Result, ensure};
use winnow_test::bench::progress;
use winnow_test::fuzz::Environment;
use winnow_test::{Cluster, Product, neighbours};

const FUZZ_SECONDS: u64 = 60;

fn main() -> Result<()> {
    let (wanted, is_bench) =
        (Vec::from_iter(std::env::args().skip(1)), std::env::var_os("BENCH").is_some_and(|it| !it.is_empty()));
    let (fuzzer, mut outcomes, mut is_any_found) = (Environment::read(FUZZ_SECONDS)?, Vec::new(), false);
    for product in
        Product::ALL.into_iter().filter(|product| wanted.is_empty() || wanted.iter().any(|name| name == product.name()))
    {
        let name = product.name();
        let Some(version) = neighbours::version_of(product)? else {
            outcomes.push(format!("{name} skipped: not installed"));
            continue;
        };
        is_any_found = true;
        if is_bench {
            println!("\n### {name} {version}\n");
            outcomes.push(format!("{name} {version}: {} statements over 10% slower", neighbours::time(product)?));
            continue;
        }
        let (loadings, mut statements) = (product.loadings(), 0);
        for &loading in loadings {
            progress(&format!("Testing beside {name} {version}, loaded as {loading:?}"));
            statements = neighbours::check(product, loading)?;
        }
        progress(&format!("Fuzzing beside {name} {version}"));
        let fuzzed = fuzzer
            .run(|job| Cluster::start(product, loadings[loadings.len() - 1 - job % loadings.len()], ""))?
            .compared;
        outcomes.push(format!(
            "{name} {version}: {statements} statements in each of {} load orders and {fuzzed} fuzzed ones agree with stock",
            loadings.len()
        ));
    }
    println!("{}", outcomes.join("; "));
    ensure!(is_any_found, "the server has no product to test beside; install citus or timescaledb for it");
    Ok(())
}
