//! A scan's qual in stages, so that a column is decoded only for the tuples that the clauses before it let pass.

use pgrx::pg_sys::{EState, Node, TupleDescData, Var};
use winnow_engine::rows::Column;

use super::deform::{Deformer, Tuple};
use super::lookahead::Lookahead;
use crate::analysis::renaming::position_of;
use crate::expr::condition::Conditions;
use crate::pg::walk::{any_node, each_node};
use crate::pg::{List, Pg};

/// Each stage walks the tuples from their start. The last takes all the remaining clauses.
const MAX_STAGES: usize = 4;

/// Consecutive clauses, of which only the first reads new columns.
pub struct Stage<'e> {
    pub conditions: Conditions<'e>,
    pub deformer: Deformer,
    columns: Vec<Column>,
}

/// They end with the first that has a clause which cannot run on columns.
pub fn split<'e>(estate: Pg<'e, EState>, descriptor: Pg<TupleDescData>, qual: List<'e, Node>) -> Vec<Stage<'e>> {
    let (mut groups, mut read) = (Vec::<Vec<Pg<Node>>>::new(), Vec::new());
    for clause in qual.iter() {
        let is_new = |node: Pg<Node>| node.cast::<Var>().is_some_and(|var| !read.contains(&var.varattno()));
        if groups.is_empty() || (groups.len() < MAX_STAGES && any_node(clause, is_new)) {
            groups.push(Vec::new());
            read.clear();
        }
        if groups.len() < MAX_STAGES {
            each_node(clause, |node| read.extend(node.cast::<Var>().map(|var| var.varattno())));
        }
        groups.last_mut().expect("one was begun").push(clause);
    }
    let mut stages: Vec<Stage> = Vec::new();
    for clauses in groups {
        if stages.last().is_none_or(|stage| stage.conditions.is_complete()) {
            stages.push(Stage::new(estate, descriptor, List::from_iter(clauses)));
        }
    }
    stages
}

impl<'e> Stage<'e> {
    fn new(estate: Pg<'e, EState>, descriptor: Pg<TupleDescData>, clauses: List<'e, Node>) -> Self {
        let mut tested = Vec::new();
        let mut column_of = |var: Pg<Var>| {
            let index = position_of(var)?;
            Some(tested.iter().position(|&(known, _)| known == index).unwrap_or_else(|| {
                tested.push((index, tested.len()));
                tested.len() - 1
            }))
        };
        let conditions = Conditions::new(estate, clauses, &mut column_of);
        tested.truncate(if conditions.is_empty() { 0 } else { tested.len() });
        let columns = tested.iter().map(|_| Column::default()).collect();
        Self { conditions, deformer: Deformer::new(descriptor, &tested), columns }
    }

    /// As [`Conditions::apply`], with a flag for each tuple.
    ///
    /// # Safety
    /// The tuples must be the relation's, and pinned.
    pub unsafe fn apply(&mut self, tuples: &[Tuple], passed: &mut Vec<bool>, lookahead: &mut Lookahead) -> bool {
        passed.clear();
        passed.resize(tuples.len(), true);
        // SAFETY: the caller vouches for the tuples, and the columns were numbered for these conditions.
        unsafe {
            self.deformer.deform_anew(tuples, &mut self.columns, lookahead);
            lookahead.pass();
            self.conditions.apply(&|index| &self.columns[index], passed)
        }
    }
}
