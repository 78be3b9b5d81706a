//! Many buckets in memory, bounded in number.
//!
//! No call does work in proportion to the whole table: a shard is small enough to rebuild in well
//! under a millisecond, and keys that are full again are removed a few slots at a time.

mod rates;
mod shard;

use std::error::Error;
use std::fmt;
use std::time::Duration;

use ahash::RandomState;
use smallvec::SmallVec;

pub(super) use shard::Id;
use shard::Shard;

use super::level::{Grant, Level};
use super::room::Room;
use super::{Check, Quota};
use crate::error::{RateLimitError, RateLimitErrorKind};
use crate::event::RateLimitEvent;
use crate::key::{KeyWriter, ToKey};
use crate::time::{Clock, Instant};
use crate::util::sync::MutexGuard;
use crate::util::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use crate::util::{Hooks, Sharded};

/// At `max_keys` this fills three quarters of a table of 16,384 slots.
const KEYS_PER_SHARD: usize = 12_500;
const SAMPLE: usize = 8;
const TIDY_EVERY_NANOS: u64 = 1_000_000;
const SLOTS_PER_TIDY: usize = 256;
/// How many missed turns one call makes up for.
const MAX_TIDY_TURNS: u64 = 16;

/// What a limiter does with a new key when it holds `max_keys`, and finds none that is full again
/// in a small sample of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum WhenFull {
    /// Forgets the key with the fewest tokens in use among a small sample, and reports
    /// [`Evicted`](RateLimitEvent::Evicted). That key starts again with a full bucket.
    #[default]
    Evict,
    /// Refuses the new key with [`TooManyKeys`](RateLimitErrorKind::TooManyKeys). No limit is ever
    /// exceeded, but a flood of keys shuts newcomers out.
    Refuse,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct TableLimits {
    pub(crate) max_keys: usize,
    pub(crate) when_full: WhenFull,
}

impl Default for TableLimits {
    fn default() -> Self {
        Self { max_keys: 1_000_000, when_full: WhenFull::default() }
    }
}

/// The setters of a [`TableLimits`] field, given its path.
macro_rules! table_setters {
    ($($field:ident).+) => {
        /// The most keys held in memory. Below it every limit is exact. The default is 1,000,000,
        /// which takes about 43 MB when it is reached.
        pub fn max_keys(mut self, max_keys: usize) -> Self {
            self.$($field).+.max_keys = max_keys;
            self
        }

        /// What happens to a new key at [`max_keys`](Self::max_keys). The default is to evict.
        pub fn when_full(mut self, when_full: $crate::rate_limit::WhenFull) -> Self {
            self.$($field).+.when_full = when_full;
            self
        }
    };
}

pub(crate) use table_setters;

/// There is no place for a new key.
#[derive(Debug)]
pub(super) struct NoRoom;

impl fmt::Display for NoRoom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("`max_keys` was reached")
    }
}

impl Error for NoRoom {}

impl From<NoRoom> for RateLimitError {
    fn from(NoRoom: NoRoom) -> Self {
        Self::new(RateLimitErrorKind::TooManyKeys, Duration::from_secs(1))
    }
}

/// Counts evictions, to be reported once no lock is held.
#[derive(Default)]
pub(super) struct Evictions(usize);

impl Evictions {
    #[inline]
    pub(super) fn report(self, hooks: &Hooks) {
        (0..self.0).for_each(|_| hooks.emit(|| RateLimitEvent::Evicted {}));
    }
}

pub(super) struct Table {
    shards: Sharded<Shard>,
    seeds: [RandomState; 2],
    when_full: WhenFull,
    room: Room,
    next_tidy: AtomicU64,
    tidy_shard: AtomicUsize,
}

impl Table {
    pub(super) fn new(limits: TableLimits, clock: &Clock) -> Self {
        let shard_count = limits.max_keys.div_ceil(KEYS_PER_SHARD).clamp(16, 1024);
        let random = || clock.random();
        let seeds = || RandomState::with_seeds(random(), random(), random(), random());
        Self {
            shards: Sharded::new(shard_count, clock, Shard::new),
            seeds: [seeds(), seeds()],
            when_full: limits.when_full,
            room: Room::new(limits.max_keys),
            next_tidy: AtomicU64::new(TIDY_EVERY_NANOS),
            tidy_shard: AtomicUsize::new(0),
        }
    }

    #[inline]
    pub(super) fn id_of(&self, key: &impl ToKey) -> Id {
        Id::new(KeyWriter::hashes_of(key, &self.seeds))
    }

    pub(super) fn len(&self) -> usize {
        self.room.taken()
    }

    pub(super) fn level(&self, id: Id, quota: Quota, now: Instant) -> Level {
        self.lock(id, now).level(id, quota).unwrap_or(Level::full(quota))
    }

    /// Takes `cost` if it fits, and returns the level before that.
    #[inline(always)]
    pub(super) fn take(
        &self,
        id: Id,
        quota: Quota,
        cost: u64,
        now: Instant,
        evictions: &mut Evictions,
    ) -> Result<Level, NoRoom> {
        self.tidy_if_due(now);
        let held = self.lock(id, now).take_unchanged(id, quota, cost, cost);
        let used = match held {
            Some(level) => level.used,
            None => self.take_new_or_changed(id, quota, cost, now, evictions)?.used,
        };
        // Made anew, because a whole `Level` from either arm would be copied through memory.
        Ok(Level { quota, used })
    }

    /// Takes one token from a key that is held and has another to spare, or else does nothing.
    #[inline(always)]
    pub(super) fn take_one_of_several(&self, id: Id, quota: Quota, now: Instant) -> bool {
        self.tidy_if_due(now);
        self.lock(id, now).take_unchanged(id, quota, 1, 2).is_some_and(|level| level.fits(2))
    }

