//! PostgreSQL's own regression and isolation suites, run with `winnow.mode = force`.

mod transcript;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::Server;
use crate::bench::progress;

const ACCEPTED: &str = include_str!("../../accepted_differences.txt");

/// Each suite's folder, driver and schedule.
const SUITES: [[&str; 3]; 2] =
    [["regress", "pg_regress", "parallel_schedule"], ["isolation", "pg_isolation_regress", "isolation_schedule"]];

/// Settings under which the suites run.
struct Variant {
    name: &'static str,
    /// With these values of `winnow.lookup_build` and `winnow.switch_after`, our paths are off, so that stock's loops are served.
    lookup_build: Option<(&'static str, u32)>,
}

const VARIANTS: [Variant; 3] = [
    Variant { name: "joins", lookup_build: None },
    Variant { name: "first_scan", lookup_build: Some(("first_scan", 0)) },
    Variant { name: "third_scan", lookup_build: Some(("third_scan", 2)) },
];

const SETTINGS: &str = "winnow.mode = force\nmax_prepared_transactions = 10\nautovacuum = on\nmax_parallel_workers = 8";
const NO_JOINS: &str = "winnow.enable_not_in = off\nwinnow.enable_semi_join = off\nwinnow.enable_hash_join = off";

impl Variant {
    fn start(&self) -> Result<Server> {
        let Some((build, rows)) = self.lookup_build else { return Server::start(SETTINGS) };
        let server = Server::start(&format!(
            "{SETTINGS}\n{NO_JOINS}\nwinnow.lookup_build = {build}\nwinnow.switch_after = {rows}"
        ))?;
        // The server only warns of a name or value that the library does not know.
        let setting = server.connect().value("SELECT current_setting('winnow.lookup_build', true)");
        ensure!(setting == build, "winnow.lookup_build is {setting}, not {build}");
        Ok(server)
    }
}

/// Runs the named variants, or all if there are no names. `source` is the built tree of the server under test.
pub fn run(source: &Path, names: &[String]) -> Result<()> {
    let known = VARIANTS.map(|variant| variant.name);
    for name in names {
        ensure!(known.contains(&name.as_str()), "there is no variant '{name}'; choose from {}", known.join(", "));
    }
    let mut failures = Vec::new();
    for variant in VARIANTS.iter().filter(|variant| names.is_empty() || names.iter().any(|name| name == variant.name)) {
        let unexplained = run_suites(source, variant)?;
        if unexplained > 0 {
            failures.push(format!("{unexplained} under {}", variant.name));
        }
    }
    ensure!(failures.is_empty(), "results differ from the expected ones: {}", failures.join(", "));
    Ok(())
}

/// Returns the number of unexplained differences.
fn run_suites(source: &Path, variant: &Variant) -> Result<usize> {
    let (name, mut unexplained, mut has_run_lookups) = (variant.name, 0, false);
    for [suite, driver, schedule] in SUITES {
        progress(&format!("Running PostgreSQL's {suite} suite: {name}"));
        let server = variant.start()?;
        let folder = source.join("src/test").join(suite);
        let mut command = server.client(&folder.join(driver).to_string_lossy());
        command.args(["--load-extension=pg_winnow", "--outputdir=."]).arg("--bindir").arg(server.bin());
        command
            .arg("--inputdir")
            .arg(&folder)
            .arg("--dlpath")
            .arg(&folder)
            .arg("--schedule")
            .arg(folder.join(schedule));
        let output = command.output()?;
        let report = String::from_utf8_lossy(&output.stdout);
        // The driver gives 1 for a difference, which may yet be allowed.
        let has_finished = matches!(output.status.code(), Some(0 | 1)) && server.alarms().is_empty();
        ensure!(has_finished, "{report}{}{:#?}", String::from_utf8_lossy(&output.stderr), server.alarms());
        unexplained += judge(server.directory())?;

        let runs = server.connect().value("SELECT sum(executions) FROM winnow.stats");
        let lookups = server.connect().value("SELECT executions FROM winnow.stats WHERE operator = 'WinnowLookup'");
        let scripts = fs::read_dir(server.directory().join("results"))?.count();
        println!("{suite}, {name}: {scripts} scripts ran pg_winnow's nodes {runs} times, {lookups} of them lookups");
        // The isolation suite has few subqueries, so lookups are required only of both suites together.
        ensure!(runs != "0" || variant.lookup_build.is_some(), "no node ran");
        has_run_lookups |= lookups.parse::<u64>()? > 0;
    }
    ensure!(has_run_lookups || variant.lookup_build.is_none(), "no WinnowLookup ran under {name}");
    Ok(unexplained)
}

/// Prints and counts the differences that are neither in plans nor in an unspecified order, and are not accepted.
fn judge(output: &Path) -> Result<usize> {
    let read = |path: &Path| fs::read(path).map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    let diffs = read(&output.join("regression.diffs")).unwrap_or_default();
    let mut unexplained = 0;
    for line in diffs.lines().filter(|line| line.starts_with("diff ")) {
        let mut files = line.rsplit(' ').map(Path::new);
        let (actual, expected) = files.next().zip(files.next()).context("two files")?;
        let script = actual.file_stem().context("a name")?.to_string_lossy();
        for difference in transcript::compare(&read(expected)?, &read(&output.join(actual))?) {
            let place = format!("{script}: {}", difference.statement);
            let mut accepted = ACCEPTED.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
            if !accepted.any(|start| place.starts_with(start)) {
                println!("{place}\n--- expected\n{}\n--- ours\n{}\n", difference.expected, difference.actual);
                unexplained += 1;
            }
        }
    }
    Ok(unexplained)
}
