//! `WinnowFetch`: an input of a set operation that Citus runs as a statement of its own. See [`crate::rewrite::fetched`].
//!
//! Left to Citus: a cursor; a statement that reads any other table, or has a volatile function; and an input that reads a WITH query.

use std::ffi::CStr;

use pgrx::pg_sys::CustomScan;

use crate::in_place::fetch::Fetch;
use crate::node::explain::Printer;
use crate::node::{Execution, Operator, Started};
use crate::pg::Pg;

pub const NAME: &CStr = c"WinnowFetch";

pub struct FetchOperator;

impl Operator for FetchOperator {
    fn node_names(&self) -> &'static [&'static CStr] {
        &[NAME]
    }

    fn begin<'e>(&self, node: &Started<'e>) -> Box<dyn Execution<'e> + 'e> {
        Box::new(Fetch::new(node))
    }

    fn explain<'a>(&self, _scan: Pg<'a, CustomScan>, _printer: &Printer<'a>) {}
}
