//! The engine's temporary files. They are PostgreSQL's, so `temp_tablespaces`,
//! `temp_file_limit`, `log_temp_files` and clean-up after an error all apply.

use std::ffi::{CStr, CString};
use std::io;
use std::time::{Duration, Instant};

use pgrx::PgSqlErrorCode;
use pgrx::pg_sys::{self, File};

use super::shared::Shared;
use crate::pg::error::{check_interrupts, raise};
use crate::pg::{compat, globals, sys};

/// One call takes an `int` on older servers.
const MAX_BYTES_PER_CALL: usize = 1 << 24;

#[derive(Default)]
pub struct Files {
    /// By participant.
    open: Vec<Option<File>>,
    /// Bytes read and written that do not yet add up to a block in PostgreSQL's counters.
    odd_bytes: [usize; 2],
}

impl Files {
    fn file(&mut self, shared: Option<Shared>, participant: usize, create: bool) -> File {
        self.open.resize(self.open.len().max(participant + 1), None);
        *self.open[participant].get_or_insert_with(|| {
            let name = CString::new(format!("winnow{participant}")).expect("no NUL");
            // SAFETY: only its own participant creates a file.
            let file = unsafe {
                match shared {
                    Some(shared) if create => sys::FileSetCreate(shared.files(), name.as_ptr()),
                    Some(shared) => sys::FileSetOpen(shared.files(), name.as_ptr(), libc::O_RDONLY),
                    None => {
                        sys::PrepareTempTablespaces();
                        sys::OpenTemporaryFile(false)
                    }
                }
            };
            if file <= 0 {
                fail("open", io::Error::last_os_error());
            }
            file
        })
    }

    pub fn write(&mut self, shared: Option<Shared>, participant: usize, offset: u64, data: &[u8]) {
        let file = self.file(shared, participant, true);
        // SAFETY: the file is open.
        let time = transfer("write to", data.len(), |done, len| unsafe {
            compat::write_file(file, &data[done..][..len], offset + done as u64, pg_sys::PG_WAIT_EXTENSION)
        });
        // SAFETY: the reference ends before the server is next called.
        let usage = unsafe { &mut *std::ptr::addr_of_mut!(pg_sys::pgBufferUsage) };
        usage.temp_blks_written += whole_blocks(&mut self.odd_bytes[1], data.len());
        compat::add_time(&mut usage.temp_blk_write_time, time);
    }

    pub fn read(&mut self, shared: Option<Shared>, participant: usize, offset: u64, data: &mut [u8]) {
        let file = self.file(shared, participant, false);
        // SAFETY: the file is open.
        let time = transfer("read from", data.len(), |done, len| unsafe {
            compat::read_file(file, &mut data[done..][..len], offset + done as u64, pg_sys::PG_WAIT_EXTENSION)
        });
        // SAFETY: the reference ends before the server is next called.
        let usage = unsafe { &mut *std::ptr::addr_of_mut!(pg_sys::pgBufferUsage) };
        usage.temp_blks_read += whole_blocks(&mut self.odd_bytes[0], data.len());
        compat::add_time(&mut usage.temp_blk_read_time, time);
    }

    pub fn close(&mut self) {
        while let Some(entry) = self.open.pop() {
            // SAFETY: the file is open, and is forgotten before it is closed.
            entry.into_iter().for_each(|file| unsafe { sys::FileClose(file) });
        }
    }
}

fn whole_blocks(odd_bytes: &mut usize, bytes: usize) -> i64 {
    let total = *odd_bytes + bytes;
    *odd_bytes = total % pg_sys::BLCKSZ as usize;
    (total / pg_sys::BLCKSZ as usize) as i64
}

/// Returns the time that it took, or zero unless `track_io_timing` is on.
fn transfer(verb: &str, len: usize, mut step: impl FnMut(usize, usize) -> isize) -> Duration {
    let (start, mut done) = (globals::track_io_timing().then(Instant::now), 0);
    while done < len {
        check_interrupts();
        match step(done, (len - done).min(MAX_BYTES_PER_CALL)) {
            moved @ 1.. => done += moved as usize,
            0 => fail(verb, io::ErrorKind::UnexpectedEof.into()),
            _ => fail(verb, io::Error::last_os_error()),
        }
    }
    start.map_or(Duration::ZERO, |start| start.elapsed())
}

fn fail(verb: &str, error: io::Error) -> ! {
    let code = match error.raw_os_error() {
        Some(libc::ENOSPC | libc::EDQUOT) => PgSqlErrorCode::ERRCODE_DISK_FULL,
        Some(libc::ENFILE | libc::EMFILE) => PgSqlErrorCode::ERRCODE_INSUFFICIENT_RESOURCES,
        Some(libc::ENOMEM) => PgSqlErrorCode::ERRCODE_OUT_OF_MEMORY,
        _ => PgSqlErrorCode::ERRCODE_IO_ERROR,
    };
    // SAFETY: the text is copied at once. It is in the encoding of `lc_messages`, which need not be UTF-8.
    let cause =
        error.raw_os_error().map_or(c"unexpected end of file", |code| unsafe { CStr::from_ptr(libc::strerror(code)) });
    let message = [format!("could not {verb} temporary file: ").as_bytes(), cause.to_bytes()].concat();
    raise(code, message, c"A hash table did not fit in work_mem.")
}
