use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use super::attempt::{Attempt, Debt};
use super::{Ending, News};
use crate::error::{StoreError, StoreErrorKind};
use crate::event::IdempotencyEvent;
use crate::idempotency::{Ack, Completion};
use crate::store::StoreFuture;
use crate::time::Sleep;
use crate::util::sync::atomic::Ordering::Relaxed;

/// How many attempts a caller waits for.
const INLINE_ATTEMPTS: u32 = 3;
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const MAX_PAUSE: Duration = Duration::from_secs(5);

/// In an outage every refused call owes a release, but only the first claims can have reached the
/// store. The later ones get one attempt, so that they flood neither the store nor the spawner.
const MAX_PATIENT_RELEASES: usize = 256;

/// Tells the store how the work ended, and then the local waiters.
pub(super) struct Settle<V: Clone + Send + 'static> {
    attempt: Attempt<V>,
    ending: Ending<V>,
    step: Step,
    failures: u32,
    max_attempts: u32,
    /// Whether a caller has waited long enough.
    tried_enough: bool,
    /// The work never started. Counted in the engine's `patient_releases`.
    unused: bool,
    /// Whether a stale answer is news.
    report_loss: bool,
}

enum Step {
    Unsent,
    /// The deadline is made when the call first has to wait, because a `drop` may have no timers.
    Writing {
        call: Write,
        deadline: Option<Sleep>,
    },
    Pausing(Sleep),
    Over,
}

enum Write {
    Completion(StoreFuture<Ack>),
    Mark(StoreFuture<()>),
}

impl Write {
    fn is_ready(&self) -> bool {
        match self {
            Self::Completion(call) => call.is_ready(),
            Self::Mark(call) => call.is_ready(),
        }
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Ack, StoreError>> {
        match self {
            Self::Completion(call) => call.poll_answer(cx),
            Self::Mark(call) => call.poll_answer(cx).map_ok(|()| Ack::Accepted),
        }
    }
}

fn idle() -> Context<'static> {
    Context::from_waker(Waker::noop())
}

