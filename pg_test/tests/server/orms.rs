//! Semi joins in disguise, as Django and SQLAlchemy write them. `ORM_PYTHON` is an interpreter that has both.

use std::process::Command;

use serde_json::Value;
use winnow_test::{Plan, output_of};

use crate::server;

const TABLES: &str = "
    CREATE TABLE parent AS SELECT i AS id, i % 5000 AS owner, nullif(i % 30000, 1) AS code, md5(i::text) AS title
    FROM generate_series(1, 60000) i;
    CREATE TABLE child AS SELECT i AS id, 1 + i % 59999 AS parent_id, i / 60000 % 2 AS kind, i % 20011 AS person,
        nullif(i * 2 % 9973, 2) AS code
    FROM generate_series(1, 180000) i;
    ALTER TABLE parent ADD PRIMARY KEY (id); CREATE INDEX ON parent (owner);
    ALTER TABLE child ADD PRIMARY KEY (id); CREATE INDEX ON child (parent_id); CREATE INDEX ON child (person);
    UPDATE child SET kind = 1 WHERE id % 3 = 0; ANALYZE";

fn has_null_safe_key(plan: &Plan) -> bool {
    plan.winnow_nodes()
        .iter()
        .any(|(_, node)| node["Keys"].as_str().is_some_and(|keys| keys.contains("IS DISTINCT FROM")))
}

#[test]
fn their_statements_are_served_with_stocks_rows() {
    let server = server("");
    server.connect().run(TABLES).run("VACUUM");
    let python = std::env::var("ORM_PYTHON").expect("make test sets ORM_PYTHON");
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/orms/statements.py");
    let output = output_of(Command::new(python).arg(script).arg(server.directory())).expect("the script's output");
    assert_eq!(output.lines().count(), 12);
    for line in output.lines() {
        let result: Value = serde_json::from_str(line).expect("JSON");
        let (name, plan) = (result["name"].as_str().expect("a name"), Plan(result["plan"].clone()));
        assert!(result["ours"] == result["stock"] && result["stock"][0].is_number(), "{name}");
        let names = plan.names().join(" ");
        let is_served = match name.split_once(' ').expect("a library").1 {
            "distinct" => names.contains("WinnowDedupSemi") && !names.contains("WinnowDistinct"),
            "distinct or" => names.contains("WinnowMark") && !names.contains("WinnowDistinct"),
            "neither" => {
                plan.nodes().iter().filter(|node| node["Relation Name"] == "child").count() >= 2 && !names.is_empty()
            }
            shape if shape.starts_with("null-safe") => has_null_safe_key(&plan),
            _ => plan.node("WinnowKeyScan")["Method"] == "indexes",
        };
        assert!(is_served, "{name}: {names} in {}", plan.0);
    }
}
