//! Columns, expressions and scalar subqueries.

use super::{Scope, Writer};
use crate::fuzz::schema::Column;

impl Writer<'_> {
    pub(super) fn value(&mut self, scope: Scope, column: &Column) -> String {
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

    pub(super) fn output(&mut self, scope: Scope) -> String {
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
}
