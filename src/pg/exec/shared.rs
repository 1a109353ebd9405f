//! The node's part of the parallel query's shared memory.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use pgrx::pg_sys::{self, ConditionVariable, Datum, SharedFileSet, dsa_area, dsm_segment};
use winnow_engine::{Board, Plan};

use super::slabs::Slabs;
use crate::pg::error::entry;
use crate::pg::node::Pg;
use crate::pg::sys;

/// The engine's board follows this.
#[repr(C, align(8))]
struct Header {
    files: SharedFileSet,
    wakeup: ConditionVariable,
    segment: pg_sys::dsm_handle,
    /// The leader's, so that all participants compile the same plan.
    budget_bytes: usize,
    bloom_filter: bool,
    seats: usize,
    /// Processes that are attached. The last to go frees the slabs.
    users: AtomicU32,
    slabs: Slabs,
}

/// Valid until the Gather above us unmaps its segment and its DSA area, which is after our Shutdown.
#[derive(Clone, Copy)]
pub struct Shared(*mut Header, Pg<dsa_area>);

impl Shared {
    pub fn size(plan: &Plan, seats: usize) -> usize {
        size_of::<Header>() + 8 * Board::words(plan, seats)
    }

    /// # Safety
    /// `memory` must be `Shared::size` bytes of the segment.
    pub unsafe fn create(
        memory: *mut u8,
        segment: Pg<dsm_segment>,
        area: Pg<dsa_area>,
        plan: &Plan,
        seats: usize,
        limits: (usize, bool),
    ) -> Self {
        let header = memory.cast::<Header>();
        // SAFETY: no worker has started yet.
        unsafe {
            memory.write_bytes(0, Self::size(plan, seats));
            ((*header).budget_bytes, (*header).bloom_filter) = limits;
            ((*header).seats, (*header).segment) = (seats, sys::dsm_segment_handle(segment.raw()));
            sys::ConditionVariableInit(&raw mut (*header).wakeup);
            sys::SharedFileSetInit(&raw mut (*header).files, segment.raw());
        }
        Self(header, area).enrol(segment.raw())
    }

    /// # Safety
    /// `memory` must be what the leader gave to `create`.
    pub unsafe fn attach(memory: *mut u8, area: Pg<dsa_area>) -> Self {
        let header = memory.cast::<Header>();
        // SAFETY: the worker has mapped the segment that `memory` is in.
        unsafe {
            let segment = sys::dsm_find_mapping((*header).segment);
            sys::SharedFileSetAttach(&raw mut (*header).files, segment);
            Self(header, area).enrol(segment)
        }
    }

    fn enrol(self, segment: *mut dsm_segment) -> Self {
        unsafe extern "C-unwind" fn detach(_: *mut dsm_segment, header: Datum) {
            let header = header.cast_mut_ptr::<Header>();
            // SAFETY: the callback runs while the segment is still mapped, after an error too.
            let (users, slabs) = unsafe { (&(*header).users, &(*header).slabs) };
            if users.fetch_sub(1, SeqCst) == 1 {
                entry(|| slabs.retire_segments());
            }
        }
        // SAFETY: see the type.
        unsafe {
            sys::on_dsm_detach(segment, Some(detach), self.0.into());
            (*self.0).users.fetch_add(1, SeqCst);
        }
        self
    }

    pub fn area(self) -> Pg<dsa_area> {
        self.1
    }

    pub fn slabs(&self) -> &Slabs {
        // SAFETY: see the type. No reference is made to the fields that PostgreSQL changes.
        unsafe { &(*self.0).slabs }
    }

    /// The budget, and whether to use Bloom filters.
    pub fn limits(self) -> (usize, bool) {
        // SAFETY: these do not change after `create`.
        unsafe { ((*self.0).budget_bytes, (*self.0).bloom_filter) }
    }

    pub fn seats(self) -> usize {
        // SAFETY: as above.
        unsafe { (*self.0).seats }
    }

    /// The plan must have been compiled with `limits`.
    pub fn board(self, plan: &Plan) -> Board {
        // SAFETY: `create` zeroed a board of this size here.
        unsafe { Board::at(self.0.add(1).cast(), plan, self.seats()) }
    }

    pub fn files(self) -> *mut pg_sys::FileSet {
        // SAFETY: see the type.
        unsafe { &raw mut (*self.0).files.fs }
    }

    pub fn wakeup(self) -> *mut ConditionVariable {
        // SAFETY: see the type.
        unsafe { &raw mut (*self.0).wakeup }
    }

    /// Prepares for another scan.
    ///
    /// # Safety
    /// No participant may be running, or have a file open.
    pub unsafe fn reset(self, plan: &Plan) {
        self.slabs().clear(self.area());
        // SAFETY: the caller vouches for it.
        unsafe {
            sys::SharedFileSetDeleteAll(&raw mut (*self.0).files);
            self.0.add(1).cast::<u64>().write_bytes(0, Board::words(plan, self.seats()));
        }
    }
}
