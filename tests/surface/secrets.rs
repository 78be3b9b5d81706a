use std::fmt::Write;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::{Request, Response, header::AUTHORIZATION};
use tower::{Service, ServiceBuilder, ServiceExt};
use tower_steady::event::Event;
use tower_steady::http::server::{IdempotencyKey, Scope};
use tower_steady::http::{client, server};
use tower_steady::idempotency::MemoryStore;
use tower_steady::rate_limit::Quota;
use tower_steady::retry::RetryPolicy;
use tower_steady::testing::{MiniExecutor, MockService, Reply};

const SECRET: &str = "hunter2";

#[test]
fn no_event_or_debug_output_shows_a_key_a_credential_or_a_body() {
    let executor = MiniExecutor::new();
    let clock = || executor.clock();
    let log = Arc::new(Mutex::new(String::new()));
    let listener = || {
        let log = log.clone();
        move |event: &Event| writeln!(log.lock().unwrap(), "{event} {event:?}").unwrap()
    };
    let handler_log = log.clone();
    let handler = MockService::from_fn(clock(), move |request: Request<_>| {
        let key = request.extensions().get::<IdempotencyKey>();
        writeln!(handler_log.lock().unwrap(), "{key:?} {:?}", request.body()).unwrap();
        Reply::<_, io::Error>::ok(Response::new(SECRET.to_owned())).after(Duration::from_millis(10))
    });

    let (store, scope) =
        (MemoryStore::builder().clock(clock()).build(), Scope::header(AUTHORIZATION));
    let once = server::IdempotencyLayer::builder(store.clone(), scope.clone(), executor.spawner());
    let once = once.clock(clock()).on_event(listener()).build();
    let limits = server::RateLimitLayer::builder().rule("key", AUTHORIZATION, Quota::per_second(3));
    let retry = client::RetryLayer::builder(RetryPolicy::new().max_attempts(5));
    let stack = ServiceBuilder::new()
        .layer(retry.clock(clock()).on_event(listener()).build())
        .layer(limits.clock(clock()).on_event(listener()).build())
        .layer(
            server::SingleFlightLayer::builder(scope.clone())
                .clock(clock())
                .on_event(listener())
                .build(),
        )
        .layer(once.clone())
        .service(handler);

    let request = |method, body: &str| {
        let request = Request::builder().method(method).uri(format!("/?token={SECRET}"));
        let request = request.header(AUTHORIZATION, SECRET).header("idempotency-key", SECRET);
        request.body(body.to_owned()).unwrap()
    };
    let mut shown = String::new();
    for (method, body) in [("GET", ""), ("GET", ""), ("POST", SECRET), ("POST", SECRET)] {
        let mut service = stack.clone();
        let call = executor.block_on(service.ready()).unwrap().call(request(method, body));
        write!(shown, "{service:?} {call:?}").unwrap();
        executor.spawn(call);
    }
    executor.run();

    let key = scope.key(&request("POST", "").into_parts().0, SECRET).unwrap();
    let record = executor.block_on(once.lookup(&key)).unwrap().expect("the record");
    write!(
        shown,
        "{key:?} {record:?} {:?} {store:?} {once:?} {}",
        record.state(),
        log.lock().unwrap()
    )
    .unwrap();

    for label in ["joined", "refused", "retrying", "replayed"] {
        assert!(shown.contains(label), "no {label} event in {shown}");
    }
    let as_numbers = format!("{:?}", SECRET.as_bytes());
    assert!(
        !shown.contains(SECRET) && !shown.contains(as_numbers.trim_matches(['[', ']'])),
        "{shown}"
    );
}
