//! A test of keys that an operator hands down to the scan that feeds it.

/// Tells from its key alone that a row cannot affect the result, so that a scan need not decode its other columns.
pub trait RuntimeFilter {
    /// The column of the batch that would hold the keys.
    fn column(&self) -> usize;

    /// Whether to apply it to so many rows. False while it rejects too few, and the scan then passes them all.
    fn wants(&mut self, rows: usize) -> bool;

    /// Says of each key whether its row is needed.
    fn apply(&mut self, keys: &[u64], needed: &mut [bool]);
}
