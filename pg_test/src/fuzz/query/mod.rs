//! Random statements whose answers do not depend on the plan.

mod conditions;
mod sources;
mod statements;
mod traps;
mod values;

use super::choices::Choices;
use super::schema::{COLUMNS, Column, TABLES};

const DEPTH: usize = 3;
/// Marks a statement on which stock may fail.
pub const PLANTED: &str = "/* planted */";

/// One statement, or several with a semicolon between them.
pub fn statement(choices: &mut Choices) -> String {
    let mut writer = Writer { choices, aliases: 0 };
    match writer.choices.below(13) {
        0..=4 => writer.select(),
        5 | 6 => writer.set_query(),
        7 if writer.choices.rarely(2) => writer.planted(),
        7 => writer.grouped(),
        8 => writer.recursive(),
        9 => writer.first_row(),
        10 => writer.changing_limit(),
        _ => writer.change(),
    }
}

struct Writer<'a> {
    choices: &'a mut Choices,
    aliases: usize,
}

/// The aliases that are visible. Each has `id` and all the columns.
type Scope<'a> = &'a [String];

impl Writer<'_> {
    fn alias(&mut self) -> String {
        self.aliases += 1;
        format!("a{}", self.aliases)
    }

    fn table(&mut self) -> String {
        format!("t{}", self.choices.below(TABLES))
    }

    fn column(&mut self) -> &'static Column {
        if self.choices.rarely(2) { self.choices.pick(&COLUMNS) } else { self.choices.pick(&COLUMNS[..4]) }
    }

    fn partner(&mut self, column: &Column) -> &'static Column {
        let family: Vec<&'static Column> = COLUMNS.iter().filter(|other| other.family == column.family).collect();
        family[self.choices.below(family.len())]
    }
}
