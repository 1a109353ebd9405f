//! Finding what reads the tables of a query level, and moving tables that only conditions read into an EXISTS.

use std::ptr::null_mut;

use pgrx::pg_sys::{
    self, FromExpr, JoinExpr, JoinType, Node, Query, RTEKind, RangeTblEntry, RangeTblRef, SubLink, Var,
};

use super::redundant;
use super::repeats::{self, Usage};
use crate::expr::spellings::conjuncts;
use crate::pg::conditions::all_of;
use crate::pg::{List, Pg, Slot, Tree, compat, make, sys};

pub fn tables_in<'a>(tree: impl Tree<'a>) -> Vec<i32> {
    sys::pull_vars_of_level(tree.tree(), 0).iter().filter_map(Pg::cast::<Var>).map(|var| var.varno()).collect()
}

/// What reads the tables of a query level.
pub struct Readers<'a> {
    query: Pg<'a, Query>,
    pub ignores_repeats: bool,
    /// Nothing above reads the outputs, so they do not count.
    pub drops_outputs: bool,
    /// The tables that no outer join can make NULL, and the left joins that none can.
    pub tables: Vec<i32>,
    pub left_joins: Vec<Pg<'a, JoinExpr>>,
    /// The WHERE and the ONs among those, with their parts. Each of those means the same in WHERE.
    pub filters: Vec<Slot<'a>>,
    pub conditions: Vec<Pg<'a, Node>>,
    /// All else that reads a table.
    pub fixed: Vec<Pg<'a, Node>>,
}

impl<'a> Readers<'a> {
    /// `None` if the query has no table that could move.
    pub fn of(query: Pg<'a, Query>, usage: Usage) -> Option<Self> {
        let ignores_repeats = repeats::are_ignored(query, usage);
        let is_select = query.commandType() == pg_sys::CmdType::CMD_SELECT;
        let may_have_some = ignores_repeats || (is_select && query.rtable().iter().any(has_keys));
        (may_have_some && !query.rtable().iter().any(|entry| entry.lateral())).then_some(())?;
        let drops_outputs = repeats::outputs_are_ignored(query, usage);
        let fixed = [
            query.targetList().tree().filter(|_| !drops_outputs),
            compat::grouping_keys(query).tree(),
            query.havingQual(),
            query.returningList().tree(),
            query.withCheckOptions().tree(),
        ];
        let (fixed, (tables, left_joins, filters, conditions)) =
            (fixed.into_iter().flatten().collect(), Default::default());
        let mut this = Self { query, ignores_repeats, drops_outputs, tables, left_joins, filters, conditions, fixed };
        this.read_from();
        this.conditions = this.filters.iter().flat_map(|filter| conjuncts(filter.get())).collect();
        // A merged column of USING could stand for any table.
        let mut read = this.fixed.iter().chain(&this.conditions).flat_map(|&tree| tables_in(tree));
        read.all(|index| this.entry(index).rtekind() != RTEKind::RTE_JOIN).then_some(this)
    }

    fn read_from(&mut self) {
        let mut pending = vec![self.query.from().node()];
        while let Some(node) = pending.pop() {
            if let Some(from) = node.cast::<FromExpr>() {
                self.filters.push(slot!(from, quals));
                pending.extend(from.fromlist().iter().rev());
            } else if let Some(join) = node.cast::<JoinExpr>() {
                let (sides, condition) = ([join.larg(), join.rarg()], slot!(join, quals));
                match join.jointype() {
                    JoinType::JOIN_INNER => {
                        self.filters.push(condition);
                        pending.extend(sides.into_iter().rev());
                    }
                    kind @ (JoinType::JOIN_LEFT | JoinType::JOIN_RIGHT) => {
                        let kept = usize::from(kind == JoinType::JOIN_RIGHT);
                        self.left_joins.extend((kept == 0).then_some(join));
                        self.fixed.extend(condition.get().into_iter().chain([sides[1 - kept]]));
                        pending.push(sides[kept]);
                    }
                    _ => self.fixed.push(node),
                }
            } else {
                self.tables.push(node.to::<RangeTblRef>().rtindex());
            }
        }
    }

