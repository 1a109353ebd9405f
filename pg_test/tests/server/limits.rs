//! At and past the stated limits, and keys that hash badly.

use crate::with_tables;

#[test]
fn more_than_64_columns_go_to_stock() {
    let (_server, mut session) = with_tables();
    for width in [64, 65] {
        let columns = (0..width).map(|shift| format!("id >> {}", shift % 9)).collect::<Vec<_>>().join(", ");
        for query in [
            format!("SELECT id FROM a WHERE id < 99 AND ({columns}) NOT IN (SELECT {columns} FROM b WHERE id > 50)"),
            format!("SELECT {columns} FROM a WHERE id < 99 EXCEPT SELECT {columns} FROM b WHERE id > 50"),
        ] {
            session.run("SET work_mem = '64kB'");
            assert_eq!(session.answer_in("force", &query), session.answer_in("off", &query));
            assert_eq!(session.explain("force", "COSTS", &query).joins().is_empty(), width == 65, "{query}");
        }
    }
    let equalities = (0..70).map(|n| format!("a.id + {n} = b.id + {n}")).collect::<Vec<_>>().join(" AND ");
    session.run("RESET work_mem").check("WinnowHashJoin", &format!("SELECT a.t FROM a JOIN b ON {equalities}"));
}

#[test]
fn a_long_chain_of_set_operations_takes_several_nodes() {
    let (_server, mut session) = with_tables();
    let chain: String = (0..99).map(|n| format!(" EXCEPT SELECT {n} * id FROM b WHERE id < 3")).collect();
    let query = format!("SELECT id FROM a WHERE id < 300{chain}");
    assert_eq!(session.answer_in("force", &query), session.answer_in("off", &query));
    assert_eq!(session.explain("force", "COSTS", &query).names().len(), 2);
}

#[test]
fn a_query_may_be_as_deep_as_stock_allows() {
    let (_server, mut session) = with_tables();
    session.run("CREATE TABLE few AS SELECT id FROM a WHERE id < 9; ANALYZE few; SET statement_timeout = '60s'");
    // A smaller stack keeps the search for stock's limit short.
    session.run("SET max_stack_depth = '600kB'; SET join_collapse_limit = 1");
    for (before, after) in [
        ("SELECT id FROM few WHERE id NOT IN (", ")"),
        ("SELECT id FROM few WHERE id = 1 OR id IN (", ")"),
        ("SELECT id FROM few JOIN (", " OFFSET 0) s USING (id)"),
        ("TABLE few EXCEPT (", ")"),
    ] {
        let query = |depth: usize| format!("{}TABLE few{}", before.repeat(depth), after.repeat(depth));
        assert!(!session.explain("force", "COSTS", &query(20)).names().is_empty(), "{before}");
        let depths: Vec<usize> = (1..30).map(|step| 50 * step).collect();
        let taken = depths.partition_point(|&depth| session.answer_in("off", &query(depth)).code() == "00000");
        for depth in [20, 60, depths[taken - 1] * 9 / 10] {
            let query = query(depth);
            assert_eq!(session.answer_in("force", &query), session.answer_in("off", &query), "{depth} times {before}");
        }
    }
}

#[test]
fn keys_that_hash_badly_still_finish() {
    let (_server, mut session) = with_tables();
    session.run(
        "CREATE FUNCTION same(int, int) RETURNS bool LANGUAGE internal IMMUTABLE STRICT PARALLEL SAFE AS 'int4eq';
         CREATE FUNCTION constant(int) RETURNS int LANGUAGE internal IMMUTABLE STRICT PARALLEL SAFE AS 'int4_bool';
         CREATE OPERATOR === (LEFTARG = int, RIGHTARG = int, FUNCTION = same, COMMUTATOR = ===, HASHES);
         CREATE OPERATOR CLASS constant_ops FOR TYPE int USING hash AS OPERATOR 1 ===, FUNCTION 1 constant(int)",
    );
    session.in_every_setting(|session, _, _| {
        session.check(
            "WinnowHashJoin",
            "SELECT a.id, b.t FROM a JOIN b ON a.id === b.id WHERE a.id < 2000 AND b.id < 2000",
        );
        session.check(
            "WinnowHashJoin",
            "SELECT a.id FROM a JOIN b ON a.id::int8 << 48 = b.id::int8 << 48 WHERE a.id < 2000",
        );
        let plan = session.check("WinnowHashJoin", "SELECT FROM a JOIN b ON nullif(a.id, a.id) = nullif(b.id, b.id)");
        assert_eq!(plan.count("WinnowHashJoin", "Disk Used"), 0);
    });
}

