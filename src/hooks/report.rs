//! `winnow.explain`: what became of each subquery, join, set operation and grouping of a statement.

use std::ffi::CStr;

use pgrx::pg_sys::{self, Node, NodeTag, Path, PlannedStmt, PlannerInfo, Query, SubLink, SubLinkType};

use super::statement;
use super::text::Statement;
use crate::analysis::journal::{self, Grouping, Joined, Journal, Subject};
use crate::analysis::names::{names, tables_of};
use crate::analysis::{Reason, tree};
use crate::node::{path, registry};
use crate::pg::settings::{MODE, MODE_NAME, Mode, STOCK_QUERY_IDS};
use crate::pg::walk::{any_node, each_node};
use crate::pg::{Pg, compat, sys};

pub struct Finding {
    pub kind: String,
    /// In the server's encoding.
    pub tables: Vec<u8>,
    pub outcome: Result<String, Reason>,
}

/// Plans one statement, which may have parameters, and runs nothing.
pub fn explain(text: &CStr) -> Vec<Finding> {
    let (text, mut findings) = (Statement::analyse(text), Vec::new());
    for &query in &text.queries {
        let switch = match MODE.get() {
            Mode::Off => Some(Reason::Switch(MODE_NAME)),
            _ => STOCK_QUERY_IDS.contains(query.id()).then_some(Reason::Excluded),
        };
        let mut report = Report::prepare(query);
        let (statement, journal) = journal::keep(text.text.as_ptr(), || text.plan(query));
        compat::check_table_privileges(statement);
        report.read(statement, &journal);
        let switched = |finding: Finding| Finding { outcome: switch.map_or(finding.outcome, Err), ..finding };
        findings.extend(report.findings.into_iter().map(switched));
    }
    findings
}

#[derive(Default)]
struct Report {
    findings: Vec<Finding>,
    /// By subject, from 1, until each is reported.
    subqueries: Vec<Option<Finding>>,
}

impl Report {
    /// Numbers the subqueries, and reports UNION ALLs, which the planner may dissolve.
    fn prepare(query: Pg<Query>) -> Self {
        let mut this = Self::default();
        each_node(query, |node| {
            if let Some(link) = node.cast::<SubLink>() {
                let subquery = link.subquery();
                let operator = link.operName().iter().next_back().map(|name| name.sval());
                this.subqueries.push(Some(subquery_finding(link.subLinkType(), operator, subquery)));
                Subject(this.subqueries.len()).assign_to(subquery);
            } else if let Some(query) = node.cast::<Query>().filter(|query| has_only_union_all(query.setOperations())) {
                this.findings.push(Finding {
                    kind: "UNION".into(),
                    tables: tables_of(query),
                    outcome: Err(Reason::Appended),
                });
            }
        });
        this
    }

    fn read(&mut self, statement: Pg<PlannedStmt>, journal: &Journal) {
        let made = journal.plans.iter().find(|(known, _)| *known == statement.address());
        let Some(&(_, top)) = made.filter(|_| !statement::is_opaque(statement)) else {
            self.findings =
                vec![Finding { kind: "statement".into(), tables: Vec::new(), outcome: Err(Reason::OtherPlanner) }];
            return;
        };
        // SAFETY: the planner's state is in the memory context of its plan.
        let top = unsafe { Pg::new(top) };
        self.findings.extend(journal.rules.iter().map(|(rule, tables, outcome)| {
            let (kind, result) = rule.describe();
            Finding { kind: kind.into(), tables: tables.clone(), outcome: outcome.map(|()| result.into()) }
        }));
        self.read_level(top, journal);
        let subplans = top.glob().subroots().iter().zip(statement.subplans().entries());
        for (number, (level, plan)) in (1..).zip(subplans) {
            let joined = journal.name_of(Joined::Subplan(number));
            if plan.is_none() && joined.is_none() {
                continue;
            }
            let subject = Subject::subquery(level.parse());
            let noted = journal.reasons.iter().find(|(known, _)| *known == subject);
            let in_place = joined
                .or_else(|| tree::plans_under(plan).into_iter().filter_map(Pg::cast).find_map(registry::name_in_place));
            let outcome =
                in_place.map(|name| Ok(name.to_string_lossy().into_owned())).or(noted.map(|&(_, reason)| Err(reason)));
            match journal.unnamed.iter().find(|(known, ..)| *known == number).filter(|_| subject.0 == 0) {
                Some((_, kind, operator)) => {
                    let found = subquery_finding(*kind, operator.as_deref(), level.parse());
                    self.findings.push(Finding { outcome: outcome.unwrap_or(found.outcome), ..found });
                }
                None => self.report_subquery(subject, outcome),
            }
            self.read_level(level, journal);
        }
    }

