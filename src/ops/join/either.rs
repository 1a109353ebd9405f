//! An inner join on equalities that are joined by OR, as one join for each.
//!
//! ```sql
//! a JOIN b ON a.x = b.x OR a.y = b.y
//! a JOIN b ON a.x = b.x UNION ALL a JOIN b ON a.y = b.y AND (a.x = b.x) IS NOT TRUE
//! ```
//!
//! A pair comes from the first arm that holds for it, and from no other. Both sides are read once for each arm.

use pgrx::pg_sys::{self, Node, PlannerInfo, RTEKind, RangeTblEntry, RelOptInfo, SubPlan};

use super::clauses::JoinClauses;
use crate::analysis::effects::has_rechecks;
use crate::analysis::failure::can_fail;
use crate::analysis::{Reason, require};
use crate::expr::spellings::{arms, conjuncts};
use crate::pg::Pg;
use crate::pg::conditions::is_not_true;
use crate::pg::walk::any_node;

/// The conditions of each join, for one that has no key of its own.
pub fn split<'a>(
    root: Pg<'a, PlannerInfo>,
    sides: [Pg<'a, RelOptInfo>; 2],
    clauses: &JoinClauses<'a>,
) -> Result<Vec<JoinClauses<'a>>, Reason> {
    let joins_of = |&condition: &Pg<'a, Node>| {
        let (arms, others) = (arms(condition)?, clauses.residual.iter().copied().filter(|&other| other != condition));
        let joins = arms.iter().enumerate().map(|(index, &arm)| {
            let mut join = JoinClauses::of(root, sides, conjuncts(Some(arm)));
            join.residual.extend(arms[..index].iter().map(|&earlier| is_not_true(earlier)).chain(others.clone()));
            (!join.keys.is_empty()).then_some(join)
        });
        Some((condition, joins.collect::<Option<Vec<_>>>()?))
    };
    let (condition, joins) = clauses.residual.iter().find_map(joins_of).ok_or(Reason::NoEquality)?;
    require(!can_fail(condition), Reason::CouldFail)?;
    // EvalPlanQual gives a table's row to only one scan.
    require(!root.levels().any(|level| has_rechecks(level.parse())), Reason::ReadTwice)?;
    let mut tables = sides.iter().flat_map(|side| side.relids().members());
    let is_stored = |index| root.parse().rtable().numbered(index).is_some_and(is_repeatable);
    require(tables.all(is_stored) && !any_node(root.parse(), Pg::is::<SubPlan>), Reason::ReadTwice)?;
    Ok(joins)
}

/// Whether it gives the same rows when it is read twice, and its path can be made into a plan twice.
fn is_repeatable(entry: Pg<RangeTblEntry>) -> bool {
    let kinds = [pg_sys::RELKIND_RELATION, pg_sys::RELKIND_MATVIEW];
    match entry.rtekind() {
        RTEKind::RTE_RELATION => {
            kinds.contains(&(entry.relkind() as u8)) && !entry.inh() && entry.tablesample().is_none()
        }
        kind => kind == RTEKind::RTE_JOIN,
    }
}
