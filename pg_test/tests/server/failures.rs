//! Errors, cancellation and lost workers. None may leave a file, a segment or a process behind.

use winnow_test::{PARALLEL, Server, Session, output_of};

use crate::{assert_nothing_is_left, lasting_segments, server, wait_until, with_tables};

#[test]
fn errors_keep_their_code_and_context() {
    let (server, mut session) = with_tables();
    session.run(
        "CREATE FUNCTION picky(x int) RETURNS int STABLE PARALLEL SAFE LANGUAGE plpgsql AS
         $$ BEGIN IF x = 15000 THEN RAISE 'no' USING ERRCODE = 'WN001'; END IF; RETURN x * 100003; END $$",
    );
    let segments = lasting_segments(&server, &mut session);
    for query in [
        "SELECT count(*) FROM a WHERE picky(id) NOT IN (SELECT id FROM b WHERE id < 9)",
        "SELECT count(*) FROM a WHERE id < 3 AND k NOT IN (SELECT picky(id) FROM b)",
        "SELECT count(*) FROM a WHERE id < 3 AND k NOT IN (SELECT k FROM b WHERE picky(id) > 0)",
        "SELECT count(*) FROM a JOIN b ON a.id = b.id AND picky(a.id + 0 * b.id) > 0",
        "SELECT id FROM a EXCEPT SELECT picky(id) FROM b",
    ] {
        let stock = session.run(winnow_test::SERIAL).answer_in("off", query);
        assert_eq!(stock.code(), "WN001");
        session.in_every_setting(|session, is_parallel, _| {
            assert!(!session.explain("force", "COSTS", query).names().is_empty());
            let ours = session.answer_in("force", query);
            // A worker adds a line of its own to the context.
            assert!(
                if is_parallel { format!("{ours:?}").contains("function picky(integer) line") } else { ours == stock },
                "{ours:?}"
            );
            assert_eq!(ours.code(), "WN001");
        });
    }
    assert_nothing_is_left(&server, &mut session, segments);
}

#[test]
fn what_stock_would_not_evaluate_raises_no_error() {
    let (_server, mut session) = with_tables();
    session.in_every_setting(|session, _, _| {
        let unreached = "SELECT id FROM a WHERE id < 0 AND k NOT IN (SELECT 1 / (id - 9) FROM b)";
        assert_eq!(session.answer_in("force", unreached), session.answer_in("off", unreached));
        session.check("WinnowNotIn", "SELECT id FROM a WHERE 1 / (id - 9) NOT IN (SELECT id FROM b WHERE id < 0)");
    });
    session.run("RESET ALL");
    session.check(
        "WinnowLookup",
        "SELECT id FROM a WHERE 100 / (4 - id) > 0 AND id <> ALL (SELECT id + 5 FROM b) LIMIT 3",
    );
}

/// Each spends a very long time in one phase. `endless` and `sleepy` make rows without end or without haste.
const LONG_RUNNING: [&str; 9] = [
    "SELECT count(*) FROM a WHERE NOT EXISTS (SELECT FROM endless WHERE hashint8extended(x, 0) = k)",
    "SELECT count(*) FROM endless WHERE NOT EXISTS (SELECT FROM b WHERE k = x)",
    "SELECT count(*) FROM a WHERE NOT EXISTS (SELECT FROM b WHERE b.k = a.k AND sleepy(id))",
    "SELECT count(*) FROM wide x WHERE NOT EXISTS (SELECT FROM wide y WHERE x.zero = y.zero AND (x.id | y.id) < 0)",
    "SELECT count(*) FROM wide x JOIN wide y USING (zero)",
    "SELECT count(*) FROM wide WHERE (c1, c2, c3, c4, c5, c6, c7, c8, c9, c10, c11, c12, c13, c14, id)
         NOT IN (SELECT c1, c2, c3, c4, c5, c6, c7, c8, c9, c10, c11, c12, c13, c14, nullif(~id, -2) FROM wide)",
    "SELECT id FROM a EXCEPT ALL SELECT x FROM endless WHERE x < 0",
    "SELECT count(*) FROM a WHERE k NOT IN (SELECT hashint8extended(x, 1) FROM endless)",
    "SELECT count(*) FROM endless WHERE x + 1 > ALL (SELECT k FROM b)",
];

