//! GROUP BY, and aggregates without it.

use pgrx::pg_sys::{Aggref, GroupingFunc, Node};

use super::site::{Proposal, Site};
use super::{AGGREGATE, sets};
use crate::analysis::estimates::cost_of;
use crate::analysis::{Reason, require};
use crate::grouping::{Call, Spec, argument_of};
use crate::node::path::Offers;
use crate::pg::walk::each_node;
use crate::pg::{List, Pg, Tree, compat, sys};

/// Each aggregate is compared with those before it, and holds columns of its own.
const MAX_CALLS: usize = 256;
/// The input is fed once for each DISTINCT argument, with a column for each.
const MAX_DISTINCT_ARGUMENTS: usize = 4;

pub fn offer_paths<'a>(site: Site<'a>, offers: &mut Offers<'a>) {
    let query = site.root.parse();
    let kind = if query.groupClause().is_empty() && query.groupingSets().is_empty() { "aggregate" } else { "GROUP BY" };
    site.offer((AGGREGATE, kind), || propose(site), offers);
}

fn propose(site: Site) -> Result<Proposal, Reason> {
    let (root, query, target) = (site.root, site.root.parse(), site.relation.reltarget());
    let having = List::of(query.havingQual());
    let outputs = [target.exprs().tree(), having.tree()];
    let (mut uses, mut tests) = (Vec::new(), Vec::new());
    for tree in outputs {
        each_node(tree, |node| {
            uses.extend(node.cast::<Aggref>());
            tests.extend(node.cast::<GroupingFunc>());
        });
    }
    let mut aggregates: Vec<Pg<Aggref>> = Vec::new();
    for call in uses {
        if !aggregates.iter().any(|known| sys::equal(known.node(), call.node())) {
            aggregates.push(call);
        }
        require(aggregates.len() <= MAX_CALLS, Reason::TooManyAggregates)?;
    }
    let repeats = |index: usize, call: Pg<Aggref>| {
        let is_alike =
            |other: &Pg<Aggref>| !other.aggdistinct().is_empty() && sys::equal(argument_of(*other), argument_of(call));
        aggregates[..index].iter().any(is_alike)
    };
    let distinct =
        aggregates.iter().enumerate().filter(|&(index, &call)| !call.aggdistinct().is_empty() && !repeats(index, call));
    require(distinct.take(MAX_DISTINCT_ARGUMENTS + 1).count() <= MAX_DISTINCT_ARGUMENTS, Reason::TooManyAggregates)?;
    let calls = aggregates.iter().map(|&call| Call::of(call)).collect::<Option<_>>().ok_or(Reason::OtherAggregate)?;
    let clauses = compat::group_clauses(root);
    let keys = site.keys(clauses)?;
    require(tests.len() <= MAX_CALLS, Reason::TooManyAggregates)?;
    let sets = sets::of(site, (clauses, &keys), outputs, &tests)?;
    let results = tests.into_iter().map(Pg::node).chain(aggregates.iter().map(|call| call.node())).collect();
    // Stock tests the cheaper conditions first: `sum(a) / sum(b) > 1 AND sum(b) <> 0` does not divide by zero.
    let mut filter =
        Vec::from_iter(having.iter().map(|clause| (cost_of(root, List::from_iter([clause])).per_tuple, clause)));
    filter.sort_by(|a, b| a.0.total_cmp(&b.0));
    let arguments: List<Node> = aggregates.iter().map(|&call| argument_of(call)).collect();
    Ok(Proposal {
        spec: Spec { keys, sets, calls, is_plain: query.groupClause().is_empty(), ..Spec::default() },
        target,
        exprs: vec![arguments, results, sets::spellings(site, clauses)],
        filter: filter.into_iter().map(|(_, clause)| clause).collect(),
        is_parallel_safe: true,
    })
}
