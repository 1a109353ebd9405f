//! Prefetching the next page while the current one is decoded.
//!
//! A processor has room for about twenty misses, and drops or waits out the rest of a burst. So the page is asked for in
//! even parts, one before each pass over the tuples. That makes a scan about an eighth faster than one burst does.
//! It also drops those that wait for an address to be translated, so the page after that is touched in three places first.

use pgrx::pg_sys::{self, BlockNumber, Buffer};
use winnow_engine::rows::prefetch;

use crate::pg::buffers::{find_block, page_of};

const CACHE_LINE: usize = 64;
const PAGE_BYTES: usize = pg_sys::BLCKSZ as usize;
const PAGE_LINES: usize = PAGE_BYTES / CACHE_LINE;
/// With this many tuples on a page, enough of it is read to be worth fetching whole.
const MIN_TUPLES: usize = 24;

#[derive(Default)]
pub struct Lookahead {
    /// The next two blocks, each with the shared buffer that had it.
    coming: [Option<(BlockNumber, Buffer)>; 2],
    /// To the last buffer that was found, from that of the block before it.
    stride: i32,
    next: usize,
    lines_left: usize,
    lines_per_pass: usize,
    passes: usize,
}

impl Lookahead {
    /// For a scan that has just gone on to a block in a buffer, and expects these blocks next.
    ///
    /// # Safety
    /// The buffer must be pinned.
    pub unsafe fn follow(&mut self, (block, buffer): (BlockNumber, Buffer), blocks: [BlockNumber; 2], tuples: usize) {
        let foreseen = self.coming[1].filter(|coming| coming.0 == blocks[0]);
        let mut find = |wanted: BlockNumber, (known, place): (BlockNumber, Buffer)| {
            let skipped = wanted.wrapping_sub(known).wrapping_sub(1) as i32;
            let before = place.wrapping_add(skipped.wrapping_mul(self.stride.signum()));
            // SAFETY: the caller vouches for it.
            let found = (buffer > 0).then(|| unsafe { find_block(buffer, wanted, before, self.stride) })??;
            self.stride = found.wrapping_sub(before);
            Some((wanted, found))
        };
        let first = foreseen.or_else(|| find(blocks[0], (block, buffer)));
        let coming = [first, first.and_then(|first| find(blocks[1], first))];
        let [first, second] = coming.map(|coming| coming.map(|(_, buffer)| buffer));
        // SAFETY: the buffers exist, and their pages are only prefetched.
        let address = |buffer: Buffer| unsafe { page_of(buffer) }.addr();
        if let Some(start) = second.map(address) {
            [0, PAGE_BYTES / 2, PAGE_BYTES - 1].into_iter().for_each(|offset| prefetch((start + offset) as *const u8));
        }
        // A temporary table's pages, and those that are yet to be read, mostly follow one another.
        let next = first.map_or(address(buffer) + PAGE_BYTES, address);
        let lines_left = if tuples >= MIN_TUPLES { PAGE_LINES } else { 1 };
        let lines_per_pass = lines_left.div_ceil(self.passes.max(1));
        *self = Self { coming, stride: self.stride, next, lines_left, lines_per_pass, passes: 0 };
    }

    pub fn buffer(&self) -> Option<Buffer> {
        self.coming[0].map(|(_, buffer)| buffer)
    }

    #[inline]
    pub fn pass(&mut self) {
        let count = self.lines_per_pass.min(self.lines_left);
        (0..count).for_each(|line| prefetch((self.next + line * CACHE_LINE) as *const u8));
        (self.next, self.lines_left) = (self.next + count * CACHE_LINE, self.lines_left - count);
        self.passes += 1;
    }
}
