use crate::{name, server, with_tables};

#[test]
fn rows_that_cannot_match_are_dropped_or_padded_without_being_joined() {
    let server = server("");
    let mut session = server.connect();
    // On each side 1,000 rows have a NULL key, and 2,000 have a partner.
    session.run(
        "CREATE TABLE l AS SELECT i AS id, CASE WHEN i > 1000 THEN hashint8extended(i, 0) END AS k FROM generate_series(1, 61000) i;
         CREATE TABLE r AS SELECT i AS id, CASE WHEN i > 1000 THEN hashint8extended(i + 58000, 0) END AS k FROM generate_series(1, 61000) i;
         ANALYZE; SET winnow.mode = force",
    );
    let hash_join = |join: &str| format!("SELECT count(l.id), count(r.id) FROM l {join} r USING (k)");
    let test = |test: &str| format!("SELECT count(id), 0 FROM l WHERE {test} (SELECT FROM r WHERE r.k = l.k)");
    let cases = [
        ("WinnowHashJoin", "auto", hash_join("JOIN"), "2000|2000"),
        ("WinnowHashJoin", "auto", hash_join("LEFT JOIN"), "61000|2000"),
        ("WinnowHashJoin", "auto", hash_join("RIGHT JOIN"), "2000|61000"),
        ("WinnowHashJoin", "auto", hash_join("FULL JOIN"), "61000|61000"),
        ("WinnowHashJoin", "auto", hash_join("FULL JOIN") + " WHERE l.id IS NULL OR r.id IS NULL", "59000|59000"),
        ("WinnowDedupSemi", "forward", test("EXISTS"), "2000|0"),
        ("WinnowDedupSemiReverse", "reverse", test("EXISTS"), "2000|0"),
        ("WinnowAnti", "forward", test("NOT EXISTS"), "59000|0"),
        ("WinnowAntiReverse", "reverse", test("NOT EXISTS"), "59000|0"),
    ];
    for (node, direction, query, counts) in cases {
        session.run(&format!("SET winnow.semi_direction = {direction}"));
        session.in_every_setting(|session, is_parallel, is_short| {
            assert_eq!(session.value(&query), counts, "{query}");
            let (plan, node) = (session.explain("force", "ANALYZE", &query), name(node, is_parallel));
            assert_eq!(plan.count(&node, "Rows With NULL Keys"), 2000, "{query}");
            assert_eq!(plan.count(&node, "Partitions Spilled") > 0, is_short, "{query}");
            let (tested, rejected) = (plan.count(&node, "Bloom Rows Tested"), plan.count(&node, "Bloom Rows Rejected"));
            assert!(if is_short { rejected * 2 > tested } else { tested == 0 }, "{query}: {rejected} of {tested}");
        });
    }
}

#[test]
fn outer_joins_are_right_whichever_side_is_hashed() {
    let (_server, mut session) = with_tables();
    for (sizes, label) in [("a.id < 900", "Right"), ("true", "Left")] {
        let query =
            format!("SELECT a.id, b.t FROM a LEFT JOIN b ON a.k = b.k AND a.j < b.j AND b.id < 9000 WHERE {sizes}");
        session.in_every_setting(|session, is_parallel, _| {
            let node = name("WinnowHashJoin", is_parallel);
            assert_eq!(session.check(&node, &query).node(&node)["Join Type"], label);
        });
    }
}

#[test]
fn a_useless_bloom_filter_is_dropped() {
    let (_server, mut session) = with_tables();
    session.run("SET work_mem = '64kB'");
    let query = "SELECT x.id, y.id FROM b x JOIN b y USING (u)";
    assert_eq!(session.check("WinnowHashJoin", query).node("WinnowHashJoin")["Bloom Dropped"], true);
    session.run("SET winnow.enable_bloom_filter = off");
    assert_eq!(session.check("WinnowHashJoin", query).count("WinnowHashJoin", "Bloom Rows Tested"), 0);
}

