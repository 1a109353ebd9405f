//! Entering build rows in a table, and dealing with duplicate keys.

use std::sync::atomic::Ordering::Relaxed;

use super::env::Env;
use super::matcher::{Roles, next_in_chain};
use super::output::Output;
use crate::hash::{BloomFilter, Hit, Table};
use crate::rows::{Address, Block, Row};

#[derive(Default)]
pub struct Indexer {
    /// If there is one, it gets every key.
    pub filter: Option<BloomFilter>,
    rows: Vec<Row>,
    hashes: Vec<u64>,
    duplicates: Vec<Hit>,
    pair: Option<Output>,
    scratch: Vec<usize>,
}

impl Indexer {
    /// Returns how many of the rows can now be found in the table.
    ///
    /// # Safety
    /// As for [`Table::insert`], for the block's rows in the layout of `roles`, and as for [`BloomFilter::fill_part`].
    pub unsafe fn add(&mut self, env: &mut Env, table: &Table, roles: Roles, mut block: Block) -> u64 {
        let (plan, layout) = (env.plan, roles.stored);
        let mut added = 0;
        loop {
            env.check_interrupts();
            let first = block.address;
            // SAFETY: the caller vouches for it.
            if !unsafe { block.take(layout, plan.budget.batch_rows, &mut self.rows) } {
                return added;
            }
            // SAFETY: the rows are the block's, which lie end to end from `first`.
            unsafe {
                plan.hasher.keys(layout, &self.rows, &mut self.hashes);
                self.filter.iter().for_each(|filter| filter.fill_part(&self.hashes));
                table.insert(layout, &self.rows, first, &self.hashes, &mut self.duplicates);
            }
            added += (self.rows.len() - self.duplicates.len()) as u64;
            if !roles.is_linked && !roles.kind.is_set_operation() {
                continue;
            }
            for index in 0..self.duplicates.len() {
                let Hit { probe, row: head } = self.duplicates[index];
                let row = self.rows[probe as usize];
                // SAFETY: both rows are the caller's alone. A row that is not merged is linked, by the test above.
                unsafe {
                    if !(roles.kind.is_set_operation() && self.merge(env, table, roles, head, row)) {
                        link_after(head, row, first.skip(row.words_since(self.rows[0])));
                        added += 1;
                    }
                }
            }
        }
    }

    /// For a set operation: counts the row in the group that equals it, among those chained from `head`.
    /// False if there is none.
    ///
    /// # Safety
    /// `head` must be a row of the table. Both must be live in the layout of `roles`, and used by nobody else.
    pub unsafe fn merge(&mut self, env: &mut Env, table: &Table, roles: Roles, head: Row, row: Row) -> bool {
        // SAFETY: the caller vouches for the rows. A chain is followed only if they are linked, and the rows of a set
        // operation have a count word.
        unsafe {
            let mut group = head;
            while roles.is_linked && !self.are_equal(env, roles, group, row) {
                group = next_in_chain(group, table);
                if group == Row::NONE {
                    return false;
                }
            }
            let count = env.plan.count_word;
            if roles.kind.counts() {
                group.set(count, group.word(count) + row.word(count));
            }
            row.set(count, 0);
            true
        }
    }

    /// # Safety
    /// Both must be live rows in the layout of `roles`.
    unsafe fn are_equal(&mut self, env: &mut Env, roles: Roles, group: Row, row: Row) -> bool {
        // SAFETY: the caller vouches for it.
        if unsafe { roles.stored.body(group) == roles.stored.body(row) } {
            return true;
        }
        env.check_interrupts();
        let pair = self.pair.get_or_insert_with(|| env.plan.output());
        for (side, row) in pair.sides.iter_mut().zip([group, row]) {
            // SAFETY: the caller vouches for it.
            unsafe { roles.stored.unpack(&[row], side, &mut self.scratch) };
        }
        (pair.len, pair.present) = (1, [true; 2]);
        let mut equal = [false];
        // SAFETY: both rows are stored ones.
        unsafe { env.inputs.confirm(pair, &mut equal) };
        equal[0]
    }
}

/// # Safety
/// Both must be live linked rows, and `address` must be that of `row`.
unsafe fn link_after(head: Row, row: Row, address: Address) {
    // SAFETY: the caller vouches for it.
    unsafe {
        row.state(0).store(head.state(0).load(Relaxed), Relaxed);
        head.state(0).store(address.0, Relaxed);
    }
}
