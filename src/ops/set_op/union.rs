//! Offering `WinnowUnion` for a chain of UNIONs: a grouping by every column, over an Append of the inputs.

use pgrx::pg_sys::{Node, Path, PlannerInfo, RelOptInfo, SetOperation, SetOperationStmt};

use super::input::Input;
use crate::analysis::hazards::{self, Hazards, hides_field_names, row_bound_may_change};
use crate::analysis::tree::UNION;
use crate::analysis::{Reason, journal, require, require_on, tree};
use crate::grouping::{Candidate, Key, Spec, is_worth_a_node};
use crate::node::path::{Children, Offers, Template, set_consider_parallel};
use crate::node::stock_paths;
use crate::pg::{List, Pg, Tree, settings, sys};

pub fn offer_paths<'a>(
    root: Pg<'a, PlannerInfo>,
    relation: Pg<'a, RelOptInfo>,
    statement: Pg<'a, SetOperationStmt>,
    offers: &mut Offers<'a>,
) {
    let stock = relation.pathlist().first().expect("stock's path");
    let stock_cost = stock.total_cost();
    let costs = offer(root, relation, statement, stock, offers);
    journal::note_grouping(root, relation, (UNION, "UNION"), stock_cost, costs);
}

fn offer<'a>(
    root: Pg<'a, PlannerInfo>,
    relation: Pg<'a, RelOptInfo>,
    statement: Pg<'a, SetOperationStmt>,
    stock: Pg<'a, Path>,
    offers: &mut Offers<'a>,
) -> Result<[f64; 2], Reason> {
    require_on(&settings::ENABLE_SET_OPS)?;
    require(is_worth_a_node(stock), Reason::Small)?;
    require(!hazards::is_correlated(root) || settings::is_forced(), Reason::Correlated)?;
    let columns = statement.groupClauses().iter().zip(statement.colTypes().into_iter().zip(statement.colCollations()));
    let keys = columns.enumerate().map(|(column, (clause, (kind, collation)))| {
        Key::equality(clause, kind, collation).map(|equality| Key { column, equality })
    });
    let keys: Vec<Key> = keys.collect::<Option<_>>().ok_or(Reason::NoGroupKey)?;
    let hazards = Hazards::of(root);
    require(!hazards.has_side_effects, Reason::SideEffects)?;
    // From 17 on, stock can merge sorted inputs, and reads them only as far as it is read itself.
    let is_prompt = |path: Pg<Path>| path.startup_cost() < path.total_cost() / 2.0;
    let may_be_cut = hazards::groups_may_go_unread(root) || hazards.has_trap;
    require(!(may_be_cut && relation.pathlist().iter().any(is_prompt)), Reason::FirstGroups)?;
    let inputs = Vec::from_iter(flatten(statement)?.into_iter().map(|node| Input::new(root, statement, node)));
    let serial = Children::serial(inputs.iter().map(Input::serial_path).collect());
    require(!tree::is_too_deep(root, &serial.paths), Reason::TooDeep)?;
    // The planner has already given its path the target that the parent needs.
    let (target, final_target) = (relation.reltarget(), stock.pathtarget());
    require(!hides_field_names(root, target.exprs()), Reason::RecordField)?;
    let is_parallel_safe = inputs.iter().all(|input| input.is_parallel_safe)
        && sys::is_parallel_safe(root, final_target.exprs().tree())
        && !row_bound_may_change(root);
    set_consider_parallel(relation, is_parallel_safe);
    let candidate = Candidate {
        root,
        template: Template {
            name: UNION,
            relation,
            target,
            is_parallel_safe,
            can_project: false,
            exprs: Vec::new(),
            filter: List::NIL,
            restrictions: List::NIL,
        },
        spec: Spec { keys, leftmost: relation.relids().members()[0], ..Spec::default() },
        groups: stock.rows(),
        stock,
        feeds_window: false,
    };
    let child = |is_partial: bool| match is_partial {
        // Another plan of an input would show a trap other rows.
        true => (is_parallel_safe && !hazards.has_trap).then(|| Input::partial_append(root, relation, &inputs))?,
        false => Some(stock_paths::append(root, relation, &serial)),
    };
    let is_projected = final_target.exprs().raw() != target.exprs().raw();
    let project =
        |path| if is_projected { *sys::create_projection_path(root, relation, path, final_target) } else { path };
    Ok(candidate.offer(child, project, offers))
}

/// The inputs as `plan_union_children` has merged them. Only those have relations of their own.
fn flatten(top: Pg<SetOperationStmt>) -> Result<Vec<Pg<Node>>, Reason> {
    let (mut inputs, mut pending) = (Vec::new(), vec![top.node()]);
    while let Some(node) = pending.pop() {
        let is_merged = |union: &Pg<SetOperationStmt>| {
            union.op() == SetOperation::SETOP_UNION && union.colTypes() == top.colTypes()
        };
        match node.cast().filter(is_merged) {
            // Whether these are merged depends on the server's version.
            Some(union) if union.colCollations() != top.colCollations() => return Err(Reason::NoGroupKey),
            Some(union) => pending.extend([union.rarg(), union.larg()]),
            None => inputs.push(node),
        }
    }
    Ok(inputs)
}
