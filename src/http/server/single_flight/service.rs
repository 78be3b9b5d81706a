use std::task::{Context, Poll};

use http::request::Parts;
use http::{Request, Response};
use http_body::Body as HttpBody;
use tower::Service;

use super::future::busy;
use super::identity::{Identity, may_share};
use super::sharing::Sharing;
use super::{SingleFlightFuture, SingleFlightLayer};
use crate::event::{NotSharedReason, SingleFlightEvent};
use crate::http::Body;
use crate::http::server::{Refusal, RefusalKind};
use crate::single_flight::Member;
use crate::util::inner_accessors;

/// The service that [`SingleFlightLayer`] makes.
#[derive(Clone, Debug)]
pub struct SingleFlight<S> {
    inner: S,
    layer: SingleFlightLayer,
}

impl<S> SingleFlight<S> {
    pub(super) fn new(inner: S, layer: SingleFlightLayer) -> Self {
        Self { inner, layer }
    }

    inner_accessors!(S);

    /// The request's place in a flight, or `None` if it runs by itself.
    fn join(
        &self,
        request: &Parts,
        body: &impl HttpBody,
    ) -> Result<Option<Member<Sharing>>, Refusal> {
        if !may_share(request, body) || self.layer.has_seen(request) {
            return Ok(None);
        }
        let SingleFlightLayer { flights, rules } = &self.layer;
        let original_uri = rules.uri.of(request)?;
        let identity = Identity { request, original_uri, ignored: &rules.ignored };
        let Some(key) = rules.scope.key(request, identity) else {
            let reason = NotSharedReason::NoScope;
            flights.settings.hooks.emit(|| SingleFlightEvent::NotShared { reason });
            return Ok(None);
        };
        flights.clone().join(key).map(Some).map_err(|_| busy(RefusalKind::TooManyWaiters))
    }
}

impl<S, R, B> Service<Request<R>> for SingleFlight<S>
where
    S: Service<Request<R>, Response = Response<B>> + Clone + Send + 'static,
    S::Error: Send + 'static,
    S::Future: Send + 'static,
    R: HttpBody + Send + 'static,
    B: HttpBody<Error: Send> + Send + 'static,
{
    type Response = Response<Body<B>>;
    type Error = S::Error;
    type Future = SingleFlightFuture<S, R, S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<R>) -> Self::Future {
        let (head, body) = request.into_parts();
        let place = self.join(&head, &body);
        let request = Request::from_parts(head, body);
        let future = match place {
            Ok(None) => return SingleFlightFuture::passed_through(self.inner.call(request)),
            Ok(Some(mut member)) if member.must_run() => {
                member.start(self.layer.own_work(request, |request| self.inner.call(request)));
                return SingleFlightFuture::in_flight(member, None, self.layer.clone());
            }
            Ok(Some(member)) => {
                let own_call = (self.inner.clone(), request);
                SingleFlightFuture::in_flight(member, Some(own_call), self.layer.clone())
            }
            Err(refusal) => SingleFlightFuture::refused(
                self.layer.rules.refuser.respond_to(request.method(), refusal),
            ),
        };
        // The readiness goes unused, and may hold a permit that others need. A clone has none.
        self.inner = self.inner.clone();
        future
    }
}
