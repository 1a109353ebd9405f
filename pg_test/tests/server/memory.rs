//! Memory as the operating system sees it: within the budget for large inputs, and far below it for small ones.

#![cfg(target_os = "linux")]

use std::collections::HashMap;

use winnow_test::{PARALLEL, SERIAL, Server, Session};

use crate::{private_bytes, server, wait_until, with_tables};

const BUDGET: u64 = 1 << 20;
const ALLOWED: u64 = BUDGET * 5 / 4 + (4 << 20);

fn shared_bytes(server: &Server) -> u64 {
    server.segment_sizes().expect("a running server").iter().sum()
}

fn assert_bounded(server: &Server, node: &str, query: &str, expected: &str) {
    for (workers, participants) in [(SERIAL, 1), (PARALLEL, 2)] {
        let (mut session, mut observer) = (server.connect(), server.connect());
        session.run(workers).run(&format!("SET max_parallel_workers_per_gather = {}", participants - 1));
        session.run("SET winnow.mode = force; SET winnow.semi_direction = forward; SET work_mem = '512kB'; SET application_name = measured");
        session.explain("force", "COSTS", query).node(node);
        let private_before = private_bytes(&session.value("SELECT pg_backend_pid()")).expect("a live backend");
        let shared_before = shared_bytes(server);
        let (mut private, mut shared) = (HashMap::new(), 0);
        let answer = std::thread::scope(|scope| {
            let running = scope.spawn(|| session.value(query));
            while !running.is_finished() {
                for pid in observer
                    .rows("SELECT pid FROM pg_stat_activity WHERE application_name = 'measured' AND state = 'active'")
                {
                    let growth = private_bytes(&pid).unwrap_or(0).saturating_sub(private_before);
                    private.entry(pid).and_modify(|peak: &mut u64| *peak = growth.max(*peak)).or_insert(growth);
                }
                shared = shared.max(shared_bytes(server).saturating_sub(shared_before));
                std::thread::sleep(std::time::Duration::from_millis(5));
            }
            running.join().expect("an answer")
        });
        assert_eq!(answer, expected);
        assert!(!private.is_empty());
        let peak = private.values().sum::<u64>() + shared;
        println!("{node}, {participants} participants: {} kB", peak >> 10);
        assert!(peak <= participants * ALLOWED, "{peak} bytes for {participants} participants in {query}");
    }
}

/// 100 MB of keys, with statistics that say ten rows.
fn with_underestimated_table() -> Server {
    let server = server("");
    server.connect().run(
        "CREATE UNLOGGED TABLE big AS SELECT i, repeat(md5(i::text), 7) AS t, nullif(i % 5, 0) AS j FROM generate_series(1, 450000) i;
         ANALYZE; UPDATE pg_class SET reltuples = 10 WHERE relname = 'big'",
    );
    server
}

#[test]
fn not_in_stays_within_the_budget() {
    let server = with_underestimated_table();
    assert_bounded(
        &server,
        "WinnowNotIn",
        "SELECT count(*) FROM big WHERE t NOT IN (SELECT t FROM big WHERE i > 100)",
        "100",
    );
    assert_bounded(
        &server,
        "WinnowNotIn",
        "SELECT count(*) FROM big WHERE (t, j) NOT IN (SELECT t, j FROM big WHERE i > 100)",
        "100",
    );
    let key = format!("t || '{}'", "x".repeat(224_000));
    let inflated =
        format!("SELECT count(*) FROM big WHERE i < 600 AND {key} NOT IN (SELECT {key} FROM big WHERE i < 500)");
    assert_bounded(&server, "WinnowNotIn", &inflated, "100");
    // `repeat` can fail, so this one is served in place.
    assert_bounded(&server, "WinnowLookup", &inflated.replace(&key, "repeat(t, 1000)"), "100");
}

#[test]
fn except_all_of_wide_rows_stays_within_the_budget() {
    let query = "SELECT count(*), count(t) FROM (TABLE big EXCEPT ALL SELECT * FROM big WHERE i > 100) s";
    assert_bounded(&with_underestimated_table(), "WinnowExcept", query, "100|100");
}

