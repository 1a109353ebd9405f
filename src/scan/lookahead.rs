//! Prefetching the next page while the current one is decoded.
//!
//! A processor has room for about twenty misses, and drops or waits out the rest of a burst. So the page is asked for in
//! even parts, one before each pass over the tuples. That makes a scan about an eighth faster than one burst does.
//! It also drops those that wait for an address to be translated, so the page after that is touched in three places first.

use pgrx::pg_sys::{self, Buffer};
use winnow_engine::rows::prefetch;

use crate::pg::buffers::{find_ahead, page_of};

const CACHE_LINE: usize = 64;
const PAGE_BYTES: usize = pg_sys::BLCKSZ as usize;
const PAGE_LINES: usize = PAGE_BYTES / CACHE_LINE;
/// With this many tuples on a page, enough of it is read to be worth fetching whole.
const MIN_TUPLES: usize = 24;

#[derive(Default)]
pub struct Lookahead {
    /// The shared buffers that had the next two pages.
    buffers: [Option<Buffer>; 2],
    /// From the buffer before to the last that was found.
    stride: i32,
    next: usize,
    lines_left: usize,
    lines_per_pass: usize,
    passes: usize,
}

impl Lookahead {
    /// For a scan that has just gone on to this buffer.
    ///
    /// # Safety
    /// The buffer must be pinned.
    pub unsafe fn follow(&mut self, buffer: Buffer, tuples: usize) {
        let foreseen = self.buffers[1].filter(|_| self.buffers[0] == Some(buffer));
        let mut find = |pages: u32, before: Buffer| {
            // SAFETY: the caller vouches for it.
            let found = (buffer > 0).then(|| unsafe { find_ahead(buffer, pages, before, self.stride) })??;
            self.stride = found - before;
            Some(found)
        };
        let first = foreseen.or_else(|| find(1, buffer));
        let second = first.and_then(|first| find(2, first));
        // SAFETY: the buffers exist, and their pages are only prefetched.
        let address = |buffer: Buffer| unsafe { page_of(buffer) }.addr();
        if let Some(start) = second.map(address) {
            [0, PAGE_BYTES / 2, PAGE_BYTES - 1].into_iter().for_each(|offset| prefetch((start + offset) as *const u8));
        }
        // A temporary table's pages, and those that are yet to be read, mostly follow one another.
        let next = first.map_or(address(buffer) + PAGE_BYTES, address);
        let lines_left = if tuples >= MIN_TUPLES { PAGE_LINES } else { 1 };
        let lines_per_pass = lines_left.div_ceil(self.passes.max(1));
        *self = Self { buffers: [first, second], stride: self.stride, next, lines_left, lines_per_pass, passes: 0 };
    }

    pub fn buffer(&self) -> Option<Buffer> {
        self.buffers[0]
    }

    #[inline]
    pub fn pass(&mut self) {
        let count = self.lines_per_pass.min(self.lines_left);
        (0..count).for_each(|line| prefetch((self.next + line * CACHE_LINE) as *const u8));
        (self.next, self.lines_left) = (self.next + count * CACHE_LINE, self.lines_left - count);
        self.passes += 1;
    }
}
