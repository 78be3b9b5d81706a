//! Deciding through a store, and without it while it fails.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use super::refusals::Refusals;
use super::{Limiter, Verdict};
use crate::error::{RateLimitError, RateLimitErrorKind, StoreError, StoreErrorKind};
use crate::event::RateLimitEvent;
use crate::rate_limit::fallback::Mode;
use crate::rate_limit::level::Level;
use crate::rate_limit::table::NoRoom;
use crate::rate_limit::{Check, Decision, LimitStore};
use crate::store::StoreFuture;
use crate::time::{Clock, Instant};
use crate::util::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// How long a store that failed is left alone.
const REST: Duration = Duration::from_secs(1);
const HEALTHY: u64 = 0;

pub(super) struct Remote {
    store: Arc<dyn LimitStore>,
    pub(super) refusals: Refusals,
    /// When one call may try the store again, or `HEALTHY`.
    probe_at: AtomicU64,
}

pub(super) struct StoreCall {
    pub(super) answer: StoreFuture<Decision>,
    pub(super) is_probe: bool,
}

impl Remote {
    pub(super) fn new(store: Arc<dyn LimitStore>, clock: &Clock) -> Self {
        Self { store, refusals: Refusals::new(clock), probe_at: AtomicU64::new(HEALTHY) }
    }

    /// Claims the one call that tries a failing store. If its caller leaves, the claim runs out.
    fn claim_probe(&self, probe_at: u64, now: Instant, timeout: Duration) -> bool {
        let next = (now + timeout.min(REST) + REST).as_nanos();
        now.as_nanos() >= probe_at
            && self.probe_at.compare_exchange(probe_at, next, Relaxed, Relaxed).is_ok()
    }
}

impl Limiter {
    /// Starts a call to the store, unless the verdict is known without one.
    pub(super) fn ask(&self, remote: &Remote, checks: &mut [Check]) -> Result<StoreCall, Verdict> {
        let (clock, timeout) = (&self.hooks().clock, self.settings.store_timeout);
        let now = clock.now();
        if let Some(refusal) = self.known_refusal(remote, checks, now) {
            return Err(Err(refusal));
        }
        let probe_at = remote.probe_at.load(Relaxed);
        let is_probe = probe_at != HEALTHY;
        if is_probe && !remote.claim_probe(probe_at, now, timeout) {
            return Err(self.fall_back(checks));
        }
        Ok(StoreCall { answer: remote.store.acquire(checks).within(timeout, clock), is_probe })
    }

    pub(super) fn conclude(
        &self,
        answer: Result<Decision, StoreError>,
        is_probe: bool,
        checks: &mut [Check],
    ) -> Verdict {
        let remote = self.remote.as_ref().expect("only a limiter with a store calls one");
        let now = self.hooks().clock.now();
        let answer = answer.and_then(|decision| well_formed(decision, checks.len()));
        // A store that is full, or cannot read one key, still serves the other keys.
        let is_down = answer.as_ref().is_err_and(|error| {
            !matches!(error.kind(), StoreErrorKind::Full | StoreErrorKind::Unreadable)
        });
        if is_down {
            remote.probe_at.store((now + REST).as_nanos(), Relaxed);
        } else if is_probe && remote.probe_at.swap(HEALTHY, Relaxed) != HEALTHY {
            self.hooks().emit(|| RateLimitEvent::StoreRecovered {});
        }
        let decision = match answer {
            Ok(decision) => decision,
            Err(error) => {
                self.hooks().emit(|| RateLimitEvent::StoreFailed { error: &error });
                // A memory store was told to refuse at `max_keys`. Any other full store has failed.
                return match error.source().is_some_and(<dyn Error>::is::<NoRoom>) {
                    true => Err(NoRoom.into()),
                    false => self.fall_back(checks),
                };
            }
        };
        let mut worst = None;
        for (check, outcome) in checks.iter_mut().zip(decision.outcomes()) {
            check.outcome = Some(*outcome);
            let refusal = match outcome.retry_after() {
                Some(wait) => {
                    remote.refusals.remember(check, wait, now);
                    RateLimitError::new(RateLimitErrorKind::Exhausted, wait)
                }
                None if outcome.has_room() => continue,
                None => RateLimitError::new(RateLimitErrorKind::NeverFits, Duration::ZERO),
            };
            self.keep_worst(&mut worst, refusal, check);
        }
        worst.map_or(Ok(()), Err)
    }

    fn known_refusal(
        &self,
        remote: &Remote,
        checks: &mut [Check],
        now: Instant,
    ) -> Option<RateLimitError> {
        let mut worst = None;
        for check in checks {
            let (quota, cost) = (check.quota(), check.cost());
            let recalled = remote.refusals.recall(check, now);
            check.outcome = recalled.map(|level| level.outcome(cost, false));
            if let Err(refusal) = recalled.unwrap_or(Level::full(quota)).verdict(cost) {
                self.keep_worst(&mut worst, refusal, check);
            }
        }
        worst
    }

    fn fall_back(&self, checks: &mut [Check]) -> Verdict {
        self.hooks().emit(|| RateLimitEvent::FellBack {});
        let unavailable = || RateLimitError::new(RateLimitErrorKind::StoreUnavailable, REST);
        let share = match self.settings.fallback.0 {
            Mode::Allow => return Ok(()),
            Mode::Refuse => return Err(unavailable()),
            Mode::Local => return self.decide_in_memory(checks),
            Mode::LocalShare(share) => share,
        };
        let mut shares: SmallVec<[_; 4]> = checks.iter().map(|check| check.scaled(share)).collect();
        // Such a cost fits the real quota, so its caller should come back.
        if shares.iter().any(|check| check.cost() > check.quota().burst()) {
            return Err(unavailable());
        }
        let verdict = self.decide_in_memory(&mut shares);
        checks.iter_mut().zip(shares).for_each(|(check, share)| check.outcome = share.outcome);
        verdict
    }
}

/// A short answer must not admit a call under rules that the store never looked at.
fn well_formed(decision: Decision, checks: usize) -> Result<Decision, StoreError> {
    let outcomes = decision.outcomes().len();
    if outcomes == checks || (outcomes < checks && !decision.is_admitted()) {
        return Ok(decision);
    }
    let problem = format!("the store gave {outcomes} outcomes for {checks} checks");
    Err(StoreError::new(StoreErrorKind::Unavailable, problem))
}
