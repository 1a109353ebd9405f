//! One random case: its runs on stock and on our nodes, and whether they agree.

use std::time::{Duration, Instant};

use super::choices::Choices;
use super::query::{self, Statement};
use super::schema::Size;
use super::settings;
use crate::{Answer, Cluster, Product, Session};

const SUCCESS: &str = "00000";
const UNSUPPORTED: &str = "0A000";
const POLICY_VIOLATION: &str = "42501";
const OUT_OF_MEMORY: &str = "53200";
const TIMEOUT: &str = "57014";
const DEADLOCK: &str = "40P01";
/// PostgreSQL 18.6 fails so, with no library loaded, when it sorts some nested set operations that mix text and varchar.
const STOCK_FAULT: &str = "could not find pathkey item to sort";
/// Stock's answer does not depend on the settings, and with plenty of memory it comes sooner.
const STOCK_SETTINGS: &str = "SET work_mem = '256MB'; SET max_parallel_workers_per_gather = 0;";
/// TimescaleDB 2.29 can take unsorted chunks for sorted ones, and then gives a group twice. It does not under this.
const UNOPTIMISED: &str = "SET timescaledb.enable_optimizations = off;";
/// TimescaleDB 2.29 loses some rows only if a parallel worker starts, which can depend on when another has ended.
const RACE_TRIES: usize = 10;
/// How long stock gets, in milliseconds. With assertions, four cases in five take under 15 and one in ten over 100.
/// To wait 100 for each of those took a quarter of the time, so only some get a long wait.
const PATIENCE: [u32; 10] = [20, 20, 20, 20, 20, 20, 20, 20, 50, 150];
/// Beside another product. To cancel a statement, Citus closes its connections.
const PRODUCT_PATIENCE: u32 = 250;
/// How many times as long a run gets under the random settings, before stock is tried under them too.
const SLOWDOWN: u32 = 10;
/// The milliseconds after which a statement counts as endless.
const LAST_WAIT: u32 = 120_000;
const RUNS: &str = "SELECT sum(executions), sum(executions) FILTER (WHERE operator = 'WinnowLookup') FROM winnow.stats";

pub enum Verdict {
    Agreed(Coverage),
    /// Stock gave no answer.
    Skipped,
    /// Another product has brought a server down with `winnow.mode = off`.
    StockCrashed,
    Failed(Failure),
}

pub struct Coverage {
    pub on_our_nodes: bool,
    pub on_lookups: bool,
    pub is_forced: bool,
    pub is_planted: bool,
    pub is_write: bool,
    pub was_starved: bool,
}

pub struct Failure {
    pub script: String,
    /// Stock's SQLSTATE and ours.
    pub codes: [String; 2],
}

pub struct Judge<'a> {
    cluster: &'a Cluster,
    session: Session,
    workers: Vec<Session>,
    size: Size,
    /// The executions of all our nodes and of lookups, as last read.
    runs: [u64; 2],
}

impl<'a> Judge<'a> {
    /// Waits for the servers to recover, if one has crashed. No other connection to them may run our nodes.
    pub fn connect(cluster: &'a Cluster, size: Size) -> Self {
        let deadline = Instant::now() + Duration::from_millis(LAST_WAIT.into());
        while Instant::now() < deadline {
            let workers = cluster.workers.iter().map(|worker| worker.connect_to("postgres")).collect();
            if let (Ok(session), Ok(workers)) = (cluster.try_connect(), workers) {
                let mut judge = Self { cluster, session, workers, size, runs: [0; 2] };
                if judge.what_ran().is_ok() {
                    return judge;
                }
            }
            std::thread::sleep(Duration::from_millis(100));
        }
        panic!("the server does not accept connections");
    }

