//! Semi joins in disguise: NULL-safe keys, keys and subqueries under OR, and joins that only test existence.

use super::{Scope, Writer};
use crate::fuzz::schema::COLUMNS;

impl Writer<'_> {
    pub(super) fn null_safe(&mut self, left: Scope, right: Scope) -> String {
        let column = self.column();
        let partner = self.partner(column);
        let (a, b) = (self.value(left, column), self.value(right, partner));
        match self.choices.below(5) {
            0 | 1 => format!("{a} IS NOT DISTINCT FROM {b}"),
            2 => format!("({a} = {b} OR ({a} IS NULL AND {b} IS NULL))"),
            3 => format!("(({b} IS NULL AND {a} IS NULL) OR {a} = {b})"),
            _ => format!("({a}, {}) IS NOT DISTINCT FROM ({b}, {})", self.integer(left), self.integer(right)),
        }
    }

    pub(super) fn either(&mut self, left: Scope, right: Scope) -> String {
        let first = self.equality(left, right);
        match self.choices.below(6) {
            0 | 1 => format!("({first} OR {})", self.equality(left, right)),
            2 => format!("({first} OR {} OR {})", self.null_safe(left, right), self.equality(left, right)),
            3 => format!("({first} AND {} OR {})", self.plain_condition(right), self.link(left, right)),
            4 => format!("{} IN ({}, {})", self.integer(left), self.integer(right), self.integer(right)),
            _ => format!("{first} AND {} IN ({}, {})", self.integer(right), self.integer(left), self.integer(left)),
        }
    }

    /// An OR whose arms each have an index on the table.
    pub(super) fn indexed_or(&mut self, table: &str, alias: &str) -> String {
        let arms: Vec<String> =
            (0..1 + self.choices.below(3)).map(|arm| self.indexed_arm(table, alias, arm == 0)).collect();
        let arms = if self.choices.rarely(2) { arms.into_iter().rev().collect() } else { arms };
        format!("({})", arms.join(" OR "))
    }

    fn indexed_arm(&mut self, table: &str, alias: &str, has_subquery: bool) -> String {
        if !has_subquery && self.choices.rarely(2) {
            let forms = [
                ("i4", "@.i4 = 2"),
                ("i8", "3 > @.i8"),
                ("tx", "@.tx IN ('k1', '')"),
                ("i2", "@.i2 IS NULL"),
                ("bo", "NOT @.bo"),
                ("i4", "@.i4 = ANY (primes(12))"),
                ("i4", "@.i4 = (SELECT 5) AND @.bo"),
                ("id", "(SELECT false)"),
                ("id", "now() > '2000-01-01'"),
            ];
            let (column, arm) = self.choices.pick(&forms);
            self.setup.push(format!("CREATE INDEX ON {table} ({column})"));
            return arm.replace('@', alias);
        }
        let column = Some(self.column()).filter(|column| column.name != "vc").unwrap_or(&COLUMNS[0]);
        let (partner, (source, scope)) = (self.partner(column), self.from(0));
        let (key, value) = (format!("{alias}.{}", column.name), self.value(&scope, partner));
        let rows = format!(
            "FROM {source} WHERE {}.id < {} AND {}",
            scope[0],
            self.choices.pick(&[4, 12, 99]),
            self.plain_condition(&scope)
        );
        let order = self.choices.pick(&["", " DESC", ", nu"]);
        self.setup.push(format!(
            "CREATE INDEX ON {table} ({}{})",
            column.name,
            if column.name == "bp" { ", nu" } else { order }
        ));
        match self.choices.below(5) {
            0 | 1 => format!("{key} IN (SELECT {value} {rows})"),
            2 => format!("EXISTS (SELECT {rows} AND {value} = {key})"),
            3 => format!("({alias}.i2, {key}) IN (SELECT {}.i2, {value} {rows})", scope[0]),
            _ => format!("{} AND {key} IN (SELECT {value} {rows})", self.plain_condition(&[alias.to_owned()])),
        }
    }

    pub(super) fn key_scan(&mut self) -> String {
        let (table, alias) = (self.table(), self.alias());
        let (condition, other) = (self.indexed_or(&table, &alias), self.plain_condition(std::slice::from_ref(&alias)));
        let rest = format!("FROM {table} {alias} WHERE {}", self.guarded(&alias, format!("{other} AND {condition}")));
        match self.choices.below(5) {
            0 => format!("SELECT count(*), sum(id), md5(max(tx)) {rest}"),
            1 => format!("SELECT id, i4 + 1, md5(vc) {rest}"),
            2 => {
                self.writes = true;
                format!("DELETE {rest} RETURNING id")
            }
            _ => {
                let order =
                    self.choices.pick(&["id", "id DESC", "i4 DESC NULLS LAST, id", "tx NULLS FIRST, i2 DESC, id"]);
                self.setup.push(format!("CREATE INDEX ON {table} ({order});\nSET LOCAL enable_sort = off"));
                format!("SELECT id {rest} ORDER BY {order} LIMIT {}", self.choices.pick(&[1, 20]))
            }
        }
    }

    /// A join of which only the first side is returned, and whose repeats mostly do not count.
    pub(super) fn existence(&mut self) -> String {
        let (table, kept) = (self.table(), [self.alias()]);
        let (a, (source, scope)) = (&kept[0], self.from(1));
        let depth = self.choices.below(2);
        let (link, filter) = (self.link(&kept, &scope), self.condition(&scope, depth));
        let kind = *self.choices.pick(&["JOIN", "JOIN", "LEFT JOIN"]);
        let whole =
            if kind == "JOIN" { filter.clone() } else { format!("({filter} OR {})", self.plain_condition(&kept)) };
        let mut joined = format!("{table} {a} {kind} {source} ON {link}");
        if self.choices.rarely(2) {
            let (kind, (other, its_scope)) =
                (self.choices.pick(&["JOIN", "JOIN", "LEFT JOIN", "RIGHT JOIN"]), self.from(0));
            let partner = if self.choices.rarely(2) { &scope[..] } else { &kept };
            joined += &format!(" {kind} {other} ON {}", self.link(partner, &its_scope));
        }
        let rest = format!("FROM {joined} WHERE {whole}");
        self.writes = true;
        match self.choices.below(10) {
            0 | 1 => format!("SELECT DISTINCT {a}.id, {} {rest}", self.integer(&kept)),
            2 => format!("SELECT count(*), sum(i4) FROM (SELECT DISTINCT {a}.i4 {rest}) q"),
            3 => format!("SELECT {a}.id {rest} GROUP BY {a}.id"),
            4 => {
                let call = self.choices.pick(&["count(DISTINCT @.i8)", "bool_or(@.bo)", "count(*)"]).replace('@', a);
                format!("SELECT {a}.i2, max({a}.id), {call} {rest} GROUP BY 1")
            }
            5 => format!("DELETE FROM {table} {a} USING {source} WHERE {link} AND {filter} RETURNING {a}.id"),
            6 => format!(
                "UPDATE {table} {a} SET i2 = {a}.i2 + 1 FROM {source} WHERE {link} AND {filter} RETURNING {a}.id, {a}.i2"
            ),
            7 => {
                let test = self.choices.pick(&[
                    "o.id IN (SELECT @.i4 #)",
                    "o.id NOT IN (SELECT @.id #)",
                    "EXISTS (SELECT * # AND @.id = o.i4)",
                ]);
                format!("SELECT o.id FROM {} o WHERE {}", self.table(), test.replace('@', a).replace('#', &rest))
            }
            _ => {
                let column = self.column();
                let partner = self.partner(column);
                let (key, value) = (self.value(&kept, column), self.value(&scope, partner));
                let keys = match self.choices.below(3) {
                    0 => format!("SELECT DISTINCT {value} AS k FROM {source} WHERE {filter}"),
                    1 => format!("SELECT {value} AS k FROM {source} WHERE {filter} GROUP BY 1"),
                    _ => format!("SELECT DISTINCT {value} AS k, {}.bo FROM {source}", scope[0]),
                };
                format!("SELECT count(*), sum({a}.id) FROM {table} {a} JOIN ({keys}) d ON d.k = {key}")
            }
        }
    }
}
