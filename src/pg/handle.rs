//! Handles to the server's structures.
//!
//! A [`Pg`] never gives a Rust reference, since the server may change a structure during any call. Fields are read
//! by value, through the getters in `fields.rs`. Making a handle from a pointer and writing a field are unsafe.

use std::ffi::{CStr, c_char, c_void};
use std::marker::PhantomData;
use std::ptr::{NonNull, null, null_mut};

use pgrx::pg_sys::{self, Expr, Node, NodeTag};

use super::sys;

/// A well-formed structure of the server: its pointers are null or lead to well-formed structures.
///
/// `'a` is the call from the server in which we got it, or the life of the executor state. The current memory
/// context lasts at least as long, so what is built from handles has their lifetime.
#[repr(transparent)]
pub struct Pg<'a, T>(NonNull<T>, PhantomData<&'a ()>);

impl<T> Clone for Pg<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Pg<'_, T> {}

/// By address.
impl<T> PartialEq for Pg<'_, T> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl<'a, T> Pg<'a, T> {
    /// # Safety
    /// The pointer must be null, or lead to a structure that is well-formed for all of `'a`.
    #[inline(always)]
    pub unsafe fn maybe(pointer: *mut T) -> Option<Self> {
        NonNull::new(pointer).map(|pointer| Self(pointer, PhantomData))
    }

    /// # Safety
    /// As for [`Pg::maybe`]. A null pointer panics.
    #[inline(always)]
    pub unsafe fn new(pointer: *mut T) -> Self {
        // SAFETY: the caller vouches for it.
        unsafe { Self::maybe(pointer) }.expect("PostgreSQL fills this pointer")
    }

    #[inline(always)]
    pub fn raw(self) -> *mut T {
        self.0.as_ptr()
    }

    /// Tells structures apart where a handle cannot be kept.
    pub fn address(self) -> usize {
        self.0.addr().get()
    }

    /// # Safety
    /// The structure must be a `U`, or start with one.
    #[inline(always)]
    pub unsafe fn view<U>(self) -> Pg<'a, U> {
        Pg(self.0.cast(), PhantomData)
    }
}

/// # Safety
/// The structure must start with a `NodeTag`.
pub unsafe trait IsNode {}

/// # Safety
/// Every node with this tag must be a `Self`.
pub unsafe trait Tagged: IsNode {
    const TAG: NodeTag;
}

impl<'a, T: IsNode> Pg<'a, T> {
    #[inline(always)]
    pub fn node(self) -> Pg<'a, Node> {
        // SAFETY: see `IsNode`.
        unsafe { self.view() }
    }

    #[inline(always)]
    pub fn tag(self) -> NodeTag {
        // SAFETY: see the type.
        unsafe { (*self.node().raw()).type_ }
    }

    pub fn is<U: Tagged>(self) -> bool {
        self.tag() == U::TAG
    }

    pub fn cast<U: Tagged>(self) -> Option<Pg<'a, U>> {
        // SAFETY: see `Tagged`.
        self.is::<U>().then(|| unsafe { self.view() })
    }

    /// For a node that can only be a `U`. Any other panics.
    pub fn to<U: Tagged>(self) -> Pg<'a, U> {
        self.cast().expect("a node of the expected type")
    }

    pub fn deep_copy(self) -> Self {
        // SAFETY: a copy has the type of its original.
        unsafe { sys::copyObjectImpl(self.node()).view() }
    }
}

/// A zeroed node in the current memory context.
///
/// # Safety
/// That context must last for `'a`, and the caller fill in the node before anything reads it.
pub unsafe fn make<'a, T: Tagged>() -> Pg<'a, T> {
    // SAFETY: every node starts with its tag.
    unsafe {
        let node = sys::palloc0(size_of::<T>());
        node.cast::<NodeTag>().write(T::TAG);
        Pg::new(node.cast())
    }
}

/// Writes fields of the structure behind a handle. It is unsafe, since that must stay well-formed.
macro_rules! set {
    ($handle:expr, $($field:ident: $value:expr),+ $(,)?) => {{
        let structure = $handle.raw();
        ($((*structure).$field,)+) = ($($value,)+);
    }};
}

/// A node, a list of nodes, or none.
pub trait Tree<'a>: Copy {
    fn tree(self) -> Option<Pg<'a, Node>>;
}

impl<'a, T: IsNode> Tree<'a> for Pg<'a, T> {
    fn tree(self) -> Option<Pg<'a, Node>> {
        Some(self.node())
    }
}

impl<'a, T: IsNode> Tree<'a> for Option<Pg<'a, T>> {
    fn tree(self) -> Option<Pg<'a, Node>> {
        self.map(Pg::node)
    }
}

/// A field or a list cell that holds a tree.
#[derive(Clone, Copy)]
pub struct Slot<'a>(*mut *mut Node, PhantomData<&'a ()>);

