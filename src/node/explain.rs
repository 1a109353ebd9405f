//! Printing a node's properties in EXPLAIN.

use std::ffi::{CStr, CString};

use pgrx::pg_sys::{self, ExplainState, Node, Oid, OpExpr, Plan};

use crate::pg::{List, Pg, make, sys};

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

    /// Like `conditions`, for operators with their left and right arguments.
    pub fn comparisons(&self, label: &CStr, comparisons: impl Iterator<Item = (Oid, [Pg<'a, Node>; 2])>) {
        // SAFETY: the clause is only printed, which takes no other field.
        let clauses = comparisons.map(|(operator, arguments)| unsafe {
            let clause = make::<OpExpr>();
            set!(clause, opno: operator, opresulttype: pg_sys::BOOLOID, args: List::from_iter(arguments).raw());
            clause.node()
        });
        self.conditions(label, clauses.collect());
    }
}
