use std::any::{Any, TypeId};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderName, Method, response};
use tower::Layer;

use super::Idempotency;
use crate::http::StoredResponse;
use crate::http::header::IDEMPOTENCY_KEY;
use crate::http::server::{Refuser, Scope, UriSource, original_uri_setter, refusal_setter};
use crate::idempotency::engine::{Engine, Settings, engine_setters, operator_methods};
use crate::idempotency::{IdempotencyStore, Verdict};
use crate::spawn::Spawner;

pub(super) struct Shared {
    pub(super) engine: Arc<Engine<StoredResponse>>,
    pub(super) rules: Rules,
}

pub(super) struct Rules {
    pub(super) store_type: TypeId,
    pub(super) scope: Scope,
    pub(super) header: HeaderName,
    pub(super) methods: Vec<Method>,
    pub(super) require_key: bool,
    pub(super) max_request_body: usize,
    pub(super) max_response_body: usize,
    pub(super) max_response_wait: Duration,
    pub(super) verdict: Box<dyn Fn(&response::Parts) -> Verdict + Send + Sync>,
    pub(super) uri: UriSource,
    pub(super) refuser: Refuser,
}

/// Runs a handler once for each `Idempotency-Key`, and replays its response to duplicates.
///
/// ```
/// use axum::{Router, routing::post};
/// use http::{Request, header::AUTHORIZATION};
/// use tower::ServiceExt;
/// use tower_steady::http::server::{IdempotencyLayer, Scope};
/// use tower_steady::{idempotency::MemoryStore, spawn::Spawner};
///
/// // `Spawner::tokio()` with the feature `tokio`.
/// let spawner = Spawner::new(|task| drop(tokio::spawn(task)));
/// let once = IdempotencyLayer::new(MemoryStore::new(), Scope::header(AUTHORIZATION), spawner);
/// let app = Router::new().route("/charges", post(async || "charged").layer(once));
///
/// let send = || {
///     let request = Request::post("/charges")
///         .header("Authorization", "Bearer sk_test")
///         .header("Idempotency-Key", "order-7");
///     let response = app.clone().oneshot(request.body(String::new()).unwrap());
///     tower_steady::testing::block_on(response).unwrap()
/// };
/// assert!(!send().headers().contains_key("Idempotent-Replayed"));
/// assert_eq!(send().headers()["Idempotent-Replayed"], "true");
/// ```
///
/// | Request | Answer |
/// |---|---|
/// | a key that is malformed, or required and missing | 400 |
/// | a key but no [`Scope`] | 401 |
/// | a body over the limit | 413 |
/// | the key was used with another method, path, query or body | 422 |
/// | the first request is still running | 409 with `Retry-After` |
/// | the first response was too large or too slow to keep | 410 |
/// | the first request's outcome is unknown | 500 with `X-Should-Retry: false` |
/// | the store is full or down | 503 with `Retry-After` |
///
/// The handler runs in none of these cases. When it does, it finds an
/// [`IdempotencyKey`](super::IdempotencyKey) in the request's extensions, and may put a [`Verdict`]
/// in its response's to overrule [the rule](IdempotencyBuilder::verdict). The record is written
/// before the response is sent. To [`lookup`](Self::lookup) or
/// [clear](Self::clear_abandoned) a key, name it with its scope:
/// `Key::scoped(account, "order-7")`, or [`Scope::key`].
///
/// Put authentication, rate limits, timeouts and compression outside this layer. Readiness and
/// cancellation are as for [the generic layer](crate::idempotency). An error from the inner service
/// passes through and releases the key, unless it [tells of a timeout](Verdict::of_error).
#[derive(Clone)]
pub struct IdempotencyLayer {
    shared: Arc<Shared>,
}

impl IdempotencyLayer {
    /// Keeps responses in `store`, apart for each `scope`. `spawner` finishes a handler whose
    /// client has disconnected, so that the retry gets its response.
    #[must_use]
    pub fn new(
        store: impl IdempotencyStore<StoredResponse>,
        scope: Scope,
        spawner: Spawner,
    ) -> Self {
        Self::builder(store, scope, spawner).build()
    }

