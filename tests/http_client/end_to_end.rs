//! The client stack against this crate's own server layers.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use http::request::Parts;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use tower::{BoxError, ServiceBuilder, ServiceExt, service_fn};
use tower_steady::http::{Body, client, server};
use tower_steady::idempotency::MemoryStore;
use tower_steady::rate_limit::Quota;
use tower_steady::retry::{Budget, RetryPolicy};
use tower_steady::testing::{LossyLayer, MiniExecutor, NetworkFault};
use tower_steady::timeout::TimeoutLayer;

use crate::support::{attempts, ms};

#[test]
fn a_thousand_keyed_posts_over_a_lossy_network_make_a_thousand_charges() {
    let executor = MiniExecutor::seeded(4);
    let clock = executor.clock();
    let charges = Arc::new(Mutex::new(Vec::new()));
    let (ledger, provider) = (charges.clone(), clock.clone());
    let charge = service_fn(move |request: Request<Body<Full<Bytes>>>| {
        let (ledger, work) = (ledger.clone(), provider.sleep(ms(50)));
        async move {
            let order = request.into_body().collect().await?.to_bytes();
            ledger.lock().unwrap().push(order.clone());
            work.await;
            Ok::<_, Infallible>(Response::new(Full::new(order)))
        }
    });

    let refusals = Arc::new(Mutex::new(0));
    let refused = refusals.clone();
    let limit = server::RateLimitLayer::builder()
        .rule("all", |_: &Parts| Some("all"), Quota::per_second(100))
        .on_event(move |event| *refused.lock().unwrap() += u32::from(event.label() == "refused"));
    let store = MemoryStore::builder().clock(clock.clone()).build();
    let once =
        server::IdempotencyLayer::builder(store, server::Scope::public(), executor.spawner());
    let network = LossyLayer::builder(clock.clone(), executor.spawner())
        .max_delay(ms(20))
        .chance(NetworkFault::LoseReply, 0.2)
        .chance(NetworkFault::LoseRequest, 0.02)
        .chance(NetworkFault::Disconnect, 0.05)
        .build();
    let budget = Budget::builder().percent_of_calls(100).build();
    let retry = client::RetryLayer::builder(RetryPolicy::new().max_attempts(20)).budget(budget);

    let api = ServiceBuilder::new()
        .layer(client::IdempotencyKeyLayer::builder().clock(clock.clone()).build())
        .layer(retry.clock(clock.clone()).build())
        .layer(client::PaceLayer::builder(Quota::per_second(130)).clock(clock.clone()).build())
        .layer(TimeoutLayer::builder(ms(1000)).clock(clock.clone()).build())
        .layer(client::BufferResponseLayer::new(1024))
        .layer(network.clone())
        .layer(limit.clock(clock.clone()).build())
        .layer(once.clock(clock.clone()).build())
        .service(charge);

    let calls: Vec<_> = (0..1000)
        .map(|order| {
            let (api, order) = (api.clone(), format!("order {order}"));
            executor.spawn(async move {
                let response =
                    api.oneshot(Request::post("/charges").body(Full::from(order.clone()))?).await?;
                let made = attempts(&response).0;
                assert_eq!(response.into_body().collect().await?.to_bytes(), order);
                Ok::<_, BoxError>(made)
            })
        })
        .collect();
    let made: u32 = calls.into_iter().map(|call| executor.block_on(call).unwrap().unwrap()).sum();

    let charges = charges.lock().unwrap();
    assert_eq!((charges.len(), charges.iter().collect::<BTreeSet<_>>().len()), (1000, 1000));
    assert!(network.count(NetworkFault::LoseReply) > 150 && made > 1250, "{made} attempts");
    assert!(*refusals.lock().unwrap() > 0);
}
