//! Subqueries that are served in place.

use winnow_test::{PARALLEL, Plan, SERIAL, Session};

use crate::{server, with_tables};

const NODE: &str = "WinnowLookup";
const NO_JOINS: &str = "SET winnow.enable_not_in = off; SET winnow.enable_semi_join = off";

/// A correlated aggregate is otherwise grouped once and joined.
const NO_GROUPING: &str = "SET winnow.enable_aggregate = off";

#[test]
fn any_and_all_follow_three_valued_logic() {
    let server = server("");
    let mut session = server.connect();
    session.run(NO_JOINS).run(
        "CREATE TABLE t AS SELECT x, y FROM unnest('{1, 2, 3, NULL}'::int[]) x, unnest('{1, 2, NULL}'::int8[]) y;
         CREATE TABLE s (x int8, y int)",
    );
    for rows in ["", "(2, 1)", "(NULL, NULL)", "(NULL, 1), (2, 2), (2, NULL), (1, 2)", "(3, 1), (1, NULL), (3, 1)"] {
        session.run("TRUNCATE s");
        if !rows.is_empty() {
            session.run(&format!("INSERT INTO s VALUES {rows}"));
        }
        for operator in ["IN", "NOT IN", "<> ALL", "> ALL", "<= ALL", "< ANY", ">= ANY"] {
            let columns: &[&str] =
                if operator.ends_with("IN") || operator == "<> ALL" { &["x", "x, y"] } else { &["x"] };
            for test in columns.iter().map(|columns| format!("({columns}) {operator} (SELECT {columns} FROM s)")) {
                session.check(NODE, &format!("SELECT *, {test} FROM t"));
                session.check(NODE, &format!("SELECT * FROM t WHERE y = 2 OR {test}"));
            }
        }
    }
}

#[test]
fn a_subquery_is_served_wherever_it_stands() {
    let (_server, mut session) = with_tables();
    session.run(NO_JOINS).run(
        "DELETE FROM a WHERE id > 60; CREATE TABLE guarded AS TABLE a; CREATE ROLE reader; GRANT ALL ON a, b, guarded TO reader;
         ALTER TABLE guarded ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON guarded USING (t IN (SELECT t FROM b));
         CREATE FUNCTION unmatched() RETURNS SETOF a LANGUAGE sql STABLE AS 'SELECT * FROM a WHERE u NOT IN (SELECT u FROM b)';
         CREATE TABLE p (LIKE a) PARTITION BY HASH (id); CREATE TABLE p0 PARTITION OF p FOR VALUES WITH (MODULUS 2, REMAINDER 0);
         CREATE TABLE p1 PARTITION OF p FOR VALUES WITH (MODULUS 2, REMAINDER 1); INSERT INTO p TABLE a; GRANT ALL ON p TO reader;
         SET ROLE reader",
    );
    for query in [
        "SELECT id FROM guarded",
        "SELECT id FROM unmatched()",
        "SELECT id FROM p WHERE n + 1 NOT IN (SELECT n FROM b)",
        "SELECT j FROM a GROUP BY j HAVING max(k) IN (SELECT k FROM b) OR min(v) > ALL (SELECT v FROM b WHERE id < 4)",
        "SELECT id, rank() OVER (ORDER BY id) * 9 <> ALL (SELECT id * 2 FROM b) FROM a",
        "SELECT id FROM (SELECT id FROM a UNION ALL SELECT id / 2 FROM a) s WHERE 90 / (id + 1) <> ALL (SELECT 3 * id FROM b)",
        "SELECT id, (SELECT count(*) FROM b WHERE b.t = a.t AND b.id > a.id) FROM a",
        "SELECT id, (SELECT array_agg(b.id) FROM b WHERE b.j = a.j AND b.id % 500 = a.id) FROM a",
        "SELECT a.id, s.* FROM a, LATERAL (SELECT t, ctid FROM b WHERE b.j = a.j LIMIT 3) s",
        "WITH c AS MATERIALIZED (TABLE b) SELECT (SELECT max(u::text) FROM c WHERE c.v = a.v) FROM a",
        "SELECT (SELECT n FROM (SELECT n, id FROM b OFFSET 0) s WHERE s.id * 2 = a.id) FROM a",
        "SELECT id, (SELECT count(*) FROM a z WHERE z.id <> ALL (SELECT id FROM b WHERE b.j = a.j)) FROM a",
        "SELECT (SELECT count(*) FROM a z WHERE z.t > ALL (SELECT id::text FROM b WHERE b.j = a.j AND id < 99)) FROM a",
        "UPDATE a SET j = (SELECT max(j) FROM b WHERE b.u = a.u) RETURNING j, t IN (SELECT t FROM b)",
        "MERGE INTO a USING guarded g ON a.id = g.id WHEN MATCHED AND a.k NOT IN (SELECT k FROM b) THEN DELETE",
    ] {
        session.in_every_setting(|session, _, _| drop(session.check(NODE, query)));
    }
}

