//! Sorting a join's conditions into keys, a residual, and a filter on its result.

use pgrx::pg_sys::{self, BoolTestType, BooleanTest, List, Node, OpExpr, PlannerInfo, RelOptInfo, RestrictInfo};
use winnow_engine::{MAX_KEYS, NullRule};

use super::marker::marker_of;
use crate::pg::equality::Equality;
use crate::pg::node::{Pg, is_empty, is_subset, items, make, operands, type_of};
use crate::pg::operator::{INNER, JoinType, OUTER};
use crate::pg::sys;

pub struct JoinKey {
    pub equality: Equality,
    pub nulls: NullRule,
    /// For the outer and the inner side.
    pub exprs: [Pg<Node>; 2],
    pub outer_is_left: bool,
}

#[derive(Default)]
pub struct JoinClauses {
    pub keys: Vec<JoinKey>,
    /// The other conditions that decide whether two rows match.
    pub residual: Vec<Pg<Node>>,
    /// Conditions on the rows of an outer join after NULLs have been added.
    pub filter: Vec<Pg<Node>>,
    pub has_unhashable_equality: bool,
}

struct Sorter {
    root: Pg<PlannerInfo>,
    sides: [Pg<RelOptInfo>; 2],
    clauses: JoinClauses,
}

impl JoinClauses {
    /// Conditions with no columns are left out: the planner puts those above the node.
    pub fn sort(
        root: Pg<PlannerInfo>,
        joined: Pg<RelOptInfo>,
        sides: [Pg<RelOptInfo>; 2],
        join_type: JoinType,
        conditions: *mut List,
    ) -> Self {
        let mut conditions: Vec<_> =
            items::<RestrictInfo>(conditions).filter(|condition| !condition.pseudoconstant).collect();
        // Stock evaluates conditions in this order too.
        let rank = |condition: &Pg<RestrictInfo>| {
            let mut cost = pg_sys::QualCost::default();
            // SAFETY: the condition is an expression of this query level.
            unsafe { sys::cost_qual_eval_node(&mut cost, condition.node(), root.raw()) };
            (condition.security_level, cost.per_tuple.to_bits())
        };
        conditions.sort_by_cached_key(rank);

        let mut sorter = Sorter { root, sides, clauses: Self::default() };
        let is_outer_join = !matches!(join_type, JoinType::Inner | JoinType::Semi);
        for condition in conditions {
            let clause = Pg::of(condition.clause).view::<Node>();
            if is_outer_join && (condition.is_pushed_down || !is_subset(condition.required_relids, joined.relids)) {
                sorter.clauses.filter.push(clause);
                continue;
            }
            let test = clause.cast::<BooleanTest>().filter(|_| matches!(join_type, JoinType::Anti | JoinType::Mark));
            match test {
                Some(test) if test.booltesttype == BoolTestType::IS_NOT_FALSE => {
                    sorter.add_parts(test, NullRule::MatchesAnything)
                }
                Some(test) if marker_of(condition).is_some() => sorter.add_parts(test, NullRule::MatchesNothing),
                _ => sorter.add(clause, NullRule::MatchesNothing),
            }
        }
        sorter.clauses
    }
}

impl Sorter {
    /// `(a AND b) IS NOT FALSE` is `a IS NOT FALSE AND b IS NOT FALSE`, and likewise for IS TRUE.
    fn add_parts(&mut self, test: Pg<BooleanTest>, nulls: NullRule) {
        // SAFETY: the argument is a boolean expression.
        items(unsafe { sys::make_ands_implicit(test.arg) }).for_each(|part| self.add(part, nulls));
    }

    fn add(&mut self, clause: Pg<Node>, nulls: NullRule) {
        if let Some(key) = clause.cast().and_then(|operation| self.make_key(operation, nulls)) {
            self.clauses.keys.push(key);
        } else if nulls == NullRule::MatchesAnything {
            let mut test = make::<BooleanTest>();
            (test.arg, test.booltesttype, test.location) = (clause.raw().cast(), BoolTestType::IS_NOT_FALSE, -1);
            self.clauses.residual.push(test.view());
        } else {
            self.clauses.residual.push(clause);
        }
    }

    fn make_key(&mut self, operation: Pg<OpExpr>, nulls: NullRule) -> Option<JoinKey> {
        let [left, right] = operands(operation).filter(|_| self.clauses.keys.len() < MAX_KEYS)?;
        let outer_is_left = match [left, right].map(|expr| self.side_of(expr)) {
            [Some(OUTER), Some(INNER)] => true,
            [Some(INNER), Some(OUTER)] => false,
            _ => return None,
        };
        let Some(equality) = Equality::of(operation.opno, [left, right].map(type_of), operation.inputcollid) else {
            // SAFETY: this only reads the catalog.
            self.clauses.has_unhashable_equality |=
                unsafe { sys::get_oprrest(operation.opno) }.to_u32() == pg_sys::F_EQSEL;
            return None;
        };
        Some(JoinKey {
            equality,
            nulls,
            exprs: if outer_is_left { [left, right] } else { [right, left] },
            outer_is_left,
        })
    }

    fn side_of(&self, expr: Pg<Node>) -> Option<usize> {
        // SAFETY: this only walks the expression.
        let relations = unsafe { sys::pull_varnos(self.root.raw(), expr.raw()) };
        self.sides.iter().position(|side| !is_empty(relations) && is_subset(relations, side.relids))
    }
}
