//! A connection, with ways to compare our answers with stock's.

use std::time::Instant;

use postgres::{Client, SimpleQueryMessage};

use crate::Plan;

pub const SERIAL: &str = "SET max_parallel_workers_per_gather = 0";
pub const PARALLEL: &str =
    "SET max_parallel_workers_per_gather = 3; SET parallel_setup_cost = 0; SET parallel_tuple_cost = 0;
    SET min_parallel_table_scan_size = 0; SET min_parallel_index_scan_size = 0";

/// Everything about a statement's outcome that may not differ from stock's.
#[derive(Clone, Debug, PartialEq)]
pub enum Answer {
    /// Sorted, with `|` between the columns; and the sum of the counts in the command tags.
    Rows(Vec<String>, u64),
    Error {
        code: String,
        message: String,
        context: Option<String>,
    },
}

impl Answer {
    pub fn code(&self) -> &str {
        match self {
            Answer::Rows(..) => "00000",
            Answer::Error { code, .. } => code,
        }
    }

    pub fn summary(&self) -> String {
        match self {
            Answer::Rows(rows, count) => format!("{count} rows, from {:?}", &rows[..rows.len().min(8)]),
            error => format!("{error:?}"),
        }
    }
}

pub struct Session {
    pub client: Client,
}

impl Session {
    pub fn new(client: Client) -> Self {
        Self { client }
    }

    pub fn try_run(&mut self, sql: &str) -> Result<(), postgres::Error> {
        self.client.batch_execute(sql)
    }

    pub fn run(&mut self, sql: &str) -> &mut Self {
        self.try_run(sql).unwrap_or_else(|error| panic!("{error:?} in {sql}"));
        self
    }

    fn fetch(&mut self, sql: &str) -> Result<(Vec<String>, u64), postgres::Error> {
        let (mut rows, mut count) = (Vec::new(), 0);
        for message in self.client.simple_query(sql)? {
            match message {
                SimpleQueryMessage::Row(row) => rows
                    .push((0..row.len()).map(|index| row.get(index).unwrap_or("NULL")).collect::<Vec<_>>().join("|")),
                SimpleQueryMessage::CommandComplete(tag) => count += tag,
                _ => {}
            }
        }
        Ok((rows, count))
    }

    /// In the order in which they came.
    pub fn rows(&mut self, sql: &str) -> Vec<String> {
        self.fetch(sql).unwrap_or_else(|error| panic!("{error:?} in {sql}")).0
    }

    pub fn value(&mut self, sql: &str) -> String {
        self.rows(sql).join("\n")
    }

    pub fn answer(&mut self, sql: &str) -> Answer {
        self.timed_answer(sql).0
    }

    /// With the milliseconds until all rows had come. Sorting them takes a time that depends on their order.
    pub fn timed_answer(&mut self, sql: &str) -> (Answer, f64) {
        let start = Instant::now();
        let (fetched, time) = (self.fetch(sql), start.elapsed().as_secs_f64() * 1000.0);
        let answer = match fetched {
            Ok((mut rows, count)) => {
                rows.sort();
                Answer::Rows(rows, count)
            }
            Err(error) => match error.as_db_error() {
                Some(error) => Answer::Error {
                    code: error.code().code().into(),
                    message: error.message().into(),
                    context: error.where_().map(String::from),
                },
                None => Answer::Error { code: "08006".into(), message: error.to_string(), context: None },
            },
        };
        (answer, time)
    }

    /// The answer under a `winnow.mode`, in a transaction that is rolled back.
    pub fn answer_in(&mut self, mode: &str, sql: &str) -> Answer {
        self.run(&format!("BEGIN; SET LOCAL winnow.mode = {mode}"));
        let answer = self.answer(sql);
        // The connection may be lost, which the answer then shows.
        let _ = self.roll_back();
        answer
    }

    /// A timeout that fires late cancels the next statement, so this tries twice.
    pub fn roll_back(&mut self) -> Result<(), postgres::Error> {
        self.try_run("ROLLBACK").or_else(|_| self.try_run("ROLLBACK"))
    }

    pub fn try_explain(&mut self, mode: &str, options: &str, sql: &str) -> Result<Plan, Answer> {
        match self.answer_in(mode, &format!("EXPLAIN (FORMAT JSON, {options}) {sql}")) {
            Answer::Rows(rows, _) => Ok(Plan(serde_json::from_str(&rows[0]).expect("EXPLAIN gives JSON"))),
            error => Err(error),
        }
    }

    pub fn explain(&mut self, mode: &str, options: &str, sql: &str) -> Plan {
        self.try_explain(mode, options, sql).unwrap_or_else(|error| panic!("{error:?} in {sql}"))
    }

    /// Asserts that the statement succeeds with stock's answer, and that the node ran. Returns the analysed plan.
    pub fn check(&mut self, node: &str, sql: &str) -> Plan {
        // Short of memory, stock may be quadratic.
        let stock = self.answer_in("off", &format!("SET LOCAL work_mem = '64MB'; {sql}"));
        let ours = self.answer_in("force", sql);
        assert!(
            stock.code() == "00000" && ours == stock,
            "{sql}\nstock: {}\nours: {}",
            stock.summary(),
            ours.summary()
        );
        let plan = self.explain("force", "ANALYZE, VERBOSE", sql);
        assert!(plan.count(node, "Actual Loops") > 0, "{node} did not run in {sql}");
        plan
    }

    /// Runs `test` serially and in parallel, each in memory and with the least `work_mem`.
    /// It is told whether the plan will be parallel and whether memory is short.
    pub fn in_every_setting(&mut self, mut test: impl FnMut(&mut Self, bool, bool)) {
        for (workers, memory) in [(SERIAL, "64MB"), (SERIAL, "64kB"), (PARALLEL, "64MB"), (PARALLEL, "64kB")] {
            self.run(workers).run(&format!("SET work_mem = '{memory}'"));
            test(self, workers == PARALLEL, memory == "64kB");
        }
    }
}
