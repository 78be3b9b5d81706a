use std::hint::black_box;
use std::time::Duration;

use hashbrown::HashTable;

use super::rates::{RateNumber, Rates};
use crate::rate_limit::Quota;
use crate::rate_limit::level::{Grant, Level};
use crate::rate_limit::room::Room;
use crate::time::Instant;

/// A key that is used steadily and lightly is always full; it should not come and go each time.
const KEPT_WHILE_FULL: Duration = Duration::from_secs(1);
/// A table this small is not worth shrinking.
const SMALL: usize = 32;

/// A key as a table knows it: 96 bits of a hash whose seeds are secret.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(Rust, packed(4))]
pub(in crate::rate_limit) struct Id(u64, u32);

impl Id {
    #[inline]
    pub(super) fn new([first, second]: [u64; 2]) -> Self {
        Self(first, second as u32)
    }

    /// The same key under another rule of a layer, where it has another bucket.
    #[inline]
    pub(in crate::rate_limit) fn under_rule(self, rule: usize) -> Self {
        Self(self.0 ^ (rule as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15), self.1)
    }

    #[inline]
    pub(in crate::rate_limit) fn hash(self) -> u64 {
        self.0
    }
}

/// Half a cache line, and never across two: fetching it is most of the cost of a call.
#[repr(align(32))]
struct Entry {
    id: Id,
    rate: RateNumber,
    full_at: u128,
}

impl Entry {
    fn used(&self, rates: &Rates, now: Instant) -> u128 {
        self.full_at.saturating_sub(rates[self.rate].units_at(now))
    }

    fn level(&self, rates: &Rates, quota: Quota, now: Instant) -> Level {
        Level::carried_over(now, self.full_at, rates[self.rate], quota)
    }
}

/// The buckets under one lock.
#[repr(C)] // What the usual call reads comes first, on the cache line of the lock.
pub(super) struct Shard {
    entries: HashTable<Entry>,
    /// The latest instant seen. A caller's own may be older than a change that it finds here.
    now: Instant,
    rates: Rates,
    /// The slot at which the next sweep or sample starts.
    cursor: usize,
}

impl Shard {
    pub(super) fn new() -> Self {
        let now = Instant::from_nanos(0);
        Self { entries: HashTable::new(), rates: Rates::default(), now, cursor: 0 }
    }

    #[inline]
    pub(super) fn advance_to(&mut self, now: Instant) {
        self.now = self.now.max(now);
    }

    pub(super) fn level(&self, id: Id, quota: Quota) -> Option<Level> {
        let entry = self.entries.find(id.hash(), |entry| entry.id == id)?;
        Some(entry.level(&self.rates, quota, self.now))
    }

    /// For the usual call, in which the key is held and `quota` changes nothing in it: takes `cost`
    /// if the bucket holds `needed`, which is at least that, and returns the level before.
    #[inline(always)]
    pub(super) fn take_unchanged(
        &mut self,
        id: Id,
        quota: Quota,
        cost: u64,
        needed: u64,
    ) -> Option<Level> {
        // An entry is at or near the slot that its hash names. Reading that slot now fetches the
        // entry from memory along with the table's control bytes, not after them.
        let home = id.hash() as usize & (self.entries.num_buckets() - 1);
        black_box(self.entries.get_bucket(home).map_or(0, |entry| entry.id.hash()));

        let entry = self.entries.find_mut(id.hash(), |entry| entry.id == id)?;
        if self.rates[entry.rate] != quota.rate {
            return None;
        }
        let level = Level::at(self.now, entry.full_at, quota);
        if level.fits(needed) {
            entry.full_at = level.less(cost).full_at(self.now);
        } else if !level.fits(0) {
            return None; // The burst has shrunk below the tokens in use.
        }
        Some(level)
    }

    /// If the key is held: moves it to `quota`, takes `cost` if it fits, and returns the level
    /// before that.
    pub(super) fn take(&mut self, id: Id, quota: Quota, cost: u64) -> Option<Level> {
        let entry = self.entries.find_mut(id.hash(), |entry| entry.id == id)?;
        let level = entry.level(&self.rates, quota, self.now);
        entry.full_at = if level.fits(cost) { level.less(cost) } else { level }.full_at(self.now);
        if self.rates[entry.rate] != quota.rate {
            entry.rate = self.rates.number_of(quota.rate);
            self.drop_unused_rates();
        }
        Some(level)
    }

