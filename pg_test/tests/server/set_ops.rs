use crate::{name, server, with_tables};

#[test]
fn copies_are_counted_and_nulls_are_equal() {
    let server = server("");
    let mut session = server.connect();
    session.run(
        "CREATE TABLE l AS SELECT unnest(ARRAY[1, 1, 1, 2, NULL, NULL]) AS x; CREATE TABLE r AS SELECT unnest(ARRAY[1, 1, 3, NULL]) AS x;
         SET winnow.mode = force",
    );
    for (operator, node, expected) in [
        ("INTERSECT", "WinnowIntersect", "1 NULL"),
        ("INTERSECT ALL", "WinnowIntersect", "1 1 NULL"),
        ("EXCEPT", "WinnowExcept", "2"),
        ("EXCEPT ALL", "WinnowExcept", "1 2 NULL"),
    ] {
        let query = format!("TABLE l {operator} TABLE r ORDER BY 1");
        assert_eq!(session.rows(&query).join(" "), expected);
        session.check(node, &query);
        session.check(node, &format!("SELECT FROM l {operator} SELECT FROM r"));
    }
}

#[test]
fn a_chain_is_one_node_in_every_setting() {
    let (_server, mut session) = with_tables();
    for (operator, node) in [("INTERSECT", "WinnowIntersect"), ("EXCEPT", "WinnowExcept")] {
        for all in ["", "ALL"] {
            let inputs =
                ["SELECT t, j FROM a", "SELECT t, j FROM b", "SELECT 'w' || g, 2 FROM generate_series(1, 9000) g"];
            let query = inputs.join(&format!(" {operator} {all} "));
            session.in_every_setting(|session, is_parallel, _| {
                assert_eq!(session.check(node, &query).names(), [name(node, is_parallel)])
            });
        }
    }
}

#[test]
fn dense_integers_are_counted_in_an_array() {
    let (_server, mut session) = with_tables();
    // Each participant has its own array, so the keys must be dense enough for a quarter of the rows.
    let rows = ["id / 4", "j, id / 90", "id % 2 = 0, (-id / 9)::oid", "date '1999-12-01' + id / 99, (j - 5)::int2"];
    for (operator, node) in [("INTERSECT", "WinnowIntersect"), ("EXCEPT", "WinnowExcept")] {
        for (row, all) in rows.into_iter().flat_map(|row| [(row, ""), (row, "ALL")]) {
            let query = format!("SELECT {row} FROM a {operator} {all} SELECT {row} FROM b WHERE id % 7 > 0");
            session.in_every_setting(|session, _, is_short| {
                let plan = session.check(node, &query);
                assert!(is_short || plan.node(node)["Key Shape"] == "array", "{query}");
            });
        }
    }
}

#[test]
fn whole_rows_of_mixed_types_need_no_function_calls() {
    let (_server, mut session) = with_tables();
    let row = "SELECT id, k, j, t, u, n, j > 4, timestamp '2020-01-01' + v FROM a";
    session.in_every_setting(|session, _, _| {
        let plan = session.check("WinnowExcept", &format!("{row} EXCEPT {row} WHERE id % 100 > 0"));
        assert_eq!(plan.node("WinnowExcept")["Key Shape"], "byte string");
    });
}

#[test]
fn equal_values_come_from_the_left_and_other_rows_from_the_smallest_input() {
    let (_server, mut session) = with_tables();
    let query = "SELECT round(n, 2) FROM a WHERE n = 1 OR id > 9 INTERSECT SELECT 1.0000";
    assert_eq!(session.run("SET winnow.mode = force").value(query), "1.00");
    let plan = session.check("WinnowIntersect", "SELECT id FROM a INTERSECT SELECT id FROM b INTERSECT SELECT 5");
    assert_eq!(plan.count("WinnowIntersect", "Hashed Input"), 3);
    assert_eq!(plan.node("WinnowIntersect")["Stopped Early"], true);
}

#[test]
fn the_left_input_is_not_read_if_a_smaller_one_is_empty() {
    let (_server, mut session) = with_tables();
    session.run("CREATE TABLE few AS SELECT n FROM b WHERE id <= 50; ANALYZE few");
    session.in_every_setting(|session, is_parallel, _| {
        let node = name("WinnowIntersect", is_parallel);
        for operator in ["INTERSECT", "INTERSECT ALL"] {
            for between in [String::new(), format!("SELECT n FROM b {operator}")] {
                let query = |filter: &str| {
                    format!("SELECT count(*), sum(n)::float8 FROM (SELECT n FROM a {operator} {between} SELECT n FROM few WHERE {filter}) s")
                };
                let (empty, full) = (session.check(&node, &query("n < 0")), session.check(&node, &query("n > 0")));
                assert_eq!([empty.count(&node, "Build Rows"), full.count(&node, "Build Rows")], [0, 20000]);
            }
        }
    });
}

#[test]
fn nested_operations_casts_and_rescans_follow_stock() {
    let (_server, mut session) = with_tables();
    session.in_every_setting(|session, _, _| {
        for query in [
            "SELECT id FROM a EXCEPT (SELECT k FROM b UNION ALL SELECT j FROM a)",
            "(SELECT id FROM a EXCEPT SELECT id FROM b) UNION SELECT 0.5",
            "SELECT id FROM a EXCEPT (SELECT id FROM a EXCEPT SELECT id FROM b)",
            "SELECT g, (SELECT count(*) FROM (SELECT id FROM a WHERE j = g EXCEPT SELECT id FROM b) s) FROM generate_series(1, 4) g",
            "INSERT INTO a (id) SELECT id * 2 FROM b EXCEPT SELECT id FROM a RETURNING id",
        ] {
            session.check("WinnowExcept", query);
        }
    });
}

