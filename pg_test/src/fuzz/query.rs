//! Random statements whose answers do not depend on the plan.

use super::choices::Choices;
use super::schema::{COLUMNS, Column, TABLES};
use crate::{PARALLEL, SERIAL};

const DEPTH: usize = 3;
/// Marks a statement on which stock may fail.
pub const PLANTED: &str = "/* planted */";

pub fn settings(choices: &mut Choices) -> String {
    let mut settings = format!("{};", choices.pick(&[SERIAL, SERIAL, SERIAL, PARALLEL]));
    let options: [(&str, &[&str]); 8] = [
        ("work_mem", &["'4MB'", "'64kB'", "'64kB'"]),
        ("winnow.semi_direction", &["auto", "forward", "reverse"]),
        ("winnow.enable_page_reader", &["on", "on", "on", "off"]),
        ("winnow.enable_not_in", &["on", "on", "on", "off"]),
        ("winnow.enable_bloom_filter", &["on", "on", "off"]),
        ("parallel_leader_participation", &["on", "on", "off"]),
        ("max_parallel_workers", &["8", "8", "1", "0"]),
        ("enable_partitionwise_join", &["off", "on"]),
    ];
    for (name, values) in options {
        let value = choices.pick(values);
        if *value != values[0] {
            settings += &format!(" SET {name} = {value};");
        }
    }
    settings
}

/// Settings under which an allocation fails, if the statement makes that many.
pub fn starvation(choices: &mut Choices) -> String {
    let (allocations, in_workers) = (*choices.pick(&[30, 300, 3000]), choices.rarely(5));
    format!(" SET starve.workers = {in_workers}; SET starve.at = {};", 1 + choices.below(allocations))
}

/// One statement, or several with a semicolon between them.
pub fn statement(choices: &mut Choices) -> String {
    let mut writer = Writer { choices, aliases: 0 };
    match writer.choices.below(13) {
        0..=4 => writer.select(),
        5 | 6 => writer.set_query(),
        7 if writer.choices.rarely(2) => writer.planted(),
        7 => writer.grouped(),
        8 => writer.recursive(),
        9 => writer.first_row(),
        10 => writer.changing_limit(),
        _ => writer.change(),
    }
}

struct Writer<'a> {
    choices: &'a mut Choices,
    aliases: usize,
}

/// The aliases that are visible. Each has `id` and all the columns.
type Scope<'a> = &'a [String];

