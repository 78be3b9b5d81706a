use std::sync::Arc;
use std::task::{Context, Poll};

use http::{Request, Response};
use http_body::Body as HttpBody;
use tower::Service;

use super::RateLimitFuture;
use super::admitted::Admitted;
use super::layer::Shared;
use crate::http::Body;
use crate::rate_limit::{Admission, Checks};
use crate::util::inner_accessors;

/// The service that [`RateLimitLayer`](super::RateLimitLayer) makes.
#[derive(Clone, Debug)]
pub struct RateLimit<S> {
    inner: S,
    shared: Arc<Shared>,
}

impl<S> RateLimit<S> {
    pub(super) fn new(inner: S, shared: Arc<Shared>) -> Self {
        Self { inner, shared }
    }

    inner_accessors!(S);
}

impl<S, R, B> Service<Request<R>> for RateLimit<S>
where
    S: Service<Request<R>, Response = Response<B>> + Clone,
    B: HttpBody,
{
    type Response = Response<Body<B>>;
    type Error = S::Error;
    type Future = RateLimitFuture<S, R, S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    #[inline]
    fn call(&mut self, request: Request<R>) -> Self::Future {
        let Shared { limiter, policy } = &*self.shared;
        if policy.shortcut.as_ref().is_some_and(|shortcut| shortcut.admits(&request, limiter)) {
            return RateLimitFuture::called(self.inner.call(request), Admitted::default());
        }
        self.check_and_call(request)
    }
}

impl<S: Clone> RateLimit<S> {
    #[inline]
    fn check_and_call<R>(&mut self, request: Request<R>) -> RateLimitFuture<S, R, S::Future>
    where
        S: Service<Request<R>>,
    {
        let Self { inner, shared } = self;
        let (head, body) = request.into_parts();
        let mut checks = Checks::default();
        let future = match shared.add_checks(&head, &mut checks) {
            Ok(()) => match shared.limiter.admit(&mut checks) {
                Admission::Decided(Ok(())) => {
                    let admitted = Admitted::new(shared, &checks);
                    return RateLimitFuture::called(
                        inner.call(Request::from_parts(head, body)),
                        admitted,
                    );
                }
                Admission::Decided(Err(error)) => {
                    RateLimitFuture::refused(shared.refuse_over_limit(&error, &checks, &head))
                }
                Admission::Pending(deciding) => {
                    let request = Request::from_parts(head, body);
                    RateLimitFuture::deciding(deciding, shared.clone(), inner.clone(), request)
                }
            },
            Err(refusal) => RateLimitFuture::refused(shared.refuse(refusal, &head)),
        };
        // The readiness goes unused, and may hold a permit that others need. A clone has none.
        *inner = inner.clone();
        future
    }
}

/// So that tonic's `add_service` takes one limited service.
#[cfg(feature = "tonic-0_14")]
impl<S: tonic::server::NamedService> tonic::server::NamedService for RateLimit<S> {
    const NAME: &'static str = S::NAME;
}
