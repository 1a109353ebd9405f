//! Index scans that ask a table for a value, for those of an array, for a NULL, or for the integers next to a value.

use pgrx::pg_sys::{
    self, BitmapHeapScan, BitmapIndexScan, IndexOnlyScan, IndexScan, Node, NodeTag, NullTest, Oid, OpExpr, Plan,
    RangeTblEntry, ScalarArrayOpExpr, Scan, Var,
};

use crate::expr::datum::Type;
use crate::node::plan::entries;
use crate::pg::conditions::{all_of, comparison, is_true};
use crate::pg::indexes::{Btree, is_partial, unique_columns};
use crate::pg::tables::{self, Size};
use crate::pg::walk::{any_node, calls, substitute};
use crate::pg::{List, Pg, compat, globals, make, sys, with_relation};

/// A scan of any kind, in terms of its table's columns.
#[derive(Clone)]
pub struct TableScan<'a> {
    pub(super) scan: Pg<'a, Scan>,
    pub table: Pg<'a, RangeTblEntry>,
    pub outputs: List<'a, Node>,
    /// In the order in which they hold.
    pub quals: List<'a, Node>,
    /// How many of those an index is searched by.
    pub searched: usize,
    indexes: Vec<Oid>,
}

impl<'a> TableScan<'a> {
    pub fn of(statement: Pg<'a, pg_sys::PlannedStmt>, plan: Pg<'a, Plan>) -> Option<Self> {
        let (own_quals, indexes) = match plan.tag() {
            NodeTag::T_SeqScan => (List::NIL, Vec::new()),
            NodeTag::T_BitmapHeapScan => (plan.to::<BitmapHeapScan>().bitmapqualorig(), indexes_of_bitmap(plan)),
            NodeTag::T_IndexScan => (plan.to::<IndexScan>().indexqualorig(), vec![plan.to::<IndexScan>().indexid()]),
            NodeTag::T_IndexOnlyScan => {
                (plan.to::<IndexOnlyScan>().recheckqual(), vec![plan.to::<IndexOnlyScan>().indexid()])
            }
            _ => return None,
        };
        let index_column = |node: Pg<'a, Node>| {
            let columns = plan.cast::<IndexOnlyScan>()?.indextlist();
            Some(columns.numbered(node.cast::<Var>()?.varattno())?.expr().deep_copy())
        };
        let outputs: List<Node> = plan.targetlist().iter().map(|entry| entry.expr()).collect();
        let quals = own_quals.iter().chain(plan.qual().iter()).collect();
        let [outputs, quals] = [outputs, quals].map(|exprs: List<Node>| match plan.is::<IndexOnlyScan>() {
            // SAFETY: each column of an index is replaced by what it holds.
            true => List::of(unsafe { substitute(exprs, index_column) }),
            false => exprs.deep_copy(),
        });
        let (scan, searched) = (plan.as_scan()?, own_quals.len());
        Some(Self { scan, table: statement.rtable().numbered(scan.scanrelid())?, outputs, quals, searched, indexes })
    }

    /// Whether another scan could test its quals on each row. A partial index's predicate would have to come first, and
    /// a user's function in an index condition runs only once.
    pub fn has_plain_filter(&self) -> bool {
        let calls_user = |node: Pg<Node>| calls(node, &|function| function.to_u32() >= pg_sys::FirstNormalObjectId);
        let mut arguments =
            self.quals.iter().take(self.searched).filter_map(|qual| qual.cast::<OpExpr>()?.args().get(1));
        self.indexes.iter().all(|&index| !is_partial(self.table, index))
            && !arguments.any(|argument| any_node(argument, calls_user))
    }

    /// Whether it searches a unique index by as many conditions as that has columns.
    pub fn finds_one_row(&self) -> bool {
        matches!(self.indexes[..], [index] if unique_columns(self.table, index) == Some(self.searched))
    }

    /// The index whose order its rows come in, and whether that is read backward.
    pub fn ordered_by(&self) -> Option<(Oid, bool)> {
        let (plain, covering) = (self.scan.cast::<IndexScan>(), self.scan.cast::<IndexOnlyScan>());
        let direction = plain.map(|scan| scan.indexorderdir()).or(covering.map(|scan| scan.indexorderdir()))?;
        Some((self.indexes[0], direction == pg_sys::ScanDirection::BackwardScanDirection))
    }

    pub fn size(&self) -> Size {
        with_relation(self.table.relid(), pg_sys::NoLock as i32, Size::on_disk)
    }

    pub fn may_have_large_values(&self) -> bool {
        with_relation(self.table.relid(), pg_sys::NoLock as i32, tables::may_have_large_values)
    }
}

