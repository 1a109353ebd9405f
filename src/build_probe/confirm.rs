//! Deciding whether rows with equal keys really match.

use pgrx::pg_sys::{ExprContext, ExprState};
use winnow_engine::join::{NullRule, Output};
use winnow_engine::rows::Column;

use super::layout::{Layout, Origin};
use super::{Exprs, Spec};
use crate::expr::condition::Conditions;
use crate::expr::equality::{Equality, KeyEncoding};
use crate::expr::{scan_column, scan_columns};
use crate::node::Started;
use crate::pg::error::{Guard, check_interrupts, guard};
use crate::pg::executor::{Function, check_execute_privilege, in_context, passes, reset, set_value};
use crate::pg::{Pg, sys};

/// A key of which the engine has only a hash.
struct HashedKey<'e> {
    equals: Function<'e>,
    /// The value's column on the build and the probe side.
    columns: [usize; 2],
    build_is_left: bool,
    unknown_matches: bool,
}

pub struct Confirmation<'e> {
    keys: Vec<HashedKey<'e>>,
    /// The leading conditions of the residual.
    conditions: Conditions<'e>,
    /// The whole residual, and the scan tuple's columns that it reads.
    qual: Option<Pg<'e, ExprState>>,
    inputs: Vec<usize>,
    origins: Vec<Origin>,
}

impl<'e> Confirmation<'e> {
    pub fn new(node: &Started<'e>, spec: &Spec, layout: &Layout) -> Self {
        let residual = Exprs::of(node.scan()).residual;
        spec.keys.iter().for_each(|key| check_execute_privilege(key.equality.function()));
        let keys = spec.keys.iter().enumerate().filter(|(_, key)| key.equality.encoding() == KeyEncoding::Hashed);
        let equals = |equality: Equality| {
            // SAFETY: the current memory context lasts as long as the node.
            let function = unsafe { equality.prepare() };
            // Stock's SetOp does not count its comparisons.
            if spec.kind.is_set_operation() { function } else { function.tracked() }
        };
        let keys = keys.map(|(index, key)| HashedKey {
            equals: equals(key.equality),
            columns: layout.sides.each_ref().map(|side| side.keys[index].value),
            build_is_left: key.build_is_left,
            unknown_matches: key.nulls == NullRule::MatchesAnything,
        });
        // SAFETY: the residual is from the node's plan. Compiling it also checks privileges.
        let qual = unsafe { sys::ExecInitQual(residual, **node.state()) };
        Self {
            keys: keys.collect(),
            qual,
            conditions: Conditions::new(node.state().state(), residual, &mut scan_column),
            inputs: scan_columns(residual),
            origins: layout.origins.clone(),
        }
    }

    /// # Safety
    /// The context must have a scan slot of the node, and the pairs hold live values as the layout describes them.
    pub unsafe fn apply(&mut self, pairs: &Output, matches: &mut [bool], context: Pg<ExprContext>) {
        let column = |position: usize| -> &Column {
            let Origin::Column(side, column) = self.origins[position] else {
                unreachable!("a join's columns are its children's")
            };
            &pairs.sides[side as usize].columns[column]
        };
        matches.fill(true);
        // SAFETY: the caller vouches for the values.
        if unsafe { self.conditions.apply(&column, matches) } && self.keys.is_empty() {
            return;
        }
        let (slot, memory) = (context.ecxt_scantuple(), context.ecxt_per_tuple_memory());
        // SAFETY: the functions and the qual get the columns that they were set up for, and the loop owns nothing.
        guard(|guard| unsafe {
            for (row, matches) in matches.iter_mut().enumerate().filter(|(_, matches)| **matches) {
                check_interrupts();
                reset(guard, context);
                *matches = in_context(memory, || self.keys.iter_mut().all(|key| key.holds(guard, pairs, row)));
                if let Some(qual) = self.qual.filter(|_| *matches && self.conditions.is_open(row)) {
                    for &position in &self.inputs {
                        set_value(slot, position, column(position).words[row], column(position).nulls[row]);
                    }
                    *matches = passes(guard, qual, context);
                }
            }
        });
    }
}

impl HashedKey<'_> {
    /// # Safety
    /// The row must hold live values of the key, and see [`Guard`].
    unsafe fn holds(&mut self, guard: Guard, pairs: &Output, row: usize) -> bool {
        let [build, probe] = [0, 1].map(|side| &pairs.sides[side].columns[self.columns[side]]);
        if build.nulls[row] || probe.nulls[row] {
            // The engine has applied the key's NULL rule.
            return true;
        }
        let (build, probe) = (build.words[row], probe.words[row]);
        // SAFETY: the values are the operator's arguments, in its order.
        let result =
            unsafe { self.equals.call(guard, if self.build_is_left { [build, probe] } else { [probe, build] }) };
        result.map_or(self.unknown_matches, |result| result as u8 != 0)
    }
}