/// Expressions whose depth grows with each repetition of `@`, in each place that we walk or copy.
const DEEP_EXPRESSIONS: [(&str, &str); 6] = [
    ("SELECT id@ + (SELECT 1) FROM few", " + id"),
    ("SELECT id FROM few WHERE id@ NOT IN (SELECT 2 * id FROM few)", " | id"),
    ("SELECT id FROM few x WHERE id = 1 OR EXISTS (SELECT FROM few y WHERE y.id = x.id@)", " | x.id"),
    ("SELECT count(*)@ FROM few GROUP BY id HAVING id NOT IN (SELECT 2 * id FROM few)", " | 1"),
    ("SELECT FROM few WHERE id NOT IN (SELECT id FROM few WHERE id > 1@)", " + 0"),
    ("SELECT FROM few x JOIN few y ON x.id = y.id@", " | y.id"),
];

#[test]
fn an_expression_may_be_as_deep_as_stock_allows() {
    let (_server, mut session) = with_tables();
    session.run("CREATE TABLE few AS SELECT id FROM a WHERE id < 9; SET statement_timeout = '60s'");
    for (form, step) in DEEP_EXPRESSIONS {
        let query = |depth: usize| form.replace('@', &step.repeat(depth));
        let depths: Vec<usize> = (1..300).map(|hundreds| 100 * hundreds).collect();
        let taken = depths.partition_point(|&depth| session.answer_in("off", &query(depth)).code() == "00000");
        let (deepest, too_deep) = (query(depths[taken - 1] - 50), query(30_000));
        assert_eq!(session.answer_in("force", &deepest), session.answer_in("off", &deepest), "{form}");
        assert_eq!(
            session.explain("force", "COSTS", &deepest).names().is_empty(),
            form.contains("(SELECT 1)"),
            "{form}"
        );
        assert_eq!(session.answer_in("force", &format!("DO $$ BEGIN EXECUTE '{too_deep}'; END $$")).code(), "54001");
    }
}

#[test]
fn nodes_nest_through_functions_and_with_queries() {
    let (_server, mut session) = with_tables();
    session.run(winnow_test::SERIAL).run(
        "CREATE TABLE few AS SELECT id FROM a WHERE id < 9; ANALYZE few;
         CREATE FUNCTION nested(n int) RETURNS int STABLE LANGUAGE plpgsql AS $$ BEGIN IF n = 0 THEN RETURN 0; END IF;
         RETURN (SELECT count(*) FROM few x JOIN few y USING (id) WHERE y.id <> 1 OR nested(n - y.id) >= 0); END $$",
    );
    session
        .check("WinnowHashJoin", "SELECT FROM few x JOIN few y USING (id) WHERE y.id <> 1 OR nested(250 - y.id) >= 0");
    for (step, count) in
        [("JOIN few USING (id)", 90), ("JOIN few USING (id)", 900), ("WHERE id NOT IN (SELECT 0 FROM few)", 900)]
    {
        let chain: String =
            (1..=count).map(|n| format!(", c{n} AS MATERIALIZED (SELECT id FROM c{} {step})", n - 1)).collect();
        let query = format!("WITH c0 AS (TABLE few){chain} TABLE c{count}");
        assert_eq!(session.answer_in("force", &query), session.answer_in("off", &query), "{count} times {step}");
        assert_eq!(session.explain("force", "COSTS", &query).joins().len() <= 1, count > 100);
    }
}
