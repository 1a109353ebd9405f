//! Conditions that rest on the plan to keep bad rows from them, as in `a.kind = 'id' AND a.value::int = b.id`.
//!
//! Which rows a condition sees depends on the order and the methods of the joins. So where there is a trap, no path of
//! ours may change those. Overflow and the like are no traps: nobody guards against them with another condition.

use std::collections::HashSet;

use pgrx::pg_sys::{self, CoerceViaIO, FuncExpr, Node, NodeTag, OpExpr, Plan, PlannerInfo, SubPlan};

use super::effects::{reads_cte, row_sources};
use super::failure::{can_fail_outside, constant};
use super::guards;
use super::plans::exprs_of;
use crate::pg::walk::{any_node, search};
use crate::pg::{List, Pg, Tree, sys};

/// Built-in functions that fail for values that tables often hold. The first are casts.
const PARTIAL: &[&str] = &[
    "bool",
    "int2",
    "int4",
    "int8",
    "numeric",
    "oid",
    "convert_from",
    "decode",
    "ln",
    "log",
    "log10",
    "sqrt",
    "to_date",
    "to_number",
    "to_timestamp",
];

/// Whether there is one in what this level reads, or in a join above it whose order its cost could change.
pub fn has_trap(root: Pg<PlannerInfo>) -> bool {
    let has_join = |level: Pg<PlannerInfo>| level.parse().rtable().len() > 1 && level.parse().setOperations().is_none();
    let levels = root.levels().filter(|&level| level == root || has_join(level)).map(|level| level.parse());
    let ctes = root.levels().map(|level| level.parse().cteList());
    let ctes = ctes.filter(|list| !list.is_empty() && levels.clone().any(reads_cte)).flat_map(|list| list.iter());
    let (mut trees, mut seen) = (levels.clone().flat_map(row_sources).chain(ctes.map(Pg::node)), Vec::new());
    let mut finder = Finder::default();
    trees.any(|tree| {
        search(tree, |node, walk| {
            if let Some(id) = node.cast::<SubPlan>().map(|subplan| subplan.plan_id()).filter(|id| !seen.contains(id)) {
                seen.push(id);
                walk.visit(root.glob().subroots().numbered(id).map(|level| level.parse()));
            }
            walk.descend(node);
            finder.is_trap(node)
        })
    })
}

/// Whether a node of a finished plan evaluates one itself.
pub fn is_in_node(plan: Pg<Plan>) -> bool {
    exprs_of(plan).0.into_iter().any(is_in)
}

pub fn is_in<'a>(tree: impl Tree<'a>) -> bool {
    let mut finder = Finder::default();
    any_node(tree, |node| finder.is_trap(node))
}

/// It must meet a node before those below it.
#[derive(Default)]
struct Finder {
    /// The addresses of the calls that a CASE [guards].
    guarded: HashSet<usize>,
}

impl Finder {
    fn is_trap(&mut self, node: Pg<Node>) -> bool {
        self.guarded.extend(node.cast().into_iter().flat_map(guards::guarded_by).map(Pg::address));
        is_trap(node, self.guarded.contains(&node.address()))
    }
}

fn is_trap(node: Pg<Node>, is_guarded: bool) -> bool {
    let (function, arguments): (_, List<Node>) = match node.tag() {
        NodeTag::T_FuncExpr => (node.to::<FuncExpr>().funcid(), node.to::<FuncExpr>().args()),
        NodeTag::T_OpExpr => (sys::get_opcode(node.to::<OpExpr>().opno()), node.to::<OpExpr>().args()),
        _ if node.is::<CoerceViaIO>() => return !sys::type_is_collatable(node.result_type()) && reads_row(node),
        _ => return false,
    };
    let is_partial = match sys::function_name(function) {
        _ if function.to_u32() >= pg_sys::FirstGenbkiObjectId => node.is::<FuncExpr>(),
        name if name.ends_with("div") || name.ends_with("mod") => {
            !is_guarded && arguments.get(1).is_some_and(may_be_zero)
        }
        name => PARTIAL.contains(&&*name),
    };
    is_partial && reads_row(node) && can_fail_outside(node, &Vec::from_iter(arguments.iter()))
}

fn reads_row(expr: Pg<Node>) -> bool {
    use NodeTag::*;
    any_node(expr, |node| matches!(node.tag(), T_Var | T_Aggref | T_PlaceHolderVar | T_CaseTestExpr | T_Param))
}

fn may_be_zero(divisor: Pg<Node>) -> bool {
    (reads_row(divisor) && !guards::is_never_zero(divisor))
        || constant(divisor).is_some_and(|divisor| divisor.constvalue().value() == 0)
}
