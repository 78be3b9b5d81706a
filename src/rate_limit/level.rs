//! The arithmetic of a token bucket, in whole numbers and with no rounding.
//!
//! Amounts are counted in *units*: a token is `period_nanos` units, and each nanosecond refills
//! `tokens` units. A bucket's whole state is `full_at`, the count of units since the clock's start
//! at which it is full again.

use std::time::Duration;

use super::quota::Rate;
use super::{Outcome, Quota};
use crate::error::{RateLimitError, RateLimitErrorKind};
use crate::time::Instant;

impl Rate {
    #[inline]
    pub(super) fn units_at(self, now: Instant) -> u128 {
        u128::from(now.as_nanos()) * u128::from(self.tokens)
    }

    #[inline]
    pub(super) fn units_in(self, tokens: u64) -> u128 {
        u128::from(tokens) * u128::from(self.period_nanos)
    }

    /// Rounded up to a nanosecond.
    #[inline]
    pub(super) fn time_to_refill(self, units: u128) -> Duration {
        Duration::from_nanos(units.div_ceil(self.tokens.into()).try_into().unwrap_or(u64::MAX))
    }
}

/// How much of a bucket is in use at one instant.
#[derive(Clone, Copy, Debug)]
pub(super) struct Level {
    pub(super) quota: Quota,
    /// In units.
    pub(super) used: u128,
}

impl Level {
    #[inline]
    pub(super) fn full(quota: Quota) -> Self {
        Self { quota, used: 0 }
    }

    #[inline]
    pub(super) fn at(now: Instant, full_at: u128, quota: Quota) -> Self {
        Self { quota, used: full_at.saturating_sub(quota.rate.units_at(now)) }
    }

    /// The level under `quota` of a bucket that was last used at `rate`: the tokens in use carry
    /// over, capped at the burst.
    #[inline]
    pub(super) fn carried_over(now: Instant, full_at: u128, rate: Rate, quota: Quota) -> Self {
        let mut used = full_at.saturating_sub(rate.units_at(now));
        if rate.period_nanos != quota.rate.period_nanos {
            used = convert(used, rate.period_nanos.into(), quota.rate.period_nanos.into());
        }
        Self { quota, used: used.min(quota.rate.units_in(quota.burst())) }
    }

    /// The level at which `cost`, which is within the burst, fits after exactly `wait`.
    pub(super) fn fitting_after(wait: Duration, cost: u64, quota: Quota) -> Self {
        let missing = wait.as_nanos().saturating_mul(quota.tokens().into());
        Self { quota, used: quota.rate.units_in(quota.burst() - cost).saturating_add(missing) }
    }

    #[inline]
    pub(super) fn full_at(self, now: Instant) -> u128 {
        self.quota.rate.units_at(now).saturating_add(self.used)
    }

    #[inline]
    pub(super) fn fits(self, cost: u64) -> bool {
        let spare = self.quota.burst().checked_sub(cost);
        spare.is_some_and(|spare| self.used <= self.quota.rate.units_in(spare))
    }

    /// The level after `cost`, which fits, is taken.
    #[inline]
    pub(super) fn less(self, cost: u64) -> Self {
        Self { used: self.used + self.quota.rate.units_in(cost), ..self }
    }

    /// The time until `tokens` can have been taken, if each is taken as it falls due.
    #[inline]
    pub(super) fn time_until(self, tokens: u128) -> Duration {
        let (rate, burst) = (self.quota.rate, u128::from(self.quota.burst()));
        let gap = tokens.abs_diff(burst).saturating_mul(rate.period_nanos.into());
        let missing = match tokens <= burst {
            true => self.used.saturating_sub(gap),
            false => self.used.saturating_add(gap),
        };
        rate.time_to_refill(missing)
    }

    /// Why `cost`, which does not fit, is refused.
    #[inline]
    pub(super) fn refusal(self, cost: u64) -> RateLimitError {
        if cost > self.quota.burst() {
            RateLimitError::new(RateLimitErrorKind::NeverFits, Duration::ZERO)
        } else {
            RateLimitError::new(RateLimitErrorKind::Exhausted, self.time_until(cost.into()))
        }
    }

    #[inline]
    pub(super) fn verdict(self, cost: u64) -> Result<(), RateLimitError> {
        if self.fits(cost) { Ok(()) } else { Err(self.refusal(cost)) }
    }

    pub(super) fn remaining(self) -> u64 {
        let in_use = self.used.div_ceil(self.quota.rate.period_nanos.into());
        u128::from(self.quota.burst()).saturating_sub(in_use) as u64
    }

    /// What a check for `cost` reports, if it found this level and its call was `admitted`.
    pub(super) fn outcome(self, cost: u64, admitted: bool) -> Outcome {
        let after = if admitted { self.less(cost) } else { self };
        let remaining = after.remaining();
        let more_in = match after.used {
            0 => Duration::ZERO,
            _ => after.time_until(u128::from(remaining) + 1),
        };
        match self.verdict(cost).map_err(|refusal| refusal.retry_after()) {
            Ok(()) => Outcome::fits(remaining, more_in),
            Err(Some(wait)) => Outcome::exhausted(remaining, more_in, wait),
            Err(None) => Outcome::never_fits(remaining, more_in),
        }
    }
}

/// `units × to / from`, rounded up, without overflow in between.
#[cold]
fn convert(units: u128, from: u128, to: u128) -> u128 {
    (units / from).saturating_mul(to).saturating_add((units % from * to).div_ceil(from))
}

/// Tokens that were taken from a bucket and may yet go unused.
#[derive(Clone, Copy, Debug)]
pub(super) struct Grant {
    pub(super) at: Instant,
    pub(super) cost: u64,
    pub(super) rate: Rate,
}

impl Grant {
    /// Old grants that were all used at once would be a burst that the quota does not allow.
    const LIFETIME: Duration = Duration::from_secs(1);

    pub(super) fn has_lapsed(self, now: Instant) -> bool {
        now - self.at > Self::LIFETIME
    }

    /// The units that can go back. What has refilled since may already be another caller's.
    pub(super) fn refund(self, now: Instant) -> u128 {
        let refilled = self.rate.units_at(now).saturating_sub(self.rate.units_at(self.at));
        self.rate.units_in(self.cost).saturating_sub(refilled)
    }
}
