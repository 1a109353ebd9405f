CREATE SCHEMA winnow;
GRANT USAGE ON SCHEMA winnow TO PUBLIC;

-- Creating this function is what loads the library during CREATE EXTENSION.
CREATE FUNCTION winnow.library_version() RETURNS text
LANGUAGE c STABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'winnow_version';
COMMENT ON FUNCTION winnow.library_version() IS 'The version of the pg_winnow library';

CREATE FUNCTION winnow.explain(query text)
RETURNS TABLE (kind text, tables text, node text, reason text, hint text)
LANGUAGE c VOLATILE STRICT PARALLEL UNSAFE ROWS 5 AS 'MODULE_PATHNAME', 'winnow_explain';
COMMENT ON FUNCTION winnow.explain(text) IS
    'Plans a statement, and gives the node for each subquery, join and set operation, or the reason why it has none';

CREATE FUNCTION winnow.try_explain(query text)
RETURNS TABLE (kind text, tables text, node text, reason text, hint text)
LANGUAGE plpgsql VOLATILE STRICT PARALLEL UNSAFE ROWS 5 AS $$
BEGIN
    RETURN QUERY SELECT * FROM winnow.explain(query);
    -- This keeps the rows, and releases the statement's locks.
    RAISE SQLSTATE 'WN000';
EXCEPTION
    WHEN SQLSTATE 'WN000' THEN NULL;
    WHEN OTHERS THEN
        kind := 'error';
        reason := SQLERRM;
        RETURN NEXT;
END
$$;
COMMENT ON FUNCTION winnow.try_explain(text) IS 'Like winnow.explain, but a text that cannot be planned gives a row of the kind error';

-- It leaves the statement's changes in place.
CREATE FUNCTION winnow._run(query text, deadline timestamptz) RETURNS TABLE (ms float8, rows int8, digest text)
LANGUAGE c VOLATILE PARALLEL UNSAFE ROWS 1 AS 'MODULE_PATHNAME', 'winnow_run';

-- All NULL if the time runs out. It is STABLE so that it runs under its caller's snapshot.
CREATE FUNCTION winnow._trial(query text, mode text, time_limit interval, OUT ms float8, OUT rows int8, OUT digest text)
LANGUAGE plpgsql STABLE PARALLEL UNSAFE AS $$
DECLARE
    deadline timestamptz := clock_timestamp() + time_limit;
BEGIN
    BEGIN
        PERFORM set_config('winnow.mode', mode, true);
        SELECT run.* INTO ms, rows, digest FROM winnow._run(query, deadline) run;
        RAISE SQLSTATE 'WN000';
    EXCEPTION
        WHEN SQLSTATE 'WN000' THEN IF ms IS NULL THEN RAISE; END IF;
        WHEN query_canceled THEN IF (clock_timestamp() >= deadline) IS NOT TRUE THEN RAISE; END IF;
    END;
END
$$;

CREATE FUNCTION winnow.compare(query text, stock_limit interval DEFAULT '1 minute',
    OUT stock_ms float8, OUT winnow_ms float8, OUT stock_rows int8, OUT winnow_rows int8, OUT same_rows bool)
LANGUAGE plpgsql VOLATILE PARALLEL UNSAFE AS $$
DECLARE
    mode text := CASE current_setting('winnow.mode', true) WHEN 'force' THEN 'force' ELSE 'auto' END;
BEGIN
    -- One statement, and so one snapshot. Ours runs first, and stock's finds the data cached.
    SELECT stock.ms, ours.ms, stock.rows, ours.rows, stock.rows = ours.rows AND stock.digest = ours.digest
    INTO stock_ms, winnow_ms, stock_rows, winnow_rows, same_rows
    FROM winnow._trial(query, mode, NULL) ours,
         winnow._trial(CASE WHEN ours.ms IS NOT NULL THEN query END, 'off', stock_limit) stock;
END
$$;
COMMENT ON FUNCTION winnow.compare(text, interval) IS
    'Runs a statement with and without pg_winnow under one snapshot, rolls it back, and compares times and rows';

CREATE FUNCTION winnow._statements()
RETURNS TABLE (userid oid, dbid oid, queryid int8, nodes text, rewrites text, reason text, estimated_gain float8,
               calls int8, total_ms float8, stock_calls int8, stock_total_ms float8, spills int8, bytes_spilled int8)
