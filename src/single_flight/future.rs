use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_util::FutureExt;
use pin_project_lite::pin_project;
use tower::{BoxError, Service, ServiceExt};

use super::ending::{Ending, Shared};
use super::{BoxWork, Member, Outcome, work};
use crate::error::SingleFlightError;
use crate::util::opaque_debug;

// `T` and `F` are parameters because the compiler cannot always prove that `S::Future` is `Send`
// inside an `async` block.
pin_project! {
    /// The future of [`SingleFlight`](super::SingleFlight), around the inner service's future `F`.
    #[must_use = "futures do nothing unless polled"]
    pub struct ResponseFuture<S, Request, T, F> {
        #[pin]
        state: State<S, Request, T, F>,
    }
}

pin_project! {
    #[project = StateProjection]
    enum State<S, Request, T, F> {
        PassedThrough { #[pin] call: F },
        InFlight {
            member: Member<Shared<T>>,
            // What a waiter runs if it takes over.
            own_call: Option<(S, Request)>,
            share_errors: bool,
        },
        Refused { error: SingleFlightError },
    }
}

impl<S, Request, T, F> ResponseFuture<S, Request, T, F> {
    pub(super) fn passed_through(call: F) -> Self {
        Self { state: State::PassedThrough { call } }
    }

    pub(super) fn in_flight(
        member: Member<Shared<T>>,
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

impl<S, Request, T, F> Future for ResponseFuture<S, Request, T, F>
where
    S: Service<Request, Response = T, Future = F> + Send + 'static,
    S::Error: Into<BoxError>,
    F: Future<Output = Result<T, S::Error>> + Send + 'static,
    T: Clone + Send + 'static,
    Request: Send + 'static,
{
    type Output = Result<T, BoxError>;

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

opaque_debug!(ResponseFuture<S, Request, T, F>);
