//! The benchmarks behind docs/benchmarks.md. Each prints Markdown tables.

mod adversary;
mod chart;
mod compare;
mod duckdb;
mod growth;
mod overhead;
mod sweep;
mod timing;
mod tpc;
mod workload;

use anyhow::Result;

use crate::Server;
pub use timing::{Timing, progress};

pub const SECTIONS: [&str; 15] = [
    "benchmarks",
    "statements",
    "workloads",
    "variants",
    "published",
    "tpch",
    "tpcds",
    "directions",
    "bloom",
    "growth",
    "processes",
    "buffers",
    "sweep",
    "adversary",
    "overhead",
];

/// The sizes of Apache Cloudberry's published cases. The last has 160 million rows where they had a billion.
const PUBLISHED: [(&str, f64); 3] = [("not_in_dense", 4.0), ("semi_dense", 5.0), ("not_in_early_null", 10.0)];
const LARGE: [(&str, f64); 4] =
    [("not_in_dense", 4.0), ("semi_sparse", 2.0), ("except_table_diff", 2.0), ("grace_all_match", 3.0)];

/// A server that keeps the data in memory, and has one process for each core.
pub fn server(settings: &str) -> Result<Server> {
    let workers = std::thread::available_parallelism()?.get() - 1;
    Server::start(&format!(
        "shared_buffers = 6GB\nwal_level = minimal\nmax_wal_senders = 0\nmax_wal_size = 8GB\nmaintenance_work_mem = 1GB
         max_parallel_workers_per_gather = {workers}\n{settings}"
    ))
}

/// `name` is a section, or one file of the benchmarks, the statements, the workloads or the variants.
pub fn run(server: &Server, name: &str, scale: f64) -> Result<()> {
    println!("\n### {name}\n");
    let folder =
        || anyhow::Ok(workload::all_in(name)?.into_iter().map(|workload| (workload, scale)).collect::<Vec<_>>());
    match name {
        "benchmarks" => {
            let rows = compare::with_stock(server, &folder()?, true)?;
            compare::print_means(&rows);
            let path = std::env::var_os("CHART").unwrap_or_else(|| std::env::temp_dir().join("benchmarks.svg").into());
            progress(&format!("Writing the chart to {}", path.display()));
            Ok(std::fs::write(path, chart::draw(&rows))?)
        }
        "statements" | "workloads" | "variants" => compare::with_stock(server, &folder()?, false).map(drop),
        "published" => {
            let cases = PUBLISHED.map(|(name, scale)| Ok((workload::named(name)?, scale)));
            compare::with_stock(server, &cases.into_iter().collect::<Result<Vec<_>>>()?, false).map(drop)
        }
        "tpch" | "tpcds" => tpc::run(server, name),
        "directions" => compare::directions(server, scale),
        "bloom" => compare::bloom_filter(server, scale),
        "growth" => growth::run(server),
        "processes" => growth::processes(server, &LARGE),
        "buffers" => growth::small_buffers(),
        "sweep" => sweep::run(server),
        "adversary" => adversary::run(server),
        "overhead" => overhead::run(),
        name => compare::with_stock(server, &[(workload::named(name)?, scale)], false).map(drop),
    }
}
