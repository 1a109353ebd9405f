use crate::{name, with_tables};

#[test]
fn both_directions_give_stocks_answer() {
    let (_server, mut session) = with_tables();
    for (direction, suffix) in [("forward", ""), ("reverse", "Reverse")] {
        session.run(&format!("SET winnow.semi_direction = {direction}"));
        for (node, query) in [
            ("WinnowDedupSemi", "SELECT j FROM a WHERE n IN (SELECT n FROM b)"),
            (
                "WinnowDedupSemi",
                "SELECT id FROM a WHERE EXISTS (SELECT FROM b WHERE b.t = a.t AND b.j = a.j AND b.id <> a.id)",
            ),
            ("WinnowDedupSemi", "SELECT g FROM generate_series(1, 30000) g WHERE g IN (SELECT id FROM b)"),
            ("WinnowAnti", "SELECT id, t FROM a WHERE NOT EXISTS (SELECT FROM b WHERE b.v = a.v AND b.j > a.j)"),
            ("WinnowAnti", "SELECT a.id, b.t FROM a LEFT JOIN b USING (k) WHERE b.k IS NULL"),
        ] {
            session.in_every_setting(|session, is_parallel, _| {
                _ = session.check(&name(&format!("{node}{suffix}"), is_parallel), query)
            });
        }
        session.check(&format!("WinnowDedupSemi{suffix}"), "DELETE FROM a WHERE t IN (SELECT t FROM b) RETURNING id");
    }
}

#[test]
fn with_no_equality_the_reverse_node_is_a_nested_loop() {
    let (_server, mut session) = with_tables();
    session.in_every_setting(|session, is_parallel, _| {
        for (node, test) in [("WinnowDedupSemiReverse", "EXISTS"), ("WinnowAntiReverse", "NOT EXISTS")] {
            let query =
                format!("SELECT id FROM a WHERE id % 200 = 0 AND {test} (SELECT FROM b WHERE b.id > a.id AND b.j = 1)");
            session.check(&name(node, is_parallel), &query);
        }
    });
}

#[test]
fn the_reverse_scan_stops_once_every_outer_row_has_matched() {
    let (_server, mut session) = with_tables();
    session.run("SET winnow.semi_direction = reverse");
    let plan = session.check("WinnowDedupSemiReverse", "SELECT id FROM a WHERE id < 50 AND id IN (SELECT id FROM b)");
    assert_eq!(plan.node("WinnowDedupSemiReverse")["Stopped Early"], true);
    assert!(plan.count("WinnowDedupSemiReverse", "Probe Rows") < 200);
}

#[test]
fn a_filter_in_front_of_a_large_table_rejects_only_rows_without_a_match() {
    let server = crate::server("work_mem = 64MB\nwinnow.semi_direction = forward");
    let mut session = server.connect();
    session.run(
        "CREATE TABLE l AS SELECT hashint8extended(i, 0) AS k, i::text AS t FROM generate_series(1, 300000) i;
         CREATE TABLE r AS SELECT k FROM l WHERE t::int % 4 = 0; ANALYZE",
    );
    for workers in [winnow_test::SERIAL, winnow_test::PARALLEL] {
        let plan = session.run(workers).check("WinnowDedupSemi", "SELECT count(*) FROM l WHERE k IN (TABLE r)");
        assert!(plan.count("WinnowDedupSemi", "Bloom Rows Rejected") > 200000);
        let plan = session.check("WinnowDedupSemi", "SELECT count(t), max(t) FROM l WHERE k IN (TABLE r)");
        assert!(plan.count("WinnowDedupSemi", "Rows Rejected In Scan") > 200000);
    }
}

#[test]
fn a_residual_meets_no_pair_past_stocks_first_match() {
    let server = crate::server("");
    let mut session = server.connect();
    // Whichever end of a key's rows a join starts from, a match comes before the zero.
    session.run(
        "CREATE TABLE o AS SELECT i AS k, i % 2 + 1 AS x FROM generate_series(1, 40) i;
         CREATE TABLE s AS SELECT k, d FROM unnest('{1, 0, 1}'::int[]) d, generate_series(1, 30) k; ANALYZE o, s",
    );
    for (not, count) in [("", "30"), ("NOT", "10")] {
        let query =
            format!("SELECT count(*) FROM o WHERE {not} EXISTS (SELECT FROM s WHERE s.k = o.k AND 9 / s.d > o.x)");
        assert_eq!(session.run("SET winnow.mode = force").value(&query), count);
        let plan = session.explain("force", "COSTS", &query).0.to_string();
        assert!(!plan.contains("WinnowSemi") && !plan.contains("WinnowAnti"), "{plan}");
    }
}
