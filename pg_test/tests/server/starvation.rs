//! Lack of memory is error 53200, and the connection lives on.

#![cfg(target_os = "linux")]

use std::process::Command;

use winnow_test::{PARALLEL, SERIAL, Server, Session, output_of, pg_config};

use crate::{TABLES, assert_nothing_is_left, kilobytes, lasting_segments, with_tables};

const OUT_OF_MEMORY: &str = "53200";

/// Each node, with a direction and a query over tables that spill at the least `work_mem`.
const OPERATORS: [(&str, &str, &str); 17] = [
    ("WinnowNotIn", "forward", "SELECT count(*) FROM l WHERE (t, j) NOT IN (SELECT t, j FROM r)"),
    ("WinnowNotIn", "forward", "SELECT max(id) FROM l WHERE id NOT IN (SELECT id << 1 FROM r)"),
    ("WinnowDedupSemi", "forward", "SELECT count(*) FROM l WHERE v IN (SELECT v FROM r)"),
    ("WinnowDedupSemiReverse", "reverse", "SELECT sum(id) FROM l WHERE n IN (SELECT n FROM r)"),
    ("WinnowAnti", "forward", "SELECT count(*) FROM l WHERE NOT EXISTS (SELECT FROM r WHERE r.u = l.u AND r.j > l.j)"),
    ("WinnowAntiReverse", "reverse", "SELECT count(*) FROM l WHERE NOT EXISTS (SELECT FROM r WHERE r.t = l.t)"),
    ("WinnowMark", "forward", "SELECT count(*) FROM l WHERE j = 1 OR t IN (SELECT t FROM r)"),
    ("WinnowIntersect", "auto", "SELECT count(*) FROM (SELECT id, j FROM l INTERSECT SELECT id, j FROM r) s"),
    ("WinnowExcept", "auto", "SELECT max(t) FROM (SELECT t, n FROM l EXCEPT ALL SELECT t, n FROM r) s"),
    ("WinnowHashJoin", "auto", "SELECT max(l.t || r.t) FROM l FULL JOIN r USING (k)"),
    ("WinnowLookup", "auto", "SELECT count(*) FROM l WHERE id < 9 AND (SELECT u::text FROM r WHERE r.t = l.t) > ''"),
    (
        "WinnowAggregate",
        "auto",
        "SELECT j, avg(n * 1e40) FILTER (WHERE id < 4), max(t), count(DISTINCT k) FROM l WHERE t LIKE 'w%' GROUP BY j",
    ),
    ("WinnowUnion", "auto", "SELECT FROM (SELECT ARRAY[id] FROM l UNION SELECT ARRAY[j] FROM r) s OFFSET 4499"),
    ("WinnowDistinct", "auto", "SELECT DISTINCT ON (j) t FROM l ORDER BY j, v, id"),
    (
        "WinnowLookup",
        "auto",
        "SELECT count(*) FROM l WHERE id < 9 AND (SELECT u::text FROM r WHERE r.t = l.t OR r.k = l.id) > ''",
    ),
    (
        "WinnowAnti",
        "forward",
        "SELECT count(*) FROM l WHERE NOT EXISTS (SELECT FROM r WHERE r.t IS NOT DISTINCT FROM l.t)",
    ),
    ("WinnowKeyScan", "auto", "SELECT max(t) FROM keyed WHERE id = 7 OR t IN (SELECT t FROM r WHERE id + 1 < 9)"),
];

/// Fails the first allocation of the statement, then the second, and so on until it makes no more.
fn fail_each_in_turn(server: &Server, session: &mut Session, query: &str) {
    let expected = session.answer_in("off", &format!("SET LOCAL work_mem = '64MB'; {query}"));
    let mut errors = 0;
    for allocation in 1.. {
        let logged = server.log_size();
        let answer = session.answer_in("force", &format!("SET LOCAL starve.at = {allocation}; {query}"));
        // The server tries again with a smaller block, so a failure need not be an error.
        assert!(answer.code() == OUT_OF_MEMORY || answer == expected, "{answer:?} at {allocation} in {query}");
        assert_eq!(session.value("SELECT count(*) FROM r WHERE id = 1"), "1");
        errors += usize::from(answer != expected);
        if server.log_size() == logged {
            break;
        }
    }
    assert!(errors > 50, "only {errors} allocations failed in {query}");
    assert_eq!(session.answer_in("force", query), expected);
}

/// Starves the operators whose numbers pass the test.
fn starve_operators(settings: &str, prefix: &str, is_chosen: fn(usize) -> bool) {
    let server = Server::start_starvable().expect("a server");
    let mut session = server.connect();
    session.run(TABLES).run(
        "CREATE TABLE l AS SELECT * FROM a WHERE id <= 4500; CREATE TABLE r AS SELECT * FROM b WHERE id <= 4500;
         CREATE TABLE keyed AS TABLE l; CREATE INDEX ON keyed (id); CREATE INDEX ON keyed (t); ANALYZE",
    );
    let segments = lasting_segments(&server, &mut session);
    session.run(settings).run("SET starve.server = on; SET statement_timeout = '60s'");
    for (number, (node, direction, query)) in OPERATORS.into_iter().enumerate().filter(|&(number, _)| is_chosen(number))
    {
        // The allocations of a join in memory come before those of its spill, so most operators are run only one way.
        let spills = node != "WinnowKeyScan" && (number % 3 != 1 || node == "WinnowLookup");
        session.run(&format!("SET work_mem = '{}'; SET hash_mem_multiplier = 1", if spills { "64kB" } else { "64MB" }));
        let groups = ["WinnowAggregate", "WinnowUnion", "WinnowDistinct"].contains(&node);
        session.run(&format!("SET winnow.enable_aggregate = {groups}"));
        // Each participant has a lookup of its own, and a key scan stands above its Gather.
        let node = format!("{}{node}", if ["WinnowLookup", "WinnowKeyScan"].contains(&node) { "" } else { prefix });
        let plan = session.run(&format!("SET winnow.semi_direction = {direction}")).check(&node, query);
        assert_eq!(plan.node(&node)["Disk Used"].as_u64() > Some(0), spills, "{query}");
        fail_each_in_turn(&server, &mut session, query);
    }
    assert_nothing_is_left(&server, &mut session, segments);
}

