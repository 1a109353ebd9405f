//! Nested loops that become hash joins while they run.

use winnow_test::{Answer, PARALLEL, SERIAL, Server, Session};

use crate::{server, wait_until, with_tables};

const NODE: &str = "WinnowAdaptiveJoin";
const ONLY_LOOPS: &str = "SET enable_hashjoin = off; SET enable_mergejoin = off; SET winnow.enable_hash_join = off;
    SET winnow.enable_semi_join = off; SET join_collapse_limit = 1";

fn with_indexes() -> (Server, Session) {
    let (server, mut session) = with_tables();
    session.run(ONLY_LOOPS).run("DELETE FROM a WHERE id > 1500; CREATE UNIQUE INDEX ON b (id); CREATE INDEX ON b (t)");
    session.run("CREATE INDEX ON b (n, j)").run("VACUUM ANALYZE");
    (server, session)
}

#[test]
fn no_row_is_lost_or_repeated_wherever_the_switch_comes() {
    let (_server, mut session) = with_indexes();
    for query in [
        "SELECT a.id, b.u FROM a JOIN b ON b.id = a.id * 12",
        "SELECT a.id, b.id FROM a JOIN b ON b.t = a.t AND b.j > a.j",
        "SELECT a.t, b.t FROM a LEFT JOIN b ON b.id = a.j AND b.j <> 2 WHERE b.t IS DISTINCT FROM a.t",
        "SELECT a.id, b.v FROM a LEFT JOIN b ON b.n = a.n AND b.j = a.j",
        "SELECT id FROM a WHERE EXISTS (SELECT FROM b WHERE b.t = a.t AND b.j <> 2)",
        "SELECT id FROM a WHERE EXISTS (SELECT FROM b WHERE b.id = a.id AND b.j <> a.j)",
        "SELECT id FROM a WHERE NOT EXISTS (SELECT FROM b WHERE b.n = a.n)",
        "SELECT id FROM a WHERE EXISTS (SELECT FROM b WHERE b.t = a.t AND b.j <> a.j)",
        "SELECT id FROM a WHERE NOT EXISTS (SELECT FROM b WHERE b.t = a.t AND a.u <> b.u)",
    ] {
        session.in_every_setting(|session, is_parallel, _| {
            for rows in [0, 7, 300, 9999] {
                let plan = session.run(&format!("SET winnow.switch_after = {rows}")).check(NODE, query);
                if !is_parallel {
                    assert_eq!(plan.node(NODE)["Switched"], rows < 1500, "{query}");
                    assert_eq!(plan.count(NODE, "Rows Before Switch"), rows.min(1500), "{query}");
                }
            }
        });
    }
}

#[test]
fn an_inner_side_with_no_parameter_is_hashed_by_the_join_filter() {
    let (_server, mut session) = with_indexes();
    session.run(SERIAL).run("DELETE FROM a WHERE id > 40; ANALYZE");
    for query in [
        "SELECT a.id, b.id FROM a LEFT JOIN b USING (u)",
        "WITH w AS MATERIALIZED (SELECT k, max(t) AS t FROM b GROUP BY k) SELECT a.id, w.t FROM a LEFT JOIN w USING (k)",
        "SELECT a.id, s.n FROM a LEFT JOIN (SELECT j, count(*) AS n FROM b GROUP BY j, id % 2) s ON s.j = a.j AND s.n > a.id",
    ] {
        for rows in [1, 7] {
            let plan = session.run(&format!("SET winnow.switch_after = {rows}")).check(NODE, query);
            assert_eq!(plan.node(NODE)["Switched"], true, "{query}");
        }
    }
}

#[test]
fn the_switch_follows_the_rows_that_come_and_not_the_estimate() {
    let server = server("");
    let mut session = server.connect();
    session.run(SERIAL).run(
        "CREATE TABLE f AS SELECT i AS id, 1 + i * 7 % 50000 AS k FROM generate_series(1, 150000) i;
         CREATE TABLE d (id int PRIMARY KEY, v int); INSERT INTO d SELECT i, i % 9 FROM generate_series(1, 50000) i; ANALYZE",
    );
    for (rows, is_switched) in [(20, false), (150_000, true)] {
        let query =
            format!("SELECT count(*), sum(v) FROM f JOIN d ON d.id = k WHERE (f.id - 1) / {rows} = 0 AND k + 0 = k");
        let plan = session.explain("auto", "ANALYZE", &query);
        assert_eq!(plan.node(NODE)["Switched"], is_switched);
        assert!(plan.count(NODE, "Rows Before Switch") <= 20);
        assert_eq!(session.answer_in("auto", &query), session.answer_in("off", &query));
        assert!(
            session
                .explain("auto", "COSTS", "SELECT * FROM d x JOIN d y ON y.id = x.v WHERE x.id = 5")
                .names()
                .is_empty()
        );
    }
    let query = "SELECT count(*) FROM f JOIN d ON d.id = k WHERE f.id / 9 = 0 AND k + 0 = k";
    assert!(session.run("SET winnow.enable_adaptive_join = off").explain("auto", "COSTS", query).names().is_empty());
}

