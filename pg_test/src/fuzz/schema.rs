//! Random tables. All have the same columns, in different orders and forms of storage.

use super::choices::Choices;
use crate::Product;

pub const TABLES: usize = 4;
/// May read and write every table, and is subject to row security.
pub const ROLE: &str = "tenant";

#[derive(Clone, Copy, PartialEq)]
pub enum Size {
    Small,
    /// Enough for `auto` to choose our nodes.
    Large,
}

pub struct Column {
    pub name: &'static str,
    declared: &'static str,
    /// In terms of a small integer `v` and the row number `g`. Equal values may differ in form.
    value: &'static str,
    /// Columns of one family can be compared with each other.
    pub family: u8,
    /// Gives equal values one form, where `@` is the value.
    pub canonical: &'static str,
}

const fn column(
    name: &'static str,
    declared: &'static str,
    value: &'static str,
    family: u8,
    canonical: &'static str,
) -> Column {
    Column { name, declared, value, family, canonical }
}

pub const COLUMNS: [Column; 17] = [
    column("i4", "int4", "v - 3", 0, "@"),
    column("i8", "int8", "CASE WHEN v % 7 = 6 THEN v::int8 << 33 ELSE v - 3 END", 0, "@"),
    column("i2", "int2", "v % 5", 0, "@"),
    column(
        "tx",
        "text",
        "CASE WHEN v = 0 THEN '' WHEN v % 90 = 7 THEN repeat(md5(v::text), 150) ELSE 'k' || v END",
        1,
        "md5(@)",
    ),
    column(
        "vc",
        "varchar",
        "CASE WHEN v % 90 = 8 THEN (SELECT string_agg(md5(n || '-' || v), '') FROM generate_series(1, 90) n) ELSE 'k' || v END",
        1,
        "md5(@)",
    ),
    column("bp", "bpchar", "'k' || v || repeat(' ', g % 3)", 2, "rtrim(@)"),
    column(
        "nu",
        "numeric",
        "CASE WHEN v = 2 THEN 'NaN' ELSE round((v - 4) * 1250.5 ^ (v % 4 - 1), 6 + g % 2 * 70) END::numeric(200, 6) * CASE WHEN g % 2 = 0 THEN 1 ELSE 1.00 END",
        3,
        "trim_scale(@)",
    ),
    column(
        "f8",
        "float8",
        "CASE WHEN v = 1 THEN 'NaN' WHEN v = 0 AND g % 2 = 0 THEN '-0' ELSE v::float8 / 4 END",
        4,
        "(@ + 0)",
    ),
    column("f4", "float4", "v::float4 / 4", 4, "(@::float8 + 0)"),
    column("uu", "uuid", "md5(v::text)::uuid", 5, "@"),
    column("da", "date", "date '1999-12-25' + v", 6, "@"),
    column("bo", "bool", "v % 2 = 0", 7, "@"),
    column(
        "iv",
        "interval",
        "CASE WHEN g % 2 = 0 THEN v * interval '1 day' ELSE v * interval '24 hours' END",
        8,
        "extract(epoch FROM @)::int8",
    ),
    column("ar", "int4[]", "ARRAY[v % 9, nullif(v % 4, 0)]", 9, "@"),
    column(
        "js",
        "jsonb",
        "jsonb_build_object('k', round(v, g % 2), 'l', jsonb_build_array(v % 2 = 0))",
        10,
        "trim_scale((@ ->> 'k')::numeric)",
    ),
    column("cx", "text COLLATE \"POSIX\"", "'k' || v % 50", 11, "@"),
    column("ci", "text COLLATE loose", "CASE WHEN g % 2 = 0 THEN 'k' ELSE 'K' END || v", 12, "lower(@)"),
];

/// An equality whose hash function collides nearly always.
const COLLIDING_OPERATOR: &str = "
CREATE FUNCTION same(int4, int4) RETURNS bool LANGUAGE internal IMMUTABLE STRICT PARALLEL SAFE AS 'int4eq';
CREATE FUNCTION poor_hash(int4) RETURNS int4 LANGUAGE internal IMMUTABLE STRICT PARALLEL SAFE AS 'int4_bool';
CREATE OPERATOR === (LEFTARG = int4, RIGHTARG = int4, FUNCTION = same, COMMUTATOR = ===, HASHES);
CREATE OPERATOR CLASS poor_ops FOR TYPE int4 USING hash AS OPERATOR 1 ===, FUNCTION 1 poor_hash(int4);
";

/// A B-tree order for `===` in which negative numbers come last. Its indexes cannot answer `=`.
const UNSIGNED_ORDER: &str = "
CREATE FUNCTION unsigned_order(int4, int4) RETURNS int4 LANGUAGE internal IMMUTABLE STRICT PARALLEL SAFE AS 'btoidcmp';
CREATE OPERATOR CLASS unsigned_ops FOR TYPE int4 USING btree AS OPERATOR 3 ===, FUNCTION 1 unsigned_order(int4, int4);
";

