//! `winnow.explain`.

use winnow_test::{Server, Session};

use crate::with_tables;

fn explain(session: &mut Session, query: &str) -> Vec<String> {
    session.rows(&format!("SELECT kind, tables, coalesce(node, reason) FROM winnow.explain($q${query}$q$) WHERE (node IS NULL) = (hint IS NOT NULL)"))
}

fn assert_gives(session: &mut Session, query: &str, start: &str) {
    let rows = explain(session, query);
    assert!(rows.iter().any(|row| row.starts_with(start)), "{query} gave {rows:#?}");
}

fn with_more_tables() -> (Server, Session) {
    let (server, mut session) = with_tables();
    session.run("CREATE TABLE tiny AS SELECT id, k, id::money AS m FROM a WHERE id < 9; ANALYZE tiny");
    (server, session)
}

#[test]
fn each_subquery_join_and_set_operation_has_one_row() {
    let (_server, mut session) = with_more_tables();
    let query = "SELECT x.k FROM a x JOIN b y USING (id) WHERE x.k NOT IN (SELECT k FROM b p) AND (x.j = 1 OR x.t IN (SELECT t FROM b q))
                 EXCEPT ALL SELECT z.k FROM b z WHERE EXISTS (SELECT FROM a r WHERE r.u = z.u)";
    for workers in [winnow_test::SERIAL, winnow_test::PARALLEL] {
        let mut rows =
            explain(session.run(workers).run("SET winnow.mode = force; SET winnow.semi_direction = forward"), query);
        rows.sort();
        let outcomes: Vec<String> =
            rows.iter().map(|row| row.split('|').step_by(2).collect::<Vec<_>>().join(": ")).collect();
        let expected = [
            "EXCEPT ALL: WinnowExcept",
            "IN subquery: WinnowNotIn",
            "IN subquery: WinnowMark",
            "join: WinnowHashJoin",
            "semi join: WinnowDedupSemi",
        ];
        assert_eq!(outcomes, expected, "{rows:#?}");
    }
    assert_gives(&mut session, "SELECT (SELECT max(k) FROM tiny)", "subquery|tiny|pg_winnow has no node for this");
    assert_gives(&mut session, "SELECT (SELECT max(k) FROM b WHERE b.j < a.j) FROM a", "subquery|b|WinnowLookup");
    assert_gives(&mut session, "SELECT (SELECT max(k) FROM b WHERE b.j = a.j) FROM a", "GROUP BY|b|WinnowAggregate");
    assert_gives(session.run("SET winnow.mode = off"), "TABLE a EXCEPT ALL TABLE b", "EXCEPT ALL|a, b|switch");
    assert!(explain(session.run("SET winnow.mode = force"), "SELECT * FROM a").is_empty());
    assert_gives(
        &mut session,
        "DELETE FROM a WHERE j = $1 AND k NOT IN (SELECT k FROM b)",
        "IN subquery|b|WinnowNotIn",
    );
    assert_gives(&mut session, "CREATE TABLE c AS TABLE a INTERSECT TABLE b", "INTERSECT|a, b|WinnowIntersect");
}

#[test]
fn costs_are_given_for_both_plans() {
    let (_server, mut session) = with_more_tables();
    for (query, start) in [
        ("SELECT FROM tiny x WHERE k IN (SELECT k FROM tiny y)", "semi join|x, y|cost: "),
        ("SELECT FROM tiny x WHERE k NOT IN (SELECT k FROM tiny y)", "IN subquery|y|cost: "),
        ("SELECT k FROM tiny x EXCEPT SELECT k FROM tiny y", "EXCEPT|x, y|cost: "),
    ] {
        let rows = explain(&mut session, query);
        let costs: Vec<f64> = rows[0].split(' ').filter_map(|word| word.parse().ok()).collect();
        assert!(rows.len() == 1 && rows[0].starts_with(start) && costs[0] < costs[1], "{rows:?}");
        assert_eq!(session.explain("auto", "COSTS", query).nodes()[0]["Total Cost"].as_f64(), Some(costs[0]));
    }
}

#[test]
fn cost_is_the_reason_only_if_stocks_is_the_lower() {
    let (_server, mut session) = with_more_tables();
    session.run("CREATE INDEX ON a (id); CREATE INDEX ON b (id); SET winnow.enable_lookup = off");
    let mut reasons = Vec::new();
    for query in [
        "SELECT id FROM a WHERE id IN (SELECT id FROM b) ORDER BY id LIMIT 5",
        "SELECT FROM a WHERE id < 99 AND NOT EXISTS (SELECT FROM b WHERE b.id = a.id) LIMIT 1",
        "SELECT id FROM a GROUP BY id ORDER BY id",
        "SELECT (SELECT count(*) FROM tiny y WHERE y.k = x.k) FROM tiny x",
        "SELECT FROM tiny x WHERE id = 1 OR EXISTS (SELECT FROM tiny y WHERE y.k = x.k AND y.id > x.id)",
    ] {
        reasons.extend(session.rows(&format!("SELECT reason FROM winnow.explain('{query}')")));
    }
    for reason in reasons.iter().filter(|reason| reason.starts_with("cost")) {
        let costs: Vec<f64> = reason.split(' ').filter_map(|word| word.parse().ok()).collect();
        assert!(costs[0] <= costs[1], "{reasons:#?}");
    }
    assert!(reasons.iter().any(|reason| reason.starts_with("the whole plan is no cheaper")), "{reasons:#?}");
}

