use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::{Request, Response};
use http_body::Body as HttpBody;
use pin_project_lite::pin_project;
use tower::Service;

use super::admitted::Admitted;
use super::layer::Shared;
use crate::http::Body;
use crate::rate_limit::Deciding;
use crate::util::opaque_debug;

pin_project! {
    /// The future of [`RateLimit`](super::RateLimit), around the inner service's future `F`.
    #[must_use = "futures do nothing unless polled"]
    pub struct RateLimitFuture<S, R, F> {
        #[pin]
        state: State<S, R, F>,
        admitted: Admitted,
    }
}

// Everything but an immediate admit is boxed, so that the common future is small to move.
pin_project! {
    #[project = StateProjection]
    #[project_replace = OwnedState]
    enum State<S, R, F> {
        Called { #[pin] call: F },
        Deciding { deciding: Box<Deciding>, held: Box<Held<S, R>> },
        Readying { held: Box<Held<S, R>> },
        Refused { response: Box<Response<Bytes>> },
        Done,
    }
}

struct Held<S, R> {
    shared: Arc<Shared>,
    inner: S,
    request: Request<R>,
}

impl<S, R, F> RateLimitFuture<S, R, F> {
    #[inline]
    pub(super) fn called(call: F, admitted: Admitted) -> Self {
        Self { state: State::Called { call }, admitted }
    }

    pub(super) fn refused(response: Response<Bytes>) -> Self {
        Self {
            state: State::Refused { response: Box::new(response) },
            admitted: Admitted::default(),
        }
    }

    pub(super) fn deciding(
        deciding: Box<Deciding>,
        shared: Arc<Shared>,
        inner: S,
        request: Request<R>,
    ) -> Self {
        let held = Box::new(Held { shared, inner, request });
        Self { state: State::Deciding { deciding, held }, admitted: Admitted::default() }
    }
}

impl<S, R, F, B> Future for RateLimitFuture<S, R, F>
where
    S: Service<Request<R>, Response = Response<B>, Future = F>,
    F: Future<Output = Result<Response<B>, S::Error>>,
    B: HttpBody,
{
    type Output = Result<Response<Body<B>>, S::Error>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        loop {
            let this = self.as_mut().project();
            if let StateProjection::Called { call } = this.state.project() {
                if this.admitted.adds_nothing() {
                    return call.poll(cx).map_ok(|response| response.map(Body::new));
                }
                let response = ready!(call.poll(cx))?;
                return Poll::Ready(Ok(std::mem::take(this.admitted)
                    .finish(response)
                    .map(Body::new)));
            }
            if let Some(refusal) = ready!(self.as_mut().poll_step(cx))? {
                return Poll::Ready(Ok(refusal.map(Body::from)));
            }
        }
    }
}

impl<S: Service<Request<R>, Future = F>, R, F> RateLimitFuture<S, R, F> {
    /// Takes one step towards the inner call, or gives the refusal.
    #[inline(never)]
    fn poll_step(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Option<Response<Bytes>>, S::Error>> {
        let mut this = self.project();
        let verdict = match this.state.as_mut().project() {
            StateProjection::Readying { held } => Ok(ready!(held.inner.poll_ready(cx))?),
            StateProjection::Deciding { deciding, .. } => ready!(deciding.poll(cx)),
            _ => Ok(()),
        };
        Poll::Ready(Ok(match (this.state.as_mut().project_replace(State::Done), verdict) {
            (OwnedState::Deciding { deciding, held }, Ok(())) => {
                *this.admitted = Admitted::new(&held.shared, deciding.checks());
                this.state.set(State::Readying { held });
                None
            }
            (OwnedState::Readying { mut held }, _) => {
                this.state.set(State::Called { call: held.inner.call(held.request) });
                None
            }
            (OwnedState::Deciding { deciding, held }, Err(error)) => {
                let (request, _) = held.request.into_parts();
                Some(held.shared.refuse_over_limit(&error, deciding.checks(), &request))
            }
            (OwnedState::Refused { response }, _) => Some(*response),
            _ => panic!("polled after completion"),
        }))
    }
}

opaque_debug!(RateLimitFuture<S, R, F>);
