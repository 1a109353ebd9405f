use crate::{name, server, with_tables};

#[test]
fn nulls_follow_three_valued_logic_in_both_directions() {
    let server = server("");
    let mut session = server.connect();
    session.run("CREATE TABLE t (x int); INSERT INTO t VALUES (1), (2), (NULL); CREATE TABLE s (y int)");
    let cases: [(&str, &[&str]); 4] = [("", &["1", "2", "NULL"]), ("1", &["2"]), ("1, NULL", &[]), ("NULL", &[])];
    for (values, expected) in cases {
        session.run(&format!("TRUNCATE s; INSERT INTO s SELECT unnest(ARRAY[{values}]::int[])"));
        for direction in ["forward", "reverse"] {
            session.run(&format!("SET winnow.mode = force; SET winnow.semi_direction = {direction}"));
            session.in_every_setting(|session, _, _| {
                let query = "SELECT x FROM t WHERE x NOT IN (SELECT y FROM s) ORDER BY x";
                assert_eq!(session.rows(query), expected, "{values}, {direction}");
                let hashed = session.explain("force", "COSTS", query).count("WinnowNotIn", "Hashed Input");
                assert_eq!(hashed, if direction == "forward" { 2 } else { 1 });
            });
        }
    }
}

#[test]
fn a_null_safe_key_tells_null_from_zero_beside_a_null_aware_one() {
    let server = server("");
    let mut session = server.connect();
    for (kind, zero) in [("int", "0"), ("text", ""), ("uuid", "00000000-0000-0000-0000-000000000000"), ("numeric", "0")]
    {
        session.run(&format!(
            "DROP TABLE IF EXISTS t, s; CREATE TABLE t (x int, k {kind}); CREATE TABLE s (LIKE t); SET winnow.mode = force;
             INSERT INTO t VALUES (NULL, NULL), (NULL, '{zero}'), (1, NULL), (2, '{zero}')"
        ));
        let query =
            "SELECT x, k IS NULL FROM t WHERE x NOT IN (SELECT x FROM s WHERE s.k IS NOT DISTINCT FROM t.k) ORDER BY 1";
        for (key, expected) in [("NULL".into(), ["2|f", "NULL|f"]), (format!("'{zero}'"), ["1|t", "NULL|t"])] {
            session.run(&format!("TRUNCATE s; INSERT INTO s VALUES (NULL, {key}), (3, {key})"));
            assert_eq!(session.rows(query), expected, "{kind}, {key}");
            assert_eq!(session.explain("force", "COSTS", query).count("WinnowNotIn", "Hashed Input"), 2);
        }
    }
}

#[test]
fn every_spelling_gets_the_node() {
    let (_server, mut session) = with_tables();
    session.run("CREATE VIEW unmatched AS SELECT * FROM a WHERE k NOT IN (SELECT k FROM b)");
    for spelling in [
        "k NOT IN (SELECT k FROM b)",
        "k <> ALL (SELECT k FROM b)",
        "NOT k = ANY (SELECT k FROM b)",
        "NOT (j = 1 OR k IN (SELECT k FROM b))",
        "(k IN (SELECT k FROM b)) IS FALSE",
        "(k IN (SELECT DISTINCT k FROM b ORDER BY 1)) = false",
        "(k, j) <> ALL (SELECT k, j FROM b)",
        "NOT EXISTS (SELECT FROM b WHERE (b.k = a.k) IS NOT FALSE)",
        "id IN (SELECT id FROM unmatched)",
    ] {
        session.check("WinnowNotIn", &format!("SELECT id FROM a WHERE id % 100 = 7 AND ({spelling})"));
    }
}

#[test]
fn each_key_shape_is_exact_in_memory_and_spilled() {
    let (_server, mut session) = with_tables();
    session.run("SET winnow.semi_direction = forward");
    for (left, right, shape) in [
        ("k", "k", "8 bytes"),
        ("id::int8 << 21", "id::int8 << 20", "8 bytes"),
        ("u", "u", "16 bytes"),
        ("t", "t", "byte string"),
        ("n", "n", "byte string"),
        ("v", "v", "generic"),
        ("k, id", "k, id", "16 bytes"),
    ] {
        let query = format!("SELECT id FROM a WHERE ({left}) NOT IN (SELECT {right} FROM b)");
        let stock = session.run("SET work_mem = '64MB'").answer_in("off", &query);
        session.in_every_setting(|session, is_parallel, is_short| {
            assert!(session.answer_in("force", &query) == stock, "{query}");
            let plan = session.explain("force", "ANALYZE", &query);
            let node = plan.node(&name("WinnowNotIn", is_parallel));
            assert_eq!(node["Key Shape"], shape);
            assert_eq!(node["Build Rows"], 16000);
            if !is_parallel {
                assert_eq!(node["Partitions Spilled"] != 0, is_short, "{query}");
            }
        });
    }
    let plan = session.check("WinnowNotIn", "SELECT id FROM a WHERE id NOT IN (SELECT id FROM b)");
    assert_eq!(plan.node("WinnowNotIn")["Key Shape"], "bitmap");
}

