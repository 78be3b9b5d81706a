//! What the store refused lately, so that a flooding caller does not load it.

use std::time::Duration;

use hashbrown::HashTable;

use crate::rate_limit::level::Level;
use crate::rate_limit::table::Id;
use crate::rate_limit::{Check, Quota};
use crate::time::{Clock, Instant};
use crate::util::Sharded;

const SHARDS: usize = 16;
/// A key can use only the one slot that its hash names. Losing it costs one call to the store.
const SLOTS_PER_SHARD: u64 = 1024;

pub(super) struct Refusals(Sharded<HashTable<Refusal>>);

struct Refusal {
    id: Id,
    quota: Quota,
    cost: u64,
    until: Instant,
}

fn slot_of(id: Id) -> u64 {
    // Spread again, because the table reads a hash's highest bits as well as its lowest.
    (id.hash() % SLOTS_PER_SHARD).wrapping_mul(0x9E37_79B9_7F4A_7C15)
}

impl Refusals {
    pub(super) fn new(clock: &Clock) -> Self {
        Self(Sharded::new(SHARDS, clock, HashTable::new))
    }

    pub(super) fn remember(&self, check: &Check, wait: Duration, now: Instant) {
        let id = check.id;
        let refusal = Refusal { id, quota: check.quota(), cost: check.cost(), until: now + wait };
        let slot = slot_of(id);
        let mut shard = self.0.lock(id.hash());
        shard.entry(slot, |old| slot_of(old.id) == slot, |old| slot_of(old.id)).insert(refusal);
    }

    /// The level of a bucket that is sure to refuse `check`. Other replicas can only lower it.
    pub(super) fn recall(&self, check: &Check, now: Instant) -> Option<Level> {
        let id = check.id;
        let mut shard = self.0.lock(id.hash());
        let entry = shard.find_entry(slot_of(id), |refusal| refusal.id == id).ok()?;
        let Refusal { quota, cost, until, .. } = *entry.get();
        if now >= until || quota != check.quota() {
            entry.remove();
            return None;
        }
        (check.cost() >= cost).then(|| Level::fitting_after(until - now, cost, quota))
    }

    pub(super) fn len(&self) -> usize {
        self.0.each().map(|shard| shard.len()).sum()
    }

    pub(super) fn sweep(&self, now: Instant) {
        self.0.each().for_each(|mut shard| shard.retain(|refusal| now < refusal.until));
    }
}
