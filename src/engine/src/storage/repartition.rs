//! Dividing rows that are too many for memory into smaller parts on disk, which may be divided in turn.

use super::partition::Partitions;
use super::pool::Pool;
use super::scan::Scan;
use super::spool::Spool;
use crate::rows::{Layout, Row};
use crate::runtime::Context;

/// One division into `parts`, a power of two, by the byte of the hash that belongs to `level`.
#[derive(Clone, Copy)]
pub struct Division {
    pub parts: usize,
    pub level: u32,
}

impl Division {
    /// In two, by a bit that [`Division::hash_of_flag`] has put in the place of a hash.
    pub const BY_FLAG: Division = Division { parts: 2, level: 0 };

    pub fn hash_of_flag(flag: bool) -> u64 {
        u64::from(flag) << 56
    }

    /// A write buffer for each part.
    pub fn buffer_words(self, cx: &Context) -> usize {
        self.parts * cx.budget.block
    }

    /// Writes each row of the scan to its part, under the number of the input that it came from.
    /// `hash` gets live rows, and replaces the contents of its vector with a hash for each.
    ///
    /// # Safety
    /// As for [`Scan::next_rows`]. `buffers` must be [`Division::buffer_words`] words that nothing else is using.
    pub unsafe fn run(
        self,
        cx: &mut Context,
        layout: &Layout,
        mut scan: Scan,
        buffers: Row,
        mut hash: impl FnMut(&[Row], &mut Vec<u64>),
    ) -> Vec<Spool> {
        // SAFETY: the caller vouches for the buffers, and the pool ends with this call.
        let pool = unsafe { Pool::within(cx.budget.block, buffers, self.buffer_words(cx)) };
        let mut partitions = Partitions::new(self.parts, 0, pool);
        let (mut rows, mut hashes) = (Vec::new(), Vec::new());
        // SAFETY: the caller vouches for it.
        while unsafe { scan.next_rows(cx, layout, &mut rows) } {
            if scan.input != partitions.input {
                partitions.flush(cx);
                partitions.input = scan.input;
            }
            hash(&rows, &mut hashes);
            // SAFETY: the scan has just given the rows.
            unsafe { partitions.scatter(cx, layout, &rows, &hashes, self.level) };
        }
        partitions.flush(cx);
        (0..self.parts).map(|list| partitions.spool(list)).collect()
    }
}

/// Whether a part kept so many of the rows that they must mostly share a key. Dividing it again would not help.
pub fn is_skewed(part_rows: u64, all_rows: u64) -> bool {
    part_rows > all_rows / 8 * 7
}
