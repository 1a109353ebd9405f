//! GROUP BY, plain aggregates, DISTINCT and UNION.

use winnow_test::{PARALLEL, SERIAL};

use crate::{name, server, with_tables};

const AGGREGATE: &str = "WinnowAggregate";
const DISTINCT: &str = "WinnowDistinct";
const UNION: &str = "WinnowUnion";

#[test]
fn every_aggregate_gives_stocks_result_for_every_kind_of_key() {
    let (_server, mut session) = with_tables();
    let all = "count(*), count(j), sum(j), avg(j), sum(k), avg(k), sum(n * j - 1), avg(n), min(k), max(id + j), min(t), max(v),
               bool_and(j > 0), bool_or(j > 9), sum(j::float8), avg(j::float4), sum(j::float4), count(*) FILTER (WHERE j > 4)";
    session.in_every_setting(|session, is_parallel, is_short| {
        let node = name(AGGREGATE, is_parallel);
        for keys in ["k", "t, j", "u", "n", "id % 7, j IS NULL", "to_jsonb(id % 9000)", "ARRAY[j, id % 900]"] {
            let plan =
                session.check(&node, &format!("SELECT {keys}, {all} FROM a GROUP BY {keys} HAVING count(*) < 9000"));
            assert_eq!(plan.count(&node, "Disk Used") > 0, is_short && !keys.contains('7'), "{keys}");
        }
        for source in ["a", "a WHERE id < 0", "a WHERE k NOT IN (SELECT k FROM b)"] {
            session.check(&node, &format!("SELECT {all} FROM {source}"));
        }
        session.check(&node, "SELECT count(*) FROM a WHERE j = 99 GROUP BY j");
    });
}

#[test]
fn the_spread_of_integers_has_stocks_digits() {
    let (_server, mut session) = with_tables();
    let calls = ["stddev", "stddev_samp", "stddev_pop", "variance", "var_samp", "var_pop"];
    session.in_every_setting(|session, is_parallel, _| {
        for value in
            ["j", "j::int2", "hashint4(id)", "hashint4(id) >> id % 31", "-2147483648 + id % 2", "(id = 5)::int"]
        {
            let all = calls.map(|call| format!("{call}({value})")).join(", ");
            for rest in ["GROUP BY id % 3000", "GROUP BY id % 15000", "", "WHERE id < 0"] {
                session.check(&name(AGGREGATE, is_parallel), &format!("SELECT {all} FROM a {rest}"));
            }
        }
    });
}

#[test]
fn groups_are_sorted_instead_of_their_rows() {
    let (_server, mut session) = with_tables();
    // The planner expects few rows, and a group for each.
    let groups = "FROM a WHERE id % 2 = 0 GROUP BY t, j";
    for settings in [SERIAL, PARALLEL] {
        for query in [
            format!("SELECT t, j, sum(n) {groups} ORDER BY t, j"),
            format!("SELECT j, rank() OVER (PARTITION BY j ORDER BY sum(n)), sum(count(*)) OVER (ORDER BY t) {groups}"),
            format!("SELECT rank() OVER (ORDER BY t, generate_series(1, 2)) {groups}"),
        ] {
            let plan = session.run(settings).explain("auto", "COSTS", &query);
            assert!(plan.winnow_nodes().iter().any(|(name, _)| name.ends_with(AGGREGATE)), "{query}: {:#}", plan.0);
            let stocks = session.answer_in("off", &query);
            ["auto", "force"].iter().for_each(|mode| assert_eq!(session.answer_in(mode, &query), stocks, "{query}"));
        }
    }
}

