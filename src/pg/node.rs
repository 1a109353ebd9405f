//! Typed access to PostgreSQL's nodes and lists.

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use super::sys;
use pgrx::pg_sys::{self, Bitmapset, List, Node, NodeTag};

/// A structure that PostgreSQL owns, and that outlives the planning or execution in which we see it.
///
/// It does not leave this module tree. References made from it are short: none
/// is held across a call that could change the structure.
pub struct Pg<T>(NonNull<T>);

impl<T> Clone for Pg<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Pg<T> {}

impl<T> Deref for Pg<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: see the type.
        unsafe { self.0.as_ref() }
    }
}

impl<T> DerefMut for Pg<T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: see the type.
        unsafe { self.0.as_mut() }
    }
}

impl<T> Pg<T> {
    /// For a pointer from PostgreSQL that may be null.
    pub fn maybe(pointer: *mut T) -> Option<Self> {
        NonNull::new(pointer).map(Self)
    }

    pub fn of(pointer: *mut T) -> Self {
        Self::maybe(pointer).expect("PostgreSQL fills this pointer")
    }

    pub fn raw(self) -> *mut T {
        self.0.as_ptr()
    }

    /// For a structure that starts with `U`, or is known to be the start of one.
    pub fn view<U>(self) -> Pg<U> {
        Pg(self.0.cast())
    }

    pub fn node(self) -> *mut Node {
        self.raw().cast()
    }

    pub fn tag(self) -> NodeTag {
        self.view::<Node>().type_
    }

    pub fn cast<U: Tagged>(self) -> Option<Pg<U>> {
        (self.tag() == U::TAG).then(|| self.view())
    }

    pub fn deep_copy(self) -> Self {
        Self::of(copy(self.raw()))
    }
}

pub trait Tagged {
    const TAG: NodeTag;
}

macro_rules! tagged {
    ($($name:ident = $tag:ident),* $(,)?) => {
        $(impl Tagged for pg_sys::$name { const TAG: NodeTag = NodeTag::$tag; })*
    };
}

tagged! {
    Agg = T_Agg, Aggref = T_Aggref, Append = T_Append, AppendPath = T_AppendPath, AppendState = T_AppendState,
    BoolExpr = T_BoolExpr, BooleanTest = T_BooleanTest, CaseExpr = T_CaseExpr, CaseWhen = T_CaseWhen,
    CoalesceExpr = T_CoalesceExpr, CommonTableExpr = T_CommonTableExpr, Const = T_Const,
    CreateTableAsStmt = T_CreateTableAsStmt, CustomPath = T_CustomPath, CustomScan = T_CustomScan,
    CustomScanState = T_CustomScanState, FromExpr = T_FromExpr, FuncExpr = T_FuncExpr, JoinExpr = T_JoinExpr,
    ModifyTable = T_ModifyTable, NullTest = T_NullTest, OpExpr = T_OpExpr, Param = T_Param, PlaceHolderVar = T_PlaceHolderVar,
    ProjectionPath = T_ProjectionPath, Query = T_Query, RangeTblEntry = T_RangeTblEntry, RangeTblRef = T_RangeTblRef,
    RelabelType = T_RelabelType, Result = T_Result, ResultState = T_ResultState,
    ScalarArrayOpExpr = T_ScalarArrayOpExpr, SeqScanState = T_SeqScanState, SetOperationStmt = T_SetOperationStmt,
    SubLink = T_SubLink, SubqueryScan = T_SubqueryScan, SubqueryScanPath = T_SubqueryScanPath,
    SubqueryScanState = T_SubqueryScanState, Var = T_Var,
}

/// The node, if it is there and is a `U`.
pub fn cast<U: Tagged>(pointer: *mut impl Sized) -> Option<Pg<U>> {
    Pg::maybe(pointer)?.cast()
}

/// A zeroed node in the current memory context.
pub fn make<T: Tagged>() -> Pg<T> {
    // SAFETY: every node starts with its tag, and zero is valid for its other fields.
    let node = Pg::of(unsafe { sys::palloc0(size_of::<T>()) }.cast::<T>());
    node.view::<Node>().type_ = T::TAG;
    node
}

