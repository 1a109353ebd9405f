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
/// A parallel scan reads in runs of up to 16 pages, so those of a few other participants may lie between two of ours.
const MAX_NEARBY: u32 = 64;

/// How the table's pages lie among the buffers. Those that were read in order are mostly close together.
#[derive(Clone, Copy, Default)]
struct Order {
    descends: bool,
    /// The last page that was not next to the one before was near it, so it pays to search that far.
    has_short_gaps: bool,
}

impl Order {
    /// The buffer of a block, given that of an earlier one.
    ///
    /// # Safety
    /// As for [`find_block`].
    unsafe fn find(&mut self, pinned: Buffer, block: BlockNumber, known: (BlockNumber, Buffer)) -> Option<Buffer> {
        let direction = if self.descends { -1 } else { 1 };
        let step = |from: Buffer, pages: u32| from.wrapping_add((pages as i32).wrapping_mul(direction));
        let before = step(known.1, block.wrapping_sub(known.0).wrapping_sub(1));
        let nearby = (2..=MAX_NEARBY).take_while(|_| self.has_short_gaps).map(|pages| step(before, pages));
        let guesses = [step(before, 1), before.wrapping_sub(direction)].into_iter().chain(nearby);
        // SAFETY: the caller vouches for it.
        let found = unsafe { find_block(pinned, block, guesses) };
        let gap = found.map_or(u32::MAX, |found| found.abs_diff(before));
        if gap <= MAX_NEARBY {
            self.descends = found < Some(before);
        }
        if gap != 1 {
            self.has_short_gaps = gap <= MAX_NEARBY;
        }
        found
    }
}

#[derive(Default)]
pub struct Lookahead {
    /// The next two blocks, each with the shared buffer that had it.
    coming: [Option<(BlockNumber, Buffer)>; 2],
    order: Order,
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
        let mut find = |wanted: BlockNumber, known: (BlockNumber, Buffer)| {
            // SAFETY: the caller vouches for it.
            Some((wanted, (buffer > 0).then(|| unsafe { self.order.find(buffer, wanted, known) })??))
        };
        let first = foreseen.or_else(|| find(blocks[0], (block, buffer)));
        let coming = [first, first.and_then(|first| find(blocks[1], first))];
        let [first, second] = coming.map(|coming| coming.map(|(_, buffer)| buffer));
        // SAFETY: the buffers exist, and their pages are only prefetched.
        let address = |buffer: Buffer| unsafe { page_of(buffer) }.addr();
        let is_dense = tuples >= MIN_TUPLES;
        if let Some(start) = second.filter(|_| is_dense).map(address) {
            [0, PAGE_BYTES / 2, PAGE_BYTES - 1].into_iter().for_each(|offset| prefetch((start + offset) as *const u8));
        }
        // A temporary table's pages, and those that are yet to be read, mostly follow one another.
        let next = first.map_or(address(buffer) + PAGE_BYTES, address);
        let lines_left = if is_dense { PAGE_LINES } else { 1 };
        let lines_per_pass = lines_left.div_ceil(self.passes.max(1));
        *self = Self { coming, order: self.order, next, lines_left, lines_per_pass, passes: 0 };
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