#[test]
fn a_deciding_null_stops_every_participant() {
    let (_server, mut session) = with_tables();
    session.run("CREATE TABLE c AS SELECT nullif(i, 9) AS y FROM generate_series(1, 1000000) i; SET winnow.semi_direction = forward");
    session.in_every_setting(|session, is_parallel, _| {
        let plan = session.explain("force", "ANALYZE", "SELECT id FROM a WHERE id NOT IN (SELECT y FROM c)");
        let node = name("WinnowNotIn", is_parallel);
        assert_eq!(plan.node(&node)["Stopped By NULL"], true);
        assert_eq!(plan.node(&node)["Actual Rows"].as_f64(), Some(0.0));
        assert!(plan.count(&node, "Probe Rows") < 100);
        assert!(plan.count(&node, "Build Rows") < if is_parallel { 1_000_000 } else { 100 });
    });
}

#[test]
fn no_filter_hides_a_late_null_or_that_the_subquery_has_rows() {
    let (_server, mut session) = with_tables();
    session.run("CREATE TABLE c AS SELECT nullif(-i, -50000) AS y, 'w' || i AS t FROM generate_series(1, 50000) i");
    session.run("SET winnow.semi_direction = reverse");
    session.in_every_setting(|session, is_parallel, _| {
        for (filter, kept) in [("t LIKE 'w%'", "0"), ("t LIKE 'w4999%'", "19998"), ("t LIKE 'x%'", "20000")] {
            let test = format!("k NOT IN (SELECT y FROM c WHERE {filter})");
            for (node, condition) in
                [("WinnowNotIn", test.clone()), ("WinnowMark", format!("id = 0 OR {test} IS TRUE"))]
            {
                let query = format!("SELECT count(*) FROM a WHERE {condition}");
                let node = name(node, is_parallel);
                assert_eq!(session.check(&node, &query).count(&node, "Hashed Input"), 1, "{query}");
                assert_eq!(session.value(&query), kept, "{query}");
            }
        }
    });
}

#[test]
fn one_null_column_decides_nothing() {
    let (_server, mut session) = with_tables();
    let plan = session.check("WinnowNotIn", "SELECT id FROM a WHERE id < 900 AND (j, k) NOT IN (SELECT j, k FROM b)");
    assert_eq!(plan.node("WinnowNotIn")["Stopped By NULL"], false);
}

#[test]
fn a_correlated_subquery_is_judged_group_by_group() {
    let (_server, mut session) = with_tables();
    session.in_every_setting(|session, is_parallel, _| {
        for condition in ["b.t = a.t", "b.t = a.t AND b.id > a.id"] {
            let query = format!("SELECT id FROM a WHERE id < 200 AND j NOT IN (SELECT j FROM b WHERE {condition})");
            session.check(&name("WinnowNotIn", is_parallel), &query);
        }
    });
}

#[test]
fn statements_that_change_rows_are_served() {
    let (_server, mut session) = with_tables();
    session.run(
        "CREATE TABLE p (LIKE a) PARTITION BY HASH (id);
         CREATE TABLE p0 PARTITION OF p FOR VALUES WITH (MODULUS 2, REMAINDER 0);
         CREATE TABLE p1 PARTITION OF p FOR VALUES WITH (MODULUS 2, REMAINDER 1);
         INSERT INTO p TABLE a",
    );
    for table in ["a", "p"] {
        let test = "WHERE k NOT IN (SELECT k FROM b)";
        session.check("WinnowNotIn", &format!("DELETE FROM {table} {test} RETURNING id, tableoid::regclass"));
        session.check("WinnowNotIn", &format!("UPDATE {table} SET id = id + 1 {test} RETURNING id"));
        session.check("WinnowNotIn", &format!("INSERT INTO b SELECT * FROM {table} {test} RETURNING id"));
        session.check("WinnowNotIn", &format!("SELECT id FROM {table} {test} FOR UPDATE"));
    }
}

#[test]
fn cursors_keep_what_they_could_do() {
    let (_server, mut session) = with_tables();
    let query = "SELECT id FROM a WHERE k NOT IN (SELECT k FROM b)";
    session.run(&format!("SET winnow.mode = force; BEGIN; DECLARE c CURSOR FOR {query}; MOVE 3 IN c"));
    let previous = session.value("FETCH BACKWARD 1 FROM c");
    assert_eq!(session.value("DELETE FROM a WHERE CURRENT OF c RETURNING id"), previous);
    session.run("ROLLBACK");
    let joined = "DECLARE c NO SCROLL CURSOR FOR SELECT count(*) FROM a WHERE k NOT IN (SELECT k FROM b)";
    assert_eq!(session.explain("force", "COSTS", joined).names(), ["WinnowNotIn"]);
}

#[test]
fn side_effects_and_unhashable_types_are_left_to_stock() {
    let (_server, mut session) = with_tables();
    session.run("CREATE SEQUENCE s");
    for test in [
        "id + nextval('s') NOT IN (SELECT id FROM b)",
        "id NOT IN (SELECT nextval('s') FROM b)",
        "id NOT IN (SELECT id FROM b FOR SHARE)",
        "id::money NOT IN (SELECT id::money FROM b)",
    ] {
        assert!(session.explain("force", "COSTS", &format!("SELECT FROM a WHERE {test}")).names().is_empty(), "{test}");
    }
}
