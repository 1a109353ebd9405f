//! The inputs of a set operation that another planner runs as statements of their own.
//!
//! ```sql
//! SELECT k FROM a EXCEPT SELECT k FROM b
//! SELECT k FROM <rows of "SELECT k FROM a"> EXCEPT SELECT k FROM <rows of "SELECT k FROM b">
//! ```
//!
//! Citus fetches such inputs whole, writes each to a file with a call for every row, and reads the files again. That
//! takes four times as long as the operation. Here the same statements fetch the same rows into tuplestores.
//!
//! Nothing is guessed of Citus. It calls the planner for each input that it is going to fetch, and that is observed.

use std::ffi::CString;

use pgrx::pg_sys::{self, CmdType, FromExpr, Node, NodeTag, Query, RTEKind, RangeTblEntry, RangeTblRef};

use crate::analysis::effects::{has_side_effects, reads_cte};
use crate::pg::walk::{any_node, each_node, search};
use crate::pg::{Handle, List, Pg, Scoped, make, sys};

/// The marks of the inputs for which the planner has been called.
static PLANNED: Scoped<Vec<i32>> = Scoped::new();

/// An input is marked in its `stmt_len`, which a subquery does not use, by a number below this.
const NO_MARK: i32 = -1;

fn inputs_of(node: Pg<Node>) -> impl Iterator<Item = Pg<RangeTblEntry>> {
    let operation = node.cast::<Query>().filter(|query| query.setOperations().is_some());
    operation.into_iter().flat_map(|query| query.rtable().iter()).filter(|entry| entry.subquery().is_some())
}

/// Of the statement, or a subquery in FROM below it. The other planner makes a statement of a WITH query or a sublink.
fn has_set_operation(query: Pg<Query>) -> bool {
    sys::check_stack_depth();
    query.setOperations().is_some() || query.rtable().iter().filter_map(|table| table.subquery()).any(has_set_operation)
}

/// A statement as it was before planning, and the marks of the inputs for which the planner was called.
pub type Watched<'a> = (Pg<'a, Query>, Vec<i32>);

/// Runs `plan` on the statement, and tells whether that has the planner called for some inputs.
pub fn watch<'a, T>(statement: Pg<'a, Query>, plan: impl FnOnce() -> T) -> (T, Option<Watched<'a>>) {
    if statement.commandType() != CmdType::CMD_SELECT || !has_set_operation(statement) {
        return (plan(), None);
    }
    let mut marks = (i32::MIN..NO_MARK).rev();
    each_node(statement, |node| {
        for (input, mark) in inputs_of(node).filter_map(|entry| entry.subquery()).zip(&mut marks) {
            // SAFETY: a length is only read along with a query id.
            unsafe { set!(input, stmt_len: mark) }
        }
    });
    let (original, (planned, marks)) = (statement.deep_copy(), PLANNED.during(Some(Vec::new()), plan));
    (planned, marks.filter(|marks| !marks.is_empty()).map(|marks| (original, marks)))
}

/// A function in FROM may read an earlier file of the other planner's.
fn may_read_file(query: Pg<Query>) -> bool {
    any_node(query, |node| node.tag() == NodeTag::T_RangeTblFunction && has_side_effects(node))
}

/// For each call of the planner. Where Citus has already put files in place of an input's parts, the input as it was
/// written is another statement, which Citus may refuse or get wrong.
pub fn note(query: Pg<Query>) {
    if query.stmt_len() < NO_MARK && !may_read_file(query) {
        PLANNED.with(|marks| marks.push(query.stmt_len()));
    }
}

/// The range table entries of the inputs with these marks, if each stands alone and the statement reads no other table.
pub fn find<'a>(statement: Pg<'a, Query>, marks: &[i32]) -> Option<Vec<Pg<'a, RangeTblEntry>>> {
    let is_marked = |query: Pg<Query>| marks.contains(&query.stmt_len());
    let is_table = |entry: Pg<RangeTblEntry>| {
        (entry.rtekind() == RTEKind::RTE_RELATION && entry.relkind() as u8 != pg_sys::RELKIND_VIEW)
            || entry.rtekind() == RTEKind::RTE_NAMEDTUPLESTORE
    };
    let mut inputs = Vec::new();
    let has_other_table = search(statement, |node, walk| {
        let query = node.cast::<Query>();
        if query.is_some_and(|query| query != statement && is_marked(query)) {
            return false;
        }
        inputs.extend(inputs_of(node).filter(|entry| entry.subquery().is_some_and(is_marked)));
        walk.descend(node);
        query.is_some_and(|query| query.rtable().iter().any(is_table))
    });
    let stands_alone = |query: Pg<Query>| {
        !reads_cte(query) && query.targetList().iter().all(|output| output.expr().result_type() != pg_sys::RECORDOID)
    };
    let is_possible = !has_other_table
        && !statement.hasModifyingCTE()
        && !has_side_effects(statement)
        && !may_read_file(statement)
        && inputs.iter().filter_map(|entry| entry.subquery()).all(stands_alone);
    (is_possible && !inputs.is_empty()).then_some(inputs)
}

/// Replaces an input by a scan of the tuplestore with this number, which the plan must then fill.
pub fn take<'a>(entry: Pg<'a, RangeTblEntry>, number: usize, rows: f64) {
    let input = entry.subquery().expect("an input");
    let (name, outputs) =
        (name_of(number), List::from_iter(input.targetList().deep_copy().iter().filter(|output| !output.resjunk())));
    let exprs = || outputs.iter().map(|output| output.expr());
    // SAFETY: this is what the parser makes of a SELECT from a transition table.
    unsafe {
        let (query, table, from, reference) =
            (make::<Query>(), make::<RangeTblEntry>(), make::<FromExpr>(), make::<RangeTblRef>());
        set!(table,
            rtekind: RTEKind::RTE_NAMEDTUPLESTORE,
            enrname: sys::pstrdup(name.as_ptr()),
            enrtuples: rows,
            eref: sys::makeAlias(name.as_ptr(), (*entry.eref().raw()).colnames),
            coltypes: Vec::from_iter(exprs().map(Pg::result_type)).raw(),
            coltypmods: Vec::from_iter(exprs().map(sys::exprTypmod)).raw(),
            colcollations: Vec::from_iter(exprs().map(sys::exprCollation)).raw(),
            inFromCl: true,
        );
        outputs.iter().for_each(
            |output| set!(output, expr: sys::makeVarFromTargetEntry(1, output).raw().cast(), ressortgroupref: 0),
        );
        set!(reference, rtindex: 1);
        set!(from, fromlist: List::from_iter([reference]).raw());
        set!(query,
            commandType: CmdType::CMD_SELECT,
            canSetTag: true,
            rtable: List::from_iter([table]).raw(),
            jointree: from.raw(),
            targetList: outputs.raw(),
        );
        set!(entry, subquery: query.raw());
    }
}

pub fn name_of(number: usize) -> CString {
    CString::new(format!("input {}", number + 1)).expect("no NUL")
}
