use std::task::{Context, Poll};

use super::attempt::Attempt;
use crate::event::IdempotencyEvent;
use crate::idempotency::Ack;
use crate::store::StoreFuture;
use crate::time::{Instant, Sleep};

/// Keeps a granted claim alive. It makes no timer until the work has to wait.
pub(super) struct Lease {
    /// The store's lease lasts at least until then.
    sure_until: Instant,
    stop_at: Instant,
    state: State,
}

enum State {
    Resting(Sleep),
    Renewing { call: StoreFuture<Ack>, sent: Instant },
    Overran,
    Lost,
}

impl Lease {
    /// The lease of a claim that was sent at `sent` and granted.
    pub(super) fn new<V: Clone + Send>(attempt: &mut Attempt<V>, sent: Instant) -> Self {
        let stop_at = sent + attempt.engine.settings.max_run_time;
        let first = (sent + attempt.claim.lease() / 3).min(stop_at);
        let state = State::Resting(attempt.engine.clock().sleep_until(first));
        Self { sure_until: Self::confirm(attempt, sent), stop_at, state }
    }

    fn confirm<V: Clone + Send>(attempt: &mut Attempt<V>, sent: Instant) -> Instant {
        let until = sent + attempt.claim.lease();
        attempt.engine.gates.lead(&mut attempt.place, attempt.claim.token(), until);
        until
    }

    pub(super) fn is_sure(&self, now: Instant) -> bool {
        now < self.sure_until && !self.is_lost()
    }

    pub(super) fn is_lost(&self) -> bool {
        matches!(self.state, State::Lost)
    }

    pub(super) fn stop_at(&self) -> Instant {
        self.stop_at
    }

    /// Renews when it is due, and arranges a wake for the next time.
    pub(super) fn keep_alive<V: Clone + Send>(
        &mut self,
        attempt: &mut Attempt<V>,
        cx: &mut Context<'_>,
    ) {
        while let Poll::Ready(next) = self.poll_step(attempt, cx) {
            self.state = next;
        }
    }

    fn poll_step<V: Clone + Send>(
        &mut self,
        attempt: &mut Attempt<V>,
        cx: &mut Context<'_>,
    ) -> Poll<State> {
        match &mut self.state {
            State::Resting(sleep) => sleep.poll_overdue(cx).map(|()| {
                let engine = &attempt.engine;
                let sent = engine.clock().now();
                if sent >= self.stop_at {
                    engine.emit(IdempotencyEvent::Overran {});
                    return State::Overran;
                }
                State::Renewing { call: engine.timed(engine.store().renew(&attempt.claim)), sent }
            }),
            State::Renewing { call, sent } => call.poll_answer(cx).map(|answer| {
                let lease = attempt.claim.lease();
                let soon = attempt.engine.clock().now() + lease / 10;
                let next = match answer {
                    Ok(Ack::Accepted) => {
                        self.sure_until = Self::confirm(attempt, *sent);
                        soon.max(*sent + lease / 3)
                    }
                    Ok(Ack::Stale) => {
                        attempt.engine.emit(IdempotencyEvent::LeaseLost {});
                        attempt.leave(super::News::Freed);
                        return State::Lost;
                    }
                    Err(error) => {
                        attempt.engine.emit(IdempotencyEvent::StoreFailed { error: &error });
                        soon
                    }
                };
                State::Resting(attempt.engine.clock().sleep_until(next.min(self.stop_at)))
            }),
            State::Overran | State::Lost => Poll::Pending,
        }
    }
}
