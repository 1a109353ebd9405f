//! The key of a string, which is compressed if the string is long.
//!
//! A table can hold 20 kB in 300 bytes, and a join must not store or spill more than the table does. The server's own
//! compressed forms of equal strings can differ. Ours cannot, so keys are still equal just if their strings are.

use super::datum::Arena;

/// The server compresses no value in a row that is shorter than this.
const MIN_COMPRESSED_BYTES: usize = 2000;
/// The first byte of a key that is not its own string. UTF-8 has no such byte.
const MARK: u8 = 0xFF;
const VERBATIM: u8 = 0;
const COMPRESSED: u8 = 1;

#[inline(always)]
pub fn key<'a>(string: &'a [u8], arena: &'a mut Arena) -> &'a [u8] {
    if string.len() < MIN_COMPRESSED_BYTES && string.first() != Some(&MARK) {
        string
    } else {
        marked_key(string, arena)
    }
}

#[cold]
fn marked_key<'a>(string: &[u8], arena: &'a mut Arena) -> &'a [u8] {
    let compressed = (string.len() >= MIN_COMPRESSED_BYTES).then(|| lz4_flex::block::compress_prepend_size(string));
    let (form, body) = compressed.as_deref().map_or((VERBATIM, string), |body| (COMPRESSED, body));
    let key = arena.allocate(2 + body.len());
    key[..2].copy_from_slice(&[MARK, form]);
    key[2..].copy_from_slice(body);
    key
}

pub fn from_key<'a>(key: &'a [u8], buffer: &'a mut Vec<u8>) -> &'a [u8] {
    match key {
        [MARK, COMPRESSED, body @ ..] => {
            *buffer = lz4_flex::block::decompress_size_prepended(body).expect("`key` compressed it");
            buffer
        }
        [MARK, _, string @ ..] | string => string,
    }
}

/// About the length of the key's string.
#[inline]
pub fn full_len(key: &[u8]) -> usize {
    match *key {
        [MARK, COMPRESSED, a, b, c, d, ..] => u32::from_le_bytes([a, b, c, d]) as usize,
        _ => key.len(),
    }
}
