//! The list of a parallel node's slabs, which says where each is and keeps it alive while anyone may map it.
//!
//! A slab is a DSM segment of its own, or a block of the query's DSA area. The server counts who has mapped
//! a segment. For a block we do that ourselves.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};

use pgrx::pg_sys::{dsa_area, dsa_pointer, dsm_handle};

use crate::pg::sys;

/// Slabs grow geometrically, so this is ample for any budget. Past it a node spills.
const MAX_SLABS: usize = 1024;
/// Among the holders of a block, this bit keeps it alive for participants that have not mapped it yet.
const PINNED: u32 = 1 << 31;

/// All zeros is its start.
#[repr(C)]
pub struct Slabs {
    count: AtomicU32,
    /// The size of the segments that are being made at this moment.
    pub pending_bytes: AtomicUsize,
    entries: [Entry; MAX_SLABS],
}

#[repr(C)]
pub struct Entry {
    block: AtomicU64,
    /// The participants that use the block.
    holders: AtomicU32,
    /// The handle of a pinned segment. Zero while it is being made, and after it is retired.
    segment: AtomicU32,
}

impl Slabs {
    /// A number for a new slab, and its entry.
    pub fn add(&self) -> Option<(u16, &Entry)> {
        let number = self.count.fetch_add(1, SeqCst);
        Some((number as u16, self.entries.get(number as usize)?))
    }

    /// By number.
    pub fn entries(&self) -> &[Entry] {
        &self.entries[..MAX_SLABS.min(self.count.load(SeqCst) as usize)]
    }

    /// Lets each slab go once the last participant is done with it.
    ///
    /// # Safety
    /// The area must be the query's.
    pub unsafe fn retire(&self, area: *mut dsa_area) {
        self.retire_segments();
        let unheld = self.entries().iter().filter(|entry| entry.holders.fetch_and(!PINNED, SeqCst) == PINNED);
        // SAFETY: the pin was the last holder of these.
        unheld.for_each(|entry| unsafe { entry.free_block(area) });
    }

    /// This is enough at the end of the query, when the blocks go with their area.
    pub fn retire_segments(&self) {
        for handle in self.entries().iter().map(|entry| entry.segment.swap(0, SeqCst)).filter(|&handle| handle != 0) {
            // SAFETY: the segment was pinned, and the swap gives it to one caller.
            unsafe { sys::dsm_unpin_segment(handle) }
        }
    }

    /// For use between two scans, when no participant holds a slab.
    ///
    /// # Safety
    /// The area must be the query's.
    pub unsafe fn clear(&self, area: *mut dsa_area) {
        // SAFETY: the caller vouches for it.
        unsafe { self.retire(area) };
        self.count.store(0, SeqCst);
    }
}

impl Entry {
    pub fn set_segment(&self, pinned: dsm_handle) {
        self.segment.store(pinned, SeqCst);
    }

    pub fn segment(&self) -> Option<dsm_handle> {
        Some(self.segment.load(SeqCst)).filter(|&handle| handle != 0)
    }

    /// The block is pinned, and held by the caller.
    pub fn set_block(&self, block: dsa_pointer) {
        self.block.store(block, SeqCst);
        self.holders.store(PINNED + 1, SeqCst);
    }

    /// `None` unless this is a live block.
    pub fn hold_block(&self) -> Option<dsa_pointer> {
        self.holders.fetch_update(SeqCst, SeqCst, |holders| (holders > 0).then_some(holders + 1)).ok()?;
        Some(self.block.load(SeqCst))
    }

    /// # Safety
    /// The area must be the query's. The caller must hold the block, and be done with it.
    pub unsafe fn release_block(&self, area: *mut dsa_area) {
        if self.holders.fetch_sub(1, SeqCst) == 1 {
            // SAFETY: the caller was the last holder.
            unsafe { self.free_block(area) };
        }
    }

    /// # Safety
    /// The area must be the query's, and the caller have taken the block's holders to zero.
    unsafe fn free_block(&self, area: *mut dsa_area) {
        // SAFETY: the caller vouches for it.
        unsafe { sys::dsa_free(area, self.block.load(SeqCst)) }
    }
}
