//! Expressions and aggregates on batches, against PostgreSQL's own on the edges of each type.

use winnow_test::{SERIAL, Session};

use crate::server;

/// A table's name, its type and its values. It has every pair of those, as `a` and `b`.
const EDGES: [(&str, &str, &str); 10] = [
    ("i2", "int2", "-32768, -1, 0, 1, 7, 32767"),
    ("i4", "int4", "-2147483648, -7, -1, 0, 1, 46341, 2147483647"),
    ("i8", "int8", "-9223372036854775808, -1, 0, 3, 3037000500, 9007199254740993, 9223372036854775807"),
    (
        "nu",
        "numeric",
        "NaN, Infinity, -Infinity, 0, 0.00, 1, -1.0, 0.5, 3, 9999, 10000, 0.0001, -0.00005, 12345.678, 1e18, 1e-20, 1e35,
         66461399789245793645190353014017228.7, 1e-38, 1e-39, 1e100, 99999999999999999999.999999999999999",
    ),
    ("f8", "float8", "NaN, Infinity, -Infinity, 0, -0, 1.5, -3, 1e308, 1e-308, 5e-324"),
    ("f4", "float4", "NaN, -Infinity, 0, -0, 0.1, 3e38"),
    ("da", "date", "-infinity, infinity, 4714-11-24 BC, 0001-12-31 BC, 1900-02-28, 2000-01-01, 2024-02-29, 294277-01-01, 5874897-12-31"),
    (
        "ts",
        "timestamp",
        "-infinity, infinity, 4714-11-24 00:00 BC, 0001-03-01 12:00 BC, 1999-12-31 23:59:59.999999, 2100-03-01, 2024-12-30 01:02:03.5,
         294276-12-31 23:59:59",
    ),
    ("tx", "text", "\"\", a, \"a \", ab, abcab, é%, b_a"),
    ("bo", "bool", "true, false"),
];

const COMPARISONS: &str = "a < b; a <= b; a = b; a <> b; a >= b; a > b; a IS NULL; coalesce(a, b); nullif(a, b); CASE a WHEN b THEN a ELSE b END";
const ARITHMETIC: &str =
    "a + b; a - b; a * b; a / b; CASE WHEN b <> 0 THEN a / b END; b = 0 OR a / b > 1; b <> 0 AND a / b > 1";
const INTEGER: &str = "a % b; -a; a / 7; a % 3; a::int2; a::int4; a::int8 + 1; a::numeric; a::float8; a + 1::int2; 1::int8 - a; a < 0::int8;
    a IN (0, 1); a NOT IN (1, 2, 3, 4, 5, 6, 7, 8, 9, -1); a < ANY ('{0, 2}')";

