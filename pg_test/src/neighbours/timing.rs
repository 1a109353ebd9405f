//! The times of a product's statements against stock's, and their growth with the rows.

use anyhow::Result;

use super::{Case, load, suite};
use crate::bench::{Timing, progress};
use crate::{Cluster, Loading, Product, Session};

const ROWS: u32 = 1_000_000;
const LIMIT_SECONDS: u32 = 10;
/// These cases are also timed on so many times the rows. Both sizes are past `work_mem`.
const GROWN: [&str; 3] = ["NOT IN", "IN under OR", "EXCEPT"];
const GROWTH: u32 = 3;
/// The planner would give the larger tables more workers, though there may be no cores for them.
const SERIAL: &str = "SET LOCAL max_parallel_workers_per_gather = 0";

/// Prints two tables, and returns the number of statements that are over 10% slower than stock's.
pub fn time(product: Product) -> Result<usize> {
    let cases = suite(product).1;
    let grown = Vec::from_iter(cases.iter().filter(|case| GROWN.contains(&case.label)));
    let serial_times = |session: &mut Session| -> Result<Vec<Timing>> {
        let contenders = Vec::from_iter(grown.iter().map(|case| (SERIAL, case.sql)));
        Timing::compare_groups(session, &contenders, 1, 1, 2 * GROWTH * LIMIT_SECONDS, || Ok(()))
    };
    let (slower, few) = on_rows(product, ROWS, |session| Ok((against_stock(session, cases)?, serial_times(session)?)))?;
    let many = on_rows(product, GROWTH * ROWS, serial_times)?;
    println!("\n| Statement | {ROWS} rows | {} rows | Growth |\n|---|--:|--:|--:|", GROWTH * ROWS);
    for ((case, few), many) in grown.iter().zip(few).zip(many) {
        println!("| {} | {few} | {many} | {:.1}x |", case.label, many.milliseconds() / few.milliseconds());
    }
    Ok(slower)
}

fn on_rows<T>(product: Product, rows: u32, measure: impl FnOnce(&mut Session) -> Result<T>) -> Result<T> {
    progress(&format!("Loading {rows} rows"));
    let cluster = Cluster::start(product, Loading::After, "shared_buffers = 1GB\nmax_wal_size = 4GB")?;
    measure(&mut load(&cluster, product, rows))
}

fn against_stock(session: &mut Session, cases: &[Case]) -> Result<usize> {
    let is_slower = |times: &[Timing]| times[0].milliseconds() > 1.1 * times[1].milliseconds();
    let mut slower = 0;
    println!("| Statement | `auto` | `off` |\n|---|--:|--:|");
    for &Case { label, sql, .. } in cases {
        let contenders = [("SET LOCAL winnow.mode = auto", sql), ("SET LOCAL winnow.mode = off", sql)];
        let mut times = Timing::compare(session, &contenders, 1, LIMIT_SECONDS)?;
        // A short time is noisy, and so is a close one.
        if is_slower(&times) || times[1].milliseconds() < 1500.0 {
            let rounds = if times[0].milliseconds() < 100.0 { 41 } else { 5 };
            times = Timing::compare(session, &contenders, rounds, LIMIT_SECONDS)?;
        }
        slower += usize::from(is_slower(&times));
        println!("| {label} | {} | {} |", times[0], times[1]);
    }
    Ok(slower)
}
