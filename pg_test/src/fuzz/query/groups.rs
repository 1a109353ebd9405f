//! GROUP BY, grouping sets, DISTINCT and DISTINCT ON, with the aggregates and expressions that run on batches.

use super::{Scope, Writer};
use crate::fuzz::schema::Column;

/// `@` is an alias. Sums of floats are exact, since the values are small multiples of a quarter.
const NUMBERS: [&str; 16] = [
    "@.i2",
    "@.i8",
    "@.i4 * @.i2 - @.id",
    "@.nu",
    "@.nu * (1 - @.i2) + 0.5",
    "@.i4 / 7.0",
    "@.f8 + 1",
    "@.f8 * @.i2 + 0",
    "@.i8::numeric * @.i8 * 1e17",
    "CASE WHEN @.i2 <> 0 THEN @.id / @.i2 END",
    "CASE @.i2 WHEN 1 THEN @.nu WHEN 2 THEN 1.50 END",
    "CASE WHEN @.id % 9 > 0 THEN 1 WHEN @.i2 = 0 OR @.i4 IS NULL THEN @.id * 2 + 1 WHEN @.i4 % 2 = 0 AND @.id % 4 < 2 THEN @.id / @.i2 - 3 \
     WHEN @.bo OR @.id / @.i2 > 5 THEN coalesce(@.i8 % 7, @.i2 + 1, 4) ELSE @.id % 5 END",
    "coalesce(@.i4, @.i8, -1)",
    "@.id / nullif(@.i2, 0) + nullif(@.nu, 0)",
    "extract(month FROM @.da)",
    "@.da - date '2000-01-01'",
];

impl Writer<'_> {
    fn number(&mut self, scope: Scope) -> String {
        if self.choices.rarely(4) {
            return self.key(scope);
        }
        self.choices.pick(&NUMBERS).replace('@', self.choices.pick(scope).as_str())
    }

    /// In a form that does not show which of several equal values was kept.
    fn aggregate(&mut self, scope: Scope) -> String {
        let filter = if self.choices.rarely(4) {
            format!(" FILTER (WHERE {})", self.condition(scope, 1))
        } else {
            String::new()
        };
        let (column, extreme) = (self.column(), self.choices.pick(&["min", "max"]));
        match self.choices.below(10) {
            0 => format!("count(*){filter}"),
            1 | 2 => format!("sum({}){filter}", self.number(scope)),
            3 => format!("avg({}){filter}", self.number(scope)),
            4 => format!("count(DISTINCT {}){filter}", self.value(scope, column)),
            5 => format!("{}(DISTINCT {}){filter}", self.choices.pick(&["sum", "avg"]), self.integer(scope)),
            6 => format!("{}({}){filter}", self.choices.pick(&["bool_and", "bool_or"]), self.condition(scope, 1)),
            7 => {
                let spread = self.choices.pick(&["stddev", "stddev_pop", "variance", "var_pop"]);
                let value = self.choices.pick(&["@.i2", "@.i4", "@.id % 1000", "2147483647 - @.id"]);
                format!("{spread}({}){filter}", value.replace('@', self.choices.pick(scope).as_str()))
            }
            _ if ["uu", "bo", "js"].contains(&column.name) => format!("count({}){filter}", self.value(scope, column)),
            _ => column.canonical.replace('@', &format!("({extreme}({}){filter})", self.value(scope, column))),
        }
    }

    pub(super) fn grouping(&mut self) -> String {
        let (source, scope) = self.from(1);
        let columns: Vec<&Column> = (0..*self.choices.pick(&[1, 1, 2, 3])).map(|_| self.column()).collect();
        let mut keys: Vec<String> = columns.iter().map(|column| self.value(&scope, column)).collect();
        let mut shown: Vec<String> = columns
            .iter()
            .enumerate()
            .map(|(index, column)| column.canonical.replace('@', &format!("c{index}")))
            .collect();
        if self.choices.rarely(4) {
            shown.push(format!("c{}", keys.len()));
            let forms = [
                "date_trunc('week', @.da::timestamp)",
                "@.tx LIKE '%1%'",
                "@.id / 9",
                "CASE WHEN @.bo THEN @.tx ELSE 'z' END",
            ];
            keys.push(self.choices.pick(&forms).replace('@', &scope[0]));
        }
        let named =
            keys.iter().enumerate().map(|(index, key)| format!("{key} AS c{index}")).collect::<Vec<_>>().join(", ");
        let rest = format!("FROM {source} WHERE {}", self.condition(&scope, 1));
        let calls: Vec<String> = (0..1 + self.choices.below(3)).map(|_| self.aggregate(&scope)).collect();
        let (calls, listed) = (format!("ROW({})::text AS v", calls.join(", ")), keys.join(", "));
        let query = match self.choices.below(11) {
            0 => return format!("SELECT {calls} {rest}"),
            1 => format!("SELECT DISTINCT {named}, 0 AS v {rest}"),
            2 => {
                let (first, order) =
                    (self.column(), self.choices.pick(&["", " DESC", " NULLS FIRST", " DESC NULLS LAST"]));
                let (first, id) = (self.value(&scope, first), format!("{}.id", scope[0]));
                format!(
                    "SELECT DISTINCT ON ({listed}) {named}, {id} AS v {rest} ORDER BY {listed}, {first}{order}, {id}"
                )
            }
            3 => format!("SELECT {named}, {calls} {rest} GROUP BY {listed} HAVING sum({}) > 2", self.number(&scope)),
            4 => format!("SELECT {named}, {calls} {rest} GROUP BY {listed} ORDER BY {listed} LIMIT 20"),
            5 => format!("SELECT {named}, sum(count(*)) OVER (ORDER BY {}) AS v {rest} GROUP BY {listed}", keys[0]),
            6 | 7 => {
                let forms = [
                    "ROLLUP ({all})",
                    "CUBE ({all})",
                    "GROUPING SETS (({all}), (), ({first}), ())",
                    "{first}, ROLLUP ({all})",
                    "DISTINCT ROLLUP ({all}), CUBE ({first})",
                ];
                let sets = self.choices.pick(&forms).replace("{all}", &listed).replace("{first}", &keys[0]);
                let calls = calls.replacen("ROW(", &format!("ROW(GROUPING({listed}), "), self.choices.below(2));
                let having = if self.choices.rarely(3) {
                    format!(" HAVING GROUPING({}) = 0 OR count(*) > 1", keys[0])
                } else {
                    String::new()
                };
                format!("SELECT {named}, {calls} {rest} GROUP BY {sets}{having}")
            }
            _ => format!("SELECT {named}, {calls} {rest} GROUP BY {listed}"),
        };
        format!("SELECT count(*), sum(hashtext(ROW(v, {})::text COLLATE \"C\")) FROM ({query}) q", shown.join(", "))
    }
}
