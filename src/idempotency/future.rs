use std::pin::Pin;
use std::task::{Context, Poll};

use pin_project_lite::pin_project;
use tower::{BoxError, Service};

use super::engine::{Call, ReadyService, Work};
use super::job::{ResultJob, Rule, into_result};
use super::{Claim, Run};
use crate::util::opaque_debug;

pub(super) struct ServiceWork<S: Service<Request>, Request> {
    pub(super) inner: ReadyService<S>,
    pub(super) request: Request,
    pub(super) rule: Rule<S::Response>,
}

impl<S, Request> Work<S::Response> for ServiceWork<S, Request>
where
    S: Service<Request, Response: Clone, Error: Into<BoxError>> + Clone,
{
    type Job = ResultJob<S::Future, S::Response>;

    fn stand_by(&mut self) {
        self.inner.stand_by();
    }

    fn poll_ready(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Result<S::Response, BoxError>>> {
        self.inner.poll_ready(cx).map_err(|error| Err(error.into()))
    }

    fn start(mut self, _: &Claim, _: Run) -> Self::Job {
        ResultJob::new(self.inner.service.call(self.request), self.rule)
    }
}

pin_project! {
    /// The future of [`Idempotency`](super::Idempotency).
    #[must_use = "futures do nothing unless polled"]
    pub struct ResponseFuture<S, Request>
    where
        S: Service<Request>,
        S: Clone,
        S::Response: Clone,
        S::Response: Send,
        S::Response: 'static,
        S::Error: Into<BoxError>,
    {
        #[pin]
        unkeyed: Option<S::Future>,
        keyed: Option<Call<S::Response, ServiceWork<S, Request>>>,
    }
}

impl<S, Request> ResponseFuture<S, Request>
where
    S: Service<Request, Response: Clone + Send + 'static, Error: Into<BoxError>> + Clone,
{
    pub(super) fn unkeyed(call: S::Future) -> Self {
        Self { unkeyed: Some(call), keyed: None }
    }

    pub(super) fn keyed(call: Call<S::Response, ServiceWork<S, Request>>) -> Self {
        Self { unkeyed: None, keyed: Some(call) }
    }
}

impl<S, Request> Future for ResponseFuture<S, Request>
where
    S: Service<Request, Response: Clone + Send + 'static, Error: Into<BoxError>> + Clone,
{
    type Output = Result<S::Response, BoxError>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        match this.unkeyed.as_pin_mut() {
            Some(call) => call.poll(cx).map_err(Into::into),
            None => this.keyed.as_mut().expect("one of the two is set").poll(cx).map(into_result),
        }
    }
}

opaque_debug!(ResponseFuture<S, Request>
    where S: Service<Request, Response: Clone + Send + 'static, Error: Into<BoxError>> + Clone);
