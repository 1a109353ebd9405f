//! ROLLUP, CUBE and GROUPING SETS. Each batch is grouped once for each set, with NULL for the keys that it lacks.

use pgrx::pg_sys::{Aggref, GroupingFunc, Node, SortGroupClause, Var};

use super::site::Site;
use crate::analysis::{Reason, require};
use crate::grouping::{Key, Sets};
use crate::pg::walk::{any_node, search};
use crate::pg::{List, Pg, compat, sys};

/// The keys as the query's outputs have them. There are none without grouping sets.
pub fn spellings<'a>(site: Site<'a>, clauses: List<'a, SortGroupClause>) -> List<'a, Node> {
    let clauses = clauses.iter().filter(|_| !site.root.parse().groupingSets().is_empty());
    clauses.map(|clause| sys::get_sortgroupclause_expr(clause, site.root.processed_tlist())).collect()
}

/// `keys` are those of the clauses. `tests` are the calls of GROUPING in the outputs.
pub fn of<'a>(
    site: Site<'a>,
    (clauses, keys): (List<'a, SortGroupClause>, &[Key]),
    outputs: [Option<Pg<'a, Node>>; 2],
    tests: &[Pg<GroupingFunc>],
) -> Result<Sets, Reason> {
    let sets = site.root.parse().groupingSets();
    if sets.is_empty() {
        return require(tests.is_empty(), Reason::GroupingSets).map(|()| Sets::default());
    }
    // An output finds its key in the scan tuple by being equal to it, which cannot tell `1` from `1`.
    let is_recognisable = |(index, key): (usize, &Key)| {
        any_node(site.columns().exprs().get(key.column), Pg::is::<Var>)
            && keys[..index].iter().all(|other| other.column != key.column)
    };
    require(keys.iter().enumerate().all(is_recognisable), Reason::GroupingSets)?;
    let spelt = spellings(site, clauses);
    let is_misspelt = |output: Option<Pg<'a, Node>>| {
        search(output, |node, walk| {
            if node.is::<Aggref>() || node.is::<GroupingFunc>() || spelt.iter().any(|key| sys::equal(key, node)) {
                return false;
            }
            walk.descend(node);
            let is_alike = |key: Pg<Node>| {
                key.tag() == node.tag() && sys::equal(key, compat::before_grouping_sets(site.root, node))
            };
            keys.iter().filter_map(|key| site.columns().exprs().get(key.column)).any(is_alike)
        })
    };
    require(!outputs.into_iter().any(is_misspelt), Reason::GroupingSets)?;
    let keys_of = |refs: &[i32]| {
        let position = |&label: &i32| clauses.iter().position(|clause| clause.tleSortGroupRef() as i32 == label);
        refs.iter().map(position).collect::<Option<Vec<usize>>>().ok_or(Reason::GroupingSets)
    };
    // The planner has expanded them to lists of labels, with the shortest first.
    let members = sets.entries().rev().map(|set| keys_of(&set.map_or(Vec::new(), Pg::integers)));
    Ok(Sets {
        members: members.collect::<Result<_, _>>()?,
        tests: tests.iter().map(|test| keys_of(&test.refs())).collect::<Result<_, _>>()?,
    })
}
