//! `winnow.explain`: what became of each subquery, join and set operation of a statement.

use std::ffi::CStr;
use std::ptr::null_mut;

use pgrx::PgSqlErrorCode;
use pgrx::pg_sys::{self, CmdType, Node, NodeTag, Path, PlannedStmt, PlannerInfo, Query, RangeTblEntry, SubLink};

use super::journal::{self, Journal, Subject};
use super::{path, statement, tree};
use crate::pg::compat;
use crate::pg::error::raise;
use crate::pg::node::{Pg, cast, items, members, pointers};
use crate::pg::operator::JoinType;
use crate::pg::reason::Reason;
use crate::pg::settings::{MODE, MODE_NAME, Mode};
use crate::pg::spec::NodeSpec;
use crate::pg::sys;
use crate::pg::walk::{any_node, each_node};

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
        let plan = || Pg::of(unsafe { sys::planner(query.raw(), text.as_ptr(), options, null_mut()) });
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
fn analyse(text: &CStr) -> Vec<Pg<Query>> {
    let refuse = |detail| raise(PgSqlErrorCode::ERRCODE_INVALID_PARAMETER_VALUE, "cannot explain this text", detail);
    let (mut types, mut count) = (null_mut(), 0);
    // SAFETY: each step gets what the one before made.
    unsafe {
        let [parsed] = pointers(sys::pg_parse_query(text.as_ptr())).collect::<Vec<_>>()[..] else {
            refuse(c"It must be exactly one statement.")
        };
        let query = Pg::of(sys::parse_analyze_varparams(parsed, text.as_ptr(), &mut types, &mut count, null_mut()));
        let query = match cast::<pg_sys::CreateTableAsStmt>(query.utilityStmt) {
            Some(creation) => Pg::of(creation.query).view(),
            None => query,
        };
        if query.commandType == CmdType::CMD_UTILITY {
            refuse(c"It must be SELECT, INSERT, UPDATE, DELETE, MERGE or CREATE TABLE AS.");
        }
        let queries = items::<Query>(sys::QueryRewrite(query.raw()));
        queries.filter(|query| query.commandType != CmdType::CMD_UTILITY).collect()
    }
}

#[derive(Default)]
struct Report {
    findings: Vec<Finding>,
    /// By subject, from 1, until each is reported.
    subqueries: Vec<Option<Finding>>,
}

