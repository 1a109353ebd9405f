//! Beside other extensions.

use std::os::unix::fs::PermissionsExt;

use tempfile::TempDir;
use winnow_test::{Session, compile_module};

use crate::{TABLES, server, with_tables};

const QUERIES: [(&str, &str); 3] = [
    ("WinnowNotIn", "SELECT count(*) FROM a WHERE id < 900 AND k NOT IN (SELECT k FROM b)"),
    (
        "WinnowMark",
        "SELECT sum(j) FROM a WHERE id < 900 AND (j = 1 OR t IN (SELECT t FROM b)) HAVING count(*) NOT IN (SELECT ~id FROM b)",
    ),
    ("WinnowExcept", "SELECT t, j + 1 FROM a EXCEPT SELECT t, j + 1 FROM b"),
];

/// Compiles neighbour.c, and returns its folder and its path.
pub fn neighbour() -> (TempDir, String) {
    let folder = tempfile::tempdir().expect("a folder");
    std::fs::set_permissions(&folder, PermissionsExt::from_mode(0o755)).expect("our own folder");
    let library = compile_module("tests/server/neighbour.c", folder.path()).expect("it compiles");
    let library = library.to_string_lossy().into_owned();
    (folder, library)
}

#[test]
fn hooks_chain_in_any_order_and_query_ids_stay() {
    for libraries in ["pg_winnow, pg_stat_statements, auto_explain", "auto_explain, pg_stat_statements, pg_winnow"] {
        let server =
            server(&format!("shared_preload_libraries = '{libraries}'\npg_stat_statements.track_planning = on"));
        let mut session = server.connect();
        session.run(TABLES).run("CREATE EXTENSION pg_stat_statements").run(winnow_test::PARALLEL);
        session.run("SET auto_explain.log_min_duration = 0; SET auto_explain.log_analyze = on; SET auto_explain.log_verbose = on");
        for (node, query) in QUERIES {
            let ids =
                ["off", "force"].map(|mode| session.explain(mode, "VERBOSE", query).0[0]["Query Identifier"].clone());
            assert!(ids[0].is_number() && ids[0] == ids[1], "{ids:?}");
            assert_eq!(session.answer_in("force", query), session.answer_in("off", query));
            assert_eq!(session.value(&format!("SELECT calls FROM pg_stat_statements WHERE queryid = {}", ids[0])), "2");
            assert!(server.log().contains(&format!("Custom Scan ({node})")));
        }
    }
}

#[test]
fn another_planners_plan_passes_through() {
    let (_folder, library) = neighbour();
    for libraries in [format!("pg_winnow, {library}"), format!("{library}, pg_winnow")] {
        let server = server(&format!("shared_preload_libraries = '{libraries}'"));
        let mut session = server.connect();
        session.run(TABLES).run("CREATE VIEW sharded AS TABLE a; SET work_mem = '64kB'");
        for (node, query) in QUERIES {
            session.check(node, query);
        }
        session.check("WinnowHashJoin", "SELECT a.id FROM a JOIN b USING (k)");
        let query = "SELECT FROM sharded WHERE k NOT IN (SELECT k FROM b) AND (j = 1 OR t IN (SELECT t FROM b))";
        let sent = ["off", "auto", "force"].map(|mode| {
            assert_eq!(session.answer_in(mode, query).code(), "00000");
            server
                .log()
                .rsplit("sent: ")
                .next()
                .and_then(|text| text.split_once(")\n2"))
                .map(|(text, _)| text.to_owned())
        });
        assert!(
            sent[0].as_ref().is_some_and(|text| text.contains("IN (")) && sent.iter().all(|text| *text == sent[0]),
            "{sent:#?}"
        );
        assert_eq!(
            session.value(&format!("SELECT reason FROM winnow.explain('{query}')")),
            "another extension made the plan"
        );
    }
}