#[test]
fn a_sorted_plan_that_wins_by_its_order_keeps_unread_groups_from_failing() {
    let (_server, mut session) = with_tables();
    session.run(
        "CREATE TABLE many AS SELECT i AS id FROM generate_series(1, 30000) i;
         CREATE TABLE few AS SELECT i AS id FROM generate_series(1, 5) i; CREATE UNIQUE INDEX ON few (id); ANALYZE many, few",
    );
    let mut answered = 0;
    for calls in ["", ", count(*)"] {
        let groups = format!("(SELECT id, 1 / (id - 20000) {calls} FROM many GROUP BY id ORDER BY id) g");
        for query in
            [format!("SELECT * FROM {groups} LIMIT 5"), format!("SELECT g.* FROM few JOIN {groups} USING (id)")]
        {
            let stocks = session.answer_in("off", &query);
            // Older servers hash the groups for the join, and so fail too.
            if stocks.code() == "00000" {
                assert_eq!(session.answer_in("auto", &query), stocks, "{query}");
                answered += 1;
            }
        }
    }
    assert!(answered > 0);
}

#[test]
fn distinct_arguments_are_counted_once_in_each_group() {
    let (_server, mut session) = with_tables();
    session.in_every_setting(|session, is_parallel, _| {
        let calls = "count(DISTINCT t), count(*), sum(DISTINCT j), avg(DISTINCT k), count(DISTINCT n) FILTER (WHERE j > 2), max(t)";
        for rest in ["a GROUP BY id % 3000", "a GROUP BY j", "a", "a WHERE id < 0"] {
            session.check(&name(AGGREGATE, is_parallel), &format!("SELECT {calls} FROM {rest}"));
        }
    });
}

#[test]
fn distinct_and_union_return_each_row_once() {
    let (_server, mut session) = with_tables();
    session.in_every_setting(|session, is_parallel, is_short| {
        for (node, query) in [
            (DISTINCT, "SELECT DISTINCT t, j FROM a"),
            (DISTINCT, "SELECT DISTINCT ON (k) * FROM a ORDER BY k, j DESC NULLS LAST, t, n DESC, id"),
            (DISTINCT, "SELECT DISTINCT ON (u) v, t FROM a ORDER BY u, v, j NULLS FIRST, id"),
            (DISTINCT, "SELECT DISTINCT ON (k) id, t FROM a ORDER BY k, id % 3 DESC, j, -id"),
            (UNION, "SELECT count(*), sum(j) FROM (SELECT t, id % 50 AS j FROM a UNION SELECT t, j FROM b) s"),
            (UNION, "SELECT k, j FROM a UNION SELECT k, j FROM b UNION ALL SELECT 1, NULL FROM b UNION SELECT id, id FROM b"),
            (UNION, "(SELECT id FROM a UNION SELECT j FROM b) EXCEPT SELECT n FROM a WHERE n < 0"),
        ] {
            let node = name(node, is_parallel);
            assert_eq!(session.check(&node, query).count(&node, "Disk Used") > 0, is_short, "{query}");
        }
    });
}

#[test]
fn equal_containers_are_one_group_however_they_are_stored() {
    let server = server("");
    let mut session = server.connect();
    session.run(
        r#"CREATE TABLE docs AS SELECT j::jsonb FROM unnest(ARRAY['1', '1.0', '[1]', '[1.00]', '[[1]]', '[]', '{}', '"1"', 'null', 'true', 'false',
               '{"a": [1, {"b": 2.50}], "c": "x"}', '{"c": "x", "a": [1.0, {"b": 2.5}]}', '{"a": [1], "b": []}', '{"a": [], "b": [1]}', NULL]) j;
           INSERT INTO docs SELECT jsonb_object_agg('k' || i, round(i, scale)) FROM generate_series(1, 700) i, generate_series(0, 2) scale GROUP BY scale;
           CREATE TABLE lists AS SELECT x::int[] AS i, x::text[] AS t, x::numeric[] AS n
           FROM unnest(ARRAY['{}', '{1}', '[0:0]={1}', '{{1}}', '{NULL}', '{1,NULL}', '{NULL,1}', '{1,22}', '{12,2}', '{1,22}', NULL]) x;
           INSERT INTO lists VALUES ('{1,NULL}', '{1,NULL}', '{1.0,NULL}'); UPDATE lists SET i[2] = 22, t[2] = '22', n[2] = 22.00 WHERE n[1]::text = '1.0'"#,
    );
    for (table, column, groups) in
        [("docs", "j", "14"), ("lists", "i", "10"), ("lists", "t", "10"), ("lists", "n", "10")]
    {
        let query = format!("SELECT count(*) FROM (SELECT DISTINCT {column} FROM {table}) s");
        session.check(DISTINCT, &query);
        assert_eq!(session.value(&query), groups, "{column}");
        session.check("WinnowHashJoin", &format!("SELECT count(*) FROM {table} x JOIN {table} y USING ({column})"));
    }
}

