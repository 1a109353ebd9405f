//! Finding an index for the subquery of an IN, also below its DISTINCT, ORDER BY or Gather.

use pgrx::pg_sys::{Agg, NodeTag, Plan, PlannedStmt, SubPlan, Unique, Var};

use crate::analysis::tree;
use crate::expr::equality::Equality;
use crate::grouping;
use crate::in_place::indexes::{self, column_at};
use crate::in_place::probe_plans::Probe;
use crate::node::plan::spec_of;
use crate::pg::Pg;

/// For a SubPlan that compares its one column, as it is, by this equality.
pub fn find<'a>(statement: Pg<'a, PlannedStmt>, subplan: Pg<'a, SubPlan>, equality: Equality) -> Option<Probe<'a>> {
    let top = statement.subplans().numbered(subplan.plan_id())?;
    let (mut plan, mut position) = (top, 0);
    while let Some(child) = plan.lefttree().filter(|_| plan.as_scan().is_none()).or(tree::grouped_input(plan)) {
        let column = column_at(plan.targetlist().get(position)?.expr()).filter(|&column| keeps_values(plan, column))?;
        // The lookup takes over only the InitPlans at the top.
        (plan, position) = (Some(child).filter(|child| child.initPlan().is_empty())?, column.varattno() as usize - 1);
    }
    indexes::find(statement, subplan, (plan, position), equality)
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
