//! Finding an index that leads with the column of `x IN (SELECT y FROM s WHERE ...)`.

use pgrx::pg_sys::{self, Node, Plan, PlannedStmt, SubPlan, Var};

use super::probe_plans::{Probe, TableScan};
use crate::analysis::plans::{Conduct, conduct_of, hides_rows, subplans_in};
use crate::expr::equality::Equality;
use crate::pg::indexes::whole_btrees;
use crate::pg::{Pg, globals, sys};

pub fn column_at(output: Pg<Node>) -> Option<Pg<Var>> {
    output.without_relabel().cast::<Var>().filter(|var| var.varattno() > 0)
}

/// For a SubPlan that compares the values of this output of a scan, as they are, by this equality.
pub fn find<'a>(
    statement: Pg<'a, PlannedStmt>,
    subplan: Pg<'a, SubPlan>,
    (plan, position): (Pg<'a, Plan>, usize),
    equality: Equality,
) -> Option<Probe<'a>> {
    let top = statement.subplans().numbered(subplan.plan_id()).filter(|_| globals::enable_indexscan())?;
    let scan = TableScan::of(statement, plan).filter(|scan| subplans_in(scan.quals).is_empty())?;
    let (column, operator) = (column_at(scan.outputs.get(position)?)?, sys::get_commutator(equality.operator()));
    let indexes = whole_btrees(scan.table);
    // The index compares rows that the quals hide. The server may be told to ignore the indexes of its catalogs.
    let is_allowed = operator != pg_sys::InvalidOid
        && (sys::get_func_leakproof(sys::get_opcode(operator)) || !hides_rows(statement))
        && scan.table.relid().to_u32() >= pg_sys::FirstNormalObjectId
        && scan.has_plain_filter();
    // Stock's loop stops at the first match, and the index may list another match before that one.
    let sees_no_new_row = || subplan.useHashTable() || conduct_of(statement, top) == Conduct::Infallible;
    let usable = indexes.into_iter().filter(|index| {
        is_allowed
            && index.columns[0] == column.varattno()
            && [pg_sys::InvalidOid, equality.collation()].contains(&index.collation)
            && sys::get_op_opfamily_strategy(operator, index.family) == pg_sys::BTEqualStrategyNumber as i32
            && (index.is_unique || sees_no_new_row())
    });
    // The more columns it has, the likelier it is to have those of the quals.
    let index = usable.max_by_key(|index| if scan.quals.is_empty() { 0 } else { index.columns.len() })?;
    Some(Probe { scan, column, index, operator, collation: equality.collation() })
}
