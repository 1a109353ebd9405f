//! Each hint of `winnow.explain` that says what to do, followed.

use winnow_test::{Server, Session};

use crate::with_tables;

fn start() -> (Server, Session) {
    let (server, mut session) = with_tables();
    session.run(
        "CREATE TABLE tiny AS SELECT id, k FROM a WHERE id < 9; CREATE TABLE cash AS SELECT id::money AS m, id::float8 AS f FROM a;
         CREATE TABLE paid AS SELECT (2 * id)::money AS m FROM b; CREATE TYPE pair AS (f1 int, f2 int);
         CREATE FUNCTION wanted(int) RETURNS bool LANGUAGE plpgsql AS 'BEGIN RETURN $1 > 0; END'; ANALYZE",
    );
    (server, session)
}

/// The query must get a hint with these words. After the step, the other query must get the node, and not that hint.
fn follow(session: &mut Session, words: &str, query: &str, (step, followed): (&str, &str), node: &str) {
    let findings = |session: &mut Session, query: &str| {
        session.value(&format!("SELECT coalesce(node, reason || ' ' || hint) FROM winnow.explain($q${query}$q$)"))
    };
    let before = findings(session.run("BEGIN"), query);
    assert!(before.contains(words), "{query} gave {before}");
    let after = findings(session.run(step), if followed.is_empty() { query } else { followed });
    assert!(after.contains(node) && !after.contains(words), "after '{words}': {after}");
    session.run("ROLLBACK");
}

#[test]
fn hints_for_subqueries_and_joins_work() {
    let (_server, mut session) = start();
    let (wide, forced) = (["k"; 65].join(", "), ("SET LOCAL winnow.mode = force", ""));
    let deep = (0..40).fold("SELECT k FROM b".to_owned(), |inner, _| format!("SELECT k FROM ({inner}) s"));
    let cast = "SELECT FROM cash WHERE m::numeric <> ALL (SELECT m::numeric FROM paid)";
    follow(&mut session, "casting the values", "SELECT FROM cash WHERE m NOT IN (TABLE paid)", ("", cast), "Winnow");
    session.run("SET winnow.enable_lookup = off");
    for (words, query, way, node) in [
        ("SET winnow.mode = force", "SELECT FROM tiny x WHERE k IN (SELECT k FROM tiny y)", forced, "WinnowDedupSemi"),
        ("SET winnow.mode = force", "SELECT FROM tiny x JOIN tiny y USING (k)", forced, "WinnowHashJoin"),
        (
            "Declare the function STABLE",
            "SELECT FROM a JOIN b USING (k) WHERE wanted(b.id)",
            ("ALTER FUNCTION wanted STABLE", ""),
            "WinnowHashJoin",
        ),
        (
            "move it to an outer query",
            "SELECT FROM a JOIN b USING (k) WHERE a.id > random()",
            ("", "SELECT FROM (SELECT a.id FROM a JOIN b USING (k) OFFSET 0) s WHERE id > random()"),
            "WinnowHashJoin",
        ),
        (
            "as one ROW value",
            &format!("SELECT {wide} FROM a EXCEPT SELECT {wide} FROM b"),
            ("", &format!("SELECT (id, j)::pair, {0} FROM a EXCEPT SELECT (id, j)::pair, {0} FROM b", &wide[6..])),
            "WinnowExcept",
        ),
        (
            "Store the inner part's rows",
            &format!("SELECT FROM tiny WHERE id = 1 OR k IN ({deep})"),
            (&format!("CREATE TABLE part AS {deep}; ANALYZE part"), "SELECT FROM a WHERE id = 1 OR k IN (TABLE part)"),
            "WinnowMark",
        ),
        (
            "Cast the record",
            "SELECT (r).f1 FROM (SELECT (id, j) AS r, k FROM a OFFSET 0) s JOIN b USING (k)",
            ("", "SELECT (r).f1 FROM (SELECT (id, j)::pair AS r, k FROM a OFFSET 0) s JOIN b USING (k)"),
            "WinnowHashJoin",
        ),
        (
            "as a join condition",
            "SELECT FROM a, LATERAL (SELECT k FROM b WHERE b.id = a.id OFFSET 0) s WHERE s.k = a.k",
            ("", "SELECT FROM a, (SELECT id, k FROM b OFFSET 0) s WHERE s.k = a.k AND s.id = a.id"),
            "WinnowHashJoin",
        ),
        (
            "Store its results in a table",
            "SELECT FROM a WHERE j = 1 OR 99999 / id IN (SELECT id FROM b)",
            (
                "CREATE TABLE computed AS SELECT j, 99999 / id AS x FROM a; ANALYZE computed",
                "SELECT FROM computed WHERE j = 1 OR x IN (SELECT id FROM b)",
            ),
            "WinnowMark",
        ),
        (
            "write IS TRUE after it",
            "SELECT k IN (SELECT k FROM b LIMIT 15000) FROM a",
            ("", "SELECT (k IN (SELECT k FROM b LIMIT 15000)) IS TRUE FROM a"),
            "WinnowMark",
        ),
        (
            "Move the test out",
            "DELETE FROM a WHERE id IN (SELECT id FROM b WHERE b.j = a.j AND a.k NOT IN (SELECT k FROM b x))",
            (
                "SET LOCAL work_mem = '64kB'",
                "DELETE FROM a WHERE id IN (SELECT id FROM b WHERE b.j = a.j) AND a.k NOT IN (SELECT k FROM b x)",
            ),
            "WinnowNotIn",
        ),
    ] {
        follow(&mut session, words, query, way, node);
    }

    // A Hash Join would be replaced in the finished plan.
    session.run("SET enable_hashjoin = off");
    if session.value("SELECT current_setting('server_version_num')::int < 170000") == "t" {
        let outer = "SELECT FROM (SELECT FROM a JOIN b USING (k) OFFSET 0) s WHERE now() > '2000-01-01'";
        follow(
            &mut session,
            "above OFFSET 0",
            "SELECT FROM a JOIN b USING (k) WHERE now() > '2000-01-01'",
            ("", outer),
            "WinnowHashJoin",
        );
    } else {
        session.run(
            "CREATE VIEW shown AS TABLE a; CREATE FUNCTION skip() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
             CREATE TRIGGER skip INSTEAD OF INSERT ON shown FOR EACH ROW EXECUTE FUNCTION skip()",
        );
        let merge = |table: &str| {
            format!("MERGE INTO {table} t USING b ON t.k = b.k WHEN NOT MATCHED THEN INSERT VALUES (b.id)")
        };
        follow(&mut session, "Merge into the view's table", &merge("shown"), ("", &merge("a")), "WinnowHashJoin");
    }
}

