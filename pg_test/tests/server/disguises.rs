//! Joins that only test existence, DISTINCT by a key, NULL-safe keys, and equalities that are joined by OR.

use winnow_test::{Plan, SERIAL, Server, Session};

use crate::server;

/// Keys repeat on both sides, and have NULLs.
const TABLES: &str = "
    CREATE TABLE p AS SELECT i AS id, nullif(i % 400, 7) AS k, nullif(i % 9, 2) AS j, nullif('w' || i % 300, 'w5')::varchar AS t,
        nullif(i % 50, 3) / 4.0 AS n, nullif(i % 60, 1) * interval '1 day' AS v
    FROM generate_series(1, 1500) i;
    CREATE TABLE c AS SELECT i AS id, 1 + i % 1100 AS p, nullif(i * 3 % 700, 9)::int8 AS k, nullif(i % 5, 1) AS j,
        nullif('w' || i % 500, 'w8') AS t, round(nullif(i % 90, 4) / 2.0, 3) AS n, nullif(i % 70, 2) * interval '48 hours' AS v
    FROM generate_series(1, 2500) i;
    ALTER TABLE p ADD PRIMARY KEY (id);
    CREATE VIEW barrier WITH (security_barrier) AS SELECT * FROM c WHERE j <> 0;
    CREATE FUNCTION peek(int) RETURNS bool LANGUAGE plpgsql STABLE COST 0.001 AS 'BEGIN ASSERT $1 <> 0; RETURN true; END';
    CREATE SEQUENCE q; ANALYZE";

fn start() -> (Server, Session) {
    let server = server("");
    let mut session = server.connect();
    session.run(TABLES);
    (server, session)
}

/// Asserts stock's answer, and returns what `winnow.explain` says of each use of the rule.
fn outcomes(session: &mut Session, rule: &str, query: &str) -> Vec<String> {
    let [stock, ours] = ["off", "force"].map(|mode| session.run("ALTER SEQUENCE q RESTART").answer_in(mode, query));
    assert!(stock.code() == "00000" && ours == stock, "{query}\nstock: {}\nours: {}", stock.summary(), ours.summary());
    session.run("SET winnow.mode = force").rows(&format!(
        "SELECT tables || ': ' || coalesce(node, reason) FROM winnow.explain($q${query}$q$) WHERE kind = '{rule}'"
    ))
}

fn assert_outcomes(session: &mut Session, rule: &str, cases: &[(&str, &[&str])]) {
    for (query, expected) in cases {
        let found = outcomes(session, rule, query);
        let agrees =
            found.len() == expected.len() && found.iter().zip(*expected).all(|(row, start)| row.starts_with(start));
        assert!(agrees, "{query} gave {found:?}");
    }
}

const EXISTENCE: &str = "join for existence";
const MOVED: &[&str] = &["c: rewritten"];

