//! Walking expressions and queries.
//!
//! Nothing here recurses: the server's walkers are asked for one node's children at a time. So any tree that
//! the parser accepts is walked, however deep, and a walk can be cancelled at each node.

use std::ffi::c_void;

use pgrx::pg_sys::{BoolExpr, FromExpr, Node, NodeTag, Oid, OpExpr, TargetEntry};
use smallvec::SmallVec;

use super::error::{check_interrupts, entry};
use super::{List, Pg, Tree, compat, sys};

/// The nodes that a search has yet to visit.
#[derive(Default)]
pub struct Walk<'a>(SmallVec<[Pg<'a, Node>; 16]>);

impl<'a> Walk<'a> {
    /// Visits this tree next, if there is one.
    pub fn visit(&mut self, tree: impl Tree<'a>) {
        tree.tree().into_iter().for_each(|node| self.0.push(node));
    }

    /// Visits the direct children of an expression or a query next, from left to right.
    pub fn descend(&mut self, node: Pg<'a, Node>) {
        use NodeTag::*;
        let first = self.0.len();
        match node.tag() {
            // These are most nodes, and a call into the server and back costs more than visiting them.
            T_Var | T_Const | T_Param | T_RangeTblRef => return,
            T_List => List::of(node).entries().for_each(|entry| self.visit(entry)),
            T_OpExpr => node.to::<OpExpr>().args().iter().for_each(|argument| self.visit(argument)),
            T_BoolExpr => node.to::<BoolExpr>().args().iter().for_each(|argument| self.visit(argument)),
            T_FromExpr => {
                self.visit(node.to::<FromExpr>().fromlist());
                self.visit(node.to::<FromExpr>().quals());
            }
            T_TargetEntry => self.visit(slot!(node.to::<TargetEntry>(), expr).get()),
            // SAFETY: the callback gets the context that it expects.
            _ => unsafe { compat::walk_children(node, note_child, std::ptr::from_mut(self).cast()) },
        }
        self.0[first..].reverse();
    }
}

/// # Safety
/// Only the server's walkers may call it, with a `Walk` as the context.
unsafe extern "C-unwind" fn note_child(child: *mut Node, walk: *mut c_void) -> bool {
    // SAFETY: the child is part of the tree that is being walked.
    unsafe { Pg::maybe(child).into_iter().for_each(|child| entry(|| (*walk.cast::<Walk>()).visit(child))) };
    false
}

/// Calls `step` for the top of the tree, and for each node that it asks to visit, until it returns true.
pub fn search<'a>(tree: impl Tree<'a>, mut step: impl FnMut(Pg<'a, Node>, &mut Walk<'a>) -> bool) -> bool {
    let (mut next, mut walk) = (tree.tree(), Walk::default());
    while let Some(node) = next {
        check_interrupts();
        if step(node, &mut walk) {
            return true;
        }
        next = walk.0.pop();
    }
    false
}

/// Whether the test holds for a node of the tree, subqueries included.
pub fn any_node<'a>(tree: impl Tree<'a>, mut test: impl FnMut(Pg<'a, Node>) -> bool) -> bool {
    search(tree, |node, walk| {
        let holds = test(node);
        if !holds {
            walk.descend(node);
        }
        holds
    })
}

pub fn each_node<'a>(tree: impl Tree<'a>, mut visit: impl FnMut(Pg<'a, Node>)) {
    any_node(tree, |node| {
        visit(node);
        false
    });
}

/// Whether some node of the tree has more than this many above it.
pub fn is_deeper_than<'a>(tree: impl Tree<'a>, depth: usize) -> bool {
    let mut level = Walk(SmallVec::from_iter(tree.tree()));
    (0..=depth).all(|_| {
        check_interrupts();
        std::mem::take(&mut level.0).into_iter().for_each(|node| level.descend(node));
        !level.0.is_empty()
    })
}

/// Whether the node itself calls a function that passes the test.
pub fn calls(node: Pg<Node>, mut test: &dyn Fn(Oid) -> bool) -> bool {
    /// # Safety
    /// Only the server may call it, with the test as the context.
    unsafe extern "C-unwind" fn check(function: Oid, test: *mut c_void) -> bool {
        // SAFETY: the caller vouches for it.
        unsafe { entry(|| (*test.cast::<&dyn Fn(Oid) -> bool>())(function)) }
    }
    use NodeTag::*;
    // These are most nodes, and not worth a call into the server.
    let is_plain = matches!(
        node.tag(),
        T_Var
            | T_Const
            | T_Param
            | T_List
            | T_TargetEntry
            | T_RangeTblRef
            | T_FromExpr
            | T_BoolExpr
            | T_SubLink
            | T_JoinExpr
            | T_Query
    );
    // SAFETY: the test outlives the call.
    !is_plain && unsafe { sys::check_functions_in_node(node.raw(), Some(check), (&raw mut test).cast()) }
}

/// A copy of an expression, with the nodes replaced for which `replace` gives another. Subqueries are shared.
///
/// # Safety
/// Each replacement must be able to stand where its original does.
pub unsafe fn substitute<'a>(
    tree: impl Tree<'a>,
    mut replace: impl FnMut(Pg<'a, Node>) -> Option<Pg<'a, Node>>,
) -> Option<Pg<'a, Node>> {
    enum Step<'a> {
        Enter(Pg<'a, Node>),
        /// The copies of the node's children are in `done` from this index on.
        Assemble(Pg<'a, Node>, usize),
    }
    let mut pending = SmallVec::<[_; 16]>::from_iter(tree.tree().map(Step::Enter));
    let mut done = SmallVec::<[_; 16]>::new();
    while let Some(step) = pending.pop() {
        check_interrupts();
        match step {
            Step::Enter(node) => match replace(node) {
                Some(replacement) => done.push(replacement),
                None => {
                    pending.push(Step::Assemble(node, done.len()));
                    let first = pending.len();
                    let copy = copy_node(node, &mut |child| {
                        pending.push(Step::Enter(child));
                        child
                    });
                    pending[first..].reverse();
                    if pending.len() == first {
                        pending.pop();
                        done.push(copy);
                    }
                }
            },
            Step::Assemble(node, first) => {
                let mut children = done.drain(first..);
                let copy = copy_node(node, &mut |_| children.next().expect("as many children as before"));
                drop(children);
                done.push(copy);
            }
        }
    }
    done.pop()
}

type NewChild<'f, 'a> = &'f mut dyn FnMut(Pg<'a, Node>) -> Pg<'a, Node>;

/// A copy of one node, with what `new_child` gives for each of its direct children.
fn copy_node<'a>(node: Pg<'a, Node>, mut new_child: NewChild<'_, 'a>) -> Pg<'a, Node> {
    /// # Safety
    /// Only the server's mutator may call it, with a `NewChild` as the context.
    unsafe extern "C-unwind" fn ask(child: *mut Node, new_child: *mut c_void) -> *mut Node {
        // SAFETY: the child is part of the tree that is being copied.
        unsafe { entry(|| Pg::maybe(child).map_or(child, |child| (*new_child.cast::<NewChild>())(child).raw())) }
    }
    // SAFETY: the callback gets the context that it expects, and the caller of `substitute` vouches for the children.
    unsafe { compat::mutate_children(node, ask, (&raw mut new_child).cast()) }
}
