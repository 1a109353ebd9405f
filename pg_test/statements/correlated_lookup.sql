-- A subquery under CASE that no index serves, and that cannot become a join.
CREATE TABLE accounts AS SELECT i AS id, i % 7 AS tier FROM generate_series(1, (1000000 * :scale)) i;
CREATE TABLE limits AS SELECT i AS account_id, i % 1000 AS amount FROM generate_series(1, (1000000 * :scale)) i;
VACUUM ANALYZE accounts, limits;
-- query
SELECT sum(CASE WHEN tier > 0 THEN (SELECT amount FROM limits WHERE account_id = id) END) FROM accounts;
-- by hand
SELECT sum(CASE WHEN tier > 0 THEN amount END) FROM accounts LEFT JOIN limits ON account_id = id;
