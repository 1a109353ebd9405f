//! Comparisons on the benchmark files.

use anyhow::{Context, Result};

use super::Timing;
use super::duckdb::Peer;
use super::timing::geometric_mean;
use super::workload::{self, Workload};
use crate::Server;

const ROUNDS: usize = 3;
const LIMIT_SECONDS: u32 = 15;
pub const OFF: &str = "SET winnow.mode = off";

/// Its speed-up grows with the table, so it is left out of the means.
const EARLY_NULL: &str = "not_in_early_null";

pub struct Row {
    pub name: String,
    /// The faster of the query and the expert's rewrite.
    pub stock: Timing,
    pub ours: Timing,
    pub duckdb: Option<Timing>,
}

impl Row {
    pub fn speed_up(&self) -> f64 {
        self.stock.milliseconds() / self.ours.milliseconds()
    }

    /// `None` if DuckDB did not finish.
    pub fn against_duckdb(&self) -> Option<f64> {
        match self.duckdb? {
            Timing::Milliseconds(time) => Some(time / self.ours.milliseconds()),
            Timing::Over(_) => None,
        }
    }
}

/// Each workload comes with its scale.
pub fn with_stock(server: &Server, workloads: &[(Workload, f64)], with_duckdb: bool) -> Result<Vec<Row>> {
    let (heading, rule) = if with_duckdb { (" DuckDB | Against DuckDB |", "--:|--:|") } else { ("", "") };
    println!("| Query | Stock | By hand | pg_winnow | Speed-up | Target |{heading}\n|---|--:|--:|--:|--:|--:|{rule}");
    let mut rows = Vec::new();
    for (workload, scale) in workloads {
        let (mut session, limit) = (workload.load(server, *scale)?, limit_at(*scale));
        let mut contenders = vec![("", workload.query.as_str()), (OFF, &workload.query)];
        contenders.extend(workload.by_hand.as_deref().map(|query| (OFF, query)));
        let mut peer = with_duckdb.then(|| Peer::load(&mut session, &workload.query, limit)).transpose()?;
        let peers_turn = || peer.iter_mut().try_for_each(Peer::take_turn);
        let times = Timing::compare_groups(&mut session, &contenders, contenders.len(), ROUNDS, limit, peers_turn)?;
        let row = Row {
            name: workload.name.clone(),
            stock: times[1..]
                .iter()
                .copied()
                .min_by(|a, b| a.milliseconds().total_cmp(&b.milliseconds()))
                .context("stock")?,
            ours: times[0],
            duckdb: peer.map(Peer::finish).transpose()?,
        };
        let by_hand = times.get(2).map_or(String::new(), Timing::to_string);
        let target = workload.target.as_ref().map_or(String::new(), |target| format!("{target}x"));
        let against = row.against_duckdb().map_or(String::new(), |ratio| format!("{ratio:.1}x"));
        let peer = row.duckdb.map_or(String::new(), |time| format!(" {time} | {against} |"));
        println!(
            "| `{}` | {} | {by_hand} | {} | {:.1}x | {target} |{peer}",
            row.name,
            times[1],
            row.ours,
            row.speed_up()
        );
        rows.push(row);
    }
    Ok(rows)
}

pub fn print_means(rows: &[Row]) {
    let rows = || rows.iter().filter(|row| row.name != EARLY_NULL);
    let [stock, duckdb] =
        [geometric_mean(rows().map(Row::speed_up)), geometric_mean(rows().filter_map(Row::against_duckdb))];
    println!(
        "\nGeometric means without `{EARLY_NULL}`: {stock:.1}x stock's best, and {duckdb:.2}x DuckDB where that finishes."
    );
}

fn limit_at(scale: f64) -> u32 {
    (f64::from(LIMIT_SECONDS) * scale.max(1.0)) as u32
}

pub fn directions(server: &Server, scale: f64) -> Result<()> {
    println!("| Query | Stock, serial | Stock, parallel | Forward | Reverse | `auto` |\n|---|--:|--:|--:|--:|--:|");
    let settings = [
        "SET winnow.mode = off; SET max_parallel_workers_per_gather = 0",
        OFF,
        "SET winnow.mode = force; SET winnow.semi_direction = forward",
        "SET winnow.mode = force; SET winnow.semi_direction = reverse",
        "",
    ];
    for (name, swapped) in [
        ("semi_dense", "SELECT sum(bar.b) FROM bar WHERE EXISTS (SELECT 1 FROM foo WHERE foo.a = bar.b)"),
        (
            "semi_sparse",
            "SELECT count(*), sum(total) FROM orders o WHERE EXISTS (SELECT 1 FROM customers c WHERE o.customer_id = c.id)",
        ),
    ] {
        let workload = workload::named(name)?;
        let mut session = workload.load(server, scale)?;
        for (label, query) in [("", workload.query.as_str()), (", sides swapped", swapped)] {
            let times =
                Timing::compare(&mut session, &settings.map(|settings| (settings, query)), ROUNDS, limit_at(scale))?;
            println!("| `{name}`{label} | {} |", times.iter().map(Timing::to_string).collect::<Vec<_>>().join(" | "));
        }
    }
    Ok(())
}

pub fn bloom_filter(server: &Server, scale: f64) -> Result<()> {
    // The difference may be a few percent, which takes many rounds to see.
    const MANY_ROUNDS: usize = 41;
    println!("| Query | Without the filter | With it | Spilled without | Spilled with |\n|---|--:|--:|--:|--:|");
    let settings = ["SET winnow.enable_bloom_filter = off", "SET winnow.enable_bloom_filter = on"];
    for name in ["grace_selective", "grace_all_match"] {
        let workload = workload::named(name)?;
        let (mut session, query) = (workload.load(server, scale)?, workload.query.as_str());
        let times =
            Timing::compare(&mut session, &settings.map(|settings| (settings, query)), MANY_ROUNDS, limit_at(scale))?;
        let [without, with] = settings.map(|settings| {
            session.run(settings).explain("auto", "ANALYZE", query).count("WinnowHashJoin", "Disk Used") >> 10
        });
        println!("| `{name}` | {} | {} | {without} MB | {with} MB |", times[0], times[1]);
    }
    Ok(())
}
