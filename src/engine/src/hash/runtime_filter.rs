//! A test of keys that an operator hands down to the scan that feeds it.

use crate::rows::Batch;

/// Tells from its key alone that a row cannot affect the result, so that a scan need not decode its other columns.
pub trait RuntimeFilter {
    /// Whether to apply it to so many rows. False while it rejects too few, and the scan then passes them all.
    fn wants(&mut self, rows: usize) -> bool;

    /// Says of each row of the batch whether it is needed.
    ///
    /// # Safety
    /// The batch must be valid in the key columns of the input that is being read. It needs no others.
    unsafe fn apply(&mut self, keys: &Batch, needed: &mut [bool]);
}
