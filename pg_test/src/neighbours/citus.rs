//! Statements over distributed, reference and local tables.

use anyhow::{Result, ensure};
use serde_json::Value;

use super::{Case, case, fields};
use crate::{Cluster, Loading};

pub const TABLES: &[&str] = &[
    "CREATE TABLE a (id int8, k int8, j int4, t text); CREATE TABLE b (LIKE a); CREATE TABLE r (LIKE a); CREATE TABLE l (LIKE a);
     CREATE TABLE copy (LIKE a)",
    "SELECT create_distributed_table(name, 'id') FROM unnest('{a, b, copy}'::regclass[]) name; SELECT create_reference_table('r')",
    "INSERT INTO a SELECT i, hashint8extended(i, 0), i % 10, md5(i::text) FROM generate_series(1, #) i",
    "INSERT INTO b SELECT i, hashint8extended(i, 0), i % 10, md5(i::text) FROM generate_series(# / 10, # + # / 10) i",
    "INSERT INTO r SELECT * FROM b WHERE j < 3; INSERT INTO l SELECT * FROM b WHERE j > 6",
    "CREATE INDEX ON a (id)",
    "VACUUM ANALYZE",
];

pub const CASES: &[Case] = &[
    case("NOT IN", "NotIn|Lookup", "SELECT count(*), sum(id) FROM a WHERE k NOT IN (SELECT k FROM b)"),
    case(
        "NOT IN, by the distribution column",
        "NotIn|Lookup",
        "SELECT count(*) FROM a WHERE id NOT IN (SELECT id FROM b)",
    ),
    case("NOT IN, two columns", "NotIn|Lookup", "SELECT count(*) FROM a WHERE (t, j) NOT IN (SELECT t, j FROM b)"),
    case("IN under OR", "Mark|Lookup", "SELECT count(*), sum(id) FROM a WHERE j = 1 OR k IN (SELECT k FROM b)"),
    case(
        "EXISTS under OR, pushed down",
        "Mark|Lookup",
        "SELECT count(*) FROM a WHERE j = 1 OR EXISTS (SELECT FROM b WHERE b.id = a.id AND b.j <= a.j)",
    ),
    case(
        "EXISTS under OR, on an intermediate result",
        "Mark|Lookup",
        "WITH w AS MATERIALIZED (SELECT k, j FROM b WHERE j < 5)
         SELECT count(*) FROM a WHERE j = 9 OR EXISTS (SELECT FROM w WHERE w.k = a.k AND w.j <= a.j)",
    ),
    case("EXCEPT", "Except", "SELECT count(*), sum(k) FROM (SELECT k FROM a EXCEPT SELECT k FROM b) s"),
    case("EXCEPT, whole rows", "Except", "SELECT count(*), sum(k) FROM (TABLE a EXCEPT TABLE b) s"),
    case("INTERSECT", "Intersect", "SELECT count(*), min(t) FROM (SELECT t FROM a INTERSECT SELECT t FROM b) s"),
    case("EXCEPT, pushed down", "Except", "SELECT k FROM a WHERE id = 7 EXCEPT SELECT k FROM r"),
    case(
        "EXCEPT, joined to a distributed table",
        "Except",
        "SELECT count(*) FROM a JOIN (SELECT id FROM a WHERE j < 2 EXCEPT SELECT id FROM b WHERE j < 2) s USING (id)",
    ),
    case(
        "INSERT of an EXCEPT in WITH",
        "Fetch",
        "WITH w AS MATERIALIZED (TABLE a EXCEPT TABLE b) INSERT INTO copy TABLE w; SELECT count(*), sum(k) FROM copy",
    ),
    case("INSERT of a UNION ALL", "Fetch", "INSERT INTO copy SELECT k, k FROM a WHERE j = 1 UNION ALL SELECT k, k FROM copy; SELECT count(*), sum(k) FROM copy"),
    case(
        "A UNION ALL in WITH, after a write",
        "Fetch",
        "UPDATE b SET j = 0 WHERE id % 1000 = 0;
         WITH w AS MATERIALIZED (SELECT k FROM a WHERE j = 0 UNION ALL SELECT k FROM b WHERE j = 0) SELECT count(*) FROM a JOIN w USING (k)",
    ),
    case(
        "EXCEPT of an input that Citus takes apart",
        "Except",
        "SELECT count(*), sum(k) FROM (
             SELECT a.k FROM a JOIN l USING (id) WHERE a.j = 8 OR a.k NOT IN (SELECT k FROM b) EXCEPT SELECT k FROM r WHERE j = 1) s",
    ),
    case("UNION", "Union", "SELECT count(*), sum(k) FROM (SELECT k FROM a UNION SELECT k FROM b) s"),
    case("Co-located join", "HashJoin", "SELECT count(*), sum(a.j + b.j) FROM a JOIN b USING (id)"),
    case("Repartitioned join", "HashJoin", "SELECT count(*), sum(a.j + b.j) FROM a JOIN b USING (k)"),
    case("NOT IN a reference table", "NotIn", "SELECT count(*), sum(id) FROM a WHERE k NOT IN (SELECT k FROM r)"),
    case("NOT IN a local table", "NotIn|Lookup", "SELECT count(*), sum(id) FROM a WHERE k NOT IN (SELECT k FROM l)"),
    case("A local table, NOT IN", "NotIn|Lookup", "SELECT count(*), sum(id) FROM l WHERE k NOT IN (SELECT k FROM a)"),
    case(
        "GROUP BY",
        "Aggregate",
        "SELECT k % 50000, count(*), max(id) FROM a GROUP BY 1 HAVING count(*) > 1 ORDER BY 2, 1 LIMIT 9",
    ),
    case(
        "A combined subquery that reads an intermediate result",
        "Aggregate",
        "WITH w AS MATERIALIZED (SELECT k FROM b WHERE id % 100 = 0)
         SELECT count(*), sum(n) FROM (SELECT j, count(*) AS n FROM a WHERE k IN (TABLE w) GROUP BY j) s",
    ),
    case(
        "A subquery in HAVING",
        "Lookup",
        "SELECT count(*) FROM (SELECT k FROM a WHERE id % 400 = 0 GROUP BY k HAVING max(id) > ALL (SELECT id / 9 FROM b)) s",
    ),
    case("One row by its key", "", "SELECT * FROM a WHERE id = 7"),
    case("DELETE", "NotIn|Lookup", "DELETE FROM a WHERE k NOT IN (SELECT k FROM b); SELECT count(*), sum(id) FROM a"),
    case(
        "UPDATE",
        "Mark|Lookup",
        "UPDATE a SET j = -1 WHERE id = 1 OR t IN (SELECT t FROM b WHERE id % 4 = 3); SELECT count(*), sum(id * j) FROM a",
    ),
    case(
        "INSERT",
        "NotIn|Lookup",
        "INSERT INTO copy SELECT k, id, j, t FROM a WHERE k NOT IN (SELECT k FROM b); SELECT count(*), sum(id) FROM copy",
    ),
];

