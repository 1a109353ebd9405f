//! Policies, views and SQL functions with subqueries. Each is made for one statement, so it shrinks with that.

use super::{Policy, Scope, Writer};
use crate::fuzz::schema::TABLES;

impl Writer<'_> {
    /// Gives a table one or two policies. Permissive ones are joined by OR.
    pub(super) fn secure_a_table(&mut self) {
        let number = self.choices.below(TABLES);
        self.policy = Policy::Writing(number);
        let table = format!("t{number}");
        self.setup.push(format!("ALTER TABLE {table} ENABLE ROW LEVEL SECURITY"));
        for kind in *self.choices.pick(&[
            &["PERMISSIVE"][..],
            &["PERMISSIVE"],
            &["PERMISSIVE"; 2],
            &["PERMISSIVE", "RESTRICTIVE"],
        ]) {
            let (name, visible) = (
                self.alias(),
                if self.choices.rarely(4) { self.indexed_or(&table, &table) } else { self.visible(&table) },
            );
            self.setup.push(format!("CREATE POLICY {name} ON {table} AS {kind} USING ({visible})"));
        }
        self.policy = Policy::On(number);
    }

    /// The condition of a policy, view or function, which hides the rows that would spring the trap.
    fn visible(&mut self, alias: &str) -> String {
        let scope = [alias.to_owned()];
        let condition = match self.choices.below(3) {
            0 => self.test(&scope, 0),
            1 => format!("({} OR {})", self.plain_condition(&scope), self.test(&scope, 0)),
            _ => self.condition(&scope, 1),
        };
        if self.trap.is_some() { format!("{} AND {condition}", self.guard(alias)) } else { condition }
    }

    pub(super) fn barrier_view(&mut self) -> String {
        let (table, alias) = (self.table(), self.alias());
        let (name, visible) = (format!("view_{alias}"), self.visible(&alias));
        self.setup.push(format!(
            "CREATE VIEW {name} WITH (security_barrier) AS SELECT * FROM {table} {alias} WHERE {visible}"
        ));
        name
    }

    /// A call that the planner inlines, unless the function is strict or volatile.
    pub(super) fn set_function(&mut self, argument: &str) -> String {
        let (table, alias) = (self.table(), self.alias());
        let (name, visible) = (format!("rows_{alias}"), self.visible(&alias));
        let filter = self.choices.pick(&["id > $1", "i2 = $1", "i4 = $1"]);
        let nature = self.choices.pick(&["STABLE", "STABLE", "STABLE", "STABLE STRICT", "VOLATILE"]);
        self.setup.push(format!(
            "CREATE FUNCTION {name}(int8) RETURNS SETOF {table} LANGUAGE sql {nature} PARALLEL SAFE
             AS $$ SELECT * FROM {table} {alias} WHERE {visible} AND {alias}.{filter} $$"
        ));
        format!("{name}({argument})")
    }

    /// A call that gives an integer. Its sublink keeps it from being inlined, so each call runs a plan.
    pub(super) fn scalar_function(&mut self, outer: Scope) -> String {
        let (source, scope) = self.from(0);
        let (name, key, filter) = (format!("number_{}", scope[0]), self.integer(&scope), self.condition(&scope, 1));
        let bodies = [
            format!("($1 NOT IN (SELECT {key} FROM {source} WHERE {filter}))::int4"),
            format!("($1 IN (SELECT {key} FROM {source} WHERE {filter}))::int4"),
            format!("EXISTS (SELECT FROM {source} WHERE {filter} AND {key} = $1)::int4"),
            format!("(SELECT count(*) FROM {source} WHERE {key} > $1 AND {filter})"),
        ];
        let body = self.choices.pick(&bodies);
        let body = if self.choices.rarely(3) { format!("RETURN {body}") } else { format!("AS $$ SELECT {body} $$") };
        let safety = self.choices.pick(&["", " PARALLEL SAFE"]);
        self.setup.push(format!("CREATE FUNCTION {name}(int8) RETURNS int8 LANGUAGE sql STABLE{safety} {body}"));
        format!("CASE WHEN {}.id < 9 THEN {name}({}) END", outer[0], self.integer(outer))
    }
}
