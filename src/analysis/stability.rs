//! A stable function's result can change within a statement that changes a setting:
//!
//! ```sql
//! SELECT set_config('app.tenant', t.name, true), (SELECT count(*) FROM notes WHERE tenant = current_setting('app.tenant') AND ...)
//! ```

use std::collections::HashSet;

use pgrx::pg_sys::{self, CteScan, Oid, Plan, PlannedStmt};

use super::effects::may_change_state;
use super::plans::{exprs_of, subplans_in};
use super::tree;
use crate::pg::walk::{any_node, calls};
use crate::pg::{Pg, sys};

fn calls_in(plan: Pg<Plan>, test: &dyn Fn(Oid) -> bool) -> bool {
    exprs_of(plan).0.into_iter().any(|tree| any_node(tree, |node| calls(node, test)))
}

/// Whether it calls `set_config`, or a function that is not built in and could.
pub fn changes_settings(statement: Pg<PlannedStmt>) -> bool {
    let may_change = |function: Oid| match function.to_u32() {
        pg_sys::FirstNormalObjectId.. => may_change_state(function),
        built_in => built_in == pg_sys::F_SET_CONFIG,
    };
    tree::plans(statement).into_iter().any(|plan| calls_in(plan, &may_change))
}

/// Whether the plan, or a subplan that it uses, calls a function that is not immutable.
pub fn reads_settings<'a>(statement: Pg<'a, PlannedStmt>, top: Pg<'a, Plan>) -> bool {
    let is_mutable = |function| sys::func_volatile(function) as u8 != pg_sys::PROVOLATILE_IMMUTABLE;
    let (mut pending, mut seen) = (vec![top], HashSet::new());
    while let Some(top) = pending.pop() {
        for plan in tree::plans_under([top]) {
            let (exprs, reads_state) =
                (exprs_of(plan).0, |node: Pg<pg_sys::Node>| node.tag() == pg_sys::NodeTag::T_SQLValueFunction);
            if calls_in(plan, &is_mutable) || exprs.iter().any(|&tree| any_node(tree, reads_state)) {
                return true;
            }
            let called = exprs.into_iter().flat_map(subplans_in).chain(plan.initPlan().iter());
            let ids =
                called.map(|subplan| subplan.plan_id()).chain(plan.cast::<CteScan>().map(|scan| scan.ctePlanId()));
            pending.extend(ids.filter(|&id| seen.insert(id)).filter_map(|id| statement.subplans().numbered(id)));
        }
    }
    false
}
