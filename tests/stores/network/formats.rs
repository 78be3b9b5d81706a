use std::convert::Infallible;
use std::time::{Duration, SystemTime};

use http::header::AUTHORIZATION;
use http::{HeaderMap, Request, Response, StatusCode};
use http_body_util::{BodyExt, Full};
use tower::{Layer, ServiceExt, service_fn};
use tower_steady::error::{IdempotencyError, IdempotencyErrorKind};
use tower_steady::http::server::{IdempotencyLayer, Scope};
use tower_steady::idempotency::{Completion, Fingerprint, IdempotencyStore, RecordState, RunOnce};
use tower_steady::key::Key;
use tower_steady::spawn::Spawner;

use super::fixture::{Record, digest, format_1};
use super::{Backend, records};
use crate::servers::process::PATIENCE;
use crate::support::claim;

const HTTP_RECORD: usize = 8;

async fn http_layer<B: Backend>(server: &B) -> IdempotencyLayer {
    let store = B::open(server.port()).await;
    let builder = IdempotencyLayer::builder(store, Scope::header(AUTHORIZATION), Spawner::none());
    builder.store_timeout(PATIENCE).max_response_wait(PATIENCE).build()
}

fn charge(key: &str) -> Request<Full<bytes::Bytes>> {
    let request = Request::post("/charges?dry=0").header(AUTHORIZATION, "Bearer sk_test");
    request.header("Idempotency-Key", key).body("z".repeat(200).into()).unwrap()
}

fn trailers() -> HeaderMap {
    HeaderMap::from_iter([("x-checksum".parse().unwrap(), 7.into())])
}

pub(crate) async fn records_of_format_1_are_read<B: Backend>() {
    let server = B::start();
    let planted = format_1().records;
    for record in &planted {
        server.plant(record).await;
    }

    let store = B::open::<String>(server.port()).await;
    for (key, state, runs) in [
        ("done", RecordState::Done("receipt".into()), 1),
        ("no value", RecordState::DoneWithoutValue, 1),
        ("running", RecordState::Running, 1),
        ("lapsed", RecordState::Abandoned, 1),
        ("abandoned", RecordState::Abandoned, 2),
        ("released", RecordState::Released, 1),
    ] {
        let record = store.claim(&claim(key, 2)).await.unwrap();
        assert_eq!((record.state(), record.runs(), record.is_rerun()), (&state, runs, runs == 2));
        assert_eq!(record.owner().to_bytes(), [1; 16]);
        assert_eq!(record.fingerprint(), (key == "done").then(|| Fingerprint::new(("EUR", 100))));
    }

    records::is_unreadable(&store, &Key::new("newer")).await;
    let once = RunOnce::builder(store).rerun_abandoned(true).store_timeout(PATIENCE).build();
    for key in ["newer", "unknown value"] {
        let ran = once.run(key, async |_| Ok::<_, Infallible>("ran".into())).await;
        let error = ran.unwrap_err().downcast::<IdempotencyError>().unwrap();
        assert_eq!((error.kind(), error.is_retryable()), (IdempotencyErrorKind::Store, false));
    }

    let handler = service_fn(async |_| Ok::<_, Infallible>(Response::new(String::from("ran"))));
    let service = http_layer(&server).await.layer(handler);
    let (head, body) = service.clone().oneshot(charge("\"order-7\"")).await.unwrap().into_parts();
    assert_eq!(head.status, StatusCode::CREATED);
    assert_eq!(head.headers["location"], "/charges/1");
    assert_eq!(head.headers.get_all("x-tag").iter().collect::<Vec<_>>(), ["a", "b"]);
    let body = body.collect().await.unwrap();
    assert_eq!(body.trailers(), Some(&trailers()));
    assert_eq!(body.to_bytes(), r#"{"id":1}"#);
    for key in ["newer", "\"newer body\""] {
        assert!(service.clone().oneshot(charge(key)).await.unwrap().status().is_server_error());
    }

    for record in &planted {
        assert_eq!(&server.dig(&record.digest).await, record);
    }
}

pub(crate) async fn records_are_written_in_format_1<B: Backend>() {
    let server = B::start();
    let expected = format_1().records;
    let store = B::open::<String>(server.port()).await;
    let lease = Duration::from_secs(3600);
    let lease_from_now = || (SystemTime::UNIX_EPOCH.elapsed().unwrap() + lease).as_millis() as i64;

    let earliest = lease_from_now();
    let done = claim("done", 1).with_fingerprint(Some(Fingerprint::new(("EUR", 100))));
    store.claim(&done.clone().with_lease(lease)).await.unwrap();
    store.complete(&done, Completion::new(Some("receipt".into()))).await.unwrap();
    let written = server.dig(&digest(done.key())).await;
    assert!((earliest..=lease_from_now() + 1).contains(&written.lease_until));
    assert_eq!(Record { lease_until: expected[0].lease_until, ..written }, expected[0]);

    store.claim(&claim("released", 1)).await.unwrap();
    store.release(&claim("released", 2)).await.unwrap();
    store.release(&claim("released", 1)).await.unwrap();
    let written = server.dig(&expected[5].digest).await;
    assert_eq!(Record { lease_until: expected[5].lease_until, ..written }, expected[5]);

    let handler = service_fn(async |_| {
        let body = String::from(r#"{"id":1}"#).with_trailers(async { Some(Ok(trailers())) });
        let response = Response::builder().status(201).header("Location", "/charges/1");
        response.header("X-Tag", "a").header("X-Tag", "b").body(body)
    });
    http_layer(&server).await.layer(handler).oneshot(charge("order-7")).await.unwrap();
    let expected = expected[HTTP_RECORD].clone();
    let Record { fingerprint, value, .. } = server.dig(&expected.digest).await;
    assert_eq!((fingerprint, value), (expected.fingerprint, expected.value));
}
