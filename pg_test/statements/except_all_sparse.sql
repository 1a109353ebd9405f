-- EXCEPT ALL with many duplicates, whose keys are too sparse for an array.
SET work_mem = '64MB';
CREATE TABLE sent AS SELECT (hashint4(i) & 262143) * 1009 AS item, i % 4 AS depot FROM generate_series(1, (6000000 * :scale)) i;
CREATE TABLE received AS SELECT (hashint4(i + 5000) & 262143) * 1009 AS item, i % 4 AS depot FROM generate_series(1, (6000000 * :scale)) i;
VACUUM ANALYZE sent, received;
-- query
SELECT count(*), sum(item) FROM (SELECT item, depot FROM sent EXCEPT ALL SELECT item, depot FROM received) d;