#[test]
fn workers_share_one_table() {
    let (_server, mut session) = with_indexes();
    session.run(PARALLEL).run("SET winnow.switch_after = 2");
    let query = "SELECT count(*), sum(b.j) FROM a LEFT JOIN b ON b.id = a.id * 3";
    for _ in 0..10 {
        assert_eq!(session.check(&format!("Parallel {NODE}"), query).count(NODE, "Build Rows"), 16000);
    }
}

#[test]
fn an_order_that_the_plan_relies_on_is_kept() {
    let (_server, mut session) = with_indexes();
    session
        .run(SERIAL)
        .run("CREATE INDEX ON a (u); CREATE INDEX ON b (j); SET winnow.switch_after = 3; SET enable_sort = off");
    for (node, query) in [
        (NODE, "SELECT a.u, b.t FROM a JOIN b ON b.id = a.id * 7 ORDER BY a.u"),
        (NODE, "SELECT a.u FROM a JOIN b ON b.j = a.j AND b.id > a.id WHERE a.id < 30 ORDER BY a.u"),
        (NODE, "SELECT u FROM a WHERE NOT EXISTS (SELECT FROM b WHERE b.id = a.id AND b.j > a.j) ORDER BY u"),
        (NODE, "SELECT string_agg(t, '') FROM (SELECT b.t FROM a JOIN b ON b.id = a.id * 7 ORDER BY a.u) s"),
        ("WinnowLookup", "SELECT a.u, b.t FROM a LEFT JOIN b ON b.u = a.u WHERE a.id < 99 ORDER BY a.u"),
    ] {
        let stock = session.run("SET winnow.mode = off").rows(query);
        for memory in ["64MB", "64kB"] {
            session.run(&format!("SET winnow.mode = force; SET work_mem = '{memory}'")).check(node, query);
            assert!(session.rows(query) == stock, "{query} in {memory}");
        }
    }
}

#[test]
fn a_few_outer_rows_keep_the_table_small() {
    let (_server, mut session) = with_indexes();
    session.run(SERIAL).run("SET winnow.switch_after = 1");
    let plan =
        session.check(NODE, "SELECT a.t, b.t FROM (SELECT * FROM a WHERE id <= 12 OFFSET 0) a LEFT JOIN b USING (id)");
    assert!(plan.count(NODE, "Build Rows") < 1000);
    // The next scan has other keys.
    let scan = "SELECT sum(b.j) FROM generate_series(g, g + 9) i JOIN b ON b.id = i";
    let query = format!("SELECT g, ({scan}) FROM generate_series(1, 999, 100) g");
    assert_eq!(session.answer_in("force", &query), session.answer_in("off", &query));
}

#[test]
fn cursors_rescans_and_writes_get_every_row_once() {
    let (_server, mut session) = with_indexes();
    session.run(SERIAL).run("SET winnow.switch_after = 5");
    session.check(NODE, "UPDATE a SET j = b.j FROM b WHERE b.id = a.id * 2 RETURNING a.id, a.j");
    session.check(NODE, "DELETE FROM a WHERE NOT EXISTS (SELECT FROM b WHERE b.t = a.t) RETURNING id");
    session.check(NODE, "SELECT g, (SELECT sum(b.j + g) FROM a LEFT JOIN b USING (id)) FROM generate_series(1, 3) g");
    let query = "SELECT a.id, b.t FROM a LEFT JOIN b USING (id)";
    let mut stock = session.run("SET winnow.mode = off").rows(query);
    session
        .run("SET winnow.mode = force; SELECT winnow.reset_stats(); BEGIN")
        .run(&format!("DECLARE c CURSOR FOR {query}"));
    let mut ours: Vec<String> =
        ["3", "4", "100", "ALL"].iter().flat_map(|count| session.rows(&format!("FETCH {count} c"))).collect();
    stock.sort();
    ours.sort();
    assert_eq!(ours, stock);
    assert_eq!(
        session.run("COMMIT").value(&format!("SELECT rows FROM winnow.stats WHERE operator = '{NODE}'")),
        "1500"
    );
}