impl<'a> Slot<'a> {
    /// # Safety
    /// The place must be part of a structure that is well-formed for `'a`, and `T` be a node or a list of nodes.
    pub unsafe fn at<T>(place: *mut *mut T) -> Self {
        Self(place.cast(), PhantomData)
    }

    /// # Safety
    /// The place must be a field of the handle's structure.
    pub unsafe fn within<S: IsNode, T: TreeType>(_: Pg<'a, S>, place: *mut *mut T) -> Self {
        Self(place.cast(), PhantomData)
    }

    pub fn get(self) -> Option<Pg<'a, Node>> {
        // SAFETY: see `at`.
        unsafe { Pg::maybe(*self.0) }
    }

    /// # Safety
    /// The tree must be of a kind that belongs here.
    pub unsafe fn set(self, tree: impl Tree<'a>) {
        // SAFETY: see `at`.
        unsafe { *self.0 = tree.tree().raw() }
    }
}

/// The place of a field that holds a node or a list of nodes.
macro_rules! slot {
    ($handle:expr, $field:ident) => {{
        let handle = $handle;
        // SAFETY: the field is part of the handle's structure.
        unsafe { $crate::pg::Slot::within(handle, &raw mut (*handle.raw()).$field) }
    }};
}

/// What a [`Slot`] can point to.
pub trait TreeType {}

impl TreeType for Node {}
impl TreeType for Expr {}
impl TreeType for pg_sys::Plan {}
impl TreeType for pg_sys::List {}

/// A Rust type that stands for one of C, as a field, an argument or a result.
pub trait Handle {
    type Raw;

    fn raw(self) -> Self::Raw;

    /// # Safety
    /// The value must meet all that `Self` promises.
    unsafe fn from_raw(raw: Self::Raw) -> Self;
}

/// Each entry gives the type, its form in C, and the conversions to that and back.
macro_rules! handles {
    ($([$($generics:tt)*] $kind:ty = $raw:ty, $to:expr, $from:expr;)*) => {$(
        impl<$($generics)*> $crate::pg::Handle for $kind {
            type Raw = $raw;

            #[inline(always)]
            fn raw(self) -> $raw {
                let to: fn(Self) -> $raw = $to;
                to(self)
            }

            #[inline(always)]
            unsafe fn from_raw(raw: $raw) -> Self {
                let from: unsafe fn($raw) -> Self = $from;
                // SAFETY: the caller vouches for it.
                unsafe { from(raw) }
            }
        }
    )*};
}

macro_rules! plain_values {
    ($($kind:ty),*) => { handles! { $([] $kind = $kind, |value| value, |value| value;)* } };
}

plain_values!((), bool, i8, u8, i16, u16, i32, u32, i64, u64, usize, f32, f64);
plain_values!(
    pg_sys::Oid,
    pg_sys::TransactionId,
    pg_sys::Datum,
    NodeTag,
    pg_sys::QualCost,
    pg_sys::SemiAntiJoinFactors
);

handles! {
    [T] *mut T = *mut T, |pointer| pointer, |pointer| pointer;
    [T] *const T = *const T, |pointer| pointer, |pointer| pointer;
    ['a, T] Pg<'a, T> = *mut T, Pg::raw, Pg::new;
    ['a, T] Option<Pg<'a, T>> = *mut T, |handle| handle.map_or(null_mut(), Pg::raw), Pg::maybe;
    ['a] &'a CStr = *const c_char, CStr::as_ptr, CStr::from_ptr;
    // SAFETY: the caller of `from_raw` vouches for the string.
    ['a] Option<&'a CStr> = *const c_char, |text| text.map_or(null(), CStr::as_ptr), |text| unsafe {
        (!text.is_null()).then(|| CStr::from_ptr(text))
    };
    // SAFETY: the caller of `from_raw` vouches for the value.
    ['a, T] &'a mut T = *mut T, std::ptr::from_mut, |value| unsafe { &mut *value };
}

/// The conversions that the server's own code makes without a thought. They keep our declarations checked by type.
pub trait Coerce<To> {
    fn coerce(self) -> To;
}

impl<T> Coerce<T> for T {
    #[inline(always)]
    fn coerce(self) -> T {
        self
    }
}

macro_rules! coercions {
    ($([$($generics:tt)*] $from:ty => $to:ty,)*) => {$(
        impl<$($generics)*> Coerce<$to> for $from {
            #[inline(always)]
            fn coerce(self) -> $to {
                self as $to
            }
        }
    )*};
}

coercions! {
    [T] *mut T => *const T,
    [] *mut Node => *mut Expr,
    [] *mut Expr => *mut Node,
    [] *mut Node => *const c_void,
    [] *mut c_void => *mut Node,
}