    pub fn judge(&mut self, choices: &mut Choices) -> Verdict {
        let modes = if self.size == Size::Large { &["auto"][..] } else { &["force", "force", "force", "auto"] };
        let (settings, mode) = (settings::generate(choices), *choices.pick(modes));
        let starvation = choices.rarely(5).then(|| settings::starvation(choices)).filter(|_| !self.has_product());
        let (patience, explains) = (*choices.pick(&PATIENCE), choices.rarely(4));
        let patience = if self.has_product() { PRODUCT_PATIENCE } else { patience };
        let mut statement = query::statement(choices);
        if !self.workers.is_empty() {
            // A parallel worker cannot read a table of Citus.
            statement.setup = statement.setup.replace(" PARALLEL SAFE", "");
        }
        let Statement { setup, sql, is_planted, .. } = &statement;

        let stock = self.answer("off", patience, STOCK_SETTINGS, &statement);
        if self.has_product() && stock.code() != SUCCESS || !self.timescale_alarms().is_empty() {
            return if self.what_ran().is_ok() { Verdict::Skipped } else { Verdict::StockCrashed };
        }
        // Where stock springs a trap, we need not.
        if matches!(stock.code(), TIMEOUT | POLICY_VIOLATION)
            || (*is_planted && is_data_error(&stock))
            || matches!(&stock, Answer::Error { message, .. } if message == STOCK_FAULT)
        {
            return Verdict::Skipped;
        }
        let failed_in = |mode: &str, settings: &str, sql: &str, ours: &Answer| {
            let answers = format!("-- stock: {}\n-- ours: {}", stock.summary(), ours.summary());
            Verdict::Failed(Failure {
                script: format!("BEGIN;\n{settings}\nSET winnow.mode = {mode};\n{setup}{sql};\nROLLBACK;\n{answers}"),
                codes: [stock.code().into(), ours.code().into()],
            })
        };

        let failed = |settings: &str, sql: &str, ours: &Answer| failed_in(mode, settings, sql, ours);

        // Beside another product, each statement runs in both modes.
        let other = self.has_product().then_some(if mode == "auto" { "force" } else { "auto" });
        let mut ran = Ok((false, false));
        for mode in other.into_iter().chain([mode]) {
            let ours = self.our_answer(mode, patience, &settings, &statement);
            ran = self.what_ran();
            let Some(ours) = ours else { return Verdict::Skipped };
            if ran.is_ok() && self.is_refused(&stock, &ours, &settings, &statement)
                || self.stock_fails_too(&ours, &settings, &statement)
            {
                return Verdict::Skipped;
            }
            if ours != stock || ours.code() != SUCCESS {
                return failed_in(mode, &settings, sql, &ours);
            }
            if let Some(alarm) = self.timescale_alarms().pop() {
                self.answer("off", LAST_WAIT, &settings, &statement);
                return match self.timescale_alarms().is_empty() {
                    true => failed_in(mode, &settings, &format!("-- {alarm}\n{sql}"), &ours),
                    false => Verdict::Skipped,
                };
            }
        }
        let (on_our_nodes, on_lookups) = match ran {
            Ok(ran) => ran,
            Err(error) => return failed(&settings, &format!("{sql};\n{RUNS}"), &error),
        };
        if explains && !sql.starts_with("FETCH") {
            let explain = Statement { setup: setup.clone(), sql: format!("EXPLAIN VERBOSE {sql}"), ..statement };
            // Citus can wait for its own lock here, until the timeout or its deadlock detector ends that.
            let wait = if self.has_product() { PRODUCT_PATIENCE } else { LAST_WAIT };
            if let error @ Answer::Error { .. } = self.answer(mode, wait, &settings, &explain)
                && !(self.has_product()
                    && ([TIMEOUT, DEADLOCK].contains(&error.code())
                        || self.answer("off", wait, &settings, &explain).code() == error.code()))
            {
                return failed(&settings, &explain.sql, &error);
            }
        }
        let mut was_starved = false;
        if let Some(starvation) = starvation {
            let starved = settings.clone() + &starvation;
            let ours = self.answer(mode, LAST_WAIT, &starved, &statement);
            was_starved = ours.code() == OUT_OF_MEMORY;
            let is_right = was_starved || ours == stock || self.stock_fails_too(&ours, &settings, &statement);
            if !is_right {
                return failed(&starved, sql, &ours);
            }
            if let Err(error) = self.what_ran() {
                return failed(&starved, &format!("{sql};\n{RUNS}"), &error);
            }
        }
        let is_forced = mode == "force";
        Verdict::Agreed(Coverage {
            on_our_nodes,
            on_lookups,
            is_forced,
            is_planted: *is_planted,
            is_write: statement.changes_rows,
            was_starved,
        })
    }

    /// Whether another product stores the tables.
    fn has_product(&self) -> bool {
        self.cluster.product.is_some()
    }

