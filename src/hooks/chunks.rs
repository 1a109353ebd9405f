//! A parallel scan of TimescaleDB 2.29 that [gives workers no chunks](crate::node::path::can_do_without_leader).
//!
//! Its rows are lost if the leader takes no part, or if a worker ends a parallel node above before the leader comes
//! to it. Stock's plans lose them too. But our nodes change which Gather is the cheapest, and who comes first.

use pgrx::pg_sys::{CustomScan, Gather, GatherMerge, Node, Param, ParamKind, Plan};

use crate::analysis::plans::{exprs_of, params_in};
use crate::analysis::sites::Sites;
use crate::analysis::tree;
use crate::in_place::edit::Editor;
use crate::pg::walk::any_node;
use crate::pg::{Pg, Tree, globals, sys};

fn starves_workers(scan: Pg<Plan>) -> bool {
    if !scan.parallel_aware() || scan.cast::<CustomScan>().is_none_or(|scan| scan.provider() != c"ChunkAppend") {
        return false;
    }
    let conditions_of =
        |plan| exprs_of(plan).0.into_iter().filter(move |&expr| Some(expr) != Pg::<Plan>::targetlist(plan).tree());
    let conditions = Vec::from_iter(tree::plans_under([scan]).into_iter().flat_map(conditions_of));
    let is_given = |node: Pg<Node>| node.cast::<Param>().is_some_and(|it| it.paramkind() == ParamKind::PARAM_EXTERN);
    conditions.iter().any(|&expr| !params_in(expr).is_empty())
        && !conditions.iter().any(|&expr| sys::contain_mutable_functions(expr) || any_node(expr, is_given))
}

/// Takes the workers from each Gather that could lose rows in this way.
pub fn keep_rows(sites: &Sites) {
    let is_gather = |plan: Pg<Plan>| plan.is::<Gather>() || plan.is::<GatherMerge>();
    for site in sites.nodes.iter().filter(|site| starves_workers(site.plan)) {
        let above = || sites.upward(site).skip(1).map(|site| site.plan);
        let is_race = above().take_while(|&plan| !is_gather(plan)).any(|plan| plan.parallel_aware());
        let gather = above().find(|&plan| is_gather(plan));
        if let Some(gather) = gather.filter(|_| is_race || !globals::parallel_leader_participation()) {
            Editor::new(sites.statement).forgo_workers(gather);
        }
    }
}