LANGUAGE c VOLATILE STRICT PARALLEL RESTRICTED AS 'MODULE_PATHNAME', 'winnow_read_statements';

CREATE VIEW winnow.statements AS
SELECT userid, dbid, queryid, string_to_array(nodes, ',') AS nodes, string_to_array(rewrites, ',') AS rewrites, reason,
       estimated_gain, calls, total_ms, stock_calls, stock_total_ms, spills, bytes_spilled
FROM winnow._statements();
GRANT SELECT ON winnow.statements TO PUBLIC;
COMMENT ON VIEW winnow.statements IS 'What pg_winnow did for each statement, or would do, and its time with and without that';

CREATE FUNCTION winnow._stats()
RETURNS TABLE (operator text, executions int8, parallel_executions int8, rows int8, spills int8, bytes_spilled int8,
               early_null_stops int8, bloom_rejections int8, scope text, stats_reset timestamptz)
LANGUAGE c VOLATILE STRICT PARALLEL RESTRICTED ROWS 9 AS 'MODULE_PATHNAME', 'winnow_read_stats';

CREATE VIEW winnow.stats AS SELECT * FROM winnow._stats();
GRANT SELECT ON winnow.stats TO PUBLIC;
COMMENT ON VIEW winnow.stats IS 'What each kind of node has done since the server started or winnow.reset_stats() ran';

CREATE FUNCTION winnow.reset_stats() RETURNS void
LANGUAGE c VOLATILE STRICT PARALLEL RESTRICTED AS 'MODULE_PATHNAME', 'winnow_reset_stats';
REVOKE ALL ON FUNCTION winnow.reset_stats() FROM PUBLIC;
COMMENT ON FUNCTION winnow.reset_stats() IS 'Sets the counts of winnow.stats to zero, and empties winnow.statements';

CREATE FUNCTION winnow._loaded_by() RETURNS text
LANGUAGE c STABLE STRICT PARALLEL RESTRICTED AS 'MODULE_PATHNAME', 'winnow_loaded_by';

-- The server's own session_preload_libraries, or NULL if the caller may not see it.
CREATE FUNCTION winnow._server_preload_list() RETURNS text
LANGUAGE plpgsql STABLE PARALLEL RESTRICTED SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN (SELECT setting FROM pg_settings
            WHERE name = 'session_preload_libraries' AND source IN ('command line', 'environment variable')
            UNION ALL
            (SELECT setting FROM pg_file_settings WHERE name = 'session_preload_libraries' ORDER BY seqno DESC LIMIT 1)
            UNION ALL
            SELECT '' LIMIT 1);
EXCEPTION WHEN insufficient_privilege THEN
    RETURN NULL;
END
$$;

-- The statement that makes new connections to this database load the library, or NULL if they do.
-- A role's own list overrides the database's, which overrides the server's.
CREATE FUNCTION winnow._preload_statement() RETURNS text
LANGUAGE sql STABLE PARALLEL RESTRICTED SET search_path = pg_catalog, pg_temp AS $$
    WITH stored AS (
        SELECT setrole <> 0 AS is_role, (setdatabase <> 0)::int AS rank, substr(entry, strpos(entry, '=') + 1) AS list
        FROM pg_db_role_setting, unnest(setconfig) entry
        WHERE entry LIKE 'session\_preload\_libraries=%'
          AND setrole IN (0, (SELECT oid FROM pg_roles WHERE rolname = session_user))
          AND setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database()))
        UNION ALL
        SELECT false, -1, coalesce(winnow._server_preload_list(), '')
    ), effective AS (
        SELECT DISTINCT ON (is_role) is_role, ARRAY(
            SELECT coalesce(replace(part[1], '""', '"'), part[2])
            FROM regexp_matches(list, '"((?:[^"]|"")*)"|([^",\s](?:[^,]*[^,\s])?)', 'g') part
            WHERE part[1] IS DISTINCT FROM '') AS libraries
        FROM stored ORDER BY is_role, rank DESC
    )
    SELECT format('ALTER %sDATABASE %I SET session_preload_libraries = %s;',
                  CASE WHEN is_role THEN format('ROLE %I IN ', session_user) END, current_database(),
                  (SELECT string_agg(quote_literal(name), ', ') FROM unnest(libraries || 'pg_winnow'::text) name))
    FROM effective
    WHERE NOT EXISTS (SELECT FROM unnest(libraries) name WHERE name ~ '(^|/)pg_winnow(\.so)?$')
    ORDER BY is_role DESC LIMIT 1
