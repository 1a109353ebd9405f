//! pg_winnow beside real builds of Citus and TimescaleDB.

mod citus;
mod timescale;
mod timing;

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::{Cluster, Loading, Product, Session, output_of, pg_config};
pub use timing::time;

const TESTED_ROWS: u32 = 40_000;

struct Case {
    label: &'static str,
    /// After a write comes a digest of its table.
    sql: &'static str,
    /// In `auto`, one of our nodes whose name has this must run on some server, unless it is empty.
    node: &'static str,
    /// The product's own nodes that the plan must keep.
    kept: &'static [&'static str],
}

const fn case(label: &'static str, node: &'static str, sql: &'static str) -> Case {
    Case { label, sql, node, kept: &[] }
}

/// Batches in which `#` is the number of rows, and the cases.
fn suite(product: Product) -> (&'static [&'static str], &'static [Case]) {
    match product {
        Product::Citus => (citus::TABLES, citus::CASES),
        Product::Timescale => (timescale::TABLES, timescale::CASES),
    }
}

/// `None` if the server does not have the product.
pub fn version_of(product: Product) -> Result<Option<String>> {
    let shared = output_of(Command::new(pg_config()?).arg("--sharedir"))?;
    if !Path::new(&shared).join(format!("extension/{}.control", product.name())).exists() {
        return Ok(None);
    }
    let query = match product {
        Product::Citus => "SHOW citus.version",
        Product::Timescale => "SELECT extversion FROM pg_extension WHERE extname = 'timescaledb'",
    };
    Ok(Some(Cluster::start(product, Loading::After, "")?.connect().value(query)))
}

fn load(cluster: &Cluster, product: Product, rows: u32) -> Session {
    let mut session = cluster.connect();
    suite(product).0.iter().for_each(|batch| _ = session.run(&batch.replace('#', &rows.to_string())));
    session
}

/// Returns the number of statements.
pub fn check(product: Product, loading: Loading) -> Result<usize> {
    // Stock then hashes no subquery, and Citus runs no queries of its own, which `winnow.stats` would count.
    let cluster = Cluster::start(product, loading, "work_mem = 64kB\ncitus.recover_2pc_interval = -1")?;
    let (mut session, cases) = (load(&cluster, product, TESTED_ROWS), suite(product).1);
    let mut watchers = Vec::from_iter(cluster.servers().map(|server| server.connect()));
    for Case { label, sql, node, kept } in cases {
        let runs = format!("SELECT sum(executions) FROM winnow.stats WHERE operator ~ '{node}'");
        let mut runs = || Vec::from_iter(watchers.iter_mut().map(|watcher| watcher.value(&runs)));
        let before = runs();
        session.run("RESET parallel_leader_participation");
        let stock = session.run("BEGIN; SET LOCAL winnow.mode = off; SET LOCAL work_mem = '64MB'").answer(sql);
        session.run("ROLLBACK");
        ensure!(stock.code() == "00000", "{label}: stock gives {}", stock.summary());
        ensure!(runs() == before, "{label}: {node} ran in mode off, {before:?} became {:?}", runs());
        let first = sql.split(';').next().unwrap_or(sql);
        let stocks_plan = session.explain("off", "VERBOSE", first);
        for (mode, leader) in [("auto", "on"), ("force", "on"), ("force", "off")] {
            session.run(&format!("SET parallel_leader_participation = {leader}"));
            let ours = session.answer_in(mode, sql);
            ensure!(ours == stock, "{label} in {mode}\nstock: {}\nours: {}", stock.summary(), ours.summary());
            let plan = session.explain(mode, "VERBOSE", first);
            ensure!(node.is_empty() || runs() != before, "{label}: no {node} ran in {:#}", plan.0);
            ensure!(citus::sends_the_same(&plan.0, &stocks_plan.0), "{label} has other tasks in {:#}", plan.0);
            for name in kept.iter().filter(|_| mode == "auto") {
                let count =
                    |plan: &Value| fields(plan, "Custom Plan Provider").iter().filter(|&&it| it == name).count();
                let (stocks, ours) = (count(&stocks_plan.0), count(&plan.0));
                ensure!(stocks > 0 && ours == stocks, "{label} has {ours} of stock's {stocks} {name} in {:#}", plan.0);
            }
        }
    }
    if product == Product::Citus {
        citus::check_status(&cluster, loading)?;
    }
    Ok(cases.len())
}

/// The values of all fields with this name, at any depth.
fn fields<'a>(value: &'a Value, name: &str) -> Vec<&'a Value> {
    match value {
        Value::Array(items) => items.iter().flat_map(|item| fields(item, name)).collect(),
        Value::Object(own) => {
            own.get(name).into_iter().chain(own.values().flat_map(|item| fields(item, name))).collect()
        }
        _ => Vec::new(),
    }
}