    /// A subquery can be in the plan twice, and is reported once.
    fn report_subquery(&mut self, subject: Subject, outcome: Option<Result<String, Reason>>) {
        let known = subject.0.checked_sub(1).and_then(|index| self.subqueries.get_mut(index)?.take());
        self.findings.extend(known.map(|known| Finding { outcome: outcome.unwrap_or(known.outcome), ..known }));
    }

    fn read_level(&mut self, root: Pg<PlannerInfo>, journal: &Journal) {
        let result = root.upper_relation(pg_sys::UpperRelationKind::UPPERREL_FINAL, &[]);
        // The index lookup for a min or max is planned only in part.
        if result.cheapest_total_path().is_none() {
            return;
        }
        // SAFETY: this is how the planner chose the level's path, which it has not freed.
        let mut pending = vec![(root, unsafe { sys::get_cheapest_fractional_path(result, root.tuple_fraction()) })];
        let mut visited = Vec::new();
        while let Some((root, path)) = pending.pop() {
            self.read_path(root, path, journal);
            visited.push((root, path));
            let is_subquery = path.tag() == NodeTag::T_SubqueryScanPath;
            let below = if is_subquery { path.parent().subroot().expect("a subquery") } else { root };
            pending.extend(tree::children_of_path(path).into_iter().rev().map(|child| (below, child)));
        }
        journal.groupings.iter().for_each(|grouping| self.read_grouping(grouping, &visited));
    }

    /// Nearly every statement ends in a plain aggregate, so one that stays with stock is reported only if that is of its own doing.
    fn read_grouping(&mut self, grouping: &Grouping, paths: &[(Pg<PlannerInfo>, Pg<Path>)]) {
        let own = paths.iter().filter(|(root, _)| root.address() == grouping.level);
        let Some(&(root, _)) = own.clone().next() else { return };
        let mut of_relation = own.map(|&(_, path)| path).filter(|path| path.parent().address() == grouping.relation);
        let members = of_relation.clone().next().map_or(Vec::new(), |path| path.parent().relids().members());
        let is_ours = of_relation.any(|path| path::node_name(path) == Some(grouping.name));
        if is_ours || grouping.kind != "aggregate" || grouping.reason == Reason::OtherAggregate {
            let tables = match members.is_empty() {
                true => tables_of(root.parse()),
                false => names(members.iter().filter_map(|&index| root.parse().rtable().numbered(index))),
            };
            let outcome = if is_ours { Ok(grouping.name.to_string_lossy().into_owned()) } else { Err(grouping.reason) };
            self.findings.push(Finding { kind: grouping.kind.clone(), tables, outcome });
        }
    }

