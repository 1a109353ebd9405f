//! Statements on which a careless rewrite would differ from stock.

use crate::server;

const TABLES: &str = "
    CREATE TABLE t AS SELECT i AS id, i % 7 AS x, ARRAY[i % 3, 5] AS list, CASE WHEN i = 3 THEN 'n/a' ELSE i::text END AS txt
    FROM generate_series(1, 40) i;
    CREATE TABLE s AS SELECT i % 5 AS y FROM generate_series(1, 30) i;
    CREATE TABLE u AS SELECT id FROM t, generate_series(1, 50) WHERE x <> 0;
    CREATE TABLE bad AS SELECT 'n/a' AS txt;
    CREATE TABLE secret (y int);
    CREATE SEQUENCE q; CREATE ROLE reader; GRANT ALL ON t, s, u, bad, q TO reader;
    ANALYZE; SET ROLE reader";

#[test]
fn they_have_stocks_answer() {
    let server = server("");
    let mut session = server.connect();
    session.run(TABLES);
    for query in [
        "SELECT (SELECT count(*) FROM t WHERE t.x < 0 OR EXISTS (SELECT FROM s WHERE s.y = t.x OR s.y = max(g.x))) FROM t g",
        "SET LOCAL geqo_threshold = 2; SELECT id FROM t WHERE x NOT IN (SELECT y FROM s) FOR UPDATE",
        "SELECT lag(x) OVER (ORDER BY id) IN (SELECT y FROM s) FROM t",
        "SELECT unnest(list), count(*) FROM t GROUP BY 1 HAVING count(*) NOT IN (SELECT y FROM s)",
        "SELECT setval('q', 1); SELECT x IN (SELECT * FROM nextval('q')) FROM t",
        "SELECT count(x IN (SELECT id FROM t TABLESAMPLE BERNOULLI (50))) FROM t",
        "SELECT CASE WHEN x <> 0 THEN r IN (SELECT y FROM s) END FROM (SELECT x, 1 / x AS r FROM t) v",
        "WITH c AS (SELECT 1 / y AS y FROM s) SELECT CASE WHEN id < 0 THEN x IN (SELECT y FROM c) END FROM t",
        "WITH c AS MATERIALIZED (SELECT 1 / y AS y FROM s) SELECT id > 0 OR x IN (SELECT y FROM c) FROM t",
        "SELECT 1 / x IN (SELECT y FROM s) FROM (SELECT t.x FROM t JOIN u USING (id)) v",
        "SELECT id FROM t WHERE txt NOT IN (SELECT txt FROM bad) AND txt::int > 0",
        "SELECT id FROM t WHERE txt NOT IN (SELECT txt FROM bad, u) AND txt::int NOT IN (SELECT y FROM s WHERE y = 1)",
        "SELECT t.id FROM t JOIN s ON y = x WHERE txt::int + y NOT IN (SELECT y FROM s) AND txt NOT IN (SELECT txt FROM bad, u)",
        "SELECT count(*) FROM t JOIN u ON u.id = t.txt::int WHERE txt NOT IN (SELECT txt FROM bad)",
        "WITH c AS NOT MATERIALIZED (SELECT id, x IN (SELECT y FROM s) AS m FROM t)
         SELECT a.m, b.m FROM c a LEFT JOIN (SELECT * FROM c WHERE now() > '2000-01-01') b USING (id)",
        "WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM r) SELECT n, n::text IN (SELECT txt FROM t) FROM r LIMIT 9",
        "SET LOCAL winnow.semi_direction = reverse; SET LOCAL statement_timeout = '20s';
         WITH RECURSIVE r(n) AS (SELECT 9 UNION ALL TABLE r) SELECT n FROM r WHERE n NOT IN (SELECT y FROM s) LIMIT 9",
        "SET LOCAL winnow.semi_direction = reverse; SET LOCAL statement_timeout = '20s';
         SELECT n FROM (WITH RECURSIVE r(n) AS (SELECT 9 UNION ALL TABLE r) TABLE r) v WHERE n NOT IN (SELECT y FROM s) LIMIT 9",
        "WITH c AS (SELECT x, 0 AS z FROM t)
         SELECT CASE WHEN x < 0 THEN 1 / z END FROM c WHERE x IN (SELECT x FROM c EXCEPT SELECT y FROM s)",
        "SET LOCAL enable_nestloop = off; SET LOCAL enable_mergejoin = off; SET LOCAL enable_hashagg = off;
         SELECT count(*) FROM t WHERE 9 / x > 1 AND id IN (SELECT id FROM u WHERE id % 50 <> id)",
        "SELECT id FROM t WHERE true OR x IN (SELECT y FROM secret)",
        "SELECT id FROM (SELECT id, x IN (SELECT y FROM secret) FROM t) v",
        "SELECT CASE WHEN false THEN x IN (SELECT 1 / 0 FROM s) END FROM t",
        "SELECT g, (SELECT count(*) FROM u JOIN s ON u.id = (SELECT s.y + 9 * g FROM bad LIMIT 1)) FROM generate_series(1, 5) g",
    ] {
        let (stock, ours) = (session.answer_in("off", query), session.answer_in("force", query));
        assert!(
            stock.code() == "00000" && ours == stock,
            "{query}\nstock: {}\nours: {}",
            stock.summary(),
            ours.summary()
        );
    }
}

