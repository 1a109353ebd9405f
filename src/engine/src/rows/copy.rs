//! Short copies and prefetches, for loops over rows.

/// Copies between `N` and `2 * N` items with two moves that may overlap.
#[inline(always)]
pub fn copy_ends<T: Copy, const N: usize>(to: &mut [T], from: &[T]) {
    let last = from.len() - N;
    to[..N].copy_from_slice(&from[..N]);
    to[last..last + N].copy_from_slice(&from[last..]);
}

/// `copy_from_slice` for values that are mostly short.
#[inline(always)]
pub fn copy_bytes(to: &mut [u8], from: &[u8]) {
    match from.len() {
        0 => {}
        len @ 1..4 => (to[0], to[len / 2], to[len - 1]) = (from[0], from[len / 2], from[len - 1]),
        4..8 => copy_ends::<_, 4>(to, from),
        8..16 => copy_ends::<_, 8>(to, from),
        16..=32 => copy_ends::<_, 16>(to, from),
        _ => to.copy_from_slice(from),
    }
}

/// Asks for a cache line. Any address will do: a prefetch never faults.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and the instruction reads nothing that the program can see.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: the instruction is only a hint.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{0}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}

/// Brings words into the cache, with their misses overlapping. A processor may drop most of a burst of prefetches,
/// but it must carry out a load.
///
/// # Safety
/// The words must be allocated, and nobody else may be writing them.
#[inline(always)]
pub unsafe fn touch(words: impl Iterator<Item = *mut u64>) {
    // SAFETY: the caller vouches for it.
    words.for_each(|word| _ = unsafe { word.cast::<std::mem::MaybeUninit<u64>>().read_volatile() });
}
