//! A differential fuzzer: random schemas and nested queries, with `winnow.mode` off and on.

mod choices;
mod environment;
mod judge;
mod query;
mod schema;
mod settings;
mod shrink;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::Cluster;
use crate::bench::progress;
use choices::Choices;
pub use environment::Environment;
use judge::{Coverage, Judge, Verdict};
use schema::Size;

const QUERIES_BETWEEN_NOTES: u64 = 10_000;

/// A run ends at the first of these that it reaches.
#[derive(Clone, Copy)]
pub struct Limits {
    pub time: Option<Duration>,
    pub compared: Option<u64>,
    pub failures: usize,
}

#[derive(Default)]
pub struct Report {
    time: Duration,
    pub compared: u64,
    /// Of those, the ones that ran on our nodes; on a lookup; and on nodes that `auto` chose.
    pub on_our_nodes: u64,
    pub on_lookups: u64,
    pub chosen_by_cost: u64,
    /// The ones that were written with a cast or division that fails on some rows.
    pub planted: u64,
    /// The ones that were run again and met a failing allocation.
    pub starved: u64,
    /// The ones that changed a table, whose rows were then compared.
    pub writes: u64,
    /// Stock gave no answer.
    pub skipped: u64,
    /// For each failure, a script that reproduces it.
    pub failures: Vec<String>,
}

impl Report {
    /// Prints the counts, and the script of each failure, which is an error.
    pub fn conclude(&self) -> Result<()> {
        let share = |count: u64| 100 * count / self.compared.max(1);
        eprintln!("{} queries compared in {:.0?}, and {} skipped", self.compared, self.time, self.skipped);
        eprintln!(
            "{}% ran on pg_winnow's nodes, {}% on a lookup, and {}% on nodes that auto chose",
            share(self.on_our_nodes),
            share(self.on_lookups),
            share(self.chosen_by_cost)
        );
        let [writes, planted, starved] = [self.writes, self.planted, self.starved].map(share);
        eprintln!("{writes}% were writes, {planted}% had planted errors, and {starved}% met a failing allocation");
        self.failures.iter().for_each(|script| println!("{script}\n"));
        let count = self.failures.len();
        ensure!(count == 0, "answers that differ from stock's: {count}; a script above reproduces each");
        Ok(())
    }

    fn count(&mut self, case: &Coverage) {
        self.compared += 1;
        self.on_our_nodes += u64::from(case.on_our_nodes);
        self.on_lookups += u64::from(case.on_lookups);
        self.chosen_by_cost += u64::from(case.on_our_nodes && !case.is_forced);
        self.planted += u64::from(case.is_planted);
        self.writes += u64::from(case.is_write);
        self.starved += u64::from(case.was_starved);
        if self.compared.is_multiple_of(QUERIES_BETWEEN_NOTES) {
            progress(&format!("{} queries compared", self.compared));
        }
    }
}

/// Schema number `n` and its queries depend only on `n`. Each cluster takes one schema at a time.
pub fn run(clusters: &[Cluster], first_schema: u64, limits: Limits) -> Report {
    let run = Run { limits, start: Instant::now(), next_schema: first_schema.into(), report: Mutex::default() };
    std::thread::scope(|scope| {
        for cluster in clusters {
            scope.spawn(|| {
                while !run.is_over() {
                    run.try_schema(cluster, run.next_schema.fetch_add(1, Ordering::Relaxed));
                }
            });
        }
    });
    Report { time: run.start.elapsed(), ..std::mem::take(&mut *run.report()) }
}

struct Run {
    limits: Limits,
    start: Instant,
    next_schema: AtomicU64,
    report: Mutex<Report>,
}

impl Run {
    fn report(&self) -> MutexGuard<'_, Report> {
        self.report.lock().expect("no thread panics while it counts")
    }

    fn is_over(&self) -> bool {
        let report = self.report();
        report.failures.len() >= self.limits.failures
            || self.limits.time.is_some_and(|time| self.start.elapsed() > time)
            || self.limits.compared.is_some_and(|compared| report.compared >= compared)
    }

    fn try_schema(&self, cluster: &Cluster, seed: u64) {
        let (size, queries) = if seed % 4 == 3 { (Size::Large, 200) } else { (Size::Small, 400) };
        let schema = schema::generate(&mut Choices::random(seed), size, cluster.product);
        // Citus would send only some of the definitions to its workers.
        let locally = if cluster.workers.is_empty() { "" } else { "SET citus.enable_ddl_propagation = off" };
        let mut owner = cluster.connect();
        owner.run(&format!("DROP SCHEMA IF EXISTS {0} CASCADE; CREATE SCHEMA {0}", cluster.schema()));
        for server in cluster.servers() {
            // Definitions that were rolled back have left dead rows in the catalogs.
            server.connect().run(locally).run("VACUUM").run(&schema[0]);
        }
        for batch in &schema[1..] {
            owner.run(batch);
        }
        drop(owner);
        let mut judge = Judge::connect(cluster, size);
        for number in (0..queries).take_while(|_| !self.is_over()) {
            let mut choices = Choices::random(seed << 16 | number);
            match judge.judge(&mut choices) {
                Verdict::Agreed(case) => self.report().count(&case),
                Verdict::Skipped => self.report().skipped += 1,
                Verdict::StockCrashed => {
                    progress(&format!("Schema {seed}, query {number} crashes a server in mode off"));
                    judge = Judge::connect(cluster, size);
                    cluster.servers().for_each(|server| drop(server.take_alarms()));
                }
                Verdict::Failed(failure) => {
                    let (tables, case) = (schema.concat(), shrink::shrink(cluster, choices, size, failure).script);
                    self.report().failures.push(format!("-- schema {seed}, query {number}\n{tables}\n{case}"));
                    judge = Judge::connect(cluster, size);
                }
            }
        }
    }
}