fn with_long_inputs() -> (Server, Session) {
    let (server, mut session) = with_tables();
    let patterned: String =
        (1..=14).map(|bit| format!(", CASE WHEN i >> {bit} & 1 = 0 THEN 0 END AS c{bit}")).collect();
    session.run(&format!(
        "CREATE VIEW endless AS SELECT generate_series(1, 1e15::int8) AS x;
         CREATE TABLE wide AS SELECT i AS id, 0 AS zero{patterned} FROM generate_series(1, 150000) i;
         CREATE FUNCTION sleepy(x int) RETURNS bool STABLE PARALLEL SAFE LANGUAGE plpgsql AS
         $$ BEGIN IF x = 1 THEN PERFORM pg_sleep(3600); END IF; RETURN true; END $$;
         ANALYZE; SET winnow.semi_direction = forward"
    ));
    (server, session)
}

#[test]
fn every_phase_can_be_cancelled() {
    let (server, mut session) = with_long_inputs();
    let segments = lasting_segments(&server, &mut session);
    session.in_every_setting(|session, _, _| {
        for query in LONG_RUNNING {
            assert!(!session.explain("force", "COSTS", query).names().is_empty(), "{query}");
            let answer = session.answer_in("force", &format!("SET LOCAL statement_timeout = '150ms'; {query}"));
            assert_eq!(answer.code(), "57014", "{query}");
        }
    });
    assert_nothing_is_left(&server, &mut session, segments);
}

#[test]
fn losing_a_participant_is_an_error_and_not_a_hang() {
    let (server, mut observer) = with_long_inputs();
    let segments = lasting_segments(&server, &mut observer);
    for victim in ["parallel worker", "client backend"] {
        for query in [LONG_RUNNING[2], LONG_RUNNING[3]] {
            let mut session = server.connect();
            session.run(PARALLEL).run("SET winnow.mode = force; SET work_mem = '64kB'; SET application_name = victim");
            // If the leader took the last query's one partition, no worker would be left to lose.
            session.run(&format!("SET parallel_leader_participation = {}", query != LONG_RUNNING[3]));
            session.run("SET statement_timeout = '60s'");
            let answer = std::thread::scope(|scope| {
                let running = scope.spawn(|| session.answer(query));
                wait_until("the join has files", || !server.sizes_in("base/pgsql_tmp").is_empty());
                let kill = format!(
                    "SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity WHERE application_name = 'victim' AND backend_type = '{victim}'"
                );
                wait_until("there is a victim", || observer.value(&kill) != "0");
                running.join().expect("an answer")
            });
            assert!(["57P01", "08006"].contains(&answer.code()), "{answer:?}");
            drop(session);
            assert_nothing_is_left(&server, &mut observer, segments);
        }
    }
}

#[test]
fn temporary_files_obey_their_limit_and_tablespace() {
    let (server, mut session) = with_tables();
    let (segments, query) = (lasting_segments(&server, &mut session), "SELECT * FROM a FULL JOIN b USING (k)");
    session.run("SET temp_file_limit = 0");
    session.in_every_setting(|session, _, is_short| {
        assert_eq!(session.answer_in("force", query).code(), if is_short { "53400" } else { "00000" });
    });
    assert_nothing_is_left(&server, &mut session, segments);

    session
        .run("RESET temp_file_limit; SET allow_in_place_tablespaces = on")
        .run("CREATE TABLESPACE scratch LOCATION ''");
    session.run("SET temp_tablespaces = scratch; SET log_temp_files = 0");
    session.in_every_setting(|session, _, _| assert_eq!(session.answer_in("force", query).code(), "00000"));
    let log = server.log();
    let files: Vec<&str> = log.lines().filter(|line| line.contains("temporary file: path")).collect();
    assert!(!files.is_empty() && files.iter().all(|line| line.contains("pg_tblspc/")), "{files:#?}");
}

#[test]
fn a_join_finishes_when_shared_memory_segments_run_out() {
    let ((_folder, library), (server, mut session)) = (crate::hooks::neighbour(), with_tables());
    session.run(&format!("CREATE FUNCTION leave_segments(int) RETURNS void LANGUAGE c AS '{library}'"));
    let segments = lasting_segments(&server, &mut session);
    session
        .run(PARALLEL)
        .run("SET join_collapse_limit = 1; SET winnow.semi_direction = forward; SET enable_parallel_hash = off");
    let tests: String = (0..20).map(|n| format!(" AND NOT EXISTS (SELECT FROM b WHERE b.k # {n} = a.k)")).collect();
    let query = format!("SELECT count(*) FROM a WHERE true{tests}");
    // The Gather takes one, and the others go to its DSA area.
    for free in [1, 2, 3] {
        let mut hoarder = server.connect();
        hoarder.run(&format!("SELECT leave_segments({free})"));
        let plan = session.check("Parallel WinnowAnti", &query);
        assert_eq!(plan.names(), ["Parallel WinnowAnti"; 20]);
        assert!(plan.winnow_nodes().iter().any(|(_, node)| node["Partitions Spilled"] != 0));
        drop(hoarder);
        assert_nothing_is_left(&server, &mut session, segments);
    }
}