    #[inline(never)]
    fn take_new_or_changed(
        &self,
        id: Id,
        quota: Quota,
        cost: u64,
        now: Instant,
        evictions: &mut Evictions,
    ) -> Result<Level, NoRoom> {
        Ok(self.take_each(&[id], |_| (quota, cost), now, evictions)?[0])
    }

    /// Takes every check's cost or none, and returns the levels before that.
    pub(super) fn take_all(
        &self,
        checks: &[Check],
        id_of: impl Fn(&Check) -> Id,
        now: Instant,
        evictions: &mut Evictions,
    ) -> Result<SmallVec<[Level; 4]>, NoRoom> {
        self.tidy_if_due(now);
        let ids: SmallVec<[Id; 4]> = checks.iter().map(id_of).collect();
        self.take_each(&ids, |at| (checks[at].quota(), checks[at].cost()), now, evictions)
    }

    pub(super) fn give_back(&self, id: Id, grant: Grant, now: Instant) {
        self.lock(id, now).give_back(id, grant);
    }

    /// Removes every key that is full.
    pub(super) fn sweep(&self, now: Instant) {
        for mut shard in self.shards.each() {
            shard.advance_to(now);
            shard.sweep(&self.room);
        }
    }

    fn take_each(
        &self,
        ids: &[Id],
        need: impl Fn(usize) -> (Quota, u64),
        now: Instant,
        evictions: &mut Evictions,
    ) -> Result<SmallVec<[Level; 4]>, NoRoom> {
        let index_of = |id: &Id| self.shards.index_of(id.hash());
        let mut order: SmallVec<[usize; 4]> = ids.iter().map(index_of).collect();
        order.sort_unstable();
        order.dedup();
        let place_of = |id: &Id| order.partition_point(|&index| index < index_of(id));
        loop {
            let mut shards: SmallVec<[_; 4]> =
                order.iter().map(|&index| self.lock_index(index, now)).collect();
            let (mut levels, mut new_keys, mut all_fit) = (SmallVec::new(), 0, true);
            for (at, id) in ids.iter().enumerate() {
                let (quota, cost) = need(at);
                let held = shards[place_of(id)].take(*id, quota, 0);
                let level = held.unwrap_or(Level::full(quota));
                new_keys += usize::from(held.is_none() && cost > 0);
                all_fit &= level.fits(cost);
                levels.push(level);
            }
            if !all_fit {
                return Ok(levels);
            }
            if self.room.try_take(new_keys) {
                // Held keys go first: an insertion may remove one that is full.
                let mut absent = SmallVec::<[usize; 4]>::new();
                for (at, id) in ids.iter().enumerate() {
                    let (quota, cost) = need(at);
                    if cost > 0 && shards[place_of(id)].take(*id, quota, cost).is_none() {
                        absent.push(at);
                    }
                }
                for at in absent {
                    let (quota, cost) = need(at);
                    shards[place_of(&ids[at])].insert(ids[at], quota, cost, &self.room);
                }
                return Ok(levels);
            }
            drop(shards);
            if !self.free_a_place(ids, now, evictions) && !self.room.has_space_for(new_keys) {
                return Err(NoRoom);
            }
        }
    }

    /// Removes the fullest key of a sample, other than `ids`. Returns whether to try again.
    fn free_a_place(&self, ids: &[Id], now: Instant, evictions: &mut Evictions) -> bool {
        let (first, count) = (self.shards.index_of(ids[0].hash()), self.shards.shard_count());
        let mut sample = SmallVec::<[(Id, f64); SAMPLE]>::new();
        for index in (first..count).chain(0..first) {
            let wanted = SAMPLE - sample.len();
            if wanted == 0 {
                break;
            }
            let mut shard = self.lock_index(index, now);
            sample.extend(shard.sample().filter(|(id, _)| !ids.contains(id)).take(wanted));
        }
        match sample.into_iter().min_by(|(_, a), (_, b)| a.total_cmp(b)) {
            Some((id, used)) if used == 0.0 || self.when_full == WhenFull::Evict => {
                let evicted = self.lock(id, now).remove(id, used > 0.0, &self.room);
                evictions.0 += usize::from(evicted);
                true
            }
            _ => false,
        }
    }

    #[inline]
    fn tidy_if_due(&self, now: Instant) {
        let due = self.next_tidy.load(Relaxed);
        if now.as_nanos() >= due {
            self.tidy(due, now);
        }
    }

    #[cold]
    fn tidy(&self, due: u64, now: Instant) {
        let next = now.as_nanos().saturating_add(TIDY_EVERY_NANOS);
        if self.next_tidy.compare_exchange(due, next, Relaxed, Relaxed).is_err() {
            return;
        }
        let turns = ((next - due) / TIDY_EVERY_NANOS).min(MAX_TIDY_TURNS);
        let mut budget = SLOTS_PER_TIDY * turns as usize;
        let (mut index, count) = (self.tidy_shard.load(Relaxed), self.shards.shard_count());
        for _ in 0..count {
            if !self.lock_index(index, now).tidy(&mut budget, &self.room) {
                break;
            }
            index = (index + 1) % count;
        }
        self.tidy_shard.store(index, Relaxed);
    }

    #[inline]
    fn lock(&self, id: Id, now: Instant) -> MutexGuard<'_, Shard> {
        self.lock_index(self.shards.index_of(id.hash()), now)
    }

    #[inline]
    fn lock_index(&self, index: usize, now: Instant) -> MutexGuard<'_, Shard> {
        let mut shard = self.shards.lock_index(index);
        shard.advance_to(now);
        shard
    }
}
