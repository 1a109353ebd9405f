//! A scan's own filter as a join, in the finished plan.

use crate::with_tables;

#[test]
fn a_filter_that_no_rewrite_reaches_becomes_a_join() {
    let (_server, mut session) = with_tables();
    session.run(
        "CREATE TABLE guarded AS TABLE a; CREATE TABLE copy (gone int, id int); ALTER TABLE copy DROP gone;
         CREATE ROLE reader; GRANT ALL ON a, b, guarded, copy TO reader;
         ALTER TABLE guarded ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON guarded USING (t IN (SELECT t FROM b WHERE j > 2));
         CREATE FUNCTION unmatched() RETURNS SETOF a LANGUAGE sql STABLE
         AS 'SELECT * FROM a WHERE id > 3 AND (k, j) NOT IN (SELECT k, j FROM b WHERE k > 9)'; SET ROLE reader",
    );
    for (node, query) in [
        ("WinnowDedupSemi", "SELECT id, ctid, upper(t) FROM guarded WHERE 100000 / id > 9"),
        ("WinnowDedupSemi", "SELECT count(*) FROM guarded"),
        ("WinnowDedupSemi", "INSERT INTO copy SELECT id FROM guarded RETURNING id"),
        ("WinnowNotIn", "SELECT id FROM unmatched()"),
        ("WinnowDedupSemi", "SELECT id FROM a WHERE n = ANY (ARRAY(SELECT n FROM b WHERE id < 99))"),
    ] {
        session.in_every_setting(|session, _, _| drop(session.check(node, query)));
    }
}

#[test]
fn a_generic_plans_array_is_joined() {
    let (_server, mut session) = with_tables();
    session.run("SET plan_cache_mode = force_generic_plan; PREPARE p(text[]) AS SELECT id FROM a WHERE t = ANY ($1)");
    for array in ["NULL", "'{}'", "'{NULL}'", "'{w1, w1, NULL, w7}'", "'{{w1, w2}, {w3, x}}'"] {
        session.check("WinnowDedupSemi", &format!("EXECUTE p({array})"));
    }
}

#[test]
fn a_policy_hides_its_rows_from_the_conditions_after_it() {
    let (_server, mut session) = with_tables();
    session.run(
        "CREATE ROLE reader; GRANT SELECT ON a, b TO reader;
         ALTER TABLE a ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON a USING (id NOT IN (SELECT id FROM b WHERE id < 9)); SET ROLE reader",
    );
    session.check("WinnowNotIn", "SELECT count(*) FROM a WHERE 1 / (id - 5) < 1");
    for query in ["SELECT id FROM a LIMIT 3", "SELECT id FROM a FOR UPDATE"] {
        session.run("RESET ROLE; GRANT UPDATE ON a TO reader; SET ROLE reader");
        assert_eq!(session.explain("force", "COSTS", query).names(), ["WinnowLookup"], "{query}");
    }
}

#[test]
fn a_small_tables_test_is_joined_in_reverse() {
    let (_server, mut session) = with_tables();
    session.run("SET winnow.semi_direction = reverse").in_every_setting(|session, is_parallel, _| {
        for (node, condition) in [
            ("WinnowNotIn", "k NOT IN (SELECT k FROM b WHERE k > 9)"),
            ("WinnowNotIn", "j > 1 AND t <> ALL (SELECT t FROM b WHERE j = 3 AND t > '') AND id > 5"),
            ("WinnowNotIn", "k NOT IN (SELECT k FROM b)"),
            ("WinnowNotIn", "k NOT IN (SELECT k FROM b WHERE id < 0)"),
            ("WinnowMark", "j = 1 OR n IN (SELECT n FROM b WHERE j > 5)"),
            ("WinnowMark", "id > 7 AND (j = 1 OR (k > 9 AND t IN (SELECT t FROM b WHERE j > 5)) OR j = 2) AND j < 9"),
            ("WinnowMark", "(j > 4) IN (SELECT j > 99 FROM b) OR k IS NULL"),
        ] {
            let plan = session.check(node, &format!("SELECT id, t, ctid FROM a WHERE {condition}"));
            assert!(is_parallel || plan.count(node, "Hashed Input") == 1, "{condition}");
        }
    });
}

#[test]
fn a_small_table_reads_a_large_one_only_until_its_rows_that_ask_have_matched() {
    let (_server, mut session) = with_tables();
    session.run(
        "CREATE TABLE few AS SELECT i AS id FROM generate_series(-2, 9) i; CREATE TABLE many AS SELECT generate_series(1, 90000) AS id;
         ANALYZE few, many; SET work_mem = '64kB'",
    );
    for (node, condition, rows) in [
        ("WinnowMark", "id < 1 OR id IN (TABLE many)", 12),
        ("WinnowMark", "id < 1 OR id IN (TABLE many) LIMIT 12", 12),
        ("WinnowNotIn", "id > 0 AND id NOT IN (TABLE many)", 0),
    ] {
        let query = format!("SELECT id FROM few WHERE {condition}");
        let plan = session.explain("auto", "ANALYZE", &query);
        assert_eq!(session.rows(&query).len(), rows);
        assert!(plan.count(node, "Probe Rows") < 100, "{condition}");
    }
    for (query, rows) in [
        ("SELECT 2147483640 + id FROM few WHERE id = 0 OR id IN (TABLE many) LIMIT 5", 5),
        ("SELECT id FROM few WHERE id = 0 OR id IN (TABLE many) LIMIT 9", 9),
        ("SELECT id FROM few WHERE current_setting('work_mem') = '64kB' OR id IN (TABLE many)", 12),
    ] {
        assert_eq!(session.explain("auto", "COSTS", query).names(), ["WinnowLookup"], "{query}");
        assert_eq!(session.rows(query).len(), rows);
    }
}
