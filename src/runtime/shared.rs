//! A node's part of the parallel query's shared memory.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use pgrx::pg_sys::{self, ConditionVariable, Datum, EState, ParallelContext, SharedFileSet, dsa_area, dsm_segment};

use super::slabs::Slabs;
use crate::pg::error::entry;
use crate::pg::{Pg, settings, sys};

/// The settings that shape a node's shared state. Workers take the leader's, so that all agree on its layout.
#[derive(Clone, Copy, PartialEq)]
pub struct Limits {
    pub budget_bytes: usize,
    pub bloom_filter: bool,
}

impl Limits {
    pub fn current() -> Self {
        Self { budget_bytes: sys::get_hash_memory_limit(), bloom_filter: settings::ENABLE_BLOOM_FILTER.get() }
    }
}

/// The operator's own words follow this.
#[repr(C, align(8))]
struct Header {
    files: SharedFileSet,
    wakeup: ConditionVariable,
    segment: pg_sys::dsm_handle,
    limits: Limits,
    participants: usize,
    words: usize,
    /// Processes that are attached. The last to go frees the slabs.
    users: AtomicU32,
    slabs: Slabs,
}

#[derive(Clone, Copy)]
pub struct Shared<'e> {
    header: *mut Header,
    area: *mut dsa_area,
    /// Present in the leader.
    query: Option<Pg<'e, ParallelContext>>,
}

impl<'e> Shared<'e> {
    pub fn size(words: usize) -> usize {
        size_of::<Header>() + 8 * words
    }

    /// The most processes that can take part.
    pub fn participants_of(query: Pg<ParallelContext>) -> usize {
        query.nworkers() as usize + 1
    }

    /// # Safety
    /// `memory` must be [`Shared::size`] bytes of the query's segment, and the Gather be calling the node, so that
    /// `es_query_dsa` is set. No copy of the result may be used after the node's Shutdown, which comes before the
    /// Gather unmaps the segment.
    pub unsafe fn create(
        memory: *mut u8,
        query: Pg<'e, ParallelContext>,
        estate: Pg<EState>,
        words: usize,
        limits: Limits,
    ) -> Self {
        let header = memory.cast::<Header>();
        // SAFETY: no worker has started yet.
        unsafe {
            memory.write_bytes(0, Self::size(words));
            ((*header).limits, (*header).words) = (limits, words);
            ((*header).participants, (*header).segment) =
                (Self::participants_of(query), sys::dsm_segment_handle(query.seg()));
            sys::ConditionVariableInit(&raw mut (*header).wakeup);
            sys::SharedFileSetInit(&raw mut (*header).files, query.seg());
            Self { header, area: estate.es_query_dsa(), query: Some(query) }.enrol(query.seg())
        }
    }

    /// # Safety
    /// `memory` must be what the leader gave to [`Shared::create`], whose rule on copies holds here too.
    pub unsafe fn attach(memory: *mut u8, estate: Pg<EState>) -> Self {
        let header = memory.cast::<Header>();
        // SAFETY: the worker has mapped the segment that `memory` is in.
        unsafe {
            let segment = sys::dsm_find_mapping((*header).segment);
            sys::SharedFileSetAttach(&raw mut (*header).files, segment);
            Self { header, area: estate.es_query_dsa(), query: None }.enrol(segment)
        }
    }

    /// # Safety
    /// The header must be in this segment.
    unsafe fn enrol(self, segment: *mut dsm_segment) -> Self {
        /// # Safety
        /// Only the server may call it, when it detaches the segment.
        unsafe extern "C-unwind" fn detach(_: *mut dsm_segment, header: Datum) {
            let header = header.cast_mut_ptr::<Header>();
            // SAFETY: the callback runs while the segment is still mapped, after an error too.
            unsafe {
                if (*header).users.fetch_sub(1, SeqCst) == 1 {
                    entry(|| (*header).slabs.retire_segments());
                }
            }
        }
        // SAFETY: the caller vouches for it.
        unsafe {
            sys::on_dsm_detach(segment, Some(detach), self.header.into());
            (*self.header).users.fetch_add(1, SeqCst);
        }
        self
    }

    /// False in a leader that got no workers, which has nobody to share memory with.
    pub fn has_others(self) -> bool {
        self.query.is_none_or(|query| query.nworkers_launched() > 0)
    }

    pub fn limits(self) -> Limits {
        // SAFETY: this does not change after `create`.
        unsafe { (*self.header).limits }
    }

    pub fn participants(self) -> usize {
        // SAFETY: as above.
        unsafe { (*self.header).participants }
    }

    /// The operator's own words. They are zero at the start of each scan.
    pub fn words(self) -> *mut [u64] {
        // SAFETY: `create` put this many after the header.
        unsafe { std::ptr::slice_from_raw_parts_mut(self.header.add(1).cast(), (*self.header).words) }
    }

    pub(super) fn area(self) -> *mut dsa_area {
        self.area
    }

    pub(super) fn slabs(&self) -> &Slabs {
        // SAFETY: the segment is mapped. No reference is made to the fields that PostgreSQL changes.
        unsafe { &(*self.header).slabs }
    }

    pub(super) fn files(self) -> *mut pg_sys::FileSet {
        // SAFETY: the segment is mapped.
        unsafe { &raw mut (*self.header).files.fs }
    }

    pub(super) fn wakeup(self) -> *mut ConditionVariable {
        // SAFETY: as above.
        unsafe { &raw mut (*self.header).wakeup }
    }

    /// Prepares for another scan.
    ///
    /// # Safety
    /// No participant may be running, or have a file open.
    pub unsafe fn reset(self) {
        // SAFETY: the caller vouches for it.
        unsafe {
            self.slabs().clear(self.area);
            sys::SharedFileSetDeleteAll(&raw mut (*self.header).files);
            self.words().cast::<u64>().write_bytes(0, self.words().len());
        }
    }
}
