//! Selection vectors: the numbers of the rows of a batch that a step applies to.

/// Keeps the entries that pass, in order, with no branch on the outcome.
#[inline]
pub fn select<T: Copy>(entries: &mut Vec<T>, mut passes: impl FnMut(T) -> bool) {
    let slice = entries.as_mut_slice();
    let mut kept = 0;
    for index in 0..slice.len() {
        let entry = slice[index];
        // SAFETY: `kept` is at most `index`.
        *unsafe { slice.get_unchecked_mut(kept) } = entry;
        kept += usize::from(passes(entry));
    }
    entries.truncate(kept);
}

/// The rows as a range, if they follow one another.
#[inline]
pub fn as_run(rows: &[u32]) -> Option<std::ops::Range<usize>> {
    let (first, last) = (*rows.first()?, *rows.last()?);
    let strays = || rows.windows(2).fold(0, |strays, pair| strays | (pair[0].wrapping_add(1) ^ pair[1]));
    (last.wrapping_sub(first) as usize + 1 == rows.len() && strays() == 0).then_some(first as usize..last as usize + 1)
}

pub fn select_all(rows: &mut Vec<u32>, len: usize) {
    rows.clear();
    rows.extend(0..len as u32);
}

/// Makes `rows` the numbers of the flags that are set.
#[inline]
pub fn select_flagged(rows: &mut Vec<u32>, flags: impl ExactSizeIterator<Item = bool> + Clone) {
    // This takes vector instructions, and the loop below does not.
    match flags.clone().fold((true, false), |(all, any), flag| (all & flag, any | flag)) {
        (_, false) => return rows.clear(),
        (true, _) => return select_all(rows, flags.len()),
        _ => {}
    }
    rows.resize(flags.len(), 0);
    let (slice, mut kept) = (rows.as_mut_slice(), 0);
    for (row, flag) in (0..slice.len() as u32).zip(flags) {
        // SAFETY: `kept` is at most `row`.
        *unsafe { slice.get_unchecked_mut(kept) } = row;
        kept += usize::from(flag);
    }
    rows.truncate(kept);
}

/// One product adds up eight flags.
#[inline]
pub fn count_flagged(flags: &[bool]) -> usize {
    let (words, rest) = bytemuck::cast_slice::<_, u8>(flags).as_chunks::<8>();
    let count = |word: &[u8; 8]| (u64::from_ne_bytes(*word).wrapping_mul(0x0101_0101_0101_0101) >> 56) as usize;
    words.iter().map(count).sum::<usize>() + rest.iter().filter(|&&flag| flag == 1).count()
}