/// The analysed lookup of a statement in `auto`.
fn lookup_of(session: &mut Session, query: &str) -> serde_json::Value {
    innermost(&session.explain("auto", "ANALYZE", query))
}

fn innermost(plan: &Plan) -> serde_json::Value {
    plan.winnow_nodes().into_iter().rfind(|(name, _)| name == NODE).expect("a lookup").1.clone()
}

#[test]
fn the_table_is_built_once_the_loops_have_paid_for_it() {
    let (_server, mut session) = with_tables();
    session.run(NO_GROUPING);
    let query = |rows: u32| format!("SELECT (SELECT count(*) + a.id FROM b WHERE b.t = a.t) FROM a WHERE id <= {rows}");
    for (rows, loops, builds, stored) in [(1, 1, 0, 0), (2, 2, 0, 0), (3, 2, 1, 16000), (5000, 2, 1, 16000)] {
        let node = lookup_of(session.run(SERIAL), &query(rows));
        assert_eq!([&node["Loops Before Build"], &node["Builds"], &node["Build Rows"]], [loops, builds, stored]);
        assert_eq!(
            node["Hits"].as_u64().zip(node["Misses"].as_u64()).map(|(hits, misses)| hits + misses),
            Some(u64::from(rows) - loops)
        );
    }
    assert!(session.run("SET winnow.enable_lookup = off").explain("auto", "COSTS", &query(9)).names().is_empty());
}

#[test]
fn only_as_much_is_stored_as_stock_would_have_read() {
    let (_server, mut session) = with_tables();
    session.run(SERIAL).run(NO_JOINS).run("UPDATE b SET t = 'w' || id; UPDATE b SET t = 'bad' WHERE id = 900; CREATE TABLE c AS TABLE b ORDER BY id; ANALYZE");
    for test in [
        "id <> ALL (SELECT substr(t, 2)::int FROM c)",
        "EXISTS (SELECT FROM c WHERE substr(t, 2)::int = a.id OFFSET 0)",
        "j = 99 OR id < ANY (SELECT substr(t, 2)::int + 1 FROM c)",
        "id > 0 OR id / 0 <> ALL (SELECT id FROM c)",
        "id / 0 <> ALL (SELECT id FROM c WHERE id < 0)",
    ] {
        let query = |rows: u32| format!("SELECT count(*) FROM a WHERE id < {rows} AND ({test})");
        let stock = session.answer_in("off", &query(900));
        assert!(stock.code() == "00000" && session.answer_in("auto", &query(900)) == stock, "{test}");
        assert!(lookup_of(&mut session, &query(900))["Build Rows"].as_u64() < Some(900), "{test}");
        assert_eq!(session.answer_in("auto", &query(901)), session.answer_in("off", &query(901)), "{test}");
    }
}

#[test]
fn a_table_past_work_mem_is_built_once_and_works_in_workers() {
    let (_server, mut session) = with_tables();
    session.run(NO_JOINS).run("SET work_mem = '64kB'; SET hash_mem_multiplier = 1");
    let query = "SELECT count(*) FROM a WHERE t NOT IN (SELECT t FROM b)";
    let stock = session.answer_in("off", &format!("SET LOCAL work_mem = '64MB'; {query}"));
    let node = lookup_of(session.run(SERIAL), query);
    assert!(
        node["Builds"] == 1 && node["Disk Used"].as_u64() > Some(0) && node["Peak Memory"].as_u64() <= Some(80),
        "{node}"
    );
    assert_eq!(session.answer_in("auto", query), stock);
    session.run(PARALLEL).run("SET parallel_leader_participation = off; SELECT winnow.reset_stats()");
    assert_eq!(session.answer_in("auto", query), stock);
    assert_eq!(session.value("SELECT executions FROM winnow.stats WHERE operator = 'WinnowLookup'"), "20000");
}

