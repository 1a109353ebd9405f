//! A join that only tests existence, as an EXISTS, of which the planner makes a semi join.
//!
//! ```sql
//! SELECT DISTINCT p.title FROM papers p JOIN authors a ON a.paper = p.id WHERE a.org = 1
//! SELECT DISTINCT p.title FROM papers p WHERE EXISTS (SELECT FROM authors a WHERE a.paper = p.id AND a.org = 1)
//! ```
//!
//! Only conditions read `a`, so the two give the same rows of `p`, and differ in how often. That does not show where
//! [repeats](super::repeats) are ignored. Nor does it differ if `a` is a SELECT DISTINCT of the keys that it is joined by.

use std::mem::discriminant;
use std::ptr::null_mut;

use pgrx::pg_sys::{
    self, FromExpr, JoinExpr, JoinType, Node, Query, RTEKind, RangeTblEntry, RangeTblRef, SubLink, Var,
};

use super::build::add_condition;
use super::redundant;
use super::repeats::{self, Usage};
use crate::expr::equality::{Equality, KeyEncoding};
use crate::expr::spellings::{Compared, conjuncts};
use crate::pg::conditions::all_of;
use crate::pg::{List, Pg, Slot, Tree, compat, make, sys};

/// Tables that conditions join to each other, and that nothing else reads.
pub struct Tested<'a> {
    pub tables: Vec<i32>,
    /// All that read one of them.
    conditions: Vec<Pg<'a, Node>>,
    /// The WHERE and the ONs that those are in.
    filters: Vec<Slot<'a>>,
    drops_outputs: bool,
}

fn tables_in<'a>(tree: impl Tree<'a>) -> Vec<i32> {
    sys::pull_vars_of_level(tree.tree(), 0).iter().filter_map(Pg::cast::<Var>).map(|var| var.varno()).collect()
}

/// The parts of FROM that no outer join can make NULL. A condition among those means the same in WHERE.
#[derive(Default)]
struct InnerJoins<'a> {
    tables: Vec<i32>,
    filters: Vec<Slot<'a>>,
    /// The rest of FROM.
    others: Vec<Option<Pg<'a, Node>>>,
}

impl<'a> InnerJoins<'a> {
    fn of(query: Pg<'a, Query>) -> Self {
        let (mut this, mut pending) = (Self::default(), vec![query.from().node()]);
        while let Some(node) = pending.pop() {
            if let Some(from) = node.cast::<FromExpr>() {
                this.filters.push(slot!(from, quals));
                pending.extend(from.fromlist().iter().rev());
            } else if let Some(join) = node.cast::<JoinExpr>() {
                let (sides, condition) = ([join.larg(), join.rarg()], slot!(join, quals));
                match join.jointype() {
                    JoinType::JOIN_INNER => {
                        this.filters.push(condition);
                        pending.extend(sides.into_iter().rev());
                    }
                    kind @ (JoinType::JOIN_LEFT | JoinType::JOIN_RIGHT) => {
                        let kept = usize::from(kind == JoinType::JOIN_RIGHT);
                        this.others.extend([condition.get(), Some(sides[1 - kept])]);
                        pending.push(sides[kept]);
                    }
                    _ => this.others.push(Some(node)),
                }
            } else {
                this.tables.push(node.to::<RangeTblRef>().rtindex());
            }
        }
        this
    }
}

/// The first group of such tables, in a query that has more than one entry. A condition that `is_correlated` stays where it is.
pub fn find<'a>(
    query: Pg<'a, Query>,
    usage: Usage,
    is_correlated: impl Fn(Pg<'a, Node>) -> bool,
) -> Option<Tested<'a>> {
    let entry = |index: i32| query.rtable().numbered(index).expect("an entry of the range table");
    let has_keys = |entry: Pg<RangeTblEntry>| entry.subquery().is_some_and(redundant::has_any);
    let ignores_repeats = repeats::are_ignored(query, usage);
    let is_select = query.commandType() == pg_sys::CmdType::CMD_SELECT;
    let may_have_some = ignores_repeats || (is_select && query.rtable().iter().any(has_keys));
    (may_have_some && !query.rtable().iter().any(|entry| entry.lateral())).then_some(())?;

    let InnerJoins { tables, filters, others } = InnerJoins::of(query);
    let all_conditions = filters.iter().flat_map(|filter| conjuncts(filter.get()));
    let (correlated, movable): (Vec<_>, Vec<_>) = all_conditions.partition(|&condition| is_correlated(condition));
    let movable = Vec::from_iter(movable.into_iter().map(|condition| (condition, tables_in(condition))));
    let drops_outputs = repeats::outputs_are_ignored(query, usage);
    let readers = [
        query.targetList().tree().filter(|_| !drops_outputs),
        compat::grouping_keys(query).tree(),
        query.havingQual(),
        query.returningList().tree(),
        query.withCheckOptions().tree(),
    ];
    let readers = readers.into_iter().chain(others).chain(correlated.into_iter().map(Some));
    let read = Vec::from_iter(readers.flat_map(tables_in));
    // A merged column of USING could stand for any table.
    let mut all_read = read.iter().chain(movable.iter().flat_map(|(_, tables)| tables));
    all_read.all(|&index| entry(index).rtekind() != RTEKind::RTE_JOIN).then_some(())?;

    let is_free = |&index: &i32| {
        use RTEKind::*;
        matches!(entry(index).rtekind(), RTE_RELATION | RTE_SUBQUERY | RTE_CTE | RTE_VALUES)
            && !entry(index).self_reference()
            && index != query.resultRelation()
            && !read.contains(&index)
    };
    let free = Vec::from_iter(tables.into_iter().filter(is_free));
    let conditions_on = |group: &[i32]| {
        Vec::from_iter(movable.iter().filter(|(_, tables)| tables.iter().any(|table| group.contains(table))))
    };
    let mut seen = Vec::new();
    free.iter().find_map(|&first| {
        let mut group = Some(vec![first]).filter(|_| !seen.contains(&first))?;
        let neighbours = |group: &[i32]| {
            let joined = conditions_on(group).into_iter().flat_map(|(_, tables)| tables.iter().copied());
            Vec::from_iter(joined.filter(|table| !group.contains(table)))
        };
        while let Some(table) = neighbours(&group).into_iter().find(|table| ignores_repeats && free.contains(table)) {
            group.push(table);
        }
        seen.extend(&group);
        let conditions = Vec::from_iter(conditions_on(&group).into_iter().map(|&(condition, _)| condition));
        let is_served = !neighbours(&group).is_empty()
            && (ignores_repeats
                || (has_keys(entry(first)) && matches_once(first, entry(first).subquery()?, &conditions)));
        is_served.then(|| Tested { tables: group, conditions, filters: filters.clone(), drops_outputs })
    })
}