#[test]
fn a_condition_that_could_fail_does_not_bring_back_the_quadratic_plan() {
    let (_server, mut session) = crate::with_tables();
    session
        .run("SET work_mem = '64kB'")
        .check("WinnowLookup", "SELECT id FROM a WHERE k NOT IN (SELECT k FROM b) AND id + j > 9");
}

#[test]
fn an_unread_with_query_keeps_its_privilege_check() {
    let query = "WITH c AS (SELECT y FROM secret), d AS (TABLE c EXCEPT TABLE c) SELECT count(*) FROM u";
    let server = server("");
    let mut session = server.connect();
    session.run(TABLES);
    for mode in ["off", "force"] {
        assert_eq!(session.answer_in(mode, query).code(), "42501");
    }
}

#[test]
fn an_index_or_an_inlined_with_query_does_not_expose_rows_to_a_condition_that_fails() {
    let server = server("");
    let mut session = server.connect();
    session.run(TABLES).run(
        "RESET ROLE; SET work_mem = '64MB'; CREATE TABLE good AS SELECT i::text AS v FROM generate_series(1, 100000) i;
         CREATE TABLE odd AS SELECT 'n/a' AS v UNION ALL SELECT v || 'x' FROM good;
         CREATE INDEX ON good (v); CREATE INDEX ON odd (v); ANALYZE",
    );
    let mut queries = vec![
        ("auto", "SELECT id FROM t WHERE (txt IN (SELECT v FROM good) OR id < 0) AND txt::int > 0"),
        ("auto", "SELECT id FROM (SELECT * FROM t WHERE txt NOT IN (SELECT v FROM odd)) v WHERE txt::int > 0"),
        (
            "auto",
            "SET LOCAL parallel_setup_cost = 0; SET LOCAL min_parallel_table_scan_size = 0;
             SELECT id FROM t WHERE txt NOT IN (SELECT v FROM odd) ORDER BY txt::int LIMIT 3",
        ),
    ];
    if session.try_run("CREATE TABLE g (a int, b int, c int GENERATED ALWAYS AS (a / b) VIRTUAL); INSERT INTO g VALUES (9, 0), (9, 1)").is_ok() {
        let query = "WITH w AS (SELECT * FROM g WHERE b IN (1, 2, 3, 4, 5, 6)) SELECT a FROM w WHERE c > 1 EXCEPT SELECT b FROM w";
        queries.push(("force", query));
    }
    for (mode, query) in queries {
        let stock = session.answer_in("off", query);
        assert!(stock.code() == "00000" && session.answer_in(mode, query) == stock, "{query}");
    }
}