    /// Adds a key, for which a place in `room` was taken, with `cost` in use.
    pub(super) fn insert(&mut self, id: Id, quota: Quota, cost: u64, room: &Room) {
        if self.entries.len() == self.entries.capacity() {
            // Left to itself, the table would double just to be rid of the marks of removed keys.
            self.remove_full(self.idle_since(), room);
            self.rebuild();
        }
        let full_at = Level::full(quota).less(cost).full_at(self.now);
        let entry = Entry { id, full_at, rate: self.rates.number_of(quota.rate) };
        self.entries.insert_unique(id.hash(), entry, |entry| entry.id.hash());
        self.drop_unused_rates();
    }

    pub(super) fn give_back(&mut self, id: Id, grant: Grant) {
        if let Some(entry) = self.entries.find_mut(id.hash(), |entry| entry.id == id)
            && self.rates[entry.rate] == grant.rate
        {
            entry.full_at = entry.full_at.saturating_sub(grant.refund(self.now));
        }
    }

    /// Removes a key if it is full or `by_force`. Returns whether that forgot tokens in use.
    pub(super) fn remove(&mut self, id: Id, by_force: bool, room: &Room) -> bool {
        let Ok(entry) = self.entries.find_entry(id.hash(), |entry| entry.id == id) else {
            return false;
        };
        let in_use = entry.get().used(&self.rates, self.now) > 0;
        if by_force || !in_use {
            entry.remove();
            room.free(1);
        }
        by_force && in_use
    }

    /// The next keys from the cursor on, each with its tokens in use.
    pub(super) fn sample(&mut self) -> impl Iterator<Item = (Id, f64)> {
        let slots = self.entries.num_buckets();
        (0..slots).filter_map(move |_| {
            self.cursor = (self.cursor + 1) & (slots - 1);
            let entry = self.entries.get_bucket(self.cursor)?;
            let token = self.rates[entry.rate].period_nanos;
            Some((entry.id, entry.used(&self.rates, self.now) as f64 / token as f64))
        })
    }

    /// Removes idle keys from the next slots, and takes their number from `budget`. Returns whether
    /// it reached the last slot.
    pub(super) fn tidy(&mut self, budget: &mut usize, room: &Room) -> bool {
        let (slots, idle_since) = (self.entries.num_buckets(), self.idle_since());
        let (end, before) = (slots.min(self.cursor + *budget), self.entries.len());
        for slot in self.cursor..end {
            if let Ok(entry) = self.entries.get_bucket_entry(slot)
                && entry.get().used(&self.rates, idle_since) == 0
            {
                entry.remove();
            }
        }
        room.free(before - self.entries.len());
        *budget -= end - self.cursor;
        self.cursor = end % slots;
        if end == slots {
            self.shrink();
        }
        end == slots
    }

    pub(super) fn sweep(&mut self, room: &Room) {
        self.remove_full(self.now, room);
        self.shrink();
    }

    fn idle_since(&self) -> Instant {
        Instant::from_nanos(self.now.as_nanos().saturating_sub(KEPT_WHILE_FULL.as_nanos() as u64))
    }

    fn remove_full(&mut self, at: Instant, room: &Room) {
        let before = self.entries.len();
        self.entries.retain(|entry| entry.used(&self.rates, at) > 0);
        room.free(before - self.entries.len());
    }

    fn shrink(&mut self) {
        if self.entries.num_buckets() > SMALL.max(self.entries.len() * 8) {
            self.rebuild();
        }
        self.drop_unused_rates();
    }

    fn drop_unused_rates(&mut self) {
        if self.rates.has_outgrown(self.entries.len()) {
            let old = std::mem::take(&mut self.rates);
            self.entries
                .iter_mut()
                .for_each(|entry| entry.rate = self.rates.number_of(old[entry.rate]));
        }
    }

    fn rebuild(&mut self) {
        let len = self.entries.len();
        let roomier = HashTable::with_capacity(len + len / 16 + 1);
        for entry in std::mem::replace(&mut self.entries, roomier) {
            self.entries.insert_unique(entry.id.hash(), entry, |entry| entry.id.hash());
        }
        self.cursor = 0;
    }
}
