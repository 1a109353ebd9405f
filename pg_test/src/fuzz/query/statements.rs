//! The shapes of whole statements.

use super::{DEPTH, Writer};
use crate::fuzz::schema::Column;

impl Writer<'_> {
    /// The rows go through a digest, which keeps large answers small.
    pub(super) fn select(&mut self) -> String {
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

    pub(super) fn grouped(&mut self) -> String {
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
    pub(super) fn recursive(&mut self) -> String {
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
    pub(super) fn first_row(&mut self) -> String {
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
    pub(super) fn changing_limit(&mut self) -> String {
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

    pub(super) fn set_query(&mut self) -> String {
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

    pub(super) fn change(&mut self) -> String {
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
