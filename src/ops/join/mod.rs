//! Joins: inner and outer, semi and anti, and those that stand for NOT IN or for a sublink used as a value.
//!
//! Each kind has a file with its NULL table and the cases that it declines: [`not_in`], [`semi`], [`mark`] and
//! [`plain`]. All leave to stock volatile functions, row locks below the join, and LATERAL references.
//! [`site`] offers paths for them, and for an inner join on [`either`] of several keys.
//! In the finished plan, [`filters`], [`few_rows`], [`hash_joins`] and [`loops`] add more.

mod clauses;
mod either;
mod estimate;
mod few_rows;
mod filters;
mod hash_joins;
mod loops;
mod mark;
mod not_in;
mod plain;
mod semi;
mod shape;
mod site;

use std::ffi::CStr;

use pgrx::pg_sys::CustomScan;
use serde::{Deserialize, Serialize};
use winnow_engine::join::NullRule;

use crate::analysis::Reason;
use crate::analysis::sites::Sites;
use crate::build_probe::{Adaptive, BuildProbe, Exprs, KeySpec, Spec, scan_tuple};
use crate::in_place;
use crate::in_place::edit::Editor;
use crate::node::explain::{Comparison, Printer};
use crate::node::path::Offers;
use crate::node::plan::{NewPlan, spec_of};
use crate::node::{Execution, Operator, Started};
use crate::pg::{PathSite, Pg};
use crate::rewrite::marker;
pub use few_rows::is_all_of as only_tests_few_rows;
use shape::{JoinType, Proposal, Shape};

pub struct Join;

#[derive(Serialize, Deserialize)]
struct JoinSpec {
    /// The marker of the sublink that the join stands for.
    marker: Option<usize>,
    /// The join as the query has it, where the node's name does not say.
    join_type: Option<String>,
}

fn specs(scan: Pg<CustomScan>) -> (Spec, JoinSpec) {
    spec_of(scan)
}

/// The ways in which the engine could run a join.
fn propose(shape: &Shape) -> Result<Vec<Proposal>, Reason> {
    match shape.join_type {
        JoinType::Anti if shape.is_rewritten || shape.null_aware_keys > 0 => not_in::propose(shape),
        JoinType::Semi | JoinType::Anti => semi::propose(shape),
        JoinType::Mark => mark::propose(shape),
        JoinType::Inner | JoinType::Left | JoinType::Right | JoinType::Full => plain::propose(shape),
    }
}

impl Operator for Join {
    fn node_names(&self) -> &'static [&'static CStr] {
        &[
            not_in::NAME,
            semi::SEMI,
            semi::SEMI_REVERSE,
            semi::ANTI,
            semi::ANTI_REVERSE,
            plain::NAME,
            mark::NAME,
            loops::NAME,
        ]
    }

    fn offer_paths<'a>(&self, site: &PathSite<'a>, offers: &mut Offers<'a>) {
        if let PathSite::Join(call) = *site {
            site::offer_paths(call, offers);
        }
    }

    fn complete_plan(&self, plan: NewPlan) {
        scan_tuple::describe_join(plan);
        specs(plan.scan).1.marker.into_iter().for_each(|number| marker::note_planned(plan.root, number));
    }

    fn edit_plan(&self, sites: &mut Sites) {
        let filters = filters::find(sites);
        let mut tests = Vec::from_iter(sites.subplans().filter_map(|(_, calls)| few_rows::find(sites, calls)));
        let is_wanted = |site| hash_joins::is_wanted(site) || loops::is_wanted(sites, site);
        if filters.iter().all(Option::is_none) && tests.is_empty() && !sites.nodes.iter().any(is_wanted) {
            return;
        }
        let mut editor = Editor::new(sites.statement);
        // A node's inputs come after it, and must be served before they move.
        for (index, (site, filter)) in sites.nodes.iter().zip(filters).enumerate().rev() {
            match tests.iter().position(|test| test.site() == index) {
                Some(test) => few_rows::join(&mut editor, site, tests.swap_remove(test)),
                None => filter.into_iter().for_each(|filter| filters::join(&mut editor, site, filter)),
            }
            hash_joins::replace(&mut editor, sites, site);
            loops::adapt(&mut editor, sites, site);
        }
        *sites = sites.again();
    }

    fn begin<'e>(&self, node: &Started<'e>) -> Box<dyn Execution<'e> + 'e> {
        let spec = specs(node.scan()).0;
        match spec.switching {
            Some(switching) => Box::new(Adaptive::new(node, spec, switching)),
            None => Box::new(BuildProbe::new(node, spec)),
        }
    }

    fn explain<'a>(&self, scan: Pg<'a, CustomScan>, printer: &Printer<'a>) {
        let ((spec, own), exprs) = (specs(scan), Exprs::of(scan));
        own.join_type.iter().for_each(|join_type| printer.text(c"Join Type", join_type));
        for (label, is_null_aware) in [(c"NULL-Aware Keys", true), (c"Keys", false)] {
            let keys = spec.keys.iter().zip(exprs.keys[0].iter().zip(exprs.keys[1].iter()));
            let keys = keys.filter(|(key, _)| (key.nulls == NullRule::MatchesAnything) == is_null_aware);
            let comparisons = keys.map(|(key, (build, probe))| Comparison {
                operator: key.equality.operator(),
                arguments: if key.build_is_left { [build, probe] } else { [probe, build] },
                matches_null: key.nulls == NullRule::MatchesNull,
                arm: 0,
            });
            printer.comparisons(label, comparisons);
        }
        printer.conditions(c"Join Filter", exprs.residual);
        if spec.switching.is_none() {
            printer.number(c"Hashed Input", None, spec.build_child as u64 + 1);
        }
    }
}

/// The side that a loop would read again is the build side.
fn spec_of_key(key: in_place::Key) -> KeySpec {
    KeySpec { equality: key.equality, nulls: key.nulls(), build_is_left: key.stored_is_left }
}
