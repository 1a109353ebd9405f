//! Moving keys between partitions and a participant's bitmap or perfect hash table.

use super::Scatter;
use crate::join::env::Env;
use crate::join::kind::Side;
use crate::rows::select_all;
use crate::runtime::Counter;

impl Scatter {
    pub fn bitmap_to_rows(&mut self, env: &mut Env) {
        let bitmap = std::mem::take(&mut self.bitmap);
        if bitmap.words.is_empty() {
            return;
        }
        let mut batch = env.plan.input_batch(Side::Build);
        let column = env.plan.spec.sides[0].keys[0];
        let (mut keys, mut chosen) = (bitmap.keys().peekable(), Vec::new());
        while keys.peek().is_some() {
            env.check_interrupts();
            batch.len = batch.columns[column].words.iter_mut().zip(&mut keys).map(|(word, key)| *word = key).count();
            select_all(&mut chosen, batch.len);
            // SAFETY: the one column is of integers.
            unsafe { self.add(env, &batch, &chosen, std::iter::repeat(1)) };
        }
    }

    /// Moves to the bitmap the rows that were read before it grew to cover their keys.
    pub(super) fn rows_to_bitmap(&mut self, env: &mut Env) {
        if self.bitmap.words.is_empty() {
            return;
        }
        let layout = &env.plan.layouts(Side::Build).keyed;
        for list in 0..self.partitions.resident() {
            // SAFETY: the partitions have rows of this layout, which are private until `publish` ends.
            // A row that may be a bit is just its key.
            unsafe {
                self.partitions.retain(env, layout, list, |rows, index, _| !self.bitmap.insert(rows[index].word(0)))
            };
        }
        let before = self.resident_rows;
        self.recount();
        env.count(Counter::BitmapRows, before - self.resident_rows);
    }

    pub fn perfect_hash_to_rows(&mut self, env: &mut Env) {
        let Some(own) = self.perfect_hash.take().filter(|own| !own.words.is_empty()) else { return };
        let (plan, perfect_hash) = (env.plan, own.view());
        let (mut batch, mut chosen) = (plan.input_batch(Side::Build), Vec::new());
        // SAFETY: `own` has the words, and is left alone until it is dropped.
        let mut left = unsafe { perfect_hash.cells_in_use(0..own.words.len()) }.peekable();
        let mut cells = Vec::new();

        while left.peek().is_some() {
            env.check_interrupts();
            cells.clear();
            cells.extend(left.by_ref().take(plan.budget.batch_rows));
            perfect_hash.extent.write_keys(&cells, &mut batch, &plan.spec.sides[0].keys);
            select_all(&mut chosen, batch.len);
            let copies = |&cell: &u64| if plan.spec.kind.counts() { own.words[(cell / 64) as usize] } else { 1 };
            // SAFETY: all columns are of integers.
            unsafe { self.add(env, &batch, &chosen, cells.iter().map(copies)) };
        }
    }

    /// Moves the rows that have no NULL key to the perfect hash table.
    pub(super) fn rows_to_perfect_hash(&mut self, env: &mut Env) {
        let Some(perfect_hash) = &mut self.perfect_hash else { return };
        let (plan, layout) = (env.plan, &env.plan.layouts(Side::Build).keyed);
        perfect_hash.cover_observed(env);
        for list in 0..self.partitions.resident() {
            // SAFETY: the partitions have rows of this layout, which are private until `publish` ends.
            unsafe {
                self.partitions.retain(env, layout, list, |rows, index, _| {
                    let key = rows[index].skip(layout.state);
                    let stays = layout.key.has_nulls(key);
                    if !stays {
                        perfect_hash.add(layout.key.integers(key), rows[index].word(plan.count_word));
                    }
                    stays
                });
            }
        }
        self.recount();
    }
}
