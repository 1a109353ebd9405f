//! Spill compression. It pays because each new page of a temporary file costs the kernel time.
//!
//! Rows of one size are a matrix of words. Each column is stored with only the low
//! bytes that any of its words use, so links, counts and small integers all but vanish.

/// The widths of the columns share one word, at four bits each.
const MAX_COLUMNS: usize = 16;

fn width_of(widths: u64, column: usize) -> usize {
    (widths >> (4 * column) & 15) as usize
}

/// Where each column starts in a compressed row, and that row's size, in bytes.
#[inline(always)]
fn offsets(widths: u64, columns: usize) -> ([usize; MAX_COLUMNS], usize) {
    let (mut starts, mut size) = ([0; MAX_COLUMNS], 0);
    for (column, start) in starts[..columns].iter_mut().enumerate() {
        (*start, size) = (size, size + width_of(widths, column));
    }
    (starts, size)
}

/// Calls an inlined function with a constant for the usual counts of columns, so that its loops over them unroll.
macro_rules! unrolled {
    ($function:ident($columns:expr, $($argument:expr),*)) => {
        match $columns {
            1 => $function(1, $($argument),*),
            2 => $function(2, $($argument),*),
            3 => $function(3, $($argument),*),
            4 => $function(4, $($argument),*),
            5 => $function(5, $($argument),*),
            6 => $function(6, $($argument),*),
            7 => $function(7, $($argument),*),
            8 => $function(8, $($argument),*),
            columns => $function(columns, $($argument),*),
        }
    };
}

/// Appends the compressed form to `out`, or returns false if that would save little.
pub fn compress(words: &[u64], rows: usize, out: &mut Vec<u64>) -> bool {
    let columns = words.len() / rows;
    if columns > MAX_COLUMNS || columns * rows != words.len() {
        return false;
    }
    // Random keys, such as uuids, are given up on at once.
    words.iter().take(4 * columns).filter(|&&word| word >> 56 == 0).count() >= 2
        && unrolled!(compress_rows(columns, words, out))
}

#[inline(always)]
fn compress_rows(columns: usize, words: &[u64], out: &mut Vec<u64>) -> bool {
    let mut used = [0u64; MAX_COLUMNS];
    for row in words.chunks_exact(columns) {
        used[..columns].iter_mut().zip(row).for_each(|(used, word)| *used |= word);
    }
    let width = |used: &u64| u64::from((64 - used.leading_zeros()).div_ceil(8));
    let widths = used[..columns].iter().rev().fold(0, |widths, used| widths << 4 | width(used));
    let (starts, size) = offsets(widths, columns);
    // A last word lets every value be moved as a whole word.
    let (start, len) = (out.len() + 1, (words.len() / columns * size).div_ceil(8) + 1);
    if len + 1 >= words.len() / 8 * 7 {
        return false;
    }
    out.push(widths);
    out.resize(start + len, 0);
    let target: &mut [u8] = bytemuck::cast_slice_mut(&mut out[start..]);
    for (index, row) in words.chunks_exact(columns).enumerate() {
        let target = &mut target[index * size..][..size + 8];
        row.iter().zip(starts).for_each(|(word, at)| target[at..][..8].copy_from_slice(&word.to_le_bytes()));
    }
    true
}

pub fn decompress(compressed: &[u64], rows: usize, words: &mut [u64]) {
    unrolled!(decompress_rows(words.len() / rows, compressed, words))
}

#[inline(always)]
fn decompress_rows(columns: usize, compressed: &[u64], words: &mut [u64]) {
    let (widths, source): (u64, &[u8]) = (compressed[0], bytemuck::cast_slice(&compressed[1..]));
    let (starts, size) = offsets(widths, columns);
    let masks: [u64; MAX_COLUMNS] =
        std::array::from_fn(|column| u64::MAX.checked_shr(64 - 8 * width_of(widths, column) as u32).unwrap_or(0));
    for (index, row) in words.chunks_exact_mut(columns).enumerate() {
        let source = &source[index * size..][..size + 8];
        for (column, word) in row.iter_mut().enumerate() {
            *word = u64::from_le_bytes(source[starts[column]..][..8].try_into().expect("eight bytes")) & masks[column];
        }
    }
}
