//! The `winnow.*` settings.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicPtr};

use pgrx::pg_sys;

use super::error::entry;
use super::sys;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Auto,
    Off,
    Force,
    Observe,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Auto,
    Forward,
    Reverse,
}

pub static MODE: Choice<Mode> =
    Choice::new(&[(c"auto", Mode::Auto), (c"off", Mode::Off), (c"force", Mode::Force), (c"observe", Mode::Observe)]);
pub static STOCK_QUERY_IDS: Ids = Ids(AtomicPtr::new(std::ptr::null_mut()));
pub static SEMI_DIRECTION: Choice<Direction> =
    Choice::new(&[(c"auto", Direction::Auto), (c"forward", Direction::Forward), (c"reverse", Direction::Reverse)]);
/// The scans that a lookup serves before it builds its table, if that is not left to their work.
pub static LOOKUP_BUILD: Choice<Option<u64>> =
    Choice::new(&[(c"auto", None), (c"first_scan", Some(0)), (c"third_scan", Some(2))]);
/// The outer rows that an adaptive join loops over, if that is not left to their work.
pub static SWITCH_AFTER: Count = Count(AtomicI32::new(-1));
pub static ENABLE_ADAPTIVE_JOIN: Switch =
    Switch::new(c"winnow.enable_adaptive_join", c"Enables nested loops that become hash joins while they run.");
pub static ENABLE_AGGREGATE: Switch =
    Switch::new(c"winnow.enable_aggregate", c"Enables pg_winnow's plans for aggregates, GROUP BY and DISTINCT.");
pub static ENABLE_NOT_IN: Switch = Switch::new(c"winnow.enable_not_in", c"Enables pg_winnow's plans for NOT IN.");
pub static ENABLE_SEMI_JOIN: Switch =
    Switch::new(c"winnow.enable_semi_join", c"Enables pg_winnow's plans for IN, EXISTS and NOT EXISTS.");
pub static ENABLE_SET_OPS: Switch =
    Switch::new(c"winnow.enable_set_ops", c"Enables pg_winnow's plans for UNION, INTERSECT and EXCEPT.");
pub static ENABLE_HASH_JOIN: Switch =
    Switch::new(c"winnow.enable_hash_join", c"Enables pg_winnow's plans for inner and outer joins.");
pub static ENABLE_LOOKUP: Switch =
    Switch::new(c"winnow.enable_lookup", c"Enables pg_winnow's tables for inputs that are scanned again and again.");
pub static ENABLE_BLOOM_FILTER: Switch =
    Switch::new(c"winnow.enable_bloom_filter", c"Enables Bloom filters for rows on disk and in front of large tables.");
pub static ENABLE_PAGE_READER: Switch =
    Switch::new(c"winnow.enable_page_reader", c"Enables reading tables a page at a time.");

pub const MODE_NAME: &CStr = c"winnow.mode";

const CONTEXT: pg_sys::GucContext::Type = pg_sys::GucContext::PGC_USERSET;
const FLAGS: c_int = pg_sys::GUC_EXPLAIN as c_int;

/// A feature that is on unless the user turns it off.
pub struct Switch {
    name: &'static CStr,
    purpose: &'static CStr,
    is_on: AtomicBool,
}

impl Switch {
    const fn new(name: &'static CStr, purpose: &'static CStr) -> Self {
        Self { name, purpose, is_on: AtomicBool::new(true) }
    }

    pub fn get(&self) -> bool {
        self.is_on.load(Relaxed)
    }

    pub fn name(&self) -> &'static CStr {
        self.name
    }
}

/// A setting that has one of several named values. The first is its default.
pub struct Choice<T: 'static> {
    options: &'static [(&'static CStr, T)],
    index: AtomicI32,
}

impl<T: Copy> Choice<T> {
    const fn new(options: &'static [(&'static CStr, T)]) -> Self {
        Self { options, index: AtomicI32::new(0) }
    }

    pub fn get(&self) -> T {
        self.options[self.index.load(Relaxed) as usize].1
    }

    fn define(&'static self, name: &'static CStr, purpose: &'static CStr, detail: &'static CStr) {
        let entry = |(val, (name, _)): (c_int, &(&CStr, T))| pg_sys::config_enum_entry {
            name: name.as_ptr(),
            val,
            hidden: false,
        };
        let entries = (0..).zip(self.options).map(entry).chain([pg_sys::config_enum_entry::default()]);
        let ([name, purpose, detail], entries) =
            ([name, purpose, detail].map(CStr::as_ptr), Vec::from_iter(entries).leak());
        let (value, entries) = (self.index.as_ptr(), entries.as_ptr());
        // SAFETY: the strings, the entries and the value are never freed.
        unsafe {
            sys::DefineCustomEnumVariable(
                name,
                purpose,
                detail,
                value,
                0,
                entries,
                CONTEXT,
                FLAGS,
                None,
                Some(replan),
                None,
            )
        }
    }
}

/// A setting that is a number, or -1 for none, which is its default.
pub struct Count(AtomicI32);

