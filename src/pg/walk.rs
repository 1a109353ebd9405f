//! Walking expressions and queries.
//!
//! Nothing here recurses: the server's walkers are asked for one node's children at a time. So any tree that
//! the parser accepts is walked, however deep, and a walk can be cancelled at each node.

use std::ffi::c_void;

use pgrx::pg_sys::{self, Node};

use super::compat;
use super::error::{check_interrupts, entry};
use super::node::{Pg, pointers};

/// The nodes that a search has yet to visit.
pub struct Walk(Vec<Pg<Node>>);

impl Walk {
    /// Visits this tree next, unless it is null.
    pub fn visit(&mut self, tree: *mut impl Sized) {
        self.0.extend(Pg::maybe(tree.cast()));
    }

    /// Visits the direct children of an expression or a query next, from left to right.
    pub fn descend(&mut self, node: Pg<Node>) {
        use pg_sys::NodeTag::*;
        let first = self.0.len();
        match node.tag() {
            // These are most nodes, and a call into the server and back costs more than visiting them.
            T_Var | T_Const | T_Param | T_RangeTblRef => return,
            T_List => pointers::<Node>(node.raw().cast()).for_each(|item| self.visit(item)),
            T_TargetEntry => self.visit(node.view::<pg_sys::TargetEntry>().expr),
            // SAFETY: the callback gets the context that it expects.
            _ => unsafe { compat::walk_children(node, note_child, std::ptr::from_mut(self).cast()) },
        }
        self.0[first..].reverse();
    }
}

unsafe extern "C-unwind" fn note_child(child: *mut Node, walk: *mut c_void) -> bool {
    // SAFETY: `descend` passes its walk as the context.
    entry(|| unsafe { (*walk.cast::<Walk>()).visit(child) });
    false
}

/// Calls `step` for the top of the tree, and for each node that it asks to visit, until it returns true.
pub fn search(tree: *mut impl Sized, mut step: impl FnMut(Pg<Node>, &mut Walk) -> bool) -> bool {
    let (mut next, mut walk) = (Pg::maybe(tree.cast()), Walk(Vec::new()));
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
pub fn any_node(tree: *mut impl Sized, test: &mut dyn FnMut(Pg<Node>) -> bool) -> bool {
    search(tree, |node, walk| {
        let holds = test(node);
        if !holds {
            walk.descend(node);
        }
        holds
    })
}

pub fn each_node(tree: *mut impl Sized, mut visit: impl FnMut(Pg<Node>)) {
    any_node(tree, &mut |node| {
        visit(node);
        false
    });
}

/// A copy of an expression, with the nodes replaced for which `replace` gives another. Subqueries are shared.
pub fn substitute<T>(tree: *mut T, replace: &mut dyn FnMut(Pg<Node>) -> Option<*mut Node>) -> *mut T {
    enum Step {
        Enter(Pg<Node>),
        /// The copies of the node's children are in `done` from this index on.
        Assemble(Pg<Node>, usize),
    }
    let (mut pending, mut done) = (Vec::from_iter(Pg::maybe(tree.cast()).map(Step::Enter)), Vec::new());
    while let Some(step) = pending.pop() {
        check_interrupts();
        match step {
            Step::Enter(node) => match replace(node) {
                Some(replacement) => done.push(replacement),
                None => {
                    pending.push(Step::Assemble(node, done.len()));
                    let first = pending.len();
                    copy_node(node, &mut |child| {
                        pending.push(Step::Enter(child));
                        child.raw()
                    });
                    pending[first..].reverse();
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
    done.pop().map_or(tree, |copy| copy.cast())
}

type NewChild<'a> = &'a mut dyn FnMut(Pg<Node>) -> *mut Node;

/// A copy of one node, with what `new_child` gives for each of its direct children.
fn copy_node(node: Pg<Node>, mut new_child: NewChild) -> *mut Node {
    unsafe extern "C-unwind" fn ask(child: *mut Node, new_child: *mut c_void) -> *mut Node {
        // SAFETY: `copy_node` passes its callback as the context.
        entry(|| Pg::maybe(child).map_or(child, |child| unsafe { (*new_child.cast::<NewChild>())(child) }))
    }
    // SAFETY: the node is an expression or a list of them, and the callback gets the context that it expects.
    unsafe { compat::mutate_children(node, ask, (&raw mut new_child).cast()) }
}