#[test]
fn subqueries_are_named_by_their_test_also_in_inlined_functions_and_prepared_statements() {
    let (_server, mut session) = with_tables();
    for (test, finding) in [
        ("k > ALL", "ALL subquery|b|WinnowLookup"),
        ("NOT k < ANY", "ANY subquery|b|WinnowLookup"),
        ("k <> ALL", "IN subquery|b|Winnow"),
        ("k NOT IN", "IN subquery|b|Winnow"),
    ] {
        let query = format!("SELECT * FROM a WHERE {test} (SELECT k FROM b)");
        session.run(&format!(
            "CREATE OR REPLACE FUNCTION some_rows() RETURNS SETOF a LANGUAGE sql STABLE AS '{query}';
             DEALLOCATE ALL; PREPARE q(int) AS {query} AND id > $1; SET work_mem = '64kB'"
        ));
        for spelling in [&query, "SELECT FROM some_rows()", "EXECUTE q(1 + 1)", "CREATE TABLE c AS EXECUTE q(2)"] {
            let rows = explain(&mut session, spelling);
            assert!(rows.len() == 1 && rows[0].starts_with(finding), "{test} in {spelling}: {rows:?}");
        }
    }
}

#[test]
fn it_can_be_tried_on_every_text_of_pg_stat_statements() {
    let server = crate::server("shared_preload_libraries = 'pg_stat_statements, pg_winnow'");
    let mut session = server.connect();
    session.run("CREATE EXTENSION pg_stat_statements").run(crate::TABLES).run("SELECT interval '1 day'");
    session.run(
        "CREATE TABLE gone (); TABLE gone; DROP TABLE gone; DELETE FROM a WHERE id > 7 AND k NOT IN (SELECT k FROM b)",
    );
    let found = session
        .run("BEGIN")
        .value("SELECT kind, coalesce(node, reason) FROM pg_stat_statements, winnow.try_explain(query)");
    for row in ["IN subquery|", "error|syntax error", "error|relation \"gone\" does not exist", "error|cannot plan"] {
        assert!(found.contains(row), "{row} is not in {found}");
    }
    assert_eq!(session.value("SELECT count(*) FROM pg_locks WHERE relation = 'a'::regclass"), "0");
}

#[test]
fn each_switch_is_named() {
    let (_server, mut session) = with_tables();
    for (switch, query) in [
        ("mode", "SELECT FROM a WHERE k NOT IN (SELECT k FROM b)"),
        ("mode", "SELECT FROM a JOIN b USING (k)"),
        ("enable_not_in", "SELECT FROM a WHERE k NOT IN (SELECT k FROM b)"),
        ("enable_semi_join", "SELECT FROM a WHERE k IN (SELECT k FROM b)"),
        ("enable_semi_join", "SELECT k IN (SELECT k FROM b) FROM a"),
        ("enable_set_ops", "SELECT k FROM a EXCEPT SELECT k FROM b"),
        ("enable_hash_join", "SELECT FROM a JOIN b USING (k)"),
    ] {
        let rows = explain(session.run(&format!("RESET ALL; SET winnow.{switch} = off")), query);
        assert!(rows.len() == 1 && rows[0].ends_with(&format!("|switch: winnow.{switch} is off")), "{rows:?}");
    }
}

