use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_util::FutureExt;
use pin_project_lite::pin_project;
use tower::{BoxError, Service, ServiceExt};

use super::ending::{Ending, Shared};
use super::{BoxWork, Member, Outcome, work};
use crate::error::SingleFlightError;
use crate::util::opaque_debug;

pin_project! {
    /// The future of [`SingleFlight`](super::SingleFlight).
    #[must_use = "futures do nothing unless polled"]
    pub struct ResponseFuture<S: Service<Request>, Request> {
        #[pin]
        state: State<S, Request>,
    }
}

pin_project! {
    #[project = StateProjection]
    enum State<S: Service<Request>, Request> {
        PassedThrough { #[pin] call: S::Future },
        InFlight {
            member: Member<Shared<S::Response>>,
            // What a waiter runs if it takes over.
            own_call: Option<(S, Request)>,
            share_errors: bool,
        },
        Refused { error: SingleFlightError },
    }
}

impl<S: Service<Request>, Request> ResponseFuture<S, Request> {
    pub(super) fn passed_through(call: S::Future) -> Self {
        Self { state: State::PassedThrough { call } }
    }

    pub(super) fn in_flight(
        member: Member<Shared<S::Response>>,
        own_call: Option<(S, Request)>,
        share_errors: bool,
    ) -> Self {
        Self { state: State::InFlight { member, own_call, share_errors } }
    }

    pub(super) fn refused(error: SingleFlightError) -> Self {
        Self { state: State::Refused { error } }
    }
}

pub(super) fn own_work<T: Clone + Send + 'static, E: Into<BoxError>>(
    call: impl Future<Output = Result<T, E>> + Send + 'static,
    share_errors: bool,
) -> BoxWork<Shared<T>> {
    work(call.map(move |result| Ending::new(result, share_errors)), Ending::for_waiters)
}

impl<S, Request> Future for ResponseFuture<S, Request>
where
    S: Service<Request> + Send + 'static,
    S::Response: Clone + Send + 'static,
    S::Error: Into<BoxError>,
    S::Future: Send + 'static,
    Request: Send + 'static,
{
    type Output = Result<S::Response, BoxError>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        match self.project().state.project() {
            StateProjection::PassedThrough { call } => call.poll(cx).map_err(Into::into),
            StateProjection::Refused { error } => Poll::Ready(Err(error.clone().into())),
            StateProjection::InFlight { member, own_call, share_errors } => {
                let take_over = || {
                    let (service, request) = own_call.take().expect("a waiter takes over once");
                    own_work(service.oneshot(request), *share_errors)
                };
                Poll::Ready(match ready!(member.poll_outcome(cx, take_over)) {
                    Outcome::Own(ending) => Ending::for_owner(ending),
                    Outcome::Shared(shared) => shared.map_err(Into::into),
                    Outcome::TimedOut(error) => Err(error.into()),
                })
            }
        }
    }
}

opaque_debug!(ResponseFuture<S, Request> where S: Service<Request>);