/// `primes(n)` is an array of up to twelve elements, of which the last is NULL.
const FUNCTIONS: &str = "
CREATE FUNCTION primes(int4) RETURNS int4[] LANGUAGE plpgsql STABLE PARALLEL SAFE
    AS 'BEGIN RETURN (ARRAY[2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, NULL])[:$1]; END';
CREATE FUNCTION shaky(anyelement) RETURNS anyelement LANGUAGE plpgsql VOLATILE PARALLEL SAFE AS 'BEGIN RETURN $1; END';
";

/// It ignores case, if the server was built with ICU.
const COLLATION: &str = "
DO $$ BEGIN CREATE COLLATION loose (provider = icu, locale = '@colStrength=secondary', deterministic = false);
EXCEPTION WHEN feature_not_supported THEN CREATE COLLATION loose FROM \"C\"; END $$;
";

/// One of the kinds that the server was built with.
const COMPRESSION: &str = "
SELECT set_config(name, enumvals[# % cardinality(enumvals) + 1], false) FROM pg_settings WHERE name = 'default_toast_compression';
";

const UNLESS_PARTITIONED: &str = "SELECT #('@') FROM pg_class WHERE oid = '@'::regclass AND relkind = 'r'";

/// Each leads with a column that subqueries select. Some can answer an IN on it, and some only seem to.
/// `vc` has values that are too long for a B-tree.
const INDEXES: [&str; 30] = [
    "INDEX ON @ (i4)",
    "INDEX ON @ (i8)",
    "INDEX ON @ (i2)",
    "INDEX ON @ (tx)",
    "UNIQUE INDEX ON @ (i4, id)",
    "UNIQUE INDEX ON @ (id DESC) INCLUDE (i4, i8)",
    "INDEX ON @ (i4, i8, i2)",
    "INDEX ON @ (i2, i4 DESC)",
    "INDEX ON @ (i8) INCLUDE (id, i2, bo)",
    "INDEX ON @ (i4 DESC)",
    "INDEX ON @ (i8 DESC NULLS LAST)",
    "INDEX ON @ (tx NULLS FIRST, i4)",
    "INDEX ON @ (i4) WHERE i2 > 0",
    "INDEX ON @ (i8) WHERE bo",
    "INDEX ON @ (i4) WHERE i4 IS NOT NULL",
    "INDEX ON @ (i4 unsigned_ops)",
    "INDEX ON @ USING hash (i8)",
    "INDEX ON @ ((i4 % 50))",
    "INDEX ON @ (tx text_pattern_ops)",
    "INDEX ON @ (tx COLLATE loose)",
    "INDEX ON @ (ci COLLATE \"C\")",
    "INDEX ON @ (ci)",
    "INDEX ON @ (cx)",
    // Alone, it would be deduplicated as if equal values had equal bytes, which fails an assertion in nbtree.
    "INDEX ON @ (bp, nu)",
    "INDEX ON @ (nu)",
    "INDEX ON @ (f8 DESC)",
    "INDEX ON @ (uu)",
    "INDEX ON @ (da)",
    "INDEX ON @ (iv)",
    "INDEX ON @ (ar)",
];

/// Batches of statements, of which the first has the definitions that each server needs. VACUUM must be alone in its batch.
pub fn generate(choices: &mut Choices, size: Size, product: Option<Product>) -> Vec<String> {
    let preamble = COLLIDING_OPERATOR.to_owned()
        + UNSIGNED_ORDER
        + FUNCTIONS
        + &format!(
            "DO $$ BEGIN CREATE ROLE {ROLE} IN ROLE pg_read_all_data, pg_write_all_data;\nEXCEPTION WHEN duplicate_object THEN END $$;"
        )
        + COLLATION;
    let mut batches = vec![preamble, COMPRESSION.replace('#', &choices.below(2).to_string())];
    for name in (0..TABLES).map(|table| format!("t{table}")) {
        batches.push(table(choices, &name, size, product));
        batches.extend(product.map_or(Vec::new(), |product| hand_over(choices, &name, product)));
        // Index-only scans then skip the heap, where otherwise they meet entries of dead rows.
        if choices.rarely(3) {
            batches.push(format!("VACUUM {name};\n"));
        }
    }
    batches
}

/// Batches that give a table to the product, and then change some of its rows. A few tables stay as they are.
fn hand_over(choices: &mut Choices, name: &str, product: Product) -> Vec<String> {
    let steps = match (product, choices.below(8)) {
        (_, 7) => return Vec::new(),
        (Product::Citus, 0..=2) => vec!["SELECT create_distributed_table('@', 'id', shard_count => 2)".into()],
        (Product::Citus, 3..=5) => vec![UNLESS_PARTITIONED.replace('#', "create_reference_table")],
        (Product::Citus, _) => vec![UNLESS_PARTITIONED.replace('#', "citus_add_local_table_to_metadata")],
        (Product::Timescale, _) => {
            let (chunks, segments) = (choices.pick(&[1, 2, 4]), choices.pick(&["", "i2", "bo", "i2, da"]));
            vec![
                format!(
                    "DO $$ DECLARE width int := (SELECT 1 + coalesce(max(id), 0) / {chunks} FROM @);
                     BEGIN PERFORM create_hypertable('@', by_range('id', width), create_default_indexes => {}, migrate_data => true); END $$",
                    choices.rarely(2)
                ),
                format!(
                    "ALTER TABLE @ SET (timescaledb.compress, timescaledb.segmentby = '{segments}', timescaledb.orderby = 'id')"
                ),
                format!("SELECT compress_chunk(chunk) FROM show_chunks('@') chunk LIMIT {}", choices.pick(&[9, 9, 1])),
            ]
        }
    };
    let change = choices.pick(&["", "UPDATE @ SET i2 = i2 WHERE id < 4"]).to_string();
    let analysis = choices.pick(&["ANALYZE @", "ANALYZE @", ""]).to_string();
    steps.into_iter().chain([change, analysis]).map(|step| step.replace('@', name) + ";\n").collect()
}

fn table(choices: &mut Choices, name: &str, size: Size, product: Option<Product>) -> String {
    let (rows, domain) = match size {
        Size::Small => {
            (*choices.pick(&[0, 3, 20, 60, 60, 60, 150, 150, 400, 1200]), *choices.pick(&[4, 40, 40, 600, 5000]))
        }
        Size::Large => (*choices.pick(&[150, 1200, 2500, 2500, 6000]), *choices.pick(&[600, 5000, 5000])),
    };
    let mut columns: Vec<&Column> = COLUMNS.iter().collect();
    columns.rotate_left(choices.below(COLUMNS.len()));
    let added = columns.pop().expect("columns");
    let declarations: Vec<String> =
        columns.iter().map(|column| format!("{} {}", column.name, column.declared)).collect();
    let is_partitioned = choices.rarely(3) && product != Some(Product::Timescale);
    let partitioning = if is_partitioned { " PARTITION BY HASH (id)" } else { "" };
    let mut script =
        format!("CREATE TABLE {name} (gone text, id int4 NOT NULL, {}){partitioning};\n", declarations.join(", "));
    for part in (0..3).filter(|_| is_partitioned) {
        script +=
            &format!("CREATE TABLE {name}_{part} PARTITION OF {name} FOR VALUES WITH (MODULUS 3, REMAINDER {part});\n");
    }

    let skew = *choices.pick(&["g", "g", "CASE WHEN g % 3 = 0 THEN g ELSE 1 END"]);
    let mut insert = |columns: &[&Column], first: usize, last: usize| {
        let values = columns.iter().map(|column| {
            let (nulls, salt) = (*choices.pick(&[99_999, 99_999, 400, 9, 2]), choices.below(3));
            let value = format!(
                "SELECT {} FROM (SELECT (hashint4({skew} + {salt}) & 65535) % {domain}) AS source(v)",
                column.value
            );
            format!("CASE WHEN (hashint4(g * {}) & 65535) % {nulls} > 0 THEN ({value}) END", 7 + salt)
        });
        let (names, values) = (
            columns.iter().map(|column| column.name).collect::<Vec<_>>().join(", "),
            values.collect::<Vec<_>>().join(", "),
        );
        format!("INSERT INTO {name} (id, {names}) SELECT g, {values} FROM generate_series({first}, {last}) g;\n")
    };
    script += &insert(&columns, 1, rows / 2);
    let default = format!(
        "(SELECT {} FROM (SELECT 3, 1) AS source(v, g))::{}::text",
        added.value,
        added.declared.split(' ').next().expect("a type")
    );
    let (column, declared) = (added.name, added.declared);
    script += &format!(
        "DO $$ BEGIN EXECUTE format('ALTER TABLE {name} DROP gone, ADD {column} {declared} DEFAULT %L', {default}); END $$;\n"
    );
    columns.push(added);
    script += &insert(&columns, rows / 2 + 1, rows);
    if choices.rarely(2) {
        script += &choices
            .pick(&["CREATE UNIQUE INDEX ON @ (id);\n", "ALTER TABLE @ ADD PRIMARY KEY (id);\n"])
            .replace('@', name);
    }
    for _ in 0..*choices.pick(&[0, 2, 5, 9]) {
        let target = if is_partitioned && choices.rarely(4) { format!("{name}_1") } else { name.into() };
        let forms = if choices.rarely(3) { &INDEXES[..4] } else { &INDEXES };
        // Citus cannot distribute an operator class.
        let form =
            Some(choices.pick(forms)).filter(|form| product != Some(Product::Citus) || !form.contains("unsigned_ops"));
        script.extend(form.map(|form| format!("CREATE {};\n", form.replace('@', &target))));
    }
    script += &format!("UPDATE {name} SET i2 = i2 WHERE id % 11 = 0; DELETE FROM {name} WHERE id % 17 = 5;\n");
    if !choices.rarely(4) {
        script += &format!("ANALYZE {name};\n");
    }
    script
}
