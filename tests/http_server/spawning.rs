//! Calls stay `Send` inside an `async` block, where the compiler erases lifetimes. With `BoxError`
//! or a boxed service, a careless field type makes that fail with "not general enough".
//!
//! tower's own `Oneshot` has such a field, so these tests use `ready` and `call`.

use tower::util::{BoxCloneService, BoxCloneSyncService};
use tower::{BoxError, Layer, ServiceBuilder, service_fn};
use tower_steady::http::server::{ClientIp, RateLimitLayer, Scope, SingleFlightLayer};
use tower_steady::rate_limit::Quota;
use tower_steady::single_flight::{self, FlightGroup};
use tower_steady::timeout::TimeoutLayer;

use super::*;

fn sendable<F: Future + Send>(future: F) -> F::Output {
    block_on(future)
}

#[test]
fn the_http_layers_over_boxed_services_and_errors() {
    type Boxed = http_body_util::combinators::UnsyncBoxBody<bytes::Bytes, BoxError>;
    let handler =
        service_fn(async |_: Request<Boxed>| Ok::<_, BoxError>(Response::new(Boxed::default())));
    let limit = RateLimitLayer::new(ClientIp::peer(), Quota::per_hour(9));
    let coalesce = SingleFlightLayer::new(Scope::public());
    let request = || from("192.0.2.1").body(Boxed::default()).unwrap();

    let mut limited = limit.layer(BoxCloneService::new(handler));
    sendable(async move { limited.ready().await?.call(request()).await }).unwrap();
    let mut coalesced = coalesce.layer(BoxCloneSyncService::new(handler));
    sendable(async move { coalesced.ready().await?.call(request()).await }).unwrap();
    let mut stack = ServiceBuilder::new()
        .layer((limit, coalesce, TimeoutLayer::new(ms(60_000))))
        .service(BoxCloneService::new(handler));
    sendable(async move { stack.ready().await?.call(request()).await }).unwrap();
}

#[test]
fn the_generic_forms_over_boxed_services_and_errors() {
    let handler = service_fn(async |name: &'static str| Ok::<_, BoxError>(name));
    let layer = single_flight::SingleFlightLayer::new(|name: &&'static str| Some(*name));
    let mut service = layer.layer(BoxCloneService::new(handler));
    sendable(async move { service.ready().await?.call("a").await }).unwrap();

    let group = FlightGroup::new();
    let name = String::from("a");
    sendable(async { group.run(&name, async || Ok::<_, BoxError>(name.len())).await }).unwrap();
}
