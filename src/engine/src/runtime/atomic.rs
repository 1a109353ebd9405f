//! The words that participants share.
//!
//! With the feature `shuttle`, each access is a point at which its scheduler may switch threads.

#[cfg(not(feature = "shuttle"))]
pub use std::sync::atomic::AtomicU64;

#[cfg(feature = "shuttle")]
pub use scheduled::AtomicU64;

#[cfg(feature = "shuttle")]
mod scheduled {
    /// Shuttle's own atomics are larger than a word, and so cannot lie in packed rows.
    #[repr(transparent)]
    pub struct AtomicU64(std::sync::atomic::AtomicU64);

    impl std::ops::Deref for AtomicU64 {
        type Target = std::sync::atomic::AtomicU64;

        fn deref(&self) -> &Self::Target {
            if !std::thread::panicking() {
                shuttle::thread::sleep(std::time::Duration::ZERO);
            }
            &self.0
        }
    }
}
