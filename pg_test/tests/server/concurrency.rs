//! Two connections. A row that changed while a statement waited for it must be rechecked as stock would.

use winnow_test::{Answer, Server};

use crate::{server, wait_until};

const PLAIN: &str = "CREATE TABLE t (id int, k int, note int); CREATE TABLE s (y int8)";
const PARTITIONED: &str = "
    CREATE TABLE t (id int, k int, note int) PARTITION BY LIST (id);
    CREATE TABLE t1 PARTITION OF t FOR VALUES IN (1); CREATE TABLE t2 PARTITION OF t DEFAULT;
    CREATE TABLE s (y int8) PARTITION BY LIST (y);
    CREATE TABLE s1 PARTITION OF s FOR VALUES IN (5); CREATE TABLE s2 PARTITION OF s DEFAULT";

const NOT_IN: &str = "k NOT IN (SELECT y FROM s)";
const NOT_EXISTS: &str = "NOT EXISTS (SELECT FROM s WHERE y = k)";
const IN: &str = "k IN (SELECT y FROM s)";
const IN_DISTINCT: &str = "k IN (SELECT DISTINCT y FROM s)";

/// The waiting statement's condition, the row's first key, the other connection's change, and whether the row is still taken.
const CASES: [(&str, i32, &str, bool); 14] = [
    (NOT_IN, 1, "UPDATE t SET k = 6", false),
    (NOT_IN, 1, "UPDATE t SET k = NULL", false),
    (NOT_IN, 1, "UPDATE t SET k = 2", true),
    (NOT_IN, 1, "UPDATE t SET note = 1; INSERT INTO s VALUES (NULL), (1)", true),
    (NOT_EXISTS, 1, "UPDATE t SET k = 6", true),
    (IN, 5, "UPDATE t SET k = 6", false),
    (IN, 5, "UPDATE t SET note = 1", true),
    (IN_DISTINCT, 5, "UPDATE t SET k = 6", false),
    (IN_DISTINCT, 5, "UPDATE t SET note = 1", true),
    ("k IN (SELECT y FROM s GROUP BY y)", 5, "UPDATE t SET k = 6", false),
    ("k IN (SELECT y FROM s WHERE y = 5 UNION SELECT y FROM s WHERE y <> 5)", 5, "UPDATE t SET k = 6", false),
    ("note = 7 OR k IN (SELECT y FROM s)", 5, "UPDATE t SET k = 6", true),
    ("note = 7 OR k NOT IN (SELECT y FROM s)", 1, "UPDATE t SET k = 6", false),
    ("k NOT IN (SELECT y FROM s WHERE y > note)", 1, "UPDATE t SET k = 6", false),
];

/// Runs `statement` so that it waits for `change`, and returns its answer.
fn race(server: &Server, settings: &str, change: &str, statement: &str) -> Answer {
    let (mut changer, mut waiter, mut observer) = (server.connect(), server.connect(), server.connect());
    changer.run(&format!("BEGIN; {change}"));
    waiter.run(&format!("SET winnow.mode = force; {settings}"));
    assert!(!waiter.explain("force", "COSTS", statement).names().is_empty(), "{statement}");
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| waiter.answer(statement));
        wait_until("the statement blocks", || observer.value("SELECT count(*) FROM pg_locks WHERE NOT granted") == "1");
        changer.run("COMMIT");
        waiting.join().expect("an answer")
    })
}

fn rechecks_as_stock_does(schema: &str, extra_keys: u32, settings: &str) {
    let server = server("");
    let mut session = server.connect();
    session.run(schema);
    session.run(&format!(
        "INSERT INTO s SELECT hashint8extended(i, 0) FROM generate_series(1, {extra_keys}) i UNION ALL VALUES (5), (6)"
    ));
    for (condition, key, change, is_taken) in CASES {
        for statement in [
            format!("UPDATE t SET note = note + 10 WHERE {condition}"),
            format!("DELETE FROM t WHERE {condition}"),
            format!("SELECT id FROM t WHERE {condition} FOR UPDATE"),
        ] {
            session.run(&format!(
                "DELETE FROM t; DELETE FROM s WHERE y IS NULL OR y = 1; INSERT INTO t VALUES (1, {key}, 0)"
            ));
            let Answer::Rows(_, count) = race(&server, settings, change, &statement) else {
                panic!("{statement} failed")
            };
            assert_eq!(count, u64::from(is_taken), "{statement} after {change}");
            if is_taken && statement.starts_with("UPDATE") && change.contains("note = 1") {
                assert_eq!(session.value("SELECT note FROM t"), "11");
            }
        }
    }
}

