//! Recognising a subquery test, and making the anti join that equals NOT IN.

use std::ffi::CString;
use std::ptr::null_mut;

use pgrx::pg_sys::{
    self, BoolExpr, BoolExprType, Expr, FromExpr, List, Node, NodeTag, OpExpr, Param, Query, RangeTblEntry,
    RangeTblRef, SubLink, SubLinkType, TargetEntry,
};
use winnow_engine::MAX_KEYS;

use super::hazards::has_side_effects;
use super::marker::make_marker;
use super::needless;
use crate::pg::compat;
use crate::pg::equality::Equality;
use crate::pg::node::{Pg, append, cast, items, list_of, make, operands, pointers, type_of};
use crate::pg::reason::{Reason, require};
use crate::pg::sys;
use crate::pg::walk::{any_node, substitute};

/// The role that privileges granted to everyone belong to.
const PUBLIC: pg_sys::Oid = pg_sys::InvalidOid;

/// `x IN (subquery)`, its negation, or `EXISTS (subquery)`.
pub struct Test {
    pub subquery: Pg<Query>,
    /// One for each column, with a Param for the subquery's value. None for EXISTS.
    pub equalities: Vec<Pg<OpExpr>>,
    /// The sublink is `<> ALL`, which is true where the IN is false.
    pub is_negated: bool,
    pub is_correlated: bool,
}

pub fn refers_to_level(tree: *mut impl Sized, level: i32) -> bool {
    // SAFETY: these only walk the tree.
    unsafe { sys::contain_vars_of_level(tree.cast(), level) || sys::contain_aggs_of_level(tree.cast(), level) }
}

pub fn has_sublink(tree: *mut impl Sized) -> bool {
    any_node(tree, &mut |node| node.cast::<SubLink>().is_some())
}

impl Test {
    pub fn recognise(link: Pg<SubLink>) -> Result<Self, Reason> {
        let test = Self::recognise_after_grouping(link)?;
        require(test.is_correlated || refers_to_level(link.testexpr, 0), Reason::EvaluatedOnce)?;
        Ok(test)
    }

    pub fn recognise_after_grouping(link: Pg<SubLink>) -> Result<Self, Reason> {
        let subquery = cast::<Query>(link.subselect).ok_or(Reason::NotServed)?;
        let (connective, is_negated) = match link.subLinkType {
            SubLinkType::ANY_SUBLINK | SubLinkType::EXISTS_SUBLINK => (BoolExprType::AND_EXPR, false),
            SubLinkType::ALL_SUBLINK => (BoolExprType::OR_EXPR, true),
            _ => return Err(Reason::NotServed),
        };
        let comparisons: Vec<Pg<Node>> = match cast::<BoolExpr>(link.testexpr) {
            Some(all) if all.boolop == connective => items(all.args).collect(),
            _ => Pg::maybe(link.testexpr).into_iter().collect(),
        };
        let equalities = comparisons.into_iter().map(|comparison| equality(comparison.cast()?, is_negated));
        let equalities: Vec<_> = equalities.collect::<Option<_>>().ok_or(Reason::Unhashable)?;
        let is_correlated = refers_to_level(subquery.raw(), 1);
        require(is_correlated || !equalities.is_empty(), Reason::EvaluatedOnce)?;
        require(equalities.len() <= MAX_KEYS, Reason::TooManyColumns)?;
        require(!has_side_effects(link.node()) && !subquery.hasModifyingCTE, Reason::SideEffects)?;
        let mut is_nested = |node: Pg<Node>| matches!(node.tag(), NodeTag::T_SubLink | NodeTag::T_WindowFunc);
        let is_plain = !any_node(link.testexpr, &mut is_nested) && (!is_correlated || is_plain_select(subquery));
        // A join would drop the key of `x IN (SELECT y ... ORDER BY f(y))`, which stock computes, with a check of privileges.
        let mut hidden = items::<TargetEntry>(subquery.targetList).filter(|entry| entry.resjunk);
        let drops_work =
            is_correlated && !equalities.is_empty() && hidden.any(|entry| cast::<pg_sys::Var>(entry.expr).is_none());
        require(is_plain && !drops_work, Reason::Complex)?;
        Ok(Self { subquery, equalities, is_negated, is_correlated })
    }

