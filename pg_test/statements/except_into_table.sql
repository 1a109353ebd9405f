-- An EXCEPT on text that writes a million rows to a table.
-- target: 2
CREATE TABLE known AS SELECT i::int8 AS id, md5(i::text) AS digest FROM generate_series(1, (3000000 * :scale)) i;
CREATE TABLE copied AS SELECT * FROM known WHERE id % 3 <> 0;
VACUUM ANALYZE known, copied;
-- query
CREATE TABLE result AS SELECT * FROM known EXCEPT SELECT * FROM copied;
