//! Stored format 1. The fixtures were worked out apart from the code, and must never change.

use futures::stream;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tower_steady::idempotency::{Record, StoredValue};

use crate::rig::*;

const RESPONSE: &[u8] = b"\x01\x00\xc9\
    \0\0\0\x01\0\0\0\0\0\0\0\x08location\0\0\0\0\0\0\0\x02/1\
    \0\0\0\0\0\0\0\x02{}\x01\
    \0\0\0\x01\0\0\0\0\0\0\0\x03sum\0\0\0\0\0\0\0\x017";

fn record(rig: &Rig, key: &str) -> Record<StoredResponse> {
    rig.executor.block_on(rig.layer.lookup(record_key(key))).unwrap().unwrap()
}

fn stored_bytes(rig: &Rig) -> Vec<u8> {
    let RecordState::Done(stored) = record(rig, "a").into_state() else { panic!("not done") };
    stored.to_bytes().unwrap()
}

fn response(code: u16, headers: HeaderMap, body: Bytes, trailers: Option<HeaderMap>) -> Script {
    let parts = [Frame::data(body)].into_iter().chain(trailers.map(Frame::trailers));
    let mut response = status(code).map(|_| frames(stream::iter(parts.map(Ok))));
    *response.headers_mut() = headers;
    Reply::ok(response)
}

#[test]
fn a_response_of_version_1_is_written_and_read() {
    let field = |name: &str, value: &str| {
        HeaderMap::from_iter([(name.parse().unwrap(), value.parse().unwrap())])
    };
    let rig = Rig::new(move |_| {
        response(201, field("location", "/1"), "{}".into(), Some(field("sum", "7")))
    });
    rig.send(keyed("a"));
    assert_eq!(stored_bytes(&rig), RESPONSE);

    let (head, body) = StoredResponse::from_bytes(RESPONSE).unwrap().to_response().into_parts();
    assert_eq!(
        (head.status.as_u16(), head.headers, body),
        (201, field("location", "/1"), "{}".into())
    );
}

#[test]
fn keys_scopes_and_fingerprints_of_version_1_are_derived_as_ever() {
    let digest = |key: Key| hex::encode(key.digest("shop"));
    assert_eq!(
        digest(record_key("order-7")),
        "f9ed14316dcaab36db8d6660cb3f7390805ae6f9f71a2f3abc86c3e7e6688dde"
    );
    let mut head = keyed("").into_parts().0;
    head.extensions.insert(42_u64);
    assert_eq!(
        digest(Scope::extension::<u64>().key(&head, "k".repeat(255)).unwrap()),
        "c91bb33e7607343e598a81922f6f94de48e548179e3da072938d5134047753b1"
    );
    assert_eq!(
        digest(Scope::public().key(&head, "order-7").unwrap()),
        "8fc697fcee9bc02e6ebc88072c78c5f66ef4cdd00c6fcbe0c0d55a67199612a5"
    );

    let rig = Rig::new(|request| {
        let derived = request.extensions().get::<IdempotencyKey>().unwrap().derive("charge");
        Reply::ok(Response::new(full(derived)))
    });
    let request = unkeyed().uri("/v1/charges?expand=1").header("idempotency-key", "\"order-7\"");
    let got = rig.send(request.body(full("x".repeat(200))).unwrap());
    assert_eq!(got.body, "589a5b98-5f3c-8767-b28f-b028a67593c0");
    assert_eq!(
        hex::encode(record(&rig, "order-7").fingerprint().unwrap().to_bytes()),
        "825e2a27c21c306dc54b6d8d9120449f18a7d2de1f9f16daa7f38a8b3911c683"
    );
}

#[test]
fn a_newer_version_or_trailing_bytes_are_an_error() {
    let error = StoredResponse::from_bytes(&[&[2], &RESPONSE[1..]].concat()).unwrap_err();
    assert!(error.to_string().contains("format 2"));
    assert!(StoredResponse::from_bytes(&[RESPONSE, &[0]].concat()).is_err());
}

#[test]
fn a_response_that_is_cut_short_anywhere_is_an_error() {
    for length in 0..RESPONSE.len() {
        assert!(StoredResponse::from_bytes(&RESPONSE[..length]).is_err(), "{length}");
    }
}

fn random_fields(rng: &mut StdRng) -> HeaderMap {
    let field = |rng: &mut StdRng| {
        let value: Vec<u8> =
            (0..rng.random_range(0..20)).map(|_| rng.random::<u8>() | 0x80).collect();
        let name = format!("x-{}", rng.random_range(0..4));
        (name.parse().unwrap(), HeaderValue::from_bytes(&value).unwrap())
    };
    (0..rng.random_range(0..90)).map(|_| field(rng)).collect()
}

#[test]
fn any_response_survives_the_round_trip() {
    for seed in 0..100 {
        let mut rng = StdRng::seed_from_u64(seed);
        let code = rng.random_range(200..400);
        let headers = random_fields(&mut rng);
        let trailers = rng.random_bool(0.5).then(|| random_fields(&mut rng));
        let body: Bytes = (0..rng.random_range(0..300)).map(|_| rng.random::<u8>()).collect();
        let sent = (code, headers, body, trailers);
        let copy = sent.clone();
        let rig = Rig::new(move |_| response(code, copy.1.clone(), copy.2.clone(), copy.3.clone()));
        rig.send(keyed("a"));

        let mut got = rig.send(keyed("a"));
        got.headers.remove("idempotent-replayed").unwrap();
        assert_eq!((got.status, got.headers, got.body, got.trailers), sent, "seed {seed}");
        let bytes = stored_bytes(&rig);
        assert_eq!(
            StoredResponse::from_bytes(&bytes).unwrap().to_bytes().unwrap(),
            bytes,
            "seed {seed}"
        );
    }
}

#[test]
fn damaged_bytes_are_an_error_or_a_usable_response() {
    let mut usable = 0;
    for seed in 0..5000 {
        let mut rng = StdRng::seed_from_u64(seed);
        let mut bytes = RESPONSE.to_vec();
        for _ in 0..1 << rng.random_range(0..7) {
            bytes[rng.random_range(0..RESPONSE.len())] = rng.random();
        }
        let read = std::panic::catch_unwind(|| {
            Some(StoredResponse::from_bytes(&bytes).ok()?.to_response())
        });
        usable += usize::from(read.unwrap_or_else(|_| panic!("seed {seed}")).is_some());
    }
    assert!((1..2500).contains(&usable));
}
