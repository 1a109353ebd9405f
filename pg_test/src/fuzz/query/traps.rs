//! Casts and divisions that fail on some rows, which stock may or may not reach.

use super::{PLANTED, Writer};

impl Writer<'_> {
    /// A sublink with an expression that fails on some rows, which stock may or may not reach.
    pub(super) fn planted(&mut self) -> String {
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
}
