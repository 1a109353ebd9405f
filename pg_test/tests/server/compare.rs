//! `winnow.compare`.

use winnow_test::{PARALLEL, Session};

use crate::{wait_until, with_tables};

const NOT_IN: &str = "SELECT * FROM a WHERE k NOT IN (SELECT k FROM b)";

fn compare(session: &mut Session, query: &str) -> String {
    session.value(&format!(
        "SELECT stock_rows, winnow_rows, same_rows, least(stock_ms, winnow_ms) > 0 FROM winnow.compare($q${query}$q$)"
    ))
}

fn runs(session: &mut Session) -> String {
    session.value("SELECT executions, parallel_executions FROM winnow.stats WHERE operator = 'WinnowNotIn'")
}

#[test]
fn it_runs_both_plans_and_compares_their_rows() {
    let (_server, mut session) = with_tables();
    let rows = session.run("SET winnow.mode = off").rows(NOT_IN).len();
    assert_eq!(compare(&mut session, NOT_IN), format!("{rows}|{rows}|t|t"));
    assert_eq!([runs(&mut session), session.value("SHOW winnow.mode")], ["1|0", "off"]);
    assert_eq!(compare(session.run(PARALLEL).run("SET winnow.mode = force"), NOT_IN), format!("{rows}|{rows}|t|t"));
    assert_eq!(runs(&mut session), "2|1");

    session.run("CREATE FUNCTION is_off() RETURNS bool RETURN current_setting('winnow.mode') = 'off'");
    session.run("PREPARE q(int, text) AS SELECT id FROM a WHERE id < $1 AND t <> $2");
    for (query, outcome) in [
        ("SELECT is_off()", "1|1|f|t"),
        ("SELECT WHERE is_off()", "1|0|f|t"),
        ("SELECT CASE WHEN is_off() THEN '' END", "1|1|f|t"),
        (
            "SELECT x, y FROM (VALUES (true, 'a', 'bc'), (false, 'ab', 'c')) v(off, x, y) WHERE off = is_off()",
            "1|1|f|t",
        ),
        ("SELECT id FROM a ORDER BY CASE WHEN is_off() THEN id ELSE -id END", "20000|20000|t|t"),
        ("EXECUTE q(2 + 3, 'w1')", "3|3|t|t"),
        ("CREATE TABLE c AS TABLE b", "16000|16000|t|t"),
    ] {
        assert_eq!(compare(&mut session, query), outcome, "{query}");
    }
}

#[test]
fn it_leaves_no_change_behind() {
    let (_server, mut session) = with_tables();
    session
        .run("CREATE TABLE log (id int); CREATE RULE logged AS ON UPDATE TO b DO ALSO INSERT INTO log VALUES (old.id)");
    let state = "SELECT (SELECT (count(*), sum(j)) FROM a), (SELECT sum(j) FROM b), (SELECT count(*) FROM log), current_setting('work_mem')";
    let before = session.value(state);
    for (query, outcome) in [
        ("DELETE FROM a WHERE id NOT IN (SELECT id FROM b) RETURNING t", "4000|4000|t|t"),
        ("DELETE FROM a WHERE id NOT IN (SELECT id FROM b)", "4000|4000|NULL|t"),
        ("UPDATE b SET j = 0 WHERE id < 3", "2|2|NULL|t"),
        (
            "WITH more AS (INSERT INTO a TABLE b) SELECT set_config('work_mem', '9MB', false), count(*) FROM a",
            "1|1|t|t",
        ),
    ] {
        assert_eq!([compare(&mut session, query), session.value(state)], [outcome, &before], "{query}");
    }
}

#[test]
fn both_runs_have_one_snapshot() {
    let (server, mut session) = with_tables();
    let mut other = server.connect();
    other.run("SELECT pg_advisory_lock(1)");
    std::thread::scope(|scope| {
        let comparing = scope.spawn(|| compare(&mut session, "SELECT id FROM a, pg_advisory_xact_lock(1)"));
        wait_until("it waits", || other.value("SELECT count(*) FROM pg_locks WHERE NOT granted") == "1");
        other.run("DELETE FROM a").run("SELECT pg_advisory_unlock(1)");
        assert_eq!(comparing.join().expect("no panic"), "20000|20000|t|t");
    });
}

#[test]
fn only_stocks_run_has_the_time_limit() {
    let (_server, mut session) = with_tables();
    let sleep =
        |ours: f32| format!("SELECT pg_sleep(CASE current_setting('winnow.mode') WHEN 'off' THEN 99 ELSE {ours} END)");
    let outcome = format!(
        "SELECT stock_ms, winnow_ms > 100, stock_rows, winnow_rows, same_rows FROM winnow.compare($q${}$q$, '50 ms')",
        sleep(0.1)
    );
    assert_eq!(session.value(&outcome), "NULL|t|NULL|1|NULL");
    let unlimited = format!("SET statement_timeout = 200; SELECT winnow.compare($q${}$q$)", sleep(0.0));
    assert_eq!(session.answer(&unlimited).code(), "57014");
    let nested = sleep(0.0).replace("SELECT pg_sleep", "SELECT winnow.compare('SELECT 1'), pg_sleep");
    assert_eq!(session.value(&format!("SELECT stock_ms FROM winnow.compare($q${nested}$q$, '300 ms')")), "NULL");
    assert_eq!(session.answer("SELECT winnow.compare('SELECT 1 / 0', '50 ms')").code(), "22012");
    assert_eq!(session.answer("SELECT winnow.compare('SELECT 1', '90 ms'), pg_sleep(0.2)").code(), "00000");
}

#[test]
fn it_has_the_callers_privileges_and_takes_one_statement() {
    let (_server, mut session) = with_tables();
    session.run(
        "CREATE ROLE visitor; GRANT SELECT ON a TO visitor; ALTER TABLE a ENABLE ROW LEVEL SECURITY;
         CREATE POLICY few ON a USING (id < 4); SET ROLE visitor; PREPARE q(int) AS SELECT $1",
    );
    assert_eq!(compare(&mut session, "TABLE a"), "3|3|t|t");
    for (text, code) in [
        ("'TABLE b'", "42501"),
        ("'DELETE FROM a'", "42501"),
        ("'SELECT 1; DROP TABLE a'", "22023"),
        ("'COMMIT'", "22023"),
        ("'EXECUTE q'", "22023"),
        ("'EXECUTE q(now())'", "22023"),
        ("'EXECUTE missing'", "26000"),
        ("'SELECT $1::int'", "42P02"),
        ("NULL", "22023"),
    ] {
        assert_eq!(session.answer(&format!("SELECT * FROM winnow.compare({text})")).code(), code, "{text}");
    }
}
