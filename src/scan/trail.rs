//! Unmapping the pages that a parallel worker has read.
//!
//! A statement ends only once its workers have exited, and without huge pages the kernel then takes 25 ms for each
//! gigabyte that they have mapped, while the leader waits. If that is done during the scan, the other participants
//! take over some of the scan meanwhile.

use pgrx::pg_sys::Buffer;

use crate::pg::buffers::unmap;
use crate::pg::globals;

const PAGES_AT_ONCE: i32 = 256;
/// Between a worker's pages lie those of the other participants. Where there are more, the plan may need some of them.
const MAX_BUFFERS_PER_PAGE: i32 = 16;

/// The buffers that have been read since the last were unmapped.
#[derive(Default)]
pub struct Trail {
    least: Buffer,
    greatest: Buffer,
    pages: i32,
    /// The process's count of pages from disk, at the first of them.
    reads: i64,
}

impl Trail {
    /// For a scan that has just gone on to this buffer.
    pub fn follow(&mut self, buffer: Buffer) {
        if (1..PAGES_AT_ONCE).contains(&self.pages) {
            (self.least, self.greatest) = (self.least.min(buffer), self.greatest.max(buffer));
            return self.pages += 1;
        }
        // A table that is read from disk goes round the same few buffers.
        let [_, reads] = globals::page_visits();
        if self.greatest - self.least < MAX_BUFFERS_PER_PAGE * self.pages && reads == self.reads {
            unmap(self.least..=self.greatest);
        }
        *self = Self { least: buffer, greatest: buffer, pages: 1, reads };
    }
}
