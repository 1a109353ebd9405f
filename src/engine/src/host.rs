//! What the engine needs from the program around it.
//!
//! A host reports failure and cancellation by unwinding, and so may its allocator. The engine's
//! destructors never call the host, which frees memory and files afterwards.

use crate::batch::{Batch, Output};

/// Tells from its key alone that a row has no place in the result, so that a host need not decode the rest.
pub trait Sieve {
    /// The column of the batch that would hold the keys.
    fn column(&self) -> usize;

    /// False while it rejects too little. The host then lets these rows pass.
    fn wants(&mut self, rows: usize) -> bool;

    /// Says of each key whether its row is needed.
    fn sift(&mut self, keys: &[u64], needed: &mut [bool]);
}

/// # Safety
/// Every address put in a batch must be readable for its length, and stay so
/// until the same input is next read.
pub unsafe trait Inputs {
    /// Fills the batch with at least one row and at most `limit`, or returns
    /// false at the end of the input. It is not called again after that, short of a restart.
    /// It may leave out rows that the sieve rejects, and the batch may then be empty.
    fn read(&mut self, input: usize, batch: &mut Batch, limit: usize, sieve: Option<&mut dyn Sieve>) -> bool;

    /// Fills the key columns of the batch just read. This is a separate step
    /// because it can fail, and a join with an empty side needs no keys.
    /// If the keys are large it may shorten the batch, and give the other rows at the next read.
    fn compute_keys(&mut self, input: usize, batch: &mut Batch);

    /// Makes the input begin again. Only a head start asks for that.
    fn restart(&mut self, input: usize);

    /// Says of each pair whether it is a match.
    fn recheck(&mut self, pairs: &Output, matches: &mut [bool]);
}

/// Uninitialised memory, aligned to 8 bytes.
#[derive(Clone, Copy)]
pub struct Slab {
    /// The same in every participant. Unique among live slabs of the team.
    pub number: u16,
    pub base: *mut u64,
}

/// # Safety
/// Memory must have the size asked for and stay valid until [`Memory::release`].
pub unsafe trait Memory {
    /// Memory that the whole team can map, or `None` if there is none to be had.
    fn allocate_shared(&mut self, words: usize) -> Option<Slab>;

    fn allocate_private(&mut self, words: usize) -> *mut u64;

    /// These words of a slab are about to be written for the first time.
    fn expect_writes(&mut self, _start: *mut u64, _words: usize) {}

    /// This participant's address for each slab made so far, by number.
    fn map_slabs(&mut self) -> Vec<*mut u64>;

    /// No participant will map a slab from now on, so each may go when the last lets go of it.
    fn retire_slabs(&mut self);

    /// Frees private memory and unmaps the slabs.
    fn release(&mut self);
}

/// Each participant has one temporary file, which all can read.
pub trait Files {
    fn write_at(&mut self, seat: usize, offset: u64, data: &[u8]);
    fn read_at(&mut self, seat: usize, offset: u64, data: &mut [u8]);
}

pub trait Signals {
    /// Unwinds if the work has been cancelled.
    fn check_interrupts(&mut self);

    /// Sleeps until `ready` holds. It is tested again after each [`Signals::wake_all`].
    fn wait_until(&mut self, ready: &dyn Fn() -> bool);

    fn wake_all(&mut self);
}

pub trait Host: Inputs + Memory + Files + Signals {}

impl<T: Inputs + Memory + Files + Signals> Host for T {}
