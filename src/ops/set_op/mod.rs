//! `WinnowIntersect` and `WinnowExcept`, with or without ALL, over two or more inputs, and [`WinnowUnion`](union).
//!
//! NULLs are equal to each other, so no row is settled by having one.
//!
//! Left to stock: types that cannot be hashed, volatile functions, row locks, and more than 64 columns.

mod input;
mod paths;
mod union;

use std::ffi::CStr;

use pgrx::pg_sys::{CustomScan, UpperRelationKind};
use serde::{Deserialize, Serialize};

use crate::analysis::tree::UNION;
use crate::build_probe::{BuildProbe, Spec, scan_tuple};
use crate::grouping::{self, GroupingRun};
use crate::node::explain::Printer;
use crate::node::path::Offers;
use crate::node::plan::{NewPlan, spec_of};
use crate::node::{Execution, Operator, Started};
use crate::pg::{PathSite, Pg};

const INTERSECT: &CStr = c"WinnowIntersect";
const EXCEPT: &CStr = c"WinnowExcept";

pub struct SetOp;

#[derive(Serialize, Deserialize)]
struct SetOpSpec {
    /// As EXPLAIN shows it for stock's SetOp.
    command: String,
    /// The range table index of the leftmost input.
    leftmost: i32,
}

fn specs(scan: Pg<CustomScan>) -> (Spec, SetOpSpec) {
    spec_of(scan)
}

impl Operator for SetOp {
    fn node_names(&self) -> &'static [&'static CStr] {
        &[INTERSECT, EXCEPT, UNION]
    }

    fn offer_paths<'a>(&self, site: &PathSite<'a>, offers: &mut Offers<'a>) {
        if let PathSite::Upper { root, stage: UpperRelationKind::UPPERREL_SETOP, relation, .. } = *site {
            paths::offer_paths(root, relation, offers);
        }
    }

    fn complete_plan(&self, plan: NewPlan) {
        scan_tuple::describe_set_operation(plan);
    }

    fn after_planning(&self, scan: Pg<CustomScan>) {
        let (columns, leftmost) = match scan.provider() == UNION {
            true => (spec_of::<grouping::Spec>(scan).keys.len(), spec_of::<grouping::Spec>(scan).leftmost),
            false => (specs(scan).0.keys.len(), specs(scan).1.leftmost),
        };
        scan_tuple::name_set_operation(scan, columns, leftmost);
    }

    fn begin<'e>(&self, node: &Started<'e>) -> Box<dyn Execution<'e> + 'e> {
        match node.scan().provider() == UNION {
            true => Box::new(GroupingRun::new(node)),
            false => Box::new(BuildProbe::new(node, specs(node.scan()).0)),
        }
    }

    fn explain<'a>(&self, scan: Pg<'a, CustomScan>, printer: &Printer<'a>) {
        if scan.provider() == UNION {
            return;
        }
        let (spec, own) = specs(scan);
        printer.text(c"Command", &own.command);
        printer.number(c"Hashed Input", None, spec.build_child as u64 + 1);
    }
}