#[test]
fn the_table_follows_a_parameter_of_the_child() {
    let (_server, mut session) = with_tables();
    let query = "SELECT g, (SELECT count(*) FROM a WHERE id < 50 AND id <> ALL (SELECT id FROM b WHERE id % 4 > g)) FROM generate_series(0, 3) g";
    assert_eq!(innermost(&session.run(NO_JOINS).check(NODE, query))["Builds"], 4);
}

#[test]
fn a_volatile_function_runs_as_often_as_in_stock() {
    let (_server, mut session) = with_tables();
    session.run("CREATE SEQUENCE q");
    for test in [
        "nextval('q') <> ALL (SELECT id FROM b)",
        "id <> ALL (SELECT nextval('q') FROM b)",
        "(SELECT count(*) FROM b WHERE b.id = a.id AND nextval('q') > 0) > 0",
        "(SELECT count(*) FROM (SELECT nextval('q') AS n FROM b) s WHERE n = a.id) > 0",
    ] {
        assert!(session.explain("force", "COSTS", &format!("SELECT FROM a WHERE {test}")).names().is_empty(), "{test}");
    }
}

#[test]
fn a_join_evaluates_nothing_on_a_row_that_stock_skips() {
    let (_server, mut session) = with_tables();
    session.run(SERIAL).run("UPDATE a SET t = CASE WHEN j IS NULL THEN 'bad' ELSE id::text END; CREATE TABLE c AS TABLE a ORDER BY id; ANALYZE");
    for query in [
        "SELECT count(*) FROM c JOIN b ON c.j = b.j AND c.t::int = b.id",
        "SELECT count(*) FROM c JOIN b USING (id) WHERE c.t::int > 0 AND b.j + 1 = 99",
    ] {
        session.check("WinnowHashJoin", query);
    }
    let query = "SELECT count(*) FROM b WHERE id < 3 AND id <= ANY (SELECT t::int FROM c)";
    assert_eq!([session.value(query), session.run("SET winnow.mode = force").value(query)], ["2", "2"]);
}

#[test]
fn an_array_that_is_fixed_for_the_execution_is_hashed() {
    let (_server, mut session) = with_tables();
    session.run(NO_JOINS).run(
        "DELETE FROM a WHERE id > 300; SET plan_cache_mode = force_generic_plan;
         CREATE FUNCTION words(n int) RETURNS text[] STABLE LANGUAGE plpgsql
         AS $$ BEGIN RETURN (SELECT array_agg(nullif('w' || g, 'w11')) FROM generate_series(1, n) g); END $$",
    );
    let mut check = |query: &str, is_hashed: bool| {
        let stock = session.answer_in("off", query);
        assert!(stock.code() == "00000" && session.answer_in("auto", query) == stock, "{query}");
        assert_eq!(session.explain("auto", "COSTS", query).0.to_string().contains("cardinality"), is_hashed, "{query}");
    };
    for operator in ["= ANY", "<> ALL"] {
        for (column, filter) in [("j", "j > 6"), ("j", "id < 99"), ("j", "id < 0"), ("t", "id < 60"), ("n", "id < 60")]
        {
            let test = format!("{column} {operator} (ARRAY(SELECT {column} FROM b WHERE {filter}))");
            check(&format!("SELECT id FROM a WHERE {test}"), true);
            check(&format!("SELECT id FROM a WHERE ({test}) IS NULL"), true);
        }
        for length in [0, 3, 10, 200] {
            check(&format!("SELECT id FROM a WHERE t {operator} (words({length}))"), true);
            check(&format!("SELECT (SELECT count(*) FROM a WHERE (t {operator} (words({length}))) IS NULL)"), true);
        }
        check(
            &format!(
                "SELECT (SELECT count(*) FROM a WHERE id {operator} (ARRAY(SELECT id FROM b WHERE id < g))) FROM generate_series(20, 22) g"
            ),
            false,
        );
    }
    session
        .run("CREATE INDEX ON a (id); ANALYZE a; PREPARE probe(int[]) AS SELECT FROM a WHERE id = 5 AND j = ANY ($1)");
    assert!(!session.explain("auto", "COSTS", "EXECUTE probe('{1}')").0.to_string().contains("cardinality"));
    session.run("PREPARE p(int[]) AS SELECT count(*) FROM a WHERE j <> ALL ($1)");
    for array in
        ["NULL", "'{}'", "'{1, 2}'", "'{1, 2, 2, 4, 5, 6, 7, 20, 21, 22}'", "'{1, 2, 2, 4, 5, 6, 7, 20, 21, NULL}'"]
    {
        let query = format!("EXECUTE p({array})");
        assert_eq!(session.answer_in("auto", &query), session.answer_in("off", &query), "{array}");
        assert!(session.explain("auto", "COSTS", &query).0.to_string().contains("cardinality"));
    }
}