impl<V: Clone + Send + 'static> Settle<V> {
    #[inline]
    pub(super) fn new(mut attempt: Attempt<V>, ending: Ending<V>) -> Self {
        attempt.owes = Debt::Nothing;
        if matches!(ending, Ending::Unknown) {
            attempt.engine.emit(IdempotencyEvent::Abandoned {});
        }
        Self {
            max_attempts: attempt.engine.settings.max_write_attempts,
            attempt,
            ending,
            step: Step::Unsent,
            failures: 0,
            tried_enough: false,
            unused: false,
            report_loss: true,
        }
    }

    /// Releases a claim that may have been granted, but whose work never started.
    pub(super) fn unused(attempt: Attempt<V>) -> Self {
        let mut settle = Self::new(attempt, Ending::Release);
        settle.unused = true;
        if settle.attempt.engine.patient_releases.fetch_add(1, Relaxed) >= MAX_PATIENT_RELEASES {
            settle.max_attempts = 1;
        }
        settle
    }

    #[inline]
    pub(super) fn after_lost_lease(mut self, lost: bool) -> Self {
        self.report_loss = !lost;
        self
    }

    /// Ready once the caller should wait no longer. Call `finish_in_background` then.
    pub(super) fn poll_inline(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        while !matches!(self.step, Step::Over) && !self.tried_enough {
            self.step = ready!(self.poll_step(cx));
        }
        Poll::Ready(())
    }

    /// Makes every attempt that is left.
    pub(super) async fn finish(mut self) {
        while !matches!(self.step, Step::Over) {
            self.step = poll_fn(|cx| self.poll_step(cx)).await;
        }
    }

    /// Does what needs no waiting, and hands the rest to the spawner, if it takes it.
    pub(super) fn finish_in_background(mut self) {
        if matches!(self.step, Step::Unsent) {
            self.step = self.send();
        }
        if matches!(&self.step, Step::Writing { call, .. } if call.is_ready())
            && let Poll::Ready(next) = self.poll_step(&mut idle())
        {
            self.step = next;
        }
        if !matches!(self.step, Step::Over) {
            let engine = self.attempt.engine.clone();
            engine.settings.spawner.try_spawn(self.finish());
        }
    }

    fn poll_step(&mut self, cx: &mut Context<'_>) -> Poll<Step> {
        let answer = match &mut self.step {
            Step::Unsent => return Poll::Ready(self.send()),
            Step::Pausing(sleep) => return sleep.poll_elapsed(cx).map(|()| Step::Unsent),
            Step::Over => return Poll::Ready(Step::Over),
            Step::Writing { call, deadline } => match call.poll(cx) {
                Poll::Ready(answer) => answer,
                Poll::Pending => {
                    let engine = &self.attempt.engine;
                    let limit = engine.settings.store_timeout;
                    let deadline = deadline.get_or_insert_with(|| engine.clock().sleep(limit));
                    ready!(deadline.poll_overdue(cx));
                    Err(StoreError::timed_out(limit))
                }
            },
        };
        self.step = Step::Over;
        Poll::Ready(match answer {
            Ok(ack) => self.recorded(ack),
            Err(error) => self.failed(&error),
        })
    }

    fn send(&self) -> Step {
        let Attempt { engine, claim, .. } = &self.attempt;
        let call = match &self.ending {
            Ending::Keep(value) => {
                let heap_size = value.as_ref().map_or(0, &*engine.settings.heap_size);
                let completion = Completion::new(value.clone()).with_heap_size(heap_size);
                Write::Completion(engine.store().complete(claim, completion))
            }
            Ending::Release => Write::Mark(engine.store().release(claim)),
            Ending::Unknown => Write::Mark(engine.store().abandon(claim)),
        };
        Step::Writing { call, deadline: None }
    }

    fn recorded(&mut self, ack: Ack) -> Step {
        let (news, event) = match (&self.ending, ack) {
            (_, Ack::Stale) => {
                (News::Freed, self.report_loss.then_some(IdempotencyEvent::LeaseLost {}))
            }
            (Ending::Keep(value), _) => {
                (News::Settled, Some(IdempotencyEvent::Completed { kept: value.is_some() }))
            }
            (Ending::Release, _) => (News::Freed, Some(IdempotencyEvent::Released {})),
            (Ending::Unknown, _) if self.attempt.claim.rerun_abandoned() => (News::Freed, None),
            (Ending::Unknown, _) => (News::Settled, None),
        };
        self.attempt.leave(news);
        if let Some(event) = event {
            self.attempt.engine.emit(event);
        }
        Step::Over
    }

    fn failed(&mut self, error: &StoreError) -> Step {
        let engine = &self.attempt.engine;
        engine.emit(IdempotencyEvent::StoreFailed { error });
        let refused = matches!(error.kind(), StoreErrorKind::Full | StoreErrorKind::Unreadable);
        if refused && matches!(self.ending, Ending::Keep(Some(_))) {
            self.ending = Ending::Keep(None);
            return Step::Unsent;
        }
        let pause = FIRST_PAUSE.saturating_mul(2_u32.saturating_pow(self.failures)).min(MAX_PAUSE);
        self.failures += 1;
        if self.failures >= self.max_attempts {
            self.report_unrecorded();
            return Step::Over;
        }
        // Where no result is at stake, a caller is not held through one deadline after another.
        let no_result = self.unused || matches!(self.ending, Ending::Unknown);
        self.tried_enough = self.failures >= INLINE_ATTEMPTS
            || (no_result && error.kind() == StoreErrorKind::TimedOut);
        Step::Pausing(engine.clock().sleep(pause))
    }

    fn report_unrecorded(&self) {
        // A lease that runs out says "abandoned" just as well. And in an outage every refused call
        // fails to release, though nothing ran and its claim most likely never arrived.
        if !self.unused && !matches!(self.ending, Ending::Unknown) {
            self.attempt.engine.emit(IdempotencyEvent::NotRecorded {});
        }
    }
}

impl<V: Clone + Send + 'static> Drop for Settle<V> {
    fn drop(&mut self) {
        if self.unused {
            self.attempt.engine.patient_releases.fetch_sub(1, Relaxed);
        }
        // Nothing can wait for the store any more, but one poll is often enough to send a command.
        let last_poll = catch_unwind(AssertUnwindSafe(|| match &mut self.step {
            Step::Writing { call, deadline: None } => Some(call.poll(&mut idle())),
            _ => None,
        }));
        if let Ok(Some(Poll::Ready(Ok(ack)))) = last_poll {
            self.recorded(ack);
        } else if !matches!(self.step, Step::Over) {
            self.report_unrecorded();
        }
    }
}
