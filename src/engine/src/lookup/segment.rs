//! The rows that are in memory.
//!
//! They lie end to end in the order in which they came. The rows with one hash form a ring, and the directory leads
//! to the last of them, so that a row is appended and the first is found without a walk.

use super::hash_in;
use crate::rows::{Layout, Row, prefetch, select};
use crate::runtime::{MemoryAccount, Reservation};

const FIRST_SLOTS: usize = 64;
const FIRST_WORDS: usize = 256;
/// How far ahead slots and rows are prefetched.
pub const LOOKAHEAD: usize = 16;

#[derive(Default)]
pub struct Segment {
    words: Vec<u64>,
    /// One more than the offset of a ring's last row, or zero. A hash's home is given by its high bits.
    /// The bits above `offset_bits` are its low ones, so that most other rings are passed without reading a row.
    slots: Vec<u32>,
    offset_bits: u32,
    rings: usize,
    reservation: Reservation,
}

/// The offsets of the next row of a search, and of the last. A search for all rows has no last.
#[derive(Clone, Copy)]
pub struct Cursor(usize, Option<usize>);

fn header(hash: u32, link: usize) -> u64 {
    u64::from(hash) | (link as u64) << 32
}

impl Segment {
    pub fn words(&self) -> usize {
        self.words.len()
    }

    fn home(&self, hash: u32) -> usize {
        ((u64::from(hash) * self.slots.len() as u64) >> 32) as usize
    }

    fn tag(&self, hash: u32) -> u32 {
        (u64::from(hash) << self.offset_bits) as u32
    }

    /// The offset of the row that a slot leads to.
    fn last(&self, slot: u32) -> Option<usize> {
        (slot as usize & ((1 << self.offset_bits) - 1)).checked_sub(1)
    }

    fn link(&self, offset: usize) -> usize {
        (self.words[offset] >> 32) as usize
    }

    #[inline]
    pub fn prefetch(&self, hash: u32) {
        prefetch(self.slots.as_ptr().wrapping_add(self.home(hash)));
    }

    /// The slot of the hash's ring, or the free one where that would go.
    #[inline]
    fn slot_of(&self, hash: u32) -> usize {
        let mut index = self.home(hash);
        let is_other = |slot: u32| {
            self.last(slot)
                .is_some_and(|last| slot ^ self.tag(hash) != last as u32 + 1 || hash_in(self.words[last]) != hash)
        };
        while is_other(self.slots[index]) {
            index = (index + 1) & (self.slots.len() - 1);
        }
        index
    }

    /// The slots that it needs for one more ring. At most five in eight are taken.
    fn needed_slots(&self) -> usize {
        if 8 * self.rings < 5 * self.slots.len() { self.slots.len() } else { FIRST_SLOTS.max(2 * self.slots.len()) }
    }

    /// An empty segment takes a row of any size.
    #[inline]
    pub fn has_room(&self, body: usize, limit: usize) -> bool {
        self.words.is_empty() || self.words.len() + 1 + body + self.needed_slots() / 2 <= limit
    }

    /// `has_room` must hold, and the limit be that of the first row.
    #[inline]
    pub fn push(&mut self, account: &MemoryAccount, hash: u32, body: &[u64], limit: usize) {
        let offset = self.words.len();
        if offset + 1 + body.len() > self.words.capacity() || self.needed_slots() > self.slots.len() {
            self.grow(account, offset + 1 + body.len(), limit);
        }
        let (index, slot) = (self.slot_of(hash), self.tag(hash) | (offset as u32 + 1));
        let before = std::mem::replace(&mut self.slots[index], slot);
        let first = match self.last(before) {
            Some(last) => (std::mem::replace(&mut self.words[last], header(hash, offset)) >> 32) as usize,
            None => {
                self.rings += 1;
                offset
            }
        };
        self.words.push(header(hash, first));
        match *body {
            [word] => self.words.push(word),
            _ => self.words.extend_from_slice(body),
        }
    }

