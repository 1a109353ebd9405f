//! The store of a lookup whose condition is an OR: a table for each arm.
//!
//! Each row is stored with its number. Merging what the tables find by that gives a row once, and in its order.

use pgrx::pg_sys::{ExprContext, Node, PlanState};
use winnow_engine::lookup::Table;
use winnow_engine::rows::{Batch, Column, Field, select_flagged};
use winnow_engine::runtime::Stats;

use super::Key;
use super::hashing::{Hasher, NULL_HASH};
use crate::pg::{List, Pg};
use crate::runtime::Host;

const MAX_FOUND_ROWS: usize = 64;

struct Arm<'e> {
    table: Table,
    host: Host<'e>,
    stored: Hasher<'e>,
    wanted: Hasher<'e>,
    /// The rows of the table's output that are yet to be merged. `None` once its search is over.
    rest: Option<std::ops::Range<usize>>,
}

pub struct Either<'e> {
    arms: Vec<Arm<'e>>,
    /// Those of a row, and then its number.
    fields: Vec<Field>,
    budget_bytes: usize,
    count: u64,
    hashes: Vec<u32>,
    rows: Vec<u32>,
    numbers: Column,
    output: Batch,
}

impl<'e> Either<'e> {
    /// `exprs` are the stored and the wanted side of the keys.
    ///
    /// # Safety
    /// As for [`Hasher::new`].
    pub unsafe fn new(
        (node, context): (Pg<'e, PlanState>, Pg<'e, ExprContext>),
        (keys, exprs): (&[Key], [List<'e, Node>; 2]),
        fields: &[Field],
        budget_bytes: usize,
    ) -> Self {
        let (width, fields, mut first) = (fields.len(), [fields, &[Field::Word(8)]].concat(), 0);
        let by_arm = || keys.chunk_by(|a, b| a.arm == b.arm);
        let budget_bytes = budget_bytes / by_arm().count();
        let arms = by_arm().map(|keys| {
            let own = exprs.map(|side| List::from_iter(side.iter().skip(first).take(keys.len())));
            first += keys.len();
            // SAFETY: the caller vouches for it.
            let [stored, wanted] = [0, 1].map(|side| unsafe { Hasher::new(node, context, keys, own[side], side == 0) });
            Arm { table: Table::new(&fields, true, budget_bytes), host: Host::default(), stored, wanted, rest: None }
        });
        Self {
            arms: arms.collect(),
            budget_bytes,
            count: 0,
            hashes: Vec::new(),
            rows: Vec::new(),
            numbers: Column::default(),
            output: Batch::new(width, 0..width, MAX_FOUND_ROWS),
            fields,
        }
    }

    pub fn tables(&mut self) -> impl Iterator<Item = &mut Table> {
        self.arms.iter_mut().map(|arm| &mut arm.table)
    }

    /// # Safety
    /// The batch must hold live values of the scan tuple.
    pub unsafe fn add(&mut self, batch: &mut Batch) {
        if self.numbers.words.len() < batch.len {
            self.numbers = Column::new(batch.len.next_power_of_two());
        }
        self.numbers.words.iter_mut().zip(self.count..).for_each(|(word, number)| *word = number);
        self.count += batch.len as u64;
        batch.columns.push(std::mem::take(&mut self.numbers));
        for arm in &mut self.arms {
            self.hashes.clear();
            // SAFETY: the caller vouches for the batch, and each table has its own host.
            unsafe {
                arm.stored.each(batch, batch.len, |hash| self.hashes.push(hash));
                select_flagged(&mut self.rows, self.hashes.iter().map(|&hash| hash != NULL_HASH));
                arm.table.add(&mut arm.host, batch, &self.rows, &self.hashes);
            }
        }
        self.numbers = batch.columns.pop().expect("the numbers");
    }

    /// Begins a search for the keys that the parameters now give.
    pub fn find(&mut self) {
        for arm in &mut self.arms {
            let mut wanted = NULL_HASH;
            // SAFETY: these keys read only parameters, and each table has its own host.
            unsafe {
                arm.wanted.each(&self.output, 1, |hash| wanted = hash);
                arm.rest = (wanted != NULL_HASH).then(|| {
                    arm.table.find(&mut arm.host, Some(wanted));
                    0..0
                });
            }
        }
    }

    /// Puts the next rows in [`Either::output`], and returns their number. That is zero at the search's end.
    pub fn next(&mut self) -> usize {
        for arm in self.arms.iter_mut().filter(|arm| arm.rest.as_ref().is_some_and(|rest| rest.is_empty())) {
            // SAFETY: each table has its own host.
            let len = unsafe { arm.table.next(&mut arm.host, MAX_FOUND_ROWS) };
            arm.rest = (len > 0).then_some(0..len);
        }
        let width = self.output.columns.len();
        let heads = self.arms.iter().enumerate().filter_map(|(index, arm)| Some((arm.numbers(width).first()?, index)));
        let Some((&least, first)) = heads.clone().min() else { return 0 };
        let others = heads.filter(|&(_, index)| index != first).map(|(&number, _)| number).min().unwrap_or(u64::MAX);
        let arm = &self.arms[first];
        let len = arm.numbers(width).partition_point(|&number| number < others).max(1);
        self.rows.clear();
        self.rows.extend(arm.rest.clone().into_iter().flatten().take(len).map(|row| row as u32));
        for (to, from) in self.output.columns.iter_mut().zip(&arm.table.output().columns) {
            to.gather(from, &self.rows, true);
        }
        for (index, arm) in self.arms.iter_mut().enumerate() {
            let taken = if index == first { len } else { usize::from(arm.numbers(width).first() == Some(&least)) };
            arm.rest.iter_mut().for_each(|rest| rest.start += taken);
        }
        len
    }

    pub fn output(&self) -> &Batch {
        &self.output
    }

    /// The tables live side by side, so their peaks add up.
    pub fn take_stats(&mut self) -> Stats {
        use winnow_engine::runtime::Counter::PeakBytes;
        self.tables().map(Table::take_stats).fold(Stats::default(), |mut all, own| {
            let peak = all[PeakBytes] + own[PeakBytes];
            all.absorb(&own);
            all[PeakBytes] = peak;
            all
        })
    }

    pub fn clear(&mut self) {
        for arm in &mut self.arms {
            (arm.table, arm.rest) = (Table::new(&self.fields, true, self.budget_bytes), None);
            arm.host.close_files();
        }
    }
}

impl Arm<'_> {
    /// Those of the rows that are yet to be merged. They are in the column after a row's own.
    fn numbers(&self, width: usize) -> &[u64] {
        self.rest.clone().map_or(&[], |rest| &self.table.output().columns[width].words[rest])
    }
}
