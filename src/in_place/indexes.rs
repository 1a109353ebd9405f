//! Finding an index that leads with the column of `x IN (SELECT y FROM s WHERE ...)`.

use pgrx::pg_sys::{self, Agg, Node, NodeTag, Plan, PlannedStmt, SubPlan, Unique, Var};

use super::probe_plans::{Probe, TableScan};
use crate::analysis::plans::{Conduct, conduct_of, hides_rows, subplans_in};
use crate::analysis::tree;
use crate::expr::equality::Equality;
use crate::grouping;
use crate::node::plan::spec_of;
use crate::pg::indexes::whole_btrees;
use crate::pg::{Pg, globals, sys};

/// For a SubPlan that compares its one column, as it is, by this equality.
pub fn find<'a>(statement: Pg<'a, PlannedStmt>, subplan: Pg<'a, SubPlan>, equality: Equality) -> Option<Probe<'a>> {
    let top = statement.subplans().numbered(subplan.plan_id()).filter(|_| globals::enable_indexscan())?;
    let (mut plan, mut position) = (top, 0);
    let column_at = |output: Pg<'a, Node>| output.without_relabel().cast::<Var>().filter(|var| var.varattno() > 0);
    while let Some(child) = plan.lefttree().filter(|_| plan.as_scan().is_none()).or(tree::grouped_input(plan)) {
        let column = column_at(plan.targetlist().get(position)?.expr()).filter(|&column| keeps_values(plan, column))?;
        // The lookup takes over only the InitPlans at the top.
        (plan, position) = (Some(child).filter(|child| child.initPlan().is_empty())?, column.varattno() as usize - 1);
    }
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

/// Whether the node returns every value that its child has in this column.
fn keeps_values(plan: Pg<Plan>, column: Pg<Var>) -> bool {
    use NodeTag::*;
    let only_key = match plan.tag() {
        T_Material | T_Sort | T_Gather | T_GatherMerge => return plan.qual().is_empty(),
        T_Agg => plan.to::<Agg>().only_key(),
        T_Unique => plan.to::<Unique>().only_key(),
        T_CustomScan => match spec_of::<grouping::Spec>(plan.to()).keys[..] {
            [key] => Some((key.column as i16 + 1, key.equality.operator(), key.equality.collation())),
            _ => None,
        },
        _ => None,
    };
    // DISTINCT keeps one of the values that it finds equal, such as 1.0 and 1.00.
    only_key.is_some_and(|(key, operator, collation)| {
        let equality = Equality::of(operator, [column.vartype(); 2], collation);
        plan.qual().is_empty()
            && key == column.varattno()
            && equality.is_some_and(|equality| equality.encoding().is_exact())
    })
}