#[test]
fn a_join_for_existence_becomes_a_semi_join() {
    let (_server, mut session) = start();
    let cases: &[(&str, &[&str])] = &[
        ("SELECT DISTINCT p.t FROM p JOIN c ON c.k = p.k WHERE c.j > 2", MOVED),
        ("SELECT DISTINCT p.t FROM p JOIN c USING (j, id)", MOVED),
        ("SELECT DISTINCT ON (p.j) p.j, p.id FROM c, p WHERE c.k = p.k AND c.id > p.id ORDER BY 1, 2", MOVED),
        ("SELECT p.j, max(p.id), count(DISTINCT p.t) FROM p JOIN c ON c.k = p.k GROUP BY ROLLUP (1)", MOVED),
        ("SELECT DISTINCT p.id, o.id FROM p JOIN c ON c.k = p.k LEFT JOIN p o ON o.id = p.k * 5", MOVED),
        ("SELECT DISTINCT p.j FROM p JOIN c ON c.p = p.id JOIN c d ON d.k = p.k", &["c: rewritten", "d: rewritten"]),
        ("SELECT DISTINCT p.j FROM p JOIN c ON c.p = p.id JOIN c d ON d.k = c.id", &["c, d: rewritten"]),
        ("WITH w AS MATERIALIZED (TABLE c) SELECT DISTINCT p.id FROM p, w c WHERE c.k = p.k", MOVED),
        ("SELECT (SELECT max(p.id) FROM p, c WHERE c.k = p.k AND p.j = g) FROM generate_series(1, 3) g", MOVED),
        ("SELECT id FROM p o WHERE k NOT IN (SELECT p.id FROM p JOIN c ON c.k = p.k)", MOVED),
        ("SELECT id FROM p o WHERE EXISTS (SELECT * FROM p JOIN c ON c.k = p.k WHERE p.id = o.k)", MOVED),
        (
            "SELECT p.j, count(*) FROM p JOIN (SELECT DISTINCT k, t FROM c) c ON c.k = p.k AND p.t = c.t GROUP BY 1",
            MOVED,
        ),
        ("SELECT p.* FROM p JOIN (SELECT k FROM c GROUP BY k) c ON c.k = p.k", MOVED),
        ("SELECT DISTINCT p.t FROM p LEFT JOIN c ON c.k = p.k WHERE c.j = 3 AND c.t IS NULL", MOVED),
        ("SELECT DISTINCT p.id FROM p LEFT JOIN c ON c.k = p.k WHERE p.j = 7 OR c.j = 3 OR c.n > p.id", MOVED),
        (
            "SELECT DISTINCT p.id FROM p LEFT JOIN c ON c.k = p.k LEFT JOIN c d ON d.id = c.k WHERE p.j = 7 OR d.j = 3",
            &["d: rewritten", "c: rewritten"],
        ),
        ("DELETE FROM p USING c WHERE c.k = p.k AND c.j = 2 RETURNING p.id", MOVED),
        ("UPDATE p SET j = p.j + 1 FROM c WHERE c.t = p.t RETURNING p.id, p.j", MOVED),
        ("SELECT DISTINCT p.id FROM p JOIN barrier c ON c.k = p.k WHERE c.j IN (SELECT id FROM p)", MOVED),
    ];
    assert_outcomes(&mut session, EXISTENCE, cases);
    session.run("SET winnow.semi_direction = forward");
    session.in_every_setting(|session, _, _| _ = session.check("WinnowDedupSemi", cases[0].0));
}

#[test]
fn a_join_whose_repeats_or_order_count_stays() {
    let (_server, mut session) = start();
    session.run(
        "CREATE TABLE logged AS TABLE p; CREATE FUNCTION skip() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN PERFORM nextval('q'); RETURN NULL; END $$;
         CREATE TRIGGER skip BEFORE DELETE ON logged FOR EACH ROW EXECUTE FUNCTION skip()",
    );
    let cases: &[(&str, &[&str])] = &[
        ("SELECT p.j, count(*) FROM p JOIN c ON c.k = p.k GROUP BY 1", &[]),
        ("SELECT DISTINCT p.j, count(*) OVER () FROM p JOIN c ON c.k = p.k", &[]),
        ("SELECT DISTINCT p.id FROM p LEFT JOIN c ON c.k = p.k WHERE c.j IS NULL", &[]),
        ("SELECT DISTINCT p.id FROM p LEFT JOIN c ON c.k = p.k WHERE p.j = 7 OR coalesce(c.j, 3) = 3", &[]),
        (
            "SELECT DISTINCT p.id FROM p LEFT JOIN c ON c.k = p.k WHERE (p.j = 7 OR c.j = 3) AND (p.j = 8 OR c.n = 1)",
            &[],
        ),
        ("SELECT DISTINCT o.id FROM p o LEFT JOIN (p JOIN c ON c.k = p.k) ON p.id = o.k", &[]),
        ("SELECT DISTINCT p.id, o.id FROM p JOIN c ON c.k = p.k LEFT JOIN p o ON o.id = c.p", &[]),
        ("SELECT DISTINCT p.id FROM p, LATERAL (SELECT k FROM c WHERE c.p = p.id) c WHERE c.k > p.k", &[]),
        ("SELECT id FROM p o WHERE id IN (SELECT p.id FROM p JOIN c ON c.k = p.k ORDER BY 1 LIMIT 9)", &[]),
        ("SELECT count(*) FROM p JOIN (SELECT DISTINCT k, j FROM c) c ON c.k = p.k", &[]),
        ("SELECT count(*) FROM p JOIN (SELECT DISTINCT n FROM c) c ON c.n::int = p.k", &[]),
        ("DELETE FROM logged p USING c WHERE c.k = p.k", &[]),
        ("DELETE FROM p USING c WHERE c.k = p.k AND c.id > p.id", &["c: a join would change how"]),
        ("SELECT count(*) FROM (SELECT DISTINCT nextval('q'), p.j FROM p JOIN c ON c.k = p.k) s", &["c: volatile"]),
        ("SELECT DISTINCT p.id FROM p JOIN barrier c ON c.k = p.k WHERE peek(c.j)", &["c: a join could raise"]),
    ];
    assert_outcomes(&mut session, EXISTENCE, cases);
    let query = "SELECT DISTINCT p.t FROM p JOIN c ON c.k = p.k";
    assert_outcomes(session.run("SET winnow.enable_semi_join = off"), EXISTENCE, &[(query, &["c: switch"])]);
}

