//! ROLLUP, CUBE and GROUPING SETS.

use crate::{name, with_tables};

const NODE: &str = "WinnowAggregate";

#[test]
fn each_set_has_its_own_groups() {
    let (_server, mut session) = with_tables();
    let calls =
        "GROUPING(j, t), GROUPING(n), count(*), sum(j), max(t), avg(n), count(DISTINCT j), count(DISTINCT id % 5)";
    session.in_every_setting(|session, is_parallel, is_short| {
        let node = name(NODE, is_parallel);
        for (sets, count) in [
            ("ROLLUP (j, t, n)", 4),
            ("CUBE (j, (t, n))", 4),
            ("j, GROUPING SETS (t, (), n, t)", 4),
            ("DISTINCT ROLLUP (j, t), ROLLUP (j, n)", 5),
        ] {
            let plan = session.check(&node, &format!("SELECT j, t, trim_scale(n), {calls} FROM a GROUP BY {sets}"));
            assert_eq!((plan.count(&node, "Sets"), plan.count(&node, "Disk Used") > 0), (count, is_short), "{sets}");
        }
    });
}

#[test]
fn an_empty_set_has_a_group_without_any_row() {
    let (_server, mut session) = with_tables();
    session.in_every_setting(|session, is_parallel, _| {
        let query = "SELECT j, count(*), sum(j) FROM a WHERE id < 0 GROUP BY GROUPING SETS ((), j, ())";
        session.check(&name(NODE, is_parallel), query);
        assert_eq!(session.run("SET winnow.mode = force").rows(query), ["NULL|0|NULL"; 2]);
    });
}

#[test]
fn outputs_see_an_absent_key_as_null_and_arguments_see_its_value() {
    let (_server, mut session) = with_tables();
    session.run("ALTER TABLE b ADD PRIMARY KEY (id)").in_every_setting(|session, is_parallel, _| {
        for query in [
            "SELECT j, j + 1, (j + 1) * 2, j + 2, sum(j + 1), min(j) FROM a GROUP BY CUBE (j, j + 1)",
            "SELECT j, j % 2, sum(j % 2) FROM a GROUP BY j, ROLLUP (j % 2) HAVING j % 2 IS NULL OR GROUPING(j % 2) = 0",
            "SELECT id, t, j, count(j) FROM b GROUP BY id, ROLLUP (j)",
            "SELECT b.j, x, count(x) FROM a LEFT JOIN (SELECT *, coalesce(j, 7) AS x FROM b) b USING (k) GROUP BY ROLLUP (x, b.j)",
            "SELECT j, (SELECT GROUPING(j)), rank() OVER (PARTITION BY GROUPING(j) ORDER BY j) FROM a GROUP BY ROLLUP (j)",
            "SELECT j, count(*) FROM a GROUP BY ROLLUP (j) ORDER BY GROUPING(j) DESC, j LIMIT 3",
        ] {
            session.check(&name(NODE, is_parallel), query);
        }
    });
}

#[test]
fn keys_that_an_output_cannot_tell_apart_stay_with_stock() {
    let (_server, mut session) = with_tables();
    for query in [
        "SELECT j AS x, j AS y, count(*) FROM a GROUP BY GROUPING SETS (1, 2)",
        "SELECT 7 AS x, 7 AS y, count(*) FROM a GROUP BY ROLLUP (1, j)",
        "SELECT x, y, count(*) FROM (SELECT j AS x, j AS y FROM a) s GROUP BY GROUPING SETS (x, y)",
    ] {
        assert_eq!(session.answer_in("force", query), session.answer_in("off", query), "{query}");
    }
}

#[test]
fn a_limit_does_not_keep_stocks_hashed_sets_and_a_rescan_starts_anew() {
    let (_server, mut session) = with_tables();
    session
        .run(winnow_test::SERIAL)
        .check(NODE, "SELECT count(*) FROM (SELECT FROM a GROUP BY CUBE (j, id % 5) LIMIT 9) s");
    let totals = "SELECT count(*) * GROUPING(j) AS n FROM a WHERE id < x GROUP BY ROLLUP (j)";
    let plan =
        session.check(NODE, &format!("SELECT (SELECT max(n) FROM ({totals}) s) FROM unnest(ARRAY[900, 0, 7]) x"));
    assert_eq!(plan.count(NODE, "Actual Loops"), 3);
}
