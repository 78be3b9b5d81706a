//! One request and its response, as work for the idempotency engine.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use http::{Request, Response, response};
use http_body::Body as HttpBody;
use parking_lot::Mutex;
use pin_project_lite::pin_project;
use tower::{BoxError, Service};

use super::layer::Shared;
use crate::http::{Body, Buffering, ReadBody, StoredResponse};
use crate::idempotency::engine::{Ending, Job, Judged, ReadyService, Work};
use crate::idempotency::{Claim, Run};

pub(super) type Answer<R> = Result<Response<Body<R>>, BoxError>;

/// Holds the request until the engine starts it, so that one that it refuses can still be sent.
pub(super) type Unsent<B> = Arc<Mutex<Option<Request<B>>>>;

pub(super) struct Exchange<S, B> {
    pub(super) inner: ReadyService<S>,
    pub(super) request: Unsent<B>,
    pub(super) shared: Arc<Shared>,
}

impl<S, B, R> Work<StoredResponse> for Exchange<S, B>
where
    S: Service<Request<B>, Response = Response<R>, Error: Into<BoxError>> + Clone,
    R: HttpBody,
{
    type Job = Receiving<S::Future, R>;

    fn stand_by(&mut self) {
        self.inner.stand_by();
    }

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Answer<R>>> {
        self.inner.poll_ready(cx).map_err(|error| Err(error.into()))
    }

    fn start(mut self, _: &Claim, _: Run) -> Self::Job {
        let request = self.request.lock().take().expect("work starts once");
        Receiving { call: self.inner.service.call(request), reading: None, shared: self.shared }
    }
}

pin_project! {
    pub(super) struct Receiving<F, R> {
        #[pin]
        call: F,
        reading: Option<(response::Parts, ReadBody<R>)>,
        shared: Arc<Shared>,
    }
}

impl<F, R, E> Job<StoredResponse> for Receiving<F, R>
where
    F: Future<Output = Result<Response<R>, E>>,
    E: Into<BoxError>,
    R: HttpBody,
{
    type Output = Answer<R>;

    fn poll_job(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Judged<StoredResponse, Answer<R>>> {
        let this = self.project();
        if this.reading.is_none() {
            let (head, body) = match ready!(this.call.poll(cx)) {
                Ok(response) if response.status().is_success() => response.into_parts(),
                failed => {
                    let output = failed.map(|response| response.map(Body::new)).map_err(Into::into);
                    return Poll::Ready(Judged { ending: Ending::Release, output });
                }
            };
            let terms = &this.shared.terms;
            let deadline = terms.clock.sleep(terms.max_response_wait);
            *this.reading =
                Some((head, ReadBody::new(body, terms.max_response_body).until(deadline)));
        }
        let read = ready!(Pin::new(&mut this.reading.as_mut().expect("set above").1).poll(cx));
        let (head, _) = this.reading.take().expect("set above");
        let ending = match &read {
            Buffering::Complete(body) => Ending::Keep(Some(StoredResponse::new(&head, body))),
            _ => Ending::Release,
        };
        Poll::Ready(Judged { ending, output: Ok(Response::from_parts(head, read.into_body())) })
    }

    /// Asked only about a panic, after which the request may be sent again either way.
    fn has_returned(&self) -> bool {
        false
    }
}