#[test]
fn a_numeric_that_is_no_decimal_is_still_exact() {
    let server = server("");
    let mut session = server.connect();
    session.run(
        "CREATE TABLE odd AS SELECT g, n::numeric FROM generate_series(0, 2999) g, unnest(ARRAY['0', '0.000', '-1.5', '6e35', '6e35', '1e-50', '1e200', 'NaN',
             '-1e200', '-1e-50', '-9999.9999e60', '9999.99991e60', '0e-60', '123456789e-45',
             'Infinity', '-Infinity', '99999999999999999999999999999999999', '0.00000000000000000000000000000000001', NULL]) WITH ORDINALITY u(n, i)
         WHERE hashint4(g * 100 + i::int) % 4 = 0;
         INSERT INTO odd SELECT 1, repeat('12345', 4000)::numeric; ANALYZE",
    );
    session.in_every_setting(|session, _, _| {
        session.check(
            AGGREGATE,
            "SELECT g, sum(n), avg(n), sum(n * n - 1), trim_scale(min(n)), trim_scale(max(n)) FROM odd GROUP BY g",
        );
    });
}

#[test]
fn only_a_row_that_stock_would_add_can_fail() {
    let (_server, mut session) = with_tables();
    for harmless in [
        "sum(id * 200000) FILTER (WHERE id < 9000)",
        "max(id * 107374 + j) FILTER (WHERE j IS NULL)",
        "sum(CASE WHEN j <> 0 THEN id / j END)",
        "count(*) FILTER (WHERE j = 0 OR n / j > 1)",
    ] {
        session.check(AGGREGATE, &format!("SELECT {harmless} FROM a"));
    }
    session.check(AGGREGATE, "SELECT j FROM a GROUP BY j HAVING sum(id) / sum(j) + 1 + 1 > 1 AND sum(j) <> 0");
    let filtered = "SELECT count(*) FROM a LEFT JOIN b USING (id) WHERE coalesce(b.n, 1) * 1e30 * a.n > a.id";
    session.check(AGGREGATE, filtered);
    assert_eq!(session.answer_in("force", &filtered.replace("* 1e30", "/ a.j")).code(), "22012");
    // An error in a worker has one more line of context.
    session.run(SERIAL);
    for failing in
        ["sum(id * 200000)", "min(k * id)", "count(-2147483640 - j)", "sum(n / j)", "sum(1e305::float8 + id)"]
    {
        let query = format!("SELECT {failing} FROM a");
        session.explain("force", "COSTS", &query).node(AGGREGATE);
        let ours = session.answer_in("force", &query);
        assert!(ours.code().starts_with("22") && ours == session.answer_in("off", &query), "{failing}: {ours:?}");
    }
}

#[test]
fn groups_that_a_sorted_plan_never_reaches_raise_no_error() {
    let (_server, mut session) = with_tables();
    session.run(SERIAL).run("CREATE INDEX ON a (id); ANALYZE a");
    for query in [
        "SELECT id, sum(1 / (id - 500)) FROM a GROUP BY id ORDER BY id LIMIT 3",
        "SELECT id, count(*) FROM a GROUP BY id ORDER BY id LIMIT 3",
        "SELECT DISTINCT id FROM a WHERE 1 / (id - 500) <= 0 ORDER BY id LIMIT 3",
    ] {
        assert!(session.explain("force", "ANALYZE", query).winnow_nodes().is_empty(), "{query}");
    }
}

