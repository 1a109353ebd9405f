//! Offering our nodes for INTERSECT and EXCEPT.

use std::ptr::null_mut;

use pgrx::pg_sys::{
    self, CustomScan, Node, Path, PlannerInfo, ProjectionPath, RelOptInfo, SetOperation, SetOperationStmt,
    SortGroupClause, TargetEntry, Var,
};
use winnow_engine::{MAX_INPUTS, MAX_KEYS, NullRule};

use super::arm::{Arm, has_same_columns, leaves};
use super::cost::Work;
use super::hazards::{Hazards, hides_field_names, row_bound_may_change};
use super::journal;
use super::path::{Candidate, Inputs, retain_paths, total_costs};
use crate::pg::equality::Equality;
use crate::pg::node::{Pg, cast, is_subset, items, oids};
use crate::pg::reason::{Reason, require};
use crate::pg::spec::{Exprs, KeySpec, NodeSpec, ReadAhead};
use crate::pg::sys;
use crate::pg::{operator, registry, settings};

pub fn add_paths(root: Pg<PlannerInfo>, relation: Pg<RelOptInfo>) {
    let Some(statement) =
        find(Pg::of(root.parse).setOperations, relation).filter(|found| found.op != SetOperation::SETOP_UNION)
    else {
        return;
    };
    journal::note_offer(root, relation, || None, offer(root, relation, statement));
}

/// Returns the cost of our serial and of our partial path.
fn offer(
    root: Pg<PlannerInfo>,
    mut relation: Pg<RelOptInfo>,
    statement: Pg<SetOperationStmt>,
) -> Result<[f64; 2], Reason> {
    let keys = keys_of(statement)?;
    require(!Hazards::of(root).has_side_effects, Reason::SideEffects)?;
    let arms: Vec<Arm> = flatten(statement).into_iter().map(|arm| Arm::new(root, statement, arm)).collect();
    let shape = operator::SetOperation {
        is_intersect: statement.op == SetOperation::SETOP_INTERSECT,
        is_all: statement.all,
        input_rows: arms.iter().map(|arm| arm.relation.rows).collect(),
        equal_rows_are_identical: keys.iter().all(|key| key.equality.method.is_exact()),
    };
    let proposal = Reason::first_offer(registry::operators().map(|operator| operator.plan_set_operation(&shape)))?;

    // The planner has already put its path under the projection that the parent needs, if there is one.
    let stock = items::<Path>(relation.pathlist).next().expect("stock's path");
    let projection = stock.cast::<ProjectionPath>();
    let target = Pg::of(projection.map_or(stock, |projection| Pg::of(projection.subpath)).pathtarget);
    let final_target = stock.pathtarget;
    require(!hides_field_names(root, target.exprs), Reason::RecordField)?;
    // SAFETY: these only read the catalogs and walk expressions.
    let is_parallel_safe = unsafe {
        keys.iter().all(|key| sys::func_parallel(key.equality.function) as u8 == pg_sys::PROPARALLEL_SAFE)
            && sys::is_parallel_safe(root.raw(), (*final_target).exprs.cast())
    };
    relation.consider_parallel =
        is_parallel_safe && arms.iter().all(|arm| arm.is_parallel_safe) && !row_bound_may_change(root);

    let build = &arms[proposal.build_input];
    let candidate = Candidate {
        name: proposal.name,
        relation,
        target,
        is_parallel_safe: relation.consider_parallel,
        spec: NodeSpec {
            kind: proposal.kind,
            keys,
            build_child: proposal.build_input,
            smaller_child: Some(shape.smallest_input())
                .filter(|&input| shape.is_intersect && input != proposal.build_input),
            partial: Vec::new(),
            read_ahead: ReadAhead::Freely,
            head_start: None,
            marker: None,
            label: proposal.label.map(String::from),
        },
        exprs: Exprs::NONE,
        filter: null_mut(),
        restrictions: null_mut(),
        // Without ALL, stock's estimate of the result is one of distinct rows.
        work: Work {
            distinct_build_keys: if statement.all { build.relation.rows } else { relation.rows },
            ..Work::default()
        },
    };
    let serial = Inputs::serial(arms.iter().map(Arm::serial_path).collect());
    let parallel =
        relation.consider_parallel.then(|| Inputs::parallel(arms.iter().map(|arm| arm.parallel_path(root)))).flatten();
    let (serial_path, partial_path) = candidate.paths(&serial, parallel.as_ref());
    let costs = total_costs(serial_path, partial_path);
    if settings::is_forced() {
        retain_paths(relation, |_| false);
    }
    // SAFETY: the paths are complete. The Gather gets a path of its own, since the planner frees those that lose.
    unsafe {
        let project = |path: Pg<Path>| match projection {
            Some(_) => sys::create_projection_path(root.raw(), relation.raw(), path.raw(), final_target).cast(),
            None => path.raw(),
        };
        sys::add_path(relation.raw(), project(serial_path));
        if let Some((path, inputs)) = partial_path.zip(parallel) {
            let (gathered, mut rows) = (project(candidate.path(&inputs)), relation.rows);
            sys::add_path(
                relation.raw(),
                sys::create_gather_path(root.raw(), relation.raw(), gathered, final_target, null_mut(), &mut rows)
                    .cast(),
            );
            sys::add_partial_path(relation.raw(), project(path));
        }
    }
    Ok(costs)
}