impl Writer<'_> {
    fn alias(&mut self) -> String {
        self.aliases += 1;
        format!("a{}", self.aliases)
    }

    fn table(&mut self) -> String {
        format!("t{}", self.choices.below(TABLES))
    }

    fn column(&mut self) -> &'static Column {
        if self.choices.rarely(2) { self.choices.pick(&COLUMNS) } else { self.choices.pick(&COLUMNS[..4]) }
    }

    fn partner(&mut self, column: &Column) -> &'static Column {
        let family: Vec<&'static Column> = COLUMNS.iter().filter(|other| other.family == column.family).collect();
        family[self.choices.below(family.len())]
    }

    fn value(&mut self, scope: Scope, column: &Column) -> String {
        let value = format!("{}.{}", self.choices.pick(scope), column.name);
        match self.choices.below(12) {
            7 if column.family == 0 && self.choices.rarely(10) => format!("shaky({value})"),
            8 if column.family == 0 => format!("({value} % 50)"),
            9 if column.family == 0 => format!("{}.id", self.choices.pick(scope)),
            10 if column.family == 1 => format!("lower({value})"),
            11 => format!("coalesce({value}, {}.{})", self.choices.pick(scope), column.name),
            _ => value,
        }
    }

    fn equality(&mut self, left: Scope, right: Scope) -> String {
        if self.choices.rarely(15) {
            return format!("{}.i4 === {}.i4", self.choices.pick(left), self.choices.pick(right));
        }
        let column = self.column();
        let partner = self.partner(column);
        format!("{} = {}", self.value(left, column), self.value(right, partner))
    }

    fn link(&mut self, left: Scope, right: Scope) -> String {
        let first = self.equality(left, right);
        match self.choices.below(6) {
            3 => format!("{first} AND {}", self.equality(left, right)),
            4 => format!("{first} AND {}.i2 < {}.i2", self.choices.pick(left), self.choices.pick(right)),
            5 => format!("{first} AND {}.id % 3 <> {}.id % 2", self.choices.pick(left), self.choices.pick(right)),
            _ => first,
        }
    }

    /// A FROM item, and its aliases.
    fn from(&mut self, depth: usize) -> (String, Vec<String>) {
        let alias = self.alias();
        match if depth == 0 { 0 } else { self.choices.below(9) } {
            4 => {
                let (source, scope) = self.from(depth - 1);
                let (filter, fence) = (self.condition(&scope, depth - 1), self.choices.pick(&["", " OFFSET 0"]));
                let columns: Vec<String> = COLUMNS
                    .iter()
                    .map(|column| format!("{} AS {}", self.value(&scope[..1], column), column.name))
                    .collect();
                let repeats = self.choices.pick(&["", "", "", ", generate_series(1, @.id % 3) AS copy"]);
                let columns = columns[1..].join(", ") + &repeats.replace('@', &scope[0]);
                (
                    format!(
                        "(SELECT {0}.id, coalesce({0}.i4, 1) AS i4, {columns} FROM {source} WHERE {filter}{fence}) {alias}",
                        scope[0]
                    ),
                    vec![alias],
                )
            }
            5 => {
                let columns = COLUMNS.map(|column| column.name).join(", ");
                (
                    format!(
                        "(SELECT id, {columns} FROM {} UNION ALL SELECT id, {columns} FROM {}) {alias}",
                        self.table(),
                        self.table()
                    ),
                    vec![alias],
                )
            }
            6..=8 => {
                let ((left, mut scope), (right, right_scope)) = (self.from(depth - 1), self.from(depth - 1));
                let kind = *self.choices.pick(&["JOIN", "LEFT JOIN", "RIGHT JOIN", "FULL JOIN"]);
                let mut on = if self.choices.rarely(2) {
                    self.link(&scope, &right_scope)
                } else {
                    format!("{}.id = {}.id", scope[0], right_scope[0])
                };
                scope.extend(right_scope);
                if self.choices.rarely(4) {
                    on += &format!(" AND {}", self.condition(&scope, depth - 1));
                }
                (format!("({left} {kind} {right} ON {on})"), scope)
            }
            3 if self.choices.rarely(3) => {
                (format!("({} {alias} CROSS JOIN unnest({alias}.ar) {})", self.table(), self.alias()), vec![alias])
            }
            _ => (format!("{} {alias}", self.table()), vec![alias]),
        }
    }

    fn condition(&mut self, scope: Scope, depth: usize) -> String {
        if depth == 0 {
            return self.plain_condition(scope);
        }
        match self.choices.below(12) {
            0 => self.plain_condition(scope),
            1..=6 => self.test(scope, depth - 1),
            7 | 8 => format!("({} AND {})", self.condition(scope, depth - 1), self.test(scope, depth - 1)),
            9 => format!("({} OR {})", self.condition(scope, depth - 1), self.test(scope, depth - 1)),
            10 => format!(
                "NOT ({} {} {})",
                self.test(scope, depth - 1),
                self.choices.pick(&["AND", "OR"]),
                self.plain_condition(scope)
            ),
            _ => format!(
                "({}) {}",
                self.test(scope, depth - 1),
                self.choices.pick(&["IS NULL", "IS FALSE", "IS NOT TRUE", "= false", "IS NOT FALSE"])
            ),
        }
    }

    fn plain_condition(&mut self, scope: Scope) -> String {
        let forms = [
            "true",
            "@.id % 3 > 0",
            "@.i4 > 2",
            "5 >= @.i8",
            "@.bo",
            "@.tx LIKE 'k1%'",
            "@.i4 IS NOT NULL",
            "@.id IS NULL",
            "(@.i2 <> 1 OR NOT @.bo)",
            "@.da < date '2000-01-09'",
            "@.id < 40",
            "@.tx IN ('k1', 'k3', '')",
            "@.bp <> 'k2 '",
            "@.nu <= -1",
            "@.i8 NOT IN (0, 1)",
            "@.da >= timestamp '1999-12-27 12:00'",
            "now() > '2000-01-01'",
            "@.i4 = @.i8",
            "@.tx = ANY (ARRAY(SELECT tx FROM t1 WHERE id < 40))",
            "@.i4 <> ALL (ARRAY(SELECT i4 FROM t0 WHERE id < 30 AND i2 > 0))",
            "@.i4 NOT IN (SELECT unnest(ar) FROM t0 WHERE ar[2] > 0)",
        ];
        if self.choices.rarely(60) {
            return "random() < 2".into();
        }
        self.choices.pick(&forms).replace('@', self.choices.pick(scope).as_str())
    }

    /// A subquery test on the rows of `outer`.
    fn test(&mut self, outer: Scope, depth: usize) -> String {
        let (source, scope) = self.from(depth.min(1));
        let filter = self.condition(&scope, depth.saturating_sub(1));
        let form = self.choices.below(10);
        if form == 8 {
            let (link, bound) = (self.link(outer, &scope), self.choices.pick(&["= 0", "> 1"]));
            return format!("(SELECT count(*) FROM {source} WHERE {link} AND {filter}) {bound}");
        }
        if form == 9 {
            let name = self.choices.pick(&["i4", "i8", "tx", "nu", "f8", "da", "iv"]);
            let (operator, quantifier) =
                (self.choices.pick(&["<", "<=", ">", ">="]), self.choices.pick(&["ANY", "ALL"]));
            let (left, right) = (self.choices.pick(outer), self.choices.pick(&scope));
            return format!(
                "{left}.{name} {operator} {quantifier} (SELECT {right}.{name} FROM {source} WHERE {filter})"
            );
        }
        if form >= 5 {
            let link = if self.choices.rarely(10) {
                format!("{}.i4 > {}.id", scope[0], outer[0])
            } else {
                self.link(outer, &scope)
            };
            return format!(
                "{}EXISTS (SELECT FROM {source} WHERE {filter} AND {link}{})",
                self.choices.pick(&["", "NOT "]),
                self.choices.pick(&["", "", " LIMIT 1"])
            );
        }
        let columns: Vec<&Column> = (0..*self.choices.pick(&[1, 1, 1, 2, 2, 3])).map(|_| self.column()).collect();
        let left: Vec<String> = columns.iter().map(|column| self.value(outer, column)).collect();
        let right = columns.iter().map(|column| {
            let partner = self.partner(column);
            self.value(&scope, partner)
        });
        let right: Vec<String> = right.collect();
        let guard = match self.choices.below(5) {
            0 => String::new(),
            1 => format!(" AND {}", self.link(outer, &scope)),
            _ => format!(" AND {} IS NOT NULL", right[0]),
        };
        let (operator, right) = (["NOT IN", "NOT IN", "<> ALL", "IN", "IN"][form], right.join(", "));
        let rows = format!("{right} FROM {source} WHERE {filter}{guard}");
        let subquery = match self.choices.below(10) {
            6 | 7 => format!("SELECT DISTINCT {rows}"),
            8 => format!("SELECT {rows} GROUP BY {right}"),
            9 => format!("SELECT {rows} AND {0}.id % 2 = 0 UNION SELECT {rows} AND {0}.id % 3 = 0", scope[0]),
            _ => format!("SELECT {rows}"),
        };
        format!("({}) {operator} ({subquery})", left.join(", "))
    }

    fn output(&mut self, scope: Scope) -> String {
        let (column, alias) = (self.column(), self.choices.pick(scope));
        match self.choices.below(9) {
            4 if self.choices.rarely(2) => format!("unnest({alias}.ar)"),
            5 => self.test(scope, 1),
            6 => format!("CASE WHEN {} THEN 1 ELSE 0 END", self.condition(scope, 1)),
            7 | 8 => format!("CASE WHEN {alias}.id % 97 = 1 THEN (SELECT count(*) FROM {}) END", self.rescanned(alias)),
            _ => format!("{alias}.{}", column.name),
        }
    }

    /// Rows to count again for each row of `outer`. One input changes with that row, and the others stay the same.
    fn rescanned(&mut self, outer: &str) -> String {
        let (source, scope) = self.from(1);
        let form = self.choices.below(5);
        if form <= 1 {
            let filter = self.condition(&scope, 1);
            return format!("{source} WHERE {}.id > {outer}.i2 AND {filter}", self.choices.pick(&scope));
        }
        let (table, alias, column) = (self.table(), self.alias(), self.column());
        let (left, right) = (self.value(&scope, column), format!("{alias}.{}", self.partner(column).name));
        let changing = format!(
            "SELECT {right} FROM {table} {alias} WHERE {right} IS NOT NULL AND {alias}.id % 3 <> {outer}.id % 3"
        );
        if form == 2 {
            let operator = self.choices.pick(&["EXCEPT", "INTERSECT", "EXCEPT ALL", "INTERSECT ALL"]);
            return format!("(SELECT {left} FROM {source} {operator} {changing}) {}", self.alias());
        }
        let other = self.choices.pick(&["", "", "@.id = 2 OR "]).replace('@', &scope[0]);
        format!("{source} WHERE {other}{left} {} ({changing})", self.choices.pick(&["IN", "NOT IN"]))
    }

    /// A sublink with an expression that fails on some rows, which stock may or may not reach.
    fn planted(&mut self) -> String {
        let (outer, inner) = (self.table(), self.table());
        let mut number = |alias: &str| {
            let forms = ["@.i4", "@.i2", "@.id", "(60 / @.i2)", "(900 / (@.id - 37))", "substr(@.tx, 2)::int"];
            self.choices.pick(&forms).replace('@', alias)
        };
        let [x1, x2, x3, y1, y2, y3] = ["x", "x", "x", "y", "y", "y"].map(&mut number);
        let filter = self.choices.pick(&["true", "y.i2 <> 0", "y.id < 30", "y.id < 0", "y.i2 = x.i2", "y.i4 = x.id"]);
        let tests = [
            format!("{x1} NOT IN (SELECT {y1} FROM {inner} y WHERE {filter})"),
            format!("{x1} <> ALL (SELECT {y1} FROM {inner} y WHERE {filter} AND {y2} > 1)"),
            format!("({x1}, {x2}) <> ALL (SELECT {y1}, {y2} FROM {inner} y WHERE {filter})"),
            format!("{x1} < ANY (SELECT {y1} FROM {inner} y WHERE {filter})"),
            format!(
                "(SELECT count(*) FROM {outer} z WHERE z.id < 9 AND z.i4 <> ALL (SELECT {y1} FROM {inner} y WHERE {filter})) > 3"
            ),
            format!("EXISTS (SELECT FROM {inner} y WHERE {filter} AND {y1} = {x1} AND {y2} >= {x2} OFFSET 0)"),
            format!("(SELECT max({y3}) FROM {inner} y WHERE {y1} = {x1} AND {filter} AND {y2} = {x2}) > 1"),
        ];
        let (test, other) = (self.choices.pick(&tests), self.choices.pick(&["x.i2 = 0", "x.id > 9", "x.id > 0"]));
        let forms = [
            format!("count(*) FROM {outer} x WHERE {test}"),
            format!("count(*) FROM {outer} x WHERE {other} OR {test}"),
            format!("count(*) FROM {outer} x WHERE NOT {other} AND {test} AND {x3} > 0"),
            format!("count(CASE WHEN NOT {other} THEN {test} END) FROM {outer} x"),
        ];
        format!("SELECT {} {PLANTED}", self.choices.pick(&forms))
    }

    /// The rows go through a digest, which keeps large answers small.
    fn select(&mut self) -> String {
        let (source, scope) = self.from(DEPTH - 1);
        let outputs: Vec<String> = (0..self.choices.below(3)).map(|_| self.output(&scope)).collect();
        let outputs: String =
            outputs.iter().enumerate().map(|(index, output)| format!(", {output} AS c{index}")).collect();
        let query = format!(
            "SELECT {}.id{outputs} FROM {source} WHERE {}",
            self.choices.pick(&scope),
            self.condition(&scope, DEPTH - 1)
        );
        match self.choices.below(5) {
            4 => {
                let (a, b) = (self.choices.pick(&scope), self.choices.pick(&scope));
                let (filter, condition) = (self.condition(&scope, 1), self.condition(&scope, DEPTH - 1));
                format!(
                    "SELECT count(*), sum({a}.i4 - {b}.i2 * 3), min({a}.da), md5(max({b}.tx)), count({b}.i8) FILTER (WHERE {filter})
                     FROM {source} WHERE {condition}"
                )
            }
            0 => format!("SELECT count(*), sum(hashtext(q::text)) FROM ({query}) q"),
            1 => format!("SELECT count(*), sum(hashtext(q::text)) FROM ({query} OFFSET 0) q"),
            2 => format!("WITH q AS MATERIALIZED ({query}) SELECT count(*), sum(hashtext(q::text)) FROM q"),
            _ => format!("SELECT count(*) FROM ({query} LIMIT {}) q", self.choices.pick(&[1, 30, 5000])),
        }
    }

    fn grouped(&mut self) -> String {
        let ((source, scope), inner) = (self.from(1), self.table());
        let (filter, operator) = (self.condition(&scope, 1), self.choices.pick(&["NOT IN", "IN"]));
        let (a, subquery) = (&scope[0], format!("(SELECT i8 FROM {inner} WHERE i8 > 0)"));
        let having = self.choices.pick(&["", "count(*) > 70 OR "]);
        let twins = self.choices.pick(&["", "", "", ", sum(random()) = sum(random())"]);
        format!(
            "SELECT {a}.i4 % 40, count(*) FILTER (WHERE {filter}), min({a}.i2) IN {subquery}{twins} FROM {source}
             GROUP BY 1 HAVING {having}max({a}.id) {operator} {subquery}"
        )
    }

    /// The recursive term is rescanned for each step, and only the working table changes.
    fn recursive(&mut self) -> String {
        let (first, (source, scope)) = (self.table(), self.from(1));
        let (filter, a) = (self.condition(&scope, 1), self.choices.pick(&scope));
        let step = match self.choices.below(3) {
            0 => format!("SELECT {a}.id, depth + 1 FROM r, {source} WHERE {a}.id = r.id + 1 AND {filter}"),
            1 => format!("SELECT {a}.id, depth + 1 FROM r, {source} WHERE {a}.i4 = r.id AND {filter}"),
            _ => {
                format!("SELECT id + 1, depth + 1 FROM r WHERE id NOT IN (SELECT {a}.i4 FROM {source} WHERE {filter})")
            }
        };
        format!(
            "WITH RECURSIVE r(id, depth) AS (SELECT id, 0 FROM {first} UNION {step} AND depth < 3)
             SELECT count(*), sum(id * depth) FROM r"
        )
    }

    /// A caller that stops after one row, which the planner is not told of. Only whether there is one is compared.
    fn first_row(&mut self) -> String {
        let (source, scope) = self.from(DEPTH - 1);
        let rest = format!("FROM {source} WHERE {}", self.condition(&scope, DEPTH - 1));
        let create = "CREATE FUNCTION first_row() RETURNS int STABLE LANGUAGE";
        match self.choices.below(3) {
            0 => format!("{create} sql AS $$ SELECT 1 {rest} $$; SELECT first_row()"),
            1 => format!(
                "{create} plpgsql AS $$ DECLARE r int; BEGIN SELECT 1 INTO r {rest}; RETURN r; END $$; SELECT first_row()"
            ),
            _ => format!("DECLARE c NO SCROLL CURSOR FOR SELECT 1 {rest}; FETCH 1 FROM c"),
        }
    }

    /// Stock loses rows too if it puts a Gather right under such a LIMIT. It never does for these inputs.
    fn changing_limit(&mut self) -> String {
        let column = self.column();
        let rows = if self.choices.rarely(3) {
            let (left, right, key) = (self.table(), self.table(), column.name);
            format!("SELECT FROM {left} l WHERE {key} NOT IN (SELECT {key} FROM {right} r WHERE r.i4 = l.i4)")
        } else {
            let (left, right) = (self.set_operation(&[column], 0), self.set_operation(&[column], 1));
            format!("({left}) {} ({right})", self.choices.pick(&["EXCEPT", "EXCEPT ALL", "INTERSECT ALL"]))
        };
        let bound = self.choices.pick(&["LIMIT quota", "LIMIT 9 OFFSET quota", "LIMIT (SELECT quota)"]);
        format!("SELECT quota, (SELECT count(*) FROM ({rows} {bound}) q) FROM unnest(ARRAY[1, 40, 0, 900]) quota")
    }

    fn set_query(&mut self) -> String {
        let columns: Vec<&Column> = (0..*self.choices.pick(&[1, 2, 2, 5, 0])).map(|_| self.column()).collect();
        let outputs: String = columns
            .iter()
            .enumerate()
            .map(|(index, column)| format!(", {}", column.canonical.replace('@', &format!("c{index}"))))
            .collect();
        format!(
            "SELECT count(*), sum(hashtext(ROW(0{outputs})::text)) FROM ({}) q",
            self.set_operation(&columns, DEPTH)
        )
    }

    fn set_operation(&mut self, columns: &[&Column], depth: usize) -> String {
        if depth == 0 || (depth < DEPTH && !self.choices.rarely(3)) {
            let (source, scope) = self.from(1);
            let outputs = columns.iter().enumerate().map(|(index, column)| {
                let partner = self.partner(column);
                format!("{} AS c{index}", self.value(&scope, partner))
            });
            return format!(
                "SELECT {} FROM {source} WHERE {}",
                outputs.collect::<Vec<_>>().join(", "),
                self.condition(&scope, 1)
            );
        }
        let operator = self.choices.pick(&["EXCEPT", "INTERSECT", "EXCEPT ALL", "INTERSECT ALL", "UNION ALL", "UNION"]);
        format!("({}) {operator} ({})", self.set_operation(columns, depth - 1), self.set_operation(columns, depth - 1))
    }

    fn change(&mut self) -> String {
        let (table, scope) = (self.table(), [self.alias()]);
        let (alias, filter) = (&scope[0], self.condition(&scope, DEPTH - 1));
        match self.choices.below(3) {
            0 => format!("DELETE FROM {table} {alias} WHERE {filter} RETURNING id"),
            1 => {
                format!("UPDATE {table} {alias} SET bo = {} WHERE {filter} RETURNING id, bo", self.condition(&scope, 1))
            }
            _ => format!("SELECT id FROM {table} {alias} WHERE {filter} FOR UPDATE"),
        }
    }
}
