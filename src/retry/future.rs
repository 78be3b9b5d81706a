use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use pin_project_lite::pin_project;
use tower::Service;

use super::driver::{Driver, Operation};
use super::engine::{Engine, Finding};
use super::layer::Settings;
use super::{ByClone, ByRetryable, CopyRequest, RetryRule};
use crate::util::opaque_debug;

pin_project! {
    /// The future of [`Retry`](super::Retry). `F` is the inner service's future.
    #[must_use = "futures do nothing unless polled"]
    pub struct ResponseFuture<S, Request, F, R = ByRetryable, C = ByClone> {
        #[pin]
        driver: Driver<Calls<S, Request, R, C>, F>,
    }
}

struct Calls<S, Request, R, C> {
    /// What the next attempt needs, if there can be one.
    spare: Option<(S, Request)>,
    settings: Arc<Settings<R, C>>,
}

impl<R, C> Settings<R, C> {
    #[inline]
    fn copy_after<Request>(&self, attempt: u32, request: &Request) -> Option<Request>
    where
        C: CopyRequest<Request>,
    {
        self.engine.allows_attempt_after(attempt).then(|| self.copier.copy(request))?
    }
}

impl<S, Request, R, C> ResponseFuture<S, Request, S::Future, R, C>
where
    S: Service<Request> + Clone,
    R: RetryRule<S::Response, S::Error>,
    C: CopyRequest<Request>,
{
    #[inline]
    pub(super) fn new(ready: &mut S, request: Request, settings: Arc<Settings<R, C>>) -> Self {
        let copy = settings.copy_after(1, &request);
        let attempt = ready.call(request);
        let spare = copy.map(|copy| (ready.clone(), copy));
        Self { driver: Driver::started(Calls { spare, settings }, attempt) }
    }
}

impl<S, Request, R, C> Operation for Calls<S, Request, R, C>
where
    S: Service<Request>,
    R: RetryRule<S::Response, S::Error>,
    C: CopyRequest<Request>,
{
    type Value = S::Response;
    type Error = S::Error;
    type Future = S::Future;

    #[inline]
    fn engine(&self) -> &Engine {
        &self.settings.engine
    }

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.spare.as_mut().expect("a retry has a copy").0.poll_ready(cx)
    }

    fn start(&mut self, attempt: u32) -> S::Future {
        let (mut service, request) = self.spare.take().expect("a retry has a copy");
        let copy = self.settings.copy_after(attempt, &request);
        let future = service.call(request);
        self.spare = copy.map(|copy| (service, copy));
        future
    }

    #[inline]
    fn judge(&self, result: &Result<S::Response, S::Error>) -> Finding {
        Finding::new(self.settings.rule.decide(result), result.is_ok())
    }

    fn has_copy(&self) -> bool {
        self.spare.is_some()
    }
}

impl<S, Request, R, C> Future for ResponseFuture<S, Request, S::Future, R, C>
where
    S: Service<Request>,
    R: RetryRule<S::Response, S::Error>,
    C: CopyRequest<Request>,
{
    type Output = Result<S::Response, S::Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.project().driver.poll(cx).map(|ended| ended.result)
    }
}

opaque_debug!(ResponseFuture<S, Request, F, R, C>);
