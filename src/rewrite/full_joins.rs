//! A FULL JOIN that has a plan only thanks to a condition above it.
//!
//! ```sql
//! SELECT FROM a FULL JOIN b ON a.x < b.x WHERE a.k = outer.k
//! ```
//!
//! The planner raises an error for a FULL JOIN with no equality, unless a strict condition makes it a LEFT JOIN first.
//! The rules move and replace conditions, so none is used in such a statement.

use pgrx::pg_sys::{JoinExpr, JoinType, Node, OpExpr, Query, SubLink};

use super::build::members;
use super::readers::tables_in;
use crate::analysis::effects::has_side_effects;
use crate::expr::spellings::conjuncts;
use crate::pg::walk::any_node;
use crate::pg::{Pg, Tree, sys};

pub fn needs_reduction(statement: Pg<Query>) -> bool {
    let is_full = |join: &Pg<JoinExpr>| join.jointype() == JoinType::JOIN_FULL;
    any_node(statement, |node| node.cast().filter(is_full).is_some_and(|join| !has_equality(join)))
}

fn has_equality(join: Pg<JoinExpr>) -> bool {
    let [left, right] = [join.larg(), join.rarg()].map(|side| members(side.tree()));
    let reads_only = |value: Pg<Node>, side: &[i32]| {
        let tables = tables_in(value);
        !tables.is_empty() && tables.iter().all(|table| side.contains(table))
    };
    conjuncts(join.quals()).into_iter().filter_map(Pg::cast::<OpExpr>).any(|test| {
        test.args().exactly().is_some_and(|[a, b]| {
            sys::op_hashjoinable(test.opno(), a.result_type())
                && [(a, b), (b, a)].into_iter().any(|(a, b)| reads_only(a, &left) && reads_only(b, &right))
                && !any_node(test, Pg::is::<SubLink>)
                && !has_side_effects(test)
        })
    })
}
