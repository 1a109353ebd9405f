//! Runtime filters on their way from operators to a scan, and their keys in its tuples.

use pgrx::pg_sys::TupleDescData;
use winnow_engine::hash::RuntimeFilter;
use winnow_engine::rows::Column;

use super::deform::{Deformer, Tuple};
use crate::pg::Pg;

/// The counts that order the filters are halved at this many rows, so that they follow clustered data.
const MEMORY_ROWS: usize = 1 << 16;

/// A filter, with the column that has its keys for whoever holds this.
pub struct Filter<'a> {
    pub column: usize,
    pub test: &'a mut dyn RuntimeFilter,
}

/// Borrows those filters whose columns have another name below.
pub fn renamed<'a>(filters: &'a mut [Filter], rename: impl Fn(usize) -> Option<usize>) -> Vec<Filter<'a>> {
    filters.iter_mut().filter_map(|filter| Some(Filter { column: rename(filter.column)?, test: filter.test })).collect()
}

/// An attribute that is decoded ahead of the others.
pub struct KeyColumn {
    pub target: usize,
    deformer: Deformer,
    values: [Column; 1],
    tested: usize,
    passed: usize,
}

impl KeyColumn {
    pub fn new(descriptor: Pg<TupleDescData>, (attribute, target): (usize, usize)) -> Self {
        let deformer = Deformer::new(descriptor, &[(attribute, 0)]);
        Self { target, deformer, values: [Column::default()], tested: 0, passed: 0 }
    }

    pub fn is_slow(&self) -> bool {
        self.deformer.is_slow()
    }

    /// In thousandths. One that has not been tried comes first.
    pub fn passed_share(&self) -> usize {
        1000 * self.passed / self.tested.max(1)
    }

    /// Says of each tuple whether it is needed.
    ///
    /// # Safety
    /// The tuples must be the relation's, and pinned.
    pub unsafe fn test(&mut self, filter: &mut dyn RuntimeFilter, tuples: &[Tuple], needed: &mut Vec<bool>) {
        if self.values[0].words.len() < tuples.len() {
            self.values = [Column::new(tuples.len().next_power_of_two())];
        }
        self.values[0].clear_nulls();
        // SAFETY: the caller vouches for it.
        unsafe { self.deformer.deform(tuples, &mut self.values, 0) };
        needed.resize(tuples.len(), true);
        filter.apply(&self.values[0].words[..tuples.len()], needed);
        let shift = u32::from(self.tested > MEMORY_ROWS);
        self.tested = (self.tested >> shift) + tuples.len();
        self.passed = (self.passed >> shift) + needed.iter().filter(|&&needed| needed).count();
    }
}
