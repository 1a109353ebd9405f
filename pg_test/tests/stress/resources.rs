//! Full disks and long lives.

use winnow_test::{PARALLEL, SERIAL, Server};

use crate::{assert_nothing_is_left, lasting_segments, private_bytes, with_tables};

const LARGE: &str =
    "CREATE UNLOGGED TABLE large AS SELECT i AS id, md5(i::text) AS t FROM generate_series(1, 3000000) i; ANALYZE";
const QUERY: &str = "SELECT count(*) FROM large WHERE t NOT IN (SELECT t FROM large WHERE id > 5)";

#[test]
fn a_full_temporary_disk_is_a_clear_error() {
    let (server, mut session) = with_tables();
    let disk = std::env::var("SMALL_DISK").expect("use make stress");
    session.run(LARGE).run(&format!("CREATE TABLESPACE small LOCATION '{disk}'"));
    let segments = lasting_segments(&server, &mut session);
    for workers in [SERIAL, PARALLEL] {
        assert_eq!(session.run(workers).run("SET temp_tablespaces = small").answer_in("force", QUERY).code(), "53100");
        assert_nothing_is_left(&server, &mut session, segments);
        assert_eq!(
            session.value("SELECT count(*) FROM pg_tablespace t, pg_ls_tmpdir(t.oid) WHERE spcname = 'small'"),
            "0"
        );
        assert_eq!(session.run("RESET temp_tablespaces").value(QUERY), "5");
    }
}

#[test]
fn joins_spill_rather_than_fill_a_small_dev_shm() {
    let server = Server::start("dynamic_shared_memory_type = posix\nwork_mem = 1GB").expect("a server");
    server.connect().run(LARGE);
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                let plan = server.connect().run(PARALLEL).explain("force", "ANALYZE", QUERY);
                assert!(plan.count("Parallel WinnowNotIn", "Disk Used") > 0);
                assert_eq!(server.connect().run(PARALLEL).value(QUERY), "5");
            });
        }
    });
}

#[test]
fn memory_is_flat_over_many_executions_and_rescans() {
    let (server, mut session) = with_tables();
    let segments = lasting_segments(&server, &mut session);
    session.run(
        "CREATE TABLE few AS SELECT id, t FROM a WHERE id < 40; SET winnow.mode = force; SET enable_material = off",
    );
    let small =
        "SELECT count(*) AS c FROM (SELECT t FROM few WHERE id NOT IN (SELECT id << 1 FROM few) EXCEPT SELECT 'w1') s";
    let executions = format!("DO $$ BEGIN FOR i IN 1..50000 LOOP ASSERT ({small}) = 19; END LOOP; END $$");
    let rescans = |limit: &str| {
        format!(
            "SELECT sum(c) FROM generate_series(1, 1000) n
         LEFT JOIN (SELECT count(*) AS c FROM (SELECT t FROM few x JOIN few y USING (t) LIMIT {limit}) s) t ON c > -n"
        )
    };
    let pid = session.value("SELECT pg_backend_pid()");
    let [first, second] = [(); 2].map(|()| {
        session.run(SERIAL).run(&executions).run(PARALLEL).run("SELECT winnow.reset_stats()");
        assert_eq!([session.value(&rescans("ALL")), session.value(&rescans("3"))], ["39000", "3000"]);
        assert_eq!(session.value("SELECT sum(parallel_executions) FROM winnow.stats"), "2000");
        private_bytes(&pid).expect("a live backend")
    });
    assert!(second < first + (1 << 20), "{first} bytes grew to {second}");
    assert_nothing_is_left(&server, &mut session, segments);
}
