use std::time::Duration;

use winnow_test::{Server, fuzz};

#[test]
fn random_queries_have_stocks_answers() {
    let report = fuzz::run(&Server::start_starvable().expect("a server"), 0, Duration::from_secs(10));
    assert!(report.failure.is_none(), "{}", report.failure.unwrap_or_default());
    assert!(report.starved > 0);
    assert!(
        report.on_our_nodes * 2 > report.queries,
        "only {} of {} ran on our nodes",
        report.on_our_nodes,
        report.queries
    );
}

#[test]
fn random_queries_have_stocks_answers_on_the_nodes_that_auto_chooses() {
    let report = fuzz::run(&Server::start_starvable().expect("a server"), 3, Duration::from_secs(10));
    assert!(report.failure.is_none(), "{}", report.failure.unwrap_or_default());
    assert!(report.chosen_by_cost * 10 > report.queries, "only {} of {}", report.chosen_by_cost, report.queries);
}