/// For `f(these tables) = g(others)`: the equality, and the first of those sides.
fn key_of<'a>(condition: Pg<'a, Node>, tables: &[i32]) -> Option<(Equality, Pg<'a, Node>)> {
    let Compared { operation, sides, .. } = Compared::of(condition)?;
    let reads = |side: Pg<'a, Node>, is_own| tables_in(side).iter().all(|table| tables.contains(table) == is_own);
    let own = [0, 1].into_iter().find(|&own| reads(sides[own], true) && reads(sides[1 - own], false))?;
    Some((Equality::of(operation.opno(), sides.map(Pg::result_type), operation.inputcollid())?, sides[own]))
}

/// Whether the conditions fix each column by which the subquery with this index is distinct.
fn matches_once<'a>(index: i32, subquery: Pg<'a, Query>, conditions: &[Pg<'a, Node>]) -> bool {
    let keys = Vec::from_iter(conditions.iter().filter_map(|&condition| key_of(condition, &[index])));
    let clauses = if subquery.distinctClause().is_empty() { subquery.groupClause() } else { subquery.distinctClause() };
    let is_fixed = |clause: Pg<pg_sys::SortGroupClause>| {
        let output = subquery.targetList().iter().find(|entry| entry.ressortgroupref() == clause.tleSortGroupRef())?;
        let grouped = Equality::of(clause.eqop(), [output.expr().result_type(); 2], sys::exprCollation(output.expr()))?;
        keys.iter().find(|(tested, side)| {
            side.without_relabel().cast::<Var>().is_some_and(|var| var.varattno() == output.resno())
                && discriminant(&tested.encoding()) == discriminant(&grouped.encoding())
                && tested.encoding() != KeyEncoding::Hashed
        })
    };
    !clauses.is_empty()
        && !subquery.hasTargetSRFs()
        && subquery.groupingSets().is_empty()
        && clauses.iter().all(|clause| is_fixed(clause).is_some())
}

impl<'a> Tested<'a> {
    /// A join rechecks a concurrently updated row against each row that matched it, and a semi join against one.
    /// Those agree if all that matched have equal values in what is compared.
    pub fn keeps_rechecks(&self) -> bool {
        let is_local = |&condition: &Pg<'a, Node>| tables_in(condition).iter().all(|table| self.tables.contains(table));
        self.conditions.iter().all(|condition| is_local(condition) || key_of(*condition, &self.tables).is_some())
    }

    /// Each table keeps its index in the subquery. In the other level, an entry of one row with no columns has that.
    /// Returns the subquery.
    ///
    /// # Safety
    /// The query must be the one that this was found in, and be part of the rewriter's own copy of the statement.
    pub unsafe fn into_exists(self, query: Pg<'a, Query>) -> Pg<'a, Query> {
        let Self { tables, conditions, filters, drops_outputs } = self;
        // SAFETY: the caller vouches for it. What moves goes one level down, but for the columns of the tables that move.
        unsafe {
            for filter in filters {
                let rest =
                    Vec::from_iter(conjuncts(filter.get()).into_iter().filter(|part| !conditions.contains(part)));
                filter.set((!rest.is_empty()).then(|| all_of(rest)));
            }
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
            set!(from, fromlist: List::from_iter(references).raw(), quals: all_of(conditions).deep_copy().raw());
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
            add_condition(query, link.node());
            subquery
        }
    }
}
