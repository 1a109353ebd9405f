//! Printing a node's properties in EXPLAIN.

use std::ffi::{CStr, CString};

use pgrx::pg_sys::{self, ExplainState, Node, Oid, Plan};

use crate::pg::conditions::{all_of, any_of, comparison};
use crate::pg::{List, Pg, sys};

pub struct Printer<'a> {
    pub(super) state: Pg<'a, ExplainState>,
    pub(super) plan: Pg<'a, Plan>,
    pub(super) ancestors: List<'a, Node>,
}

impl<'a> Printer<'a> {
    pub fn text(&self, label: &CStr, value: &str) {
        sys::ExplainPropertyText(label, &CString::new(value).expect("our texts have no NUL"), self.state);
    }

    pub fn number(&self, label: &CStr, unit: Option<&CStr>, value: u64) {
        sys::ExplainPropertyUInteger(label, unit, value, self.state);
    }

    /// The text format leaves out what did not happen. The others always have the same fields.
    pub fn shows(&self, happened: bool) -> bool {
        happened || self.state.format() != pg_sys::ExplainFormat::EXPLAIN_FORMAT_TEXT
    }

    pub fn count(&self, label: &CStr, value: u64) {
        if self.shows(value > 0) {
            self.number(label, None, value);
        }
    }

    pub fn flag(&self, label: &CStr, value: bool) {
        sys::ExplainPropertyBool(label, value, self.state);
    }

    /// The plan of a statement that has been started within the node's own.
    pub fn statement(&self, query: Pg<pg_sys::QueryDesc>) {
        // SAFETY: the copy takes the other statement's names. All that it shares with the original is handed back.
        unsafe {
            let mut nested = ExplainState { settings: false, ..*self.state.raw() };
            sys::ExplainPrintPlan(&mut nested, query.raw());
            set!(self.state, grouping_stack: nested.grouping_stack);
        }
    }

    /// The clauses refer to the node's scan tuple. If there are none, nothing is printed.
    pub fn conditions(&self, label: &CStr, clauses: List<'a, Node>) {
        if !clauses.is_empty() {
            // SAFETY: the expression is only printed.
            sys::ExplainPropertyText(label, self.deparse(unsafe { sys::make_ands_explicit(clauses) }), self.state);
        }
    }

    /// Like `conditions`, as a list.
    pub fn expressions(&self, label: &CStr, exprs: List<'a, Node>) {
        if !exprs.is_empty() {
            // SAFETY: this takes a list of strings.
            unsafe {
                let texts = List::from_iter(exprs.iter().map(|expr| Pg::new(self.deparse(expr).as_ptr().cast_mut())));
                sys::ExplainPropertyList(label.as_ptr(), texts.raw(), self.state.raw());
            }
        }
    }

    fn deparse(&self, expr: Pg<'a, Node>) -> &'a CStr {
        // SAFETY: the context is set up for this node. The text stays in the server's encoding.
        unsafe {
            let context =
                sys::set_deparse_context_plan(self.state.deparse_cxt().raw(), self.plan.raw(), self.ancestors.raw());
            CStr::from_ptr(sys::deparse_expression(expr.raw(), context, true, false))
        }
    }

    /// Like `conditions`, for keys.
    pub fn comparisons(&self, label: &CStr, comparisons: impl Iterator<Item = Comparison<'a>>) {
        // SAFETY: the clause is only printed, and a `DistinctExpr` is an `OpExpr` under another tag.
        let clause = |key: &Comparison<'a>| unsafe {
            let clause = comparison(key.operator, pg_sys::InvalidOid, key.arguments);
            if !key.matches_null {
                return clause;
            }
            set!(clause, type_: pg_sys::NodeTag::T_DistinctExpr);
            sys::make_notclause(clause)
        };
        let keys = Vec::from_iter(comparisons);
        let arms = keys.chunk_by(|a, b| a.arm == b.arm).map(|keys| all_of(keys.iter().map(clause)));
        self.conditions(label, List::from_iter((!keys.is_empty()).then(|| any_of(arms))));
    }
}

pub struct Comparison<'a> {
    pub operator: Oid,
    pub arguments: [Pg<'a, Node>; 2],
    pub matches_null: bool,
    /// Those of one arm are joined by AND, and the arms by OR.
    pub arm: u8,
}
