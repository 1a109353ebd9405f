//! A participant's temporary file. Offsets and sizes are in words.
//!
//! Blocks are gathered into large writes that end on a multiple of their size. The
//! kernel then caches the file in large pages, which halves its work to write, read and free it.

use super::context::Context;

#[derive(Default)]
pub struct TempFile {
    /// Where the next block goes.
    pub end: u64,
    /// A buffer for a block as it is on disk.
    pub compressed: Vec<u64>,
    /// What has been written to the file but not yet given to the host, and its offset.
    tail: Vec<u64>,
    tail_start: u64,
}

impl TempFile {
    fn tail_end(&self) -> u64 {
        self.tail_start + self.tail.len() as u64
    }
}

impl Context<'_> {
    /// Writes what `append` adds to a vector, and returns its size. It should be no more than a block.
    pub fn write_with(&mut self, offset: u64, append: impl FnOnce(&mut Vec<u64>)) -> usize {
        if offset != self.participant.file.tail_end() {
            self.flush_file();
            self.participant.file.tail_start = offset;
        }
        let (file, budget) = (&mut self.participant.file, self.budget);
        if file.tail.capacity() == 0 {
            file.tail.reserve_exact(budget.write() + budget.block);
        }
        append(&mut file.tail);
        let end = file.tail_end();
        let whole = (end - end % budget.write() as u64).saturating_sub(file.tail_start);
        self.write_front(whole as usize);
        (end - offset) as usize
    }

    /// For more than a block.
    pub fn write_large(&mut self, offset: u64, words: &[u64]) -> usize {
        self.flush_file();
        self.host.write_at(self.participant.number, offset * 8, bytemuck::cast_slice(words));
        words.len()
    }

    /// After this, other participants can read all that was written.
    pub fn flush_file(&mut self) {
        self.write_front(self.participant.file.tail.len());
    }

    fn write_front(&mut self, words: usize) {
        let (number, file) = (self.participant.number, &mut self.participant.file);
        if words > 0 {
            self.host.write_at(number, file.tail_start * 8, bytemuck::cast_slice(&file.tail[..words]));
            file.tail.drain(..words);
            file.tail_start += words as u64;
        }
    }

    /// Reads from any participant's file.
    pub fn read_file(&mut self, participant: usize, offset: u64, words: &mut [u64]) {
        let file = &self.participant.file;
        let overlaps_tail = offset < file.tail_end() && file.tail_start < offset + words.len() as u64;
        if participant == self.participant.number && overlaps_tail {
            self.flush_file();
        }
        self.host.read_at(participant, offset * 8, bytemuck::cast_slice_mut(words));
    }
}
