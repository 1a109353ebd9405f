//! An array from a dense integer key to its group's state, in front of the directory.
//!
//! It is only a cache. It is made once enough rows have found their groups the long way, and fills as more do.

use crate::rows::{Column, Row, select_flagged};

/// With sparser keys it would be larger than the groups and their directory.
const MAX_KEYS_PER_GROUP: u64 = 4;
/// One that stays in the first-level cache may be as sparse as it likes.
const SMALL_SPAN: u64 = 2048;
/// Fewer searches than this take less time than an allocation.
const MIN_SEARCHES: u64 = 4096;

pub struct DirectIndex {
    first: u64,
    /// One more at the end, which stays `NONE`, stands for all other keys.
    states: Vec<Row>,
    /// The least and the greatest key of a group.
    bounds: (i64, i64),
    /// The rows that have found an older group in the directory since the array was made.
    searches: u64,
}

impl Default for DirectIndex {
    fn default() -> Self {
        Self { first: 0, states: Vec::new(), bounds: (i64::MAX, i64::MIN), searches: 0 }
    }
}

impl DirectIndex {
    pub fn words(&self) -> usize {
        self.states.len()
    }

    pub fn free(&mut self) {
        (self.states, self.searches) = (Vec::new(), 0);
    }

    /// Gives the rows that it knows their states, and lists the others. False, with nothing done, if there is no array.
    pub fn look_up(&self, keys: &Column, states: &mut [Row], others: &mut Vec<u32>) -> bool {
        let Some(outside) = self.states.len().checked_sub(1) else { return false };
        for (state, key) in states.iter_mut().zip(&keys.words) {
            *state = self.states[(key.wrapping_sub(self.first) as usize).min(outside)];
        }
        if keys.has_nulls {
            states
                .iter_mut()
                .zip(&keys.nulls)
                .for_each(|(state, &null)| *state = if null { Row::NONE } else { *state });
        }
        select_flagged(others, states.iter().map(|&state| state == Row::NONE));
        true
    }

    /// Learns of the rows that began groups, and of how many found an older one. It may take `spare` more words.
    pub fn follow(&mut self, keys: &Column, created: &[u32], found: usize, (groups, spare): (usize, usize)) {
        for key in created.iter().filter(|&&row| !keys.nulls[row as usize]).map(|&row| keys.words[row as usize] as i64)
        {
            self.bounds = (self.bounds.0.min(key), self.bounds.1.max(key));
        }
        self.searches += found as u64;
        let (least, span) = (self.bounds.0 as u64, self.bounds.1.abs_diff(self.bounds.0));
        let is_dense = span < SMALL_SPAN.max(MAX_KEYS_PER_GROUP * groups as u64) && span + 2 <= spare as u64;
        let is_covered = || self.first == least && self.states.len() as u64 == span + 2;
        // The old array's keys have to be searched for once more, so those searches do not count.
        if is_dense && self.searches > (span / 2 + 2 * self.states.len() as u64).max(MIN_SEARCHES) && !is_covered() {
            self.free();
            (self.first, self.states) = (least, vec![Row::NONE; span as usize + 2]);
        }
    }

    pub fn remember(&mut self, keys: &Column, rows: &[u32], states: &[Row]) {
        let Some((_, known)) = self.states.split_last_mut() else { return };
        for row in rows.iter().map(|&row| row as usize).filter(|&row| !keys.nulls[row]) {
            let place = known.get_mut(keys.words[row].wrapping_sub(self.first) as usize);
            place.into_iter().for_each(|place| *place = states[row]);
        }
    }
}
