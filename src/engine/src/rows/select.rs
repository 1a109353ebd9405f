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

/// Makes `moved` the rows that move, and leaves the others.
#[inline]
pub fn split_off(rows: &mut Vec<u32>, moved: &mut Vec<u32>, moves: impl Fn(u32) -> bool) {
    moved.resize(rows.len(), 0);
    let (places, mut count) = (moved.as_mut_slice(), 0);
    select(rows, |row| {
        let moves = moves(row);
        places[count] = row;
        count += usize::from(moves);
        !moves
    });
    moved.truncate(count);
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

/// For each byte, the numbers of its bits that are set.
static SET_BITS: [[u8; 8]; 256] = {
    let (mut table, mut index) = ([[0; 8]; 256], 0usize);
    while index < 256 * 8 {
        let (byte, bit) = (index / 8, index % 8);
        table[byte][(byte & ((1 << bit) - 1)).count_ones() as usize] = bit as u8;
        index += 1;
    }
    table
};

/// Makes `rows` the numbers of the flags that are set, eight flags at a time.
#[inline]
pub fn select_flagged(rows: &mut Vec<u32>, flags: impl ExactSizeIterator<Item = bool> + Clone) {
    match flags.clone().fold((true, false), |(all, any), flag| (all & flag, any | flag)) {
        (_, false) => return rows.clear(),
        (true, _) => return select_all(rows, flags.len()),
        _ => {}
    }
    let room = flags.len().next_multiple_of(8);
    rows.resize(room + room / 4, 0);
    let (numbers, spare) = rows.split_at_mut(room);
    let bytes: &mut [u8] = bytemuck::cast_slice_mut(spare);
    bytes[room - 8..].fill(0);
    bytes.iter_mut().zip(flags).for_each(|(byte, flag)| *byte = flag.into());
    let kept = number_flags(bytes.as_chunks().0, numbers);
    rows.truncate(kept);
}

#[inline(never)]
fn number_flags(flags: &[[u8; 8]], numbers: &mut [u32]) -> usize {
    let mut kept = 0;
    for (first, flags) in (0u32..).step_by(8).zip(flags) {
        let bits = u64::from_le_bytes(*flags).wrapping_mul(0x0102_0408_1020_4080) >> 56;
        numbers[kept..kept + 8].copy_from_slice(&SET_BITS[bits as usize].map(|bit| first + u32::from(bit)));
        kept += count_of_eight(flags);
    }
    kept
}

/// One product adds up eight flags.
#[inline]
fn count_of_eight(flags: &[u8; 8]) -> usize {
    (u64::from_ne_bytes(*flags).wrapping_mul(0x0101_0101_0101_0101) >> 56) as usize
}

#[inline]
pub fn count_flagged(flags: &[bool]) -> usize {
    let (words, rest) = bytemuck::cast_slice::<_, u8>(flags).as_chunks::<8>();
    words.iter().map(count_of_eight).sum::<usize>() + rest.iter().filter(|&&flag| flag == 1).count()
}

#[cfg(test)]
mod tests {
    use super::select_flagged;

    #[test]
    fn every_pattern_of_flags_gives_its_numbers() {
        let mut rows = vec![u32::MAX; 64];
        for (len, pattern) in (0..=18).flat_map(|len| (0..1u32 << len.min(11)).map(move |pattern| (len, pattern))) {
            let is_set = |row: &u32| pattern >> (row % 11) & 1 == 1;
            select_flagged(&mut rows, (0..len).map(|row| is_set(&row)));
            assert_eq!(rows, Vec::from_iter((0..len).filter(is_set)));
        }
    }
}