#[test]
fn hints_for_groupings_work() {
    let (_server, mut session) = start();
    let counts =
        |columns: &[&str]| format!("SELECT count(DISTINCT {}) FROM a GROUP BY j", columns.join("), count(DISTINCT "));
    for (words, query, followed, node) in [
        ("in several queries", &*counts(&["id", "k", "t", "u", "n"]), &*counts(&["id", "k", "t"]), "WinnowAggregate"),
        (
            "Group by its cast to text",
            "SELECT count(*) FROM cash GROUP BY m",
            "SELECT count(*) FROM cash GROUP BY m::text",
            "WinnowAggregate",
        ),
        (
            "in its own ORDER BY",
            "SELECT DISTINCT ON (j) id FROM (SELECT * FROM a ORDER BY j, k) s",
            "SELECT DISTINCT ON (j) id FROM a ORDER BY j, k",
            "WinnowDistinct",
        ),
        (
            "Put the window function in a subquery",
            "SELECT DISTINCT j, count(*) OVER (PARTITION BY t) FROM a",
            "SELECT DISTINCT * FROM (SELECT j, count(*) OVER (PARTITION BY t) FROM a) s",
            "WinnowDistinct",
        ),
    ] {
        follow(&mut session, words, query, ("", followed), node);
    }
    let hint =
        session.value("SELECT hint FROM winnow.explain('SELECT j, count(*) FROM a GROUP BY ROLLUP (j, current_date)')");
    assert!(hint.contains("apply ROLLUP or CUBE to its result"));
    session.check(
        "WinnowAggregate",
        "SELECT j, sum(n) FROM (SELECT j, count(*) AS n FROM a GROUP BY j) s GROUP BY ROLLUP (j, current_date)",
    );
}

#[test]
fn hints_for_indexes_statistics_and_settings_work() {
    let (_server, mut session) = start();
    session.run("CREATE INDEX ON a (id); CREATE INDEX ON a (k)");
    let small = "k IN (SELECT k FROM tiny) LIMIT 99";
    let or = format!("SELECT FROM a WHERE t = 'w1' OR {small}");
    follow(&mut session, "must test the first column of a B-tree", &or, ("CREATE INDEX ON a (t)", ""), "WinnowKeyScan");
    let arms = Vec::from_iter((0..20).map(|id| format!("id = {id}"))).join(" OR ");
    let list = format!("SELECT FROM a WHERE id IN ({}) OR {small}", arms.replace("id = ", "").replace(" OR", ","));
    follow(
        &mut session,
        "as an IN list",
        &format!("SELECT FROM a WHERE {arms} OR {small}"),
        ("", &list),
        "WinnowKeyScan",
    );

    session.run("CREATE INDEX ON b (j); UPDATE b SET j = 99");
    follow(
        &mut session,
        "run ANALYZE",
        "SELECT t FROM b WHERE j = 99 GROUP BY t",
        ("ANALYZE b", ""),
        "WinnowAggregate",
    );

    let query = "SELECT FROM a WHERE k NOT IN (SELECT k FROM b)";
    for switch in ["mode", "enable_not_in"] {
        let hint = session
            .run(&format!("SET winnow.{switch} = off"))
            .value(&format!("SELECT hint FROM winnow.explain('{query}')"));
        follow(&mut session, &hint, query, (&hint, ""), "WinnowNotIn");
        session.run("RESET ALL");
    }
    let id = crate::statements::id_of(session.run("SET compute_query_id = on"), query);
    session.run(&format!("SET winnow.stock_query_ids = '{id}'"));
    follow(&mut session, "Take its query id out", query, ("RESET winnow.stock_query_ids", ""), "WinnowNotIn");
}
