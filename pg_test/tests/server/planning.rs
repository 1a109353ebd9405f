//! What `auto` chooses.

use winnow_test::{Server, Session};

use crate::server;

fn with_indexed_tables() -> (Server, Session) {
    let server = server("");
    let mut session = server.connect();
    session.run(
        "CREATE TABLE big AS SELECT i AS id, hashint8extended(i, 0) AS k, md5(i::text) AS t FROM generate_series(1, 300000) i;
         ALTER TABLE big ADD PRIMARY KEY (id);
         CREATE TABLE small AS SELECT i * 1000 AS id, hashint8extended(i * 1000, 0) AS k FROM generate_series(1, 20) i;
         CREATE TABLE medium AS SELECT id, k FROM big WHERE id % 10 = 0",
    );
    session.run("VACUUM ANALYZE").run(winnow_test::SERIAL);
    (server, session)
}

/// The rows that all scans of tables returned or filtered out.
fn rows_read(session: &mut Session, query: &str) -> f64 {
    let stock = session.run("SET work_mem = '64MB'").answer_in("off", query);
    assert_eq!(session.run("RESET work_mem").answer_in("auto", query), stock);
    let plan = session.explain("auto", "ANALYZE", query);
    let number = |node: &serde_json::Value, field: &str| node[field].as_f64().unwrap_or(0.0);
    let scans = plan.nodes().into_iter().filter(|node| node["Relation Name"].is_string());
    scans
        .map(|scan| {
            (number(scan, "Actual Rows") + number(scan, "Rows Removed by Filter")) * number(scan, "Actual Loops")
        })
        .sum()
}

#[test]
fn indexes_answer_first_pages_and_few_rows() {
    let (_server, mut session) = with_indexed_tables();
    for query in [
        "SELECT id FROM big WHERE id NOT IN (SELECT id FROM big WHERE t LIKE 'a%') ORDER BY id LIMIT 80",
        "SELECT id FROM small WHERE id NOT IN (SELECT id FROM big)",
        "SELECT id FROM small WHERE k NOT IN (SELECT k FROM big WHERE big.id = small.id)",
        "SELECT id FROM small WHERE k = 0 OR EXISTS (SELECT FROM big WHERE big.id = small.id)",
        "SELECT id FROM big WHERE k = 0 OR id IN (SELECT id FROM big WHERE id < 90000) LIMIT 10",
        "SELECT t FROM small JOIN big USING (id)",
    ] {
        assert!(rows_read(&mut session, query) < 1000.0, "{query}");
    }
}

#[test]
fn a_first_page_whose_rows_match_early_reads_little_and_starts_no_worker() {
    let (_server, mut session) = with_indexed_tables();
    // If a Gather cost nothing, one would be put above the subquery.
    session.run(winnow_test::PARALLEL).run("RESET parallel_tuple_cost");
    for test in ["k IN (SELECT k FROM big)", "t IN (SELECT t FROM big)"] {
        let query = format!("SELECT count(*) FROM (SELECT id FROM big WHERE id = 0 OR {test} LIMIT 30 OFFSET 7) s");
        assert!(rows_read(&mut session, &query) < 200.0, "{query}");
        let plan = session.explain("auto", "ANALYZE", &query);
        assert_eq!(plan.names(), ["WinnowLookup"]);
        assert!(plan.nodes().iter().all(|node| node["Workers Launched"].as_u64().unwrap_or(0) == 0));
    }
}

#[test]
fn an_index_reveals_a_deciding_null() {
    let (_server, mut session) = with_indexed_tables();
    session.run("CREATE INDEX ON big (k); INSERT INTO big VALUES (0, NULL, '')");
    assert_eq!(rows_read(&mut session, "SELECT id FROM big WHERE k NOT IN (SELECT k FROM big) LIMIT 5"), 1.0);
    assert_eq!(rows_read(&mut session, "SELECT count(*) FROM small WHERE k NOT IN (SELECT k FROM big)"), 1.0);
}

#[test]
fn a_statement_is_planned_at_most_twice() {
    let server = server("shared_preload_libraries = 'pg_winnow'");
    let mut session = server.connect();
    session.run(
        "CREATE TABLE t AS SELECT i AS id FROM generate_series(1, 300000) i; CREATE INDEX ON t (id); ANALYZE t; CREATE SEQUENCE runs;
         CREATE FUNCTION count_run() RETURNS int8 LANGUAGE sql AS 'SELECT nextval(''runs'')';
         CREATE FUNCTION folded() RETURNS int8 IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN count_run(); END'",
    );
    for (rest, runs) in [("", "2"), ("LIMIT 10", "1"), ("AND id < 10", "1")] {
        session.run("ALTER SEQUENCE runs RESTART");
        session.explain("auto", "COSTS", &format!("SELECT folded() FROM t WHERE id NOT IN (SELECT id FROM t) {rest}"));
        assert_eq!(session.value("SELECT last_value FROM runs"), runs, "{rest}");
    }
}

#[test]
fn large_inputs_get_our_nodes_with_the_smaller_side_hashed() {
    let (_server, mut session) = with_indexed_tables();
    for (query, node) in [
        ("SELECT id FROM big WHERE k NOT IN (SELECT k FROM big)", "WinnowNotIn"),
        ("SELECT id FROM big WHERE k IN (SELECT k FROM medium)", "WinnowDedupSemi"),
        ("SELECT id FROM medium WHERE k IN (SELECT k FROM big)", "WinnowDedupSemiReverse"),
        ("SELECT id FROM big WHERE id = 3 OR k IN (SELECT k FROM big)", "WinnowMark"),
        ("SELECT k FROM big EXCEPT SELECT k FROM medium", "WinnowExcept"),
        ("SELECT t FROM big JOIN medium USING (k)", "WinnowHashJoin"),
    ] {
        assert_eq!(session.explain("auto", "COSTS", query).names(), [node], "{query}");
    }
}

