//! The SQL in the README and the manual.

use std::fs;
use std::path::Path;

use winnow_test::output_of;

use crate::server;

pub fn blocks<'a>(page: &'a str, language: &str) -> Vec<&'a str> {
    page.split("```").skip(1).step_by(2).filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')).collect()
}

/// Each page but that of `rollout.rs` runs in psql in a new database. The nodes in the output that it shows must be in the real output.
#[test]
fn every_example_runs() {
    let (server, root) = (server("shared_preload_libraries = ''"), Path::new(env!("CARGO_MANIFEST_DIR")).join(".."));
    let docs = fs::read_dir(root.join("docs")).expect("the manual").map(|entry| entry.expect("a file").path());
    let mut nodes_seen = 0;
    for path in docs
        .filter(|path| path.extension().is_some_and(|ending| ending == "md") && !path.ends_with("rollout.md"))
        .chain([root.join("README.md")])
    {
        let page = fs::read_to_string(&path).expect("a page");
        let mut script = blocks(&page, "sql").concat();
        if !script.contains("CREATE EXTENSION pg_winnow") {
            script.insert_str(0, "CREATE EXTENSION pg_winnow;\n");
        }
        fs::write(server.directory().join("page.sql"), script).expect("a file");
        server
            .connect()
            .run("DROP DATABASE IF EXISTS mydb WITH (FORCE)")
            .run("CREATE DATABASE mydb TEMPLATE template0");
        let output = output_of(server.client("psql").args(["-X", "-v", "ON_ERROR_STOP=1", "-f", "page.sql", "mydb"]));
        let output = output.unwrap_or_else(|error| panic!("in {}: {error}", path.display()));
        let shown = blocks(&page, "text").concat();
        for node in shown.split(|symbol: char| !symbol.is_alphabetic()).filter(|word| word.starts_with("Winnow")) {
            assert!(output.contains(node), "{} shows {node}, but gives {output}", path.display());
            nodes_seen += 1;
        }
    }
    assert!(nodes_seen > 0);
}
