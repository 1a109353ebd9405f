//! What the statistics say about the work of a join.

use pgrx::pg_sys::JoinType::{self, JOIN_ANTI, JOIN_SEMI};
use pgrx::pg_sys::{Node, PlannerInfo, RelOptInfo, SemiAntiJoinFactors};
use winnow_engine::join::Kind;

use crate::analysis::estimates::{cost_of, distinct_values, span_of};
use crate::build_probe::cost::Work;
use crate::build_probe::{Exprs, Spec};
use crate::expr::equality::KeyEncoding;
use crate::pg::{List, Pg};

pub struct Join<'a> {
    pub root: Pg<'a, PlannerInfo>,
    /// The build and the probe side.
    pub sides: [Pg<'a, RelOptInfo>; 2],
    pub exprs: Exprs<'a>,
    pub filter: List<'a, Node>,
    /// As the query has it.
    pub join_type: JoinType::Type,
    pub factors: Option<SemiAntiJoinFactors>,
    pub is_rewritten: bool,
}

pub fn work(join: Join, spec: &Spec) -> Work {
    let Join { root, sides, exprs, filter, join_type, factors, is_rewritten } = join;
    let (rows, has_residual) = (sides.map(|side| side.rows().max(1.0)), !exprs.residual.is_empty());
    let distinct = [0, 1].map(|side| distinct_values(root, exprs.keys[side], rows[side]));
    let mut pairs = rows[0] * rows[1] / distinct[0].max(distinct[1]);
    if let Some(factors) = factors.filter(|_| spec.kind.settles_probe_row_once() || spec.kind.settles_build_row_once())
    {
        // As for stock's loops: a row with matches meets the first after a share of its candidates.
        let (matched, matches) = (factors.outer_match_frac, factors.match_count);
        pairs *= 1.0 - matched + matched * (2.0 / (matches + 1.0)).min(1.0);
    }
    let is_set = matches!(spec.kind, Kind::Semi | Kind::Anti | Kind::Mark) && !has_residual;
    let span = match (&spec.keys[..], exprs.keys[0].first()) {
        ([key], Some(expr)) if is_set && matches!(key.equality.encoding(), KeyEncoding::Integer(_)) => {
            span_of(root, expr)
        }
        _ => None,
    };
    let is_hash_join = !is_rewritten && !matches!(join_type, JOIN_SEMI | JOIN_ANTI);
    let (residual, filter) = (cost_of(root, exprs.residual), cost_of(root, filter));
    Work {
        distinct_build_keys: if has_residual { rows[0] } else { distinct[0] },
        key_span: span,
        key_exprs: exprs.keys.map(|keys| cost_of(root, keys).per_tuple),
        confirmed_pairs: if has_residual { pairs } else { 0.0 },
        residual: residual.per_tuple,
        filter: filter.per_tuple,
        startup: residual.startup + filter.startup,
        // Against a unique key, `final_cost_hashjoin` takes the share of all pairs that match for that of outer rows.
        charged_rows: factors.filter(|_| is_hash_join).map(|factors| rows[1] * factors.outer_match_frac),
    }
}
