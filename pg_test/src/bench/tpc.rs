//! TPC-H and TPC-DS at scale factor 1, with primary keys only. The data and the queries come from DuckDB's extensions.

use anyhow::{Context, Result, ensure};

use super::compare::OFF;
use super::duckdb::{CSV, DuckDb, exchange_file};
use super::timing::geometric_mean;
use super::workload::empty_database;
use super::{Timing, progress};
use crate::{Server, Session};

const ROUNDS: usize = 3;
const LIMIT_SECONDS: u32 = 10;

/// The generators use 64 bits for every integer, where schemas for PostgreSQL customarily use 32.
const TABLES: &str = "
    SELECT table_name, min_by(column_name, ordinal_position), string_agg(
        column_name || ' ' || replace(data_type, 'BIGINT', 'INTEGER') || if(is_nullable = 'NO', ' NOT NULL', ''),
        ', ' ORDER BY ordinal_position)
    FROM information_schema.columns GROUP BY 1 ORDER BY 1";

/// Any other table's key is its first column.
const KEYS: [(&str, &str); 9] = [
    ("catalog_returns", "cr_item_sk, cr_order_number"),
    ("catalog_sales", "cs_item_sk, cs_order_number"),
    ("inventory", "inv_date_sk, inv_item_sk, inv_warehouse_sk"),
    ("lineitem", "l_orderkey, l_linenumber"),
    ("partsupp", "ps_partkey, ps_suppkey"),
    ("store_returns", "sr_item_sk, sr_ticket_number"),
    ("store_sales", "ss_item_sk, ss_ticket_number"),
    ("web_returns", "wr_item_sk, wr_order_number"),
    ("web_sales", "ws_item_sk, ws_order_number"),
];

/// `suite` is `tpch` or `tpcds`.
pub fn run(server: &Server, suite: &str) -> Result<()> {
    let (mut session, mut peer) = load(server, suite)?;
    let mut all = Vec::new();
    println!("| Query | Stock | pg_winnow | Speed-up | DuckDB |\n|--:|--:|--:|--:|--:|");
    for number in peer.rows(&format!("SELECT query_nr FROM {suite}_queries()"))? {
        let query = peer.rows(&format!("SELECT query FROM {suite}_queries() WHERE query_nr = {number}"))?.join("\n");
        let (mut peers_rows, mut peers_times) = (Vec::new(), Vec::new());
        let peers_turn = || {
            let (rows, time) = peer.timed(&query, LIMIT_SECONDS)?.context("DuckDB does not finish")?;
            peers_times.push(time);
            peers_rows = rows;
            Ok(())
        };
        let contenders = [(OFF, query.as_str()), ("", &query)];
        let times = Timing::compare_groups(&mut session, &contenders, 2, ROUNDS, LIMIT_SECONDS, peers_turn)?;
        let (stock, ours, duckdb) = (times[0], times[1], Timing::median(&mut peers_times[1..]));
        // Some of TPC-DS divides integers, which DuckDB does in another way.
        if let (Timing::Over(_), _) | (_, "tpch") = (stock, suite) {
            check(&session.rows(&query), &peers_rows)
                .with_context(|| format!("query {number} differs from DuckDB's"))?;
        }
        println!("| {number} | {stock} | {ours} | {:.1}x | {duckdb} |", stock.milliseconds() / ours.milliseconds());
        all.push([stock, ours, duckdb]);
    }
    let mean =
        |other: usize| geometric_mean(all.iter().map(|times| times[other].milliseconds() / times[1].milliseconds()));
    let stopped = |side: usize| all.iter().filter(|times| matches!(times[side], Timing::Over(_))).count();
    println!(
        "\nGeometric means: {:.2}x stock, and {:.2}x DuckDB. Of {} queries, {} were stopped on stock and {} with pg_winnow.",
        mean(0),
        mean(2),
        all.len(),
        stopped(0),
        stopped(1)
    );
    peer.stop()
}

fn load(server: &Server, suite: &str) -> Result<(Session, DuckDb)> {
    progress(&format!("Generating {suite}"));
    let (mut session, mut peer) = (empty_database(server)?, DuckDb::start("DUCKDB_TPC")?);
    let extension = std::env::var(format!("DUCKDB_{}", suite.to_uppercase()))?;
    peer.rows(&format!("LOAD '{extension}'"))?;
    peer.rows(&format!("CALL {}(sf = 1)", if suite == "tpch" { "dbgen" } else { "dsdgen" }))?;
    let file = exchange_file(&mut session);
    for table in peer.rows(TABLES)? {
        let [name, first, columns] = table.split('|').collect::<Vec<_>>()[..] else { anyhow::bail!("{table}") };
        let key = KEYS.iter().find(|(table, _)| *table == name).map_or(first, |(_, key)| key);
        peer.rows(&format!("COPY {name} TO '{}' ({CSV})", file.display()))?;
        session.try_run(&format!(
            "CREATE TABLE {name} ({columns}); COPY {name} FROM '{}' ({CSV}, FREEZE); ALTER TABLE {name} ADD PRIMARY KEY ({key})",
            file.display()
        ))?;
        std::fs::remove_file(&file)?;
    }
    session.run("VACUUM ANALYZE").run("CHECKPOINT").run("SET work_mem = '64MB'; CREATE EXTENSION pg_prewarm");
    session.run(
        "SELECT pg_prewarm(oid) FROM pg_class WHERE relnamespace = 'public'::regnamespace AND relkind IN ('r', 'i')",
    );
    Ok((session, peer))
}

/// DuckDB's quotients are doubles.
fn check(rows: &[String], peers: &[String]) -> Result<()> {
    ensure!(rows.len() == peers.len(), "{} rows for {}", rows.len(), peers.len());
    let agree = |(ours, theirs): (&str, &str)| match [ours, theirs].map(str::parse::<f64>) {
        [Ok(ours), Ok(theirs)] => (ours - theirs).abs() <= 1e-9 * theirs.abs(),
        _ => ours == theirs,
    };
    for (row, peers) in rows.iter().zip(peers) {
        ensure!(row.split('|').zip(peers.split('|')).all(agree), "{row} for {peers}");
    }
    Ok(())
}
