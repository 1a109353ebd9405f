//! The engine's large allocations: a memory context for a lone participant, and DSM segments for a team.
//!
//! Segments are made one by one at their exact size. A DSA area would round them up, by as
//! much again, and could not fail softly when `/dev/shm` is full.

use std::ptr::null_mut;
use std::sync::atomic::Ordering::SeqCst;

use pgrx::PgSqlErrorCode;
use pgrx::pg_sys::{self, MemoryContext, dsm_segment};
use winnow_engine::host::Slab;

use super::pages;
use super::shared::Shared;
use crate::pg::error::raise;
use crate::pg::sys;

pub struct Memory {
    context: MemoryContext,
    /// By slab number.
    bases: Vec<*mut u64>,
    segments: Vec<*mut dsm_segment>,
}

impl Memory {
    /// Its context is a child of the current one.
    pub fn new() -> Self {
        let (first, most) = (pg_sys::ALLOCSET_SMALL_INITSIZE as usize, pg_sys::ALLOCSET_SMALL_MAXSIZE as usize);
        // SAFETY: the name is static.
        let context = unsafe {
            sys::AllocSetContextCreateInternal(pg_sys::CurrentMemoryContext, c"pg_winnow".as_ptr(), 0, first, most)
        };
        Self { context, bases: Vec::new(), segments: Vec::new() }
    }

    pub fn allocate_private(&mut self, words: usize) -> *mut u64 {
        // SAFETY: the context lives as long as the node.
        let base = unsafe { sys::MemoryContextAllocHuge(self.context, words * 8) };
        pages::prefer_huge(base as usize, words * 8);
        base.cast()
    }

    pub fn allocate_slab(&mut self, shared: Option<Shared>, words: usize) -> Option<Slab> {
        let Some(shared) = shared else {
            let slab = Slab { number: u16::try_from(self.bases.len()).ok()?, base: self.allocate_private(words) };
            self.bases.push(slab.base);
            return Some(slab);
        };
        let pending = shared.pending_bytes().fetch_add(words * 8, SeqCst) + words * 8;
        let slab = pages::has_shared_memory_for(pending).then(|| self.create_segment(shared, words)).flatten();
        shared.pending_bytes().fetch_sub(words * 8, SeqCst);
        slab
    }

    fn create_segment(&mut self, shared: Shared, words: usize) -> Option<Slab> {
        let ((number, handle), bytes) = (shared.reserve_slab()?, words * 8);
        let grows = pages::should_grow(bytes);
        // SAFETY: the pin lets the segment outlive this process. The last user of `shared` removes it.
        unsafe {
            let segment = sys::dsm_create(if grows { 1 } else { bytes }, pg_sys::DSM_CREATE_NULL_IF_MAXSEGMENTS as i32);
            if segment.is_null() {
                return None;
            }
            let base = if grows { pages::grow(segment, bytes) } else { Some(sys::dsm_segment_address(segment)) };
            let Some(base) = base else {
                sys::dsm_detach(segment);
                return None;
            };
            sys::dsm_pin_segment(segment);
            handle.store(sys::dsm_segment_handle(segment), SeqCst);
            self.note(number.into(), segment, base.cast());
            Some(Slab { number, base: base.cast() })
        }
    }

    fn note(&mut self, number: usize, segment: *mut dsm_segment, base: *mut u64) {
        self.segments.push(segment);
        self.bases.resize(self.bases.len().max(number + 1), null_mut());
        self.bases[number] = base;
    }

    pub fn map_slabs(&mut self, shared: Option<Shared>) -> Vec<*mut u64> {
        for (number, handle) in shared.iter().flat_map(Shared::slab_handles).enumerate() {
            if handle != 0 && self.bases.get(number).is_none_or(|base| base.is_null()) {
                // SAFETY: this process has not mapped the segment yet.
                let segment = unsafe { sys::dsm_attach(handle) };
                if segment.is_null() {
                    let code = PgSqlErrorCode::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE;
                    raise(code, "could not map dynamic shared memory segment", c"The segment no longer exists.");
                }
                // SAFETY: the segment is attached.
                let base = unsafe {
                    let bytes = sys::dsm_segment_map_length(segment);
                    let aligned = pages::should_grow(bytes).then(|| pages::map_aligned(segment, bytes)).flatten();
                    aligned.unwrap_or_else(|| sys::dsm_segment_address(segment))
                };
                self.note(number, segment, base.cast());
            }
        }
        self.bases.clone()
    }

    pub fn release(&mut self) {
        self.bases.clear();
        // SAFETY: the engine has let go of all of it.
        unsafe {
            self.segments.drain(..).for_each(|segment| sys::dsm_detach(segment));
            sys::MemoryContextReset(self.context);
        }
    }
}
