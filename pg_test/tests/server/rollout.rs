//! The steps of docs/rollout.md, in their order, with an application that stays connected.

use winnow_test::Session;

use crate::manual::blocks;
use crate::statements::id_of;
use crate::{TABLES, server, wait_until};

const SLOW: &str = "SELECT count(*) FROM files WHERE id NOT IN (SELECT file_id FROM attachments)";
const SAMPLE_ID: &str = "-4518093725519170231";

fn is_served(session: &mut Session) -> bool {
    session.value(&format!("EXPLAIN {SLOW}")).contains("WinnowNotIn")
}

#[test]
fn the_steps_observe_compare_enable_watch_and_switch_off() {
    let server = server("shared_preload_libraries = 'pg_stat_statements'");
    let mut admin = server.connect();
    admin.run("DROP EXTENSION pg_winnow").run(TABLES).run(
        "CREATE TABLE files AS SELECT k AS id FROM a; CREATE TABLE attachments AS SELECT k AS file_id FROM b; ANALYZE;
         CREATE ROLE app LOGIN IN ROLE pg_read_all_data",
    );
    let (page, id) = (include_str!("../../../docs/rollout.md"), id_of(&mut admin, SLOW));
    let mut steps = blocks(page, "sql").into_iter();
    // ALTER SYSTEM must come alone.
    let mut step = |admin: &mut Session| {
        let statements = steps.next().expect("a step").replace(SAMPLE_ID, &id);
        statements.split(";\n").map(|statement| admin.value(statement)).collect::<String>()
    };
    let log_in = || server.connect_as("app", "postgres").expect("a connection");

    step(&mut admin);
    server.stop().and_then(|()| server.launch("")).expect("a restart");
    let (mut admin, mut pooled) = (server.connect(), log_in());
    assert_eq!(step(&mut admin), "t|observe|NULL");
    assert!(!is_served(pooled.run(SLOW)));
    let candidates = step(&mut admin);
    assert!(candidates.starts_with(&format!("{id}|")) && candidates.contains("WinnowNotIn"), "{candidates}");
    assert!(step(&mut admin).contains("WinnowNotIn"));
    assert!(step(&mut admin).ends_with("|t"));

    step(&mut admin);
    assert!(is_served(log_in().run(SLOW)) && !is_served(&mut pooled) && !is_served(&mut admin));
    let watched = step(&mut admin);
    assert!(watched.starts_with(&format!("{id}|1|")) && !watched.contains("NULL"), "{watched}");

    step(&mut admin);
    wait_until("the pooled connection is served", || is_served(&mut pooled));
    step(&mut admin);
    wait_until("the statement is back on stock", || !is_served(&mut pooled));
    assert!(pooled.value("EXPLAIN TABLE a EXCEPT TABLE b").contains("WinnowExcept"));
    step(&mut admin);
    wait_until("all is off", || pooled.value("SELECT active FROM winnow.status()") == "f");
    assert!(steps.next().is_none());
}
