//! Turning a heap scan to a page whose buffer is already known, which 17 and later allow.
//!
//! The heap's own scan finds each buffer through the mapping table, at the price of three cache misses. This claims the
//! next block as the heap would, pins its buffer directly, and unless all of the page is visible has the heap prune it
//! and list its visible tuples.
//! It leaves the scan as the heap's own turn would, so the heap can take over at any page. It cannot give the scan back,
//! since its read stream claims blocks ahead.

use std::mem::offset_of;

use pgrx::pg_sys::{self, BlockNumber, Buffer, HeapScanDescData, InvalidBlockNumber, Relation};

use crate::pg::buffers::page_of;
use crate::pg::error::{Guard, check_interrupts};
use crate::pg::globals;
use crate::pg::unguarded::unguarded;

unguarded! {
    fn heap_prepare_pagescan(scan: pg_sys::TableScanDesc);
    fn IOContextForStrategy(strategy: pg_sys::BufferAccessStrategy) -> pg_sys::IOContext::Type;
    fn LockBuffer(buffer: Buffer, mode: i32);
    fn ReadBufferExtended(table: Relation, fork: pg_sys::ForkNumber::Type, block: BlockNumber, mode: pg_sys::ReadBufferMode::Type, strategy: pg_sys::BufferAccessStrategy) -> Buffer;
    fn ReadRecentBuffer(file: pg_sys::RelFileLocator, fork: pg_sys::ForkNumber::Type, block: BlockNumber, buffer: Buffer) -> bool;
    fn ReleaseBuffer(buffer: Buffer);
    fn table_block_parallelscan_nextpage(table: Relation, own: pg_sys::ParallelBlockTableScanWorker, shared: pg_sys::ParallelBlockTableScanDesc) -> BlockNumber;
    fn table_block_parallelscan_startblock_init(table: Relation, own: pg_sys::ParallelBlockTableScanWorker, shared: pg_sys::ParallelBlockTableScanDesc);
}

#[cfg(feature = "pg17")]
unguarded! {
    fn pgstat_count_io_op(object: pg_sys::IOObject::Type, context: pg_sys::IOContext::Type, operation: pg_sys::IOOp::Type);
}

#[cfg(feature = "pg18")]
unguarded! {
    fn pgstat_count_io_op(object: pg_sys::IOObject::Type, context: pg_sys::IOContext::Type, operation: pg_sys::IOOp::Type, count: u32, bytes: u64);
}

unsafe extern "C-unwind" {
    fn ss_report_location(table: Relation, block: BlockNumber);
}

const MAIN: pg_sys::ForkNumber::Type = pg_sys::ForkNumber::MAIN_FORKNUM;

/// Unless the current page has tuples left, goes on to just before the next visible one. `hint` may be its page's buffer.
/// `on_pinned` is called before each page is read.
/// False if the heap is to turn the pages from here on: at the scan's end, after one that had to be read in, and if
/// it has claimed a block ahead.
///
/// # Safety
/// The scan must go forward over a whole table, a page at a time.
pub unsafe fn turn(
    guard: Guard,
    scan: *mut HeapScanDescData,
    hint: Option<Buffer>,
    mut on_pinned: impl FnMut(),
) -> bool {
    // SAFETY: the caller vouches for it. The scan always owns the pin of its buffer, so an error loses nothing.
    unsafe {
        if (*scan).rs_inited && (*scan).rs_prefetch_block != (*scan).rs_cblock {
            return false;
        }
        let [_, reads] = globals::page_visits();
        while !(*scan).rs_inited || (*scan).rs_cindex.wrapping_add(1) == (*scan).rs_ntuples {
            let block = claim_block(guard, scan);
            if block == InvalidBlockNumber {
                return false;
            }
            let previous = std::mem::take(&mut (*scan).rs_cbuf);
            if previous != 0 {
                ReleaseBuffer(guard, previous);
            }
            check_interrupts();
            let (table, mode) = ((*scan).rs_base.rs_rd, pg_sys::ReadBufferMode::RBM_NORMAL);
            (*scan).rs_cbuf = hint
                .filter(|&buffer| pin_if_hot(guard, scan, block, buffer))
                .unwrap_or_else(|| ReadBufferExtended(guard, table, MAIN, block, mode, (*scan).rs_strategy));
            ((*scan).rs_cblock, (*scan).rs_prefetch_block, (*scan).rs_inited) = (block, block, true);
            (*scan).rs_ctup.t_self.ip_blkid = pg_sys::BlockIdData { bi_hi: (block >> 16) as u16, bi_lo: block as u16 };
            on_pinned();
            if !list_whole_page(guard, scan) {
                heap_prepare_pagescan(guard, scan.cast());
            }
            (*scan).rs_cindex = !0;
            if globals::page_visits()[1] != reads {
                return false;
            }
        }
        true
    }
}

/// The two blocks that the pager will probably claim next. Past its chunk, they are those that nobody has claimed yet.
///
/// # Safety
/// The pager must have turned the scan to its page.
pub unsafe fn coming_blocks(scan: *mut HeapScanDescData) -> [BlockNumber; 2] {
    // SAFETY: a parallel scan has both states. The shared count is a guess in any case.
    unsafe {
        let shared: pg_sys::ParallelBlockTableScanDesc = (*scan).rs_base.rs_parallel.cast();
        let left = if shared.is_null() { u32::MAX } else { (*(*scan).rs_parallelworkerdata).phsw_chunk_remaining };
        [1, 2].map(|pages: u32| match pages.checked_sub(left) {
            None | Some(0) => (*scan).rs_cblock.wrapping_add(pages),
            Some(beyond) => {
                let claimed = (&raw const (*shared).phs_nallocated.value).read_volatile() + u64::from(beyond - 1);
                ((claimed + u64::from((*shared).phs_startblock)) % u64::from((*shared).phs_nblocks)) as BlockNumber
            }
        })
    }
}

