//! A small payments service with a rate limit, idempotency keys and request coalescing.
//!
//! ```sh
//! cargo run --example server
//! curl -i localhost:3000/v1/charges -H 'Authorization: Bearer sk_test' \
//!     -H 'Idempotency-Key: order-1' -d amount=100      # twice: the second is a replay
//! curl -Z --parallel-immediate 'localhost:3000/v1/rates#[1-20]'
//! curl localhost:3000/stats                            # {"charges":1,"lookups":1}
//! ```
//!
//! | Variable | Meaning | Default |
//! |---|---|---|
//! | `PORT` | the port on 127.0.0.1, or 0 for a free one | 3000 |
//! | `RATE` | the quota of each client address | `100/s` |
//! | `TRUSTED_PROXIES` | ranges whose `X-Forwarded-For` is believed | none |
//! | `PROVIDER_MS` | how long the payment provider takes | 200 |
//! | `LEASE_MS` | how long a silent replica keeps a key | 30000 |
//! | `STORE_URL` | `redis://…` (feature `redis-1`) or `postgres://…` (`sqlx-0_9`) | memory |

use std::env::{self, VarError};
use std::fmt::Display;
use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZeroU64;
use std::process::ExitCode;
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use axum::extract::{ConnectInfo, State};
use axum::http::StatusCode;
use axum::http::header::{AUTHORIZATION, LOCATION};
use axum::response::IntoResponse;
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tower::BoxError;
use tower_steady::http::StoredResponse;
use tower_steady::http::server::{
    ClientIp, IdempotencyLayer, RateLimitBuilder, RateLimitFields, RateLimitLayer, Scope,
    SingleFlightLayer,
};
use tower_steady::idempotency::{IdempotencyStore, MemoryStore};
use tower_steady::spawn::Spawner;

#[tokio::main]
async fn main() -> ExitCode {
    let Err(error) = serve().await else { return ExitCode::SUCCESS };
    eprintln!("error: {error}");
    ExitCode::FAILURE
}

async fn serve() -> Result<(), BoxError> {
    let port: u16 = setting("PORT", "3000")?;
    let delay = Duration::from_millis(setting("PROVIDER_MS", "200")?);
    let lease = Duration::from_millis(setting::<NonZeroU64>("LEASE_MS", "30000")?.get());

    // With the feature `axum-0_8` you can leave out `peer_from`.
    let client_ip = ClientIp::behind(setting("TRUSTED_PROXIES", "")?)
        .peer_from(|request| Some(request.extensions.get::<ConnectInfo<SocketAddr>>()?.ip()));
    let limits = RateLimitLayer::builder()
        .rule("ip", client_ip, setting("RATE", "100/s")?)
        .fields(RateLimitFields::Draft10);
    let (limits, records) = connect(&setting::<String>("STORE_URL", "")?, limits)
        .await
        .map_err(|error| format!("STORE_URL: {error}"))?;

    // Finishes a charge whose client has hung up. With the feature `tokio`: `Spawner::tokio()`.
    let spawner = Spawner::new(|task| drop(tokio::spawn(task)));
    let once = IdempotencyLayer::builder(records, Scope::header(AUTHORIZATION), spawner.clone())
        .require_key(true)
        .lease(lease)
        .build();
    let coalesce = SingleFlightLayer::builder(Scope::public())
        .ignore_header("x-forwarded-for".parse()?)
        .build();

    let app = Router::new()
        .route("/v1/charges", post(charge).route_layer(once))
        .route("/v1/rates", get(rates).route_layer(coalesce))
        .layer(limits.build())
        .route("/stats", get(stats))
        .with_state(Arc::new(Provider { delay, ..Provider::default() }));

    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))
        .await
        .map_err(|error| format!("cannot listen on PORT {port}: {error}"))?;
    println!("listening on http://{}", listener.local_addr()?);
    axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>())
        .with_graceful_shutdown(async { drop(tokio::signal::ctrl_c().await) })
        .await?;
    spawner.drained().await;
    Ok(())
}

#[derive(Default)]
struct Provider {
    delay: Duration,
    charges: AtomicU64,
    lookups: AtomicU64,
}

async fn charge(State(provider): State<Arc<Provider>>) -> impl IntoResponse {
    provider.charges.fetch_add(1, Relaxed);
    tokio::time::sleep(provider.delay).await;
    let id = format!("ch_{}", uuid::Uuid::new_v4().simple());
    (StatusCode::CREATED, [(LOCATION, format!("/v1/charges/{id}"))], Json(json!({ "id": id })))
}

async fn rates(State(provider): State<Arc<Provider>>) -> Json<Value> {
    provider.lookups.fetch_add(1, Relaxed);
    tokio::time::sleep(provider.delay).await;
    Json(json!({ "base": "USD", "rates": { "EUR": 0.92, "GBP": 0.79 } }))
}

async fn stats(State(provider): State<Arc<Provider>>) -> Json<Value> {
    let [charges, lookups] = [&provider.charges, &provider.lookups].map(|n| n.load(Relaxed));
    Json(json!({ "charges": charges, "lookups": lookups }))
}

/// Redis keeps the limits and the idempotency records. Postgres keeps only the records.
async fn connect(
    url: &str,
    limits: RateLimitBuilder,
) -> Result<(RateLimitBuilder, Arc<dyn IdempotencyStore<StoredResponse>>), BoxError> {
    match url.split_once("://").map(|(scheme, _)| scheme.to_ascii_lowercase()).as_deref() {
        None if url.is_empty() => Ok((limits, Arc::new(MemoryStore::new()))),
        #[cfg(feature = "redis-1")]
        Some("redis") => {
            let connection = redis::Client::open(url)?.get_connection_manager().await?;
            let store = tower_steady::redis::RedisStore::new(connection, "payments");
            Ok((limits.store(store.clone()), Arc::new(store)))
        }
        #[cfg(feature = "sqlx-0_9")]
        Some("postgres" | "postgresql") => {
            let pool = sqlx::PgPool::connect(url).await?;
            let store = tower_steady::postgres::PostgresStore::new(pool, "payments");
            store.create_schema().await?;
            Ok((limits, Arc::new(store)))
        }
        _ => Err(
            "use redis://… with `--features redis-1`, or postgres://… with `--features sqlx-0_9`"
                .into(),
        ),
    }
}

/// An environment variable, or `default` if it is unset or blank.
fn setting<T: FromStr<Err: Display>>(name: &str, default: &str) -> Result<T, String> {
    let text = match env::var(name) {
        Ok(text) if !text.trim().is_empty() => text,
        Ok(_) | Err(VarError::NotPresent) => default.to_owned(),
        Err(VarError::NotUnicode(_)) => return Err(format!("{name} is not UTF-8")),
    };
    text.trim().parse().map_err(|error| format!("{name}={text:?}: {error}"))
}
