//! The rows that a join returns.

use super::kind::Side;
use crate::rows::Batch;

/// Result rows, or candidate pairs for the host to confirm. Valid until the join is next called.
pub struct Output {
    pub len: usize,
    /// The payload columns of each side, numbered as in that side's input.
    pub sides: [Batch; 2],
    /// A side that is absent stands for NULLs.
    pub present: [bool; 2],
    /// For a kind with a [marked side](super::Kind::marked_side): whether each row found a match.
    pub matched: Vec<bool>,
}

impl Output {
    pub fn side(&self, side: Side) -> Option<&Batch> {
        self.present[side as usize].then(|| &self.sides[side as usize])
    }

    pub(crate) fn begin_single(&mut self, side: Side, len: usize) -> &mut Batch {
        self.len = len;
        self.present = [side == Side::Build, side == Side::Probe];
        &mut self.sides[side as usize]
    }
}
