//! One bucket in one atomic integer.

#[cfg(not(test))]
use portable_atomic::AtomicU128;

#[cfg(test)]
use super::models::AtomicU128;
use crate::error::RateLimitError;
use crate::rate_limit::Quota;
use crate::rate_limit::level::{Grant, Level};
use crate::rate_limit::queue::Tokens;
use crate::time::Instant;
use crate::util::sync::atomic::{AtomicU64, Ordering::Relaxed};
use crate::util::sync::spin_loop;

/// After a lost race, standing back lets the winner keep the cache line for a few more calls.
const SPINS_AFTER_LOSS: u32 = if cfg!(test) { 0 } else { 16 };

/// On a cache line of its own, so that writing it does not evict the settings beside it.
#[derive(Debug, Default)]
#[repr(align(64))]
pub(super) struct State {
    full_at: AtomicU128,
    paused_until: AtomicU64,
}

impl State {
    pub(super) fn level_at(&self, quota: Quota, now: Instant) -> Level {
        Level::at(now, self.full_at.load(Relaxed), quota)
    }

    /// Takes `cost` and returns when it did, or returns the level at which it does not fit.
    #[inline]
    pub(super) fn try_take(
        &self,
        quota: Quota,
        cost: u64,
        clock: impl Fn() -> Instant,
    ) -> Result<Instant, Level> {
        let mut now = clock();
        loop {
            let seen = self.full_at.load(Relaxed);
            let mut level = Level::at(now, seen, quota);
            if !level.fits(cost) {
                // Another thread may have taken tokens at a later instant than the one we read.
                now = clock();
                level = Level::at(now, seen, quota);
                if !level.fits(cost) {
                    return Err(level);
                }
            }
            let next = level.less(cost).full_at(now);
            if self.full_at.compare_exchange(seen, next, Relaxed, Relaxed).is_ok() {
                return Ok(now);
            }
            (0..SPINS_AFTER_LOSS).for_each(|_| spin_loop());
        }
    }

    /// Leaves no token before `until`, and exactly one then. Returns whether that is a longer pause.
    pub(super) fn pause(&self, quota: Quota, until: Instant) -> bool {
        let is_longer = self.paused_until.fetch_max(until.as_nanos(), Relaxed) < until.as_nanos();
        let one_left = Level::full(quota).less(quota.burst() - 1).full_at(until);
        self.update(|full_at| full_at.max(one_left));
        is_longer
    }

    /// Whether a pause has come since `grant`, which is then void.
    pub(super) fn has_voided(&self, grant: Grant) -> bool {
        grant.at.as_nanos() < self.paused_until.load(Relaxed)
    }

    fn update(&self, change: impl Fn(u128) -> u128) {
        let mut seen = self.full_at.load(Relaxed);
        while let Err(newer) = self.full_at.compare_exchange(seen, change(seen), Relaxed, Relaxed) {
            seen = newer;
        }
    }
}

impl Tokens for &State {
    fn take(&mut self, quota: Quota, cost: u64, now: Instant) -> Result<(), RateLimitError> {
        self.try_take(quota, cost, || now).map(drop).map_err(|level| level.refusal(cost))
    }

    fn level(&mut self, quota: Quota, now: Instant) -> Level {
        self.level_at(quota, now)
    }

    fn give_back(&mut self, grant: Grant, now: Instant) {
        if !self.has_voided(grant) {
            self.update(|full_at| full_at.saturating_sub(grant.refund(now)));
        }
    }
}
