//! The one loop of attempts and sleeps, under the layers and the closures.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;

use super::StopReason;
use super::engine::{Engine, Finding, Progress};
use crate::event::RetryEvent;
use crate::time::Sleep;

/// Something that can be attempted more than once.
pub(crate) trait Operation {
    type Value;
    type Error;
    type Future: Future<Output = Result<Self::Value, Self::Error>>;

    fn engine(&self) -> &Engine;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Self::Error>>;

    fn start(&mut self, attempt: u32) -> Self::Future;

    fn judge(&self, result: &Result<Self::Value, Self::Error>) -> Finding;

    /// Whether there is a request to send again.
    fn has_copy(&self) -> bool;

    /// Takes what the next attempt needs from the last one, which is about to be dropped.
    /// Returns false if the copy has been lost in the meantime.
    fn claim_copy(&mut self) -> bool {
        true
    }
}

/// The last result of a call.
#[cfg_attr(not(feature = "http"), expect(dead_code))]
pub(crate) struct Ended<T, E> {
    pub(crate) result: Result<T, E>,
    pub(crate) attempts: u32,
    pub(crate) reason: StopReason,
}

pin_project! {
    pub(crate) struct Driver<O, F> {
        // First, so that it is dropped before the operation that it came from.
        #[pin]
        state: State<F>,
        operation: O,
        progress: Progress,
    }
}

pin_project! {
    #[project = StateProjection]
    enum State<F> {
        Readying,
        Calling { #[pin] attempt: F },
        Sleeping { sleep: Sleep },
        Done,
    }
}

impl<O: Operation<Future = F>, F> Driver<O, F> {
    /// Makes the first attempt when it is polled.
    pub(crate) fn new(operation: O) -> Self {
        Self { progress: operation.engine().begin(), operation, state: State::Readying }
    }

    /// Goes on from a first attempt that the caller has started.
    #[inline]
    pub(crate) fn started(operation: O, attempt: F) -> Self {
        let mut progress = operation.engine().begin();
        progress.attempts = 1;
        Self { progress, operation, state: State::Calling { attempt } }
    }

    /// Adds a time limit of the request's own to that of the policy.
    #[cfg(feature = "http")]
    pub(crate) fn ending_by(mut self, deadline: crate::time::Instant) -> Self {
        self.progress.deadline = self.progress.deadline.min(deadline);
        self
    }
}

impl<O, F> Future for Driver<O, F>
where
    O: Operation<Future = F>,
    F: Future<Output = Result<O::Value, O::Error>>,
{
    type Output = Ended<O::Value, O::Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        let (result, reason) = loop {
            match this.state.as_mut().project() {
                StateProjection::Calling { attempt } => {
                    let result = ready!(attempt.poll(cx));
                    let operation = &mut *this.operation;
                    let plan = match operation.judge(&result) {
                        Finding::Stop(reason) => break (result, reason),
                        Finding::Retry(wait) => {
                            operation.engine().plan_retry(this.progress, wait, operation.has_copy())
                        }
                    };
                    let delay = match plan {
                        Ok(delay) if operation.claim_copy() => delay,
                        Ok(_) => break (result, StopReason::NoCopy),
                        Err(reason) => break (result, reason),
                    };
                    // The failed result and its future may hold a connection or a permit.
                    drop(result);
                    let hooks = &operation.engine().hooks;
                    let mut sleep = hooks.clock.sleep(delay);
                    let is_over = sleep.poll_elapsed(cx).is_ready();
                    this.state.set(State::Sleeping { sleep });
                    hooks.emit(|| RetryEvent::Retrying { attempt: this.progress.attempts, delay });
                    if is_over {
                        // Attempts that fail at once with no delay must not hog the thread.
                        cx.waker().wake_by_ref();
                    }
                    return Poll::Pending;
                }
                StateProjection::Sleeping { sleep } => {
                    ready!(sleep.poll_elapsed(cx));
                    this.state.set(State::Readying);
                }
                StateProjection::Readying => {
                    if let Err(error) = ready!(this.operation.poll_ready(cx)) {
                        break (Err(error), StopReason::NotReady);
                    }
                    this.progress.attempts += 1;
                    let attempt = this.operation.start(this.progress.attempts);
                    this.state.set(State::Calling { attempt });
                }
                StateProjection::Done => panic!("polled after completion"),
            }
        };
        this.state.set(State::Done);
        let attempts = this.progress.attempts;
        this.operation.engine().report_end(attempts, reason);
        Poll::Ready(Ended { result, attempts, reason })
    }
}
