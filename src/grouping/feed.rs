//! The node's child, as the engine's input.

use pgrx::pg_sys::{ExprContext, PlanState};
use winnow_engine::group::{Input, Plan};
use winnow_engine::rows::{Batch, Column, Decimal, Field};

use super::Spec;
use super::layout::{Conversion, Layout, Load};
use crate::analysis::hazards::ReadAhead;
use crate::expr::datum::Arena;
use crate::expr::keys::{BatchSize, Keys};
use crate::expr::projection::{Decimals, Form, Projection};
use crate::expr::scan_column;
use crate::node::{Started, open_own};
use crate::pg::error::guard;
use crate::pg::executor::reset;
use crate::pg::{Pg, sys};
use crate::scan::{self, Access, Computer};

/// Batches double from this size, so that a small input takes little memory.
const FIRST_BATCH_ROWS: usize = 64;

pub struct Feed<'e> {
    pub child: Pg<'e, PlanState>,
    computer: Computer<'e>,
    forms: Vec<Form>,
    loads: Vec<Load>,
    fields: Vec<Field>,
    keys: Keys<'e>,
    /// These hold the keys of the current batch, and what was detoasted for those.
    key_arena: Arena,
    context: Pg<'e, ExprContext>,
    batch: Batch,
    size: BatchSize,
    rows_read: usize,
    /// The columns that are NULL in each grouping set. A plain GROUP BY is one set.
    absent: Vec<Vec<usize>>,
    set_column: Option<usize>,
    /// The sets with no key, which have a group even if there is no row.
    empty_sets: Vec<usize>,
    /// The passes that the rows which have been read still need, last first: each a DISTINCT argument's and a set's.
    pending: Vec<(Option<usize>, usize)>,
    /// The one that the batch is of.
    current: Option<(Option<usize>, usize)>,
    passes: usize,
    is_exhausted: bool,
}

impl<'e> Feed<'e> {
    pub fn new(node: &Started<'e>, layout: &Layout<'e>, spec: &Spec) -> Self {
        let (state, estate) = (node.state(), node.state().state());
        let child = state.lefttree().expect("a grouping has a child");
        let access = Access { read_ahead: ReadAhead::Freely, is_drained: true, open_own };
        // SAFETY: the expressions are the node's own, and its scan tuple starts with the child's columns.
        let (computer, keys, context) = unsafe {
            let projection = Projection::of_node(state, &layout.exprs);
            let position_of = |_, var: Pg<_>| scan_column(var).expect("a column of the scan tuple");
            let open = |wanted: &_, _: &_| Some(scan::open(child, wanted, access));
            let computer = Computer::new(estate, projection, position_of, &layout.key_exprs, open);
            (
                computer.expect("any child opens"),
                Keys::new(**state, &layout.keys, Vec::new()),
                sys::CreateExprContext(estate),
            )
        };
        let sets = spec.sets();
        let absent_from = |set: &Vec<usize>| {
            let keys = (0..spec.keys.len()).filter(|key| !set.contains(key)).map(|key| &layout.keys[key]);
            keys.flat_map(|key| [key.value, key.key]).collect()
        };
        let has_total = spec.is_plain || layout.set_column.is_some();
        Self {
            child,
            computer,
            forms: layout.exprs.iter().map(|&(_, form)| form).collect(),
            loads: layout.loads.clone(),
            fields: layout.fields.clone(),
            keys,
            key_arena: Arena::default(),
            context,
            batch: Batch::default(),
            size: BatchSize::default(),
            rows_read: 0,
            absent: sets.iter().map(absent_from).collect(),
            set_column: layout.set_column,
            empty_sets: (0..sets.len()).filter(|&set| has_total && sets[set].is_empty()).collect(),
            pending: Vec::new(),
            current: None,
            passes: layout.passes(),
            is_exhausted: false,
        }
    }

    /// The columns that it holds for each row, beside the engine's.
    pub fn width(&self) -> usize {
        self.computer.width()
    }

