//! Rate limiting, retry, single flight and idempotency for any tower `Service`, on any executor.
#![forbid(unsafe_code)]
#![warn(unreachable_pub, clippy::disallowed_methods)]

// Base: uses nothing below.
pub mod error;
pub mod event;
pub mod key;
pub mod spawn;
pub mod store;
pub mod time;
mod util;

// Engines: use the base.
pub mod idempotency;
pub mod rate_limit;
pub mod retry;
pub mod single_flight;
pub mod timeout;

// Edges: use the engines and the base.
#[cfg(feature = "http")]
pub mod http;
#[cfg(feature = "sqlx-0_9")]
pub mod postgres;
#[cfg(feature = "redis-1")]
pub mod redis;
#[cfg(any(feature = "redis-1", feature = "sqlx-0_9"))]
mod stored_record;
pub mod testing;