#[test]
fn a_function_that_is_never_called_still_needs_its_privilege() {
    let (_server, mut session) = with_tables();
    session.run("CREATE ROLE reader; GRANT SELECT ON a, b TO reader; SET winnow.mode = force; PREPARE totals AS SELECT sum(n) FROM a");
    session.run("EXECUTE totals; REVOKE EXECUTE ON FUNCTION texteq, int4mul, sum(numeric) FROM PUBLIC");
    for query in [
        "SELECT count(*) FILTER (WHERE t = 'w1') FROM a",
        "SELECT sum(j * 2) FROM a",
        "SELECT sum(n) FROM a",
        "EXECUTE totals",
    ] {
        assert_eq!(session.answer(&format!("SET LOCAL ROLE reader; {query}")).code(), "42501", "{query}");
    }
}

#[test]
fn a_rescan_reads_the_input_again_only_if_that_may_differ() {
    let (_server, mut session) = with_tables();
    session
        .run(SERIAL)
        .run("SET enable_material = off; SET winnow.enable_lookup = off; SET winnow.enable_adaptive_join = off");
    let kept =
        "SELECT x, c FROM generate_series(1, 9) x LEFT JOIN (SELECT j, count(*) AS c FROM a GROUP BY j) g ON j < x";
    let plan = session.check(AGGREGATE, kept);
    assert_eq!(
        (plan.count(AGGREGATE, "Actual Loops"), plan.nodes().last().map(|scan| &scan["Actual Loops"] == 9)),
        (9, Some(false))
    );
    for changing in ["sum(id + x) FROM a", "count(DISTINCT t) FROM a WHERE j < x", "count(*) FROM a HAVING min(id) < x"]
    {
        session.check(AGGREGATE, &format!("SELECT x, (SELECT {changing}) FROM generate_series(1, 4) x"));
    }
    session.run(PARALLEL).check(&name(AGGREGATE, true), kept);
}

#[test]
fn a_write_gets_the_serial_form() {
    let (_server, mut session) = with_tables();
    let update =
        "UPDATE b SET id = total FROM (SELECT j, sum(id) AS total FROM a GROUP BY j) g WHERE g.j = b.j RETURNING b.id";
    assert_eq!(session.run(PARALLEL).check(AGGREGATE, update).node(AGGREGATE)["Parallel Aware"], false);
}

#[test]
fn a_correlated_aggregate_is_grouped_once() {
    let (_server, mut session) = with_tables();
    session.run("CREATE TABLE few AS SELECT * FROM a WHERE id % 100 = 7; CREATE TABLE other AS SELECT * FROM b WHERE id < 2000; ANALYZE");
    session.in_every_setting(|session, _, _| {
        for query in [
            "SELECT id FROM few f WHERE n > (SELECT 0.4 * avg(n) FROM other o WHERE o.j = f.j)",
            "SELECT id, (SELECT count(*) + f.id FROM other o WHERE f.k = o.k AND o.j > 2), (SELECT max(t) FROM other o WHERE o.n = f.n) FROM few f",
            "SELECT id FROM few f WHERE j <> 1 AND (SELECT coalesce(sum(id), -1) FROM other o WHERE o.t = f.t AND o.id % 2 = f.k % 2) < 0",
        ] {
            let plan = session.check(AGGREGATE, query);
            assert!(plan.nodes().iter().all(|node| node["Parent Relationship"] != "SubPlan"), "{query}");
        }
    });
    // A group that nobody asks for would fail, and an inequality has no groups.
    for stays in ["sum(1 / (id - 1999)) FROM other o WHERE o.id = f.id", "sum(id) FROM other o WHERE o.j < f.j"] {
        let plan = session.check(AGGREGATE, &format!("SELECT (SELECT {stays}) FROM few f"));
        assert!(plan.nodes().iter().any(|node| node["Parent Relationship"] == "SubPlan"), "{stays}");
    }
}

