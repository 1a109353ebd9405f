//! The operators, and the names of their nodes.

use std::ffi::CStr;
use std::sync::OnceLock;

use pgrx::pg_sys::{CustomScan, CustomScanMethods};

use super::node::Pg;
use super::operator::Operator;
use super::sys;
use super::{Static, exec};

struct Registry {
    operators: &'static [&'static dyn Operator],
    methods: &'static [Static<CustomScanMethods>],
}

static REGISTRY: OnceLock<Registry> = OnceLock::new();

fn names(operators: &'static [&'static dyn Operator]) -> impl Iterator<Item = &'static CStr> {
    operators.iter().flat_map(|operator| operator.node_names().iter().copied())
}

/// A worker finds a node's methods by its name.
pub fn register(operators: &'static [&'static dyn Operator]) {
    REGISTRY.get_or_init(|| {
        let methods = |name: &CStr| {
            Static(CustomScanMethods { CustomName: name.as_ptr(), CreateCustomScanState: Some(exec::create_state) })
        };
        let methods = &*names(operators).map(methods).collect::<Vec<_>>().leak();
        // SAFETY: the methods are never freed.
        methods.iter().for_each(|methods| unsafe { sys::RegisterCustomScanMethods(&methods.0) });
        Registry { operators, methods }
    });
}

fn registry() -> &'static Registry {
    REGISTRY.get().expect("the library has been initialised")
}

pub fn operators() -> impl Iterator<Item = &'static dyn Operator> {
    registry().operators.iter().copied()
}

pub fn node_names() -> impl Iterator<Item = &'static CStr> {
    names(registry().operators)
}

pub fn scan_methods(name: &CStr) -> *const CustomScanMethods {
    &registry().methods[node_names().position(|known| known == name).expect("an operator lists its names")].0
}

/// The place of the node's name among `node_names`, if the node is ours.
pub fn number_of(scan: Pg<CustomScan>) -> Option<usize> {
    registry().methods.iter().position(|methods| std::ptr::eq(&methods.0, scan.methods))
}
