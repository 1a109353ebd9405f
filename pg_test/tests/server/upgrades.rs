//! Dumps, pg_upgrade and the extension's own upgrade scripts.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use winnow_test::{Server, Session, output_of, pg_config};

use crate::{TABLES, server};

const USES: &str = "
    CREATE VIEW orphans AS SELECT id FROM a WHERE k NOT IN (SELECT k FROM b);
    CREATE VIEW watched AS SELECT operator, executions FROM winnow.stats;
    CREATE VIEW health AS SELECT active, (SELECT count(*) FROM winnow.explain('TABLE orphans')) FROM winnow.status()";

const GRANTS: &str = "
    GRANT EXECUTE ON FUNCTION winnow.reset_stats TO visitor; REVOKE EXECUTE ON FUNCTION winnow.status FROM PUBLIC;
    GRANT SELECT ON watched, health TO visitor";

/// Everything about the extension's objects that a user could notice.
const OBJECTS: &str = "
    SELECT pg_describe_object(classid, objid, 0), obj_description(objid, classid::regclass::name),
           (SELECT (pg_get_functiondef(oid), proacl)::text FROM pg_proc WHERE (tableoid, oid) = (classid, objid)),
           (SELECT (pg_get_viewdef(oid), relacl)::text FROM pg_class WHERE (tableoid, oid) = (classid, objid)),
           (SELECT nspacl::text FROM pg_namespace WHERE (tableoid, oid) = (classid, objid))
    FROM pg_depend WHERE deptype = 'e' AND refobjid = (SELECT oid FROM pg_extension WHERE extname = 'pg_winnow') ORDER BY 1";

fn assert_works(mut session: Session, fresh: &[String]) {
    session.check("WinnowNotIn", "TABLE orphans");
    assert_eq!(session.value("SELECT active, sum(executions) > 0 FROM winnow.status(), watched GROUP BY 1"), "t|t");
    assert_eq!(session.rows(OBJECTS), fresh);
}

#[test]
fn a_dump_restores() {
    let server = server("");
    let fresh = server.connect().run(TABLES).run(USES).run("CREATE ROLE visitor").rows(OBJECTS);
    server.connect().run("CREATE DATABASE copy TEMPLATE template0");
    output_of(server.client("pg_dump").args(["--format=custom", "--file=dump", "postgres"])).expect("a dump");
    output_of(server.client("pg_restore").args(["--exit-on-error", "--dbname=copy", "dump"])).expect("a restore");
    assert_works(server.connect_to("copy").expect("a connection"), &fresh);
}

/// From the installation that `OLD_PG_CONFIG` names, or else from this version to itself.
#[test]
fn pg_upgrade_keeps_the_extension() {
    let current = pg_config().expect("a server");
    let old = Server::start_of(&std::env::var_os("OLD_PG_CONFIG").map_or(current.clone(), PathBuf::from), "")
        .expect("a server");
    old.connect().run(TABLES).run(USES);
    // 15.20 gives every column an option of its own, which an 18 that was released before it refuses to restore.
    for database in ["template1", "postgres"] {
        let mut session = old.connect_to(database).expect("a connection");
        session.run(
            "UPDATE pg_attribute SET attoptions = NULL WHERE attrelid >= 16384 AND attoptions::text LIKE '%pg_attver%'",
        );
    }
    old.stop().expect("it stops");
    let new = Server::initialise(&current).expect("a cluster");
    let mut upgrade = new.command("pg_upgrade");
    upgrade
        .args(["--no-sync", "--username=postgres"])
        .arg("-b")
        .arg(old.bin())
        .arg("-d")
        .arg(old.data())
        .arg("-D")
        .arg(new.data());
    output_of(&mut upgrade).expect("an upgrade");
    new.launch("").expect("it starts");
    assert_works(new.connect(), &server("").connect().rows(OBJECTS));
}

/// pg_test/releases has the script of each released version. Each must lead to what a new installation has, with a user's views and grants.
#[test]
fn every_release_updates_to_this_one() {
    let server = server("");
    let mut session = server.connect();
    let fresh =
        session.run(TABLES).run("CREATE ROLE visitor").run(USES).run(GRANTS).run("DROP VIEW orphans").rows(OBJECTS);
    let shared = output_of(Command::new(pg_config().expect("a server")).arg("--sharedir")).expect("a folder");
    let releases = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("releases")).expect("releases");
    for script in releases.map(|entry| entry.expect("a file").path()) {
        let version = script.file_stem().expect("a name").to_string_lossy();
        // It goes in under another name, with an empty step to its own, in case that is still the current version.
        let files = [format!("kept{version}"), format!("kept{version}--{version}")]
            .map(|name| Path::new(&shared).join(format!("extension/pg_winnow--{name}.sql")));
        fs::copy(&script, &files[0]).and_then(|_| fs::write(&files[1], "")).expect("a private installation");
        let outcome = session.try_run(&format!(
            "DROP EXTENSION pg_winnow CASCADE; CREATE EXTENSION pg_winnow VERSION 'kept{version}'; {USES}; {GRANTS}"
        ));
        let outcome = outcome.and_then(|()| {
            // The new library comes first, and must work under the old objects.
            assert_works(server.connect(), &session.rows(OBJECTS));
            assert_eq!(session.value("TABLE health"), "t|1");
            assert!(session.value("SELECT advice FROM winnow.status()").contains("ALTER EXTENSION pg_winnow UPDATE"));
            session.run("SELECT winnow.reset_stats()").try_run("ALTER EXTENSION pg_winnow UPDATE")
        });
        files.iter().try_for_each(fs::remove_file).expect("our own files");
        outcome.expect("an update");
        assert_works(server.connect(), &fresh);
        session.run("DROP VIEW orphans");
    }
    assert_eq!(session.value("SELECT count(*) FROM watched"), "16");
}

#[test]
fn the_pgxn_description_has_this_version() {
    let meta: serde_json::Value = serde_json::from_str(include_str!("../../../META.json")).expect("JSON");
    assert_eq!([&meta["version"], &meta["provides"]["pg_winnow"]["version"]], [env!("CARGO_PKG_VERSION"); 2]);
}

#[test]
fn dropping_the_extension_leaves_nothing() {
    let server = server("");
    server.connect().run("CREATE DATABASE empty TEMPLATE template0");
    let mut session = server.connect_to("empty").expect("a connection");
    let catalogs = ["namespace", "class", "proc", "type", "depend", "description", "init_privs", "db_role_setting"];
    let counts = format!("SELECT {}", catalogs.map(|name| format!("(SELECT count(*) FROM pg_{name})")).join(", "));
    let before = session.value(&counts);
    assert_ne!(session.run("CREATE EXTENSION pg_winnow").value(&counts), before);
    assert_eq!(session.run("DROP EXTENSION pg_winnow").value(&counts), before);
}
