//! Where a table's pages are among the buffers.

use std::ops::RangeInclusive;

use pgrx::pg_sys::{self, BlockNumber, Buffer, BufferTag};

use super::error::guard;
use super::unguarded;

/// # Safety
/// The buffer must exist. Its contents can be read only while it is pinned.
pub unsafe fn page_of(buffer: Buffer) -> *const u8 {
    // SAFETY: the caller vouches for it. A temporary table's has a negative number.
    unsafe {
        if buffer < 0 {
            (*pg_sys::LocalBufferBlockPointers.add((-buffer - 1) as usize)).cast()
        } else {
            pg_sys::BufferBlocks.add((buffer - 1) as usize * pg_sys::BLCKSZ as usize).cast()
        }
    }
}

/// The shared buffer that just now has this block of the pinned buffer's table, if any. It is not pinned, so this is only a hint.
///
/// The guesses, which may be any numbers, are tried ahead of the mapping table.
///
/// # Safety
/// The buffer must be a pinned shared one.
pub unsafe fn find_block(
    buffer: Buffer,
    block: BlockNumber,
    mut guesses: impl Iterator<Item = Buffer>,
) -> Option<Buffer> {
    const TAG_WORDS: usize = size_of::<BufferTag>() / 4;
    // SAFETY: a pinned buffer keeps its tag. A guess's may be changing, which makes it a wrong guess at worst.
    unsafe {
        let tag_of = |buffer: Buffer| &raw const (*pg_sys::BufferDescriptors.add(buffer as usize - 1)).bufferdesc.tag;
        let words = |tag: *const BufferTag| tag.cast::<[u32; TAG_WORDS]>().read_volatile();
        let mut wanted = *tag_of(buffer);
        wanted.blockNum = block;
        let is_right =
            |guess: &Buffer| (1..=pg_sys::NBuffers).contains(guess) && words(tag_of(*guess)) == words(&wanted);
        guesses.find(is_right).or_else(|| {
            let index = guard(|guard| {
                let hash = unguarded::BufTableHashCode(guard, &mut wanted);
                let number = pg_sys::BUFFER_MAPPING_LWLOCK_OFFSET + hash % pg_sys::NUM_BUFFER_PARTITIONS;
                let lock = &raw mut (*pg_sys::MainLWLockArray.add(number as usize)).lock;
                unguarded::LWLockAcquire(guard, lock, pg_sys::LWLockMode::LW_SHARED);
                let index = unguarded::BufTableLookup(guard, &mut wanted, hash);
                unguarded::LWLockRelease(guard, lock);
                index
            });
            (index >= 0).then_some(index + 1)
        })
    }
}

/// Takes shared buffers out of this process's page table. They keep their contents, and come back at the next access.
pub fn unmap(buffers: RangeInclusive<Buffer>) {
    // SAFETY: on Linux this advice changes no byte of a shared mapping, and the buffers are in one.
    unsafe {
        assert!(*buffers.start() > 0 && *buffers.end() <= pg_sys::NBuffers);
        let page = libc::sysconf(libc::_SC_PAGESIZE) as usize;
        let start = page_of(*buffers.start()).map_addr(|start| start.next_multiple_of(page));
        let bytes = (page_of(*buffers.end()).addr() + pg_sys::BLCKSZ as usize).saturating_sub(start.addr());
        if cfg!(target_os = "linux") {
            libc::madvise(start.cast_mut().cast(), bytes / page * page, libc::MADV_DONTNEED);
        }
    }
}
