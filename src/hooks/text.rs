//! The statement that a user gives to `winnow.explain` or `winnow.compare` as text.

use std::ffi::CStr;
use std::ptr::null_mut;

use pgrx::PgSqlErrorCode;
use pgrx::pg_sys::{
    self, CmdType, Const, CreateTableAsStmt, ExecuteStmt, Node, Oid, ParamListInfo, PlannedStmt, Query,
};

use super::planner;
use crate::pg::error::raise;
use crate::pg::{Pg, sys};

pub struct Statement<'a> {
    pub text: &'a CStr,
    /// Rules can make several of one statement.
    pub queries: Vec<Pg<'a, Query>>,
    /// The arguments of an EXECUTE.
    pub params: ParamListInfo,
    /// It has parameters with no values.
    pub is_generic: bool,
}

fn refuse(detail: &CStr) -> ! {
    raise(PgSqlErrorCode::ERRCODE_INVALID_PARAMETER_VALUE, "cannot plan this text", detail)
}

impl<'a> Statement<'a> {
    /// CREATE TABLE AS stands for its query, and EXECUTE for the statement that it names.
    pub fn analyse(text: &'a CStr) -> Self {
        let (mut types, mut count) = (null_mut(), 0);
        // SAFETY: each step gets what the one before made.
        unsafe {
            let Some([parsed]) = sys::pg_parse_query(text).exactly() else {
                refuse(c"It must be exactly one statement.")
            };
            let query =
                Pg::new(sys::parse_analyze_varparams(parsed.raw(), text.as_ptr(), &mut types, &mut count, null_mut()));
            let inner = |query: Pg<'a, Query>| {
                query
                    .utilityStmt()
                    .and_then(Pg::cast::<CreateTableAsStmt>)
                    .map_or(query, |creation| creation.query().to())
            };
            let (query, text, params) = match inner(query).utilityStmt().and_then(Pg::cast) {
                Some(execute) => prepared(execute, text),
                None => (query, text, null_mut()),
            };
            if inner(query).commandType() == CmdType::CMD_UTILITY {
                refuse(c"It must be SELECT, INSERT, UPDATE, DELETE, MERGE, CREATE TABLE AS or EXECUTE.");
            }
            let queries =
                sys::QueryRewrite(inner(query)).iter().filter(|query| query.commandType() != CmdType::CMD_UTILITY);
            Self { text, queries: queries.collect(), params, is_generic: count > 0 }
        }
    }

    /// Plans one of its queries as if the client had sent it. That changes the query.
    pub fn plan(&self, query: Pg<'a, Query>) -> Pg<'a, PlannedStmt> {
        let options = pg_sys::CURSOR_OPT_PARALLEL_OK as i32;
        // SAFETY: the query has been analysed and rewritten.
        planner::as_clients(self.text, || unsafe {
            Pg::new(sys::planner(query.raw(), self.text.as_ptr(), options, self.params))
        })
    }
}

/// The prepared statement, its text and its arguments.
///
/// # Safety
/// The current memory context must last for `'a`.
unsafe fn prepared<'a>(execute: Pg<'a, ExecuteStmt>, text: &CStr) -> (Pg<'a, Query>, &'a CStr, ParamListInfo) {
    // SAFETY: all that is needed of the source is copied before an argument could deallocate it.
    unsafe {
        let source = &*(*sys::FetchPreparedStatement(execute.name().as_ptr(), true)).plansource;
        let Some(parsed) = Pg::maybe(source.raw_parse_tree).map(Pg::deep_copy) else {
            refuse(c"The prepared statement is empty.")
        };
        let own_text = CStr::from_ptr(sys::pstrdup(source.query_string));
        let types = Vec::from_iter((0..source.num_params as usize).map(|index| *source.param_types.add(index)));
        if types.len() != execute.params().len() {
            refuse(c"EXECUTE needs one argument for each parameter.");
        }
        let params = sys::makeParamList(types.len() as i32);
        for (index, (argument, &ptype)) in execute.params().iter().zip(&types).enumerate() {
            let value = value_of(argument, ptype, text);
            let pflags = pg_sys::PARAM_FLAG_CONST as u16;
            *(*params).params.as_mut_ptr().add(index) =
                pg_sys::ParamExternData { value: value.constvalue(), isnull: value.constisnull(), pflags, ptype };
        }
        let query = sys::parse_analyze_fixedparams(
            parsed.raw(),
            own_text.as_ptr(),
            types.as_ptr(),
            types.len() as i32,
            null_mut(),
        );
        (Pg::new(query), own_text, params)
    }
}

/// # Safety
/// The argument must be as the parser made it of the text.
unsafe fn value_of<'a>(argument: Pg<'a, Node>, kind: Oid, text: &CStr) -> Pg<'a, Const> {
    use pg_sys::{CoercionContext::COERCION_ASSIGNMENT, CoercionForm::COERCE_IMPLICIT_CAST};
    // SAFETY: this follows `EvaluateParams`.
    unsafe {
        let state = sys::make_parsestate(null_mut());
        (*state).p_sourcetext = text.as_ptr();
        let given =
            Pg::new(sys::transformExpr(state, argument.raw(), pg_sys::ParseExprKind::EXPR_KIND_EXECUTE_PARAMETER));
        let cast = sys::coerce_to_target_type(
            state,
            given.raw(),
            given.result_type(),
            kind,
            -1,
            COERCION_ASSIGNMENT,
            COERCE_IMPLICIT_CAST,
            -1,
        );
        let Some(cast) = Pg::maybe(cast) else {
            refuse(c"An argument of EXECUTE cannot be cast to its parameter's type.")
        };
        sys::assign_expr_collations(state, cast.raw());
        let planned = sys::expression_planner(cast.raw().cast());
        Pg::new(sys::evaluate_expr(planned, kind, -1, sys::exprCollation(cast)).cast::<Node>()).to()
    }
}
