//! The whole stack fits each client and body, and its calls stay `Send` inside an `async` block,
//! where the compiler erases lifetimes. A careless field type breaks that for boxed types.

use std::io;

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::combinators::{BoxBody, UnsyncBoxBody};
use http_body_util::{Empty, Full};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use tower::util::BoxCloneService;
use tower::{BoxError, Layer, Service, ServiceExt, service_fn};
use tower_steady::http::client::*;
use tower_steady::rate_limit::Quota;
use tower_steady::retry::{self, RetryPolicy};
use tower_steady::testing::block_on;
use tower_steady::timeout::{Timeout, TimeoutLayer};

use crate::support::ms;

type WholeStack<S> = Remember<SetIdempotencyKey<Retry<Pace<Timeout<BufferResponse<S>>>>>>;

fn whole_stack<S>(inner: S) -> WholeStack<S> {
    let layers = (
        RememberLayer::new(),
        IdempotencyKeyLayer::new(),
        RetryLayer::new(RetryPolicy::new()),
        PaceLayer::new(Quota::per_second(10)),
        TimeoutLayer::new(ms(60_000)),
        BufferResponseLayer::new(1024),
    );
    layers.layer(inner)
}

fn sendable<F: Future + Send>(future: F) -> F {
    future
}

#[test]
fn over_boxed_services_bodies_and_errors() {
    type Boxed = UnsyncBoxBody<Bytes, BoxError>;
    let echo = service_fn(async |request: Request<Boxed>| {
        Ok::<_, BoxError>(Response::new(request.into_body()))
    });
    let mut stack = whole_stack(BoxCloneService::new(echo));
    let request = Request::new(Boxed::default());
    block_on(sendable(async move { stack.ready().await?.call(request).await })).unwrap();

    let echo = service_fn(async |name: &'static str| Ok::<_, BoxError>(name));
    let layer = retry::RetryLayer::builder(RetryPolicy::new()).retry_on::<io::Error>().build();
    let mut service = layer.layer(BoxCloneService::new(echo));
    block_on(sendable(async move { service.ready().await?.call("a").await })).unwrap();
    block_on(sendable(async move { layer.run(async |_| Ok::<_, BoxError>(())).await })).unwrap();
}

/// These calls are compiled and never polled.
#[test]
fn over_each_client_with_each_common_body() {
    macro_rules! over_hyper {
        ($($body:ty),+) => {$(
            let stack = whole_stack(Client::builder(TokioExecutor::new()).build_http());
            drop(sendable(async move { stack.oneshot(Request::new(<$body>::default())).await }));
        )+};
    }
    over_hyper!(Full<Bytes>, Empty<Bytes>, String, BoxBody<Bytes, io::Error>);
    #[cfg(feature = "axum-0_8")]
    over_hyper!(axum::body::Body);

    #[cfg(feature = "reqwest-0_13")]
    let _ = |client: reqwest::Client, request: reqwest::Request| {
        let stack = whole_stack(reqwest_0_13::ReqwestTransport::new(client));
        let stack = reqwest_0_13::ReqwestLayer::new().layer(stack);
        sendable(async move { stack.oneshot(request).await })
    };

    #[cfg(feature = "tonic-0_14")]
    let _ = |channel: tonic::transport::Channel| {
        use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
        let mut client = HealthClient::new(whole_stack(channel));
        sendable(async move { client.check(HealthCheckRequest::default()).await })
    };
}
