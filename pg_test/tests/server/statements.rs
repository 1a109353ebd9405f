//! `winnow.statements`, `winnow.mode = observe` and `winnow.stock_query_ids`.

use winnow_test::{PARALLEL, Server, Session};

use crate::{TABLES, server};

const NOT_IN: &str = "SELECT count(*) FROM a WHERE k NOT IN (SELECT k FROM b)";

fn start(settings: &str) -> (Server, Session) {
    let server = server(&format!("compute_query_id = on\n{settings}"));
    let mut session = server.connect();
    session.run(TABLES).run("SELECT winnow.reset_stats()");
    (server, session)
}

pub fn id_of(session: &mut Session, query: &str) -> String {
    session.explain("off", "VERBOSE", query).0[0]["Query Identifier"].to_string()
}

fn entry(session: &mut Session, query: &str, columns: &str) -> String {
    let id = id_of(session, query);
    session.value(&format!("SELECT {columns} FROM winnow.statements WHERE queryid = {id}"))
}

#[test]
fn a_statement_has_its_nodes_and_its_times_with_and_without_them() {
    let (_server, mut session) = start("shared_preload_libraries = 'pg_stat_statements, pg_winnow'");
    session.run("CREATE EXTENSION pg_stat_statements").run(NOT_IN).run(&format!("EXPLAIN {NOT_IN}"));
    session.run("SET winnow.mode = off").run(NOT_IN).run("RESET winnow.mode; SET work_mem = '64kB'");
    session.run(PARALLEL).run(NOT_IN).run("RESET ALL");
    let columns =
        "nodes, rewrites, reason, calls, stock_calls, least(total_ms, stock_total_ms) > 0, spills, bytes_spilled > 0";
    assert_eq!(entry(&mut session, NOT_IN, columns), "{WinnowNotIn,WinnowAggregate}|{}|NULL|2|1|t|1|t");
    let joined = session.value(
        "SELECT s.calls = w.calls + stock_calls, abs(total_exec_time - total_ms - stock_total_ms) < 0.001
         FROM winnow.statements w JOIN pg_stat_statements s USING (userid, dbid, queryid) WHERE w.calls = 2",
    );
    assert_eq!(joined, "t|t");
}

#[test]
fn a_cached_plan_goes_on_counting_after_a_reset() {
    let (_server, mut session) = start("shared_preload_libraries = ''\nsession_preload_libraries = pg_winnow");
    session.run("ALTER TABLE a ADD PRIMARY KEY (id)");
    let query = "SELECT DISTINCT id, t FROM a";
    let prepared = session.client.prepare(query).expect("a statement");
    session.run("BEGIN");
    for _ in 0..2 {
        session.client.execute(&prepared, &[]).expect("rows");
        assert_eq!(session.value("SELECT rewrites, calls FROM winnow.statements"), "{\"DISTINCT by a key dropped\"}|1");
        session.run("SELECT winnow.reset_stats()");
    }
}

#[test]
fn only_a_costly_statement_that_is_not_served_has_a_reason() {
    let (_server, mut session) = start("");
    session.run("CREATE INDEX ON a (id); CREATE INDEX ON b (id)");
    for (query, reason) in [
        (
            "SELECT FROM a JOIN b USING (j) WHERE b.id < 9 AND a.k NOT IN (SELECT k FROM b WHERE random() < 2)",
            "volatile function or row lock",
        ),
        (
            "SELECT j FROM a GROUP BY ROLLUP (j, current_date)",
            "grouping sets with a constant or repeated key, or GROUPING without sets",
        ),
        ("SELECT FROM a WHERE j = 1", ""),
        ("SELECT FROM a JOIN b USING (id) WHERE id = 7", ""),
    ] {
        assert_eq!(entry(session.run(query), query, "reason, stock_calls").trim_end_matches("|1"), reason, "{query}");
    }
}

