//! Offering our nodes for INTERSECT and EXCEPT.

use pgrx::pg_sys::{
    self, Node, Path, PlannerInfo, ProjectionPath, RelOptInfo, SetOpPath, SetOpStrategy, SetOperation, SetOperationStmt,
};
use winnow_engine::join::{Kind, MAX_INPUTS, MAX_KEYS, NullRule};

use super::input::{Input, has_same_columns};
use super::{EXCEPT, INTERSECT, SetOpSpec, union};
use crate::analysis::hazards::{Hazards, hides_field_names, row_bound_may_change};
use crate::analysis::{Reason, journal, require, require_on, tree};
use crate::build_probe::cost::Work;
use crate::build_probe::{Candidate, KeySpec, Spec};
use crate::expr::equality::{Equality, KeyEncoding};
use crate::grouping::is_worth_a_node;
use crate::node::path::{Children, Offers, Template, prefers_workers, retain_paths, set_consider_parallel};
use crate::node::stock_paths;
use crate::pg::{List, Pg, Tree, settings, sys};

/// Further down a chain, a link gets a node only where the node above it has run out of inputs.
const MAX_OFFERED_LINKS: usize = 4;

pub fn offer_paths<'a>(root: Pg<'a, PlannerInfo>, relation: Pg<'a, RelOptInfo>, offers: &mut Offers<'a>) {
    let Some((statement, links)) = find(root, relation) else { return };
    if statement.op() == SetOperation::SETOP_UNION {
        // The UNION of a recursive query is another operator, whose second input runs again and again.
        if !statement.all() && !root.hasRecursion() {
            union::offer_paths(root, relation, statement, offers);
        }
    } else {
        let work = || journal::Work { kind: command_of(statement).1.to_uppercase(), inner: None, subquery: None };
        let is_offered = links < MAX_OFFERED_LINKS || links % (MAX_INPUTS - 1) == 0;
        let costs = require(is_offered, Reason::TooDeep).and_then(|()| offer(root, relation, statement, offers));
        journal::note_offer(root, relation, work, costs);
    }
}

fn command_of(statement: Pg<SetOperationStmt>) -> (Kind, &'static str) {
    match (statement.op() == SetOperation::SETOP_INTERSECT, statement.all()) {
        (true, false) => (Kind::Intersect, "Intersect"),
        (true, true) => (Kind::IntersectAll, "Intersect All"),
        (false, false) => (Kind::Except, "Except"),
        (false, true) => (Kind::ExceptAll, "Except All"),
    }
}

/// EXCEPT hashes its left input. INTERSECT hashes its smallest, if it can take its result from any.
fn choose_sides(statement: Pg<SetOperationStmt>, keys: Vec<KeySpec>, inputs: &[Input]) -> Spec {
    let mut spec = Spec::new(command_of(statement).0, keys, 0);
    let smallest = (0..inputs.len()).min_by(|&a, &b| inputs[a].relation.rows().total_cmp(&inputs[b].relation.rows()));
    if let Some(smallest) = smallest.filter(|&input| input > 0 && statement.op() == SetOperation::SETOP_INTERSECT) {
        // `SELECT 1.0 INTERSECT SELECT 1.00` must give 1.0.
        if spec.keys.iter().all(|key| key.equality.encoding().is_exact()) {
            spec.build_child = smallest;
        } else {
            spec.smaller_child = Some(smallest);
        }
    }
    spec
}

/// Returns the cost of our serial and of our partial path.
fn offer<'a>(
    root: Pg<'a, PlannerInfo>,
    relation: Pg<'a, RelOptInfo>,
    statement: Pg<'a, SetOperationStmt>,
    offers: &mut Offers<'a>,
) -> Result<[f64; 2], Reason> {
    let stock = relation.pathlist().first().expect("stock's path");
    let keys = keys_of(statement)?;
    let hazards = Hazards::of(root);
    require(!hazards.has_side_effects, Reason::SideEffects)?;
    require_on(&settings::ENABLE_SET_OPS)?;
    let projection = stock.cast::<ProjectionPath>();
    let own = projection.map_or(stock, |projection| projection.subpath());
    // From 18 on, stock skips its second input if the first is empty, which may keep a bad row from a trap.
    let stock_inputs = Some(tree::children_of_path(own)).filter(|inputs| hazards.has_trap && inputs.len() == 2);
    let nodes = if stock_inputs.is_some() { vec![statement.larg(), statement.rarg()] } else { flatten(statement) };
    let inputs: Vec<Input> = nodes.into_iter().map(|node| Input::new(root, statement, node)).collect();
    let serial = Children::serial(inputs.iter().map(Input::serial_path).collect());
    require(!tree::is_too_deep(root, &serial.paths), Reason::TooDeep)?;

    // The planner has already put its path under the projection that the parent needs, if there is one.
    let (target, final_target) = (own.pathtarget(), stock.pathtarget());
    require(!hides_field_names(root, target.exprs()), Reason::RecordField)?;
    let is_parallel_safe =
        keys.iter().all(|key| sys::func_parallel(key.equality.function()) as u8 == pg_sys::PROPARALLEL_SAFE)
            && sys::is_parallel_safe(root, final_target.exprs().tree())
            && inputs.iter().all(|input| input.is_parallel_safe)
            && !row_bound_may_change(root);
    set_consider_parallel(relation, is_parallel_safe);

    let mut spec = choose_sides(statement, keys, &inputs);
    if let Some(stock_inputs) = stock_inputs {
        let first = usize::from(stock_inputs[0].parent() == inputs[1].relation);
        require(first == 0 || spec.keys.iter().all(|key| key.equality.encoding().is_exact()), Reason::CouldFail)?;
        (spec.build_child, spec.smaller_child) = (first, None);
    }
    // Without ALL, stock's estimate of the result is one of distinct rows.
    let distinct_build_keys = if statement.all() { inputs[spec.build_child].relation.rows() } else { relation.rows() };
    let candidate = Candidate {
        template: Template {
            name: if statement.op() == SetOperation::SETOP_INTERSECT { INTERSECT } else { EXCEPT },
            relation,
            target,
            is_parallel_safe,
            can_project: false,
            exprs: Vec::new(),
            filter: List::NIL,
            restrictions: List::NIL,
        },
        spec,
        own: SetOpSpec { command: command_of(statement).1.into(), leftmost: relation.relids().members()[0] },
        work: Work { distinct_build_keys, ..Work::default() },
    };
    let parallel =
        is_parallel_safe.then(|| Children::parallel(inputs.iter().map(|input| input.parallel_path(root)))).flatten();
    let paths = candidate.paths(&serial, parallel.as_ref());
    if settings::is_forced() {
        retain_paths(relation, |_| false);
    } else if is_outdone(own, &candidate.spec.keys) {
        retain_paths(relation, |path| path != stock);
    }
    let project = |path: Pg<'a, Path>| {
        projection.map_or(path, |_| *sys::create_projection_path(root, relation, path, final_target))
    };
    // The Gather gets a path of its own, since the planner frees those that lose.
    let gather =
        parallel.map(|children| stock_paths::gather(root, project(candidate.path(&children)), relation.rows()));
    let is_top = root.parse().setOperations() == statement.tree();
    let wants_workers = paths.partial.zip(gather).is_some_and(|(partial, gather)| {
        is_top && prefers_workers(root, partial, [paths.serial.total_cost(), gather.total_cost()], stock)
    });
    (!wants_workers).then(|| project(paths.serial)).into_iter().chain(gather).for_each(|path| offers.add(path));
    paths.partial.into_iter().for_each(|path| offers.add_partial(project(path)));
    Ok(paths.total_costs())
}

