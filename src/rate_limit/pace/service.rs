use std::task::{Context, Poll, ready};

use tower::Service;

use super::gate::Gate;
use crate::rate_limit::Bucket;
use crate::util::inner_accessors;

/// The service that [`PaceLayer`](super::PaceLayer) makes. A clone shares its quota.
#[derive(Debug)]
pub struct Pace<S> {
    inner: S,
    gate: Gate,
    /// Once a service has said that it is ready, tower requires it to stay so until the call.
    is_ready: bool,
}

impl<S> Pace<S> {
    pub(crate) fn new(inner: S, bucket: Bucket) -> Self {
        Self { inner, gate: Gate::new(bucket), is_ready: false }
    }

    inner_accessors!(S);
}

impl<S: Service<Request>, Request> Service<Request> for Pace<S> {
    type Response = S::Response;
    type Error = S::Error;
    type Future = S::Future;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        // The token comes first, so that a waiter holds no permit of the inner service.
        if !self.is_ready {
            ready!(self.gate.poll_open(cx));
        }
        let readiness = ready!(self.inner.poll_ready(cx));
        self.is_ready = readiness.is_ok();
        if !self.is_ready {
            self.gate.give_back();
        }
        Poll::Ready(readiness)
    }

    fn call(&mut self, request: Request) -> S::Future {
        assert!(self.is_ready, "`Pace` was called before `poll_ready` returned `Ready(Ok(()))`");
        self.is_ready = false;
        self.gate.pass();
        self.inner.call(request)
    }
}

impl<S: Clone> Clone for Pace<S> {
    fn clone(&self) -> Self {
        Self { inner: self.inner.clone(), gate: self.gate.clone(), is_ready: false }
    }
}
