//! What the test suites share.

use std::time::{Duration, Instant};

use crate::{Server, Session};

/// Two tables whose keys overlap in part, and are large enough to spill at the least `work_mem`.
/// `a.k`, `a.j` and `b.j` have NULLs, and `b.k` has none.
pub const TABLES: &str = "
    CREATE TABLE a AS SELECT i AS id, nullif(hashint8extended(i % 15000, 0), hashint8extended(7, 0)) AS k, nullif(i % 11, 3) AS j,
        'w' || i % 14000 AS t, md5((i % 16000)::text)::uuid AS u, (i % 9000 / 4.0)::numeric AS n, i % 9000 * interval '1 day' AS v
    FROM generate_series(1, 20000) i;
    CREATE TABLE b AS SELECT i AS id, hashint8extended(i * 3 % 40000, 0) AS k, nullif(i % 13, 5) AS j,
        'w' || i * 2 % 30000 AS t, md5((i * 2)::text)::uuid AS u, round(i / 2.0, 3) AS n, i * interval '48 hours' AS v
    FROM generate_series(1, 16000) i;
    ANALYZE";

pub fn server(settings: &str) -> Server {
    Server::start(settings).expect("a server")
}

pub fn with_tables() -> (Server, Session) {
    let server = server("");
    let mut session = server.connect();
    session.run(TABLES);
    (server, session)
}

pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(20);
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// The segments that stay, including the one that a session keeps after its first parallel query.
pub fn lasting_segments(server: &Server, session: &mut Session) -> usize {
    session.run("BEGIN; SET LOCAL winnow.mode = off").run(crate::PARALLEL).run("SELECT count(*) FROM a; ROLLBACK");
    segments(server)
}

/// Leaves out those of 1 MB, which the server adds for its statistics when it likes. Every join also makes others.
pub fn segments(server: &Server) -> usize {
    server.segment_sizes().expect("a running server").into_iter().filter(|&size| size != 1 << 20).count()
}

pub fn assert_nothing_is_left(server: &Server, session: &mut Session, segments_before: usize) {
    let workers = "SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'parallel worker'";
    wait_until("the workers have gone", || session.value(workers) == "0");
    wait_until("the files have gone", || server.sizes_in("base/pgsql_tmp").is_empty());
    wait_until("the segments have gone", || segments(server) <= segments_before);
}

/// A figure of a process's memory, as Linux counts it.
pub fn kilobytes(pid: &str, field: &str) -> Option<u64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let figure = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))?;
    figure.trim().strip_suffix(" kB")?.parse().ok()
}

pub fn private_bytes(pid: &str) -> Option<u64> {
    kilobytes(pid, "RssAnon").map(|kilobytes| kilobytes << 10)
}

/// Repeats queries in which eight workers race for one NULL, one row or one hot key.
pub fn run_races(repeats: usize) {
    let server = server("");
    let mut session = server.connect();
    session.run(
        "CREATE TABLE o WITH (parallel_workers = 8) AS SELECT i AS id, CASE WHEN i <= 300 THEN 1 ELSE -i END AS k FROM generate_series(1, 600) i;
         CREATE TABLE s WITH (parallel_workers = 8) AS SELECT i AS id, 1 AS k, nullif(i, 77777) AS n FROM generate_series(1, 200000) i; ANALYZE",
    );
    session
        .run(crate::PARALLEL)
        .run("SET max_parallel_workers_per_gather = 8; SET parallel_leader_participation = off");
    // Below a grouping, a worker that comes after the input has ended does not start the join.
    session.run("SET winnow.enable_aggregate = off");
    for (direction, node, source, expected) in [
        ("reverse", "DedupSemiReverse", "o WHERE EXISTS (SELECT FROM s WHERE s.k = o.k)", "300|45150"),
        ("reverse", "DedupSemiReverse", "o WHERE EXISTS (SELECT FROM s WHERE s.k = o.k AND s.id > o.id)", "300|45150"),
        ("forward", "NotIn", "o WHERE k NOT IN (SELECT n FROM s)", "0|NULL"),
        ("forward", "NotIn", "o WHERE k NOT IN (SELECT k FROM s WHERE id = 77777)", "300|135150"),
        ("auto", "HashJoin", "o FULL JOIN s ON o.id = s.n % 1000 AND o.k = 1", "200300|9165150"),
        ("auto", "Except", "(SELECT k AS id FROM s EXCEPT ALL SELECT k FROM s WHERE id > 9) o", "9|9"),
    ] {
        let query = format!("SELECT count(*), sum(o.id) FROM {source}");
        session.run(&format!("SET winnow.mode = force; SET winnow.semi_direction = {direction}"));
        assert_eq!(
            session.explain("force", "ANALYZE", &query).count(&format!("Parallel Winnow{node}"), "Actual Loops"),
            8
        );
        (0..repeats).for_each(|_| assert_eq!(session.value(&query), expected, "{query}"));
    }
}
