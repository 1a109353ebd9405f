//! `WinnowKeyScan`, in `auto`.

use winnow_test::{Answer, PARALLEL, Plan, SERIAL, Server, Session};

use crate::server;

const NODE: &str = "WinnowKeyScan";

/// Person 7 watches a few tickets, one of them twice, and a NULL. The statistics do not know that person 8 watches very many.
const TABLES: &str = "
    CREATE TABLE tickets AS SELECT i AS id, nullif(i % 5000, 9) AS owner, CASE WHEN i % 2 = 0 THEN 0 ELSE i END AS board,
        ('k' || i % 20000)::varchar AS code, i % 700 AS rank, i % 9000 = 0 AS is_public, i % 10 AS plain
    FROM generate_series(1, 60000) i;
    ALTER TABLE tickets ADD PRIMARY KEY (id);
    CREATE INDEX ON tickets (owner); CREATE INDEX ON tickets (board); CREATE INDEX ON tickets (code);
    CREATE INDEX ON tickets (rank DESC NULLS LAST); CREATE INDEX ON tickets (is_public);
    CREATE TABLE watchers WITH (autovacuum_enabled = off) AS
    SELECT 100 + i % 3000 AS person, i::int8 AS ticket, 'k' || i AS code FROM generate_series(1, 9000) i;
    INSERT INTO watchers VALUES (7, 5007, 'k1'), (7, 11, 'k2'), (7, 11, NULL), (7, NULL, 'k3'), (7, 59999, 'x'), (6, 0, '');
    CREATE INDEX ON watchers (person); ANALYZE;
    INSERT INTO watchers SELECT 8, i * 3, '' FROM generate_series(1, 9000) i";

const WATCHED: &str = "id IN (SELECT ticket FROM watchers WHERE person = 7)";

fn start() -> (Server, Session) {
    let server = server("");
    let mut session = server.connect();
    session.run(TABLES).run("VACUUM tickets").run(SERIAL);
    (server, session)
}

/// Asserts stock's answer, and returns the analysed plan.
fn compare(session: &mut Session, query: &str) -> Plan {
    let (stock, ours) = (session.answer_in("off", query), session.answer_in("auto", query));
    assert!(stock.code() == "00000" && ours == stock, "{query}\nstock: {}\nours: {}", stock.summary(), ours.summary());
    session.explain("auto", "ANALYZE, VERBOSE", query)
}

fn method(plan: &Plan) -> String {
    let node = plan.node(NODE);
    ["Method", "Scanned For"].map(|field| node[field].as_str().expect("a field")).join(" ").trim().into()
}

fn reason(session: &mut Session, query: &str) -> String {
    session.value(&format!("SELECT reason FROM winnow.explain($q${query}$q$) WHERE kind = 'subquery under OR'"))
}

#[test]
fn small_subqueries_drive_the_indexes() {
    let (_server, mut session) = start();
    for workers in [SERIAL, PARALLEL] {
        session.run(workers);
        for condition in [
            format!("owner = 7 OR {WATCHED}"),
            format!("plain < 8 AND ({WATCHED} OR owner IS NULL OR is_public OR 59990 < id OR owner IN (1, 2))"),
            "owner = 7 OR EXISTS (SELECT FROM watchers w WHERE w.ticket = t.id AND person = 7)".into(),
            "owner = 7 OR plain > 0 AND code IN (SELECT code FROM watchers WHERE person = 7)".into(),
            "owner = (SELECT 7) OR (plain, id) IN (SELECT 1, ticket FROM watchers WHERE person = 7)".into(),
            format!("{WATCHED} OR id IN (SELECT ticket FROM watchers WHERE person = 0) OR (SELECT false)"),
        ] {
            for outputs in ["*", "count(*), sum(rank)"] {
                let plan = compare(&mut session, &format!("SELECT {outputs} FROM tickets t WHERE {condition}"));
                assert_eq!(method(&plan), "indexes", "{condition}");
                assert!(plan.nodes().iter().all(|node| node["Workers Launched"].as_u64().unwrap_or(0) == 0));
            }
        }
    }
    for write in ["UPDATE tickets SET rank = rank + 1, owner = 7", "DELETE FROM tickets"] {
        assert_eq!(
            method(&compare(&mut session, &format!("{write} WHERE owner = 7 OR {WATCHED} RETURNING *"))),
            "indexes"
        );
    }
}

#[test]
fn the_rows_keep_stocks_order() {
    let (_server, mut session) = start();
    for order in ["", "ORDER BY id DESC", "ORDER BY rank DESC NULLS LAST", "ORDER BY rank DESC NULLS LAST, id DESC"] {
        let query = format!(
            "SELECT id, code || rank / 2 FROM tickets WHERE owner = 7 OR board = 707 OR {WATCHED} {order} LIMIT 9"
        );
        assert_eq!(method(&compare(&mut session, &query)), "indexes", "{order}");
        let [stock, ours] = ["off", "auto"].map(|mode| session.run(&format!("SET winnow.mode = {mode}")).rows(&query));
        assert_eq!(ours, stock, "{order}");
    }
}

#[test]
fn what_turns_out_large_is_left_to_stocks_scan() {
    let (_server, mut session) = start();
    for workers in [SERIAL, PARALLEL] {
        for (condition, expected) in [
            ("owner = 7 OR id IN (SELECT ticket FROM watchers WHERE person = 8)", "scan many keys"),
            ("owner = 7 OR board IN (SELECT ticket FROM watchers WHERE person = 6)", "scan many matches"),
            ("id IN (VALUES (11), (12)) OR now() > '2000-01-01'", "scan an arm is true for all rows"),
        ] {
            let plan =
                compare(session.run(workers), &format!("SELECT count(*), max(code) FROM tickets WHERE {condition}"));
            assert_eq!(method(&plan), expected);
            assert_eq!(
                plan.nodes().iter().any(|node| node["Workers Launched"].as_u64() > Some(0)),
                workers == PARALLEL
            );
        }
    }
    let wide = "SELECT count(*) FROM tickets WHERE owner = 7 OR code IN (SELECT repeat(code, 9000) FROM watchers WHERE person = 7)";
    assert_eq!(method(&compare(session.run("SET work_mem = '64kB'"), wide)), "scan many keys");
}