    pub fn deep_copy(&self) -> Self {
        let equalities = self.equalities.iter().map(|equality| equality.deep_copy()).collect();
        Self { subquery: self.subquery.deep_copy(), equalities, ..*self }
    }

    /// Whether stock would hash the subquery, were it small enough.
    pub fn may_be_hashed(&self) -> bool {
        self.equalities.is_empty() || !(self.is_negated || self.is_correlated)
    }

    /// All the equalities, with the subquery's values as `column` gives them by number.
    pub fn condition(&self, mut column: impl FnMut(Pg<Param>) -> *mut Node) -> *mut List {
        substitute(list_of(self.equalities.iter().map(|equality| equality.raw())), &mut |node| {
            node.cast::<Param>().filter(|param| param.paramkind == pg_sys::ParamKind::PARAM_SUBLINK).map(&mut column)
        })
    }

    /// The subquery's output with this number.
    pub fn output(&self, param: Pg<Param>) -> Pg<TargetEntry> {
        items::<TargetEntry>(self.subquery.targetList)
            .find(|entry| i32::from(entry.resno) == param.paramid)
            .expect("a column of the subquery")
    }

    /// `NOT EXISTS (SELECT FROM subquery WHERE (x = y) IS NOT FALSE)`, which is true just where the IN is false.
    pub fn into_anti_join(self, marker: usize) -> Pg<Node> {
        self.not_exists(|conditions| {
            // SAFETY: the conditions are boolean expressions.
            make_marker(marker, unsafe { sys::make_ands_explicit(conditions) }, true).raw()
        })
    }

    /// `NOT EXISTS (SELECT FROM subquery WHERE ...)`, with a condition made of the equalities.
    pub fn not_exists(mut self, make_condition: impl FnOnce(*mut List) -> *mut Node) -> Pg<Node> {
        needless::drop_all(self.subquery);
        // SAFETY: the trees are our own copies. What moves into a subquery moves one level down.
        unsafe {
            self.equalities.iter().for_each(|equality| sys::IncrementVarSublevelsUp(equality.node(), 1, 0));
            let conditions = if self.is_correlated {
                // The planner makes a join only of an EXISTS whose own WHERE has all the outer references.
                let conditions = self.condition(|param| crate::pg::node::copy(self.output(param).expr).cast());
                (self.subquery.targetList, self.subquery.distinctClause, self.subquery.sortClause) =
                    (null_mut(), null_mut(), null_mut());
                conditions
            } else {
                let conditions =
                    self.condition(|param| sys::makeVarFromTargetEntry(1, self.output(param).raw()).cast());
                sys::IncrementVarSublevelsUp(self.subquery.node(), 1, 1);
                self.subquery = select_from(self.subquery);
                conditions
            };
            let mut from = Pg::of(self.subquery.jointree);
            from.quals = sys::make_and_qual(from.quals, make_condition(conditions));
            let mut exists = make::<SubLink>();
            (exists.subLinkType, exists.subselect, exists.location) =
                (SubLinkType::EXISTS_SUBLINK, self.subquery.node(), -1);
            Pg::of(sys::make_notclause(exists.raw().cast::<Expr>())).view()
        }
    }
}

/// A copy of the comparison as a hashable equality, if it is one or the negation of one.
fn equality(comparison: Pg<OpExpr>, is_negated: bool) -> Option<Pg<OpExpr>> {
    let mut equality = comparison.deep_copy();
    if is_negated {
        // SAFETY: these only read the catalogs.
        equality.opno = unsafe { Some(sys::get_negator(comparison.opno)).filter(|_| sys::op_strict(comparison.opno)) }?;
    }
    let types = operands(equality).filter(|_| equality.opno != pg_sys::InvalidOid)?.map(type_of);
    equality.opfuncid = Equality::of(equality.opno, types, equality.inputcollid)?.function;
    // For `x <> ALL (S)` stock checks the right to call `<>`, and we that to call `=`. A plan can outlive a change of role.
    let is_public = |function| compat::may_execute(PUBLIC, function);
    // SAFETY: this only reads the catalog.
    (!is_negated || [unsafe { sys::get_opcode(comparison.opno) }, equality.opfuncid].into_iter().all(is_public))
        .then_some(equality)
}