#[test]
fn a_changed_row_is_rechecked_as_in_stock() {
    rechecks_as_stock_does(PLAIN, 0, "SET winnow.semi_direction = forward");
}

#[test]
fn a_changed_row_is_rechecked_as_in_stock_in_reverse() {
    rechecks_as_stock_does(PLAIN, 0, "SET winnow.semi_direction = reverse");
}

#[test]
fn a_changed_row_is_rechecked_as_in_stock_with_partitions() {
    rechecks_as_stock_does(PARTITIONED, 0, "");
}

#[test]
fn a_changed_row_is_rechecked_as_in_stock_after_a_spill() {
    rechecks_as_stock_does(PLAIN, 30_000, "SET winnow.semi_direction = forward; SET work_mem = '64kB'");
}

#[test]
fn merge_rechecks_its_source_as_in_stock() {
    let server = server("");
    let mut session = server.connect();
    session.run(PLAIN).run("INSERT INTO s VALUES (5), (6); CREATE TABLE u AS SELECT 1 AS id, 2 AS k");
    let merge = "MERGE INTO t USING (SELECT * FROM u WHERE k NOT IN (SELECT y FROM s)) u ON t.id = u.id AND t.k < 5
                 WHEN MATCHED THEN UPDATE SET note = note + 10";
    for (change, note) in [("UPDATE t SET note = 1", "11"), ("UPDATE t SET k = 6", "0")] {
        session.run("DELETE FROM t; INSERT INTO t VALUES (1, 1, 0)");
        race(&server, "", change, merge);
        assert_eq!(session.value("SELECT note FROM t"), note, "{change}");
    }
}

#[test]
fn repeatable_read_reports_the_conflict() {
    let server = server("");
    server.connect().run(PLAIN).run("INSERT INTO s VALUES (5); INSERT INTO t VALUES (1, 1, 0)");
    let isolation = "SET default_transaction_isolation = 'repeatable read'";
    assert_eq!(
        race(&server, isolation, "UPDATE t SET k = 2", &format!("DELETE FROM t WHERE {NOT_IN}")).code(),
        "40001"
    );
}

#[test]
fn serializable_transactions_see_each_others_reads() {
    let server = server("");
    server
        .connect()
        .run(PLAIN)
        .run("INSERT INTO s SELECT generate_series(1, 5000); INSERT INTO t VALUES (1, 0, 0)")
        .run("VACUUM FREEZE");
    let read = format!("SELECT count(*) FROM t WHERE {NOT_IN}");
    for workers in [winnow_test::SERIAL, winnow_test::PARALLEL] {
        for steps in [[read.as_str(), "INSERT INTO s VALUES (-1)"], ["INSERT INTO s VALUES (-1)", &read]] {
            let mut sessions = [server.connect(), server.connect()];
            for session in &mut sessions {
                session.run(workers).run("SET winnow.mode = force; BEGIN ISOLATION LEVEL SERIALIZABLE");
            }
            let mut codes = Vec::new();
            for step in steps.into_iter().chain(["COMMIT"]) {
                codes.extend(sessions.iter_mut().map(|session| session.answer(step).code().to_owned()));
            }
            assert_eq!(codes.iter().filter(|code| *code == "40001").count(), 1, "{codes:?}");
        }
    }
}