#[test]
fn a_changed_row_is_rechecked_as_in_stock_after_the_switch() {
    let (server, mut session) = with_indexes();
    let statement = "UPDATE a SET t = b.t FROM b WHERE b.id = a.id * 2 RETURNING a.id, a.t";
    session.run("SET winnow.switch_after = 5").check(NODE, statement);
    let [stock, ours] = ["off", "force"].map(|mode| {
        let mut changer = server.connect();
        changer.run("BEGIN; UPDATE a SET id = id + 5000 * (id % 2) WHERE id % 100 < 2");
        let answer = std::thread::scope(|scope| {
            let waiting = scope.spawn(|| session.answer_in(mode, statement));
            wait_until("the statement blocks", || {
                changer.value("SELECT count(*) FROM pg_locks WHERE NOT granted") == "1"
            });
            changer.run("COMMIT");
            waiting.join().expect("an answer")
        });
        changer.run("UPDATE a SET id = id % 5000 WHERE id > 5000");
        answer
    });
    assert!(matches!(stock, Answer::Rows(_, 1485)) && ours == stock);
}

#[test]
fn the_table_is_not_tested_with_a_condition_that_could_fail() {
    let (_server, mut session) = with_indexes();
    session
        .run(SERIAL)
        .run("UPDATE b SET t = CASE WHEN id <= 1500 THEN id::text ELSE 'bad' END; SET winnow.switch_after = 1");
    let plan = session.check(NODE, "SELECT a.id, b.j FROM a LEFT JOIN b ON b.id = a.id AND b.t::int % 2 = 0");
    assert_eq!(plan.node(NODE)["Switched"], true);
}

#[test]
fn an_order_is_kept_for_a_volatile_function_and_a_lone_worker() {
    let (_server, mut session) = with_indexes();
    session
        .run(SERIAL)
        .run("CREATE INDEX ON a (id); CREATE SEQUENCE s; SET enable_sort = off; SET winnow.mode = force");
    let ordered = "SELECT a.id, b.t FROM a LEFT JOIN b ON b.id = a.id AND b.j > 3 ORDER BY a.id";
    let numbered = format!(
        "SELECT count(t), count(*) FILTER (WHERE n <> id) FROM (SELECT nextval('s') n, * FROM ({ordered}) q) x"
    );
    assert!(session.value(&numbered).ends_with("|0"));
    let serial = session.rows(ordered);
    session.run("SELECT set_config(name, 'on', false) FROM pg_settings WHERE name IN ('force_parallel_mode', 'debug_parallel_query')");
    assert!(session.run("RESET max_parallel_workers_per_gather").rows(ordered) == serial);
}

#[test]
fn a_loop_stays_where_hashing_would_test_more_rows() {
    let (_server, mut session) = with_indexes();
    session.run(SERIAL).run("DROP INDEX b_n_j_idx; CREATE INDEX ON b (j, n)");
    let range = "SELECT count(b.id) FROM a LEFT JOIN b ON b.j = a.j AND b.n BETWEEN a.id AND a.id + 2";
    assert!(session.explain("force", "COSTS", range).names().is_empty());
    let first_match = "SELECT id FROM a WHERE NOT EXISTS (SELECT FROM b WHERE b.t = a.t AND b.id > a.id)";
    assert!(session.explain("force", "COSTS", first_match).names().is_empty());
    let cached =
        session.explain("force", "COSTS", "SELECT count(b.t) FROM a LEFT JOIN b ON b.j = a.j AND b.id + 1 = 2");
    assert!(cached.names().is_empty() && cached.nodes().iter().any(|node| node["Node Type"] == "Memoize"));
    let plan = session.check(NODE, "SELECT count(b.j) FROM a LEFT JOIN b ON b.id = a.id AND b.t ILIKE '%7%'");
    assert!(plan.node(NODE)["Plans"][1]["Filter"].is_null() && plan.node(NODE)["Join Filter"].is_string());
}

#[test]
fn a_serializable_transaction_locks_only_what_the_index_finds() {
    let (_server, mut session) = with_indexes();
    let query = "SELECT count(b.t) FROM a LEFT JOIN b ON b.id = a.j";
    assert_eq!(session.run(SERIAL).check(NODE, query).node(NODE)["Switched"], true);
    session.run("SET winnow.mode = force; BEGIN ISOLATION LEVEL SERIALIZABLE").run(query);
    let locks =
        "SELECT bool_or(locktype = 'relation') FROM pg_locks WHERE mode = 'SIReadLock' AND relation = 'b'::regclass";
    assert_eq!(session.value(locks), "f");
}

