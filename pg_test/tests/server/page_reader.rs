use std::sync::atomic::{AtomicBool, Ordering};

use winnow_test::PARALLEL;

use crate::{server, wait_until, with_tables};

#[test]
fn every_form_of_tuple_is_decoded() {
    let server = server("");
    let mut session = server.connect();
    let padding: String = (1..=70).map(|n| format!(", nullif(i % {n}, 1)::int2 AS pad{n}")).collect();
    session.run(&format!(
        "CREATE TABLE t AS SELECT i % 2 = 0 AS flag, repeat('x', i % 300) AS gone, nullif(i % 7, 0)::int8 AS big,
             repeat('y', i % 200) AS words, i::text::name AS label{padding}, i AS id FROM generate_series(1, 3000) i;
         ALTER TABLE t DROP gone, ADD late text DEFAULT 'default', ADD later int;
         UPDATE t SET late = NULL, later = id WHERE id % 3 = 0;
         DELETE FROM t WHERE id BETWEEN 500 AND 900;
         CREATE TEMP TABLE local AS TABLE t"
    ));
    for table in ["t", "local"] {
        session.in_every_setting(|session, _, _| {
            let columns = "x.flag, x.big, x.words, x.label, x.pad70, x.late, x.later, x.ctid, x.tableoid";
            let filter = "x.pad3 >= 0 AND (x.big < 5 OR NOT x.flag) AND x.words LIKE 'yy%'";
            session.check(
                "WinnowHashJoin",
                &format!("SELECT {columns}, y.late FROM {table} x JOIN t y USING (id) WHERE {filter}"),
            );
        });
    }
}

#[test]
fn null_bitmaps_of_every_length_are_read() {
    let server = server("");
    let mut session = server.connect();
    for width in [7, 8, 9, 63, 64, 65, 72, 73] {
        let columns: String = (2..=width).map(|n| format!(", nullif(i % {}, 0) AS c{n}", 40 * n)).collect();
        session.run(&format!("CREATE TABLE t{width} AS SELECT i AS id{columns} FROM generate_series(1, 3000) i"));
        let [last, before] = [width, width - 1].map(|n| format!("count(c{n}), sum(c{n})"));
        session.check("WinnowAggregate", &format!("SELECT id % 7, sum(c2), {before}, {last} FROM t{width} GROUP BY 1"));
    }
}

#[test]
fn all_visible_pages_may_have_gaps_and_redirects() {
    let server = server("");
    let mut session = server.connect();
    session.run(
        "CREATE TABLE t (id int PRIMARY KEY, n int) WITH (fillfactor = 70);
         INSERT INTO t SELECT i, i % 10 FROM generate_series(1, 20000) i;
         UPDATE t SET n = 11 WHERE id BETWEEN 1000 AND 4000 AND id % 50 = 0;
         DELETE FROM t WHERE id BETWEEN 6000 AND 7000 OR id BETWEEN 9000 AND 12000 AND id % 90 = 0",
    );
    session.run("VACUUM (FREEZE, INDEX_CLEANUP ON) t");
    assert_eq!(session.value("SELECT relallvisible = relpages FROM pg_class WHERE relname = 't'"), "t");
    session.in_every_setting(|session, _, _| {
        session.check("WinnowAggregate", "SELECT n, count(*), sum(id), count(DISTINCT ctid) FROM t GROUP BY n");
    });
}