#[test]
fn a_subquery_with_outer_references_is_rechecked_as_in_stock() {
    let server = server("");
    let mut session = server.connect();
    session.run(PLAIN).run("INSERT INTO s VALUES (5), (6)");
    let served = "(SELECT count(*) FROM (TABLE s EXCEPT TABLE s) e)";
    for rest in [
        ", LATERAL (SELECT FROM s WHERE y = k AND y NOT IN (SELECT -y FROM s)) l",
        ", LATERAL (SELECT FROM s, s u WHERE s.y = k AND u.y IN (SELECT DISTINCT y FROM s WHERE y > note)) l",
        "WHERE id + 4 IN (SELECT y FROM s WHERE y >= k AND y NOT IN (SELECT -y FROM s))",
        "WHERE EXISTS (SELECT FROM s WHERE y = k AND (y > 0 OR note IN (SELECT y FROM s)))",
    ] {
        let statement = format!("SELECT id, {served} FROM t {rest} FOR UPDATE OF t");
        let [stock, ours] = ["SET winnow.mode = off", ""].map(|settings| {
            session.run("DELETE FROM t; INSERT INTO t VALUES (1, 5, 0)");
            race(&server, settings, "UPDATE t SET k = 6", &statement)
        });
        assert!(stock.code() == "00000" && ours == stock, "{statement}");
    }
}

#[test]
fn a_sorted_list_of_values_is_rechecked_against_the_one_that_matched() {
    let server = server("");
    server.connect().run(PLAIN).run("INSERT INTO t VALUES (1, 5, 0)");
    let statement = "UPDATE t SET note = 1 WHERE k IN (VALUES (5), (6) ORDER BY 1)";
    assert_eq!(race(&server, "", "UPDATE t SET k = 6", statement), Answer::Rows(Vec::new(), 0));
}

#[test]
fn a_grouped_exists_is_rechecked_against_all_its_groups() {
    let server = server("");
    let mut session = server.connect();
    session.run(PLAIN).run("INSERT INTO s VALUES (5), (6)");
    let served = "(SELECT count(*) FROM (TABLE s EXCEPT TABLE s) e)";
    let condition = "EXISTS (SELECT FROM s GROUP BY y HAVING count(*) NOT IN (TABLE s) AND y = k)";
    for statement in [
        format!("UPDATE t SET note = {served} WHERE {condition} RETURNING k"),
        format!("SELECT k + {served} FROM t WHERE {condition} FOR UPDATE"),
    ] {
        session.run("DELETE FROM t; INSERT INTO t VALUES (1, 5, 0)");
        assert_eq!(race(&server, "", "UPDATE t SET k = 6", &statement), Answer::Rows(vec!["6".into()], 1));
    }
}

#[test]
fn semi_joins_in_disguise_recheck_as_stock_does() {
    let server = server("");
    let mut session = server.connect();
    session.run(
        "CREATE TABLE t (id int, k int, note int); CREATE INDEX ON t (k); CREATE INDEX ON t (note);
         CREATE TABLE s AS SELECT y, y + 10 AS z FROM unnest(ARRAY[5, 5, 6, NULL]) y",
    );
    for (statement, key) in [
        ("DELETE FROM t USING s WHERE y = k", "5"),
        ("UPDATE t SET note = note + 10 FROM s WHERE y = k", "5"),
        ("DELETE FROM t USING s WHERE y IS NOT DISTINCT FROM k", "NULL"),
        ("DELETE FROM t USING s WHERE y = k OR z = k", "5"),
        ("DELETE FROM t WHERE EXISTS (SELECT FROM s WHERE y = k OR z = k)", "5"),
        ("DELETE FROM t WHERE NOT EXISTS (SELECT FROM s WHERE y = k OR z = k)", "1"),
        ("DELETE FROM t WHERE note = 7 OR k IN (SELECT y FROM s)", "5"),
    ] {
        for change in ["k = 6", "k = 15", "k = NULL", "k = 2, note = 7", "note = 1"] {
            let [stock, ours] = ["off", "force"].map(|mode| {
                session.run(&format!("TRUNCATE t; INSERT INTO t SELECT i, CASE i WHEN 1 THEN {key} ELSE 99 END, 0 FROM generate_series(1, 40) i"));
                session.run("ANALYZE");
                let change = format!("UPDATE t SET {change} WHERE id = 1");
                (race(&server, &format!("SET winnow.mode = {mode}"), &change, statement), session.rows("SELECT * FROM t WHERE id = 1"))
            });
            assert_eq!(ours, stock, "{statement} after {change}");
        }
    }
}
