//! Lookups that ask an index first.

use winnow_test::{SERIAL, Server, Session};

use crate::server;

const NODE: &str = "WinnowLookup";

fn with_tables() -> (Server, Session) {
    let server = server("");
    let mut session = server.connect();
    session.run(SERIAL).run(
        "SET winnow.enable_not_in = off; SET winnow.enable_semi_join = off;
         CREATE TABLE t AS SELECT nullif(g, 0) AS i, g::int8 * 37 % 101 AS l, 'w' || g AS w FROM generate_series(-150, 150) g;
         CREATE TABLE s AS SELECT nullif(g / 2 - 200, 77) AS i, g AS id, 'w' || g - 90 AS w, g % 7 AS j FROM generate_series(1, 40000) g",
    );
    (server, session)
}

#[test]
fn probes_follow_three_valued_logic_with_any_index_and_scan() {
    let (_server, mut session) = with_tables();
    for indexes in ["(i)", "(i DESC, j)", "(i) INCLUDE (id, j); CREATE INDEX other ON s (j)", "(i, (id + 1))"] {
        session.run(&format!("DROP INDEX IF EXISTS own, other; CREATE INDEX own ON s {indexes}")).run("VACUUM ANALYZE");
        for subquery in
            ["i FROM s", "i FROM s WHERE j = 3", "DISTINCT i FROM s WHERE id > 900", "i FROM s WHERE id < 0"]
        {
            // A hashed IN in a filter is left to stock if its left side could fail.
            for (left, safe) in [("i", "i"), ("l", "l"), ("i + 1", "i | 1")] {
                for query in [
                    format!("SELECT *, {left} IN (SELECT {subquery}) FROM t"),
                    format!("SELECT * FROM t WHERE l = 5 OR {safe} IN (SELECT {subquery})"),
                    format!("SELECT * FROM t WHERE l > 5 AND (l = 9 OR {left} <> ALL (SELECT {subquery}))"),
                ] {
                    let plan = session.check(NODE, &query);
                    assert!(plan.count(NODE, "Index Probes") > 0 || subquery.contains("id < 0"), "{query}");
                }
            }
        }
    }
}

#[test]
fn the_table_is_built_once_the_probes_have_paid_for_it() {
    let (_server, mut session) = with_tables();
    session.run("CREATE INDEX ON s (w); CREATE INDEX ON s (j); CREATE INDEX ON s (id); ANALYZE");
    // Stock would hash this subquery, so the probes get only a share of its cost.
    let hashed = session.check(NODE, "SELECT count(*) FROM s x WHERE (w IN (SELECT w FROM s)) IS NULL");
    assert!((50..500).contains(&hashed.count(NODE, "Index Probes")));
    session.run("SET work_mem = '64kB'; SET hash_mem_multiplier = 1");
    let mut run = |outer: &str, test: &str| {
        let plan = session.check(NODE, &format!("SELECT count(*) FROM {outer} x WHERE ({test}) IS NULL"));
        [plan.count(NODE, "Index Probes"), plan.count(NODE, "Builds")]
    };
    assert_eq!(run("t", "w IN (SELECT w FROM s)"), [301, 0]);
    assert!(matches!(run("s", "w IN (SELECT w FROM s)"), [500..5000, 1]));
    // Each of these probes reads a seventh of the table.
    assert!(matches!(run("(SELECT id % 7 AS j FROM s OFFSET 0)", "j IN (SELECT j FROM s WHERE w = '')"), [1..9, 1]));
    // Ascending integers are fetched in windows.
    assert!(matches!(run("t", "i IN (SELECT id FROM s WHERE j > 2)"), [1..20, 0 | 1]));
    let query = "SELECT w IN (SELECT w FROM s) FROM t";
    for (setting, probes) in [("first_scan", 0), ("third_scan", 2)] {
        assert_eq!(
            session.run(&format!("SET winnow.lookup_build = {setting}")).check(NODE, query).count(NODE, "Index Probes"),
            probes
        );
    }
}

#[test]
fn an_index_that_could_give_another_answer_is_not_asked() {
    let (_server, mut session) = with_tables();
    session.run("CREATE INDEX ON s (id) WHERE j = 1; CREATE INDEX ON s (w); CREATE INDEX ON s (i); CREATE INDEX ON s (j) WHERE id > 39990; ANALYZE");
    for test in [
        "i IN (SELECT id FROM s)",
        r#"w COLLATE "POSIX" IN (SELECT w FROM s)"#,
        "i IN (SELECT i FROM s WHERE id > 39990 AND j > 0)",
        "i IN (SELECT DISTINCT ON (j) i FROM s ORDER BY j, id)",
        "i IN (SELECT i FROM s LIMIT 500)",
        "i IN (SELECT i FROM s GROUP BY i HAVING count(*) > 2)",
        "i <> ALL (SELECT i FROM s WHERE 100 / id < 50)",
    ] {
        assert_eq!(session.check(NODE, &format!("SELECT {test} FROM t")).count(NODE, "Index Probes"), 0, "{test}");
    }
}

#[test]
fn probes_obey_policies_and_the_subquerys_parameters() {
    let (_server, mut session) = with_tables();
    session.run(
        "CREATE INDEX ON s (i); ANALYZE; CREATE ROLE reader; GRANT SELECT ON t, s TO reader;
         ALTER TABLE s ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON s USING (j < 3); SET ROLE reader",
    );
    assert!(session.check(NODE, "SELECT i IN (SELECT i FROM s) FROM t").count(NODE, "Index Probes") > 0);
    let query = "SELECT g, ARRAY(SELECT i IN (SELECT i FROM s WHERE j = g) FROM t) FROM generate_series(0, 3) g";
    assert!(session.check(NODE, query).count(NODE, "Index Probes") > 0);
}

#[test]
fn a_probe_that_costs_as_much_as_the_table_is_given_up() {
    let (_server, mut session) = with_tables();
    session
        .run("UPDATE s SET i = CASE WHEN id > 900 THEN nullif(id % 2, 0) ELSE id END; CREATE INDEX ON s (i); ANALYZE");
    for left in ["-1", "1"] {
        let query = format!("SELECT {left} + i * 0 IN (SELECT i FROM s WHERE id BETWEEN 2 AND 900) FROM t WHERE i = 3");
        let plan = session.check(NODE, &query);
        assert_eq!([plan.count(NODE, "Index Probes"), plan.count(NODE, "Builds")], [1, 1]);
        let mut probes = plan.nodes().into_iter().filter(|node| node["Index Name"].is_string());
        assert!(probes.all(|probe| probe["Actual Rows"].as_f64() < Some(19000.0)), "{:#}", plan.0);
    }
}

#[test]
fn a_null_does_not_keep_a_volatile_filter_from_running() {
    let (_server, mut session) = with_tables();
    session.run("CREATE INDEX ON s (i); ANALYZE; CREATE SEQUENCE q; SET work_mem = '64kB'; SET winnow.mode = force");
    session.run("SELECT FROM t WHERE nextval('q') > 0 AND i NOT IN (SELECT i FROM s)");
    assert_eq!(session.value("SELECT currval('q')"), "301");
}
