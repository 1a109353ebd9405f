//! A table that grows while it is being searched, and answers one key at a time from memory or from disk.
//!
//! The caller gives each row a hash, and gets back the rows with a hash in the order in which it added them.
//! It confirms the keys itself.
//!
//! New rows go to a [`Segment`] in memory. When that fills the budget, it is written out as a [`Run`] that is sorted
//! by hash, so that a key costs one small read in each run. Runs are merged as they pile up. Once no more rows will
//! come, and searches have lost as much time as that would take, all are merged into one.
//! Until then the table [tells](Table::is_worth_doubling) its caller when to hurry towards that state.

mod run;
mod segment;

use crate::hash::GrowingBloom;
use crate::rows::{Batch, Field, Layout, Member, Record, Row, Staging};
use crate::runtime::{Budget, Context, Counter, Host, MAX_SLAB_WORDS, Participant, Stats};
use run::{Reader, Run, Writer};
use segment::Segment;

/// This many runs of one generation are merged into one of the next.
const FAN_IN: usize = 8;
/// A read from a file takes about as long as merging this many words.
const WORDS_WORTH_A_READ: u64 = 128;
/// Searching this many words of a run takes about as long as merging one.
const SEARCHED_WORTH_A_MERGED: u64 = 16;

/// The low half of a row's first word is its hash. The high half is a link in memory, and its size on disk.
fn hash_in(header: u64) -> u32 {
    header as u32
}

/// Tables use the high bits of a hash, where a type's own hash function may be weak. This keeps hashes distinct.
fn spread(hash: u32) -> u32 {
    (hash ^ hash >> 15).wrapping_mul(0x9E37_79B1)
}

/// Where a search goes on.
enum Place {
    /// In the run with this index, which `reader` has been opened on.
    Run(usize),
    BeforeRun(usize),
    /// At this row of the segment.
    Segment(segment::Cursor),
    End,
}

pub struct Table {
    layout: Layout,
    budget: Budget,
    participant: Participant,
    segment: Segment,
    /// From the oldest.
    runs: Vec<Run>,
    /// Has every hash that is on disk.
    filter: Option<GrowingBloom>,
    is_complete: bool,
    /// What searches have spent that one final run would have spared them, in words merged. `None` once there is that run.
    lost: Option<u64>,
    /// `None` stands for every row.
    wanted: Option<u32>,
    place: Place,
    reader: Reader,
    staging: Staging,
    found: Vec<Row>,
    output: Batch,
    scratch: Vec<usize>,
}

impl Table {
    /// Unless the fields are `nullable`, a NULL comes back as zero or as no bytes.
    pub fn new(fields: &[Field], nullable: bool, budget_bytes: usize) -> Self {
        let members = fields.iter().enumerate().map(|(column, &field)| Member { column, field, nullable });
        Self {
            layout: Layout::new(1, Record::new(&[]), Record::new(&Vec::from_iter(members))),
            budget: Budget::new(budget_bytes, fields.len(), false),
            participant: Participant::default(),
            segment: Segment::default(),
            runs: Vec::new(),
            filter: None,
            is_complete: false,
            lost: Some(0),
            wanted: None,
            place: Place::End,
            reader: Reader::default(),
            staging: Staging::default(),
            found: Vec::new(),
            output: Batch::new(fields.len(), [], 0),
            scratch: Vec::new(),
        }
    }

    /// The most rows, and about the most bytes, that one call of `add` should bring.
    pub fn batch_limits(&self) -> (usize, usize) {
        (self.budget.batch_rows, 8 * self.budget.room / 16)
    }

    /// Adds the chosen rows. `hashes` has one for each row of the batch. Any search ends.
    ///
    /// # Safety
    /// The batch must be valid, and have the table's fields. Every call must pass the same host, whose file nothing
    /// else writes. After an unwind the table may only be dropped, or asked for its counters.
    pub unsafe fn add(&mut self, host: &mut dyn Host, batch: &Batch, chosen: &[u32], hashes: &[u32]) {
        assert!(!self.is_complete);
        self.place = Place::End;
        // SAFETY: the caller vouches for the batch.
        unsafe { self.layout.pack(batch, chosen, &mut self.staging) };
        for (index, &row) in chosen.iter().enumerate() {
            let ahead = chosen.get(index + segment::LOOKAHEAD);
            ahead.into_iter().for_each(|&row| self.segment.prefetch(spread(hashes[row as usize])));
            let packed = self.staging.rows[index];
            // SAFETY: the row has just been packed, and spilling does not touch `staging`.
            let body = unsafe { self.layout.body(packed) };
            // Once there are runs, the filter, their fences and the buffers of a merge need room too.
            let limit = if self.runs.is_empty() { self.budget.room } else { self.budget.room / 2 }.min(MAX_SLAB_WORDS);
            if !self.segment.has_room(body.len(), limit) {
                // SAFETY: the caller vouches for the host.
                unsafe { self.spill(host) };
            }
            self.segment.push(&self.participant.memory, spread(hashes[row as usize]), body, limit);
        }
        self.participant.stats[Counter::BuildRows] += chosen.len() as u64;
    }

    /// True, once, when searches have lost as much time as adding as many rows again would take.
    pub fn is_worth_doubling(&mut self) -> bool {
        let is_worth = !self.is_complete && self.has_lost_a_merge();
        self.lost = if is_worth { Some(0) } else { self.lost };
        is_worth
    }

