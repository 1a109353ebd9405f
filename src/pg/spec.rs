//! What the planner tells the executor about a node. It travels as JSON in `custom_private`.
//!
//! Expressions are in `custom_exprs`, where the planner can see them: see [`Exprs`].

use std::ffi::{CStr, CString};

use pgrx::pg_sys::{self, List};
use serde::{Deserialize, Serialize};
use winnow_engine::{HeadStart, Kind, NullRule};

use super::equality::Equality;
use super::node::{items, list_of, pointers};
use super::sys;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct KeySpec {
    pub equality: Equality,
    pub nulls: NullRule,
    /// The build side's value is the operator's left argument.
    pub build_is_left: bool,
}

/// How far the node may read its probe side beyond the rows that it has been asked for.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum ReadAhead {
    /// The parent reads to the end.
    Freely,
    /// The parent may stop early, and should not wait long for its rows.
    Modestly,
    /// Also, a row that stock would never reach could raise an error.
    Never,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct NodeSpec {
    pub kind: Kind,
    pub keys: Vec<KeySpec>,
    /// The child that is hashed. The others are probe inputs.
    pub build_child: usize,
    /// The smallest child of an INTERSECT, if another is hashed. It is the first probe input.
    pub smaller_child: Option<usize>,
    /// For each child, whether its plan is partial.
    pub partial: Vec<bool>,
    pub read_ahead: ReadAhead,
    pub head_start: Option<HeadStart>,
    /// The join stands for a subquery that stock evaluates as an expression.
    pub marker: Option<usize>,
    /// The join as the query has it, for EXPLAIN.
    pub label: Option<String>,
}

impl NodeSpec {
    /// The child for each of the engine's inputs.
    pub fn input_children(&self) -> impl Iterator<Item = usize> {
        let first = [Some(self.build_child), self.smaller_child];
        let others = (0..self.partial.len()).filter(move |&child| !first.contains(&Some(child)));
        first.into_iter().flatten().chain(others)
    }

    pub fn to_node(&self) -> *mut pg_sys::Node {
        let json = CString::new(serde_json::to_string(self).expect("a spec is plain data")).expect("JSON escapes NUL");
        // SAFETY: the string is copied to the current memory context.
        unsafe { sys::makeString(sys::pstrdup(json.as_ptr())).cast() }
    }

    /// Reads the first entry of a `custom_private`.
    pub fn from_private(private: *mut List) -> Self {
        let string = items::<pg_sys::String>(private).next().expect("our nodes have a spec");
        // SAFETY: `to_node` made the string.
        serde_json::from_slice(unsafe { CStr::from_ptr(string.sval) }.to_bytes()).expect("this library wrote the spec")
    }
}

/// The expressions of a join. A set operation has none: its keys are its columns.
#[derive(Clone, Copy)]
pub struct Exprs {
    /// For the build and the probe side.
    pub keys: [*mut List; 2],
    /// Conditions that a pair with equal keys must also meet.
    pub residual: *mut List,
}

impl Exprs {
    pub const NONE: Exprs = Exprs { keys: [std::ptr::null_mut(); 2], residual: std::ptr::null_mut() };

    pub fn to_list(self) -> *mut List {
        list_of([self.keys[0], self.keys[1], self.residual])
    }

    pub fn from_list(list: *mut List) -> Self {
        let mut lists = pointers(list);
        let [build, probe, residual] = [(); 3].map(|()| lists.next().expect("three lists"));
        Self { keys: [build, probe], residual }
    }
}
