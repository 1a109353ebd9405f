//! The engine's slabs: private memory for a lone participant, and shared memory for several.
//!
//! A small shared slab comes from the query's DSA area, since the whole server has only a few hundred segments.
//! A large one is a segment of its exact size. A DSA area would round it up by as much again, give it
//! small pages, and raise an error when `/dev/shm` is full, where we can spill.

use std::ptr::null_mut;
use std::sync::atomic::Ordering::SeqCst;

use pgrx::PgSqlErrorCode;
use pgrx::pg_sys::{self, dsm_handle, dsm_segment};
use winnow_engine::runtime::Slab;

use super::huge_pages;
use super::shared::Shared;
use super::slabs::Entry;
use crate::pg::error::{raise, tolerate};
use crate::pg::sys;

/// The size of a DSA area's first segments.
const MAX_DSA_BYTES: usize = 1 << 20;

#[derive(Default)]
pub struct Memory {
    private: Vec<Vec<u64>>,
    /// By slab number.
    bases: Vec<*mut u64>,
    segments: Vec<*mut dsm_segment>,
    /// The numbers of the slabs in the DSA area that this participant holds.
    blocks: Vec<usize>,
}

impl Memory {
    pub fn allocate_private(&mut self, words: usize) -> *mut u64 {
        self.private.push_mut(Vec::with_capacity(words)).as_mut_ptr()
    }

    pub fn allocate_slab(&mut self, shared: Option<Shared>, words: usize) -> Option<Slab> {
        let (number, base) = match shared {
            None => (u16::try_from(self.bases.len()).ok()?, self.allocate_private(words)),
            Some(shared) => {
                let (number, entry) = shared.slabs().add()?;
                let block = self.create_block(shared, number.into(), words * 8);
                (number, block.or_else(|| self.create_segment(shared, entry, words * 8))?)
            }
        };
        self.note(number.into(), base);
        Some(Slab { number, base })
    }

    fn create_block(&mut self, shared: Shared, number: usize, bytes: usize) -> Option<*mut u64> {
        if bytes >= MAX_DSA_BYTES || !huge_pages::dsa_can_grow() {
            return None;
        }
        // SAFETY: an area that needs a segment asks for it before it changes anything. If the server has
        // none left, `dsm_create` cleans up and raises this error. We hold no lock.
        unsafe {
            let allocate = || sys::dsa_allocate_extended(shared.area(), bytes, 0);
            let block = tolerate(PgSqlErrorCode::ERRCODE_INSUFFICIENT_RESOURCES, allocate)?;
            shared.slabs().entries()[number].set_block(block);
            self.blocks.push(number);
            Some(sys::dsa_get_address(shared.area(), block).cast())
        }
    }

    fn create_segment(&mut self, shared: Shared, entry: &Entry, bytes: usize) -> Option<*mut u64> {
        let pending = &shared.slabs().pending_bytes;
        let all_pending = pending.fetch_add(bytes, SeqCst) + bytes;
        let _done = scopeguard::guard((), |()| _ = pending.fetch_sub(bytes, SeqCst));
        if !huge_pages::has_shared_memory_for(all_pending) {
            return None;
        }
        let grows = huge_pages::should_grow(bytes);
        // SAFETY: the pin lets the segment outlive this process. The last user of `shared` removes it.
        unsafe {
            let segment = sys::dsm_create(if grows { 1 } else { bytes }, pg_sys::DSM_CREATE_NULL_IF_MAXSEGMENTS as i32);
            if segment.is_null() {
                return None;
            }
            let base = if grows { huge_pages::grow(segment, bytes) } else { Some(sys::dsm_segment_address(segment)) };
            let Some(base) = base else {
                sys::dsm_detach(segment);
                return None;
            };
            sys::dsm_pin_segment(segment);
            entry.set_segment(sys::dsm_segment_handle(segment));
            self.segments.push(segment);
            Some(base.cast())
        }
    }

    fn note(&mut self, number: usize, base: *mut u64) {
        self.bases.resize(self.bases.len().max(number + 1), null_mut());
        self.bases[number] = base;
    }

    pub fn map_slabs(&mut self, shared: Option<Shared>) -> Vec<*mut u64> {
        let Some(shared) = shared else { return self.bases.clone() };
        for (number, entry) in shared.slabs().entries().iter().enumerate() {
            if self.bases.get(number).is_some_and(|base| !base.is_null()) {
                continue;
            }
            if let Some(handle) = entry.segment() {
                let base = self.map_segment(handle);
                self.note(number, base);
            } else if let Some(block) = entry.hold_block() {
                self.blocks.push(number);
                // SAFETY: the block is in this area, and we hold it.
                self.note(number, unsafe { sys::dsa_get_address(shared.area(), block) }.cast());
            }
        }
        self.bases.clone()
    }

    fn map_segment(&mut self, handle: dsm_handle) -> *mut u64 {
        // SAFETY: this process has not mapped the segment yet.
        unsafe {
            let segment = sys::dsm_attach(handle);
            if segment.is_null() {
                let code = PgSqlErrorCode::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE;
                raise(code, "could not map dynamic shared memory segment", c"The segment no longer exists.");
            }
            self.segments.push(segment);
            let bytes = sys::dsm_segment_map_length(segment);
            let aligned = huge_pages::should_grow(bytes).then(|| huge_pages::map_aligned(segment, bytes)).flatten();
            aligned.unwrap_or_else(|| sys::dsm_segment_address(segment)).cast()
        }
    }

    /// # Safety
    /// Nothing may use the memory afterwards.
    pub unsafe fn release(&mut self, shared: Option<Shared>) {
        let Self { segments, blocks, .. } = std::mem::take(self);
        // SAFETY: the engine has let go of all of it.
        segments.into_iter().for_each(|segment| unsafe { sys::dsm_detach(segment) });
        if let Some(shared) = shared {
            // SAFETY: this participant holds these blocks, and the engine has let go of them.
            blocks
                .into_iter()
                .for_each(|number| unsafe { shared.slabs().entries()[number].release_block(shared.area()) });
        }
    }
}