#[test]
fn a_numeric_comes_out_as_it_went_in() {
    let server = server("");
    let mut session = server.connect();
    session.run(
        "CREATE TABLE t AS SELECT n::numeric(400, 2) AS a, n::numeric(400, 0) AS b, n::numeric(400, -3) AS c, n::numeric(700, 300) AS d, n
         FROM unnest('{0, 1, -1.5, 0.01, 10000, -12345678.905, 1e255, -1e256, 1e-256, 1e-260, NaN, NULL}'::numeric[]) n",
    );
    let outputs = "a, b, c, d, numeric_send(a), numeric_send(d), pg_column_size(ROW(a, b, c, d))";
    session.check("WinnowExcept", &format!("SELECT {outputs} FROM (TABLE t EXCEPT SELECT * FROM t WHERE n = 1) s"));
    // A declared scale is not always kept.
    for inputs in [
        "(SELECT a FROM t UNION ALL SELECT d + 7 FROM t WHERE abs(n) < 9)",
        "(SELECT a FROM t EXCEPT SELECT 7)",
        "SELECT x FROM unnest(ARRAY[ROW(1.5), ROW(2.0)]) AS u(x numeric(10, 2))",
    ] {
        session.check("WinnowExcept", &format!("{inputs} EXCEPT ALL SELECT d FROM t WHERE n = 7"));
    }
    session.run(
        "CREATE TABLE many AS SELECT round(i, i % 5) AS n, round(-i, i % 70) AS m FROM generate_series(1, 20000) i",
    );
    session.in_every_setting(|session, _, _| {
        session.check("WinnowExcept", "TABLE many EXCEPT SELECT * FROM many WHERE n % 3 = 0 EXCEPT SELECT 1, -1");
        let generic = "SELECT 0.0, ARRAY[round(m % 7, (n % 3)::int)] FROM many EXCEPT SELECT 0, '{0}'";
        session.check("WinnowExcept", &format!("SELECT n FROM ({generic}) s(n, m)"));
        session
            .check("WinnowIntersect", "TABLE many INTERSECT TABLE many INTERSECT SELECT * FROM many WHERE n % 3 = 0");
    });
}

#[test]
fn a_with_query_that_only_scans_is_read_from_its_table() {
    let (_server, mut session) = with_tables();
    session.run(winnow_test::PARALLEL);
    for (cte, filter, is_inlined) in [
        ("(SELECT id, j, t FROM a WHERE j > 0)", "j = 2", true),
        ("MATERIALIZED (SELECT id, j, t FROM a)", "j = 2", false),
        ("(SELECT id, j, t FROM a LIMIT 30000)", "j = 2", false),
        ("(SELECT id, j, t FROM a WHERE abs(j + j + j) > 0)", "9 / j = 2", false),
    ] {
        let query =
            format!("WITH w AS {cte} SELECT sum(id * 2.0) FROM (TABLE w EXCEPT SELECT * FROM w WHERE {filter}) s");
        let plan = session.check("WinnowExcept", &query);
        assert_eq!(plan.names() == [name("WinnowExcept", true)], is_inlined, "{query}");
    }
}

#[test]
fn a_nested_input_may_have_more_columns_than_the_others() {
    let (_server, mut session) = with_tables();
    // These intervals are equal but not identical, so the node must compare two rows of its own table.
    let (plain, nested) =
        ("SELECT v FROM (SELECT v FROM a UNION ALL SELECT v FROM b) s", "(SELECT v FROM a INTERSECT SELECT v FROM b)");
    for (left, right) in [(plain, nested), (&format!("({plain} EXCEPT ALL SELECT '1 day')"), plain)] {
        session.check("WinnowIntersect", &format!("SELECT count(*) FROM ({left} INTERSECT ALL {right}) s"));
    }
}

#[test]
fn floats_that_are_equal_have_one_key() {
    let server = crate::server("");
    let mut session = server.connect();
    session.run(
        "CREATE TABLE l (x float8); INSERT INTO l VALUES ('-0'), ('NaN'), (1); CREATE TABLE r AS SELECT -x AS x FROM l",
    );
    let query = "TABLE l EXCEPT TABLE r";
    session.check("WinnowExcept", query);
    assert_eq!(session.run("SET winnow.mode = force").rows(query), ["1"]);
}

#[test]
fn inputs_with_no_statistics_get_our_node_and_so_can_spill() {
    let (_server, mut session) = with_tables();
    let rows = |table: &str| format!("SELECT t FROM rows_of_{table}()");
    let query = format!("({}) INTERSECT ({})", rows("a"), rows("b"));
    for table in ["a", "b"] {
        session.run(&format!(
            "CREATE FUNCTION rows_of_{table}() RETURNS TABLE (t text) LANGUAGE sql ROWS 20000 AS 'SELECT t FROM {table}'"
        ));
    }
    session.run("SET work_mem = '64kB'");
    assert_eq!(session.explain("off", "COSTS", &query).nodes()[0]["Strategy"], "Hashed");
    assert!(session.explain("auto", "ANALYZE", &query).count("WinnowIntersect", "Disk Used") > 0);
    assert_eq!(session.answer_in("auto", &query), session.answer_in("off", &query));
}
