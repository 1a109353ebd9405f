//! `winnow.explain`: what became of each subquery, join, set operation and grouping of a statement.

use std::ffi::CStr;
use std::ptr::null_mut;

use pgrx::PgSqlErrorCode;
use pgrx::pg_sys::{self, CmdType, Node, NodeTag, Path, PlannedStmt, PlannerInfo, Query, SubLink};

use super::statement;
use crate::analysis::journal::{self, Grouping, Joined, Journal, Subject};
use crate::analysis::names::{names, tables_of};
use crate::analysis::{Reason, tree};
use crate::node::{path, registry};
use crate::pg::error::raise;
use crate::pg::settings::{MODE, MODE_NAME, Mode};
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
    let mut findings = Vec::new();
    for query in analyse(text) {
        let mut report = Report::prepare(query);
        let options = pg_sys::CURSOR_OPT_PARALLEL_OK as i32;
        // SAFETY: the query has been analysed and rewritten.
        let plan = || unsafe { Pg::new(sys::planner(query.raw(), text.as_ptr(), options, null_mut())) };
        let (statement, journal) = journal::keep(text.as_ptr(), plan);
        compat::check_table_privileges(statement);
        report.read(statement, &journal);
        findings.append(&mut report.findings);
    }
    if MODE.get() == Mode::Off {
        findings.iter_mut().for_each(|finding| finding.outcome = Err(Reason::Switch(MODE_NAME)));
    }
    findings
}

/// Rules can make several queries of one statement.
fn analyse(text: &CStr) -> Vec<Pg<'_, Query>> {
    let refuse = |detail| raise(PgSqlErrorCode::ERRCODE_INVALID_PARAMETER_VALUE, "cannot explain this text", detail);
    let (mut types, mut count) = (null_mut(), 0);
    // SAFETY: each step gets what the one before made.
    unsafe {
        let Some([parsed]) = sys::pg_parse_query(text).exactly() else { refuse(c"It must be exactly one statement.") };
        let query =
            Pg::new(sys::parse_analyze_varparams(parsed.raw(), text.as_ptr(), &mut types, &mut count, null_mut()));
        let creation = query.utilityStmt().and_then(Pg::cast::<pg_sys::CreateTableAsStmt>);
        let query = creation.map_or(query, |creation| creation.query().to());
        if query.commandType() == CmdType::CMD_UTILITY {
            refuse(c"It must be SELECT, INSERT, UPDATE, DELETE, MERGE or CREATE TABLE AS.");
        }
        let queries = sys::QueryRewrite(query).iter();
        queries.filter(|query| query.commandType() != CmdType::CMD_UTILITY).collect()
    }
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
                let (kind, reason) = match link.subLinkType() {
                    pg_sys::SubLinkType::ANY_SUBLINK | pg_sys::SubLinkType::ALL_SUBLINK => {
                        ("IN subquery", Reason::Position)
                    }
                    pg_sys::SubLinkType::EXISTS_SUBLINK => ("EXISTS subquery", Reason::Position),
                    _ => ("subquery", Reason::NotServed),
                };
                this.subqueries.push(Some(Finding {
                    kind: kind.into(),
                    tables: tables_of(subquery),
                    outcome: Err(reason),
                }));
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
            self.report_subquery(
                subject,
                in_place.map(|name| Ok(name.to_string_lossy().into_owned())).or(noted.map(|&(_, reason)| Err(reason))),
            );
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
            (None, Some(ours)) => Err(Reason::Cost { stock: path.total_cost(), ours }),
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
