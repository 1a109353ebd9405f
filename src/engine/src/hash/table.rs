//! The hash table: a directory of buckets that point to packed rows.
//!
//! A bucket is one cache line with eight tags and eight addresses. A key that
//! finds its bucket full goes to the next. Each partition has a region of its
//! own, which one participant fills. After that the directory is only read.

use wide::i16x8;

use super::key::{reduce, with_equality};
use crate::rows::{Address, Layout, Row, prefetch};
use crate::storage::partition_of;

pub const BUCKET_WORDS: usize = 8;
const SLOTS: usize = 8;
/// At 4 keys to a bucket, 5% of buckets overflow. At 6 it is 26%, for two thirds of the memory.
pub const ROOMY: usize = 4;
pub const TIGHT: usize = 6;

/// Far enough for a line to arrive from memory before it is needed.
const PREFETCH_DISTANCE: usize = 32;

pub fn buckets_for(rows: usize, rows_per_bucket: usize) -> usize {
    rows / rows_per_bucket + 1
}

#[repr(C)]
struct Bucket {
    /// Zero marks a free slot. Slots fill from the front.
    tags: [i16; 8],
    words: [u32; 8],
    slabs: [u16; 8],
}

impl Bucket {
    #[inline]
    fn slots_with(&self, tag: i16) -> u32 {
        i16x8::from(self.tags).simd_eq(i16x8::splat(tag)).to_bitmask()
    }

    #[inline]
    fn is_full(&self) -> bool {
        self.tags[7] != 0
    }

    /// It must not be full.
    #[inline]
    fn add(&mut self, tag: i16, address: Address) {
        let slot = self.slots_with(0).trailing_zeros() as usize % SLOTS;
        (self.tags[slot], self.words[slot], self.slabs[slot]) = (tag, address.0 as u32, (address.0 >> 32) as u16);
    }

    /// The address in the first of the slots, or some slot's if there are none.
    #[inline]
    fn address(&self, slots: u32) -> Address {
        let slot = slots.trailing_zeros() as usize % 8;
        Address::new(self.slabs[slot], self.words[slot])
    }
}

#[inline]
fn tag_of(hash: u64) -> i16 {
    ((hash >> 32) as u16).max(1) as i16
}

#[derive(Clone, Copy)]
pub struct Region {
    pub start: Row,
    pub buckets: usize,
}

impl Region {
    /// The next cache line. A slab's offset within a line is the same in every participant.
    pub fn align(start: Row) -> Row {
        start.skip(start.address().wrapping_neg() as usize / 8 % BUCKET_WORDS)
    }

    /// # Safety
    /// The buckets must be allocated, and nobody else may be using them.
    pub unsafe fn clear(self) {
        // SAFETY: the caller vouches for it.
        unsafe { self.start.words_mut(self.buckets * BUCKET_WORDS).fill(0) };
    }

    pub fn parts(self, buckets: usize) -> impl Iterator<Item = Region> {
        let part = move |first| Region {
            start: self.start.skip(first * BUCKET_WORDS),
            buckets: buckets.min(self.buckets - first),
        };
        (0..self.buckets).step_by(buckets).map(part)
    }

    #[inline]
    fn pointer(self, index: usize) -> *mut Bucket {
        self.start.skip(index * BUCKET_WORDS).pointer().cast()
    }

    /// # Safety
    /// The region must have been cleared, have this bucket, and not be written for all of `'a`.
    #[inline]
    unsafe fn bucket<'a>(self, index: usize) -> &'a Bucket {
        // SAFETY: the caller vouches for it.
        unsafe { &*self.pointer(index) }
    }
}

/// The index of a key that was looked up, and a stored row with the same key.
#[derive(Clone, Copy)]
pub struct Hit {
    pub probe: u32,
    pub row: Row,
}

/// Where the search for a chosen key starts.
#[derive(Clone, Copy)]
struct Home {
    bucket: Row,
    probe: u32,
    tag: i16,
}

#[derive(Default)]
pub struct Lookup {
    pub hits: Vec<Hit>,
    candidates: Vec<(u32, Address)>,
    unsure: Vec<u32>,
    homes: Vec<Home>,
}

/// Where a table is. It owns neither the directory nor the rows.
///
/// The table is *ready* for a hash if the region of that hash is allocated, has been cleared, and is not being written
/// by anyone else, and if the rows that were inserted in it are still live, at addresses that `slabs` resolves.
#[derive(Default)]
pub struct Table {
    /// By partition. The count is a power of two.
    pub regions: Vec<Region>,
    pub slabs: Vec<*mut u64>,
}

impl Table {
    pub fn buckets(&self) -> usize {
        self.regions.iter().map(|region| region.buckets).sum()
    }

    #[inline]
    fn home(&self, hash: u64) -> (Region, usize) {
        home(&self.regions, hash)
    }

