use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use http::request::Parts;
use http::{HeaderName, Request, Response};
use http_body::Body as HttpBody;
use tower::Layer;

use super::SingleFlight;
use super::capture::capture;
use super::identity::{SeenBy, ignored_fields};
use super::sharing::Sharing;
use crate::http::header::INCIDENTAL;
use crate::http::server::{Refuser, Scope, UriSource, original_uri_setter, refusal_setter};
use crate::single_flight::{BoxWork, Flights, Settings, flight_counters, flight_setters};

#[derive(Clone, Debug)]
pub(super) struct Rules {
    pub(super) scope: Scope,
    pub(super) uri: UriSource,
    pub(super) ignored: Vec<HeaderName>,
    pub(super) max_response_body: usize,
    pub(super) max_response_wait: Duration,
    pub(super) refuser: Refuser,
}

/// Answers concurrent identical `GET` and `HEAD` requests from one execution.
///
/// Requests are identical when they have the same [`Scope`], method, authority, whole URI and
/// headers, apart from [ignored](SingleFlightBuilder::ignore_header) ones such as trace and request
/// ids. Any other request passes through, as does one with a body, an `Upgrade` or no scope.
///
/// A response is not shared if it sets a cookie, is `private`, `no-store` or `no-cache`, varies on
/// a field in which the waiter differs, is too large or is streaming. The waiters then all run at
/// once. A copy has the status, headers, body and trailers, less hop-by-hop and rate-limit fields
/// and an echo of the first request's id. It has no extensions.
///
/// The layer judges the response as it sees it. Middleware that adds cookies or `Cache-Control` on
/// the handler's behalf, such as a session layer, must be inside it.
///
/// If the first client disconnects, the waiters drive its handler on. After an inner error, a panic
/// or a body that breaks off, one waiter runs its own request. A 5xx is a response like any other.
///
/// ```
/// use axum::{Router, routing::get};
/// use http::header::AUTHORIZATION;
/// use tower_steady::http::server::{Scope, SingleFlightLayer};
///
/// let for_anybody = SingleFlightLayer::new(Scope::public());
/// let for_one_caller = SingleFlightLayer::new(Scope::header(AUTHORIZATION));
/// let app: Router = Router::new()
///     .route("/rates", get(|| async { "1.08" }).layer(for_anybody))
///     .route("/balance", get(|| async { "42" }).layer(for_one_caller));
/// ```
#[derive(Clone)]
pub struct SingleFlightLayer {
    pub(super) flights: Arc<Flights<Sharing>>,
    pub(super) rules: Arc<Rules>,
}

impl SingleFlightLayer {
    /// Shares responses within `scope`.
    #[must_use]
    pub fn new(scope: Scope) -> Self {
        Self::builder(scope).build()
    }

    /// Like [`new`](Self::new), with more settings.
    pub fn builder(scope: Scope) -> SingleFlightBuilder {
        let rules = Rules {
            scope,
            uri: UriSource::default(),
            ignored: INCIDENTAL.map(HeaderName::from_static).into(),
            max_response_body: 1 << 20,
            max_response_wait: Duration::from_secs(1),
            refuser: Refuser::default(),
        };
        SingleFlightBuilder { settings: Settings::default(), rules }
    }

    flight_counters!(flights);

    pub(super) fn mark_seen<R>(&self, mut request: Request<R>) -> Request<R> {
        request.extensions_mut().get_or_insert_default::<SeenBy>().0.push(self.id());
        request
    }

    pub(super) fn has_seen(&self, request: &Parts) -> bool {
        request.extensions.get().is_some_and(|SeenBy(layers)| layers.contains(&self.id()))
    }

    fn id(&self) -> usize {
        Arc::as_ptr(&self.flights).addr()
    }

    /// The work of a flight: what `call` does with `request`.
    pub(super) fn own_work<R, F, B, E>(
        &self,
        request: Request<R>,
        call: impl FnOnce(Request<R>) -> F,
    ) -> BoxWork<Sharing>
    where
        F: Future<Output = Result<Response<B>, E>> + Send + 'static,
        B: HttpBody<Error: Send> + Send + 'static,
        E: Send + 'static,
    {
        let asked_with = ignored_fields(request.headers(), &self.rules.ignored);
        let clock = self.flights.settings.hooks.clock.clone();
        capture(call(self.mark_seen(request)), asked_with, self.rules.clone(), clock)
    }
}

impl<S> Layer<S> for SingleFlightLayer {
    type Service = SingleFlight<S>;

    fn layer(&self, inner: S) -> SingleFlight<S> {
        SingleFlight::new(inner, self.clone())
    }
}

impl fmt::Debug for SingleFlightLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SingleFlightLayer")
            .field("settings", &self.flights.settings)
            .field("rules", &self.rules)
            .finish()
    }
}

/// The settings of a [`SingleFlightLayer`].
#[derive(Clone, Debug)]
#[must_use = "call `build` to get the layer"]
pub struct SingleFlightBuilder {
    settings: Settings,
    rules: Rules,
}

impl SingleFlightBuilder {
    flight_setters!();
    refusal_setter!(rules.refuser);
    original_uri_setter!(rules.uri);

    /// Lets identical requests differ in one more header. The handler must not depend on it, unless
    /// it names the header in `Vary`.
    ///
    /// Already ignored are `Connection`, `Keep-Alive`, `Request-Id`, `X-Request-Id`,
    /// `X-Correlation-Id`, and the trace headers of W3C, B3, Jaeger, Sentry, AWS and Google Cloud.
    /// Behind a proxy you will usually add `X-Forwarded-For`.
    pub fn ignore_header(mut self, name: HeaderName) -> Self {
        self.rules.ignored.push(name);
        self
    }

    /// The largest response body that is shared, in bytes. The default is 1 MiB.
    pub fn max_response_body(mut self, bytes: usize) -> Self {
        self.rules.max_response_body = bytes;
        self
    }

    /// How long after its head a response's body may take and still be shared. The default is 1 s.
    ///
    /// The first caller gets nothing until then, except of `text/event-stream`, which is never held.
    pub fn max_response_wait(mut self, wait: Duration) -> Self {
        self.rules.max_response_wait = wait;
        self
    }

    /// Makes the layer.
    #[must_use]
    pub fn build(self) -> SingleFlightLayer {
        SingleFlightLayer { flights: Flights::new(self.settings), rules: Arc::new(self.rules) }
    }
}
