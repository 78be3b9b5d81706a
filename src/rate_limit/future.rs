use std::pin::Pin;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;
use tower::{BoxError, Service};

use super::limiter::Deciding;
use crate::error::RateLimitError;
use crate::util::opaque_debug;

pin_project! {
    /// The future of [`RateLimit`](super::RateLimit).
    #[must_use = "futures do nothing unless polled"]
    // As `S::Future` in a field, `F` would keep rustc from proving some callers' tasks `Send`.
    pub struct ResponseFuture<S, Request, F> {
        #[pin]
        state: State<S, Request, F>,
    }
}

pin_project! {
    #[project = StateProjection]
    #[project_replace = OwnedState]
    enum State<S, Request, F> {
        // Waits for the verdict while there is one to come, and then for readiness.
        Waiting { deciding: Option<Box<Deciding>>, inner: S, request: Request },
        Called { #[pin] call: F },
        Failed { error: BoxError },
        Done,
    }
}

impl<S, Request, F> ResponseFuture<S, Request, F> {
    pub(super) fn called(call: F) -> Self {
        Self { state: State::Called { call } }
    }

    pub(super) fn refused(refusal: RateLimitError) -> Self {
        Self { state: State::Failed { error: refusal.into() } }
    }

    pub(super) fn deciding(deciding: Box<Deciding>, inner: S, request: Request) -> Self {
        Self { state: State::Waiting { deciding: Some(deciding), inner, request } }
    }
}

impl<S, Request> Future for ResponseFuture<S, Request, S::Future>
where
    S: Service<Request>,
    S::Error: Into<BoxError>,
{
    type Output = Result<S::Response, BoxError>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut state = self.project().state;
        loop {
            let outcome = match state.as_mut().project() {
                StateProjection::Called { call } => return call.poll(cx).map_err(Into::into),
                StateProjection::Waiting { deciding, inner, .. } => {
                    ready!(poll_admitted(deciding, inner, cx))
                }
                StateProjection::Failed { .. } | StateProjection::Done => Ok(()),
            };
            match (state.as_mut().project_replace(State::Done), outcome) {
                (_, Err(error)) | (OwnedState::Failed { error }, _) => {
                    return Poll::Ready(Err(error));
                }
                (OwnedState::Waiting { mut inner, request, .. }, Ok(())) => {
                    state.set(State::Called { call: inner.call(request) });
                }
                _ => panic!("polled after completion"),
            }
        }
    }
}

fn poll_admitted<S: Service<Request, Error: Into<BoxError>>, Request>(
    deciding: &mut Option<Box<Deciding>>,
    inner: &mut S,
    cx: &mut Context<'_>,
) -> Poll<Result<(), BoxError>> {
    if let Some(verdict) = deciding {
        ready!(verdict.poll(cx))?;
        *deciding = None;
    }
    inner.poll_ready(cx).map_err(Into::into)
}

opaque_debug!(ResponseFuture<S, Request, F>);