/// The stand-in returns no rows for a text that has the word "sharded".
#[test]
fn inputs_that_another_planner_would_fetch_feed_our_set_operation() {
    let (_folder, library) = neighbour();
    let server = server(&format!("shared_preload_libraries = '{library}, pg_winnow'"));
    let mut session = server.connect();
    session.run(TABLES).run("CREATE VIEW either AS SELECT t, j FROM a UNION SELECT t, 1 FROM b; SET work_mem = '64kB'");
    for (node, query) in [
        ("WinnowExcept", "SELECT k, t FROM a EXCEPT ALL SELECT k, t FROM b WHERE j > 2"),
        ("WinnowIntersect", "SELECT sum(n::int) FROM (SELECT id AS n FROM a INTERSECT SELECT n FROM b) s WHERE n > 9"),
        ("WinnowUnion", "SELECT j, count(*) FROM either GROUP BY j"),
        ("WinnowFetch", "SELECT i, n FROM generate_series(1, 3) i, LATERAL (SELECT max(j) + i AS n FROM either) s"),
        ("WinnowFetch", "SELECT FROM a WHERE id < 99 AND k NOT IN (SELECT k FROM b) UNION ALL SELECT FROM b"),
    ] {
        let sharded = format!("{query} /* sharded */");
        assert_eq!(session.answer_in("force", &sharded), session.answer_in("off", query), "{query}");
        let plan = session.explain("force", "ANALYZE, VERBOSE", &sharded);
        assert!(
            plan.count(node, "Actual Loops") > 0 && plan.node("WinnowFetch")["Plan"]["Node Type"].is_string(),
            "{query}"
        );
        assert!(session.value(&format!("EXPLAIN {sharded}")).contains("Seq Scan on b"), "{query}");
    }
    for query in [
        "SELECT FROM either JOIN b USING (t)",
        "DECLARE c CURSOR FOR TABLE either",
        "WITH w AS MATERIALIZED (SELECT 1) SELECT k FROM a EXCEPT SELECT k FROM b WHERE random() < 2",
    ] {
        assert_eq!(
            session.explain("force", "COSTS", &format!("{query} /* sharded */")).names(),
            ["Elsewhere"],
            "{query}"
        );
    }

    let unread = session.explain("force", "ANALYZE", "SELECT 0 UNION ALL SELECT id FROM b LIMIT 1 /* sharded */");
    let fetches = unread.winnow_nodes().into_iter().filter(|(name, _)| name == "WinnowFetch");
    assert!(fetches.map(|(_, node)| node["Plan"]["Actual Rows"].as_f64()).eq([Some(1.0), Some(16_000.0)]));

    let query = "SELECT count(*) FROM (SELECT id FROM a EXCEPT SELECT id FROM b) s WHERE";
    session.run(&format!("PREPARE q AS {query} true /* sharded */"));
    assert_eq!(session.value("EXECUTE q"), "4000");
    assert_eq!(session.run("TRUNCATE b").value("EXECUTE q"), "20000");
    session.run("CREATE ROLE visitor; GRANT SELECT ON a TO visitor; SET ROLE visitor");
    for denied in ["EXECUTE q".into(), format!("{query} false /* sharded */")] {
        assert_eq!(session.answer(&denied).code(), "42501", "{denied}");
    }
}

#[test]
fn another_planner_finds_its_scan_below_our_grouping() {
    let (_folder, library) = neighbour();
    let server = server(&format!("shared_preload_libraries = '{library}, pg_winnow'"));
    let mut session = server.connect();
    session.run(TABLES).run("CREATE TABLE remote AS TABLE a; ANALYZE remote");
    session.check("WinnowAggregate", "SELECT DISTINCT max(k) FROM remote GROUP BY j");
}

#[test]
fn a_hook_that_is_loaded_late_still_sees_stocks_aggregates() {
    let ((_folder, library), (server, mut session)) = (neighbour(), with_tables());
    let query = "SELECT j, count(*) FROM a GROUP BY j";
    session.check("WinnowAggregate", query);
    let plan = session.run(&format!("LOAD '{library}'")).explain("force", "COSTS", query);
    assert!(plan.winnow_nodes().len() == 1 && server.log().contains("stock's aggregate is at hand"));
}

/// Writes to the table `@`. On a plain table, each has one of our nodes above the target's scan.
const WRITES: [&str; 7] = [
    "DELETE FROM @ WHERE id NOT IN (SELECT id FROM b WHERE id > 70)",
    "DELETE FROM @ t WHERE NOT EXISTS (SELECT FROM b WHERE b.k = t.k)",
    "DELETE FROM @ t USING b WHERE b.t = t.t",
    "UPDATE @ SET j = 0 WHERE j = 1 OR t IN (SELECT t FROM b)",
    "UPDATE @ t SET j = b.j FROM b WHERE b.u = t.u",
    "MERGE INTO @ t USING b ON b.id = 3 * t.id WHEN MATCHED THEN DELETE",
    "WITH gone AS (DELETE FROM @ WHERE id IN (SELECT 3 * id FROM b)) SELECT 1",
];

fn assert_writes_are_stocks(session: &mut Session, table: &str) {
    for write in WRITES {
        assert!(!session.explain("force", "COSTS", &write.replace('@', "a")).names().is_empty(), "{write}");
        let write = write.replace('@', table);
        let [stock, auto, forced] = ["off", "auto", "force"].map(|mode| {
            let rows = session
                .run("RESET winnow.enable_lookup")
                .answer_in(mode, &format!("{write}; SELECT count(*), sum(id), sum(j) FROM {table}"));
            (rows, session.run("SET winnow.enable_lookup = off").explain(mode, "COSTS OFF", &write).0)
        });
        assert!(stock.0.code() == "00000" && auto == stock && forced == stock, "{write}: {:?}", forced.0);
    }
    session.run("RESET winnow.enable_lookup");
}

