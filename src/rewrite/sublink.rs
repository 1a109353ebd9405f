//! Recognising IN, NOT IN and EXISTS, and making the anti join that equals NOT IN.
//!
//! ```sql
//! WHERE x NOT IN (SELECT y FROM s)
//! WHERE NOT EXISTS (SELECT FROM s WHERE (x = y) IS NOT FALSE)
//! ```
//!
//! NOT IN is true just where `x = y` is false for every row of `s`.

use std::ptr::null_mut;

use pgrx::pg_sys::{self, FromExpr, Node, NodeTag, OpExpr, Param, Query, SubLink, SubLinkType, TargetEntry, Var};
use winnow_engine::join::MAX_KEYS;

use super::build::{add_condition, select_from};
use super::marker::make_marker;
use super::redundant;
use crate::analysis::effects::{has_row_bound, has_side_effects};
use crate::analysis::plans::comparisons;
use crate::analysis::{Reason, failure, require};
use crate::expr::equality::Equality;
use crate::pg::walk::{any_node, is_deeper_than, substitute};
use crate::pg::{List, Pg, Tree, compat, make, sys};

/// The planner takes more stack for an expression in a join than in a SubPlan.
const MAX_TREE_DEPTH: usize = 1000;
/// The role that privileges granted to everyone belong to.
const PUBLIC: pg_sys::Oid = pg_sys::InvalidOid;

/// `x IN (subquery)`, its negation, or `EXISTS (subquery)`.
pub struct Sublink<'a> {
    pub subquery: Pg<'a, Query>,
    /// One for each column, with a Param for the subquery's value. None for EXISTS.
    pub equalities: Vec<Pg<'a, OpExpr>>,
    /// It is `<> ALL`, which is true where the IN is false.
    pub is_negated: bool,
    pub is_correlated: bool,
}

pub fn refers_to_level<'a>(tree: impl Tree<'a>, level: i32) -> bool {
    sys::contain_vars_of_level(tree.tree(), level) || sys::contain_aggs_of_level(tree.tree(), level)
}

impl<'a> Sublink<'a> {
    pub fn recognise(link: Pg<'a, SubLink>) -> Result<Self, Reason> {
        let subquery = link.subselect().cast::<Query>().ok_or(Reason::NotServed)?;
        require(!is_deeper_than(link, MAX_TREE_DEPTH), Reason::TooDeep)?;
        let is_negated = link.subLinkType() == SubLinkType::ALL_SUBLINK;
        let is_test = matches!(link.subLinkType(), SubLinkType::ANY_SUBLINK | SubLinkType::EXISTS_SUBLINK);
        require(is_test || is_negated, Reason::NotServed)?;
        let equalities = equalities(link.testexpr(), is_negated).ok_or(Reason::Unhashable)?;
        let is_correlated = refers_to_level(subquery, 1);
        require(is_correlated || refers_to_level(link.testexpr(), 0), Reason::EvaluatedOnce)?;
        require(equalities.len() <= MAX_KEYS, Reason::TooManyColumns)?;
        require(!has_side_effects(link) && !subquery.hasModifyingCTE(), Reason::SideEffects)?;
        let is_nested = |node: Pg<Node>| matches!(node.tag(), NodeTag::T_SubLink | NodeTag::T_WindowFunc);
        let is_plain = !any_node(link.testexpr(), is_nested)
            && (!is_correlated || is_plain_select(subquery, equalities.is_empty()));
        // A join would drop the key of `x IN (SELECT y ... ORDER BY f(y))`, which stock computes, with a check of privileges.
        let mut hidden = subquery.targetList().iter().filter(|entry| entry.resjunk());
        let drops_work = is_correlated && !equalities.is_empty() && hidden.any(|entry| !entry.expr().is::<Var>());
        require(is_plain && !drops_work, Reason::Complex)?;
        Ok(Self { subquery, equalities, is_negated, is_correlated })
    }

    pub fn deep_copy(&self) -> Self {
        let equalities = self.equalities.iter().map(|equality| equality.deep_copy()).collect();
        Self { subquery: self.subquery.deep_copy(), equalities, ..*self }
    }

