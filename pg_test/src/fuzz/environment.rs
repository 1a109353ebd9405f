//! What `FUZZ_SECONDS`, `FUZZ_QUERIES`, `FUZZ_FAILURES`, `FUZZ_SEED` and `FUZZ_JOBS` ask for.

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::{Limits, Report};
use crate::Cluster;

pub struct Environment {
    limits: Limits,
    first_schema: u64,
    jobs: u64,
}

fn number(name: &str) -> Result<Option<u64>> {
    let text = std::env::var(name).ok().filter(|text| !text.is_empty());
    text.map(|text| text.parse().with_context(|| format!("{name} must be a whole number, not '{text}'"))).transpose()
}

impl Environment {
    /// `default_seconds` holds if neither a time nor a number of queries is given.
    pub fn read(default_seconds: u64) -> Result<Self> {
        let (compared, first_schema) = (number("FUZZ_QUERIES")?, number("FUZZ_SEED")?.unwrap_or(0));
        let seconds = number("FUZZ_SECONDS")?.or(compared.is_none().then_some(default_seconds));
        let jobs = number("FUZZ_JOBS")?.unwrap_or(std::thread::available_parallelism()?.get() as u64);
        let failures = number("FUZZ_FAILURES")?.unwrap_or(1).try_into()?;
        ensure!(jobs > 0 && failures > 0, "FUZZ_JOBS and FUZZ_FAILURES must be at least 1");
        Ok(Self { limits: Limits { time: seconds.map(Duration::from_secs), compared, failures }, first_schema, jobs })
    }

    /// Each job has a cluster of its own, since `winnow.stats` and a crash reach every connection.
    pub fn run(&self, start: impl Fn(usize) -> Result<Cluster>) -> Result<Report> {
        let clusters = (0..self.jobs as usize).map(start).collect::<Result<Vec<_>>>()?;
        let report = super::run(&clusters, self.first_schema, self.limits);
        report.conclude().map(|()| report)
    }
}
