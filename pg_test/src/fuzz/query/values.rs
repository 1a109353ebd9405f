//! Columns, expressions and scalar subqueries.

use super::{Scope, Writer};
use crate::fuzz::schema::{COLUMNS, Column};

/// Columns whose values repeat. All but the first two have equal values that print differently, as 1.0 and 1.00 do.
const PARAMETERS: [&str; 8] = ["i2", "i4", "nu", "nu", "f8", "iv", "bp", "ci"];

impl Writer<'_> {
    pub(super) fn value(&mut self, scope: Scope, column: &Column) -> String {
        if column.family == 0
            && let Some(trap) = self.trap(scope, 3)
        {
            return trap;
        }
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

    pub(super) fn integer(&mut self, scope: Scope) -> String {
        let column = self.choices.pick(&COLUMNS[..3]);
        self.value(scope, column)
    }

    /// An integer to group, sort or aggregate by.
    pub(super) fn key(&mut self, scope: Scope) -> String {
        if self.choices.rarely(4) { self.scalar(scope) } else { self.integer(scope) }
    }

    /// An integer from a subquery or a function that depends on the row of `outer`.
    pub(super) fn scalar(&mut self, outer: Scope) -> String {
        match self.choices.below(8) {
            5 | 6 => self.first_by_order(outer, &COLUMNS[0]),
            7 => self.scalar_function(outer),
            _ => self.correlated_aggregate(outer),
        }
    }

    fn correlated_aggregate(&mut self, outer: Scope) -> String {
        let depth = usize::from(self.choices.rarely(5));
        let (source, scope) = self.from(depth);
        let (link, form) = self.correlation(outer, &scope);
        let (function, argument) = (self.choices.pick(&["count", "max", "min", "sum", "avg"]), self.integer(&scope));
        let (filter, a) = (self.condition(&scope, depth), &scope[0]);
        let rest = match self.choices.below(6) {
            2 | 3 => format!(" + {form} FROM {source} WHERE {link}"),
            4 => format!(" FROM {source} WHERE {link} AND {a}.id % 3 <> {form} % 3"),
            5 => format!(" FROM {source} WHERE {link} AND {filter} HAVING count(*) > 1"),
            _ => format!(" FROM {source} WHERE {link} AND {filter}"),
        };
        format!("(SELECT {function}({argument})::int8{rest})")
    }

    /// The column in the first row of an order that has no ties.
    pub(super) fn first_by_order(&mut self, outer: Scope, column: &Column) -> String {
        let (source, scope) = self.from(0);
        let (link, form) = self.correlation(outer, &scope);
        let (value, a) = (self.value(&scope, column), &scope[0]);
        let order = match self.choices.below(4) {
            0 => String::new(),
            1 => format!("({a}.id + {form}) % 5, "),
            _ => format!("{} DESC, ", self.integer(&scope)),
        };
        format!("(SELECT {value} FROM {source} WHERE {link} ORDER BY {order}{a}.id LIMIT 1)")
    }

    /// A condition on an outer value that repeats, and an integer that tells the forms of that value apart.
    fn correlation(&mut self, outer: Scope, inner: Scope) -> (String, String) {
        let name = self.choices.pick(&PARAMETERS);
        let parameter = format!("{}.{name}", self.choices.pick(outer));
        let link = match self.choices.below(6) {
            4 => format!("{}.{name} < {parameter}", inner[0]),
            5 => self.link(outer, inner),
            _ => format!("{}.{name} = {parameter}", inner[0]),
        };
        let printed = self.choices.pick(&["@::text", "concat(@)"]).replace('@', &parameter);
        (link, format!("(hashtext({printed} COLLATE \"C\") & 255)"))
    }

    pub(super) fn output(&mut self, scope: Scope) -> String {
        let (column, alias) = (self.column(), self.choices.pick(scope));
        match self.choices.below(12) {
            3 => self.integer(scope),
            9 | 10 => self.scalar(scope),
            11 => self.first_by_order(scope, column),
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