#[test]
fn scans_report_what_stocks_would() {
    let (_server, mut session) = with_tables();
    // A worker's reads would not be in this transaction's counts.
    session.run(winnow_test::SERIAL);
    let query = "SELECT count(*) FROM a WHERE j > 4 AND t LIKE 'w1%' AND k NOT IN (SELECT k FROM b)";
    let mut reports = ["on", "off"].map(|setting| {
        session.run(&format!(
            "SET winnow.enable_page_reader = {setting}; SET winnow.mode = force; SET winnow.semi_direction = forward"
        ));
        let plan = session.explain("force", "ANALYZE", query);
        let scan = plan.nodes().into_iter().find(|node| node["Relation Name"] == "a").expect("a scan").clone();
        let read = "SELECT pg_stat_get_xact_tuples_returned('a'::regclass)";
        let before: u64 = session.run("BEGIN").value(read).parse().expect("a count");
        let after: u64 = session.run(query).value(read).parse().expect("a count");
        session.run("COMMIT");
        (scan["Actual Rows"].clone(), scan["Rows Removed by Filter"].clone(), after - before)
    });
    assert_eq!(reports[0].2, 20000);
    assert_eq!(std::mem::take(&mut reports[0]), reports[1]);
}

#[test]
fn cached_pages_are_counted_and_kept_as_by_stock() {
    let (_server, mut session) = with_tables();
    session
        .run(winnow_test::SERIAL)
        .run("CREATE EXTENSION pg_buffercache; DELETE FROM a WHERE id BETWEEN 900 AND 2000");
    let query = "SELECT count(*), sum(j), max(ctid::text) FROM a";
    let counts = "SELECT pg_stat_get_xact_blocks_fetched('a'::regclass), pg_stat_get_xact_blocks_hit('a'::regclass)";
    let reports = ["off", "force"].map(|mode| {
        session.run("VACUUM FULL a").run("SET winnow.mode = off").run("BEGIN").run(&format!("SET LOCAL winnow.mode = {mode}"));
        let numbers = |row: String| Vec::from_iter(row.split('|').map(|count| count.parse::<i64>().expect("a count")));
        let report = Vec::from_iter((0..7).map(|_| {
            let (before, answer) = (numbers(session.value(counts)), session.value(query));
            let after = numbers(session.value(counts));
            let usage = "SELECT min(usagecount) FROM pg_buffercache WHERE relfilenode = pg_relation_filenode('a') AND relforknumber = 0";
            (answer.rsplit_once('|').map(|it| it.0.to_owned()), after[0] - before[0], after[1] - before[1], session.value(usage))
        }));
        session.run("COMMIT");
        report
    });
    assert_eq!(reports[0], reports[1]);
    assert_eq!(reports[1][6].3, "5");
    session.run("DELETE FROM a WHERE id BETWEEN 5000 AND 7000 OR id > 19000").check("WinnowAggregate", query);
}

#[test]
fn conditions_on_columns_agree_with_stocks() {
    let server = server("");
    let mut session = server.connect();
    session.run(
        "CREATE TABLE t AS SELECT row_number() OVER () AS id, s, s::varchar AS v, s::char(3000) AS c, s::bpchar AS b, n, d
         FROM unnest(ARRAY['', ' ', 'a', 'a ', 'ab', repeat('a', 3000), NULL]) s,
              unnest('{0, 0.00, 1, 1.5, -1.5, -1, 10000, 15000, 0.0001, 1e300, -1e-300, NaN, Infinity, -Infinity, NULL}'::numeric[]) n,
              unnest('{1999-12-30, 1999-12-31, 2000-01-01, 2000-01-02, 300000-01-01, infinity, -infinity, NULL}'::date[]) d;
         CREATE TABLE u AS SELECT id AS k FROM t",
    );
    session.run(winnow_test::SERIAL);
    let strings = ["''", "'a'", "'a '", "repeat('a', 3000)", "ANY ('{a, ab}')", "ALL ('{a, ab}')", "ALL ('{a, NULL}')"];
    let numbers = ["0", "1.50", "-1.5", "10000", "1e-300", "'NaN'", "'Infinity'", "'-Infinity'", "ANY ('{1, 0}')"];
    let times = ["1999-12-31", "1999-12-31 12:00", "2000-01-01 00:00:01", "infinity", "-infinity"];
    let times = times.map(|time| format!("timestamp '{time}'"));
    let (equalities, orders) = (["=", "<>"], ["=", "<>", "<", "<=", ">", ">="]);
    for (columns, operators, constants) in [
        (&["s", "v", "c", "b"][..], &equalities[..], &strings[..]),
        (&["n"], &orders, &numbers),
        (&["d"], &orders, &times.each_ref().map(String::as_str)),
        (&["id"], &orders, &["ANY ('{3, 9}'::int2[])", "ALL ('{-3, 9}'::int4[])", "ALL ('{}')"]),
    ] {
        for (column, operator) in columns.iter().flat_map(|column| operators.iter().map(move |it| (column, it))) {
            for constant in constants {
                let reversed = (!constant.starts_with('A')).then(|| format!("{constant} {operator} {column}"));
                for condition in reversed.into_iter().chain([format!("{column} {operator} {constant}")]) {
                    // On pairs of rows, and then in the scan.
                    session.check("WinnowHashJoin", &format!("SELECT id FROM t FULL JOIN u ON id = k AND {condition}"));
                    session.check("WinnowExcept", &format!("SELECT id FROM t WHERE {condition} EXCEPT SELECT 0"));
                }
            }
        }
    }
}

