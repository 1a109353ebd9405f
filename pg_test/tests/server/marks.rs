use crate::{name, server, with_tables};

#[test]
fn a_mark_is_true_false_or_null() {
    let server = server("");
    let mut session = server.connect();
    session.run("CREATE TABLE t (x int); INSERT INTO t VALUES (1), (2), (NULL); CREATE TABLE s (y int); SET winnow.mode = force");
    let query = "SELECT x IN (SELECT y FROM s), x NOT IN (SELECT y FROM s) FROM t ORDER BY x";
    for (values, expected) in [
        ("", ["f|t", "f|t", "f|t"]),
        ("1, 1", ["t|f", "f|t", "NULL|NULL"]),
        ("1, NULL", ["t|f", "NULL|NULL", "NULL|NULL"]),
    ] {
        session.run(&format!("TRUNCATE s; INSERT INTO s SELECT unnest(ARRAY[{values}]::int[])"));
        for (direction, hashed) in [("forward", 2), ("reverse", 1)] {
            assert_eq!(session.run(&format!("SET winnow.semi_direction = {direction}")).rows(query), expected);
            assert_eq!(session.check("WinnowMark", query).count("WinnowMark", "Hashed Input"), hashed);
        }
    }
}

#[test]
fn subqueries_are_served_wherever_they_stand() {
    let (_server, mut session) = with_tables();
    session.run("DELETE FROM a WHERE id > 120");
    for query in [
        "SELECT id FROM a WHERE j = 1 OR k IN (SELECT k FROM b) OR t NOT IN (SELECT t FROM b WHERE t LIKE 'w1%')",
        "SELECT id FROM a WHERE j = 1 OR EXISTS (SELECT 1 FROM b WHERE b.u = a.u AND upper(t) LIKE upper('%1%') LIMIT 1)",
        "SELECT id FROM a WHERE NOT (k IN (SELECT k FROM b) AND k IS NOT NULL)",
        "SELECT id FROM a WHERE j = 1 OR NOT EXISTS (SELECT FROM b WHERE b.t = a.t AND b.id > a.id)",
        "SELECT id, CASE WHEN (k, j) IN (SELECT k, j FROM b) THEN 1 END, j IN (SELECT j FROM b WHERE b.u = a.u) FROM a",
        "SELECT count(*) FILTER (WHERE id::text IN (SELECT id::text FROM b)) FROM a",
        "SELECT a.id, c.id FROM a LEFT JOIN b c ON c.id = a.id AND a.k NOT IN (SELECT k FROM b)",
    ] {
        session.in_every_setting(|session, is_parallel, _| {
            for direction in ["forward", "reverse"] {
                session.run(&format!("SET winnow.semi_direction = {direction}"));
                session.check(&name("WinnowMark", is_parallel), query);
            }
        });
    }
    session.check(
        "WinnowMark",
        "UPDATE a SET j = (u IN (SELECT u FROM b))::int WHERE j = 1 OR k IN (SELECT k FROM b) RETURNING id, j",
    );
}

#[test]
fn a_guarded_test_that_could_fail_is_left_to_stock() {
    let (_server, mut session) = with_tables();
    for query in [
        "SELECT CASE WHEN j <> 0 THEN 10 / j IN (SELECT j FROM b) END FROM a",
        "SELECT id > 0 OR j IN (SELECT 1 / j FROM b) FROM a",
        "SELECT count(*) FROM a WHERE id > 0 OR EXISTS (SELECT FROM b WHERE b.id = a.id AND b.t::int > 0)",
    ] {
        let stock = session.answer_in("off", query);
        assert!(stock.code() == "00000" && session.answer_in("force", query) == stock, "{query}");
    }
}

#[test]
fn few_outer_rows_are_hashed_in_one_process_unless_the_subquery_would_be_read_again() {
    let server = server("");
    let mut session = server.connect();
    session.run("CREATE TABLE many AS SELECT md5(i::text) AS t FROM generate_series(1, 400000) i; CREATE TABLE few AS TABLE many LIMIT 10; ANALYZE");
    let query = "SELECT count(*) FROM few WHERE t = '' OR t IN (SELECT t FROM many)";
    let plan = session.explain("auto", "ANALYZE", query);
    assert_eq!(plan.names(), ["WinnowMark"]);
    assert!(plan.count("WinnowMark", "Hashed Input") == 1 && plan.count("WinnowMark", "Probe Rows") < 1000);

    let query = "SELECT (SELECT count(*) FROM few WHERE t > x.t AND (t = '' OR t IN (SELECT t FROM many))) FROM few x";
    assert!(session.run("SET work_mem = '64MB'").explain("auto", "COSTS", query).joins().is_empty());
}

#[test]
fn a_foreign_table_is_read_once() {
    let (_server, mut session) = with_tables();
    session.run(
        "CREATE EXTENSION file_fdw; CREATE SERVER files FOREIGN DATA WRAPPER file_fdw;
         CREATE TABLE parent (id int) PARTITION BY LIST (id);
         CREATE FOREIGN TABLE f PARTITION OF parent DEFAULT SERVER files OPTIONS (program 'printf x >> runs; seq 3000');
         CREATE INDEX ON parent (id); COPY (SELECT) TO PROGRAM 'cat > runs'; SET work_mem = '64kB'; SET hash_mem_multiplier = 1; SET winnow.mode = force",
    );
    // Each worker would start the program, as in stock.
    session.run(winnow_test::SERIAL);
    for (query, has_node) in [
        ("SELECT id FROM parent WHERE id = 0 OR id IN (SELECT id FROM b WHERE id > 5) LIMIT 10", true),
        ("SELECT id FROM a WHERE id = 0 OR id IN (SELECT id FROM parent) LIMIT 10", true),
        ("SELECT id FROM a WHERE id NOT IN (SELECT id FROM parent)", true),
        ("SELECT id IN (SELECT id FROM parent) FROM a WHERE id < 9", false),
    ] {
        let runs = "SELECT length(pg_read_file('runs'))";
        let before: u32 = session.value(runs).parse().expect("a length");
        assert_eq!(!session.explain("force", "ANALYZE", query).joins().is_empty(), has_node, "{query}");
        assert_eq!(session.value(runs), (before + 1).to_string(), "{query}");
    }
}

#[test]
fn lists_of_varchars_and_sums_of_literals_cannot_fail() {
    let (_server, mut session) = with_tables();
    session.run("ALTER TABLE a ALTER t TYPE varchar(20); ANALYZE a");
    session.check("WinnowMark", "SELECT id FROM a WHERE t IN ('w1', 'w2') OR k IN (SELECT k FROM b WHERE j < 1 + 3)");
    // Stock's planner drops this subquery unseen.
    let dropped = "SELECT count(*) FROM a WHERE true OR k IN (SELECT k FROM b WHERE j < 2147483647 + 3)";
    assert_eq!(session.run("SET winnow.mode = force").value(dropped), "20000");
}