    pub fn fit_to(&mut self, plan: &Plan) {
        self.size = BatchSize { rows: plan.batch_rows(), bytes: plan.batch_bytes() };
    }

    /// A child with changed parameters rescans when it is next read.
    pub fn restart(&mut self) {
        self.computer.rescan();
        self.pending.clear();
        (self.rows_read, self.is_exhausted) = (0, false);
        if !self.child.awaits_rescan() {
            // SAFETY: the child is ours.
            unsafe { sys::ExecReScan(self.child) };
        }
    }

    pub fn free_buffers(&mut self) {
        self.computer.free_buffers();
        (self.batch, self.key_arena) = Default::default();
    }

    /// `None` for a pass in which every value is NULL.
    fn load(&mut self, len: usize, pass: Option<usize>) {
        if self.batch.columns.len() < self.fields.len()
            || self.batch.columns.iter().any(|column| column.words.len() < len)
        {
            self.batch = Batch::new(self.fields.len(), 0..self.fields.len(), len.next_power_of_two());
        }
        self.batch.len = len;
        for load in &self.loads {
            let columns = &mut self.batch.columns[load.column..];
            match load.expr {
                _ if pass.is_none() || load.pass.is_some_and(|own| Some(own) != pass) => {
                    blank(load.conversion, columns, len)
                }
                None => columns[0].words[..len].fill(1),
                Some(expr) if self.forms[expr] == Form::Decimals => {
                    convert_numerics(
                        load.conversion,
                        self.computer.decimals(expr),
                        self.computer.column(expr),
                        columns,
                        len,
                    );
                }
                Some(expr) => convert(load.conversion, self.computer.column(expr), columns, len),
            }
        }
        if !self.keys.is_trivial() {
            self.key_arena.reset();
            // SAFETY: the engine is done with the keys before, and the new ones are made of columns that were just loaded.
            unsafe {
                guard(|guard| reset(guard, self.context));
                self.keys.compute(&mut self.batch, self.context, self.context, &mut self.key_arena, self.size);
            }
        }
    }
}

// SAFETY: the batch points into the computer and the keys' memory, which change only in the next call.
unsafe impl Input for Feed<'_> {
    fn read(&mut self) -> Option<&Batch> {
        let mut len = self.batch.len;
        while self.pending.is_empty() && !self.is_exhausted {
            let rows = self.rows_read.max(FIRST_BATCH_ROWS).min(self.size.rows);
            let read = self.computer.advance((rows, self.size.bytes), None);
            (len, self.is_exhausted, self.current) = (read.unwrap_or(0), read.is_none(), None);
            self.rows_read += len;
            if len > 0 {
                let sets = |pass| (0..self.absent.len()).map(move |set| (Some(pass), set));
                self.pending.extend((0..self.passes).flat_map(sets).rev());
            } else if self.is_exhausted && self.rows_read == 0 {
                // A row that counts for nothing makes sure that there is a group.
                self.pending.extend(self.empty_sets.iter().map(|&set| (None, set)));
                len = 1;
            }
        }
        let (pass, set) = self.pending.pop()?;
        // Each set of a ROLLUP only lacks more keys than the one before.
        let before = self.current.replace((pass, set)).filter(|before| before.0 == pass).map(|before| before.1);
        let before =
            before.filter(|&before| self.absent[before].iter().all(|column| self.absent[set].contains(column)));
        if before.is_none() {
            self.load(len, pass);
        }
        let is_new = |column: &&usize| before.is_none_or(|before| !self.absent[before].contains(column));
        self.absent[set].iter().filter(is_new).for_each(|&column| self.batch.columns[column].fill_nulls(len));
        self.set_column.iter().for_each(|&column| self.batch.columns[column].words[..len].fill(set as u64));
        Some(&self.batch)
    }
}

fn copy(from: &Column, to: &mut Column, len: usize) {
    to.words[..len].copy_from_slice(&from.words[..len]);
    to.lens[..len].copy_from_slice(&from.lens[..len]);
    to.clear_nulls();
    if from.has_nulls {
        to.has_nulls = true;
        to.nulls[..len].copy_from_slice(&from.nulls[..len]);
    }
}

