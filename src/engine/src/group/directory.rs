//! From a hash to the places of the groups that may have it.
//!
//! A bucket is one cache line with eight tags and eight places, and a group that finds its bucket full goes to the next.
//! A tag is the low half of a hash, so the directory grows without reading a group.

use wide::i32x8;

use crate::rows::prefetch;
use crate::runtime::Context;

const SLOTS: usize = 8;
const FIRST_BUCKETS: usize = 8;
/// With this many groups to a bucket, one in forty is not in its own.
const MAX_GROUPS_PER_BUCKET: usize = 5;
const BUCKETS_BETWEEN_INTERRUPTS: usize = 1 << 12;

#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
struct Bucket {
    /// Zero marks a free slot. Slots fill from the front.
    tags: [i32; SLOTS],
    places: [u32; SLOTS],
}

impl Bucket {
    #[inline(always)]
    fn slots_with(&self, tag: i32) -> u32 {
        i32x8::from(self.tags).simd_eq(i32x8::splat(tag)).to_bitmask()
    }

    #[inline(always)]
    fn is_full(&self) -> bool {
        self.tags[SLOTS - 1] != 0
    }
}

#[inline(always)]
fn tag_of(hash: u64) -> i32 {
    (hash as u32).max(1) as i32
}

/// The free slot at which a search has ended.
pub struct Vacancy<'a> {
    bucket: &'a mut Bucket,
    slot: usize,
    tag: i32,
}

impl Vacancy<'_> {
    #[inline(always)]
    pub fn fill(self, place: u32) {
        (self.bucket.tags[self.slot % SLOTS], self.bucket.places[self.slot % SLOTS]) = (self.tag, place);
    }
}

/// Only `reserve` makes it fit to be searched.
#[derive(Default)]
pub struct Directory(Vec<Bucket>);

impl Directory {
    pub fn words(&self) -> usize {
        self.0.len() * SLOTS
    }

    pub fn clear(&mut self) {
        self.0.fill(Bucket::default());
    }

    /// The words that `reserve` would allocate.
    pub fn growth(&self, groups: usize) -> usize {
        let count = groups.div_ceil(MAX_GROUPS_PER_BUCKET).max(FIRST_BUCKETS).next_power_of_two();
        if count > self.0.len() { count * SLOTS } else { 0 }
    }

    pub fn reserve(&mut self, cx: &mut Context, groups: usize) {
        let words = self.growth(groups);
        if words == 0 {
            return;
        }
        let _new = cx.reserve(words);
        let mut larger = Self(vec![Bucket::default(); words / SLOTS]);
        for part in self.0.chunks(BUCKETS_BETWEEN_INTERRUPTS) {
            cx.check_interrupts();
            for bucket in part {
                for (&tag, &place) in bucket.tags.iter().zip(&bucket.places).take_while(|&(&tag, _)| tag != 0) {
                    larger.search(tag as u64, |_| None::<()>).err().into_iter().for_each(|free| free.fill(place));
                }
            }
        }
        *self = larger;
    }

    #[inline(always)]
    fn home(&self, tag: i32) -> usize {
        tag as u32 as usize & (self.0.len() - 1)
    }

    #[inline(always)]
    pub fn prefetch(&self, hash: u64) {
        prefetch(self.0.as_ptr().wrapping_add(self.home(tag_of(hash))));
    }

    /// The first place in the hash's own bucket that has its tag.
    #[inline(always)]
    pub fn first_with_tag(&self, hash: u64) -> Option<u32> {
        let bucket = &self.0[self.home(tag_of(hash))];
        bucket.places.get(bucket.slots_with(tag_of(hash)).trailing_zeros() as usize).copied()
    }

    /// The same or else zero, and the number of the slot at which the
    /// search of that bucket ends. It takes no branch.
    #[inline(always)]
    pub fn guess(&self, hash: u64) -> (u32, u32) {
        let (tag, home) = (tag_of(hash), self.home(tag_of(hash)));
        let bucket = &self.0[home];
        let matches = bucket.slots_with(tag);
        let slot = (matches | bucket.slots_with(0) | 1 << (SLOTS - 1)).trailing_zeros() as usize % SLOTS;
        (bucket.places[slot] & (matches >> slot & 1).wrapping_neg(), (home * SLOTS + slot) as u32)
    }

    /// The slot of a `guess`, if it is free. Its bucket has then not changed, so a search would end there.
    /// Unlike a search, this knows where to write before the bucket has been read.
    #[inline(always)]
    pub fn vacancy(&mut self, hash: u64, number: u32) -> Option<Vacancy<'_>> {
        let (bucket, slot) = (&mut self.0[number as usize / SLOTS], number as usize % SLOTS);
        (bucket.tags[slot] == 0).then_some(Vacancy { bucket, slot, tag: tag_of(hash) })
    }

    /// Offers `accept` each place that has the hash's tag, until it takes one.
    #[inline(always)]
    pub fn search<T>(&mut self, hash: u64, accept: impl Fn(u32) -> Option<T>) -> Result<T, Vacancy<'_>> {
        let tag = tag_of(hash);
        let mut index = self.home(tag);
        loop {
            let bucket = &self.0[index];
            let mut slots = bucket.slots_with(tag);
            while slots != 0 {
                if let Some(found) = accept(bucket.places[slots.trailing_zeros() as usize % SLOTS]) {
                    return Ok(found);
                }
                slots &= slots - 1;
            }
            if !bucket.is_full() {
                let slot = bucket.slots_with(0).trailing_zeros() as usize;
                return Err(Vacancy { bucket: &mut self.0[index], slot, tag });
            }
            index = (index + 1) & (self.0.len() - 1);
        }
    }
}