    pub fn entry(&self, index: i32) -> Pg<'a, RangeTblEntry> {
        self.query.rtable().numbered(index).expect("an entry of the range table")
    }

    /// Whether the entry could stand in a subquery.
    pub fn is_movable(&self, index: i32) -> bool {
        use RTEKind::*;
        matches!(self.entry(index).rtekind(), RTE_RELATION | RTE_SUBQUERY | RTE_CTE | RTE_VALUES)
            && !self.entry(index).self_reference()
            && index != self.query.resultRelation()
    }
}

pub fn has_keys(entry: Pg<RangeTblEntry>) -> bool {
    entry.subquery().is_some_and(redundant::has_any)
}

/// # Safety
/// The filter must be part of the rewriter's own copy of the statement.
pub unsafe fn remove_conditions<'a>(filter: Slot<'a>, conditions: &[Pg<'a, Node>]) {
    let rest = Vec::from_iter(conjuncts(filter.get()).into_iter().filter(|part| !conditions.contains(part)));
    // SAFETY: the caller vouches for it.
    unsafe { filter.set((!rest.is_empty()).then(|| all_of(rest))) }
}

/// Makes `EXISTS (SELECT FROM tables WHERE condition)`. Each table keeps its index in the subquery. In the other level,
/// an entry of one row with no columns has that.
///
/// # Safety
/// The query must be part of the rewriter's own copy of the statement, and read the tables nowhere, or only in outputs that it drops.
pub unsafe fn move_to_exists<'a>(
    query: Pg<'a, Query>,
    tables: &[i32],
    condition: Pg<'a, Node>,
    drops_outputs: bool,
) -> Pg<'a, SubLink> {
    // SAFETY: the caller vouches for it. What moves goes one level down, but for the columns of the tables that move.
    unsafe {
        let entries = (1..).zip(query.rtable().iter()).map(|(index, entry)| {
            let empty = make::<RangeTblEntry>();
            set!(empty, rtekind: RTEKind::RTE_RESULT, eref: sys::makeAlias(c"*RESULT*".as_ptr(), null_mut()));
            if tables.contains(&index) { (empty, entry) } else { (entry, empty) }
        });
        let (outer, inner): (Vec<_>, Vec<_>) = entries.unzip();
        let references = tables.iter().map(|&index| {
            let reference = make::<RangeTblRef>();
            set!(reference, rtindex: index);
            reference
        });
        let (subquery, from, link) = (make::<Query>(), make::<FromExpr>(), make::<SubLink>());
        // The parser can put one node in two conditions.
        set!(from, fromlist: List::from_iter(references).raw(), quals: condition.deep_copy().raw());
        set!(subquery,
            commandType: pg_sys::CmdType::CMD_SELECT,
            canSetTag: true,
            hasSubLinks: query.hasSubLinks(),
            hasRowSecurity: (*query.raw()).hasRowSecurity,
            rtable: List::from_iter(inner).raw(),
            jointree: from.raw(),
        );
        compat::copy_privilege_checks(query, subquery);
        let columns = sys::pull_vars_of_level(subquery.tree(), 0);
        sys::IncrementVarSublevelsUp(subquery.node(), 1, 0);
        for column in columns.iter().filter_map(Pg::cast::<Var>).filter(|var| tables.contains(&var.varno())) {
            set!(column, varlevelsup: column.varlevelsup() - 1);
        }
        set!(link, subLinkType: pg_sys::SubLinkType::EXISTS_SUBLINK, subselect: subquery.node().raw(), location: -1);
        set!(query, rtable: List::from_iter(outer).raw(), hasSubLinks: true);
        if drops_outputs {
            set!(query, targetList: null_mut(), distinctClause: null_mut(), sortClause: null_mut());
        }
        link
    }
}
