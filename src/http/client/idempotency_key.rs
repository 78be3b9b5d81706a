use std::task::{Context, Poll};

use http::{HeaderName, HeaderValue, Request};
use tower::{Layer, Service};

use super::has_key;
use crate::http::header::{IDEMPOTENCY_KEY, is_grpc};
use crate::time::Clock;
use crate::util::inner_accessors;

/// Gives each request whose method is not idempotent a random `Idempotency-Key`, a version 4 UUID.
/// A key that the caller set is kept. Put it outside retry, so that all attempts share the key.
///
/// **This makes every POST and PATCH retryable, so use it only for servers that honour the key.**
/// A server that ignores it will do the work twice when a reply is lost.
///
/// A generated key lasts for one call. If you may repeat the call yourself, after a crash or a
/// second click, set a key that is derived from the order. gRPC calls get no key: name their safe
/// methods on the retry layer.
#[derive(Clone, Debug)]
pub struct IdempotencyKeyLayer {
    settings: IdempotencyKeyBuilder,
}

impl IdempotencyKeyLayer {
    /// Sends the key unquoted in `Idempotency-Key`, as Stripe's clients do.
    #[must_use]
    pub fn new() -> Self {
        Self::builder().build()
    }

    /// Like [`new`](Self::new), with settings.
    pub fn builder() -> IdempotencyKeyBuilder {
        IdempotencyKeyBuilder { key_header: IDEMPOTENCY_KEY, quoted: false, clock: Clock::system() }
    }
}

impl Default for IdempotencyKeyLayer {
    fn default() -> Self {
        Self::new()
    }
}

impl<S> Layer<S> for IdempotencyKeyLayer {
    type Service = SetIdempotencyKey<S>;

    fn layer(&self, inner: S) -> SetIdempotencyKey<S> {
        SetIdempotencyKey { inner, settings: self.settings.clone() }
    }
}

/// The settings of an [`IdempotencyKeyLayer`].
#[derive(Clone, Debug)]
#[must_use = "call `build` to get the layer"]
pub struct IdempotencyKeyBuilder {
    key_header: HeaderName,
    quoted: bool,
    clock: Clock,
}

impl IdempotencyKeyBuilder {
    /// The header that carries the key (default `Idempotency-Key`). Give retry the same one.
    pub fn key_header(mut self, name: HeaderName) -> Self {
        self.key_header = name;
        self
    }

    /// Whether the key is in double quotes, as the IETF draft has it (default false).
    pub fn quoted(mut self, quoted: bool) -> Self {
        self.quoted = quoted;
        self
    }

    /// The source of randomness. Under the mini executor's clock, keys follow its seed.
    pub fn clock(mut self, clock: Clock) -> Self {
        self.clock = clock;
        self
    }

    /// Makes the layer.
    #[must_use]
    pub fn build(self) -> IdempotencyKeyLayer {
        IdempotencyKeyLayer { settings: self }
    }

    fn new_key(&self) -> HeaderValue {
        let uuid =
            uuid::Builder::from_random_bytes(self.clock.random_u128().to_le_bytes()).into_uuid();
        let quote = if self.quoted { "\"" } else { "" };
        let mut key =
            HeaderValue::try_from(format!("{quote}{uuid}{quote}")).expect("a UUID is ASCII");
        key.set_sensitive(true);
        key
    }
}

/// The service that [`IdempotencyKeyLayer`] makes.
#[derive(Clone, Debug)]
pub struct SetIdempotencyKey<S> {
    inner: S,
    settings: IdempotencyKeyBuilder,
}

impl<S> SetIdempotencyKey<S> {
    inner_accessors!(S);
}

impl<S: Service<Request<B>>, B> Service<Request<B>> for SetIdempotencyKey<S> {
    type Response = S::Response;
    type Error = S::Error;
    type Future = S::Future;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, mut request: Request<B>) -> S::Future {
        let name = &self.settings.key_header;
        if !request.method().is_idempotent()
            && !has_key(request.headers(), name)
            && !is_grpc(request.headers())
        {
            request.headers_mut().insert(name, self.settings.new_key());
        }
        self.inner.call(request)
    }
}
