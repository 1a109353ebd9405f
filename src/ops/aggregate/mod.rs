//! `WinnowAggregate`, for GROUP BY and plain aggregates, and `WinnowDistinct`, for DISTINCT and DISTINCT ON.
//!
//! NULL keys are equal to each other. An aggregate ignores a NULL argument, and all but `count` give NULL for no value.
//!
//! Left to stock: grouping [`sets`] with a constant or repeated key; an aggregate that [`Call::of`](crate::grouping::Call::of) does not know; a key whose
//! equal values cannot be given equal bytes; and what [`site`] lists.

mod distinct;
mod groups;
mod sets;
mod site;

use std::ffi::CStr;

use pgrx::pg_sys::{CustomScan, RelOptKind, UpperRelationKind};

use crate::analysis::tree::{AGGREGATE, DISTINCT};
use crate::grouping::{self, GroupingRun};
use crate::node::explain::Printer;
use crate::node::path::Offers;
use crate::node::plan::NewPlan;
use crate::node::{Execution, Operator, Started};
use crate::pg::{PathSite, Pg};
use site::Site;

pub struct Aggregate;

impl Operator for Aggregate {
    fn node_names(&self) -> &'static [&'static CStr] {
        &[AGGREGATE, DISTINCT]
    }

    fn offer_paths<'a>(&self, site: &PathSite<'a>, offers: &mut Offers<'a>) {
        // A partition's share of a partitionwise aggregate is another kind of relation.
        if let PathSite::Upper { root, stage, input: Some(input), relation } = *site
            && relation.reloptkind() == RelOptKind::RELOPT_UPPER_REL
        {
            match stage {
                UpperRelationKind::UPPERREL_GROUP_AGG => groups::offer_paths(Site { root, input, relation }, offers),
                UpperRelationKind::UPPERREL_DISTINCT => distinct::offer_paths(Site { root, input, relation }, offers),
                _ => {}
            }
        }
    }

    fn complete_plan(&self, plan: NewPlan) {
        grouping::describe(plan);
    }

    fn begin<'e>(&self, node: &Started<'e>) -> Box<dyn Execution<'e> + 'e> {
        Box::new(GroupingRun::new(node))
    }

    fn explain<'a>(&self, scan: Pg<'a, CustomScan>, printer: &Printer<'a>) {
        grouping::explain(scan, printer);
    }
}
