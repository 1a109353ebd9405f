//! Finding an index search for each arm of a condition, so that together they find every row that passes it.

use pgrx::pg_sys::{
    self, BoolExpr, BoolExprType, Node, NullTest, Oid, OpExpr, PlannedStmt, ScalarArrayOpExpr, SubLinkType, SubPlan,
    Var,
};

use crate::analysis::plans::{Conduct, comparisons, conduct_of, conduct_of_expr, exec_param, hides_rows};
use crate::analysis::{Reason, require};
use crate::in_place::key_scan::Wanted;
use crate::in_place::probe_plans::{Probe, TableScan};
use crate::pg::conditions::constant;
use crate::pg::indexes::{Btree, whole_btrees};
use crate::pg::walk::{any_node, is_deeper_than};
use crate::pg::{Pg, globals, sys};

/// Each takes two more plan nodes.
const MAX_SEARCHES: usize = 16;
const MAX_TREE_DEPTH: usize = 32;

#[derive(Default)]
pub struct Arms<'a> {
    pub searches: Vec<(Probe<'a>, Wanted<'a>)>,
    /// Arms that read no column. If one is true, any row may pass.
    pub switches: Vec<Pg<'a, Node>>,
    /// The subqueries and the values that the searches compute beforehand.
    pub evaluated: Vec<Pg<'a, Node>>,
    /// One of those could. Stock evaluates it for any row that fails the whole condition.
    pub could_fail: bool,
}

impl Arms<'_> {
    fn has_keys(&self) -> bool {
        self.searches.iter().any(|(_, wanted)| matches!(wanted, Wanted::Keys { .. }))
    }

    /// The lower, the fewer rows it is likely to find.
    fn rank(&self) -> u8 {
        if self.has_keys() { 0 } else { 1 + u8::from(self.searches.is_empty()) }
    }
}

/// `None` unless the condition has an arm `column IN (subquery)`, and other arms or an index for that.
pub fn of<'a>(
    statement: Pg<'a, PlannedStmt>,
    scan: &TableScan<'a>,
    condition: Pg<'a, Node>,
) -> Option<Result<Arms<'a>, Reason>> {
    let connective = condition.cast::<BoolExpr>().map(|all| all.boolop());
    let is_or = connective == Some(BoolExprType::OR_EXPR) && any_node(condition, |node| node.cast().is_some_and(is_in));
    (is_or || condition.cast().is_some_and(is_in)).then_some(())?;
    // The server may be told to ignore the indexes of its catalogs.
    let is_allowed = globals::enable_bitmapscan() && scan.table.relid().to_u32() >= pg_sys::FirstNormalObjectId;
    let finder = Finder { statement, scan, indexes: if is_allowed { whole_btrees(scan.table) } else { Vec::new() } };
    let arms = require(!is_deeper_than(condition, MAX_TREE_DEPTH), Reason::TooDeep)
        .and_then(|()| finder.arms(condition, true))
        .and_then(|arms| require(arms.has_keys(), Reason::UnindexedArm).map(|()| arms));
    (is_or || arms.is_ok()).then_some(arms)
}

fn is_in(subplan: Pg<SubPlan>) -> bool {
    subplan.subLinkType() == SubLinkType::ANY_SUBLINK && subplan.parParam().is_empty()
}

fn is_value(expr: Pg<Node>) -> bool {
    !any_node(expr, |node| node.is::<Var>() || node.is::<SubPlan>())
}

struct Finder<'f, 'a> {
    statement: Pg<'a, PlannedStmt>,
    scan: &'f TableScan<'a>,
    indexes: Vec<Btree>,
}

