use std::fmt;
use std::sync::Arc;
use std::task::{Context, Poll};

use tower::{BoxError, Service};

use super::ResponseFuture;
use super::layer::Shared;
use super::limiter::Admission;
use crate::util::inner_accessors;

/// The service that [`RateLimitLayer`](super::RateLimitLayer) makes.
pub struct RateLimit<S, Request> {
    inner: S,
    shared: Arc<Shared<Request>>,
}

impl<S, Request> RateLimit<S, Request> {
    pub(super) fn new(inner: S, shared: Arc<Shared<Request>>) -> Self {
        Self { inner, shared }
    }

    inner_accessors!(S);
}

impl<S, Request> Service<Request> for RateLimit<S, Request>
where
    S: Service<Request> + Clone,
    S::Error: Into<BoxError>,
{
    type Response = S::Response;
    type Error = BoxError;
    type Future = ResponseFuture<S, Request, S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.inner.poll_ready(cx).map_err(Into::into)
    }

    fn call(&mut self, request: Request) -> Self::Future {
        let future = match self.shared.admit(&request) {
            Admission::Decided(Ok(())) => return ResponseFuture::called(self.inner.call(request)),
            Admission::Decided(Err(refusal)) => ResponseFuture::refused(refusal),
            Admission::Pending(deciding) => {
                ResponseFuture::deciding(deciding, self.inner.clone(), request)
            }
        };
        // The readiness goes unused, and may hold a permit that others need. A clone has none.
        self.inner = self.inner.clone();
        future
    }
}

impl<S: Clone, Request> Clone for RateLimit<S, Request> {
    fn clone(&self) -> Self {
        Self::new(self.inner.clone(), self.shared.clone())
    }
}

impl<S: fmt::Debug, Request> fmt::Debug for RateLimit<S, Request> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RateLimit")
            .field("inner", &self.inner)
            .field("limiter", &self.shared)
            .finish()
    }
}
