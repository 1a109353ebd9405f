-- The planner expects few sales to pass, and so probes an index for each.
CREATE TABLE buyers AS SELECT i AS id, i % 7 AS band FROM generate_series(1, (1000000 * :scale)) i;
CREATE TABLE sales AS
SELECT 1 + abs(hashint4(i)) % (1000000 * :scale) AS buyer_id, i % 97 AS units FROM generate_series(1, (3000000 * :scale)) i;
ALTER TABLE buyers ADD PRIMARY KEY (id);
VACUUM ANALYZE buyers, sales;
-- query
SELECT count(*), sum(units + band) FROM sales JOIN buyers ON id = buyer_id WHERE units / 100 = 0 AND buyer_id * 0 = 0;
