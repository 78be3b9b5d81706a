//! Rate limits and idempotency records in Redis, shared by every replica.
//!
//! [`RedisStore`] takes the place of either `MemoryStore`. It works over your own connection, to
//! one server or a Cluster, on Tokio or smol, and needs Redis 5 or later.
//!
//! ```no_run
//! use tower_steady::redis::RedisStore;
//!
//! # async fn connect() -> redis::RedisResult<()> {
//! let connection = redis::Client::open("redis://127.0.0.1")?.get_connection_manager().await?;
//! // Give clones of it to the rate limit and idempotency layers.
//! let store = RedisStore::new(connection, "payments");
//! # Ok(())
//! # }
//! ```
//!
//! A record that Redis loses is a key that can run again. For idempotency, set
//! `maxmemory-policy noeviction` and turn persistence on. Even then a failover can lose the latest
//! writes, because Redis replicates after it has answered.
//!
//! This feature also implements [`Retryable`](crate::retry::Retryable) for the driver's error.

mod connection;
mod idempotency;
mod limits;
mod retryable;
mod store;

pub use connection::RedisConnection;
pub use store::{RedisStore, RedisStoreBuilder};
