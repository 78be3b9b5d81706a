use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use http::{Request, Response};
use http_body::Body as HttpBody;
use pin_project_lite::pin_project;
use tower::util::Oneshot;
use tower::{Service, ServiceExt};

use super::SingleFlightLayer;
use super::capture::Captured;
use super::sharing::Sharing;
use crate::event::SingleFlightEvent;
use crate::http::Body;
use crate::http::server::{Refusal, RefusalKind, Refuser};
use crate::single_flight::{Member, Outcome};
use crate::util::opaque_debug;

pin_project! {
    /// The future of [`SingleFlight`](super::SingleFlight).
    #[must_use = "futures do nothing unless polled"]
    pub struct SingleFlightFuture<S: Service<Request<R>>, R> {
        #[pin]
        state: State<S, R>,
    }
}

pin_project! {
    #[project = StateProjection]
    enum State<S: Service<Request<R>>, R> {
        PassedThrough { #[pin] call: S::Future },
        InFlight {
            member: Member<Sharing>,
            // What a waiter runs if it takes over, or if the response is not for it.
            own_call: Option<(S, Request<R>)>,
            layer: SingleFlightLayer,
        },
        Alone { #[pin] call: Oneshot<S, Request<R>> },
        Refused { refusal: Refusal, refuser: Refuser },
    }
}

impl<S: Service<Request<R>>, R> SingleFlightFuture<S, R> {
    pub(super) fn passed_through(call: S::Future) -> Self {
        Self { state: State::PassedThrough { call } }
    }

    pub(super) fn in_flight(
        member: Member<Sharing>,
        own_call: Option<(S, Request<R>)>,
        layer: SingleFlightLayer,
    ) -> Self {
        Self { state: State::InFlight { member, own_call, layer } }
    }

    pub(super) fn refused(refusal: Refusal, refuser: Refuser) -> Self {
        Self { state: State::Refused { refusal, refuser } }
    }
}

/// The refusal of a request that could not wait for an identical one.
pub(super) fn busy(kind: RefusalKind) -> Refusal {
    Refusal::new(kind).with_retry_after(Duration::from_secs(1))
}

impl<S, R, B> Future for SingleFlightFuture<S, R>
where
    S: Service<Request<R>, Response = Response<B>> + Send + 'static,
    S::Error: Send + 'static,
    S::Future: Send + 'static,
    R: Send + 'static,
    B: HttpBody<Error: Send> + Send + 'static,
{
    type Output = Result<Response<Body<B>>, S::Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut state = self.project().state;
        let response = loop {
            let (member, own_call, layer) = match state.as_mut().project() {
                StateProjection::PassedThrough { call } => {
                    break ready!(call.poll(cx))?.map(Body::new);
                }
                StateProjection::Alone { call } => break ready!(call.poll(cx))?.map(Body::new),
                StateProjection::Refused { refusal, refuser } => {
                    break refuser.respond(refusal.clone());
                }
                StateProjection::InFlight { member, own_call, layer } => (member, own_call, layer),
            };
            let mut take_own_call = || own_call.take().expect("a waiter runs its request once");
            let take_over = || {
                let (service, request) = take_own_call();
                layer.own_work(request, |request| service.oneshot(request))
            };
            let outcome: Outcome<Result<Captured<B>, S::Error>, _> =
                ready!(member.poll_outcome(cx, take_over));
            let sharing = match outcome {
                Outcome::Own(captured) => break captured?.response,
                Outcome::TimedOut(_) => {
                    break layer.rules.refuser.respond(busy(RefusalKind::WaitTimedOut));
                }
                Outcome::Shared(sharing) => sharing,
            };
            let (service, request) = take_own_call();
            match sharing.and_then(|shared| shared.copy_for(request.headers())) {
                Ok(copy) => break copy,
                Err(reason) => {
                    layer.flights.settings.hooks.emit(|| SingleFlightEvent::NotShared { reason });
                    state.set(State::Alone { call: service.oneshot(request) });
                }
            }
        };
        Poll::Ready(Ok(response))
    }
}

opaque_debug!(SingleFlightFuture<S, R> where S: Service<Request<R>>);
