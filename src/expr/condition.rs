//! The clauses of a qual, on whole columns.

use pgrx::pg_sys::{EState, Node};

use super::tree::{Operand, Program, UNSURE};
use super::{Columns, Numbering};
use crate::pg::{List, Pg};

/// The leading clauses that can run on columns. Their order is what keeps hidden rows from leaky functions.
pub struct Conditions<'e> {
    program: Program<'e>,
    /// Each with the end of its steps.
    clauses: Vec<(Operand, usize)>,
    is_complete: bool,
    unsure: Vec<bool>,
}

impl<'e> Conditions<'e> {
    pub fn new(estate: Pg<'e, EState>, qual: List<'e, Node>, column_of: Numbering) -> Self {
        let mut program = Program::new(estate);
        let clauses = Vec::from_iter(
            qual.iter().map_while(|clause| Some((program.add(clause, false, column_of)?, program.len()))),
        );
        Self { program, is_complete: clauses.len() == qual.len(), clauses, unsure: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.clauses.is_empty()
    }

    /// Whether they are all the clauses.
    pub fn is_complete(&self) -> bool {
        self.is_complete
    }

    /// Whether the rest of the qual, or PostgreSQL's evaluation of an unsure row, could raise an error.
    pub fn can_raise(&self) -> bool {
        !self.is_complete || self.program.can_raise()
    }

    /// Clears the flag of each row that is known to fail. Returns whether the others are known to pass.
    /// If not, the caller must have PostgreSQL evaluate the qual for those that [`Conditions::is_open`] names.
    ///
    /// # Safety
    /// The columns must hold live values of the Vars that they were numbered for.
    pub unsafe fn apply(&mut self, columns: Columns, passed: &mut [bool]) -> bool {
        self.unsure.clear();
        let mut start = 0;
        for &(clause, end) in &self.clauses {
            // SAFETY: the caller vouches for it.
            unsafe { self.program.run(std::mem::replace(&mut start, end)..end, columns, passed) };
            let view = self.program.view(clause, columns, passed.len());
            let any = view.flags.iter().fold(0, |any, &flags| any | flags);
            if any & UNSURE != 0
                && view.flags.iter().zip(&*passed).any(|(&flags, &passed)| passed && flags & UNSURE != 0)
            {
                self.unsure.resize(passed.len(), false);
                let rows = self.unsure.iter_mut().zip(view.flags.iter().zip(&*passed));
                rows.for_each(|(unsure, (&flags, &passed))| *unsure |= passed && flags & UNSURE != 0);
            }
            if any != 0 {
                passed.iter_mut().zip(view.flags).for_each(|(passed, &flags)| *passed &= flags == 0);
            }
            keep_true(passed, view.words);
        }
        passed.iter_mut().zip(&self.unsure).for_each(|(passed, unsure)| *passed |= unsure);
        self.is_complete && self.unsure.is_empty()
    }

    /// For a row that `apply` has let pass.
    pub fn is_open(&self, row: usize) -> bool {
        !self.is_complete || self.unsure.get(row) == Some(&true)
    }
}

/// Sixteen at a time, since the compiler would otherwise narrow only two words to a vector.
fn keep_true(passed: &mut [bool], words: &[u64]) {
    let ((whole, rest), (chunks, last)) = (passed.as_chunks_mut::<16>(), words.as_chunks::<16>());
    for (passed, words) in whole.iter_mut().zip(chunks) {
        let bytes = words.map(|word| word as u8);
        *passed = std::array::from_fn(|row| passed[row] & (bytes[row] != 0));
    }
    rest.iter_mut().zip(last).for_each(|(passed, &word)| *passed &= word as u8 != 0);
}
