//! Whether a query level gives the same result however often each of its joined rows comes.

use pgrx::pg_sys::{self, Aggref, CmdType, Query};

use super::sublink::is_plain_select;
use crate::analysis::effects::has_row_bound;
use crate::pg::walk::any_node;
use crate::pg::{Pg, Tree, sys, tables};

const BLIND_AGGREGATES: [&str; 7] = ["bit_and", "bit_or", "bool_and", "bool_or", "every", "max", "min"];

/// What the level above makes of a query's rows.
#[derive(Clone, Copy, PartialEq)]
pub enum Usage {
    Rows,
    /// As IN does.
    Set,
    Existence,
}

pub fn are_ignored(query: Pg<Query>, usage: Usage) -> bool {
    let counts_repeats = |call: Pg<Aggref>| {
        let is_built_in = call.aggfnoid().to_u32() < pg_sys::FirstGenbkiObjectId;
        call.aggdistinct().is_empty()
            && !(is_built_in && BLIND_AGGREGATES.contains(&&*sys::function_name(call.aggfnoid())))
    };
    match query.commandType() {
        _ if query.hasWindowFuncs() || query.hasTargetSRFs() => false,
        CmdType::CMD_SELECT if query.hasAggs() => [query.targetList().tree(), query.havingQual()]
            .into_iter()
            .all(|tree| !any_node(tree, |node| node.cast().is_some_and(counts_repeats))),
        CmdType::CMD_SELECT => {
            !(query.groupClause().is_empty() && query.distinctClause().is_empty())
                || (usage != Usage::Rows && !has_row_bound(query))
                || outputs_are_ignored(query, usage)
        }
        // A row is changed once. But a BEFORE trigger that skips it is called for each repeat.
        CmdType::CMD_UPDATE | CmdType::CMD_DELETE => {
            query.rtable().numbered(query.resultRelation()).is_some_and(tables::is_changed_directly)
        }
        _ => false,
    }
}

pub fn outputs_are_ignored(query: Pg<Query>, usage: Usage) -> bool {
    usage == Usage::Existence && is_plain_select(query, true)
}