#[test]
fn an_extreme_value_is_kept_only_in_an_order_that_the_operator_shares() {
    let server = server("");
    let mut session = server.connect();
    session.run(
        r#"SET timezone = 'America/New_York';
           CREATE TABLE s AS SELECT v::timestamp, v COLLATE "POSIX" AS t FROM unnest('{2024-03-10 03:00, 2024-03-10 02:30}'::text[]) v;
           CREATE TABLE l AS SELECT timestamptz '2024-03-10 03:15' AS v, NULL::text COLLATE "C" AS t FROM generate_series(1, 4)"#,
    );
    for (column, value) in [("v", "f"), ("t", "none")] {
        let query = format!(
            "SELECT DISTINCT coalesce(left(({column} > ALL (SELECT {column} FROM s))::text, 1), 'none') FROM l"
        );
        assert_eq!(session.run("SET winnow.mode = force").value(&query), value);
    }
}

#[test]
fn any_expression_may_stand_beside_a_lookup() {
    let (_server, mut session) = with_tables();
    session.run(NO_JOINS).run("DELETE FROM a WHERE id > 60; CREATE INDEX ON b (id)");
    let has_json = session.value("SELECT current_setting('server_version_num')::int >= 160000") == "t";
    let left = if has_json { "json_object('a': id)::text" } else { "CASE j WHEN 1 THEN t END" };
    session.check(NODE, &format!("SELECT {left} <> ALL (SELECT t FROM b) FROM a"));

    let in_index_qual =
        "SELECT (SELECT t FROM b WHERE b.id = (a.id * 2 <> ALL (SELECT z.id FROM b z))::int + a.id) FROM a";
    assert!(session.check(NODE, in_index_qual).node(NODE)["Actual Rows"].as_f64().is_some_and(|rows| rows <= 1.0));

    let field = "WITH w AS MATERIALIZED (SELECT j, ROW(id, t) r FROM b)
                 SELECT (SELECT count(*) FROM w WHERE w.j = a.j AND (r).f1 > a.id) FROM a";
    assert!(!session.explain("force", "VERBOSE", field).0.to_string().contains("rows by key"));
}

#[test]
fn a_hashed_exists_is_never_null_under_a_lookup() {
    let (_server, mut session) = with_tables();
    session.run("DELETE FROM a WHERE id > 300").run(NO_JOINS);
    session.check(NODE, "SELECT id FROM a WHERE id < 0 OR NOT EXISTS (SELECT FROM b WHERE b.id = a.id AND b.j = a.j)");
}

#[test]
fn a_hashed_subquery_of_nulls_keeps_its_left_side_from_failing() {
    let (_server, mut session) = with_tables();
    session.run(NO_JOINS).run("UPDATE b SET k = NULL; CREATE INDEX ON b (k); ANALYZE");
    for test in ["NOT (60 / j NOT IN (SELECT k FROM b))", "NOT ((id, 60 / j) NOT IN (SELECT id, k FROM b))"] {
        for mode in ["off", "auto", "force"] {
            let query = format!("SET winnow.mode = {mode}; SELECT count(*) FROM a WHERE id < 30 AND {test}");
            assert_eq!(session.value(&query), "0", "{query}");
        }
    }
}