/// What NULLs become.
fn blank(conversion: Conversion, columns: &mut [Column], len: usize) {
    let all_null = |column: &mut Column| column.fill_nulls(len);
    match conversion {
        Conversion::Copy => all_null(&mut columns[0]),
        Conversion::Presence | Conversion::NotFinite { .. } => columns[0].words[..len].fill(0),
        Conversion::WordOr(neutral) => columns[0].words[..len].fill(neutral),
        Conversion::Widen => columns[0].words[..len].fill((-0f64).to_bits()),
        Conversion::Square => blank(Conversion::Decimal { is_numeric: false }, columns, len),
        Conversion::Decimal { is_numeric } => {
            columns[..2].iter_mut().for_each(|column| column.words[..len].fill(0));
            columns[2..].iter_mut().take(is_numeric.into()).for_each(all_null);
        }
    }
}

fn convert(conversion: Conversion, from: &Column, columns: &mut [Column], len: usize) {
    #[inline(always)]
    fn each(from: &Column, to: &mut Column, len: usize, neutral: u64, apply: impl Fn(u64) -> u64) {
        let rows = to.words[..len].iter_mut().zip(from.words.iter().zip(&from.nulls));
        rows.for_each(|(to, (&word, &is_null))| *to = if is_null { neutral } else { apply(word) });
    }
    let single = |word: u64| f32::from_bits(word as u32);
    let to = &mut columns[0];
    match conversion {
        Conversion::Copy => copy(from, to, len),
        Conversion::Presence if !from.has_nulls => to.words[..len].fill(1),
        Conversion::Presence => each(from, to, len, 0, |_| 1),
        // A NULL has a zero word.
        Conversion::WordOr(neutral) if neutral == 0 || !from.has_nulls => {
            to.words[..len].copy_from_slice(&from.words[..len])
        }
        Conversion::WordOr(neutral) => each(from, to, len, neutral, |word| word),
        Conversion::Widen => each(from, to, len, (-0f64).to_bits(), |word| f64::from(single(word)).to_bits()),
        Conversion::NotFinite { is_single: true } => each(from, to, len, 0, |word| (!single(word).is_finite()).into()),
        Conversion::NotFinite { .. } => each(from, to, len, 0, |word| (!f64::from_bits(word).is_finite()).into()),
        Conversion::Square => {
            for (half, to) in columns[..2].iter_mut().enumerate() {
                each(from, to, len, 0, |word| Decimal::of_integer(word.wrapping_mul(word) as i64).words()[half]);
            }
        }
        Conversion::Decimal { .. } => {
            for (half, to) in columns[..2].iter_mut().enumerate() {
                each(from, to, len, 0, |word| Decimal::of_integer(word as i64).words()[half]);
            }
        }
    }
}

/// `rest` has the values that are no decimal.
fn convert_numerics(conversion: Conversion, decimals: Decimals, rest: &Column, columns: &mut [Column], len: usize) {
    if conversion == Conversion::Presence {
        let Decimals::Wide(decimals) = decimals else { return columns[0].words[..len].fill(1) };
        let rows = columns[0].words[..len].iter_mut().zip(decimals.iter().zip(&rest.nulls));
        return rows.for_each(|(to, (&decimal, &is_null))| *to = u64::from(decimal.is_some() | !is_null));
    }
    let [low, high, to_rest, ..] = columns else { unreachable!("a sum of numerics has three columns") };
    let rows = low.words[..len].iter_mut().zip(&mut high.words);
    match decimals {
        Decimals::Wide(all) => rows.zip(all).for_each(|((low, high), decimal)| [*low, *high] = decimal.words()),
        Decimals::Narrow(all, scale) => {
            rows.zip(all).for_each(|((low, high), &digits)| [*low, *high] = Decimal::words_of(digits as i64, scale))
        }
    }
    if rest.has_values(len) || to_rest.has_values(len) {
        copy(rest, to_rest, len);
    }
}
