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
        let ((source, scope), (inner, inner_scope)) = (self.from(1), self.from(0));
        let (filter, operator) = (self.condition(&scope, 1), self.choices.pick(&["NOT IN", "IN"]));
        let (key, least, greatest) = (self.key(&scope), self.integer(&scope), self.key(&scope));
        let listed = self.integer(&inner_scope);
        let subquery = format!("(SELECT {listed} FROM {inner} WHERE {listed} > 0)");
        let having = self.choices.pick(&["", "count(*) > 70 OR "]);
        let twins = self.choices.pick(&["", "", "", ", sum(random()) = sum(random())"]);
        // This fails for a group of one row.
        let divisor = if self.trap.is_some() && self.choices.rarely(3) { " / (count(*) - 1)" } else { "" };
        let having = if divisor.is_empty() { having } else { "count(*) = 1 OR " };
        format!(
            "SELECT {key} % 40, count(*) FILTER (WHERE {filter}), min({least}) IN {subquery}{twins} FROM {source}
             GROUP BY 1 HAVING {having}max({greatest}){divisor} {operator} {subquery}"
        )
    }

    /// The first page of an order. Only the sort keys come out, so ties do not show.
    pub(super) fn ordered(&mut self) -> String {
        let (source, scope) = self.from(1);
        let key = if self.choices.rarely(3) { format!("{}.id", scope[0]) } else { self.key(&scope) };
        let (second, filter) = (self.key(&scope), self.condition(&scope, 1));
        let (direction, limit) = (self.choices.pick(&["", " DESC"]), self.choices.pick(&[1, 20, 100]));
        format!("SELECT {key}, {second} FROM {source} WHERE {filter} ORDER BY 1{direction}, 2 LIMIT {limit}")
    }

    /// One table with one subquery, as its filter or as a value, so that no other part decides the answer.
    pub(super) fn single_scan(&mut self) -> String {
        let (table, scope) = (self.table(), [self.alias()]);
        let (a, is_filter) = (&scope[0], !self.choices.rarely(2));
        let (output, filter) =
            if is_filter { ("0".into(), self.test(&scope, 0)) } else { (self.scalar(&scope), "true".into()) };
        let filter = self.guarded(a, filter);
        format!(
            "SELECT count(*), sum(hashtext(q::text)) FROM (SELECT {a}.id, {output} FROM {table} {a} WHERE {filter}) q"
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
        let body = match self.choices.below(3) {
            0 => format!("sql AS $$ SELECT 1 {rest} $$"),
            1 => format!("plpgsql AS $$ DECLARE r int; BEGIN SELECT 1 INTO r {rest}; RETURN r; END $$"),
            _ => return format!("DECLARE c NO SCROLL CURSOR FOR SELECT 1 {rest}"),
        };
        self.setup.push(format!("CREATE FUNCTION first_row() RETURNS int STABLE LANGUAGE {body}"));
        "SELECT first_row()".into()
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
        self.writes = true;
        let (table, scope) = (self.table(), [self.alias()]);
        let (alias, filter) = (&scope[0], self.condition(&scope, DEPTH - 1));
        let filter = self.guarded(alias, filter);
        match self.choices.below(3) {
            0 if self.choices.rarely(3) => {
                format!("DELETE FROM {table} {alias} WHERE {filter} RETURNING id, {}", self.key(&scope))
            }
            0 => format!("DELETE FROM {table} {alias} WHERE {filter} RETURNING id"),
            1 => {
                format!("UPDATE {table} {alias} SET bo = {} WHERE {filter} RETURNING id, bo", self.condition(&scope, 1))
            }
            _ => format!("SELECT id FROM {table} {alias} WHERE {filter} FOR UPDATE"),
        }
    }
}