#[test]
fn the_moved_table_keeps_its_privileges_and_policies() {
    let (_server, mut session) = start();
    let query = "SELECT DISTINCT p.id FROM p JOIN c ON c.k = p.k";
    session.run("CREATE ROLE reader; GRANT SELECT ON p TO reader; GRANT SELECT (j) ON c TO reader; ALTER SEQUENCE q OWNER TO reader");
    assert_eq!(session.run("SET ROLE reader").answer_in("force", query).code(), "42501");
    session.run(
        "RESET ROLE; GRANT SELECT (k) ON c TO reader; ALTER TABLE c ENABLE ROW LEVEL SECURITY;
         CREATE POLICY few ON c USING (j = 2 AND EXISTS (SELECT FROM p WHERE p.id = c.id)); SET ROLE reader",
    );
    assert_outcomes(&mut session, EXISTENCE, &[(query, MOVED)]);
}

#[test]
fn distinct_is_dropped_only_for_a_key_of_each_table() {
    let (_server, mut session) = start();
    session.run(
        "CREATE TABLE base (id int PRIMARY KEY); CREATE TABLE heir () INHERITS (base); INSERT INTO base VALUES (1); INSERT INTO heir VALUES (1);
         CREATE TABLE late (id int PRIMARY KEY DEFERRABLE); CREATE TABLE pair (a int, b int, PRIMARY KEY (a, b));
         CREATE TABLE nullable (id int UNIQUE); INSERT INTO nullable VALUES (NULL), (NULL); INSERT INTO pair VALUES (1, 1), (1, 2)",
    );
    let cases: &[(&str, &[&str])] = &[
        ("SELECT DISTINCT p.* FROM p JOIN c ON c.k = p.k", &["p: dropped"]),
        ("SELECT p.* FROM p JOIN c ON c.k = p.k GROUP BY p.id", &["p: dropped"]),
        ("SELECT DISTINCT p.id, o.id FROM p FULL JOIN p o ON o.k = p.id", &["p, o: dropped"]),
        ("SELECT DISTINCT * FROM ONLY base", &["base: dropped"]),
        ("SELECT DISTINCT p.id FROM p LEFT JOIN c ON c.k = p.k", &[]),
        ("SELECT DISTINCT id, unnest(ARRAY[1, 1]) FROM p", &[]),
        ("SELECT DISTINCT * FROM base", &[]),
        ("SELECT DISTINCT * FROM late", &[]),
        ("SELECT DISTINCT * FROM nullable", &[]),
        ("SELECT DISTINCT a FROM pair", &[]),
        (
            "SELECT count(*) FROM (SELECT DISTINCT id, md5(t) FROM p) s JOIN c ON c.t = s.md5",
            &["p: a join could raise"],
        ),
    ];
    assert_outcomes(&mut session, "DISTINCT by a key", cases);
    session.run("PREPARE kept AS SELECT count(*) FROM (SELECT DISTINCT * FROM pair) s; EXECUTE kept");
    session.run("ALTER TABLE pair DROP CONSTRAINT pair_pkey; INSERT INTO pair VALUES (1, 1)");
    assert_eq!(session.value("EXECUTE kept"), "2");
}

