use winnow_test::Cluster;
use winnow_test::fuzz::{self, Limits, Report};

fn compare(first_schema: u64, queries: u64) -> Report {
    let clusters = [Cluster::plain().expect("a server")];
    let report = fuzz::run(&clusters, first_schema, Limits { time: None, compared: Some(queries), failures: 1 });
    assert!(report.failures.is_empty(), "{}", report.failures.join("\n"));
    assert_eq!(report.compared, queries);
    report
}

#[test]
fn random_queries_have_stocks_answers() {
    let Report { compared, on_our_nodes, on_lookups, planted, starved, .. } = compare(0, 600);
    assert!(starved > 0);
    assert!(on_our_nodes * 2 > compared, "only {on_our_nodes} of {compared} ran on our nodes");
    assert!(on_lookups * 10 > compared, "only {on_lookups} of {compared} ran on a lookup");
    assert!(planted * 10 > compared, "only {planted} of {compared} had planted errors");
}

#[test]
fn random_queries_have_stocks_answers_on_the_nodes_that_auto_chooses() {
    let Report { compared, chosen_by_cost, .. } = compare(3, 150);
    assert!(chosen_by_cost * 10 > compared, "only {chosen_by_cost} of {compared}");
}