    fn has_lost_a_merge(&self) -> bool {
        self.lost.is_some_and(|lost| lost > self.runs.iter().map(Run::words).sum())
    }

    /// No more rows will be added.
    pub fn complete(&mut self) {
        self.is_complete = true;
    }

    /// # Safety
    /// As for [`Table::add`].
    unsafe fn spill(&mut self, host: &mut dyn Host) {
        // SAFETY: no memory is taken from the host.
        let cx = &mut unsafe { Context::new(host, &mut self.participant, &self.budget) };
        let (segment, filter_words) = (std::mem::take(&mut self.segment), cx.budget.room / 8);
        let filter = self.filter.get_or_insert_with(|| GrowingBloom::new(cx, filter_words));
        let mut writer = Writer::new(cx, segment.words(), false);
        // SAFETY: the segment has rows of this layout.
        unsafe {
            segment.drain_sorted(&self.layout, |hash, body| {
                filter.insert(hash);
                writer.push(cx, hash, body);
            });
        }
        self.runs.push(writer.finish(cx, 0));
        cx.count(Counter::SpilledPartitions, 1);
        while let Some(first) = self.runs.len().checked_sub(FAN_IN)
            && self.runs[first].generation == self.runs[self.runs.len() - 1].generation
        {
            let merged = run::merge(cx, self.runs.split_off(first), false);
            self.runs.push(merged);
        }
    }

    /// Begins a search for the rows with a hash, or for all rows. Those come in no particular order.
    ///
    /// # Safety
    /// As for [`Table::add`].
    #[inline]
    pub unsafe fn find(&mut self, host: &mut dyn Host, hash: Option<u32>) {
        self.wanted = hash.map(spread);
        if self.runs.is_empty() {
            self.place = self.start_of_segment();
        } else {
            // SAFETY: the caller vouches for it.
            unsafe { self.find_on_disk(host) }
        }
    }

    /// # Safety
    /// As for [`Table::add`].
    unsafe fn find_on_disk(&mut self, host: &mut dyn Host) {
        if !self.is_complete {
            // A key that has yet to come would take a read from the final run too.
            self.lost = self.lost.map(|lost| lost.saturating_sub(WORDS_WORTH_A_READ));
        } else if self.has_lost_a_merge() {
            self.lost = None;
            // SAFETY: the caller vouches for the host, from which no memory is taken.
            unsafe {
                self.spill(host);
                let cx = &mut Context::new(host, &mut self.participant, &self.budget);
                self.runs = vec![run::merge(cx, std::mem::take(&mut self.runs), true)];
            }
        }
        let is_rejected = self.wanted.zip(self.filter.as_ref()).is_some_and(|(hash, filter)| !filter.may_have(hash));
        self.participant.stats[Counter::FilterTested] += 1;
        self.participant.stats[Counter::FilterRejected] += u64::from(is_rejected);
        self.place = if is_rejected { self.start_of_segment() } else { Place::BeforeRun(0) };
    }

    fn start_of_segment(&self) -> Place {
        self.segment.start(self.wanted).map_or(Place::End, Place::Segment)
    }

    /// Finds up to `limit` more rows, and at least one unless the search is over. They are in [`Table::output`]
    /// until the next call that changes the table.
    ///
    /// # Safety
    /// As for [`Table::add`].
    pub unsafe fn next(&mut self, host: &mut dyn Host, limit: usize) -> usize {
        let limit = limit.min(self.budget.batch_rows);
        self.found.clear();
        while self.found.is_empty() {
            self.place = match self.place {
                Place::End => return 0,
                Place::Segment(cursor) => {
                    // SAFETY: the segment has rows of this layout, and `add` ends a search.
                    let rest = unsafe { self.segment.take(&self.layout, cursor, limit, &mut self.found) };
                    rest.map_or(Place::End, Place::Segment)
                }
                Place::BeforeRun(index) if index == self.runs.len() => self.start_of_segment(),
                Place::BeforeRun(index) | Place::Run(index) => {
                    // SAFETY: the caller vouches for the host, from which no memory is taken.
                    let cx = &mut unsafe { Context::new(host, &mut self.participant, &self.budget) };
                    let is_new = matches!(self.place, Place::BeforeRun(_));
                    let mut lost = 0;
                    if is_new {
                        let range = self.runs[index].range_of(self.wanted);
                        lost = self.wanted.map_or(0, |_| (range.end - range.start) / SEARCHED_WORTH_A_MERGED);
                        self.reader.open(range, cx.budget.block);
                    }
                    let has_more = self.reader.take(cx, self.wanted, limit, &mut self.found);
                    lost += WORDS_WORTH_A_READ * u64::from(is_new && self.found.is_empty());
                    self.lost = self.lost.map(|before| before + lost);
                    if has_more { Place::Run(index) } else { Place::BeforeRun(index + 1) }
                }
            };
        }
        if self.output.columns.first().is_some_and(|column| column.words.len() < self.found.len()) {
            let width = self.output.columns.len();
            self.output = Batch::new(width, 0..width, self.found.len().next_power_of_two());
        }
        // SAFETY: the rows are in the segment or in the reader's buffer.
        unsafe { self.layout.unpack(&self.found, &mut self.output, &mut self.scratch) };
        self.found.len()
    }

    pub fn output(&self) -> &Batch {
        &self.output
    }

    /// What has been counted since the last call.
    pub fn take_stats(&mut self) -> Stats {
        self.participant.take_stats()
    }
}