fn indexes_of_bitmap(scan: Pg<Plan>) -> Vec<Oid> {
    let (mut indexes, mut pending) = (Vec::new(), Vec::from_iter(scan.lefttree()));
    while let Some(plan) = pending.pop() {
        match plan.tag() {
            NodeTag::T_BitmapAnd => pending.extend(plan.to::<pg_sys::BitmapAnd>().bitmapplans().iter()),
            NodeTag::T_BitmapOr => pending.extend(plan.to::<pg_sys::BitmapOr>().bitmapplans().iter()),
            _ => indexes.push(plan.to::<pg_sys::BitmapIndexScan>().indexid()),
        }
    }
    indexes
}

/// An integer's window reaches from it to where these bits are all set.
pub const WINDOW_BITS: i64 = 63;

#[derive(Clone, Copy)]
pub enum Search<'a> {
    Value(Pg<'a, Node>),
    /// The elements of an array.
    Any(Pg<'a, Node>),
    Null,
    /// `column BETWEEN value AND value | 63`.
    Window(Pg<'a, Node>),
}

/// How to find the scan's rows that have a given value in one of its outputs.
pub struct Probe<'a> {
    pub scan: TableScan<'a>,
    /// It is the first of the index, and the left argument of the operator.
    pub column: Pg<'a, Var>,
    pub index: Btree,
    pub operator: Oid,
    pub collation: Oid,
}

impl<'a> Probe<'a> {
    /// For a window: the function of `|`, and the operators `>=` and `<=`.
    fn window_parts(&self, value: Pg<Node>) -> Option<(Oid, [Oid; 2])> {
        let (kinds, family) = ([self.column.vartype(), value.result_type()], self.index.family);
        let or = match kinds[1] {
            pg_sys::INT2OID => pg_sys::F_INT2OR,
            pg_sys::INT4OID => pg_sys::F_INT4OR,
            pg_sys::INT8OID => pg_sys::F_INT8OR,
            _ => return None,
        };
        let strategies = [pg_sys::BTGreaterEqualStrategyNumber, pg_sys::BTLessEqualStrategyNumber];
        let operators =
            strategies.map(|strategy| sys::get_opfamily_member(family, kinds[0], kinds[1], strategy as i16));
        (family == pg_sys::INTEGER_BTREE_FAM_OID
            && !operators.contains(&pg_sys::InvalidOid)
            && compat::may_execute(pg_sys::InvalidOid, or.into()))
        .then_some((or.into(), operators))
    }

    pub(super) fn has_window(&self, value: Pg<Node>) -> bool {
        self.window_parts(value).is_some()
    }

    /// # Safety
    /// As for [`Probe::plan`].
    unsafe fn conditions(&self, search: Search<'a>) -> List<'a, Node> {
        let (column, none) = (|| self.column.deep_copy().node(), pg_sys::InvalidOid);
        // SAFETY: the caller vouches for the value.
        unsafe {
            let compare =
                |operator, value: Pg<'a, Node>| comparison(operator, self.collation, [column(), value.deep_copy()]);
            match search {
                Search::Value(value) => List::from_iter([compare(self.operator, value)]),
                Search::Any(array) => {
                    let test = make::<ScalarArrayOpExpr>();
                    set!(test,
                        opno: self.operator,
                        opfuncid: sys::get_opcode(self.operator),
                        useOr: true,
                        inputcollid: self.collation,
                        args: List::from_iter([column(), array.deep_copy()]).raw(),
                        location: -1,
                    );
                    List::from_iter([test.node()])
                }
                Search::Null => {
                    let test = make::<NullTest>();
                    set!(test, arg: column().raw().cast(), nulltesttype: pg_sys::NullTestType::IS_NULL, location: -1);
                    List::from_iter([test.node()])
                }
                Search::Window(value) => {
                    let ((or, [from, to]), kind) = (self.window_parts(value).expect("an integer"), value.result_type());
                    let bits =
                        sys::makeConst(kind, -1, none, Type::of(kind).len.into(), WINDOW_BITS.into(), false, true);
                    let (arguments, call) =
                        (List::from_iter([value, bits.node()]), pg_sys::CoercionForm::COERCE_EXPLICIT_CALL);
                    List::from_iter([
                        compare(from, value),
                        compare(to, sys::makeFuncExpr(or, kind, arguments, none, none, call).node()),
                    ])
                }
            }
        }
    }

    /// A scan that returns the column, and whether the row passes the quals. With those as its filter, one call could
    /// read the whole table.
    ///
    /// # Safety
    /// The search's value must have the type of the operator's right argument, and read no column.
    pub(super) unsafe fn plan(&self, search: Search<'a>, id: i32) -> Pg<'a, Plan> {
        let passes = all_of(self.scan.quals.iter().map(|qual| is_true(qual.deep_copy())));
        // SAFETY: the caller vouches for it.
        unsafe { self.index_scan(search, List::from_iter([self.column.deep_copy().node(), passes]), id) }
    }

    /// A scan that returns no columns.
    ///
    /// # Safety
    /// As for [`Probe::plan`].
    pub(super) unsafe fn counter(&self, search: Search<'a>, id: i32) -> Pg<'a, Plan> {
        // SAFETY: the caller vouches for it.
        unsafe { self.index_scan(search, List::NIL, id) }
    }

    /// # Safety
    /// As for [`Probe::plan`].
    pub(super) unsafe fn bitmap(&self, search: Search<'a>, id: i32) -> Pg<'a, Plan> {
        // SAFETY: this is what the planner makes of such a path. The caller vouches for the value.
        unsafe {
            let (scan, condition) = (make::<BitmapIndexScan>(), self.conditions(search));
            set!(scan, indexid: self.index.oid, indexqual: self.in_index(condition).raw(), indexqualorig: condition.raw());
            self.complete(*scan, id, 1.0)
        }
    }

    fn position(&self, column: Pg<Var>) -> Option<usize> {
        self.index.columns.iter().position(|&known| known == column.varattno())
    }

    /// # Safety
    /// The index must have every column that the expressions read.
    unsafe fn in_index(&self, exprs: List<'a, Node>) -> List<'a, Node> {
        // SAFETY: the caller vouches for it.
        unsafe {
            List::of(substitute(exprs, |node| {
                let var = node.cast::<Var>()?;
                let number = self.position(var)? as i16 + 1;
                Some(sys::makeVar(pg_sys::INDEX_VAR, number, var.vartype(), var.vartypmod(), var.varcollid(), 0).node())
            }))
        }
    }

    /// # Safety
    /// As for [`Probe::plan`], and the outputs must read only the table's columns.
    unsafe fn index_scan(&self, search: Search<'a>, outputs: List<'a, Node>, id: i32) -> Pg<'a, Plan> {
        let (index, forward) = (&self.index, pg_sys::ScanDirection::ForwardScanDirection);
        let is_covering = globals::enable_indexonlyscan()
            && !index.columns.contains(&0)
            && !any_node(outputs, |node| node.cast().is_some_and(|var| self.position(var).is_none()));
        // SAFETY: this is what the planner makes of an index path. The caller vouches for the rest.
        unsafe {
            let condition = self.conditions(search);
            let (scan, outputs) = if is_covering {
                let scan = make::<IndexOnlyScan>();
                set!(scan,
                    indexid: index.oid,
                    indexqual: self.in_index(condition).raw(),
                    recheckqual: self.in_index(condition).raw(),
                    indextlist: entries(self.index_columns().into_iter()).raw(),
                    indexorderdir: forward,
                );
                (*scan, self.in_index(outputs))
            } else {
                let scan = make::<IndexScan>();
                set!(scan, indexid: index.oid, indexqual: self.in_index(condition).raw(), indexqualorig: condition.raw(), indexorderdir: forward);
                (*scan, outputs)
            };
            set!(*scan, targetlist: entries(outputs.iter()).raw());
            self.complete(scan, id, if is_covering { 1.0 } else { 2.0 })
        }
    }

    /// Fills in what any new scan of the table has, for one that reads so many pages.
    fn complete(&self, scan: Pg<'a, Scan>, id: i32, pages: f64) -> Pg<'a, Plan> {
        let model = self.scan.scan;
        // SAFETY: the scan is of the model's table.
        unsafe {
            set!(scan, scanrelid: model.scanrelid());
            set!(*scan,
                plan_node_id: id,
                plan_rows: 1.0,
                total_cost: globals::random_page_cost() * pages,
                parallel_safe: (*(*model).raw()).parallel_safe,
            );
        }
        *scan
    }

    /// The index must have no expressions.
    fn index_columns(&self) -> Vec<Pg<'a, Node>> {
        with_relation(self.scan.table.relid(), pg_sys::NoLock as i32, |table| {
            let var = |&number: &i16| {
                let column =
                    compat::attributes(table.rd_att()).nth(number as usize - 1).expect("a column of the table");
                // SAFETY: the table has the column, and the current memory context is the plan's.
                unsafe {
                    sys::makeVar(
                        self.column.varno(),
                        number,
                        column.atttypid(),
                        column.atttypmod(),
                        column.attcollation(),
                        0,
                    )
                }
                .node()
            };
            self.index.columns.iter().map(var).collect()
        })
    }
}