#[test]
fn a_truncated_timestamp_is_computed_as_stock_does() {
    let server = server("");
    let mut session = server.connect();
    session.run(NO_GROUPING);
    session.run(
        "CREATE TABLE s AS SELECT timestamp '1999-12-30' + g * interval '97 min 1.5 s' AS at FROM generate_series(1, 90) g;
         INSERT INTO s VALUES ('infinity'), ('-infinity'), (NULL), ('4714-11-24 00:00:01 BC'), ('294276-12-31 23:59:59.9')",
    );
    for key in [
        "@::date",
        "date_trunc('DAY', @)::date",
        "date_trunc('hour', @)",
        "date_trunc('minute', @)",
        "date_trunc('second', @)",
    ] {
        let [inner, outer] = ["s.at", "t.at"].map(|column| key.replace('@', column));
        session.check(NODE, &format!("SELECT at, (SELECT count(*) FROM s WHERE {inner} = {outer}) FROM s t"));
        session.check("WinnowHashJoin", &format!("SELECT count(*), min({inner}), max({inner}) FROM s JOIN s t USING (at) WHERE s.at < '2000-01-01' AND isfinite(s.at)"));
    }
}

#[test]
fn a_scalar_subquerys_result_is_kept_for_identical_parameters() {
    let (_server, mut session) = with_tables();
    session.run(NO_GROUPING);
    session
        .run(SERIAL)
        .run("DELETE FROM a WHERE id > 600; CREATE TABLE scales (n) AS VALUES (1.0), (1.00), (1.0), (NULL), (NULL)");
    let distinct: u64 = session.value("SELECT count(*) FROM (SELECT DISTINCT j FROM a) s").parse().expect("a count");
    for subquery in ["SELECT avg(n) FROM b WHERE b.j < a.j", "SELECT t FROM b WHERE b.j > a.j ORDER BY u, id LIMIT 1"] {
        let plan = session.check(NODE, &format!("SELECT id, ({subquery}) FROM a"));
        assert_eq!([plan.count(NODE, "Misses"), plan.count(NODE, "Hits")], [distinct, 600 - distinct]);
    }
    let plan = session.check(NODE, "SELECT (SELECT max(id) || ':' || s.n FROM b) FROM scales s");
    assert_eq!(plan.count(NODE, "Hits"), 2);
    session.check(NODE, "SELECT g, ARRAY(SELECT (SELECT sum(id) FROM b WHERE b.j < a.j + g) FROM a WHERE id < 40) FROM generate_series(1, 3) g");
    let two_rows = "SELECT (SELECT max(id) FROM b WHERE b.j < a.j GROUP BY j) FROM a";
    assert_eq!(session.answer_in("force", two_rows).code(), "21000");

    session.run("SET work_mem = '64kB'; SET hash_mem_multiplier = 1");
    let mut builds = |key: &str| {
        let plan = session.check(NODE, &format!("SELECT (SELECT count(*) + g.k FROM scales) FROM (SELECT {key} AS k FROM generate_series(1, 9000) g OFFSET 0) g"));
        assert!(plan.count(NODE, "Peak Memory") <= 64 && plan.count(NODE, "Disk Used") == 0);
        plan.count(NODE, "Builds")
    };
    assert!(builds("g") == 1 && builds("g / 3") > 1);
}

#[test]
fn a_setting_that_the_statement_changes_is_seen_by_each_scan() {
    let (_server, mut session) = with_tables();
    session.run(NO_GROUPING);
    session.run(SERIAL).run(
        "DELETE FROM a WHERE id > 30; SET app.j = 0;
         CREATE FUNCTION become(j int) RETURNS text LANGUAGE plpgsql AS $$ BEGIN RETURN set_config('app.j', j::text, true); END $$",
    );
    for change in ["set_config('app.j', (id % 7)::text, true)", "become(id % 7)"] {
        for subquery in [
            "SELECT count(*) FROM b WHERE b.j < a.j / 9 + current_setting('app.j')::int",
            "SELECT count(*) + a.id FROM b WHERE b.j + current_setting('app.j')::int = a.j",
        ] {
            let query = format!("SELECT id, {change}, ({subquery}) FROM a");
            assert_eq!(session.answer_in("force", &query), session.answer_in("off", &query), "{query}");
        }
        session.check(NODE, &format!("SELECT id, {change}, (SELECT count(*) FROM b WHERE b.j = a.j) FROM a"));
    }
}