impl Count {
    pub fn get(&self) -> Option<u64> {
        self.0.load(Relaxed).try_into().ok()
    }

    fn define(&'static self, name: &'static CStr, purpose: &'static CStr, detail: &'static CStr) {
        let ([name, purpose, detail], value, max) =
            ([name, purpose, detail].map(CStr::as_ptr), self.0.as_ptr(), c_int::MAX);
        // SAFETY: the strings and the value are static.
        unsafe {
            sys::DefineCustomIntVariable(
                name,
                purpose,
                detail,
                value,
                -1,
                -1,
                max,
                CONTEXT,
                FLAGS,
                None,
                Some(replan),
                None,
            )
        }
    }
}

/// A setting that is a list of query ids.
pub struct Ids(AtomicPtr<c_char>);

impl Ids {
    /// # Safety
    /// The text must be null, or last while the result is used.
    unsafe fn parse<'t>(text: *const c_char) -> impl Iterator<Item = Option<i64>> + 't {
        // SAFETY: the caller vouches for it.
        let text = if text.is_null() { &[] } else { unsafe { CStr::from_ptr(text) }.to_bytes() };
        let items = text.split(|&byte| byte == b',').filter(|_| !text.trim_ascii().is_empty());
        items.map(|item| str::from_utf8(item.trim_ascii()).ok()?.parse().ok())
    }

    pub fn contains(&self, id: i64) -> bool {
        // SAFETY: the server keeps the text until the setting changes.
        id != 0 && unsafe { Self::parse(self.0.load(Relaxed)) }.any(|listed| listed == Some(id))
    }

    fn define(&'static self, name: &'static CStr, purpose: &'static CStr) {
        /// # Safety
        /// Only the server may call it.
        unsafe extern "C-unwind" fn check(
            value: *mut *mut c_char,
            _: *mut *mut c_void,
            _: pg_sys::GucSource::Type,
        ) -> bool {
            // SAFETY: the server passes the new text, and only reads the detail.
            unsafe {
                pg_sys::GUC_check_errdetail_string = c"It must be query ids, separated by commas.".as_ptr().cast_mut();
                Ids::parse(*value).all(|id| id.is_some())
            }
        }
        let ([name, purpose, empty], flags) =
            ([name, purpose, c""].map(CStr::as_ptr), FLAGS | pg_sys::GUC_LIST_INPUT as c_int);
        // SAFETY: the strings and the value are static.
        unsafe {
            sys::DefineCustomStringVariable(
                name,
                purpose,
                empty,
                self.0.as_ptr(),
                empty,
                CONTEXT,
                flags,
                Some(check),
                Some(replan),
                None,
            )
        }
    }
}

pub fn is_forced() -> bool {
    MODE.get() == Mode::Force
}

/// Makes prepared statements follow a change.
///
/// # Safety
/// Only the server may call it.
unsafe extern "C-unwind" fn replan<T>(_value: T, _extra: *mut c_void) {
    // SAFETY: the server is the caller. This only marks the backend's cached plans invalid.
    unsafe { entry(|| sys::ResetPlanCache()) };
}

pub fn define() {
    let switches = [
        &ENABLE_NOT_IN,
        &ENABLE_SEMI_JOIN,
        &ENABLE_SET_OPS,
        &ENABLE_HASH_JOIN,
        &ENABLE_AGGREGATE,
        &ENABLE_LOOKUP,
        &ENABLE_ADAPTIVE_JOIN,
        &ENABLE_BLOOM_FILTER,
        &ENABLE_PAGE_READER,
    ];
    for switch in switches {
        let ([name, purpose, detail], value) =
            ([switch.name, switch.purpose, c""].map(CStr::as_ptr), switch.is_on.as_ptr());
        // SAFETY: the strings and the value are static.
        unsafe {
            sys::DefineCustomBoolVariable(name, purpose, detail, value, true, CONTEXT, FLAGS, None, Some(replan), None)
        };
    }
    MODE.define(
        MODE_NAME,
        c"Sets when pg_winnow's nodes are used.",
        c"auto chooses by cost, off gives stock plans, observe also records what auto would do, and force takes every node that is legal.",
    );
    STOCK_QUERY_IDS.define(c"winnow.stock_query_ids", c"Lists the statements that get stock plans.");
    SEMI_DIRECTION.define(
        c"winnow.semi_direction",
        c"Sets which side of a semi or anti join is hashed.",
        c"forward hashes the subquery, reverse hashes the outer side, and auto chooses by cost.",
    );
    LOOKUP_BUILD.define(
        c"winnow.lookup_build",
        c"Sets when a lookup builds its table.",
        c"auto waits until its loops or index probes would have paid for that. The other values are for tests.",
    );
    SWITCH_AFTER.define(
        c"winnow.switch_after",
        c"Sets after how many outer rows an adaptive join hashes its inner side.",
        c"-1 waits until they would pay for that. The other values are for tests.",
    );
    // SAFETY: the prefix is copied.
    unsafe { sys::MarkGUCPrefixReserved(c"winnow".as_ptr()) };
}