#[test]
fn groups_stay_within_the_budget() {
    let server = with_underestimated_table();
    for (node, groups) in [
        ("WinnowAggregate", "SELECT max(t) AS t, count(DISTINCT j) FROM big GROUP BY i"),
        ("WinnowDistinct", "SELECT DISTINCT t FROM big"),
        ("WinnowUnion", "SELECT t FROM big UNION SELECT t FROM big WHERE j = 1"),
    ] {
        assert_bounded(&server, node, &format!("SELECT sum(length(t)) FROM ({groups}) s"), "100800000");
    }
    server.connect().run(
        "CREATE TABLE long AS SELECT i, repeat(md5(i::text), 3000) AS t FROM generate_series(1, 400) i; ANALYZE long",
    );
    assert_bounded(&server, "WinnowDistinct", "SELECT sum(length(t)) FROM (SELECT DISTINCT t FROM long) s", "38400000");
    assert_bounded(&server, "WinnowAggregate", "SELECT count(DISTINCT t) FILTER (WHERE i > 1) FROM long", "399");
    let inflated = "SELECT count(DISTINCT repeat(t, 1000)) FROM big WHERE i <= 600";
    assert_bounded(&server, "WinnowAggregate", inflated, "600");
}

#[test]
fn large_values_do_not_pile_up_in_a_batch() {
    let server = server("");
    server.connect().run("CREATE TABLE n AS SELECT generate_series(1, 6000) AS i; CREATE TABLE w AS SELECT repeat('x', 100000) AS t; ANALYZE");
    let sudden = format!("i::text || CASE WHEN i BETWEEN 4000 AND 5000 THEN '{}' ELSE '' END", "x".repeat(80000));
    assert_bounded(
        &server,
        "WinnowNotIn",
        &format!("SELECT count(*) FROM n WHERE i::text NOT IN (SELECT {sudden} FROM n)"),
        "1001",
    );
    let copies = "SELECT sum(octet_length(t)) FROM (SELECT t FROM w, n WHERE i <= 1500 EXCEPT ALL SELECT '') s";
    assert_bounded(&server, "WinnowExcept", copies, "150000000");
    assert_bounded(
        &server,
        "WinnowHashJoin",
        "SELECT length(max(t)) * sign(count(*))::int FROM w JOIN n ON i / 10000 = length(t) % 2",
        "100000",
    );
}

#[test]
fn ten_million_copies_of_one_key_stay_within_the_budget() {
    let server = server("");
    // A function that promises one row is the side that gets hashed.
    server.connect().run(
        "CREATE TABLE few AS SELECT generate_series(1, 5000) AS k; ANALYZE;
         CREATE FUNCTION copies(int, int) RETURNS SETOF int ROWS 1 LANGUAGE internal IMMUTABLE STRICT PARALLEL SAFE AS 'generate_series_int4';
         CREATE VIEW hot AS SELECT n, n * 0 + 7 AS k FROM (SELECT copies(1, 10000000) AS n) s",
    );
    let query = "SELECT count(*), sum(n) FROM few JOIN hot USING (k)";
    assert_eq!(
        server.connect().explain("force", "COSTS", query).nodes().last().map(|node| &node["Node Type"]),
        Some(&"Result".into())
    );
    assert_bounded(&server, "WinnowHashJoin", query, "10000000|50000005000000");
}

/// How much the backend has grown when a cursor has given all the query's rows, and when it has been closed.
fn growth(session: &mut Session, query: &str) -> [u64; 2] {
    let pid =
        session.run(SERIAL).run("SET winnow.mode = force; SET work_mem = '256MB'").value("SELECT pg_backend_pid()");
    assert!(!session.explain("force", "COSTS", query).names().is_empty());
    let before = private_bytes(&pid).expect("a live backend");
    // After the first run, malloc has learnt to keep large blocks.
    session.run(query).run(query);
    [&format!("BEGIN; DECLARE c NO SCROLL CURSOR FOR {query}; MOVE ALL IN c"), "COMMIT"].map(|step| {
        private_bytes(&session.run(step).value("SELECT pg_backend_pid()")).expect("alive").saturating_sub(before)
    })
}

