//! Unusual statements that stock gets right.

use winnow_test::{PARALLEL, SERIAL, Session};

use crate::with_tables;

/// Returns stock's answer.
fn assert_as_stock(session: &mut Session, sql: &str) -> String {
    let stock = session.answer_in("off", sql);
    for mode in ["auto", "force"] {
        let ours = session.answer_in(mode, sql);
        assert!(ours == stock, "{sql}\nstock: {}\n{mode}: {}", stock.summary(), ours.summary());
    }
    stock.code().into()
}

#[test]
fn a_limit_that_changes_between_scans_gets_no_gather() {
    let (_server, mut session) = with_tables();
    session.run(
        "CREATE SEQUENCE quotas START 1 INCREMENT 4000; CREATE INDEX ON b (k); SET parallel_leader_participation = off",
    );
    for (node, rows) in [
        ("WinnowExcept", "SELECT t FROM a EXCEPT ALL SELECT t FROM b"),
        ("WinnowExcept", "(SELECT t FROM a EXCEPT SELECT t FROM b) UNION ALL (SELECT t FROM b EXCEPT SELECT t FROM a)"),
        ("WinnowHashJoin", "SELECT a.t FROM a FULL JOIN b USING (k)"),
        ("WinnowLookup", "SELECT t FROM a WHERE t NOT IN (SELECT t FROM b WHERE b.id = a.id)"),
    ] {
        for bound in
            ["LIMIT quota", "LIMIT 700 OFFSET quota", "LIMIT (SELECT quota + 1)", "LIMIT nextval('quotas') + 0 * quota"]
        {
            let query = format!(
                "ALTER SEQUENCE quotas RESTART;
                 SELECT quota, (SELECT count(*) FROM ({rows} {bound}) s) FROM unnest(ARRAY[10, 5000, 5001]) quota"
            );
            let expected = session.run(SERIAL).answer_in("off", &format!("CREATE INDEX ON b (id); {query}"));
            assert_eq!(session.run(PARALLEL).answer_in("force", &query), expected, "{query}");
            if !bound.contains("nextval") {
                let plan = session.explain("force", "ANALYZE", query.split_once(';').expect("two statements").1);
                assert!(
                    plan.count(node, "Actual Loops") > 0 && plan.joins().iter().all(|name| name == node),
                    "{query}"
                );
            }
        }
    }
    session
        .check("Parallel WinnowExcept", "SELECT count(*) FROM (SELECT t FROM a EXCEPT SELECT t FROM b LIMIT 2 + 3) s");
}

#[test]
fn volatile_aggregates_that_are_spelled_alike_stay_apart() {
    let (_server, mut session) = with_tables();
    for pair in [
        "sum(random()) AS x, sum(random()) AS y",
        "max(gen_random_uuid()::text) AS x, max(gen_random_uuid()::text) AS y",
    ] {
        let query = format!(
            "SELECT count(*), count(*) FILTER (WHERE x = y)
             FROM (SELECT {pair} FROM a GROUP BY id % 50 HAVING id % 50 < 5 OR id % 50 IN (SELECT 7 * id FROM b)) s"
        );
        assert_eq!(session.run("SET winnow.mode = force").value(&query), "12|0");
    }
}

#[test]
fn explain_prints_a_json_aggregate_beside_a_test_in_having() {
    let (_server, mut session) = with_tables();
    for call in ["json_arrayagg(id ORDER BY id)", "json_objectagg(t: id RETURNING jsonb)"] {
        let query = format!("EXPLAIN VERBOSE SELECT {call} FROM a GROUP BY j HAVING j <> ALL (SELECT 2 * id FROM b)");
        // 15 lacks the syntax.
        assert_eq!(session.answer_in("force", &query).code(), session.answer_in("off", &query).code());
    }
}

#[test]
fn polymorphic_key_functions_know_their_argument_types() {
    let (_server, mut session) = with_tables();
    session.run(
        "CREATE FUNCTION alike(anyarray, anyarray) RETURNS bool IMMUTABLE STRICT PARALLEL SAFE LANGUAGE plpgsql AS 'BEGIN RETURN $1 = $2; END';
         CREATE FUNCTION digest(anyarray) RETURNS int IMMUTABLE STRICT PARALLEL SAFE LANGUAGE plpgsql AS 'BEGIN RETURN hash_array($1); END';
         CREATE OPERATOR === (LEFTARG = anyarray, RIGHTARG = anyarray, FUNCTION = alike, COMMUTATOR = ===, HASHES);
         CREATE OPERATOR CLASS alike_ops FOR TYPE anyarray USING hash AS OPERATOR 1 ===, FUNCTION 1 digest(anyarray);
         SET winnow.mode = force",
    );
    for (key, matches) in [("ARRAY[id]", "299"), ("ARRAY[t]", "149")] {
        let rows = |table| format!("(SELECT {key} AS list FROM {table} WHERE id < 300)");
        let query = format!("SELECT count(*) FROM {} x JOIN {} y ON x.list === y.list", rows("a"), rows("b"));
        session.in_every_setting(|session, _, _| {
            assert_eq!(session.value(&query), matches);
            assert_eq!(session.explain("force", "ANALYZE", &query).node("WinnowHashJoin")["Key Shape"], "generic");
        });
    }
}

