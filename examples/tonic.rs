//! A tonic server behind a rate limit, and a generated client that obeys its pushback.
//!
//! ```text
//! cargo run --example tonic --features tonic-0_14
//! ```

use tonic::transport::server::TcpIncoming;
use tonic::transport::{Endpoint, Server};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;
use tower::{BoxError, ServiceBuilder};
use tower_steady::http::client::RetryLayer;
use tower_steady::http::server::{ClientIp, RateLimitLayer};
use tower_steady::rate_limit::Quota;
use tower_steady::retry::RetryPolicy;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into())?;
    let address = incoming.local_addr()?;
    let (_reporter, health) = tonic_health::server::health_reporter();
    let limit = RateLimitLayer::new(ClientIp::peer(), Quota::per_second(2));
    tokio::spawn(Server::builder().layer(limit).add_service(health).serve_with_incoming(incoming));

    let retry = RetryLayer::builder(RetryPolicy::new())
        .safe_grpc_method("grpc.health.v1.Health/Check")
        .on_event(|event| println!("  {event}"));
    let channel = Endpoint::from_shared(format!("http://{address}"))?.connect().await?;
    let mut client = HealthClient::new(ServiceBuilder::new().layer(retry.build()).service(channel));

    for call in 1..=4 {
        let reply = client.check(HealthCheckRequest::default()).await?;
        println!("call {call}: {:?}", reply.get_ref().status());
    }
    Ok(())
}