    /// Whether stock has no way to run the statement, or another product gives our answer under other settings.
    fn is_refused(&mut self, stock: &Answer, ours: &Answer, settings: &str, statement: &Statement) -> bool {
        let is_alike = |other: Answer| other == *ours || (ours.code() != SUCCESS && other.code() == ours.code());
        match ours == stock {
            true => stock.code() == UNSUPPORTED,
            false => {
                self.has_product()
                    && ours.code() != TIMEOUT
                    && ((0..RACE_TRIES).any(|_| is_alike(self.answer("off", LAST_WAIT, settings, statement)))
                        || self.cluster.product == Some(Product::Timescale)
                            && ours.code() == SUCCESS
                            && self.answer("off", LAST_WAIT, UNOPTIMISED, statement) == *ours)
            }
        }
    }

    /// TimescaleDB 2.29 leaves relations open after some subqueries in an aggregate's FILTER, in any mode.
    fn timescale_alarms(&self) -> Vec<String> {
        match self.cluster.product {
            Some(Product::Timescale) => self.cluster.server.take_alarms(),
            _ => Vec::new(),
        }
    }

    /// None if the settings make the parts that are left to stock too slow.
    fn our_answer(&mut self, mode: &str, patience: u32, settings: &str, statement: &Statement) -> Option<Answer> {
        let ours = self.answer(mode, patience * SLOWDOWN, settings, statement);
        if ours.code() != TIMEOUT {
            return Some(ours);
        }
        let stock = self.answer("off", patience * SLOWDOWN, settings, statement);
        // A forced plan may be a poor one, but it must end.
        (stock.code() != TIMEOUT).then(|| self.answer(mode, LAST_WAIT, settings, statement))
    }

    /// Which rows stock reaches depends on its plan, and so on the settings. In parallel it also depends on timing.
    fn stock_fails_too(&mut self, ours: &Answer, settings: &str, statement: &Statement) -> bool {
        statement.is_planted
            && is_data_error(ours)
            && (0..5).any(|_| is_data_error(&self.answer("off", LAST_WAIT, settings, statement)))
    }

    /// Whether any of our nodes, and any lookup, has run since the last call.
    fn what_ran(&mut self) -> Result<(bool, bool), Answer> {
        let mut runs = [0; 2];
        for session in std::iter::once(&mut self.session).chain(&mut self.workers) {
            let mut answer = session.answer(RUNS);
            // A timeout that fires as a statement ends cancels the next one.
            if answer.code() == TIMEOUT {
                answer = session.answer(RUNS);
            }
            let Answer::Rows(rows, _) = answer else { return Err(answer) };
            runs.iter_mut().zip(rows[0].split('|')).for_each(|(sum, own)| *sum += own.parse::<u64>().expect("a sum"));
        }
        let before = std::mem::replace(&mut self.runs, runs);
        Ok((runs[0] != before[0], runs[1] != before[1]))
    }

    /// Leaves no trace of the settings or the statement.
    ///
    /// A server with assertions checks all its memory at each BEGIN, ROLLBACK and end of a message, in about half
    /// a millisecond. So a statement that only reads goes in one message, as an implicit transaction.
    /// Citus passes settings on only in an explicit one, and passes on the whole message of a setting or a definition.
    fn answer(&mut self, mode: &str, milliseconds: u32, settings: &str, statement: &Statement) -> Answer {
        let settings = format!("SET winnow.mode = {mode}; {settings} SET statement_timeout = {milliseconds};");
        let (settings, script) = (settings.replace("SET ", "SET LOCAL "), statement.setup.clone() + &statement.sql);
        let answer = match self.workers.is_empty() {
            true if !statement.writes => return self.session.answer(&(settings + &script)),
            true => self.session.answer(&format!("BEGIN; {settings} {script}")),
            false => {
                let steps = ["BEGIN"]
                    .into_iter()
                    .chain(settings.split_terminator(';'))
                    .chain(statement.setup.split_terminator(";\n"));
                let error = steps.map(|step| self.session.answer(step)).find(|answer| answer.code() != SUCCESS);
                error.unwrap_or_else(|| self.session.answer(&statement.sql))
            }
        };
        // The connection may be lost, which the answer then shows.
        let _ = self.session.roll_back();
        answer
    }
}

fn is_data_error(answer: &Answer) -> bool {
    answer.code().starts_with("22")
}
