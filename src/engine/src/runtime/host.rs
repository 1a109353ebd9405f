//! What the engine needs from the program around it.
//!
//! A host reports failure and cancellation by unwinding, and so may its allocator. The engine's
//! destructors never call the host, which frees memory and files afterwards.

/// Uninitialised memory, aligned to 8 bytes.
#[derive(Clone, Copy)]
pub struct Slab {
    /// The same in every participant. Unique among the live slabs of all of them.
    pub number: u16,
    pub base: *mut u64,
}

/// # Safety
/// Memory must have the size asked for, be aligned to 8 bytes, overlap nothing else, and stay valid until this
/// participant calls [`Memory::release`]. [`Memory::map_slabs`] must give the same memory that a slab's maker got,
/// at the same offset within a cache line.
pub unsafe trait Memory {
    /// Memory that all participants can map, or `None` if none is left.
    fn allocate_shared(&mut self, words: usize) -> Option<Slab>;

    fn allocate_private(&mut self, words: usize) -> *mut u64;

    /// These words of a slab are about to be written for the first time.
    ///
    /// # Safety
    /// They must lie in one slab that this participant has mapped.
    unsafe fn expect_writes(&mut self, _start: *mut u64, _words: usize) {}

    /// This participant's address for each slab made so far, by number.
    fn map_slabs(&mut self) -> Vec<*mut u64>;

    /// No participant will map a slab from now on, so each may be freed once the last has unmapped it.
    fn retire_slabs(&mut self);

    /// Frees private memory and unmaps the slabs.
    fn release(&mut self);
}

/// Each participant has one temporary file, which all can read.
///
/// # Safety
/// A read must give the bytes that were last written there, or unwind. They hold the sizes of rows, which are trusted.
pub unsafe trait Files {
    fn write_at(&mut self, participant: usize, offset: u64, data: &[u8]);
    fn read_at(&mut self, participant: usize, offset: u64, data: &mut [u8]);
}

/// # Safety
/// [`Signals::wait_until`] must not return before `ready` has held. It is what keeps a reader of shared memory
/// from racing with the writer.
pub unsafe trait Signals {
    /// Unwinds if the work has been cancelled.
    fn check_interrupts(&mut self);

    /// Sleeps until `ready` holds. It is tested again after each [`Signals::wake_all`].
    fn wait_until(&mut self, ready: &dyn Fn() -> bool);

    fn wake_all(&mut self);
}

pub trait Host: Memory + Files + Signals {}

impl<T: Memory + Files + Signals> Host for T {}
