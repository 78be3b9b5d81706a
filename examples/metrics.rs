//! A server whose layers log their decisions and count them for Prometheus.
//!
//! ```text
//! cargo run --example metrics --features axum-0_8,metrics,tracing
//! curl 'http://127.0.0.1:3000/rates?try=[1-10]'
//! curl http://127.0.0.1:3000/metrics
//! ```

use std::net::SocketAddr;
use std::time::Duration;

use axum::{Router, routing::get};
use metrics_exporter_prometheus::PrometheusBuilder;
use tower::BoxError;
use tower_steady::event::{to_metrics, to_tracing};
use tower_steady::http::server::{ClientIp, RateLimitLayer, Scope, SingleFlightLayer};
use tower_steady::rate_limit::Quota;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG).init();
    let prometheus = PrometheusBuilder::new().install_recorder()?;
    // Without this, the recorder holds every histogram sample until the next scrape.
    let recorder = prometheus.clone();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_secs(5)).await;
            recorder.run_upkeep();
        }
    });

    let limits = RateLimitLayer::builder()
        .rule("ip", ClientIp::peer(), Quota::per_minute(5))
        .name("public_api")
        .on_event(to_metrics)
        .on_event(to_tracing);
    let flights = SingleFlightLayer::builder(Scope::public()).name("rates").on_event(to_metrics);
    let app = Router::new()
        .route("/rates", get(async || "1.08\n").layer(flights.build()))
        .layer(limits.build())
        .route("/metrics", get(async move || prometheus.render()));

    let port = std::env::var("PORT").map_or(Ok(3000), |port| port.trim().parse());
    let port: u16 = port.map_err(|_| "PORT must be a number from 0 to 65535")?;
    let listener = tokio::net::TcpListener::bind(("127.0.0.1", port)).await?;
    println!("listening on http://{}", listener.local_addr()?);
    Ok(axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?)
}