#[test]
fn distinct_stays_where_a_snapshot_can_hold_a_key_twice() {
    let (server, mut session) = start();
    let (query, mut oldest) = ("SELECT count(*) FROM (SELECT DISTINCT id FROM p) s", server.connect());
    // While it runs, all snapshots have the same xmin.
    oldest.run("BEGIN; SELECT pg_current_xact_id()");
    session.run(&format!("SET winnow.mode = force; PREPARE kept AS {query}"));
    for (id, end) in [(1, "COMMIT"), (2, "ROLLBACK")] {
        session.run("BEGIN; EXECUTE kept").run(end).run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT");
        server.connect().run(&format!("DELETE FROM p WHERE id = {id}"));
        session.run(&format!("INSERT INTO p VALUES ({id})"));
        assert_eq!([session.value(query), session.value("EXECUTE kept")], ["1500"; 2]);
        session.run("COMMIT; DISCARD PLANS");
    }
}

/// Those of all nodes with this name.
fn keys(plan: &Plan, name: &str) -> String {
    let nodes = plan.winnow_nodes().into_iter().filter(|(known, _)| known.ends_with(name));
    nodes.filter_map(|(_, node)| node["Keys"].as_str()).collect()
}

#[test]
fn null_safe_keys_are_hashed_in_every_kind_of_join() {
    let (_server, mut session) = start();
    session.run("SET winnow.semi_direction = forward").in_every_setting(|session, _, _| {
        for (column, form) in ["k", "t", "n", "v"].into_iter().zip([0, 1, 2, 0]) {
            let forms = [
                "p.@ IS NOT DISTINCT FROM c.@",
                "(p.@ = c.@ OR p.@ IS NULL AND c.@ IS NULL)",
                "(c.@ IS NULL AND p.@ IS NULL OR c.@ = p.@)",
            ];
            let on = format!("{} AND c.id < 300", forms[form].replace('@', column));
            for (node, rest) in [
                ("WinnowDedupSemi", format!("WHERE EXISTS (SELECT FROM c WHERE {on})")),
                ("WinnowAnti", format!("WHERE NOT EXISTS (SELECT FROM c WHERE {on})")),
                ("WinnowHashJoin", format!("JOIN c ON {on}")),
                ("WinnowHashJoin", format!("LEFT JOIN c ON {on}")),
                ("WinnowHashJoin", format!("FULL JOIN c ON {on} AND c.j = p.j")),
                ("WinnowNotIn", format!("WHERE j NOT IN (SELECT j FROM c WHERE {on})")),
            ] {
                let plan = session.check(node, &format!("SELECT count(*), sum(p.id) FROM p {rest}"));
                assert!(keys(&plan, node).contains("IS DISTINCT FROM"), "{rest}");
            }
        }
    });
    let full = "SELECT count(*) FROM p FULL JOIN c ON p.k IS NOT DISTINCT FROM c.k";
    assert_eq!(session.answer_in("force", full), session.answer_in("off", full));
}

#[test]
fn a_full_join_keeps_the_condition_that_makes_it_possible() {
    let (_server, mut session) = start();
    session.run("CREATE TABLE z AS SELECT i, i % 5 AS k FROM generate_series(1, 100) i; ANALYZE z");
    for on in ["a.i < b.k", "(a.i = b.i OR a.i = b.k)", "a.i = a.k AND a.i <= b.i", "coalesce(1, a.i) = b.k"] {
        let join = format!("z a FULL JOIN z b ON {on}");
        session.run(&format!(
            "CREATE OR REPLACE FUNCTION pairs() RETURNS TABLE (k int, j int) LANGUAGE sql STABLE AS 'SELECT a.k, b.i FROM {join}'"
        ));
        for query in [
            "SELECT count(*) FROM pairs() f WHERE EXISTS (SELECT FROM z WHERE z.i = f.k OR z.k = f.k)".into(),
            format!("SELECT sum((SELECT count(*) FROM {join} WHERE a.k = z.k AND now() IS NOT NULL)) FROM z"),
            format!("SELECT sum((SELECT count(*) FROM {join} WHERE a.k = z.k)) FROM z"),
            format!("SELECT sum((SELECT max(j) FROM (SELECT a.k, b.i AS j FROM {join}) s WHERE s.k = z.k)) FROM z"),
            format!("SELECT count(*) FROM z WHERE i = 7 OR EXISTS (SELECT FROM {join} WHERE a.k = z.i)"),
            format!("SELECT count(*) FROM z WHERE i NOT IN (SELECT a.i FROM {join} WHERE a.k = z.k)"),
        ] {
            let stocks = session.answer_in("off", &query);
            for mode in ["auto", "force"] {
                assert_eq!(session.answer_in(mode, &query), stocks, "{query}");
            }
        }
    }
}

