use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use hashbrown::HashTable;
use hashbrown::hash_table::Entry;

use super::Member;
use super::flight::Flight;
use super::state::Boarding;
use crate::error::SingleFlightError;
use crate::event::SingleFlightEvent;
use crate::key::Key;
use crate::util::{Hooks, Sharded};

/// loom pays for every lock in every interleaving, and its models use one key.
const SHARDS: usize = if cfg!(test) { 1 } else { 64 };
/// A shard that empties gives back a table larger than this.
const IDLE_CAPACITY: usize = 64;

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(crate) max_wait: Duration,
    pub(crate) max_waiters: usize,
    pub(crate) hooks: Hooks,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            max_wait: Duration::from_secs(30),
            max_waiters: 100_000,
            hooks: Hooks::new("single_flight"),
        }
    }
}

/// The setters of a builder whose `settings` field is a [`Settings`].
macro_rules! flight_setters {
    () => {
        $crate::util::hook_setters!(settings.hooks);

        /// How long a call waits for other calls' work before it is refused. The default is 30 s.
        ///
        /// It never limits a call's own work.
        pub fn max_wait(mut self, max_wait: ::std::time::Duration) -> Self {
            self.settings.max_wait = max_wait;
            self
        }

        /// How many calls may wait for one key. More are refused at once. The default is 100,000.
        pub fn max_waiters(mut self, max_waiters: usize) -> Self {
            self.settings.max_waiters = max_waiters;
            self
        }
    };
}

/// The two gauges of a type that holds [`Flights`], given the path of that field.
macro_rules! flight_counters {
    ($($field:ident).+) => {
        /// How many keys have a flight that can be joined.
        #[must_use]
        pub fn flight_count(&self) -> usize {
            self.$($field).+.flight_count()
        }

        /// How many calls are waiting in those flights.
        #[must_use]
        pub fn waiter_count(&self) -> usize {
            self.$($field).+.waiter_count()
        }
    };
}

pub(crate) use {flight_counters, flight_setters};

/// The flights that can be joined, by key. Each has a living caller, which is what bounds them.
pub(crate) struct Flights<T> {
    table: Sharded<HashTable<Arc<Flight<T>>>>,
    pub(crate) settings: Settings,
}

impl<T> Flights<T> {
    pub(crate) fn new(settings: Settings) -> Arc<Self> {
        let table = Sharded::new(SHARDS, &settings.hooks.clock, HashTable::new);
        Arc::new(Self { table, settings })
    }

    /// Joins the flight of `key`, or starts one whose work the member [must run](Member::must_run).
    #[inline]
    pub(crate) fn join(self: Arc<Self>, key: Key) -> Result<Member<T>, SingleFlightError> {
        self.join_with(key, None).map(|(member, _)| member)
    }

    /// Also says whether the member already waits with `waker`, and so need not be polled now.
    #[inline]
    pub(crate) fn join_with(
        self: Arc<Self>,
        key: Key,
        waker: Option<&Waker>,
    ) -> Result<(Member<T>, bool), SingleFlightError> {
        let Settings { max_wait, max_waiters, ref hooks } = self.settings;
        let hash = self.table.hash(key.as_bytes());
        loop {
            let mut shard = self.table.lock(hash);
            let flight = match shard.entry(hash, |flight| flight.key == key, |flight| flight.hash) {
                Entry::Occupied(entry) => entry.get().clone(),
                Entry::Vacant(entry) => {
                    let flight = entry.insert(Arc::new(Flight::new(hash, key))).get().clone();
                    drop(shard);
                    hooks.emit(|| SingleFlightEvent::Started {});
                    return Ok((Member::first(self, flight), false));
                }
            };
            drop(shard);

            let now = hooks.clock.now();
            let deadline = now + max_wait;
            match flight.with(|state| state.board(now, deadline, max_waiters, waker)) {
                Boarding::Seated { seat, is_waiting } => {
                    hooks.emit(|| SingleFlightEvent::Joined {});
                    return Ok((Member::waiter(self, flight, seat, deadline), is_waiting));
                }
                Boarding::Full => {
                    hooks.emit(|| SingleFlightEvent::TooManyWaiters {});
                    return Err(SingleFlightError::too_many_waiters(max_waiters));
                }
                Boarding::Closed => self.remove(&flight),
            }
        }
    }

    /// Removes this very flight, and never a later one with its key.
    pub(super) fn remove(&self, flight: &Arc<Flight<T>>) {
        let mut shard = self.table.lock(flight.hash);
        if let Ok(entry) = shard.find_entry(flight.hash, |listed| Arc::ptr_eq(listed, flight)) {
            entry.remove();
        }
        if shard.is_empty() && shard.capacity() > IDLE_CAPACITY {
            *shard = HashTable::new();
        }
    }

    pub(crate) fn flight_count(&self) -> usize {
        self.table.each().map(|shard| shard.len()).sum()
    }

    pub(crate) fn waiter_count(&self) -> usize {
        let waiters = |flight: &Arc<Flight<T>>| flight.with(|state| state.waiters());
        self.table.each().map(|shard| shard.iter().map(waiters).sum::<usize>()).sum()
    }
}