#[test]
fn a_group_that_nobody_asks_for_is_not_tested() {
    let (_server, mut session) = with_tables();
    session.run("CREATE TABLE few AS SELECT id FROM a WHERE id <= 10; ANALYZE few");
    for condition in [
        "(SELECT max(b.id) * 1000000 FROM b WHERE b.id = few.id) > 5",
        "id = (SELECT min(id) << 1 FROM b WHERE b.id = few.id) * 500000",
    ] {
        session.check(AGGREGATE, &format!("SELECT id FROM few WHERE {condition}"));
    }
    let count = "(SELECT count(*) FROM b WHERE b.j = f.id)";
    let mut stay = vec![
        format!("SELECT coalesce(id, {count}) FROM few f"),
        format!("SELECT id FROM few f WHERE id > 0 OR {count} > 1"),
        format!("SELECT {count} FROM (TABLE few ORDER BY id DESC LIMIT 5) f"),
    ];
    if session.try_run("ALTER TABLE b ADD v2 int GENERATED ALWAYS AS (1 / (id - 999)) VIRTUAL").is_ok() {
        stay.push("SELECT (SELECT sum(v2) FROM b WHERE b.id = f.id) FROM few f".into());
    }
    for query in stay {
        let plan = session.explain("force", "ANALYZE", &query);
        assert!(plan.nodes().iter().any(|node| node["Parent Relationship"] == "SubPlan"), "{query}");
    }
}

#[test]
fn no_worker_is_started_where_that_would_run_a_failing_init_plan() {
    let (_server, mut session) = with_tables();
    session.run("SET min_parallel_table_scan_size = 0; SET parallel_setup_cost = 0");
    session.check(AGGREGATE, "SELECT count(DISTINCT t) FROM a WHERE id >= 0 OR id = (SELECT id FROM b)");
}

#[test]
fn nested_lists_take_no_time_to_compile() {
    let (_server, mut session) = with_tables();
    let list = Vec::from_iter((0..16).map(|value| format!("{value}.5"))).join(", ");
    let nested = (0..7).fold("n".to_owned(), |inner, _| format!("CASE WHEN {inner} IN ({list}) THEN 1.5 ELSE 2.5 END"));
    session.run("SET statement_timeout = '60s'").check(AGGREGATE, &format!("SELECT sum({nested}) FROM a"));
}

#[test]
fn winnow_explain_says_why_a_grouping_stays_with_stock() {
    let (_server, mut session) = with_tables();
    for (query, outcome) in [
        ("SELECT j, count(*) FROM a GROUP BY j", "GROUP BY|WinnowAggregate"),
        ("SELECT k FROM a UNION SELECT k FROM b", "UNION|WinnowUnion"),
        ("SELECT DISTINCT ON (j) * FROM a ORDER BY j, id", "DISTINCT ON|WinnowDistinct"),
        ("SELECT j, count(*) FROM a GROUP BY ROLLUP (j, current_date)", "GROUP BY|grouping sets"),
        (
            "SELECT percentile_disc(0.5) WITHIN GROUP (ORDER BY id) FROM a",
            "aggregate|an aggregate that does not run on batches",
        ),
        ("SELECT DISTINCT v FROM a", "DISTINCT|a key's type"),
        ("SELECT DISTINCT ON (j) * FROM (TABLE a ORDER BY j, id) s", "DISTINCT ON|DISTINCT ON may rely"),
        ("SELECT DISTINCT j, rank() OVER (ORDER BY j) FROM a", "DISTINCT|limit: DISTINCT beside a window"),
        ("SELECT DISTINCT j FROM a WHERE random() < 2", "DISTINCT|volatile"),
    ] {
        let found = session.value(&format!("SELECT kind, coalesce(node, reason) FROM winnow.explain($${query}$$)"));
        assert!(found.starts_with(outcome), "{found} for {query}");
    }
}
