//! One run of `winnow.compare`. The SQL around it sets the mode, and rolls back.

use std::ffi::{CStr, c_int};
use std::ptr::null_mut;
use std::time::{Duration, Instant};

use pgrx::PgSqlErrorCode;
use pgrx::pg_sys::{self, DestReceiver, ExprContext, FmgrInfo, TupleDesc, TupleTableSlot};
use xxhash_rust::xxh3::Xxh3Default;

use super::text::Statement;
use crate::pg::error::{entry, guard, raise};
use crate::pg::executor::{in_context, reset};
use crate::pg::{Pg, compat, sys};

pub struct Outcome {
    /// For planning and running it, and for putting its rows into text.
    pub time: Duration,
    /// Those that it returned or wrote.
    pub rows: u64,
    /// The same for the same rows in any order. `None` for a write that returns nothing.
    pub digest: Option<u128>,
}

/// Takes rows as a client would, and keeps only the sum of their hashes.
#[repr(C)]
struct Digest<'e> {
    methods: DestReceiver,
    scratch: Option<Pg<'e, ExprContext>>,
    /// One for each column.
    writers: Vec<FmgrInfo>,
    sum: Option<u128>,
}

impl Digest<'_> {
    /// # Safety
    /// Only the executor may call it, for a `Digest`.
    unsafe extern "C-unwind" fn start(receiver: *mut DestReceiver, _command: c_int, columns: TupleDesc) {
        // SAFETY: the caller vouches for it.
        unsafe {
            entry(|| {
                let writer = |column: Pg<pg_sys::FormData_pg_attribute>| {
                    let (mut function, mut writer) = (pg_sys::InvalidOid, FmgrInfo::default());
                    sys::getTypeOutputInfo(column.atttypid(), &mut function, &mut false);
                    sys::fmgr_info(function, &mut writer);
                    writer
                };
                let this = &mut *receiver.cast::<Self>();
                (this.writers, this.sum) =
                    (compat::attributes(Pg::new(columns)).map(writer).collect(), this.sum.or(Some(0)));
            });
        }
    }

    /// # Safety
    /// As for `start`, which must have been called with the slot's columns.
    unsafe extern "C-unwind" fn receive(slot: *mut TupleTableSlot, receiver: *mut DestReceiver) -> bool {
        // SAFETY: the caller vouches for it, and the texts are hashed before their memory is reset.
        unsafe {
            entry(|| {
                let (this, mut hash) = (&mut *receiver.cast::<Self>(), Xxh3Default::new());
                let scratch = this.scratch.expect("a running query");
                if ((*slot).tts_nvalid as usize) < this.writers.len() {
                    sys::slot_getsomeattrs_int(slot, this.writers.len() as c_int);
                }
                for (column, writer) in this.writers.iter_mut().enumerate() {
                    let is_null = *(*slot).tts_isnull.add(column);
                    hash.update(&[u8::from(is_null)]);
                    if !is_null {
                        let write = || sys::OutputFunctionCall(writer, *(*slot).tts_values.add(column));
                        hash.update(
                            CStr::from_ptr(in_context(scratch.ecxt_per_tuple_memory(), write)).to_bytes_with_nul(),
                        );
                    }
                }
                guard(|guard| reset(guard, scratch));
                this.sum = this.sum.map(|sum| sum.wrapping_add(hash.digest128()));
                true
            })
        }
    }

    extern "C-unwind" fn finish(_: *mut DestReceiver) {}
}

/// Runs a statement under the caller's snapshot. Its changes stay.
pub fn run(text: &CStr) -> Outcome {
    let (statement, start) = (Statement::analyse(text), Instant::now());
    if statement.is_generic {
        let detail = c"Write their values into it, or PREPARE it and compare its EXECUTE.";
        raise(PgSqlErrorCode::ERRCODE_UNDEFINED_PARAMETER, "cannot run a statement with parameters", detail);
    }
    let methods = DestReceiver {
        receiveSlot: Some(Digest::receive),
        rStartup: Some(Digest::start),
        rShutdown: Some(Digest::finish),
        rDestroy: Some(Digest::finish),
        mydest: pg_sys::CommandDest::DestNone,
    };
    let (mut digest, mut rows) = (Digest { methods, scratch: None, writers: Vec::new(), sum: None }, 0);
    for &query in &statement.queries {
        // SAFETY: this follows `ProcessQuery`. After an error, the rollback cleans up.
        unsafe {
            // With no id it counts in neither view of statements, and `winnow.stock_query_ids` does not hold it back.
            set!(query, queryId: 0);
            let (plan, receiver) = (statement.plan(query), &raw mut digest);
            // Each query of a rule sees what those before it wrote.
            sys::CommandCounterIncrement();
            sys::PushCopiedSnapshot(sys::GetActiveSnapshot());
            sys::UpdateActiveSnapshotCommandId();
            let (text, snapshot) = (statement.text.as_ptr(), sys::GetActiveSnapshot());
            let run = Pg::new(sys::CreateQueryDesc(
                plan.raw(),
                text,
                snapshot,
                null_mut(),
                receiver.cast(),
                statement.params,
                null_mut(),
                0,
            ));
            sys::ExecutorStart(run.raw(), 0);
            (*receiver).scratch = Some(sys::CreateExprContext(run.estate()));
            compat::run_to_end(run);
            sys::ExecutorFinish(run.raw());
            rows += run.estate().es_processed();
            sys::ExecutorEnd(run.raw());
            sys::FreeQueryDesc(run.raw());
            sys::PopActiveSnapshot();
        }
    }
    Outcome { time: start.elapsed(), rows, digest: digest.sum }
}
