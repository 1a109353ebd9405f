//! The inner side of a Nested Loop that has an equality in its Join Filter, and that no adaptive join has taken.
//!
//! The loop passes its outer row's side of the equality, and keeps its filter. So the rows keep their order.

use pgrx::pg_sys::{self, CustomScan, NestLoop, Node, SubPlan};

use super::either::with_arms;
use super::{NAME, is_target, is_tiny, read_ahead};
use crate::analysis::plans::{Conduct, below_material, conduct_of, conduct_of_expr, hides_rows, reads_record};
use crate::analysis::sites::{Site, Sites};
use crate::analysis::tree;
use crate::in_place::edit::{Caution, Editor, KeyExprs};
use crate::in_place::loops::key_of;
use crate::pg::walk::any_node;
use crate::pg::{Pg, sys};

pub fn serve<'a>(editor: &mut Editor<'a>, sites: &Sites<'a>, site: &Site<'a>) -> Option<()> {
    let join =
        site.plan.cast::<NestLoop>().filter(|join| join.nestParams().is_empty() && !join.joinqual().is_empty())?;
    let (statement, inner) = (sites.statement, join.righttree().filter(|&inner| !is_tiny(below_material(inner)))?);
    let is_adaptive = |parent: usize| sites.nodes[parent].plan.cast::<CustomScan>().is_some_and(tree::drives_loop);
    let conduct = |tree: Pg<'a, Node>| conduct_of_expr(statement, tree, &site.loop_params);
    // Any but the first condition is evaluated only for some pairs, so its keys must be harmless for all.
    let is_harmless = |key: &KeyExprs<'a>, qual| {
        [key.stored, key.wanted].map(conduct) == [Conduct::Infallible; 2]
            && !(sys::contain_leaked_vars(qual) && hides_rows(statement))
    };
    let quals = join.joinqual().iter().enumerate();
    let keys = quals.filter_map(|(index, qual)| key_of(qual, &[]).filter(|key| index == 0 || is_harmless(key, qual)));
    let keys: Vec<KeyExprs> = keys.collect();
    let keys =
        with_arms(keys, join.joinqual().iter(), conduct, |part| key_of(part, &[]).filter(|key| is_harmless(key, part)));
    let below = (!keys.is_empty()).then(|| conduct_of(statement, inner))?;
    let is_stored = inner != below_material(inner) || inner.is::<pg_sys::CteScan>();
    let is_possible = below <= if is_stored { Conduct::Unknown } else { Conduct::Fallible }
        && !site.parent.is_some_and(is_adaptive)
        && join.joinqual().iter().all(|qual| conduct(qual) <= Conduct::Fallible)
        && !keys.iter().any(|key| any_node(key.wanted, Pg::is::<SubPlan>))
        && !reads_record(site.plan)
        && !reads_record(inner)
        && sites.is_stable(site.plan)
        && sites.has_stack_for(site)
        && !(sites.has_foreign_write()
            && tree::plans_under([inner]).into_iter().any(|plan| is_target(statement, plan)));
    let caution =
        Caution { read_ahead: read_ahead(below), key_can_fail: conduct(keys[0].stored) != Conduct::Infallible };
    is_possible.then(|| editor.serve_inner(NAME, join, &keys, caution))
}
