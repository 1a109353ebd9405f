//! Random statements whose answers do not depend on the plan.

mod conditions;
mod definitions;
mod disguises;
mod groups;
mod sources;
mod statements;
mod traps;
mod values;

use super::choices::Choices;
use super::schema::{COLUMNS, Column, ROLE, TABLES};
use traps::{TRAPS, Trap};

const DEPTH: usize = 3;

pub struct Statement {
    /// What must run first, in the same transaction: views, functions, policies, the role, a cursor.
    pub setup: String,
    pub sql: String,
    /// It must be rolled back.
    pub writes: bool,
    /// It is an UPDATE or a DELETE, and then a digest of its table.
    pub changes_rows: bool,
    /// It may have expressions that fail on some rows.
    pub is_planted: bool,
}

pub fn statement(choices: &mut Choices) -> Statement {
    let trap = choices.rarely(3).then(|| choices.pick(&TRAPS));
    let mut writer = Writer { choices, aliases: 0, setup: Vec::new(), trap, policy: Policy::None, writes: false };
    if writer.choices.rarely(8) {
        writer.secure_a_table();
    }
    let mut sql = match writer.choices.below(27) {
        0..=4 => writer.select(),
        5 | 6 => writer.set_query(),
        7 => writer.grouped(),
        8 => writer.recursive(),
        9 => writer.first_row(),
        10 => writer.changing_limit(),
        11 => writer.ordered(),
        12 | 13 if trap.is_some() => writer.planted(),
        12..=14 => writer.single_scan(),
        15..=19 => writer.grouping(),
        20..=22 => writer.existence(),
        23 | 24 => writer.key_scan(),
        _ => writer.change(),
    };
    let target =
        sql.strip_prefix("DELETE FROM ").or(sql.strip_prefix("UPDATE ")).and_then(|rest| rest.split(' ').next());
    let changes_rows = target.is_some();
    if let Some(table) = target {
        // TimescaleDB drops whole batches only if no row is to be returned.
        let write =
            sql.rsplit_once(" RETURNING ").filter(|_| writer.choices.rarely(2)).map_or(&sql[..], |(write, _)| write);
        let role = if writer.policy == Policy::None { "" } else { "RESET ROLE; " };
        sql = format!("{write};\n{role}SELECT count(*), sum(hashtext(ROW(id, i2, bo)::text)) FROM {table}");
    }
    let mut setup = writer.setup;
    if writer.policy != Policy::None {
        setup.push(format!("SET ROLE {ROLE}"));
    }
    if sql.starts_with("DECLARE") {
        setup.push(std::mem::replace(&mut sql, "FETCH 1 FROM c".into()));
    }
    let writes = writer.writes || !setup.is_empty();
    Statement {
        setup: setup.into_iter().map(|step| step + ";\n").collect(),
        sql,
        writes,
        changes_rows,
        is_planted: trap.is_some(),
    }
}

/// Row security on one table, by its number.
#[derive(Clone, Copy, PartialEq)]
enum Policy {
    None,
    /// A policy that read its own table would recurse.
    Writing(usize),
    On(usize),
}

struct Writer<'a> {
    choices: &'a mut Choices,
    aliases: usize,
    setup: Vec<String>,
    trap: Option<&'static Trap>,
    policy: Policy,
    writes: bool,
}

/// The aliases that are visible. Each has `id` and all the columns.
type Scope<'a> = &'a [String];

impl Writer<'_> {
    fn alias(&mut self) -> String {
        self.aliases += 1;
        format!("a{}", self.aliases)
    }

    fn table(&mut self) -> String {
        let table = self.choices.below(TABLES);
        let table = match self.policy {
            Policy::Writing(own) if own == table => (table + 1) % TABLES,
            Policy::On(secured) if self.choices.rarely(3) => secured,
            _ => table,
        };
        format!("t{table}")
    }

    fn column(&mut self) -> &'static Column {
        if self.choices.rarely(2) { self.choices.pick(&COLUMNS) } else { self.choices.pick(&COLUMNS[..4]) }
    }

    fn partner(&mut self, column: &Column) -> &'static Column {
        let family: Vec<&'static Column> = COLUMNS.iter().filter(|other| other.family == column.family).collect();
        family[self.choices.below(family.len())]
    }
}