    fn read_path(&mut self, root: Pg<PlannerInfo>, path: Pg<Path>, journal: &Journal) {
        let Some(kind) = kind_of(path) else { return };
        let members = path.parent().relids().members();
        let children: Vec<_> =
            tree::children_of_path(path).iter().map(|child| child.parent().relids().members()).collect();
        let offers = journal.offers.iter().filter(|offer| offer.level == root.address() && offer.members == members);
        let least = |form: usize| {
            offers.clone().filter_map(|offer| Some(offer.costs.ok()?[form])).fold(f64::INFINITY, f64::min)
        };
        let ours =
            [least(usize::from(path.parallel_workers() > 0)), least(0)].into_iter().find(|cost| cost.is_finite());
        let replaced = path
            .as_join()
            .and_then(|join| journal.name_of(Joined::Stock(join.innerjoinpath().total_cost(), path.rows())));
        let outcome = match (path::node_name(path).or(replaced), ours) {
            (Some(name), _) => Ok(name.to_string_lossy().into_owned()),
            (None, Some(ours)) => Err(Reason::by_cost(path.total_cost(), ours)),
            // Older servers do not call the hook for a join with such a condition.
            (None, None) => Err(offers.clone().find_map(|offer| offer.costs.err()).unwrap_or(Reason::Gated)),
        };
        // A relation can be joined in several ways, of which this path is one.
        let work = offers
            .map(|offer| &offer.work)
            .find(|work| work.inner.as_ref().is_none_or(|inner| children.contains(inner)));
        if let Some(subject) = work.and_then(|work| work.subquery) {
            return self.report_subquery(subject, Some(outcome));
        }
        let kind = work.map_or(kind.into(), |work| work.kind.clone());
        let entries = members.iter().filter_map(|&index| root.parse().rtable().numbered(index));
        self.findings.push(Finding { kind, tables: names(entries), outcome });
    }
}

/// With the reason that holds unless another is noted. IN has no operator of its own.
fn subquery_finding(link: SubLinkType::Type, operator: Option<&CStr>, subquery: Pg<Query>) -> Finding {
    let (kind, reason) = match (link, operator.map(CStr::to_bytes)) {
        (SubLinkType::ANY_SUBLINK, None | Some(b"=")) | (SubLinkType::ALL_SUBLINK, Some(b"<>")) => {
            ("IN subquery", Reason::Position)
        }
        (SubLinkType::ANY_SUBLINK, _) => ("ANY subquery", Reason::Position),
        (SubLinkType::ALL_SUBLINK, _) => ("ALL subquery", Reason::Position),
        (SubLinkType::EXISTS_SUBLINK, _) => ("EXISTS subquery", Reason::Position),
        _ => ("subquery", Reason::NotServed),
    };
    Finding { kind: kind.into(), tables: tables_of(subquery), outcome: Err(reason) }
}

/// `None` unless the path is a join or a set operation. An operator's offer may say more.
fn kind_of(path: Pg<Path>) -> Option<&'static str> {
    let is_pushed_down =
        path.tag() == NodeTag::T_ForeignPath && path.parent().reloptkind() == pg_sys::RelOptKind::RELOPT_JOINREL;
    let is_join = path.as_join().is_some()
        || is_pushed_down
        || path::node_name(path).is_some_and(|name| !tree::GROUPINGS.contains(&name));
    match path.cast::<pg_sys::SetOpPath>().map(|operation| operation.cmd()) {
        Some(pg_sys::SetOpCmd::SETOPCMD_INTERSECT) => Some("INTERSECT"),
        Some(pg_sys::SetOpCmd::SETOPCMD_INTERSECT_ALL) => Some("INTERSECT ALL"),
        Some(pg_sys::SetOpCmd::SETOPCMD_EXCEPT) => Some("EXCEPT"),
        Some(_) => Some("EXCEPT ALL"),
        None => is_join.then_some("join"),
    }
}

fn has_only_union_all(operations: Option<Pg<Node>>) -> bool {
    let has_union = |is_all: bool| {
        let is_it = |union: Pg<pg_sys::SetOperationStmt>| {
            union.op() == pg_sys::SetOperation::SETOP_UNION && union.all() == is_all
        };
        any_node(operations, |node| node.cast().is_some_and(is_it))
    };
    has_union(true) && !has_union(false)
}
