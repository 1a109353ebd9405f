//! A differential fuzzer: random schemas and nested queries, with `winnow.mode` off and on.

mod choices;
mod query;
mod schema;
mod settings;

use std::time::{Duration, Instant};

use crate::{Answer, Server, Session};
use choices::Choices;
use schema::Size;

const OUT_OF_MEMORY: &str = "53200";
const TIMEOUT: &str = "57014";
/// PostgreSQL 18.6 fails so, with no library loaded, when it sorts some nested set operations that mix text and varchar.
const STOCK_FAULT: &str = "could not find pathkey item to sort";
const STOCK_SETTINGS: &str =
    "SET work_mem = '256MB'; SET max_parallel_workers_per_gather = 0; SET statement_timeout = '100ms';";
const RUNS: &str = "SELECT sum(executions) FROM winnow.stats";
const SHRINK_TIME: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Report {
    pub queries: u64,
    pub on_our_nodes: u64,
    /// Of those, the ones for which `auto` chose our nodes, and the ones that were run again and met a failing allocation.
    pub chosen_by_cost: u64,
    pub starved: u64,
    /// Stock gave no answer.
    pub skipped: u64,
    /// A script that reproduces the first failure.
    pub failure: Option<String>,
}

enum Verdict {
    Agreed { on_our_nodes: bool, is_forced: bool, was_starved: bool },
    Skipped,
    Failed(String),
}

/// Schema number `n` and its queries depend only on `n`. The server must be [starvable](Server::start_starvable).
pub fn run(server: &Server, first_schema: u64, duration: Duration) -> Report {
    let (deadline, mut report) = (Instant::now() + duration, Report::default());
    for seed in first_schema.. {
        let (size, queries) = if seed % 4 == 3 { (Size::Large, 200) } else { (Size::Small, 400) };
        let schema = schema::generate(&mut Choices::random(seed), size);
        server.connect().run("DROP SCHEMA IF EXISTS public CASCADE; CREATE SCHEMA public").run(&schema);
        let mut session = server.connect();
        for number in 0..queries {
            if Instant::now() > deadline {
                return report;
            }
            let mut choices = Choices::random(seed << 16 | number);
            report.queries += 1;
            match judge(&mut session, &mut choices, size) {
                Verdict::Agreed { on_our_nodes, is_forced, was_starved } => {
                    report.on_our_nodes += u64::from(on_our_nodes);
                    report.chosen_by_cost += u64::from(on_our_nodes && !is_forced);
                    report.starved += u64::from(was_starved);
                }
                Verdict::Skipped => report.skipped += 1,
                Verdict::Failed(failure) => {
                    report.failure = Some(format!(
                        "-- schema {seed}, query {number}\n{schema}\n{}",
                        shrink(server, choices, size, failure)
                    ));
                    return report;
                }
            }
        }
    }
    report
}

/// The settings are rolled back with the statement.
fn answer(session: &mut Session, mode: &str, settings: &str, sql: &str) -> Answer {
    session.answer_in(mode, &format!("{settings} {sql}"))
}

fn judge(session: &mut Session, choices: &mut Choices, size: Size) -> Verdict {
    let modes = if size == Size::Large { &["auto"][..] } else { &["force", "force", "force", "auto"] };
    let (settings, mode) = (settings::generate(choices), *choices.pick(modes));
    let starvation = choices.rarely(5).then(|| settings::starvation(choices));
    let (explains, sql) = (choices.rarely(4), query::statement(choices));
    let explain = format!("EXPLAIN VERBOSE {sql}");
    // Stock's answer does not depend on the settings, and with plenty of memory it comes sooner.
    let stock = answer(session, "off", STOCK_SETTINGS, &sql);
    if stock.code() == TIMEOUT || matches!(&stock, Answer::Error { message, .. } if message == STOCK_FAULT) {
        return Verdict::Skipped;
    }
    let is_planted = sql.contains(query::PLANTED);
    let within = |seconds: u32| format!("SET statement_timeout = '{seconds}s'; {settings}");
    // Which rows stock reaches depends on its plan, and so on the settings. Where it fails, we need not.
    if is_planted && (stock.code() != "00000" || answer(session, "off", &within(1), &sql) != stock) {
        return Verdict::Skipped;
    }
    let runs_before = session.answer(RUNS);
    let mut ours = answer(session, mode, &within(1), &sql);
    if ours.code() == TIMEOUT {
        // The settings can make the parts that are left to stock quadratic.
        if answer(session, "off", &within(1), &sql).code() == TIMEOUT {
            return Verdict::Skipped;
        }
        // A forced plan may be a poor one, but it must end.
        ours = answer(session, mode, &within(120), &sql);
    }
    let failed = |settings: &str, ours: &Answer| {
        Verdict::Failed(format!(
            "{settings}\nSET winnow.mode = {mode};\n{sql};\n-- stock: {}\n-- ours: {}",
            stock.summary(),
            ours.summary()
        ))
    };
    match &ours {
        Answer::Rows(..) if ours == stock => {}
        _ if ours == stock && stock.code() == "0A000" => return Verdict::Skipped,
        _ => return failed(&settings, &ours),
    }
    let on_our_nodes = session.answer(RUNS) != runs_before;
    if explains
        && !sql.contains(';')
        && let error @ Answer::Error { .. } = answer(session, mode, &settings, &explain)
    {
        return failed(&settings, &error);
    }
    let mut was_starved = false;
    if let Some(settings) = starvation.map(|starvation| within(120) + &starvation) {
        let ours = answer(session, mode, &settings, &sql);
        was_starved = ours.code() == OUT_OF_MEMORY;
        if !(was_starved || ours == stock) || session.answer(RUNS).code() != "00000" {
            return failed(&settings, &ours);
        }
    }
    Verdict::Agreed { on_our_nodes, is_forced: mode == "force", was_starved }
}

/// Makes choices simpler, one at a time, while the query still fails.
fn shrink(server: &Server, mut choices: Choices, size: Size, mut failure: String) -> String {
    let deadline = Instant::now() + SHRINK_TIME;
    let mut index = 0;
    while index < choices.len() && Instant::now() < deadline {
        let Ok(mut session) = server.connect_to("postgres") else {
            // The server is recovering from a crash.
            std::thread::sleep(Duration::from_millis(100));
            continue;
        };
        for mut simpler in choices.simpler_at(index) {
            if let Verdict::Failed(smaller) = judge(&mut session, &mut simpler, size) {
                if smaller.len() <= failure.len() {
                    (choices, failure) = (simpler, smaller);
                }
                break;
            }
        }
        index += 1;
    }
    failure
}
