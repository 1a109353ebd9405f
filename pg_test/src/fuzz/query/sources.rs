//! FROM items.

use super::Writer;
use crate::fuzz::schema::COLUMNS;

impl Writer<'_> {
    /// A FROM item, and its aliases.
    pub(super) fn from(&mut self, depth: usize) -> (String, Vec<String>) {
        let alias = self.alias();
        match if depth == 0 { 0 } else { self.choices.below(9) } {
            4 => {
                let (source, scope) = self.from(depth - 1);
                let (filter, fence) = (self.condition(&scope, depth - 1), self.choices.pick(&["", " OFFSET 0"]));
                let columns: Vec<String> = COLUMNS
                    .iter()
                    .map(|column| format!("{} AS {}", self.value(&scope[..1], column), column.name))
                    .collect();
                let repeats = self.choices.pick(&["", "", "", ", generate_series(1, @.id % 3) AS copy"]);
                let columns = columns[1..].join(", ") + &repeats.replace('@', &scope[0]);
                (
                    format!(
                        "(SELECT {0}.id, coalesce({0}.i4, 1) AS i4, {columns} FROM {source} WHERE {filter}{fence}) {alias}",
                        scope[0]
                    ),
                    vec![alias],
                )
            }
            5 => {
                let columns = COLUMNS.map(|column| column.name).join(", ");
                (
                    format!(
                        "(SELECT id, {columns} FROM {} l UNION ALL SELECT id, {columns} FROM {} r) {alias}",
                        self.guarded_table(),
                        self.guarded_table()
                    ),
                    vec![alias],
                )
            }
            6..=8 => {
                let ((left, mut scope), (right, right_scope)) = (self.from(depth - 1), self.from(depth - 1));
                let kind = *self.choices.pick(&["JOIN", "LEFT JOIN", "RIGHT JOIN", "FULL JOIN"]);
                let mut on = if self.choices.rarely(2) {
                    self.link(&scope, &right_scope)
                } else {
                    format!("{}.id = {}.id", scope[0], right_scope[0])
                };
                scope.extend(right_scope);
                if self.choices.rarely(4) {
                    on += &format!(" AND {}", self.condition(&scope, depth - 1));
                }
                (format!("({left} {kind} {right} ON {on})"), scope)
            }
            3 if self.choices.rarely(3) => (
                format!("({} {alias} CROSS JOIN unnest({alias}.ar) {})", self.guarded_table(), self.alias()),
                vec![alias],
            ),
            2 if self.choices.rarely(4) => (format!("{} {alias}", self.barrier_view()), vec![alias]),
            1 if self.choices.rarely(4) => (format!("{} {alias}", self.set_function("3")), vec![alias]),
            1 if self.choices.rarely(8) => {
                let (table, inner) = (self.guarded_table(), self.alias());
                let rows = self.set_function(&format!("{alias}.i4"));
                (format!("({table} {alias} LEFT JOIN {rows} {inner} ON {inner}.id % 9 = 1)"), vec![alias, inner])
            }
            _ => (format!("{} {alias}", self.guarded_table()), vec![alias]),
        }
    }
}
