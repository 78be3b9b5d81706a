use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use http_body::Body as HttpBody;
use pin_project_lite::pin_project;
use tower::{Service, ServiceExt};

use super::SingleFlightLayer;
use super::capture::Captured;
use super::sharing::Sharing;
use crate::event::SingleFlightEvent;
use crate::http::Body;
use crate::http::server::{Refusal, RefusalKind};
use crate::single_flight::{Member, Outcome};
use crate::util::opaque_debug;

pin_project! {
    /// The future of [`SingleFlight`](super::SingleFlight), around the inner service's future `F`.
    #[must_use = "futures do nothing unless polled"]
    pub struct SingleFlightFuture<S, R, F> {
        #[pin]
        state: State<S, R, F>,
    }
}

pin_project! {
    #[project = StateProjection]
    enum State<S, R, F> {
        PassedThrough { #[pin] call: F },
        InFlight {
            member: Member<Sharing>,
            // What a waiter runs if it takes over, or if the response is not for it.
            own_call: Option<(S, Request<R>)>,
            layer: SingleFlightLayer,
        },
        Alone { service: S, request: Option<Request<R>> },
        Refused { response: Response<Bytes> },
    }
}

impl<S, R, F> SingleFlightFuture<S, R, F> {
    pub(super) fn passed_through(call: F) -> Self {
        Self { state: State::PassedThrough { call } }
    }

    pub(super) fn in_flight(
        member: Member<Sharing>,
        own_call: Option<(S, Request<R>)>,
        layer: SingleFlightLayer,
    ) -> Self {
        Self { state: State::InFlight { member, own_call, layer } }
    }

    pub(super) fn refused(response: Response<Bytes>) -> Self {
        Self { state: State::Refused { response } }
    }
}

/// The refusal of a request that could not wait for an identical one.
pub(super) fn busy(kind: RefusalKind) -> Refusal {
    Refusal::new(kind).with_retry_after(Duration::from_secs(1))
}

impl<S, R, F, B> Future for SingleFlightFuture<S, R, F>
where
    S: Service<Request<R>, Response = Response<B>, Future = F> + Send + 'static,
    S::Error: Send + 'static,
    F: Future<Output = Result<Response<B>, S::Error>> + Send + 'static,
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
                StateProjection::Alone { service, request } => {
                    ready!(service.poll_ready(cx))?;
                    let call = service.call(request.take().expect("it is called once"));
                    state.set(State::PassedThrough { call });
                    continue;
                }
                StateProjection::Refused { response } => {
                    break std::mem::take(response).map(Body::from);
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
                    let (_, request) = take_own_call();
                    let refusal = busy(RefusalKind::WaitTimedOut);
                    break layer
                        .rules
                        .refuser
                        .respond_to(request.method(), refusal)
                        .map(Body::from);
                }
                Outcome::Shared(sharing) => sharing,
            };
            let (service, request) = take_own_call();
            match sharing.and_then(|shared| shared.copy_for(request.headers())) {
                Ok(copy) => break copy,
                Err(reason) => {
                    layer.flights.settings.hooks.emit(|| SingleFlightEvent::NotShared { reason });
                    let request = Some(layer.mark_seen(request));
                    state.set(State::Alone { service, request });
                }
            }
        };
        Poll::Ready(Ok(response))
    }
}

opaque_debug!(SingleFlightFuture<S, R, F>);
