//! Values in statics. A thread-local that has a destructor would allocate at its first use, and abort if it could not.

use std::cell::RefCell;

#[repr(transparent)]
pub struct Static<T>(pub T);

// SAFETY: a backend has one thread.
unsafe impl<T> Sync for Static<T> {}

/// A value that the hooks share while the planner runs. Runs nest, as when the planner folds a call of an SQL function.
pub struct Scoped<T>(Static<RefCell<Option<T>>>);

impl<T> Scoped<T> {
    pub const fn new() -> Self {
        Self(Static(RefCell::new(None)))
    }

    /// Holds `value` while `work` runs, and then hands it back.
    pub fn during<R>(&self, value: Option<T>, work: impl FnOnce() -> R) -> (R, Option<T>) {
        let _restore = scopeguard::guard(self.0.0.replace(value), |outer| _ = self.0.0.replace(outer));
        (work(), self.0.0.take())
    }

    pub fn is_set(&self) -> bool {
        self.0.0.borrow().is_some()
    }

    /// `work` must not call the server, which could start the planner again.
    pub fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        self.0.0.borrow_mut().as_mut().map(work)
    }
}
