//! Casts and divisions that fail on some rows, which stock may or may not reach.

use super::{Policy, Scope, Writer};

/// `@` is an alias.
pub struct Trap {
    /// An integer.
    value: &'static str,
    /// True only of rows on which the value can be computed.
    guard: &'static str,
}

pub const TRAPS: [Trap; 10] = [
    Trap { value: "(60 / @.i2)", guard: "@.i2 <> 0" },
    Trap { value: "(900 / (@.id - 37))", guard: "@.id <> 37" },
    Trap { value: "(@.id % (@.i4 - 7))", guard: "@.i4 <> 7" },
    Trap { value: "substr(@.tx, 2)::int", guard: "@.tx LIKE 'k%'" },
    Trap { value: "@.i8::int4", guard: "@.i8 < 9999" },
    Trap { value: "(@.f8 * 4)::int4", guard: "@.f8 <> 'NaN'" },
    Trap { value: "(CASE WHEN @.i2 >= 0 THEN 60 / @.i2 ELSE 1 + 3 END)", guard: "@.i2 <> 0" },
    // These two guard themselves.
    Trap { value: "(60 / nullif(@.i2, 0))", guard: "true" },
    Trap { value: "(CASE @.i2 WHEN 0 THEN 2 * 3 ELSE @.id / @.i2 END)", guard: "true" },
    // The rows on which this fails have been deleted.
    Trap { value: "(@.id / (@.id % 17 - 5))", guard: "true" },
];

impl Writer<'_> {
    /// Once in `odds`, if the statement has a trap, its value.
    pub(super) fn trap(&mut self, scope: Scope, odds: usize) -> Option<String> {
        let Trap { value, guard } = self.trap.filter(|_| self.choices.rarely(odds))?;
        let value = if self.choices.rarely(8) { &format!("CASE WHEN {guard} THEN {value} END") } else { *value };
        Some(value.replace('@', self.choices.pick(scope).as_str()))
    }

    /// Keeps out the rows that would spring the trap.
    pub(super) fn guard(&self, alias: &str) -> String {
        self.trap.map_or("true", |trap| trap.guard).replace('@', alias)
    }

    /// Mostly, the condition with the trap's guard before it.
    pub(super) fn guarded(&mut self, alias: &str, condition: String) -> String {
        if self.trap.is_none() {
            return condition;
        }
        match self.choices.below(6) {
            0 => condition,
            1 => format!("(({}) IS NOT TRUE OR {condition})", self.guard(alias)),
            2 => format!("CASE WHEN {} THEN {condition} END", self.guard(alias)),
            _ => format!("({} AND {condition})", self.guard(alias)),
        }
    }

    /// A table, mostly without the rows that would spring the trap. Those of a secured table are left to its policy.
    pub(super) fn guarded_table(&mut self) -> String {
        let table = self.table();
        let is_secured = matches!(self.policy, Policy::On(secured) if table == format!("t{secured}"));
        if self.trap.is_none() || is_secured || self.choices.below(5) == 0 {
            return table;
        }
        let fence = self.choices.pick(&["", "", "", " OFFSET 0"]);
        format!("(SELECT * FROM {table} WHERE {}{fence})", self.guard(&table))
    }

    /// One sublink that is dense with traps, where the order of its keys and filters decides which are reached.
    pub(super) fn planted(&mut self) -> String {
        let (outer, inner) = (self.guarded_table(), self.guarded_table());
        let trap = self.trap.map_or("@.id", |trap| trap.value);
        let mut number = |alias: &str| {
            let forms = ["@.i4", "@.i2", "@.id", trap, trap, "(900 / (@.id - 37))"];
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
        format!("SELECT {}", self.choices.pick(&forms))
    }
}
