//! Runs the fuzzer, as `FUZZ_SECONDS`, `FUZZ_QUERIES`, `FUZZ_FAILURES`, `FUZZ_SEED` and `FUZZ_JOBS` say.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use winnow_test::Server;
use winnow_test::fuzz::{self, Limits};

/// If neither a time nor a number of queries is given.
const DEFAULT_SECONDS: u64 = 600;

fn number(name: &str) -> Result<Option<u64>> {
    let text = std::env::var(name).ok().filter(|text| !text.is_empty());
    text.map(|text| text.parse().with_context(|| format!("{name} must be a whole number, not '{text}'"))).transpose()
}

fn main() -> Result<()> {
    let (compared, first_schema) = (number("FUZZ_QUERIES")?, number("FUZZ_SEED")?.unwrap_or(0));
    let seconds = number("FUZZ_SECONDS")?.or(compared.is_none().then_some(DEFAULT_SECONDS));
    let jobs = number("FUZZ_JOBS")?.unwrap_or(std::thread::available_parallelism()?.get() as u64);
    let failures = number("FUZZ_FAILURES")?.unwrap_or(1).try_into()?;
    ensure!(jobs > 0 && failures > 0, "FUZZ_JOBS and FUZZ_FAILURES must be at least 1");
    // A server for each job, since `winnow.stats` and a crash reach every connection.
    let servers = (0..jobs).map(|_| Server::start_starvable()).collect::<Result<Vec<_>>>()?;

    let start = Instant::now();
    let report =
        fuzz::run(&servers, first_schema, Limits { time: seconds.map(Duration::from_secs), compared, failures });
    let share = |count: u64| 100 * count / report.compared.max(1);
    eprintln!("{} queries compared in {:.0?}, and {} skipped", report.compared, start.elapsed(), report.skipped);
    eprintln!(
        "{}% ran on pg_winnow's nodes, {}% on a lookup, and {}% on nodes that auto chose",
        share(report.on_our_nodes),
        share(report.on_lookups),
        share(report.chosen_by_cost)
    );
    eprintln!("{}% had planted errors, and {}% met a failing allocation", share(report.planted), share(report.starved));
    for script in &report.failures {
        println!("{script}\n");
    }
    ensure!(
        report.failures.is_empty(),
        "answers that differ from stock's: {}; a script above reproduces each",
        report.failures.len()
    );
    Ok(())
}