#[test]
fn small_joins_that_are_open_together_take_little() {
    let (_server, mut session) = with_tables();
    session.run("CREATE TABLE few AS SELECT k FROM b WHERE id <= 2000; ANALYZE few");
    let unfinished = ["(SELECT x.k FROM few x JOIN few y USING (k) LIMIT 1999)"; 50].join(" UNION ALL ");
    let [open, _] = growth(&mut session, &format!("SELECT count(*) FROM ({unfinished}) s"));
    assert!(open < 50 * (400 << 10), "{open}");
}

#[test]
fn a_finished_join_gives_its_table_back_to_the_system() {
    let server = server("");
    let mut session = server.connect();
    session.run("CREATE TABLE t AS SELECT md5(i::text)::uuid AS u FROM generate_series(1, 300000) i; ANALYZE");
    let joins = ["SELECT count(y.u) FROM t x JOIN t y USING (u)"; 4].join(" UNION ALL ");
    // Each table takes over 10 MB.
    let held = growth(&mut session, &joins);
    assert!(held.iter().all(|&bytes| bytes < 5 << 20), "{held:?}");
}

/// The server's segments and their bytes, while the query waits after its rows that pass `pauses`.
fn shared_while_paused(server: &Server, settings: &str, query: &str, pauses: &str) -> (usize, u64) {
    let (mut session, mut holder) = (server.connect(), server.connect());
    session.run(PARALLEL).run("SET winnow.mode = force").run(settings);
    assert!(session.explain("force", "COSTS", query).names().iter().all(|name| name.starts_with("Parallel")));
    crate::lasting_segments(server, &mut session);
    let measure = || (server.segment_sizes().expect("a running server").len(), shared_bytes(server));
    let before = measure();
    holder.run("SELECT pg_advisory_lock(1)");
    std::thread::scope(|scope| {
        let paused = format!("SELECT CASE WHEN {pauses} THEN pg_advisory_xact_lock_shared(1) END FROM ({query}) s");
        scope.spawn(move || _ = session.run(&paused));
        wait_until("the query waits", || holder.value("SELECT count(*) FROM pg_locks WHERE NOT granted") == "1");
        let during = measure();
        holder.run("SELECT pg_advisory_unlock(1)");
        (during.0.saturating_sub(before.0), during.1.saturating_sub(before.1))
    })
}

#[test]
fn small_parallel_joins_share_the_querys_segments() {
    let (server, mut session) = with_tables();
    session.run("CREATE TABLE few AS SELECT id, j FROM b WHERE id <= 2000; ANALYZE few");
    let joins: String = (0..8).map(|n| format!(" LEFT JOIN few f{n} ON f{n}.id = a.id % 2000 + {n}")).collect();
    let total: String = (0..8).map(|n| format!(" + f{n}.j")).collect();
    let query = format!("SELECT a.id, repeat(t, 20), 0{total} AS total FROM a{joins}");
    let (segments, bytes) = shared_while_paused(&server, "SET work_mem = '64MB'", &query, "total > 0");
    assert!((2..=5).contains(&segments) && bytes < 8 << 20, "{segments} segments of {bytes} bytes");
    let (segments, _) = shared_while_paused(&server, "SET max_parallel_workers = 0", &query, "total > 0");
    assert_eq!(segments, 1, "a leader with no workers needs only the Gather's");
}

#[test]
fn a_rescanned_parallel_join_does_not_grow() {
    let (server, _session) = with_tables();
    let query = "SELECT n FROM generate_series(1, 60) n
                 LEFT JOIN (SELECT count(*) AS c FROM (SELECT a.t FROM a JOIN b USING (k) LIMIT 3000) j) t ON c > n";
    let (_, bytes) = shared_while_paused(&server, "SET enable_material = off", query, "n = 60");
    assert!(bytes < 12 << 20, "{bytes}");
}