    /// The row with this key, or else the first bucket with a free slot.
    ///
    /// # Safety
    /// The table must be ready for the hash.
    #[inline]
    unsafe fn search(&self, hash: u64, is_key: impl Fn(Row) -> bool) -> Result<Row, *mut Bucket> {
        let (region, mut index) = self.home(hash);
        loop {
            // SAFETY: the index starts within the region and wraps at its end.
            let bucket = unsafe { region.bucket(index) };
            let mut slots = bucket.slots_with(tag_of(hash));
            while slots != 0 {
                let row = bucket.address(slots).resolve(&self.slabs);
                if is_key(row) {
                    return Ok(row);
                }
                slots &= slots - 1;
            }
            if !bucket.is_full() {
                return Err(region.pointer(index));
            }
            index = if index + 1 == region.buckets { 0 } else { index + 1 };
        }
    }

    /// Adds rows that lie end to end from `first`. A row whose key is already here
    /// is put in `duplicates` instead, by its index and with the row that has the key.
    ///
    /// # Safety
    /// The rows must be live rows of the table's layout. The table must be ready for their hashes, and nobody else
    /// may be using those regions. A region must have more slots than keys.
    pub unsafe fn insert(
        &self,
        layout: &Layout,
        rows: &[Row],
        first: Address,
        hashes: &[u64],
        duplicates: &mut Vec<Hit>,
    ) {
        duplicates.clear();
        let fetch = |hash: u64| {
            let (region, index) = self.home(hash);
            prefetch(region.pointer(index));
            region.pointer(index)
        };
        let mut coming = [std::ptr::null_mut(); PREFETCH_DISTANCE];
        coming.iter_mut().zip(hashes).for_each(|(coming, &hash)| *coming = fetch(hash));
        // SAFETY: both keys are those of live rows, and the bucket is in a region that only the caller uses.
        unsafe {
            with_equality!(&layout.key, same => {
                for (index, (&row, &hash)) in rows.iter().zip(hashes).enumerate() {
                    let mut bucket = coming[index % PREFETCH_DISTANCE];
                    if let Some(&ahead) = hashes.get(index + PREFETCH_DISTANCE) {
                        coming[index % PREFETCH_DISTANCE] = fetch(ahead);
                    }
                    if (*bucket).slots_with(tag_of(hash)) != 0 || (*bucket).is_full() {
                        match self.search(hash, |other| same(other.skip(layout.state), row.skip(layout.state))) {
                            Ok(head) => {
                                duplicates.push(Hit { probe: index as u32, row: head });
                                continue;
                            }
                            Err(with_room) => bucket = with_room,
                        }
                    }
                    (*bucket).add(tag_of(hash), first.skip(row.words_since(rows[0])));
                }
            })
        }
    }

    /// Makes `rows` the first row of each key in a part of one of its regions.
    ///
    /// # Safety
    /// The table must be ready for that region's hashes.
    pub unsafe fn list_rows(&self, part: Region, rows: &mut Vec<Row>) {
        rows.resize(part.buckets * SLOTS, Row::NONE);
        let mut count = 0;
        for index in 0..part.buckets {
            // SAFETY: the caller vouches for it.
            let bucket = unsafe { part.bucket(index) };
            // A free slot has the address zero.
            let all: [Row; SLOTS] = std::array::from_fn(|slot| bucket.address(1 << slot).resolve(&self.slabs));
            rows[count..count + SLOTS].copy_from_slice(&all);
            count += (bucket.slots_with(0) | 1 << SLOTS).trailing_zeros() as usize;
        }
        rows.truncate(count);
    }

    /// Notes for each chosen hash whether its key may be here. It reads only the directory.
    ///
    /// # Safety
    /// The table must be ready for the chosen hashes.
    pub unsafe fn note_candidates(&self, hashes: &[u64], chosen: &[u32], is_candidate: &mut [bool]) {
        for &row in chosen {
            let (region, index) = self.home(hashes[row as usize]);
            prefetch(region.pointer(index));
        }
        for &row in chosen {
            let hash = hashes[row as usize];
            let (region, index) = self.home(hash);
            // SAFETY: `home` gave the index.
            let bucket = unsafe { region.bucket(index) };
            is_candidate[row as usize] = (bucket.slots_with(tag_of(hash)) != 0) | bucket.is_full();
        }
    }

