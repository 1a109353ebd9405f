//! What the loaded extension costs statements that have nothing for it.
//!
//! A clock cannot resolve 2% on a shared machine, so Valgrind counts the instructions of a single-user server.

use std::fs::File;

use anyhow::{Context, Result};

use crate::{Server, output_of};

/// The difference between two runs leaves out starting and warming up.
const STATEMENTS: [usize; 2] = [200, 1200];

/// Each ends with an account's number. The first is that of `pgbench -S`.
const QUERIES: [(&str, &str); 2] = [
    ("`pgbench -S`", "SELECT abalance FROM pgbench_accounts WHERE aid ="),
    (
        "Three-table indexed join",
        "SELECT abalance, bbalance, tbalance FROM pgbench_accounts a JOIN pgbench_branches b USING (bid) \
         JOIN pgbench_tellers t ON t.tid = a.bid WHERE aid =",
    ),
];

/// With the value of `compute_query_id`.
const MODES: [(&str, &str); 3] = [("auto", "off"), ("auto", "on"), ("observe", "on")];

pub fn run() -> Result<()> {
    let server = Server::start("")?;
    output_of(server.client("pgbench").args(["--initialize", "--scale=10"]))?;
    server.stop()?;
    println!("| Instructions for a statement | Mode | Not loaded | Loaded | Change |\n|---|---|--:|--:|--:|");
    for (label, query) in QUERIES {
        for (mode, ids) in MODES {
            let each = |libraries: &str| {
                let settings =
                    [("shared_preload_libraries", libraries), ("winnow.mode", mode), ("compute_query_id", ids)];
                let [few, many] = STATEMENTS.map(|count| instructions(&server, &settings, query, count));
                anyhow::Ok((many? - few?) / (STATEMENTS[1] - STATEMENTS[0]) as f64)
            };
            let (stock, ours) = (each("")?, each("pg_winnow")?);
            println!(
                "| {label} | `{mode}`, query ids {ids} | {stock:.0} | {ours:.0} | {:+.1}% |",
                100.0 * (ours / stock - 1.0)
            );
        }
    }
    Ok(())
}

fn instructions(server: &Server, settings: &[(&str, &str)], query: &str, count: usize) -> Result<f64> {
    let (script, report) = (server.directory().join("script.sql"), server.directory().join("instructions"));
    std::fs::write(
        &script,
        (0..count).map(|index| format!("{query} {};\n", 1 + index * 7919 % 1_000_000)).collect::<String>(),
    )?;
    let mut valgrind = server.command("/usr/bin/valgrind");
    valgrind.args(["--tool=cachegrind", "--cache-sim=no", "--cachegrind-out-file=instructions"]);
    valgrind.arg(server.bin().join("postgres")).args(["--single", "-D", "data", "--exit_on_error=on"]);
    valgrind.args(settings.iter().map(|(name, value)| format!("--{name}={value}")));
    output_of(valgrind.arg("postgres").stdin(File::open(script)?))?;
    Ok(std::fs::read_to_string(report)?.rsplit_once("summary:").context("no count")?.1.trim().parse()?)
}