/// The operation whose leaves are the relation's members.
fn find(mut tree: *mut Node, relation: Pg<RelOptInfo>) -> Option<Pg<SetOperationStmt>> {
    if relation.reloptkind != pg_sys::RelOptKind::RELOPT_UPPER_REL {
        return None;
    }
    loop {
        let statement = cast::<SetOperationStmt>(tree)?;
        let mut sides = [statement.rarg, statement.larg].into_iter();
        match sides.find(|&side| is_subset(relation.relids, leaves(Pg::of(side)))) {
            Some(side) => tree = side,
            None => return Some(statement),
        }
    }
}

fn keys_of(statement: Pg<SetOperationStmt>) -> Result<Vec<KeySpec>, Reason> {
    let columns = items::<SortGroupClause>(statement.groupClauses)
        .zip(oids(statement.colTypes).zip(oids(statement.colCollations)));
    let keys = columns.map(|(clause, (kind, collation))| {
        let equality = Equality::of(clause.eqop, [kind; 2], collation).filter(|_| clause.hashable)?;
        Some(KeySpec { equality, nulls: NullRule::MatchesNull, build_is_left: true })
    });
    require(oids(statement.colTypes).count() <= MAX_KEYS, Reason::TooManyColumns)?;
    keys.collect::<Option<_>>().ok_or(Reason::Unhashable)
}

/// Collects the inputs of a chain of the same operator. EXCEPT chains only to the left.
fn flatten(top: Pg<SetOperationStmt>) -> Vec<Pg<Node>> {
    let is_alike =
        |other: &Pg<SetOperationStmt>| (other.op, other.all) == (top.op, top.all) && has_same_columns(*other, top);
    let (mut arms, mut pending) = (Vec::new(), vec![(top.view::<Node>(), true)]);
    while let Some((node, may_descend)) = pending.pop() {
        match node.cast().filter(is_alike).filter(|_| may_descend && arms.len() + pending.len() + 2 <= MAX_INPUTS) {
            Some(statement) => {
                pending.push((Pg::of(statement.rarg), top.op == SetOperation::SETOP_INTERSECT));
                pending.push((Pg::of(statement.larg), true));
            }
            None => arms.push(node),
        }
    }
    arms
}

/// A set operation's columns belong to no table, which EXPLAIN VERBOSE cannot print.
/// Once references have been set, this makes them those of the leftmost input.
pub fn name_columns(scan: Pg<CustomScan>, leftmost: u32) {
    let columns = NodeSpec::from_private(scan.custom_private).keys.len();
    for (index, mut entry) in items::<TargetEntry>(scan.custom_scan_tlist).enumerate() {
        let Some(var) = cast::<Var>(entry.expr) else { continue };
        // SAFETY: these only allocate. Table number zero has by now been moved up by the level's offset.
        entry.expr = unsafe {
            if index < columns {
                sys::makeVar(var.varno + leftmost as i32, var.varattno, var.vartype, var.vartypmod, var.varcollid, 0)
                    .cast()
            } else {
                sys::makeNullConst(var.vartype, var.vartypmod, var.varcollid).cast()
            }
        };
    }
}
