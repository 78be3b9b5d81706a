use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::idempotency::claim::{DEFAULT_LEASE, DEFAULT_RETENTION};
use crate::idempotency::{IdempotencyStore, Verdict};
use crate::spawn::Spawner;
use crate::util::Hooks;

/// What every idempotency builder collects. [`engine_setters`] documents the fields.
pub(crate) struct Settings<V> {
    pub(crate) store: Arc<dyn IdempotencyStore<V>>,
    pub(crate) spawner: Spawner,
    pub(crate) hooks: Hooks,
    pub(crate) retention: Duration,
    pub(crate) lease: Duration,
    pub(crate) max_run_time: Duration,
    pub(crate) max_wait: Duration,
    pub(crate) max_waiters: usize,
    pub(crate) store_timeout: Duration,
    pub(crate) max_write_attempts: u32,
    pub(crate) rerun_abandoned: bool,
    pub(crate) panic_verdict: Verdict,
    /// For work that a spawner is finishing.
    pub(crate) detached_panic_verdict: Verdict,
    /// The bytes that a value owns beyond its `size_of`.
    pub(crate) heap_size: Arc<dyn Fn(&V) -> usize + Send + Sync>,
}

impl<V: 'static> Settings<V> {
    pub(crate) fn new(store: impl IdempotencyStore<V>, heap_size: fn(&V) -> usize) -> Self {
        Self {
            store: Arc::new(store),
            spawner: Spawner::none(),
            hooks: Hooks::new("idempotency"),
            retention: DEFAULT_RETENTION,
            lease: DEFAULT_LEASE,
            max_run_time: Duration::from_secs(10 * 60),
            max_wait: Duration::from_secs(30),
            max_waiters: 10_000,
            store_timeout: Duration::from_secs(2),
            max_write_attempts: 10,
            rerun_abandoned: false,
            panic_verdict: Verdict::Release,
            detached_panic_verdict: Verdict::Release,
            heap_size: Arc::new(heap_size),
        }
    }
}

impl<V> fmt::Debug for Settings<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Settings")
            .field("name", &self.hooks.name)
            .field("retention", &self.retention)
            .field("lease", &self.lease)
            .field("max_wait", &self.max_wait)
            .field("rerun_abandoned", &self.rerun_abandoned)
            .field("spawner", &self.spawner)
            .finish_non_exhaustive()
    }
}

/// The setters that the idempotency builders share, given the name of their [`Settings`] field.
/// Each builder writes its own `max_wait`, whose default and result differ.
macro_rules! engine_setters {
    ($settings:ident) => {
        $crate::util::hook_setters!($settings.hooks);

        /// How long a result is kept (default 24 hours). After that the key is new again.
        pub fn retention(mut self, retention: ::std::time::Duration) -> Self {
            self.$settings.retention = retention;
            self
        }

        /// How long after its owner's last sign of life the work counts as abandoned (default
        /// 30 seconds). Running work renews it every third of that.
        pub fn lease(mut self, lease: ::std::time::Duration) -> Self {
            self.$settings.lease = lease;
            self
        }

        /// How long the lease is renewed for (default 10 minutes). After that, work whose caller
        /// has left is dropped. Other work goes on, and its late result is still recorded.
        pub fn max_run_time(mut self, max: ::std::time::Duration) -> Self {
            self.$settings.max_run_time = max;
            self
        }

        /// How many calls may wait for one key (default 10,000). One more is told at once that
        /// the work is in progress.
        pub fn max_waiters(mut self, max: usize) -> Self {
            self.$settings.max_waiters = max;
            self
        }

        /// The deadline of each call to the store (default 2 seconds).
        pub fn store_timeout(mut self, limit: ::std::time::Duration) -> Self {
            self.$settings.store_timeout = limit;
            self
        }

        /// How often a completion or a release is sent to a failing store (default 10, at least
        /// 1). The caller waits for three attempts at most; the rest need a spawner. If none
        /// succeeds, the key will read as abandoned.
        pub fn max_write_attempts(mut self, max: u32) -> Self {
            self.$settings.max_write_attempts = max;
            self
        }

        /// Runs abandoned work again instead of reporting an unknown outcome (default `false`).
        ///
        /// The earlier run may have taken effect, or may even still be going, so set this only
        /// for work that is safe to repeat.
        pub fn rerun_abandoned(mut self, rerun: bool) -> Self {
            self.$settings.rerun_abandoned = rerun;
            self
        }

        /// What a panic in the work means (default
        /// [`Verdict::Release`](crate::idempotency::Verdict::Release)). Choose `Unknown` if the
        /// work could panic after it has taken effect. The panic still reaches the caller.
        ///
        /// Work that a spawner finishes has lost its caller's task-local values, and may panic for
        /// that reason alone. On an HTTP server, the default for such work is therefore `Unknown`.
        pub fn panic_verdict(mut self, verdict: $crate::idempotency::Verdict) -> Self {
            self.$settings.panic_verdict = verdict;
            self.$settings.detached_panic_verdict = verdict;
            self
        }
    };
}

/// What an operator can ask of a type that reaches its engine through the given fields.
macro_rules! operator_methods {
    ($value:ty, $($engine:ident).+) => {
        /// The record of a key, or `None` if the next call with that key would run.
        ///
        /// # Errors
        ///
        /// If the store fails or does not answer in time.
        pub async fn lookup(
            &self,
            key: impl $crate::key::ToKey,
        ) -> Result<Option<$crate::idempotency::Record<$value>>, $crate::error::StoreError> {
            self.$($engine).+.lookup(key.to_key()).await
        }

        /// Frees a key whose outcome is unknown, so that **the next call runs the work**, and
        /// returns whether it did. Work that is running or done is left alone, even if it finishes
        /// at this very moment.
        ///
        /// # Errors
        ///
        /// If the store fails or does not answer in time. The key may have been cleared.
        pub async fn clear_abandoned(
            &self,
            key: impl $crate::key::ToKey,
        ) -> Result<bool, $crate::error::StoreError> {
            self.$($engine).+.clear_abandoned(key.to_key()).await
        }

        /// Frees a key **even if its work is running or done**, so that the next call runs it
        /// again. Returns whether it had a record. After an unknown outcome, use
        /// [`clear_abandoned`](Self::clear_abandoned): the work may have finished since you looked.
        ///
        /// # Errors
        ///
        /// If the store fails or does not answer in time. The key may have been cleared.
        pub async fn clear(
            &self,
            key: impl $crate::key::ToKey,
        ) -> Result<bool, $crate::error::StoreError> {
            self.$($engine).+.clear(key.to_key()).await
        }

        /// How many calls are waiting here for another call with their key.
        #[must_use]
        pub fn waiter_count(&self) -> usize {
            self.$($engine).+.waiter_count()
        }

        /// How many keys have a call running or waiting here. It is zero once all calls are over.
        #[must_use]
        pub fn key_count(&self) -> usize {
            self.$($engine).+.key_count()
        }
    };
}

pub(crate) use {engine_setters, operator_methods};
