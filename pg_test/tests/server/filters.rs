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
