//! The engine's build-and-probe join, run on PostgreSQL's rows. The join and the set operation operators share it.
//!
//! An operator describes the work in a [`Spec`] and makes paths from a [`Candidate`]. At run time a [`BuildProbe`]
//! reads the children into batches, and turns the engine's output into columns of the scan tuple.

mod adaptive;
mod backlog;
mod confirm;
pub mod cost;
mod execution;
mod explain;
mod inputs;
mod key_filter;
mod layout;
mod output;
pub mod scan_tuple;
mod spec;

use pgrx::pg_sys::Path;
use serde::Serialize;

use crate::node::path::{Children, Template};
use crate::pg::{Pg, compat, settings};
pub use adaptive::Adaptive;
pub use execution::BuildProbe;
pub use spec::{Exprs, KeySpec, Spec, Switching};

/// A node that could produce a relation. Its plan's spec is the pair of `spec` and `own`.
pub struct Candidate<'a, T> {
    pub template: Template<'a>,
    pub spec: Spec,
    /// What only the operator needs to know.
    pub own: T,
    pub work: cost::Work,
}

/// The two forms of a candidate.
pub struct Paths<'a> {
    pub serial: Pg<'a, Path>,
    pub partial: Option<Pg<'a, Path>>,
}

impl<'a> Paths<'a> {
    pub fn new(serial: Pg<'a, Path>, partial: Option<Pg<'a, Path>>) -> Self {
        if settings::is_forced() && partial.is_some() {
            compat::disable(serial);
        }
        Self { serial, partial }
    }

    pub fn total_costs(&self) -> [f64; 2] {
        [self.serial.total_cost(), self.partial.map_or(f64::INFINITY, |path| path.total_cost())]
    }
}

impl<'a, T: Serialize> Candidate<'a, T> {
    pub fn paths(&self, serial: &Children<'a>, parallel: Option<&Children<'a>>) -> Paths<'a> {
        Paths::new(self.path(serial), parallel.map(|children| self.path(children)))
    }

    pub fn path(&self, children: &Children<'a>) -> Pg<'a, Path> {
        let spec = Spec { partial: children.partial.clone(), ..self.spec.clone() };
        let cost = cost::of(&spec, &self.work, children, self.template.relation.rows());
        self.template.path(children, &(spec, &self.own), cost)
    }
}
