//! A barrier that participants attach to and leave at any time.

use std::sync::atomic::Ordering::SeqCst;

use super::atomic::AtomicU64;
use super::host::Signals;

// One word holds the phase, the participants attached, and how many of them are waiting.
const ARRIVED: u64 = 1;
const ATTACHED: u64 = 1 << 20;
const PHASE: u64 = 1 << 40;

/// Most phases are short, and sleeping costs tens of microseconds.
const SPINS_BEFORE_SLEEP: usize = if cfg!(feature = "shuttle") { 1 } else { 1000 };

#[repr(transparent)]
pub(crate) struct Barrier(AtomicU64);

impl Barrier {
    /// Returns the current phase, which cannot end until the caller arrives or leaves.
    pub fn attach(&self) -> usize {
        (self.0.fetch_add(ATTACHED, SeqCst) / PHASE) as usize
    }

    /// Waits for the end of the current phase.
    pub fn arrive(&self, signals: &mut dyn Signals) {
        let (before, after) = self.change(|state| state + ARRIVED);
        let phase = before / PHASE;
        if after / PHASE != phase {
            return signals.wake_all();
        }
        let is_over = || self.0.load(SeqCst) / PHASE != phase;
        for _ in 0..SPINS_BEFORE_SLEEP {
            if is_over() {
                return;
            }
            std::hint::spin_loop();
        }
        signals.wait_until(&is_over);
    }

    /// Never waits. Returns true to the last to leave, whose leaving ends the phase.
    pub fn leave(&self, signals: &mut dyn Signals) -> bool {
        let (before, after) = self.change(|state| state - ATTACHED);
        if after / PHASE != before / PHASE {
            signals.wake_all();
        }
        after % PHASE == 0
    }

    /// Applies a change, and ends the phase if everyone attached has then arrived.
    fn change(&self, apply: impl Fn(u64) -> u64) -> (u64, u64) {
        let settle = |state: u64| {
            let state = apply(state);
            let arrived = state % ATTACHED;
            if arrived == state % PHASE / ATTACHED { state - arrived + PHASE } else { state }
        };
        let (Ok(before) | Err(before)) = self.0.fetch_update(SeqCst, SeqCst, |state| Some(settle(state)));
        (before, settle(before))
    }
}