    #[cold]
    fn grow(&mut self, account: &MemoryAccount, words: usize, limit: usize) {
        if self.words.is_empty() {
            self.offset_bits = limit.max(1).ilog2() + 1;
        }
        if self.needed_slots() > self.slots.len() {
            let larger = vec![0; self.needed_slots()];
            let mut slots = std::mem::replace(&mut self.slots, larger);
            select(&mut slots, |slot| slot != 0);
            for (position, &slot) in slots.iter().enumerate() {
                let row = |slot| &self.words[self.last(slot).expect("it is taken")];
                slots.get(position + LOOKAHEAD).into_iter().for_each(|&ahead| prefetch(row(ahead)));
                let mut index = self.home(hash_in(*row(slot)));
                while self.slots[index] != 0 {
                    index = (index + 1) & (self.slots.len() - 1);
                }
                self.slots[index] = slot;
            }
        }
        let max_words = limit.saturating_sub(self.slots.len() / 2);
        if words > self.words.capacity() {
            // The old words are held until they have been copied, so the last step is taken from a quarter of the limit.
            let doubled = FIRST_WORDS.max(2 * self.words.capacity());
            let capacity = if doubled > max_words / 4 { max_words } else { doubled };
            self.words.reserve_exact(capacity.max(words) - self.words.len());
        }
        self.reservation = Reservation::default();
        self.reservation = account.reserve(self.words.capacity().min(max_words).max(words) + self.slots.len() / 2);
    }

    /// `None` if the search has no rows here.
    #[inline]
    pub fn start(&self, hash: Option<u32>) -> Option<Cursor> {
        match hash {
            _ if self.words.is_empty() => None,
            None => Some(Cursor(0, None)),
            Some(hash) => {
                let last = self.last(self.slots[self.slot_of(hash)])?;
                Some(Cursor(self.link(last), Some(last)))
            }
        }
    }

    /// Adds up to `limit` rows, and returns where the search goes on.
    ///
    /// # Safety
    /// The bodies that were pushed must be those of rows of this layout, which has one state word.
    #[inline]
    pub unsafe fn take(
        &self,
        layout: &Layout,
        mut cursor: Cursor,
        limit: usize,
        rows: &mut Vec<Row>,
    ) -> Option<Cursor> {
        while rows.len() < limit {
            let row = Row::within(&self.words[cursor.0..]);
            rows.push(row);
            cursor.0 = match cursor.1 {
                Some(last) => Some(self.link(cursor.0)).filter(|_| cursor.0 != last)?,
                // SAFETY: the caller vouches for it.
                None => Some(cursor.0 + unsafe { layout.size(row) }).filter(|&next| next < self.words.len())?,
            };
        }
        Some(cursor)
    }

    /// Gives each row's hash and body, by hash and then in the order in which they came.
    ///
    /// # Safety
    /// As for [`Segment::take`].
    pub unsafe fn drain_sorted(mut self, layout: &Layout, mut visit: impl FnMut(u32, &[u64])) {
        let mut lasts = std::mem::take(&mut self.slots);
        select(&mut lasts, |slot| slot != 0);
        lasts.iter_mut().for_each(|slot| *slot = self.last(*slot).expect("it is taken") as u32 + 1);
        // The directory is in the order of the hashes but for collisions, so an insertion sort has little to do.
        let hash_at = |last: u32| hash_in(self.words[last as usize - 1]);
        for sorted in 1..lasts.len() {
            lasts.get(sorted + LOOKAHEAD).into_iter().for_each(|&ahead| prefetch(&self.words[ahead as usize - 1]));
            let hash = hash_at(lasts[sorted]);
            let place = lasts[..sorted].iter().rposition(|&other| hash_at(other) < hash).map_or(0, |before| before + 1);
            lasts[place..=sorted].rotate_right(1);
        }
        for (index, &last) in lasts.iter().enumerate() {
            lasts.get(index + LOOKAHEAD).into_iter().for_each(|&ahead| prefetch(&self.words[ahead as usize - 1]));
            let last = last as usize - 1;
            let ring =
                std::iter::successors(Some(self.link(last)), |&offset| (offset != last).then(|| self.link(offset)));
            ring.for_each(|offset| {
                // SAFETY: the caller vouches for it.
                visit(hash_in(self.words[last]), unsafe { layout.body(Row::within(&self.words[offset..])) })
            });
        }
    }
}