#[test]
fn a_write_that_another_extension_runs_keeps_stocks_joins_and_quals() {
    let (_folder, library) = neighbour();
    for libraries in [format!("pg_winnow, {library}"), format!("{library}, pg_winnow")] {
        let server = server(&format!("shared_preload_libraries = '{libraries}'"));
        let mut session = server.connect();
        session.run(TABLES).run("CREATE TABLE batched AS TABLE a; ANALYZE batched");
        assert!(session.answer("DELETE FROM batched").summary().contains("every batch is dropped"));
        assert_writes_are_stocks(&mut session, "batched");
        for write in &WRITES[..3] {
            let reasons = session
                .run("SET winnow.enable_lookup = off")
                .rows(&format!("SELECT reason FROM winnow.explain('{}')", write.replace('@', "batched")));
            session.run("RESET winnow.enable_lookup");
            assert_eq!(reasons, ["another extension takes part in the write"]);
        }
        for write in [WRITES[0], WRITES[3]] {
            session.check("WinnowLookup", &write.replace('@', "batched"));
        }
        let unlisted = "SELECT id FROM a WHERE k NOT IN (SELECT k FROM b)";
        session.check("WinnowNotIn", &format!("INSERT INTO batched (id) {unlisted}"));
        session.check("WinnowNotIn", &format!("CREATE TABLE doomed AS {unlisted}"));
        session.check(
            "WinnowLookup",
            &format!("WITH u AS MATERIALIZED ({unlisted}) DELETE FROM batched WHERE id IN (TABLE u)"),
        );
    }
}

#[test]
fn a_write_to_another_extensions_table_keeps_stocks_joins_and_quals() {
    let ((_folder, library), (_server, mut session)) = (neighbour(), with_tables());
    session.run(&format!(
        "CREATE FUNCTION even_rows_handler(internal) RETURNS table_am_handler LANGUAGE c AS '{library}';
         CREATE ACCESS METHOD even_rows TYPE TABLE HANDLER even_rows_handler;
         CREATE TABLE mixed (LIKE a) PARTITION BY RANGE (id);
         CREATE TABLE mixed_heap PARTITION OF mixed DEFAULT;
         CREATE TABLE mixed_even PARTITION OF mixed FOR VALUES FROM (0) TO (900) USING even_rows;
         INSERT INTO mixed TABLE a; CREATE TABLE member AS TABLE a; ANALYZE;
         ALTER EXTENSION plpgsql ADD TABLE member"
    ));
    ["mixed", "member"].into_iter().for_each(|table| assert_writes_are_stocks(&mut session, table));
}

#[test]
fn another_access_method_is_not_read_as_a_heap() {
    let ((_folder, library), (_server, mut session)) = (neighbour(), with_tables());
    session.run(&format!(
        "CREATE FUNCTION even_rows_handler(internal) RETURNS table_am_handler LANGUAGE c AS '{library}';
         CREATE ACCESS METHOD even_rows TYPE TABLE HANDLER even_rows_handler;
         CREATE TABLE even USING even_rows AS SELECT id FROM b"
    ));
    let plan = session.check("WinnowHashJoin", "SELECT FROM even x JOIN even y USING (id)");
    assert_eq!(plan.count("WinnowHashJoin", "Build Rows"), 8000);
}

/// Each setting has its effect only in a server that was built with the feature.
#[test]
fn compiled_expressions_and_discarded_caches_change_nothing() {
    let (_server, mut session) = with_tables();
    session.run("SET jit = on; SET jit_above_cost = 0");
    for workers in [winnow_test::SERIAL, winnow_test::PARALLEL] {
        session
            .run(workers)
            .check("WinnowHashJoin", "SELECT a.id + b.j FROM a JOIN b ON a.id + 1 = b.id + 2 AND a.t || '' <> b.t");
        QUERIES.iter().for_each(|(node, query)| _ = session.check(node, query));
    }
    _ = session.run("RESET ALL").try_run("SET debug_discard_caches = 1");
    QUERIES.iter().for_each(|(node, query)| _ = session.check(node, query));
}

#[test]
fn with_no_shared_memory_left_the_statistics_cover_one_connection() {
    let ((_folder, library), server) =
        (neighbour(), server("shared_preload_libraries = ''\nsession_preload_libraries = pg_winnow"));
    let (mut session, runs) =
        (server.connect(), "SELECT sum(executions), min(scope) FROM winnow.stats WHERE operator <> 'WinnowAggregate'");
    session.run(TABLES).run(&format!("CREATE FUNCTION hoard() RETURNS void LANGUAGE c AS '{library}'; SELECT hoard()"));
    session.run(winnow_test::SERIAL).check(QUERIES[0].0, QUERIES[0].1);
    assert_eq!([session.value(runs), server.connect().value(runs)], ["2|connection", "0|connection"]);
}
