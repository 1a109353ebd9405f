use winnow_test::Server;

use crate::{TABLES, server, with_tables};

const QUERY: &str = "SELECT count(*) FROM a WHERE k NOT IN (SELECT k FROM b)";

#[test]
fn creating_the_extension_is_enough_and_dropping_it_ends_its_plans() {
    let server = server("shared_preload_libraries = ''");
    server.connect().run("DROP EXTENSION pg_winnow").run(TABLES);
    let mut session = server.connect();
    session.run(&format!("CREATE EXTENSION pg_winnow; PREPARE q AS {QUERY}"));
    assert_eq!(session.explain("auto", "COSTS", "EXECUTE q").names(), ["WinnowNotIn"]);
    let answer = session.value("EXECUTE q");

    server.connect().run("DROP EXTENSION pg_winnow");
    assert!(!session.value("EXPLAIN EXECUTE q").contains("Winnow"));
    assert_eq!(session.value("EXECUTE q"), answer);
    assert_eq!(session.value("SELECT count(*) FROM pg_namespace WHERE nspname = 'winnow'"), "0");
}

#[test]
fn workers_find_the_nodes_of_a_library_that_only_the_leader_loaded() {
    let server = server("shared_preload_libraries = ''");
    let mut session = server.connect();
    session.run(TABLES).run("LOAD 'pg_winnow'; SET parallel_leader_participation = off").run(winnow_test::PARALLEL);
    session.check("Parallel WinnowNotIn", QUERY);
}

#[test]
fn settings_apply_to_prepared_statements() {
    let (_server, mut session) = with_tables();
    session.run(&format!("PREPARE q AS {QUERY}"));
    let changes =
        [("mode = auto", true), ("mode = off", false), ("mode = force", true), ("enable_not_in = off", false)];
    for (change, is_used) in changes {
        session.run(&format!("SET winnow.{change}"));
        assert_eq!(session.value("EXPLAIN EXECUTE q").contains("WinnowNotIn"), is_used, "{change}");
    }
}

#[test]
fn each_switch_turns_off_its_nodes() {
    let (_server, mut session) = with_tables();
    for (switch, query) in [
        ("enable_semi_join", "SELECT FROM a WHERE k IN (SELECT k FROM b)"),
        ("enable_semi_join", "SELECT k IN (SELECT k FROM b) FROM a"),
        ("enable_lookup", "SELECT FROM a WHERE k > ALL (SELECT k FROM b)"),
        ("enable_set_ops", "SELECT k FROM a EXCEPT SELECT k FROM b"),
        ("enable_hash_join", "SELECT FROM a JOIN b USING (k)"),
    ] {
        let node = session.run("RESET ALL").explain("force", "COSTS", query).names().remove(0);
        assert!(
            !session
                .run(&format!("SET winnow.{switch} = off"))
                .explain("force", "COSTS", query)
                .names()
                .contains(&node)
        );
    }
}

/// What a statement says on the side.
fn notices(server: &Server, statement: &str) -> String {
    let output = server.client("psql").args(["-X", "-v", "ON_ERROR_STOP=1", "-c", statement]).output().expect("psql");
    assert!(output.status.success(), "{output:?}");
    String::from_utf8_lossy(&output.stderr).into_owned()
}

const STATUS: &str = "SELECT active, loaded_by, advice FROM winnow.status()";

#[test]
fn creating_the_extension_gives_the_statement_that_loads_it_everywhere() {
    let server = server("shared_preload_libraries = ''\nsession_preload_libraries = 'plpgsql'");
    let mut admin = server.connect();
    for (change, fix) in [
        ("", "ALTER DATABASE postgres SET session_preload_libraries = 'plpgsql', 'pg_winnow';"),
        (
            "ALTER DATABASE postgres SET session_preload_libraries = '$libdir/auto_explain', 'plpgsql'",
            "ALTER DATABASE postgres SET session_preload_libraries = '$libdir/auto_explain', 'plpgsql', 'pg_winnow';",
        ),
        (
            "ALTER ROLE postgres SET session_preload_libraries = auto_explain",
            "ALTER ROLE postgres IN DATABASE postgres SET session_preload_libraries = 'auto_explain', 'pg_winnow';",
        ),
    ] {
        let stored = "SELECT array_agg(setconfig::text) FROM pg_db_role_setting";
        let before = admin.run("DROP EXTENSION pg_winnow").run(change).value(stored);
        let said = notices(&server, "CREATE EXTENSION pg_winnow");
        assert!(said.contains(fix), "{said}");
        assert_eq!(admin.value(stored), before);
        assert_eq!(
            server.connect().value(STATUS),
            format!("f|NULL|New connections do not load the library. Run: {fix}")
        );
        admin.run(fix);
        assert_eq!(server.connect().value(STATUS), "t|session_preload_libraries|NULL");
    }
    assert_eq!(
        admin.value(STATUS),
        "f|NULL|This connection has not loaded the library, but new ones do. Connect again."
    );
    assert_eq!(notices(&server, "DROP EXTENSION pg_winnow; CREATE EXTENSION pg_winnow"), "");
}

#[test]
fn status_tells_how_the_library_was_loaded() {
    let server = server("shared_preload_libraries = ''");
    for (statement, way) in [
        ("LOAD 'pg_winnow'", "LOAD"),
        ("SELECT winnow.library_version()", "a function call"),
        ("DROP EXTENSION pg_winnow; CREATE EXTENSION pg_winnow", "CREATE EXTENSION"),
    ] {
        let status = server.connect().run(statement).value(STATUS);
        assert!(status.starts_with(&format!("t|{way}|New connections do not")), "{status}");
    }
    let status = server.connect().run("CREATE ROLE visitor; SET ROLE visitor").value(STATUS);
    assert!(status.starts_with("f|NULL|A superuser must"), "{status}");
}

#[test]
fn a_preloaded_library_is_silent() {
    let server = server("");
    assert_eq!(notices(&server, "DROP EXTENSION pg_winnow; CREATE EXTENSION pg_winnow"), "");
    let mut session = server.connect();
    assert_eq!(session.value(STATUS), "t|shared_preload_libraries|NULL");
    assert!(
        session.run("SET winnow.mode = off").value(STATUS).starts_with("f|shared_preload_libraries|It is switched off")
    );
}
