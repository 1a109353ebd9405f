//! Random tables. All have the same columns, in different orders and forms of storage.

use super::choices::Choices;

pub const TABLES: usize = 4;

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
    column("js", "jsonb", "jsonb_build_object('k', v)", 10, "@"),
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

const VOLATILE_IDENTITY: &str = "
CREATE FUNCTION shaky(anyelement) RETURNS anyelement LANGUAGE plpgsql VOLATILE PARALLEL SAFE AS 'BEGIN RETURN $1; END';
";

/// A collation that ignores case and another kind of compression, if the server was built with them.
const OPTIONAL_FEATURES: &str = "
DO $$ BEGIN CREATE COLLATION loose (provider = icu, locale = '@colStrength=secondary', deterministic = false);
EXCEPTION WHEN feature_not_supported THEN CREATE COLLATION loose FROM \"C\"; END $$;
SELECT set_config(name, enumvals[COMPRESSION % cardinality(enumvals) + 1], false) FROM pg_settings WHERE name = 'default_toast_compression';
";

pub fn generate(choices: &mut Choices, size: Size) -> String {
    let preamble = COLLIDING_OPERATOR.to_owned()
        + VOLATILE_IDENTITY
        + &OPTIONAL_FEATURES.replace("COMPRESSION", &choices.below(2).to_string());
    (0..TABLES).fold(preamble, |script, table| script + &self::table(choices, &format!("t{table}"), size))
}

fn table(choices: &mut Choices, name: &str, size: Size) -> String {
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
    let is_partitioned = choices.rarely(3);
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
    script += &format!("UPDATE {name} SET i2 = i2 WHERE id % 11 = 0; DELETE FROM {name} WHERE id % 17 = 5;\n");
    for index in ["UNIQUE INDEX ON @ (id)", "INDEX ON @ (i4)", "INDEX ON @ (uu)"] {
        if choices.rarely(2) {
            script += &format!("CREATE {};\n", index.replace('@', name));
        }
    }
    if !choices.rarely(4) {
        script += &format!("ANALYZE {name};\n");
    }
    script
}
