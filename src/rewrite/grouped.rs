//! A correlated aggregate, grouped once and joined.
//!
//! ```sql
//! WHERE x > (SELECT 2 * avg(y) + count(*) FROM s WHERE s.k = t.k AND a)
//! LEFT JOIN (SELECT k, avg(y), count(*) FROM s WHERE a GROUP BY k) g ON g.k = t.k WHERE x > 2 * g.avg + coalesce(g.count, 0)
//! ```
//!
//! The rows of `s` that a row of `t` asks for are exactly one group, or none, so the join returns each row of `t` once.
//! Over no rows, `count` is zero and the other aggregates are NULL, as the join's columns then are.

use std::mem::discriminant;
use std::ptr::null_mut;

use pgrx::pg_sys::{self, Aggref, Node, NodeTag, Oid, OpExpr, Query, SortGroupClause, SubLink, SubLinkType, Var};

use super::build::{add_output, from_outer_join, left_join};
use super::sublink::{is_plain_select, refers_to_level};
use crate::analysis::effects::has_side_effects;
use crate::analysis::failure::can_fail;
use crate::expr::equality::{Equality, KeyEncoding};
use crate::expr::spellings::conjuncts;
use crate::pg::walk::{any_node, each_node, substitute};
use crate::pg::{List, Pg, Slot, make, sys};

/// These give NULL for no rows, but for the first.
const AGGREGATES: [&str; 8] = ["count", "sum", "avg", "min", "max", "bool_and", "bool_or", "every"];

/// A condition `inner = outer`.
struct Key<'a> {
    test: Pg<'a, OpExpr>,
    /// The position of the subquery's side among its arguments.
    inner: usize,
    /// The inner side's own `=` and `<`.
    operators: [Oid; 2],
}

pub struct Grouped<'a> {
    subquery: Pg<'a, Query>,
    output: Pg<'a, Node>,
    keys: Vec<Key<'a>>,
    /// The other conditions.
    local: Vec<Pg<'a, Node>>,
}

/// Grouping by the inner side must put together just the values that the test finds equal to one outer value.
fn key_of(condition: Pg<Node>) -> Option<Key> {
    let test = condition.cast::<OpExpr>().filter(|_| !any_node(condition, Pg::is::<SubLink>))?;
    let sides = test.args().exactly::<2>()?;
    let inner = usize::from(refers_to_level(sides[0], 1));
    let (own, outer) = (sides[inner], sides[1 - inner]);
    (refers_to_level(own, 0) && !refers_to_level(own, 1) && !refers_to_level(outer, 0) && !can_fail(outer))
        .then_some(())?;
    let wanted = pg_sys::TYPECACHE_EQ_OPR | pg_sys::TYPECACHE_LT_OPR;
    // SAFETY: an entry of the type cache is never freed.
    let kind = unsafe { *sys::lookup_type_cache(own.result_type(), wanted as i32) };
    let operators = Some([kind.eq_opr, kind.lt_opr]).filter(|operators| !operators.contains(&pg_sys::InvalidOid))?;
    let tested = Equality::of(test.opno(), sides.map(Pg::result_type), test.inputcollid())?.encoding();
    let grouped = Equality::of(operators[0], [own.result_type(); 2], sys::exprCollation(own))?.encoding();
    (discriminant(&tested) == discriminant(&grouped) && tested != KeyEncoding::Hashed).then_some(Key {
        test,
        inner,
        operators,
    })
}

fn is_known(call: Pg<Aggref>) -> bool {
    call.aggfnoid().to_u32() < pg_sys::FirstGenbkiObjectId
        && AGGREGATES.contains(&&*sys::function_name(call.aggfnoid()))
        && call.agglevelsup() == 0
        && !refers_to_level(call, 1)
}

