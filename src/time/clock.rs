use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{Rng, SeedableRng};

use super::shared_timer::SharedTimer;
use super::source::{Counter, system_timer, system_wall_time};
use super::{Instant, Sleep, TimeSource, Timer, saturating_nanos};

/// A handle to a source of time and sleeps. Clones are cheap and read the same time.
#[derive(Clone)]
pub struct Clock(Source);

#[derive(Clone)]
enum Source {
    System(&'static Counter),
    Custom(Arc<Custom>),
}

struct Custom {
    time: Box<dyn TimeSource>,
    /// Set only by the mini executor, so that one seed replays a whole run.
    seeded: Option<Mutex<Xoshiro256PlusPlus>>,
}

impl Clock {
    /// Real time, under any executor. This is the default of every layer.
    ///
    /// It reads the processor's counter through `quanta`, which the first call in a process
    /// calibrates (200 ms at most), and sleeps on the one helper thread of `futures-timer`.
    #[must_use]
    pub fn system() -> Self {
        Self(Source::System(Counter::shared()))
    }

    /// Tokio's time, which follows `tokio::time::pause` and `advance`.
    ///
    /// Each call starts a new clock, so clone one where instants are compared. As with
    /// `tokio::time::sleep`, its sleeps must be polled inside a runtime that has timers enabled.
    #[cfg(feature = "tokio")]
    #[must_use]
    pub fn tokio() -> Self {
        Self::custom(super::source::TokioTime::starting_now())
    }

    /// Time from a source of your own.
    pub fn custom(source: impl TimeSource) -> Self {
        Self(Source::Custom(Arc::new(Custom { time: Box::new(source), seeded: None })))
    }

    pub(crate) fn seeded(source: impl TimeSource, seed: u64) -> Self {
        let seeded = Some(Mutex::new(Xoshiro256PlusPlus::seed_from_u64(seed)));
        Self(Source::Custom(Arc::new(Custom { time: Box::new(source), seeded })))
    }

    /// The current instant.
    #[inline]
    #[must_use]
    pub fn now(&self) -> Instant {
        Instant::from_nanos(match &self.0 {
            Source::System(counter) => counter.nanos(),
            Source::Custom(custom) => saturating_nanos(custom.time.elapsed()),
        })
    }

    /// The calendar time. Unlike [`now`](Self::now) it can jump.
    #[must_use]
    pub fn wall_time(&self) -> SystemTime {
        match &self.0 {
            Source::System(_) => system_wall_time(),
            Source::Custom(custom) => custom.time.wall_time(),
        }
    }

    /// A future that completes `duration` from now.
    pub fn sleep(&self, duration: Duration) -> Sleep {
        self.sleep_until(self.now() + duration)
    }

    /// A future that completes at `deadline`.
    pub fn sleep_until(&self, deadline: Instant) -> Sleep {
        Sleep::new(self.clone(), deadline)
    }

    pub(super) fn timer(&self, duration: Duration) -> Timer {
        match &self.0 {
            Source::System(_) => system_timer(duration),
            Source::Custom(custom) => custom.time.timer(duration),
        }
    }

    /// Only the system clock has these: other runtimes' timers are cheap to set.
    pub(super) fn shared_timer(&self, duration: Duration, now: Instant) -> Option<SharedTimer> {
        match &self.0 {
            Source::System(_) => SharedTimer::within(duration, now),
            Source::Custom(_) => None,
        }
    }

    /// Unpredictable bits, except under the mini executor, whose seed decides them.
    #[expect(clippy::disallowed_methods, reason = "the one place that draws real randomness")]
    pub(crate) fn random(&self) -> u64 {
        match &self.0 {
            Source::Custom(custom) if let Some(rng) = &custom.seeded => rng.lock().next_u64(),
            _ => rand::random(),
        }
    }

    pub(crate) fn random_u128(&self) -> u128 {
        u128::from(self.random()) << 64 | u128::from(self.random())
    }
}

impl Default for Clock {
    fn default() -> Self {
        Self::system()
    }
}

impl fmt::Debug for Clock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.0 {
            Source::System(_) => "Clock::System",
            Source::Custom(_) => "Clock::Custom",
        })
    }
}
