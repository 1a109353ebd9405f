//! How time and memory grow with the data, and shrink with memory and processes.

use anyhow::Result;

use super::compare::OFF;
use super::{Timing, workload};
use crate::{SERIAL, Server, Session};

const ROUNDS: usize = 5;
const LIMIT_SECONDS: u32 = 120;
const SCALES: [f64; 2] = [0.1, 1.0];
const MEMORIES: [&str; 6] = ["1MB", "4MB", "16MB", "64MB", "256MB", "1GB"];
/// One for each node that hashes a whole input.
const NAMES: [&str; 12] = [
    "not_in_uuid",
    "semi_sparse",
    "anti_residual",
    "in_under_or",
    "grace_all_match",
    "intersect_three",
    "except_table_diff",
    "union_three",
    "latest_per_key",
    "find_duplicates",
    "correlated_lookup",
    "underestimated_loop",
];
/// These are also run with each amount of memory, and with small buffers.
const SPILLING: [&str; 3] = ["not_in_uuid", "semi_sparse", "grace_all_match"];
/// A scan does not keep a table of over a quarter of `shared_buffers` there, so the largest size would differ in kind.
const PREWARM: &str = "CREATE EXTENSION pg_prewarm; SELECT pg_prewarm(relid) FROM pg_stat_user_tables";

/// For each of the sizes, at each `work_mem`: the time, and a cell with that and the peak memory.
/// All take turns, since the machine's speed drifts.
fn measure(session: &mut Session, sizes: &[usize], memories: &[&str], query: &str) -> Result<Vec<(f64, String)>> {
    let at =
        |size| memories.iter().map(move |memory| format!("SET search_path = size{size}; SET work_mem = '{memory}'"));
    let settings: Vec<String> = sizes.iter().flat_map(at).collect();
    let contenders: Vec<_> = settings.iter().map(|settings| (settings.as_str(), query)).collect();
    let times = Timing::compare_groups(session, &contenders, memories.len(), ROUNDS, LIMIT_SECONDS, || Ok(()))?;
    let cell = |(settings, time): (&String, Timing)| {
        let plan = session.run("BEGIN").run(settings).explain("auto", "ANALYZE, TIMING OFF", query);
        let peak: u64 = plan.winnow_nodes().iter().filter_map(|(_, node)| node["Peak Memory"].as_u64()).sum();
        (time.milliseconds(), format!("{time}, {:.0} MB", peak as f64 / 1024.0))
    };
    Ok(settings.iter().zip(times).map(cell).collect())
}

pub fn run(server: &Server) -> Result<()> {
    let [small, large] = SCALES;
    let mut by_size =
        format!("| Query | `work_mem` | Scale {small} | Scale {large} | Growth in time |\n|---|--:|--:|--:|--:|\n");
    let mut by_memory = format!("| Query | {} |\n|---|{}\n", MEMORIES.join(" | "), "--:|".repeat(MEMORIES.len()));
    for name in NAMES {
        let (workload, memories) = (workload::named(name)?, ["1MB", "1GB"]);
        let mut session = workload::empty_database(server)?;
        for (size, scale) in SCALES.into_iter().enumerate() {
            session.try_run(&format!("CREATE SCHEMA size{size}; SET search_path = size{size}"))?;
            workload.load_into(&mut session, scale)?;
        }
        session.try_run(PREWARM)?;
        let cells = measure(&mut session, &[0, 1], &memories, &workload.query)?;
        for (index, memory) in memories.into_iter().enumerate() {
            let [small, large] = [0, 1].map(|size| &cells[size * memories.len() + index]);
            by_size += &format!("| `{name}` | {memory} | {} | {} | {:.1}x |\n", small.1, large.1, large.0 / small.0);
        }
        if SPILLING.contains(&name) {
            let cells = measure(&mut session, &[1], &MEMORIES, &workload.query)?;
            let cells: Vec<String> = cells.into_iter().map(|(_, cell)| cell).collect();
            by_memory += &format!("| `{name}` | {} |\n", cells.join(" | "));
        }
    }
    println!("{by_size}\nAt scale {large}, by `work_mem`:\n\n{by_memory}");
    Ok(())
}

/// The serial share is the one that Amdahl's law gives for the two times.
pub fn processes(server: &Server, cases: &[(&str, f64)]) -> Result<()> {
    println!("| Query | Scale | One process | Two | Speed-up | Serial share |\n|---|--:|--:|--:|--:|--:|");
    for &(name, scale) in cases {
        let workload = workload::named(name)?;
        let contenders =
            [SERIAL, "SET max_parallel_workers_per_gather = 1"].map(|settings| (settings, workload.query.as_str()));
        let times = Timing::compare(&mut workload.load(server, scale)?, &contenders, ROUNDS, LIMIT_SECONDS)?;
        let ratio = times[0].milliseconds() / times[1].milliseconds();
        let share = (100.0 * (2.0 / ratio - 1.0)).max(0.0);
        println!("| `{name}` | {scale} | {} | {} | {ratio:.2}x | {share:.0}% |", times[0], times[1]);
    }
    Ok(())
}

/// With the server's defaults: the tables are in the operating system's cache but not in its own, and JIT is on.
pub fn small_buffers() -> Result<()> {
    let server = super::server("shared_buffers = 128MB\njit = on")?;
    println!("JIT is available: {}\n", server.connect().value("SELECT pg_jit_available()::text"));
    println!("| Query | Tables | Stock's best | pg_winnow | Speed-up |\n|---|--:|--:|--:|--:|");
    for name in SPILLING.into_iter().chain(["star_report"]) {
        let workload = workload::named(name)?;
        let mut session = workload.load(&server, 1.0)?;
        let contenders = [(OFF, workload.by_hand.as_ref().unwrap_or(&workload.query).as_str()), ("", &workload.query)];
        let times = Timing::compare(&mut session, &contenders, 3, LIMIT_SECONDS)?;
        let size = session.value("SELECT pg_size_pretty(pg_database_size(current_database()))");
        println!(
            "| `{name}` | {size} | {} | {} | {:.1}x |",
            times[0],
            times[1],
            times[0].milliseconds() / times[1].milliseconds()
        );
    }
    Ok(())
}