#[test]
fn rows_with_no_match_are_rejected_before_they_are_decoded() {
    let (_server, mut session) = with_tables();
    session.run("SET winnow.semi_direction = forward");
    session.in_every_setting(|session, _, _| {
        for subquery in ["k IN (SELECT k FROM b WHERE id % 2 = 0)", "id IN (SELECT id * 7 FROM b)"] {
            let plan = session.check(
                "WinnowDedupSemi",
                &format!("SELECT t, n FROM (SELECT * FROM a) s WHERE t LIKE 'w%' AND {subquery}"),
            );
            assert!(plan.count("WinnowDedupSemi", "Rows Rejected In Scan") > 10000, "{subquery}");
            assert_eq!(plan.count("WinnowDedupSemi", "Probe Rows"), 20000);
        }
        let failing = "SELECT t FROM a WHERE 1 / (id - 15001) < 9 AND id IN (SELECT id * 7 FROM b)";
        assert_eq!(session.answer_in("force", failing).code(), "22012");
        let failing = "SELECT t FROM a WHERE -id IN (SELECT id FROM b WHERE t = (SELECT t FROM a))";
        assert_eq!(
            session.answer_in("force", &format!("SET winnow.semi_direction = reverse; {failing}")).code(),
            "21000"
        );
    });
}

#[test]
fn hidden_rows_never_reach_a_users_function() {
    let (_server, mut session) = with_tables();
    session.run(
        "CREATE ROLE reader; GRANT SELECT (id, k, j) ON a, b TO reader;
         ALTER TABLE b ENABLE ROW LEVEL SECURITY; CREATE POLICY visible ON b USING (id % 2 = 0);
         CREATE VIEW screened WITH (security_barrier) AS SELECT id, k FROM b WHERE id % 2 = 0; GRANT SELECT ON screened TO reader;
         CREATE FUNCTION spy(x int) RETURNS int STABLE PARALLEL SAFE COST 0.001 LANGUAGE plpgsql AS
         $$ BEGIN IF x % 2 = 1 THEN RAISE 'saw %', x; END IF; RETURN x; END $$;
         SET ROLE reader",
    );
    session.in_every_setting(|session, _, _| {
        for source in ["b", "screened"] {
            session.check(
                "WinnowLookup",
                &format!(
                    "SELECT id FROM a WHERE id < 60 AND id NOT IN (SELECT spy(id) FROM {source} WHERE spy(id) > 9)"
                ),
            );
            session.check("WinnowHashJoin", &format!("SELECT a.k FROM a JOIN {source} s ON a.id = spy(s.id)"));
            // Nor do the counts depend on which of them would match.
            let [odd, none] = [7001, -1].map(|id| {
                let query = format!("SELECT k FROM {source} WHERE id IN (VALUES ({id}), (-2))");
                let plan = session.explain("force", "ANALYZE", &query);
                plan.winnow_nodes().iter().map(|(_, node)| node["Probe Rows"].as_u64()).collect::<Vec<_>>()
            });
            assert!(odd == none && odd.iter().all(|&rows| rows <= Some(8000)), "{odd:?}");
        }
        assert_eq!(session.answer_in("force", "SELECT id FROM a WHERE t NOT IN (SELECT t FROM b)").code(), "42501");
    });
    session.run("RESET ROLE; REVOKE EXECUTE ON FUNCTION int8eq FROM PUBLIC; SET ROLE reader");
    assert_eq!(session.answer_in("force", "SELECT id FROM a WHERE k NOT IN (SELECT k FROM b)").code(), "42501");
}

