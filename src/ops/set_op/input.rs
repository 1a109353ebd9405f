//! The inputs of a set operation, and their paths.

use pgrx::pg_sys::UpperRelationKind::{UPPERREL_FINAL, UPPERREL_SETOP};
use pgrx::pg_sys::{Node, Path, PathTarget, PlannerInfo, RangeTblRef, RelOptInfo, SetOperation, SetOperationStmt};

use crate::node::path::{Children, ParallelChild};
use crate::node::stock_paths;
use crate::pg::walk::each_node;
use crate::pg::{Pg, Tree, globals, sys};

/// The range table indexes of the subqueries in a tree of set operations, from left to right.
fn leaves(tree: Pg<Node>) -> Vec<i32> {
    let mut found = Vec::new();
    each_node(tree, |node| found.extend(node.cast::<RangeTblRef>().map(|leaf| leaf.rtindex())));
    found
}

pub fn has_same_columns(a: Pg<SetOperationStmt>, b: Pg<SetOperationStmt>) -> bool {
    a.colTypes() == b.colTypes() && a.colCollations() == b.colCollations()
}

enum Form<'a> {
    /// The subquery's own result, and a target without the flag column of older servers.
    Leaf(Pg<'a, RelOptInfo>, Pg<'a, PathTarget>),
    /// Stock keeps no partial path for this, so we make one of its inputs.
    UnionAll(Vec<Input<'a>>),
    Nested,
}

/// Its first columns are those of the operation.
pub struct Input<'a> {
    pub relation: Pg<'a, RelOptInfo>,
    pub is_parallel_safe: bool,
    form: Form<'a>,
}

impl<'a> Input<'a> {
    /// The planner has made a relation for every input before it comes to their parent.
    pub fn new(root: Pg<'a, PlannerInfo>, parent: Pg<'a, SetOperationStmt>, node: Pg<'a, Node>) -> Self {
        let Some(reference) = node.cast::<RangeTblRef>() else {
            let relation = root.upper_relation(UPPERREL_SETOP, &leaves(node));
            let form = Self::union_all(root, parent, node).map_or(Form::Nested, Form::UnionAll);
            return Self { relation, form, is_parallel_safe: relation.consider_parallel() };
        };
        let relation = root.base_relation(reference.rtindex()).expect("a planned input");
        let result = relation.subroot().expect("a subquery").upper_relation(UPPERREL_FINAL, &[]);
        let target = stock_paths::leading_columns(root, relation.reltarget(), parent.colTypes().len());
        let is_parallel_safe = relation.consider_parallel() && sys::is_parallel_safe(root, target.exprs().tree());
        Self { relation, form: Form::Leaf(result, target), is_parallel_safe }
    }

    /// The inputs of a UNION ALL of plain subqueries that has the parent's columns.
    fn union_all(root: Pg<'a, PlannerInfo>, parent: Pg<'a, SetOperationStmt>, node: Pg<'a, Node>) -> Option<Vec<Self>> {
        let (mut inputs, mut pending) = (Vec::new(), vec![node]);
        while let Some(node) = pending.pop() {
            match node.cast::<SetOperationStmt>() {
                Some(union)
                    if union.op() == SetOperation::SETOP_UNION && union.all() && has_same_columns(union, parent) =>
                {
                    pending.extend([union.rarg(), union.larg()]);
                }
                Some(_) => return None,
                None => inputs.push(Self::new(root, parent, node)),
            }
        }
        Some(inputs)
    }

    pub fn serial_path(&self) -> Pg<'a, Path> {
        let best = |relation: Pg<'a, RelOptInfo>| relation.cheapest_total_path().expect("a planned input");
        match self.form {
            Form::Leaf(result, target) => self.scan(best(result), target),
            _ => best(self.relation),
        }
    }

    pub fn parallel_path(&self, root: Pg<'a, PlannerInfo>) -> ParallelChild<'a> {
        let path = match &self.form {
            Form::Leaf(result, target) => {
                Children::parallel_path(*result).map(|(path, is_partial)| (self.scan(path, *target), is_partial))
            }
            Form::UnionAll(inputs) => {
                let append = Self::partial_append(root, self.relation, inputs);
                append.map(|path| (path, true)).or_else(|| Children::parallel_path(self.relation))
            }
            Form::Nested => Children::parallel_path(self.relation),
        };
        path.filter(|(path, _)| path.parallel_safe())
    }

    /// The relation's target is still the union's own, which is that of each input.
    pub fn partial_append(
        root: Pg<'a, PlannerInfo>,
        relation: Pg<'a, RelOptInfo>,
        inputs: &[Self],
    ) -> Option<Pg<'a, Path>> {
        let children = Children::parallel(inputs.iter().map(|input| input.parallel_path(root)))?;
        // Only a Parallel Append can give a complete path to just one participant.
        (globals::enable_parallel_append() || !children.partial.contains(&false))
            .then(|| stock_paths::append(root, relation, &children))
    }

    fn scan(&self, child: Pg<'a, Path>, target: Pg<'a, PathTarget>) -> Pg<'a, Path> {
        stock_paths::subquery_scan(self.relation, child, target, self.is_parallel_safe)
    }
}