/// Lists every line as visible, as the heap would with a longer loop, if the page is all-visible and has no gaps.
///
/// # Safety
/// The scan must have pinned its page.
unsafe fn list_whole_page(guard: Guard, scan: *mut HeapScanDescData) -> bool {
    // SAFETY: what the result rests on is read under the page's lock.
    unsafe {
        let (buffer, snapshot) = ((*scan).rs_cbuf, (*scan).rs_base.rs_snapshot);
        let header = page_of(buffer).cast::<pg_sys::PageHeaderData>();
        let is_all_visible =
            || u32::from((&raw const (*header).pd_flags).read_volatile()) & pg_sys::PD_ALL_VISIBLE != 0;
        if !is_all_visible()
            || (*snapshot).takenDuringRecovery
            || pg_sys::XactIsoLevel >= pg_sys::XACT_SERIALIZABLE as i32
        {
            return false;
        }
        LockBuffer(guard, buffer, pg_sys::BUFFER_LOCK_SHARE as i32);
        let bytes = usize::from((*header).pd_lower).saturating_sub(offset_of!(pg_sys::PageHeaderData, pd_linp));
        let count = bytes / size_of::<pg_sys::ItemIdData>();
        let is_whole = is_all_visible() && count <= (*scan).rs_vistuples.len() && {
            let lines = std::slice::from_raw_parts((&raw const (*header).pd_linp).cast::<u32>(), count);
            let in_any_and_all = lines.iter().fold([0, !0], |[any, all], line| [any | line, all & line]);
            in_any_and_all
                .iter()
                .all(|bits| (*std::ptr::from_ref(bits).cast::<pg_sys::ItemIdData>()).lp_flags() == pg_sys::LP_NORMAL)
        };
        LockBuffer(guard, buffer, pg_sys::BUFFER_LOCK_UNLOCK as i32);
        if is_whole {
            (&mut (*scan).rs_vistuples)[..count]
                .iter_mut()
                .enumerate()
                .for_each(|(index, line)| *line = index as u16 + 1);
            (*scan).rs_ntuples = count as _;
        }
        is_whole
    }
}

/// At the end it gives no block, and the heap then finds the same.
///
/// # Safety
/// As for [`turn`].
unsafe fn claim_block(guard: Guard, scan: *mut HeapScanDescData) -> BlockNumber {
    // SAFETY: this follows `heap_scan_stream_read_next_parallel` and its serial twin.
    unsafe {
        let (table, own, shared) = ((*scan).rs_base.rs_rd, (*scan).rs_parallelworkerdata, (*scan).rs_base.rs_parallel);
        if !shared.is_null() {
            if !(*scan).rs_inited {
                table_block_parallelscan_startblock_init(guard, table, own, shared.cast());
            }
            return table_block_parallelscan_nextpage(guard, table, own, shared.cast());
        }
        if !(*scan).rs_inited {
            return if (*scan).rs_nblocks == 0 { InvalidBlockNumber } else { (*scan).rs_startblock };
        }
        let block = Some((*scan).rs_cblock + 1).filter(|&next| next < (*scan).rs_nblocks).unwrap_or(0);
        if (*scan).rs_base.rs_flags & pg_sys::ScanOptions::SO_ALLOW_SYNC != 0 {
            ss_report_location(table, block);
        }
        if block == (*scan).rs_startblock { InvalidBlockNumber } else { block }
    }
}

/// `ReadRecentBuffer` does not raise a usage count, so it is only for a buffer whose count a read would leave as it is.
///
/// # Safety
/// The buffer must be a shared one, and the scan's table use those.
unsafe fn pin_if_hot(guard: Guard, scan: *mut HeapScanDescData, block: BlockNumber, buffer: Buffer) -> bool {
    // SAFETY: the caller vouches for it, and the tag is checked under the buffer's lock. The counts are those of a read.
    unsafe {
        let (table, strategy) = ((*scan).rs_base.rs_rd, (*scan).rs_strategy);
        let state =
            (&raw const (*pg_sys::BufferDescriptors.add(buffer as usize - 1)).bufferdesc.state.value).read_volatile();
        let usage = (state & pg_sys::BUF_USAGECOUNT_MASK) >> pg_sys::BUF_USAGECOUNT_SHIFT;
        let is_hot = usage >= if strategy.is_null() { pg_sys::BM_MAX_USAGE_COUNT } else { 1 };
        if !is_hot || !ReadRecentBuffer(guard, (*table).rd_locator, MAIN, block, buffer) {
            return false;
        }
        if let Some(status) = (*table).pgstat_info.as_mut() {
            status.counts.blocks_fetched += 1;
            status.counts.blocks_hit += 1;
        }
        let (object, context) = (pg_sys::IOObject::IOOBJECT_RELATION, IOContextForStrategy(guard, strategy));
        #[cfg(feature = "pg17")]
        pgstat_count_io_op(guard, object, context, pg_sys::IOOp::IOOP_HIT);
        #[cfg(feature = "pg18")]
        pgstat_count_io_op(guard, object, context, pg_sys::IOOp::IOOP_HIT, 1, 0);
        true
    }
}
