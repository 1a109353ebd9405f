//! What the planner tells the executor about a grouping node.

use pgrx::pg_sys::{Node, Oid, SortGroupClause};
use serde::{Deserialize, Serialize};

use super::function::Function;
use crate::expr::equality::{Equality, KeyEncoding};
use crate::pg::{Pg, sys};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Key {
    /// Its position among the child's columns.
    pub column: usize,
    pub equality: Equality,
}

impl Key {
    /// `None` unless values that the clause finds equal can be given equal bytes.
    pub fn equality(clause: Pg<SortGroupClause>, kind: Oid, collation: Oid) -> Option<Equality> {
        Equality::of(clause.eqop(), [kind; 2], collation)
            .filter(|equality| clause.hashable() && equality.encoding() != KeyEncoding::Hashed)
    }

    pub fn equality_of(clause: Pg<SortGroupClause>, expr: Pg<Node>) -> Option<Equality> {
        Self::equality(clause, expr.result_type(), sys::exprCollation(expr))
    }
}

/// As in ORDER BY.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Order {
    pub operator: Oid,
    pub collation: Oid,
    pub nulls_first: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Call {
    pub aggregate: Oid,
    pub function: Function,
    /// For `count(DISTINCT x)` and the like.
    pub distinct: Option<Equality>,
}

/// Grouping sets. The numbers are indexes of keys.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Sets {
    /// Empty for a plain GROUP BY.
    pub members: Vec<Vec<usize>>,
    /// The arguments of each call of GROUPING.
    pub tests: Vec<Vec<usize>>,
}

impl Sets {
    /// What a call of GROUPING gives for each set.
    pub(super) fn results(&self, test: usize) -> Vec<u64> {
        let bits =
            |set: &Vec<usize>| self.tests[test].iter().fold(0, |bits, key| bits << 1 | u64::from(!set.contains(key)));
        self.members.iter().map(bits).collect()
    }
}

/// The node's first list of expressions has an argument for each call. That is NULL for a row that is not to count.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Spec {
    pub keys: Vec<Key>,
    pub sets: Sets,
    /// For DISTINCT ON: a group's other columns are those of its first row in the order of these.
    pub order: Vec<(usize, Order)>,
    pub calls: Vec<Call>,
    /// There is no GROUP BY, so even an empty input has a group.
    pub is_plain: bool,
    /// For a UNION, the range table index of its leftmost input.
    pub leftmost: i32,
}

impl Spec {
    /// A plain GROUP BY is one set of all keys.
    pub fn sets(&self) -> Vec<Vec<usize>> {
        if self.sets.members.is_empty() { vec![Vec::from_iter(0..self.keys.len())] } else { self.sets.members.clone() }
    }
}
