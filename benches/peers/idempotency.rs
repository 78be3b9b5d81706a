//! A keyed request through a `Router`, with the records in memory.

use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::routing::post;
use axum_idempotent::{IdempotentLayer, IdempotentOptions};
use http::Request;
use http::header::{COOKIE, SET_COOKIE};
use ruts::store::Ttl;
use ruts::store::moka::MokaStore;
use ruts::{CookieOptions, Session, SessionLayer};
use tower::Service;
use tower_cookies::CookieManagerLayer;
use tower_steady::idempotency::MemoryStore;

use crate::charges::{self, Call, Charge, send};
use crate::harness::{Comparison, Pick, Row, Sample, runtime, time};

pub(crate) const ROWS: &[Row] = &[
    ("idempotency-first", || compare(Call::First)),
    ("idempotency-replay", || compare(Call::Replay)),
    ("idempotency-waits", with_a_handler_that_waits),
];

/// Each sends one key, because the peer's write takes longer with every record in the session.
const CLIENTS: usize = 1000;

/// Only work that waits needs a timer for its lease.
fn with_a_handler_that_waits() -> Comparison {
    charges::WAITS.set(1);
    let comparison = compare(Call::First);
    charges::WAITS.set(0);
    comparison
}

fn compare(call: Call) -> Comparison {
    let by_key = IdempotentOptions::default().use_idempotency_key_header(None, true);
    let with_tokens = |app| (app, (0..CLIENTS).map(|_| Charge::with_token()).collect());
    Comparison::of(
        100,
        Pick::Minimum,
        &mut [
            ("ours", &mut || round(call, with_tokens(charges::ours(MemoryStore::new())))),
            ("axum-idempotent", &mut || round(call, peer(by_key.clone()))),
            // Only in this mode does the peer look at the body, as ours always does.
            ("in its hashing mode", &mut || round(call, peer(IdempotentOptions::default()))),
            ("no layer", &mut || round(Call::First, with_tokens(charges::route().with_state(())))),
        ],
    )
}

/// The stack in the peer's README, and clients that have logged in to it.
fn peer(options: IdempotentOptions) -> (Router, Vec<Charge>) {
    let log_in = async |session: Session<MokaStore>| {
        session.set("user", &1, Ttl::new(3600).unwrap(), None).await.unwrap();
    };
    let sessions = SessionLayer::new(Arc::new(MokaStore::builder().build()))
        .with_cookie_options(CookieOptions::build().name("session"));
    let mut app = charges::route()
        .layer(IdempotentLayer::<MokaStore>::new(options))
        .route("/sessions", post(log_in))
        .layer(sessions)
        .layer(CookieManagerLayer::new())
        .with_state(());
    let runtime = runtime();
    let clients = (0..CLIENTS).map(|_| {
        let request = Request::post("/sessions").body(Body::empty()).unwrap();
        let response = runtime.block_on(app.call(request)).unwrap();
        let cookie = response.headers()[SET_COOKIE].to_str().unwrap().split(';').next().unwrap();
        Charge::new((COOKIE, cookie.try_into().unwrap()))
    });
    let clients = clients.collect();
    (app, clients)
}

fn round(call: Call, (mut app, charges): (Router, Vec<Charge>)) -> Sample {
    let runtime = runtime();
    let mut send_all = |call: Call| {
        let mut requests: Vec<_> = charges.iter().map(Charge::request).collect();
        let mut in_turn = async || {
            while let Some(request) = requests.pop() {
                send(&mut app, request).await;
            }
        };
        call.check(CLIENTS, || time(1, |_| runtime.block_on(in_turn()))).each_of(CLIENTS)
    };
    let first = send_all(Call::First);
    if call == Call::First { first } else { send_all(Call::Replay) }
}
