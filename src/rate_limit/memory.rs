use std::sync::Arc;

use super::table::{Evictions, NoRoom, Table, TableLimits, table_setters};
use super::{Check, Decision, LimitStore};
use crate::error::{StoreError, StoreErrorKind};
use crate::store::StoreFuture;
use crate::util::{Hooks, hook_setters, opaque_debug};

/// A [`LimitStore`] in this process. Clones share its buckets.
///
/// A layer with no store keeps its buckets in memory by itself. Use this one to share the buckets
/// of a rule between layers, or in place of a network store in a test.
///
/// ```
/// use tower_steady::key::Key;
/// use tower_steady::rate_limit::{Check, LimitStore, MemoryStore, Quota};
/// use tower_steady::testing::block_on;
///
/// let store = MemoryStore::new();
/// let decision = block_on(store.acquire(&[
///     Check::new(Key::scoped("calls", "ada"), Quota::per_hour(100), 1),
///     Check::new(Key::scoped("bytes", "ada"), Quota::per_hour(5000), 1500),
/// ]))?;
/// assert!(decision.is_admitted());
/// assert_eq!(decision.outcomes()[1].remaining(), 3500);
/// # Ok::<(), tower_steady::error::StoreError>(())
/// ```
#[derive(Clone)]
pub struct MemoryStore(Arc<Shared>);

struct Shared {
    table: Table,
    hooks: Hooks,
}

impl MemoryStore {
    /// An empty store.
    #[must_use]
    pub fn new() -> Self {
        Self::builder().build()
    }

    /// Like [`new`](Self::new), with more settings.
    pub fn builder() -> MemoryStoreBuilder {
        MemoryStoreBuilder { table: TableLimits::default(), hooks: Hooks::new("rate_limit") }
    }

    /// How many keys are held, counting full ones that have not been removed yet.
    #[must_use]
    pub fn key_count(&self) -> usize {
        self.0.table.len()
    }

    /// Removes every key that is full again, which use does bit by bit.
    pub fn sweep(&self) {
        self.0.table.sweep(self.0.hooks.clock.now());
    }
}

impl Default for MemoryStore {
    fn default() -> Self {
        Self::new()
    }
}

impl LimitStore for MemoryStore {
    fn acquire(&self, checks: &[Check]) -> StoreFuture<Decision> {
        let Shared { table, hooks } = &*self.0;
        let mut evictions = Evictions::default();
        let id_of = |check: &Check| table.id_of(check.key());
        let found = table.take_all(checks, id_of, hooks.clock.now(), &mut evictions);
        evictions.report(hooks);
        StoreFuture::ready(match found {
            Ok(levels) => {
                let found = || levels.iter().zip(checks.iter().map(Check::cost));
                let admitted = found().all(|(level, cost)| level.fits(cost));
                Ok(found().map(|(level, cost)| level.outcome(cost, admitted)).collect())
            }
            Err(NoRoom) => Err(StoreError::new(StoreErrorKind::Full, NoRoom)),
        })
    }
}

opaque_debug!(MemoryStore);

/// The settings of a [`MemoryStore`].
#[derive(Clone, Debug)]
#[must_use = "call `build` to get the store"]
pub struct MemoryStoreBuilder {
    table: TableLimits,
    hooks: Hooks,
}

impl MemoryStoreBuilder {
    table_setters!(table);
    hook_setters!(hooks);

    /// Makes the store.
    #[must_use]
    pub fn build(self) -> MemoryStore {
        let table = Table::new(self.table, &self.hooks.clock);
        MemoryStore(Arc::new(Shared { table, hooks: self.hooks }))
    }
}
