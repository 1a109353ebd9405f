//! Statements over a plain hypertable, a compressed one and a continuous aggregate.

use super::{Case, case};

/// Each hypertable has the last forty days. The newest chunks of `packed` are not compressed.
pub const TABLES: &[&str] = &[
    "CREATE TABLE plain (at timestamptz NOT NULL, device int4, k int8, v int4); CREATE TABLE packed (LIKE plain);
     SELECT create_hypertable(name, by_range('at', interval '10 days')) FROM unnest('{plain, packed}'::regclass[]) name;
     CREATE INDEX ON plain (device, at);
     INSERT INTO plain SELECT now() - i * interval '40 days' / #, i % 20, hashint8extended(i, 0), i % 1000 FROM generate_series(1, #) i;
     INSERT INTO packed TABLE plain;
     CREATE TABLE b AS SELECT hashint8extended(i, 0) AS k, i % 7 AS device FROM generate_series(# / 10, # + # / 10) i;
     ALTER TABLE packed SET (timescaledb.compress, timescaledb.segmentby = device, timescaledb.orderby = at)",
    "SELECT compress_chunk(chunk) FROM show_chunks('packed', older_than => interval '1 hour') chunk",
    "CREATE MATERIALIZED VIEW daily WITH (timescaledb.continuous, timescaledb.materialized_only = false) AS
     SELECT time_bucket('1 day', at) AS day, k, sum(v) AS v FROM plain WHERE device < 5 GROUP BY 1, 2",
    "VACUUM ANALYZE",
];

const fn keeping(kept: &'static [&'static str], case: Case) -> Case {
    Case { kept, ..case }
}

pub const CASES: &[Case] = &[
    case("NOT IN", "NotIn", "SELECT count(*), sum(v) FROM plain WHERE k NOT IN (SELECT k FROM b)"),
    case("NOT IN, compressed", "NotIn", "SELECT count(*), sum(v) FROM packed WHERE k NOT IN (SELECT k FROM b)"),
    case("NOT IN a compressed table", "NotIn", "SELECT count(*) FROM b WHERE k NOT IN (SELECT k FROM packed)"),
    keeping(
        &["ChunkAppend"],
        case(
            "IN under OR, beside a cast",
            "Lookup",
            "SELECT count(*) FROM packed WHERE at > current_date - 25 AND (v::int2 = 1 OR k IN (SELECT k FROM b))",
        ),
    ),
    keeping(
        &["ChunkAppend"],
        case(
            "The newest rows that are NOT IN",
            "Lookup",
            "SELECT k FROM plain WHERE k NOT IN (SELECT k FROM b) ORDER BY at DESC LIMIT 500",
        ),
    ),
    case(
        "count(DISTINCT) beside subqueries",
        "Distinct|Aggregate",
        "SELECT count(DISTINCT v) FROM plain WHERE device IN (SELECT generate_series(1, 9)) OR v = (SELECT 7)",
    ),
    case(
        "Subqueries in a parallel scan, where stock would lose rows if it had free workers too",
        "",
        "SELECT count(set_config(name, '0', true)) >= 0 FROM pg_settings
         WHERE name ~ '^(parallel_.*_cost|min_parallel_table_scan_size)$' AND current_setting('winnow.mode') = 'force';
         SELECT count(*) FROM (SELECT DISTINCT at, 0 FROM plain WHERE v = 1 OR device IN (SELECT generate_series(1, 9))) s;
         SELECT count(*) FROM (SELECT k FROM plain WHERE v > (SELECT 7) UNION ALL SELECT k FROM b WHERE device = 1) s",
    ),
    case(
        "INTERSECT beside nested subqueries",
        "",
        "SELECT v FROM plain WHERE k = ANY (ARRAY(SELECT k FROM plain WHERE v = ANY (ARRAY(SELECT 7))))
         INTERSECT SELECT generate_series(1, 9)",
    ),
    case("EXCEPT", "Except", "SELECT count(*), sum(k) FROM (SELECT k FROM packed EXCEPT SELECT k FROM b) s"),
    case("Join", "HashJoin", "SELECT count(*), sum(v + b.device) FROM packed JOIN b USING (k)"),
    case(
        "A continuous aggregate, NOT IN",
        "NotIn|Lookup",
        "SELECT count(*), sum(v) FROM daily WHERE k NOT IN (SELECT k FROM b)",
    ),
    case("GROUP BY", "Aggregate", "SELECT v, count(*), sum(k) FROM plain GROUP BY v"),
    case("GROUP BY a time bucket", "", "SELECT time_bucket('1 hour', at), avg(v) FROM plain GROUP BY 1"),
    case("count(DISTINCT), compressed", "Aggregate", "SELECT count(DISTINCT k) FROM packed"),
    keeping(
        &["VectorAgg"],
        case("GROUP BY, compressed", "", "SELECT device, count(*), sum(v) FROM packed GROUP BY device"),
    ),
    keeping(&["VectorAgg"], case("A sum, compressed", "", "SELECT sum(v) FROM packed WHERE at > current_date - 25")),
    keeping(&["SkipScan"], case("DISTINCT", "", "SELECT DISTINCT device FROM plain")),
    keeping(&["SkipScan"], case("count(DISTINCT)", "", "SELECT count(DISTINCT device) FROM plain")),
    keeping(&["ChunkAppend"], case("The newest rows", "", "SELECT k FROM packed ORDER BY at DESC LIMIT 10")),
    keeping(
        &["GapFill"],
        case(
            "Gap filling",
            "",
            "SELECT time_bucket_gapfill('1 day', at, date_trunc('day', now()) - interval '60 days', date_trunc('day', now())), count(*) FROM plain GROUP BY 1",
        ),
    ),
    case(
        "FOR UPDATE of the rows that are not compressed",
        "Lookup",
        "SELECT k FROM packed WHERE v = 1 AND k NOT IN (SELECT k FROM plain WHERE at < (SELECT max(at) FROM plain) - interval '1 minute') FOR UPDATE",
    ),
    case("DELETE", "Lookup", "DELETE FROM plain WHERE k NOT IN (SELECT k FROM b); SELECT count(*), sum(k) FROM plain"),
    case(
        "DELETE, compressed",
        "Lookup",
        "DELETE FROM packed WHERE device = 3 AND k NOT IN (SELECT k FROM b); SELECT count(*), sum(k) FROM packed",
    ),
    case(
        "DELETE USING, compressed",
        "",
        "DELETE FROM packed p USING b WHERE p.device = 3 AND b.k = p.k AND b.device = 1; SELECT count(*), sum(k) FROM packed",
    ),
    case(
        "UPDATE, compressed",
        "Lookup",
        "UPDATE packed p SET v = (SELECT max(device) FROM b WHERE b.k = p.k) WHERE device = 3 AND v = 3;
         SELECT count(v), sum(v) FROM packed",
    ),
    case(
        "INSERT",
        "NotIn|Lookup",
        "INSERT INTO plain SELECT date '2000-01-01', device, k FROM b WHERE k NOT IN (SELECT k FROM packed); SELECT count(*), sum(k) FROM plain",
    ),
];
