//! What is known of a join when its kind is chosen, and the ways in which the engine could run it.

use std::ffi::CStr;

use winnow_engine::join::Kind;

use crate::analysis::Reason;
use crate::pg::settings::{Direction, SEMI_DIRECTION};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum JoinType {
    Inner,
    Left,
    Right,
    Full,
    Semi,
    Anti,
    /// A left join that a rewrite made, which gives each outer row once.
    Mark,
}

pub struct Shape {
    pub join_type: JoinType,
    /// It stands for a sublink.
    pub is_rewritten: bool,
    pub keys: usize,
    /// The keys of the form `(x = y) IS NOT FALSE`.
    pub null_aware_keys: usize,
    pub has_residual: bool,
    /// The rows that it returns have columns of the inner side.
    pub returns_inner_columns: bool,
    /// No outer row has more than one match.
    pub inner_is_unique: bool,
    /// Evaluating the outer side's keys could raise an error.
    pub outer_keys_can_fail: bool,
    /// Its conditions could fail on a pair that stock never tries, since it stops at a row's first match.
    pub can_fail_past_match: bool,
    /// Reading outer rows that nobody has asked for could raise an error that stock would not.
    pub must_stream_outer: bool,
}

impl Shape {
    /// Whether a sublink that stock would evaluate row by row can run in reverse.
    pub fn can_hash_outer(&self) -> bool {
        let has_simple_nulls = self.null_aware_keys == 0 || (self.keys == 1 && !self.has_residual);
        // The outer keys would be computed first, and stock never computes them if the subquery is empty.
        has_simple_nulls && !self.outer_keys_can_fail && !self.must_stream_outer
    }
}

pub const OUTER: usize = 0;
pub const INNER: usize = 1;

#[derive(Clone, Copy)]
pub struct Proposal {
    pub name: &'static CStr,
    pub kind: Kind,
    /// The input that is hashed: [`OUTER`] or [`INNER`].
    pub build_input: usize,
    /// What EXPLAIN shows where the name does not say everything.
    pub label: Option<&'static str>,
}

impl Proposal {
    pub fn new(name: &'static CStr, kind: Kind, build_input: usize) -> Self {
        Self { name, kind, build_input, label: None }
    }

    pub fn labelled(self, label: &'static str) -> Self {
        Self { label: Some(label), ..self }
    }
}

/// Applies `winnow.semi_direction` to the two ways of running a semi or anti join.
pub fn directions(forward: Option<Proposal>, reverse: Option<Proposal>) -> Result<Vec<Proposal>, Reason> {
    let either = forward.or(reverse).ok_or(Reason::NoEquality)?;
    Ok(match SEMI_DIRECTION.get() {
        Direction::Auto => forward.into_iter().chain(reverse).collect(),
        Direction::Forward => vec![either],
        Direction::Reverse => vec![reverse.unwrap_or(either)],
    })
}