    /// Finds the chosen keys. Each key record starts `offset` words into its entry of `keys`.
    ///
    /// The work goes in passes over the batch, so that cache misses overlap and
    /// the common cases take no branch that depends on the data.
    ///
    /// # Safety
    /// The table must be ready for the chosen hashes, and hold rows of the layout. The chosen keys must be live
    /// records of the form of the layout's key.
    pub unsafe fn look_up(
        &self,
        layout: &Layout,
        keys: &[Row],
        offset: usize,
        hashes: &[u64],
        chosen: &[u32],
        out: &mut Lookup,
    ) {
        let Lookup { hits, candidates, unsure, homes } = out;
        grow(homes, chosen.len() + PREFETCH_DISTANCE, Home { bucket: Row::NONE, probe: 0, tag: 0 });
        match self.regions[..] {
            [region] => find_homes(homes, hashes, chosen, move |hash| (region, reduce(hash, region.buckets))),
            ref regions => find_homes(homes, hashes, chosen, |hash| home(regions, hash)),
        }
        grow(candidates, chosen.len(), (0, Address::NONE));
        grow(unsure, chosen.len(), 0);
        let unsure = unsure.as_mut_slice();
        // SAFETY: the homes are this table's, and nobody writes to the directory now.
        let (found, mut doubts) =
            unsafe { visit_homes(&homes[..chosen.len() + PREFETCH_DISTANCE], candidates, unsure) };
        unsure[..doubts].iter().for_each(|&probe| {
            let (region, index) = self.home(hashes[probe as usize]);
            prefetch(region.pointer(index + 1));
        });

        let slabs = self.slabs.as_slice();
        hits.clear();
        hits.extend(candidates[..found].iter().map(|&(probe, address)| Hit { probe, row: address.resolve(slabs) }));
        hits.iter().take(PREFETCH_DISTANCE).for_each(|hit| prefetch(hit.row.pointer()));
        // SAFETY: a hit is a row that was inserted, and the caller vouches for the chosen keys.
        unsafe {
            with_equality!(&layout.key, same => {
                let state = layout.state;
                let has_key = |row: Row, probe: u32| same(row.skip(state), keys[probe as usize].skip(offset));
                let (mut kept, found) = (0, hits.as_mut_slice());
                let (last_word, has_strings) = (layout.likely_size() - 1, layout.key.variable);
                for index in 0..found.len() {
                    if let Some(ahead) = found.get(index + PREFETCH_DISTANCE) {
                        let key = || keys[ahead.probe as usize].skip(offset);
                        let strings = if has_strings { layout.key.size(key()) - layout.key.fixed } else { 0 };
                        prefetch(ahead.row.pointer());
                        prefetch(ahead.row.skip(last_word + strings).pointer());
                    }
                    let hit = found[index];
                    if has_key(hit.row, hit.probe) {
                        found[kept] = hit;
                        kept += 1;
                    } else {
                        unsure[doubts] = hit.probe;
                        doubts += 1;
                    }
                }
                hits.truncate(kept);
                for &probe in &unsure[..doubts] {
                    if let Ok(row) = self.search(hashes[probe as usize], |row| has_key(row, probe)) {
                        hits.push(Hit { probe, row });
                    }
                }
            })
        }
    }
}

#[inline(always)]
fn home(regions: &[Region], hash: u64) -> (Region, usize) {
    let region = regions[partition_of(hash, 0, regions.len())];
    (region, reduce(hash, region.buckets))
}

/// This loop and the next are out of line, so that their values stay in registers.
#[inline(never)]
fn find_homes(homes: &mut [Home], hashes: &[u64], chosen: &[u32], home: impl Fn(u64) -> (Region, usize)) {
    for (to, &probe) in homes.iter_mut().zip(chosen) {
        let hash = hashes[probe as usize];
        let (region, index) = home(hash);
        *to = Home { bucket: Row::at(region.pointer(index).cast()), probe, tag: tag_of(hash) };
    }
}

/// Lists the first row that has each key's tag, and the keys with none whose bucket is full. Returns both counts.
///
/// # Safety
/// The buckets must be readable, but for the last `PREFETCH_DISTANCE`, which are only prefetched.
#[inline(never)]
unsafe fn visit_homes(homes: &[Home], candidates: &mut [(u32, Address)], unsure: &mut [u32]) -> (usize, usize) {
    let (first, coming) = homes.split_at(PREFETCH_DISTANCE);
    assert!(candidates.len().min(unsure.len()) >= coming.len());
    first.iter().take(coming.len()).for_each(|home| prefetch(home.bucket.pointer()));
    let (mut found, mut doubts) = (0, 0);
    for (home, ahead) in homes.iter().zip(coming) {
        prefetch(ahead.bucket.pointer());
        // SAFETY: the caller vouches for the bucket, and neither count is above the number of turns so far.
        unsafe {
            let bucket = &*home.bucket.pointer().cast::<Bucket>();
            let slots = bucket.slots_with(home.tag);
            *candidates.get_unchecked_mut(found) = (home.probe, bucket.address(slots));
            found += usize::from(slots != 0);
            *unsure.get_unchecked_mut(doubts) = home.probe;
            doubts += usize::from((slots == 0) & bucket.is_full());
        }
    }
    (found, doubts)
}

fn grow<T: Clone>(vector: &mut Vec<T>, len: usize, filler: T) {
    if vector.len() < len {
        vector.resize(len, filler);
    }
}
