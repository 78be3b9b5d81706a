//! The route and the requests of the idempotency rows.

use std::cell::Cell;

use axum::Router;
use axum::body::Body;
use axum::routing::post;
use bytes::Bytes;
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{HeaderName, HeaderValue, Request};
use http_body_util::BodyExt;
use tower::Service;
use tower_steady::http::StoredResponse;
use tower_steady::http::server::{IdempotencyLayer, Scope};
use tower_steady::idempotency::IdempotencyStore;
use tower_steady::spawn::Spawner;
use tower_steady::testing::yield_times;
use uuid::Uuid;

/// The body of the request, and that of the response.
pub(crate) static BODY: [u8; 200] = [b'x'; 200];

thread_local! {
    static RUNS: Cell<usize> = const { Cell::new(0) };
    /// How often the handler waits, as one that calls a provider does.
    pub(crate) static WAITS: Cell<u32> = const { Cell::new(0) };
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Call {
    First,
    Replay,
}

impl Call {
    /// Checks that the handler ran for each of `count` first calls, and for no replay.
    pub(crate) fn check<T>(self, count: usize, send: impl FnOnce() -> T) -> T {
        RUNS.set(0);
        let output = send();
        assert_eq!(RUNS.get(), if self == Self::First { count } else { 0 }, "runs of the handler");
        output
    }
}

pub(crate) fn route() -> Router {
    let charge = async |order: Bytes| {
        assert_eq!(order.len(), BODY.len());
        RUNS.set(RUNS.get() + 1);
        yield_times(WAITS.get()).await;
        ([(CONTENT_TYPE, HeaderValue::from_static("application/json"))], &BODY[..])
    };
    Router::new().route("/charges", post(charge))
}

pub(crate) fn ours(store: impl IdempotencyStore<StoredResponse>) -> Router {
    let spawner = Spawner::new(|task| drop(tokio::spawn(task)));
    let once = IdempotencyLayer::new(store, Scope::header(AUTHORIZATION), spawner);
    // Without `with_state`, which `axum::serve` calls, axum makes a route's service for each call.
    route().layer(once).with_state(())
}

/// One client's charge, with a key of its own.
pub(crate) struct Charge {
    credential: (HeaderName, HeaderValue),
    key: HeaderValue,
}

impl Charge {
    pub(crate) fn new(credential: (HeaderName, HeaderValue)) -> Self {
        Self { credential, key: Uuid::new_v4().to_string().try_into().unwrap() }
    }

    pub(crate) fn with_token() -> Self {
        let token = format!("Bearer {}", Uuid::new_v4().simple());
        Self::new((AUTHORIZATION, token.try_into().unwrap()))
    }

    pub(crate) fn request(&self) -> Request<Body> {
        Request::post("/charges")
            .header(&self.credential.0, &self.credential.1)
            .header("idempotency-key", &self.key)
            .header(CONTENT_TYPE, "application/json")
            .body(Body::from(&BODY[..]))
            .unwrap()
    }
}

/// Sends a request and reads its response to the end. A `Router` is always ready.
pub(crate) fn send(app: &mut Router, request: Request<Body>) -> impl Future<Output = ()> + use<> {
    let response = app.call(request);
    async move {
        let response = response.await.unwrap();
        assert_eq!(response.status(), 200);
        assert_eq!(response.into_body().collect().await.unwrap().to_bytes(), BODY[..]);
    }
}
