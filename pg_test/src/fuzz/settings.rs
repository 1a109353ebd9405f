//! Random settings, none of which may change an answer.

use super::choices::Choices;
use crate::{PARALLEL, SERIAL};

pub fn generate(choices: &mut Choices) -> String {
    // Starting workers takes longer than most statements do, so few plans have all three.
    let mut settings = match choices.rarely(5).then(|| choices.pick(&[1, 2, 2, 3])) {
        Some(workers) => format!("{PARALLEL}; SET max_parallel_workers_per_gather = {workers};"),
        None => format!("{SERIAL};"),
    };
    // Without the joins, lookups serve the subqueries.
    if choices.rarely(3) {
        settings += " SET winnow.enable_not_in = off; SET winnow.enable_semi_join = off;";
    }
    // With our paths off, stock's Nested Loops stay, and adaptive joins serve them.
    if choices.rarely(4) {
        settings += " SET winnow.enable_hash_join = off; SET enable_hashjoin = off; SET enable_mergejoin = off;";
    }
    if choices.rarely(2) {
        settings += &format!(" SET winnow.switch_after = {};", choices.below(40));
    }
    let options: &[(&str, &[&str])] = &[
        ("work_mem", &["'4MB'", "'64kB'", "'64kB'"]),
        ("winnow.semi_direction", &["auto", "forward", "reverse"]),
        ("winnow.enable_page_reader", &["on", "on", "on", "off"]),
        ("winnow.enable_not_in", &["on", "on", "on", "on", "on", "off"]),
        ("winnow.enable_semi_join", &["on", "on", "on", "on", "on", "off"]),
        ("winnow.enable_aggregate", &["on", "on", "on", "on", "on", "off"]),
        ("winnow.enable_bloom_filter", &["on", "on", "off"]),
        ("winnow.lookup_build", &["auto", "first_scan", "third_scan"]),
        ("parallel_leader_participation", &["on", "on", "off"]),
        ("max_parallel_workers", &["8", "8", "1", "0"]),
        ("enable_partitionwise_join", &["off", "on"]),
        ("random_page_cost", &["4", "4", "1"]),
    ];
    for (name, values) in options {
        let value = choices.pick(values);
        if *value != values[0] {
            settings += &format!(" SET {name} = {value};");
        }
    }
    settings
}

/// Settings under which an allocation fails, if the statement makes that many.
pub fn starvation(choices: &mut Choices) -> String {
    let (allocations, in_workers) = (*choices.pick(&[30, 300, 3000]), choices.rarely(5));
    format!(" SET starve.workers = {in_workers}; SET starve.at = {};", 1 + choices.below(allocations))
}