impl<'a> Finder<'_, 'a> {
    /// `is_reached` says that stock evaluates this part for a row that fails the whole condition.
    fn arms(&self, part: Pg<'a, Node>, is_reached: bool) -> Result<Arms<'a>, Reason> {
        match part.cast::<BoolExpr>().filter(|_| !is_value(part)).map(|all| (all.boolop(), all.args())) {
            Some((BoolExprType::OR_EXPR, parts)) => parts.iter().try_fold(Arms::default(), |mut all, part| {
                let own = self.arms(part, is_reached)?;
                all.searches.extend(own.searches);
                all.switches.extend(own.switches);
                all.evaluated.extend(own.evaluated);
                all.could_fail |= own.could_fail;
                require(all.searches.len() <= MAX_SEARCHES, Reason::TooManyArms).map(|()| all)
            }),
            // Any one of the parts will do.
            Some((BoolExprType::AND_EXPR, parts)) => {
                let is_first = |position: usize, part: Pg<Node>| is_reached && position == 0 && !part.is::<BoolExpr>();
                let choices =
                    parts.iter().enumerate().map(|(position, part)| self.arms(part, is_first(position, part)));
                let rank = |arms: &Result<Arms, Reason>| match arms {
                    Ok(arms) => arms.rank(),
                    Err(reason) => 3 + u8::from(*reason == Reason::UnindexedArm),
                };
                choices.min_by_key(rank).expect("an AND has parts")
            }
            _ => {
                let arms = self.arm(part).ok_or(Reason::UnindexedArm)?;
                require(is_reached || !arms.could_fail, Reason::CouldFail).map(|()| arms)
            }
        }
    }

    fn arm(&self, arm: Pg<'a, Node>) -> Option<Arms<'a>> {
        let with_value = |value: Pg<'a, Node>, arms: Arms<'a>| {
            let could_fail = conduct_of_expr(self.statement, value, &[]) != Conduct::Infallible;
            Some(Arms { evaluated: vec![value], could_fail, ..arms })
        };
        let searching = |probe, wanted| Arms { searches: vec![(probe, wanted)], ..Arms::default() };
        if is_value(arm) {
            return with_value(arm, Arms { switches: vec![arm], ..Arms::default() });
        }
        if let Some(subplan) = arm.cast::<SubPlan>().filter(|&subplan| is_in(subplan)) {
            let (plan, columns) = (self.statement.subplans().numbered(subplan.plan_id())?, subplan.paramIds());
            let conduct = Some(conduct_of(self.statement, plan)).filter(|&conduct| conduct <= Conduct::Fallible)?;
            (conduct_of_expr(self.statement, subplan.testexpr(), &columns) == Conduct::Infallible).then_some(())?;
            let arms = comparisons(subplan.testexpr(), false).into_iter().find_map(|part| {
                let test = part.cast::<OpExpr>()?;
                let [column, key] = test.args().exactly()?;
                let position = columns.iter().position(|&known| Some(known) == exec_param(key.without_relabel()))?;
                let element = key.result_type();
                (element != pg_sys::RECORDOID && sys::get_array_type(element) != pg_sys::InvalidOid).then_some(())?;
                let probe = self.probe(column, Some((test.opno(), test.inputcollid())))?;
                Some(searching(probe, Wanted::Keys { subplan, position, element }))
            })?;
            return Some(Arms { evaluated: vec![arm], could_fail: conduct != Conduct::Infallible, ..arms });
        }
        if let Some(test) = arm.cast::<OpExpr>() {
            let (column, operator, value) = match test.args().exactly()? {
                [column, value] if is_value(value) => (column, test.opno(), value),
                [value, column] if is_value(value) => (column, sys::get_commutator(test.opno()), value),
                _ => return None,
            };
            return with_value(
                value,
                searching(self.probe(column, Some((operator, test.inputcollid())))?, Wanted::Value(value)),
            );
        }
        if let Some(test) = arm.cast::<ScalarArrayOpExpr>().filter(|test| test.useOr()) {
            let [column, array] = test.args().exactly().filter(|&[_, array]| is_value(array))?;
            return with_value(
                array,
                searching(self.probe(column, Some((test.opno(), test.inputcollid())))?, Wanted::Any(array)),
            );
        }
        if let Some(test) = arm.cast::<NullTest>() {
            (test.nulltesttype() == pg_sys::NullTestType::IS_NULL && !test.argisrow()).then_some(())?;
            return Some(searching(self.probe(test.arg(), None)?, Wanted::Null));
        }
        // The planner writes `flag = true` as `flag`, and `flag = false` as `NOT flag`.
        let negated = arm.cast::<BoolExpr>().and_then(|not| not.args().first());
        let probe =
            self.probe(negated.unwrap_or(arm), Some((pg_sys::BooleanEqualOperator.into(), pg_sys::InvalidOid)))?;
        Some(searching(probe, Wanted::Value(constant(negated.is_none()))))
    }

    /// An index that starts with the column, and can be searched by the operator under this collation.
    fn probe(&self, column: Pg<'a, Node>, comparison: Option<(Oid, Oid)>) -> Option<Probe<'a>> {
        let column = column.without_relabel().cast::<Var>().filter(|var| var.varattno() > 0)?;
        let can_search = |index: &Btree, (operator, collation): (Oid, Oid)| {
            // The index compares rows that a policy hides.
            sys::get_op_opfamily_strategy(operator, index.family) != 0
                && [pg_sys::InvalidOid, collation].contains(&index.collation)
                && (sys::get_func_leakproof(sys::get_opcode(operator)) || !hides_rows(self.statement))
        };
        let usable = self.indexes.iter().filter(|index| {
            index.columns[0] == column.varattno() && comparison.is_none_or(|comparison| can_search(index, comparison))
        });
        let (index, (operator, collation)) =
            (usable.min_by_key(|index| index.columns.len())?, comparison.unwrap_or_default());
        Some(Probe { scan: self.scan.clone(), column, index: index.clone(), operator, collation })
    }
}