/// The reasons that need other servers or libraries are tested beside those.
#[test]
fn each_obstacle_is_named() {
    let (_server, mut session) = with_more_tables();
    let wide = ["k"; 65].join(", ");
    session.run("SET winnow.enable_lookup = off");
    for (query, start) in [
        ("SELECT FROM tiny x WHERE m NOT IN (SELECT m FROM tiny y)", "IN subquery|y|unhashable"),
        ("SELECT FROM tiny x JOIN tiny y USING (m)", "join|x, y|unhashable"),
        ("SELECT m FROM tiny x INTERSECT SELECT m FROM tiny y", "INTERSECT|x, y|unhashable"),
        ("SELECT FROM tiny x JOIN tiny y USING (k)", "join|x, y|stock's join is small"),
        ("SELECT FROM a JOIN b ON a.k < b.k", "join|a, b|no equality"),
        ("SELECT FROM a WHERE k NOT IN (SELECT k FROM b WHERE random() < 2)", "IN subquery|b|volatile function"),
        ("SELECT FROM a WHERE random() < 2 AND k NOT IN (SELECT k FROM b)", "IN subquery|b|volatile function"),
        ("SELECT FROM a JOIN b USING (k) WHERE a.id > random()", "join|a, b|volatile function"),
        (&format!("SELECT FROM a WHERE ({wide}) NOT IN (SELECT {wide} FROM b)"), "IN subquery|b|limit: more than 64"),
        (&format!("SELECT {wide} FROM a EXCEPT SELECT {wide} FROM b"), "EXCEPT|a, b|limit: more than 64"),
        ("SELECT FROM a, LATERAL (SELECT k FROM b WHERE b.id = a.id LIMIT 1) s WHERE s.k = a.k", "join|a, b|LATERAL"),
        ("SELECT FROM a WHERE j = 1 OR 1 / id IN (SELECT id FROM b)", "IN subquery|b|a join could raise an error"),
        ("SELECT FROM a WHERE k NOT IN (SELECT k FROM b) AND 1 / id > 0", "IN subquery|b|a join could raise an error"),
        ("SELECT k IN (SELECT k FROM b LIMIT 9) FROM a", "IN subquery|b|the subquery could give different rows"),
        ("SELECT (r).f1 FROM (SELECT (id, j) AS r, k FROM a OFFSET 0) s JOIN b USING (k)", "join|a, b|limit: a field"),
        ("SELECT FROM a WHERE 1 NOT IN (SELECT k FROM b)", "IN subquery|b|stock evaluates it only once"),
        (
            "SELECT FROM a WHERE k NOT IN (SELECT max(k) FROM b WHERE b.j = a.j)",
            "IN subquery|b|the subquery cannot become",
        ),
        ("DELETE FROM a RETURNING k IN (SELECT k FROM b)", "IN subquery|b|the subquery is in a place"),
        ("SELECT k FROM a UNION ALL SELECT k FROM b", "UNION|a, b|UNION ALL removes no rows"),
    ] {
        assert_gives(&mut session, query, start);
    }

    // A Hash Join would be replaced in the finished plan.
    session.run("SET enable_hashjoin = off");
    let is_gated = session.value("SELECT current_setting('server_version_num')::int < 170000") == "t";
    let outcome = if is_gated { "a condition with no columns" } else { "WinnowHashJoin" };
    assert_gives(
        &mut session,
        "SELECT FROM a JOIN b USING (k) WHERE now() > '2000-01-01'",
        &format!("join|a, b|{outcome}"),
    );
    if !is_gated {
        session.run(
            "CREATE VIEW shown AS TABLE a; CREATE FUNCTION skip() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
             CREATE TRIGGER skip INSTEAD OF INSERT ON shown FOR EACH ROW EXECUTE FUNCTION skip()",
        );
        let merge = "MERGE INTO shown USING b ON shown.k = b.k WHEN NOT MATCHED THEN INSERT VALUES (b.id)";
        assert_gives(&mut session, merge, "join|b, a|limit: MERGE");
        session.run("RESET enable_hashjoin; CREATE INDEX ON b (k); SET work_mem = '64kB'");
        assert_gives(
            &mut session,
            "SELECT FROM tiny WHERE id = 0 OR EXISTS (SELECT FROM b WHERE b.k = tiny.k)",
            "EXISTS subquery|b|an index answers",
        );
    }
}

#[test]
fn it_plans_one_statement_as_the_caller_and_runs_nothing() {
    let (_server, mut session) = with_tables();
    explain(&mut session, "WITH gone AS (DELETE FROM b RETURNING k) DELETE FROM a WHERE k IN (TABLE gone)");
    assert_eq!(session.value("SELECT (SELECT count(*) FROM a), count(*) FROM b"), "20000|16000");
    session.run("CREATE ROLE visitor; GRANT SELECT ON a TO visitor; SET ROLE visitor");
    for (text, code) in [
        ("SELECT FROM a JOIN b USING (k)", "42501"),
        ("SELECT 1; DROP TABLE a", "22023"),
        ("DROP TABLE a", "22023"),
        ("EXPLAIN ANALYZE DELETE FROM a", "22023"),
        ("", "22023"),
        ("SELEC", "42601"),
        ("TABLE missing", "42P01"),
        ("SELECT FROM a x JOIN a y USING (k)", "00000"),
    ] {
        assert_eq!(session.answer(&format!("SELECT * FROM winnow.explain('{text}')")).code(), code, "{text}");
    }
}

#[test]
fn it_reads_every_kind_of_plan() {
    let (_server, mut session) = with_tables();
    session.run("CREATE INDEX ON a (id)");
    for query in [
        "SELECT min(id), max(id) FROM a",
        "SELECT FROM b WHERE id IN (SELECT max(id) FROM a)",
        "SELECT FROM b WHERE false AND id NOT IN (SELECT id FROM a)",
        "WITH RECURSIVE r(n) AS (SELECT 1 UNION SELECT id FROM a JOIN r ON r.n = j), unused AS (TABLE b) TABLE r",
        "SELECT j, rank() OVER (), generate_series(1, 2) FROM a JOIN b USING (j) GROUP BY ROLLUP (j) LIMIT 1",
        "INSERT INTO a (id) VALUES (1), ((SELECT min(id) FROM a)) ON CONFLICT DO NOTHING",
    ] {
        assert_eq!(session.answer(&format!("SELECT * FROM winnow.explain('{query}')")).code(), "00000", "{query}");
    }
}