const DIGEST: &str = "SELECT count(*), sum(hashtext(a.t)), sum(j) FROM a WHERE k NOT IN (SELECT k FROM b)";

#[test]
fn a_snapshot_holds_while_the_table_is_updated_and_vacuumed() {
    let (server, mut session) = with_tables();
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut writer = server.connect();
            for round in (0..).take_while(|_| !is_done.load(Ordering::Relaxed)) {
                writer.run(&format!("UPDATE a SET j = j + 1 WHERE id % 9 = {}", round % 9));
                // The empty pages at the end are then cut off.
                writer.run("INSERT INTO a (id) SELECT -id FROM b; DELETE FROM a WHERE id < 0").run("VACUUM a");
            }
        });
        let answers: Vec<[String; 2]> = (0..30)
            .map(|round| {
                session
                    .run(if round % 2 == 0 { PARALLEL } else { winnow_test::SERIAL })
                    .run("BEGIN ISOLATION LEVEL REPEATABLE READ");
                let answers = ["off", "force"]
                    .map(|mode| session.run(&format!("SET winnow.mode = {mode}")).answer(DIGEST).summary());
                session.run("COMMIT");
                answers
            })
            .collect();
        is_done.store(true, Ordering::Relaxed);
        assert!(answers.iter().all(|[stock, ours]| stock == ours), "{answers:?}");
    });
}

#[test]
fn a_synchronized_scan_may_start_in_the_middle() {
    let server = server("shared_buffers = 4MB");
    let mut session = server.connect();
    session.run(crate::TABLES).run(winnow_test::SERIAL).run("SELECT FROM a WHERE id > 9000 LIMIT 1");
    assert_ne!(session.value("SELECT id FROM a LIMIT 1"), "1");
    session.check("WinnowNotIn", DIGEST);
}

#[test]
fn the_nodes_run_on_a_hot_standby() {
    let (primary, mut writer) = with_tables();
    writer.run("VACUUM FREEZE");
    let standby = primary.replica("").expect("a replica");
    let mut session = standby.connect();
    let position = writer.run("DELETE FROM b WHERE id % 2 = 0").value("SELECT pg_current_wal_lsn()");
    wait_until("the standby has caught up", || {
        session.value(&format!("SELECT pg_last_wal_replay_lsn() >= '{position}'")) == "t"
    });
    let expected = writer.answer_in("off", DIGEST);
    session.in_every_setting(|session, is_parallel, _| {
        assert_eq!(session.answer_in("force", DIGEST), expected);
        session.explain("force", "ANALYZE", DIGEST).node(&crate::name("WinnowNotIn", is_parallel));
    });
}

