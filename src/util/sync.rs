//! The locks and atomics of the engines.
//!
//! The library's own unit tests swap in loom's, so that plain `cargo test` checks the real code
//! under every interleaving. A unit test that touches one of these must run in `loom::model`;
//! other tests of such code belong in `tests/`.

#[cfg(not(test))]
pub(crate) use {
    parking_lot::{Mutex, MutexGuard},
    std::{hint::spin_loop, sync::atomic},
};

#[cfg(test)]
pub(crate) use loom::{hint::spin_loop, sync::MutexGuard, sync::atomic};

/// loom's mutex with the interface of `parking_lot`'s.
#[cfg(test)]
#[derive(Debug, Default)]
pub(crate) struct Mutex<T>(loom::sync::Mutex<T>);

#[cfg(test)]
impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(loom::sync::Mutex::new(value))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }
}