#[test]
fn an_extreme_value_is_that_of_the_compared_type() {
    let server = server("");
    let mut session = server.connect();
    session.run("CREATE TABLE s AS SELECT unnest('{5, -9, -1, -4, 7}'::int[]) AS i");
    let query = "SELECT o > ALL (SELECT i FROM s) FROM unnest('{4294967294}'::oid[]) o";
    session.check(NODE, query);
    assert_eq!(session.run("SET winnow.mode = force").value(query), "f");
}

#[test]
fn a_join_filter_is_a_key_of_the_scan_below_it() {
    let (_server, mut session) = with_tables();
    session.run(SERIAL).run(NO_JOINS).run(
        "DELETE FROM a WHERE id > 40; CREATE INDEX ON b (id); ANALYZE; SET winnow.enable_hash_join = off;
         SET enable_hashagg = off; SET enable_sort = off; SET enable_mergejoin = off",
    );
    let query = "WITH w AS MATERIALIZED (SELECT id * 2 % 5000 AS id FROM b)
                 SELECT id FROM a WHERE id IN (SELECT b.id FROM b JOIN w USING (id)) AND id + 0 = id";
    let plan = session.check(NODE, query);
    assert!(plan.nodes().iter().any(|node| node["Node Type"] == "Hash Join" && node["Plans"][0]["Builds"] == 1));
}

#[test]
fn a_spilled_table_is_filled_ahead_of_its_searches_unless_that_could_fail() {
    let server = server("");
    let mut session = server.connect();
    session.run(SERIAL).run(NO_JOINS).run(
        "CREATE TABLE s AS SELECT i AS id, hashint8extended(i, 0) AS k FROM generate_series(1, 400000) i;
         CREATE TABLE t AS SELECT * FROM s LIMIT 100000; ANALYZE; SET work_mem = '64kB'; SET hash_mem_multiplier = 1",
    );
    for (filter, rows) in [("true", 150_000..400_001), ("1 / (100001 - id) < 9", 100_000..100_001)] {
        let query = format!("SELECT count(*) FROM t WHERE k NOT IN (SELECT k FROM s WHERE {filter})");
        assert_eq!(session.value(&query), "0");
        let built = session.explain("auto", "ANALYZE", &query).count(NODE, "Build Rows");
        assert!(rows.contains(&built), "{built} rows in {query}");
    }
}

#[test]
fn results_are_sampled_until_their_values_repeat() {
    let (_server, mut session) = with_tables();
    session.run(SERIAL).run("SET work_mem = '64MB'; SET winnow.enable_aggregate = off");
    let query = |rows: u32| {
        format!(
            "SELECT sum((SELECT count(*) FROM generate_series(1, i % 3) g WHERE g < i)) FROM (SELECT n % 5000 AS i FROM generate_series(1, {rows}) n OFFSET 0) s"
        )
    };
    assert!(session.check(NODE, &query(5000)).count(NODE, "Build Rows") < 1500);
    assert!(session.check(NODE, &query(25000)).count(NODE, "Hits") > 15000);
}

#[test]
fn a_function_in_from_is_served_if_it_runs_once_and_changes_nothing() {
    let (_server, mut session) = with_tables();
    session.run(NO_JOINS).run(NO_GROUPING).run(
        "DELETE FROM a WHERE id > 60; CREATE FUNCTION fetched(int) RETURNS SETOF b LANGUAGE plpgsql VOLATILE PARALLEL SAFE
         AS 'BEGIN RETURN QUERY SELECT * FROM b WHERE id > $1; END'",
    );
    let queries = [
        "SELECT id FROM a WHERE k NOT IN (SELECT k FROM fetched(3))",
        "SELECT id FROM a WHERE j = 1 OR EXISTS (SELECT FROM fetched(3) f WHERE f.t = a.t AND f.id < a.id)",
        "SELECT id, ARRAY(SELECT ordinality FROM fetched(9) WITH ORDINALITY f WHERE f.u = a.u) FROM a",
    ];
    for query in queries {
        session.in_every_setting(|session, _, _| drop(session.check(NODE, query)));
    }
    let each_row = "SELECT (SELECT count(*) FROM fetched(a.id) f WHERE f.t = a.t) FROM a";
    assert!(session.explain("force", "COSTS", each_row).names().is_empty());
    session.run("ALTER FUNCTION fetched PARALLEL UNSAFE");
    queries.iter().for_each(|query| assert!(session.explain("force", "COSTS", query).names().is_empty(), "{query}"));
}