pub fn copy<T>(tree: *mut T) -> *mut T {
    // SAFETY: callers pass a node tree or null.
    unsafe { sys::copyObjectImpl(tree.cast()).cast() }
}

pub fn cells<'a>(list: *mut List) -> &'a mut [pg_sys::ListCell] {
    // SAFETY: a list has `length` elements.
    Pg::maybe(list)
        .map_or(&mut [], |list| unsafe { std::slice::from_raw_parts_mut(list.elements, list.length as usize) })
}

/// The entries of a list of pointers, which must not grow meanwhile.
pub fn pointers<T>(list: *mut List) -> impl DoubleEndedIterator<Item = *mut T> + ExactSizeIterator + Clone {
    // SAFETY: the cells of a list of pointers hold pointers.
    cells(list).iter().map(|cell| unsafe { cell.ptr_value }.cast())
}

/// Like `pointers`, for a list with no nulls.
pub fn items<T>(list: *mut List) -> impl DoubleEndedIterator<Item = Pg<T>> + ExactSizeIterator + Clone {
    pointers(list).map(Pg::of)
}

pub fn oids(list: *mut List) -> impl Iterator<Item = pg_sys::Oid> {
    // SAFETY: the cells of a list of OIDs hold OIDs.
    cells(list).iter().map(|cell| unsafe { cell.oid_value })
}

pub fn integers(list: *mut List) -> impl Iterator<Item = i32> {
    // SAFETY: the cells of a list of integers hold integers.
    cells(list).iter().map(|cell| unsafe { cell.int_value })
}

pub fn append<T>(list: *mut List, item: *mut T) -> *mut List {
    // SAFETY: the list is null or a list of pointers.
    unsafe { sys::lappend(list, item.cast()) }
}

pub fn list_of<T>(items: impl IntoIterator<Item = *mut T>) -> *mut List {
    items.into_iter().fold(std::ptr::null_mut(), append)
}

pub fn is_subset(inner: *const Bitmapset, outer: *const Bitmapset) -> bool {
    // SAFETY: a null pointer is the empty set.
    unsafe { sys::bms_is_subset(inner, outer) }
}

pub fn is_member(member: u32, set: *const Bitmapset) -> bool {
    // SAFETY: as above.
    unsafe { sys::bms_is_member(member as i32, set) }
}

pub fn members(set: *const Bitmapset) -> Vec<usize> {
    // SAFETY: as above.
    let after = |member: &i32| Some(unsafe { sys::bms_next_member(set, *member) }).filter(|next| *next >= 0);
    std::iter::successors(after(&-1), after).map(|member| member as usize).collect()
}

pub fn is_empty(set: *const Bitmapset) -> bool {
    set.is_null() || is_subset(set, std::ptr::null())
}

pub fn strip_relabel(mut expr: Pg<Node>) -> Pg<Node> {
    while let Some(relabel) = expr.cast::<pg_sys::RelabelType>() {
        expr = Pg::of(relabel.arg).view();
    }
    expr
}

pub fn type_of(expr: Pg<Node>) -> pg_sys::Oid {
    // SAFETY: callers pass an expression.
    unsafe { sys::exprType(expr.raw()) }
}

/// The two arguments of an operator.
pub fn operands(operation: Pg<pg_sys::OpExpr>) -> Option<[Pg<Node>; 2]> {
    let mut args = items(operation.args);
    (args.len() == 2).then(|| [(); 2].map(|()| args.next().expect("two arguments")))
}

/// The places in a list of nodes.
pub fn slots(list: *mut List) -> impl Iterator<Item = Pg<*mut Node>> {
    cells(list).iter_mut().map(|cell| Pg::of(cell).view())
}

/// Reads a table's or an index's description. After an error, the resource owner closes it.
pub fn with_relation<T>(
    relation: pg_sys::Oid,
    lock: pg_sys::LOCKMODE,
    read: impl FnOnce(Pg<pg_sys::RelationData>) -> T,
) -> T {
    // SAFETY: the relation stays open while it is read. The lock is kept to the end of the transaction.
    unsafe {
        let open = Pg::of(sys::relation_open(relation, lock));
        let result = read(open);
        sys::relation_close(open.raw(), pg_sys::NoLock as i32);
        result
    }
}
