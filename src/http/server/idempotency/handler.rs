//! The inner service as the engine's work: calling it, judging its response and reading its body.

use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use http::{HeaderValue, Request, Response, request, response};
use http_body::Body as HttpBody;
use pin_project_lite::pin_project;
use tower::Service;

use super::IdempotencyKey;
use super::layer::Shared;
use crate::http::{Body, Buffered, Buffering, ReadBody, StoredResponse};
use crate::idempotency::engine::{Ending, Job, Judged, ReadyService, Work};
use crate::idempotency::{Claim, Run, Verdict};

/// A request with a key, less its body.
pub(super) struct Keyed<S> {
    pub(super) inner: ReadyService<S>,
    pub(super) head: request::Parts,
    pub(super) text: HeaderValue,
}

pub(super) struct Handler<S, B> {
    pub(super) request: Box<Keyed<S>>,
    pub(super) body: Buffered,
    pub(super) shared: Arc<Shared>,
    pub(super) body_type: PhantomData<fn(B)>,
}

impl<S, B, R> Work<StoredResponse> for Handler<S, B>
where
    S: Service<Request<Body<B>>, Response = Response<R>, Error: fmt::Debug + 'static> + Clone,
    B: HttpBody,
    R: HttpBody,
{
    type Job = Handling<S::Future, R>;

    fn stand_by(&mut self) {
        self.request.inner.stand_by();
    }

    fn poll_ready(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Result<Response<Body<R>>, S::Error>>> {
        self.request.inner.poll_ready(cx).map_err(Err)
    }

    fn start(self, claim: &Claim, run: Run) -> Self::Job {
        let Keyed { mut inner, mut head, text } = *self.request;
        let store_type = self.shared.rules.store_type;
        let key = IdempotencyKey { text, key: claim.key().clone(), run, store_type };
        head.extensions.insert(key);
        let request = Request::from_parts(head, Body::buffered(self.body));
        Handling { call: Some(inner.service.call(request)), reading: None, shared: self.shared }
    }
}

pin_project! {
    pub(super) struct Handling<F, R> {
        #[pin]
        call: Option<F>,
        reading: Option<(response::Parts, ReadBody<R>)>,
        shared: Arc<Shared>,
    }
}

impl<F, R, E> Job<StoredResponse> for Handling<F, R>
where
    F: Future<Output = Result<Response<R>, E>>,
    R: HttpBody,
    E: fmt::Debug + 'static,
{
    type Output = Result<Response<Body<R>>, E>;

    fn poll_job(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Judged<StoredResponse, Self::Output>> {
        let mut this = self.project();
        let not_kept = |verdict, output| Judged { ending: Ending::new(verdict, || None), output };
        if let Some(call) = this.call.as_mut().as_pin_mut() {
            let result = ready!(call.poll(cx));
            this.call.set(None);
            let (head, body) = match result {
                Ok(response) => response.into_parts(),
                Err(error) => {
                    return Poll::Ready(not_kept(Verdict::of_any_error(&error), Err(error)));
                }
            };
            let Shared { engine, rules } = &**this.shared;
            let verdict = head.extensions.get().copied().unwrap_or_else(|| (rules.verdict)(&head));
            if verdict != Verdict::Keep {
                let response = Response::from_parts(head, Body::new(body));
                return Poll::Ready(not_kept(verdict, Ok(response)));
            }
            let deadline = engine.clock().sleep(rules.max_response_wait);
            *this.reading =
                Some((head, ReadBody::new(body, rules.max_response_body).until(deadline)));
        }

        let (_, read) = this.reading.as_mut().expect("polled after completion");
        let body = ready!(Pin::new(read).poll(cx));
        let (head, _) = this.reading.take().expect("it was there above");
        let stored = match &body {
            Buffering::Complete(whole) => Some(StoredResponse::new(&head, whole)),
            _ => None,
        };
        let output = Ok(Response::from_parts(head, body.into_body()));
        Poll::Ready(Judged { ending: Ending::Keep(stored), output })
    }

    fn has_returned(&self) -> bool {
        self.call.is_none()
    }
}