/// Whether both plans send the same SQL to as many shards. We may do without tasks that read only intermediate results.
pub fn sends_the_same(ours: &Value, stocks: &Value) -> bool {
    let tasks = |plan: &Value| {
        let jobs = fields(plan, "Job").into_iter().map(|job| {
            // The numbers of intermediate results count up.
            let sql = job["Tasks"][0]["Query"].to_string().replace(|symbol: char| symbol.is_ascii_digit(), "");
            (sql, job["Task Count"].as_u64())
        });
        let mut jobs =
            Vec::from_iter(jobs.filter(|(sql, _)| sql.contains("public.") || !sql.contains("intermediate_result")));
        jobs.sort();
        jobs
    };
    tasks(ours) == tasks(stocks)
}

/// This spoils the cluster.
pub fn check_status(cluster: &Cluster, loading: Loading) -> Result<()> {
    let advice = || cluster.connect().value("SELECT advice FROM winnow.status()");
    ensure!(advice() == "NULL", "{}", advice());
    let [first, second] = [0, 1].map(|index| &cluster.workers[index]);
    let setting =
        if loading == Loading::Session { "session_preload_libraries = ''" } else { "shared_preload_libraries = citus" };
    first.stop().and_then(|()| first.launch(setting))?;
    let lacking = format!("do not load the library: 127.0.0.1:{}.", first.port());
    ensure!(advice().contains(&lacking) && !advice().contains(&second.port().to_string()), "{}", advice());
    second.stop()?;
    ensure!(advice().contains(&format!("could not be asked: 127.0.0.1:{}.", second.port())), "{}", advice());
    Ok(())
}
