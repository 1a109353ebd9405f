//! Conditions that rest on the plan to keep bad rows from them. Stock then orders the joins.

use winnow_test::{SERIAL, Session};

use crate::{name, with_tables};

const GRANTS: &str = "
    CREATE TABLE kinds (kind, label) AS VALUES (1, 'id'), (2, 'word');
    CREATE TABLE grants AS SELECT 1 + i % 2 AS kind, CASE i % 2 WHEN 0 THEN i::text ELSE 'w' || i END AS value, i % 13 AS j
    FROM generate_series(1, 20000) i;
    ANALYZE; SET enable_mergejoin = off";

/// The tables in the order in which the plan lists them.
fn join_order(session: &mut Session, mode: &str, query: &str) -> Vec<String> {
    let plan = session.explain(mode, "COSTS", query);
    plan.nodes().into_iter().filter_map(|node| Some(node["Relation Name"].as_str()?.to_owned())).collect()
}

#[test]
fn stocks_hash_joins_are_replaced_where_they_stand() {
    let (_server, mut session) = with_tables();
    session.run(GRANTS);
    let ids = "(SELECT * FROM grants WHERE kind = 1) g";
    for (node, query) in [
        ("WinnowHashJoin", format!("SELECT a.id, a.t, g.j FROM a JOIN {ids} ON value::int = a.id AND g.j <> a.j")),
        ("WinnowHashJoin", format!("SELECT a.id, value FROM a LEFT JOIN {ids} ON value::int = a.id AND g.j = a.j")),
        ("WinnowHashJoin", format!("SELECT count(*), sum(a.j) FROM {ids} LEFT JOIN a ON value::int = a.id")),
        ("WinnowAnti", format!("SELECT value FROM {ids} WHERE NOT EXISTS (SELECT FROM kinds WHERE kind = value::int)")),
    ] {
        session.in_every_setting(|session, is_parallel, _| {
            let plan = session.explain("off", "COSTS", &query);
            let join = plan.nodes().into_iter().find(|node| node["Node Type"] == "Hash Join").expect("a hash join");
            assert!(is_parallel || join["Parallel Aware"] == false);
            session.check(&name(node, join["Parallel Aware"] == true), &query);
            assert_eq!(join_order(session, "force", &query), join_order(session, "off", &query), "{query}");
        });
    }
}

#[test]
fn a_cast_meets_only_the_rows_that_an_earlier_join_has_passed() {
    let (_server, mut session) = with_tables();
    session.run(GRANTS).run(SERIAL);
    let query = "SELECT count(*) FROM grants JOIN kinds USING (kind) JOIN a ON value::int = a.id WHERE label = 'id'";
    session.check("WinnowHashJoin", query);
    assert_eq!(session.answer_in("auto", query), session.answer_in("off", query));
    assert_eq!(join_order(&mut session, "auto", query), join_order(&mut session, "off", query));
}

#[test]
fn an_empty_side_keeps_the_other_from_a_cast() {
    let (_server, mut session) = with_tables();
    session.run(GRANTS).run(SERIAL);
    let mut succeeded = 0;
    for query in [
        "SELECT count(*) FROM grants JOIN b ON value::int = b.id WHERE b.t = 'none'",
        "SELECT count(*) FROM a LEFT JOIN grants ON value::int = a.id WHERE a.t || '' = 'none'",
        "SELECT count(*) FROM (SELECT id FROM a WHERE t < '' INTERSECT SELECT value::int FROM grants) s",
        "SELECT count(*) FROM (SELECT value::int FROM grants INTERSECT SELECT id FROM a WHERE t < '') s",
    ] {
        let stock = session.answer_in("off", query);
        if stock.code() == "00000" {
            assert_eq!(session.answer_in("force", query), stock, "{query}");
            succeeded += 1;
        }
    }
    assert!(succeeded >= 2);
}

#[test]
fn a_join_is_not_read_past_the_row_at_which_stock_stops() {
    let (_server, mut session) = with_tables();
    session.run(SERIAL).run(
        "CREATE TABLE c AS SELECT id, CASE WHEN id < 9000 THEN id::text ELSE 'bad' END AS t FROM b; ANALYZE;
         SET enable_mergejoin = off; SET enable_nestloop = off; SET join_collapse_limit = 1",
    );
    let join = "SELECT c.id FROM c LEFT JOIN a ON a.id = c.t::int AND a.j < 2";
    for query in [
        format!("SELECT count(*) FROM ({join} LIMIT 8999) s"),
        format!("WITH w AS MATERIALIZED ({join}) SELECT count(*) FROM (TABLE w LIMIT 8999) s"),
    ] {
        for mode in ["off", "auto", "force"] {
            assert_eq!(session.run(&format!("SET winnow.mode = {mode}")).value(&query), "8999", "{query}");
        }
    }
}

#[test]
fn a_division_that_guards_itself_is_no_trap() {
    let (_server, mut session) = with_tables();
    for (value, is_trap) in [
        ("id / nullif(j, 0)", false),
        ("n / nullif(j::numeric, 0.0)", false),
        ("CASE WHEN j > 0 THEN id / j END", false),
        ("CASE WHEN 0 <> j THEN 1 + n / j END", false),
        ("CASE j WHEN 0 THEN 0 ELSE id % j END", false),
        ("CASE WHEN j <= 0 THEN 0 WHEN id > 9 THEN id / j::float8 END", false),
        ("id / nullif(j, 1)", true),
        ("CASE WHEN j >= 0 THEN id / j END", true),
        ("CASE WHEN j > 0 THEN j / id END", true),
        ("CASE WHEN j > 0 THEN 0 ELSE id / j END", true),
        ("CASE WHEN j = 0 THEN id / j END", true),
        ("CASE WHEN n > 0 THEN id / n::int END", true),
    ] {
        let query = format!("SELECT count(*) FROM a WHERE {value} > (SELECT avg(b.j) FROM b WHERE b.k = a.k)");
        let plan = session.explain("auto", "COSTS", &query);
        assert_eq!(!plan.0.to_string().contains("grouped once"), is_trap, "{value}");
        if !is_trap {
            let few = format!("{query} AND id < 300");
            assert_eq!(session.answer_in("force", &few), session.answer_in("off", &few), "{value}");
        }
    }
}
