//! DuckDB's command-line program, with its tables in its own memory, no limit on that, and a thread for each core.

use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::Timing;
use crate::{Answer, Session};

const TABLES: &str = "
    SELECT relname, string_agg(attname || ' ' || format_type(atttypid, atttypmod), ', ' ORDER BY attnum)
    FROM pg_class c JOIN pg_attribute ON attrelid = c.oid AND attnum > 0
    WHERE relnamespace = 'public'::regnamespace AND relkind IN ('r', 'p') AND NOT relispartition GROUP BY 1";
const TIMER: &str = "Run Time (s): real ";
/// For a statement that is not timed.
const PATIENCE_SECONDS: u32 = 1800;
/// The options under which both programs copy a table.
pub const CSV: &str = "FORMAT csv, HEADER false, NULL 'NULL'";

pub struct DuckDb {
    process: Child,
    input: ChildStdin,
    lines: mpsc::Receiver<String>,
}

impl DuckDb {
    /// This environment variable names the program.
    pub fn start(variable: &str) -> Result<Self> {
        let mut command = Command::new(std::env::var_os(variable).context("DuckDB is not set up; use make bench")?);
        command.args(["-batch", "-bail", "-list", "-noheader", "-nullvalue", "NULL"]);
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let mut input = process.stdin.take().context("a pipe")?;
        writeln!(input, ".timer on")?;
        let ((sender, lines), output) = (mpsc::channel(), BufReader::new(process.stdout.take().context("a pipe")?));
        std::thread::spawn(move || output.lines().map_while(Result::ok).try_for_each(|line| sender.send(line)));
        Ok(Self { process, input, lines })
    }

    /// The rows of one statement, and its milliseconds. `None`, with the program stopped, if it passes the limit.
    pub fn timed(&mut self, statement: &str, limit: u32) -> Result<Option<(Vec<String>, f64)>> {
        writeln!(self.input, "{};", statement.trim_end().trim_end_matches(';'))?;
        let mut rows = Vec::new();
        loop {
            let line = match self.lines.recv_timeout(Duration::from_secs(limit.into())) {
                Err(mpsc::RecvTimeoutError::Timeout) => return self.stop().map(|()| None),
                line => line.with_context(|| format!("DuckDB failed in {statement}"))?,
            };
            if let Some(rest) = line.strip_prefix(TIMER) {
                return Ok(Some((rows, rest.split(' ').next().context("a time")?.parse::<f64>()? * 1000.0)));
            }
            rows.push(line);
        }
    }

    pub fn rows(&mut self, statement: &str) -> Result<Vec<String>> {
        Ok(self.timed(statement, PATIENCE_SECONDS)?.context("DuckDB does not finish")?.0)
    }

    pub fn stop(&mut self) -> Result<()> {
        self.process.kill().and_then(|()| self.process.wait())?;
        let end = std::iter::repeat_with(|| self.lines.recv_timeout(Duration::from_secs(5))).find_map(Result::err);
        ensure!(end == Some(mpsc::RecvTimeoutError::Disconnected), "DuckDB still runs: it must not be a launcher");
        Ok(())
    }
}

/// A file that both programs can read and write.
pub fn exchange_file(session: &mut Session) -> PathBuf {
    PathBuf::from(session.value("SHOW data_directory")).with_file_name("table.csv")
}

/// DuckDB's times for one query, on a copy of the session's tables.
pub struct Peer {
    program: DuckDb,
    query: String,
    expected: Vec<String>,
    limit: u32,
    /// `None` once it has passed the limit.
    times: Option<Vec<f64>>,
}

impl Peer {
    pub fn load(session: &mut Session, query: &str, limit: u32) -> Result<Self> {
        let (mut program, file) = (DuckDb::start("DUCKDB")?, exchange_file(session));
        for table in session.rows(TABLES) {
            let (name, columns) = table.split_once('|').context("two columns")?;
            session.try_run(&format!("COPY (TABLE {name}) TO '{}' ({CSV})", file.display()))?;
            program.rows(&format!("CREATE TABLE {name} ({columns})"))?;
            program.rows(&format!("COPY {name} FROM '{}' ({CSV})", file.display()))?;
            std::fs::remove_file(&file)?;
        }
        let Answer::Rows(expected, _) = session.answer(query) else { anyhow::bail!("{query} fails") };
        Ok(Self { program, query: query.into(), expected, limit, times: Some(Vec::new()) })
    }

    /// Runs the query once. The answer must be ours.
    pub fn take_turn(&mut self) -> Result<()> {
        let Some(mut times) = self.times.take() else { return Ok(()) };
        if let Some((mut rows, time)) = self.program.timed(&self.query, self.limit)? {
            rows.sort();
            ensure!(rows == self.expected, "DuckDB's answer differs in {}", self.query);
            times.push(time);
            self.times = Some(times);
        }
        Ok(())
    }

    /// The first turn was to warm up.
    pub fn finish(mut self) -> Result<Timing> {
        self.program.stop()?;
        Ok(self.times.map_or(Timing::Over(self.limit), |mut times| Timing::median(&mut times[1..])))
    }
}