#[test]
fn a_join_of_an_indexed_foreign_key_to_its_primary_key_gets_our_node() {
    let server = server("");
    let mut session = server.connect();
    session.run(
        "CREATE TABLE shops AS SELECT 's' || i AS code, i AS area FROM generate_series(1, 300) i;
         CREATE TABLE visits AS SELECT i AS id, 's' || 1 + i % 300 AS code FROM generate_series(1, 200000) i;
         ALTER TABLE shops ADD PRIMARY KEY (code); CREATE INDEX ON visits (code); ANALYZE",
    );
    for query in [
        "SELECT id FROM visits JOIN shops USING (code)",
        "SELECT id, area FROM visits JOIN shops USING (code)",
        "SELECT id, area FROM visits LEFT JOIN shops USING (code)",
    ] {
        assert_eq!(session.explain("auto", "COSTS", query).names(), ["WinnowHashJoin"], "{query}");
    }
}

#[test]
fn a_mark_is_charged_for_the_pairs_that_it_rechecks() {
    let (_server, mut session) = with_indexed_tables();
    let mut cost = |condition: &str| {
        let query = format!(
            "SELECT id FROM big x WHERE id = 0 OR EXISTS (SELECT FROM medium y WHERE y.k = x.k AND {condition})"
        );
        let plan = session.explain("auto", "COSTS", &query);
        assert_eq!(plan.names(), ["WinnowMark"]);
        plan.nodes()[0]["Total Cost"].as_f64().expect("a number")
    };
    // Three more operators at 0.0025 each, for 30,000 pairs.
    let added = cost("y.id > x.id # 1 # 2 # 3") - cost("y.id > x.id");
    assert!((added - 225.0).abs() < 1.0, "{added}");
}

#[test]
fn small_joins_stay_with_stock() {
    let (_server, mut session) = with_indexed_tables();
    for query in
        ["SELECT FROM small x JOIN small y USING (k)", "SELECT FROM small WHERE k NOT IN (SELECT k FROM small)"]
    {
        assert!(session.explain("auto", "COSTS", query).names().is_empty(), "{query}");
    }
}

#[test]
fn an_underestimated_join_keeps_stocks_order() {
    let server = server("");
    let mut session = server.connect();
    session.run(
        "CREATE TABLE offers AS SELECT i / 4 AS part, i * 7 % 9001 AS seller FROM generate_series(1, 100000) i;
         CREATE TABLE sales AS SELECT part, seller FROM offers, generate_series(1, 3); ANALYZE",
    );
    session.run(winnow_test::SERIAL).run("CREATE TABLE sellers AS SELECT DISTINCT seller FROM offers; ANALYZE");
    let query = "SELECT count(*) FROM sales JOIN offers USING (part, seller) JOIN sellers USING (seller)";
    let [stock, ours] = ["off", "auto"].map(|mode| session.explain(mode, "COSTS", query));
    let tables = |plan: &winnow_test::Plan| {
        Vec::from_iter(plan.nodes().iter().map(|node| node["Relation Name"].clone()).filter(|name| name.is_string()))
    };
    assert_eq!(tables(&ours), tables(&stock));
    assert!(ours.names().contains(&"WinnowHashJoin".into()));
    assert_eq!(session.value(query), "300000");
}

#[test]
fn an_index_answers_a_test_that_is_used_as_a_value_for_few_rows() {
    let server = server("");
    let mut session = server.connect();
    session.run(
        "CREATE TABLE few (k) AS VALUES (1), (-1), (NULL);
         CREATE TABLE many AS SELECT nullif(i, 7) AS k, i FROM generate_series(1, 100000) i; CREATE INDEX ON many (k); ANALYZE",
    );
    for subquery in ["(SELECT k FROM many)", "(SELECT k FROM many WHERE i > 7)"] {
        for query in [
            format!("SELECT k FROM few WHERE k = 5 OR k IN {subquery}"),
            format!("SELECT k FROM few WHERE k = 5 OR k NOT IN {subquery}"),
            format!("SELECT k, k IN {subquery}, k NOT IN {subquery} FROM few"),
        ] {
            assert_eq!(session.answer_in("auto", &query), session.answer_in("off", &query), "{query}");
            let plan = session.explain("auto", "COSTS", &query);
            assert!(plan.nodes().iter().any(|node| node["Index Name"] == "many_k_idx"), "{query}");
        }
    }
}

#[test]
fn a_first_page_of_a_semi_join_does_not_wait_for_its_last_probe() {
    let (_server, mut session) = with_indexed_tables();
    let query = "SELECT count(*) FROM (SELECT id FROM medium WHERE k IN (SELECT k FROM big) LIMIT 10) s";
    let stock = session.explain("off", "ANALYZE", query);
    let streams = stock.nodes().iter().any(|node| node["Join Type"] == "Right Semi");
    assert!(rows_read(&mut session, query) < if streams { 31_000.0 } else { 331_000.0 });
}

#[test]
fn a_small_table_is_hashed_whatever_the_estimate_of_the_other_side() {
    let (_server, mut session) = with_indexed_tables();
    session.run("CREATE TABLE few AS SELECT k FROM big WHERE id <= 4000; ANALYZE few");
    for test in ["k NOT IN (TABLE few)", "NOT EXISTS (SELECT FROM few WHERE few.k = big.k)"] {
        let plan = session.explain("auto", "ANALYZE", &format!("SELECT count(*) FROM big WHERE id % 2 = 0 AND {test}"));
        assert_eq!(plan.count(&plan.joins()[0], "Build Rows"), 4000, "{test}");
    }
}