    /// Like [`new`](Self::new), with more settings.
    pub fn builder(
        store: impl IdempotencyStore<StoredResponse>,
        scope: Scope,
        spawner: Spawner,
    ) -> IdempotencyBuilder {
        let store_type = store.type_id();
        let defaults = Settings::new(store, StoredResponse::heap_size);
        IdempotencyBuilder {
            settings: Settings {
                spawner,
                max_wait: Duration::ZERO,
                detached_panic_verdict: Verdict::Unknown,
                ..defaults
            },
            rules: Rules {
                store_type,
                scope,
                header: IDEMPOTENCY_KEY,
                methods: vec![Method::POST, Method::PATCH],
                require_key: false,
                max_request_body: 2 << 20,
                max_response_body: 1 << 20,
                max_response_wait: Duration::from_secs(1),
                verdict: Box::new(Verdict::of_response),
                uri: UriSource::default(),
                refuser: Refuser::default(),
            },
        }
    }

    operator_methods!(StoredResponse, shared.engine);
}

impl<S> Layer<S> for IdempotencyLayer {
    type Service = Idempotency<S>;

    fn layer(&self, inner: S) -> Idempotency<S> {
        Idempotency::new(inner, self.shared.clone())
    }
}

/// The settings of an [`IdempotencyLayer`].
#[derive(Debug)]
#[must_use = "call `build` to get the layer"]
pub struct IdempotencyBuilder {
    settings: Settings<StoredResponse>,
    rules: Rules,
}

impl IdempotencyBuilder {
    /// Refuses a request without a key with 400 (default `false`: it passes through).
    pub fn require_key(mut self, required: bool) -> Self {
        self.rules.require_key = required;
        self
    }

    /// The header that holds the key (default `Idempotency-Key`).
    pub fn key_header(mut self, name: HeaderName) -> Self {
        self.rules.header = name;
        self
    }

    /// The methods that the layer applies to (default POST and PATCH). Others pass through.
    pub fn methods(mut self, methods: impl IntoIterator<Item = Method>) -> Self {
        self.rules.methods = methods.into_iter().collect();
        self
    }

    /// How long a duplicate waits for the first request's response before it gets 409 (default
    /// zero).
    pub fn max_wait(mut self, max: Duration) -> Self {
        self.settings.max_wait = max;
        self
    }

    /// The largest body of a request with a key (default 2 MiB). A larger one gets 413, and is
    /// not read to its end.
    pub fn max_request_body(mut self, bytes: usize) -> Self {
        self.rules.max_request_body = bytes;
        self
    }

    /// The largest response body that is kept (default 1 MiB). A larger one reaches the first
    /// caller whole, and its duplicates get 410.
    pub fn max_response_body(mut self, bytes: usize) -> Self {
        self.rules.max_response_body = bytes;
        self
    }

    /// How long a response's body may go on streaming and still be kept (default 1 second). A
    /// slower one reaches the first caller whole, and its duplicates get 410.
    pub fn max_response_wait(mut self, max: Duration) -> Self {
        self.rules.max_response_wait = max;
        self
    }

    /// Replaces the rule that judges each response (default [`Verdict::of_response`]).
    /// [`Verdict::stripe_rule`] and [`Verdict::draft_rule`] keep errors too.
    pub fn verdict(
        mut self,
        rule: impl Fn(&response::Parts) -> Verdict + Send + Sync + 'static,
    ) -> Self {
        self.rules.verdict = Box::new(rule);
        self
    }

    refusal_setter!(rules.refuser);
    original_uri_setter!(rules.uri);
    engine_setters!(settings);

    /// Makes the layer.
    #[must_use]
    pub fn build(self) -> IdempotencyLayer {
        let engine = Engine::new(self.settings);
        IdempotencyLayer { shared: Arc::new(Shared { engine, rules: self.rules }) }
    }
}

impl fmt::Debug for IdempotencyLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Shared { engine, rules } = &*self.shared;
        f.debug_tuple("IdempotencyLayer").field(engine).field(rules).finish()
    }
}

impl fmt::Debug for Rules {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rules")
            .field("scope", &self.scope)
            .field("header", &self.header)
            .field("methods", &self.methods)
            .field("require_key", &self.require_key)
            .finish_non_exhaustive()
    }
}