impl<'a> Grouped<'a> {
    /// The sublink must refer to no level above its own.
    pub fn recognise(link: Pg<'a, SubLink>) -> Option<Self> {
        let subquery = link.subquery();
        let [output] = subquery.targetList().exactly().filter(|_| link.subLinkType() == SubLinkType::EXPR_SUBLINK)?;
        let is_unknown = |node: Pg<Node>| match node.cast::<Aggref>() {
            Some(call) => !is_known(call),
            None => matches!(node.tag(), NodeTag::T_SubLink | NodeTag::T_GroupingFunc),
        };
        // SAFETY: the copy is only walked, and outlives that.
        let is_plain = || unsafe { is_plain_select(Pg::new(&mut Query { hasAggs: false, ..*subquery.raw() }), false) };
        (subquery.hasAggs() && !any_node(output, is_unknown) && is_plain() && !has_side_effects(link)).then_some(())?;
        let (correlated, local): (Vec<_>, Vec<_>) =
            conjuncts(subquery.from().quals()).into_iter().partition(|&condition| refers_to_level(condition, 1));
        let keys: Vec<Key> = correlated.into_iter().map(key_of).collect::<Option<_>>()?;
        (!keys.is_empty()).then_some(Self { subquery, output: output.expr(), keys, local })
    }

    /// A copy of the subquery with only what would be computed for groups that nobody asks for.
    pub fn groups(&self) -> Pg<'a, Query> {
        let (copy, mut calls) = (self.subquery.deep_copy(), Vec::new());
        each_node(self.output, |node| calls.extend(node.cast::<Aggref>()));
        // SAFETY: the copy is only walked.
        unsafe {
            set!(copy, targetList: null_mut());
            calls.into_iter().for_each(|call| _ = add_output(copy, 1, call.node()));
        }
        copy
    }

    /// Joins `rows` to the groups, and returns the expression that stands for the sublink.
    ///
    /// # Safety
    /// `rows` must be a part of the query's FROM, and nothing else use the sublink's trees.
    pub unsafe fn join(self, query: Pg<'a, Query>, rows: Slot<'a>) -> Pg<'a, Node> {
        let (Self { subquery, output, keys, local }, index) = (self, query.rtable().len() as i32 + 1);
        // SAFETY: the caller vouches for it. What leaves the subquery moves one level up, and reads its new outputs.
        unsafe {
            set!(subquery, targetList: null_mut(), distinctClause: null_mut(), sortClause: null_mut());
            set!(subquery.from(), quals: sys::make_ands_explicit(local.into_iter().collect()).raw());
            let lift = |node: Pg<'a, Node>| {
                let var = node.cast::<Var>()?.deep_copy();
                set!(var, varlevelsup: var.varlevelsup() - 1);
                Some(var.node())
            };
            let tests =
                List::from_iter((1..).zip(keys).map(|(number, Key { test, inner, operators: [eqop, sortop] })| {
                    let (clause, sides) = (make::<SortGroupClause>(), Vec::from_iter(test.args().slots()));
                    let column = add_output(subquery, index, sides[inner].get().expect("an argument"));
                    set!(subquery.targetList().numbered(number).expect("the new output"), ressortgroupref: number);
                    set!(clause, tleSortGroupRef: number, eqop: eqop, sortop: sortop, hashable: true);
                    set!(subquery, groupClause: subquery.groupClause().append(clause).raw());
                    sides[inner].set(column);
                    sides[1 - inner].set(substitute(sides[1 - inner].get(), lift));
                    test.node()
                }));
            let value = substitute(output, |node| {
                let Some(call) = node.cast::<Aggref>() else { return lift(node) };
                let column = from_outer_join(add_output(subquery, index, node), index + 1);
                Some(coalesce(column, sys::function_name(call.aggfnoid()) == AGGREGATES[0]))
            });
            left_join(query, rows, subquery, sys::make_ands_explicit(tests));
            value.expect("an expression")
        }
    }
}

/// `coalesce(count, 0)`, or `coalesce(value, value)`. That keeps the join an outer one, so that the planner does not move
/// a condition on the value down to groups that nobody asks for, where it could fail.
///
/// # Safety
/// A count must be a bigint.
unsafe fn coalesce(column: Pg<Node>, is_count: bool) -> Pg<Node> {
    // SAFETY: the caller vouches for it.
    unsafe {
        let zero = || sys::makeConst(pg_sys::INT8OID, -1, pg_sys::InvalidOid, 8, 0i64.into(), false, true).node();
        let (value, otherwise) = (make::<pg_sys::CoalesceExpr>(), if is_count { zero() } else { column.deep_copy() });
        set!(value,
            coalescetype: column.result_type(),
            coalescecollid: sys::exprCollation(column),
            args: List::from_iter([column, otherwise]).raw(),
            location: -1,
        );
        value.node()
    }
}
