use crate::with_tables;

#[test]
fn text_shows_keys_and_what_happened() {
    let (_server, mut session) = with_tables();
    session.run("SET winnow.mode = force; SET winnow.semi_direction = forward; SET work_mem = '64kB'");
    let text = session.value("EXPLAIN (ANALYZE, VERBOSE) SELECT id FROM a WHERE k NOT IN (SELECT k FROM b)");
    for expected in [
        "Custom Scan (WinnowNotIn)",
        "NULL-Aware Keys: (a.k = b.k)",
        "Key Shape: 8 bytes",
        "Build Rows: 16000",
        "Peak Memory: ",
        "Partitions Spilled: ",
        "Disk Used: ",
        "Stopped By NULL: false",
    ] {
        assert!(text.contains(expected), "no {expected} in\n{text}");
    }
}

#[test]
fn every_node_prints_in_every_format() {
    let (_server, mut session) = with_tables();
    session.run("SET winnow.mode = force");
    session.in_every_setting(|session, _, _| {
        for query in [
            "SELECT a.id, b.t FROM a FULL JOIN b ON a.k = b.k AND a.id < b.id",
            "SELECT k, t FROM a EXCEPT ALL (SELECT k, t FROM b INTERSECT SELECT k, t FROM a) ORDER BY 2",
            "SELECT * FROM (SELECT id FROM a INTERSECT SELECT max(k) FROM b) s WHERE id > 3",
            "SELECT k IN (SELECT k FROM b) FROM a WHERE EXISTS (SELECT FROM b WHERE b.u = a.u)",
        ] {
            for format in ["TEXT", "JSON", "YAML", "XML"] {
                assert!(
                    session.value(&format!("EXPLAIN (ANALYZE, VERBOSE, FORMAT {format}) {query}")).contains("Winnow")
                );
            }
        }
    });
}

#[test]
fn not_in_is_estimated_as_stock_estimates_it() {
    let (_server, mut session) = with_tables();
    let query = "SELECT id FROM a WHERE k NOT IN (SELECT k FROM b)";
    let stock = session.run(winnow_test::SERIAL).explain("off", "COSTS", query);
    assert_eq!(
        session.explain("force", "COSTS", query).node("WinnowNotIn")["Plan Rows"],
        stock.nodes()[0]["Plan Rows"]
    );
}

#[test]
fn a_change_that_no_node_shows_is_named() {
    let (_server, mut session) = with_tables();
    session.run("ALTER TABLE a ADD PRIMARY KEY (id); SET jit = on; SET jit_above_cost = 1e6; SET plan_cache_mode = force_generic_plan");
    session.run("PREPARE listed(int[]) AS SELECT FROM a WHERE j = ANY ($1) FOR UPDATE");
    for (query, note) in [
        ("SELECT DISTINCT id, t FROM a", "DISTINCT by a key dropped"),
        ("SELECT DISTINCT a.j FROM a JOIN b USING (k)", "join rewritten to EXISTS"),
        ("SELECT FROM a WHERE EXISTS (SELECT FROM b WHERE b.k = a.k OR b.t = a.t)", "EXISTS split at OR"),
        ("SELECT FROM a WHERE (SELECT count(*) FROM b WHERE b.k = a.k) = 0", "count rewritten to EXISTS"),
        ("SELECT (SELECT max(id) FROM b WHERE b.k = a.k) FROM a", "correlated aggregate grouped once"),
        ("SELECT FROM a WHERE k IN (SELECT DISTINCT k FROM b ORDER BY 1)", "subquery's order and repeats ignored"),
        ("WITH w AS (SELECT k FROM a) TABLE w EXCEPT SELECT k FROM w WHERE k > 0", "WITH query inlined"),
        ("EXECUTE listed('{1}')", "array hashed"),
        ("SELECT FROM a WHERE k > ALL (SELECT k FROM b)", "JIT skipped"),
    ] {
        let notes = |plan: winnow_test::Plan| {
            let names =
                plan.nodes().into_iter().filter_map(|node| node["Subplan Name"].as_str()?.strip_prefix("pg_winnow: "));
            Vec::from_iter(names.map(String::from))
        };
        assert_eq!(notes(session.explain("force", "ANALYZE, VERBOSE", query)), [note], "{query}");
        assert!(notes(session.explain("off", "COSTS", query)).is_empty());
    }
}

#[test]
fn a_scan_shows_the_rows_that_a_runtime_filter_removed() {
    let (_server, mut session) = with_tables();
    session.run("SET winnow.mode = force; PREPARE q AS SELECT a.t, a.v FROM a JOIN b ON b.id = a.id AND b.k % 50 = 0 AND a.j > 0");
    for workers in [winnow_test::SERIAL, winnow_test::PARALLEL] {
        session.run(workers).run("DISCARD PLANS");
        for query in ["SELECT a.t, a.v FROM a JOIN b ON b.id = a.id AND b.k % 50 = 0", "EXECUTE q"] {
            let plan = session.explain("force", "ANALYZE", query);
            let scan = plan.nodes().into_iter().find(|node| node["Relation Name"] == "a").expect("a scan");
            let [rows, removed, loops] = ["Actual Rows", "Rows Removed by Filter", "Actual Loops"]
                .map(|field| scan[field].as_f64().expect(field));
            assert!(scan["Filter"].as_str().is_some_and(|filter| filter.contains("'winnow runtime filter'")), "{scan}");
            assert!(rows < 5000.0 && ((rows + removed) * loops - 20_000.0).abs() <= loops, "{scan}");
        }
        assert!(!session.value("EXPLAIN EXECUTE q").contains("runtime filter"));
    }
}
