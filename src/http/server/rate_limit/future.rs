use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::{Request, Response};
use http_body::Body as HttpBody;
use pin_project_lite::pin_project;
use tower::util::Oneshot;
use tower::{Service, ServiceExt};

use super::fields::Report;
use super::layer::Shared;
use crate::http::Body;
use crate::rate_limit::Deciding;
use crate::util::opaque_debug;

pin_project! {
    /// The future of [`RateLimit`](super::RateLimit).
    #[must_use = "futures do nothing unless polled"]
    pub struct RateLimitFuture<S: Service<Request<R>>, R> {
        #[pin]
        state: State<S, R>,
        report: Option<Box<Report>>,
    }
}

// Everything but an immediate admit is boxed, so that the common future is small to move.
pin_project! {
    #[project = StateProjection]
    #[project_replace = OwnedState]
    enum State<S: Service<Request<R>>, R> {
        Called { #[pin] call: S::Future },
        Deciding { deciding: Box<Deciding>, held: Box<Held<S, R>> },
        Resumed { call: Pin<Box<Oneshot<S, Request<R>>>> },
        Refused { response: Box<Response<Bytes>> },
        Done,
    }
}

struct Held<S, R> {
    shared: Arc<Shared>,
    inner: S,
    request: Request<R>,
}

impl<S: Service<Request<R>>, R> RateLimitFuture<S, R> {
    #[inline]
    pub(super) fn called(call: S::Future, report: Option<Box<Report>>) -> Self {
        Self { state: State::Called { call }, report }
    }

    pub(super) fn refused(response: Response<Bytes>) -> Self {
        Self { state: State::Refused { response: Box::new(response) }, report: None }
    }

    pub(super) fn deciding(
        deciding: Box<Deciding>,
        shared: Arc<Shared>,
        inner: S,
        request: Request<R>,
    ) -> Self {
        let held = Box::new(Held { shared, inner, request });
        Self { state: State::Deciding { deciding, held }, report: None }
    }
}

impl<S, R, B> Future for RateLimitFuture<S, R>
where
    S: Service<Request<R>, Response = Response<B>>,
    B: HttpBody,
{
    type Output = Result<Response<Body<B>>, S::Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        let mut response = loop {
            let verdict = match this.state.as_mut().project() {
                StateProjection::Called { call } => break ready!(call.poll(cx))?,
                StateProjection::Resumed { call } => break ready!(call.as_mut().poll(cx))?,
                StateProjection::Deciding { deciding, .. } => ready!(deciding.poll(cx)),
                StateProjection::Refused { .. } | StateProjection::Done => Ok(()),
            };
            let refusal = match (this.state.as_mut().project_replace(State::Done), verdict) {
                (OwnedState::Deciding { deciding, held }, Ok(())) => {
                    let Held { shared, inner, request } = *held;
                    *this.report = Report::new(&shared, deciding.checks());
                    this.state.set(State::Resumed { call: Box::pin(inner.oneshot(request)) });
                    continue;
                }
                (OwnedState::Deciding { deciding, held }, Err(error)) => {
                    held.shared.refuse_over_limit(&error, deciding.checks(), held.request.headers())
                }
                (OwnedState::Refused { response }, _) => *response,
                _ => panic!("polled after completion"),
            };
            return Poll::Ready(Ok(refusal.map(Body::from)));
        };
        if let Some(report) = this.report.take() {
            let (mut head, body) = response.into_parts();
            report.write(&mut head);
            response = Response::from_parts(head, body);
        }
        Poll::Ready(Ok(response.map(Body::new)))
    }
}

opaque_debug!(RateLimitFuture<S, R> where S: Service<Request<R>>);
