//! Counting the memory that one participant holds. Sizes are in 8-byte words.
//!
//! Whatever holds memory owns a [`Reservation`] for it, which ends when it is dropped. Dropping one only subtracts
//! from a counter, so it is safe while an error unwinds.

use std::cell::Cell;
use std::ops::{Deref, DerefMut};
use std::rc::Rc;

#[derive(Default)]
struct Totals {
    held: Cell<usize>,
    peak: Cell<usize>,
}

/// The sum of one participant's reservations.
#[derive(Default)]
pub struct MemoryAccount(Rc<Totals>);

impl MemoryAccount {
    /// It never refuses. A caller that can spill compares [`MemoryAccount::held`] with its budget.
    pub fn reserve(&self, words: usize) -> Reservation {
        let Totals { held, peak } = &*self.0;
        held.set(held.get() + words);
        peak.set(peak.get().max(held.get()));
        Reservation { totals: Some(Rc::clone(&self.0)), words }
    }

    pub fn held(&self) -> usize {
        self.0.held.get()
    }

    pub fn peak(&self) -> usize {
        self.0.peak.get()
    }
}

/// Words that count as held until this is dropped. The default is empty.
#[derive(Default)]
#[must_use]
pub struct Reservation {
    totals: Option<Rc<Totals>>,
    words: usize,
}

impl Reservation {
    pub fn words(&self) -> usize {
        self.words
    }

    /// Takes over another reservation of the same account.
    pub fn merge(&mut self, mut other: Reservation) {
        self.words += std::mem::take(&mut other.words);
        self.totals = other.totals.take().or(self.totals.take());
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if let Some(totals) = &self.totals {
            totals.held.set(totals.held.get() - self.words);
        }
    }
}

/// An array on the heap, with its reservation. Moving it does not move the words.
#[derive(Default)]
pub struct ReservedWords {
    words: Vec<u64>,
    _reservation: Reservation,
}

impl ReservedWords {
    pub fn zeroed(account: &MemoryAccount, len: usize) -> Self {
        Self { words: vec![0; len], _reservation: account.reserve(len) }
    }
}

impl Deref for ReservedWords {
    type Target = [u64];

    #[inline]
    fn deref(&self) -> &[u64] {
        &self.words
    }
}

impl DerefMut for ReservedWords {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u64] {
        &mut self.words
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_reservation_counts_until_it_is_dropped() {
        let account = super::MemoryAccount::default();
        let mut merged = super::Reservation::default();
        merged.merge(account.reserve(10));
        merged.merge(account.reserve(5));
        merged.merge(super::Reservation::default());
        drop(account.reserve(100));
        assert_eq!((merged.words(), account.held(), account.peak()), (15, 15, 115));
        drop(merged);
        assert_eq!((account.held(), account.peak()), (0, 115));
    }
}
