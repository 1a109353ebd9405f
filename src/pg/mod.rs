//! Sound wrappers of PostgreSQL's structures and functions, its errors and settings, and every version difference.
//!
//! All of it rests on one fact: a backend has one thread, and this library starts no other.

#[macro_use]
mod handle;

pub mod allocator;
pub mod buffers;
pub mod compat;
pub mod conditions;
pub mod deadline;
pub mod error;
pub mod executor;
mod fields;
pub mod globals;
pub mod indexes;
mod list;
pub mod plan_cache;
mod relids;
mod scoped;
pub mod settings;
pub mod shared_memory;
pub mod sys;
pub mod tables;
pub mod unguarded;
pub mod walk;

pub use fields::with_relation;
pub use handle::{Handle, Pg, Slot, Tree, make};
pub use list::List;
pub use relids::Relids;
pub use scoped::{Scoped, Static};

use pgrx::pg_sys::{JoinPathExtraData, JoinType, PlannerInfo, RelOptInfo, UpperRelationKind};

/// A relation for which the planner has just made its own paths, with the arguments of the hook that it calls then.
#[derive(Clone, Copy)]
pub enum PathSite<'a> {
    Join(JoinCall<'a>),
    Upper {
        root: Pg<'a, PlannerInfo>,
        stage: UpperRelationKind::Type,
        input: Option<Pg<'a, RelOptInfo>>,
        relation: Pg<'a, RelOptInfo>,
    },
}

impl<'a> PathSite<'a> {
    pub fn relation(self) -> Pg<'a, RelOptInfo> {
        match self {
            PathSite::Join(call) => call.joined,
            PathSite::Upper { relation, .. } => relation,
        }
    }
}

/// The arguments of `set_join_pathlist_hook`.
#[derive(Clone, Copy)]
pub struct JoinCall<'a> {
    pub root: Pg<'a, PlannerInfo>,
    pub joined: Pg<'a, RelOptInfo>,
    /// The outer and the inner relation.
    pub sides: [Pg<'a, RelOptInfo>; 2],
    pub join_type: JoinType::Type,
    pub extra: Pg<'a, JoinPathExtraData>,
}
