//! LIKE, for a pattern of plain text and `%`.

use memchr::memmem::Finder;

use super::kernels::same;
use crate::pg::sys;

#[derive(Clone)]
pub struct Pattern {
    text: Vec<u8>,
    /// The text before the first `%`, and after the last, if there is one.
    prefix: Vec<u8>,
    suffix: Option<Vec<u8>>,
    between: Vec<Finder<'static>>,
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl Pattern {
    /// `None` if it has `_` or an escape, or if in the database's encoding bytes could match across characters.
    pub fn new(text: &[u8]) -> Option<Self> {
        let is_bytewise = sys::GetDatabaseEncoding() == pgrx::pg_sys::pg_enc::PG_UTF8 as i32
            || sys::pg_database_encoding_max_length() == 1;
        let is_plain = is_bytewise && !text.iter().any(|byte| b"_\\".contains(byte));
        let mut pieces = is_plain.then(|| text.split(|&byte| byte == b'%'))?;
        let (prefix, suffix) = (pieces.next()?.to_vec(), pieces.next_back().map(<[u8]>::to_vec));
        let between = pieces.filter(|piece| !piece.is_empty()).map(|piece| Finder::new(piece).into_owned()).collect();
        Some(Self { text: text.to_vec(), prefix, suffix, between })
    }

    #[inline]
    pub fn matches(&self, string: &[u8]) -> bool {
        let Some(suffix) = &self.suffix else { return same(string, &self.prefix) };
        let rest = string.split_at_checked(self.prefix.len()).filter(|(start, _)| same(start, &self.prefix));
        let parts = rest.and_then(|(_, rest)| rest.split_at_checked(rest.len().checked_sub(suffix.len())?));
        let middle = parts.filter(|(_, end)| same(end, suffix)).map(|(middle, _)| middle);
        middle.is_some_and(|middle| {
            let mut pieces = self.between.iter();
            pieces.try_fold(middle, |rest, piece| Some(&rest[piece.find(rest)? + piece.needle().len()..])).is_some()
        })
    }
}
