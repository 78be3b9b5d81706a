use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tower::Service;

use crate::idempotency::{Claim, Verdict};

/// Which run of its key the work is.
#[derive(Clone, Debug)]
pub struct Run {
    pub(super) number: u32,
    pub(super) rerun: bool,
}

impl Run {
    /// Counts from 1. Earlier runs failed or were abandoned.
    #[must_use]
    pub fn number(&self) -> u32 {
        self.number
    }

    /// Whether an earlier run was abandoned, so that its effect may already have happened.
    #[must_use]
    pub fn is_rerun(&self) -> bool {
        self.rerun
    }
}

/// Work that has not started, and so has had no effect.
pub(crate) trait Work<V> {
    type Job: Job<V>;

    /// Gives up whatever readiness is held, because the call is about to wait.
    fn stand_by(&mut self);

    /// An error goes to the caller, and the key is released.
    fn poll_ready(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), <Self::Job as Job<V>>::Output>>;

    fn start(self, claim: &Claim, run: Run) -> Self::Job;
}

/// Work that has started, followed by the judging of its result.
pub(crate) trait Job<V> {
    /// What the caller whose work it is gets.
    type Output;

    fn poll_job(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Judged<V, Self::Output>>;

    /// Whether the work itself is over. A panic after that is no sign that it failed.
    fn has_returned(&self) -> bool;
}

pub(crate) struct Judged<V, O> {
    pub(crate) ending: Ending<V>,
    pub(crate) output: O,
}

/// A [`Verdict`] with the value to keep.
pub(crate) enum Ending<V> {
    Keep(Option<V>),
    Release,
    Unknown,
}

impl<V> Ending<V> {
    pub(crate) fn new(verdict: Verdict, value: impl FnOnce() -> Option<V>) -> Self {
        match verdict {
            Verdict::Keep => Self::Keep(value()),
            Verdict::Release => Self::Release,
            Verdict::Unknown => Self::Unknown,
        }
    }
}

/// An inner service that a future has taken along, with the readiness that it holds.
pub(crate) struct ReadyService<S> {
    pub(crate) service: S,
    ready: bool,
}

impl<S: Clone> ReadyService<S> {
    /// Takes the instance that `poll_ready` was called on, and leaves an unready clone.
    pub(crate) fn take(ready: &mut S) -> Self {
        let clone = ready.clone();
        Self { service: std::mem::replace(ready, clone), ready: true }
    }

    pub(crate) fn stand_by(&mut self) {
        if std::mem::take(&mut self.ready) {
            self.service = self.service.clone();
        }
    }

    pub(crate) fn poll_ready<R>(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>>
    where
        S: Service<R>,
    {
        if !self.ready {
            ready!(self.service.poll_ready(cx))?;
            self.ready = true;
        }
        Poll::Ready(Ok(()))
    }
}
