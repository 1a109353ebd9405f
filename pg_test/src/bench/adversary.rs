//! The sweep's operators where the planner is misled, and under parents that make a wrong choice costly.

use anyhow::Result;

use super::progress;
use super::sweep::{OPERATORS, measure, print_worst};
use super::workload::empty_database;
use crate::Server;

const SIZES: [(u32, u32); 3] = [(2000, 300_000), (300_000, 2000), (100_000, 100_000)];

/// A filter that passes a hundred times as many rows as the planner expects, and one that passes a hundredth.
const TOO_LOW: &str = "id % 2 = 0";
const TOO_HIGH: &str = "nullif(id % 100 = 0, false) IS NOT NULL";
const ESTIMATES: [(&str, [&str; 2]); 4] = [
    ("left too low", [TOO_LOW, "true"]),
    ("left too high", [TOO_HIGH, "true"]),
    ("right too low", ["true", TOO_LOW]),
    ("right too high", ["true", TOO_HIGH]),
];

/// `Q` is the operator's query. Each has a further filter for the left table.
const PARENTS: [(&str, &str, &str); 4] = [
    ("rows returned", "Q", "true"),
    ("costly parent", "SELECT max(md5(repeat(v::text, 40))) FROM (Q) s(v)", "true"),
    ("rescans", "SELECT sum((SELECT count(*) FROM (Q) s)) FROM generate_series(1, 5) step(n)", "id > step.n"),
    (
        "recursion",
        "WITH RECURSIVE step(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM step WHERE n < 6 AND n NOT IN (SELECT -1 - abs(v % 9) FROM (Q) s(v))) SELECT count(*) FROM step",
        "id > step.n",
    ),
];

pub fn run(server: &Server) -> Result<()> {
    let mut session = empty_database(server)?;
    let (mut points, mut workers) = (Vec::new(), (0..3).cycle());
    for (left, right) in SIZES {
        session.run(&format!(
            "DROP TABLE IF EXISTS one, other;
             CREATE TABLE one AS SELECT i AS id, hashint8extended(i, 0) AS common FROM generate_series(1, {left}) i;
             CREATE TABLE other AS SELECT i AS id, hashint8extended({right} - i, 0) AS common FROM generate_series(1, {right}) i"
        ));
        for (indexes, sql) in
            [("no index", ""), ("indexes", "CREATE INDEX ON one (common); CREATE INDEX ON other (common)")]
        {
            session.run(sql).run("VACUUM ANALYZE");
            progress(&format!("Misleading the planner on {left} and {right} rows with {indexes}"));
            for ((operator, template), (estimate, filters)) in
                OPERATORS.into_iter().flat_map(|it| ESTIMATES.map(|how| (it, how)))
            {
                for ((parent, outside, own_filter), workers) in PARENTS.into_iter().zip(&mut workers) {
                    let table = |name: &str, filter: &str| format!("(SELECT * FROM {name} WHERE {filter})");
                    let left_table = table("one", &format!("{} AND {own_filter}", filters[0]));
                    let query = template
                        .replace('K', "common")
                        .replace(" R r", " R")
                        .replace(" L l", " L")
                        .replace(" R", &format!(" {} r", table("other", filters[1])))
                        .replace(" L ", &format!(" {left_table} l "));
                    let label =
                        format!("{operator} | {left} | {right} | {estimate}, {parent}, {indexes}, {workers} workers");
                    session.run(&format!("SET max_parallel_workers_per_gather = {workers}"));
                    points.extend(measure(&mut session, label, &outside.replace('Q', &query))?);
                }
            }
        }
    }
    print_worst(points, "Case");
    Ok(())
}
