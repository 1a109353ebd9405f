//! Rows on disk, sorted by hash. Rows with equal hashes keep the order in which they came.

use std::ops::Range;

use super::hash_in;
use crate::rows::Row;
use crate::runtime::{Context, Counter, Reservation};

/// Reading less than this saves no time.
const MIN_FENCE_DISTANCE: u64 = 64;
/// The share of the room for the fences of one run among many, and of the only run.
const FENCE_SHARES: [usize; 2] = [128, 2];
const FENCE_WORDS: usize = 2;

pub struct Run {
    /// Some hashes, each with the offset of its first row. The first row is always among them.
    fences: Vec<(u32, u64)>,
    extent: Range<u64>,
    /// How often its rows have been merged.
    pub generation: usize,
    _reservation: Reservation,
}

impl Run {
    pub fn words(&self) -> u64 {
        self.extent.end - self.extent.start
    }

    /// The part of the file that has all rows with this hash.
    pub fn range_of(&self, hash: Option<u32>) -> Range<u64> {
        let Some(hash) = hash else { return self.extent.clone() };
        let after = self.fences.partition_point(|&(first, _)| first <= hash);
        let offset = |fence: usize| self.fences.get(fence).map_or(self.extent.end, |&(_, offset)| offset);
        offset(after.saturating_sub(1))..offset(after)
    }
}

pub struct Writer {
    start: u64,
    fences: Vec<(u32, u64)>,
    fence_distance: u64,
    last_hash: Option<u32>,
}

impl Writer {
    /// For a run of this many words, which may be the only one that the table will have.
    pub fn new(cx: &Context, words: usize, is_final: bool) -> Self {
        let max_fences = (cx.budget.room / FENCE_SHARES[usize::from(is_final)] / FENCE_WORDS).max(1);
        let fence_distance = MIN_FENCE_DISTANCE.max(words.div_ceil(max_fences) as u64);
        let fences = Vec::with_capacity(words / fence_distance as usize + 1);
        Self { start: cx.participant.file.end, fences, fence_distance, last_hash: None }
    }

    pub fn push(&mut self, cx: &mut Context, hash: u32, body: &[u64]) {
        let offset = cx.participant.file.end;
        let is_far = self.fences.last().is_none_or(|&(_, last)| offset - last >= self.fence_distance);
        if self.last_hash.replace(hash) != Some(hash) && is_far {
            self.fences.push((hash, offset));
        }
        let header = u64::from(hash) | (1 + body.len() as u64) << 32;
        if body.len() < cx.budget.block {
            cx.write_with(offset, |words| {
                words.push(header);
                words.extend_from_slice(body);
            });
        } else {
            cx.write_large(offset, &[header]);
            cx.write_large(offset + 1, body);
        }
        cx.participant.file.end += 1 + body.len() as u64;
    }

    pub fn finish(self, cx: &mut Context, generation: usize) -> Run {
        cx.flush_file();
        let extent = self.start..cx.participant.file.end;
        cx.count(Counter::BytesWritten, 8 * (extent.end - extent.start) as usize);
        Run { _reservation: cx.reserve(FENCE_WORDS * self.fences.capacity()), fences: self.fences, extent, generation }
    }
}

/// Reads a part of a run through a buffer.
#[derive(Default)]
pub struct Reader {
    buffer: Vec<u64>,
    /// The buffer's next row is at this index, and at the start of `rest` in the file.
    position: usize,
    rest: Range<u64>,
    read_words: usize,
}

impl Reader {
    pub fn open(&mut self, range: Range<u64>, read_words: usize) {
        (self.position, self.rest, self.read_words) = (self.buffer.len(), range, read_words);
    }

    /// The next row, if all of it is in the buffer.
    #[inline]
    fn buffered(&self) -> Option<&[u64]> {
        self.buffer[self.position..].get(..(*self.buffer.get(self.position)? >> 32) as usize)
    }

    /// `None` at the end.
    fn peek(&mut self, cx: &mut Context) -> Option<&[u64]> {
        while self.buffered().is_none() && !self.rest.is_empty() {
            let row_words = self.buffer.get(self.position).map_or(0, |header| (header >> 32) as usize);
            let len = self.read_words.max(row_words).min((self.rest.end - self.rest.start) as usize);
            self.buffer.resize(len, 0);
            self.position = 0;
            cx.read_file(cx.participant.number, self.rest.start, &mut self.buffer);
        }
        self.buffered()
    }

    #[inline]
    fn pass(&mut self, words: usize) {
        self.position += words;
        self.rest.start += words as u64;
    }

    /// Adds up to `limit` rows with the hash, or any rows, which stay in the buffer until the next call.
    /// Returns whether there may be more.
    pub fn take(&mut self, cx: &mut Context, hash: Option<u32>, limit: usize, rows: &mut Vec<Row>) -> bool {
        while rows.len() < limit {
            let Some(row) = (if rows.is_empty() { self.peek(cx) } else { self.buffered() }) else { break };
            match hash.map(|wanted| hash_in(row[0]).cmp(&wanted)) {
                Some(std::cmp::Ordering::Greater) => return false,
                Some(std::cmp::Ordering::Less) => {}
                _ => rows.push(Row::within(row)),
            }
            let words = row.len();
            self.pass(words);
        }
        !self.rest.is_empty()
    }
}

/// The runs are from the oldest.
pub fn merge(cx: &mut Context, runs: Vec<Run>, is_final: bool) -> Run {
    let read_words = (cx.budget.room / 4 / runs.len()).min(cx.budget.write());
    let _buffers = cx.reserve(read_words * runs.len());
    let words = runs.iter().map(Run::words).sum::<u64>() as usize;
    let generation = runs.iter().map(|run| run.generation + 1).max().unwrap_or(0);
    let open = |run: Run| {
        let mut reader = Reader::default();
        reader.open(run.extent, read_words);
        reader
    };
    let mut readers: Vec<Reader> = runs.into_iter().map(open).collect();
    let mut writer = Writer::new(cx, words, is_final);
    // The hash of each reader's next row, above its index. So of equal hashes, the oldest run's is the least.
    let head = |cx: &mut Context, reader: &mut Reader, index: usize| {
        reader.peek(cx).map_or(u64::MAX, |row| u64::from(hash_in(row[0])) << 32 | index as u64)
    };
    let mut heads: Vec<u64> = readers.iter_mut().enumerate().map(|(index, reader)| head(cx, reader, index)).collect();
    while let Some(least) = heads.iter().copied().min().filter(|&least| least != u64::MAX) {
        let (index, reader) = (least as u32 as usize, &mut readers[least as u32 as usize]);
        let row = reader.buffered().expect("a row that has been peeked at");
        writer.push(cx, hash_in(row[0]), &row[1..]);
        let words = row.len();
        reader.pass(words);
        heads[index] = head(cx, reader, index);
    }
    writer.finish(cx, generation)
}
