//! What the planner tells the executor about a build-and-probe node.

use pgrx::pg_sys::{CustomScan, Node};
use serde::{Deserialize, Serialize};
use winnow_engine::join::{Kind, NullRule};

use crate::analysis::hazards::ReadAhead;
use crate::analysis::sites::Stop;
use crate::expr::equality::{Equality, KeyEncoding};
use crate::node::plan::exprs_of;
use crate::pg::{List, Pg};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct KeySpec {
    pub equality: Equality,
    pub nulls: NullRule,
    /// The build side's value is the operator's left argument.
    pub build_is_left: bool,
}

/// How a join that starts as a Nested Loop goes over to hashing.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Switching {
    pub stop: Stop,
    /// The participants of a parallel plan share out the outer rows.
    pub is_partial: bool,
    pub keeps_order: bool,
    /// The outer rows after which it does, whatever they have cost.
    pub after_rows: Option<u64>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Spec {
    pub kind: Kind,
    pub keys: Vec<KeySpec>,
    /// The child that is hashed. The others are probe inputs.
    pub build_child: usize,
    /// The smallest child of an INTERSECT, if another is hashed. It is the first probe input.
    pub smaller_child: Option<usize>,
    /// For each child, whether its plan is partial.
    pub partial: Vec<bool>,
    /// For the probe inputs.
    pub read_ahead: ReadAhead,
    /// A probe batch may be read before the build side.
    pub may_start_with_probe: bool,
    /// The build side has no row marks, so EvalPlanQual reads the same rows from it for each recheck.
    pub build_outlives_rechecks: bool,
    pub switching: Option<Switching>,
}

impl Spec {
    pub fn new(kind: Kind, keys: Vec<KeySpec>, build_child: usize) -> Self {
        Self {
            kind,
            keys,
            build_child,
            smaller_child: None,
            partial: Vec::new(),
            read_ahead: ReadAhead::Freely,
            may_start_with_probe: true,
            build_outlives_rechecks: false,
            switching: None,
        }
    }

    /// The child for each of the engine's inputs.
    pub fn input_children(&self) -> impl Iterator<Item = usize> {
        let first = [Some(self.build_child), self.smaller_child];
        let others = (0..self.partial.len()).filter(move |&child| !first.contains(&Some(child)));
        first.into_iter().flatten().chain(others)
    }

    /// The part of the node's memory that is for probe rows which wait for the switch.
    pub fn backlog_bytes(&self, budget_bytes: usize) -> usize {
        self.switching.map_or(0, |_| budget_bytes / 4)
    }

    pub fn has_hashed_key(&self) -> bool {
        self.keys.iter().any(|key| key.equality.encoding() == KeyEncoding::Hashed)
    }
}

/// The expressions of a join. A set operation has none: its keys are its columns.
#[derive(Clone, Copy)]
pub struct Exprs<'a> {
    /// For the build and the probe side.
    pub keys: [List<'a, Node>; 2],
    /// Conditions that a pair with equal keys must also meet.
    pub residual: List<'a, Node>,
}

impl<'a> Exprs<'a> {
    /// As a path's template takes them.
    pub fn lists(self) -> Vec<List<'a, Node>> {
        vec![self.keys[0], self.keys[1], self.residual]
    }

    pub fn of(scan: Pg<'a, CustomScan>) -> Self {
        Self { keys: [0, 1].map(|side| exprs_of(scan, side)), residual: exprs_of(scan, 2) }
    }
}
