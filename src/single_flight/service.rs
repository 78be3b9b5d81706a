use std::fmt;
use std::task::{Context, Poll};

use tower::{BoxError, Service};

use super::future::own_work;
use super::{ResponseFuture, SingleFlightLayer};
use crate::util::inner_accessors;

/// The service that [`SingleFlightLayer`] makes.
pub struct SingleFlight<S, Request, T> {
    inner: S,
    layer: SingleFlightLayer<Request, T>,
}

impl<S, Request, T> SingleFlight<S, Request, T> {
    pub(super) fn new(inner: S, layer: SingleFlightLayer<Request, T>) -> Self {
        Self { inner, layer }
    }

    inner_accessors!(S);
}

impl<S, Request, T> Service<Request> for SingleFlight<S, Request, T>
where
    S: Service<Request, Response = T> + Clone + Send + 'static,
    S::Error: Into<BoxError>,
    S::Future: Send + 'static,
    Request: Send + 'static,
    T: Clone + Send + 'static,
{
    type Response = T;
    type Error = BoxError;
    type Future = ResponseFuture<S, Request, T, S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.inner.poll_ready(cx).map_err(Into::into)
    }

    fn call(&mut self, request: Request) -> Self::Future {
        let SingleFlightLayer { ref key_of, ref flights, share_errors } = self.layer;
        let Some(key) = key_of(&request) else {
            return ResponseFuture::passed_through(self.inner.call(request));
        };
        let future = match flights.clone().join(key) {
            Ok(mut member) if member.must_run() => {
                member.start(own_work(self.inner.call(request), share_errors));
                return ResponseFuture::in_flight(member, None, share_errors);
            }
            Ok(member) => {
                let own_call = (self.inner.clone(), request);
                ResponseFuture::in_flight(member, Some(own_call), share_errors)
            }
            Err(error) => ResponseFuture::refused(error),
        };
        // The readiness goes unused, and may hold a permit that others need. A clone has none.
        self.inner = self.inner.clone();
        future
    }
}

impl<S: Clone, Request, T> Clone for SingleFlight<S, Request, T> {
    fn clone(&self) -> Self {
        Self::new(self.inner.clone(), self.layer.clone())
    }
}

impl<S: fmt::Debug, Request, T> fmt::Debug for SingleFlight<S, Request, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SingleFlight")
            .field("inner", &self.inner)
            .field("layer", &self.layer)
            .finish()
    }
}
