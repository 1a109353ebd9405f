//! How one participant's memory is divided. Sizes are in 8-byte words.

/// Enough to spread the cost of a call and to keep prefetches ahead, while a batch stays in the cache.
const MAX_BATCH_ROWS: usize = 1024;
const MIN_BATCH_ROWS: usize = 32;
/// A word, a length and a NULL flag, in the input batch, the output batch and a packed row.
const BATCH_BYTES_PER_VALUE: usize = 36;
/// Hashes, selections and candidate lists.
const BATCH_BYTES_PER_ROW: usize = 128;
/// Rows are written to disk in blocks of up to 32 kB.
const MAX_BLOCK_WORDS: usize = 4096;
const MIN_BLOCK_WORDS: usize = 64;
const BLOCKS_PER_WRITE: usize = 4;
const MAX_PARTITIONS: usize = 128;
const MIN_PARTITIONS: usize = 4;
/// Past 2 MB a filter no longer stays in the cache, so from there it gets a smaller share.
const LARGE_FILTER_WORDS: usize = 1 << 18;
/// Rows have 32-bit offsets within a slab.
pub(crate) const MAX_SLAB_WORDS: usize = 1 << 31;

pub(crate) struct Budget {
    pub batch_rows: usize,
    pub batch_words: usize,
    /// For rows, tables, filters and write buffers.
    pub room: usize,
    /// For rows that belong to no partition: a quarter of the memory if the operator asked for it, or else none.
    pub set_aside: usize,
    pub block: usize,
    pub partitions: usize,
}

impl Budget {
    /// `values` is the number of columns in all of the operator's batches.
    pub fn new(bytes: usize, values: usize, sets_aside: bool) -> Self {
        let row_bytes = BATCH_BYTES_PER_ROW + values * BATCH_BYTES_PER_VALUE;
        let batch_rows = (bytes / 8 / row_bytes).clamp(MIN_BATCH_ROWS, MAX_BATCH_ROWS);
        let batch_words = batch_rows * row_bytes / 8;
        let words = (bytes / 8).saturating_sub(batch_words).max(bytes / 16).max(16 * MIN_BLOCK_WORDS);
        let set_aside = if sets_aside { words / 4 } else { 0 };
        let room = words - set_aside;
        // A write buffer for every partition takes at most a third of the room.
        let buffers = room / 3;
        let block = (buffers / 64).next_power_of_two().clamp(MIN_BLOCK_WORDS, MAX_BLOCK_WORDS);
        let partitions = 1 << (buffers / block).clamp(MIN_PARTITIONS, MAX_PARTITIONS).ilog2();
        let room = room - (BLOCKS_PER_WRITE * block).min(room / 16);
        Self { batch_rows, batch_words, room, set_aside, block, partitions }
    }

    pub fn write(&self) -> usize {
        BLOCKS_PER_WRITE * self.block
    }

    pub fn filter(&self) -> usize {
        (self.room / 4).min(LARGE_FILTER_WORDS.max(self.room / 16)).min(MAX_SLAB_WORDS)
    }

    /// For a bitmap or a perfect hash table. A private one, the shared one and earlier rows may all be held at once.
    pub fn direct_mapped(&self) -> usize {
        self.room / 3
    }

    /// For each list of rows that are held back until they can be returned.
    pub fn spool(&self) -> usize {
        self.room / 16
    }
}
