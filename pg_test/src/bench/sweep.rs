//! Looks for sizes at which `auto` is slower than `off`.

use std::time::Instant;

use anyhow::{Result, ensure};

use super::workload::empty_database;
use super::{Timing, progress};
use crate::{Server, Session};

const SIZES: [u32; 4] = [10, 1000, 100_000, 10_000_000];
const SHOWN: usize = 8;

/// `L` and `R` are tables. `K` is the column `common`, where nearly every row of the smaller has a partner, or `rare`.
pub const OPERATORS: [(&str, &str); 11] = [
    ("NOT IN", "SELECT id FROM L WHERE common NOT IN (SELECT K FROM R)"),
    ("IN", "SELECT id FROM L WHERE common IN (SELECT K FROM R)"),
    ("NOT EXISTS", "SELECT id FROM L l WHERE NOT EXISTS (SELECT FROM R r WHERE r.K = l.common)"),
    ("OR IN", "SELECT id FROM L WHERE id = 0 OR common IN (SELECT K FROM R)"),
    ("INTERSECT", "SELECT common FROM L INTERSECT SELECT K FROM R"),
    ("EXCEPT", "SELECT common FROM L EXCEPT SELECT K FROM R"),
    ("JOIN", "SELECT l.id + r.id FROM L l JOIN R r ON r.K = l.common"),
    ("UNION", "SELECT common FROM L UNION SELECT K FROM R"),
    ("DISTINCT", "SELECT DISTINCT r.id / 4 FROM L l JOIN R r ON r.K = l.common"),
    ("GROUP BY", "SELECT sum(id) + (SELECT count(*) FROM L WHERE id < 4) FROM R r GROUP BY r.K"),
    ("Sorted GROUP BY", "SELECT sum(l.id) FROM L l JOIN R r ON r.K = l.common GROUP BY r.id ORDER BY r.id"),
];

pub struct Point {
    label: String,
    off: f64,
    auto: f64,
}

impl Point {
    /// Above 1, `auto` is slower by both 10% and 0.2 ms.
    fn excess(&self) -> f64 {
        (self.auto - self.off) / (0.1 * self.off).max(0.2)
    }
}

pub fn run(server: &Server) -> Result<()> {
    let mut session = empty_database(server)?;
    for size in SIZES {
        progress(&format!("Loading {size} rows"));
        session.run(&format!(
            "CREATE TABLE l{size} AS SELECT i AS id, hashint8extended(i, 0) AS common FROM generate_series(1, {size}) i;
             CREATE TABLE r{size} AS SELECT id, common, CASE WHEN id % 1000 = 7 THEN common ELSE ~common END AS rare FROM l{size}"
        ));
    }
    let mut points = Vec::new();
    for (indexes, kind) in [("no index", None), ("indexes", Some("INDEX")), ("unique indexes", Some("UNIQUE INDEX"))] {
        for (kind, size) in kind.into_iter().flat_map(|kind| SIZES.map(|size| (kind, size))) {
            for (table, column) in [("l", "common"), ("r", "common"), ("r", "rare")] {
                let name = format!("{table}{size}_{column}");
                session.run(&format!("DROP INDEX IF EXISTS {name}; CREATE {kind} {name} ON {table}{size} ({column})"));
            }
        }
        session.run("VACUUM ANALYZE").run("CHECKPOINT");
        for (operator, template) in OPERATORS {
            progress(&format!("Sweeping {operator} with {indexes}"));
            for (left, right) in SIZES.into_iter().flat_map(|left| SIZES.map(|right| (left, right))) {
                for (column, limit) in [("common", ""), ("rare", ""), ("common", " LIMIT 10"), ("rare", " LIMIT 10")] {
                    let query = template
                        .replace(" L ", &format!(" l{left} "))
                        .replace(" R", &format!(" r{right}"))
                        .replace('K', column);
                    let label = format!("{operator}{limit} | {left} | {right} | {column}, {indexes}");
                    points.extend(measure(&mut session, label, &format!("SELECT count(*) FROM ({query}{limit}) s"))?);
                }
            }
        }
    }
    print_worst(points, "Matches");
    Ok(())
}

pub fn print_worst(mut points: Vec<Point>, last_label: &str) {
    points.sort_by(|a, b| b.excess().total_cmp(&a.excess()));
    let slower = points.iter().filter(|point| point.excess() > 1.0).count();
    println!(
        "`auto` is slower than `off` by more than both 10% and 0.2 ms at {slower} of the {} points measured. The worst:\n",
        points.len()
    );
    println!("| Query | Left rows | Right rows | {last_label} | `off` | `auto` |\n|---|--:|--:|---|--:|--:|");
    for Point { label, off, auto } in points.iter().take(SHOWN.max(slower)) {
        println!("| {label} | {} | {} |", Timing::Milliseconds(*off), Timing::Milliseconds(*auto));
    }
}

/// `None` for a slow query that gets stock's plan, which could differ only by noise.
pub fn measure(session: &mut Session, label: String, query: &str) -> Result<Option<Point>> {
    let [off, auto] = ["off", "auto"].map(|mode| session.explain(mode, "COSTS", query));
    let is_same = off.0 == auto.0;
    if is_same && off.nodes()[0]["Total Cost"].as_f64() > Some(5000.0) {
        return Ok(None);
    }
    let mut time = |mode: &str, limit: f64| {
        let start = Instant::now();
        let code =
            session.answer_in(mode, &format!("SET LOCAL statement_timeout = {limit:.0}; {query}")).code().to_owned();
        ensure!(code == "00000" || (code == "57014" && mode == "off"), "error {code} in {query}");
        Ok(start.elapsed().as_secs_f64() * 1000.0)
    };
    let auto = time("auto", 60_000.0)?;
    if is_same && auto > 20.0 {
        return Ok(None);
    }
    // Stock is stopped once it has clearly lost.
    let first = Point { label, off: time("off", 1.5 * auto + 5.0)?, auto };
    if first.off > 1.3 * first.auto && first.off > 5.0 {
        return Ok(Some(first));
    }
    let rounds = if first.auto < 20.0 { 21 } else { 3 };
    let mut point = first;
    // Among a thousand points some look slower by chance, so one that does is timed again, for longer.
    for rounds in [rounds, 7 * rounds] {
        let contenders = [("SET winnow.mode = off", query), ("SET winnow.mode = auto", query)];
        let times = Timing::compare(session, &contenders, rounds, 60)?;
        (point.off, point.auto) = (times[0].milliseconds(), times[1].milliseconds());
        if point.excess() <= 1.0 {
            break;
        }
    }
    if point.excess() > 1.0 {
        progress(&format!("{}: {:.2} ms off, {:.2} ms auto", point.label, point.off, point.auto));
    }
    Ok(Some(point))
}
