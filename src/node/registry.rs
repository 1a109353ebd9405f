//! The operators, and the names of their nodes.

use std::ffi::CStr;
use std::sync::OnceLock;

use pgrx::pg_sys::{CustomScan, CustomScanMethods};

use super::{Operator, callbacks};
use crate::pg::{Pg, Static, sys};

/// Parallel query keys its shared memory by `plan_node_id`, so nodes that are added late start past the planner's.
pub const FIRST_LATE_NODE_ID: i32 = 1 << 24;
/// `winnow.stats` has a row for each name, and `winnow.statements` a bit of a `u16`.
pub const MAX_NODES: usize = u16::BITS as usize;

/// One name of one operator's nodes.
pub struct NodeType {
    pub name: &'static CStr,
    pub operator: &'static dyn Operator,
    /// Its place among [`node_types`].
    pub number: usize,
    pub methods: Static<CustomScanMethods>,
}

static OPERATORS: OnceLock<&[&dyn Operator]> = OnceLock::new();
static NODE_TYPES: OnceLock<&[NodeType]> = OnceLock::new();

/// A worker finds a node's methods by its name.
pub fn register(operators: &'static [&'static dyn Operator]) {
    OPERATORS.get_or_init(|| operators);
    NODE_TYPES.get_or_init(|| {
        let names =
            operators.iter().flat_map(|&operator| operator.node_names().iter().map(move |&name| (name, operator)));
        let types = names.enumerate().map(|(number, (name, operator))| {
            let methods =
                CustomScanMethods { CustomName: name.as_ptr(), CreateCustomScanState: Some(callbacks::create_state) };
            NodeType { name, operator, number, methods: Static(methods) }
        });
        let types = &*Vec::from_iter(types).leak();
        assert!(types.len() <= MAX_NODES, "too many node names");
        // SAFETY: the methods are never freed.
        types.iter().for_each(|kind| unsafe { sys::RegisterCustomScanMethods(&kind.methods.0) });
        types
    });
}

pub fn operators() -> &'static [&'static dyn Operator] {
    OPERATORS.get().expect("the library has been initialised")
}

pub fn node_types() -> &'static [NodeType] {
    NODE_TYPES.get().expect("the library has been initialised")
}

pub fn named(name: &CStr) -> &'static NodeType {
    node_types().iter().find(|kind| kind.name == name).expect("an operator lists its names")
}

/// `None` for another extension's node.
pub fn type_of(scan: Pg<CustomScan>) -> Option<&'static NodeType> {
    node_types().iter().find(|kind| std::ptr::eq(&kind.methods.0, scan.methods()))
}

/// The name of a node of ours that was put into the finished plan, and so has no path.
pub fn name_in_place(scan: Pg<CustomScan>) -> Option<&'static CStr> {
    type_of(scan).filter(|_| scan.plan_node_id() >= FIRST_LATE_NODE_ID).map(|kind| kind.name)
}