#[test]
fn observing_runs_stocks_plans_and_records_ours() {
    let (_server, mut session) = start("");
    session.run("DELETE FROM a WHERE id > 9000; ANALYZE; SET winnow.mode = observe");
    let array = "SELECT FROM a WHERE t = ANY (string_to_array(current_setting('block_size'), '1'))";
    for (query, used, least_gain) in [
        ("SELECT k FROM a EXCEPT SELECT k FROM b", "{WinnowExcept}|{}", 1.01),
        ("SELECT FROM a WHERE id < 300 AND id > ALL (SELECT -id FROM b)", "{WinnowLookup}|{}", 20.0),
        ("SELECT (SELECT min(id) FROM b WHERE b.t = a.t) FROM a LIMIT 99", "{WinnowLookup}|{}", 20.0),
        (array, "{}|{\"array hashed\"}", 1.0),
    ] {
        assert_eq!(session.explain("observe", "VERBOSE", query).0, session.explain("off", "VERBOSE", query).0);
        let columns = format!("nodes, rewrites, estimated_gain >= {least_gain}, calls, stock_calls");
        assert_eq!(entry(session.run(query), query, &columns), format!("{used}|t|0|1"), "{query}");
    }
    session.run(
        "CREATE SEQUENCE plans; CREATE FUNCTION counted() RETURNS int8 LANGUAGE plpgsql IMMUTABLE AS $$ BEGIN RETURN nextval('plans'); END $$",
    );
    let query = "SELECT max(counted()) FROM (TABLE a EXCEPT TABLE b) s";
    assert_eq!([(); 3].map(|()| session.value(query)), ["1", "3", "4"]);
    assert_eq!(session.value("SELECT sum(executions) FROM winnow.stats"), "0");
    assert_eq!(session.value("SELECT node FROM winnow.explain('TABLE a EXCEPT TABLE b')"), "WinnowExcept");
    assert!(
        session.run("SET compute_query_id = auto").value("SELECT advice FROM winnow.status()").contains("no query ids")
    );
}

#[test]
fn a_listed_statement_gets_stocks_plan_even_if_it_is_prepared() {
    let (_server, mut session) = start("");
    let (id, prepared) = (id_of(&mut session, NOT_IN), session.client.prepare(NOT_IN).expect("a statement"));
    for (list, counts) in
        [("", "1|0|NULL"), ("7, @ ,-8", "1|1|switch: winnow.stock_query_ids lists the statement"), ("7", "2|1|NULL")]
    {
        session.run(&format!("SET winnow.stock_query_ids = '{}'", list.replace('@', &id)));
        session.client.execute(&prepared, &[]).expect("a row");
        assert_eq!(
            session.value(&format!("SELECT calls, stock_calls, reason FROM winnow.statements WHERE queryid = {id}")),
            counts
        );
    }
    for list in ["x", "1,,2", "1 2", "9223372036854775808"] {
        assert_eq!(session.answer(&format!("SET winnow.stock_query_ids = '{list}'")).code(), "22023", "{list}");
    }
}

#[test]
fn another_users_statement_shows_only_its_counts() {
    let (_server, mut session) = start("");
    session.run("CREATE ROLE reader; CREATE ROLE watcher IN ROLE pg_read_all_stats; GRANT SELECT ON a, b TO reader");
    session.run(NOT_IN).run("SET ROLE reader").run(NOT_IN);
    let shown = "SELECT userid::regrole, num_nulls(queryid, nodes, rewrites), calls FROM winnow.statements ORDER BY 1";
    assert_eq!(session.rows(shown), ["postgres|3|1", "reader|0|1"]);
    assert_eq!(session.run("SET ROLE watcher").rows(shown), ["postgres|0|1", "reader|0|1"]);
}

#[test]
fn the_table_is_bounded_and_keeps_what_is_in_use() {
    let (_server, mut session) = start("shared_preload_libraries = ''\nsession_preload_libraries = pg_winnow");
    session.run("CREATE TABLE few AS SELECT 1 AS k; SET winnow.mode = force");
    let busy = "TABLE few EXCEPT TABLE few";
    for columns in 1..=500 {
        session.run(&format!("SELECT {} FROM few GROUP BY k; {busy}", vec!["k"; columns].join(", ")));
    }
    assert_eq!(entry(&mut session, busy, "calls"), "500");
    assert_eq!(session.value("SELECT count(*) FROM winnow.statements"), "128");
}