#[test]
fn a_killed_worker_gives_ordinary_crash_recovery() {
    let (server, mut session) = with_long_inputs();
    let (mut observer, query) = (server.connect(), "SELECT count(*) FROM a FULL JOIN b USING (k)");
    let expected = session.run(PARALLEL).run("SET winnow.mode = force; SET work_mem = '64kB'").value(query);
    // One worker among several could finish its share and be gone before the signal.
    session.run("SET max_parallel_workers_per_gather = 1; SET parallel_leader_participation = off");
    session.run("SET statement_timeout = '60s'");
    let answer = std::thread::scope(|scope| {
        let running = scope.spawn(|| session.answer(LONG_RUNNING[3]));
        let worker = "SELECT pid FROM pg_stat_activity WHERE backend_type = 'parallel worker' LIMIT 1";
        wait_until("the join has files", || !server.sizes_in("base/pgsql_tmp").is_empty());
        wait_until("there is a worker", || !observer.value(worker).is_empty());
        output_of(server.command("pg_ctl").args(["kill", "KILL", &observer.value(worker)]))
            .expect("our own server's worker");
        running.join().expect("an answer")
    });
    assert_ne!(answer.code(), "00000");
    wait_until("the server is back", || server.log().matches("ready to accept").count() == 2);
    assert_eq!(server.take_alarms().len(), 1);
    assert!(server.sizes_in("base/pgsql_tmp").is_empty());
    assert_eq!(server.connect().run(PARALLEL).run("SET winnow.mode = force").value(query), expected);
}

#[test]
fn a_client_that_goes_away_ends_its_query() {
    let (server, mut observer) = with_long_inputs();
    let segments = lasting_segments(&server, &mut observer);
    let settings = "SET winnow.mode = force; SET winnow.semi_direction = forward; SET work_mem = '64kB'; SET client_connection_check_interval = 50";
    let mut client = server
        .client("psql")
        .args(["-Xq", "-c", PARALLEL, "-c", settings, "-c", LONG_RUNNING[3]])
        .spawn()
        .expect("psql");
    wait_until("the join has files", || !server.sizes_in("base/pgsql_tmp").is_empty());
    client.kill().and_then(|()| client.wait()).expect("our own child");
    assert_nothing_is_left(&server, &mut observer, segments);
}

#[test]
fn a_recovery_conflict_cancels_a_query_on_a_standby() {
    let (primary, mut writer) = with_long_inputs();
    let standby = primary.replica("max_standby_streaming_delay = 0").expect("a replica");
    let mut session = standby.connect();
    session.run("SET winnow.mode = force; SET winnow.semi_direction = forward; SET work_mem = '64kB'");
    let answer = std::thread::scope(|scope| {
        let running = scope.spawn(|| session.answer(LONG_RUNNING[3]));
        wait_until("the join has files", || !standby.sizes_in("base/pgsql_tmp").is_empty());
        writer.run("TRUNCATE wide");
        running.join().expect("an answer")
    });
    assert_eq!(answer.code(), "40001");
}

#[test]
fn few_file_descriptors_are_enough() {
    let server = server("max_files_per_process = 64");
    let mut session = server.connect();
    session.run(crate::TABLES).run(PARALLEL).run("SET work_mem = '64kB'; SET join_collapse_limit = 1");
    let joins: String = (0..20).map(|n| format!(" JOIN b b{n} ON b{n}.k = b.k")).collect();
    let plan = session.check("WinnowHashJoin", &format!("SELECT count(*) FROM b{joins}"));
    assert!(plan.winnow_nodes().iter().all(|(name, node)| name.ends_with("Aggregate") || node["Disk Used"] != 0));
}

#[test]
fn errors_keep_their_text_in_every_encoding() {
    let (server, mut session) = with_tables();
    session.run("CREATE ROLE reader");
    for (encoding, table) in [("LATIN1", "données"), ("EUC_JP", "顧客"), ("UTF8", "顧客é")] {
        session.run(&format!("CREATE DATABASE {encoding} ENCODING {encoding} TEMPLATE template0"));
        let mut session = server.connect_to(&encoding.to_lowercase()).expect("a connection");
        session.run(&format!("CREATE EXTENSION pg_winnow; CREATE TABLE {table} (k int); SET ROLE reader"));
        let stock = session.answer(&format!("TABLE {table}"));
        assert!(stock.summary().contains(&format!("permission denied for table {table}")), "{stock:?}");
        assert_eq!(session.answer(&format!("SELECT FROM winnow.explain('TABLE {table}')")), stock);
    }
}
