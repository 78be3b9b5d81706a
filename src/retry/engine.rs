//! The one place that decides whether a call gets another attempt, and when.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{Rng, SeedableRng};

use super::backoff::Backoff;
use super::{Budget, Decision, Jitter, RetryPolicy, StopReason};
use crate::event::RetryEvent;
use crate::time::Instant;
use crate::util::Hooks;

/// What an adapter made of one attempt's result.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Finding {
    Stop(StopReason),
    Retry(Wait),
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Wait {
    /// Our backoff, and no less than the server asked for, which may be zero.
    AtLeast(Duration),
    /// gRPC's pushback, which replaces the backoff and restarts it.
    #[cfg_attr(not(feature = "http"), expect(dead_code))]
    Exactly(Duration),
}

impl Wait {
    pub(crate) fn at_least(asked: Option<Duration>) -> Self {
        Self::AtLeast(asked.unwrap_or_default())
    }
}

impl Finding {
    #[inline]
    pub(crate) fn new(decision: Decision, succeeded: bool) -> Self {
        match decision {
            Decision::Stop if succeeded => Self::Stop(StopReason::Succeeded),
            Decision::Stop => Self::Stop(StopReason::NotRetryable),
            retry => Self::Retry(Wait::at_least(retry.delay())),
        }
    }
}

/// What all calls of one layer share.
#[derive(Clone, Debug)]
pub(crate) struct Engine {
    policy: RetryPolicy,
    /// `None` until [`build`](Self::build), so that layers from one builder share only by choice.
    pub(crate) budget: Option<Budget>,
    seeded: Option<Arc<Mutex<Xoshiro256PlusPlus>>>,
    pub(crate) hooks: Hooks,
}

/// The state of one call.
#[derive(Debug)]
pub(super) struct Progress {
    pub(super) attempts: u32,
    pub(super) deadline: Instant,
    backoff: Backoff,
}

impl Engine {
    pub(crate) fn new(policy: RetryPolicy) -> Self {
        Self { policy, budget: None, seeded: None, hooks: Hooks::new("retry") }
    }

    pub(crate) fn build(mut self) -> Self {
        self.budget.get_or_insert_default();
        self
    }

    pub(crate) fn seed_jitter(&mut self, seed: u64) {
        self.seeded = Some(Arc::new(Mutex::new(Xoshiro256PlusPlus::seed_from_u64(seed))));
    }

    #[inline]
    pub(crate) fn allows_attempt_after(&self, attempt: u32) -> bool {
        attempt < self.policy.max_attempts
    }

    #[inline]
    pub(super) fn begin(&self) -> Progress {
        let clock = &self.hooks.clock;
        if let Some(budget) = &self.budget {
            budget.count_call(clock);
        }
        let deadline = self.policy.max_elapsed.map_or(Instant::NEVER, |limit| clock.now() + limit);
        Progress { attempts: 0, deadline, backoff: Backoff::default() }
    }

    /// The delay before the next attempt, paid for from the budget, or why there is none.
    pub(super) fn plan_retry(
        &self,
        progress: &mut Progress,
        wait: Wait,
        has_copy: bool,
    ) -> Result<Duration, StopReason> {
        if !self.allows_attempt_after(progress.attempts) {
            return Err(StopReason::MaxAttempts);
        }
        if !has_copy {
            return Err(StopReason::NoCopy);
        }
        let clock = &self.hooks.clock;
        let random =
            self.seeded.as_ref().map_or_else(|| clock.random(), |rng| rng.lock().next_u64());
        let time_left = progress.deadline - clock.now();
        let delay = choose_delay(&self.policy, &mut progress.backoff, wait, time_left, random)?;
        if self.budget.as_ref().is_some_and(|budget| !budget.try_spend(clock)) {
            return Err(StopReason::BudgetExhausted);
        }
        Ok(delay)
    }

    #[inline]
    pub(super) fn report_end(&self, attempts: u32, reason: StopReason) {
        match reason {
            StopReason::Succeeded if attempts == 1 => {}
            StopReason::Succeeded => self.hooks.emit(|| RetryEvent::Recovered { attempts }),
            _ => self.hooks.emit(|| RetryEvent::GaveUp { attempts, reason }),
        }
    }
}

fn choose_delay(
    policy: &RetryPolicy,
    backoff: &mut Backoff,
    wait: Wait,
    time_left: Duration,
    random: u64,
) -> Result<Duration, StopReason> {
    let (asked, own) = match wait {
        Wait::AtLeast(asked) => (asked, backoff.next(&policy.schedule, policy.jitter, random)),
        Wait::Exactly(asked) => {
            *backoff = Backoff::default();
            (asked, Duration::ZERO)
        }
    };
    if asked > policy.max_server_delay {
        return Err(StopReason::MaxServerDelay);
    }
    let least = asked.max(own);
    if least > time_left || time_left.is_zero() {
        return Err(StopReason::MaxElapsed);
    }
    Ok(match policy.jitter {
        Jitter::None => least,
        // A server tells all its clients the same time, so the random part goes on top of it.
        _ => asked.saturating_add(own).min(time_left),
    })
}

/// The setters that the generic and the HTTP retry builders share, given their `engine` field.
macro_rules! engine_setters {
    ($($field:ident).+) => {
        /// Replaces the layer's own [`Budget`](crate::retry::Budget): with other terms, with one
        /// that other layers share, or with [none](crate::retry::Budget::unlimited).
        pub fn budget(mut self, budget: $crate::retry::Budget) -> Self {
            self.$($field).+.budget = Some(budget);
            self
        }

        /// Makes the jitter repeat from run to run, for tests. Processes with the same seed
        /// retry in step, so leave it unset in production.
        pub fn jitter_seed(mut self, seed: u64) -> Self {
            self.$($field).+.seed_jitter(seed);
            self
        }

        $crate::util::hook_setters!($($field).+.hooks);
    };
}

pub(crate) use engine_setters;
