//! Deciding whether rows with equal keys really match.

use pgrx::pg_sys::{self, ExprContext, ExprState, List, Node, PlanState};
use winnow_engine::{Column, NullRule, Output};

use super::calls::{Function, check_execute_privilege, in_context, passes, reset, set_value};
use super::columns::{Columns, Origin, scan_column, scan_columns};
use super::compare::Condition;
use crate::pg::equality::{Equality, Method};
use crate::pg::error::check_interrupts;
use crate::pg::node::{Pg, items};
use crate::pg::spec::NodeSpec;
use crate::pg::sys;

/// A key of which the engine has only a hash.
struct HashedKey {
    equals: Function,
    /// The value's column on the build and the probe side.
    columns: [usize; 2],
    build_is_left: bool,
    unknown_matches: bool,
}

pub struct Recheck {
    keys: Vec<HashedKey>,
    /// The leading conditions of the residual.
    conditions: Vec<Condition>,
    /// The whole residual, if it has more than those, and the scan tuple's columns that it reads.
    qual: Option<Pg<ExprState>>,
    inputs: Vec<usize>,
    origins: Vec<Origin>,
}

impl Recheck {
    pub fn new(parent: Pg<PlanState>, spec: &NodeSpec, columns: &Columns, residual: *mut List) -> Self {
        spec.keys.iter().for_each(|key| check_execute_privilege(key.equality.function));
        let keys = spec.keys.iter().enumerate().filter(|(_, key)| key.equality.method == Method::Hashed);
        let equals = |Equality { function, types, collation, .. }| {
            let function = Function::with_types(function, &types, pg_sys::BOOLOID, collation);
            // Stock's SetOp does not count its comparisons.
            if spec.kind.is_set_operation() { function } else { function.tracked() }
        };
        let keys = keys.map(|(index, key)| HashedKey {
            equals: equals(key.equality),
            columns: columns.sides.each_ref().map(|side| side.keys[index].value),
            build_is_left: key.build_is_left,
            unknown_matches: key.nulls == NullRule::MatchesAnything,
        });
        let conditions: Vec<_> =
            items(residual).map_while(|clause| Condition::recognise(clause, &mut scan_column)).collect();
        // SAFETY: the residual is from the parent's plan. Compiling it also checks privileges.
        let qual = Pg::maybe(unsafe { sys::ExecInitQual(residual, parent.raw()) });
        Self {
            keys: keys.collect(),
            qual: qual.filter(|_| conditions.len() < items::<Node>(residual).len()),
            conditions,
            inputs: scan_columns(residual),
            origins: columns.origins.clone(),
        }
    }

    /// # Safety
    /// The context must have a scan slot of the node, and the caller be under a guard.
    pub unsafe fn apply(&mut self, pairs: &Output, matches: &mut [bool], context: Pg<ExprContext>) {
        let column = |position: usize| -> &Column {
            let Origin::Column(side, column) = self.origins[position] else {
                unreachable!("a join's columns are its children's")
            };
            &pairs.sides[side as usize].columns[column]
        };
        matches.fill(true);
        self.conditions.iter().for_each(|condition| condition.apply(&column, matches));
        if self.keys.is_empty() && self.qual.is_none() {
            return;
        }
        let slot = Pg::of(context.ecxt_scantuple);
        for (row, matches) in matches.iter_mut().enumerate().filter(|(_, matches)| **matches) {
            check_interrupts();
            // SAFETY: the functions and the qual get the columns that they were set up for.
            unsafe {
                reset(context);
                *matches =
                    in_context(context.ecxt_per_tuple_memory, || self.keys.iter_mut().all(|key| key.holds(pairs, row)));
                if let Some(qual) = self.qual.filter(|_| *matches) {
                    for &position in &self.inputs {
                        set_value(slot, position, column(position).words[row], column(position).nulls[row]);
                    }
                    *matches = passes(qual, context);
                }
            }
        }
    }
}

impl HashedKey {
    unsafe fn holds(&mut self, pairs: &Output, row: usize) -> bool {
        let [build, probe] = [0, 1].map(|side| &pairs.sides[side].columns[self.columns[side]]);
        if build.nulls[row] || probe.nulls[row] {
            // The engine has applied the key's NULL rule.
            return true;
        }
        let (build, probe) = (build.words[row], probe.words[row]);
        // SAFETY: the values are the operator's arguments, in its order.
        let result = unsafe { self.equals.call(if self.build_is_left { [build, probe] } else { [probe, build] }) };
        result.map_or(self.unknown_matches, |result| result as u8 != 0)
    }
}
