//! A differential fuzzer: random schemas and nested queries, with `winnow.mode` off and on.

mod choices;
mod judge;
mod query;
mod schema;
mod settings;
mod shrink;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use crate::Server;
use crate::bench::progress;
use choices::Choices;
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
    pub compared: u64,
    /// Of those, the ones that ran on our nodes; on a lookup; and on nodes that `auto` chose.
    pub on_our_nodes: u64,
    pub on_lookups: u64,
    pub chosen_by_cost: u64,
    /// The ones that were written with a cast or division that fails on some rows.
    pub planted: u64,
    /// The ones that were run again and met a failing allocation.
    pub starved: u64,
    /// Stock gave no answer.
    pub skipped: u64,
    /// For each failure, a script that reproduces it.
    pub failures: Vec<String>,
}

impl Report {
    fn count(&mut self, case: &Coverage) {
        self.compared += 1;
        self.on_our_nodes += u64::from(case.on_our_nodes);
        self.on_lookups += u64::from(case.on_lookups);
        self.chosen_by_cost += u64::from(case.on_our_nodes && !case.is_forced);
        self.planted += u64::from(case.is_planted);
        self.starved += u64::from(case.was_starved);
        if self.compared.is_multiple_of(QUERIES_BETWEEN_NOTES) {
            progress(&format!("{} queries compared", self.compared));
        }
    }
}

/// Schema number `n` and its queries depend only on `n`. Each server takes one schema at a time.
/// The servers must be [starvable](Server::start_starvable).
pub fn run(servers: &[Server], first_schema: u64, limits: Limits) -> Report {
    let run = Run { limits, start: Instant::now(), next_schema: first_schema.into(), report: Mutex::default() };
    std::thread::scope(|scope| {
        for server in servers {
            scope.spawn(|| {
                while !run.is_over() {
                    run.try_schema(server, run.next_schema.fetch_add(1, Ordering::Relaxed));
                }
            });
        }
    });
    std::mem::take(&mut run.report())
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

    fn try_schema(&self, server: &Server, seed: u64) {
        let (size, queries) = if seed % 4 == 3 { (Size::Large, 200) } else { (Size::Small, 400) };
        let schema = schema::generate(&mut Choices::random(seed), size);
        let mut owner = server.connect();
        // Definitions that were rolled back have left dead rows in the catalogs.
        owner.run("DROP SCHEMA IF EXISTS public CASCADE; CREATE SCHEMA public").run("VACUUM");
        for batch in &schema {
            owner.run(batch);
        }
        drop(owner);
        let mut judge = Judge::connect(server, size);
        for number in (0..queries).take_while(|_| !self.is_over()) {
            let mut choices = Choices::random(seed << 16 | number);
            match judge.judge(&mut choices) {
                Verdict::Agreed(case) => self.report().count(&case),
                Verdict::Skipped => self.report().skipped += 1,
                Verdict::Failed(failure) => {
                    let (tables, case) = (schema.concat(), shrink::shrink(server, choices, size, failure).script);
                    self.report().failures.push(format!("-- schema {seed}, query {number}\n{tables}\n{case}"));
                    judge = Judge::connect(server, size);
                }
            }
        }
    }
}
