//! A counter or flag in the state that participants share.

use std::sync::atomic::Ordering::SeqCst;

use super::atomic::AtomicU64;

/// A shared word. Access is rare enough, at most once a batch, for the strongest ordering.
#[repr(transparent)]
pub(crate) struct SharedWord(AtomicU64);

impl SharedWord {
    pub fn get(&self) -> u64 {
        self.0.load(SeqCst)
    }

    pub fn set(&self, value: u64) {
        self.0.store(value, SeqCst);
    }

    pub fn is_set(&self) -> bool {
        self.get() != 0
    }

    /// Returns the value before.
    pub fn add(&self, amount: u64) -> u64 {
        self.0.fetch_add(amount, SeqCst)
    }

    pub fn or(&self, bits: u64) {
        self.0.fetch_or(bits, SeqCst);
    }

    pub fn raise_to(&self, value: u64) {
        self.0.fetch_max(value, SeqCst);
    }

    /// True for exactly one caller.
    pub fn claim(&self) -> bool {
        self.0.swap(1, SeqCst) == 0
    }

    /// False if `change` refused.
    pub fn update(&self, change: impl FnMut(u64) -> Option<u64>) -> bool {
        self.0.fetch_update(SeqCst, SeqCst, change).is_ok()
    }
}
