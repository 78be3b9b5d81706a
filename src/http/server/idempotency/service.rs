use std::fmt;
use std::sync::Arc;
use std::task::{Context, Poll};

use http::request::Parts;
use http::{HeaderValue, Request, Response};
use http_body::Body as HttpBody;
use tower::Service;

use super::handler::Keyed;
use super::key::read_key;
use super::layer::Shared;
use super::{IdempotencyFuture, IdempotencyKey};
use crate::http::Body;
use crate::http::server::{Refusal, RefusalKind};
use crate::idempotency::engine::ReadyService;
use crate::key::Key;
use crate::util::inner_accessors;

/// The service that [`IdempotencyLayer`](super::IdempotencyLayer) makes.
#[derive(Clone)]
pub struct Idempotency<S> {
    inner: S,
    shared: Arc<Shared>,
}

impl<S> Idempotency<S> {
    pub(super) fn new(inner: S, shared: Arc<Shared>) -> Self {
        Self { inner, shared }
    }

    inner_accessors!(S);

    /// The key as text and with its scope, or `None` if the request passes through.
    fn key_of(&self, head: &Parts) -> Result<Option<(HeaderValue, Key)>, Refusal> {
        let rules = &self.shared.rules;
        if !rules.methods.contains(&head.method) {
            return Ok(None);
        }
        let name = &rules.header;
        let text = match read_key(&head.headers, name) {
            Ok(Some(text)) => text,
            Ok(None) if !rules.require_key => return Ok(None),
            Ok(None) => {
                let detail = format!("The {name} header is required.");
                return Err(Refusal::new(RefusalKind::KeyMissing).with_detail(detail));
            }
            Err(problem) => {
                let detail = format!("The {name} header {problem}.");
                return Err(Refusal::new(RefusalKind::KeyMalformed).with_detail(detail));
            }
        };
        let key = rules.scope.key(head, &text).ok_or_else(|| rules.scope.refusal())?;
        // Applied to both a router and its route, the layer would find itself still running. But a
        // layer further out that keeps records in memory cannot stand in for one on a database.
        let outer = head.extensions.get::<IdempotencyKey>();
        let held = outer.is_some_and(|it| it.key == key && it.store_type == rules.store_type);
        Ok((!held).then_some((text, key)))
    }
}

impl<S, B, R> Service<Request<B>> for Idempotency<S>
where
    S: Service<Request<Body<B>>, Response = Response<R>> + Clone,
    S::Future: Send + 'static,
    S::Error: fmt::Debug + 'static,
    B: HttpBody,
    R: HttpBody + Send + 'static,
{
    type Response = Response<Body<R>>;
    type Error = S::Error;
    type Future = IdempotencyFuture<S, B, R, S::Error, S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let (head, body) = request.into_parts();
        let Some(key) = self.key_of(&head).transpose() else {
            let request = Request::from_parts(head, Body::new(body));
            return IdempotencyFuture::passing(self.inner.call(request));
        };
        // Taken for a refusal too, or this instance would keep a permit that it does not use.
        let inner = ReadyService::take(&mut self.inner);
        let shared = self.shared.clone();
        match key {
            Ok((text, key)) => {
                IdempotencyFuture::keyed(Box::new(Keyed { inner, head, text }), key, body, shared)
            }
            Err(refusal) => IdempotencyFuture::invalid(refusal, shared),
        }
    }
}

impl<S: fmt::Debug> fmt::Debug for Idempotency<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Idempotency")
            .field("inner", &self.inner)
            .field("rules", &self.shared.rules)
            .finish_non_exhaustive()
    }
}
