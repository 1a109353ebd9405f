//! The extension in a real server. Each test has a server of its own.

mod activation;
mod aggregates;
mod compare;
mod concurrency;
mod disguises;
mod explain;
mod expressions;
mod failures;
mod filters;
mod fuzzer;
mod grouping_sets;
mod hash_join;
mod hints;
mod hooks;
mod key_scans;
mod limits;
mod lookups;
mod loops;
mod manual;
mod marks;
mod memory;
mod monitors;
mod not_in;
mod orms;
mod page_reader;
mod parallel;
mod planning;
mod probes;
mod protocol;
mod rare_forms;
mod reasons;
mod rescans;
mod rewrites;
mod rollout;
mod semi_join;
mod set_ops;
mod shards;
mod starvation;
mod statements;
mod statistics;
mod traps;
mod upgrades;

use winnow_test::fixtures::*;

fn name(node: &str, is_parallel: bool) -> String {
    format!("{}{node}", if is_parallel { "Parallel " } else { "" })
}