#[test]
fn one_participant_searches_each_partition() {
    let (_server, mut session) = start();
    session.run(
        "CREATE TABLE parts (LIKE tickets INCLUDING ALL) PARTITION BY RANGE (id);
         CREATE TABLE low PARTITION OF parts FOR VALUES FROM (0) TO (30000); CREATE TABLE high PARTITION OF parts DEFAULT;
         INSERT INTO parts TABLE tickets; ANALYZE parts",
    );
    session.run(PARALLEL).run("SET enable_parallel_append = off");
    for (person, searches) in [(7, 4), (8, 0)] {
        let query = format!(
            "SELECT id FROM parts WHERE owner = 7 OR id IN (SELECT ticket FROM watchers WHERE person = {person})"
        );
        let plan = compare(&mut session, &query);
        assert_eq!(plan.names().iter().filter(|name| *name == "Parallel WinnowKeyScan").count(), 2);
        let is_search = |node: &&&serde_json::Value| {
            node["Node Type"] == "Bitmap Index Scan"
                && node["Index Name"] != "watchers_person_idx"
                && node["Actual Loops"] == 1
        };
        assert_eq!(plan.nodes().iter().filter(is_search).count(), searches);
    }
}

#[test]
fn policies_and_barriers_are_served_and_hide_their_rows() {
    let (_server, mut session) = start();
    session.run(
        "CREATE ROLE reader; ALTER TABLE tickets ENABLE ROW LEVEL SECURITY; SET app.person = 7;
         CREATE POLICY own ON tickets USING (owner = current_setting('app.person')::int);
         CREATE POLICY watched ON tickets USING (id IN (SELECT ticket FROM watchers WHERE person = current_setting('app.person')::int));
         CREATE VIEW mine WITH (security_barrier) AS SELECT * FROM tickets WHERE owner = 7 OR id IN (SELECT ticket FROM watchers WHERE person = 7);
         CREATE FUNCTION peek(int) RETURNS bool LANGUAGE plpgsql STABLE COST 0.001 AS 'BEGIN ASSERT $1 IN (7, 11, 4999); RETURN true; END';
         GRANT SELECT ON tickets, watchers, mine TO reader; SET ROLE reader",
    );
    for query in [
        "SELECT id FROM tickets WHERE peek(owner)",
        "SELECT id FROM mine WHERE peek(owner)",
        "SELECT id FROM tickets ORDER BY id LIMIT 5",
    ] {
        assert_eq!(method(&compare(&mut session, query)), "indexes", "{query}");
    }
    session.run("PREPARE visible AS SELECT count(*) FROM tickets");
    let counts = [7, 8, 7].map(|person| session.run(&format!("SET app.person = {person}")).value("EXECUTE visible"));
    assert_eq!(counts, ["14", "9010", "14"]);
}

#[test]
fn a_subquery_that_stock_never_reaches_is_not_run() {
    let (_server, mut session) = start();
    let failing = "id IN (SELECT 1 / ticket FROM watchers WHERE person = 6)";
    for query in [
        format!("SELECT count(*) FROM tickets WHERE id > 0 OR {failing}"),
        format!("SELECT count(*) FROM tickets WHERE plain > 10 AND (owner = 7 OR {failing})"),
        format!("SELECT id FROM tickets WHERE owner < 5 OR {failing} LIMIT 4"),
        "SELECT id FROM tickets WHERE owner < 5 OR id IN (SELECT ticket FROM watchers WHERE code = 'x') LIMIT 4".into(),
    ] {
        assert_eq!(method(&compare(&mut session, &query)), "scan the first rows need no subquery");
    }
    let guarded = format!("SELECT count(*) FROM tickets WHERE owner = 7 OR plain > 10 AND {failing}");
    compare(&mut session, &guarded);
    assert!(reason(&mut session, &guarded).starts_with("a join could raise"));
    let reached = format!("SELECT count(*) FROM tickets WHERE owner = 7 OR {failing}");
    assert_eq!(session.answer_in("auto", &reached), session.answer_in("off", &reached));
}

#[test]
fn each_refusal_has_its_reason() {
    let (_server, mut session) = start();
    for (condition, start) in [
        (format!("plain = 7 OR {WATCHED}"), "an arm of the OR has no index"),
        (format!("owner = 7 OR NOT {WATCHED}"), "an arm of the OR has no index"),
        (format!("random() < 2 AND (owner = 7 OR {WATCHED})"), "volatile"),
        ("owner = 7 OR id IN (SELECT id FROM tickets)".into(), "the subquery is expected to be large"),
    ] {
        let query = format!("SELECT id FROM tickets WHERE {condition} LIMIT 99");
        assert!(!compare(&mut session, &query).names().contains(&NODE.into()));
        assert!(reason(&mut session, &query).starts_with(start), "{condition}");
    }
    let query = format!("SELECT id FROM tickets WHERE owner = 7 OR {WATCHED}");
    let backward = format!("DECLARE c CURSOR FOR {query}; MOVE 3 IN c; FETCH BACKWARD 1 FROM c");
    assert_eq!(session.answer_in("auto", &backward), Answer::Rows(vec!["11".into()], 3 + 1));
    assert!(reason(session.run("SET winnow.enable_semi_join = off"), &query).starts_with("switch"));
}