impl Report {
    /// Numbers the subqueries, and reports UNIONs, which the planner may dissolve.
    fn prepare(query: Pg<Query>) -> Self {
        let mut this = Self::default();
        each_node(query.raw(), |node| {
            if let Some(link) = node.cast::<SubLink>() {
                let mut subquery = Pg::of(link.subselect).view::<Query>();
                let (kind, reason) = match link.subLinkType {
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
                subquery.queryId = this.subqueries.len() as _;
            } else if let Some(query) = node.cast::<Query>().filter(|query| has_union(query.setOperations)) {
                this.findings.push(Finding {
                    kind: "UNION".into(),
                    tables: tables_of(query),
                    outcome: Err(Reason::NotServed),
                });
            }
        });
        this
    }

    fn read(&mut self, statement: Pg<PlannedStmt>, journal: &Journal) {
        let made = journal.plans.iter().find(|(known, _)| *known == statement.raw());
        let Some(&(_, top)) = made.filter(|_| !statement::is_opaque(statement)) else {
            self.findings =
                vec![Finding { kind: "statement".into(), tables: Vec::new(), outcome: Err(Reason::OtherPlanner) }];
            return;
        };
        self.read_level(top, journal);
        let subplans = items::<PlannerInfo>(Pg::of(top.glob).subroots).zip(pointers::<Node>(statement.subplans));
        for (level, _) in subplans.filter(|(_, plan)| !plan.is_null()) {
            let subject = Subject::subquery(Pg::of(level.parse));
            let noted = journal.reasons.iter().find(|(known, _)| *known == subject);
            self.report_subquery(subject, noted.map(|&(_, reason)| Err(reason)));
            self.read_level(level, journal);
        }
    }

    /// A subquery can be in the plan twice, and is reported once.
    fn report_subquery(&mut self, subject: Subject, outcome: Option<Result<String, Reason>>) {
        let known = subject.0.checked_sub(1).and_then(|index| self.subqueries.get_mut(index)?.take());
        self.findings.extend(known.map(|known| Finding { outcome: outcome.unwrap_or(known.outcome), ..known }));
    }

    fn read_level(&mut self, root: Pg<PlannerInfo>, journal: &Journal) {
        // SAFETY: this is how the planner chose the level's path, which it has not freed.
        let best = unsafe {
            let result = sys::fetch_upper_rel(root.raw(), pg_sys::UpperRelationKind::UPPERREL_FINAL, null_mut());
            // The index lookup for a min or max is planned only in part.
            if (*result).cheapest_total_path.is_null() {
                return;
            }
            sys::get_cheapest_fractional_path(result, root.tuple_fraction)
        };
        let mut pending = vec![(root, Pg::of(best))];
        while let Some((root, path)) = pending.pop() {
            self.read_path(root, path, journal);
            let is_subquery = path.tag() == NodeTag::T_SubqueryScanPath;
            let below = if is_subquery { Pg::of(Pg::of(path.parent).subroot) } else { root };
            pending.extend(tree::children_of_path(path).into_iter().rev().map(|child| (below, child)));
        }
    }

    fn read_path(&mut self, root: Pg<PlannerInfo>, path: Pg<Path>, journal: &Journal) {
        let Some(kind) = kind_of(path) else { return };
        let members = members(Pg::of(path.parent).relids);
        let children: Vec<_> =
            tree::children_of_path(path).iter().map(|child| self::members(Pg::of(child.parent).relids)).collect();
        let offers = journal.offers.iter().filter(|offer| offer.root == root.raw() && offer.members == members);
        let least = |form: usize| {
            offers.clone().filter_map(|offer| Some(offer.costs.ok()?[form])).fold(f64::INFINITY, f64::min)
        };
        let ours = [least(usize::from(path.parallel_workers > 0)), least(0)].into_iter().find(|cost| cost.is_finite());
        let outcome = match (path::node_name(path), ours) {
            (Some(name), _) => Ok(name.to_string_lossy().into_owned()),
            (None, Some(ours)) => Err(Reason::Cost { stock: path.total_cost, ours }),
            // Older servers do not call the hook for a join with such a condition.
            (None, None) => Err(offers.clone().find_map(|offer| offer.costs.err()).unwrap_or(Reason::Gated)),
        };
        // A relation can be joined in several ways, of which this path is one.
        let join = offers.filter_map(|offer| offer.join.as_ref()).find(|join| children.contains(&join.inner));
        if let Some(subject) = join.and_then(|join| join.subquery) {
            return self.report_subquery(subject, Some(outcome));
        }
        let kind = match join.map(|join| join.join_type) {
            Some(JoinType::Semi) => "semi join".into(),
            Some(JoinType::Anti) => "anti join".into(),
            _ => kind,
        };
        let entries = members.iter().filter_map(|&index| items(Pg::of(root.parse).rtable).nth(index.checked_sub(1)?));
        self.findings.push(Finding { kind, tables: names(entries), outcome });
    }
}

/// `None` unless the path is a join or a set operation.
fn kind_of(path: Pg<Path>) -> Option<String> {
    use pg_sys::SetOpCmd::*;
    let is_join = Pg::of(path.parent).reloptkind == pg_sys::RelOptKind::RELOPT_JOINREL;
    Some(match path.tag() {
        NodeTag::T_NestPath | NodeTag::T_MergePath | NodeTag::T_HashPath => "join".into(),
        NodeTag::T_ForeignPath if is_join => "join".into(),
        NodeTag::T_SetOpPath => match path.view::<pg_sys::SetOpPath>().cmd {
            SETOPCMD_INTERSECT => "INTERSECT",
            SETOPCMD_INTERSECT_ALL => "INTERSECT ALL",
            SETOPCMD_EXCEPT => "EXCEPT",
            _ => "EXCEPT ALL",
        }
        .into(),
        _ => {
            path::node_name(path)?;
            let spec = NodeSpec::from_private(path.view::<pg_sys::CustomPath>().custom_private);
            spec.label.filter(|_| spec.kind.is_set_operation()).map_or("join".into(), |label| label.to_uppercase())
        }
    })
}

fn has_union(operations: *mut Node) -> bool {
    let is_union = |operation: Pg<pg_sys::SetOperationStmt>| operation.op == pg_sys::SetOperation::SETOP_UNION;
    any_node(operations, &mut |node| node.cast().is_some_and(is_union))
}

fn tables_of(query: Pg<Query>) -> Vec<u8> {
    names(items(query.rtable))
}

/// The names by which the query knows its tables. A subquery stands for those in it.
fn names(entries: impl Iterator<Item = Pg<RangeTblEntry>>) -> Vec<u8> {
    let name = |entry: Pg<RangeTblEntry>| match Pg::maybe(entry.subquery) {
        Some(subquery) if entry.relid == pg_sys::InvalidOid => tables_of(subquery),
        _ if !entry.inFromCl && entry.rtekind != pg_sys::RTEKind::RTE_RELATION => Vec::new(),
        _ if entry.rtekind == pg_sys::RTEKind::RTE_JOIN => Vec::new(),
        // SAFETY: every entry has a name.
        _ => unsafe { CStr::from_ptr(Pg::of(entry.eref).aliasname) }.to_bytes().to_vec(),
    };
    entries.map(name).filter(|name| !name.is_empty()).collect::<Vec<_>>().join(&b", "[..])
}