/// Stock's hashed node does the same work as ours a row at a time, and never spills. It is cheaper only by a guess, such
/// as the 200 distinct rows that are expected of any function.
fn is_outdone(stock: Pg<Path>, keys: &[KeySpec]) -> bool {
    stock.cast::<SetOpPath>().is_some_and(|path| path.strategy() == SetOpStrategy::SETOP_HASHED)
        && is_worth_a_node(stock)
        && keys.iter().all(|key| key.equality.encoding() != KeyEncoding::Hashed)
}

/// The operation whose leaves are the relation's members, and how many of its kind have it in their left inputs.
fn find<'a>(root: Pg<'a, PlannerInfo>, relation: Pg<RelOptInfo>) -> Option<(Pg<'a, SetOperationStmt>, usize)> {
    // The parser numbers the leaves from left to right.
    let leftmost = |tree: Pg<Node>| {
        let edge = std::iter::successors(Some(tree), |node| Some(node.cast::<SetOperationStmt>()?.larg()));
        Some(edge.last()?.cast::<pg_sys::RangeTblRef>()?.rtindex())
    };
    let members = relation.relids().members();
    let mut tree =
        root.parse().setOperations().filter(|_| relation.reloptkind() == pg_sys::RelOptKind::RELOPT_UPPER_REL)?;
    let mut links = 0;
    loop {
        let statement = tree.cast::<SetOperationStmt>()?;
        let is_link = statement.larg().cast().is_some_and(|left| is_alike(left, statement));
        (tree, links) = match leftmost(statement.rarg())? {
            divide if *members.last()? < divide => (statement.larg(), if is_link { links + 1 } else { 0 }),
            divide if members[0] >= divide => (statement.rarg(), 0),
            _ => return Some((statement, links)),
        };
    }
}

fn keys_of(statement: Pg<SetOperationStmt>) -> Result<Vec<KeySpec>, Reason> {
    require(statement.colTypes().len() <= MAX_KEYS, Reason::TooManyColumns)?;
    let columns = statement.groupClauses().iter().zip(statement.colTypes().into_iter().zip(statement.colCollations()));
    let keys = columns.map(|(clause, (kind, collation))| {
        let equality = Equality::of(clause.eqop(), [kind; 2], collation).filter(|_| clause.hashable())?;
        Some(KeySpec { equality, nulls: NullRule::MatchesNull, build_is_left: true })
    });
    keys.collect::<Option<_>>().ok_or(Reason::Unhashable)
}

fn is_alike(a: Pg<SetOperationStmt>, b: Pg<SetOperationStmt>) -> bool {
    (a.op(), a.all()) == (b.op(), b.all()) && has_same_columns(a, b)
}

/// Collects the inputs of a chain of the same operator. `a EXCEPT (b EXCEPT c)` is no chain: EXCEPT chains only to the left.
fn flatten(top: Pg<SetOperationStmt>) -> Vec<Pg<Node>> {
    let (mut inputs, mut pending) = (Vec::new(), vec![(top.node(), true)]);
    while let Some((node, may_descend)) = pending.pop() {
        match node
            .cast()
            .filter(|&other| is_alike(other, top) && may_descend && inputs.len() + pending.len() + 2 <= MAX_INPUTS)
        {
            Some(statement) => {
                pending.push((statement.rarg(), top.op() == SetOperation::SETOP_INTERSECT));
                pending.push((statement.larg(), true));
            }
            None => inputs.push(node),
        }
    }
    inputs
}
