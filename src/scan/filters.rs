//! Runtime filters on their way from operators to a scan, and their keys in its tuples.

use pgrx::pg_sys::TupleDescData;
use smallvec::SmallVec;
use winnow_engine::rows::{Column, count_flagged};

use super::deform::{Deformer, Tuple};
use super::lookahead::Lookahead;
use crate::pg::Pg;

/// The counts that order the filters are halved at this many rows, so that they follow clustered data.
const MEMORY_ROWS: usize = 1 << 16;

/// Tells from some of its values that a row cannot affect the result.
pub trait Test {
    /// Whether to apply it to so many rows. False while it rejects too few.
    fn wants(&mut self, rows: usize) -> bool;

    /// Says of each row whether it is needed. It leaves the values as they were.
    ///
    /// # Safety
    /// There must be a column of live values for each of the filter's, with a row for each flag.
    unsafe fn apply(&mut self, values: &mut [Column], needed: &mut [bool]);
}

pub type Positions = SmallVec<[usize; 4]>;

/// A test, with the columns that have its values for whoever holds this.
pub struct Filter<'a> {
    pub columns: Positions,
    pub test: &'a mut dyn Test,
}

/// Borrows those filters whose columns all have another name below.
pub fn renamed<'a>(filters: &'a mut [Filter], rename: impl Fn(usize) -> Option<usize>) -> Vec<Filter<'a>> {
    let borrow = |filter: &'a mut Filter| {
        let columns = filter.columns.iter().map(|&column| rename(column)).collect::<Option<_>>()?;
        Some(Filter { columns, test: filter.test })
    };
    filters.iter_mut().filter_map(borrow).collect()
}

/// Attributes that are decoded ahead of the others.
pub struct EarlyColumns {
    pub targets: Positions,
    deformer: Deformer,
    values: Vec<Column>,
    tested: usize,
    passed: usize,
}

impl EarlyColumns {
    /// `attributes` pairs an attribute's index with its column. `None` if a target is not among those.
    pub fn new(descriptor: Pg<TupleDescData>, attributes: &[(usize, usize)], targets: &Positions) -> Option<Self> {
        let attribute_of = |target: usize| attributes.iter().find(|pair| pair.1 == target).map(|pair| pair.0);
        let wanted = targets.iter().enumerate().map(|(position, &target)| Some((attribute_of(target)?, position)));
        let deformer = Deformer::new(descriptor, &wanted.collect::<Option<Vec<_>>>()?);
        let values = targets.iter().map(|_| Column::default()).collect();
        Some(Self { targets: targets.clone(), deformer, values, tested: 0, passed: 0 })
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
    /// The tuples must be the relation's, and pinned. The test must be that of a filter on these targets.
    pub unsafe fn test(
        &mut self,
        test: &mut dyn Test,
        tuples: &[Tuple],
        needed: &mut Vec<bool>,
        lookahead: &mut Lookahead,
    ) {
        needed.resize(tuples.len(), true);
        // SAFETY: the caller vouches for it.
        unsafe {
            self.deformer.deform_anew(tuples, &mut self.values, lookahead);
            lookahead.pass();
            test.apply(&mut self.values, needed);
        }
        let shift = u32::from(self.tested > MEMORY_ROWS);
        self.tested = (self.tested >> shift) + tuples.len();
        self.passed = (self.passed >> shift) + count_flagged(needed);
    }
}
