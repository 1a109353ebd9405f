//! `make lint` keeps imports running one way.

use std::fs;
use std::path::Path;
use std::process::Command;

/// Whether scripts/layers.sh accepts a tree with this one file, besides an empty one in each crate.
fn accepts(file: &str, text: &str) -> bool {
    let root = tempfile::tempdir().expect("a folder");
    for (file, text) in [("src/pg/mod.rs", ""), ("src/engine/src/rows/mod.rs", ""), (file, text)] {
        let path = root.path().join(file);
        fs::create_dir_all(path.parent().expect("a folder")).and_then(|()| fs::write(path, text)).expect("a file");
    }
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../scripts/layers.sh");
    Command::new(script).arg(root.path()).output().expect("the script runs").status.success()
}

#[test]
fn an_import_may_run_down_or_stay_in_its_folder() {
    for (file, text) in [
        ("src/scan/heap.rs", "use crate::pg::Pg; use super::Sink; use crate::scan::Wanted;"),
        ("src/ops/join/site.rs", "use crate::node::Operator; use super::shape; use crate::ops::join::Join;"),
        ("src/engine/src/join/scatter/mod.rs", "use crate::hash::Table; use super::Plan;"),
    ] {
        assert!(accepts(file, text), "{file}");
    }
}

#[test]
fn any_other_fails_however_it_is_spelled() {
    for (file, text) in [
        ("src/scan/heap.rs", "use crate::node::Operator;"),
        ("src/scan/heap.rs", "use crate::{node, pg};"),
        ("src/scan/heap.rs", "fn f() { super::super::node::f() }"),
        ("src/scan/mod.rs", "use super::node;"),
        ("src/pg/list.rs", "use crate::analysis::Reason;"),
        ("src/ops/set_op/mod.rs", "use crate::ops::join::Join;"),
        ("src/ops/set_op/mod.rs", "use super::join::Join;"),
        ("src/engine/src/storage/pool.rs", "use crate::hash::Table;"),
        ("src/engine/src/group/mod.rs", "use crate::join::Plan;"),
        ("src/other/mod.rs", ""),
        ("src/node/emit.rs", "// For a semi join."),
    ] {
        assert!(!accepts(file, text), "{file}: {text}");
    }
}