const EXPRESSIONS: [(&str, &[&str]); 10] = [
    ("i2", &[COMPARISONS, ARITHMETIC, INTEGER]),
    ("i4", &[COMPARISONS, ARITHMETIC, INTEGER]),
    ("i8", &[COMPARISONS, ARITHMETIC, INTEGER]),
    ("nu", &[COMPARISONS, ARITHMETIC, "a * (1 - b) * 1.10; a IN (0.0, 1e18); a > 0.5; a + 1;
        CASE WHEN a > 1 THEN a * b WHEN b > 1 AND a / b < 0 THEN a - b ELSE coalesce(a + 1, b * 2, 0) END"]),
    ("f8", &[COMPARISONS, ARITHMETIC, "a = 'NaN'; a IN (0, 1.5)"]),
    ("f4", &[COMPARISONS, "a::float8; a < 0.1::float8"]),
    (
        "da",
        &[
            COMPARISONS,
            "a - b; a + 1; a - 1; a::timestamp; a < b::timestamp; a <= timestamp '2000-01-01'; a >= timestamp '2000-01-01 00:00:01';
             a = timestamp 'infinity'; timestamp '2000-01-01' < a; extract(year FROM a); extract(month FROM a); extract(day FROM a)",
        ],
    ),
    (
        "ts",
        &[
            COMPARISONS,
            "a::date; a > b::date; date_trunc('second', a); date_trunc('HOUR', a); date_trunc('day', a); date_trunc('week', a);
             date_trunc('month', a); date_trunc('quarter', a); date_trunc('year', a); extract(year FROM a); extract(quarter FROM a)",
        ],
    ),
    (
        "tx",
        &["a = b; a <> 'a'; a::bpchar = b::bpchar; a::bpchar <> 'a '; a IN ('', 'ab'); a NOT IN ('1', '2', '3', '4', '5', '6', '7', '8', 'a');
           a LIKE 'a%'; a LIKE '%b'; a NOT LIKE '%a%b%'; a LIKE 'ab%ab'; a LIKE 'a%a'; a LIKE ''; a LIKE '%'; a LIKE '_\\%'; a::bpchar LIKE 'a';
           coalesce(a, b, 'c'); nullif(a, 'a'); CASE WHEN a = 'a' THEN b WHEN b = 'a' THEN 'z' END"],
    ),
    (
        "bo",
        &[COMPARISONS, "a AND b; a OR b; NOT a; a IS TRUE; a IS NOT TRUE; a IS FALSE; a IS NOT FALSE; a IS UNKNOWN; a IS NOT UNKNOWN; a::int"],
    ),
];

fn create_edges(session: &mut Session) {
    for (table, kind, values) in EDGES {
        let values = format!("unnest('{{{values}, NULL}}'::{kind}[])");
        session.run(&format!(
            "CREATE TABLE {table} AS SELECT (row_number() OVER ())::int AS id, a, b FROM {values} a, {values} b"
        ));
    }
    session.run(SERIAL).run(
        "SET enable_sort = off;
         CREATE FUNCTION outcome(mode text, query text) RETURNS text LANGUAGE plpgsql AS $$
         DECLARE result record; top text;
         BEGIN
             PERFORM set_config('winnow.mode', mode, true);
             EXECUTE 'EXPLAIN ' || query INTO top;
             ASSERT mode = 'off' OR top LIKE '%WinnowAggregate%', top;
             EXECUTE query INTO result;
             RETURN result::text;
         EXCEPTION WHEN data_exception THEN RETURN SQLERRM;
         END $$",
    );
}

/// For each row or group by itself, so that each error is compared too. Returns how many of them failed.
fn assert_each_agrees(session: &mut Session, keys: &str, query: &str) -> usize {
    let run = |mode: &str| format!("outcome('{mode}', replace($q${query}$q$, '#', id::text))");
    let outcomes = session.rows(&format!("SELECT id, {}, {} FROM ({keys}) k", run("off"), run("force")));
    for outcome in &outcomes {
        let [_, stock, ours] = outcome.split('|').collect::<Vec<_>>()[..] else { panic!("{outcome}") };
        assert_eq!(ours, stock, "{outcome} in {query}");
    }
    outcomes.iter().filter(|outcome| !outcome.ends_with(')')).count()
}

#[test]
fn each_expression_gives_stocks_value_or_error_for_each_pair_of_edges() {
    let server = server("");
    let (mut session, mut errors) = (server.connect(), 0);
    create_edges(&mut session);
    for (table, lists) in EXPRESSIONS {
        for expr in lists.iter().flat_map(|list| list.split(';')) {
            // A key that is not grouped by comes out as it was computed.
            let query = format!("SELECT {expr}, count(*) FROM {table} WHERE id = # GROUP BY 1");
            errors += assert_each_agrees(&mut session, &format!("SELECT id FROM {table}"), &query);
        }
    }
    assert!(errors > 300, "{errors}");
}

#[test]
fn long_branches_run_for_the_rows_that_reach_them() {
    let server = server("");
    let mut session = server.connect();
    create_edges(&mut session);
    session.run(
        "CREATE TABLE t AS SELECT i, nullif(i % 100, 50) AS g, (i % 7)::numeric AS n FROM generate_series(1, 3000) i",
    );
    let mut errors = 0;
    // Few rows get past the first test, or most do. A divisor is zero in an arm that no row reaches, or that some do.
    for (first, zero) in [(90, 89), (90, 97), (5, 4), (5, 98)] {
        let each = |part: &dyn Fn(i32) -> String, glue: &str| Vec::from_iter((90..99).map(part)).join(glue);
        let arms = each(&|arm| format!("WHEN g = {arm} THEN i * {arm} / (g - {zero})"), " ");
        let tests = each(&|arm| format!("(g <> {arm} OR i / (g - {zero}) > 3)"), " AND ");
        let values = each(&|arm| format!("CASE WHEN g = {arm} THEN i / (g - {zero}) END"), ", ");
        for expr in [
            format!("CASE WHEN g < {first} THEN 1 {arms} WHEN g IS NULL THEN coalesce(g, 3) ELSE (n > 2)::int END"),
            format!("CASE WHEN g < {first} THEN n {arms} ELSE n * i END"),
            format!("(g < {first} OR {tests})::int"),
            format!("coalesce(CASE WHEN g < {first} THEN 0 END, {values}, g)"),
        ] {
            errors += assert_each_agrees(
                &mut session,
                "SELECT 0 AS id",
                &format!("SELECT sum({expr}), count({expr}) FROM t"),
            );
        }
    }
    assert_eq!(errors, 8);
}

#[test]
fn each_condition_keeps_stocks_rows_of_a_whole_page() {
    let server = server("");
    let mut session = server.connect();
    create_edges(&mut session);
    for (table, lists) in EXPRESSIONS {
        for expr in lists.iter().flat_map(|list| list.split(';')) {
            for test in [format!("({expr}) IS NOT NULL"), format!("id % 2 = 0 AND ({expr}) = ({expr})")] {
                assert_each_agrees(
                    &mut session,
                    "SELECT 0 AS id",
                    &format!("SELECT sum(id) FROM {table} WHERE {test} AND id > #"),
                );
            }
        }
    }
}

#[test]
fn each_aggregate_gives_stocks_result_or_error_for_each_pair_of_edges() {
    let server = server("");
    let mut session = server.connect();
    create_edges(&mut session);
    for (table, ..) in EDGES {
        let functions = match table {
            "bo" => "count bool_and bool_or every",
            "da" | "ts" | "tx" => "count min max",
            // Stock's average of doubles overflows in a sum of squares that it has no use for.
            "f8" => "count sum min max",
            _ => "count sum avg min max",
        };
        for function in functions.split(' ') {
            let query = format!("SELECT {function}(x) FROM {table}, unnest(ARRAY[a, b, b]) x WHERE id = #");
            assert_each_agrees(&mut session, &format!("SELECT id FROM {table}"), &query);
        }
    }
}

#[test]
fn every_day_of_four_centuries_has_stocks_calendar() {
    let server = server("");
    let mut session = server.connect();
    session.run("CREATE TABLE days AS SELECT timestamp '1799-06-01 08:00' + i * interval '1 day' AS t FROM generate_series(0, 147000) i");
    let parts = "date_trunc('week', t), date_trunc('month', t), date_trunc('quarter', t), extract(year FROM t), extract(day FROM t) > 27";
    session.check(
        "WinnowAggregate",
        &format!("SELECT {parts}, min(t), sum(extract(day FROM t)) FROM days GROUP BY 1, 2, 3, 4, 5"),
    );
}

/// Whole batches of one scale run on words, until a row overflows one, has another scale or has too many digits.
#[test]
fn numerics_of_one_scale_have_stocks_digits() {
    let server = crate::server("");
    let mut session = server.connect();
    session.run(
        "CREATE TABLE prices AS
         SELECT i / 700 AS part, nullif(i % 9 - 4, 3) AS n, (nullif(i % 31, 5) - 15)::numeric(4, 0) AS whole,
             (hashint4(i) % 10 ^ (i / 700 % 10)::numeric * 10 ^ (i / 2800)::numeric / 100)::numeric(30, 2) AS cents,
             CASE WHEN i % 2500 = 0 THEN 'NaN' WHEN i % 1900 = 0 THEN 1.5 ELSE round((i % 97 - 48) / 1e9, 11) END AS tiny
         FROM generate_series(1, 28000) i",
    );
    for value in [
        "cents",
        "cents * cents",
        "cents * whole * (1 - tiny)",
        "cents + tiny - n",
        "1e-19 - whole",
        "cents - 0.005",
        "cents / 7",
        "(cents / 7)::text::numeric * -1.8",
    ] {
        let calls = format!(
            "sum({value}), max({value}), count(*) FILTER (WHERE {value} > whole), sum(CASE WHEN n > 0 THEN {value} ELSE cents END)"
        );
        session.check("WinnowAggregate", &format!("SELECT part, {calls} FROM prices WHERE cents <> 0.1 GROUP BY 1"));
    }
}
