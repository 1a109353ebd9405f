-- Subtotals by text keys, with a standard deviation.
SET work_mem = '64MB';
CREATE TABLE visits AS
SELECT 'site ' || i % 30 AS site, 'page ' || abs(hashint4(i)) % 500 AS page, abs(hashint4(-i)) % 3000 AS seconds
FROM generate_series(1, (4000000 * :scale)) i;
VACUUM ANALYZE visits;
-- query
SELECT site, page, GROUPING(site, page), count(*), avg(seconds), stddev(seconds) FROM visits GROUP BY ROLLUP (site, page);