#[test]
fn only_redundant_clauses_are_dropped_from_a_subquery() {
    let (_server, mut session) = crate::with_tables();
    session.run(winnow_test::SERIAL);
    for (subquery, is_dropped) in [
        ("SELECT DISTINCT t FROM b", true),
        ("SELECT t FROM b ORDER BY u", true),
        ("SELECT t FROM b GROUP BY j, t", true),
        ("SELECT t FROM b WHERE j = 1 GROUP BY t UNION SELECT DISTINCT t FROM b WHERE j = 2", true),
        ("SELECT DISTINCT t FROM b ORDER BY t LIMIT 99", false),
        ("SELECT DISTINCT ON (j) t FROM b ORDER BY j, id", false),
        ("SELECT t FROM b GROUP BY t HAVING count(*) = 1", false),
        ("SELECT 'w' || rank() OVER (ORDER BY j) FROM b GROUP BY j", false),
        ("SELECT t FROM b GROUP BY t, 99 / id", false),
        ("SELECT t FROM b GROUP BY t, n", false),
        ("(SELECT t FROM b UNION SELECT t FROM b) EXCEPT ALL SELECT t FROM a WHERE j = 1", false),
    ] {
        for test in ["t IN", "t NOT IN", "id = 1 OR t IN"] {
            let query = format!("SELECT id FROM a WHERE {test} ({subquery})");
            let plan = session.explain("force", "COSTS", &query);
            let has_step = |name: &str| plan.nodes().iter().any(|node| node["Node Type"] == name);
            let groups =
                |(name, _): &(String, _)| ["Aggregate", "Distinct", "Union"].iter().any(|end| name.ends_with(end));
            let has_grouping = plan.winnow_nodes().iter().any(groups);
            assert_eq!(["Aggregate", "Sort"].map(has_step) == [false; 2] && !has_grouping, is_dropped, "{query}");
            assert!(!is_dropped || !plan.names().is_empty(), "{query}");
            assert!(session.answer_in("force", &query) == session.answer_in("off", &query), "{query}");
        }
    }
}

#[test]
fn a_grouping_key_keeps_its_errors_and_side_effects() {
    let (_server, mut session) = crate::with_tables();
    session.run("CREATE SEQUENCE calls; SET winnow.mode = force");
    let query = |key: &str| format!("SELECT count(*) FROM a WHERE t NOT IN (SELECT t FROM b GROUP BY t, {key})");
    assert_eq!(session.answer(&query("1 / j")).code(), "22012");
    assert_eq!(session.answer(&query("current_setting('nope')")).code(), "42704");
    let through_a_view =
        "SELECT id FROM a WHERE t NOT IN (SELECT t FROM (SELECT t, 1 / j AS w FROM b) v GROUP BY t, w)";
    assert_eq!(session.answer(through_a_view).code(), "22012");
    let plan = session.explain("force", "ANALYZE", &query("nextval('calls')"));
    assert!(plan.names().is_empty());
}

#[test]
fn a_count_that_is_compared_with_zero_becomes_a_join() {
    let (_server, mut session) = crate::with_tables();
    session.run("DELETE FROM a WHERE id > 40; SET winnow.semi_direction = forward");
    for (node, forms) in [
        ("WinnowAnti", &["@ = 0", "0 = @", "@ < 1", "@ <= 0::int8", "1 > @"][..]),
        ("WinnowDedupSemi", &["@ > 0", "@ <> 0", "@ >= 1", "0 < @", "1 <= @"]),
        ("WinnowMark", &["j = 1 OR @ = 0"]),
        ("WinnowAggregate", &["@ = 1", "@ > 1", "@ >= 0", "0 > @"]),
    ] {
        for form in forms {
            let test = form.replace('@', "(SELECT count(*) FROM b WHERE b.t = a.t)");
            session.check(node, &format!("SELECT id FROM a WHERE {test}"));
        }
    }
    session.check("WinnowAggregate", "SELECT id FROM a WHERE (SELECT count(j) FROM b WHERE b.id = a.id) = 0");
}