    /// All the equalities, with what `column` gives for each of the subquery's outputs.
    ///
    /// # Safety
    /// That must have the output's type.
    pub unsafe fn condition(
        &self,
        outputs: List<'a, TargetEntry>,
        mut column: impl FnMut(Pg<'a, TargetEntry>) -> Pg<'a, Node>,
    ) -> List<'a, Node> {
        let replace = |node: Pg<'a, Node>| {
            let param = node.cast::<Param>().filter(|param| param.paramkind() == pg_sys::ParamKind::PARAM_SUBLINK)?;
            Some(column(
                outputs
                    .iter()
                    .find(|entry| i32::from(entry.resno()) == param.paramid())
                    .expect("a column of the subquery"),
            ))
        };
        // SAFETY: the caller vouches for it.
        List::of(unsafe { substitute(List::from_iter(self.equalities.iter().copied()), replace) })
    }

    /// `NOT EXISTS (SELECT FROM subquery WHERE (x = y) IS NOT FALSE)`, which is true just where the IN is false.
    ///
    /// # Safety
    /// It takes the sublink's trees apart, so nothing else may use them.
    pub unsafe fn into_anti_join(self, marker: usize) -> Pg<'a, Node> {
        let mut subquery = self.subquery;
        // SAFETY: the caller vouches for it. What moves into a subquery moves one level down.
        unsafe {
            redundant::drop_all(subquery);
            self.equalities.iter().for_each(|equality| sys::IncrementVarSublevelsUp(equality.node(), 1, 0));
            let conditions = if self.is_correlated {
                // The planner makes a join only of an EXISTS whose own WHERE has all the outer references.
                let conditions = self.condition(subquery.targetList(), |output| output.expr().deep_copy());
                set!(subquery, targetList: null_mut(), distinctClause: null_mut(), sortClause: null_mut());
                conditions
            } else {
                let conditions =
                    self.condition(subquery.targetList(), |output| sys::makeVarFromTargetEntry(1, output).node());
                sys::IncrementVarSublevelsUp(subquery.node(), 1, 1);
                subquery = select_from(subquery);
                conditions
            };
            add_condition(subquery, make_marker(marker, sys::make_ands_explicit(conditions), true));
            let exists = make::<SubLink>();
            set!(exists, subLinkType: SubLinkType::EXISTS_SUBLINK, subselect: subquery.node().raw(), location: -1);
            sys::make_notclause(exists.node())
        }
    }
}

/// The columns' equalities in the test of an IN, or if `is_negated`, of a `<> ALL`.
pub fn equalities(test: Option<Pg<Node>>, is_negated: bool) -> Option<Vec<Pg<OpExpr>>> {
    comparisons(test, is_negated).into_iter().map(|comparison| equality(comparison.cast()?, is_negated)).collect()
}

/// A copy of the comparison as a hashable equality, if it is one or the negation of one.
fn equality(comparison: Pg<OpExpr>, is_negated: bool) -> Option<Pg<OpExpr>> {
    let written = comparison.opno();
    let operator = if is_negated { sys::op_strict(written).then(|| sys::get_negator(written))? } else { written };
    let types = comparison.args().exactly().filter(|_| operator != pg_sys::InvalidOid)?.map(Pg::result_type);
    let function = Equality::of(operator, types, comparison.inputcollid())?.function();
    // For `x <> ALL (S)` stock checks the right to call `<>`, and we that to call `=`. A plan can outlive a change of role.
    let is_public = |function| compat::may_execute(PUBLIC, function);
    (!is_negated || [sys::get_opcode(written), function].into_iter().all(is_public)).then(|| {
        let equality = comparison.deep_copy();
        // SAFETY: an operator and its negator take the same types.
        unsafe { set!(equality, opno: operator, opfuncid: function) };
        equality
    })
}

/// Whether a subquery is only FROM and WHERE, and refers to its parent at most in WHERE and its outputs.
/// If only its existence matters, it may have a positive LIMIT, as Django gives every `Exists()`.
pub fn is_plain_select(query: Pg<Query>, is_exists: bool) -> bool {
    let is_positive = |limit| failure::constant(limit).is_some_and(|limit| limit.constvalue().value() as i64 > 0);
    let limit_is_void = is_exists && query.limitOffset().is_none() && query.limitCount().is_some_and(is_positive);
    let clauses = [
        query.cteList().tree(),
        query.groupClause().tree(),
        query.groupingSets().tree(),
        query.setOperations(),
        query.havingQual(),
    ];
    // SAFETY: the copies are only walked, and outlive that.
    let from_is_correlated = || unsafe {
        let mut from = FromExpr { quals: null_mut(), ..*query.from().raw() };
        refers_to_level(Pg::new(&mut Query { targetList: null_mut(), jointree: &raw mut from, ..*query.raw() }), 1)
    };
    !(query.hasAggs() || query.hasWindowFuncs() || query.hasTargetSRFs() || query.hasDistinctOn())
        && (limit_is_void || !has_row_bound(query))
        && clauses.iter().all(Option::is_none)
        && !from_is_correlated()
}
