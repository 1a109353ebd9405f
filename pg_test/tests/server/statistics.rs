//! `winnow.stats`.

use winnow_test::{PARALLEL, SERIAL};

use crate::{TABLES, server, with_tables};

const QUERY: &str = "SELECT count(*) FROM a WHERE k NOT IN (SELECT k FROM b)";
const RUNS: &str = "SELECT executions, scope FROM winnow.stats WHERE operator = 'WinnowNotIn'";

#[test]
fn the_view_counts_what_explain_shows_in_all_connections() {
    let (server, mut session) = with_tables();
    let mut observer = server.connect();
    let rows = session.run("SET winnow.mode = force; SET winnow.semi_direction = forward").value(QUERY);
    session.in_every_setting(|session, is_parallel, is_short| {
        observer.run("SELECT winnow.reset_stats()");
        let plan = session.explain("force", "ANALYZE", QUERY);
        let [disk, rejected] = ["Disk Used", "Bloom Rows Rejected"].map(|field| plan.count("WinnowNotIn", field));
        let counts = observer.value(
            "SELECT operator, executions, parallel_executions, rows, spills, (bytes_spilled + 1023) / 1024, bloom_rejections, scope
             FROM winnow.stats WHERE executions > 0 AND operator <> 'WinnowAggregate' AND stats_reset IS NOT NULL",
        );
        assert_eq!(counts, format!("WinnowNotIn|1|{}|{rows}|{}|{disk}|{rejected}|cluster", u8::from(is_parallel), u8::from(is_short)));
    });
    for workers in [SERIAL, PARALLEL] {
        session.run(workers).run("SELECT FROM b WHERE k NOT IN (SELECT k FROM a)");
    }
    assert_eq!(observer.value("SELECT sum(early_null_stops), count(*) FROM winnow.stats"), "2|16");
}

#[test]
fn anyone_may_read_it_but_resetting_needs_a_grant() {
    let server = server("");
    let mut session = server.connect();
    assert_eq!(session.run("CREATE ROLE visitor; SET ROLE visitor").value(RUNS), "0|cluster");
    assert_eq!(session.answer("SELECT winnow.reset_stats()").code(), "42501");
    session.run("RESET ROLE; GRANT EXECUTE ON FUNCTION winnow.reset_stats TO visitor; SET ROLE visitor; SELECT winnow.reset_stats()");
}

#[test]
fn a_library_that_is_loaded_late_shares_its_counts() {
    let server = server("shared_preload_libraries = ''\nsession_preload_libraries = pg_winnow");
    server.connect().run(TABLES).run(QUERY);
    assert_eq!(server.connect().value(RUNS), "1|cluster");
}

#[test]
fn track_functions_counts_the_calls_of_a_keys_functions() {
    let (_server, mut session) = with_tables();
    session.run(
        "CREATE FUNCTION same(int, int) RETURNS bool IMMUTABLE STRICT LANGUAGE plpgsql AS 'BEGIN RETURN $1 = $2; END';
         CREATE FUNCTION twice(int) RETURNS int IMMUTABLE STRICT LANGUAGE plpgsql AS 'BEGIN RETURN 2 * $1; END';
         CREATE OPERATOR === (LEFTARG = int, RIGHTARG = int, FUNCTION = same, COMMUTATOR = ===, HASHES);
         CREATE OPERATOR CLASS same_ops FOR TYPE int USING hash AS OPERATOR 1 ===, FUNCTION 1 hashint4(int)",
    );
    let query = "SELECT FROM a JOIN b ON a.id === twice(b.id) WHERE a.id <= 100 AND b.id <= 70";
    session.check("WinnowHashJoin", query);
    session.run("SET winnow.mode = force; SET track_functions = pl; BEGIN").run(query);
    let calls = session.rows("SELECT funcname, calls FROM pg_stat_xact_user_functions ORDER BY 1");
    assert_eq!(calls, ["same|50", "twice|70"]);
}

#[test]
fn track_io_timing_covers_temporary_files() {
    let (_server, mut session) = with_tables();
    session.run("SET track_io_timing = on").in_every_setting(|session, _, is_short| {
        let plan = session.explain("force", "ANALYZE, BUFFERS", "SELECT a.t, b.t FROM a FULL JOIN b USING (k)");
        for field in ["Temp I/O Read Time", "Temp I/O Write Time"] {
            assert_eq!(plan.node("WinnowHashJoin")[field].as_f64().expect("a time") > 0.0, is_short, "{field}");
        }
    });
}
