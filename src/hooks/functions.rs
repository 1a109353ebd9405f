//! The C functions of sql/pg_winnow.sql. They use our own error guard, which keeps an error's position.

use std::ffi::CStr;

use pgrx::pg_sys::{self, Datum, FunctionCallInfo, Pg_finfo_record};

use super::report::{self, Finding};
use super::{activation, compare};
use crate::node::{statements, statistics};
use crate::pg::error::entry;
use crate::pg::{Pg, deadline, sys};

macro_rules! sql_function {
    ($name:ident, $info:ident, $body:expr) => {
        #[unsafe(no_mangle)]
        extern "C" fn $info() -> &'static Pg_finfo_record {
            &Pg_finfo_record { api_version: 1 }
        }

        /// # Safety
        /// Only the server may call it, as the function is declared in SQL.
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name(call: FunctionCallInfo) -> Datum {
            let body: fn(Call) -> Datum = $body;
            // SAFETY: the server is the caller.
            unsafe { entry(|| body(Pg::new(call))) }
        }
    };
}

type Call<'a> = Pg<'a, pg_sys::FunctionCallInfoBaseData>;

sql_function!(winnow_version, pg_finfo_winnow_version, |_| text(env!("CARGO_PKG_VERSION")));
sql_function!(winnow_loaded_by, pg_finfo_winnow_loaded_by, |_| text(activation::loaded_by()));
sql_function!(winnow_explain, pg_finfo_winnow_explain, explain);
sql_function!(winnow_read_stats, pg_finfo_winnow_read_stats, read_stats);
sql_function!(winnow_read_statements, pg_finfo_winnow_read_statements, read_statements);
sql_function!(winnow_run, pg_finfo_winnow_run, run);
sql_function!(winnow_reset_stats, pg_finfo_winnow_reset_stats, |_| {
    statistics::reset();
    statements::reset();
    Datum::null()
});

/// The bytes must be in the server's encoding.
fn text(bytes: impl AsRef<[u8]>) -> Datum {
    let bytes = bytes.as_ref();
    // SAFETY: the bytes are copied.
    unsafe { sys::cstring_to_text_with_len(bytes.as_ptr().cast(), bytes.len() as i32) }.into()
}

fn return_rows(call: Call, rows: impl IntoIterator<Item = Vec<Option<Datum>>>) -> Datum {
    // SAFETY: each row is checked to have the declared number of columns.
    unsafe {
        sys::InitMaterializedSRF(call.raw(), 0);
        let result = *(*call.raw()).resultinfo.cast::<pg_sys::ReturnSetInfo>();
        for row in rows {
            assert_eq!(row.len(), (*result.setDesc).natts as usize, "run ALTER EXTENSION pg_winnow UPDATE");
            let (mut values, mut nulls): (Vec<_>, Vec<_>) =
                row.iter().map(|value| (value.unwrap_or(Datum::null()), value.is_none())).unzip();
            sys::tuplestore_putvalues(result.setResult, result.setDesc, values.as_mut_ptr(), nulls.as_mut_ptr());
        }
    }
    Datum::null()
}

/// # Safety
/// The function must have so many arguments.
unsafe fn argument(call: Call, index: usize) -> Option<Datum> {
    // SAFETY: the caller vouches for it.
    let argument = unsafe { *(*call.raw()).args.as_ptr().add(index) };
    (!argument.isnull).then_some(argument.value)
}

/// # Safety
/// The function's first argument must be text.
unsafe fn query_of(call: Call<'_>) -> &CStr {
    // SAFETY: the caller vouches for it.
    unsafe { argument(call, 0).map_or(c"", |query| CStr::from_ptr(sys::text_to_cstring(query.cast_mut_ptr()))) }
}

fn float(value: f64) -> Datum {
    value.to_bits().into()
}

fn explain(call: Call) -> Datum {
    // SAFETY: the function takes text.
    let query = unsafe { query_of(call) };
    let rows = report::explain(query).into_iter().map(|Finding { kind, tables, outcome }| {
        let (reason, hint) = outcome.as_ref().err().map(|reason| reason.describe()).unzip();
        vec![Some(text(kind)), Some(text(tables)), outcome.ok().map(text), reason.map(text), hint.map(text)]
    });
    return_rows(call, rows)
}

fn read_stats(call: Call) -> Datum {
    let snapshot = statistics::read();
    let scope = if snapshot.is_shared { "cluster" } else { "connection" };
    let rows = snapshot.operators.into_iter().map(|(name, counts)| {
        let counts = counts.map(|count| Some(Datum::from(count)));
        [&[Some(text(name.to_bytes()))], &counts[..], &[Some(text(scope)), snapshot.reset_at.map(Datum::from)]].concat()
    });
    return_rows(call, rows)
}

fn run(call: Call) -> Datum {
    // SAFETY: the function takes text and a time.
    let (query, time) = unsafe { (query_of(call), argument(call, 1)) };
    let outcome = deadline::until(time.map(|time| time.value() as i64), || compare::run(query));
    let digest = outcome.digest.map(|digest| text(digest.to_string()));
    return_rows(call, [vec![Some(float(outcome.time.as_secs_f64() * 1000.0)), Some(outcome.rows.into()), digest]])
}

/// As in pg_stat_statements, all that tells of another user's statement takes `pg_read_all_stats`.
fn read_statements(call: Call) -> Datum {
    let user = sys::GetUserId();
    let sees_all = sys::has_privs_of_role(user, pg_sys::ROLE_PG_READ_ALL_STATS.into());
    let rows = statements::read().into_iter().map(|entry| {
        let description = [
            Some(entry.query.into()),
            Some(text(entry.node_names().join(","))),
            Some(text(entry.changes().names().join(","))),
            entry.reason().map(text),
            (entry.gain > 0.0).then(|| float(entry.gain.into())),
        ];
        let description = description.map(|value| value.filter(|_| sees_all || entry.user == u32::from(user)));
        let runs = [1, 0].map(|side| [entry.calls[side].into(), float(entry.seconds[side] * 1000.0)]);
        let counts = runs.into_iter().flatten().chain([entry.spills, entry.bytes_spilled].map(Datum::from));
        let owners = [entry.user, entry.database].map(|oid| Some(Datum::from(oid)));
        owners.into_iter().chain(description).chain(counts.map(Some)).collect()
    });
    return_rows(call, rows)
}
