//! Beside pg_qualstats and pgaudit, where Debian has them for the server's version.

use winnow_test::{PARALLEL, SERIAL};

use crate::{TABLES, server};

#[test]
fn pg_qualstats_sees_the_conditions_of_scans_below_our_nodes() {
    let server = server(
        "shared_preload_libraries = 'pg_qualstats, pg_winnow'\npg_qualstats.sample_rate = 1\ncompute_query_id = on",
    );
    let mut session = server.connect();
    session.run(TABLES).run("CREATE EXTENSION pg_qualstats");
    for (node, query) in [
        ("WinnowNotIn", "SELECT count(*) FROM a WHERE j > 2 AND k NOT IN (SELECT k FROM b WHERE id < 900)"),
        ("WinnowExcept", "SELECT t FROM a WHERE j > 2 EXCEPT SELECT t FROM b WHERE id < 900"),
        ("WinnowHashJoin", "SELECT count(*) FROM a JOIN b USING (k) WHERE a.j > 2 AND b.id < 900"),
    ] {
        for workers in [SERIAL, PARALLEL] {
            session.run(workers).check(node, query);
            let seen = ["off", "force"].map(|mode| {
                session.run("SELECT pg_qualstats_reset()").answer_in(mode, query);
                session.rows("SELECT DISTINCT lrelid::regclass, lattnum, constvalue FROM pg_qualstats() WHERE constvalue IS NOT NULL ORDER BY 1")
            });
            assert!(seen[0].len() == 2 && seen[0] == seen[1], "{query}: {seen:?}");
        }
    }
}

#[test]
fn pgaudit_logs_each_table_as_often_as_on_stock() {
    let server = server("shared_preload_libraries = 'pgaudit, pg_winnow'");
    let mut session = server.connect();
    session.run(TABLES).run("CREATE EXTENSION pgaudit; SET pgaudit.log = 'read, write'; SET pgaudit.log_relation = on");
    // This version of pgaudit logs again in each parallel worker, on stock too.
    session.run(SERIAL);
    for query in [
        "SELECT k IN (SELECT k FROM b) FROM a",
        "SELECT FROM a WHERE id < 99 AND EXISTS (SELECT FROM b WHERE b.k = a.k OR b.t = a.t)",
        "SELECT DISTINCT a.j FROM a JOIN b USING (k)",
        "DELETE FROM a USING b WHERE b.k = a.k",
        "WITH w AS (SELECT k, j FROM a) SELECT k FROM w WHERE j = 1 EXCEPT SELECT k FROM w WHERE j = 2",
    ] {
        assert!(!session.explain("force", "COSTS", query).names().is_empty(), "{query}");
        let [stock, ours] = ["off", "force"].map(|mode| {
            let before = server.log().len();
            assert_eq!(session.answer_in(mode, query).code(), "00000");
            let log = server.log();
            let audits = log[before..].lines().filter_map(|line| line.split_once("AUDIT: SESSION,"));
            let mut entries =
                Vec::from_iter(audits.map(|(_, fields)| fields.split(',').skip(2).take(4).collect::<String>()));
            entries.sort();
            entries
        });
        assert!(!stock.is_empty() && stock == ours, "{query}\n{stock:?}\n{ours:?}");
    }
}