#[test]
fn each_allocation_of_a_serial_plan_can_fail() {
    starve_operators(SERIAL, "", |_| true);
}

/// A parallel run takes ten times as long, so the leader and the worker take the operators in turns.
#[test]
fn each_allocation_of_a_leader_can_fail() {
    starve_operators(&format!("{PARALLEL}; SET max_parallel_workers_per_gather = 1"), "Parallel ", |number| {
        number % 2 == 0
    });
}

#[test]
fn each_allocation_of_a_worker_can_fail() {
    let alone = "SET max_parallel_workers_per_gather = 1; SET parallel_leader_participation = off";
    starve_operators(&format!("{PARALLEL}; {alone}; SET starve.workers = on"), "Parallel ", |number| number % 2 == 1);
}

#[test]
fn each_allocation_of_a_lookup_in_a_worker_can_fail() {
    let server = Server::start_starvable().expect("a server");
    let mut session = server.connect();
    session.run(
        "CREATE TABLE r AS SELECT generate_series(1, 4500) AS id; ANALYZE r; SET work_mem = '64kB'; SET hash_mem_multiplier = 1;
         SELECT set_config(name, 'on', false) FROM pg_settings WHERE name IN ('force_parallel_mode', 'debug_parallel_query');
         SET starve.server = on; SET starve.workers = on; SET statement_timeout = '60s'",
    );
    let query = "SELECT count(*) FROM r l WHERE id < 4 AND -id <> ALL (SELECT 2 * id FROM r)";
    session.check("WinnowLookup", query);
    fail_each_in_turn(&server, &mut session, query);
}

#[test]
fn each_allocation_of_an_edited_plan_can_fail() {
    let server = Server::start_starvable().expect("a server");
    let mut session = server.connect();
    session.run(SERIAL).run(
        "CREATE TABLE r AS SELECT i AS id, i % 5 AS j, i::text AS t FROM generate_series(1, 900) i; CREATE INDEX ON r (id);
         ANALYZE r; SET enable_mergejoin = off; SET winnow.enable_aggregate = off;
         SET starve.server = on; SET statement_timeout = '60s'",
    );
    for (node, query) in [
        ("WinnowLookup", "SELECT id FROM r l WHERE 9 / (j + 1) > 1 AND j + 890 NOT IN (SELECT id FROM r) LIMIT 3"),
        ("WinnowLookup", "SELECT sum((SELECT sum(id) FROM r WHERE r.j < l.j)) FROM r l WHERE id < 20"),
        ("WinnowHashJoin", "SELECT count(*) FROM r l JOIN r ON l.t::int = r.j"),
        (
            "WinnowAdaptiveJoin",
            "SELECT max(r.t) FROM r l LEFT JOIN r ON l.t::int = r.id WHERE l.id + 0 = l.id AND l.j + 0 = l.j",
        ),
        ("WinnowDedupSemi", "SELECT count(*) FROM r WHERE t = ANY (ARRAY(SELECT t FROM r WHERE j = 1))"),
    ] {
        session.check(node, query);
        fail_each_in_turn(&server, &mut session, query);
    }
}

#[test]
fn a_backend_with_capped_memory_reports_the_lack() {
    let (server, mut session) = with_tables();
    session.run("CREATE TABLE many AS SELECT i, i * 7 AS k, NULL::int AS j FROM generate_series(1, 300000) i; ANALYZE");
    for query in [
        "SELECT count(*) FROM a JOIN many ON t = 'w' || i",
        "SELECT count(*) FROM a WHERE id < 9 AND (id, id, j) NOT IN (TABLE many)",
    ] {
        let codes = (0..26).map(|step| {
            let mut victim = server.connect();
            victim.run(SERIAL).run("SET work_mem = '2GB'; SET winnow.semi_direction = forward");
            assert!(!victim.explain("force", "COSTS", query).names().is_empty());
            let pid = victim.value("SELECT pg_backend_pid()");
            let cap = (kilobytes(&pid, "VmData").expect("a live backend") + 4 * step * step * step) << 10;
            output_of(server.command("/usr/bin/prlimit").args(["--pid", &pid, &format!("--data={cap}:")]))
                .expect("our backend");
            let code = victim.answer_in("force", query).code().to_owned();
            assert_eq!(victim.value("SELECT 1"), "1");
            code
        });
        let mut codes: Vec<String> = codes.collect();
        codes.sort();
        codes.dedup();
        assert_eq!(codes, ["00000", OUT_OF_MEMORY], "{query}");
    }
}

/// pgrx's bindings copy an error with `CopyErrorData`, and turn a lack of memory for that copy into a PANIC.
#[test]
fn the_library_calls_none_of_pgrxs_bindings() {
    let folder = output_of(Command::new(pg_config().expect("a server")).arg("--pkglibdir")).expect("a folder");
    let imports = output_of(Command::new("nm").args(["-Du", &format!("{folder}/pg_winnow.so")])).expect("its symbols");
    assert!(imports.contains("pg_re_throw") && !imports.contains("CopyErrorData"));
}
