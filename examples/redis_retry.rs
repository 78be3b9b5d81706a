//! Retries Redis calls that can pass, and gives up at once on those that cannot.
//!
//! ```text
//! REDIS_URL=redis://127.0.0.1:6379 cargo run --example redis_retry --features redis-1
//! ```
//!
//! Start it a few seconds before the server to see it wait. It writes one key, which expires.

use redis::{AsyncTypedCommands, Client};
use tower::BoxError;
use tower_steady::retry::RetryPolicy;

const KEY: &str = "steady-example:greeting";

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let url = std::env::var("REDIS_URL").map_err(|_| "set REDIS_URL to your server's address")?;
    let client = &Client::open(url)?;
    let policy = RetryPolicy::new().max_attempts(10);

    // `SET` is safe to repeat. `INCR` would not be: an attempt whose reply was lost has counted.
    policy
        .run(|attempt| async move {
            println!("SET, attempt {attempt}");
            client.get_multiplexed_async_connection().await?.set_ex(KEY, "hello", 60).await
        })
        .await?;

    // The key holds text and not a list, which no retry will change.
    let length = policy
        .run(|attempt| async move {
            println!("LLEN, attempt {attempt}");
            client.get_multiplexed_async_connection().await?.llen(KEY).await
        })
        .await;
    println!("LLEN gave {length:?}");
    Ok(())
}