#[test]
fn a_name_under_a_nondeterministic_collation_is_not_hashed() {
    let (_server, mut session) = with_tables();
    // A server that was built without ICU has no such collation.
    if session.value("SELECT count(*) FROM pg_collation WHERE collname = 'und-x-icu'") == "0" {
        return;
    }
    session.run(
        "CREATE COLLATION loose (provider = icu, locale = '@colStrength=secondary', deterministic = false);
         CREATE DOMAIN login AS name COLLATE loose; CREATE TYPE account AS (id int, login login); SET work_mem = '64kB'",
    );
    for (key, is_served) in [
        ("@::name COLLATE loose", false),
        ("@::login", false),
        ("ARRAY[@::login]", false),
        ("coalesce(ROW(1, @)::account)", false),
        ("@::name", true),
        ("@ COLLATE loose", true),
    ] {
        let (left, right) = (key.replace('@', "upper(t)"), key.replace('@', "t"));
        let query = format!("SELECT count(*) FROM a WHERE id < 20 AND ({left}) <> ALL (SELECT {right} FROM b)");
        assert_eq!(assert_as_stock(&mut session, &query), "00000");
        assert_eq!(!session.explain("force", "COSTS", &query).names().is_empty(), is_served, "{query}");
    }
}

#[test]
fn privileges_are_checked_for_exactly_what_stock_checks() {
    let (_server, mut session) = with_tables();
    session.run(
        "CREATE TABLE secret (k int PRIMARY KEY); CREATE TABLE few AS SELECT id, j FROM a WHERE id < 200; ANALYZE;
         CREATE FUNCTION hidden(int) RETURNS int LANGUAGE plpgsql STABLE AS 'BEGIN RETURN $1; END';
         CREATE FUNCTION same(int, int) RETURNS bool LANGUAGE internal IMMUTABLE STRICT AS 'int4eq';
         CREATE FUNCTION differ(int, int) RETURNS bool LANGUAGE internal IMMUTABLE STRICT AS 'int4ne';
         CREATE OPERATOR === (LEFTARG = int, RIGHTARG = int, FUNCTION = same, COMMUTATOR = ===, NEGATOR = !==, HASHES);
         CREATE OPERATOR !== (LEFTARG = int, RIGHTARG = int, FUNCTION = differ, NEGATOR = ===);
         CREATE OPERATOR CLASS same_ops FOR TYPE int USING hash AS OPERATOR 1 ===, FUNCTION 1 hashint4(int);
         REVOKE ALL ON FUNCTION hidden FROM PUBLIC; CREATE ROLE reader; GRANT ALL ON a, b, few TO reader",
    );
    let unequal = "SELECT count(*) FROM few WHERE id !== ALL (SELECT id << 1 FROM b)";
    session.check("WinnowLookup", unequal);
    for (revoked, query, code) in [
        (
            "hidden",
            "UPDATE few SET j = 0 WHERE (true OR id IN (SELECT k FROM secret)) AND id <> ALL (SELECT id << 1 FROM b)",
            "00000",
        ),
        (
            "hidden",
            "SELECT FROM few WHERE id NOT IN (SELECT id FROM b WHERE b.j > few.j ORDER BY hidden(b.id))",
            "42501",
        ),
        ("hidden", "SELECT id IN (SELECT id FROM b WHERE b.j = few.j ORDER BY hidden(1)) FROM few", "42501"),
        ("differ", unequal, "42501"),
        ("same", unequal, "00000"),
        (
            "uuid_eq",
            "SET enable_hashjoin = off; SET enable_nestloop = off; SELECT count(*) FROM a JOIN b USING (u)",
            "00000",
        ),
    ] {
        let script = format!("REVOKE ALL ON FUNCTION {revoked} FROM PUBLIC; SET LOCAL ROLE reader; {query}");
        assert_eq!(assert_as_stock(&mut session, &script), code, "{script}");
    }
}
