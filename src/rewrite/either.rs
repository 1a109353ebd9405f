//! An EXISTS on equalities that are joined by OR, as one for each.
//!
//! ```sql
//! WHERE NOT EXISTS (SELECT FROM s WHERE a AND (s.x = t.k OR s.y = t.k))
//! WHERE NOT EXISTS (SELECT FROM s WHERE a AND s.x = t.k) AND NOT EXISTS (SELECT FROM s WHERE a AND s.y = t.k)
//! ```
//!
//! Some row passes the OR just if some row passes one of its arms. Without NOT, the parts are joined by OR.
//! Each has a key, and so can be hashed.

use pgrx::pg_sys::{BoolExprType, Node, SubLink, SubLinkType};

use super::sublink::{is_plain_select, refers_to_level};
use crate::expr::equality::Equality;
use crate::expr::spellings::{Compared, arguments, arms, conjuncts};
use crate::pg::conditions::{all_of, any_of};
use crate::pg::{Pg, sys};

pub struct Either<'a> {
    pub link: Pg<'a, SubLink>,
    pub is_negated: bool,
    arms: Vec<Pg<'a, Node>>,
    /// The subquery's other conditions.
    rest: Vec<Pg<'a, Node>>,
}

fn is_key(condition: Pg<Node>) -> bool {
    Compared::of(condition).is_some_and(|Compared { operation, sides, .. }| {
        let levels = sides.map(|side| [0, 1].map(|level| refers_to_level(side, level)));
        matches!(levels, [[true, false], [false, true]] | [[false, true], [true, false]])
            && Equality::of(operation.opno(), sides.map(Pg::result_type), operation.inputcollid()).is_some()
    })
}

impl<'a> Either<'a> {
    pub fn recognise(node: Pg<'a, Node>) -> Option<Self> {
        let negated = arguments(node, BoolExprType::NOT_EXPR).first();
        let link = negated.unwrap_or(node).cast::<SubLink>()?;
        (link.subLinkType() == SubLinkType::EXISTS_SUBLINK).then_some(())?;
        let mut rest = conjuncts(link.subquery().from().quals());
        let has_keys = |arms: &Vec<Pg<Node>>| arms.iter().all(|&arm| conjuncts(Some(arm)).into_iter().any(is_key));
        let (position, arms) =
            rest.iter().enumerate().find_map(|(position, &part)| Some((position, arms(part).filter(has_keys)?)))?;
        rest.remove(position);
        is_plain_select(link.subquery(), true).then_some(Self { link, is_negated: negated.is_some(), arms, rest })
    }

    /// The condition that stands for the one that was recognised. It is made of copies.
    pub fn split(&self) -> Pg<'a, Node> {
        let parts = self.arms.iter().map(|arm| {
            let (link, condition) = (self.link.deep_copy(), all_of(self.rest.iter().chain([arm]).copied()));
            // SAFETY: the copy is ours, and the condition is part of its original's.
            unsafe { set!(link.subquery().from(), quals: condition.deep_copy().raw()) };
            link.node()
        });
        if self.is_negated { all_of(parts.map(sys::make_notclause)) } else { any_of(parts) }
    }
}