$$;

-- A sentence for each thing that some workers of Citus lack.
CREATE FUNCTION winnow._worker_advice() RETURNS text[]
LANGUAGE plpgsql STABLE PARALLEL RESTRICTED SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM pg_extension WHERE extname = 'citus') THEN
        RETURN '{}';
    END IF;
    RETURN ARRAY(
        SELECT format('These Citus workers %s: %s.', fault, string_agg(nodename || ':' || nodeport, ', ' ORDER BY nodename, nodeport))
        FROM run_command_on_workers($worker$
                SELECT CASE WHEN NOT EXISTS (SELECT FROM pg_catalog.pg_settings WHERE name = 'winnow.mode') THEN 'do not load the library'
                            WHEN NOT EXISTS (SELECT FROM pg_catalog.pg_extension WHERE extname = 'pg_winnow') THEN 'lack the extension'
                            ELSE '' END $worker$),
             LATERAL (SELECT CASE WHEN success THEN result ELSE 'could not be asked' END) AS outcome(fault)
        WHERE fault <> '' GROUP BY fault ORDER BY fault);
EXCEPTION WHEN insufficient_privilege THEN
    RETURN '{}';
END
$$;

-- This is not in C, since calling it would then load the library and hide the fault that it is meant to find.
CREATE FUNCTION winnow.status(OUT active bool, OUT loaded_by text, OUT mode text, OUT version text, OUT advice text)
LANGUAGE plpgsql STABLE PARALLEL RESTRICTED SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    steps text[];
    preload text;
BEGIN
    mode := (SELECT setting FROM pg_settings WHERE name = 'winnow.mode');
    version := (SELECT extversion FROM pg_extension WHERE extname = 'pg_winnow');
    active := coalesce(mode <> 'off', false);
    IF mode IS NOT NULL THEN
        loaded_by := winnow._loaded_by();
        IF winnow.library_version() <> version THEN
            steps := steps || 'The library is another version. Run: ALTER EXTENSION pg_winnow UPDATE;'::text;
        END IF;
    END IF;
    IF loaded_by IS DISTINCT FROM 'shared_preload_libraries' THEN
        preload := winnow._preload_statement();
    END IF;
    IF preload IS NOT NULL AND winnow._server_preload_list() IS NOT NULL THEN
        steps := steps || ('New connections do not load the library. Run: ' || preload);
    ELSIF preload IS NOT NULL AND loaded_by IS DISTINCT FROM 'session_preload_libraries' THEN
        steps := steps || 'A superuser must add pg_winnow to session_preload_libraries, and gets the statement from winnow.status().'::text;
    ELSIF mode IS NULL THEN
        steps := steps || 'This connection has not loaded the library, but new ones do. Connect again.'::text;
    END IF;
    IF mode = 'off' THEN
        steps := steps || 'It is switched off. Run: SET winnow.mode = auto;'::text;
    END IF;
    IF mode = 'observe' AND (current_setting('compute_query_id') = 'off' OR current_setting('compute_query_id') = 'auto'
                             AND NOT EXISTS (SELECT FROM pg_settings WHERE name = 'pg_stat_statements.max')) THEN
        steps := steps || 'Statements have no query ids, so none is recorded. Run: SET compute_query_id = on;'::text;
    END IF;
    advice := nullif(array_to_string(steps || winnow._worker_advice(), E'\n'), '');
END
$$;
COMMENT ON FUNCTION winnow.status() IS 'Whether pg_winnow is active in this connection, how it was loaded, and what to do if not';

-- An extension's script runs with notices turned off. The setting is restored when it ends.
SET LOCAL client_min_messages = notice;
DO $$
BEGIN
    IF winnow._loaded_by() <> 'shared_preload_libraries' AND winnow._preload_statement() IS NOT NULL THEN
        RAISE NOTICE 'pg_winnow is active in this connection only. To load it in new ones, run: %', winnow._preload_statement();
    END IF;
END
$$;