/// Adds OFFSET 0, so that the planner takes the subquery as it stands.
pub fn fence(mut query: Pg<Query>) {
    // SAFETY: this only allocates.
    query.limitOffset =
        unsafe { sys::makeConst(pg_sys::INT8OID, -1, pg_sys::InvalidOid, 8, 0.into(), false, true) }.cast();
    query.limitOption = pg_sys::LimitOption::LIMIT_OPTION_COUNT;
}

/// Whether a subquery is only FROM and WHERE, and refers to its parent at most in WHERE and its outputs.
pub fn is_plain_select(query: Pg<Query>) -> bool {
    let lists = [query.cteList, query.groupClause, query.groupingSets];
    let nodes = [query.setOperations, query.havingQual, query.limitOffset, query.limitCount];
    let mut from = FromExpr { quals: null_mut(), ..*Pg::of(query.jointree) };
    let mut from_only = Query { targetList: null_mut(), jointree: &raw mut from, ..*query };
    !(query.hasAggs || query.hasWindowFuncs || query.hasTargetSRFs || query.hasDistinctOn)
        && lists.iter().all(|list| list.is_null())
        && nodes.iter().all(|node| node.is_null())
        && !refers_to_level(&raw mut from_only, 1)
}

/// Adds a subquery to a range table, and returns a reference to it.
pub fn add_to_range_table(mut query: Pg<Query>, subquery: Pg<Query>) -> Pg<RangeTblRef> {
    // SAFETY: the parse state is only a place for the new entry.
    let entry: *mut RangeTblEntry = unsafe {
        let alias = sys::makeAlias(c"subquery".as_ptr(), null_mut());
        (*sys::addRangeTableEntryForSubquery(sys::make_parsestate(null_mut()), subquery.raw(), alias, false, false))
            .p_rte
    };
    query.rtable = append(query.rtable, entry);
    let mut reference = make::<RangeTblRef>();
    reference.rtindex = pointers::<Node>(query.rtable).len() as i32;
    reference
}

/// `SELECT FROM (subquery)`.
pub fn select_from(subquery: Pg<Query>) -> Pg<Query> {
    let (mut query, mut from) = (make::<Query>(), make::<FromExpr>());
    from.fromlist = list_of([add_to_range_table(query, subquery).raw()]);
    (query.commandType, query.canSetTag, query.jointree) = (pg_sys::CmdType::CMD_SELECT, true, from.raw());
    query
}

/// Adds a column to a subquery, and returns a reference to it for when the subquery has range table index `index`.
pub fn add_output(mut subquery: Pg<Query>, index: i32, expr: *mut Node) -> Pg<pg_sys::Var> {
    let number = pointers::<Node>(subquery.targetList).len() as i16 + 1;
    // SAFETY: these only allocate.
    unsafe {
        let entry = sys::makeTargetEntry(
            expr.cast(),
            number,
            sys::pstrdup(CString::new(format!("column{number}")).expect("no NUL").as_ptr()),
            false,
        );
        subquery.targetList = append(subquery.targetList, entry);
        Pg::of(sys::makeVarFromTargetEntry(index, entry))
    }
}

/// The parts of a condition that are joined by AND, however they are nested.
pub fn conjuncts(condition: *mut Node) -> Vec<Pg<Node>> {
    let (mut parts, mut pending) = (Vec::new(), Vec::from_iter(Pg::maybe(condition)));
    while let Some(part) = pending.pop() {
        match part.cast::<BoolExpr>().filter(|all| all.boolop == BoolExprType::AND_EXPR) {
            Some(all) => pending.extend(items(all.args).rev()),
            None => parts.push(part),
        }
    }
    parts
}
