#[cfg(feature = "serde")]
mod serde;
mod text;

use std::time::Duration;

use crate::error::ConfigError;
use crate::time::saturating_nanos;

const SECOND: u64 = 1_000_000_000;
/// Keeps `burst × period` and `now × tokens` together within 128 bits.
const MAX_PERIOD: Duration = Duration::from_secs(36_525 * 86_400);

/// A rate and a burst: how fast a bucket refills, and how much it holds.
///
/// The burst is one period's tokens unless you set it. So `per_second(100)` admits 100 at once,
/// and then one every 10 ms.
///
/// ```
/// use std::time::Duration;
/// use tower_steady::rate_limit::Quota;
///
/// assert_eq!("100 per minute".parse(), Ok(Quota::per_minute(100)));
/// assert_eq!("5/15m".parse(), Quota::new(5, Duration::from_secs(15 * 60)));
/// assert_eq!("100/s, burst 20".parse(), Ok(Quota::per_second(100).with_burst(20)));
/// ```
///
/// With the feature `serde` it is written as that text, and read from the text or from a table
/// such as `{ rate = "100/s", burst = 20 }`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Quota {
    pub(super) rate: Rate,
    burst: u64,
}

/// Neither part is zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Rate {
    pub(super) tokens: u64,
    pub(super) period_nanos: u64,
}

macro_rules! per_unit {
    ($($name:ident, $unit:literal, $seconds:literal;)+) => {$(
        #[doc = concat!("`tokens` ", $unit, ", with a burst of as many.")]
        ///
        /// # Panics
        ///
        /// If `tokens` is zero. For a number that is not in your code, use [`new`](Self::new).
        #[must_use]
        #[track_caller]
        pub const fn $name(tokens: u64) -> Self {
            assert!(tokens > 0, "a quota needs at least 1 token");
            Self { rate: Rate { tokens, period_nanos: $seconds * SECOND }, burst: tokens }
        }
    )+};
}

impl Quota {
    per_unit! {
        per_second, "a second", 1;
        per_minute, "a minute", 60;
        per_hour, "an hour", 3600;
        per_day, "a day", 86_400;
    }

    /// `tokens` in each `period`, with a burst of as many.
    ///
    /// # Errors
    ///
    /// If either is zero, or the period is over 100 years.
    pub fn new(tokens: u64, period: Duration) -> Result<Self, ConfigError> {
        let problem = if tokens == 0 {
            "it needs at least 1 token"
        } else if period.is_zero() {
            "the period must be longer than zero"
        } else if period > MAX_PERIOD {
            "the period must be at most 100 years"
        } else {
            let rate = Rate { tokens, period_nanos: saturating_nanos(period) };
            return Ok(Self { rate, burst: tokens });
        };
        Err(ConfigError::new("quota", problem))
    }

    /// The same rate, with a bucket that holds `burst` tokens.
    ///
    /// # Panics
    ///
    /// If `burst` is zero. For a number that is not in your code, use
    /// [`try_with_burst`](Self::try_with_burst).
    #[must_use]
    #[track_caller]
    pub const fn with_burst(self, burst: u64) -> Self {
        assert!(burst > 0, "a quota needs a burst of at least 1");
        Self { burst, ..self }
    }

    /// The same rate, with a bucket that holds `burst` tokens.
    ///
    /// # Errors
    ///
    /// If `burst` is zero.
    pub fn try_with_burst(self, burst: u64) -> Result<Self, ConfigError> {
        match burst {
            0 => Err(ConfigError::new("burst", "it must be at least 1")),
            _ => Ok(self.with_burst(burst)),
        }
    }

    /// How many tokens come in each [`period`](Self::period).
    #[must_use]
    pub const fn tokens(&self) -> u64 {
        self.rate.tokens
    }

    /// The time in which [`tokens`](Self::tokens) come, evenly spread.
    #[must_use]
    pub const fn period(&self) -> Duration {
        Duration::from_nanos(self.rate.period_nanos)
    }

    /// The most tokens that the bucket holds, and so the highest cost that can fit.
    #[inline]
    #[must_use]
    pub const fn burst(&self) -> u64 {
        self.burst
    }

    /// A part of this quota, for `share` in `(0, 1]`. The burst stays at least 1.
    pub(super) fn scaled(self, share: f64) -> Self {
        let period_nanos = (self.rate.period_nanos as f64 / share).round() as u64;
        // Rounded down, so that the shares add up to no more than the whole. The nudge is for a
        // product such as 100 × 0.29, which comes out just under 29.
        let burst = (self.burst as f64 * share * (1.0 + 4.0 * f64::EPSILON)) as u64;
        let burst = burst.clamp(1, self.burst);
        Self { rate: Rate { period_nanos, ..self.rate }, burst }
    }
}
