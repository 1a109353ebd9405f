-- A join that writes a million rows to a table.
-- target: 2
CREATE TABLE customers AS SELECT i::int8 AS id, 'customer ' || i AS name, i % 4 AS tier FROM generate_series(1, (2000000 * :scale)) i;
CREATE TABLE orders AS
SELECT i::int8 AS id, (1 + abs(hashint4(i)) % (2000000 * :scale))::int8 AS customer_id, (i % 90000 / 100.0)::numeric(10, 2) AS total
FROM generate_series(1, (4000000 * :scale)) i;
VACUUM ANALYZE customers, orders;
-- query
CREATE TABLE result AS SELECT o.id, c.name, o.total FROM orders o JOIN customers c ON c.id = o.customer_id WHERE c.tier = 0;