#[test]
fn a_first_page_reads_no_outer_row_past_its_last() {
    let (_server, mut session) = with_indexes();
    session.run(SERIAL).run("CREATE INDEX ON a (id); SET enable_sort = off; SET winnow.switch_after = 9999");
    let query = "SELECT a.id, b.t FROM a JOIN b USING (id) WHERE a.j IS NULL OR a.j >= 0 ORDER BY a.id LIMIT 100";
    assert_eq!(session.check(NODE, query).node(NODE)["Plans"][0]["Plans"][0]["Actual Rows"].as_f64(), Some(100.0));
}

#[test]
fn large_values_are_read_only_where_the_index_leads() {
    let (_server, mut session) = with_indexes();
    session.run(SERIAL).run(
        "CREATE TABLE docs AS SELECT i AS id, repeat(md5(i::text), 1500) AS body FROM generate_series(1, 600) i;
         CREATE UNIQUE INDEX ON docs (id); CREATE INDEX ON docs (md5(body)); ANALYZE docs",
    );
    let query = |condition: &str| format!("SELECT count(d.id) FROM a LEFT JOIN docs d ON {condition}");
    assert!(session.explain("force", "COSTS", &query("md5(d.body) = a.t")).names().is_empty());
    for condition in ["d.id = a.id * 100 AND md5(d.body) <> 'x'", "d.id = a.id * 100 AND d.body || '' = a.t"] {
        let plan = session.check(NODE, &query(condition));
        assert!(plan.node(NODE)["Join Filter"].as_str().is_some_and(|filter| filter.contains("body")), "{condition}");
    }
}

#[test]
fn the_table_is_not_filtered_ahead_of_its_policy() {
    let (_server, mut session) = with_indexes();
    session.run(SERIAL).run(
        "ALTER TABLE b ENABLE ROW LEVEL SECURITY; CREATE POLICY own ON b USING (j = current_setting('app.j')::int);
         CREATE ROLE clerk; GRANT SELECT ON a, b TO clerk; SET ROLE clerk; SET app.j = 1",
    );
    let plan = session.check(NODE, "SELECT count(b.t) FROM a LEFT JOIN b ON b.id = a.id AND b.n > 100");
    assert_eq!(plan.node(NODE)["Plans"][1]["Actual Rows"].as_f64(), Some(16000.0));
}

#[test]
fn rows_that_stock_never_reaches_raise_no_error() {
    let (_server, mut session) = with_indexes();
    session.run(SERIAL).run(
        r#"CREATE TABLE mixed AS SELECT -i AS id, 'a' COLLATE "C" AS x, 'b' COLLATE "POSIX" AS y FROM generate_series(1, 5000) i;
           CREATE TABLE docs AS SELECT i AS id, CASE i WHEN 20 THEN '1' ELSE '[]' END::jsonb AS j FROM generate_series(1, 5000) i;
           CREATE UNIQUE INDEX ON mixed (id); CREATE UNIQUE INDEX ON docs (id); ANALYZE; SET enable_hashagg = off"#,
    );
    session.check(NODE, "SELECT count(x) FROM a LEFT JOIN mixed m ON m.id = a.id AND x < y");
    let stops =
        "VALUES (1) EXCEPT (SELECT id FROM docs JOIN b USING (id) WHERE jsonb_array_length(docs.j) >= 0 ORDER BY id)";
    session.run("SET winnow.enable_set_ops = off");
    assert_eq!(session.answer_in("force", stops), session.answer_in("off", stops));
}

#[test]
fn a_rescan_that_the_loop_begins_reads_each_page_once() {
    let server = server("");
    let mut session = server.connect();
    session.run(SERIAL).run(ONLY_LOOPS).run(
        "CREATE TABLE o AS SELECT i AS id, i * 79 % 20000 AS k FROM generate_series(1, 40000) i;
         CREATE TABLE s AS SELECT i AS k, repeat('x', 40) || i AS w FROM generate_series(0, 19999) i; CREATE INDEX ON s (k);
         ANALYZE; SET enable_memoize = off; SET work_mem = '256kB'; SET winnow.switch_after = 3000",
    );
    let rows = "SELECT count(w) FROM (SELECT w FROM o JOIN s USING (k) LIMIT n) s";
    let query = format!("SELECT ({rows}) FROM unnest(ARRAY[2000, 2500, 90000]) n");
    assert_eq!(session.check(NODE, &query).node(NODE)["Switched"], true);
}
