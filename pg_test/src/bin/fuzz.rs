//! `fuzz SECONDS [FIRST_SCHEMA]`

use std::time::Duration;

use anyhow::{Context, Result, bail};
use winnow_test::{Server, fuzz};

fn main() -> Result<()> {
    let numbers: Vec<u64> = std::env::args().skip(1).map(|argument| argument.parse()).collect::<Result<_, _>>()?;
    let seconds = *numbers.first().context("usage: fuzz SECONDS [FIRST_SCHEMA]")?;
    let server = Server::start_starvable()?;
    let report = fuzz::run(&server, numbers.get(1).copied().unwrap_or(0), Duration::from_secs(seconds));
    let compared = report.queries - report.skipped;
    let share = 100 * report.on_our_nodes / compared.max(1);
    eprintln!("{} queries compared, {share}% of them on pg_winnow's nodes, and {} skipped", compared, report.skipped);
    eprintln!("auto chose our nodes for {}, and {} met a failing allocation", report.chosen_by_cost, report.starved);
    if let Some(script) = report.failure {
        println!("{script}");
        bail!("an answer differs from stock's; the script above reproduces it");
    }
    Ok(())
}
