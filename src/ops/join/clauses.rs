//! Sorting a join's conditions into keys, a residual, and a filter on its result.

use pgrx::pg_sys::{self, BoolTestType, BooleanTest, JoinPathExtraData, Node, PlannerInfo, RelOptInfo, RestrictInfo};
use winnow_engine::join::{MAX_KEYS, NullRule};

use super::shape::{INNER, JoinType, OUTER};
use crate::analysis::failure::can_fail;
use crate::expr::equality::Equality;
use crate::expr::spellings::Compared;
use crate::pg::conditions::is_not_false;
use crate::pg::{Pg, sys};
use crate::rewrite::marker::marker_of;

pub struct JoinKey<'a> {
    pub equality: Equality,
    pub nulls: NullRule,
    /// For the outer and the inner side.
    pub exprs: [Pg<'a, Node>; 2],
    pub outer_is_left: bool,
}

#[derive(Default)]
pub struct JoinClauses<'a> {
    pub keys: Vec<JoinKey<'a>>,
    /// The other conditions that decide whether two rows match.
    pub residual: Vec<Pg<'a, Node>>,
    /// Conditions on the rows of an outer join after NULLs have been added.
    pub filter: Vec<Pg<'a, Node>>,
    pub has_unhashable_equality: bool,
}

struct Sorter<'a> {
    root: Pg<'a, PlannerInfo>,
    sides: [Pg<'a, RelOptInfo>; 2],
    /// The plain equalities leave an outer row at most one match.
    is_unique: bool,
    clauses: JoinClauses<'a>,
}

impl<'a> JoinClauses<'a> {
    /// Conditions with no columns are left out: the planner puts those above the node.
    pub fn sort(
        root: Pg<'a, PlannerInfo>,
        joined: Pg<'a, RelOptInfo>,
        sides: [Pg<'a, RelOptInfo>; 2],
        join_type: JoinType,
        extra: Pg<'a, JoinPathExtraData>,
    ) -> Self {
        let mut conditions: Vec<_> =
            extra.restrictlist().iter().filter(|condition| !condition.pseudoconstant()).collect();
        // Stock evaluates conditions in this order too.
        let rank = |condition: &Pg<'a, RestrictInfo>| {
            let mut cost = pg_sys::QualCost::default();
            sys::cost_qual_eval_node(&mut cost, condition.node(), root);
            (condition.security_level(), cost.per_tuple.to_bits())
        };
        conditions.sort_by_cached_key(rank);

        let mut sorter = Sorter { root, sides, is_unique: extra.inner_unique(), clauses: Self::default() };
        let is_outer_join = !matches!(join_type, JoinType::Inner | JoinType::Semi);
        for condition in conditions {
            let clause = condition.clause();
            if is_outer_join && (condition.is_pushed_down() || !condition.required_relids().is_subset(joined.relids()))
            {
                sorter.clauses.filter.push(clause);
                continue;
            }
            let test = clause.cast::<BooleanTest>().filter(|_| matches!(join_type, JoinType::Anti | JoinType::Mark));
            match test {
                Some(test) if test.booltesttype() == BoolTestType::IS_NOT_FALSE => {
                    sorter.add_parts(test, NullRule::MatchesAnything)
                }
                Some(test) if marker_of(condition).is_some() => sorter.add_parts(test, NullRule::MatchesNothing),
                _ => sorter.add(clause, NullRule::MatchesNothing),
            }
        }
        sorter.clauses
    }

    /// For an inner join with these conditions, in this order.
    pub fn of(root: Pg<'a, PlannerInfo>, sides: [Pg<'a, RelOptInfo>; 2], conditions: Vec<Pg<'a, Node>>) -> Self {
        let mut sorter = Sorter { root, sides, is_unique: false, clauses: Self::default() };
        conditions.into_iter().for_each(|clause| sorter.add(clause, NullRule::MatchesNothing));
        sorter.clauses
    }
}

impl<'a> Sorter<'a> {
    /// `(a AND b) IS NOT FALSE` is `a IS NOT FALSE AND b IS NOT FALSE`, and likewise for IS TRUE.
    fn add_parts(&mut self, test: Pg<'a, BooleanTest>, nulls: NullRule) {
        sys::make_ands_implicit(test.arg()).iter().for_each(|part| self.add(part, nulls));
    }

    fn add(&mut self, clause: Pg<'a, Node>, nulls: NullRule) {
        if let Some(key) = Compared::of(clause).and_then(|compared| self.make_key(compared, nulls)) {
            self.clauses.keys.push(key);
        } else if nulls == NullRule::MatchesAnything {
            self.clauses.residual.push(is_not_false(clause));
        } else {
            self.clauses.residual.push(clause);
        }
    }

    fn make_key(&mut self, compared: Compared<'a>, nulls: NullRule) -> Option<JoinKey<'a>> {
        let Compared { operation, sides: [left, right], matches_null } = compared;
        // Stock computes the sides of a NULL-safe test only for the pairs that reach it.
        let is_declined =
            matches_null && (nulls == NullRule::MatchesAnything || self.is_unique || can_fail(left) || can_fail(right));
        (!is_declined && self.clauses.keys.len() < MAX_KEYS).then_some(())?;
        let outer_is_left = match [left, right].map(|expr| self.side_of(expr)) {
            [Some(OUTER), Some(INNER)] => true,
            [Some(INNER), Some(OUTER)] => false,
            _ => return None,
        };
        let Some(equality) =
            Equality::of(operation.opno(), [left, right].map(Pg::result_type), operation.inputcollid())
        else {
            self.clauses.has_unhashable_equality |= sys::get_oprrest(operation.opno()).to_u32() == pg_sys::F_EQSEL;
            return None;
        };
        Some(JoinKey {
            equality,
            nulls: if matches_null { NullRule::MatchesNull } else { nulls },
            exprs: if outer_is_left { [left, right] } else { [right, left] },
            outer_is_left,
        })
    }

    fn side_of(&self, expr: Pg<'a, Node>) -> Option<usize> {
        let relations = sys::pull_varnos(Some(self.root), Some(expr));
        self.sides.iter().position(|side| !relations.is_empty() && relations.is_subset(side.relids()))
    }
}