#[test]
fn null_safe_keys_are_hashed_in_stocks_plan() {
    let (_server, mut session) = start();
    session.run(SERIAL);
    for (node, query) in [
        ("WinnowLookup", "SELECT id, (SELECT sum(id) FROM c WHERE c.k IS NOT DISTINCT FROM p.k) FROM p"),
        ("WinnowLookup", "SELECT id, (SELECT sum(id) FROM c WHERE c.t IS NOT DISTINCT FROM p.t AND c.j = p.j) FROM p"),
        (
            "WinnowHashJoin",
            "SELECT count(*) FROM p JOIN (SELECT * FROM c, generate_series(1, 9)) c ON c.j = p.j AND c.t IS NOT DISTINCT FROM p.t",
        ),
        ("WinnowAdaptiveJoin", "SELECT count(*) FROM p JOIN c ON c.k + 1 IS NOT DISTINCT FROM p.k"),
    ] {
        assert_eq!(session.answer_in("auto", query), session.answer_in("off", query), "{query}");
        assert!(keys(&session.explain("auto", "ANALYZE", query), node).contains("IS DISTINCT FROM"), "{query}");
    }
}

#[test]
fn each_arm_of_an_or_gets_a_probe_and_a_pair_comes_once() {
    let (_server, mut session) = start();
    session.run("DELETE FROM p WHERE id > 500; SET winnow.semi_direction = forward").in_every_setting(
        |session, is_parallel, _| {
            for (arms, on) in [
                (2, "(c.k = p.k OR c.p = p.id)"),
                (2, "p.id IN (c.k, c.p)"),
                (2, "c.p IN (p.id, p.k) AND c.j <> p.j"),
                (3, "(c.t = p.t AND c.j > 2 OR c.k IS NOT DISTINCT FROM p.k OR c.n = p.n AND c.v = p.v)"),
            ] {
                for (node, query) in [
                    ("WinnowHashJoin", format!("SELECT count(*), sum(p.id * c.id) FROM p JOIN c ON {on}")),
                    ("WinnowAnti", format!("SELECT id FROM p WHERE NOT EXISTS (SELECT FROM c WHERE {on})")),
                    ("WinnowMark", format!("SELECT id FROM p WHERE EXISTS (SELECT FROM c WHERE {on})")),
                ] {
                    let names = session.check(node, &query).joins();
                    assert_eq!(names.len(), arms, "{query}: {names:?}");
                }
                // The view gets a Gather of its own, and then even stock's first row varies.
                let first = format!("SELECT id, (SELECT t FROM barrier c WHERE {on} LIMIT 1) FROM p");
                for query in [
                    format!("SELECT count(*), sum(p.id * c.id) FROM p LEFT JOIN c ON {on}"),
                    format!("SELECT id, ARRAY(SELECT id FROM c WHERE {on}) FROM p"),
                ]
                .into_iter()
                .chain((!is_parallel).then_some(first))
                {
                    assert!(keys(&session.check("WinnowLookup", &query), "WinnowLookup").contains(" OR "), "{query}");
                }
            }
        },
    );
}

#[test]
fn an_exists_with_or_stays_whole_if_reading_it_twice_could_show() {
    let (_server, mut session) = start();
    let or = "(c.k = p.k OR c.p = p.id)";
    for (query, outcome) in [
        (format!("DELETE FROM p WHERE NOT EXISTS (SELECT FROM c WHERE {or})"), "c: rewritten"),
        (format!("DELETE FROM p WHERE EXISTS (SELECT FROM c WHERE {or})"), "c: a join would change how"),
        (format!("SELECT id FROM p WHERE EXISTS (SELECT FROM c WHERE {or} AND nextval('q') % 2 = 0)"), "c: volatile"),
        (
            format!("SELECT id FROM p WHERE EXISTS (SELECT FROM (TABLE c LIMIT 99) c WHERE {or})"),
            "c: the subquery could give",
        ),
        (
            format!("SELECT id FROM p WHERE NOT EXISTS (SELECT FROM barrier c WHERE {or} AND peek(c.j))"),
            "c: a join could raise",
        ),
    ] {
        assert_outcomes(&mut session, "EXISTS with OR", &[(&query, &[outcome])]);
    }
}