#[test]
fn spilled_partitions_are_divided_swapped_or_taken_in_parts() {
    let (_server, mut session) = with_tables();
    session.run(
        "CREATE TABLE many AS SELECT i AS id, repeat('x', 200) AS pad FROM generate_series(1, 40000) i;
         CREATE TABLE hot AS SELECT 1 AS id, i, repeat('x', 500) AS pad FROM generate_series(1, 600) i;
         ANALYZE; SET work_mem = '64kB'",
    );
    let mut counter = |query: &str, field| session.check("WinnowHashJoin", query).count("WinnowHashJoin", field);
    assert!(counter("SELECT count(*), min(x.pad), min(y.pad) FROM many x JOIN many y USING (id)", "Repartitions") > 0);
    assert!(
        counter(
            "SELECT count(*), sum(x.i * y.i), min(x.pad), min(y.pad) FROM hot x FULL JOIN hot y USING (id)",
            "Extra Passes"
        ) > 0
    );
    // The planner takes the filtered side for the smaller.
    assert!(
        counter("SELECT count(*), min(pad) FROM b JOIN many USING (id) WHERE many.id + 0 = many.id", "Side Swaps") > 0
    );
}

#[test]
fn toasted_keys_and_payloads_survive_a_spill() {
    let server = server("");
    let mut session = server.connect();
    session.run(
        "CREATE TABLE d AS SELECT i, repeat(md5((i % 90)::text), 3000) AS squeezed,
             (SELECT string_agg(md5((i * n)::text), '') FROM generate_series(1, 200) n) AS outside
         FROM generate_series(1, 120) i",
    );
    session.in_every_setting(|session, is_parallel, _| {
        let query = "SELECT x.i, md5(x.outside), md5(y.outside || y.squeezed) FROM d x JOIN d y USING (squeezed)";
        session.check(&name("WinnowHashJoin", is_parallel), query);
    });
}

#[test]
fn stacked_joins_give_stocks_answer() {
    let (_server, mut session) = with_tables();
    let query = "SELECT a.t, b.n, c.u FROM a JOIN b USING (k) LEFT JOIN a c ON c.t = b.t WHERE NOT EXISTS (SELECT FROM b e WHERE e.u = c.u)";
    session.in_every_setting(|session, _, _| assert_eq!(session.check("WinnowHashJoin", query).names().len(), 3));
}

#[test]
fn long_keys_are_not_spilled_at_their_full_size() {
    let server = server("");
    let mut session = server.connect();
    session.run(
        r"CREATE TABLE d AS SELECT i, repeat(md5((i % 700)::text), 600) AS body FROM generate_series(1, 900) i;
          CREATE TABLE e AS SELECT unnest('{\\xff, \\xff00, \\xff01, \\x00, \\x}'::bytea[]) AS raw; SET work_mem = '64kB'",
    );
    let plan = session.check("WinnowHashJoin", "SELECT x.i, y.i FROM d x JOIN d y USING (body)");
    assert!((1..2000).contains(&plan.count("WinnowHashJoin", "Disk Used")));
    session.check("WinnowExcept", "SELECT body FROM d EXCEPT SELECT body FROM d WHERE i < 690");
    session.check("WinnowIntersect", "SELECT raw FROM e INTERSECT SELECT raw FROM e WHERE length(raw) <> 1");
}

/// The direct index shows in the memory that it takes: a word for each key of the range.
#[test]
fn dense_keys_that_are_probed_often_get_a_direct_index() {
    let server = crate::server("");
    let mut session = server.connect();
    session.run(winnow_test::SERIAL).run(
        "CREATE TABLE dimension AS SELECT i % 9000 * 3 - 9000::int8 AS k, 'v' || i AS v FROM generate_series(1, 10000) i;
         CREATE TABLE fact AS SELECT i AS id, nullif(i % 40000 - 15000, 3)::int8 AS k FROM generate_series(1, 120000) i;
         INSERT INTO fact VALUES (0, -1::int8 << 63), (0, ~(-1::int8 << 63)); ANALYZE",
    );
    let peak = |session: &mut winnow_test::Session, rows: u32| {
        let query = format!(
            "SELECT count(*), count(v), sum(hashtext(v) % 99 * id) FROM fact LEFT JOIN dimension USING (k) WHERE id % 1000 < {rows}"
        );
        session.check("WinnowHashJoin", &query).count("WinnowHashJoin", "Peak Memory")
    };
    let (rarely, often) = (peak(&mut session, 150), peak(&mut session, 1000));
    assert!(often >= rarely + 200, "{rarely} kB, and then {often}");
    session.run("INSERT INTO dimension VALUES (-1::int8 << 63, 'least'), (~(-1::int8 << 63), 'greatest')");
    assert!(peak(&mut session, 1000) < often);
}