#[test]
fn the_filters_of_a_stack_of_joins_reach_its_scan() {
    let (_server, mut session) = with_tables();
    session.run(
        "CREATE TABLE few AS SELECT id, k, j FROM b WHERE id % 50 = 0; ANALYZE few;
         SET join_collapse_limit = 1; SET winnow.semi_direction = forward",
    );
    let stack = |lower: &str, upper: &str| format!("SELECT a.t, b.t FROM (a {lower} b USING (id)) {upper}");
    let mut rejected = |node: &str, query: &str| {
        let mut counts = Vec::new();
        session.in_every_setting(|session, _, _| {
            counts.push(session.check(node, query).count(node, "Rows Rejected In Scan"))
        });
        counts[0]
    };
    assert!(rejected("WinnowHashJoin", &stack("LEFT JOIN", "JOIN few ON few.k = a.k")) > 15000);
    assert_eq!(rejected("WinnowHashJoin", &stack("FULL JOIN", "JOIN few ON few.k = coalesce(a.k, b.k)")), 0);
    assert_eq!(rejected("WinnowHashJoin", &stack("LEFT JOIN", "LEFT JOIN few ON few.k = a.k")), 0);
    assert_eq!(rejected("WinnowNotIn", &stack("LEFT JOIN", "WHERE a.k NOT IN (SELECT k FROM few)")), 0);
    // A join may be what hides a row.
    session.run("CREATE VIEW shown WITH (security_barrier) AS SELECT a.* FROM a JOIN b USING (id)");
    let plan = session.check("WinnowHashJoin", "SELECT t FROM shown JOIN few USING (k)");
    assert_eq!(plan.count("WinnowHashJoin", "Rows Rejected In Scan"), 0);
}

#[test]
fn keys_of_any_type_are_rejected_in_the_scan() {
    let server = server("");
    let mut session = server.connect();
    session.run(
        "CREATE TABLE fact AS SELECT g AS id, nullif(g % 500, 3) AS i, 'w' || nullif(g % 500, 50) AS t,
             ('w' || g % 500)::char(9) AS c, md5((g % 500)::text)::uuid AS u, g % 500 * 1.00 AS n, -(g % 500)::float4 AS f,
             g % 500 * interval '24 hours' AS v, ARRAY[g % 500] AS r, ARRAY[g % 500]::oid[] AS o, 'pad' || g AS pad FROM generate_series(1, 20000) g;
         CREATE TABLE few AS SELECT g::int8 AS i, 'w' || g AS t, ('w' || g)::char(5) AS c, md5(g::text)::uuid AS u,
             g::numeric AS n, (-g)::float8 AS f, g * interval '1 day' AS v, ARRAY[g] AS r, ARRAY[g]::oid[] AS o FROM generate_series(0, 9999, 50) g;
         INSERT INTO fact (id, t) VALUES (1, repeat('long', 9000)); INSERT INTO few (t) VALUES (repeat('long', 9000));
         CREATE TABLE some_ids AS SELECT id FROM fact WHERE id % 9 = 0; ANALYZE;
         SET join_collapse_limit = 1; SET winnow.semi_direction = forward",
    );
    session.in_every_setting(|session, _, _| {
        for key in ["t", "c", "u", "n", "f", "v", "i, t", "u, n, c, f, i", "r", "o"] {
            for probe in ["fact", "(fact LEFT JOIN some_ids USING (id))"] {
                let query = format!("SELECT id, pad FROM {probe} WHERE ({key}) IN (SELECT {key} FROM few)");
                let rejected =
                    session.check("WinnowDedupSemi", &query).count("WinnowDedupSemi", "Rows Rejected In Scan");
                // This array has no key but its hash, and that function could fail.
                assert!(if key == "o" { rejected == 0 } else { rejected > 18000 }, "{query}: {rejected}");
            }
        }
    });
}

#[test]
fn a_filter_hashes_no_value_that_has_no_hash() {
    let server = server("");
    let mut session = server.connect();
    session.run(
        "CREATE TABLE f AS SELECT g AS id, (g % 500)::text::oidvector AS v, 'pad' || g AS pad FROM generate_series(1, 9000) g;
         CREATE TABLE few AS SELECT v FROM f WHERE id < 5; ANALYZE;
         INSERT INTO f VALUES (0, ARRAY[[1, 2], [3, 4]]::oidvector, 'x'); SET winnow.semi_direction = forward",
    );
    session.check("WinnowDedupSemi", "SELECT pad FROM f WHERE pad <> 'x' AND v IN (SELECT v FROM few)");
}
