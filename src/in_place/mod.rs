//! Putting our nodes into a finished plan, and running a lookup.
//!
//! A lookup returns a superset of the rows that matter to the current scan, in their order. Stock's own expression
//! then decides on each: the scan's qual, which becomes the lookup's filter, or the SubPlan's `testexpr`. So an
//! expression sees only rows that it would have seen in stock's plan.

pub mod arrays;
mod child;
mod counters;
pub mod edit;
mod either;
mod execution;
mod extreme;
pub mod fetch;
mod hashing;
pub mod indexes;
pub mod joins;
pub mod key_scan;
pub mod loops;
pub mod probe_plans;
mod probes;
mod results;

use pgrx::pg_sys::Oid;
use serde::{Deserialize, Serialize};
use winnow_engine::join::NullRule;

use crate::analysis::hazards::ReadAhead;
use crate::expr::equality::Equality;
pub use execution::Lookup;
pub use probes::PROBE_COST;
pub use results::Results;

/// The indexes of the node's expression lists. Each has an entry for each key.
pub const STORED_KEYS: usize = 0;
pub const WANTED_KEYS: usize = 1;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Key {
    pub equality: Equality,
    /// The child's value is the operator's left argument.
    pub stored_is_left: bool,
    /// As in `IS NOT DISTINCT FROM`.
    pub matches_null: bool,
    /// The number of its arm of an OR. A row is wanted if it has all the keys of any one arm.
    pub arm: u8,
}

impl Key {
    pub fn nulls(self) -> NullRule {
        if self.matches_null { NullRule::MatchesNull } else { NullRule::MatchesNothing }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Keys {
    Equal(Vec<Key>),
    /// One row decides `x > ALL (...)` and the like. This comparison holds if its left argument is the more decisive.
    Extreme {
        function: Oid,
        /// As it is compared. An integer column can be compared as `oid`.
        kind: Oid,
        collation: Oid,
    },
    /// The wanted keys are the parameters of a scalar subquery. These are the others that it reads.
    Parameters {
        inputs: Vec<i32>,
    },
}

/// For a lookup that is the plan of an ANY or ALL SubPlan.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Sublink {
    /// A SubPlan that has set the keys has marked this parameter as changed. Any other gets all the rows.
    pub param: i32,
    /// The keys are all the columns that are compared.
    pub keys_decide: bool,
    /// A NULL result is told from a false one.
    pub nulls_matter: bool,
    /// It is a NOT IN that only filters, so after one NULL no row passes.
    pub null_decides: bool,
    /// Stock would have hashed the subquery.
    pub was_hashed: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Spec {
    pub keys: Keys,
    /// `None` for a scan whose qual has the keys.
    pub sublink: Option<Sublink>,
    pub read_ahead: ReadAhead,
    /// Computing a row's first key could fail, so a row is stored only once stock's expression has got past it.
    pub key_can_fail: bool,
    /// The loops or probes after which the table is built, whatever they have cost.
    pub build_after: Option<u64>,
}
