//! One bucket in one atomic integer.

#[cfg(not(test))]
use portable_atomic::AtomicU128;

#[cfg(test)]
use super::models::AtomicU128;
use crate::error::RateLimitError;
use crate::rate_limit::Quota;
use crate::rate_limit::level::{Grant, Level};
use crate::rate_limit::queue::Tokens;
use crate::rate_limit::quota::Rate;
use crate::time::{Instant, saturating_nanos};
use crate::util::stand_back;
use crate::util::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// On a cache line of its own, so that writing it does not evict the settings beside it.
#[derive(Debug)]
#[repr(align(64))]
pub(super) struct State {
    full_at: FullAt,
    paused_until: AtomicU64,
}

#[derive(Debug)]
enum FullAt {
    /// For the usual quota, whose tokens come a whole number of nanoseconds apart. Counting in
    /// those is just as exact, and a 64-bit atomic is faster.
    Nanos {
        nanos: AtomicU64,
        interval: u64,
    },
    Units(AtomicU128),
}

impl State {
    pub(super) fn new(quota: Quota) -> Self {
        let interval = quota.rate.period_nanos / quota.tokens();
        // Half the range is left for the clock: 292 years.
        let fits = interval.checked_mul(quota.burst()).is_some_and(|span| span <= u64::MAX / 2);
        let full_at = match fits && quota.rate.period_nanos.is_multiple_of(quota.tokens()) {
            true => FullAt::Nanos { nanos: AtomicU64::new(0), interval },
            false => FullAt::Units(AtomicU128::default()),
        };
        Self { full_at, paused_until: AtomicU64::new(0) }
    }

    pub(super) fn level_at(&self, quota: Quota, now: Instant) -> Level {
        Level::at(now, self.load(quota.rate), quota)
    }

    /// Takes `cost` and returns when it did, or returns the level at which it does not fit.
    #[inline(always)]
    pub(super) fn try_take(
        &self,
        quota: &Quota,
        cost: u64,
        clock: impl Fn() -> Instant,
    ) -> Result<Instant, Level> {
        if let FullAt::Nanos { nanos, interval } = &self.full_at
            && let Some(spare) = quota.burst().checked_sub(cost)
        {
            let (now, mut seen, mut stood_back) = (clock(), nanos.load(Relaxed), false);
            loop {
                let start = seen.max(now.as_nanos());
                if start - now.as_nanos() > spare * interval {
                    // Not yet a refusal: another thread may have read a later time than ours.
                    break;
                }
                let next = start.saturating_add(cost * interval);
                match nanos.compare_exchange(seen, next, Relaxed, Relaxed) {
                    Ok(_) => return Ok(now),
                    Err(current) => seen = current,
                }
                // The try after standing back is stale, but it fetches the cache line. Following
                // it with another at once gives the loser its turn.
                stood_back = !stood_back;
                if stood_back {
                    stand_back();
                }
            }
        }
        self.take_in_units(*quota, cost, clock)
    }

    #[inline(never)]
    fn take_in_units(
        &self,
        quota: Quota,
        cost: u64,
        clock: impl Fn() -> Instant,
    ) -> Result<Instant, Level> {
        loop {
            // In this order, the time is no earlier than that of any change that we see.
            let (seen, now) = (self.load(quota.rate), clock());
            let level = Level::at(now, seen, quota);
            if !level.fits(cost) {
                return Err(level);
            }
            if self.replace(quota.rate, seen, level.less(cost).full_at(now)) {
                return Ok(now);
            }
            stand_back();
        }
    }

    /// Leaves no token before `until`, and exactly one then. Returns whether that is a longer pause.
    pub(super) fn pause(&self, quota: Quota, until: Instant) -> bool {
        let is_longer = self.paused_until.fetch_max(until.as_nanos(), Relaxed) < until.as_nanos();
        let one_left = Level::full(quota).less(quota.burst() - 1).full_at(until);
        self.update(quota.rate, |full_at| full_at.max(one_left));
        is_longer
    }

    /// Whether a pause has come since `grant`, which is then void.
    pub(super) fn has_voided(&self, grant: Grant) -> bool {
        grant.at.as_nanos() < self.paused_until.load(Relaxed)
    }

    fn update(&self, rate: Rate, change: impl Fn(u128) -> u128) {
        loop {
            let seen = self.load(rate);
            if self.replace(rate, seen, change(seen)) {
                return;
            }
        }
    }

    #[inline]
    fn load(&self, rate: Rate) -> u128 {
        match &self.full_at {
            FullAt::Nanos { nanos, .. } => rate.units_at(Instant::from_nanos(nanos.load(Relaxed))),
            FullAt::Units(units) => units.load(Relaxed),
        }
    }

    #[inline]
    fn replace(&self, rate: Rate, seen: u128, next: u128) -> bool {
        match &self.full_at {
            FullAt::Nanos { nanos, .. } => {
                let [seen, next] = [seen, next].map(|at| saturating_nanos(rate.time_to_refill(at)));
                nanos.compare_exchange(seen, next, Relaxed, Relaxed).is_ok()
            }
            FullAt::Units(units) => units.compare_exchange(seen, next, Relaxed, Relaxed).is_ok(),
        }
    }
}

impl Tokens for &State {
    fn take(&mut self, quota: Quota, cost: u64, now: Instant) -> Result<(), RateLimitError> {
        self.try_take(&quota, cost, || now).map(drop).map_err(|level| level.refusal(cost))
    }

    fn level(&mut self, quota: Quota, now: Instant) -> Level {
        self.level_at(quota, now)
    }

    fn give_back(&mut self, grant: Grant, now: Instant) {
        if !self.has_voided(grant) {
            self.update(grant.rate, |full_at| full_at.saturating_sub(grant.refund(now)));
        }
    }
}
