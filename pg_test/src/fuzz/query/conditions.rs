//! Conditions, with and without subqueries.

use super::{Scope, Writer};
use crate::fuzz::schema::{COLUMNS, Column};

impl Writer<'_> {
    pub(super) fn equality(&mut self, left: Scope, right: Scope) -> String {
        if let Some(trap) = self.trap(right, 5) {
            return format!("{} = {trap}", self.integer(left));
        }
        if self.choices.rarely(15) {
            return format!("{}.i4 === {}.i4", self.choices.pick(left), self.choices.pick(right));
        }
        let column = self.column();
        let partner = self.partner(column);
        format!("{} = {}", self.value(left, column), self.value(right, partner))
    }

    pub(super) fn link(&mut self, left: Scope, right: Scope) -> String {
        let first = self.equality(left, right);
        match self.choices.below(9) {
            6 => self.null_safe(left, right),
            7 => self.either(left, right),
            8 if self.choices.rarely(2) => format!("{first} AND {}", self.null_safe(left, right)),
            3 => format!("{first} AND {}", self.equality(left, right)),
            4 => format!("{first} AND {}.i2 < {}.i2", self.choices.pick(left), self.choices.pick(right)),
            5 => format!("{first} AND {}.id % 3 <> {}.id % 2", self.choices.pick(left), self.choices.pick(right)),
            _ => first,
        }
    }

    pub(super) fn condition(&mut self, scope: Scope, depth: usize) -> String {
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

    pub(super) fn plain_condition(&mut self, scope: Scope) -> String {
        if let Some(trap) = self.trap(scope, 4) {
            return format!("{trap} {}", self.choices.pick(&["> 1", "<> 20", "IS NOT NULL"]));
        }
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
            "@.i2 > 0",
            "@.i4 = ANY (primes(11))",
            "@.tx = ANY (ARRAY(SELECT tx FROM # WHERE id < 40))",
            "@.i4 <> ALL (ARRAY(SELECT i4 FROM # WHERE id < 30 AND i2 > 0))",
            "@.i4 NOT IN (SELECT unnest(ar) FROM # WHERE ar[2] > 0)",
        ];
        if self.choices.rarely(60) {
            return "random() < 2".into();
        }
        self.choices.pick(&forms).replace('@', self.choices.pick(scope).as_str()).replace('#', &self.table())
    }

    /// A subquery test on the rows of `outer`.
    pub(super) fn test(&mut self, outer: Scope, depth: usize) -> String {
        match self.choices.below(16) {
            0..=2 => self.bare_in(outer),
            3 => self.array_test(outer),
            4 => format!("{} {}", self.scalar(outer), self.choices.pick(&["> 1", "IS NULL", "% 2 = 0"])),
            5 if self.choices.rarely(2) => {
                let column = self.column();
                format!("{} >= {}", self.value(outer, column), self.first_by_order(outer, column))
            }
            _ => self.sublink(outer, depth),
        }
    }

    /// IN or NOT IN on the columns of one table, which an index may be able to answer.
    fn bare_in(&mut self, outer: Scope) -> String {
        let (table, alias, column) = (self.table(), self.alias(), self.column());
        let partner = self.partner(column);
        let (mut left, mut right) = (self.value(outer, partner), format!("{alias}.{}", column.name));
        let mut operator = *self.choices.pick(&["NOT IN", "NOT IN", "IN", "<> ALL"]);
        match self.choices.below(12) {
            8 | 9 => (left, right) = (self.integer(outer), format!("{alias}.id")),
            10 => (left, right) = (format!("{left}, {}", self.integer(outer)), format!("{right}, {alias}.i4")),
            11 => (left, right, operator) = (format!("{}.i4", outer[0]), format!("{alias}.i4"), "=== ANY"),
            _ => {}
        }
        let filter = match self.choices.below(6) {
            0 | 1 => String::new(),
            2 | 3 => format!(" WHERE ({right}) IS NOT NULL"),
            4 => format!(" WHERE {alias}.{}", self.choices.pick(&["i2 > 0", "bo"])),
            _ => {
                let condition = self.plain_condition(std::slice::from_ref(&alias));
                format!(" WHERE {}", self.guarded(&alias, condition))
            }
        };
        format!("({left}) {operator} (SELECT {right} FROM {table} {alias}{filter})")
    }

    /// A test on an array that is not a constant.
    fn array_test(&mut self, outer: Scope) -> String {
        let operator = self.choices.pick(&["= ANY", "<> ALL", "= ANY", "<> ALL", "> ALL"]);
        if self.choices.rarely(3) {
            return format!("{} {operator} (primes({}))", self.integer(outer), self.choices.pick(&[0, 3, 11, 12]));
        }
        // An array of arrays would be flattened.
        let column = Some(self.column()).filter(|column| column.name != "ar").unwrap_or(&COLUMNS[0]);
        let ((source, scope), partner) = (self.from(0), self.partner(column));
        let filter = if self.choices.rarely(6) { self.link(outer, &scope) } else { self.plain_condition(&scope) };
        let (left, right) = (self.value(outer, column), self.value(&scope, partner));
        format!("{left} {operator} (ARRAY(SELECT {right} FROM {source} WHERE {filter}))")
    }

    fn sublink(&mut self, outer: Scope, depth: usize) -> String {
        let (source, scope) = self.from(depth.min(1));
        let filter = self.condition(&scope, depth.saturating_sub(1));
        let form = self.choices.below(10);
        if form == 8 {
            let (link, bound) = (self.link(outer, &scope), self.choices.pick(&["= 0", "> 0", "> 1"]));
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
}
